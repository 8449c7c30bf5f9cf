"""A private RabbitMQ with its MQTT plugin."""

import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mqrig.brokers.base import START_TIMEOUT_S, PrivateBroker
from mqrig.errors import RigError
from mqrig.util import paths, processes, programs, system
from mqrig.util.deadline import Deadline

_USERS_OWN = ("RABBITMQ_", "ERL_", "NOTIFY_SOCKET")  # These set up a RabbitMQ of the user's.
_LOOPBACK = "127.0.0.1"
_LISTENER_KEYS = {
    "mqtt": "mqtt.listeners.tcp.1",
    "mqtts": "mqtt.listeners.ssl.1",
    "amqp": "listeners.tcp.1",
    "amqps": "listeners.ssl.1",
}


def find_server() -> str:
    program = shutil.which("rabbitmq-server")
    # The system's copy is a wrapper that switches to the system's user and data.
    if not program or Path(program).parent.resolve() in (Path("/usr/sbin"), Path("/usr/bin")):
        program = shutil.which("/usr/lib/rabbitmq/bin/rabbitmq-server") or program
    if system.WINDOWS or not program or not shutil.which("epmd"):
        advice = programs.install_advice("rabbitmq-server")
        raise RigError(f"RabbitMQ is not installed where mqrig can run it; run: {advice}")
    return program


class RabbitMQ(PrivateBroker):
    """`schemes` may add "mqtts" and "amqps"."""

    kind, _title = "rabbitmq", "RabbitMQ"
    _ready, _look_s = "Server startup complete", 0.05
    _version, _errors = r"Starting RabbitMQ (\S+)", r"\[error\] <[\d.]+> (.*)"

    def __init__(
        self,
        *,
        host: str = _LOOPBACK,
        schemes: Sequence[str] = (),
        names: Sequence[str] = (),
        login: bool = False,
        options: Mapping[str, object] | None = None,
    ) -> None:
        self._program = find_server()
        super().__init__(host, login, ["amqp", *schemes])
        self.name = f"mqrig{self.address.port}@localhost"
        self._epmd_port = self._hold_port()
        facts = {"folder": self.folder, "name": self.name, "password": self._plain.password}
        facts |= {"epmd_port": self._epmd_port, "dist_port": self._hold_port()}
        tables = {
            title: {key: value.format_map(facts) for key, value in table.items()}
            for title, table in paths.own_table("brokers/rabbitmq.toml").items()
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_USERS_OWN)}
        self.environment = inherited | tables["environment"]
        self.options: dict[str, object] = {**tables["options"]}
        if self._plain.password:
            self.options |= tables["login"]
        if {"mqtts", "amqps"} & set(schemes):
            self._make_certificates(names)
            self.options |= tables["tls"]
        self.options |= {_LISTENER_KEYS[each]: f"{host}:{n}" for each, n in self._ports.items()}
        self.options |= options or {}
        self._write(".erlang.cookie", secrets.token_hex(32), mode=0o400)
        self._write("inetrc", '{host, {127,0,0,1}, ["localhost"]}.\n{lookup, [file]}.\n')
        self._write("enabled_plugins", "[rabbitmq_mqtt].\n")

    def amqp_url(self, scheme: str = "amqp") -> str:
        """With the one-time password, if there is one: not for showing."""
        address = self.address_for(scheme)
        login = f"{address.username}:{address.password}@" if address.username else ""
        return str(address).replace("://", f"://{login}")

    def _spawn(self, **output: Any) -> subprocess.Popen[bytes]:
        if not self._epmd_listens():
            epmd = ["epmd", "-address", _LOOPBACK, "-port", str(self._epmd_port)]
            self.callback(processes.stop, processes.spawn(epmd, **output))
        if not Deadline(START_TIMEOUT_S).poll(self._epmd_listens):
            raise RigError("RabbitMQ did not start: its name server, epmd, does not run")
        self._write("rabbitmq.conf", "".join(f"{k} = {v}\n" for k, v in self.options.items()))
        return processes.spawn([self._program], cwd=self.folder, env=self.environment, **output)

    def _epmd_listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((_LOOPBACK, self._epmd_port)) == 0
