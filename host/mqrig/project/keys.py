"""The project's `update.key`, and the key of each node, which follows from it."""

import logging
import re
import secrets
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mqrig.errors import UsageError
from mqrig.project.starter import ignore_secrets
from mqrig.util.files import create, read_bytes
from mqrig.util.text import without_mark

log = logging.getLogger(__name__)

FILE = "update.key"
_KEY_BYTES = 32


def key_file(config: Path | None) -> Path:
    return (config.parent if config else Path()) / FILE


def read_key(path: Path) -> bytes:
    remedy = (
        "copy it from the computer that flashed the nodes, or deploy to each by cable, which makes"
        " a new one"
    )
    text = without_mark(read_bytes(path, 2**16, remedy)).decode(errors="replace")
    if re.match(r"\s*format\b", text):
        raise UsageError(f"{path} is from a newer mqrig; upgrade to use it")
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digits := "".join(text.split())):
        raise UsageError(f"{path} is damaged: a key is 64 hex digits; restore it from a copy")
    return bytes.fromhex(digits)


def ensure_key(path: Path) -> bytes:
    if not path.exists():
        ignore_secrets(path.with_name(".gitignore"))
        if create(path, secrets.token_hex(_KEY_BYTES) + "\n", private=True):
            log.info("Made %s, which `mqrig update` needs; keep a copy somewhere safe", path)
    return read_key(path)


def rehearsal_mac(mac: str) -> str:
    """For a virtual board that plays a listed one, and must not have its key."""
    return "06" + mac[2:]


def names_for(mac: str) -> set[str]:
    """All that this board may answer with. A C5 or C6 may have its key from its `unique_id`."""
    return {mac, rehearsal_mac(mac), *(mac[:6] + filler + mac[6:8] for filler in ("fffe", "feff"))}


def node_key(project_key: bytes, node_id: str, mac: str) -> bytes:
    """It tells nothing of the project's key, or of another board's."""
    purpose = f"mqrig update 1 {node_id} {mac}".encode()
    return HKDF(SHA256(), _KEY_BYTES, salt=None, info=purpose).derive(project_key)
