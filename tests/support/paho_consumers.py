"""The paho consumers that ingest is compared with: `python paho_consumers.py KIND PORT`.

Once subscribed, it answers each line on stdin with the number of messages that are done.
"""

import json
import queue
import sys
import threading

import paho.mqtt.client as paho

WORKERS = 4


def main(kind, port):
    done = [0] * WORKERS
    waiting = queue.Queue()
    subscribed = threading.Event()

    def count(*_):
        done[0] += 1

    def work(worker):
        while True:
            json.loads(waiting.get())
            done[worker] += 1

    def acknowledge(_client, _data, message):
        client.ack(message.mid, message.qos)
        count()

    # "mqtt5" is the least that an ingest on paho would do: MQTT 5, for its window, and late acks.
    options = {"protocol": paho.MQTTv5, "manual_ack": True} if kind == "mqtt5" else {}
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, **options)
    client.on_connect = lambda *_: client.subscribe("devices/+/telemetry", qos=1)
    client.on_subscribe = lambda *_: subscribed.set()
    client.on_message = acknowledge if kind == "mqtt5" else count
    if kind == "usual":
        client.on_message = lambda _client, _data, message: waiting.put(message.payload)
        for worker in range(WORKERS):
            threading.Thread(target=work, args=[worker], daemon=True).start()
    client.connect("127.0.0.1", port)
    client.loop_start()
    subscribed.wait()
    for _ in sys.stdin:
        print(sum(done), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
