"""A real board, borrowed for a test run. Its own files stay where they are."""

import dataclasses
import logging
import time
from contextlib import ExitStack, closing

from mqrig.boards import ports
from mqrig.boards.base import Board, Unsupported
from mqrig.boards.deploy.cable import Cable
from mqrig.boards.deploy.checks import NO_WIFI, check_broker, check_network, has_wifi
from mqrig.boards.deploy.files import BoardFiles
from mqrig.boards.deploy.trial import begin, roll_back, take_stock
from mqrig.boards.reach import VARIABLE, find_host_address, given_host_address
from mqrig.errors import MqrigError, UsageError
from mqrig.project.bundle import ON_LOAN, RIG_DATA_DIR, Bundle, Deployment, build_bundle
from mqrig.settings import Settings, change_settings

logger = logging.getLogger(__name__)


class SerialBoard(Board):
    """Locked, and its app stopped, from construction until `close`."""

    kind = "serial"

    def __init__(self, port: str, settings: Settings) -> None:
        given = given_host_address()
        if not (given or has_wifi(settings)):
            raise UsageError(f"{NO_WIFI}; if the app brings up its own, set {VARIABLE}")
        self.port = port
        self._cable = cable = Cable(port)
        self.log = cable.log
        self._installed: Bundle | None = None
        self._on_loan = False
        self._txpower_dbm: float | None = None
        self._power_cut = ExitStack()
        with ExitStack() as stack:
            stack.enter_context(ports.lock_port(port))
            cable.halt()
            stack.callback(self._hand_back)
            take_stock(cable)
            self._survey = cable.survey()
            if given is None:
                assert settings.wifi is not None
                given, self._txpower_dbm = find_host_address(cable, settings.wifi)
            self._address = given
            self._stack = stack.pop_all()

    def describe(self) -> dict[str, str]:
        return {
            "kind": self.kind,
            "chip": self._survey.machine,
            "micropython": self._survey.micropython,
            "port": self.port,
            "mac": self._survey.mac,
        }

    def host_address(self) -> str:
        return self._address.dialled

    def listen_address(self) -> str:
        return self._address.listening

    def start(self, deployment: Deployment) -> None:
        check_broker(deployment.broker, [self.port])
        if self._txpower_dbm and deployment.settings.wifi:
            power = {"wifi": {"txpower_dbm": self._txpower_dbm}}
            settings = change_settings(deployment.settings, power)
            deployment = dataclasses.replace(deployment, settings=settings)
        bundle = build_bundle(dataclasses.replace(deployment, rig=True))
        bundle = dataclasses.replace(bundle, loan=True)
        check_network(deployment.settings, bundle.app)
        self._halt()
        if bundle != self._installed:
            self._installed, self._on_loan = None, True
            ports.state_file(self.port, "loan").touch()
            begin(BoardFiles(self._cable), bundle, self._survey.mac)
            self._installed = bundle
        self._cable.restart()

    def erase_test_files(self) -> None:
        """What the borrowing app has stored. The board stays halted until the next start."""
        if self._on_loan:
            self._halt()
            files = BoardFiles(self._cable)
            files.remove(files.tree(RIG_DATA_DIR))
            files.ask("forget_last_run")
            self._installed = None  # Its data files have gone too.

    def reset(self) -> None:
        if ports.has_reset_line(self._cable.find_port()):
            self.cut_power()
            self.restore_power()
        else:
            self._halt()
            self._cable.restart()

    def type(self, keys: bytes) -> None:
        self._cable.resume()
        self._cable.write(keys)

    def cut_power(self) -> None:
        """Holds the chip in reset, which to the network is the same."""
        port = self._cable.find_port()
        if not ports.has_reset_line(port):
            raise Unsupported(f"{port} has no reset line with which to stop the board dead")
        self.restore_power()
        self._cable.resume()
        self._cable.close()
        self._power_cut.callback(self._cable.open, wait=True)
        line = self._power_cut.enter_context(ports.open_port(port))
        self._power_cut.enter_context(ports.hold_in_reset(line))
        time.sleep(0.1)  # The capacitor on EN must run empty.

    def restore_power(self) -> None:
        self._power_cut.close()

    def close(self) -> None:
        self._stack.close()

    def _halt(self) -> None:
        self.restore_power()
        try:
            self._cable.halt()
        except MqrigError:
            self._cable.open(wait=True)
            raise

    def _hand_back(self) -> None:
        try:
            if self._on_loan or not self._cable.halted:
                self._halt()
                roll_back(self._cable, ON_LOAN)
            ports.state_file(self.port, "loan").unlink(missing_ok=True)
        except MqrigError as error:
            logger.warning("The test app may still be on the board (%s)", error)
            logger.warning("The next mqrig command on that board restores its own")
        finally:
            self._cable.close()


def restore_if_on_loan(port: str) -> None:
    """Undo a killed test run. Leaves the board alone unless this computer knows of one."""
    if ports.state_file(port, "loan").exists() and not ports.is_locked(port):
        try:
            with ports.lock_port(port), closing(Cable(port)) as cable:
                cable.halt()
                take_stock(cable)
        except MqrigError as error:
            logger.warning("A test run may have left its app on the board: %s", error)
