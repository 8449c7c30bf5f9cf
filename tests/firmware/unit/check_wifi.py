import sys

from fakes import advance

from mqnode.uptime import uptime_ms


class Station:
    """Like the ESP32's, it still says that it is connected just after `disconnect`."""

    STA_IF = PM_NONE = 0

    def WLAN(self, _interface):  # noqa: N802
        self.ssid, self.left_ms, self.joined_ms = "old", 10**6, 10**6
        return self

    def isconnected(self):
        return not self.left_ms <= uptime_ms() < self.joined_ms

    def disconnect(self):
        self.left_ms = min(self.left_ms, uptime_ms() + 20)

    def connect(self, ssid, _password):
        self.ssid, self.joined_ms = ssid, uptime_ms() + 200

    def config(self, _name=None, pm=None):
        return self.ssid

    def active(self, _on=None):
        return True

    def hostname(self, _name):
        pass

    def ifconfig(self):
        return ("192.0.2.1",)


def new_wifi(ssid):
    sys.modules["network"] = Station()
    from mqnode.wifi import Wifi

    return Wifi({"ssid": ssid}, "n")


def join_ms(wifi):
    started_ms = uptime_ms()
    for _ in wifi.join():
        advance(2)
    return uptime_ms() - started_ms


def test_a_network_that_was_just_left_is_joined_again():
    wifi = new_wifi("old")
    assert join_ms(wifi) == 0
    wifi.leave()
    assert join_ms(wifi) == 200


def test_the_network_of_older_settings_is_not_taken_for_the_new_one():
    assert join_ms(new_wifi("new")) == 200
