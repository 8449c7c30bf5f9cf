"""The optional modules, in cases that need exact times or exact bytes."""

import sys

import fakes
from fakes import advance

from mqnode import Node


class Pin:
    IN, OUT, OPEN_DRAIN, PULL_UP = 1, 3, 7, 2
    by_number = {}

    def __init__(self, number, *_, value=1):
        self._level = value
        self.by_number[number] = self

    def irq(self, handler):
        self._handler = handler

    def toggle_after(self, *waits_ms):
        """While the loop is held."""
        for wait_ms in waits_ms:
            advance(wait_ms)
            self._level ^= 1
            self._handler(self)

    def value(self, level=None):
        if level is not None:
            self._level = level
        return self._level


class Drivers:
    """Both `onewire` and `ds18x20`, with one sensor whose scratchpad passes the CRC."""

    OneWireError = LookupError
    scratchpad = b""

    def __init__(self):
        self.OneWire = self.DS18X20 = self.reset = self.select_rom = self.writebyte = lambda _: self
        self.ow = self

    def scan(self):
        return [bytearray(b"\x28" + bytes(7))]

    def read_scratch(self, _rom):
        return self.scratchpad


fakes.machine.Pin = Pin
drivers = sys.modules["onewire"] = sys.modules["ds18x20"] = Drivers()

from mqnode.input import Input  # noqa: E402
from mqnode.relay import Relay  # noqa: E402
from mqnode.setpoint import Setpoint  # noqa: E402
from mqnode.thermometer import Thermometer  # noqa: E402


def new_node():
    node = Node(fakes.settings(id="n"))
    node.link.retry_in(10**8)
    return node


def run(node, duration_ms):
    for _ in range(duration_ms // 10):
        advance(10)
        node.step()


def test_scratchpads_give_the_data_sheets_temperatures_or_a_fault():
    node = new_node()
    sensor, rest = Thermometer(node, 5), b"\x4b\x46\x7f\xff\x0c\x10\x00"
    for drivers.scratchpad, temp_c, fault in (
        (b"\x91\x01" + rest, 25.0625, None),
        (b"\x00\x00" + rest, 0, None),
        (b"\xf8\xff" + rest, -0.5, None),
        (b"\x5e\xff" + rest, -10.125, None),
        (b"\x50\x05" + rest, None, "power"),
        (b"\xff\x07" + rest, None, "power"),
        (bytes(9), None, "shorted"),
    ):
        got = []
        sensor.read(got.append)
        run(node, 800)
        assert (got, sensor.fault) == ([temp_c], fault)


def rested_almost(node):
    pump = Relay(node, "pump", 4, max_on_ms=100, rest_ms=1000)
    pump.on()
    run(node, 1000)
    return pump


def test_an_off_late_in_a_rest_holds_the_rule_for_a_whole_one():
    node = new_node()
    pump = rested_almost(node)
    pump.relay_command(b"off")
    for wait_ms, is_on in ((990, False), (10, True)):
        run(node, wait_ms)
        pump.follow(True)
        assert pump.is_on == is_on


def test_an_off_does_not_prolong_the_rest_for_an_on():
    node = new_node()
    pump = rested_almost(node)
    pump.relay_command(b"off")
    run(node, 110)
    pump.relay_command(b"on")
    assert pump.is_on


def compressor(node, name, max_on_ms=60_000):
    return Relay(node, name, 4, max_on_ms=max_on_ms, rest_ms=100, min_on_ms=500, min_off_ms=90_000)


def lasts_ms(node, relay, wish, step_ms=10):
    """Until it switches, with `wish` called at each step."""
    was_on, started_ms = relay.is_on, node.clock.uptime_ms()
    while relay.is_on == was_on:
        advance(step_ms)
        node.step()
        wish()
    return node.clock.uptime_ms() - started_ms


def test_a_rule_a_call_and_a_command_all_keep_the_least_times():
    node = new_node()
    relay = compressor(node, "least")
    assert relay.on()
    for switch in (
        relay.follow,
        lambda on: relay.on() if on else relay.off(),
        lambda on: relay.relay_command(b"on" if on else b"off"),
    ):
        switch(False)
        assert lasts_ms(node, relay, bool) == 500
        assert lasts_ms(node, relay, lambda: switch(True), 1000) == 90_000  # noqa: B023


def test_an_on_takes_back_a_stop_that_waits_but_the_rule_cannot_take_back_a_commands():
    node = new_node()
    relay = compressor(node, "back")
    relay.on()
    relay.follow(False)
    relay.follow(True)
    run(node, 600)
    assert relay.is_on
    relay = compressor(node, "held")
    relay.on()
    relay.relay_command(b"off")
    assert lasts_ms(node, relay, lambda: relay.follow(True)) == 500


def test_each_cut_off_wins_over_the_least_time_on():
    node = new_node()
    short, cut, stopped = (compressor(node, name, 200) for name in ("short", "cut", "stopped"))
    assert short.on()
    assert lasts_ms(node, short, bool) == 200
    for relay, end in (cut, cut.cut_off), (stopped, lambda: node.stop(connect=False)):
        assert relay.on()
        end()
        assert not relay.is_on


def test_no_run_starts_that_the_maximum_would_cut_short():
    node = new_node()
    relay = Relay(node, "rests", 4, max_on_ms=800, rest_ms=5000, min_on_ms=500, min_off_ms=100)
    assert relay.on()
    assert lasts_ms(node, relay, relay.off) == 500
    assert lasts_ms(node, relay, relay.on) == 5000


def test_the_least_time_off_holds_across_each_kind_of_reset():
    machine = fakes.machine
    for cause, off_ms, left_ms in (
        (machine.WDT_RESET, 0, 90_000),
        (machine.HARD_RESET, 70_000, 20_000),
        (machine.DEEPSLEEP_RESET, 70_000, 20_000),
        (machine.PWRON_RESET, 70_000, 90_000),  # It cannot know how long it has been off.
    ):
        node = new_node()
        relay = compressor(node, "reset%d" % cause)
        assert relay.on()
        if off_ms:
            relay.cut_off()
        for _ in range(off_ms // 1000):
            advance(1000)
            node.step()
        fakes.reboot(cause)
        node = new_node()
        relay = compressor(node, relay.name)
        assert lasts_ms(node, relay, relay.on, 1000) == left_ms


def new_button():
    node, changes = new_node(), []
    Input(node, "button", 6).on_change(changes.append)
    return node, Pin.by_number[6], changes


def test_an_input_passes_over_bounces_and_glitches():
    node, pin, changes = new_button()
    pin.toggle_after(100, 19)
    run(node, 100)
    assert changes == []
    pin.toggle_after(0, 1, 3, 2, 5)
    run(node, 100)
    pin.toggle_after(0, 4, 4)
    run(node, 100)
    assert changes == [True, False]


def test_an_input_keeps_each_press_while_the_loop_is_held():
    node, pin, changes = new_button()
    pin.toggle_after(*[20, 1, 1, 20, 2, 2] * 100)
    assert changes == []
    run(node, 100)
    assert changes == [True, False] * 100


def test_an_input_keeps_a_press_that_begins_while_the_loop_looks_at_the_pin():
    node, pin, changes = new_button()

    def read_and_be_interrupted():
        del pin.value
        pin.toggle_after(0)
        return 1

    pin.value = read_and_be_interrupted
    node.step()
    pin.toggle_after(100)
    run(node, 100)
    assert changes == [True, False]


def test_an_input_follows_its_pin_although_an_interrupt_was_lost():
    node, pin, changes = new_button()
    pin.value(0)
    run(node, 150)
    assert changes == [True]


def test_the_last_of_many_set_points_outlasts_the_sleep_before_which_it_came():
    node = new_node()
    limit = Setpoint(node, "limit", 0, low=0, high=99)
    node.stop(connect=False)
    for value in range(50):
        limit.setpoint_command(b"%d" % value)
    assert node.load("setpoints")["values"]["limit"] < 25
    for cause in fakes.machine.DEEPSLEEP_RESET, fakes.machine.PWRON_RESET:
        fakes.reboot(cause)
        assert Setpoint(new_node(), "limit", 0, low=0, high=99).value == 49
