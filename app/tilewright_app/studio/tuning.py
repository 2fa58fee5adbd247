"""A model's tuning run, as far as it has come. It keeps a bounded history, however long the run."""

from collections import deque

from PySide6.QtCore import QObject, QTimer, Signal

from tilewright.records.entries import OK, Trial
from tilewright.service import commands, events
from tilewright.tuning import events as search
from tilewright_app.studio.document import Document
from tilewright_app.studio.interpreter import spare_what_exists
from tilewright_app.units import counted, percent

TRIALS_KEPT = 1500
FAILURES_KEPT = 200
POINTS_KEPT = 2000
LEAST_GAIN = 0.005
REDRAW_MILLISECONDS = 1000
"""Drawing takes a core from the trials, so the views follow slowly."""


class Tuning(QObject):
    state_changed = Signal()
    advanced = Signal()
    started = Signal()

    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.document = document
        self.running = self.paused = self.stopping = self.settled = False
        self.saving = 0.0
        """The share of the model's time that the run saved, once it has ended."""
        self.progress: search.Progress | None = None
        self.trials: deque[Trial] = deque(maxlen=TRIALS_KEPT)
        self.failures: deque[Trial] = deque(maxlen=FAILURES_KEPT)
        self.latencies: list[tuple[float, float]] = []
        """The whole model's time, against the seconds since the run began."""
        self._timer = QTimer(self, singleShot=True, interval=REDRAW_MILLISECONDS)
        self._timer.timeout.connect(self.advanced)
        document.opening.connect(self._forget)

    @property
    def summary(self) -> str:
        """What the latest run has done."""
        if self.progress is None:
            return ""
        facts = [f"{counted(self.progress.trials, 'trial')} in {self.progress.elapsed:.0f} s"]
        # A share, since a sum of kernels would seem to contradict the whole library's time beside it.
        if self.saving > LEAST_GAIN:
            facts.append(f"{percent(self.saving)} less time")
        return " · ".join(facts + ["ended early, with nothing more to gain"] * self.settled)

    def start(self, seconds: float, only: tuple[str, ...] = ()) -> None:
        if not self.running:
            self.running = True
            spare_what_exists()
            self._forget()
            self.document.send(commands.Tune(self.document.number, seconds, only), self._receive)
            self.started.emit()
            self.state_changed.emit()

    def toggle_pause(self) -> None:
        self.paused = not self.paused
        self.document.send((commands.Pause if self.paused else commands.Resume)(self.document.number))
        self.state_changed.emit()

    def stop(self) -> None:
        if self.running:
            self.stopping = True
            self.document.send(commands.Stop(self.document.number))
            self.state_changed.emit()

    def _forget(self) -> None:
        self.progress, self.latencies, self.settled, self.saving = None, [], False, 0.0
        self.trials.clear()
        self.failures.clear()
        self.advanced.emit()

    def _receive(self, event: events.Event) -> None:
        match event:
            case events.Searched(news=search.TrialEnded(trial)):
                self.trials.append(trial)
                if trial.status != OK:
                    self.failures.append(trial)
            case events.Searched(news=search.Progress(elapsed=elapsed, seconds=seconds) as progress):
                self.progress = progress
                if seconds is not None and (not self.latencies or self.latencies[-1][1] != seconds):
                    kept = self.latencies if len(self.latencies) < POINTS_KEPT else self.latencies[::2]
                    self.latencies = [*kept, (elapsed, seconds)]
            case events.Searched(news=search.Finished(run=run, is_settled=settled)):
                self.settled = settled
                self.saving = 1 - run.best_seconds / run.first_seconds if run.best_seconds and run.first_seconds else 0
            case events.Done() | events.Failed():
                self._end(event)
        if not self._timer.isActive():
            self._timer.start()

    def _end(self, event: events.Done | events.Failed) -> None:
        self.running = self.paused = self.stopping = False
        self.state_changed.emit()
        self.advanced.emit()
        self.document.client.records_changed.emit()
        if isinstance(event, events.Failed):
            self.document.failed.emit(event)
        elif not event.cancelled:
            self.document.plan_memory()
