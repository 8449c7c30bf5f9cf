"""What `mqrig watch` says of a node, as JSON."""

import time
from typing import Any

from mqrig.mqtt.payloads import number
from mqrig.node.fleet import ALIVE, NodeState, short

Row = dict[str, Any]
CLOCK_KEYS = dict.fromkeys(("since_ts", "uptime_s"))
"""They change with time alone."""
UNKNOWN = "unknown"
"""The `trouble` of a node that is not known to be up, nor to be down."""


def trouble_of(node: NodeState, now_s: float, grace_s: float) -> str | None:
    """None if it is known to be up."""
    if node.clash:
        return "two boards"
    if node.status == "offline" or node.overdue(now_s, grace_s):
        return "offline" if node.status == "offline" else "overdue"
    seems_alive = node.status in ALIVE if node.status else node.heard_s
    return UNKNOWN if node.in_doubt(now_s, grace_s) or not seems_alive else None


def row_of(node: NodeState, now_s: float, grace_s: float) -> Row:
    trouble = trouble_of(node, now_s, grace_s)
    is_running = trouble in (None, UNKNOWN) and not node.sleeps
    return {
        "id": node.id,
        "status": node.status,
        "since_ts": node.since_s and round(1000 * (time.time() - now_s + node.since_s)),
        "trouble": trouble,
        "overdue": node.overdue(now_s, grace_s),
        "clash": node.clash,
        "version": node.version,
        "update": short(node.update.get("state")),
        "reading_ts": node.reading_unix_s and round(1000 * node.reading_unix_s),
        "values": dict(node.values),
        "more_values": node.has_more_values,
        "uptime_s": round(now_s - node.booted_s) if node.booted_s and is_running else None,
        "resets": number(node.info.get("resets")),
        "reset": short(node.info.get("reset")),
        "crash": short(node.info.get("crash"), 300),
        **node.figures,
        "gap_task": short(node.health.get("gap_task")),
    }


def urgency(row: Row) -> tuple[object, ...]:
    return not (row["overdue"] or row["clash"]), not row["trouble"], row["id"]
