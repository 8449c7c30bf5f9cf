"""The default app on stock umqtt.simple. It never reconnects."""

import gc
import json
import time

import network
from umqtt.simple import MQTTClient

with open("node.json") as file:
    settings = json.load(file)
base = "devices/" + settings["id"] + "/"
station = network.WLAN(network.STA_IF)
station.active(True)
station.connect(settings["wifi"]["ssid"], "")
client = MQTTClient(settings["id"], settings["broker"]["host"], settings["broker"]["port"])
del settings
client.set_callback(lambda _topic, payload: client.publish(base + "state/label", payload, True, 1))
client.set_last_will(base + "status", b"offline")
client.connect()
client.subscribe(base + "set/label", 1)
while True:
    client.publish(base + "telemetry", json.dumps({"heap_free": gc.mem_free()}), False, 1)
    for _ in range(1000):
        client.check_msg()
        time.sleep_ms(10)
