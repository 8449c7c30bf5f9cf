"""`mqrig fanin`"""

from dataclasses import replace
from pathlib import Path

from typer import Exit

from mqrig.backend.ingest.assemble import IngestPlan
from mqrig.backend.ingest.kafka.address import KafkaAddress, is_kafka
from mqrig.backend.ingest.pipeline import Work
from mqrig.backend.load.device import FleetPlan
from mqrig.backend.load.fanin import FaninPlan, FaninReport, run_fanin
from mqrig.backend.load.fleet import unique_name
from mqrig.brokers.choice import choose_broker
from mqrig.cli.options import JsonOutput
from mqrig.cli.output import note, out, say
from mqrig.cli.target import FleetOptions, check_reach
from mqrig.errors import CheckFailed
from mqrig.mqtt.address import BrokerAddress
from mqrig.node.topics import Topics
from mqrig.report import fanin_text
from mqrig.settings.kafka import Kafka

_HEADINGS = ("msg/s", "done/s", "backlog", "p99 ms", "lost")


def command(
    where: FleetOptions,
    output: JsonOutput,
    plan: FaninPlan,
    work: Work,
    topic: str | None = None,
    window: int = IngestPlan.window,
    allow_remote: bool = False,
    html: Path | None = None,
) -> None:
    """Find the highest message rate that a consumer sustains, and what limits it.

    --broker is mosquitto (the default), rabbitmq, or a URL, where the prefix is a unique one.

    Example: mqrig fanin --work-ms 2 --workers 4 --html fanin.html
    """
    choice = choose_broker(where.choice, where.saved, follow_settings=False)
    for url in filter(is_kafka, plan.buffers):
        for server in KafkaAddress.parse(url).servers:
            check_reach(server, allow_remote)
    prefix = FleetPlan.prefix
    if isinstance(choice, BrokerAddress):
        check_reach(choice, allow_remote)
        prefix = unique_name()
    prefix = prefix if where.prefix is None else where.settings.prefix
    topic, kafka = topic or Topics(prefix)("telemetry"), where.saved.kafka or Kafka()
    ingest = IngestPlan(choice, topic_filter=topic, window=window, work=work, kafka=kafka)
    plan = replace(plan, ingest=ingest, fleet_prefix=prefix)
    report = run_fanin(plan, _show_latest if output.wants_text else bool)
    if output.wants_text:
        _conclude(report)
    output.write(report)
    if html:
        from mqrig.report.fanin import write_fanin_html

        write_fanin_html(report, html)
        note(f"Wrote {html}")
    if report.interrupted:
        raise Exit(130)
    if report.steps and not report.best:
        raise CheckFailed("no rate was sustained; try a lower --rate")


def _show_latest(report: FaninReport) -> None:
    for account in report.accounts[-1:]:
        say(f"{account.case[0].upper()}{account.case[1:]}:", "bold")
        for line in fanin_text.account_lines(account):
            say(f"  {line}")
    if len(report.steps) == 1:
        say(" ".join(f"{each:>8}" for each in _HEADINGS) + "  verdict", "bold")
    for step in report.steps[-1:]:
        cells = (step.target_per_s, step.done_per_s, step.peak_backlog, step.lag_p99_ms, step.lost)
        row = " ".join(f"{'-':>8}" if each is None else f"{each:8,.0f}" for each in cells)
        out.print(row, end="  ")
        say(step.verdict, "green" if step.kept_up else "yellow")


def _conclude(report: FaninReport) -> None:
    for line in fanin_text.lines("buffers", report):
        say(line, "bold")
    if report.steps:
        out.print()
        say(fanin_text.lines("headline", report)[0], "bold")
        for line in fanin_text.lines("advice", report):
            say(line)
