"""`[broker]`."""

import dataclasses
import os
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from mqrig.mqtt.address import BrokerAddress
from mqrig.settings.presets import PRESETS, Preset, PresetName, preset_for
from mqrig.settings.section import (
    MAX_FALLBACKS,
    ONE_OR_SEVERAL,
    PASSWORD_VARIABLES,
    Credentials,
    ExistingFile,
    check_fields,
)


def _url(url: str) -> str:
    address = BrokerAddress.parse(url)
    if address.websocket:
        raise ValueError("a board has no WebSocket; use the broker's mqtt:// or mqtts:// port")
    if re.fullmatch(r"[\d.]+", address.host) and re.search(r"\b0\d", address.host):
        raise ValueError("leave out the address's leading zeros, since 010 would be read as 8")
    return url


def _client_id(text: str) -> str:
    if not (0 < len(text.encode()) <= 128 and text.isprintable()):
        raise ValueError("use 1 to 128 printable characters")
    check_fields(text, {"id"})
    return text


class Endpoint(Credentials):
    """Where a broker is, and the login for it."""

    url: Annotated[str, AfterValidator(_url)] | None = Field(default=None, repr=False)
    ca: Annotated[list[ExistingFile], ONE_OR_SEVERAL] = Field(default_factory=list)

    @model_validator(mode="after")
    def _certificates_need_tls(self) -> Self:
        if (self.ca or self.cert) and self.address and not self.address.tls:
            raise ValueError("certificates are set but the url is not encrypted; use mqtts://")
        return self

    @property
    def address(self) -> BrokerAddress | None:
        if self.url is None:
            return None
        return self._with_certificates(self._with_login(BrokerAddress.parse(self.url)))

    def _with_login(self, address: BrokerAddress) -> BrokerAddress:
        password = self.password.get_secret_value() if self.password else None
        return _log_in(address, self.username, password)

    def _with_certificates(self, address: BrokerAddress) -> BrokerAddress:
        return dataclasses.replace(address, ca=tuple(self.ca), cert=self.cert, key=self.key)


class BrokerSettings(Endpoint):
    """A key that the file leaves out has its preset's value, and is not in `model_fields_set`."""

    preset: PresetName | None = None
    client_id: Annotated[str, AfterValidator(_client_id)] | None = None
    retain: bool | None = None
    retain_gap_ms: Annotated[int, Field(ge=0, le=60_000)] = 0
    keepalive_s: Annotated[int, Field(ge=1, le=65535)] = 30
    max_message_bytes: Annotated[int, Field(ge=512, le=1024 * 1024)] = 4096
    max_inflight: Annotated[int, Field(ge=1, le=1000)] = 16
    max_rate: Annotated[float, Field(ge=0, le=10_000)] = 0
    write_only: bool = False
    session: Literal["always", "asleep", "never"] = "always"
    retry_min_ms: Annotated[int, Field(ge=10, le=600_000)] = 500
    retry_max_ms: Annotated[int, Field(ge=10, le=600_000)] = 20_000
    fallback: list[Endpoint] = Field(default_factory=list, max_length=MAX_FALLBACKS)

    @model_validator(mode="after")
    def _follow_the_preset(self) -> Self:
        rules, address = self.rules, self.address
        for key, value in rules.broker.items():
            if key not in self.model_fields_set:
                vars(self)[key] = value
        if address and rules.username and "username" not in self.model_fields_set:
            vars(self)["username"] = rules.username.replace("{host}", address.host)
        if address and not address.tls and preset_for(address.host).needs_tls:
            raise ValueError(f"url: {preset_for(address.host).title} takes only mqtts://")
        # As the service would, but the node must know, or it would ping too late.
        vars(self)["keepalive_s"] = min(self.keepalive_s, rules.max_keepalive_s)
        return self

    @model_validator(mode="after")
    def _fallbacks_are_alike(self) -> Self:
        """The heap is laid out for TLS or not at boot, and a fallback must be no downgrade."""
        for other in self.fallback:
            if not (self.address and other.address):
                raise ValueError("fallback: give each a url, and one under [broker] too")
            if other.address.tls != self.address.tls:
                raise ValueError(f"fallback: use {self.address.scheme}:// for all brokers")
            if (rules := preset_for(other.address.host)).title and rules is not self.rules:
                raise ValueError(f"fallback: {rules.title} has other rules than the first broker")
        return self

    @property
    def rules(self) -> Preset:
        if self.preset:
            return PRESETS[self.preset]
        return preset_for(BrokerAddress.parse(self.url).host if self.url else "")

    @property
    def address(self) -> BrokerAddress | None:
        address = super().address
        return address and dataclasses.replace(address, devices_only=self.rules.devices_only)

    def complete(self, address: BrokerAddress) -> BrokerAddress:
        """Add what may go to this address.

        The login goes only to the file's own host, and not in the clear if it uses TLS there.
        A file that names no host gives it to this machine, or to a URL that names the same user.
        """
        own = self.address
        same = own and (own.host, own.port) == (address.host, address.port)
        rules = self.rules if same else preset_for(address.host)
        address = dataclasses.replace(address, devices_only=rules.devices_only)
        if own is None:
            trusted = address.is_loopback or address.username is not None
        else:
            trusted = own.host == address.host and (address.tls or not own.tls)
        if address.tls and (own is None or trusted):
            address = self._with_certificates(address)
        if trusted and address.username in (None, (own or self).username):
            return (
                _log_in(address, own.username, own.password) if own else self._with_login(address)
            )
        variable = os.environ.get(PASSWORD_VARIABLES["broker"])
        return _log_in(address, None, variable) if address.username else address


def _log_in(address: BrokerAddress, username: str | None, password: str | None) -> BrokerAddress:
    """What the URL itself holds comes first."""
    return dataclasses.replace(
        address,
        username=address.username or username or None,
        password=address.password or password or None,
    )
