"""Deletes retained messages and puts them back.

A broker acknowledges a publish that its access rules deny, so each change is read back.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from mqrig.fleet.retained.audit import is_command
from mqrig.fleet.retained.backup import save
from mqrig.fleet.retained.listing import Listing, list_retained
from mqrig.mqtt import wire
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.pacing import REMOTE_MAX_MESSAGES_PER_S, Pacer
from mqrig.mqtt.retained import RetainedReader
from mqrig.node.topics import Topics
from mqrig.util.text import counted, duration

log = logging.getLogger(__name__)

_NEWER = "it has a newer value; --force replaces that"
_COMMAND = "a device that is listening would obey it now; --commands sends it anyway"


@dataclass
class Changes:
    changed: list[str]
    failed: list[str]
    """The broker acknowledged these, and yet holds something else."""
    skipped: dict[str, str]
    """By topic, why."""
    unverified: str | None = None


def clear(address: BrokerAddress, listing: Listing, backup: Path, rate: int | None) -> Changes:
    """Delete what was listed, then what a cut-short listing had hidden. All is saved first."""
    saved, doubt = Listing(listing.topic_filter), listing.incomplete
    while batch := {key: each for key, each in listing.stored.items() if key not in saved.stored}:
        saved.stored, saved.properties = saved.stored | batch, listing.properties | saved.properties
        save(backup, address, saved)
        if saved.stored == batch:
            log.info("Saving a backup in %s", backup)
        emptied = Listing(saved.topic_filter, dict.fromkeys(batch, b""))
        _write(address, rate, emptied, batch, doubted=set(batch if listing.by_name else ()))
        hid_some, by_name = listing.incomplete, listing.by_name
        listing = list_retained(address, saved.topic_filter, known=saved.stored.keys)
        doubt = doubt if by_name else listing.incomplete
        if not hid_some:
            break  # Whatever else is there now is newer than the user's decision.
    changed = [topic for topic in saved.stored if topic not in listing.stored]
    return Changes(changed, [each for each in saved.stored if each in listing.stored], {}, doubt)


def restore(
    address: BrokerAddress,
    saved: Listing,
    force: bool,
    rate: int | None,
    ours: Topics | None = None,
    commands: bool = False,
) -> Changes:
    """Without `force` it keeps newer values, and sends old commands only with `commands`."""
    wanted, skipped = saved.stored, {}
    present = {} if force else list_retained(address, saved.topic_filter, known=wanted.keys).stored
    for topic, payload in ({} if force else wanted).items():
        if present.get(topic, payload) != payload:
            skipped[topic] = _NEWER
        elif not commands and (is_command(topic) or (ours and ours.name(topic).startswith("set/"))):
            skipped[topic] = _COMMAND  # It arrives without the retain flag, like a new one.
    batch = {topic: payload for topic, payload in wanted.items() if topic not in skipped}
    _write(address, rate, replace(saved, stored=batch), {} if force else batch, doubted=set())
    found = Listing(saved.topic_filter)
    with RetainedReader(address, found.take) as reader:  # No second burst: we know what to expect.
        reader.fetch(saved.topic_filter)
        reader.read_named([topic for topic in batch if topic not in found.stored])
    changed = [topic for topic in batch if found.stored.get(topic) == batch[topic]]
    return Changes(changed, [t for t in batch if found.stored.get(t) != batch[t]], skipped)


def _write(
    address: BrokerAddress, rate: int | None, new: Listing, old: dict[str, bytes], doubted: set[str]
) -> None:
    """Leaves a topic alone that has come to hold something else than its `old` payload.

    A change can take minutes, and a value that is retained meanwhile is in no backup.
    """
    newer: set[str] = set()

    def note(message: wire.Publish) -> None:
        if message.payload and old.get(message.topic, message.payload) != message.payload:
            (newer if message.repeat else doubted).add(message.topic)

    pacer = Pacer(1, rate or (REMOTE_MAX_MESSAGES_PER_S if address.remote else None))
    if (wait_s := pacer.seconds_for(len(new.stored))) > 10:
        amount = counted(len(new.stored), "message")
        log.info("Sending %s will take about %s; --rate changes that", amount, duration(wait_s))
    with RetainedReader(address, note) as broker:
        if new.properties and broker.version != wire.MQTT_5:
            log.warning("%s has no MQTT 5, so properties are left out", address)
        if old:
            broker.fetch(new.topic_filter)
        for topic, payload in new.stored.items():
            if wait_s:  # What waits for the pacer would be sent long after it was checked.
                broker.flush()
                pacer.admit()
                broker.run(0)
            if topic in doubted:
                pacer.admit()
                broker.read_named([topic])  # A live message does not say if it was retained.
            if topic not in newer:
                broker.retain(topic, payload, new.properties.get(topic, b""))
        broker.flush()
