"""Keeping windows on a small screen."""

from PySide6.QtCore import QSize
from PySide6.QtWidgets import QWidget

FRAME = QSize(16, 48)
"""The most that a desktop adds. It tells how much only once the window is on show."""


def room_for(window: QWidget) -> QSize:
    return window.screen().availableSize() - FRAME


def keep_on_screen(window: QWidget) -> None:
    """Makes a window that is not yet on show small enough, and moves it in if need be."""
    size, area = window.size().boundedTo(room_for(window)), window.screen().availableGeometry()
    if size != window.size() and not (window.isMaximized() or window.isFullScreen()):
        window.resize(size)
        window.move(area.topLeft())
