import pytest

from mqrig.brokers.mosquitto import Mosquitto
from support.contest import Arena


@pytest.fixture(scope="session")
def arena(tmp_path_factory):
    return Arena(tmp_path_factory.mktemp("arena"))


@pytest.fixture(scope="module")
def address():
    with Mosquitto() as broker:
        yield broker.address
