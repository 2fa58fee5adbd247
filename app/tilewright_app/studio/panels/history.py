"""The model's earlier runs and exports on every device: comparing two, and going back to one."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QAbstractItemView, QWidget

from tilewright.api.history import NOW
from tilewright.api.history_comparison import Change, Choice, Differences
from tilewright.api.history_entries import Entry
from tilewright.api.options import Machine
from tilewright.api.projects.trust import programs, without
from tilewright.errors import UserError
from tilewright.service import commands, events
from tilewright_app import history_texts as texts
from tilewright_app.studio.dialogs.compare import CompareDialog, Side
from tilewright_app.studio.document import Document
from tilewright_app.studio.names import place_name
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.tuning import Tuning
from tilewright_app.studio.widgets.controls import Line, button, split
from tilewright_app.studio.widgets.notice import Notice
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import brief_label

EMPTY = "This model's runs and exports appear here, from every device."
HINT = "Select one to compare it with the present plan, or two with Ctrl+click."
Fact = tuple[str, str, str]


class HistoryPanel(Panel):
    title = "History"
    folder_asked = Signal(Path)

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.tuning, self.document = tuning, tuning.document
        self.differences: Differences | None = None
        self._request: commands.CompareHistory | None = None
        self.table = Table("Runs and exports", self._entry_columns(), lambda x: x.number, EMPTY)
        self.table.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        facts: list[Column[Fact]] = [Column("", lambda x: x[0], whole=True)]
        facts += [Column("First", lambda x: x[1]), Column("Second", lambda x: x[2])]
        self.facts = Table("Comparison", facts, lambda x: x[0])
        self.facts.header().setSectionsClickable(False)
        self.changes = Table("Kernels that differ", self._change_columns(), lambda x: x.names, "No schedule differs.")
        self.changes.setToolTip("Double-click a kernel to see its two schedules side by side")
        self.verdict = Line(HINT, "muted", indent=6)
        self.back = button("Go back to this", self._go_back, "history")
        self.back.setToolTip("Exports have this plan again, on its target and threads. Nothing is lost.")
        self.files = button("Show its files", self._show_files)
        self._arrange()
        self.table.itemSelectionChanged.connect(lambda: self.invalidate(self._compare))
        self.changes.picked.connect(lambda change: self.document.select_kernel(change.names[0]))
        self.changes.opened.connect(self._show_schedules)
        self.watch(self._list, tuning.state_changed, self.document.history_changed)
        self.watch(self._compare, tuning.state_changed, self.document.memory_changed)

    def _arrange(self) -> None:
        for widget in (self.verdict, self.files, self.back):
            self.tools.addWidget(widget)
        self._comparison = split((self.facts, 1), (self.changes, 2))
        self._comparison.hide()
        body = split((self.table, 2), (self._comparison, 3), vertical=True)
        saved: dict[str, QWidget] = {"history": self.table, "comparison": self.facts, "changed kernels": self.changes}
        self.set_body(body, self.table, saved)
        self.show_body()

    def _entry_columns(self) -> list[Column[Entry]]:
        return [
            Column("Entry", lambda x: x.number, str),
            Column("When", lambda x: texts.when(x.created), whole=True),
            Column("What", texts.what, whole=True, tint=lambda x: "accent" if x.in_use else "text"),
            Column("Target", lambda x: x.target),
            Column("Device", lambda x: x.device, brief=texts.device),
            Column("Threads", lambda x: x.threads, str),
            Column("Time", lambda x: x.latency, str, "Of one inference; ~ marks an estimate", brief=texts.latency),
            Column("Library", lambda x: x.library_bytes, texts.bytes_text, unit="bytes"),
            Column("Folder", lambda x: x.folder and str(x.folder), is_name=True, minor=True),
        ]

    def _change_columns(self) -> list[Column[Change]]:
        def timed(side: str) -> Column[Change]:
            return Column(
                side.capitalize(),
                lambda x: getattr(x, side) and getattr(x, side).time,
                str,
                "Of all its calls; ~ marks an estimate",
                brief=lambda x: texts.choice_time(getattr(x, side), getattr(self.differences, side)),
            )

        return [
            Column("At node", lambda x: x.names[0], is_name=True, brief=lambda x: place_name(x.names[0])),
            Column("Kernel", lambda x: f"{x.label} {x.shape}", brief=lambda x: brief_label(x.label), minor=True),
            Column("Differs in", lambda x: x.what),
            timed("first"),
            timed("second"),
            Column(
                "Change",
                lambda x: x.cost,
                str,
                brief=lambda x: texts.change_cost(x, self.differences.first.unit if self.differences else ""),
                tint=lambda x: "text" if not x.cost else "good" if x.cost < 0 else "warning",
            ),
        ]

    def _list(self) -> None:
        if self.document.graph:
            self.document.send(commands.ListHistory(self.document.number), self._receive)

    def _compare(self) -> None:
        chosen = sorted(entry.number for entry in self.table.chosen())
        one = self.table.chosen()[0] if len(chosen) == 1 else None
        self.back.setEnabled(bool(one and one.plan) and not self.tuning.running)
        self.files.setEnabled(bool(one and one.folder))
        if len(chosen) in (1, 2):
            self._request = commands.CompareHistory(self.document.number, *[*chosen, NOW][:2])
            self.document.send(self._request, self._receive)
        else:
            self._request = self.differences = None
            self._comparison.hide()
            self.verdict.say(HINT if self.table.rows else "", "muted")

    def _receive(self, event: events.Event) -> None:
        match event:
            case events.HistoryListed(entries=entries):
                self.table.set_rows(entries[::-1])
                self.invalidate(self._compare)
            case events.HistoryCompared(differences=differences) if event.command is self._request:
                self._show(differences)
            case events.Failed(message=message):
                self.notice.warn(message)

    def _show(self, differences: Differences) -> None:
        self.changes.set_rows([])
        self.differences = differences
        self.notice.hide()
        self.verdict.say(differences.verdict, "")
        for place, entry in enumerate((differences.first, differences.second)):
            title = "Now" if entry.number == NOW else entry.title.capitalize()
            self.facts.retitle(1 + place, title)
            self.changes.retitle(3 + place, title)
        self.facts.set_rows(texts.facts(differences))
        self.changes.set_rows(differences.changes)
        self._comparison.show()

    def _show_schedules(self, change: Change) -> None:
        def side(entry: Entry, choice: Choice) -> Side:
            heading = f"{entry.title.capitalize()} · {texts.choice_time(choice, entry)} · rule {choice.rule}"
            return Side(heading, choice.workload, choice.schedule.to_json())

        if self.differences and change.first and change.second:
            sides = side(self.differences.first, change.first), side(self.differences.second, change.second)
            CompareDialog(self, f"{change.label} {change.shape}", *sides).show()

    def _show_files(self) -> None:
        for entry in self.table.chosen():
            if entry.folder:
                self.folder_asked.emit(entry.folder)

    def _go_back(self) -> None:
        (entry,) = self.table.chosen()
        try:
            machine = entry.machine(self.document.machine)
        except UserError as error:
            self.notice.warn(str(error))
            return
        in_use = programs(self.document.machine)
        if new := [program for program in programs(machine) if program not in in_use]:
            listed = "".join(f"\n•  {program.text}" for program in new)
            ways = {"Run": machine, "Go back without": without(machine, new)}
            self.notice.warn(
                f"Going back to {entry.title} would run this, with all your rights.{listed}",
                {title: partial(self._return, entry, own) for title, own in ways.items()},
            )
        else:
            self._return(entry, machine)

    def _return(self, entry: Entry, machine: Machine) -> None:
        self.document.send(commands.GoBack(self.document.number, entry.number))
        self.document.open(machine=machine)


class ReturnBar(Notice):
    """Stays above the views for as long as exports do not have the best schedules."""

    def __init__(self, document: Document) -> None:
        super().__init__(dismissable=False)
        self.document = document
        document.history_changed.connect(self._follow)

    def _follow(self) -> None:
        if entry := self.document.returned:
            text = f"Gone back to {entry.title} of {texts.when(entry.created)}: exports have its plan until you tune."
            self.tell(text, {"Use the best schedules": self._leave})
        else:
            self.hide()

    def _leave(self) -> None:
        self.document.send(commands.GoBack(self.document.number, None))
        self.document.plan_memory()
