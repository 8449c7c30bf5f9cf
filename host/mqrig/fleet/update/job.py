"""One node's way to a new version. Each round looks at the node afresh, so any step may be lost."""

import json
import logging
import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mqrig.boards.deploy.files import BoardFiles, BoardRefused, Interrupted
from mqrig.boards.deploy.identity import Login, for_update
from mqrig.boards.deploy.plan import RECORD, TRIAL, FilePlan, fill_reserve, leftovers
from mqrig.errors import CheckFailed, MqrigError, RigError
from mqrig.fleet.update.channel import Channel, Greeting
from mqrig.fleet.update.kinds import flat
from mqrig.mqtt.address import BrokerAddress
from mqrig.node.fleet import short
from mqrig.node.topics import Topics
from mqrig.project.bundle import Bundle
from mqrig.util.deadline import Deadline
from mqrig.util.text import counted

log = logging.getLogger(__name__)

_ATTEMPTS = 5  # In a row, and without getting any further.
_MEASURE_S = 600
_HEALTHY_S = 600  # After so long, a node itself no longer counts a crash as one of a series.
_LOOK_S = 1.0
_NAMED = 6

Measure = Callable[[BrokerAddress, Topics], str]
"""Says what of that node is over budget; empty if nothing is."""


class RolledBack(CheckFailed):
    pass


@dataclass(frozen=True)
class Terms:
    trial_s: int = 20
    grace_s: int = 60
    """For the new version to come online."""
    timeout_s: float = 60
    """For the node to answer, beyond the time for which it said that it sleeps."""
    allow_errors: bool = False
    dry_run: bool = False
    login: Login = Login.IF_GIVEN


@dataclass
class Progress:
    id: str
    stage: str = ""
    """Empty before its turn and after."""
    done_bytes: int = 0
    total_bytes: int = 0
    changes: bool = False
    """The node needs the update, and has begun its trial or would."""
    text: str = ""
    """What became of it."""
    error: MqrigError | None = None
    release: str = ""

    def advance(self, count: int) -> None:
        self.done_bytes += count


class Update:
    def __init__(
        self,
        channel: Channel,
        bundle: Bundle,
        terms: Terms,
        progress: Progress,
        before_switch: Callable[[dict[str, object]], None],
        measure: Measure | None,
    ) -> None:
        """`before_switch` gets the node's present settings, and may raise to call it off."""
        self._channel, self._bundle, self._terms = channel, bundle, terms
        self._progress, self._before_switch, self._measure = progress, before_switch, measure
        self._run = secrets.token_hex(4)
        self._launcher = self._old_launcher = b""
        self._summary = ""
        self._starts = 0
        self._verdict: str | None = None
        self._was_over: bool | None = None

    def run(self) -> str:
        """What became of the node, if all went well."""
        terms, progress = self._terms, self._progress
        progress.stage = "waiting for it"
        failures = furthest = 0
        while True:
            on_trial_s = terms.grace_s + terms.trial_s + 30 if self._starts else 0
            greeting = self._channel.greet(terms.timeout_s + on_trial_s)
            try:
                if outcome := self._round(greeting):
                    self._dismiss()
                    return outcome
                failures = 0
            except Interrupted as trouble:
                failures = 1 if progress.done_bytes > furthest else failures + 1
                furthest = max(furthest, progress.done_bytes)
                if failures == _ATTEMPTS:
                    raise CheckFailed(f"refused: {trouble}, {failures} times in a row") from None
                log.debug("%s: %s", progress.id, trouble)
            except BoardRefused as error:
                if not terms.dry_run:
                    self._tidy()
                self._dismiss()
                raise CheckFailed(f"refused: {error}; it runs {greeting.version}") from None
            except CheckFailed as error:
                if not isinstance(error, RolledBack):
                    self._dismiss()
                raise

    def _round(self, greeting: Greeting) -> str:
        """Empty while there is more to do."""
        is_ours = greeting.run == self._run
        if greeting.state == "trial" and not self._terms.dry_run:
            self._attend(greeting, is_ours)
            return ""
        if is_ours and greeting.state:
            self._tidy()
            raise self._rolled_back(greeting)
        board = self._channel.files()
        if board.launcher == self._launcher != b"":
            self._tidy(board)
            return f"runs {self._bundle.release}; {self._summary}"
        if self._starts and board.launcher != self._old_launcher:
            raise CheckFailed(f"left at {greeting.version}, which it was given during the trial")
        self._old_launcher = board.launcher
        return self._offer(board, greeting)

    def _rolled_back(self, greeting: Greeting) -> RolledBack:
        self._dismiss()  # A sleeper says no more until then.
        if self._channel.await_online(self._run):
            return RolledBack(f"rolled back to {greeting.version}: {greeting.reason}")
        crash = short(self._channel.places[0].info.get("crash"), 200)
        seen = f"crashes with {crash}" if crash else "was not seen online"
        return RolledBack(
            f"gave up the update, since {greeting.reason}; but {greeting.version} {seen}."
            " It still takes updates"
        )

    def _attend(self, greeting: Greeting, is_ours: bool) -> None:
        if not is_ours:
            self._channel.ask("withdraw", "a later `mqrig update` withdrew it")
        elif not greeting.approved:
            if self._measure and self._verdict is None:
                self._verdict = self._judge(self._measure, "new")
                if self._verdict and self._was_over:
                    self._verdict += ", and so was the old version"
                return  # The node has forgotten us by now.
            self._channel.ask(*("withdraw", self._verdict) if self._verdict else ("approve",))
            self._progress.stage = "on trial"
        self._channel.rest(_LOOK_S)

    def _offer(self, board: BoardFiles, greeting: Greeting) -> str:
        bundle = for_update(board, self._bundle, self._terms.login).with_key(self._channel.key)
        change = FilePlan(board, bundle, math.inf)
        if not change.switches:
            if not self._terms.dry_run:  # One that was called off would start at the next boot.
                self._tidy(board)
            return self._runs_already(greeting.version)
        if change.drops_boot:
            raise BoardRefused(
                "only a deploy by cable saves the board's own boot.py, to replace it"
            )
        if self._terms.dry_run:
            self._progress.changes = True
            changes = _describe(change, math.inf)
            return f"would go from {greeting.version} to {bundle.version}: {changes}"
        self._summary = self._summary or f"sent {_describe(change, _NAMED)}"
        if self._starts == _ATTEMPTS:
            raise BoardRefused("it keeps restarting without trying the new version")
        self._transfer(change)
        if self._measure and self._was_over is None:
            self._was_over = bool(self._judge(self._measure, "old"))
            return ""  # The node has forgotten us by now.
        self._before_switch(board.config)
        self._begin_trial(change)
        return ""

    def _judge(self, measure: Measure, which: str) -> str:
        self._progress.stage = f"measuring the {which} version"
        place = self._channel.await_online() or self._channel.places[0]
        try:
            return measure(place.client.address, place.topics)
        except RigError as error:
            return f"not to be measured: {error}"

    def _runs_already(self, version: str) -> str:
        """A node answers while it reports a crash, and between two."""
        node = self._channel.places[0]
        crash = short(node.info.get("crash"), 200)
        is_recent = node.info_s and not Deadline(_HEALTHY_S, node.booted_s).passed
        if crash and (node.status == "offline" or is_recent):
            raise CheckFailed(f"has {version} already, but has just crashed with {crash}")
        return f"runs {version} already" + f", since a crash with {crash}" * bool(crash)

    def _transfer(self, change: FilePlan) -> None:
        progress, left_bytes = self._progress, sum(map(len, change.missing.values()))
        progress.stage, progress.total_bytes = "sending", max(progress.total_bytes, left_bytes)
        progress.done_bytes = progress.total_bytes - left_bytes
        change.build(progress.advance)

    def _begin_trial(self, change: FilePlan) -> None:
        terms = self._terms
        record = {
            "format": 1,
            "state": "trial",
            "version": change.bundle.version,
            "run": self._run,
            "boots": 0,
            "app": "-",
            "placed": "-",  # 2343840 reads these. Naming nothing leaves data to us.
            "trial_s": terms.trial_s,
            "grace_s": terms.grace_s,
            "measure_s": _MEASURE_S if self._measure else 0,
            "allow_errors": terms.allow_errors,
        }
        change.board.put(RECORD, json.dumps(record).encode())
        self._launcher, self._starts = change.launcher, self._starts + 1
        self._progress.stage, self._progress.changes = "restarting", True
        change.board.put(TRIAL, change.launcher)
        self._channel.ask("restart")

    def _tidy(self, board: BoardFiles | None = None) -> None:
        self._progress.stage = "tidying"
        with suppress(Interrupted, BoardRefused):  # Then the next update does it.
            board = board or BoardFiles(self._channel)
            board.remove(leftovers(board))
            fill_reserve(board, self._bundle.with_key(self._channel.key))

    def _dismiss(self) -> None:
        with suppress(Interrupted):  # Then it lets go by itself.
            self._channel.ask("end")


def _describe(change: FilePlan, most: float) -> str:
    """Settings by their names alone, since some are secret."""
    before, after, sent = flat(change.board.config), flat(change.bundle.config), change.sent
    keys = sorted(k for k in {*before, *after} - {"deployed_s"} if before.get(k) != after.get(k))
    listed = ", ".join(sent) if 0 < len(sent) <= most else counted(len(sent), "file")
    size_kb = sum(sent.values()) / 1000
    return f"{listed} ({size_kb:.1f} kB)" + (f", with a new {', '.join(keys)}" if keys else "")
