"""One board's way from any state to online: MicroPython if need be, files, confirmation."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from mqrig.boards import ports
from mqrig.boards.deploy import confirm, trial
from mqrig.boards.deploy.backup import erase_note, restore_data, save_backup
from mqrig.boards.deploy.cable import Cable, Survey
from mqrig.boards.deploy.checks import check_broker, check_key_stays, check_network
from mqrig.boards.deploy.files import BoardFiles, BoardRefused, NewerFormat
from mqrig.boards.deploy.halt import NoMicroPython
from mqrig.boards.deploy.identity import Login, keep_identity, login_for, present_id, with_true_mac
from mqrig.boards.deploy.plan import FilePlan
from mqrig.boards.failure import Crashed
from mqrig.boards.flash.firmware import Firmware
from mqrig.errors import CheckFailed, MqrigError, UsageError
from mqrig.node.lines import LogLine
from mqrig.node.topics import Topics
from mqrig.node.view import NodeView
from mqrig.project.app import default_app, read_app
from mqrig.project.bundle import RESERVE, Bundle, Deployment, build_bundle
from mqrig.project.keys import node_key
from mqrig.settings import Settings

log = logging.getLogger(__name__)

_SLIGHT_BYTES = 1024


@dataclass(frozen=True)
class Job:
    deployment: Deployment | None
    """None for an app without mqnode, which has no use for settings."""
    bundle: Bundle
    firmware: Firmware | None
    """None for files only."""
    timeout_s: float
    """For coming online; 0 does not wait."""
    login: Login = Login.IF_GIVEN
    key: bytes | None = field(default=None, repr=False)
    """The project's update key."""
    devices: Mapping[str, "Job"] = field(default_factory=dict)
    """By id, for the boards that the settings describe one by one."""
    mac: str | None = None
    """Of the one board that this job is for."""
    unfit: UsageError | None = None
    """Why the shared settings will not do for a board that is none of the `devices`."""
    taken: dict[str, str] = field(default_factory=dict)
    """The port of the board that has each id."""

    def for_board(self, had: str | None, survey: Survey) -> "Job":
        """A device is known by its `mac`, or without one by the id that it has or is to get."""
        mac = survey.mac
        by_mac = next((job for job in self.devices.values() if job.mac == mac), None)
        node_id = self.bundle.config.get("id") or had or f"esp32-{mac}"
        job = by_mac or self.devices.get(node_id, self)
        if job.mac not in (None, mac, survey.unique_id):
            raise UsageError(
                f"devices.{node_id}.mac is {job.mac}, and this board's is {mac}; correct it,"
                " or list this board under another id"
            )
        if job.unfit:
            raise UsageError(f"no [devices.<id>] has the mac {mac}, and {job.unfit}")
        return dataclasses.replace(job, taken=self.taken)


@dataclass
class Record:
    """What became of one board; filled as far as its job got."""

    port: str
    id: str = ""
    mac: str = ""
    machine: str = ""
    micropython: str = ""
    image_written: bool = False
    files_sent: Sequence[str] = ()
    backup: Path | None = None
    outcome: str = ""
    error: MqrigError | None = None
    took_s: float = 0


def plan_job(
    settings: Settings,
    app: Path | None,
    targets: Sequence[str],
    firmware: Firmware | None = None,
    timeout_s: float = 60,
    login: Login = Login.IF_GIVEN,
    key: Callable[[], bytes | None] = lambda: None,
) -> Job:
    """Check all that can be checked without a board. `key` is called once all is well."""
    if not (plain := read_app(app or default_app())).uses_mqnode:
        return Job(None, Bundle(plain), firmware, timeout_s)

    def job_with(own: Settings, mac: str | None = None) -> Job:
        deployment = Deployment(plain, own, check_broker(own.broker.address, targets))
        bundle = build_bundle(deployment)
        check_network(own, plain)
        rule = login_for(settings, own, login)
        return Job(deployment, bundle, firmware, timeout_s, rule, key(), mac=mac)

    devices = {name: job_with(each.settings, each.mac) for name, each in settings.devices.items()}
    try:
        job = dataclasses.replace(job_with(settings), devices=devices)
    except UsageError as error:
        if not devices:
            raise
        bundle = Bundle(plain, {"id": settings.id})
        job = Job(None, bundle, firmware, timeout_s, devices=devices, unfit=error)
    if project_key := key():
        check_key_stays(project_key, plain)
    return job


def run_job(job: Job, port: str, cable: Cable | None = None) -> Record:
    """A failure ends up in the record. A `cable` that is given stays open, for its log."""
    record = Record(port)
    start_s = time.monotonic()
    try:
        with ports.lock_port(port), ExitStack() as stack:
            if cable is None:
                cable = stack.enter_context(closing(Cable(port)))
                cable.log.follow(partial(_relay, port))
            stack.callback(cable.release)
            _BoardJob(job, record, cable, stack).run()
    except MqrigError as error:
        record.error = error
    record.took_s = time.monotonic() - start_s
    return record


def _relay(port: str, line: LogLine) -> None:
    if line.level:
        log.info("%s: %s", port, line.text)


class _BoardJob:
    def __init__(self, job: Job, record: Record, cable: Cable, stack: ExitStack) -> None:
        self._job, self._record, self._cable, self._stack = job, record, cable, stack
        self._bundle = job.bundle
        self._is_known = False
        self._had_id: str | None = None
        self._log_mark = 0

    def run(self) -> None:
        record = self._record
        if self._job.firmware:
            board = self._ensure_firmware(self._job.firmware)
        else:
            self._cable.halt()
            board, _ = self._examine()
        change = trial.begin(board, self._bundle, record.mac)
        record.files_sent = [*change.sent]
        try:
            record.outcome = self._restart_and_confirm(change)
        except CheckFailed as failure:
            fate = self._fate(change, has_crashed=isinstance(failure, Crashed))
            raise CheckFailed(f"{failure}\n{fate}".rstrip()) from None

    def _examine(self) -> tuple[BoardFiles, Survey]:
        survey = self._cable.survey()
        restore_data(self._cable, survey.mac)
        board = trial.take_stock(self._cable)
        # An erased board stays who it was.
        if not self._is_known:
            self._had_id = present_id(board, survey)
            self._job = self._job.for_board(self._had_id, survey)
            self._bundle, self._is_known = with_true_mac(board, survey, self._job.bundle), True
        self._bundle = keep_identity(board, self._bundle, self._job.login)
        record, mac = self._record, self._bundle.config.get("mac", survey.unique_id)
        record.mac, record.machine = survey.mac, survey.machine
        record.micropython = survey.micropython
        self._take_id(mac)
        if self._job.key:
            key = node_key(self._job.key, record.id, mac)
            if self._had_id == record.id and board.config.get("update_key", key.hex()) != key.hex():
                log.warning("%s: it takes updates only with this update.key now", board.name)
            self._bundle = self._bundle.with_key(key)
        return board, survey

    def _take_id(self, mac: str) -> None:
        if not self._bundle.config:
            return
        record, taken = self._record, self._job.taken
        record.id = self._bundle.config["id"] or f"esp32-{mac}"
        if taken.setdefault(record.id, record.port) != record.port:
            raise CheckFailed(
                f"two boards use the id {record.id}: this one, and that on {taken[record.id]}; give"
                f' this one another, in a [devices.<id>] with mac = "{record.mac}"'
            )

    def _ensure_firmware(self, firmware: Firmware) -> BoardFiles:
        cable, survey, is_all_saved = self._cable, None, False
        with suppress(NoMicroPython, BoardRefused):
            cable.halt(boot_py_s=None)  # It may mount what an erase would wipe.
            try:
                board, survey = self._examine()
            except NewerFormat:
                if not firmware.force:
                    raise
                board, survey = BoardFiles(cable), cable.survey()
            if firmware.keeps(cable.port, survey):
                return board
            self._save_files(board, survey)
            is_all_saved = not survey.mounts
        self._write_image(firmware, survey, is_all_saved)
        cable.halt(just_flashed=True)
        return self._examine()[0]

    def _write_image(self, firmware: Firmware, survey: Survey | None, is_saved: bool) -> None:
        from mqrig.boards.flash.loader import Loader  # esptool is slow to import.

        cable, was_halted = self._cable, self._cable.halted
        cable.resume()
        cable.close()
        try:
            loader = Loader(cable.find_port)
        except BaseException:
            if was_halted:  # So that the end of the job restarts it, before its watchdog does.
                with suppress(MqrigError):
                    cable.halt()
            raise
        with closing(loader):
            self._record.mac, self._record.machine = loader.mac, loader.chip
            image = firmware.image_for(loader, cable.find_port(), survey, is_saved)
            if survey and self._record.backup:
                erase_note(survey.mac).write_text(self._record.backup.name, encoding="utf-8")
            loader.write(image)
        self._record.image_written = True

    def _save_files(self, board: BoardFiles, survey: Survey) -> None:
        log.info("%s: reading the board's files, to save them", board.name)
        for mount in survey.mounts:  # An SD card looks like a partition that the erase wipes.
            log.warning("%s: /%s is another file system, and is not saved", board.name, mount)
        tree = board.tree(*board.entries("").keys() - survey.mounts).items()
        files = {p: board.fetch(p) for p, size in tree if size is not None and p != RESERVE}
        if set(files) - {"boot.py"} or board.own_boot:
            self._record.backup = save_backup(board.name, survey.mac, files)

    def _restart_and_confirm(self, change: FilePlan) -> str:
        deployment, timeout_s = self._job.deployment, self._job.timeout_s
        if not timeout_s:
            self._restart()
            return "restarted"
        if deployment is None:
            own_boot = change.board.own_boot and not change.drops_boot
            return confirm.confirm_plain_app(self._restart(), own_boot, timeout_s)
        settings, node_id = deployment.settings, self._record.id
        topics = Topics.of(settings, node_id)
        topic = topics("status") if topics.has("status") else ""
        is_heard = topic and not settings.broker.fallback  # It may be on any of its brokers.
        view = self._listen(deployment, topics) if is_heard else None
        # A soft reset keeps Wi-Fi joined, so it does not show whether a larger app leaves room to
        # start it. The watchdog runs on and must get fed, and TLS needs the heap shaped first.
        is_soft = _is_slight(change) and settings.loop.watchdog_s and not deployment.broker.tls
        read_log = self._restart(soft=bool(is_soft))
        if view is None and settings.loop.log_level in ("warn", "error"):
            return confirm.confirm_quiet_node(read_log, timeout_s)
        lists = self._bundle.config.get("fallback", {})
        fallbacks = sum(len(lists.get(key, ())[1:]) for key in ("networks", "brokers"))
        known = confirm.confirm_node(read_log, view, topic, timeout_s, fallbacks)
        if view is not None and node_id != self._had_id:
            confirm.warn_if_id_was_in_use(view, self._cable.port, node_id)
        return f"online as {node_id}, {known}"

    def _listen(self, deployment: Deployment, topics: Topics) -> NodeView | None:
        """With the board's own login, since no other may be allowed to read its topics."""
        if self._bundle.certificates != self._job.bundle.certificates:
            return None
        login = {key: self._bundle.config["broker"][key] for key in ("username", "password")}
        broker = dataclasses.replace(deployment.broker, **login)
        return confirm.listen(self._stack, self._cable.port, broker, topics)

    def _restart(self, soft: bool = False) -> confirm.ReadLog:
        self._cable.log.end_line()
        self._log_mark = self._cable.log.mark()
        self._cable.restart(soft)
        return self._read_log

    def _read_log(self) -> list[LogLine]:
        lines = self._cable.log.lines(self._log_mark)
        return [line for line in lines if line.text.strip() != ">>>"]

    def _fate(self, change: FilePlan, has_crashed: bool) -> str:
        """A version that only fails to get online stays, if the old one fails here too."""
        old, cable = change.board, self._cable
        has_connected = not has_crashed and any(line.online for line in self._read_log())
        if not (old.launcher or change.drops_boot):
            return ""  # There is nothing else that it could run.
        if has_connected or not change.switches:
            return "It stays on the board."
        timeout_s = self._job.timeout_s if old.config else confirm.WATCH_S
        try:
            cable.halt()
            trial.roll_back(cable)
            seen = confirm.watch_old_app(self._restart(), timeout_s)
            if has_crashed or seen != confirm.OFFLINE:
                advice = " For another site's network, add --timeout 0." * (not has_crashed)
                return f"The previous app is back, {seen}.{advice}"
            cable.halt()
            trial.begin(BoardFiles(cable), self._bundle, self._record.mac)
            cable.restart()
        except MqrigError as error:
            return f"Going back to the previous app failed: {error}"
        return "It stays on the board, since the previous app is not online here either."


def _is_slight(change: FilePlan) -> bool:
    """At most the app has changed, and it has hardly grown."""
    board, (_, *others) = change.board, change.bundle.folders
    old_bytes = sum(size or 0 for size in board.tree(board.folder("app")).values())
    growth_bytes = sum(map(len, change.bundle.app.shipped.values())) - old_bytes
    return growth_bytes <= _SLIGHT_BYTES and {*others} <= {*board.in_use} and not change.drops_boot
