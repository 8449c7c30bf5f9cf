"""MQTT for the ESP32, in a loop that never waits for the network."""

from mqnode.node import Node

__all__ = ("Node",)
