"""Fixtures that several folders of tests share."""

import pytest

from mqrig.brokers.rabbitmq import RabbitMQ
from support.servers import Postgres, require_rabbitmq


@pytest.fixture(scope="session")
def rabbitmq():
    """One node for all tests, since it takes seconds to start: use names of your own on it."""
    require_rabbitmq()
    with RabbitMQ(schemes=["mqtts", "amqps"]) as broker:
        yield broker


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "rabbitmq" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("rabbitmq"))
