"""Reads and checks a routes file. Needs no AMQP client."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue, ValidationError
from pydantic_core import ErrorDetails

from mqrig.backend.amqp.keys import routing_key
from mqrig.errors import UsageError
from mqrig.mqtt.filters import has_wildcard, overlap
from mqrig.settings.section import ONE_OR_SEVERAL, Section
from mqrig.settings.toml import first_problem, read_toml, remedy, suggest

EXAMPLE = Path(__file__).with_name("example.toml")
FORMAT = 1
_MAX_HEADER_CHARS = 255
_MAX_MATCH_FIELDS = 16


def _name(name: str) -> str:
    # Dots are kept for the names that we derive, and RabbitMQ's own.
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name):
        raise ValueError("a name has 1 to 100 letters, digits, - or _")
    return name


def _filter(topic_filter: str) -> str:
    routing_key(topic_filter)
    return topic_filter


def _under_a_prefix(topic_filter: str) -> str:
    if topic_filter.startswith(("+", "#")):
        raise ValueError('start with the prefix, as in "devices/#", or it would catch the checks')
    return topic_filter


def _exact(topic: str) -> str:
    if has_wildcard(topic):
        raise ValueError("a device publishes to one topic; fill in the + and #")
    return topic


def fits_a_header(text: str) -> bool:
    return len(text) <= _MAX_HEADER_CHARS and text.isprintable()


def _match(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if not 1 <= len(fields) <= _MAX_MATCH_FIELDS:
        raise ValueError(f"give 1 to {_MAX_MATCH_FIELDS} fields, such as {{ alarm = true }}")
    for name, value in fields.items():
        if name.startswith("x-") or name in ("CC", "BCC") or not 0 < len(name.encode()) < 128:
            raise ValueError(f'RabbitMQ cannot match a header named "{name}"; rename the field')
        if not isinstance(value, str | int) or not fits_a_header(str(value)):
            raise ValueError(f"{name} must be a short text, a whole number, true or false")
    return fields


Name = Annotated[str, AfterValidator(_name)]
Filter = Annotated[str, AfterValidator(_filter)]
Feed = Annotated[Filter, AfterValidator(_under_a_prefix)]


class ExchangeSection(Section):
    type: Literal["direct", "fanout", "topic", "headers"]
    feeds: Annotated[list[Feed], ONE_OR_SEVERAL, Field(alias="from", min_length=1)]


class QueueSection(Section):
    max_messages: Annotated[int | None, Field(ge=1, le=2**31 - 1)] = None


class RouteSection(Section):
    exchange: str
    queue: str
    topics: Annotated[list[Filter], ONE_OR_SEVERAL] = Field(default=[])
    match: Annotated[dict[str, JsonValue], AfterValidator(_match)] = Field(default={})


class CheckSection(Section):
    topic: Annotated[Filter, AfterValidator(_exact)]
    data: dict[str, JsonValue] = Field(default={})
    expect: Annotated[list[str] | None, ONE_OR_SEVERAL] = None


class Routes(Section):
    format: Annotated[int, Field(ge=1)] = FORMAT
    exchanges: Annotated[dict[Name, ExchangeSection], Field(min_length=1)]
    queues: dict[Name, QueueSection]
    routes: list[RouteSection]
    checks: list[CheckSection] = Field(default=[])

    def model_post_init(self, _context: object) -> None:
        """The parts must fit together."""
        for number, route in enumerate(self.routes, start=1):
            _require_known(f"route {number}", "exchange", route.exchange, self.exchanges)
            _require_known(f"route {number}", "queue", route.queue, self.queues)
            if mistake := _misfit(route, self.exchanges[route.exchange]):
                raise ValueError(f"route {number}: {mistake}")
        for number, check in enumerate(self.checks, start=1):
            for queue in check.expect or ():
                _require_known(f"check {number}", "queue", queue, self.queues)
        if idle := set(self.exchanges) - {route.exchange for route in self.routes}:
            raise ValueError(f"exchanges.{min(idle)}: no route uses it; add one or remove it")

    def matched_fields(self) -> dict[str, set[str]]:
        """For each headers exchange, the names that its routes look at."""
        fields: dict[str, set[str]] = {}
        for route in self.routes:
            if route.match:
                fields.setdefault(route.exchange, set()).update(route.match)
        return fields


_SECTIONS: dict[str, type[Section]] = {
    "exchanges": ExchangeSection,
    "queues": QueueSection,
    "routes": RouteSection,
    "checks": CheckSection,
}


def load_routes(file: Path) -> Routes:
    document = read_toml(file, writer="mqrig routes example")
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(f"{file}: has format {version}, and this mqrig reads {FORMAT}; upgrade it")
    try:
        return Routes.model_validate(document)
    except ValidationError as error:
        raise UsageError(f"{file}: {explain(error)}") from None


def explain(error: ValidationError) -> str:
    problem = first_problem(error)
    location = [part for part in problem["loc"] if part != "[key]"]
    if len(location) > 1 and isinstance(location[1], int):
        location[:2] = [f"{str(location[0])[:-1]} {location[1] + 1}"]
    place = ": " if location and " " in str(location[0]) else "."
    where = place.join(part for part in location if isinstance(part, str))
    return f"{where}: {_remedy(problem)}" if where else _remedy(problem)


def _remedy(problem: ErrorDetails) -> str:
    section, name = str((*problem["loc"], "")[0]), str(("", *problem["loc"])[-1])
    if problem["type"] == "extra_forbidden":
        fields = _SECTIONS.get(section, Routes).model_fields
        return f"unknown key; {suggest(name, [each.alias or key for key, each in fields.items()])}"
    if problem["type"] == "list_type":
        return f"write each under [[{section}]], with two brackets"
    if problem["type"] == "dict_type":
        return f"write [{name}.NAME]" if name == section else "write it like { alarm = true }"
    if problem["type"] == "too_short":
        return "is empty; give at least one"
    return remedy(problem)


def _require_known(where: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = suggest(name, known) if known else "add that section"
        raise ValueError(f"{where}: there is no [{kind}s.{name}]; {hint}")


def _misfit(route: RouteSection, exchange: ExchangeSection) -> str | None:
    """RabbitMQ would accept each of these, and then deliver everything or nothing."""
    subject = f"{route.exchange} is a {exchange.type} exchange"
    needed = {"direct": "topics", "topic": "topics", "headers": "match"}.get(exchange.type)
    for key, value in {"topics": route.topics, "match": route.match}.items():
        if value and key != needed:
            return f"{subject} and would ignore `{key}`; remove it or change the type"
        if not value and key == needed:
            return f"{subject}; add `{key}`"
    for topic in route.topics:
        if exchange.type == "direct" and has_wildcard(topic):
            return f'{subject} and takes no + or #; name each topic, or use type = "topic"'
        if not any(overlap(topic, feed) for feed in exchange.feeds):
            return f"{topic} never reaches {route.exchange}; correct it, or widen its `from`"
    return None
