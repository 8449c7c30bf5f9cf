"""Ingest as a child process: it has a core of its own, and it can be killed."""

import itertools
import logging
import pickle
import secrets
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

from mqrig.backend.ingest.assemble import IngestPlan, ingesting
from mqrig.backend.ingest.pipeline import Figures
from mqrig.backend.ingest.store import now_ms
from mqrig.backend.load.device import telemetry_payload
from mqrig.backend.load.fleet import Key, SimulatedFleet, unique_name, wait_until
from mqrig.errors import MqrigError, RigError
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.util import processes
from mqrig.util.deadline import Deadline, Pause
from mqrig.util.scratch import ScratchFolder

START_TIMEOUT_S = 60
FIRST_DELIVERY_S = 10.0
_SESSION_EXPIRY_S = 2 * 3600  # Outlasts any outage, yet a killed rig leaves no queue for ever.
_SAMPLE_S = 0.1
_MARKER_S = 0.1


class Consumer:
    """Stores in `db`, keeps its session across restarts, and discards it at the end."""

    def __init__(self, plan: IngestPlan, db: Path | str) -> None:
        client_id = plan.client_id or (None if isinstance(plan.broker, str) else unique_name())
        self.plan = replace(
            plan, db=str(db), client_id=client_id, session_expiry_s=_SESSION_EXPIRY_S
        )
        self.samples: list[Figures] = []
        self._failure: MqrigError | None = None
        self._earlier_duplicates = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        if isinstance(self.plan.broker, BrokerAddress):
            with suppress(RigError), Client(self.plan.broker, self.plan.client_id):
                pass  # A clean session takes the place of the lasting one.

    def start(self) -> None:
        """Returns at once; see `subscribed`."""
        self._earlier_duplicates, self.samples = self.duplicates, []
        command = [sys.executable, "-P", "-m", __name__]
        self._process = processes.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self._process.pid
        assert self._process.stdin
        with self._process.stdin as pipe:  # The plan holds the login, so it is no argument.
            pickle.dump(self.plan, pipe)
        self._listener = threading.Thread(target=self._listen, args=[self._process.stdout])
        self._listener.start()

    def stop(self) -> None:
        processes.stop(self._process)
        self._listener.join()

    def kill(self) -> None:
        self._process.kill()
        self.stop()

    @property
    def subscribed(self) -> bool:
        """Raises what ended the process, if it has ended."""
        if not self._listener.is_alive():
            raise self._failure or RigError(f"the consumer ended with code {self._process.wait()}")
        return bool(self.samples)

    @property
    def duplicates(self) -> int:
        """Redeliveries that it saw and did not store again."""
        latest = self.samples[-1].totals.duplicates if self.samples else 0
        return self._earlier_duplicates + latest

    def rows(self) -> list[tuple[Key, int]]:
        """Each stored reading, with when it was received."""
        found = self._query("SELECT device, boot, seq, received FROM telemetry")
        return [(row[:3], row[3]) for row in found]

    def has_stored(self, device: str, boot: str) -> bool:
        query = "SELECT 1 FROM telemetry WHERE device = ? AND boot = ? LIMIT 1"
        return self.subscribed and bool(self._query(query, device, boot))

    def _query(self, query: str, *values: object) -> list[Any]:
        with closing(sqlite3.connect(self.plan.db)) as db:
            return db.execute(query, values).fetchall()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            while isinstance(report := pickle.load(pipe), Figures):
                self.samples.append(report)
            self._failure = report


@contextmanager
def consuming(fleet: SimulatedFleet, *plans: IngestPlan) -> Iterator[list[Consumer]]:
    """One whose plan names no store gets a file of its own, so that a count shows who got what.

    The fleet's ledger begins anew. Receipts are off: they would mend the very losses that are to
    be shown, and with them each device's retained status takes a turn in the window.
    """
    with ScratchFolder("fanin") as folder, ExitStack() as stack:
        group = []
        for number, plan in enumerate(plans):
            db = plan.db or Path(folder, f"{number}.db")
            group.append(stack.enter_context(Consumer(replace(plan, receipts=False), db)))
        await_subscribed(group, fleet.idle)
        is_direct = not any(plan.db for plan in plans)
        if is_direct and not catch_up(fleet, group, FIRST_DELIVERY_S + plans[0].work.ms / 1000):
            raise RigError(
                f"{fleet.plan.address} granted the subscription but delivers nothing from"
                f" {marker_topic(fleet)}; check its access rules"
            )
        fleet.mark()
        yield group


def await_subscribed(consumers: Sequence[Consumer], pause: Pause) -> None:
    if not wait_until(lambda: all(each.subscribed for each in consumers), START_TIMEOUT_S, pause):
        raise RigError(f"the consumer did not subscribe in {START_TIMEOUT_S} s")


def marker_topic(fleet: SimulatedFleet) -> str:
    return fleet.topics.node(f"{fleet.name}-marker")("telemetry")


def catch_up(
    fleet: SimulatedFleet, group: Sequence[Consumer], timeout_s: float, pause: Pause | None = None
) -> bool:
    """Send marker readings until each consumer has stored one.

    A broker's queue keeps its order, so whatever went in before is by then stored or lost.
    """
    topic, boot, seqs = marker_topic(fleet), secrets.token_hex(8), itertools.count()
    device, next_marker = topic.split("/")[-2], Deadline(0)

    def mark(duration_s: float) -> None:
        nonlocal next_marker
        if next_marker.passed:
            next_marker = Deadline(_MARKER_S)
            client.send(topic, telemetry_payload(now_ms(), 0, boot, next(seqs)), qos=1)
        (pause or fleet.idle)(duration_s)

    with Client(fleet.plan.address) as client:
        return wait_until(lambda: all(c.has_stored(device, boot) for c in group), timeout_s, mark)


def _serve(pipe: IO[bytes]) -> None:
    try:
        with ingesting(pickle.load(sys.stdin.buffer)) as pipeline:
            while True:
                pickle.dump(pipeline.figures(), pipe)
                pipe.flush()
                time.sleep(_SAMPLE_S)
    except MqrigError as error:
        pickle.dump(error, pipe)


if __name__ == "__main__":
    logging.disable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _serve(sys.stdout.buffer)
