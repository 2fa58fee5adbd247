"""A model's overview, kept true: it is dropped when the plan changes, and measured again when the engine is free."""

from PySide6.QtCore import QObject, QTimer, Signal

from tilewright.api.overview import Overview
from tilewright.service import commands, events
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.tuning import Tuning

PREFERENCE = "measuring"
CALM_MILLISECONDS = 250
"""One change often brings another, which would only cancel the measuring."""


class Surveying(QObject):
    changed = Signal()
    outdated = Signal()
    """Whatever was measured of the model is no longer true of it."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self.tuning, self.document = tuning, tuning.document
        self.overview: Overview | None = None
        """Only ever of the plan that an export would have now."""
        self.before_tuning: Overview | None = None
        self.activity = self.problem = ""
        self.is_exported = False
        """Whether the latest export has the present plan."""
        self._estimate: commands.Estimate | None = None
        self._survey: commands.Survey | None = None
        self._grounds: object = None
        self._is_in_front = self._is_asked_for = self._is_done = False
        self._timer = QTimer(self, singleShot=True, interval=CALM_MILLISECONDS)
        self._timer.timeout.connect(self._start)
        self.document.opening.connect(self._opening)
        tuning.started.connect(self._tuning_started)
        for signal in (self.document.figures_changed, self.document.memory_changed, tuning.state_changed):
            signal.connect(self._follow)

    @property
    def is_automatic(self) -> bool:
        return Preferences().text(PREFERENCE) != "off"

    @property
    def is_measuring(self) -> bool:
        return self._survey is not None or self._timer.isActive()

    def set_automatic(self, on: bool) -> None:
        Preferences().set(PREFERENCE, "on" if on else "off")
        self._is_asked_for = False
        self._resume()

    def set_in_front(self, in_front: bool) -> None:
        """Only the model that the user is looking at is measured unasked."""
        self._is_in_front = in_front
        self._resume()

    def measure(self) -> None:
        self._abandon()
        self._is_asked_for, self._is_done, self.problem = True, False, ""
        self._start()

    def note_export(self) -> None:
        self.is_exported = True
        self.changed.emit()

    def _opening(self) -> None:
        self.before_tuning, self._is_asked_for = None, False
        self._follow()

    def _tuning_started(self) -> None:
        self.before_tuning = self.overview

    def _follow(self) -> None:
        document, grounds = self.document, None
        if document.is_open and document.figures and not self.tuning.running:
            pins = {(b.name, b.pool) for b in document.memory.buffers if b.pinned} if document.memory else set()
            grounds = document.figures.schedules, document.figures.measured, pins
        if grounds == self._grounds:
            return
        if self._grounds is not None and grounds is not None:
            self.before_tuning = None
        self._abandon()
        self._grounds, self.overview, self.problem, self._is_done = grounds, None, "", False
        self.is_exported = False
        self._estimate = None if grounds is None else commands.Estimate(document.number)
        if self._estimate:
            document.send(self._estimate, self._receive)
        self.outdated.emit()
        self._resume()

    @property
    def _is_due(self) -> bool:
        is_wanted = self._is_asked_for or (self._is_in_front and self.is_automatic)
        return is_wanted and self._grounds is not None and not self._is_done

    def _resume(self) -> None:
        if not self._is_due:
            self._abandon()
        elif self._survey is None:
            self._timer.start()
        self.changed.emit()

    def _start(self) -> None:
        if self._is_due and self._survey is None:
            self._survey, self.activity = commands.Survey(self.document.number), "Waiting to measure"
            self.document.send(self._survey, self._receive)
        self.changed.emit()

    def _abandon(self) -> None:
        self._timer.stop()
        if survey := self._survey:
            self.document.send(commands.Cancel(survey))
        self._survey, self.activity = None, ""

    def _receive(self, event: events.Event) -> None:
        is_survey = event.command is self._survey
        if not (is_survey or event.command is self._estimate):
            return
        match event:
            case events.Surveyed(overview=overview) if is_survey or self.overview is None:
                if self.document.figures and overview.figures.schedules == self.document.figures.schedules:
                    self.overview = overview
            case events.Progress(activity=activity, done=done, total=total) if is_survey:
                self.activity = f"{activity}, {done} of {total}" if total and done else activity
            case events.Failed(message=message):
                self.problem = message
        if is_survey and isinstance(event, events.Done | events.Failed):
            self._survey, self.activity = None, ""
            if not (isinstance(event, events.Done) and event.cancelled):
                self._is_done, self._is_asked_for = True, False
            self._resume()
        self.changed.emit()
