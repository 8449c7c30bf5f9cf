import itertools
import random

import pytest

from mqrig.errors import UsageError
from mqrig.mqtt import pacing
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.pacing import Pacer

REMOTE = BrokerAddress("broker.example", 1883)
LOCAL = BrokerAddress("127.0.0.1", 1883)


class Clock:
    now_s = 0.0

    def monotonic(self):
        return self.now_s

    def sleep(self, duration_s):
        self.now_s += duration_s


@pytest.fixture(autouse=True)
def simulated_time(monkeypatch):
    monkeypatch.setattr(pacing, "time", Clock())


def paced(address, local_per_s, asked_per_s, probes, messages):
    """When each message goes out, in simulated time."""
    random.seed(1)
    pacer = Pacer.for_broker(address, local_per_s, asked_per_s)
    times_s = []
    for _ in range(probes):
        pacer.next_probe(messages)
        times_s += [pacing.time.now_s] * messages
    return times_s


@pytest.mark.parametrize("messages", [1, 2, 3])
def test_a_remote_broker_gets_two_probes_a_second_and_never_over_ten_messages(messages):
    times_s = paced(REMOTE, 100, None, 5000, messages)
    assert 1.6 < 5000 / times_s[-1] < 2.1
    assert min(later - earlier for earlier, later in zip(times_s, times_s[10:], strict=False)) > 1


@pytest.mark.parametrize(
    ("address", "local_per_s", "asked_per_s", "expected_per_s"),
    [(LOCAL, 100, None, 100), (LOCAL, 100, 5, 5), (REMOTE, 100, 50, 50), (REMOTE, 0.5, None, 0.5)],
)
def test_the_rate_follows_the_broker_and_the_user(
    address, local_per_s, asked_per_s, expected_per_s
):
    times_s = paced(address, local_per_s, asked_per_s, 5000, 1)
    assert 5000 / times_s[-1] == pytest.approx(expected_per_s, rel=0.05)


def test_gaps_are_exponential_so_that_probes_cannot_lock_to_a_loop():
    gaps_s = [b - a for a, b in itertools.pairwise(paced(LOCAL, 10, None, 5000, 1))]
    assert sum(gap > 0.1 for gap in gaps_s) / len(gaps_s) == pytest.approx(0.368, abs=0.03)


def test_other_messages_go_at_once_until_the_ceiling():
    pacer = Pacer(2, 10)
    pacer.admit(10)
    assert pacing.time.now_s == 0
    pacer.admit()
    assert pacing.time.now_s > 1


@pytest.mark.parametrize("rate", [0, -1, float("nan"), float("inf")])
def test_a_senseless_rate_is_refused(rate):
    with pytest.raises(UsageError, match="--rate"):
        Pacer.for_broker(LOCAL, 10, rate)


def test_a_broker_on_the_local_network_is_told_from_a_hosted_one():
    nearby = ["192.168.1.10", "10.0.0.2", "fd00::1", "homeassistant.local", "pi", "pi.lan"]
    hosted = ["broker.example", "a1.iot.example", "local.example", "8.8.8.8", "2600::1"]
    assert [host for host in nearby + hosted if BrokerAddress(host, 1883).is_nearby] == nearby
