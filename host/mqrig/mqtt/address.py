"""Where a broker is, and what it takes to get in."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mqrig.errors import UsageError

_ALIASES = {"tcp": "mqtt", "ssl": "mqtts", "tls": "mqtts"}
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_URL = re.compile(r"(?P<servers>[^/?#]*)(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?")
_FORM = "write it like mqtt://host:1883 or mqtts://host:8883"


@dataclass(frozen=True)
class BrokerAddress:
    host: str
    port: int
    scheme: str = "mqtt"
    path: str = ""
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: tuple[Path, ...] = ()
    cert: Path | None = None
    key: Path | None = None
    devices_only: str = field(default="", compare=False)
    """The name of a service with fixed topics, which the host's tools must keep away from."""
    of_a_node: bool = field(default=False, compare=False)
    """A node has the same `login`."""

    @staticmethod
    def parse(url: str) -> "BrokerAddress":
        """Raises ValueError, as `parse_url` does."""
        (address, *others), path, query = parse_url(url, "an MQTT", _DEFAULT_PORTS, _FORM)
        if others or query:
            raise ValueError(f"the URL has a stray {',' if others else '?'}; {_FORM}")
        if address.websocket:
            return replace(address, path=path)
        if path.strip("/"):
            raise ValueError(f"an MQTT URL takes no path; {_FORM}")
        return address

    @property
    def login(self) -> str | Path | None:
        return self.username or self.cert

    @property
    def tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def websocket(self) -> bool:
        return self.scheme in ("ws", "wss")

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def remote(self) -> bool:
        """Off this machine, so traffic must be polite."""
        return not self.is_loopback

    @property
    def is_nearby(self) -> bool:
        """Here or on a private network, so no hosted service. Only the name is looked at."""
        if ip := as_ip(self.host):
            return ip.is_private
        return "." not in self.host or self.host.endswith((".local", ".lan", ".home.arpa"))

    def check_open(self) -> None:
        if self.devices_only:
            raise UsageError(
                f"{self.devices_only} has fixed topics for devices, and another client could evict"
                " a node or earn a ban; use the service's own console, or another --broker"
            )

    def __str__(self) -> str:
        """The URL without credentials, safe to show and to store."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


def parse_url(
    url: str, kind: str, default_ports: Mapping[str, int], form: str
) -> tuple[tuple[BrokerAddress, ...], str, str]:
    """The servers, path and query of `scheme://login@host:port,host:port/path?query`.

    Raises ValueError, which ends in `form` and never quotes the URL: it may hold a password.
    """
    scheme, separator, rest = url.strip().partition("://")
    scheme = _ALIASES.get(scheme.lower(), scheme.lower())
    login, _, place = rest.rpartition("@")
    if not separator:
        raise ValueError(f"the URL does not say whether to use TLS; {form}")
    if scheme not in default_ports:
        raise ValueError(f"the URL is not {kind} one; {form}")
    if set(login) & set("/?"):
        raise ValueError("in a URL's login write / and ? as %2F and %3F")
    if not rest.isprintable():
        raise ValueError("the URL has an invisible character; type it again")
    if not (parts := _URL.fullmatch(place)):
        raise ValueError(f"the URL has a stray #; {form}")
    username, password = (unquote(each) or None for each in login.partition(":")[::2])
    try:
        places = [_host_and_port(each) for each in parts["servers"].split(",")]
    except ValueError:
        raise ValueError(f"the URL's host or port is not valid; {form}") from None
    servers = tuple(
        BrokerAddress(host, port or default_ports[scheme], scheme, "", username, password)
        for host, port in places
    )
    return servers, parts["path"], parts["query"] or ""


def _host_and_port(text: str) -> tuple[str, int | None]:
    parts = urlsplit(f"//{text.strip()}")
    host = (parts.hostname or "").encode("idna").decode()
    if not re.fullmatch(r"[\w.:%-]+", host) or parts.port == 0:
        raise ValueError
    return host, parts.port


def is_loopback(host: str) -> bool:
    """Decided without a name lookup."""
    return ip.is_loopback if (ip := as_ip(host)) else host == "localhost"


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
