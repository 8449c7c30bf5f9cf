"""An app on the virtual board, for as long as the user likes: what `mqrig run` does."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from mqrig.bench.isolation import isolate, of_device
from mqrig.bench.launch import Launcher
from mqrig.bench.tap import TapEvent, made_up, refusals
from mqrig.boards.failure import is_the_apps
from mqrig.boards.virtual import VirtualBoard
from mqrig.boards.virtual.kept_flash import default_folder, open_flash
from mqrig.brokers.choice import Broker, choose_for_board, open_broker
from mqrig.errors import RigError
from mqrig.mqtt.address import BrokerAddress
from mqrig.node.lines import LogLine
from mqrig.node.sweep import sweep
from mqrig.node.topics import Topics
from mqrig.node.view import NodeView
from mqrig.project.app import read_app
from mqrig.project.bundle import Deployment
from mqrig.project.folder import name_what_stays
from mqrig.project.keys import ensure_key, key_file, node_key, rehearsal_mac
from mqrig.settings import DEFAULT_FILE, change_settings, load_settings
from mqrig.util.deadline import Deadline
from mqrig.util.text import counted, printable

log = logging.getLogger(__name__)

STOP_TIMEOUT_S = 15
_LOOK_S = 0.1
_LED = "The app's connection to {broker} was led here"


class VirtualRun:
    def __init__(self, board: VirtualBoard, read_project: Callable[[], Deployment]) -> None:
        self.board = board
        self._read_project = read_project
        self._mark = 0
        self._told: set[str] = set()
        self._was_online = self._crashed = False

    @property
    def failed(self) -> bool:
        """Whether an exception has ended the app, even if mqnode started it again."""
        return self._crashed or bool(self.board.app_failed)

    def start(self) -> None:
        """Boot the project as it is saved now. The broker, the id and the flash stay."""
        self.board.start(self._read_project())

    def follow(self, until: Callable[[], bool], past_end: bool = False) -> Iterator[LogLine]:
        """The log, until the caller has had enough or the app ends by itself."""
        while (past_end or not self._ended()) and not until():
            yield from self._new_lines(_LOOK_S)

    def _ended(self) -> bool:
        """An app that leaves a socket open goes on in its timers and threads."""
        failed = self.board.app_failed or (self._crashed and not self._was_online)
        return bool(failed or (self.board.app_failed is False and not self.board.open_sockets))

    def stop(self) -> Iterator[LogLine]:
        """Ctrl-C, then the rest of the log."""
        self.board.interrupt()
        deadline = Deadline(STOP_TIMEOUT_S)
        while not self.board.wait_until_idle(0.02):
            yield from self._new_lines(0)
            if deadline.passed:
                log.warning("The app ignored Ctrl-C for %d s; cutting its power", STOP_TIMEOUT_S)
                break
        self.board.cut_power()
        yield from self._new_lines(0)

    def _new_lines(self, timeout_s: float) -> list[LogLine]:
        since = self._mark
        lines, self._mark = self.board.log.read(since, timeout_s)
        if missed := self._mark - since - len(lines):
            log.warning("Skipped %s: the app prints too fast to show", counted(missed, "line"))
        for line in lines:
            self._crashed |= bool(line.crash)
            self._was_online |= line.online and not self._crashed
        events = filter(None, map(TapEvent.in_line, lines))
        led = [_LED.format(**each.facts) for each in events if each.kind == "online"]
        refused = refusals(self.board.log, since)
        for sentence in [*led, *refused, *made_up(lines), *self.board.parts.made_up()]:
            if sentence not in self._told:
                self._told.add(sentence)
                log.info("%s", printable(sentence))
        return list(filter(is_the_apps, lines))


@contextmanager
def run_virtually(
    app: Path,
    config: Path | None = None,
    *,
    broker: BrokerAddress | str | None = None,
    node_id: str | None = None,
    flash: Path | None = None,
    blank: bool = False,
    wire: Callable[[VirtualBoard], object] = bool,
) -> Iterator[VirtualRun]:
    """On a broker that `broker` names, the node gets an id of its own unless `node_id` is given."""
    shared = load_settings(config)
    settings = as_saved = of_device(shared, node_id)
    if node_id is not None:
        settings = change_settings(settings, {"id": node_id})
    code = read_app(app)
    name_what_stays(code.left_out, code.files)
    choice = choose_for_board(broker, settings)
    visiting = broker is not None and isinstance(choice, BrokerAddress)
    # A visit has a flash of its own, so that other runs' readings are not drained there.
    home = (config or DEFAULT_FILE).resolve().parent if settings.id else app.resolve()
    folder = flash or default_folder(
        settings.id or home.stem, home, settings.prefix, choice if visiting else ""
    )
    with ExitStack() as stack:
        kept = stack.enter_context(open_flash(folder, blank))
        opened = stack.enter_context(open_broker(choice, schemes=["mqtts"]))
        mount = ""
        if visiting and node_id is None:
            alias = f"{(settings.id or 'esp32')[:40]}-virtual-{kept.unique_id[1:].hex()}"
            settings = isolate(as_saved, choice, alias)
            log.info("Running as %s, so as not to disturb a live device; --id overrides", alias)
            stack.callback(_clear_retained, opened, Topics.of(settings, alias))
            mount = Topics.of(settings, alias)("app/")
            log.info("The topics that the app names lie under %s", mount)
        listed = shared.devices[settings.id].mac if settings.id in shared.devices else None
        mac = rehearsal_mac(listed) if listed else kept.unique_id.hex()
        board = stack.enter_context(VirtualBoard(flash=kept.files, unique_id=bytes.fromhex(mac)))
        wire(board)
        log.info("%s: %s", "Private broker" if opened.private else "Broker", opened.address)
        log.info("Virtual board on %s, its files in %s", board.port, board.flash)
        name, key = settings.id or f"esp32-{mac}", None
        if code.uses_mqnode and (config or DEFAULT_FILE).exists():
            key = node_key(ensure_key(key_file(config)), name, mac)
            log.info("To rehearse an update: mqrig update %s --broker %s", name, opened.address)

        def port_for(scheme: str) -> int:
            board.add_route(board.host_address(), port := opened.address_for(scheme).port)
            return port

        launcher = Launcher(opened, port_for, mount, settings.id or "", measured=False)

        def read_project() -> Deployment:
            saved = of_device(load_settings(config), node_id)
            deployment = launcher.deployment(
                read_app(app), isolate(saved, choice, settings.id, settings.prefix)
            )
            if (address := deployment.broker) != opened.address:
                log.info("The settings ask for TLS, so the node uses port %d", address.port)
            return replace(deployment, update_key=key)

        run = VirtualRun(board, read_project)
        run.start()
        yield run


def _clear_retained(broker: Broker, topics: Topics) -> None:
    try:
        with NodeView(broker, topics) as node:
            sweep(node, made_up_id=True)
    except RigError as error:
        log.warning("%s; %s may still hold retained messages", error, topics("#"))
