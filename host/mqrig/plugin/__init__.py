"""The pytest plugin. Every pytest run loads this file, so the rig is imported only by fixtures."""

import gc
import os
import shlex
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from mqrig.errors import MqrigError, UsageError
from mqrig.plugin import options, reporting

if TYPE_CHECKING:
    from mqrig.bench.bench import Bench
    from mqrig.boards.base import Board
    from mqrig.brokers.choice import Broker
    from mqrig.plugin.rig import Rig
    from mqrig.settings import Settings

_RIG = pytest.StashKey["Rig"]()
_SETTINGS: "pytest.StashKey[Settings]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """pytest looks for its settings before it knows our options, so for `--mqrig-port /dev/ttyUSB0`
    it has looked in /dev. Only a new start mends that."""
    called, added = config.invocation_params, shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    given = [*added, *called.args]
    if options.with_equals_signs(given) == given:
        return None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_ADDOPTS", "")
        return pytest.main(options.with_equals_signs(given), called.plugins and [*called.plugins])


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "mqrig(path, constants, tls, wait, device, **settings): how the rig starts this test's app",
    )


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    if any("mqrig_session" in getattr(item, "fixturenames", ()) for item in items):
        chosen = options.read(config)
        return [f"mqrig: {chosen.app or 'the default app'} on {chosen.port or 'the virtual board'}"]
    return []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and call.excinfo and (rig := item.stash.get(_RIG, None)):
        reporting.explain(item, report, call.excinfo.value, rig.hide_secrets(rig.log))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reporting.show_figures(terminalreporter)


@pytest.fixture(scope="session")
def mqrig_session(
    request: pytest.FixtureRequest, record_testsuite_property: Callable[[str, object], None]
) -> Iterator["Bench"]:
    """The broker and the board, held for the whole run. Tests use `rig`."""
    with ExitStack() as undo:
        undo.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()  # What imports make stays, so searching it again and again only takes time.
        # pytest would rewrite the asserts of all our modules, which takes 0.3 s after an install.
        rewriter: Any = request.config.pluginmanager.rewrite_hook
        if rewriter in sys.meta_path:
            undo.callback(sys.meta_path.insert, sys.meta_path.index(rewriter), rewriter)
            sys.meta_path.remove(rewriter)
        from mqrig.plugin.session import make_bench
        from mqrig.settings import load_settings

    chosen = options.read(request.config)
    with ExitStack() as stack:
        with _in_one_line():
            try:
                request.config.stash[_SETTINGS] = shared = load_settings(chosen.config)
                bench = stack.enter_context(make_bench(chosen, shared))
            except UsageError as error:
                if not chosen.workers:
                    pytest.exit(f"mqrig: {error}", error.exit_code)
                # xdist would show an exit as a crash. This too ends the run with exit code 2.
                request.session.shouldfail = f"mqrig: {error}"
                raise
        facts = reporting.bench_properties(bench.board.describe(), bench.broker.describe())
        for name, fact in facts:
            record_testsuite_property(name, fact)
        yield bench


@pytest.fixture
def _mqrig_unstarted(request: pytest.FixtureRequest, mqrig_session: "Bench") -> Iterator["Rig"]:
    from mqrig.plugin.session import lend

    with lend(mqrig_session, request.node, request.config.stash[_SETTINGS]) as rig:
        request.node.stash[_RIG] = rig
        yield rig


@pytest.fixture
def broker(mqrig_session: "Bench") -> "Broker":
    """The broker. `broker.address` has its host, port and login."""
    return mqrig_session.broker


@pytest.fixture
def board(request: pytest.FixtureRequest, _mqrig_unstarted: "Rig") -> "Board":
    """The board: its log, reset and power, and on the virtual one pins and sensors."""
    # With `rig`, the start waits, so that an override of this fixture can wire the board first.
    if "rig" not in request.fixturenames:
        _start(request, _mqrig_unstarted)
    return _mqrig_unstarted.board


@pytest.fixture(name="rig")  # Under that name here, an import of the module `rig` would replace it.
def started(request: pytest.FixtureRequest, _mqrig_unstarted: "Rig", board: "Board") -> "Rig":
    """Your app, freshly booted and online, with waits, faults and measurements."""
    _start(request, _mqrig_unstarted)
    return _mqrig_unstarted


def _start(request: pytest.FixtureRequest, rig: "Rig") -> None:
    from mqrig.boards.base import Unsupported

    arguments: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("mqrig"))):
        given = dict(marker.kwargs)
        if not isinstance(given.get("app", {}), dict):  # Kept apart from the settings of that name.
            given["path"] = given.pop("app")
        arguments |= dict(zip(["path"], marker.args, strict=False)) | given
    with _in_one_line():
        try:
            rig.start(**arguments)
        except Unsupported as error:
            pytest.skip(str(error))


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except MqrigError as error:
        raise pytest.fail.Exception(f"mqrig: {error}", pytrace=False) from None
