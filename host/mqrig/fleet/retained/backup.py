"""The file that `clear` saves and `restore` reads."""

import base64
import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import to_json

from mqrig.errors import UsageError
from mqrig.fleet.retained.listing import Listing
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.filters import check_filter, has_wildcard
from mqrig.util import paths
from mqrig.util.files import read_bytes, write_text
from mqrig.util.text import excerpt

FORMAT = 2
MAX_FILE_BYTES = 512 * 1024 * 1024


def _topic(topic: str) -> str:
    if has_wildcard(topic):
        raise ValueError("a topic has no + or #")
    check_filter(topic)
    return topic


def _decoded(value: object) -> object:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


_Base64 = Annotated[bytes, BeforeValidator(_decoded)]


class _Saved(BaseModel):
    topic: Annotated[str, AfterValidator(_topic)]
    payload: _Base64 = Field(alias="payload_base64", min_length=1)  # An empty one would delete.
    properties: _Base64 = Field(b"", alias="properties_base64")
    """As MQTT 5 packs them, without their length. Format 1 has none."""


class _Backup(BaseModel):
    format: int = Field(le=FORMAT)
    broker: str
    filter: str
    saved: datetime
    messages: list[_Saved]


def save(path: Path, address: BrokerAddress, listing: Listing) -> None:
    """On the disk, whole, and for its owner's eyes only, when this returns."""
    messages = []
    for topic, payload in listing.stored.items():
        try:
            _topic(topic)
        except (ValueError, UsageError) as error:
            raise UsageError(f"{excerpt(topic, 200)} could not be restored: {error}") from None
        messages.append({"topic": topic, "payload_base64": base64.b64encode(payload).decode()})
        if packed := listing.properties.get(topic):
            messages[-1]["properties_base64"] = base64.b64encode(packed).decode()
    about = {"format": FORMAT, "broker": str(address), "filter": listing.topic_filter}
    content = to_json(about | {"saved": datetime.now(UTC), "messages": messages}, indent=1)
    if len(content) >= MAX_FILE_BYTES:
        raise UsageError(f"the backup would be over {MAX_FILE_BYTES >> 20} MB; clear in parts")
    write_text(path, content.decode(), private=True)


def load(path: Path) -> tuple[str, Listing]:
    """The broker's URL, and what it retained."""
    content = read_bytes(path, MAX_FILE_BYTES, "give a backup from `mqrig retained clear`")
    try:
        backup = _Backup.model_validate(json.loads(content))
    except ValidationError as error:
        if (first := error.errors()[0])["type"] == "less_than_equal":
            raise UsageError(f"{path}: a newer mqrig wrote it; upgrade to restore it") from None
        where = ".".join(map(str, first["loc"])) or "format"
        raise UsageError(
            f"{path}: not a whole backup from `mqrig retained clear` (see its `{where}`)"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not a whole backup, since it is not JSON: {error}") from None
    stored = {each.topic: each.payload for each in backup.messages}
    packed = {each.topic: each.properties for each in backup.messages if each.properties}
    return backup.broker, Listing(backup.filter, stored, properties=packed)


def new_backup_path(chosen: Path | None) -> Path:
    if chosen is None:
        return paths.data_dir() / f"retained-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.json"
    if os.path.lexists(chosen):
        raise UsageError(f"{chosen} exists, and may be an earlier backup; choose another --backup")
    return chosen
