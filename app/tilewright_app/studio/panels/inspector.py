"""The selected node or tensor as the file has it, or the model itself, beside a weight's range and histogram."""

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QCheckBox, QComboBox

from tilewright.importers.description import Description
from tilewright_app.facts import Facts, Subject, weight_facts
from tilewright_app.studio.inspecting import Inspecting
from tilewright_app.studio.names import brief_name
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.selection import Selection
from tilewright_app.studio.widgets.controls import Line, action, column, holding, row, split
from tilewright_app.studio.widgets.facts import FactTree
from tilewright_app.studio.widgets.histogram import Histogram

NARROW = 620
"""Below this width the weight goes under the facts."""


class InspectorPanel(Panel):
    title = "Inspector"

    def __init__(self, inspecting: Inspecting) -> None:
        super().__init__()
        self.inspecting, self.document = inspecting, inspecting.document
        self.heading, self.tree = Line(role="heading", indent=6), FactTree(self.title)
        self.weights, self.histogram, self.figures = QComboBox(), Histogram(), FactTree("Figures of the weight")
        self.weights.setAccessibleName("Weight")
        self.weights.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.figures.setTextElideMode(Qt.TextElideMode.ElideRight)
        self.figures.setMinimumHeight(self.fontMetrics().height())
        self.logarithmic = QCheckBox("Log")
        self.logarithmic.setToolTip("Count on a logarithmic scale, which shows rare values")
        self._description: Description | None = None
        self._visited: list[Subject] = []
        self._choices: list[int] = []
        self._add_tools()
        choosing = row(self.weights, self.logarithmic, margin=6)
        choosing.setStretch(0, 1)
        weight = column(choosing, self.histogram, self.figures, spacing=0)
        weight.setStretchFactor(self.histogram, 1)
        weight.addStretch()
        self._weight = holding(weight)
        self._body = split((self.tree, 5), (self._weight, 3))
        self.set_body(self._body, self.tree, {"histogram": self.histogram})
        self.tree.followed.connect(inspecting.select)
        self.logarithmic.toggled.connect(self.histogram.set_logarithmic)
        changes = inspecting.changed, self.document.selection_changed
        self.watch(self._ask, *changes, self.document.figures_changed)
        self.watch(self._fill, *changes)
        self.watch(self._show_weight, *changes, inspecting.weighed, self.weights.currentIndexChanged)

    def _add_tools(self) -> None:
        self.back = action(self, "Back", self._go_back, "arrow-left", "Alt+Left")
        self.back.setShortcutContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
        self.cut = action(self, "Cut before it", self.inspecting.cut, tip="Open what comes before the refused nodes")
        self.model = action(
            self, "Model", lambda: self.inspecting.select(Subject("model")), tip="The file's producer, opsets and ends"
        )
        self.tools.addAction(self.back)
        self.tools.addWidget(self.heading)
        self.tools.addActions([self.cut, self.model])
        self.cut.setVisible(False)

    def _go_back(self) -> None:
        if len(self._visited) > 1:
            self._visited.pop()
            self.inspecting.select(self._visited[-1])

    def _ask(self) -> None:
        """Not while the model opens, which needs the workers, unless the user has picked something."""
        if self.document.figures or self.document.selection != Selection():
            self.inspecting.ask()

    def _fill(self) -> None:
        inspecting = self.inspecting
        if inspecting.description is not self._description:
            self._description, self._visited, self._choices = inspecting.description, [], []
        if (facts := inspecting.facts) is None:
            self.show_placeholder(inspecting.problem or "Reading the file…")
            return
        self.show_body()
        subject = inspecting.subject
        if self._visited[-1:] != [subject]:
            self._visited = [*self._visited[-100:], subject]
        self.heading.say(
            self.document.source.path.name if subject.kind == "model" else facts.title(subject, brief_name)
        )
        self.tree.show_sections(facts.of(subject))
        self.back.setEnabled(len(self._visited) > 1)
        self.model.setEnabled(subject.kind != "model")
        is_refused = subject.kind == "node" and bool(facts.causes_in(subject.number))
        self.cut.setVisible(is_refused and inspecting.can_cut)
        self._offer(facts, facts.weights(subject))

    def _offer(self, facts: Facts, weights: list[int]) -> None:
        if weights != self._choices:
            self._choices = weights
            with QSignalBlocker(self.weights):
                self.weights.clear()
                self.weights.addItems([facts.title(Subject("tensor", k), brief_name) for k in weights])
        self._weight.setVisible(bool(weights))

    def _show_weight(self) -> None:
        if not self._choices:
            return
        self.inspecting.weigh(tensor := self._choices[self.weights.currentIndex()])
        found = self.inspecting.weights.get(tensor, "Reading the weight…")
        if isinstance(found, str):
            self.histogram.show_statistics(None, found)
        else:
            self.histogram.show_statistics(found, "It holds no finite numbers.")
        rows = [] if isinstance(found, str) else weight_facts(found)
        self.figures.show_sections({"": rows})
        self.figures.setMaximumHeight(max(4, len(rows)) * (self.fontMetrics().height() + 4) + 6)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._body.setOrientation(Qt.Orientation.Vertical if self.width() < NARROW else Qt.Orientation.Horizontal)
