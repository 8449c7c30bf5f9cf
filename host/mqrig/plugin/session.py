"""One bench for the whole run, lent to each test in a known state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, cast

import pytest

from mqrig.bench.bench import Bench
from mqrig.bench.isolation import of_device
from mqrig.boards import open_board
from mqrig.errors import UsageError
from mqrig.mqtt.client import Client
from mqrig.mqtt.retained import read_retained
from mqrig.plugin.journal import Journal
from mqrig.plugin.options import Options
from mqrig.plugin.rig import Rig
from mqrig.settings import Settings

if TYPE_CHECKING:
    from mqrig.boards.serial import SerialBoard


def make_bench(options: Options, shared: Settings) -> Bench:
    if options.port and options.workers > 1:
        raise UsageError("one board cannot serve several workers; leave out -n")
    settings, app, prefix = of_device(shared, None), options.app, options.prefix
    return Bench(
        settings, port=options.port, broker=options.broker, app=app, prefix=prefix, proxy=None
    )


@contextmanager
def lend(bench: Bench, test: pytest.Item, shared: Settings | None = None) -> Iterator[Rig]:
    with ExitStack() as stack:
        stack.callback(_tidy_up, bench)
        client = stack.enter_context(Client(bench.broker.address))
        if bench.board.kind == "virtual":  # A new one is the surest way to blank flash and pins.
            bench.board = stack.enter_context(open_board(None, bench.settings))
        else:
            cast("SerialBoard", bench.board).erase_test_files()
        yield Rig(bench, Journal(client, bench.topic), test, shared or bench.settings)


def _tidy_up(bench: Bench) -> None:
    if bench.proxy:
        bench.proxy.reset()
        bench.proxy.heal()
        bench.proxy.tap = None
    if bench.broker.private:
        bench.broker.private.start()
    for client in (bench.client, bench.node.client):
        client.wait_connected()
    if bench.mount or (bench.tap and bench.broker.private):
        bench.node.retained_topics.update(read_retained(bench.client, f"{bench.mount}#"))
    for topic in sorted(bench.node.retained_topics - {bench.topic("status")}):
        bench.node.pacer.admit()
        bench.client.publish(topic, b"", retain=True)
