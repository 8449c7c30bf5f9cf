"""The default app: a reading every ten seconds, and a command that reports its own state."""

import gc

from mqnode import Node

node = Node()


@node.every(10_000)
def sample() -> None:
    node.telemetry({"heap_free": gc.mem_free()})


@node.command("label")
def label(payload: bytes) -> None:
    node.state("label", payload.decode())


node.run()
