"""Starts the studio."""

import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import QEvent, Qt, QTimer, Signal
from PySide6.QtGui import QFileOpenEvent
from PySide6.QtWidgets import QApplication

from tilewright.api.options import Machine, Source
from tilewright_app.studio.interpreter import favour_the_window
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.theme import THEMES, application, apply_theme
from tilewright_app.studio.window import Window


class Application(QApplication):
    file_opened = Signal(Path)

    def event(self, event: QEvent) -> bool:
        """The Finder hands files over as events. macOS also turns a program's own arguments into them."""
        if isinstance(event, QFileOpenEvent) and event.file() not in ("", *sys.argv):
            self.file_opened.emit(Path(event.file()))
        return super().event(event)


def start(machine: Machine, db: Path | None = None, sources: Sequence[Source] = ()) -> Window:
    """A window on show, in an application that already exists. It opens what was open before, and then the sources."""
    favour_the_window()
    _apply_chosen_theme()
    window = Window(machine, db)
    window.show()
    QTimer.singleShot(0, window, partial(window.session.begin, partial(window.open_given, sources)))
    return window


def run(sources: Sequence[Source] = (), machine: Machine | None = None, db: Path | None = None) -> int:
    app = application() if QApplication.instance() else Application(sys.argv[:1])
    app.setApplicationName("Tilewright")
    app.setDesktopFileName("tilewright")
    app.styleHints().colorSchemeChanged.connect(_apply_chosen_theme)
    window = start(machine or Machine(), db, sources)
    if isinstance(app, Application):
        app.file_opened.connect(window.open_path, Qt.ConnectionType.QueuedConnection)
    sys.excepthook = window.own_up
    # Python handles a signal only while it runs, so a timer keeps it running.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: QTimer.singleShot(0, window.close))
    heartbeat = QTimer(window, interval=300)
    heartbeat.timeout.connect(lambda: None)
    heartbeat.start()
    return app.exec()


def _apply_chosen_theme() -> None:
    name = Preferences().text("theme")
    apply_theme(name if name in THEMES else THEMES[0])
