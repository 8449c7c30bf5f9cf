"""`[wifi]` and `[ethernet]`."""

from ipaddress import IPv4Address, IPv4Interface
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from mqrig.settings.section import MAX_FALLBACKS, Section

Gpio = Annotated[int, Field(ge=0, le=54)]
_SPI_CHIPS = ("W5500", "DM9051", "KSZ8851SNL")
_SPI_PINS, _RMII_PINS = ("sck", "mosi", "miso", "cs", "interrupt"), ("mdc", "mdio")


class StaticAddress(Section):
    address: Annotated[IPv4Interface, Field(strict=False)]
    gateway: Annotated[IPv4Address, Field(strict=False)]
    dns: Annotated[IPv4Address | None, Field(strict=False)] = None

    @model_validator(mode="after")
    def _gateway_is_reachable(self) -> Self:
        if self.gateway not in self.address.network:
            raise ValueError(
                'the gateway is outside the network; write address = "192.168.1.50/24"'
            )
        return self


def _ssid(ssid: str) -> str:
    if not 1 <= len(ssid.encode()) <= 32:
        raise ValueError("a network name has 1 to 32 bytes; copy it from the router")
    return ssid


def _password(password: SecretStr) -> SecretStr:
    if password and not 8 <= len(password.get_secret_value().encode()) <= 64:
        raise ValueError("WPA passwords have 8 to 64 characters; leave it out if there is none")
    return password


class WifiNetwork(Section):
    ssid: Annotated[str, AfterValidator(_ssid)]
    password: Annotated[SecretStr, AfterValidator(_password)] | None = None
    power_save: bool = False
    txpower_dbm: Annotated[float, Field(ge=2, le=20)] | None = None
    static: StaticAddress | None = None


class Wifi(WifiNetwork):
    fallback: list[WifiNetwork] = Field(default_factory=list, max_length=MAX_FALLBACKS)


class Ethernet(Section):
    phy: Literal[
        "LAN8710", "LAN8720", "IP101", "RTL8201", "DP83848", "KSZ8041", "KSZ8081",
        "W5500", "DM9051", "KSZ8851SNL",
    ]  # fmt: skip
    phy_addr: Annotated[int, Field(ge=0, le=31)] = 0
    mdc: Gpio | None = None
    mdio: Gpio | None = None
    power: Gpio | None = None
    clock_in: Gpio | None = None
    clock_out: Gpio | None = None
    sck: Gpio | None = None
    mosi: Gpio | None = None
    miso: Gpio | None = None
    cs: Gpio | None = None
    interrupt: Gpio | None = None
    static: StaticAddress | None = None

    @model_validator(mode="after")
    def _pins_suit_the_chip(self) -> Self:
        needed: tuple[str, ...] = _RMII_PINS
        foreign: tuple[str, ...] = _SPI_PINS
        if self.phy in _SPI_CHIPS:
            needed, foreign = _SPI_PINS, (*_RMII_PINS, "clock_in", "clock_out")
        if missing := [pin for pin in needed if getattr(self, pin) is None]:
            raise ValueError(f"the {self.phy} needs the pins {', '.join(missing)}; add them")
        if extra := [pin for pin in foreign if getattr(self, pin) is not None]:
            raise ValueError(f"the {self.phy} has no {extra[0]}; take it out")
        if None not in (self.clock_in, self.clock_out):
            raise ValueError("give clock_in or clock_out, not both")
        return self
