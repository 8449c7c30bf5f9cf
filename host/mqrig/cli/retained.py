"""`mqrig retained`"""

import dataclasses
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from typer import Typer

from mqrig.cli.options import JsonOutput
from mqrig.cli.output import out
from mqrig.cli.target import FleetOptions
from mqrig.errors import CheckFailed, UsageError
from mqrig.fleet.known import known_nodes, stored_topics
from mqrig.fleet.retained import change
from mqrig.fleet.retained.audit import ADVICE, NO_FAULT, audit, is_command
from mqrig.fleet.retained.backup import load, new_backup_path
from mqrig.fleet.retained.listing import Listing, check_listable, list_retained
from mqrig.node.topics import RETAINED, Topics
from mqrig.report import retained as view
from mqrig.util.system import shell_word
from mqrig.util.text import counted, printable

command = Typer(
    help="List, audit, clear and restore a broker's retained messages.\n\n"
    "Example: mqrig retained list 'devices/#' --broker mqtt://localhost",
)


@command.command("list")
def list_command(
    where: FleetOptions,
    output: JsonOutput,
    topic_filter: str | None = None,
    listen_s: float = 1,
    db: str | None = None,
) -> None:
    """Show retained messages as a tree, with size and age.

    Example: mqrig retained list 'devices/#' --broker mqtt://localhost
    """
    listing = _list(where, topic_filter, db, listen_s)
    if output.json:
        output.write(view.as_json(listing, time.time()))
    if output.wants_text:
        _show(listing)
    _require_complete(listing)


@command.command("audit")
def audit_command(
    where: FleetOptions,
    output: JsonOutput,
    topic_filter: str | None = None,
    dead_after_days: float = 7,
    listen_s: float = 1,
    db: str | None = None,
) -> None:
    """Flag retained commands and readings, growing topics, and dead devices.

    Example: mqrig retained audit '#' --broker mqtt://localhost
    """
    listing = _list(where, topic_filter, db, listen_s)
    seen = audit(listing, dead_after_days * 86400, Topics.of(where.settings), db)
    findings = [each for each in seen if each.kind != NO_FAULT]
    found = [{**dataclasses.asdict(each), "advice": ADVICE[each.kind]} for each in findings]
    away = [each.filter for each in seen if each.kind == NO_FAULT]
    output.write({"complete": not listing.incomplete, "findings": found, NO_FAULT: away})
    if output.wants_text:
        for kind, advice in ADVICE.items():
            if group := [each for each in seen if each.kind == kind]:
                out.print(f"{kind}: {advice}", style="bold")
                _print(f"  {each.filter}  {each.detail}".rstrip() for each in group)
        _print([f"{view.summary(listing)}: {counted(len(findings), 'finding')}"])
    _require_complete(listing)
    if findings:
        example = f"mqrig retained clear {shell_word(findings[0].filter)} {where.as_words()}"
        raise CheckFailed(f"mend the sender, then delete what it left, as in: {example}")


@command.command("clear")
def clear_command(
    where: FleetOptions,
    topic_filter: str,
    yes: bool = False,
    backup: Path | None = None,
    rate: int | None = None,
    db: str | None = None,
) -> None:
    """Save retained messages to a backup, then delete them.

    Example: mqrig retained clear 'devices/old-node/#' --broker mqtt://localhost --yes
    """
    address, backup = where.address, new_backup_path(backup)
    listing = _list(where, topic_filter, db)
    _show(listing)
    if not listing.stored:
        _require_complete(listing)
        return
    if not yes:
        if any(map(is_command, listing.stored)):
            _print(["Devices that are online get an empty message on each cleared command topic."])
        unseen = " and all that the incomplete listing hides" if listing.incomplete else ""
        raise UsageError(f"nothing was deleted from {address}; add --yes to delete these{unseen}")
    outcome = change.clear(address, listing, backup, rate)
    undo = f"mqrig retained restore {shell_word(str(backup))} {where.as_words()}"
    _print([f"Deleted {counted(len(outcome.changed), 'message')}. To undo: {undo}"])
    _require_done(outcome, "still retained")


@command.command("restore")
def restore_command(
    where: FleetOptions,
    file: Path,
    commands: bool = False,
    force: bool = False,
    rate: int | None = None,
) -> None:
    """Put back what `clear` deleted.

    Example: mqrig retained restore backup.json --broker mqtt://localhost
    """
    origin, saved = load(file)
    settings, address = where.settings, where.address
    if where.broker is None and str(address) != origin:
        raise UsageError(f"{file} is from {origin}, not {address}; choose with --broker")
    check_listable(address, saved.topic_filter, settings.prefix)
    outcome = change.restore(address, saved, force, rate, Topics.of(settings), commands)
    _print(f"Left out {topic}: {reason}" for topic, reason in outcome.skipped.items())
    _print([f"Restored {len(outcome.changed):,} of {counted(len(saved.stored), 'message')}"])
    _require_done(outcome, "not restored")


def _list(
    where: FleetOptions, topic_filter: str | None, db: str | None, listen_s: float = 0
) -> Listing:
    topics = Topics.of(where.settings)
    chosen = topics.everything if topic_filter is None else topic_filter
    doubt = check_listable(where.address, chosen, topics.prefix)

    def known() -> list[str]:
        named = topics.parse(chosen.replace("#", "status"))  # As in devices/shed/#.
        ids = [*known_nodes(where.settings, db), *(named or ())[:1]]
        return stored_topics(topics, ids, (*RETAINED, "awake", "update/in"))

    return list_retained(where.address, chosen, listen_s, known, doubt)


def _show(listing: Listing) -> None:
    if listing.stored or listing.live:
        _print(view.tree_lines(listing, time.time()))
    _print([view.summary(listing)])


def _print(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{printable(line)}\n" for line in lines)


def _require_complete(listing: Listing) -> None:
    if listing.incomplete:
        raise CheckFailed(f"the listing is incomplete: {listing.incomplete}")


def _require_done(outcome: change.Changes, state: str) -> None:
    if outcome.failed:
        raise CheckFailed(
            f"{counted(len(outcome.failed), 'message')} {state}, such as {outcome.failed[0]};"
            " the broker's access rules deny this login, or a device has published again"
        )
    if outcome.unverified:
        raise CheckFailed(f"more may be left: {outcome.unverified}")
