import errno
import fcntl
import os
import socket
import struct
import termios
from contextlib import closing
from unittest.mock import Mock

import pytest
import serial
from serial.tools.list_ports_common import ListPortInfo

from mqrig.boards import ports
from mqrig.boards.deploy.halt import halt
from mqrig.boards.reach import HostAddress, given_host_address
from mqrig.errors import MqrigError, RigError, UsageError
from support.ports import free_port


def usb(device, vid=0x10C4, pid=0xEA60, location="1-2:1.0"):
    port = ListPortInfo(str(device), skip_link_detection=True)
    port.vid, port.pid, port.location = vid, pid, location
    return port


@pytest.fixture
def plugged(monkeypatch):
    present = [usb("/dev/ttyS0", vid=None)]
    monkeypatch.setattr(ports.list_ports, "comports", lambda: present)
    return present


def test_the_only_board_is_chosen_and_several_are_listed(plugged):
    plugged.append(usb("/dev/ttyACM0", vid=0x2341))
    with pytest.raises(RigError, match=r"data cable.*other devices:\n  /dev/ttyACM0"):
        ports.find_port(None)
    plugged.append(usb("/dev/ttyUSB0"))
    assert ports.find_port(None) == "/dev/ttyUSB0"
    with pytest.raises(UsageError, match="is empty"):
        ports.find_port("")
    plugged.append(usb("/dev/ttyUSB1"))
    with pytest.raises(UsageError, match=r"(?s)--port.*ttyUSB0.*ttyUSB1"):
        ports.find_port(None)


def test_a_native_usb_board_is_followed_to_its_new_name(plugged, tmp_path):
    old, new, other = (tmp_path / name for name in ("old", "new", "other"))
    for device in (old, new, other):
        device.touch()
    plugged[:] = [usb(old, 0x303A, 0x4001)]
    current = ports.follow(str(old))
    assert not ports.has_reset_line(str(old))
    plugged[:] = [usb(other, 0x303A, 0x1001, "1-3:1.0"), usb(new, 0x303A, 0x1001, "1-2:1.2")]
    assert current() == str(new)
    assert ports.has_reset_line(str(new))


def test_a_board_with_its_makers_usb_id_counts_as_native(plugged, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    new.touch()
    plugged[:] = [usb(old, 0x239A, 0x8113)]
    current = ports.follow(str(old))
    assert not ports.has_reset_line(str(old))
    plugged[:] = [usb(new, 0x303A, 0x1001)]
    assert current() == str(new)


def test_a_device_that_leaves_at_the_wrong_moment_is_no_crash(monkeypatch, terminal):
    monkeypatch.setattr(ports.list_ports, "comports", Mock(side_effect=[TypeError, [usb("a")], []]))
    assert ports.find_ports() == ["a"]
    monkeypatch.setattr(termios, "tcflush", Mock(side_effect=termios.error(errno.EIO, "gone")))
    with pytest.raises(RigError, match="gone"):
        ports.open_port(terminal)


def test_ports_that_do_not_open_get_advice(tmp_path):
    (tmp_path / "file").touch()
    advice = {
        str(tmp_path / "gone"): "there is no port .* plugged in",
        str(tmp_path / "file"): "not a serial port",
        str(tmp_path): "not a serial port",
        "socket://127.0.0.1": "not a port",
        "socket://127.0.0.1:x": "not a port",
        "loop://?x": "not a port",
        "sockit://127.0.0.1:1": "not a port",
        f"socket://127.0.0.1:{free_port()}": "is its server up",
    }
    for port, words in advice.items():
        with pytest.raises(MqrigError, match=words):
            halt(ports.follow(port))
    denied = ports.explain_open_error("/dev/ttyUSB0", PermissionError(errno.EACCES, "denied"))
    assert "usermod -aG" in str(denied)


def test_a_busy_port_gets_advice(terminal, impatient):
    with closing(serial.Serial(terminal, exclusive=True)), pytest.raises(RigError, match="busy"):
        halt(ports.follow(terminal))


def test_a_board_is_locked_under_all_its_names(terminal, tmp_path):
    (tmp_path / "alias").symlink_to(terminal)
    with ports.lock_port(terminal):
        assert ports.is_locked(terminal)
        with (
            pytest.raises(RigError, match=f"in use by .*process {os.getpid()}"),
            ports.lock_port(str(tmp_path / "alias")),
        ):
            pass
    assert not ports.is_locked(terminal)


def test_the_host_address_can_be_given(monkeypatch):
    monkeypatch.setenv("MQRIG_HOST_ADDRESS", "10.0.2.2, 127.0.0.1")
    assert given_host_address() == HostAddress("10.0.2.2", "127.0.0.1")
    for value in ("nonsense", ",127.0.0.1"):
        monkeypatch.setenv("MQRIG_HOST_ADDRESS", value)
        with pytest.raises(UsageError, match="MQRIG_HOST_ADDRESS"):
            given_host_address()


@pytest.fixture
def levels(monkeypatch):
    """Each state of a terminal's (DTR, RTS), from the moment when Linux asserts both."""
    states, ioctl = [(True, True)], fcntl.ioctl

    def modem_ioctl(descriptor, request, argument):
        if request not in (termios.TIOCMBIS, termios.TIOCMBIC):
            return ioctl(descriptor, request, argument)
        (named,) = struct.unpack("I", argument)
        lines = zip((termios.TIOCM_DTR, termios.TIOCM_RTS), states[-1], strict=True)
        state = tuple(request == termios.TIOCMBIS if named & bit else was for bit, was in lines)
        return states.append(state) if state != states[-1] else None

    monkeypatch.setattr(fcntl, "ioctl", modem_ioctl)
    return states


def test_a_bridge_lets_go_of_both_lines_at_once_for_boards_wired_straight(
    plugged, terminal, levels
):
    plugged.append(usb(terminal, 0x1A86, 0x7523))
    with ports.open_port(terminal) as line:
        assert levels == [(True, True), (False, False)]
        with ports.hold_in_reset(line):
            pass
    assert levels[2:] == [(False, True), (False, False)]


def test_a_chips_own_usb_keeps_dtr_and_loses_rts_first(plugged, terminal, levels):
    plugged.append(usb(terminal, 0x303A, 0x4001))
    with ports.open_port(terminal):
        assert levels == [(True, True)]
    assert levels[1:] == [(True, False), (False, False)]


def test_a_bridge_that_macos_lists_under_two_drivers_is_one_board(plugged):
    plugged += [usb("/dev/cu.usbserial-0001"), usb("/dev/cu.SLAB_USBtoUART")]
    assert ports.find_port(None) == "/dev/cu.SLAB_USBtoUART"


def test_a_socket_gives_all_that_waits_in_one_read():
    with socket.create_server(("127.0.0.1", 0)) as server:
        line = ports.open_port(f"socket://127.0.0.1:{server.getsockname()[1]}")
        line.timeout = 60
        with line, server.accept()[0] as far:
            assert line.in_waiting == 0
            far.sendall(b"x" * 1000)
            assert line.read(1) + line.read(line.in_waiting) == b"x" * 1000
