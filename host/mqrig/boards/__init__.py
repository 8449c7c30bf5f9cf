"""Boards that run firmware for the rig: the virtual one, or an ESP32 on a serial port."""

from mqrig.boards.base import Board
from mqrig.settings import Settings


def open_board(port: str | None, settings: Settings) -> Board:
    """The board on `port`; without one, a virtual board with a blank flash."""
    if port is None:
        from mqrig.boards.virtual import VirtualBoard

        return VirtualBoard()
    from mqrig.boards.serial import SerialBoard

    return SerialBoard(port, settings)
