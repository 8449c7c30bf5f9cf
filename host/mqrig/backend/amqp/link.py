"""Connections to RabbitMQ: errors in plain words, and a consumer's link that comes back."""

import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pika
from pika import exceptions
from pika.adapters.thread_safe_connection import Channel, Connection
from pika.adapters.utils import connection_workflow as workflow

from mqrig.backend.amqp.address import AmqpAddress
from mqrig.errors import MqrigError, RigError, UsageError, on_failure
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.refusals import explain_connect_error
from mqrig.mqtt.tls import client_context

log = logging.getLogger(__name__)

TIMEOUT_S = 30
_CONNECT_TIMEOUT_S = 10
_HEARTBEAT_S = 15
_WATCH_INTERVAL_S = 0.5
_MAX_RETRY_S = 0.8
_REMEDIES = {
    "refused for user": "ask for that permission",
    "NOT_FOUND - no ": "check the name, or make it with `mqrig routes declare`",
    "inequivalent arg": "it exists with other settings; use another name, or empty and delete it",
}


def connect(address: AmqpAddress) -> Connection:
    """To the first node that lets us in."""
    failures = []
    for node in address.nodes:
        try:
            # The prefetch bounds pika's queue; a bound of its own would hold up heartbeats.
            return Connection(_parameters(node, address.vhost), timeout=None, work_queue_maxsize=0)
        except (exceptions.AMQPError, workflow.AMQPConnectorException, OSError) as error:
            failures.append(_explain_connect(node, address.vhost, error))
    raise RigError("; ".join(failures))


@contextmanager
def explained(address: AmqpAddress) -> Iterator[None]:
    try:
        yield
    except exceptions.ChannelClosedByBroker as error:
        # By text, since the same codes also stand for a node that is down and a late ack.
        remedy = next((_REMEDIES[text] for text in _REMEDIES if text in error.reply_text), None)
        cause = f"{address}: {error.reply_text.partition(' - ')[2] or error.reply_text}"
        raise UsageError(f"{cause}; {remedy}") if remedy else RigError(cause) from None
    except TimeoutError:
        raise RigError(f"{address} does not answer; is most of its cluster down?") from None
    except exceptions.AMQPError as error:
        cause = getattr(error, "reply_text", "the connection was lost")
        raise RigError(f"{address}: {cause}") from None


@contextmanager
def open_channel(address: AmqpAddress) -> Iterator[Channel]:
    with explained(address), connect(address) as connection:
        yield connection.channel()


class Link:
    """Calls `subscribe` with a new channel at first, and again after every loss."""

    def __init__(self, address: AmqpAddress, subscribe: Callable[[Channel], None]) -> None:
        self._address = address
        self._subscribe = subscribe

    def open(self) -> None:
        self._connection = connect(self._address)
        with on_failure(self._connection.close), explained(self._address):
            self._channel = self._connection.channel()
            cancelled = self._cancelled = threading.Event()
            self._channel.add_on_cancel_callback(lambda _frame: cancelled.set())
            self._subscribe(self._channel)

    def keep_up(
        self,
        stopping: threading.Event,
        watch: Callable[[Channel], object],
        has_room: Callable[[], bool] = lambda: True,
        on_loss: Callable[[], None] = lambda: None,
    ) -> None:
        """Until `stopping`, then close. `watch` must use the channel, which shows a loss."""
        while True:
            try:
                self._watch_until(stopping, watch)
                return
            except MqrigError as error:
                on_loss()
                log.warning("%s; reconnecting", error)
            finally:
                self._connection.close()
            if not self._reopen(stopping, has_room):
                return

    def _watch_until(self, stopping: threading.Event, watch: Callable[[Channel], object]) -> None:
        with explained(self._address):
            while not stopping.wait(_WATCH_INTERVAL_S):
                if self._cancelled.is_set():
                    raise RigError(
                        f"{self._address} ended the subscription; was the queue deleted?"
                    )
                watch(self._channel)

    def _reopen(self, stopping: threading.Event, has_room: Callable[[], bool]) -> bool:
        retry_s, last_cause = 0.2, ""
        while not stopping.wait(retry_s * random.uniform(0.5, 1)):
            retry_s = min(retry_s * 2, _MAX_RETRY_S)
            if not has_room():
                continue
            try:
                self.open()
            except MqrigError as error:
                if str(error) != last_cause:
                    log.warning("%s; trying again", error)
                last_cause = str(error)
            else:
                log.info("Connected to %s again", self._address)
                return True
        return False


def _parameters(node: BrokerAddress, vhost: str) -> pika.ConnectionParameters:
    login = (node.username, node.password or "") if node.username else ("guest", "guest")
    tls = pika.SSLOptions(client_context(node), node.host) if node.scheme == "amqps" else None
    return pika.ConnectionParameters(
        host=node.host,
        port=node.port,
        virtual_host=vhost,
        credentials=pika.PlainCredentials(*login),
        ssl_options=tls,
        heartbeat=_HEARTBEAT_S,
        socket_timeout=_CONNECT_TIMEOUT_S,
        stack_timeout=_CONNECT_TIMEOUT_S + 5,
        blocked_connection_timeout=TIMEOUT_S,
        client_properties={"connection_name": "mqrig"},
    )


def _explain_connect(node: BrokerAddress, vhost: str, error: BaseException) -> str:
    error = _innermost(error)
    if isinstance(error, OSError):
        return str(explain_connect_error(node, error)).replace("`ca`", "?cacertfile=FILE")
    if isinstance(error, exceptions.ProbableAuthenticationError):
        cause = "it refused the login; check the URL's user and MQRIG_BROKER_PASSWORD"
    elif isinstance(error, exceptions.ProbableAccessDeniedError):
        cause = f"the virtual host {vhost} does not exist, or this user may not use it"
    elif node.scheme == "amqps" and not node.cert:
        cause = "it hung up; check the port, or give ?certfile= and keyfile= if it wants them"
    else:
        cause = "it does not answer as AMQP; check the port, and amqp:// against amqps://"
    return f"cannot connect to {node}: {cause}"


def _innermost(error: BaseException) -> BaseException:
    """pika wraps a socket's error up to three times, each time in another way."""
    if isinstance(error, workflow.AMQPConnectionWorkflowFailed):
        return _innermost(error.exceptions[-1])
    if isinstance(error, workflow.AMQPConnectorPhaseErrorBase):
        return _innermost(error.exception)
    if error.args and isinstance(error.args[0], BaseException):
        return _innermost(error.args[0])
    return error
