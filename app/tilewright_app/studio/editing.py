"""Hand tuning: the schedule that the views show for the selected kernel, and each change to it."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from PySide6.QtCore import QObject, Signal

from tilewright.api.inspection import Inspection
from tilewright.api.suggestions import checked
from tilewright.errors import UserError
from tilewright.graph.kernels import Kernel
from tilewright.records.entries import OK, Trial
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.state import Step
from tilewright.service import commands, events
from tilewright.tensor.workload import Workload
from tilewright_app.studio.document import Document
from tilewright_app.studio.draft import Draft
from tilewright_app.units import percent

NOISE = 0.02


class Editing(QObject):
    inspected = Signal()
    changed = Signal()
    """The history, or a time."""
    refused = Signal(str)

    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.document = document
        self.inspection: Inspection | None = None
        self._drafts: dict[Workload, Draft] = defaultdict(Draft)
        self._machine: object = None
        self._wanted: tuple[Workload, Schedule] | None = None
        self._kernel: Kernel | None = None
        self._aimed: str | None = None
        """The node for which the selected stage was chosen."""
        self._warm: tuple[Workload, Schedule] | None = None
        self._timing: commands.Measure | None = None
        document.target_changed.connect(self._leave_drafts)
        document.selection_changed.connect(self._follow)
        document.figures_changed.connect(self._follow)
        document.opening.connect(self._forget_times)

    @property
    def draft(self) -> Draft:
        kernel = self.document.kernel
        return self._drafts[kernel.workload] if kernel else Draft()

    @property
    def schedule(self) -> Schedule:
        figures = self.document.kernel_figures
        return self.draft.schedule or (figures.schedule if figures else Schedule())

    @property
    def is_pinned(self) -> bool:
        figures = self.document.kernel_figures
        return figures is not None and figures.pinned and figures.schedule == self.schedule

    def absence(self, subject: str) -> str:
        """Why a view has no schedule to show."""
        if self.document.figures is None or self.document.kernel:
            return "Preparing…"
        selection = self.document.selection
        lead = "No kernel computes this. " if selection.node or selection.subject or selection.value else ""
        return f"{lead}Select a kernel to see {subject}."

    def apply(self, step: Step) -> bool:
        """Adds a step to the schedule on show."""
        if self.inspection and self.inspection.kernel is not self.document.kernel:
            return False  # the step was made for the kernel that was selected before
        shown = self.inspection.schedule if self.inspection else self.schedule
        return self.change(replace(shown, steps=(*shown.steps, step)))

    def change(self, schedule: Schedule) -> bool:
        """Shows the schedule and has it timed, unless it is illegal."""
        if (kernel := self.document.kernel) is None:
            return False
        try:
            checked(schedule, kernel.workload)
        except UserError as error:
            self.refused.emit(str(error))
            return False
        self.draft.push(schedule, self.schedule)
        self._moved()
        return True

    def move(self, by: int) -> None:
        """Undoes, or redoes."""
        if self.draft.can_move(by):
            self.draft.position += by
            self._moved()

    def show_best(self) -> None:
        self.draft.push(None, self.schedule)
        self._moved()

    def show_trial(self, trial: Trial) -> None:
        """Selects the trial's kernel, if the model has it, and shows its schedule."""
        known = [x.workload for x in self.document.figures.workloads.values()] if self.document.figures else []
        selected = [kernel.workload] if (kernel := self.document.kernel) else []
        workload = next((x for x in (*selected, *known) if x.form == trial.workload.form), trial.workload)
        if not self.document.select_workload(workload.hash):
            return
        try:
            schedule = Schedule.from_json(trial.schedule)
            checked(schedule, workload)
        except UserError as error:
            self.document.warned.emit(f"Trial {trial.id} no longer replays: {error}")
            return
        if self.document.figures and trial.key == self.document.figures.key and not trial.is_stale:
            self.draft.trials[schedule] = trial
        self.draft.rules.setdefault(schedule, trial.rule)
        self.draft.push(schedule, self.schedule)
        self._moved(trial.id)

    def warm_up(self) -> None:
        """Has the best schedule timed, so that an edit finds its rival and the expected results ready."""
        figures = self.document.kernel_figures
        if figures and self._timing is None and self._warm != (figures.workload, figures.schedule):
            self._warm = figures.workload, figures.schedule
            self.document.send(self._measuring(*self._warm), lambda event: None)

    def select_stage(self, stage: str, loop: str | None = None) -> None:
        document, buffer = self.document, self.document.selection.buffer
        if document.links and document.kernel and self.inspection:
            value = document.links.values_of_stages(document.kernel, self.inspection.state).get(stage)
            buffer = document.links.buffer_of(document.memory, value) or buffer
            origin = self.inspection.legend.origins.get(stage)
            if origin and self.inspection.kernel is document.kernel and origin.node != document.selection.node:
                self._aimed = origin.node
                document.select(node=origin.node, stage=stage, loop=loop, value=None, subject=None)
        document.select(stage=stage, loop=loop, buffer=buffer)

    def toggle_pin(self) -> None:
        if kernel := self.document.kernel:
            schedule = None if self.is_pinned else self.schedule
            self.document.send(commands.PinSchedule(self.document.number, kernel.workload, schedule))
            self.document.plan_memory()

    def seed(self) -> None:
        if kernel := self.document.kernel:
            self.document.send(commands.SeedSchedule(self.document.number, kernel.workload, self.schedule))

    def verdict(self) -> tuple[str, str]:
        """How the schedule on show compares with the best, and the colour role for that."""
        figures, time = self.document.kernel_figures, self.document.time
        trial = self.draft.trials.get(self.schedule)
        if figures is None:
            return "", ""
        if self._timing and (self._timing.workload, self._timing.schedule) == self._wanted:
            return "Compiling, checking and timing…", "muted"
        if self.schedule == figures.schedule and self.schedule not in self.draft.rivals:
            guess = "timed by another release" if figures.stale else "estimated, not yet timed"
            kind = "best so far" if figures.measured else guess
            kind = ("pinned" if figures.measured else f"pinned · {guess}") if figures.pinned else kind
            return f"{time(figures.seconds)} · {kind} · rule {figures.rule}", ""
        if trial is None:
            obstacle = self.draft.obstacles.get(self.schedule)
            return (f"Not timed: {obstacle}", "warning") if obstacle else ("Not timed", "muted")
        if trial.status != OK or trial.seconds is None:
            return f"Failed ({trial.status}): {trial.error}", "bad"
        best = self.draft.rivals.get(self.schedule, figures.seconds if figures.measured else None)
        if best is None:
            return f"{time(trial.seconds)} · correct; the first schedule timed", ""
        words, role = _compared(trial.seconds, best)
        return f"{time(trial.seconds)} · {words} the best so far, {time(best)}", role

    def _moved(self, trial: int | None = None) -> None:
        kernel, schedule = self.document.kernel, self.draft.schedule
        if kernel and schedule is not None and schedule not in self.draft.trials:
            self._timing = self._measuring(kernel.workload, schedule)
            self.document.send(self._timing, self._receive)
        self.document.select(trial=trial)
        self._follow()

    def _measuring(self, workload: Workload, schedule: Schedule) -> commands.Measure:
        return commands.Measure(self.document.number, workload, schedule, self.draft.rules.get(schedule))

    def _follow(self) -> None:
        kernel, figures = self.document.kernel, self.document.kernel_figures
        wanted = (kernel.workload, self.schedule) if kernel and figures else None
        if figures and figures.schedule not in self.draft.history:
            self.draft.rules.setdefault(figures.schedule, figures.rule)
        if (wanted, kernel) != (self._wanted, self._kernel):
            self._wanted, self._kernel, graph = wanted, kernel, self.document.graph
            work = partial(Inspection.of, graph, kernel, wanted[1]) if graph and kernel and wanted else (lambda: None)
            self.document.client.background.run(self, "inspect", work, self._inspected)
        elif self.inspection and self.inspection.kernel is kernel:
            self._aim(self.inspection)
        self.changed.emit()

    def _inspected(self, inspection: Inspection | None) -> None:
        self.inspection, selection = inspection, self.document.selection
        if inspection and not self._aim(inspection) and selection.loop and selection.stage:
            self.document.select(loop=inspection.heir(selection.stage, selection.loop))
        self.inspected.emit()

    def _aim(self, inspection: Inspection) -> bool:
        """Selects a newly selected node's stage; for the kernel's main node, its hottest loop. False if it need not."""
        selection = self.document.selection
        if selection.node == self._aimed and selection.stage is not None and selection.stage in inspection.state:
            return False
        self._aimed, hottest = selection.node, inspection.hottest
        stage = inspection.stage_of(selection.node) if selection.node != inspection.kernel.name else None
        if stage or hottest is None:
            self.document.select(stage=stage or inspection.state.stages[-1].name, loop=None)
        else:
            self.document.select(stage=hottest.stage, loop=hottest.loop)
        return True

    def _leave_drafts(self) -> None:
        """On another kind of machine the views return to its best schedules. Undo still leads to the edits."""
        target = self.document.target
        machine, self._machine = self._machine, target and (target.isa, target.precision)
        for draft in self._drafts.values() if machine != self._machine else ():
            if draft.schedule is not None:
                draft.push(None, draft.schedule)

    def _forget_times(self) -> None:
        self._warm = None
        for draft in self._drafts.values():
            draft.trials.clear()
            draft.rivals.clear()
            draft.obstacles.clear()

    def _receive(self, event: events.Event) -> None:
        command = event.command
        assert isinstance(command, commands.Measure)
        if isinstance(event, events.Measured):
            draft = self._drafts[command.workload]
            draft.trials[command.schedule], draft.rivals[command.schedule] = event.trial, event.best_seconds
            self.document.client.records_changed.emit()
        if command is self._timing and isinstance(event, events.Measured | events.Done | events.Failed):
            self._timing = None
        if isinstance(event, events.Failed):
            self._drafts[command.workload].obstacles[command.schedule] = event.message
        self.changed.emit()


def _compared(seconds: float, best: float) -> tuple[str, str]:
    ratio = max(seconds, best) / min(seconds, best)
    if ratio < 1 + NOISE:
        return "level with", ""
    amount = f"{ratio:.1f}×" if ratio >= 2 else percent(ratio - 1)
    return (f"▲ {amount} faster than", "good") if seconds < best else (f"▼ {amount} slower than", "warning")
