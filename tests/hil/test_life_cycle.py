"""Status through each kind of outage, on the app that --mqrig-app names."""


def test_online_is_retained(rig):
    assert rig.retained("status").text == "online"


def test_an_orderly_stop_says_offline(rig):
    rig.stop()
    rig.wait_for_status("offline")
    rig.wait_for_log("INFO +stopped")
    assert rig.retained("status").text == "offline"


def test_a_power_cut_fires_the_will(rig):
    rig.cut_power()
    rig.wait_for_status("offline")
    assert rig.retained("status").text == "offline"
    rig.restore_power()
    rig.wait_for_status("online")


def test_back_after_a_dropped_link(rig):
    rig.drop_link()
    rig.wait_for_status("offline")
    rig.wait_for_status("online")
    assert rig.retained("status").text == "online"


def test_back_after_losing_wifi(rig):
    rig.drop_wifi(for_ms=300)
    rig.wait_for_log("wifi joined")
    rig.wait_for_status("online")
