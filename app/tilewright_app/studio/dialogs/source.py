"""Questions about how a model is read: where to cut it, and custom rules for its stages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QCompleter, QPlainTextEdit, QWidget

from tilewright.api.sources import tensor_names
from tilewright.api.suggestions import rule_names
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.document import Document
from tilewright_app.studio.widgets.controls import label, search_field


class CutDialog(Form):
    def __init__(self, parent: QWidget, document: Document, suggested: Sequence[str] = ()) -> None:
        introduction = (
            "Only what lies between these tensors is compiled: a detector without its last steps, say. "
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
        self.stage.addItem("The one that does most of the work", figures.workload.form)
        for stage in figures.workload.dag.stages:
            self.stage.addItem(f"{stage.name} ({stage.label})", f"{figures.workload.form}:{stage.name}")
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
