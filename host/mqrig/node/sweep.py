"""Clears what a rehearsal left retained on somebody else's broker."""

import logging
from contextlib import suppress

from mqrig.errors import RigError
from mqrig.mqtt.client import Client
from mqrig.mqtt.retained import read_retained
from mqrig.node.view import POLITE_MESSAGES_PER_S, NodeView

log = logging.getLogger(__name__)


def sweep(node: NodeView, made_up_id: bool) -> None:
    """Call it once the node is gone. Under an id that is not ours, only what we saw is cleared."""
    try:
        node.pacer.admit(POLITE_MESSAGES_PER_S // 2)  # The node's last words.
        # Taking over the client id makes the broker publish a pending will now, not after us.
        with Client(node.broker.address, node.id) as client:
            topics, own = set(node.retained_topics), node.topics
            for each in [*own.filters, own.discovery] if made_up_id else []:
                with suppress(RigError):  # Rules that refuse the filter kept the node out, too.
                    found = read_retained(client, each)
                    topics.update(found if each == own.discovery else filter(own.parse, found))
            for topic in sorted(topics):
                node.pacer.admit()
                client.publish(topic, b"", retain=True)
    except RigError as error:
        log.warning("%s; clear %s with `mqrig retained clear`", error, node.topics("#"))
