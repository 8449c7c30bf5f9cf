"""Ends a connection in good order, so that nothing is lost and no will fires."""

from micropython import const

from mqnode import carry, log
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from mqnode.node import Node

_GOODBYE_MS = const(2000)
_HANG_UP_MS = const(1000)  # A broker need not hang up (MQTT 3.14.4).


def stop(node: "Node", timeout_ms: int, connect: bool) -> None:
    if not node.running:
        return
    deadline_ms = uptime_ms() + timeout_ms
    node.running, node.leaving = False, True
    try:
        run_stop_hooks(node)
        if node.online or (connect and (node.backlog or node.reporter.due)):
            drain(node, deadline_ms, attempts=1)
        say_goodbye(node, b"offline", deadline_ms)
    finally:
        node.leaving = False
        close(node)
        node.watchdog.relax()
    log.info("stopped")


def run_stop_hooks(node: "Node") -> None:
    while node.stop_hooks:
        node.loop.call(node.stop_hooks.pop(), ())


def serve(node: "Node", done: "Callable[[], object]", deadline_ms: int) -> None:
    """Keep the link going, without the app's tasks."""
    node.loop.service()
    while not done() and uptime_ms() < deadline_ms:
        node.loop.wait(min(100, deadline_ms - uptime_ms()))
        node.loop.service()


def drain(node: "Node", deadline_ms: int, attempts: int) -> None:
    """Until all is acknowledged, `attempts` have failed, or it is time to say goodbye."""
    give_up_at = node.link.failures + attempts
    reserve_ms = min(_GOODBYE_MS, (deadline_ms - uptime_ms()) // 3)

    def done() -> bool:
        return node.link.failures >= give_up_at or (not node.backlog and _acknowledged(node))

    serve(node, done, deadline_ms - reserve_ms)


def say_goodbye(node: "Node", status: bytes, deadline_ms: int) -> None:
    session = node.link.session
    if not (session and node.online):
        return
    node.reporter.status = status
    node.reporter.request("status")
    node.outbox.paused = True
    serve(node, lambda: session.closed or _acknowledged(node), deadline_ms)
    if not node.reporter.due:  # Otherwise the will must say it.
        disconnect(node, deadline_ms)


def disconnect(node: "Node", deadline_ms: int) -> None:
    """Wait for the broker to hang up: closing or sleeping first could lose the DISCONNECT."""
    session = node.link.session
    if not (session and node.online):
        return
    session.disconnect()
    deadline_ms = min(deadline_ms, uptime_ms() + _HANG_UP_MS)
    try:
        scrap = bytearray(64)
        while True:
            session.flush()
            session.transport.read_into(scrap)
            if uptime_ms() >= deadline_ms:
                return
            node.link.poller.poll(5)
    except (OSError, EOFError):
        pass


def close(node: "Node") -> None:
    node.link.close()
    while node.queue.waiting:
        node.queue.drop_oldest("only readings outlast a stop or sleep")
    node.outbox.save()
    # A wake without a network cannot report it.
    carry.put("dropped", node.outbox.dropped + node.queue.dropped)
    carry.put("cautious", node.link.cautious)
    node.clock.close()


def _acknowledged(node: "Node") -> bool:
    session = node.link.session
    if not (session and node.online):
        return False
    return not (node.reporter.due or session.inflight or session.subscribing)
