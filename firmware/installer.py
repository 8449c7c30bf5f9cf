"""The board's half of a deploy. The host sends it as text, after mqnode/services/files.py."""

import binascii
import io
import json
import os
import sys
import time

import deflate
import machine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.services.files import Files, mode

BOOT, MAIN = "boot.py", "main.py"
OWN = "mqrig/own-"  # The way back: the boot.py and main.py from before the trial.
TRIAL, INCOMING = "mqrig/trial.py", "mqrig/incoming"
BLOCK = 4096
TIMED = ("clock", "slept_well", "awake_used", "log_level")  # Of what mqnode keeps in RTC memory.
HANDED_OVER = "mqnode-data/rtc.json"  # In its place, where the app uses RTC memory itself.
MOVES = """import os
for source, target in %r:
    try:
        os.rename(source, target) if source else os.remove(target)
    except OSError:
        pass
"""
files = Files()
files.most_names = 100
os.chdir("/")


def ask(step: str, *arguments: object) -> None:
    try:
        answer = (globals().get("do_" + step) or getattr(files, "do_" + step))(*arguments)
        say(binascii.b2a_base64(answer).decode() if isinstance(answer, bytes) else answer)
    except Exception as error:
        say({"error": repr(error)})


def say(answer: object) -> None:
    """Also a sign of life. If the host goes away, the watchdog starts the app again."""
    machine.WDT(timeout=60_000).feed()
    print("\n@mqrig", json.dumps(answer))


def append(path: str, offset: int, data: bytes) -> None:
    with open(path, "ab" if offset else "wb") as file:
        file.write(data)


def image_header() -> str:
    try:
        from esp32 import Partition
    except ImportError:
        return ""
    header = bytearray(208)  # It ends with the hash of the build.
    Partition(Partition.RUNNING).readblocks(0, header)  # type: ignore[arg-type]
    return header.hex()


def do_survey() -> object:
    """A C5's or C6's `unique_id` is the start of a longer number, which a whole batch can share."""
    mac = machine.unique_id()
    if mac[3:5] in (b"\xff\xfe", b"\xfe\xff"):
        mac = __import__("network").WLAN().config("mac")
    folders = [top for top in os.listdir() if mode(top) & 0x4000]
    tops = [top for top in folders if top not in ("mqrig", "mqnode-data")]
    return {
        "mac": mac.hex(),
        "unique_id": machine.unique_id().hex(),
        "version": sys.version,
        "machine": getattr(sys.implementation, "_machine", sys.platform),
        "build": getattr(sys.implementation, "_build", ""),
        "image_header": image_header(),
        "mounts": [top for top in tops if os.statvfs("/" + top)[:3] != os.statvfs("/")[:3]],
    }


def do_write(path: str, offset: int, text: bytes) -> None:
    if not mode("mqrig"):
        os.mkdir("mqrig")
    packed = io.BytesIO(binascii.a2b_base64(text))
    append(path, offset, deflate.DeflateIO(packed, deflate.ZLIB).read())


def switch(main: str, boot: "str | None") -> None:
    """Make these files main.py and boot.py in one step. "" is for none; None leaves boot.py."""
    moves = MOVES % ([(main, MAIN)] + ([] if boot is None else [(boot, BOOT)]))
    if boot is not None:  # Two files take two renames, so a boot.py goes first that would do both.
        append(INCOMING, 0, (moves + "import machine\nmachine.reset()\n").encode())
        os.rename(INCOMING, BOOT)
    exec(moves, {})


def do_begin(sets_aside: "list[str]") -> None:
    """From the next boot on, the trial's launcher runs."""
    for name in filter(mode, sets_aside):
        for offset in range(0, os.stat(name)[6] + 1, BLOCK):
            files.do_copy(name, INCOMING, offset)
            say(None)
        os.rename(INCOMING, OWN + name)
    switch(TRIAL, "" if BOOT in sets_aside and mode(BOOT) else None)


def do_roll_back(with_main: bool) -> None:
    """A boot.py that has been written since stays."""
    boot = OWN + BOOT if mode(OWN + BOOT) and not mode(BOOT) else None
    if with_main:
        switch(OWN + MAIN if mode(OWN + MAIN) else "", boot)
    elif boot:
        os.rename(boot, BOOT)


def do_unplace(library: str) -> None:
    sys.path.append(library)
    __import__("mqplace").place("")


def do_forget_last_run() -> None:
    """RTC memory outlives a reset, and holds the node's clock and its last crash."""
    machine.RTC().memory(b"")


def without_times(memory: bytes) -> bytes:
    """mqnode's: a test run sets the clock, and is no planned sleep."""
    if not memory.startswith(b"mqnode1{"):
        return memory
    values = json.loads(memory[7:])
    kept = {key: values[key] for key in values if not (key in TIMED or key[:6] == "relay ")}
    return memory[:7] + json.dumps(kept).encode()


def do_set_memory_aside() -> None:
    text = files.do_read(HANDED_OVER, 0, BLOCK) if mode(HANDED_OVER) else b""
    if text.startswith(b'"mqnode1{'):
        append(INCOMING, 0, json.dumps(without_times(json.loads(text).encode()).decode()).encode())
        os.rename(INCOMING, HANDED_OVER)
    append(OWN + "rtc", 0, without_times(machine.RTC().memory()))
    do_forget_last_run()


def do_put_memory_back() -> None:
    machine.RTC().memory(files.do_read(OWN + "rtc", 0, BLOCK) if mode(OWN + "rtc") else b"")


def do_join(ssid: str, password: str, timeout_s: int, txpower_dbm: "float | None") -> object:
    import network

    wlan = network.WLAN(network.STA_IF)
    wlan.active(True)
    if txpower_dbm:
        wlan.config(txpower=txpower_dbm)
    wlan.disconnect()
    time.sleep_ms(200)
    wlan.config(reconnects=-1)  # mqnode turns the driver's retries off.
    wlan.connect(ssid, password)
    for _ in range(timeout_s * 10):
        time.sleep_ms(100)
        say(None)
        if wlan.isconnected():
            return [wlan.status(), wlan.ifconfig()[:2]]
    return [wlan.status(), None]
