"""A dialog with labelled fields. A refusal is shown in it, and keeps it open with all that was typed."""

from PySide6.QtCore import QSize, Qt
from PySide6.QtWidgets import QDialog, QDialogButtonBox, QFormLayout, QFrame, QScrollArea, QWidget

from tilewright.errors import UserError
from tilewright_app.studio.widgets.controls import action, column, holding, label
from tilewright_app.studio.widgets.screen import room_for


class Form(QDialog):
    def __init__(self, parent: QWidget | None, title: str, introduction: str, verb: str) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(540)
        self.fields = QFormLayout()
        self.fields.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self.fields.setContentsMargins(0, 0, 0, 0)
        self.fields.setSpacing(10)
        self._scroll = _Fields(holding(self.fields))
        self.problem = label(role="bad", wrap=True)
        self.problem.hide()
        self.buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        self.confirm = self.buttons.addButton(verb, QDialogButtonBox.ButtonRole.AcceptRole)
        self.confirm.setProperty("role", "primary")
        self.buttons.accepted.connect(self.accept)
        self.buttons.rejected.connect(self.reject)
        parts = (label(introduction, "muted", wrap=True), self._scroll, self.problem, self.buttons)
        self.setLayout(column(*parts, margin=16, spacing=12))
        self.confirm.setDefault(True)  # Only once it lies in the dialog, or Enter would press the first button.
        for keys in ("Ctrl+Return", "Ctrl+Enter"):
            action(self, verb, self.confirm.click, keys=keys)

    def setVisible(self, visible: bool) -> None:
        """As large as its fields ask, within the screen. Qt would stop at two thirds of that."""
        if visible and not self.isVisible():
            self._resize()
        super().setVisible(visible)

    def _resize(self) -> None:
        self.ensurePolished()
        self._scroll.updateGeometry()
        width = min(max(self.sizeHint().width(), self.minimumWidth()), room_for(self).width())
        self.resize(width, min(self.heightForWidth(width), room_for(self).height()))

    def submit(self) -> None:
        """Acts on the fields, or raises UserError."""
        raise NotImplementedError

    def complain(self, error: UserError) -> None:
        self.problem.setText(str(error))
        self.problem.show()
        self._resize()

    def accept(self) -> None:
        try:
            self.submit()
        except UserError as error:
            self.complain(error)
        else:
            super().accept()


class _Fields(QScrollArea):
    """Scrolls only where the screen is too small, as for a decoder's sixty inputs."""

    def __init__(self, fields: QWidget) -> None:
        super().__init__(widgetResizable=True)
        self._fields = fields
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setWidget(fields)

    def sizeHint(self) -> QSize:
        return self._fields.sizeHint() + QSize(self.verticalScrollBar().sizeHint().width(), 0)
