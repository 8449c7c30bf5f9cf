"""What `flash` and `deploy` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from typer import Exit

from mqrig.boards.deploy.batch import distinct, for_several, run_jobs
from mqrig.boards.deploy.cable import Cable
from mqrig.boards.deploy.identity import Login
from mqrig.boards.deploy.job import Job, Record, plan_job, run_job
from mqrig.boards.deploy.ledger import DEFAULT_CSV, Ledger
from mqrig.boards.flash.firmware import Firmware
from mqrig.boards.ports import find_port, find_ports
from mqrig.cli.options import ProjectOptions
from mqrig.cli.output import say, show_error
from mqrig.errors import RigError, UsageError
from mqrig.project.folder import explain_miss, name_what_stays
from mqrig.project.keys import ensure_key, key_file
from mqrig.settings import load_settings

_NAMED = 4


@dataclass
class BoardOptions(ProjectOptions):
    port: Sequence[str] = ()
    every: bool = False
    csv: Path | None = None
    timeout: int = 60

    @property
    def is_batch(self) -> bool:
        if self.every and self.port:
            raise UsageError("give --port or --all, not both")
        return self.every or len(distinct(self.port)) > 1

    @property
    def only_port(self) -> str:
        return find_port(self.port[0] if self.port else None)


def provision(
    boards: BoardOptions,
    firmware: Firmware | None = None,
    replace_login: bool = False,
    cable: Cable | None = None,
) -> None:
    """`cable` is for a single board."""
    settings, login = load_settings(boards.config), Login.IF_GIVEN
    if boards.is_batch:
        settings, login = for_several(settings), Login.NEVER
    login = Login.ALWAYS if replace_login else login
    key = partial(ensure_key, key_file(boards.config))
    job = plan_job(settings, boards.app, list(boards.port), firmware, boards.timeout, login, key)
    name_what_stays(job.bundle.app.left_out, job.bundle.app.files)
    if boards.is_batch:
        _run_several(job, distinct(boards.port or find_ports()), Ledger(boards.csv or DEFAULT_CSV))
    port, ledger = boards.only_port, boards.csv and Ledger(boards.csv)
    record = run_job(job, port, cable)
    if ledger:
        ledger.add(record)
    if record.error:
        raise type(record.error)(_failure(job, record))
    _show(record)


def _run_several(job: Job, ports: list[str], ledger: Ledger) -> NoReturn:
    codes = []
    for record in run_jobs(job, ports):
        ledger.add(record)
        if record.error:
            show_error(RigError(f"{record.port} failed: {_failure(job, record)}"))
            codes.append(record.error.exit_code)
        else:
            _show(record)
    say(f"{len(ports) - len(codes)} of {len(ports)} boards done; the record is {ledger.path}")
    raise Exit(max(codes, default=0))


def _failure(job: Job, record: Record) -> str:
    return f"{record.error}{explain_miss(str(record.error), job.bundle.app.left_out)}"


def _show(record: Record) -> None:
    names = record.files_sent
    files = f"copied {', '.join(names) if len(names) <= _NAMED else f'{len(names)} files'}"
    say(f"{record.port}: {files if names else 'no file to copy'}; {record.outcome}", "green")
