"""What the producer and the consumer share: their login, their log and the check of the topic."""

import logging
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ClusterMetadata  # type: ignore[attr-defined]
from cryptography.hazmat.primitives.serialization import Encoding

from mqrig.backend.ingest.kafka.address import KafkaAddress
from mqrig.errors import RigError, UsageError
from mqrig.mqtt.client import TIMEOUT_S
from mqrig.mqtt.tls import as_pem, client_context, read_certificates, read_key
from mqrig.settings.kafka import Kafka
from mqrig.util.deadline import Deadline
from mqrig.util.text import printable

log = logging.getLogger(__name__)

Client = TypeVar("Client", Producer, Consumer, AdminClient)

FAULT_HEADER = "mqrig-malformed"
_FIRST_TRY_S = 0.5
_QUIET_S = 3
_NO_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)
_DENIED = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)
_LASTING = (*_NO_TOPIC, *_DENIED, KafkaError.TOPIC_EXCEPTION, KafkaError._FATAL)
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_TIMING = re.compile(r" \(after \d+ms in state .*")


class Cluster:
    """Makes clients, and hears their complaints whenever they are polled."""

    def __init__(self, url: str, settings: Kafka) -> None:
        self.address, self.settings = KafkaAddress.parse(url), settings
        self.trouble = ""
        """The last word on a connection that failed."""
        self.disconnects = 0
        self._quiet = Deadline(0)
        if settings.username and not settings.password:
            raise UsageError("kafka.username needs a password; set MQRIG_KAFKA_PASSWORD")

    def client(self, kind: type[Client], options: dict[str, Any]) -> Client:
        shared: dict[str, Any] = {
            "bootstrap.servers": self.address.bootstrap,
            "client.id": "mqrig-ingest",
            # A misspelt topic would be made with the cluster's defaults, often one replica.
            "allow.auto.create.topics": False,
            "socket.nagle.disable": True,
            "socket.keepalive.enable": True,
            "reconnect.backoff.max.ms": 1000,
            "enable.metrics.push": False,
            "log_level": 4,
            "logger": self,
            "error_cb": self._hear,
        }
        try:
            return kind(shared | self._security() | options)
        except KafkaException as error:
            raise UsageError(f"[kafka] in the settings: {_gist(error.args[0].str())}") from None

    def find_topic(self, client: Producer | Consumer) -> ClusterMetadata:
        deadline, try_s, name = Deadline(TIMEOUT_S), _FIRST_TRY_S, self.address.topic
        while True:
            try:
                found: ClusterMetadata = client.list_topics(name, try_s)
                break
            except KafkaException as error:
                client.poll(0)
                try_s = min(2 * try_s, deadline.left_s)
                if try_s <= 0:
                    raise RigError(
                        f"cannot connect to {self.address}:"
                        f" {self.trouble or _gist(error.args[0].str())};"
                        " check the servers, and TLS and the login under [kafka] in node.toml"
                    ) from None
        if (fault := found.topics[name].error) and self.is_lasting(fault):
            raise self.explain(fault)
        return found

    def is_lasting(self, error: KafkaError) -> bool:
        return error.fatal() or error.code() in _LASTING

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """A fatal error comes from any poll, inside a SystemError if more callbacks ran."""
        try:
            yield
        except (KafkaException, SystemError) as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, KafkaException):
                cause = cause.__cause__
            if cause is None:
                raise
            raise self.explain(cause.args[0]) from None

    def explain(self, error: KafkaError) -> RigError:
        if error.code() in _NO_TOPIC:
            return RigError(
                f"{self.address}: there is no such topic; check its name, or make it with"
                f" `kafka-topics.sh --create --topic {self.address.topic}`"
            )
        remedy = "mend that"
        if error.code() in _DENIED:
            remedy = "check the cluster's access rules"
        elif error.code() == KafkaError.INVALID_TIMESTAMP:
            remedy = "set this machine's clock"
        elif error.code() in _TOO_LARGE:
            remedy = "raise the topic's max.message.bytes to its default of 1 MB"
        return RigError(f"{self.address}: {_gist(error.str())}; {remedy} and start again")

    def log(self, _level: int, _form: str, facility: str, _client: str, text: str) -> None:
        """librdkafka's log. Most of it is about retries, which it sees to itself."""
        if facility == "FAIL":
            self.trouble = _gist(text)
        elif facility in ("OFFSET", "MAXPOLL", "SESSTMOUT"):
            self.warn(text)

    def warn(self, text: str) -> None:
        if self._quiet.passed:
            self._quiet = Deadline(_QUIET_S)
            log.warning("Kafka: %s", _gist(text))

    def _hear(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self.disconnects += 1

    def _security(self) -> dict[str, Any]:
        settings = self.settings
        protocol = "ssl" if settings.encrypted else "plaintext"
        options: dict[str, Any] = {"security.protocol": protocol}
        if settings.encrypted:
            options["ssl.ca.pem"] = self._roots()
        if settings.cert and settings.key:
            options["ssl.certificate.pem"] = as_pem(read_certificates(settings.cert)).decode()
            options["ssl.key.pem"] = read_key(settings.key, Encoding.PEM).decode()
        if settings.username and settings.password:
            options["security.protocol"] = f"sasl_{protocol}"
            options["sasl.mechanism"] = settings.mechanism
            options["sasl.username"] = settings.username
            options["sasl.password"] = settings.password.get_secret_value()
        return options

    def _roots(self) -> str:
        """librdkafka brings its own OpenSSL, which need not find the system's roots."""
        if self.settings.ca:
            return as_pem(read_certificates(self.settings.ca)).decode()
        roots = client_context(self.address.servers[0]).get_ca_certs(binary_form=True)
        return "".join(map(ssl.DER_cert_to_PEM_cert, roots))


def _gist(text: str) -> str:
    return printable(_TIMING.sub("", re.sub(r"^\[thrd:\S*\]: ", "", text)))
