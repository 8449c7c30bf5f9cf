import time

import pytest

pytestmark = pytest.mark.mqrig(app="app.py")


def test_telemetry_is_timestamped_in_order_and_not_retained(rig):
    first, second = rig.wait_for_telemetry(), rig.wait_for_telemetry()
    assert (first["seq"], second["seq"], first["data"]) == (0, 1, {"text": "21.5 °C"})
    assert first["boot"] == second["boot"]
    assert first["up"] < second["up"]
    assert rig.retained("telemetry") is None
    # A network without a time server gives no timestamps at all, never wrong ones.
    if second["ts"] is not None or rig.board.kind == "virtual":
        assert second["ts"] / 1000 == pytest.approx(time.time(), abs=120)


def test_no_reading_is_lost_in_an_outage(rig):
    last = rig.wait_for_telemetry()["seq"] + 8
    rig.drop_link(for_ms=600)
    rig.wait_for_telemetry(lambda reading: reading["seq"] >= last)
    assert {each.json()["seq"] for each in rig.messages("telemetry")} >= set(range(last))


def test_a_command_sets_state_even_after_a_handler_failed(rig):
    rig.command("fail")
    rig.wait_for_log("ERROR .*ValueError: planted")
    rig.command("echo", "größer")
    rig.wait_for_state("echo", "größer")
    assert rig.retained("state/echo").json()["value"] == "größer"


def test_a_retained_command_is_ignored(rig):
    rig.publish("set/echo", "stale", retain=True)
    rig.wait_for_state("echo", "stale")
    rig.reset()
    rig.wait_for_status("online")
    rig.command("echo", "fresh")
    assert rig.wait_for_state("echo") == "fresh"


def test_a_restarted_broker_is_refilled_and_obeyed(rig):
    rig.command("echo", "before")
    rig.wait_for_state("echo", "before")
    rig.restart_broker()
    rig.wait_for_status("online")
    rig.wait_for_state("echo", "before")
    rig.command("echo", "after")
    rig.wait_for_state("echo", "after")
