"""On a screen of 1366×768 everything fits, and every label can be read."""

import pytest
from PySide6.QtCore import QPoint, QSize, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QDockWidget, QMainWindow, QMenu, QTabBar

from tests.app.studio.conftest import opened
from tests.app.studio.driver import CONTROL, LEFT, PLAIN, Studio, click, click_row, pause, pick, wait_until
from tests.app.studio.fitting import ROOM, faults_of
from tests.app.studio.models import write_inputs, write_quantised
from tilewright_app.studio import surveying
from tilewright_app.studio.dialogs import form
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.views import VIEWS

FIRST_RELEASE = "Model graph,Kernels,Loop nest,Compute DAG,Code,Memory,Trade-off,Search,Roofline,Records,Check"


@pytest.fixture
def small(qapp, data_folder, monkeypatch):
    """With the largest letters that desktops have by default."""
    monkeypatch.setattr(form, "room_for", lambda _: ROOM)
    usual, large = qapp.font(), qapp.font()
    large.setPointSizeF(11 * 96 / qapp.primaryScreen().logicalDotsPerInch())
    qapp.setFont(large)
    for studio in opened(data_folder):
        studio.window.resize(ROOM)
        yield studio
    qapp.setFont(usual)


def click_tab(studio, title):
    for bar in studio.window.workspace.docks.findChildren(QTabBar, options=Qt.FindChildOption.FindDirectChildrenOnly):
        for number in range(bar.count() * bar.isVisible()):
            if bar.tabText(number) == title:
                click(bar, bar.tabRect(number).center())
    studio.settle()


def test_every_view_dialog_and_menu_fits(small, convolutions, tmp_path):
    assert faults_of(small.window) == []
    workspace = small.open(convolutions)
    assert {panel.title for panel in workspace.panels if panel.is_shown} == {"Overview", "Model graph", "Kernels"}
    small.tune(1)
    small.export(tmp_path / "out")
    click_row(small.show(workspace.history).table, 0)
    for panel in workspace.panels:
        click_tab(small, panel.title)
        assert panel.is_shown and panel.height() > 0.4 * ROOM.height(), panel.title
        assert faults_of(small.window) == [], panel.title
    workspace.notice.warn("A long refusal.\n" * 20, {"Try again": print})
    click(small.show(workspace.history).back)
    small.settle()
    workspace.notice.show()
    pause(0.02)
    assert small.window.size() == ROOM

    for opener in (workspace.ask_to_export, workspace.ask_where_to_cut, workspace.ask_for_rule, workspace.edit_profile):
        opener()
        dialog = small.dialog()
        assert faults_of(dialog) == [], dialog.windowTitle()
        dialog.reject()
    bar = small.window.menuBar()
    for entry in bar.actions():
        QTest.mouseClick(bar, LEFT, PLAIN, bar.actionGeometry(entry).center())
        assert all(
            menu.sizeHint().height() < ROOM.height() for menu in (entry.menu(), *entry.menu().findChildren(QMenu))
        )
        QTest.keyClick(entry.menu(), Qt.Key.Key_Escape)
        QTest.keyClick(bar, Qt.Key.Key_Escape)
    small.press(Qt.Key.Key_D, CONTROL)
    small.settle()
    assert faults_of(small.window) == []

    small.drop(write_inputs(tmp_path / "decoder.onnx", **{f"past_{n}": ("batch", 3, "past", 8) for n in range(60)}))
    dialog = small.dialog()
    assert faults_of(dialog) == [] and dialog.confirm.visibleRegion().boundingRect() == dialog.confirm.rect()


def test_the_controls_fit_with_the_longest_names_and_while_tuning(small, tmp_path):
    controls = small.open(write_quantised(tmp_path / "quantised.onnx")).controls
    small.start_tuning(6000)
    wait_until(lambda: controls.latency.text() and controls.progress.isVisible())
    pause(0.02)
    assert faults_of(small.window) == [] and controls.stop.isVisible() and controls.export.isVisible()
    click(controls.stop)
    small.settle()
    pick(controls.target, "aarch64-linux-dotprod")
    small.settle()
    assert faults_of(small.window) == [] and controls.seconds.isVisible() and controls.export.isVisible()


def test_a_divider_that_was_dragged_stays(small, dense):
    workspace = small.open(dense)
    upper = workspace.docks.docks["Overview"]
    grip = QPoint(upper.geometry().center().x(), upper.geometry().bottom() + 3)
    QTest.mouseMove(workspace.docks, grip)
    QTest.mousePress(workspace.docks, LEFT, PLAIN, grip)
    QTest.mouseMove(workspace.docks, grip - QPoint(0, 60))
    wait_until(lambda: upper.geometry().bottom() < grip.y() - 50)
    QTest.mouseRelease(workspace.docks, LEFT, PLAIN, grip - QPoint(0, 60))
    height = upper.height()
    click_tab(small, "Inspector")
    assert upper.height() == height


def test_what_the_first_release_saved_hides_no_view_and_overhangs_no_screen(qapp, data_folder, dense):
    old = QMainWindow()
    for title in FIRST_RELEASE.split(","):
        old.addDockWidget(Qt.DockWidgetArea.LeftDockWidgetArea, QDockWidget(title, old, objectName=title))
    old.resize(screen := old.screen().availableSize())
    Preferences().set("layout", old.saveState(1))
    Preferences().set(surveying.PREFERENCE, "off")
    Preferences().set("geometry", old.saveGeometry())
    studio = Studio(None, db=data_folder / "records.db")
    try:
        assert (studio.window.size() + QSize(16, 39)).expandedTo(screen) == screen
        workspace = studio.open(dense)
        assert [title for title, dock in workspace.docks.docks.items() if not dock.isHidden()] == list(VIEWS)
        assert workspace.overview.is_shown and workspace.graph.is_shown
    finally:
        studio.close()
