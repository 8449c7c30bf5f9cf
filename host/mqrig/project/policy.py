"""The AWS IoT policies under which a node with these settings and this app works."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mqrig.project.constants import UNKNOWN
from mqrig.project.traffic import TopicUse
from mqrig.settings import Settings

log = logging.getLogger(__name__)

MAX_CHARS = 2048  # AWS's limit for one policy, spaces aside.
_THING = "${iot:Connection.Thing.ThingName}"
_GRANTS = {
    "publish": ["Publish"],
    "retain": ["Publish", "RetainPublish"],
    "subscribe": ["Receive", "Subscribe"],
}
# By key: what the node does with that topic, and what then stands for `{name}`.
_BUILT_IN = {
    "retain": dict.fromkeys(("status", "info", "state"), UNKNOWN),
    "publish": dict.fromkeys(("telemetry", "health", "log", "resend"), UNKNOWN)
    | {"probe": f"out/{UNKNOWN}", "update": "out"},
    "subscribe": {"status": "", "set": "#", "awake": "", "probe": "in/+", "update": "in"},
}


def aws_policies(settings: Settings, own: Iterable[TopicUse] = ()) -> dict[str, str]:
    """By file name: one, unless AWS's limit needs more.

    They serve a fleet: each node is confined to the topics of its own thing, named as its id.
    """
    uses = _built_in(settings)
    for use in own:
        if use.topic.startswith(UNKNOWN):
            log.warning(
                "%s: this topic is not known before the app runs; add it yourself", use.place
            )
        else:
            uses.append((use.action, use.topic))
    actions: dict[str, set[str]] = defaultdict(set, {f"client/{_THING}": {"Connect"}})
    for action, topic in uses:
        for grant in _GRANTS[action]:
            actions[_resource(grant, topic)].add(grant)
    policies: list[list[object]] = [[]]
    for resource, grants in actions.items():
        statement = {
            "Effect": "Allow",
            "Action": [f"iot:{grant}" for grant in sorted(grants)],
            "Resource": f"arn:aws:iot:*:*:{resource}",
        }
        if len(_document([*policies[-1], statement], separators=(",", ":"))) > MAX_CHARS:
            policies.append([])
        policies[-1].append(statement)
    return {
        f"aws-policy{f'-{number}' * (number > 1)}.json": _document(statements, indent=2) + "\n"
        for number, statements in enumerate(policies, 1)
    }


def _built_in(settings: Settings) -> list[tuple[str, str]]:
    layout, uses = settings.layout, []
    table = {key: each.replace("{prefix}", settings.prefix) for key, each in layout.table.items()}
    for action, names in _BUILT_IN.items():
        done = "publish" if action == "retain" and not layout.retain else action
        for key in filter(table.get, names):
            topic = table[key].replace("{name}", names[key])
            if key == "set" and not table[key].endswith("/{name}"):
                topic = "/".join("+" if "#" in level else level for level in topic.split("/"))
            uses.append((done, topic))
    if table["resend"]:
        receipts = table["set"].replace("{name}", "_receipt").replace("{id}", "_ingest")
        uses.append(("subscribe", receipts))
    return uses


def _resource(grant: str, topic: str) -> str:
    """All under a level that ends in the node's id is its own, which keeps a policy short."""
    topic = re.sub(r"(\{id\}/).*", r"\1*", topic).replace("{id}", _THING)
    if grant == "Subscribe":
        return f"topicfilter/{topic}"
    return f"topic/{topic.replace('#', '*').replace('+', '*')}"


def _document(statements: list[object], **layout: Any) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements}, **layout)
