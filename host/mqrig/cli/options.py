"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Config = Annotated[
    Path | None, Option("--config", metavar="FILE", help="Settings (default: ./node.toml).")
]
App = Annotated[
    Path | None,
    Option("--app", metavar="PATH", help="Your app: a file, or a folder with a main.py."),
]
Port = Annotated[
    str | None, Option("--port", metavar="PORT", help="A serial device or any pyserial URL.")
]
BrokerUrl = Annotated[
    str | None,
    Option("--broker", metavar="URL", help="mqtt://host:port or mqtts://user@host:port."),
]
