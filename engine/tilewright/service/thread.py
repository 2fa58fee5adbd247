"""The engine thread: commands in, immutable events out.

It only coordinates, so it always answers at once. Each command that takes time becomes a job on a thread of its own,
which spends that time waiting for worker processes.
"""

import queue
import threading
import warnings
from pathlib import Path
from typing import Any

from tilewright.api.session import Session
from tilewright.service import commands
from tilewright.service.commands import Command, ModelCommand
from tilewright.service.events import Done, Notice
from tilewright.service.handlers import Service
from tilewright.service.job import Job, Listener

_CHANGES = (
    commands.Open,
    commands.Follow,
    commands.Close,
    commands.PinSchedule,
    commands.SeedSchedule,
    commands.PinBuffer,
    commands.GoBack,
)
"""Every later command on the model waits for these."""

_HEAVY = (
    commands.Open,
    commands.Tune,
    commands.Measure,
    commands.PinSchedule,
    commands.PinBuffer,
    commands.PlanMemory,
    commands.FindTradeoffs,
    commands.Export,
    commands.Check,
    commands.Quantize,
    commands.RunSelfTest,
    commands.TryDevice,
    commands.ImportRecords,
    commands.GoBack,
)
"""These would disturb a `QuietCommand`'s timing, be held up by it, or change what it times."""

_PACKAGE = Path(__file__).parents[1]


class Engine:
    """`listener` is called on the engine's threads, and must return quickly."""

    def __init__(self, listener: Listener, db: Path | str | None = None) -> None:
        self._listener = listener
        self._session = Session(db, yielding=True)
        self._service = Service(self._session)
        self._inbox: queue.SimpleQueue[Command | Job | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []
        self._closing = False
        self._usual_warning = warnings.showwarning
        warnings.showwarning = self._show_warning
        self._thread = threading.Thread(target=self._coordinate, name="tilewright-engine", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def close(self) -> None:
        """Stops all work, keeps its results, and waits for every thread and process to end."""
        self._inbox.put(None)
        self._thread.join()
        if warnings.showwarning == self._show_warning:
            warnings.showwarning = self._usual_warning

    def _coordinate(self) -> None:
        while self._jobs or not self._closing:
            match self._inbox.get():
                case Command() as command:
                    self._accept(command)
                case Job() as job if job.finished and job in self._jobs:
                    job.join()
                    self._jobs.remove(job)
                case None:
                    self._closing = True
                    self._cancel([job for job in self._jobs if not _must_be_kept(job.command)])
                    self._session.workers.close()
            self._start_ready()
        self._session.close()

    def _accept(self, command: Command) -> None:
        if self._closing:
            self._listener(Done(command, cancelled=True))
        elif isinstance(command, commands.Pause | commands.Resume | commands.Stop):
            self._steer(command)
            self._listener(Done(command))
        elif isinstance(command, commands.Cancel):
            self._cancel([job for job in self._jobs if job.command is command.command])
            self._listener(Done(command))
        else:
            self._cancel([job for job in self._jobs if _outdates(command, job) or _displaces(command, job)])
            self._jobs.append(Job(command, self._listener, self._inbox.put))

    def _steer(self, command: commands.Pause | commands.Resume | commands.Stop) -> None:
        for job in [j for j in self._jobs if isinstance(j.command, commands.Tune) and j.command.model == command.model]:
            if not isinstance(command, commands.Stop):
                job.steer(paused=isinstance(command, commands.Pause))
            elif job.started:
                job.steer(stopped=True)
            else:
                self._cancel([job])

    def _cancel(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.cancel()
            if not job.started:
                self._jobs.remove(job)
                self._listener(Done(job.command, cancelled=True))

    def _start_ready(self) -> None:
        busy: set[object] = set()
        for job in self._jobs:
            own = _queue_of(job.command)
            if not job.started and any(_holds_up(other, job.command) for other in self._jobs):
                continue
            if not job.started and busy.isdisjoint({own, *(("changes", model) for model in _models_of(job.command))}):
                job.start(self._service.serve)
            if not job.released:
                busy.add(own)

    def _show_warning(
        self, message: Warning | str, category: type[Warning], filename: str, *rest: Any, **named: Any
    ) -> None:
        """The lower floors warn as any library does. The newest job is the likeliest cause."""
        running = [job for job in self._jobs if job.started and not job.finished]
        if running and Path(filename).is_relative_to(_PACKAGE):
            running[-1].emit(Notice, str(message))
        else:
            self._usual_warning(message, category, filename, *rest, **named)


def _queue_of(command: Command) -> object:
    """Commands in one queue run one after another."""
    if isinstance(command, _CHANGES):
        return "changes", command.model
    if isinstance(command, commands.PlanMemory):
        return commands.PlanMemory, command.model, bool(command.seconds)
    return commands.RecordsCommand if isinstance(command, commands.RecordsCommand) else type(command)


def _models_of(command: Command) -> tuple[int, ...]:
    others = command.others if isinstance(command, commands.Export) else ()
    return (command.model, *others) if isinstance(command, ModelCommand) else ()


def _outdates(new: Command, old: Job) -> bool:
    if not (isinstance(new, ModelCommand) and isinstance(old.command, ModelCommand) and new.model == old.command.model):
        return False
    if isinstance(new, commands.Open | commands.Close):
        return not _must_be_kept(old.command) and not (old.started and isinstance(old.command, commands.Export))
    return isinstance(new, commands.Measure | commands.ListCode) and type(old.command) is type(new) and not old.started


def _goes_before(command: Command, quiet: Command) -> bool:
    is_asked_for = isinstance(command, commands.TakeProfile) and isinstance(quiet, commands.Survey)
    return isinstance(quiet, commands.QuietCommand) and (isinstance(command, _HEAVY) or is_asked_for)


def _displaces(new: Command, old: Job) -> bool:
    return old.started and _goes_before(new, old.command)


def _holds_up(job: Job, command: Command) -> bool:
    both_time = isinstance(job.command, commands.QuietCommand) and isinstance(command, commands.QuietCommand)
    return _goes_before(job.command, command) or (both_time and job.started)


def _must_be_kept(command: Command) -> bool:
    """What the user asked to have stored is stored, even as the model or the engine closes."""
    storing = (commands.PinSchedule, commands.SeedSchedule, commands.PinBuffer, commands.GoBack, commands.Close)
    return isinstance(command, (*storing, commands.ImportRecords, commands.ExportRecords))
