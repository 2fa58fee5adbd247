"""A dialog with labelled fields. A refusal is shown in it, and keeps it open with all that was typed."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QDialogButtonBox, QFormLayout, QWidget

from tilewright.errors import UserError
from tilewright_app.studio.widgets.controls import action, column, label


class Form(QDialog):
    def __init__(self, parent: QWidget | None, title: str, introduction: str, verb: str) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(540)
        self.fields = QFormLayout()
        self.fields.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self.problem = label(role="bad", wrap=True)
        self.problem.hide()
        self.buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        self.confirm = self.buttons.addButton(verb, QDialogButtonBox.ButtonRole.AcceptRole)
        self.confirm.setProperty("role", "primary")
        self.buttons.accepted.connect(self.accept)
        self.buttons.rejected.connect(self.reject)
        parts = (label(introduction, "muted", wrap=True), self.fields, self.problem, self.buttons)
        self.setLayout(column(*parts, margin=16, spacing=12))
        self.confirm.setDefault(True)  # Only once it lies in the dialog, or Enter would press the first button.
        for keys in ("Ctrl+Return", "Ctrl+Enter"):
            action(self, verb, self.confirm.click, keys=keys)

    def submit(self) -> None:
        """Acts on the fields, or raises UserError."""
        raise NotImplementedError

    def complain(self, error: UserError) -> None:
        self.problem.setText(str(error))
        self.problem.show()

    def accept(self) -> None:
        try:
            self.submit()
        except UserError as error:
            self.complain(error)
        else:
            super().accept()
