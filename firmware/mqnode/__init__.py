"""MQTT for the ESP32, in a loop that never waits for the network."""

import sys

if sys.platform == "esp32":  # Before the library fills the heap.
    from mqnode import heap

    _anchor = heap.leave_room_for_tls()
    del sys.modules["mqnode.heap"], heap

from mqnode.node import Node

__all__ = ("Node",)
