"""Which database gives receipts. A node frees a reading at the first, so only one may.

A retained notice holds a claim for each filter of asks, and the oldest that matches decides. Each
ingest remembers the notice and puts it back if it is lost. Nodes take it as a greeting.

Time alone changes nothing: a trial must not gain by a long outage. But a database that has served
much longer puts its claim first, so a trial that came before it does not hold it up for long.

A broker may have lost the notice, so that a trial finds none. Then the nodes tell: they hold
readings from before its claim, which they do only for an earlier database.
"""

import logging
import time
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from mqrig.backend.ingest.identity import Identity
from mqrig.backend.ingest.store import Store, now_ms
from mqrig.mqtt.filters import overlap
from mqrig.util.text import excerpt

log = logging.getLogger(__name__)

RENEW_S = 120
_LEAST_LEAD_S, _MOST_LEAD_S = 600, 86_400  # Well over RENEW_S, by which a claim may lag.
DEFER_S = 12 * 3600  # A default outbox holds that many 10-second readings.
_UNKNOWN = "an earlier database, whose notice the broker has lost"


class Claim(NamedTuple):
    since_ms: int
    """Negative for one that took over, so that it comes before all that were there, and stays."""
    served_s: int
    """How long its database has had an ingest on this notice."""
    db: str
    where: str


_NOTICE = TypeAdapter(dict[str, Claim])


class Claims:
    def __init__(self, store: Store, me: Identity, topic_filter: str, broker: str) -> None:
        self._store, self._me, self._filter = store, me, topic_filter
        notes, self._note = store.notes(), f"claims on {broker}"  # They count on no other.
        known, served_s = notes.get(self._note, ({}, 0))
        self._known, self._heard_s = _NOTICE.validate_python(known), time.monotonic()
        self._served_s: float = max(served_s, notes.get("served_before_s", 0))
        self._may_inherit, self._is_told, self._posted = True, False, b""
        self._deferral = f"defers on {broker}"
        if me.takes_over:
            self._known[topic_filter] = self._own(-now_ms())
            store.note(self._deferral, False)
        self._defers: bool = not me.takes_over and notes.get(self._deferral, False)
        self.seems_first = not (self._known or me.predates_ids)
        """It is new to this broker, and has heard no notice but its own."""

    def __bool__(self) -> bool:
        return bool(self._known)

    def is_ours(self, topic: str) -> bool:
        claims = _matching(self._known, topic)
        return bool(claims) and claims[0].db == self._me.id and not self._is_deferring()

    def defer(self) -> None:
        """To an earlier database that we know nothing of, as if it had served for some hours."""
        self._defers, self.seems_first = True, False
        self._tell(_UNKNOWN)
        self._store.note(self._deferral, True)  # Last, since the store may be busy.

    def renewed(self) -> bytes:
        """The notice to post. A new claim counts only once it is heard, along with any older."""
        claim = self._known.get(self._filter) or self._own(now_ms())
        if claim.db == self._me.id:
            claim = self._own(claim.since_ms)
        self._posted = _NOTICE.dump_json(self._known | {self._filter: claim})
        return self._posted

    def hear(self, notice: bytes) -> bool:
        """Returns whether it lacks something that we know."""
        try:
            heard = _NOTICE.validate_json(notice)
        except ValidationError:
            return False
        for key, claim in heard.items():
            self._known[key] = min(claim, self._known.get(key, claim), key=_rank)
        self._count_service()
        if claims := _matching(self._known, self._filter):
            self._contest(claims, _matching(heard, self._filter))
        self.seems_first &= notice == self._posted and self._served_s < DEFER_S
        self._store.note(self._note, (self._known, self._served_s))
        return heard != self._known

    def _count_service(self) -> None:
        """From notice to notice, so that time without the broker does not count."""
        then_s, self._heard_s = self._heard_s, time.monotonic()
        noted_s = [each.served_s for each in self._known.values() if each.db == self._me.id]
        self._served_s = max([self._served_s + min(self._heard_s - then_s, RENEW_S), *noted_s])

    def _contest(self, claims: list[Claim], heard: list[Claim]) -> None:
        """Also against ourselves: we may be a trial from before the broker lost the notice."""
        first, longest = claims[0], max([self._own(0), *heard], key=lambda each: each.served_s)
        others_s = max([each.served_s for each in claims if each.db != longest.db], default=0)
        has_outlasted = longest.served_s - others_s > min(others_s + _LEAST_LEAD_S, _MOST_LEAD_S)
        if has_outlasted and first.db != longest.db and first.since_ms > 0:
            self._known[self._filter] = longest._replace(since_ms=first.since_ms - 1)
        elif first.db == self._me.id:
            if self._is_deferring():
                self._tell(_UNKNOWN)
        # Ours lies where that one lay. Only once, or two machines with one name would never stop.
        elif first.where == self._me.where and self._may_inherit:
            heir = first._replace(since_ms=first.since_ms - 1, db=self._me.id)
            self._known[self._filter], self._may_inherit = heir, False
        else:
            self._tell(first.where)

    def _is_deferring(self) -> bool:
        return self._defers and self._served_s < DEFER_S

    def _tell(self, where: str) -> None:
        if not self._is_told:
            self._is_told = True
            log.warning(
                "Nodes get their receipts from %s, so this database keeps only what the broker"
                " delivers; if it replaces that one, start once with --take-over",
                excerpt(where, 200),
            )

    def _own(self, since_ms: int) -> Claim:
        return Claim(since_ms, int(self._served_s), self._me.id, self._me.where)


def _matching(claims: dict[str, Claim], topic_filter: str) -> list[Claim]:
    return sorted(each for key, each in claims.items() if overlap(key, topic_filter))


def _rank(claim: Claim) -> tuple[int, int, Claim]:
    """The oldest first, in its latest form."""
    return claim.since_ms, -claim.served_s, claim
