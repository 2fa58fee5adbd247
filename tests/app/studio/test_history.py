"""Comparing a model's runs and exports, and going back to one."""

from dataclasses import replace

from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest

import tilewright
from tests.app.cli.test_build import write_project
from tests.app.studio.driver import CONTROL, LEFT, PLAIN, click, click_row, pick
from tests.app.studio.test_controls import limit_the_workspace, pools_of
from tilewright.records.database import Records
from tilewright.records.entries import PRIVATE
from tilewright.schedule import Schedule
from tilewright_app.studio.dialogs.compare import CompareDialog


def test_two_exports_are_compared_and_the_first_comes_back_with_its_target(studio, dense, tmp_path):
    def exported(name):
        studio.export(tmp_path / name)
        return (tmp_path / name / "libdense.a").read_bytes()

    workspace = studio.open(dense)
    limit_the_workspace(studio)
    first = exported("first")
    workspace.editing.change(Schedule())
    workspace.editing.toggle_pin()
    second = exported("second")
    pick(workspace.controls.target, "aarch64-linux")
    studio.settle()
    exported("for arm")

    history = studio.show(workspace.history)
    assert [entry.target for entry in history.table.rows] == ["aarch64-linux", "host", "host"]
    click_row(history.table, 1)
    click_row(history.table, 2, CONTROL)
    studio.settle()
    (change,) = history.changes.rows
    assert change.second.schedule == Schedule() != change.first.schedule and not history.back.isEnabled()
    assert history.verdict.text().startswith("Export 2 is ")
    click_row(history.changes, 0)
    QTest.mouseDClick(history.changes.viewport(), LEFT, PLAIN, QPoint(10, 5))
    dialog = studio.dialog(CompareDialog)
    assert ["Split(" in view.toPlainText() for view in dialog.views] == [True, False]
    dialog.close()

    click_row(history.table, 2)
    studio.settle()
    click(history.back)
    studio.settle()
    assert (workspace.document.target.name, pools_of(workspace)) == ("host", [("sram", 65536)])
    assert workspace.returned.isVisible() and "export 1" in workspace.returned.message.text()
    assert history.table.rows[2].in_use
    click(history.files)
    studio.settle()
    assert workspace.library.is_shown and workspace.library.package.folder == tmp_path / "first"
    assert exported("back") == first != second

    click(workspace.returned.buttons["Use the best schedules"])
    studio.settle()
    assert not workspace.returned.isVisible() and exported("again") == second


def test_going_back_asks_before_it_runs_a_command_from_the_records(studio, dense, tmp_path):
    workspace = studio.open(dense)
    studio.export(folder := tmp_path / "first")
    with Records(studio.window.db) as records:
        stored = next(x for x in records.plans() if x.document.get(PRIVATE, {}).get("folder") == str(folder))
        document = stored.document | {PRIVATE: stored.document[PRIVATE] | {"cc": "their-compiler"}}
        records.note(replace(stored, document=document, created=stored.created + 1))
    studio.export(tmp_path / "second")
    history = studio.show(workspace.history)
    for title, cc in (("Go back without", None), ("Run", "their-compiler")):
        click_row(history.table, next(n for n, x in enumerate(history.table.rows) if x.private["cc"]))
        studio.settle()
        click(history.back)
        assert "their-compiler" in history.notice.message.text() and workspace.document.machine.cc is None
        click(history.notice.buttons[title])
        studio.settle()
        assert workspace.document.machine.cc == cc and workspace.returned.isVisible()


def test_a_run_joins_the_history_and_ends_a_return(studio, dense, tmp_path):
    workspace = studio.open(dense)
    studio.export(tmp_path / "untuned")
    history = studio.show(workspace.history)
    click_row(history.table, 0)
    studio.settle()
    click(history.back)
    studio.settle()
    assert workspace.returned.isVisible()
    studio.tune(1)
    run, export = studio.show(history).table.rows
    assert (run.kind, run.latency, export.in_use) == ("run", workspace.document.figures.latency, False)
    assert not workspace.returned.isVisible()


def test_a_project_that_is_saved_after_going_back_builds_the_earlier_library(studio, tmp_path):
    studio.drop(project := write_project(tmp_path / "p", "threads = 1"))
    studio.settle()
    workspace = studio.window.workspace
    studio.export(tmp_path / "first")
    first = workspace.document.kernel_figures.schedule
    workspace.editing.change(Schedule())
    workspace.editing.toggle_pin()
    click_row(studio.show(workspace.history).table, 0)
    studio.settle()
    click(workspace.history.back)
    studio.settle()
    studio.press(Qt.Key.Key_S, CONTROL)
    studio.settle()
    manifest = tilewright.build_project(project, output=tmp_path / "built", db=tmp_path / "none.db")
    assert manifest["fingerprint"] == workspace.library.package.manifest["fingerprint"]

    assert workspace.document.kernel_figures.schedule == first
    click(workspace.returned.buttons["Use the best schedules"])
    studio.settle()
    studio.press(Qt.Key.Key_R, CONTROL)
    studio.settle()
    assert workspace.document.kernel_figures.schedule == Schedule()
