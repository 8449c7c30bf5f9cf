"""What a node must not take. Each case gets a clear refusal, and changes nothing."""

import secrets
import subprocess

import pytest
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mqrig.boards.deploy.job import plan_job
from mqrig.errors import CheckFailed, UsageError
from mqrig.fleet.update import seal
from mqrig.fleet.update.channel import NodeAtBroker
from mqrig.project.app import read_app
from mqrig.project.keys import ensure_key, node_key, read_key
from mqrig.util import paths, programs
from support.updating import runs, said, stored
from support.virtual import until

# RFC 7518, appendix B.1
KEY, IV = bytes(range(32)), bytes.fromhex("1af38c2dc2b96ffdd86694092341bc04")
HEADER = b"The second principle of Auguste Kerckhoffs"
PLAIN = (
    b"A cipher system must not be required to be secret, and it must be able to fall into the"
    b" hands of the enemy without inconvenience"
)
TAG = bytes.fromhex("652c3fa36b0a7c5b3219fab3a30bc1c4")


def flipped(message, at):
    return message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :]


def test_both_sides_seal_as_the_standard_says_and_notice_any_changed_byte(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", lambda _: IV)
    message, start = seal.wrap(KEY, HEADER, PLAIN), len(HEADER)
    assert message.endswith(TAG)
    assert not any(seal.unwrap(KEY, flipped(message, at), start) for at in range(len(message)))
    script = f"""
import sys
sys.path.insert(0, {str(paths.FIRMWARE / "mqnode/services")!r})
sys.modules["mqnode"] = sys.modules["mqnode.base"] = __import__("micropython")  # For `const`.
import seal
own, m = seal.Seal({KEY!r}), {message!r}
assert own.unwrap(m, {start}) == {PLAIN!r}
for at in range(len(m)):
    assert own.unwrap(m[:at] + bytes([m[at] ^ 1]) + m[at + 1:], {start}) is None
    assert own.unwrap(m[:at], {start}) is None
print(own.wrap(b"h", b"answer").hex())
"""
    answer = subprocess.check_output([*programs.micropython(), "-c", script], text=True)
    assert seal.unwrap(KEY, bytes.fromhex(answer), 1) == b"answer"


def refusal(site, board):
    before = stored(board)
    outcome = site.update()["a"]
    assert isinstance(outcome.error, CheckFailed)
    assert (stored(board), runs(board)) == (before, ["1 1 1 1"])
    return outcome.text


def test_a_changed_byte(site, monkeypatch):
    board, send = site.node(), NodeAtBroker.send

    def damage(place, request):  # Only a piece of a file is this long.
        send(place, flipped(request, 200) if len(request) > 250 else request)

    site.write(2, padding=2000)
    (site.folder / "app/data.txt").write_text("2" * 500)
    monkeypatch.setattr(NodeAtBroker, "send", damage)
    assert "a request was changed, or sealed with another key" in refusal(site, board)


def test_a_wrong_key(site):
    board = site.node()
    site.write(2)
    site.key = bytes(32)
    assert "its key does not follow from this update.key" in refusal(site, board)


def test_a_node_without_a_key(site):
    board = site.node(keyed=False)
    site.write(2)
    assert "it has no update key" in refusal(site, board)


def test_another_board_under_a_pinned_id(site):
    board = site.node()
    site.write(2, more='devices.a.mac = "24:6f:28:00:00:01"')
    assert "answers to this id, and not 246f28000001" in refusal(site, board)


def test_a_full_flash_without_a_reserve(site):
    board = site.node()
    site.write(2)
    (board.flash / "mqrig/spare/reserve").unlink()
    board.set_flash_full(True)
    assert "flash has 0 kB free" in refusal(site, board)


def test_a_flash_that_fills_meanwhile(site, monkeypatch):
    board, send = site.node(), NodeAtBroker.send
    site.write(2, padding=20_000)

    def fill(place, request):
        if len(request) > 1000:
            board.set_flash_full(True)
        send(place, request)

    monkeypatch.setattr(NodeAtBroker, "send", fill)
    assert "flash is full" in refusal(site, board)


def test_an_oversized_update(site):
    board = site.node(flash_bytes=400_000)
    site.write(2, padding=400_000)
    assert "kB beside the old; make the app smaller" in refusal(site, board)


def test_a_replay_and_another_nodes_update(site):
    boards = {"a": site.node("a"), "b": site.node("b")}
    recorded = site.client.subscribe("devices/a/update/in")
    site.write(2)
    site.update("a")
    requests = [each.payload for each in recorded.drain() if each.payload.startswith(b"r")]
    site.write(3)
    site.update("a")
    assert len(requests) > 20
    for name, reason in (("a", b"replayed or late"), ("b", b"sealed with another key")):
        before, starts = stored(boards[name]), runs(boards[name])
        answers = site.client.subscribe(f"devices/{name}/update/out")
        for request in requests:
            site.client.send(f"devices/{name}/update/in", request)
            answer = answers.wait().payload
            assert (answer[:1], answer.endswith(reason)) == (b"!", True)
        assert (stored(boards[name]), runs(boards[name])) == (before, starts)


def test_a_request_is_good_once_within_its_own_session_too(site, monkeypatch):
    board, send = site.node(), NodeAtBroker.send
    answers = site.client.subscribe("devices/a/update/out")
    site.write(2, padding=3000)
    monkeypatch.setattr(
        NodeAtBroker, "send", lambda place, request: [send(place, request) for _ in "12"]
    )
    assert not site.update()["a"].error
    assert sum(each.payload.endswith(b"replayed or late") for each in answers.drain()) > 20
    assert runs(board)[-1] == "2 2 2 2"


def test_the_key_is_made_once_and_each_board_gets_its_own(tmp_path):
    path = tmp_path / "update.key"
    key = ensure_key(path)
    assert (ensure_key(path), path.stat().st_mode & 0o077) == (key, 0)
    assert "*.key" in (tmp_path / ".gitignore").read_text().split()
    keys = {node_key(key, name, mac) for name in "ab" for mac in ("01", "02")}
    assert len(keys | {key}) == 5
    path.write_bytes(b"\xef\xbb\xbf" + key.hex().encode() + b"\r\n")
    assert read_key(path) == key
    for text, cause in ((key.hex()[:-2], "is damaged"), (f"format 2\n{key.hex()}", "newer mqrig")):
        path.write_text(text)
        with pytest.raises(UsageError, match=cause):
            ensure_key(path)
        assert path.read_text() == text


def test_a_node_of_a_later_protocol_is_refused_untouched(site, monkeypatch):
    def later_key(key, node_id, mac):
        return HKDF(SHA256(), 32, None, f"mqrig update 2 {node_id} {mac}".encode()).derive(key)

    monkeypatch.setattr("support.updating.node_key", later_key)
    monkeypatch.setattr("mqrig.fleet.update.channel.DOUBT_S", 0)
    board = site.node()
    site.write(2)
    assert "or it is from a newer mqrig" in refusal(site, board)


@pytest.mark.parametrize("encoding", ["ascii", "utf-16"])
def test_no_copy_of_the_projects_key_goes_to_a_board(site, encoding):
    app = site.folder / "app"
    site.write(1, 'FILES = ["update.key.txt", "backup.txt"]')
    (app / "update.key.txt").write_text(site.key.hex(), encoding=encoding)
    assert "update.key.txt" not in read_app(app).files
    (app / "update.key.txt").rename(app / "backup.txt")
    with pytest.raises(UsageError, match=r"backup\.txt holds a copy of update\.key"):
        site.update()
    with pytest.raises(UsageError, match=r"backup\.txt holds a copy of update\.key"):
        plan_job(site.settings, app, ["socket://127.0.0.1:1"], key=lambda: site.key)


def test_no_nonce_comes_again_even_if_the_chip_gives_the_same_random_numbers(site):
    stuck = "import os, sys\nclass Stuck:\n    urandom = bytes\n"
    stuck += (
        "    def __getattr__(self, name): return getattr(os, name)\nsys.modules['os'] = Stuck()"
    )
    site.write(1, code=f"exec({stuck!r})")
    board = site.node()
    recorded = site.client.subscribe("devices/a/update/in")
    site.write(2, code=f"exec({stuck!r})")
    assert not site.update()["a"].error
    first = next(each.payload for each in recorded.drain() if each.payload.startswith(b"r"))
    board.cut_power()
    board.restore_power()
    until(lambda: len(said(board, "online as")) == 3)
    answers = site.client.subscribe("devices/a/update/out")
    site.client.send("devices/a/update/in", first)
    assert answers.wait().payload.endswith(b"replayed or late")
