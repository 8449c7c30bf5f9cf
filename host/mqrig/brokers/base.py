"""What the brokers that the rig runs itself have in common."""

import dataclasses
import re
import secrets
import subprocess
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from mqrig.errors import RigError, on_failure
from mqrig.mqtt.address import BrokerAddress, is_loopback
from mqrig.util import processes
from mqrig.util.deadline import Deadline
from mqrig.util.scratch import ScratchFolder

START_TIMEOUT_S = 150


class PrivateBroker(ExitStack):
    """The real program, on free ports, in a temporary folder.

    `address` is plain MQTT; `address_for("mqtts")` and so on need the scheme in `schemes`. Off
    loopback, or with `login`, it takes one-time credentials only; the addresses carry them.
    `names` are further names for the server certificate, and `options` go into its configuration.
    """

    kind: str
    _title: str
    _ready: str
    """What its log says once clients can connect."""
    _look_s: float
    _version: str
    _errors: str
    """Patterns that find these in its log."""

    def __init__(self, host: str, login: bool, schemes: Sequence[str]) -> None:
        super().__init__()
        self.callback((scratch := ScratchFolder(self.kind)).cleanup)
        self.folder = Path(scratch.name)
        self._log = self._write("log", "")
        self._process: subprocess.Popen[bytes] | None = None
        self._ports = {scheme: self._hold_port() for scheme in sorted({"mqtt", *schemes})}
        self._plain = BrokerAddress(host, 0)
        if login or not is_loopback(host):
            password = f"p{secrets.token_hex(16)}"  # RabbitMQ would read digits as a number.
            self._plain = BrokerAddress(host, 0, username="mqrig", password=password)
        self._secure = self._plain

    @property
    def address(self) -> BrokerAddress:
        return self.address_for("mqtt")

    def address_for(self, scheme: str) -> BrokerAddress:
        template = self._secure if scheme in ("mqtts", "wss", "amqps") else self._plain
        return dataclasses.replace(template, scheme=scheme, port=self._ports[scheme])

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def version(self) -> str:
        return str(re.findall(self._version, self.log())[0])

    def start(self) -> None:
        """Return once clients can connect. The address stays the same across restarts."""
        if self._is_running:
            return
        earlier = len(self.log())
        with self._log.open("ab") as log:
            self._process = self._spawn(stdout=log, stderr=log)
        self.callback(self.kill)  # Its data goes anyway, and an orderly stop takes time.

        def is_ready() -> bool:
            return self._ready in self.log()[earlier:]

        Deadline(START_TIMEOUT_S).poll(lambda: is_ready() or not self._is_running, self._look_s)
        if not (is_ready() and self._is_running):
            self.kill()
            said = self.log()[earlier:]
            errors = " ".join(re.findall(self._errors, said)) or said[-400:]
            raise RigError(f"{self._title} did not start: {' '.join(errors.split()[:60])}")

    def stop(self) -> None:
        if self._process:
            processes.stop(self._process, grace_s=30)

    def kill(self) -> None:
        """As a power cut would."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self) -> None:
        self.stop()
        self.start()

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def __enter__(self) -> Self:
        with on_failure(self.close):
            self.start()
        return self

    @property
    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @abstractmethod
    def _spawn(self, **output: Any) -> subprocess.Popen[bytes]: ...

    def _hold_port(self) -> int:
        return self.enter_context(processes.hold_port())

    def _write(self, name: str, content: str, mode: int = 0o600) -> Path:
        path = self.folder / name
        path.touch(mode=0o600)
        path.write_text(content, encoding="utf-8")
        path.chmod(mode)
        return path

    def _make_certificates(self, names: Sequence[str], client_certificates: bool = False) -> None:
        """The server's are then `server.pem` and `server.key`."""
        from mqrig.brokers.certificates import Authority  # Slow to load.

        authority = Authority(self.folder)
        authority.issue("server", [self._plain.host, "localhost", *names])
        self._secure = dataclasses.replace(self._plain, ca=(authority.cert,))
        if client_certificates:
            client = authority.issue("client")
            self._secure = dataclasses.replace(self._secure, cert=client.cert, key=client.key)
