"""The one progress display."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from mqrig.cli.output import err, note
from mqrig.util.text import printable


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Bars on a terminal; elsewhere one line for each stage."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
    # Drawn seldom, since it shares the interpreter with the thread that times replies.
    bars = Progress(*columns, console=err, transient=True, refresh_per_second=4)
    rows: dict[str, TaskID] = defaultdict(lambda: bars.add_task(""))
    announced = {""}

    def show(stage: str, done: int = 0, total: int = 0, row: str = "") -> None:
        """Jobs that run at once each name a `row`. An empty stage hides it."""
        text = printable(f"{row}: {stage}" if row and stage else stage)
        if err.is_terminal:
            bars.update(
                rows[row], description=text, visible=bool(text), completed=done, total=total or 1
            )
        elif text not in announced:
            announced.add(text)
            note(f"{text}...")

    with bars if err.is_terminal else nullcontext():
        yield show
