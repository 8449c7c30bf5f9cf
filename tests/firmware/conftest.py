import pytest

from mqrig.brokers.mosquitto import Mosquitto
from support.field import Field


@pytest.fixture(scope="session")
def mosquitto():
    with Mosquitto(schemes=["mqtts"], names=["broker.test"]) as broker:
        yield broker


@pytest.fixture
def field(mosquitto, tmp_path):
    with Field(mosquitto, tmp_path) as field:
        yield field
