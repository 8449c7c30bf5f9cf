"""The node as an asyncio task."""

import asyncio

from micropython import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.node import Node

# asyncio has no public way to wait on a socket that it does not own.
_POLL_MS = const(2)


async def run(node: "Node") -> None:
    node.watchdog.arm()
    try:
        while node.running:
            node.step()
            wait_ms = min(_POLL_MS, node.loop.idle_ms(), node.schedule.wait_ms())
            await asyncio.sleep_ms(max(0, wait_ms))
    except (asyncio.CancelledError, KeyboardInterrupt):
        node.stop(connect=False)
        raise
