"""The default app on chumicro-mqtt and its runner. It has no clock, outbox or health reports."""

import gc
import json

import network
from chumicro_mqtt import MQTTClient
from chumicro_runner import Runner

with open("node.json") as file:
    settings = json.load(file)
base = "devices/" + settings["id"] + "/"
station = network.WLAN(network.STA_IF)
station.active(True)
station.connect(settings["wifi"]["ssid"], "")
client = MQTTClient.from_config(
    {
        "mqtt.broker.host": settings["broker"]["host"],
        "mqtt.broker.port": settings["broker"]["port"],
    },
    client_id=settings["id"],
    will_topic=base + "status",
    will_message=b"offline",
)
del settings


def sample(_now_ms):
    client.publish(base + "telemetry", json.dumps({"heap_free": gc.mem_free()}), qos=1)


def label(_topic, payload):
    client.publish(base + "state/label", payload, qos=1, retain=True)


client.on_message = label
client.subscribe(base + "set/label", 1)
client.connect()
runner = Runner()
runner.add(client)
runner.add_periodic(sample, 10_000, start_after_ms=0)
while True:
    runner.wait(runner.tick())
