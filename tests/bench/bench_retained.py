"""`retained clear` and `restore` of 100,000 messages, beside the least that paho could do.

paho only lists and publishes. mqrig also proves the listing, saves a backup and reads back.
"""

import json
import threading
import time

import paho.mqtt.client as paho

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.fleet.retained import change
from mqrig.fleet.retained.backup import load
from mqrig.fleet.retained.listing import list_retained
from support import targets

READING = json.dumps({"temperature": 21.5, "humidity": 40, "battery": 97}).encode()
STORED = {f"site/node-{n // 10}/state/{n % 10}": READING for n in range(100_000)}


def by_paho(address, payload):
    """An empty payload clears, for which it first lists."""
    client, topics, listed = paho.Client(paho.CallbackAPIVersion.VERSION2), [], threading.Event()
    client.on_message = lambda _client, _data, message: topics.append(message.topic)
    client.on_unsubscribe = lambda *_: listed.set()
    client.connect(address.host, address.port)
    client.loop_start()
    if not payload:
        client.subscribe("site/#")
        client.unsubscribe("site/#")
        assert listed.wait(120)
        assert len(topics) == len(STORED)
    for count, topic in enumerate(topics or STORED, 1):
        sent = client.publish(topic, payload, qos=1, retain=True)
        if count % 100 == 0:  # paho searches its whole queue at each acknowledgement.
            sent.wait_for_publish(60)
    client.disconnect()
    client.loop_stop()


def cpu_s(work):
    start_s = time.process_time()
    work()
    return time.process_time() - start_s


def test_clear_and_restore_against_paho(tmp_path):
    with Mosquitto(options={"max_queued_messages": 0}) as broker:
        address, file = broker.address, tmp_path / "backup.json"

        def clear():
            done = change.clear(address, list_retained(address, "site/#"), file, None)
            assert len(done.changed) == len(STORED)

        def restore():
            done = change.restore(address, load(file)[1], False, None)
            assert len(done.changed) == len(STORED)

        by_paho(address, READING)
        ours = {"clear": cpu_s(clear), "restore": cpu_s(restore)}
        peer = {"clear": cpu_s(lambda: by_paho(address, b""))}
        peer["restore"] = cpu_s(lambda: by_paho(address, READING))
    for name in ours:
        print(f"\n  retained {name}: {ours[name]:.1f} s of CPU; paho {peer[name]:.1f} s")
    for name in ours:
        targets.at_least(
            f"retained {name}, times as fast", peer[name] / ours[name], goal=2, floor=1.5
        )
