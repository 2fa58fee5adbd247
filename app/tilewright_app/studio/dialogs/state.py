"""What a library keeps from call to call: a decoder's caches, and a streaming model's states."""

from PySide6.QtWidgets import QLineEdit, QPlainTextEdit, QWidget

from tilewright.api.flags import FLAGS
from tilewright.api.sources import with_state
from tilewright.errors import UserError
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.document import Document

USUAL_CONTEXT = 1024
INTRODUCTION = (
    "With a context, the library keeps a decoder's keys and values for that many positions, and a call brings only new "
    "tokens. A state is an output that the next call gets as an input; write one OUTPUT=INPUT a line."
)


class StateDialog(Form):
    def __init__(self, parent: QWidget, document: Document, *, is_decoder: bool = False) -> None:
        super().__init__(parent, f"State of {document.source.path.name}", INTRODUCTION, "Open")
        self._document, source = document, document.source
        self.positions = QLineEdit(str(source.positions or (USUAL_CONTEXT if is_decoder else "")))
        self.positions.setPlaceholderText("None, for a model that is no decoder")
        self.states = QPlainTextEdit("\n".join(FLAGS["state"].texts_of(source.states)), tabChangesFocus=True)
        self.states.setMaximumHeight(5 * self.states.fontMetrics().lineSpacing())
        for title, field in (("&Context", self.positions), ("&States", self.states)):
            field.setAccessibleName(title.removeprefix("&"))
            self.fields.addRow(title, field)
        self.positions.setFocus()
        self.positions.selectAll()

    def submit(self) -> None:
        try:
            context = FLAGS["context"].parse(self.positions.text()) if self.positions.text().strip() else None
            states = FLAGS["state"].value_of([line for line in self.states.toPlainText().splitlines() if line.strip()])
        except ValueError as error:
            raise UserError(str(error)) from error
        self._document.open(with_state(self._document.source, context, states))
