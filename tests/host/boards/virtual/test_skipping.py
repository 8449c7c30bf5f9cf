"""While time is skipped, none passes before the broker has sent what it owes."""

import pytest

from mqrig.bench.bench import Bench
from mqrig.measure.plan import Plan
from mqrig.measure.run import start_and_measure
from support.measuring import codes, write_app
from support.plain_apps import umqtt_app
from support.virtual import until

OWN_ECHO = """
import machine
def note(*_):
    global unheard
    unheard = 0
client.set_callback(note)
note()
while (unheard := unheard + 1) < 3:
    client.publish(b"shed/ping", b"")
    time.sleep_ms(200)
    client.check_msg()
    client.check_msg()
machine.reset()
"""
# Pin 5 starts it. It also publishes where nothing comes back, which must not hold it up.
ONE_ECHO = """
import machine
heard = []
client.set_callback(lambda *_: heard.append(1))
client.subscribe(b"shed/gone")
client.unsubscribe(b"shed/gone")
print("ready")
while not machine.Pin(5).value():
    time.sleep_ms(10)
for topic in (b"shed/gone", b"shed/a/reading", b"shed/a/ping"):
    client.publish(topic, b"")
time.sleep(60)
for _ in range(3):
    client.check_msg()
print("result", len(heard))
"""
RECONNECT = """
import machine
print("ready")
while not machine.Pin(5).value():
    time.sleep_ms(10)
started_ms = time.ticks_ms()
client.connect()
print("result", time.ticks_diff(time.ticks_ms(), started_ms))
"""
NODES_ECHO = """
heard = []
node.subscribe("shed/#", lambda *_: heard.append(1))
node.on_connect(lambda: print("ready"))
@node.every(10)
def begin(pin=__import__("machine").Pin(5), begun=[]):
    if pin.value() and not begun:
        begun.append(node.publish("shed", ""))
        node.after(5000, lambda: print("result", len(heard)))
"""


def said_behind_a_slow_broker(app):
    with Bench(app=app, proxy=True) as bench:
        bench.start()
        bench.board.log.wait_for("^ready")
        skipper = bench.board.skip_waits()
        skipper.allow(1)
        until(lambda: skipper.skipped_s >= 1)
        bench.proxy.delay(100)
        bench.board.pin(5).drive(1)
        skipper.allow(120)
        return int(bench.board.log.wait_for("^result").text.split()[1])


@pytest.mark.parametrize("options", ["", "ssl=True"])
def test_a_message_to_itself_is_awaited(tmp_path, options):
    app = umqtt_app(tmp_path, ONE_ECHO, options=options, topic="shed/+/ping")
    assert said_behind_a_slow_broker(app) == 1


def test_so_is_an_mqnodes(tmp_path):
    assert said_behind_a_slow_broker(write_app(tmp_path, NODES_ECHO)) == 1


def test_a_tls_handshake_takes_only_the_processors_time(tmp_path):
    took_ms = said_behind_a_slow_broker(umqtt_app(tmp_path, RECONNECT, options="ssl=True"))
    assert took_ms < 200, "the board's clock has counted a round trip"


def test_an_app_that_checks_its_link_by_one_is_not_restarted(tmp_path):
    bench = Bench(app=umqtt_app(tmp_path, OWN_ECHO, options="keepalive=10"))
    result, _ = start_and_measure(bench, Plan(connects=1, samples=5, skip_s=200))
    assert result.coverage.skipped_s >= 200
    assert not {"crash", "downtime", "hang", "no-ping"} & set(codes(result))
