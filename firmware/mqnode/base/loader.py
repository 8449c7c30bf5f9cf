"""Code that is loaded when its job comes up, and let go when nobody holds that job.

    hold("flash", self)
    from mqnode.journal.disk import Disk
    ...
    release("flash", self)

A module that is loaded on demand and is not listed here stays. One that is listed and has no holder
goes at the next `release`.
"""

import sys

# By job, its modules. Those with a `_` are the linked build's pages of seldom-used functions.
_JOBS = """
once: settings, heap, trace, build, entities, explain, _once, _setup, _state, _trouble, _end,
connect: connect, resume, join, diagnose, fallback, tls, lookup, eras, _connect, _resume, _state,
time: sntp, lookup, _state, _time,
flash: disk, records, eras, _flash, _rate,
pace: pace, _rate,
parking: parking,
update: update, files, seal,"""
_holds: set[tuple[str, int]] = set()


def hold(job: str, holder: object) -> None:
    _holds.add((job, id(holder)))


def release(job: str = "", holder: object = None) -> None:
    """Ends a hold, and unloads all that no hold needs."""
    _holds.discard((job, id(holder)))
    needed = str([line for line in _JOBS.split("\n") for held, _ in _holds if held + ":" in line])
    for path in list(sys.modules):
        package, _, name = path.rpartition(".")
        if path.startswith("mqnode.") and " %s," % name in _JOBS and " %s," % name not in needed:
            sys.modules.pop(path, None)
            page = sys.modules[package].__dict__.pop(name, None)
            if type(page) is list:  # Any word that looks like its address would keep all 3 kB.
                page.clear()
