"""What the broker is told about the node, and what it keeps."""

import re

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.mqtt.client import Client
from support.field import Field


def test_a_late_will_does_not_leave_a_live_node_offline(field):
    field.start().wait_status("online")
    field.client.publish(field.topic("status"), "offline", retain=True)
    field.until(lambda: field.statuses() == ["online", "offline", "online"])
    assert field.retained()["status"].text == "online"
    assert len(field.proxy.connections) == 1


def test_publishes_keep_their_order_whether_or_not_they_had_to_queue(field):
    field.start("""
        @node.command("burst")
        def burst(payload):
            for number in range(60):
                node.publish("numbers/" + node.id, str(number), number % 2)

        node.run()
    """).wait_status("online")
    numbers = field.client.subscribe(f"numbers/{field.id}", qos=0)  # At QoS 1 the broker reorders.
    field.client.publish(field.topic("set/burst"), "now")
    assert [numbers.wait().json() for _ in range(60)] == list(range(60))


def test_stop_delivers_everything_says_offline_once_and_ends_run(field):
    field.start("""
        @node.command("stop")
        def stop(payload):
            for number in range(100):
                node.telemetry(number)
            node.stop()
            print("after stop", node.backlog)

        node.run()
        print("after run")
    """).wait_status("online")
    field.client.publish(field.topic("set/stop"), "now")
    field.log.wait_for("after run")
    assert "after stop 0" in field.log.text()
    assert field.retained()["status"].text == "offline"
    assert [reading["data"] for reading in field.wait("telemetry", 100)] == list(range(100))
    assert field.statuses() == ["online", "offline"]
    assert field.board.open_sockets == 0


def test_stop_keeps_its_deadline_on_a_silent_link_and_saves_the_readings(field):
    field.start("""
        @node.every(20)
        def sample():
            node.telemetry(1)
            print("backlog", node.backlog)

        node.run()
    """).wait("telemetry")
    field.proxy.strand()
    field.log.wait_for(r"^backlog \d\d", since=field.log.mark())
    field.board.interrupt()
    stopped = field.log.wait_for("stopped", timeout_s=10)
    field.board.reset()
    first_boot = field.json("telemetry")[0]["boot"]
    field.until(lambda: field.json("telemetry")[-1]["boot"] != first_boot)
    earlier = {r["seq"] for r in field.json("telemetry") if r["boot"] == first_boot}
    assert earlier == set(range(len(earlier)))
    assert len(earlier) > 10
    assert stopped.uptime_s < 10


def test_a_broker_that_lost_everything_is_refilled(tmp_path):
    app = """
        node.state("door", "open")
        node.subscribe("other/+", lambda *message: node.state("heard", message), 1)
        node.run()
    """
    with Mosquitto() as broker, Field(broker, tmp_path) as field:
        field.start(app).wait("state/door")
        field.until(lambda: field.json("state/door")[-1]["ts"])
        before = field.json("state/door")[-1]
        broker.restart()
        field.until(lambda: len(field.retained()) == 4)
        retained = field.retained()
        assert sorted(retained) == ["health", "info", "state/door", "status"]
        assert retained["state/door"].json() == before
        assert retained["info"].json()["connects"] == 2
        field.client.wait_connected()
        field.client.publish("other/é", "温")
        assert field.wait("state/heard")[0]["value"] == ["other/é", "温", False]


def test_a_client_id_in_use_elsewhere_is_named(field):
    field.start().wait_status("online")
    with Client(field.broker.address, client_id=field.id):
        field.log.wait_for("client id in use elsewhere")


def test_a_wrong_password_is_named_and_never_logged(tmp_path):
    with Mosquitto(login=True) as broker, Field(broker, tmp_path) as field:
        field.start(address={"password": "hunter2-wrong"})
        field.log.wait_for("mqtt failed: .*not authorized; check the user name and password")
        assert "hunter2" not in field.log.text()
        field.start().wait_status("online")
        assert broker.address.password not in field.log.text()


def test_a_wrong_wifi_password_is_named(field):
    field.board.set_wifi(True, wrong_password=True)
    field.start(wifi={"ssid": "home", "txpower_dbm": 15})  # So it tries no other power.
    field.log.wait_for("wifi failed: .*wrong password")


def test_a_message_larger_than_the_heap_costs_nothing(field):
    app = "node.command('size')(lambda payload: node.state('size', len(payload)))\nnode.run()"
    field.start(app, loop={"health_s": 1}).wait_status("online")
    field.client.publish(field.topic("set/size"), bytes(1_990_000))  # Mosquitto 2.1 takes 2 MB.
    field.client.publish(field.topic("set/size"), bytes(4096))
    assert [state["value"] for state in field.wait("state/size")] == [4096]
    field.until(lambda: any(health["oversize"] == 1 for health in field.json("health")))
    assert len(field.proxy.connections) == 1


def test_malformed_bytes_cost_one_reconnect(field):
    field.start().wait_status("online")
    for connects, junk in enumerate((b"\xff\xff\xff", b"\x30\x04\x00\x02\xc3\x28"), 2):
        field.proxy.inject(junk)
        field.until(lambda: field.json("info")[-1]["connects"] == connects)  # noqa: B023
    assert len(field.proxy.connections) == 3
    assert field.log.wait_for("not MQTT")
    assert field.log.wait_for("not UTF-8")


def test_half_a_packet_does_not_hold_the_schedule(field):
    app = "node.every(20)(lambda: node.telemetry(1, qos=0))\nnode.run()"
    field.start(app, broker={"keepalive_s": 60}).wait("health")
    field.proxy.inject(b"\x30\x7f\x00\x01t")
    field.wait("telemetry", len(field.messages("telemetry")) + 20)
    assert len(field.proxy.connections) == 1


def test_a_backlog_does_not_hold_up_commands(field):
    field.proxy.delay(20)
    field.start("""
        node.settings["outbox"]["drain_rate"] = 0
        for number in range(1500):
            node.telemetry(number)
        node.command("ping")(lambda payload: node.state("backlog", node.backlog))
        node.run()
    """).wait_status("online")
    field.client.publish(field.topic("set/ping"), "1")
    assert field.wait("state/backlog")[0]["value"] > 100
    field.proxy.heal()
    assert [reading["data"] for reading in field.wait("telemetry", 1500)] == list(range(1500))


def test_a_full_flash_does_not_stop_the_node_and_health_counts_the_loss(field):
    field.board.set_flash_full(True)
    field.start("for number in range(1000):\n    node.telemetry(number)\nnode.run()")
    dropped = field.wait("health")[0]["dropped"]
    readings = field.wait("telemetry", 1000 - dropped)
    assert 0 < dropped < 900
    assert [reading["seq"] for reading in readings] == list(range(dropped, 1000))
    assert "is it full?" in field.wait("log")[0]["text"]


def test_probes_cannot_disturb_a_deployed_node(field):
    field.start().wait_status("online")
    field.client.publish(field.topic("probe/in/control"), '{"id": 1, "do": "stop"}')
    field.client.publish(field.topic("probe/in/gaps"), b"\xff junk")
    field.client.publish(field.topic("probe/in/echo"), b"\xff\n")
    (echo,) = field.until(lambda: field.messages("probe/out/echo"))
    assert echo.payload.partition(b"\n")[2] == b"\xff\n"
    assert not field.messages("probe/out/control")
    assert field.statuses() == ["online"]


def test_the_node_runs_as_an_asyncio_task(field):
    field.start("""
        import asyncio

        async def main():
            task = asyncio.create_task(node.run_async())
            for number in range(3):
                node.telemetry(number)
                await asyncio.sleep_ms(20)
            while node.backlog:
                await asyncio.sleep_ms(20)
            task.cancel()
            await asyncio.sleep_ms(20)
            print("running:", node.running)

        asyncio.run(main())
    """)
    field.log.wait_for("running: False")
    field.wait_status("offline")
    assert [reading["data"] for reading in field.json("telemetry")] == [0, 1, 2]


def test_what_the_app_or_asyncio_prints_has_the_places_of_the_source(field):
    field.start("""
        import asyncio
        from mqnode import print_exception

        async def fail():
            node.publish("a/+", "")

        async def main():
            asyncio.create_task(node.run_async())
            try:
                node.publish("a/#", "")
            except ValueError as error:
                print_exception(error)
            asyncio.create_task(fail())
            await asyncio.sleep(600)

        asyncio.run(main())
    """)
    field.log.wait_for(r"^ValueError: wildcards .*'a/\+'", 30, 0)
    said = field.log.text()
    assert "Task exception wasn't retrieved" in said
    assert len(re.findall(r'File "mqnode/core/node.py", line \d+, in publish', said)) == 2
    assert 'File "mqnode"' not in said


def test_subscribing_in_on_connect_does_not_multiply_the_handler(field):
    app = """
        def handler(topic, payload, retained):
            print("handled")

        node.on_connect(lambda: node.subscribe(node.topic("x"), handler))
        node.command("end")(lambda _: print("end"))
        node.run()
    """
    field.start(app)
    for count in (1, 2, 3):
        field.until(lambda count=count: field.statuses().count("online") >= count)
        if count < 3:
            field.proxy.reset()
    field.client.publish(field.topic("x"), "1")
    field.client.publish(field.topic("set/end"), "1")
    field.log.wait_for("^end$")
    assert field.log.text().count("handled") == 1


def test_stop_after_ctrl_c_inside_a_connect_step(field):
    app = """
        def interrupted():
            del node.link.wifi.set_power_save
            raise KeyboardInterrupt  # As Ctrl-C anywhere within Link._connect.

        node.link.wifi.set_power_save = lambda on: interrupted()
        node.telemetry(1)
        try:
            while True:
                node.step()
        finally:
            node.stop()
    """
    field.start(app).log.wait_for("stopped|crashed")
    assert "online as" not in field.log.text(), field.log.text()
    assert "crashed" not in field.log.text(), field.log.text()


def test_a_connack_that_lay_unread_past_the_deadline_is_no_timeout(field):
    field.proxy.delay(20)
    field.start("""
        while node.link.phase != "mqtt":
            node.step()
        while not node.link.poller.poll(100):
            pass
        node.link.retry_in(0)
        node.run()
    """).wait_status("online")
    assert "failed" not in field.log.text()


def test_under_asyncio_only_the_time_beyond_the_nodes_own_wait_is_the_apps(field):
    field.start("""
        import asyncio
        from mqgaps import Recording

        async def main():
            asyncio.create_task(node.run_async())
            while not node.online:
                await asyncio.sleep_ms(20)
            node.gaps.record(recording := Recording("", 0, 0))
            time.sleep_ms(80)
            await asyncio.sleep_ms(800)
            node.state("tasks", recording.report(0)["tasks"])
            await asyncio.sleep(60)

        asyncio.run(main())
    """)
    tasks = field.wait("state/tasks")[0]["value"]
    assert tasks["(app loop)"][2] >= 80_000
    assert tasks["(wait)"][0] > tasks["(app loop)"][0]


def test_under_asyncio_tasks_and_handlers_may_be_async(field):
    app = """
        import asyncio

        @node.every(20)
        async def sample():
            node.telemetry("begin")
            await asyncio.sleep_ms(70)
            node.telemetry("end")

        @node.command("fail")
        async def fail(payload):
            await asyncio.sleep_ms(1)
            raise ValueError(payload.decode())

        asyncio.run(node.run_async())
    """
    field.start(app, loop={"health_s": 1}).wait_status("online")
    field.client.publish(field.topic("set/fail"), "no sensor")
    field.log.wait_for("fail failed: ValueError: no sensor")
    field.until(
        lambda: any(each["errors"] == 1 and each["skipped"] for each in field.json("health"))
    )
    assert [each["data"] for each in field.wait("telemetry", 6)[:6]] == ["begin", "end"] * 3


def test_overlapping_filters_give_each_handler_each_message_once(field):
    field.start("""
        runs = []
        node.command("pump")(runs.append)
        node.command("tell")(lambda _: node.state("runs", runs))
        node.subscribe("devices/+/set/pump", lambda *_: runs.append("any"))
        wide = "+/%s/+/pump" % node.id  # Other nodes have left retained states at this broker.
        node.on_connect(lambda: node.subscribe(wide, lambda *_: runs.append("wide")))
        node.run()
    """).wait("health")
    for name in ("pump", "pump", "tell"):
        field.client.publish(field.topic(f"set/{name}"), "on")
    assert field.wait("state/runs")[0]["value"] == ["on", "any", "wide"] * 2
