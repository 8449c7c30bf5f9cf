"""Moves the topics that an mqnode app names itself, which a live device may have."""

from mqnode import Node
from mqtap import rig
from mqtap.base import Any, const

_KEPT_TOPICS = const(8)


# By the text, or the id of bytes, which the entry keeps alive. mqnode checks the same object once.
_moved: "dict[object, tuple[object, bytes]]" = {}
_handlers: list[tuple[Any, Any]] = []  # It also knows a handler that it is given again.


@rig.at_start
def install_mounting() -> None:
    """The parameters are spelt out, since passing on `*arguments` would allocate at every call."""
    kind: Any = Node
    real_publish, real_retain, real_subscribe = kind.publish, kind.retain, kind.subscribe

    def publish(
        node: Node,
        topic: object,
        payload: object,
        qos: int = 0,
        retain: bool = False,
        max_age_ms: int = 0,
    ) -> None:
        known = _moved.get(topic if type(topic) is str else id(topic))
        real_publish(node, known[1] if known else _move(topic), payload, qos, retain, max_age_ms)

    def retain(node: Node, topic: object, payload: object) -> None:
        real_retain(node, _move(topic), payload)

    def subscribe(node: Node, filter: object, handler: object, qos: int = 0) -> None:
        given = _octets(filter)
        levels = given.split(b"/", 2)
        if levels[0] == b"$share":
            moved = b"/".join(levels[:-1] + [_move(levels[-1])])
        else:
            moved = _move(filter)
        real_subscribe(node, moved, handler if moved == given else _unmounted(handler), qos)

    kind.publish, kind.retain, kind.subscribe = publish, retain, subscribe


def _octets(topic: Any) -> bytes:
    return bytes(memoryview(topic))


def _move(topic: object) -> bytes:
    name, tap = _octets(topic), rig.settings["tap"]
    if name and tap["own"].encode() not in name:  # An empty one is for mqnode to refuse.
        name = tap["mount"].encode() + name
    if isinstance(topic, (str, bytes)):
        if len(_moved) == _KEPT_TOPICS:
            _moved.clear()
        _moved[topic if type(topic) is str else id(topic)] = topic, name
    return name


def _unmounted(handler: Any) -> Any:
    for known, made in _handlers:
        if known == handler:
            return made
    mount = rig.settings["tap"]["mount"]

    class Unmounted:
        __name__ = getattr(handler, "__name__", "handler")  # By which a gap is blamed.

        def __call__(self, topic: str, payload: bytes, retained: bool) -> object:
            topic = topic[len(mount) :] if topic.startswith(mount) else topic
            return handler(topic, payload, retained)

    _handlers.append((handler, Unmounted()))
    return _handlers[-1][1]
