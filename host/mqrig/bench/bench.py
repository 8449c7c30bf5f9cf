"""A board, a broker and the host's client, tied together for the command line and the plugin."""

import dataclasses
import re
import secrets
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mqrig.bench.guesses import secrets_in
from mqrig.bench.isolation import isolate, with_the_rigs_topics
from mqrig.bench.launch import Launcher, dials
from mqrig.bench.tap import Tap, made_up, refusals
from mqrig.bench.waiting import find_waits
from mqrig.boards import open_board
from mqrig.boards.base import Board
from mqrig.boards.failure import failed_step, find_fault, why_not_online
from mqrig.boards.virtual import VirtualBoard
from mqrig.brokers.choice import Broker, choose_for_board, open_broker
from mqrig.brokers.features import examine
from mqrig.errors import MqrigError, RigError, UsageError
from mqrig.mqtt.address import BrokerAddress, is_loopback
from mqrig.mqtt.client import Client, Message
from mqrig.node.online import await_online, is_up
from mqrig.node.sweep import sweep
from mqrig.node.topics import Topics
from mqrig.node.view import POLITE_MESSAGES_PER_S, NodeView
from mqrig.project.app import App, default_app, read_app
from mqrig.project.bundle import Deployment
from mqrig.project.folder import explain_miss
from mqrig.settings import Settings, change_settings

if TYPE_CHECKING:
    from mqrig.brokers.proxy import FaultProxy

_ONLINE_TIMEOUT_S = {"virtual": 30, "serial": 60}
_LOG_LINES = 1000
_TAP_TRIES = 20  # The tap subscribes only when the app first looks for a message.
_FIREWALL = (
    "The board cannot reach the rig's broker on this computer; let it through the firewall, put"
    " both on one network, or set MQRIG_HOST_ADDRESS."
)

_WAITS = (
    "It waits at {}.\nIf that is for a file which its set-up writes, put the file into the project."
    " If it is for hardware, use a board with --port, or script the virtual one in a test."
    " If the app is only slow, shorten that wait."
)


class Bench:
    """Entering it opens board and broker, `start` runs an app, and leaving puts all back.

    `broker` is what `--broker` takes. On an outside broker the node gets an id and a prefix that
    nobody else has, unless `node_id` or `prefix` names them. With `proxy`, the board's traffic
    goes through `self.proxy`, and with None it does where it can; the host's never does. Without
    `spare_tls`, a private broker has TLS only if this app with these settings may use it.
    """

    board: Board
    broker: Broker
    client: Client
    node: NodeView

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        port: str | None = None,
        broker: BrokerAddress | str | None = None,
        app: Path | None = None,
        proxy: bool | None = False,
        spare_tls: bool = True,
        node_id: str | None = None,
        prefix: str | None = None,
    ) -> None:
        settings = settings or Settings()
        self._port = port
        self._spare_tls = spare_tls
        may_follow = port is None and not settings.broker.rules.devices_only
        self._choice = choice = choose_for_board(broker, settings, may_follow)
        # An outside broker's certificate does not name the proxy, nor may we open it to the LAN.
        can_proxy = isinstance(choice, str) or not (port or choice.tls)
        self._wants_proxy = can_proxy if proxy is None else proxy
        self._made_up_id = node_id is None
        token = secrets.token_hex(4)
        own = settings if isinstance(self._choice, str) else Settings(prefix=f"mqrig/{token}")
        self.id = node_id or own.id or f"mqrig-{token}"
        self.prefix = prefix or own.prefix
        hidden = own is not settings and not prefix
        settings = isolate(settings, self._choice, self.id, self.prefix, hidden=hidden)
        self._own = f"{self.prefix}/{self.id}/" if hidden else self.id
        self.settings = with_the_rigs_topics(settings)
        self.topic = Topics.of(self.settings, self.id)
        self.app = app or default_app()
        self.proxy: FaultProxy | None = None
        self.deployment: Deployment | None = None
        self.tap: Tap | None = None
        """Of an app without mqnode."""
        self.reset_to_online_ms: float | None = None
        self.started_at = 0
        """The node's mark at the last start."""
        self.log_mark = 0
        """The board log's, at the last start or reset."""
        self._first_log_mark = 0
        self._secrets: list[str] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        tapped, url = dials(read_app(self.app)), self.settings.broker.url
        tls = self._spare_tls or tapped or bool(url and BrokerAddress.parse(url).tls)
        with ExitStack() as stack:
            # The board comes first, since it tells where to listen, and must also leave first.
            board_stack = stack.enter_context(ExitStack())
            self.board = board_stack.enter_context(open_board(self._port, self.settings))
            self._open_broker(stack, tls)
            self.node = stack.enter_context(NodeView(self.broker, self.topic))
            self.client = stack.enter_context(Client(self.broker.address))
            stack.callback(self._sweep)
            if self._wants_proxy:
                self.proxy = stack.enter_context(self._open_proxy())
            stack.push(board_stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @property
    def remote(self) -> bool:
        """Whether the broker is off this machine. It is known before anything starts."""
        return isinstance(self._choice, BrokerAddress) and self._choice.remote

    @property
    def mount(self) -> str:
        """What goes before the topics that the app names, which a live device may have."""
        return self.topic("app/") if self._made_up_id and not self.broker.private else ""

    def start(
        self,
        app: App | Path | None = None,
        /,
        *,
        tls: bool | None = None,
        wait: bool = True,
        **changes: Any,
    ) -> None:
        """Install an app, reset the board and wait until the node is online.

        A private broker is reached with TLS if `tls` says so, or else if the settings' broker is.
        `changes` are sections of the settings, for this start only: `loop={"health_s": 1}`.
        """
        if {"id", "prefix", "topics", "payload"} & set(changes):
            raise UsageError(
                "a rig keeps its id and prefix, topics and payloads; give them when it is made"
            )
        settings = change_settings(self.settings, changes)
        app = app if isinstance(app, App) else read_app(app or self.app)
        launcher = Launcher(self.broker, self._private_port, self.mount, self._own, measured=True)
        opened = isinstance(self.board, VirtualBoard) and self.board.is_opened
        if self.deployment and not self.tap and self.node.status in ("sleeping", "offline"):
            self._end_session()
        self.deploy(launcher.deployment(app, settings, tls, opened), wait)

    def _end_session(self) -> None:
        """Or what waits at the broker for the last app would reach the next."""
        if isinstance(self.board, VirtualBoard):
            self.board.cut_power()
        self.node.pacer.admit()
        with Client(self.broker.address, self.id):
            pass

    def deploy(self, deployment: Deployment, wait: bool = True) -> None:
        """As `start`, for a deployment whose broker address is still the host's view of it."""
        self.deployment, self._secrets = deployment, secrets_in(deployment.app)
        self.started_at, self.log_mark = self.node.mark(), self.board.log.mark()
        self._first_log_mark = self.log_mark
        if self.tap:
            self.tap.close()
        self.tap = Tap(self.board.log, self.mount) if (deployment.tap or {}).get("probes") else None
        self.board.start(dataclasses.replace(deployment, broker=self._dialled(deployment.broker)))
        reset_s = time.monotonic()
        if wait:
            online = self.wait_online(self.started_at, self.log_mark)
            # The app before may have sent an `info` while this one was being installed.
            self.started_at = max(self.started_at, self.node.mark_of(online))
            self.reset_to_online_ms = max(online.received_s - reset_s, 0) * 1000

    def reset(self) -> None:
        """Start the same app afresh, and wait until it is online."""
        mark, self.log_mark = self.node.mark(), self.board.log.mark()
        self.board.reset()
        self.wait_online(mark, self.log_mark)

    def wait_online(self, since: int, log_since: int, timeout_s: float | None = None) -> Message:
        """The node's next word that it is up. The marks are the node's and the board log's."""
        timeout_s = timeout_s or _ONLINE_TIMEOUT_S[self.board.kind]
        read_log = partial(self.board.log.lines, log_since)
        find_status = partial(self.node.wait, "status", is_up, since)
        if self.tap and (online_s := self.tap.wait_online(log_since, timeout_s)):
            return Message(self.topic("status"), b"online", 0, False, online_s)
        if self.tap or not (online := await_online(find_status, read_log, timeout_s)):
            raise self._failed_start(log_since, timeout_s)
        self.node.pacer.admit(POLITE_MESSAGES_PER_S)  # What a node sends when it connects.
        return online

    def made_up(self) -> list[str]:
        """What the app asked for since its start, and got an invented answer to; as sentences."""
        if isinstance(self.board, VirtualBoard):
            parts = self.board.parts.made_up()
        else:  # Only its errors show that it has missed a file.
            left_out = self.deployment.app.left_out if self.deployment else ()
            parts = explain_miss(self.board.log.text(self.log_mark), left_out).split("\n")[1:]
        return made_up(self.board.log.lines(self._first_log_mark)) + parts

    def interrupt(self) -> str | None:
        """End the app with Ctrl-C. Returns the project's line at which it was, with its text."""
        places = find_waits(self.board, self.deployment.app) if self.deployment else None
        return places and self.hide_secrets(places)

    def control(self, do: str, **arguments: Any) -> None:
        self.node.control(do, _TAP_TRIES if self.tap else 1, **arguments)

    def last_trouble(self) -> str | None:
        """The board's last warning or error since the app was started."""
        lines = reversed(self.board.log.lines(self.log_mark))
        return next((line.message for line in lines if line.trouble), None)

    def log_lines(self) -> list[str]:
        return self.hide_secrets(self.board.log.text()).splitlines()[-_LOG_LINES:]

    def hide_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = re.sub(rf"(?<![\w.-]){re.escape(secret)}(?![\w.-]*\w)", "***", text)
        return text

    def _open_broker(self, stack: ExitStack, tls: bool) -> None:
        self.broker = stack.enter_context(
            open_broker(
                self._choice,
                host=self.board.listen_address(),
                schemes=["mqtts"] if tls else [],
                names=[self.board.host_address()],
                login=self.board.kind == "serial",
            )
        )
        if "." in self.prefix:
            examine(self.broker.address, self.prefix).check_topic(self.prefix)

    def _open_proxy(self) -> "FaultProxy":
        from mqrig.brokers.proxy import FaultProxy  # It brings asyncio, which is slow to load.

        address, listen = self.broker.address, self.board.listen_address()
        if address.is_loopback and not is_loopback(listen) and not address.username:
            raise UsageError(
                f"a fault proxy would open {address} to the network without a login;"
                " leave out --broker, or give one that the board reaches by itself"
            )
        if address.tls and address.host != self.board.host_address() and self._port:
            raise UsageError(
                f"the certificate of {address} cannot vouch for a fault proxy; leave out --broker"
            )
        return FaultProxy(address, listen)

    def _dialled(self, address: BrokerAddress) -> BrokerAddress:
        """The broker's address as the board must use it."""
        if self.proxy:
            self.proxy.upstream = address
            if address.tls and isinstance(self.board, VirtualBoard):
                self.board.divert(address.host, address.port, self.proxy.address.port)
                return address  # The certificate vouches for the broker's own name.
            address = dataclasses.replace(address, port=self.proxy.address.port)
        elif not self.broker.private and not (address.is_loopback and self.board.kind == "serial"):
            return address
        return dataclasses.replace(address, host=self.board.host_address())

    def _private_port(self, scheme: str) -> int:
        address = self.broker.address_for(scheme)
        port = self.proxy.add_port(address) if self.proxy else address.port
        if isinstance(self.board, VirtualBoard):
            self.board.add_route(self.board.host_address(), port)
        return port

    def _sweep(self) -> None:
        if self.deployment and not self.broker.private:
            sweep(self.node, self._made_up_id)

    def _failed_start(self, since: int, timeout_s: float) -> MqrigError:
        lines = self.board.log.lines(since)
        fault = find_fault(lines, given_up=True)
        waited_s = max(
            timeout_s, round(time.monotonic() - lines[0].monotonic_s, -1) if lines else 0
        )
        notes = [str(fault or why_not_online(lines, waited_s, self.topic("status")))]
        step = failed_step(lines)
        if step and step[0] == "tcp" and self._port and self.broker.private:
            notes.append(_FIREWALL)
        if not (fault or step or any(line.online or line.at_repl for line in lines)):
            notes += [_WAITS.format(place) for place in filter(None, [self.interrupt()])]
        notes += [*self.made_up(), *refusals(self.board.log, since)]
        return (type(fault) if fault else RigError)(self.hide_secrets("\n".join(notes)))
