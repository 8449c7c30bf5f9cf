"""The rules that every command's line follows."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import is_dataclass
from inspect import Parameter
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, Option
from typer.core import TyperCommand

from mqrig.errors import UsageError, naming
from mqrig.util.files import check_writable
from mqrig.util.text import parse_duration

STDOUT = Path("-")
_NEVER_OUTPUT = (".py", ".toml", ".key", ".pem")


class Subcommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = self._with_json_file(args)
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple:
                names = " or ".join([*option.opts, *option.secondary_opts])
                raise UsageError(f"{names} is given {times} times; give it once")
        ctx.allow_extra_args = True  # Typer's own complaint would show a URL's password.
        if extra := super().parse_args(ctx, args):
            raise UsageError(f"unexpected argument {extra[0]}; see `{ctx.command_path} --help`")
        return []

    def _with_json_file(self, args: list[str]) -> list[str]:
        """Typer has no option whose value may be left out."""
        if "--json" not in args or not any("--json" in each.opts for each in self.params):
            return args
        takes_arguments = any(each.param_type_name == "argument" for each in self.params)

        def is_file(word: str) -> bool:
            if word.startswith("-"):
                return word == "-"
            return not takes_arguments or word.lower().endswith((".json", ".jsonl"))

        return [
            f"--json={STDOUT}" if word == "--json" and not is_file(following) else word
            for word, following in zip(args, [*args[1:], "--"], strict=True)
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer's plain help would drop the headings."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None)
                usual = f"{parameter.param_type_name.title()}s"
                sections.setdefault(heading or usual, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def with_options(command: Callable[..., None], texts: Mapping[str, Any]) -> Callable[..., None]:
    """`texts` has each parameter's entry in commands.toml, in the order of the help.

    A parameter that is a dataclass stands for those of its fields that have one, unless the
    command itself or an earlier dataclass takes that name.
    """
    own = inspect.signature(command).parameters.values()
    taken = {each.name: each for each in own if not is_dataclass(each.annotation)}
    groups = {each: _take_fields(each, texts, taken) for each in own if each.name not in taken}
    flat = sorted(taken.values(), key=lambda each: list(texts).index(each.name))
    written = [each.name for each in flat if texts[each.name].get("written")]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        _check_outputs(given, written)
        for group, fields in groups.items():
            values = {name: given.pop(name) for name in fields}
            given[group.name] = group.annotation(**values)
        command(**given)

    described = [_described(each, **texts[each.name]) for each in flat]
    vars(run)["__signature__"] = inspect.Signature(described)
    run.__annotations__ = {each.name: each.annotation for each in described}
    return run


def _take_fields(group: Parameter, texts: Container[str], taken: dict[str, Parameter]) -> list[str]:
    fields = inspect.signature(group.annotation).parameters.items()
    return [name for name, each in fields if name in texts and taken.setdefault(name, each) is each]


def _described(
    parameter: Parameter, usage: str, heading: str = "", written: bool = False, **facts: Any
) -> Parameter:
    kind, (name, _, value) = parameter.annotation, usage.partition(" ")
    if get_origin(kind) is Sequence:
        kind = GenericAlias(list, get_args(kind))
    if value == "TIME" and kind == float | None:
        facts["parser"] = functools.partial(_seconds, name)
    if name.startswith("--"):
        facts["help"] += " May be repeated." if get_origin(kind) is list else ""
        facts |= {"rich_help_panel": heading, "show_default": not heading}
        info = Option(name, metavar=value or None, **facts)
    else:
        info = Argument(metavar=usage, **facts)
    return parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=Annotated[kind, info])


def _seconds(option: str, text: str) -> float:
    if (seconds := parse_duration(text)) is None:
        raise UsageError(f"{option}: give a time such as 90s, 5m or 2h")
    return seconds


def _check_outputs(given: dict[str, Any], written: list[str]) -> None:
    files = {
        name: Path(value)
        for name, value in given.items()
        if (name, value) != ("json", STDOUT)
        and (isinstance(value, Path) or (name == "db" and value))
    }
    for name in filter(files.__contains__, written):
        if files[name] == STDOUT:
            raise UsageError(f"--{name} takes the name of a file, not -")
        if files[name].suffix in _NEVER_OUTPUT:
            raise UsageError(f"--{name}: {files[name]} is named like source, settings or a key")
        with naming(f"--{name}"):
            check_writable(files[name])
        for other, file in files.items():
            if other != name and file.resolve() == files[name].resolve():
                raise UsageError(f"{file}: --{name} would overwrite the file of --{other}")
