"""Keeps what was sent until an ingest has stored it, and sends again what the broker lost.

Loaded once an ingest has greeted the node. It is one of the sender's stores, and all that it sends
goes to `resend`, which other subscribers do not see. Only the node's own ask can be answered, and
only once, so no receipt makes it send more than it has asked about.
"""

import json
import os

from mqnode.base import Any, Callable, Message, const, log, store, uptime_ms
from mqnode.base.message import LABEL, QOS, UP_MS
from mqnode.send.kept import Kept
from mqnode.send.readings import enveloped
from mqnode.send.sender import Sender

_ASK_AFTER = const(32)  # An ask and its receipt then add a sixteenth to the broker's messages.
_ASK_AFTER_BYTES = const(6144)
_ASK_AGAIN_AFTER = const(128)
_MAX_ASKED = const(48)
_MAX_STRETCHES = const(12)  # Keeps an ask under 512 bytes.
_SOON_MS = const(2000)
_RETRY_MS = const(3000)
_LONGEST_MS = const(900_000)
_FUTILE_ROUNDS = const(8)
_ASK_SLOTS = const(4)  # Beyond the window, so that a backlog never holds an ask up.
# Before a sleep. A wake that follows unanswered ones waits in full only now and then.
_PATIENCE_MS = const(1500)
_SHORT_PATIENCE_MS = const(200)
_PATIENT_WAKES = const(8)


class Receipts:
    name, token, keeps_refused = "receipts", None, True
    count = int  # 0: it is no part of the backlog.

    def __init__(self, sender: Sender, topic: bytes, is_leaving: Callable[[], bool]) -> None:
        self._sender, self._readings = sender, sender.readings
        self._topic, self._is_leaving = topic, is_leaving
        self.kept = Kept(sender.readings)
        self._silent_wakes: int = store.recall("receipts") or 0
        self._secret, self._question = "", b""  # Of the ask that awaits its receipt.
        self._asked: list[int] = []
        self._missing: list[int] = []
        self._again: list[int] = []
        self._urgent = False
        self._next_index = self._futile = self._up_ms = self._interval_ms = 0
        self._quiet_ms = self._overdue_ms = self._ask_ms = self._flush_ms = 0
        self._asked_ms = -_SOON_MS
        self._retry_ms = _RETRY_MS
        self._calm_ms = uptime_ms()
        sender.readings.keep_for(self)
        sender.add_store(self)  # Behind a steady flow of readings it would never catch up.

    def keep(self, index: int, reading: Message) -> None:
        """The outbox is sending this, perhaps not for the first time."""
        if index < self._next_index:
            return
        kept, now_ms, up_ms = self.kept, uptime_ms(), reading[UP_MS]
        self._next_index = index + 1
        if not kept.count():
            self._overdue_ms = now_ms + _LONGEST_MS
        ts = reading[LABEL][0] or self._readings.clock.at(up_ms) or "null"  # As it goes out now.
        kept.keep(reading[:LABEL] + ((ts,) + reading[LABEL][1:],))
        # When the readings stop coming, no later one would show that the last were lost.
        self._interval_ms = min(max(self._interval_ms * 15 // 16, up_ms - self._up_ms), _LONGEST_MS)
        self._up_ms, self._quiet_ms = up_ms, now_ms + max(_SOON_MS, 3 * self._interval_ms)
        # A quick flow would fill the outbox while a lost ask waits out its time.
        if self._secret and not (kept.count() % _ASK_AGAIN_AFTER or kept.full):
            self._ask_ms, self._retry_ms = 0, max(self._retry_ms * 2 // 3, _RETRY_MS)
        if kept.count() == _ASK_AFTER or self._is_leaving():
            self._sender.wake()

    def hear(self, payload: bytes) -> None:
        try:
            receipt = json.loads(payload) if 0 < len(payload) < 512 else None
            if receipt == {}:  # A greeting: an ingest is there, perhaps after a long time.
                self._urgent, self._silent_wakes = self.kept.count() > 0, 0
                self._ask_ms = min(self._ask_ms, self._asked_ms + _SOON_MS)
            elif receipt and self._secret and receipt["ask"] == self._secret:
                missing = receipt["missing"]
                self._settle([index for at, index in enumerate(self._asked) if at in missing])
        except (ValueError, TypeError, KeyError, RuntimeError):
            pass
        self._sender.wake()

    def next(self, room: int) -> Message | None:
        if not self._readings.window:  # It is saying goodbye.
            return None
        while self._again:
            if room <= 0:
                return None
            index = self._again.pop(0)
            if index >= self.kept.start:
                found, reading = self.kept.read(index)
                if reading and found == index:
                    message = enveloped(reading, self._topic, self._readings.clock)
                    return message[:QOS] + (1,) + message[QOS + 1 :]
        return self._ask() if room > -_ASK_SLOTS and self._is_due() else None

    def acked(self, _token: None) -> bool:
        return bool(self._again) or self._urgent

    def rewind(self) -> None:
        """The link was lost, and with it perhaps what the broker held."""
        self._urgent = self.kept.count() > 0
        if self._retry_ms < 3 * _RETRY_MS:  # Not again and again: our ask may be the cause.
            self._ask_ms = 0

    def tick(self, online: bool) -> None:
        """RAM will do while receipts come. After a silence, flash is written as in an outage."""
        now_ms = uptime_ms()
        if online and not self._secret and not self._missing:
            self._calm_ms = now_ms
        elif now_ms - self._calm_ms > _SOON_MS and now_ms >= self._flush_ms and self.kept.fresh:
            self._flush_ms = now_ms + 1000 * self._readings.settings["outbox"]["flush_s"]
            self.kept.write()
        self.kept.give_way(False)

    def is_busy(self) -> bool:
        """Whether a stop or sleep should wait."""
        patient = self._silent_wakes % _PATIENT_WAKES == 0
        if self._secret:
            return uptime_ms() - self._asked_ms < (_PATIENCE_MS if patient else _SHORT_PATIENCE_MS)
        return bool(self._again) or self._is_due()

    def save(self) -> None:
        self.kept.write()
        self.kept.note_start()
        store.remember("receipts", self._silent_wakes + bool(self._secret or self.kept.full))

    def _is_due(self) -> bool:
        kept = self.kept
        if not kept.count() or (now_ms := uptime_ms()) < self._ask_ms:
            return False
        much = kept.count() >= _ASK_AFTER or kept.fresh_bytes > _ASK_AFTER_BYTES
        if self._is_leaving():
            if kept.full and self._silent_wakes % _PATIENT_WAKES:  # The ingest is likely gone.
                return False
            return much or self._readings.count() == len(self._readings.flying)
        late = now_ms >= min(self._quiet_ms, self._overdue_ms)
        return bool(self._urgent or self._secret) or much or late or kept.start < kept.fresh_index

    def _ask(self) -> Message | None:
        """An unanswered ask is repeated as it was, so that a late receipt still counts."""
        if not self._secret or self._asked[0] < self.kept.start:
            self._secret = ""
            held = self._list_oldest()
            if not held:
                return None
            secret = os.urandom(4).hex()
            self._question = json.dumps({"ask": secret, "held": held}).encode()
            self._secret = secret
        self._urgent, self._asked_ms = False, uptime_ms()
        self._ask_ms = self._asked_ms + self._retry_ms
        self._retry_ms = min(self._retry_ms * 3 // 2, _LONGEST_MS)
        return self._topic, self._question, 1, False, 0, 0, None

    def _list_oldest(self) -> list[list[Any]]:
        """As stretches of [boot, first seq, last seq]."""
        kept, index, boot = self.kept, self.kept.start, b""
        held: list[list[Any]] = []
        self._asked = []
        while len(self._asked) < _MAX_ASKED and index < kept.end:
            found, reading = kept.read(index)
            if not reading and found == index:  # Flash cannot be read just now.
                self._ask_ms = uptime_ms() + _RETRY_MS
                break
            index = found
            if reading:
                _, its_boot, seq, _, _ = reading[LABEL]
                if its_boot == boot and seq == held[-1][2] + 1:
                    held[-1][2] = seq
                elif len(held) == _MAX_STRETCHES:
                    break
                else:
                    boot = its_boot
                    held.append([boot.decode(), seq, seq])
                self._asked.append(index)
                index += 1
        kept.release(self._asked[0] if held else index)
        return held

    def _settle(self, missing: list[int]) -> None:
        before, self._secret, self._silent_wakes = self._missing, "", 0
        stuck = missing and before and missing[0] == before[0] and len(missing) >= len(before)
        self._futile = self._futile + 1 if stuck else 0
        if self._futile == _FUTILE_ROUNDS:
            log.warn("gave up %d readings that ingest does not take" % len(missing))
            missing = []
        # Unless half of the last round got through, the way is crowded, or the receipt forged.
        if not (missing and before and missing[0] <= before[len(before) // 2]):
            self._ask_ms, self._retry_ms, self._calm_ms = 0, _RETRY_MS, uptime_ms()
        self.kept.release(missing[0] if missing else self._asked[-1] + 1)
        self._missing, self._again = missing, missing[:]
        self._urgent = bool(missing or before) and self.kept.count() > 0
        self._overdue_ms = uptime_ms() + _LONGEST_MS
