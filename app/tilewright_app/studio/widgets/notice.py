"""A strip that says what happened, in place, with buttons for the ways on."""

from collections.abc import Callable, Mapping

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QPushButton, QScrollArea, QToolButton

from tilewright_app.studio.theme import set_symbol
from tilewright_app.studio.widgets.controls import button, label, row, set_role

Ways = Mapping[str, Callable[[], object]]
MOST_LINES = 7


class Notice(QFrame):
    def __init__(self, *, dismissable: bool = True) -> None:
        super().__init__()
        self.setObjectName("notice")
        self.message = label(wrap=True)
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._scroll = QScrollArea(widgetResizable=True)
        self._scroll.setFrameShape(QFrame.Shape.NoFrame)
        self._scroll.setWidget(self.message)
        self._scroll.viewport().setAutoFillBackground(False)
        self._scroll.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.message.setAutoFillBackground(False)
        self.buttons: dict[str, QPushButton] = {}
        self._ways = row()
        dismiss = QToolButton()
        dismiss.setAccessibleName("Dismiss")
        dismiss.clicked.connect(self.hide)
        set_symbol(dismiss, "close")
        layout = row(self._scroll, self._ways, dismiss)
        layout.setContentsMargins(12, 4, 6, 4)
        self.setLayout(layout)
        dismiss.setVisible(dismissable)
        self.hide()

    def tell(self, text: str, ways: Ways | None = None, role: str = "") -> None:
        self.message.setText(text)
        set_role(self, role)
        for old in self.buttons.values():
            old.hide()
            old.deleteLater()
        self.buttons = {title: button(title, run) for title, run in (ways or {}).items()}
        for new in self.buttons.values():
            self._ways.addWidget(new)
        parent = self.parentWidget()
        room = max(
            200, (parent.width() if parent else 0) - 80 - sum(b.sizeHint().width() for b in self.buttons.values())
        )
        height = min(self.message.heightForWidth(room), MOST_LINES * self.fontMetrics().lineSpacing())
        self._scroll.setFixedHeight(height + 6)
        self.setFixedHeight(max(height + 14, self.fontMetrics().height() + 20))
        self.show()

    def warn(self, text: str, ways: Ways | None = None) -> None:
        self.tell(text, ways, "bad")
