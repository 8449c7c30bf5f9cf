"""Checks what the app hands in, so that a mistake fails at its call and not on the wire."""

import json

from micropython import const

MAX_TOPIC_BYTES = const(1024)
_MAX_DEPTH = const(10)
_last_topic: str | bytes = "/"
_last_name = b"/"


def as_bytes(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()  # umqtt would count characters.
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    raise TypeError("expected str or bytes, not " + type(value).__name__)


def check_qos(qos: int) -> None:
    if qos not in (0, 1):
        raise ValueError("QoS must be 0 or 1, not %r" % qos)


def topic_name(topic: str | bytes) -> bytes:
    """Checking costs more than encoding a packet, so a topic that repeats is checked once."""
    global _last_topic, _last_name
    if topic is _last_topic:
        return _last_name
    name = topic_bytes(topic)
    if b"+" in name or b"#" in name:
        raise ValueError("wildcards are only for subscribing, in topic %r" % topic)
    _last_topic, _last_name = topic if isinstance(topic, str) else name, name
    return name


def to_json(value: object) -> str:
    """`json.dumps` alone would write nan, inf and the repr of any object."""
    return json.dumps(_plain(value, _MAX_DEPTH))


def topic_bytes(topic: str | bytes) -> bytes:
    name = as_bytes(topic)
    if not 0 < len(name) <= MAX_TOPIC_BYTES:
        raise ValueError("a topic has 1 to %d bytes" % MAX_TOPIC_BYTES)
    # Brokers hang up on these (MQTT 1.5.3). Decoding raises for bytes that are not UTF-8.
    if min(name) < 32 or (max(name) > 126 and any(_banned(ord(c)) for c in name.decode())):
        raise ValueError("control character in topic %r" % topic)
    return name


def _banned(code: int) -> bool:
    return 0x7F <= code <= 0x9F or 0xD800 <= code <= 0xDFFF or code & 0xFFFE == 0xFFFE


def _plain(value: object, depth: int) -> object:
    if isinstance(value, float):
        return value if value - value == 0 else None
    if value is None or isinstance(value, (str, int, bool)):
        return value
    if not depth:
        raise ValueError("JSON nested deeper than %d levels" % _MAX_DEPTH)
    if isinstance(value, dict):
        return {_key(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, (bytes, bytearray)):
        return value.decode()
    raise TypeError("JSON has no form for " + type(value).__name__)


def _key(key: object) -> str:
    return key.decode() if isinstance(key, bytes) else str(key)
