"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tilewright_app.cli.output import note

_LINE_SECONDS = 5.0


class ProgressBar:
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[detail]}")
        self._bar = Progress(
            *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_interactive
        )
        self._task = self._bar.add_task("Reading the model", total=None, detail="")
        self._activity, self._last_line = "", time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, activity: str, done: float = 0, total: float = 0, detail: str | None = None) -> None:
        detail = detail or (f"{done} of {total}" if total else "")
        if activity != self._activity:
            self._bar.remove_task(self._task)
            self._task, self._activity = self._bar.add_task(activity, total=total or None, detail=detail), activity
        self._bar.update(self._task, completed=done, detail=detail)
        if self._bar.disable and time.monotonic() > self._last_line + _LINE_SECONDS:
            self._last_line = time.monotonic()
            note(f"{activity}: {detail}" if detail else activity)
