"""Getting to the REPL, whatever the board is doing."""

import os
import threading
import time

import pytest
from serial.urlhandler import protocol_loop

from mqrig.boards import ports
from mqrig.boards.deploy.halt import NoMicroPython, halt
from support.provision import halted


def vanishing_port():
    """Goes away at the first key, as the ROM's USB device does when MicroPython starts its own."""
    near, far = os.openpty()

    def vanish():
        os.read(near, 1)
        os.close(near)
        os.close(far)

    threading.Thread(target=vanish, daemon=True).start()
    return os.ttyname(far)


def test_a_silent_board_gets_advice(terminal, impatient):
    with pytest.raises(NoMicroPython, match="silent; press RESET"):
        halt(ports.follow(terminal))


def test_a_silent_board_with_a_reset_line_is_reset_into_its_app(monkeypatch, impatient):
    class Line(protocol_loop.Serial):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name in ("dtr", "rts"):
                levels.append((self.dtr, self.rts))

    levels, line = [], Line("loop://", timeout=0.01)
    monkeypatch.setattr(ports, "open_port", lambda *_, **__: line)
    monkeypatch.setattr(ports, "has_reset_line", lambda _port: True)
    with pytest.raises(NoMicroPython):
        halt(ports.follow("loop://"))
    # DTR without RTS would start the ROM loader instead.
    assert list(dict.fromkeys(levels)) == [(False, True), (False, False)]


@pytest.mark.parametrize("just_flashed", [True, False])
def test_native_usb_is_followed_when_it_goes_away(desk, monkeypatch, just_flashed):
    board = desk.board()
    monkeypatch.setattr(ports, "is_native_usb", lambda _port: True)
    halt(iter([vanishing_port(), board.port]).__next__, just_flashed)
    board.log.wait_for("soft reboot")


def test_a_port_that_keeps_going_away_may_be_flashed_only_if_it_is_the_chips_own(monkeypatch):
    with pytest.raises(ports.PortGone, match="check the cable"):
        halt(vanishing_port)
    monkeypatch.setattr(ports, "is_native_usb", lambda _port: True)
    with pytest.raises(NoMicroPython, match="keeps restarting"):
        halt(vanishing_port)


@pytest.mark.parametrize("end", [KeyboardInterrupt, SystemExit], ids=["Ctrl-C", "killed"])
def test_the_app_starts_again_if_the_host_ends_while_halting(desk, monkeypatch, end):
    def end_at_the_prompt(keys):
        if keys.startswith(b"print("):
            raise end
        return write(keys.replace(b"timeout=60000", b"timeout=2000") if end is SystemExit else keys)

    board = desk.board()
    board.log.wait_for("help")
    (board.flash / "main.py").write_text("print('app runs')")
    line = ports.open_port(board.port)
    write = line.write
    monkeypatch.setattr(line, "write", end_at_the_prompt)
    with pytest.raises(end):
        halt(ports.follow(board.port), connection=line)
    board.log.wait_for("app runs")


def test_a_boot_py_with_a_watchdog_and_no_end_is_overcome(desk):
    board = desk.board()
    halt(ports.follow(board.port))
    (board.flash / "boot.py").write_text(
        "import machine, time\ndog = machine.WDT(timeout=2000)\n"
        "while True:\n    dog.feed()\n    time.sleep_ms(20)\n"
    )
    with halted(board, boot_py_s=None) as cable:
        time.sleep(2.1)  # Outlasts that watchdog.
        assert cable.survey().mac
    assert "task_wdt" not in board.log.text()


def test_a_board_that_is_deaf_after_each_open_is_reached(desk):
    rom = desk.rom()
    rom.running, rom.deaf_s = desk.board().port, 1.5
    with halt(ports.follow(rom.port)).line as line:
        line.timeout = 10
        line.write(b"print(6 * 7)\x04")
        assert line.read(4) == b"OK42"
