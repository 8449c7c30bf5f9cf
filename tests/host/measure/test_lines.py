"""Each stall is blamed on its line, however seldom it comes, and what was not seen is said."""

import textwrap
import tomllib
from pathlib import Path

import pytest

from mqrig.bench.bench import Bench
from mqrig.errors import UsageError
from mqrig.measure import remedies
from mqrig.measure.budgets import check, parse_budget, with_needs
from mqrig.measure.compare import compare
from mqrig.measure.plan import Plan
from mqrig.measure.recording import Recorder
from mqrig.measure.run import measure, start_and_measure, started_app
from mqrig.report.html import write_html
from support.measuring import codes, measure_steadily, measured, own_codes, shown, write_app
from support.plain_apps import polling, project, umqtt_app
from support.virtual import until

BUDGET = [parse_budget("loop_delay_ms.max<100")]
REMEDIES = tomllib.loads(Path(remedies.__file__).with_suffix(".toml").read_text())


def row(result, text):
    return next(each for each in result.blame if each.text == text)


def stalls(result):
    return {each.place for each in result.findings if each.code == "blocking-task"}


def test_three_sleeps_are_three_lines_and_a_librarys_goes_to_its_caller(tmp_path):
    loop = """
    import slow
    def blink():
        time.sleep_ms(40)
    while True:
        client.check_msg()
        slow.read()
        blink()
        time.sleep_ms(100)
    """
    app = umqtt_app(tmp_path, loop)
    (app / "lib").mkdir()
    (app / "lib/slow.py").write_text("import time\ndef read():\n    time.sleep_ms(60)\n")
    before = (app / "main.py").read_bytes()
    result = measured(app, skip_s=30)
    assert [(each.place, each.text) for each in result.blame[:3]] == [
        ("main.py:19", "time.sleep_ms(100)"),
        ("main.py:17", "slow.read()"),
        ("main.py:14", "time.sleep_ms(40)"),
    ]
    assert [each.share for each in result.blame[:3]] == pytest.approx([0.5, 0.3, 0.2], rel=0.1)
    assert (app / "main.py").read_bytes() == before
    report = shown(result)
    assert report.index("main.py:17  slow.read()") < report.index("Round trip")
    write_html(result, page := tmp_path / "page.html")
    assert "def blink():" in page.read_text()
    assert "mqtt-secret" not in page.read_text() + result.model_dump_json()


HOURLY = """
due = time.ticks_add(time.ticks_ms(), 3_600_000)
while True:
    client.check_msg()
    {pause}
    if time.ticks_diff(time.ticks_ms(), due) >= 0:
        due = time.ticks_add(due, 3_600_000)
        client.publish(b"shed/reading", b"1", qos=1)
        time.sleep_ms(400)
"""


@pytest.mark.parametrize("pause", ["time.sleep_ms(500)", "pass"], ids=["sleeping", "busy"])
def test_a_stall_that_comes_once_an_hour_is_found_with_its_period(tmp_path, pause):
    result = measured(umqtt_app(tmp_path, HOURLY.format(pause=pause)), skip_s=None)
    stall = row(result, "time.sleep_ms(400)")
    assert (stall.max_ms, stall.every_s) == pytest.approx((400, 3600), rel=0.05)
    assert stall.place in stalls(result)
    assert result.metrics["rtt_ms"].n == 5
    assert result.coverage.skipped_s > 7200


@pytest.mark.parametrize("client", ["mqnode", "umqtt"])
def test_the_next_record_begins_where_one_ends(tmp_path, client):
    app = write_app(tmp_path, "") if client == "mqnode" else umqtt_app(tmp_path, polling(100))
    with Bench(app=app) as bench:
        bench.start()
        skipper = bench.board.skip_waits()
        with started_app(bench).prober(Plan()) as prober:
            assert prober.greet()
            with Recorder(prober, bench.topic) as recorder:
                skipper.allow(20)
                until(lambda: skipper.skipped_s >= 20)
                first, second = recorder.next(), recorder.read()
    assert first.elapsed_us >= 19_000_000
    assert second.elapsed_us < first.elapsed_us


def test_a_stall_that_comes_once_in_so_many_passes_is_found(tmp_path):
    loop = """
    passes = 0
    while True:
        client.check_msg()
        passes += 1
        time.sleep(0.3 if passes % 200 else 0.9)
    """
    result = measured(umqtt_app(tmp_path, loop), samples=1, skip_s=200)
    assert (result.blame[0].max_ms, result.blame[0].every_s) == pytest.approx((900, 60.6), 0.05)
    assert codes(result)[:2] == ["polling-interval", "blocking-task"]


def test_mqnodes_rare_stall_breaks_a_budget_and_a_comparison(tmp_path):
    task = "@node.every(5000)\ndef sample():\n    time.sleep_ms({})"
    clean, rare = (measured(write_app(tmp_path, task.format(ms)), skip_s=11) for ms in (0, 300))
    assert (rare.blame[0].task, rare.blame[0].place) == ("sample", "app.py:9")
    assert (own_codes(clean), clean.unseen, stalls(rare)) == ([], [], {"app.py:9"})
    assert not check(rare, BUDGET)[0].passed
    rare.metrics |= {name: clean.metrics[name] for name in ("host_delay_ms", "broker_rtt_ms")}
    assert compare([clean], [rare], metrics=["loop_delay_ms"]).outcome == "worse"


def test_under_asyncio_a_line_holds_the_loop_only_while_it_runs(tmp_path):
    loop = """
    import asyncio, slow
    async def work():
        while True:
            await asyncio.sleep(600)
            await slow.read()
    async def main():
        asyncio.create_task(work())
        while True:
            client.check_msg()
            await asyncio.sleep_ms(200)
    asyncio.run(main())
    """
    app = umqtt_app(tmp_path, loop)
    driver = "# A driver\nimport asyncio, time\nasync def read():\n    await asyncio.sleep(5)\n"
    (app / "slow.py").write_text(driver + "    time.sleep_ms(90)\n")
    result = measured(app, skip_s=1300)
    assert row(result, "await slow.read()").max_ms == pytest.approx(90, rel=0.1)
    assert result.findings[0].place == row(result, "await asyncio.sleep_ms(200)").place
    unskipped = measured(app)
    assert "work() did not run; --duration 632s" in check(unskipped, LAX)[0].detail


LAX = [parse_budget("loop_delay_ms.max<60000")]
COMMAND = '@node.command("pump")\ndef pump(payload):\n    time.sleep_ms(int(payload))\n'


def test_a_budget_on_loop_delay_waits_for_a_task_that_is_soon_due(tmp_path):
    app = write_app(tmp_path, "node.every(2500)(lambda: time.sleep_ms(200))")
    with Bench(app=app) as bench:
        bench.start()
        result = measure(bench, with_needs(Plan(samples=5, connects=1, skip_s=0), BUDGET))
    assert (result.unseen, check(result, BUDGET)[0].passed) == ([], False)


def test_an_unseen_task_fails_a_budget_and_an_unseen_handler_is_listed(tmp_path):
    result = measured(write_app(tmp_path, COMMAND + "@node.every(60_000)\ndef rare(): pass"))
    (verdict,) = check(result, LAX)
    assert not verdict.passed
    assert "rare did not run; --duration 65s would see it" in verdict.detail
    assert own_codes(result) == []
    report = " ".join(shown(result.model_copy(update={"findings": []})).split())
    assert "No findings in what was covered" in report
    assert "the handler of set/pump got no message" in report
    assert "--recovery" in report


def test_send_runs_mqnodes_handler_by_any_of_its_names(tmp_path):
    send = ["pump=100", "set/pump=200", "devices/shed/set/pump=400"]
    result = measured(write_app(tmp_path, COMMAND), send=send)
    held = result.blame[0]
    assert (held.place, result.unseen) == ("app.py:9", [])
    assert held.gaps * held.mean_ms == pytest.approx(700, abs=50)


def test_send_runs_a_plain_apps_handler_and_refuses_a_topic_that_nothing_hears(tmp_path):
    held = "client.set_callback(lambda *_: time.sleep_us(20_000_000))"  # It takes no real time.
    app = umqtt_app(tmp_path, polling(5), setup=held)
    with Bench(app=app) as bench:
        bench.start()
        with pytest.raises(UsageError, match="it listens to shed/ping"):
            measure_steadily(bench, send=["barn/ping=1"])
        result = measure_steadily(bench, send=["shed/ping=1"])
    assert (stalls(result), result.unseen) == ({"main.py:8"}, [])


def test_handlers_that_subscribe_one_by_one_are_all_listed_without_their_key(tmp_path):
    late = "for n in range(4):\n    client.check_msg()\n    time.sleep_ms(60)\n"
    loop = 'API_KEY = "late"\n' + late + "    client.subscribe(b'late/%d' % n)\n" + polling(5)
    unseen = measured(umqtt_app(tmp_path, loop), skip_s=5).unseen
    assert [each.name for each in unseen] == ["***/0", "***/1", "***/2", "***/3", "shed/ping"]


def test_a_timers_callback_under_mqnode_is_a_stall(tmp_path):
    timer = (
        "import machine\nmachine.Timer(0).init(period=300, callback=lambda _: time.sleep_ms(80))"
    )
    assert stalls(measured(write_app(tmp_path, timer), skip_s=5)) == {"app.py:8"}


def test_a_board_that_idles_between_a_timers_looks_is_not_said_to_compute(tmp_path):
    loop = (
        "import machine\nmachine.Timer(0).init(period=200, callback=lambda _: client.check_msg())"
    )
    result = measured(umqtt_app(tmp_path, loop), skip_s=10)
    assert result.findings[0].text.startswith(
        "A timer reads the socket at a polling interval of 20"
    )
    assert (result.blame[0].task, stalls(result)) == ("(idle)", set())
    assert not [each for each in result.blame if each.max_ms < 4 and each.every_s]


def test_a_crash_that_only_comes_later_is_found(tmp_path):
    loop = "for _ in range(600):\n    client.check_msg()\n    time.sleep_ms(500)\n1 / 0\n"
    result = measured(umqtt_app(tmp_path, loop), samples=2, skip_s=700)
    assert "ZeroDivisionError" in result.findings[0].text
    assert "main.py:14" in result.findings[0].text


THREADS = """
import _thread, machine
wdt = machine.WDT(timeout=5000)
def work():
    while True:
        wdt.feed()
        client.ping()
        time.sleep(2)
def listen():
    while True:
        client.check_msg()
        time.sleep_ms(200)
_thread.start_new_thread(print, ())
_thread.start_new_thread({}, ())
{}()
"""
OVER_TLS = "import ssl\nclient.ssl = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)\nclient.connect()\n"
COUNTED_PINGS = """
for passes in range(1 << 29):
    client.check_msg()
    time.sleep_ms(200 if passes < 20 else 5)
    if passes % 1000 == 0:
        client.ping()
"""


@pytest.mark.parametrize(
    ("loop", "skip_s"),
    [
        (THREADS.format("work", "listen"), 200),
        (THREADS.format("listen", "work"), 200),
        (COUNTED_PINGS, 1000),
        (OVER_TLS + polling(200) + "    client.ping()", 200),
    ],
    ids=["worker thread", "reader thread", "counted pings", "TLS"],
)
def test_skipping_makes_up_no_fault(tmp_path, loop, skip_s):
    with Bench(app=umqtt_app(tmp_path, loop, options="keepalive=10")) as bench:
        bench.start()
        until(lambda: bench.tap.events("listening"))
        result = measure_steadily(bench, skip_s=skip_s)
    assert result.coverage.skipped_s >= 200
    assert not {"crash", "downtime", "hang", "no-ping"} & set(codes(result))
    assert result.metrics["loop_delay_ms"].max < 390


def test_a_planned_restart_is_no_hang(tmp_path):
    loop = "import machine\nfor _ in range(600):\n    client.check_msg()\n    time.sleep(0.2)\n"
    result = measured(umqtt_app(tmp_path, loop + "machine.reset()"), samples=2, skip_s=700)
    assert (codes(result)[0], result.failure) == ("downtime", None)


@pytest.mark.parametrize("client", ["mqnode", "umqtt"])
def test_callbacks_during_one_wait_are_not_added_up(tmp_path, client):
    timer = "import machine\nmachine.Timer(0).init(period=200, callback=lambda _: time.sleep(.05))"
    listening = timer + "\nwhile True:\n    client.wait_msg()"
    app = write_app(tmp_path, timer) if client == "mqnode" else umqtt_app(tmp_path, listening)
    stall = measured(app, skip_s=10).blame[0]
    assert (stall.mean_ms, stall.every_s) == pytest.approx((50, 0.2), rel=0.2)


def test_measure_finds_the_stall_of_an_app_that_subtracts_ticks(tmp_path):
    loop = f"last = time.ticks_ms()\n{polling(50)}    if time.ticks_ms() - last > 60_000:\n"
    app = umqtt_app(tmp_path, loop + "        last = time.ticks_ms()\n        time.sleep(1)")
    result, _ = start_and_measure(Bench(app=app), Plan(samples=2, connects=1, skip_s=200))
    assert row(result, "time.sleep(1)").every_s == pytest.approx(60, rel=0.05)


def test_a_sleepers_wake_is_given_by_line_and_its_phases_add_up(tmp_path):
    loop = "import machine\ntime.sleep_ms(200)\ntime.sleep_ms(100)\nmachine.deepsleep(10)"
    with Bench(app=umqtt_app(tmp_path, loop)) as bench:
        bench.start()
        result = measure(bench, Plan(samples=1))
    means_ms = {each.place: each.mean_ms for each in result.blame if each.task == "time.sleep"}
    assert (means_ms["main.py:12"] >= 199, means_ms["main.py:13"] >= 99) == (True, True)
    phases = result.phases["awake_ms"].values()
    total_ms = sum(result.metrics["awake_ms"].samples)
    assert sum(sum(each.samples) for each in phases) == pytest.approx(total_ms, abs=0.1)


def test_the_longest_sleep_is_not_that_of_the_start(tmp_path):
    main = """
    from umqtt.simple import MQTTClient
    client = MQTTClient("shed", "192.168.1.5")
    client.connect()
    time.sleep(2)
    while True:
        time.sleep(300)
    """
    result = measured(project(tmp_path, main), samples=None, duration_s=0.5, skip_s=600)
    assert "was 300 s" in result.notes[0]


def test_power_save_is_named_and_not_counted_as_the_loops_and_connecting_ends_before_online(
    tmp_path,
):
    subscribing = "for n in range(5):\n    client.subscribe(b'shed/%d' % n)\n"
    loop = f"wlan.config(pm=wlan.PM_PERFORMANCE)\n{subscribing}{polling(30)}"
    result = measured(umqtt_app(tmp_path, loop), rate_per_s=20, connects=2)
    assert "power-save" in codes(result)
    assert "Cross-check" not in shown(result)
    assert result.metrics["connect_ms"].max < result.metrics["reset_to_online_ms"].max


def test_of_two_connections_that_subscribe_the_measured_one_is_named(tmp_path):
    second = 'two = MQTTClient("b", "b.invalid")\ntwo.set_callback(print)\ntwo.connect()\n'
    loop = f'{second}two.subscribe(b"barn")\n{polling(5)}    two.check_msg()\n'
    result = measured(umqtt_app(tmp_path, loop))
    assert "of the one for barn, not of the one for shed/ping" in result.unseen[0].name


def test_mqtt_as_is_not_told_of_check_msg(tmp_path):
    library = """
    import asyncio
    async def subscribe():
        await asyncio.sleep_ms(900)
    async def _handle_msg(client):
        while True:
            client.check_msg()
            await asyncio.sleep_ms(20)
    class MQTTClient:
        pass
    """
    main = """
    import asyncio, mqtt_as
    async def connected():
        await mqtt_as.subscribe()
    asyncio.create_task(connected())
    asyncio.run(mqtt_as._handle_msg(client))
    """
    app = umqtt_app(tmp_path, main)
    (app / "mqtt_as.py").write_text(textwrap.dedent(library))
    result = measured(app, skip_s=60)
    assert not stalls(result)
    assert "inside mqtt_as" in result.findings[0].remedy
    assert not [each for each in result.findings if "check_msg" in each.remedy]


SENSOR = """
import asyncio, ds18x20, machine, onewire
sensor = ds18x20.DS18X20(onewire.OneWire(machine.Pin(4)))
rom = sensor.scan()[0]
"""
USES = {
    "mqnode": "",
    "umqtt": "while True:\n    sensor.convert_temp()\n    pause(750)\n    sensor.read_temp(rom)\n",
    "asyncio": """
async def listen():
    while True:
        client.check_msg()
        await asyncio.sleep_ms(5)
async def main():
    asyncio.create_task(listen())
    while True:
        await read_temp()
asyncio.run(main())
""",
}


@pytest.mark.parametrize(
    "client", [key for key, each in REMEDIES["sleep"].items() if each.get("example")]
)
def test_each_remedys_example_cures_the_stall(tmp_path, client):
    code = SENSOR + REMEDIES["sleep"][client]["example"].replace("60_000", "3000") + USES[client]
    app = write_app(tmp_path, code) if client == "mqnode" else umqtt_app(tmp_path, code)
    result = measured(app, skip_s=7)
    assert not {"blocking-task", "polling-interval", "crash"} & set(codes(result))
    assert any("read_temp(rom)" in (each.text or "") for each in result.blame)
