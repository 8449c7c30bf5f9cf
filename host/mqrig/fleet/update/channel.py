"""Sealed requests to one node, one at a time. mqnode/services/update.py has the format."""

import json
import secrets
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mqrig.boards.deploy.files import BoardFiles, Interrupted, checked
from mqrig.errors import CheckFailed, RigError
from mqrig.fleet.update.seal import unwrap, wrap
from mqrig.mqtt.client import Client, Inbox, Message
from mqrig.node.fleet import CLOCK_DRIFT, NodeState
from mqrig.node.forms import to_default
from mqrig.node.topics import Topics
from mqrig.project.keys import names_for, node_key
from mqrig.util.deadline import Deadline
from mqrig.util.text import duration, excerpt

ANSWER_S = 10.0
DOUBT_S = 3.0
"""How long a true answer may follow something in the clear, which anyone could have sent."""
_HEADER = 23
CALL_AGAIN_S = 1.0
_CALL_LIFE_S = 24 * 3600
_NO_END = 2**32 - 1
_ENVELOPE_BYTES = 128
_LOOK_S = 0.2
_NO_KEY = "it has no update key; deploy to it once by cable"
_WRONG_KEY = (
    "its key does not follow from this update.key, or it is from a newer mqrig;"
    " use its project's key and mqrig, or deploy by cable"
)


@dataclass(frozen=True)
class Greeting:
    version: str
    state: str
    """Of the last update: "trial", "rolled back", or empty."""
    reason: str
    run: str
    """Names the run of `mqrig update` that began it."""
    approved: bool


class NodeAtBroker(NodeState):
    """The node as one broker shows it. What it says there in the clear are only hints."""

    def __init__(self, client: Client, topics: Topics, inbox: Inbox) -> None:
        super().__init__(topics)
        self.client = client
        self._inbox = inbox
        self._retains = self._left_call = False
        self._requests = topics("update/in")
        self._names = {topics(n): n for n in ("update/out", "status", "info") if topics.has(n)}
        client.listen([*self._names], self._hear, qos=0)

    @property
    def away_s(self) -> float:
        """How long the node said that it would be gone."""
        is_away = self.status == "sleeping" or self.info.get("crash")
        return CLOCK_DRIFT * (self.next_due_s or 0) if is_away else 0

    def is_up_after(self, run: str) -> bool:
        """A node that reports a crash has a connection too, and a trial's `info` names the run."""
        is_over = self.update.get("state") == "rolled back"
        is_after = not run or (is_over and run in str(self.update))
        is_up = self.status == "sleeping" or (self.status == "online" and not self.away_s)
        return is_up and (is_after or not self.topics.has("info"))

    def send(self, payload: bytes) -> None:
        self.client.send(self._requests, payload)

    def call(self, challenge: bytes) -> None:
        """For a node that is away it is retained, so that the briefest wake finds it.

        Only that call has an end, since we may never come back to clear it.
        """
        if self._retains and (self.status != "online" or self._left_call):
            self._left_call = True
            until_s = min(int(time.time() + self.away_s) + _CALL_LIFE_S, _NO_END)
            self.client.send(self._requests, b"?" + challenge + until_s.to_bytes(4), retain=True)
        if self.status == "online" or not self._left_call:
            self.send(b"?" + challenge + _NO_END.to_bytes(4))

    def hang_up(self) -> None:
        if self._left_call:
            self._left_call = False
            self.client.send(self._requests, qos=1, retain=True)

    def close(self) -> None:
        self.hang_up()
        with suppress(RigError):  # Its answer also shows that the broker has all that we sent.
            self.client.unsubscribe(*self._names)

    def _hear(self, message: Message) -> None:
        self._retains |= message.retained
        if (name := self._names[message.topic]) != "update/out":  # That one is no JSON.
            [(_, plain)] = to_default(self.topics.layout, name, message.payload)
            self.take(name, replace(message, payload=plain))
        self._inbox.put(replace(message, topic=name))


class Channel:
    def __init__(
        self, node_id: str, project_key: bytes, mac: str | None, cancelled: threading.Event
    ) -> None:
        """With a `mac`, no other board can pass for the node."""
        self.id = self.port = node_id
        self.mac = mac or ""
        self.key = b""
        self.pause_s = 0.0
        self.piece_bytes = 384
        self.places: list[NodeAtBroker] = []
        self._project_key = project_key
        self._cancelled = cancelled
        self._inbox = Inbox("update")
        self._nonce = b""

    def look_at(self, client: Client, topics: Topics) -> None:
        self.places.append(NodeAtBroker(client, topics, self._inbox))

    def close(self) -> None:
        for place in self.places:
            place.close()

    def greet(self, patience_s: float) -> Greeting:
        """Wait for the node, however long it said that it sleeps, and `patience_s` more."""
        challenge, complaint, started_s = secrets.token_bytes(16), "", time.monotonic()
        next_call = doubt = Deadline(0)
        while not Deadline(patience_s + max(at.away_s for at in self.places), started_s).passed:
            if next_call.passed:
                for place in self.places:
                    place.call(challenge)
                is_asleep = all(place.status == "sleeping" for place in self.places)
                next_call = Deadline(CALL_AGAIN_S * (60 if is_asleep else 1))
            message, problem = self._next(), ""
            if message and message.payload.startswith(b"h" + challenge):
                if not (problem := self._identify(message.payload)):
                    return self._greeting(message.payload)
            elif message and message.topic == "status":
                next_call = Deadline(min(next_call.left_s, self.pause_s))
            elif not self.key and self.places[0].info and "version" not in self.places[0].info:
                problem = complaint or _NO_KEY
            if problem:
                complaint, doubt = problem, doubt if complaint else Deadline(DOUBT_S)
            if complaint and doubt.passed:
                raise CheckFailed(f"refused: {complaint}")
        raise RigError(self._silence(time.monotonic() - started_s))

    def ask(self, *words: object, data: bytes | None = None) -> Any:
        time.sleep(self.pause_s)
        line = json.dumps(words, ensure_ascii=False).encode()
        request = wrap(self.key, b"r" + self._nonce, line + b"\n" + (data or b""))
        for place in self.places:
            place.send(request)
        deadline, trouble = Deadline(ANSWER_S), "a request got no answer"
        while not deadline.passed:
            if not (message := self._next()):
                continue
            kind, tag, reason = message.payload[:1], message.payload[1:17], message.payload[17:]
            if (kind, tag) == (b"a", request[-16:]) and (body := self._open(message.payload)):
                return _result(body)
            if (kind, tag) == (b"!", request[-16:]):
                trouble = f"the node says that a request was {excerpt(reason, 80)}"
            elif message.topic != "status":
                continue
            deadline = Deadline(min(deadline.left_s, CALL_AGAIN_S))
        raise Interrupted(trouble)

    def files(self) -> BoardFiles:
        """In pieces that fit the node's settings. TLS leaves a small heap in small ones."""
        board = BoardFiles(self)
        if broker := board.config.get("broker"):
            most_bytes = broker["max_message_bytes"] - _ENVELOPE_BYTES
            self.piece_bytes = min(1 << most_bytes.bit_length() - 1, 512 if broker["tls"] else 1024)
        return board

    def await_online(self, run: str = "") -> NodeAtBroker | None:
        """Where its app is up, after that run if one is named. It answers a call before that."""
        places = Deadline(ANSWER_S).poll(
            lambda: [at for at in self.places if at.is_up_after(run)], pause=lambda _: self._next()
        )
        return places[-1] if places else None

    def rest(self, duration_s: float) -> None:
        """Or less, if the node has news."""
        self._inbox.poll(duration_s)

    def _next(self) -> Message | None:
        if self._cancelled.is_set():
            raise CancelledError
        return self._inbox.poll(_LOOK_S)

    def _identify(self, answer: bytes) -> str:
        """Empty if the answer is from the node."""
        mac = answer[17:_HEADER].hex()
        key = node_key(self._project_key, self.id, mac)
        if unwrap(key, answer, _HEADER) is None:
            return _WRONG_KEY
        if self.mac and mac not in names_for(self.mac):
            return f"another board, {mac}, answers to this id, and not {self.mac}"
        self.mac, self.key = mac, key
        return ""

    def _greeting(self, answer: bytes) -> Greeting:
        for place in self.places:
            place.hang_up()
        version, update, approved = _result(self._open(answer))
        state, reason, run = ((update or {}).get(key) or "" for key in ("state", "reason", "run"))
        return Greeting(str(version), state, reason, run, approved)

    def _open(self, answer: bytes) -> bytes:
        plain = unwrap(self.key, answer, _HEADER) or b""
        self._nonce = plain[:16] or self._nonce
        return plain[16:]

    def _silence(self, waited_s: float) -> str:
        place = self.places[0]
        rules = f"do the broker's rules allow {place.topics('update/in')} and .../out?"
        rules += "" if place.info else " It may also have no update key, until a deploy by cable"
        causes = {
            None: f"the broker has no status of it under {place.topics.prefix}/; check the id",
            "online": _NO_KEY if place.info and "version" not in place.info else rules,
        }
        cause = causes.get(place.status, f"it is {excerpt(str(place.status), 20)}")
        return f"no answer in {duration(waited_s)}; {cause}"


def _result(body: bytes) -> Any:
    line, is_binary, data = body.partition(b"\n")
    return data if is_binary else checked(json.loads(line))
