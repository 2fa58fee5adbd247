"""Finds text that cannot be read whole, and widgets that overhang."""

from PySide6.QtCore import QRect, QSize
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractScrollArea,
    QComboBox,
    QHeaderView,
    QLabel,
    QLineEdit,
    QSpinBox,
    QStyle,
    QStyleOptionComboBox,
    QTabBar,
    QWidget,
)

from tilewright_app.studio.widgets.controls import Line

ROOM = QSize(1366 - 16, 768 - 48 - 39)
"""What a screen of 1366×768 leaves inside a window's frame, above a task bar."""


def faults_of(window):
    """A `Line` tells of changing things, such as a path, and may end in an ellipsis, since its tooltip has it whole."""
    found = []
    if window.size().expandedTo(window.minimumSizeHint()).expandedTo(ROOM) != ROOM:
        found.append(f"{window.size()} overhangs")
    for widget in window.findChildren(QWidget):
        if widget.isVisible() and widget.window() is window and not widget.visibleRegion().isEmpty():
            found += [f"{type(widget).__name__} {fault}" for fault in _faults(widget)]
    return found


def _faults(widget):
    width = widget.fontMetrics().horizontalAdvance
    parent = widget.parentWidget()
    if not isinstance(parent.parentWidget(), QAbstractScrollArea) and not parent.rect().contains(widget.geometry()):
        yield f"{widget.accessibleName()!r} at {widget.geometry()} overhangs {parent.rect()}"
    match widget:
        case Line():
            pass
        case QLabel() if widget.wordWrap():
            if widget.heightForWidth(widget.width()) > widget.height():
                yield f"{widget.text()!r} lacks lines"
        case QAbstractButton() if widget.objectName() == "qt_toolbar_ext_button":
            yield "hides tools that have no room"
        case QLabel() | QAbstractButton():
            if widget.text() and widget.sizeHint().width() > widget.width():
                yield f"{widget.text()!r} is cut"
        case QComboBox():
            option = QStyleOptionComboBox()
            widget.initStyleOption(option)
            control, part = QStyle.ComplexControl.CC_ComboBox, QStyle.SubControl.SC_ComboBoxEditField
            if width(widget.currentText()) > widget.style().subControlRect(control, option, part, widget).width():
                yield f"{widget.currentText()!r} is cut"
        case QLineEdit():
            text = widget.text() if isinstance(parent, QSpinBox) else "" if widget.text() else widget.placeholderText()
            if width(text) > widget.width() - (0 if isinstance(parent, QSpinBox) else 14):
                yield f"{text!r} is cut"
        case QTabBar():
            whole = QRect(0, 0, widget.width(), 999)
            tabs = [widget.tabRect(n) for n in range(widget.count()) if widget.isTabVisible(n)]
            if widget.sizeHint().width() > widget.width() or not whole.contains(tabs[-1]):
                yield f"{[widget.tabText(n) for n in range(widget.count())]} has too little room"
        case QHeaderView():
            for n in range(widget.count()):
                title = str(widget.model().headerData(n, widget.orientation()) or "")
                if not widget.isSectionHidden(n) and width(title) + 12 > widget.sectionSize(n):
                    yield f"{title!r} is cut"
            if widget.length() > widget.width():
                yield f"of {parent.accessibleName()!r} is {widget.length() - widget.width()} pixels too wide"
