"""Labels, buttons and actions. Qt reads markup in labels and tooltips, and `&` in titles; these keep text plain."""

import html
from collections.abc import Callable

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QAction, QKeySequence, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QHBoxLayout,
    QLabel,
    QLayout,
    QLineEdit,
    QMenu,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QSplitter,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from tilewright_app.studio.theme import set_symbol


def plain_tip(text: str) -> str:
    wrapping = "pre" if max(map(len, text.splitlines()), default=0) < 90 else "pre-wrap"
    return f"<p style='white-space:{wrapping}'>{html.escape(text)}</p>" if text else ""


def plain_title(text: str) -> str:
    return text.replace("&", "&&")


def set_role(widget: QWidget, role: str) -> None:
    """Picks one of the style sheet's looks."""
    if widget.property("role") != role:
        widget.setProperty("role", role)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def label(text: str = "", role: str = "", *, wrap: bool = False, scale: float = 1) -> QLabel:
    result = QLabel(text)
    result.setTextFormat(Qt.TextFormat.PlainText)
    result.setProperty("role", role)
    result.setWordWrap(wrap)
    if scale != 1:
        font = result.font()
        font.setPointSizeF(font.pointSizeF() * scale)
        result.setFont(font)
    return result


class Line(QLabel):
    """One line of text that takes what room there is, and ends in an ellipsis if that is too little."""

    def __init__(self, text: str = "", role: str = "", *, indent: int = 0) -> None:
        super().__init__()
        if indent:
            self.setContentsMargins(indent, 3, indent, 3)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.say(text, role)

    def say(self, text: str, role: str | None = None) -> None:
        self.setText(text.replace("\n", " "))
        self.setToolTip(plain_tip(text))
        if role is not None:
            set_role(self, role)

    def sizeHint(self) -> QSize:
        return QSize(40, super().sizeHint().height())

    def minimumSizeHint(self) -> QSize:
        return self.sizeHint()

    def paintEvent(self, event: QPaintEvent) -> None:
        area = self.contentsRect()
        text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, area.width())
        with QPainter(self) as painter:
            painter.drawText(area, self.alignment(), text)


class Choice(QComboBox):
    """As wide as what is chosen, where Qt's is as wide as its longest entry, or cuts that."""

    MOST_LETTERS = 28

    def __init__(self) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.currentTextChanged.connect(self.updateGeometry)

    def sizeHint(self) -> QSize:
        text = self.fontMetrics().horizontalAdvance(self.currentText()[: self.MOST_LETTERS])
        return QSize(text + 36, super().sizeHint().height())

    def minimumSizeHint(self) -> QSize:
        return self.sizeHint()

    def showPopup(self) -> None:
        self.view().setMinimumWidth(self.view().sizeHintForColumn(0) + 24)
        super().showPopup()


def button(text: str, run: Callable[[], object], symbol: str = "", *, primary: bool = False) -> QPushButton:
    result = QPushButton(plain_title(text))
    result.clicked.connect(lambda: run())
    result.setAutoDefault(False)
    if primary:
        result.setProperty("role", "primary")
    if symbol:
        set_symbol(result, symbol, "on_accent" if primary else "muted")
    return result


def action(
    owner: QWidget, text: str, run: Callable[[], object], symbol: str = "", keys: str = "", tip: str = ""
) -> QAction:
    """An action whose shortcut works wherever `owner` is visible."""
    result = QAction(plain_title(text), owner)
    result.triggered.connect(lambda: run())
    result.setToolTip(plain_tip((tip or text) + (f" ({keys})" if keys else "")))
    if symbol:
        set_symbol(result, symbol)
    if keys:
        result.setShortcut(QKeySequence(keys))
        owner.addAction(result)
    return result


def menu_button(menu: QMenu, title: str, symbol: str = "") -> QToolButton:
    """Shows the symbol if it has one, and else the title."""
    result = QToolButton(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
    result.setText(f"{title} ▾")
    result.setAccessibleName(title)
    result.setMenu(menu)
    if symbol:
        result.setToolTip(title)
        set_symbol(result, symbol)
    return result


def search_field(hint: str) -> QLineEdit:
    field = QLineEdit()
    field.setPlaceholderText(hint)
    field.setAccessibleName(hint)
    field.setClearButtonEnabled(True)
    return field


def row(*parts: QWidget | QLayout | None, margin: int = 0, spacing: int = 6) -> QBoxLayout:
    """Parts from left to right; None is a gap that stretches."""
    return _filled(QHBoxLayout(), parts, margin, spacing)


def column(*parts: QWidget | QLayout | None, margin: int = 0, spacing: int = 6) -> QBoxLayout:
    return _filled(QVBoxLayout(), parts, margin, spacing)


def _filled(layout: QBoxLayout, parts: tuple[QWidget | QLayout | None, ...], margin: int, spacing: int) -> QBoxLayout:
    layout.setContentsMargins(margin, margin, margin, margin)
    layout.setSpacing(spacing)
    for part in parts:
        if part is None:
            layout.addStretch(1)
        elif isinstance(part, QLayout):
            layout.addLayout(part)
        else:
            layout.addWidget(part)
    return layout


def holding(layout: QLayout) -> QWidget:
    widget = QWidget()
    widget.setLayout(layout)
    return widget


def scrolling(sheet: QWidget) -> QScrollArea:
    """A page that is as wide as there is room, and scrolls if it is then too tall."""
    area = QScrollArea(widgetResizable=True)
    area.setObjectName("page")
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    area.setWidget(sheet)
    sheet.setObjectName("sheet")
    return area


def split(*parts: tuple[QWidget, int], vertical: bool = False) -> QSplitter:
    """Widgets side by side, each with its share of the room."""
    splitter = QSplitter(Qt.Orientation.Vertical if vertical else Qt.Orientation.Horizontal)
    splitter.setHandleWidth(1)
    for widget, _ in parts:
        splitter.addWidget(widget)
    splitter.setSizes([1000 * share for _, share in parts])
    return splitter
