"""Reads and checks `node.toml`."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, Field, ValidationError, model_validator

from mqrig.errors import UsageError, naming
from mqrig.mqtt.address import BrokerAddress
from mqrig.settings.broker import BrokerSettings as BrokerSettings
from mqrig.settings.kafka import Kafka
from mqrig.settings.layout import Layout, Payload, TopicTable, resolve
from mqrig.settings.network import Ethernet
from mqrig.settings.network import Wifi as Wifi
from mqrig.settings.section import PASSWORD_VARIABLES
from mqrig.settings.section import Section as Section
from mqrig.settings.toml import first_problem, read_toml, remedy, suggest
from mqrig.util.text import printable

DEFAULT_FILE = Path("node.toml")
MAX_APP_BYTES = 4096  # The board keeps them in its heap.
_MESSAGES_IN_A_WAKE = 30
Model = TypeVar("Model", bound=Section)


def _prefix(value: str) -> str:
    if not all(value.split("/")):
        raise ValueError('a level is empty, as after a / at an end; write it like "site/a"')
    if value.startswith("$") or set(value) & set("+#") or not value.isprintable():
        raise ValueError('use topic levels such as "devices" or "site/a", without +, # or $')
    return value


def _server(value: str) -> str:
    host, colon, port = value.partition(":")
    port_fits = re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 2**16
    if not re.fullmatch(r"[A-Za-z0-9._-]*", host) or (colon and not (host and port_fits)):
        raise ValueError('write a host or host:port, or "" for no time server')
    return value


def _fits_a_board(values: dict[str, Any]) -> dict[str, Any]:
    try:
        text = json.dumps(values, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        raise ValueError("a board has no dates, times, inf or nan; put those in quotes") from None
    if len(text.encode()) > MAX_APP_BYTES:
        raise ValueError(f"over {MAX_APP_BYTES} bytes; move the large parts to a data file")
    return values


def _mac(value: str) -> str:
    digits = re.sub("[:-]", "", value).lower()
    if not re.fullmatch("[0-9a-f]{12}", digits):
        raise ValueError('write six bytes, such as "24:6f:28:00:00:01"')
    return digits


NodeId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Time(Section):
    server: Annotated[str, AfterValidator(_server)] = "time.cloudflare.com"
    resync_s: Annotated[int, Field(ge=1, le=86400)] = 3600


class Outbox(Section):
    max_bytes: Annotated[int, Field(ge=0, le=8 * 1024 * 1024)] = 512 * 1024
    flush_s: Annotated[int, Field(ge=1, le=86400)] = 2
    drain_rate: Annotated[int, Field(ge=0, le=100_000)] = 200


class Loop(Section):
    wait: Literal["auto", "fast", "low_power"] = "auto"
    watchdog_s: Annotated[int, Field(ge=0, le=86400)] = 60
    health_s: Annotated[int, Field(ge=1, le=86400)] = 60
    awake_budget_s: Annotated[int, Field(ge=1, le=3600)] = 20
    awake_limit_s: Annotated[int, Field(ge=0, le=86400)] = 3600
    log_level: Literal["debug", "info", "warn", "error"] = "info"


class Settings(Section):
    id: NodeId | None = None
    prefix: Annotated[str, AfterValidator(_prefix), Field(max_length=128)] = "devices"
    wifi: Wifi | None = None
    ethernet: Ethernet | None = None
    broker: BrokerSettings = BrokerSettings()
    topics: TopicTable = TopicTable()
    payload: Payload = Payload()
    time: Time = Time()
    outbox: Outbox = Outbox()
    loop: Loop = Loop()
    kafka: Kafka | None = None
    app: Annotated[dict[str, Any], AfterValidator(_fits_a_board)] = Field(default={}, repr=False)
    devices: dict[NodeId, "Device"] = Field(default={})

    @model_validator(mode="after")
    def _layout_is_sound(self) -> Self:
        self.layout.check(self.prefix, self.broker.rules)
        return self

    @model_validator(mode="after")
    def _a_wake_allows_for_the_rate(self) -> Self:
        """Or a reading of many messages would be begun at each wake, and never finished."""
        if "awake_budget_s" not in self.loop.model_fields_set:
            rate = self.broker.max_rate
            paced_s = int(min(_MESSAGES_IN_A_WAKE / rate, 600)) if rate else 0
            vars(self)["loop"] = loop = self.loop.model_copy()
            vars(loop)["awake_budget_s"] = Loop().awake_budget_s + paced_s
        return self

    @property
    def layout(self) -> Layout:
        """The topics and payloads that follow from the preset, `[topics]` and `[payload]`."""
        return resolve(self.topics, self.payload, self.broker)

    def device(self, node_id: str | None) -> "Settings":
        """Those of one node, with what its `[devices.<id>]` overrides."""
        if node_id in self.devices:
            return self.devices[node_id].settings
        return self.model_copy(update={"id": node_id, "devices": {}})

    def broker_address(self, url: BrokerAddress | str | None) -> BrokerAddress | None:
        """The broker that `--broker` names, else the file's."""
        if not isinstance(url, str):
            address = url or self.broker.address
        else:
            with naming("--broker"):
                address = self.broker.complete(BrokerAddress.parse(url))
        return address and replace(address, of_a_node=address.login in self._logins_of_nodes())

    def broker_of(self, own: "Settings", url: BrokerAddress | str | None) -> BrokerAddress | None:
        """Where to find one node. The shared login where it fits, as its own may evict it."""
        is_apart = url is None and str(own.broker.address) != str(self.broker.address)
        return (own if is_apart else self).broker_address(url)

    def _logins_of_nodes(self) -> set[object]:
        """If each device has its own, the shared one is left to the host."""
        nodes = [each.settings for each in self.devices.values()]
        nodes += [] if self.devices and self.id in (None, *self.devices) else [self]
        addresses = (each.broker.address for each in nodes)
        return {each.login for each in addresses if each and each.login}


class Device(Section):
    mac: Annotated[str, AfterValidator(_mac)] | None = None
    """Twelve hex digits."""
    settings: Settings


def load_settings(path: Path | None = None) -> Settings:
    """Read `path`; without one, `./node.toml` if there is one, else the defaults."""
    file = path or DEFAULT_FILE
    document = read_toml(file) if path or file.exists() else {}
    document.setdefault("broker", {})
    for name, variable in PASSWORD_VARIABLES.items():
        if os.environ.get(variable) and isinstance(document.get(name), dict):
            document[name]["password"] = os.environ[variable]
    devices = document.pop("devices", {})
    with naming(file):
        shared = _validated(Settings, document, file)
        if not isinstance(devices, dict):
            raise UsageError("devices: give each its own section, such as [devices.shed]")
        fleet = {name: _device(document, name, own, file) for name, own in devices.items()}
        _check_macs(fleet)
    return shared.model_copy(update={"devices": fleet})


def _device(shared: dict[str, Any], name: str, own: object, file: Path) -> Device:
    if not isinstance(own, dict):
        return _validated(Device, own, file, f"devices.{name}")
    if own.get("id", name) != name or "devices" in own:
        raise UsageError(f"devices.{printable(name)}: its name is its id; remove id and devices")
    document = {"mac": own.pop("mac", None), "settings": _merged(shared | {"id": name}, own)}
    return _validated(Device, document, file, f"devices.{name}")


def _check_macs(devices: dict[str, Device]) -> None:
    owners: dict[str, str] = {}
    for name, device in devices.items():
        if device.mac and owners.setdefault(device.mac, name) != name:
            raise UsageError(f"devices.{name}.mac: {owners[device.mac]} has it too")


def _merged(shared: object, own: object) -> object:
    if not (isinstance(shared, dict) and isinstance(own, dict)):
        return own
    return shared | {key: _merged(shared.get(key), value) for key, value in own.items()}


def change_settings(settings: Settings, changes: dict[str, Any]) -> Settings:
    """A checked copy. A dict changes single keys of a section: `{"loop": {"health_s": 1}}`."""
    document = _given_keys(settings)
    for name, change in changes.items():
        section = getattr(settings, name, None)
        if isinstance(change, dict) and isinstance(section, Section):
            change = _given_keys(section) | change
        document[name] = change
    return _validated(Settings, document)


def _given_keys(section: Section) -> dict[str, Any]:
    return {name: getattr(section, name) for name in section.model_fields_set}


def _validated(
    model: type[Model], document: object, file: Path = DEFAULT_FILE, device: str = ""
) -> Model:
    try:
        return model.model_validate(document, context={"folder": file.parent})
    except ValidationError as error:
        problem = first_problem(error)
    keys = [part for part in problem["loc"] if isinstance(part, str)]
    if device and keys[:1] == ["settings"]:
        keys = [] if keys[1:] == ["id"] else keys[1:]
    is_unknown = problem["type"] == "extra_forbidden"
    advice = _unknown_key_remedy(keys, bool(device)) if is_unknown else remedy(problem)
    key = printable(".".join(filter(None, [device, *keys])))
    raise UsageError(f"{key}: {advice}" if key else advice)


def _unknown_key_remedy(location: list[str], of_device: bool) -> str:
    keys = _known_keys(Settings)
    if of_device:
        keys = [["mac"], *(key for key in keys if key[0] not in ("id", "devices"))]
    section, name = location[:-1], location[-1]
    siblings = [key[-1] for key in keys if key[:-1] == section]
    homes = [key[:-1] for key in keys if key[-1] == name and "fallback" not in key[:-1]]
    if homes and of_device:  # Under a shared section, it would go to every board.
        names = " or ".join(".".join([*home, name]) for home in homes)
        return f"in the wrong place; under the device's own heading, write {names}"
    if homes:
        places = (f"under [{'.'.join(home)}]" if home else "above all sections" for home in homes)
        return f"in the wrong place; move it {' or '.join(places)}"
    if name in ("host", "port", "tls") and section[:1] == ["broker"]:
        return 'unknown key; it goes in the url, as in url = "mqtts://host:8883"'
    return f"unknown key; {suggest(name, siblings)}"


def _known_keys(model: type[Section]) -> list[list[str]]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append([name])
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section) and kind is not Device:
                keys += [[name, *key] for key in _known_keys(kind)]
    return keys
