"""Works the real window as a person would: by drops, clicks, drags and keys."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from PySide6.QtCore import QEvent, QEventLoop, QMimeData, QPoint, QPointF, Qt, QTimer, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QDialog, QFileDialog, QLineEdit, QMenu
from shiboken6 import isValid

from tests.processes import PATIENCE
from tilewright.api.options import Machine
from tilewright.records.database import Records
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.studio.dialogs.shapes import ShapesDialog
from tilewright_app.studio.main import start

LEFT = Qt.MouseButton.LeftButton
CONTROL = Qt.KeyboardModifier.ControlModifier
PLAIN = Qt.KeyboardModifier.NoModifier


def pause(seconds):
    """Runs the event loop. Unlike QTest.qWait, it lets other threads have the interpreter."""
    loop = QEventLoop()
    QTimer.singleShot(round(1000 * seconds), loop.quit)
    loop.exec()


def wait_until(condition, seconds=PATIENCE, every=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the studio did not get there in time"
        pause(every)
    return result


def click(widget, point=None, modifiers=PLAIN):
    QTest.mouseClick(widget, LEFT, modifiers, widget.rect().center() if point is None else point)


def click_row(table, row, modifiers=PLAIN):
    item = table.topLevelItem(row)
    table.scrollToItem(item)
    click(table.viewport(), QPoint(10, table.visualItemRect(item).center().y()), modifiers)


def click_card(view, key, chip=None):
    """On its title, or on the chip of that key."""
    view.reveal(number := view.scene.numbers[key])
    point = view.point_of(number)
    for x, y, width, height in (box for own, box in view.scene.chips[number] if own.key == chip):
        point += (QPointF(x + width / 2 - view.scene.boxes[number][2] / 2, y + height / 2 - 10) * view.zoom).toPoint()
    click(view, point)


def drag(widget, start, end):
    QTest.mousePress(widget, LEFT, PLAIN, start)
    QTest.mouseMove(widget, (start + end) / 2)
    QTest.mouseMove(widget, end)
    QTest.mouseRelease(widget, LEFT, PLAIN, end)


def type_into(field, text):
    field.selectAll()
    QTest.keyClicks(field, text)


def pick(box, text):
    """Chooses an entry of a combo box from its list."""
    assert box.findText(text) >= 0
    box.showPopup()
    box.view().setCurrentIndex(box.model().index(box.findText(text), 0))
    QTest.keyClick(box.view(), Qt.Key.Key_Return)


def press(key, modifiers=PLAIN):
    """Wherever the keyboard is."""
    pause(0.01)
    QTest.keyClick(QApplication.focusWidget() or QApplication.activeWindow(), key, modifiers)


def entries(menu):
    """A menu's actions by their text, as it shows them when opened."""
    if isinstance(menu, QMenu):
        menu.aboutToShow.emit()
    return {action.text(): action for action in menu.actions()}


def look_around(workspace, turn, seconds):
    """Shows the next view, and on every third turn selects the next kernel."""
    workspace.docks.bring_forward(workspace.panels[turn % len(workspace.panels)].title)
    pause(seconds / 2)
    table = workspace.kernels.table
    click_row(table, turn // 3 % len(table.rows))
    pause(seconds / 2)


class Studio:
    def __init__(self, size=(1366, 768), threads=1, db=None):
        self.db, self.machine = db, Machine(threads=threads)
        self.window = start(self.machine, db)
        if size:
            self.window.resize(*size)
        self.window.activateWindow()
        pause(0.02)

    def drop(self, path):
        """Returns the workspace in front afterwards, if there is one."""
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(str(path))])
        place, copy = self.window.rect().center(), Qt.DropAction.CopyAction
        for event in (
            QDragEnterEvent(QPointF(place), copy, data, LEFT, PLAIN),
            QDropEvent(QPointF(place), copy, data, LEFT, PLAIN),
        ):
            QApplication.sendEvent(self.window, event)
        return self.window.workspace

    def open(self, path):
        workspace = self.drop(path)
        self.settle()
        assert workspace.document.figures, workspace.notice.message.text()
        return workspace

    def open_with_usual_shapes(self, path):
        """Takes the shapes that the studio proposes, if it asks."""
        workspace = self.drop(path)
        self.settle()
        if not workspace.document.figures:
            click(self.dialog(ShapesDialog).confirm)
            self.settle()
        return workspace

    def wait_for_graph(self):
        wait_until(lambda: self.window.workspace and self.window.workspace.graph.view.scene.cards)
        return self.window.workspace

    def settle(self, seconds=PATIENCE):
        """Waits until the engine has answered everything, and the views have caught up."""
        for _ in range(3):
            wait_until(lambda: self.window.client.idle, seconds)
            pause(0.01)

    def show(self, panel):
        self.window.workspace.docks.bring_forward(panel.title)
        self.settle()
        return panel

    def press(self, key, modifiers=PLAIN):
        self.window.activateWindow()
        pause(0.01)
        QTest.keyClick(QApplication.focusWidget() or self.window, key, modifiers)

    def dialog(self, kind=QDialog):
        return wait_until(lambda: next((d for d in self.window.findChildren(kind) if d.isVisible()), None))

    def start_tuning(self, seconds):
        controls = self.window.workspace.controls
        controls.seconds.setValue(seconds)
        click(controls.tune)

    def tune(self, seconds):
        self.start_tuning(seconds)
        self.settle(seconds + PATIENCE)

    def tune_until(self, condition):
        self.start_tuning(600)
        wait_until(condition)
        click(self.window.workspace.controls.stop)
        self.settle()

    def export(self, folder):
        click(self.window.workspace.controls.export)
        dialog = self.dialog(ExportDialog)
        type_into(dialog.folder, str(folder))
        click(dialog.confirm)
        self.settle()

    def choose(self, *titles):
        """Follows the menu bar's entries by their titles, and triggers the last."""
        entry = entries(self.window.menuBar())[titles[0]]
        for title in titles[1:]:
            entry = entries(entry.menu())[title]
        assert entry.isEnabled()
        entry.trigger()

    def give_file(self, path):
        """Answers the file dialog that is open."""
        dialog = self.dialog(QFileDialog)
        dialog.findChild(QLineEdit, "fileNameEdit").setText(str(path))
        dialog.accept()
        pause(0.01)

    def stored(self):
        """The ids of the trials in the database."""
        with Records(self.db) as records:
            return {trial.id for trial in records.trials()}

    def empty(self):
        for dialog in self.window.findChildren(QDialog):
            dialog.reject()
        for page in self.window.pages:
            self.window.close_page(page)
        self.window.machine = self.machine
        self.settle()

    def close(self):
        if isValid(self.window):
            self.window.close()
            self.window.deleteLater()
            QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)


@contextlib.contextmanager
def scratch_studio(size=(1366, 768), threads=1, db=None):
    """For benchmarks: a window with settings of its own, on the display if there is one."""
    os.environ.setdefault("QT_QPA_PLATFORM", "xcb" if os.environ.get("DISPLAY") else "offscreen")
    _application = QApplication.instance() or QApplication([])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_DATA"] = folder
        with contextlib.closing(Studio(size, threads, db or Path(folder) / "records.db")) as studio:
            yield studio
