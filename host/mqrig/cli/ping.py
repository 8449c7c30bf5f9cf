"""`mqrig ping`"""

import os
from dataclasses import replace
from functools import partial
from typing import Literal

from rich.table import Table

from mqrig.bench.ping.hop import HopReport, Way, time_hop
from mqrig.bench.ping.run import PingPlan, Report, Version, ping
from mqrig.cli.options import JsonOutput, either
from mqrig.cli.output import out
from mqrig.cli.progress import progress
from mqrig.cli.target import BrokerOptions, FleetOptions
from mqrig.errors import UsageError, naming
from mqrig.mqtt.address import BrokerAddress
from mqrig.node.topics import Topics
from mqrig.report.wording import milliseconds
from mqrig.util.stats import FIGURES, Summary
from mqrig.util.text import printable


def command(
    where: FleetOptions,
    output: JsonOutput,
    plan: PingPlan,
    url: str | None = None,
    to: str | None = None,
    topic: str | None = None,
    to_topic: str | None = None,
    mqtt: Literal["3.1.1", "5"] | None = None,
    qos: int | None = None,
) -> None:
    """Time a broker alone: connect by phase, PUBACK and round trip.

    For a login, write mqtts://user@host and set MQRIG_BROKER_PASSWORD (MQRIG_TO_PASSWORD for --to).

    Example: mqrig ping mqtt://localhost --samples 200
    """
    where = replace(where, broker=either(url, where.broker, "--broker"))
    if to is None and (topic, to_topic) != (None, None):
        raise UsageError("--topic and --to-topic need --to, the broker at which probes arrive")
    address, *target = _addresses(where, to)
    way = Way(address, _with_password(target[0], address), topic, to_topic) if target else None
    versions = PingPlan.versions if mqtt is None else [mqtt]
    levels = PingPlan.qos_levels if qos is None else [qos]
    plan = replace(plan, topics=Topics.of(where.settings), versions=versions, qos_levels=levels)
    with progress() as show:
        alone = partial(ping, address, plan, show)
        report = time_hop(way, plan, show, alone) if way else alone()
    output.write(report)
    if output.wants_text:
        _show(report)


def _addresses(where: FleetOptions, to: str | None) -> list[BrokerAddress]:
    """Certificates go to each broker that has TLS. With none, they are refused."""
    if to is None:
        return [where.address]
    with naming("--to"):
        BrokerAddress.parse(to)
    plain = [BrokerOptions(config=where.config, broker=url).address for url in (where.broker, to)]
    some_tls = any(each.tls for each in plain)
    return [each if some_tls and not each.tls else where.secure(each) for each in plain]


def _with_password(target: BrokerAddress, source: BrokerAddress) -> BrokerAddress:
    """MQRIG_BROKER_PASSWORD is meant for one host, and must not reach two."""
    taken = source.password == os.environ.get("MQRIG_BROKER_PASSWORD") == target.password
    own = None if taken and source.host != target.host else target.password
    return replace(target, password=os.environ.get("MQRIG_TO_PASSWORD") or own)


def _show(report: Report) -> None:
    facts = [report.broker, report.tls, f"{report.payload_bytes:,}-byte payloads"]
    out.print(printable(", ".join(filter(None, facts))), style="bold")
    for version in report.versions:
        out.print()
        out.print(_table(version))
    if isinstance(report, HopReport):
        _show_hop(report)
    for note in report.notes:
        out.print(f"\n{printable(note)}", style="yellow")


def _show_hop(report: HopReport) -> None:
    hop = report.hop
    out.print()
    out.print(printable(f"To {hop.to}, QoS {hop.qos}"), style="bold")
    table = _empty_table("Across")
    table.add_row("one way", *_cells(hop.one_way_ms))
    table.add_row("  first broker's round trip", *_cells(hop.source_rtt_ms))
    table.add_row("  second broker's round trip", *_cells(hop.target_rtt_ms))
    table.add_row("hop: what the way adds", *_cells(report.hop_ms), style="bold")
    out.print(table)
    out.print(
        f"With bursts: {hop.sent:,} sent, {hop.lost:,} lost, {hop.repeats:,} repeated,"
        f" {hop.reordered:,} out of order"
    )


def _empty_table(title: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(f"{title}, ms", min_width=29)
    for heading in ("n", *FIGURES, "lost"):
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _table(version: Version) -> Table:
    table = _empty_table(f"MQTT {version.mqtt}")
    phases = dict(version.connect_ms)
    table.add_row("connect", *_cells(phases.pop("total")))
    for name, summary in phases.items():
        table.add_row(f"  {name}", *_cells(summary))
    for series in version.series:
        name = f"QoS {series.qos}"
        suffix = ", topic alias" if series.topic_alias else ""
        table.add_row(f"{name} round trip{suffix}", *_cells(series.rtt_ms))
        if series.puback_ms:
            packet = "PUBACK" if series.qos == 1 else "PUBCOMP"
            table.add_row(f"{name} {packet}{suffix}", *_cells(series.puback_ms))
    return table


def _cells(summary: Summary) -> list[str]:
    shown = (milliseconds(getattr(summary, name)) for name in FIGURES)
    return [str(summary.n), *shown, str(summary.lost)]
