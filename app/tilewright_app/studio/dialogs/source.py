"""Questions about how a model is read: its shapes, where to cut it, and custom rules for its stages."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QCompleter, QLineEdit, QPlainTextEdit, QWidget

from tilewright.api.sources import tensor_names
from tilewright.api.suggestions import rule_names
from tilewright.errors import UserError
from tilewright.importers.shapes import UNNAMED, DeclaredInput, fixed_shapes, proposed_shapes
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.document import Document
from tilewright_app.studio.widgets.controls import label, row, search_field


class ShapesDialog(Form):
    """A named dimension that is typed once is filled in wherever that name appears."""

    def __init__(self, parent: QWidget, document: Document, inputs: Sequence[DeclaredInput]) -> None:
        introduction = (
            "This model leaves some sizes open. Tilewright compiles for fixed shapes: give those you will use."
        )
        super().__init__(parent, f"Shapes of {document.source.path.name}", introduction, "Open")
        self._document, self._inputs = document, inputs
        self.shapes: dict[str, QLineEdit] = {}
        self._typed: dict[str, tuple[int, ...]] = {}
        """In the order of their last edits."""
        usual = proposed_shapes(inputs, {}) | dict(document.source.shapes)
        for item in inputs:
            field = QLineEdit("x".join(map(str, usual[item.name])), placeholderText="1x128")
            field.setAccessibleName(item.name)
            field.textEdited.connect(partial(self._spread, item))
            self.shapes[item.name] = field
            self.fields.addRow(label(item.name), row(field, label(f"{item.dtype} {item.describe()}", "muted")))
        if inputs:
            self.shapes[inputs[0].name].setFocus()

    def _spread(self, edited: DeclaredInput, text: str) -> None:
        """The sizes that depend on those that were typed follow them. The others stay."""
        shape = _shape(text)
        if shape is None or len(shape) != len(edited.dimensions or shape):
            return
        before = proposed_shapes(self._inputs, self._typed)
        self._typed.pop(edited.name, None)
        self._typed[edited.name] = shape
        for name, after in proposed_shapes(self._inputs, self._typed).items():
            shown = _shape(self.shapes[name].text()) or ()
            if name != edited.name and len(shown) == len(after):
                named = next(item.dimensions for item in self._inputs if item.name == name) or shown
                sizes = zip(named, shown, before[name], after, strict=True)
                follows = set(edited.dimensions or ()) - {UNNAMED}
                kept = (new if new != old or d in follows else own for d, own, old, new in sizes)
                self.shapes[name].setText("x".join(map(str, kept)))

    def submit(self) -> None:
        given = {}
        for name, field in self.shapes.items():
            if (shape := _shape(field.text())) is None:
                raise UserError(f"'{field.text()}' is not a shape for {name}; write whole numbers, as in 1x128")
            given[name] = shape
        source = self._document.source
        self._document.open(replace(source, shapes={**source.shapes, **fixed_shapes(self._inputs, given)}))


def _shape(text: str) -> tuple[int, ...] | None:
    sizes = re.split(r"[\sx×,*]+", text.strip(" ()[]").lower())
    return tuple(map(int, sizes)) if all(size.isdecimal() and len(size) < 19 for size in sizes) else None


class CutDialog(Form):
    def __init__(self, parent: QWidget, document: Document, suggested: Sequence[str] = ()) -> None:
        introduction = (
            "Only what lies between these tensors is compiled: a detector without its NonMaxSuppression, say. "
            "Write one name a line; Ctrl+Enter then cuts. An empty list keeps the model's own ends."
        )
        super().__init__(parent, "Cut the graph", introduction, "Cut")
        self._document, source = document, document.source
        self.inputs, self.outputs = (
            self._list("New inputs", source.cut_inputs),
            self._list("New outputs", suggested or source.cut_outputs),
        )
        self.confirm.setFocus()

    def _list(self, title: str, names: Sequence[str]) -> QPlainTextEdit:
        text, finder = QPlainTextEdit("\n".join(names), tabChangesFocus=True), search_field("Find a tensor to add")
        text.setAccessibleName(title)
        text.setMaximumHeight(5 * text.fontMetrics().lineSpacing())

        def offer(known: list[str]) -> None:
            completer = QCompleter(known, finder, filterMode=Qt.MatchFlag.MatchContains)
            completer.setCaseSensitivity(Qt.CaseSensitivity.CaseInsensitive)
            completer.activated.connect(text.appendPlainText)
            completer.activated.connect(finder.clear, Qt.ConnectionType.QueuedConnection)
            finder.returnPressed.connect(
                lambda: text.appendPlainText(finder.text()) if finder.text() in known else None
            )
            finder.setCompleter(completer)

        source = self._document.source
        self._document.client.background.run(
            finder, "names", partial(tensor_names, source.path, source.signature), offer
        )
        self.fields.addRow(title, text)
        self.fields.addRow("", finder)
        return text

    def submit(self) -> None:
        inputs, outputs = (
            tuple(dict.fromkeys(filter(str.strip, text.toPlainText().splitlines())))
            for text in (self.inputs, self.outputs)
        )
        self._document.open(replace(self._document.source, cut_inputs=inputs, cut_outputs=outputs))


class RuleDialog(Form):
    """Marks the selected stage, or else the selected kernel's main stage."""

    def __init__(self, parent: QWidget, document: Document) -> None:
        keys = ", ".join(document.target.keys if document.target else ())
        introduction = (
            f"The next search tries the rule KEY.NAME for each of the target's keys in turn: {keys}. "
            "Its schedules join the others. None opts out of a rule, and an empty name takes the mark away."
        )
        super().__init__(parent, "Schedule rule", introduction, "Mark")
        self._document, figures = document, document.kernel_figures
        assert figures is not None
        self.stage, self.rule = QComboBox(), QComboBox(editable=True)
        self.stage.addItem("The one that does most of the work", figures.workload.hash)
        for stage in figures.workload.dag.stages:
            self.stage.addItem(f"{stage.name} ({stage.label})", f"{figures.workload.hash}:{stage.name}")
        self.rule.addItems([*sorted({name.partition(".")[2] for name in rule_names()}), "None"])
        self.stage.currentIndexChanged.connect(self._show_mark)
        self._show_mark()
        self.fields.addRow("Kernel", label(f"{figures.label} {figures.shape}", wrap=True))
        self.fields.addRow("&Stage", self.stage)
        self.fields.addRow("schedule_&rule", self.rule)
        self.rule.setFocus()

    def _show_mark(self) -> None:
        self.rule.setCurrentText(self._document.source.schedule_rules.get(self.stage.currentData(), "") or "")

    def submit(self) -> None:
        rules = {**self._document.source.schedule_rules, self.stage.currentData(): self.rule.currentText().strip()}
        self._document.open(replace(self._document.source, schedule_rules={k: v for k, v in rules.items() if v != ""}))
