"""Every kernel's time inside the whole model, beside findings in plain words and what to do about each."""

from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QFrame, QWidget

from tilewright.api.advice import Finding
from tilewright.api.profile import Call, Profile
from tilewright.service import commands, events
from tilewright_app.studio.names import place_name
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.surveying import Surveying
from tilewright_app.studio.widgets.controls import (
    Line,
    button,
    column,
    holding,
    label,
    plain_tip,
    row,
    scrolling,
    split,
)
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import brief_label, percent

INVITATION = "Press Profile to time every kernel inside the whole model, and see where time could be saved."
ACTIONS = {
    "tune": "Tune the model",
    "tune_kernel": "Tune only this",
    "loops": "Show its loops",
    "threads": "Use {} threads",
    "precision": "Use {}",
    "unpin": "Unpin it",
}
CALLS_LISTED = 300
"""The slowest ones. Thousands of rows would stall the window."""


class FindingRow(QFrame):
    clicked = Signal()
    action_asked = Signal()

    def __init__(self, finding: Finding, stake: str, share: float) -> None:
        super().__init__()
        self.setObjectName("finding")
        self.finding = finding
        self.share = label(percent(share) if share else "✓", "" if share else "good", scale=1.25)
        self.share.setFixedWidth(self.share.fontMetrics().horizontalAdvance("00.0%"))
        self.share.setAlignment(Qt.AlignmentFlag.AlignTop)
        place = f" At {place_name(finding.kernel)}." if finding.kernel else ""
        self.setToolTip(plain_tip(f"Up to {stake} of each run is at stake.{place}" if share else ""))
        words = column(label(finding.title, "heading", wrap=True), label(finding.text, "muted", wrap=True), spacing=2)
        layout = row(self.share, words, spacing=8)
        layout.setContentsMargins(12, 8, 10, 8)
        layout.setStretch(1, 1)
        self.button = None
        if finding.action:
            self.button = button(ACTIONS[finding.action].format(finding.value), self.action_asked.emit)
            layout.addWidget(self.button, alignment=Qt.AlignmentFlag.AlignTop)
        self.setLayout(layout)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.clicked.emit()


class ProfilePanel(Panel):
    title = "Profile"
    action_asked = Signal(object)

    def __init__(self, surveying: Surveying) -> None:
        super().__init__()
        self.tuning, self.document = surveying.tuning, surveying.document
        self.profile: Profile | None = None
        self.findings: list[FindingRow] = []
        self._request: commands.TakeProfile | None = None
        columns: list[Column[Call]] = [
            Column("At node", lambda c: c.name, is_name=True, brief=lambda c: place_name(c.name)),
            Column("Kernel", lambda c: c.label, brief=lambda c: brief_label(c.label)),
            Column("Time", lambda c: c.time, self.document.brief_time, "Of this one call", self.document.unit),
            Column("Share", lambda c: c.share, percent, "Of one inference", bar=True),
        ]
        self.table = Table("Calls", columns, lambda call: call.name)
        self.table.sort_by(3, descending=True)
        self.table.picked.connect(lambda call: self.document.select_kernel(call.name))
        self.start, self.summary = button("Profile", self.take, "timer-outline"), Line(indent=6)
        self.tools.addWidget(self.start)
        self.tools.addWidget(self.summary)
        self._list = scrolling(QWidget())
        self.set_body(split((self._list, 3), (self.table, 2)), self.start, {"profile": self.table})
        self.watch(lambda: self.table.choose(self.document.selection.kernel), self.document.selection_changed)
        surveying.outdated.connect(self._outdated)
        self.show_placeholder(INVITATION)

    def take(self) -> None:
        if self._request is None and self.document.is_open:
            self._request = commands.TakeProfile(self.document.number)
            self._clear("Waiting for other work to end…")
            self.document.send(self._request, self._receive, "Profiling")

    def _clear(self, text: str) -> None:
        self.profile = None
        self.notice.hide()
        self.summary.say("")
        self.table.set_rows([])
        self.show_placeholder(text)

    def _outdated(self) -> None:
        if self.profile:
            self._clear(f"The model's plan has changed since it was profiled.\n{INVITATION}")

    def _receive(self, event: events.Event) -> None:
        match event:
            case events.Progress(activity=activity):
                self.show_placeholder(f"{activity}…")
            case events.Profiled(profile=profile):
                self._show(profile)
            case events.Failed(message=message):
                self._clear(INVITATION)
                self.notice.warn(message)
            case events.Done(cancelled=True):
                self._clear(f"The profile was stopped, or made way for other work.\n{INVITATION}")
        if isinstance(event, events.Done | events.Failed):
            self._request = None

    def _show(self, profile: Profile) -> None:
        self.profile, time = profile, self.document.time
        listed = f" The slowest {CALLS_LISTED} are listed." * (len(profile.calls) > CALLS_LISTED)
        self.summary.say(f"{time(profile.total)} in all. {profile.method}{listed}")
        self.table.set_rows(sorted(profile.calls, key=lambda call: -call.time)[:CALLS_LISTED])
        self.table.choose(self.document.selection.kernel)
        self.findings = [FindingRow(x, time(x.at_stake), x.at_stake / profile.total) for x in profile.findings]
        for each in self.findings:
            each.clicked.connect(partial(self._select, each.finding))
            each.action_asked.connect(partial(self._select, each.finding))
            each.action_asked.connect(partial(self.action_asked.emit, each.finding))
        lead = "The most of a run that each could save. They overlap, so they do not add up."
        heading = label(lead if self.findings else "Nothing could save as much as 1% of the time.", "muted", wrap=True)
        heading.setContentsMargins(12, 4, 10, 6)
        sheet = holding(column(heading, *self.findings, None, spacing=0))
        sheet.setObjectName("sheet")
        self._list.setWidget(sheet)
        self.show_body()

    def _select(self, finding: Finding) -> None:
        if finding.workload:
            self.document.select_workload(finding.workload)
