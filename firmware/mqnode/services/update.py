"""Does one small step of an update for each sealed request. Loaded at the first, let go when idle.

The host decides everything (host/mqrig/fleet/update/), so the node keeps nothing but files.

    ? challenge(16) until(4)    anyone may ask; the answer is   h challenge mac(6) <sealed>
    r nonce(16) <sealed>        a request; the answer is        a tag(16)   mac(6) <sealed>
                                or, in the clear,               ! tag(16)   reason

Each answer brings the nonce for the next request, and a nonce is good for one. None comes
twice, since it is made from a count that flash has moved past before a request is acted on.
"""

import json
import sys

import machine

from mqnode.base import Any, Callable, const, log, store, uptime_ms
from mqnode.core.node import Node
from mqnode.services.files import Files
from mqnode.services.seal import Seal

_HEADER = const(17)
_BLOCK = const(4096)
_CALLED_MS = const(3000)  # All that a sleep waits for someone who has not shown the key.
_BUSY_MS = const(10_000)
_IDLE_MS = const(60_000)


class Updater(Files):
    def __init__(self, node: Node, ended: Callable[[], None]) -> None:
        self._loop = loop = node.loop
        self._topic, self._ended = node.topic("update/out").encode(), ended
        key = store.load(sys.modules["mqstart"].settings_folder + "node.json")["update_key"]
        self._seal = Seal(bytes.fromhex(key))
        self._mac = bytes.fromhex(node.settings["mac"])
        self._path = node.settings["data_dir"] + "/nonces.json"
        self._round, self._requests, self._is_noted = store.load(self._path, int) or 0, 0, False
        self._nonce = self._seal.unguessable(b"%d" % self._round)
        self._awake_ms = 0
        self._heard_ms = uptime_ms()
        self._file: Any = None
        self._then: Any = None
        loop.hook("hold", self._holds)
        self._expiry = loop.schedule.add(self._expire, _IDLE_MS, _IDLE_MS)

    def handle(self, payload: bytes) -> None:
        if self._then:
            return
        try:
            if payload.startswith(b"?") and len(payload) == _HEADER + 4:
                self._greet(payload)
            elif payload:
                self._request(payload)
        except MemoryError:  # The host asks again.
            pass
        if self._then:
            self._then()

    def _greet(self, payload: bytes) -> None:
        """A retained call has an end, since its sender may never come back to clear it.

        Our clock may be wrong, so a call that seems over is still answered once.
        """
        if (self._loop.clock.now_ms() or 0) // 1000 > int.from_bytes(payload[_HEADER:], "big"):
            if store.recall("call") == payload[1:5].hex():
                return
            store.remember("call", payload[1:5].hex())
        self._awake_ms = self._awake_ms or uptime_ms() + _CALLED_MS
        info = self._loop.sender.reporter.info
        facts = info.get("version"), info.get("update"), "approved" in _record()
        self._answer(b"h" + payload[1:_HEADER], facts)

    def _request(self, payload: bytes) -> None:
        plain, tag = self._seal.unwrap(payload, _HEADER), payload[-16:]
        if plain is None or payload[:_HEADER] != b"r" + self._nonce:
            reason = "changed, or sealed with another key" if plain is None else "replayed or late"
            if log.due("update"):
                log.warn("refused an update message that was " + reason)
            self._send(b"!" + tag + reason.encode())
            return
        # Only now, so that no stranger makes the node write. On a full flash, the update goes on.
        self._is_noted = self._is_noted or not store.save(self._path, self._round + 1)
        self._requests += 1
        self._nonce = self._seal.unguessable(b"%d %d" % (self._round, self._requests))
        self._heard_ms = uptime_ms()
        self._awake_ms = self._heard_ms + _BUSY_MS
        end = plain.find(b"\n")
        words, result = json.loads(plain[:end]), None
        try:
            if words[0] == "write":
                self._append(words[1], words[2], memoryview(plain)[end + 1 :])
            else:
                self._close()
                result = getattr(self, "do_" + words[0])(*words[1:])
        except Exception as error:
            self._close()
            result = {"error": repr(error)}
        self._answer(b"a" + tag, result)

    def _answer(self, header: bytes, result: object) -> None:
        body = b"null\n" + result if isinstance(result, bytes) else json.dumps(result).encode()
        self._send(self._seal.wrap(header + self._mac, self._nonce + body))

    def _send(self, payload: bytes) -> None:
        """Past the stores, so that no stranger's message can make the node write to flash."""
        sender = self._loop.sender
        # The host paces its requests itself.
        if payload.startswith(b"a") or not (sender.pace and sender.pace.limit.wait_ms()):
            sender.send_now((self._topic, payload, 0, False, 0, 0, None))

    def _append(self, path: str, offset: int, data: Any) -> None:
        """The file stays open for a block, since littlefs copies a partial one to append to it."""
        if not (self._file and offset):
            self._close()
            self._file = open(path, "ab" if offset else "wb")  # noqa: SIM115
        self._file.write(data)
        if (offset + len(data)) % _BLOCK == 0:
            self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            try:
                file.close()
            except OSError:  # The digest will show it.
                pass

    def do_approve(self) -> None:
        if record := _record():
            record["approved"] = True

    def do_withdraw(self, reason: str) -> None:
        if record := _record():
            record["withdrawn"] = reason

    def do_restart(self) -> None:
        self._then = self._restart

    def do_end(self) -> None:
        self._then = self._end

    def _restart(self) -> None:
        try:
            from mqnode.core.shutdown import stop

            log.info("restarting on request")
            stop(self._loop)
        finally:
            machine.reset()

    def _holds(self) -> bool:
        return uptime_ms() < self._awake_ms

    def _expire(self) -> None:
        if uptime_ms() - self._heard_ms >= _IDLE_MS // 2:
            self._end()

    def _end(self) -> None:
        self._close()
        self._expiry.cancel()
        self._loop.unhook("hold", self._holds)
        self._ended()


def _record() -> Any:
    """Of the update that is on trial; empty without one."""
    return getattr(sys.modules.get("mqtrial"), "record", {})
