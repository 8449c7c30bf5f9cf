"""100,000 QoS 1 readings through 500 random faults: none lost, a flat heap and short steps."""

import random
import statistics
import time

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from support.field import Field

READINGS, FAULTS = 100_000, 500
STEP_LIMIT_MS = 5

APP = """
import sys

cpu_s = sys.modules["standin.time"]._native.clock
held, excused, longest = node.gaps.held, [False], {"step": 0, "(tls)": 0, "(flash)": 0}
allowed = taken = 0

def note_holder(name, since):
    if name in longest:
        excused[0] = name
    return held(name, since)

def timed(function, *arguments):
    excused[0], started = "step", cpu_s()
    function(*arguments)
    longest[excused[0]] = max(longest[excused[0]], (cpu_s() - started) * 1000)

@node.command("allow")
def allow(payload):
    global allowed
    allowed = int(payload)

@node.command("report")
def report(payload):
    gc.collect()
    figures = [longest[name] for name in ("step", "(tls)", "(flash)")]
    print("report", int(payload), gc.mem_alloc(), *figures)

node.gaps.held = note_holder
while True:
    if taken < allowed:
        timed(node.telemetry, {"number": taken})
        taken += 1
    timed(node.step)
    node.loop.wait(1)
"""


def reset(field):
    field.proxy.reset()


def refuse(field):
    field.proxy.refuse()
    field.proxy.reset()


def close_before_connack(field):
    field.proxy.close_before_connack()
    field.proxy.reset()


FAULT_KINDS = [
    reset,
    refuse,
    close_before_connack,
    lambda field: field.proxy.silence(),
    lambda field: field.proxy.silence(to_broker=False),
    lambda field: field.proxy.silence(to_board=False),
    lambda field: field.proxy.split(7, pause_ms=0),
    lambda field: field.proxy.stop_reading(),
    lambda field: field.proxy.delay(5, 20),
    lambda field: field.proxy.inject(b"\xff\xff"),
    lambda field: field.board.set_wifi(False),
]


def command(field, name, value, took_effect):
    """Commands sent while the node is offline are lost, so repeat."""
    field.until(
        lambda: took_effect() or field.client.publish(field.topic(f"set/{name}"), str(value))
    )


def report(field, number):
    mark = field.log.mark()
    command(field, "report", number, lambda: f"report {number} " in field.log.text(mark))
    line = field.log.wait_for(f"^report {number} ", since=mark)
    return [float(word) for word in line.text.split()[2:]]


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts"])
def test_soak(scheme, tmp_path):
    chance, seen, heap_bytes = random.Random(1), set(), []
    unlimited = {"max_queued_messages": 0}
    with (
        Mosquitto(schemes=["mqtts"], names=["broker.test"], options=unlimited) as broker,
        Field(broker, tmp_path, scheme) as field,
    ):
        field.client.unsubscribe(field.topic("#"))
        field.client.listen(
            field.topic("telemetry"), lambda message: seen.add(message.json()["seq"])
        )
        field.start(APP, broker={"keepalive_s": 1, "retry_min_ms": 10, "retry_max_ms": 20})
        for number in range(FAULTS):
            before, allowed = len(seen), (number + 1) * READINGS // FAULTS
            command(field, "allow", allowed, lambda before=before: len(seen) > before)
            chance.choice(FAULT_KINDS)(field)
            # Now and then long enough for the keep-alive to end the connection.
            time.sleep(1.6 if chance.random() < 0.03 else chance.uniform(0, 0.1))
            field.proxy.heal()
            field.board.set_wifi(True)
            field.until(lambda allowed=allowed: len(seen) >= allowed)
            if number % 10 == 9:
                heap_bytes.append(report(field, number)[0])
        _, step_ms, tls_ms, flash_ms = report(field, FAULTS)
        connects = len(field.proxy.connections)
    lost = len(set(range(READINGS)) - seen)
    early, late = statistics.median(heap_bytes[10:20]), statistics.median(heap_bytes[-10:])
    print(
        f"\nsoak over {scheme} (virtual board): {READINGS} readings, {FAULTS} faults,"
        f" {connects} connections, {lost} lost; heap {early:.0f} -> {late:.0f} bytes;"
        f" most CPU in one step {step_ms:.2f} ms (TLS {tls_ms:.1f} ms, flash {flash_ms:.1f} ms)"
    )
    assert lost == 0
    assert late <= early * 1.02
    assert step_ms <= STEP_LIMIT_MS
