"""Several boards at once."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence

from mqrig.boards.deploy.checks import check_client_ids
from mqrig.boards.deploy.job import Job, Record, run_job
from mqrig.boards.ports import device_name
from mqrig.errors import RigError
from mqrig.settings import Settings
from mqrig.util.mailbox import Mailbox

log = logging.getLogger(__name__)


def distinct(ports: Sequence[str]) -> list[str]:
    """One name for each board."""
    return list({device_name(port): port for port in ports}.values())


def for_several(settings: Settings) -> Settings:
    """Without what would make two boards one."""
    check_client_ids(settings)
    if name := settings.id:
        log.warning("Boards cannot share the id %s, so each keeps its own or takes its MAC's", name)
    return settings.model_copy(update={"id": None})


def run_jobs(job: Job, ports: Sequence[str]) -> Iterator[Record]:
    """In parallel; each record comes as its board is done."""
    done = Mailbox[Record](len(ports))

    def work(port: str) -> None:
        record = Record(port, error=RigError("an unexpected error ended this board's job"))
        try:
            record = run_job(job, port)
        finally:
            done.put(record)

    for port in ports:
        # Daemons, so that Ctrl-C need not wait for them.
        threading.Thread(target=work, args=[port], daemon=True).start()
    unfinished = list(ports)
    try:
        while unfinished and (record := done.poll(math.inf)):
            unfinished.remove(record.port)
            yield record
    except KeyboardInterrupt:
        log.warning("Not finished, so run this again for: %s", ", ".join(unfinished))
        raise
