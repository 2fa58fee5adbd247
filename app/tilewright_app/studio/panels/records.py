"""Every stored trial, a page at a time: filter, compare, import and export."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import QSignalBlocker
from PySide6.QtWidgets import QAbstractItemView, QComboBox

from tilewright.records.entries import OK, Order, Run, Trial, TrialFilter
from tilewright.service import commands, events
from tilewright_app.history_texts import when
from tilewright_app.studio.client import Client
from tilewright_app.studio.dialogs.compare import CompareDialog, Side, trial_time, trial_unit
from tilewright_app.studio.dialogs.files import ask_to_open, ask_to_save
from tilewright_app.studio.editing import Editing
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.widgets.controls import Line, action, button, column, holding, row, search_field
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import brief_label, counted, duration, shape_text

PAGE = 100
RUNS_LISTED = 200
STATUSES = {"Any result": "", "Correct": OK, "Failed": "failed"}
ORDERS: dict[str, Order] = {"Newest first": "newest", "Oldest first": "oldest", "Fastest first": "fastest"}
THIS_KERNEL = -1


class RecordsPanel(Panel):
    """In a model's workspace, it shares that model's selection."""

    title = "Records"

    def __init__(self, client: Client, editing: Editing | None = None) -> None:
        super().__init__()
        self.client, self.editing = client, editing
        self._labels: Mapping[str, str] = {}
        self._runs: dict[int | None, Run] = {}
        self._request = commands.BrowseRecords()
        self._offset = 0
        self.scope, self.status, self.order = QComboBox(), QComboBox(), QComboBox()
        self.model = search_field("Model name")
        self.table = Table(self.title, self._columns(), lambda t: t.id, "No trial matches. Tuning a model adds some.")
        self.table.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.table.header().setSectionsClickable(False)
        self.count = Line(role="muted")
        self.compare = button("Compare two", self._compare)
        self.compare.setToolTip("Select two trials with Ctrl+click, and see their schedules side by side")
        self.earlier, self.later = (
            button(text, partial(self._turn, by)) for text, by in (("Previous", -1), ("Next", 1))
        )
        self._arrange()
        self.table.itemSelectionChanged.connect(lambda: self.compare.setEnabled(len(self.table.chosen()) == 2))
        for signal in (self.scope.activated, self.status.activated, self.order.activated, self.model.textChanged):
            signal.connect(self._refilter)
        self.watch(self._browse)
        client.records_changed.connect(self._outdate)
        if editing:
            self.table.picked.connect(editing.show_trial)
            editing.document.selection_changed.connect(self._follow)

    def _columns(self) -> list[Column[Trial]]:
        return [
            Column("Trial", lambda t: t.id, str),
            Column("When", lambda t: when(t.created), whole=True),
            Column("Model", lambda t: self._runs[t.run].model if t.run in self._runs else None),
            Column("Kernel", self._kernel, brief=lambda t: brief_label(self._kernel(t))),
            Column("Shape", lambda t: ", ".join(shape_text(x.shape) for x in t.workload.dag.outputs), whole=True),
            Column(
                "Time",
                lambda t: t.seconds,
                self._time,
                unit=self._units,
                tint=lambda t: "muted" if t.is_stale else "text",
            ),
            Column(
                "Result",
                lambda t: "stale · " * t.is_stale + ("correct" if t.status == OK else f"{t.status}: {t.error}"),
                tip="A stale trial is another release's, whose code and speed may differ",
                tint=lambda t: "text" if t.status == OK else "bad",
            ),
            Column("Rule", lambda t: t.rule),
            Column("Threads", lambda t: t.key.threads, str, minor=True),
            Column("Device", lambda t: t.key.device, brief=lambda t: t.key.device.partition(" (")[0], minor=True),
        ]

    def _kernel(self, trial: Trial) -> str:
        return self._labels.get(trial.workload.hash) or trial.workload.hash[:8]

    def _units(self) -> str:
        return " or ".join(dict.fromkeys(map(trial_unit, self.table.rows)))

    def _time(self, seconds: float) -> str:
        return next((trial_time(trial) for trial in self.table.rows if trial.seconds == seconds), duration(seconds))

    def _arrange(self) -> None:
        self.status.addItems(list(STATUSES))
        self.order.addItems(list(ORDERS))
        self.scope.setMinimumContentsLength(18)
        self.scope.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self._list_runs(())
        for name, widget in (
            ("Run", self.scope),
            ("Result", self.status),
            ("Order", self.order),
            ("Model", self.model),
        ):
            widget.setAccessibleName(name)
            self.tools.addWidget(widget)
        kinds = "Records (*.json *.db *.sqlite)"
        self.tools.addAction(action(self, "Import…", partial(ask_to_open, self, "Import", kinds, self.import_file)))
        export = partial(ask_to_save, self, "Export the trials that match", "records.json", self.export_file)
        self.tools.addAction(action(self, "Export…", export, tip="Save the trials that match, as JSON"))
        footer = row(self.count, self.compare, self.earlier, self.later, margin=4)
        footer.insertSpacing(0, 4)
        self.compare.setEnabled(False)
        self.set_body(holding(column(self.table, footer, spacing=0)), self.table, {"this page": self.table})

    def import_file(self, path: Path) -> None:
        self.notice.tell(f"Importing {path.name}…")
        self.client.send(commands.ImportRecords(path), self, self._receive)

    def export_file(self, path: Path) -> None:
        self.client.send(commands.ExportRecords(path, self._filter()), self, self._receive)

    def _filter(self) -> TrialFilter:
        scope, kernel = self.scope.currentData(), self.editing.document.kernel if self.editing else None
        workload = kernel.workload.form if kernel and scope == THIS_KERNEL else ""
        run = None if scope == THIS_KERNEL else scope
        return TrialFilter(run, self.model.text().strip(), workload, STATUSES[self.status.currentText()])

    def _follow(self) -> None:
        if self._filter() != self._request.matching:
            self._refilter()
        if self.editing and len(self.table.chosen()) < 2 and self.editing.document.selection.trial:
            self.table.choose(self.editing.document.selection.trial)

    def _refilter(self) -> None:
        self._offset = 0
        self._outdate()

    def _outdate(self) -> None:
        """A method, since the client outlives this panel and would keep a function, with the model, for ever."""
        self.invalidate(self._browse)

    def _turn(self, by: int) -> None:
        self._offset = max(0, self._offset + by * PAGE)
        self._browse()

    def _browse(self) -> None:
        self._request = commands.BrowseRecords(self._filter(), self._offset, PAGE, ORDERS[self.order.currentText()])
        self.client.send(self._request, self, self._receive)

    def _receive(self, event: events.Event) -> None:
        match event:
            case events.RecordsPage() if event.command is self._request:
                self._show_page(event)
            case events.RecordsMoved(command=commands.ImportRecords(), moved=moved):
                known = f"; {moved.duplicates:,} were here already" if moved.duplicates else ""
                self.notice.tell(f"Imported {counted(moved.trials, 'trial')}{known}.")
                self.client.records_imported.emit()
            case events.RecordsMoved(command=commands.ExportRecords(path=path), moved=moved):
                self.notice.tell(f"Exported {counted(moved.trials, 'trial')} to {path}.")
            case events.Failed(message=message):
                self.notice.warn(message)

    def _show_page(self, page: events.RecordsPage) -> None:
        self._labels, self._runs = page.labels, {run.id: run for run in page.runs}
        self.show_body()
        self._list_runs(page.runs)
        self.table.set_rows(page.trials)
        last = self._offset + len(page.trials)
        self.count.say(f"{self._offset + 1:,} to {last:,} of {counted(page.total, 'trial')}" if page.trials else "")
        self.earlier.setEnabled(self._offset > 0)
        self.later.setEnabled(last < page.total)

    def _list_runs(self, runs: Sequence[Run]) -> None:
        chosen = self.scope.currentData()
        with QSignalBlocker(self.scope):
            self.scope.clear()
            self.scope.addItem("Every run", None)
            if self.editing:
                self.scope.addItem("The selected kernel", THIS_KERNEL)
            for run in runs[:RUNS_LISTED]:
                self.scope.addItem(f"{run.model} on {run.target}, {when(run.started)}", run.id)
            self.scope.setCurrentIndex(max(0, self.scope.findData(chosen)))
        self.scope.view().setMinimumWidth(self.scope.view().sizeHintForColumn(0) + 24)

    def _compare(self) -> None:
        left, right = self.table.chosen()[:2]
        CompareDialog(self, f"Trials {left.id} and {right.id}", Side.of(left), Side.of(right)).show()
