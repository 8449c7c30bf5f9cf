"""The plugin's options: from the command line, else the environment, else pytest's settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from mqrig.util.paths import settings_file

_OPTIONS = {
    "port": ("PORT", "a serial device or any pyserial URL; default: the virtual board"),
    "app": ("PATH", "a file, or a folder with a boot.py or main.py; default: this project"),
    "config": ("FILE", "settings; default: the app's node.toml, else ./node.toml"),
    "broker": ("URL", "a broker's URL, or rabbitmq; default: a private Mosquitto"),
    "prefix": ("TOPIC", "the topic prefix; default on your own broker: a unique one"),
}
_DEFAULT_FILES = {"app": ("main.py", "boot.py"), "config": ("node.toml",)}


@dataclass(frozen=True)
class Options:
    port: str | None
    app: Path | None
    config: Path | None
    broker: str | None = field(repr=False)
    prefix: str | None
    workers: int


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("mqrig", "MQTT devices (mqrig)")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--mqrig-{name}", metavar=metavar, help=f"{text} [MQRIG_{name.upper()}]")
    for name in _DEFAULT_FILES:
        parser.addini(f"mqrig_{name}", f"as --mqrig-{name}, relative to this file")


def read(config: pytest.Config) -> Options:
    app = _chosen_file(config, "app")
    settings = settings_file(_chosen_file(config, "config"), app)
    return Options(
        port=_given(config, "port"),
        app=app or _default_file(config, "app"),
        config=settings or _default_file(config, "config"),
        broker=_given(config, "broker"),
        prefix=_given(config, "prefix"),
        workers=getattr(config, "workerinput", {}).get("workercount", 0),
    )


def with_equals_signs(arguments: Iterable[str]) -> list[str]:
    """Joins each of our options to a value that pytest could take for a test's path."""
    ours = [f"--mqrig-{name}" for name in _OPTIONS]
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in ours and os.path.exists(argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def _given(config: pytest.Config, name: str) -> str | None:
    return config.getoption(f"mqrig_{name}") or os.environ.get(f"MQRIG_{name.upper()}") or None


def _chosen_file(config: pytest.Config, name: str) -> Path | None:
    here = config.invocation_params.dir
    if given := _given(config, name):
        return here / Path(given).expanduser()
    if in_settings := config.getini(f"mqrig_{name}"):
        return (config.inipath.parent if config.inipath else here) / str(in_settings)
    return None


def _default_file(config: pytest.Config, name: str) -> Path | None:
    here = config.invocation_params.dir
    candidates = (top / file for top in (here, config.rootpath) for file in _DEFAULT_FILES[name])
    found = next((path for path in candidates if path.is_file()), None)
    return found.parent if found and name == "app" else found
