"""The serial REPL: the raw one that mpremote speaks, and a plain one for people."""

import builtins
import sys

from standin import Any, host, layout, system, waiting
from standin.host import chip

_CTRL_A, _CTRL_B, _CTRL_C, _CTRL_D = 1, 2, 3, 4
_RAW_BANNER = "raw REPL; CTRL-B to exit\n>"
_RAW_PASTE = b"\x05A"
_PASTE_WINDOW = 4096

_execfile = builtins.execfile
_stdin = waiting.Descriptor(0)
_waiter = waiting.new_waiter()
_waiter.register(_stdin, 1)
_input: Any = open(0, "rb")  # noqa: SIM115
_byte = bytearray(1)
_write = sys.stdout.write


def run(source: Any, name: str = "<stdin>", mode: str = "exec") -> str:
    """Run user code, or else the named file, with Ctrl-C armed. Returns its traceback, if any."""
    try:
        try:
            chip.interrupt_char, chip.in_user_code = _CTRL_C, 1
            waiting.raise_if_interrupted()
            names = sys.modules["__main__"].__dict__
            if source is None:
                _execfile(name, names)
            else:
                exec(compile(source, name, mode), names)
        finally:
            chip.in_user_code = chip.binary_output = 0
            chip.interrupt_char = -1
            chip.interrupt_pending = 0
    except SystemExit:
        soft_reset()
    except BaseException as error:
        return system.traceback(error)
    return ""


def soft_reset() -> None:
    print("MPY: soft reboot")
    host.restart(layout.SOFT_RESET)


def serve() -> None:
    chip.interrupt_char = -1
    host.tell(layout.AT_REPL)
    while True:
        try:
            _raw() if chip.raw_repl else _friendly()
            chip.raw_repl ^= 1
        except KeyboardInterrupt:
            pass  # One that was meant for code which has just ended.


def _read() -> int:
    _stdin.events = 0
    while not _stdin.events:
        waiting.wait(_waiter, waiting.FOREVER)
    if not _input.readinto(_byte):
        host.restart(layout.PWRON_RESET)  # The host is gone.
    return _byte[0]


def _raw() -> None:
    _write(_RAW_BANNER)
    code = bytearray()
    while (byte := _read()) != _CTRL_B:
        if byte > _CTRL_D or not byte:
            code.append(byte)
            continue
        if byte == _CTRL_A and code == _RAW_PASTE:
            _run_raw(_read_paste())
        elif byte == _CTRL_A:
            _write(_RAW_BANNER)
        elif byte == _CTRL_D and code:
            _write("OK")
            _run_raw(code)
        elif byte == _CTRL_D:
            print("OK")
            soft_reset()
        code = bytearray()
    print()


def _read_paste() -> bytearray:
    _write("R\x01%c%c" % (_PASTE_WINDOW & 0xFF, _PASTE_WINDOW >> 8))
    code = bytearray()
    while (byte := _read()) not in (_CTRL_C, _CTRL_D):
        code.append(byte)
        if len(code) % _PASTE_WINDOW == 0:
            _write("\x01")
    _write("\x04")
    return code if byte == _CTRL_D else bytearray(b"raise KeyboardInterrupt")


def _run_raw(code: bytearray) -> None:
    _write("\x04%s\x04>" % run(bytes(code)))


def _friendly() -> None:
    about: Any = sys.modules["os"].uname()
    print("MicroPython %s; %s" % (about.version, about.machine))
    print('Type "help()" for more information.')
    while (source := _read_line(">>> ")) is not None:
        if source.rstrip().endswith(b":"):
            while more := _read_line("... "):
                source += b"\n" + more
        if source:
            _write(run(source + b"\n", mode="single"))


def _read_line(prompt: str) -> "bytes | None":
    """None asks for the raw REPL."""
    _write(prompt)
    line = bytearray()
    while (byte := _read()) not in (ord("\r"), _CTRL_A, _CTRL_B, _CTRL_C):
        if byte == _CTRL_D and not line:
            print()
            soft_reset()
        elif byte in (8, 127) and line:
            line = line[:-1]
            _write("\b \b")
        elif byte >= 32 and byte != 127:
            line.append(byte)
            sys.stdout.write(_byte)  # type: ignore[call-overload]
    print()
    if byte == _CTRL_A:
        return None
    return bytes(line) if byte == ord("\r") else b""
