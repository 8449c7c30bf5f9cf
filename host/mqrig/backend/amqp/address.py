"""Where a RabbitMQ node or cluster is, from an AMQP URL."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, unquote

from mqrig.errors import UsageError, naming
from mqrig.mqtt.address import BrokerAddress, parse_url

_DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}
_FILE_OPTIONS = ("cacertfile", "certfile", "keyfile")
_FORM = "write it like amqp://user@host:5672/vhost, or amqps://user@host1,host2 for a cluster"


@dataclass(frozen=True)
class AmqpAddress:
    nodes: tuple[BrokerAddress, ...]
    """Each carries the login and the certificates."""
    vhost: str = "/"

    @classmethod
    def parse(cls, url: str) -> Self:
        with naming("--broker"):
            nodes, path, query = parse_url(url, "an AMQP", _DEFAULT_PORTS, _FORM)
        if "/" in path[1:]:
            raise UsageError("--broker: the URL has a stray /; write %2F")
        options = dict(parse_qsl(query, keep_blank_values=True))
        return cls(tuple(_completed(node, options) for node in nodes), unquote(path[1:]) or "/")

    def __str__(self) -> str:
        """The URL without credentials."""
        hosts = ",".join(str(node).partition("://")[2] for node in self.nodes)
        return f"{self.nodes[0].scheme}://{hosts}{'' if self.vhost == '/' else '/' + self.vhost}"


def _completed(address: BrokerAddress, options: dict[str, str]) -> BrokerAddress:
    """With the certificates that the URL names, and the password of the environment."""
    if address.username and not address.password:
        address = dataclasses.replace(address, password=os.environ.get("MQRIG_BROKER_PASSWORD"))
    if set(options) - set(_FILE_OPTIONS):
        raise UsageError(f"--broker: after ? the URL takes only {', '.join(_FILE_OPTIONS)}")
    if options and address.scheme != "amqps":
        raise UsageError(
            "--broker: certificates are set but the URL is not encrypted; use amqps://"
        )
    files = {name: Path(value).expanduser() for name, value in options.items()}
    for name, file in files.items():
        if not file.is_file():
            raise UsageError(f"--broker: {name}: there is no file {file}")
    ca, cert, key = map(files.get, _FILE_OPTIONS)
    if (cert is None) != (key is None):
        raise UsageError("--broker: certfile and keyfile go together; give both or neither")
    return dataclasses.replace(address, ca=(ca,) if ca else (), cert=cert, key=key)
