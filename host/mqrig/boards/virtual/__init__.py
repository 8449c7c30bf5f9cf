"""The virtual board: MicroPython's unix port with an ESP32's manners."""

from mqrig.boards.virtual.board import VirtualBoard

__all__ = ["VirtualBoard"]
