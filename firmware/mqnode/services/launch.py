"""Runs the app, and restarts the board with back-off if it crashes."""

import gc
import sys
import time

import machine

from mqnode.base import Callable, chip, store
from mqnode.core.node import Node, observe


def launch(run_app: Callable[[], None]) -> None:
    """Returns to the REPL when the app ends or is interrupted."""
    nodes: list[Node] = []

    def adopt(node: Node) -> None:
        _adopt(node, nodes)

    observe(adopt)
    # Collecting only when the heap is full scatters what survives, until no large block is free.
    if gc.threshold() < 0:
        gc.threshold(gc.mem_free() // 4)
    try:
        _run(run_app, nodes)
        for node in nodes:
            node.stop()
    except KeyboardInterrupt:
        pass
    finally:  # Also at a SystemExit, which is how `machine.soft_reset` works.
        observe(adopt, False)
        for node in nodes:
            node.stop(connect=False)
            node.loop.watchdog.relax()


def _adopt(node: Node, nodes: list[Node]) -> None:
    if not nodes and chip.reset_cause() not in ("power-on", "deep-sleep"):
        store.remember("resets", 1 + (store.recall("resets") or 0))
    nodes.append(node)
    node.loop.watchdog.arm()
    node.loop.sender.reporter.inform({"resets": store.recall("resets") or 0})
    if store.recall("crash"):  # The node has read it; the next boot has its own story.
        store.remember("crash", None)


def _run(run_app: Callable[[], None], nodes: list[Node]) -> None:
    try:
        store.look_before_the_app()
        if "mqtrial" in sys.modules:
            from mqnode.services.trial import Trial

            Trial().run(run_app)
        else:
            run_app()
    except Exception as error:
        try:
            sys.print_exception(error)
            from mqnode.services.crash import restart

            restart(error, nodes)
        except Exception as failure:  # Out of memory, perhaps. At the REPL the node would be lost.
            try:
                sys.print_exception(failure)
                store.remember("crash", type(error).__name__)
            except MemoryError:
                pass
            time.sleep(5)
            machine.reset()
