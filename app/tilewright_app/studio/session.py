"""Keeps a note of what is open as it changes, and opens the same at the next start, however this one ends."""

import contextlib
from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QLockFile, QObject, QTimer
from PySide6.QtWidgets import QTabWidget

from tilewright.api.projects.session import (
    Document,
    Opened,
    opened_in,
    read_session,
    session_of,
    session_path,
    write_session,
)
from tilewright.errors import UserError
from tilewright.service import commands
from tilewright_app.studio.client import Client
from tilewright_app.studio.projects import Projects
from tilewright_app.studio.welcome import Welcome
from tilewright_app.studio.workspace import Workspace


class Session(QObject):
    """Of several windows, the first keeps it. Its note says while it is restoring, so that a crash is not repeated."""

    def __init__(self, tabs: QTabWidget, client: Client, projects: Projects, welcome: Welcome) -> None:
        super().__init__(tabs)
        self._tabs, self._client, self._projects, self._welcome = tabs, client, projects, welcome
        self._lock = QLockFile(f"{session_path()}.lock")
        self._lock.setStaleLockTime(0)
        self._is_keeping = self._is_reading = False
        self._restoring: list[Workspace] = []
        self._written: Document = {}
        self._held_back: Document = {}
        self._soon = QTimer(self, singleShot=True, interval=0)
        self._soon.timeout.connect(self._write)
        self._watch = QTimer(self, interval=200)
        self._watch.timeout.connect(self._check_restored)

    def begin(self, then: Callable[[], object]) -> None:
        with contextlib.suppress(OSError):
            session_path().parent.mkdir(parents=True, exist_ok=True)
        self._is_keeping = self._lock.tryLock(0)
        earlier = read_session() if self._is_keeping else {}
        if earlier.get("open") and not earlier["restoring"]:
            self._restore(earlier, then)
            return
        if earlier.get("open"):
            self._held_back = earlier
            message = "The studio ended while it was opening your earlier work, so it has left that closed."
            self._welcome.notice.warn(message, {"Open it again": partial(self._restore, earlier, lambda: None)})
        then()

    def note_change(self) -> None:
        self._soon.start()

    def end(self) -> None:
        self._restoring = []
        if self._is_reading:
            self._store(self._written | {"restoring": False})
        self._write()
        self._is_keeping = False
        self._lock.unlock()

    def _restore(self, earlier: Document, then: Callable[[], object]) -> None:
        warnings: list[str] = []

        def show(found: list[Opened]) -> None:
            paths = {project.file.path for project in self._projects.all}
            new = (opened for opened in found if not (opened.project and opened.project.path in paths))
            self._restoring = [workspace for opened in new for workspace in self._projects.show(opened)]
            self._is_reading = False
            self._watch.start()
            front = self._restoring[earlier["front"] :][:1] if earlier["front"] >= 0 and not warnings else []
            self._tabs.setCurrentWidget(front[0] if front else self._welcome)
            if warnings:
                self._welcome.notice.warn("\n".join(warnings))
            then()

        self._welcome.notice.hide()
        self._held_back, self._is_reading = {}, True
        self._store(earlier | {"restoring": True})
        self._client.background.run(self, "session", partial(opened_in, earlier, warnings.append), show)

    def _check_restored(self) -> None:
        pages = [self._tabs.widget(number) for number in range(self._tabs.count())]
        busy = (event.command for w in self._restoring if w in pages for event in w.document.activities.values())
        if self._client.background.idle and not any(isinstance(command, commands.Open) for command in busy):
            self._watch.stop()
            self._restoring = []
            self._write()

    def _write(self) -> None:
        """What was held back, or is still being read, is not written over until something else is open."""
        if self._is_reading or not self._is_keeping:
            return
        opened = self._projects.opened()
        if self._held_back and not opened:
            return
        pages, page = [w for _, own in opened for w in own], self._tabs.currentWidget()
        front = next((at for at, workspace in enumerate(pages) if workspace is page), -1)
        self._store(session_of([each for each, _ in opened], front) | {"restoring": bool(self._restoring)})

    def _store(self, document: Document) -> None:
        if document != self._written:
            with contextlib.suppress(UserError):  # A full disk must not keep the user from working.
                write_session(document)
                self._written = document
