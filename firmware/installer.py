"""The board's half of a deploy. The host sends this through mpremote; it is never stored."""

import binascii
import hashlib
import json
import os
import sys
import time

import machine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

HOME = "mqrig"
MAIN = "main.py"
OWN_MAIN = "mqrig/own-main.py"
INCOMING = "mqrig/incoming"
TEST_DATA = "mqnode-test-data"


def say(answer: object) -> None:
    """Also a sign of life. If the host goes away, the watchdog starts the app again."""
    machine.WDT(timeout=60_000).feed()
    print("\n@mqrig", json.dumps(answer))


def mode(path: str) -> int:
    try:
        return os.stat(path)[0]
    except OSError:
        return 0


def is_folder(path: str) -> bool:
    return bool(mode(path) & 0x4000)


def mounts() -> list[str]:
    root = os.statvfs("/")[:3]
    tops = ["/" + name for name in os.listdir("/")]
    return [top for top in tops if is_folder(top) and os.statvfs(top)[:3] != root]


def walk(path: str) -> "Iterator[str]":
    if not is_folder(path):
        yield path
    else:
        for name in os.listdir(path):
            yield from walk(path + "/" + name)


def pieces(path: str) -> "Iterator[bytes]":
    with open(path, "rb") as file:
        while piece := file.read(1024):
            yield piece
            if file.tell() % 32768 == 0:  # A large file outlasts the host's patience.
                say(None)


def digest(path: str) -> str:
    sha = hashlib.sha256()
    for piece in pieces(path):
        sha.update(piece)
    return binascii.hexlify(sha.digest()[:8]).decode()


def head(path: str) -> bytes:
    if not mode(path):
        return b""
    with open(path, "rb") as file:
        return bytes(file.read(1024))


def is_on_loan() -> bool:
    return head(MAIN).startswith(b"# Written by mqrig for a test run")


def folders() -> list[str]:
    names = os.listdir(HOME) if mode(HOME) else []
    return [HOME + "/" + n for n in names if n.split("-")[0] in ("app", "library", "settings")]


def in_use() -> list[str]:
    launchers = head(MAIN) + (head(OWN_MAIN) if is_on_loan() else b"")
    return [folder for folder in folders() if folder.encode() in launchers]


def image_header() -> str:
    try:
        from esp32 import Partition
    except ImportError:
        return ""
    header = bytearray(208)  # It ends with the hash of the build.
    Partition(Partition.RUNNING).readblocks(0, header)  # type: ignore[arg-type]
    return binascii.hexlify(bytes(header)).decode()


def survey() -> None:
    for top in folders() + ([MAIN] if mode(MAIN) else []):
        for path in walk(top):
            say([path, os.stat(path)[6], digest(path)])
    block, _, _, free = os.statvfs(".")[:4]
    say(
        {
            "mac": binascii.hexlify(machine.unique_id()).decode(),
            "release": sys.implementation.version[:3],
            "version": sys.version,
            "machine": getattr(sys.implementation, "_machine", sys.platform),
            "build": getattr(sys.implementation, "_build", ""),
            "image_header": image_header(),
            "mpy_version": getattr(sys.implementation, "_mpy", 0) & 0xFF,
            "mounts": mounts(),
            "block_bytes": block,
            "free_bytes": block * free,
            "in_use": in_use(),
            "on_loan": is_on_loan(),
            "foreign_main": bool(head(MAIN)) and not head(MAIN).startswith(b"# Written by mqrig"),
        }
    )


def dump(*names: str) -> None:
    if not names:
        os.chdir("/")  # boot.py may have gone elsewhere.
    others = mounts()
    for top in names or [name for name in os.listdir() if "/" + name not in others]:
        for path in walk(top):
            say([path, digest(path)])
            for piece in pieces(path):
                say(binascii.b2a_base64(piece).decode())


def make_parents(path: str) -> None:
    parts = path.split("/")
    for depth in range(1, len(parts)):
        if not mode("/".join(parts[:depth])):
            os.mkdir("/".join(parts[:depth]))


def receive(text: str, how: str) -> None:
    make_parents(INCOMING)
    with open(INCOMING, how) as file:
        file.write(binascii.a2b_base64(text))


def place(path: str, expected: str) -> None:
    if digest(INCOMING) != expected:
        raise OSError(path + " arrived damaged")
    make_parents(path)
    os.rename(INCOMING, path)


def copy(source: str, path: str) -> None:
    make_parents(INCOMING)
    with open(INCOMING, "wb") as file:
        for piece in pieces(source):
            file.write(piece)
    place(path, digest(source))
    say(None)


def remove(path: str) -> None:
    if is_folder(path):
        for name in os.listdir(path):
            remove(path + "/" + name)
        os.rmdir(path)
    elif mode(path):
        os.remove(path)
        say(None)


def prune(keep: list[str]) -> None:
    keep = keep + in_use()
    for folder in folders():
        if folder not in keep:
            remove(folder)


def forget_last_run() -> None:
    """RTC memory outlives a reset, and holds the node's clock and its last crash."""
    machine.RTC().memory(b"")


def lend() -> None:
    if not is_on_loan():
        forget_last_run()
        remove(OWN_MAIN)
        if mode(MAIN):
            copy(MAIN, OWN_MAIN)


def give_back() -> None:
    if is_on_loan():  # Otherwise main.py is the user's already, perhaps a newer one.
        forget_last_run()
        if mode(OWN_MAIN):
            os.rename(OWN_MAIN, MAIN)
        else:
            os.remove(MAIN)
    for path in (OWN_MAIN, INCOMING, TEST_DATA):
        remove(path)
    prune([])
    if mode(HOME) and not os.listdir(HOME):
        os.rmdir(HOME)


def join(ssid: str, password: str, timeout_s: int) -> None:
    import network

    wlan = network.WLAN(network.STA_IF)
    wlan.active(True)
    wlan.disconnect()
    time.sleep_ms(200)
    wlan.config(reconnects=-1)  # mqnode turns the driver's retries off.
    wlan.connect(ssid, password)
    for _ in range(timeout_s * 10):
        time.sleep_ms(100)
        say(None)
        if wlan.isconnected():
            break
    say([wlan.status(), wlan.ifconfig()[:2] if wlan.isconnected() else None])
