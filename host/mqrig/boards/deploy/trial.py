"""A version on trial by cable, where the host judges. A test run is a trial that never passes.

The new launcher becomes /main.py at once, so a trial passes with no further word. The way back
waits on the board, where any later command on any computer finds it.
"""

import logging

from mqrig.boards import ports
from mqrig.boards.deploy import plan
from mqrig.boards.deploy.backup import save_backup
from mqrig.boards.deploy.cable import Cable
from mqrig.boards.deploy.files import BoardFiles
from mqrig.boards.deploy.plan import OWN, RECORD, TRIAL, FilePlan
from mqrig.project.app import BOOT
from mqrig.project.bundle import HOME, LAUNCHER, ON_LOAN, OURS, RIG_DATA_DIR, SPARE, Bundle
from mqrig.util.text import counted

log = logging.getLogger(__name__)

_STAMP_LIFE_S = 24 * 3600


def take_stock(cable: Cable) -> BoardFiles:
    """After ending any trial that is open: whoever has the cable decides what runs."""
    board = BoardFiles(cable)
    plan.check_formats(board)
    board.remove(board.tree(TRIAL, RECORD))
    if _has_loan(board):
        log.warning("%s: restoring the board's own app, which a test run set aside", board.name)
        roll_back(cable, ON_LOAN)
        board = BoardFiles(cable)
    ports.state_file(board.name, "loan").unlink(missing_ok=True)
    return board


def begin(board: BoardFiles, bundle: Bundle, mac: str) -> FilePlan:
    """The board stays halted. It keeps the old app until the new one is whole."""
    change = FilePlan(board, bundle, _STAMP_LIFE_S)
    if change.sent:
        size_kb = sum(change.sent.values()) / 1000
        log.info("%s: copying %s (%.1f kB)", board.name, counted(len(change.sent), "file"), size_kb)
    if change.switches and not bundle.loan:
        _save_what_it_replaces(change, mac)
    change.build()
    if change.switches:
        is_lent = board.launcher.startswith(ON_LOAN)
        if bundle.loan and not is_lent:
            board.ask("set_memory_aside")
        board.put(TRIAL, change.launcher)
        board.ask("begin", [] if is_lent else [LAUNCHER, *[BOOT] * bundle.replaces_boot])
    return change


def roll_back(cable: Cable, mark: bytes = OURS) -> None:
    """To what ran before the trial. A main.py that lacks `mark` is newer, and stays."""
    board = BoardFiles(cable)
    if mark == ON_LOAN:
        board.ask("put_memory_back" if board.launcher.startswith(mark) else "forget_last_run")
    elif b"mqstart" not in board.read(OWN + LAUNCHER):  # Otherwise that sees to the data files.
        board.ask("unplace", board.folder("library"))
    if mark == OURS or _has_loan(board):
        board.ask("roll_back", board.launcher.startswith(mark))
    board = BoardFiles(cable)
    board.remove(plan.leftovers(board) | board.tree(RIG_DATA_DIR))
    if board.entries(HOME).keys() <= {SPARE}:
        board.remove(board.tree(HOME))


def _has_loan(board: BoardFiles) -> bool:
    return board.launcher.startswith(ON_LOAN) or RIG_DATA_DIR in board.entries("")


def _save_what_it_replaces(change: FilePlan, mac: str) -> None:
    """On the host, so the board needs its own copies only until the next deploy."""
    board, placed = change.board, change.placed
    own = [
        name
        for name, version in change.bundle.data.items()
        if version != placed.get(name) and board.size(name)
        if board.digest(name) not in (version, placed.get(name))
    ]
    own += [LAUNCHER] * bool(board.launcher and not board.launcher.startswith(OURS))
    own += [BOOT] * change.drops_boot
    aside = board.tree(*plan.replaced(board)) if plan.is_settled(board) else {}
    own += [path for path, size in aside.items() if size]  # An update over MQTT saves nothing.
    if own:
        save_backup(board.name, mac, {name: board.fetch(name) for name in own})
    board.remove(aside)
