"""The search as it runs: latency, the cost model's aim, trials, the budget by kernel, and failures."""

from collections.abc import Mapping, Sequence

from PySide6.QtWidgets import QTabWidget, QWidget

from tilewright.api.figures import KernelFigures
from tilewright.records.entries import OK, Trial
from tilewright_app import verdicts
from tilewright_app.studio.editing import Editing
from tilewright_app.studio.names import place_name
from tilewright_app.studio.panels.kernels import PLACE
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.surveying import Surveying
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import Line, split
from tilewright_app.studio.widgets.plot import Plot
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import percent, shape_text

TRIALS_LISTED = 100


class SearchPanel(Panel):
    title = "Search"

    def __init__(self, surveying: Surveying, editing: Editing) -> None:
        super().__init__()
        self.surveying, self.tuning, self.document = surveying, surveying.tuning, surveying.document
        tuning = self.tuning
        time = self.document.brief_time
        self.summary = Line(indent=6)
        self.latency = Plot("The model's latency as the search goes on: the sum of its kernels", "{:g} s".format, time)
        self.accuracy = Plot("Measured against predicted; the selected kernel in blue", time, time, logarithmic=True)
        self._add_tables()
        self.tools.addWidget(self.summary)
        plots = split((self.latency, 1), (self.accuracy, 1), vertical=True)
        saved: dict[str, QWidget] = {"latency": self.latency, "predictions": self.accuracy}
        saved |= {"trials": self.trials, "budget": self.budget, "failures": self.failures}
        self.set_body(split((plots, 11), (self.tables, 10)), self.trials, saved)
        for signal in (self.trials.picked, self.failures.picked, self.accuracy.picked):
            signal.connect(editing.show_trial)
        self.budget.picked.connect(lambda figures: self.document.select_workload(figures.workload.hash))
        self.watch(self._draw, tuning.advanced, tuning.state_changed, self.document.selection_changed)
        self.watch(self._summarise, tuning.advanced, tuning.state_changed, surveying.changed)
        self.watch(self._list, tuning.advanced, self.document.selection_changed, self.tables.currentChanged)

    def _add_tables(self) -> None:
        time, unit = self.document.brief_time, self.document.unit
        number: Column[Trial] = Column("Trial", lambda t: t.id, str)
        kernel: Column[Trial] = Column(
            "At node",
            self._label,
            tip="Grey is a kernel in a layout that the model does not have now",
            is_name=True,
            tint=lambda t: "text" if t.workload.form in self._known else "muted",
            brief=lambda t: place_name(figures.kernels[0]) if (figures := self._kernel(t)) else _shape(t),
        )
        measured: list[Column[Trial]] = [
            Column("Time", lambda t: t.seconds if t.status == OK else None, time, unit=unit),
            Column("Predicted", self.document.predicted, time, unit=unit),
            Column("Rule", lambda t: t.rule, tip="What proposed the schedule"),
        ]
        self.trials = Table("Trials", [number, kernel, *measured], lambda t: t.id, "No trial has ended yet.")
        reason: Column[Trial] = Column("Reason", lambda t: f"{t.status}: {t.error}")
        self.failures = Table("Failures", [number, kernel, reason], lambda t: t.id, "No trial has failed.")
        spending: list[Column[KernelFigures]] = [
            PLACE,
            Column("Budget", self._share_of_budget, percent, "Of the time that the search has spent", bar=True),
            Column("Trials", lambda f: f.trials, "{:,}".format),
            Column("Gain", lambda f: f.first_seconds and f.first_seconds / f.seconds, "{:.2f}×".format),
        ]
        self.budget = Table("Budget", spending, lambda f: f.workload.form)
        self.budget.sort_by(1, descending=True)
        self.tables = QTabWidget()
        for table in (self.trials, self.budget, self.failures):
            self.tables.addTab(table, table.accessibleName())

    @property
    def _known(self) -> Mapping[str, KernelFigures]:
        """By their forms."""
        figures = self.document.figures
        return {x.workload.form: x for x in figures.workloads.values()} if figures else {}

    def _kernel(self, trial: Trial) -> KernelFigures | None:
        """The trial's kernel, or its twin if the trial was in another layout."""
        if figures := self._known.get(trial.workload.form):
            return figures
        work = _shape(trial), trial.workload.dag.flops
        return next((f for f in self._known.values() if (f.shape, f.flops) == work), None)

    def _label(self, trial: Trial) -> str:
        figures, other = self._kernel(trial), "" if trial.workload.form in self._known else ", in another layout"
        return (f"{figures.kernels[0]}: {figures.label} {figures.shape}" if figures else _shape(trial)) + other

    def _share_of_budget(self, figures: KernelFigures) -> float:
        spent = self.tuning.progress.spent if self.tuning.progress else {}
        return spent.get(figures.workload.form, 0) / (sum(spent.values()) or 1)

    def _summarise(self) -> None:
        figures, points, overview = self.document.figures, self.tuning.latencies, self.surveying.overview
        time = self.document.time
        facts = [verdicts.lead(overview) if overview else "", self.tuning.summary]
        if len(points) > 1 and self.tuning.running:
            facts.append(f"its kernels went from {time(points[0][1])} to {time(points[-1][1])}")
        if figures and not self.tuning.running and figures.latency != figures.seconds:
            facts.append(f"{time(figures.latency)} when timed as a whole")
        self.summary.say(" · ".join(filter(None, facts)) if self.tuning.progress else "")

    def _draw(self) -> None:
        progress, points = self.tuning.progress, self.tuning.latencies
        if progress is None:
            idle = "Press Tune to search for faster schedules.\nEvery trial is kept, so the next run goes on from it."
            self.show_placeholder("Starting the search…" if self.tuning.running else idle)
            return
        self.show_body()
        waiting = "This appears once every kernel has been timed."
        self.latency.explain("" if points else waiting if self.tuning.running else f"{waiting}\nTune again to go on.")
        ends = [*(at for at, _ in points[1:]), progress.elapsed]
        stairs = [corner for (at, time), end in zip(points, ends, strict=False) for corner in ((at, time), (end, time))]
        self.latency.draw_line("latency", stairs, colours().accent)
        if times := [time for _, time in points]:
            end = progress.elapsed if self.tuning.settled else progress.budget
            self.latency.set_range((0, end), (min(times) * 0.97, max(times) * 1.03))
        self._draw_accuracy([t for t in self.tuning.trials if t.status == OK and t.predicted and t.seconds])

    def _draw_accuracy(self, trials: Sequence[Trial]) -> None:
        kernel, time, predicted = self.document.kernel, self.document.time, self.document.predicted
        times = [value or 0 for trial in trials for value in (predicted(trial), trial.seconds)]
        ends = [min(times) * 0.8, max(times) * 1.25] if times else []
        self.accuracy.explain("" if trials else "No trial has ended yet.")
        self.accuracy.draw_line("exact", [(end, end) for end in ends], colours().line, dashed=True)
        for name, colour, is_selected in (("others", colours().line, False), ("selected", colours().accent, True)):
            part = [
                t for t in trials if (kernel is not None and t.workload.form == kernel.workload.form) == is_selected
            ]
            self.accuracy.draw_points(
                name,
                [(predicted(t) or 0, t.seconds or 0) for t in part],
                colour,
                keys=part,
                size=7 if is_selected else 5,
                describe=lambda t: f"Trial {t.id}: predicted {time(predicted(t) or 0)}, measured {time(t.seconds)}",
            )

    def _list(self) -> None:
        failures, figures = self.tuning.failures, self.document.kernel_figures
        self.tables.setTabText(2, f"Failures ({len(failures)})" if failures else "Failures")
        if self.tables.currentWidget() is self.budget:
            self.budget.set_rows(list(self._known.values()))
            self.budget.choose(figures and figures.workload.form)
            return
        table, trials = (
            (self.trials, self.tuning.trials) if self.tables.currentIndex() == 0 else (self.failures, failures)
        )
        table.set_rows(list(reversed(trials))[:TRIALS_LISTED])
        table.choose(self.document.selection.trial)


def _shape(trial: Trial) -> str:
    return ", ".join(shape_text(output.shape) for output in trial.workload.dag.outputs)
