"""Enter accepts a dialog, and a shortcut acts on the model in front."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QDialog, QDockWidget

from tests.app.studio.driver import CONTROL, LEFT, PLAIN, click, pause, press, wait_until
from tests.small_models import write_dense
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.dialogs.limits import LimitsDialog
from tilewright_app.studio.dialogs.source import CutDialog
from tilewright_app.studio.dialogs.step import StepDialog


def outcome_of(dialog, key, modifiers=PLAIN):
    outcomes = []
    dialog.finished.connect(outcomes.append)
    dialog.activateWindow()
    press(key, modifiers)
    return outcomes


def test_enter_accepts_every_dialog(studio, tmp_path, monkeypatch):
    workspace = studio.drop(write_dense(tmp_path / "dynamic.onnx", "batch"))
    openers = [
        lambda: None,
        workspace.ask_where_to_cut,
        workspace.ask_for_rule,
        workspace.edit_profile,
        lambda: LimitsDialog(workspace, workspace.document.target, lambda _: None).open(),
        lambda: StepDialog(workspace, workspace.editing, 99, "Pragma('const2', 'prefetch', 0)").open(),
        workspace.ask_to_export,
    ]
    monkeypatch.setenv("HOME", str(tmp_path))
    for opener in openers:
        opener()
        dialog = studio.dialog(Form)
        assert outcome_of(dialog, Qt.Key.Key_Return) == [QDialog.DialogCode.Accepted], dialog.problem.text()
        studio.settle()


def test_enter_in_a_list_of_names_starts_a_line_and_ctrl_enter_accepts(studio, dense):
    workspace = studio.open(dense)
    workspace.ask_where_to_cut()
    dialog = studio.dialog(CutDialog)
    dialog.activateWindow()
    click(dialog.outputs.viewport())
    QTest.keyClicks(dialog.outputs, "stem/MatMul_0_output")
    assert outcome_of(dialog, Qt.Key.Key_Return) == []
    assert outcome_of(dialog, Qt.Key.Key_Return, CONTROL) == [QDialog.DialogCode.Accepted]
    studio.settle()
    assert workspace.document.graph.outputs == ("stem/MatMul_0_output",)


def look_into_the_menus(window):
    bar = window.menuBar()
    for entry in bar.actions():
        QTest.mouseClick(bar, LEFT, PLAIN, bar.actionGeometry(entry).center())
        QTest.keyClick(entry.menu(), Qt.Key.Key_Escape)
        QTest.keyClick(bar, Qt.Key.Key_Escape)


def shortcuts_of(workspace):
    found = workspace.findChildren(QAction)
    return [a for a in found if not a.shortcut().isEmpty() and a.shortcutContext() == Qt.ShortcutContext.WindowShortcut]


@pytest.mark.parametrize("floating", [False, True])
def test_every_shortcut_acts_on_the_model_in_front(studio, dense, convolutions, floating):
    behind = studio.open(dense)
    behind.docks.docks["Loop nest"].setFloating(floating)
    look_into_the_menus(studio.window)
    front = studio.open(convolutions)
    heard = []
    for workspace in (behind, front):
        for entry in shortcuts_of(workspace):
            entry.triggered.disconnect()
            entry.triggered.connect(lambda *_, entry=entry: heard.append(entry))
    dock = front.docks.docks["Loop nest"]
    assert dock.isVisible() and dock.isFloating() == floating
    assert not any(each.isVisible() for each in behind.findChildren(QDockWidget))
    for entry in shortcuts_of(front):
        dock.window().activateWindow()
        pause(0.01)
        for workspace in (behind, front):
            for other in shortcuts_of(workspace):
                other.setEnabled(True)
        keys = entry.shortcut()[0]
        QTest.keyClick(QApplication.activeWindow(), keys.key(), keys.keyboardModifiers())
    assert [entry.text() for entry in shortcuts_of(front) if entry not in heard] == []
    assert len(heard) == len(shortcuts_of(front)) > 15
    front.docks.reset()


@pytest.mark.parametrize("floating", [False, True])
def test_ctrl_tab_turns_the_page_from_any_view(studio, dense, convolutions, floating):
    studio.open(dense)
    front = studio.open(convolutions)
    dock = front.docks.docks["Search"]
    dock.setFloating(floating)
    studio.show(front.search).show_body()
    dock.window().activateWindow()
    front.search.trials.setFocus()
    wait_until(front.search.trials.hasFocus)
    press(Qt.Key.Key_Backtab, CONTROL | Qt.KeyboardModifier.ShiftModifier)
    assert studio.window.workspace.document.source.path == dense
    studio.press(Qt.Key.Key_Tab, CONTROL)
    assert studio.window.workspace is front
    front.docks.reset()
