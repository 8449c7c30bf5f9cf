"""`mqrig ingest`"""

import dataclasses
import gc
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress

from mqrig.backend.ingest.assemble import AMQP_SCHEMES, IngestPlan, ingesting
from mqrig.backend.ingest.kafka.address import is_kafka
from mqrig.backend.ingest.pipeline import Figures, Pipeline, Work
from mqrig.cli.options import JsonOutput
from mqrig.cli.output import err, out
from mqrig.cli.target import FleetOptions
from mqrig.errors import UsageError
from mqrig.mqtt.address import BrokerAddress
from mqrig.node.topics import Topics
from mqrig.settings import change_settings
from mqrig.settings.kafka import Kafka
from mqrig.util.deadline import Deadline
from mqrig.util.text import excerpt

log = logging.getLogger(__name__)

_IN_LINE, _IN_SUMMARY = 2, 20  # Devices that are named.
_BEHIND_S, _BEHIND_MESSAGES = 5, 1000


def command(
    where: FleetOptions,
    output: JsonOutput,
    plan: IngestPlan,
    work: Work,
    db: str = "telemetry.db",
    topic: str | None = None,
    clean_session: bool = False,
    metrics: str | None = None,
    duration_s: float | None = None,
) -> None:
    """Store telemetry, acknowledging each reading only once it is committed.

    --broker also takes amqp://, amqps:// and kafka://, and --db takes kafka://.

    Example: mqrig ingest --broker mqtt://localhost --db telemetry.db
    """
    settings, broker = where.settings, where.broker
    if is_kafka(broker) and where.has_certificates:
        settings = change_settings(settings, {"kafka": where.single_files()})
    source, topics = _broker(where), Topics.of(settings)
    if is_kafka(broker) and (topic is not None or plan.receipts):
        raise UsageError("--topic and --receipts belong to the ingest that fills the Kafka topic")
    is_alone = not (plan.shared or isinstance(source, str))
    if metrics is not None and not is_alone:
        log.warning("A worker hears only a share, so --metrics gives no node's state or values")
    plan = dataclasses.replace(
        plan,
        broker=source,
        topics=topics,
        db=db,
        topic_filter=topics("telemetry") if topic is None else topic,
        persistent=not clean_session,
        work=work,
        follows_values=metrics is not None and is_alone,
        kafka=settings.kafka or Kafka(),
    )
    gc.set_threshold(50_000)  # A batch holds no cycles, and searching it takes 6% of the time.
    with output.lines() as write_json, ExitStack() as stack:
        exporter, log_lines = None, _Changes()
        if metrics is not None:
            from mqrig.backend.ingest.metrics import exporting

            exporter = stack.enter_context(exporting(metrics))

        def show(figures: Figures) -> None:
            if exporter:
                exporter.update(pipeline.chronicle, figures)
            write_json(dataclasses.asdict(figures))
            if output.wants_text and (sys.stdout.isatty() or log_lines.is_news(figures)):
                print(_line(figures), flush=True)

        with ingesting(plan) as pipeline, suppress(KeyboardInterrupt):
            _follow(pipeline, math.inf if duration_s is None else duration_s, show)
        figures = pipeline.figures()  # Raises if the last batch could not be stored.
        show(figures)
    (out if output.wants_text else err).print(_summary(figures), soft_wrap=True)


class _Changes:
    """A count is news as it doubles, and otherwise once an hour: it may rise each second."""

    def __init__(self) -> None:
        self._counts: list[int] = []
        self._outline: list[int] = []
        self._quiet = Deadline(0)

    def is_news(self, now: Figures) -> bool:
        counts = [now.totals.malformed, sum(now.missing.values())]
        is_behind = now.backlog > max(_BEHIND_S * now.done_per_s, _BEHIND_MESSAGES)
        states = now.totals.stored > 0, is_behind, bool(now.dead_letters)
        outline = [*states, *(each.bit_length() for each in counts)]
        if is_news := outline != self._outline or (counts != self._counts and self._quiet.passed):
            self._outline, self._counts, self._quiet = outline, counts, Deadline(3600)
        return is_news


def _broker(where: FleetOptions) -> BrokerAddress | str:
    if where.broker and where.broker.lower().startswith(AMQP_SCHEMES):
        return where.in_amqp_url(where.broker)
    if where.broker and is_kafka(where.broker):
        return where.broker
    where.address.check_open()
    return where.address


def _follow(pipeline: Pipeline, duration_s: float, show: Callable[[Figures], None]) -> None:
    """A log on a full disk does not stop the storing. A pipe whose reader has left does."""
    deadline, is_told = Deadline(duration_s), False
    while not deadline.passed:
        figures = pipeline.figures()
        try:
            show(figures)
        except UsageError as error:
            if isinstance(error.__context__, BrokenPipeError):
                raise
            if not is_told:
                log.warning("Storing goes on, though %s", error)
            is_told = True
        time.sleep(min(deadline.left_s, 1))


def _line(figures: Figures) -> str:
    lag = "-" if figures.lag_p99_ms is None else f"{figures.lag_p99_ms:.0f}"
    malformed = f"  malformed {count}" if (count := figures.totals.malformed) else ""
    backlog = f"{figures.backlog}{'' if figures.backlog_includes_broker else ' + ? in broker'}"
    return (
        f"received/s {figures.received_per_s:<6.0f} done/s {figures.done_per_s:<6.0f}"
        f" backlog {backlog:<19} p99 lag {lag} ms{malformed}{_losses(figures, _IN_LINE)}"
    )


def _summary(figures: Figures) -> str:
    totals = figures.totals
    counts = f"stored {totals.stored}, duplicates {totals.duplicates}, malformed {totals.malformed}"
    return counts + _losses(figures, _IN_SUMMARY)


def _losses(figures: Figures, most: int) -> str:
    missing = Counter(figures.missing)
    named = ", ".join(f"{excerpt(name, 40)} {count}" for name, count in missing.most_common(most))
    others = f", and {len(missing) - most} more" if len(missing) > most else ""
    text = f"  missing {missing.total()} ({named}{others})" if missing else ""
    return f"{text}  {figures.dead_letters}".rstrip()
