"""`[topics]` and `[payload]`, and the layout that they make together with a preset."""

import itertools
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from mqrig.settings.broker import BrokerSettings
from mqrig.settings.presets import Preset
from mqrig.settings.section import ONE_OR_SEVERAL, Section, check_fields

HOME = "{prefix}/{id}/"
STATUSES = ("online", "offline", "sleeping")
BASES = ("probe", "update")
"""The file gives a topic under which these have several of their own."""
_NAMED = ("state", "set", *BASES)
_HEARD = ("set", "status", "awake", *BASES)
_MAX_CHARS = 256
_LONGEST_NAME = "out/control"

StatusText = Annotated[str, Field(min_length=1, max_length=128)]


def _check_text(template: str, fields: set[str], wildcards: str = "") -> None:
    if not template.isprintable() or len(template) > _MAX_CHARS or template != template.strip():
        raise ValueError(f"use up to {_MAX_CHARS} printable characters, with no space at the ends")
    if set(re.sub(wildcards, "", template)) & set("+#"):
        raise ValueError("+ and # have no place there" + "; write {name}" * ("name" in fields))
    check_fields(template, fields)
    if template.count("{name}") > 1:
        raise ValueError("use {name} once")


def _off_is_empty(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError('give a topic in double quotes, or "" for off')
    return value


def _is_a_template(template: str | None, info: ValidationInfo) -> str | None:
    if template:
        named = {"name"} if info.field_name in ("telemetry", "state", "set") else {*()}
        _check_text(template, {"id", "prefix", "user", *named})
        if info.field_name == "set" and "{name}" not in template:
            raise ValueError("add {name} for the command; node.subscribe() takes a fixed topic")
    return template


def _are_filters(filters: list[str]) -> list[str]:
    for each in filters:
        _check_text(each, {"id", "prefix", "user"}, r"(?<![^/])(\+(?![^/])|#$)")
    return [each for each in filters if each]


Template = Annotated[str | None, BeforeValidator(_off_is_empty), AfterValidator(_is_a_template)]
Filters = Annotated[list[str], Field(max_length=4), ONE_OR_SEVERAL, AfterValidator(_are_filters)]


class TopicTable(Section):
    """None leaves a topic to the preset or the default, and "" turns it off."""

    status: Template = None
    info: Template = None
    telemetry: Template = None
    state: Template = None
    set: Template = None
    health: Template = None
    log: Template = None
    awake: Template = None
    probe: Template = None
    update: Template = None
    resend: Template = None
    errors: Filters | None = None
    others: bool | None = None


KEYS = tuple(key for key in TopicTable.model_fields if key not in ("errors", "others"))


class Payload(Section):
    telemetry: Literal["envelope", "flat", "values", "thingsboard"] | None = None
    state: Literal["envelope", "flat", "value"] | None = None
    commands: Literal["plain", "thingsboard", "azure"] | None = None
    online: StatusText | None = None
    offline: StatusText | None = None
    sleeping: StatusText | None = None

    @model_validator(mode="after")
    def _offline_stands_out(self) -> Self:
        if (self.online or "online") == (self.offline or "offline"):
            raise ValueError("online and offline must differ")
        return self


def default_template(key: str) -> str:
    return HOME + key + "/{name}" * (key in _NAMED)


_DEFAULT_TABLE = {key: default_template(key) for key in KEYS}


@dataclass(frozen=True)
class Layout:
    """A template has `{prefix}`, `{id}` and `{name}` still to be filled in; it is empty if off."""

    table: dict[str, str] = field(default_factory=_DEFAULT_TABLE.copy, hash=False)
    errors: tuple[str, ...] = ()
    telemetry: str = "envelope"
    state: str = "envelope"
    commands: str = "plain"
    statuses: tuple[str, ...] = STATUSES
    retain: bool = True

    def for_board(self) -> dict[str, Any]:
        """Its part of node.json: nothing for the default, which then costs a board nothing."""
        if self == Layout():
            return {}
        forms = {"telemetry": self.telemetry, "state": self.state, "commands": self.commands}
        return {
            "topics": {**self.table, "errors": list(self.errors)},
            "payload": forms | dict(zip(STATUSES, self.statuses, strict=True)),
        }

    def check(self, prefix: str, rules: Preset) -> None:
        """Raises ValueError, which starts with the key."""
        table = {key: each.replace("{prefix}", prefix) for key, each in self.table.items() if each}
        for key, form in (("telemetry", self.telemetry), ("state", self.state)):
            each_alone = form == "values" if key == "telemetry" else form != "flat"
            if key in table and each_alone != ("{name}" in table[key]):
                remedy = "add {name}" if each_alone else "take {name} out"
                raise ValueError(f'topics.{key}: {remedy}, since payload.{key} is "{form}"')
        if self.commands != "plain" and not table.get("set", "/{name}").endswith("/{name}"):
            raise ValueError(f"topics.set: end it with /{{name}} for {self.commands} commands")
        for key, template in table.items():
            topic = _example(template, _LONGEST_NAME if key in BASES else "x")
            if topic.count("/") >= rules.max_levels or len(topic.encode()) > rules.max_topic_bytes:
                limit = f"{rules.max_levels} levels and {rules.max_topic_bytes} bytes"
                raise ValueError(f"topics.{key}: too long for {rules.title or 'a board'}: {limit}")
        for key, other in itertools.permutations(table, 2):
            example = _example(table[other], "x")
            heard = key in _HEARD and pattern(table[key], "ID").fullmatch(example)
            if heard or example == _example(table[key], "x"):
                raise ValueError(f"topics.{key}: clashes with topics.{other}; give each its own")


def _example(template: str, name: str) -> str:
    return template.replace("{id}", "ID").replace("{name}", name)


@lru_cache(maxsize=256)
def pattern(template: str, id_pattern: str) -> re.Pattern[str]:
    """With the groups `id` and `name`. A name that ends a topic may have several levels."""
    name = ".+" if template.endswith("/{name}") else "[^/]+"
    text = re.escape(template).replace(r"\{name\}", f"(?P<name>{name})")
    text = text.replace(r"\{id\}", f"(?P<id>{id_pattern})", 1).replace(r"\{id\}", "(?P=id)")
    return re.compile(text, re.DOTALL)


def resolve(topics: TopicTable, payload: Payload, broker: BrokerSettings) -> Layout:
    given = {**broker.rules.topics, **topics.model_dump(exclude_none=True)}
    forms = {**broker.rules.payload, **payload.model_dump(exclude_none=True)}
    table = {}
    for key in KEYS:
        if key in given:
            table[key] = given[key] + "/{name}" * bool(given[key] and key in BASES)
        elif given.get("others", True):
            table[key] = default_template(key)
            if key == "state" and forms.get(key) == "flat":
                table[key] = HOME + key
            elif key == "telemetry" and forms.get(key) == "values":
                table[key] += "/{name}"
    telemetry, state = table.get("telemetry", ""), table.get("state") or "{name}"
    form = forms.get("telemetry", "values" if "{name}" in telemetry else "envelope")
    commands = forms.get("commands", "plain")
    if not (telemetry and table.get("set")) or (form, commands) != ("envelope", "plain"):
        table["resend"] = ""  # Receipts are about envelopes, and come as plain commands.
    return Layout(
        {key: _with_user(key, table.get(key, ""), broker) for key in KEYS},
        tuple(_with_user("errors", each, broker) for each in given.get("errors", ())),
        form,
        forms.get("state", "envelope" if "{name}" in state else "flat"),
        commands,
        tuple(forms.get(each, each) for each in STATUSES),
        broker.retain is not False,
    )


def _with_user(key: str, template: str, broker: BrokerSettings) -> str:
    if "{user}" not in template:
        return template
    # A file without a url is for the virtual board alone.
    user = broker.address.username if broker.address else broker.username or "user"
    if not user or set(user) & set("+#{}") or not user.isprintable():
        raise ValueError(f"broker.username: topics.{key} needs one, without + # {{ or }}")
    return template.replace("{user}", user)
