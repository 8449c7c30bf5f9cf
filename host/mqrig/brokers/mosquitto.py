"""A private Mosquitto."""

import dataclasses
import hashlib
import secrets
import subprocess
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mqrig.brokers.base import PrivateBroker
from mqrig.errors import UsageError
from mqrig.mqtt.address import is_loopback
from mqrig.util import files, processes, programs
from mqrig.util.paths import cache_dir

_REUSE_S = 86_400
_CERTIFICATES = ("mqrig-ca.pem", "server.pem", "server.key")


class Mosquitto(PrivateBroker):
    """`listener_options` follow each listener. `any_certificate` allows an earlier broker's."""

    kind, _title = "mosquitto", "Mosquitto"
    _ready, _look_s = " running\n", 0.002
    _version, _errors = r"mosquitto version (\S+)", r"(?m)^\d+: (Error.*)"

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        schemes: Sequence[str] = (),
        names: Sequence[str] = (),
        login: bool = False,
        client_certificates: bool = False,
        any_certificate: bool = False,
        acl: str | None = None,
        options: Mapping[str, object] | None = None,
        listener_options: Mapping[str, object] | None = None,
        program: Sequence[str] | None = None,
    ) -> None:
        self._program = program or programs.mosquitto()
        super().__init__(host, login, schemes)
        self._listener_options = listener_options or {}
        self._options: dict[str, object] = {
            "user": "root",  # Root would otherwise become a user who cannot read our folder.
            "set_tcp_nodelay": "true",
            "allow_anonymous": str(not self._plain.password).lower(),
            "log_dest": "stderr",
            **(options or {}),
        }
        if acl is not None:
            self._options["acl_file"] = self._write("acl", acl)
        if password := self._plain.password:
            self._options["password_file"] = self._write("passwords", _password_line(password))
        if {"mqtts", "wss"} & set(schemes):
            if any_certificate and is_loopback(host) and not client_certificates:
                self._reuse_certificates(names)
            else:
                self._make_certificates(names, client_certificates)

    def _spawn(self, **output: Any) -> subprocess.Popen[bytes]:
        configuration = self._write("mosquitto.conf", self._configuration())
        return processes.spawn([*self._program, "-c", configuration], **output)

    def _configuration(self) -> str:
        lines = list(self._options.items())
        for address in map(self.address_for, self._ports):
            lines += [("listener", f"{address.port} {address.host}")]
            lines += self._listener_options.items()
            if address.websocket:
                lines += [("protocol", "websockets"), ("socket_domain", "ipv4")]
            if address.tls:
                lines += [("certfile", self.folder / "server.pem")]
                lines += [("keyfile", self.folder / "server.key")]
            if address.cert:
                lines += [("cafile", address.ca[0]), ("require_certificate", "true")]
        return "".join(f"{name} {value}\n" for name, value in lines)

    def _reuse_certificates(self, names: Sequence[str]) -> None:
        """For a day, since making them takes a sixth of a first test's set-up."""
        digest = hashlib.sha256(repr([self._plain.host, *names]).encode()).hexdigest()
        kept = cache_dir() / f"loopback-{digest[:16]}"
        with suppress(OSError, ValueError):
            seal, _, content = kept.read_text(encoding="utf-8").partition("\n")
            if seal == _seal_of_today(content):
                ca, *_ = map(self._write, _CERTIFICATES, content.split("\f"))
                self._secure = dataclasses.replace(self._plain, ca=(ca,))
                return
        self._make_certificates(names)
        content = "\f".join((self.folder / each).read_text("utf-8") for each in _CERTIFICATES)
        with suppress(OSError, UsageError):
            files.write_text(kept, f"{_seal_of_today(content)}\n{content}", private=True)


def _password_line(password: str) -> str:
    """As `mosquitto_passwd` writes it."""
    salt, rounds = secrets.token_bytes(12), 101
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, rounds)
    return f"mqrig:$7${rounds}${b64encode(salt).decode()}${b64encode(digest).decode()}\n"


def _seal_of_today(content: str) -> str:
    """Shows damage, and age too: a file's own time changes when a cache is copied."""
    return hashlib.sha256(f"{time.time() // _REUSE_S}{content}".encode()).hexdigest()
