"""The `[kafka]` section, which only `mqrig ingest` and `mqrig fanin` read. No board gets it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mqrig.settings.section import Credentials, ExistingFile


class Kafka(Credentials):
    tls: bool | None = None
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    ca: ExistingFile | None = None
    session_s: Annotated[int, Field(ge=1, le=300)] = 10

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if (self.ca or self.cert) and not self.encrypted:
            raise ValueError("certificates are set but tls is false; leave that out")
        return self

    @property
    def encrypted(self) -> bool:
        """A login goes in the clear only if the file says so."""
        return bool(self.username or self.ca or self.cert) if self.tls is None else self.tls
