import secrets

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from support.commands import mqrig  # noqa: F401


@pytest.fixture(scope="session")
def mosquitto():
    with Mosquitto(schemes=["mqtts"], options={"max_queued_messages": 0}) as broker:
        yield broker


@pytest.fixture
def prefix():
    return f"test-{secrets.token_hex(4)}"
