"""Turns `--broker` into a private broker that we run, or somebody else's that we visit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from mqrig.brokers.base import PrivateBroker
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import UsageError
from mqrig.mqtt.address import BrokerAddress
from mqrig.settings import Settings

log = logging.getLogger(__name__)

PRIVATE_KINDS = ("mosquitto", "rabbitmq")
# With the stock 1,000, a burst from the board would outrun a busy host and be lost unnoticed.
_ROOMY = {"max_queued_messages": 1_000_000, "max_queued_bytes": 2**28}


@dataclass(frozen=True)
class Broker:
    address: BrokerAddress
    """As the host reaches it."""
    private: PrivateBroker | None = None

    @property
    def remote(self) -> bool:
        """Off this machine, so traffic must be polite."""
        return self.private is None and self.address.remote

    def address_for(self, scheme: str) -> BrokerAddress:
        if scheme == self.address.scheme:
            return self.address
        if self.private is None:
            raise UsageError(f"{self.address} has no known {scheme}:// port; leave out --broker")
        return self.private.address_for(scheme)

    def address_like(self, settings: Settings) -> BrokerAddress:
        """For a board: a private broker has TLS if the settings' one has, which it stands for."""
        url = settings.broker.url
        if self.private and url and BrokerAddress.parse(url).tls:
            return self.address_for("mqtts")
        return self.address

    def describe(self) -> dict[str, str]:
        if self.private is None:
            return {"kind": "outside", "url": str(self.address)}
        kind, version = self.private.kind, self.private.version
        return {"kind": kind, "version": version, "url": str(self.address)}


def choose_broker(
    option: BrokerAddress | str | None, settings: Settings, follow_settings: bool = True
) -> BrokerAddress | str:
    """An outside broker's address, or the kind of private one. Nothing is started.

    A rehearsal must not reach live devices, so the settings' broker is followed only on loopback.
    """
    if isinstance(option, str) and option.lower() in PRIVATE_KINDS:
        return option.lower()
    address = settings.broker_address(option)
    if address is None:
        return PRIVATE_KINDS[0]
    if option is not None or (follow_settings and address.is_loopback):
        return address
    log.info("Using a private broker, not the settings' %s; --broker URL chooses one", address)
    return PRIVATE_KINDS[0]


def choose_for_board(
    option: BrokerAddress | str | None, settings: Settings, follow_settings: bool = True
) -> BrokerAddress | str:
    choice = choose_broker(option, settings, follow_settings)
    if isinstance(choice, BrokerAddress) and choice.websocket:
        raise UsageError("--broker: a board has no WebSocket; use mqtt:// or mqtts://")
    return choice


@contextmanager
def open_broker(choice: BrokerAddress | str, **options: Any) -> Iterator[Broker]:
    """The options are those of a private broker; an outside one is what it is."""
    if isinstance(choice, BrokerAddress):
        yield Broker(choice)
        return
    make: Callable[..., PrivateBroker] = partial(Mosquitto, any_certificate=True, options=_ROOMY)
    if choice == "rabbitmq":
        from mqrig.brokers.rabbitmq import RabbitMQ

        make = RabbitMQ
    with make(**options) as private:
        yield Broker(private.address, private)
