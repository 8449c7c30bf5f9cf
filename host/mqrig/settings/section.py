"""What all sections of `node.toml` share."""

import os
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mqrig.util.text import printable

PASSWORD_VARIABLES = {
    "wifi": "MQRIG_WIFI_PASSWORD",
    "broker": "MQRIG_BROKER_PASSWORD",
    "kafka": "MQRIG_KAFKA_PASSWORD",
}
MAX_FALLBACKS = 4


def _existing_file(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, str | Path):
        raise ValueError("must be a file name in double quotes")
    if len(str(value)) > 1024 or "-----" in str(value):  # It may be a private key: do not quote it.
        raise ValueError("must be the name of a file, not its content; save that to a file")
    path = Path((info.context or {}).get("folder", ""), os.path.expanduser(value))
    if not os.path.isfile(path):
        where = "paths are relative to the settings file"
        if not str(value).isprintable():  # "C:\temp" holds a tab.
            where = "put a path with backslashes in 'single' quotes"
        raise ValueError(f"there is no file {printable(str(path))}; {where}")
    return path.absolute()


def check_fields(template: str, fields: set[str]) -> None:
    """A placeholder that is not filled in would go out as it stands, the same from every board."""
    known = [f"{{{each}}}" for each in sorted(fields)]
    if set(re.sub("|".join(known), "", template)) & set("{}"):
        raise ValueError(f"only {', '.join(known)} can be filled in")
    if other := re.search(r"<(id|prefix|name|user)>", template):
        raise ValueError(f"write {{{other[1]}}} in place of {other[0]}")


ExistingFile = Annotated[Path, BeforeValidator(_existing_file)]
ONE_OR_SEVERAL = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, hide_input_in_errors=True)

    @field_validator("*")
    @classmethod
    def _no_escape_slipped_in(cls, value: object) -> object:
        text = value.get_secret_value() if isinstance(value, SecretStr) else value
        if isinstance(text, str) and re.search(r"[\0-\x1f]", text):
            raise ValueError(
                "it holds a tab, line end or other control character, which is what a backslash"
                " makes in double quotes; put it in 'single' ones"
            )
        return value


class Credentials(Section):
    username: str | None = None
    password: SecretStr | None = None
    cert: ExistingFile | None = None
    key: ExistingFile | None = None

    @model_validator(mode="after")
    def _cert_has_its_key(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("cert and key go together; give both or neither")
        return self
