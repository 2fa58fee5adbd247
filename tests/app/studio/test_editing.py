"""Hand tuning: dragging, the menu of steps, the list of steps, undo, pins and seeds."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtTest import QTest

import tilewright
from tests.app.studio.driver import CONTROL, click, drag, entries, type_into
from tests.small_models import assert_is_dense_of, dense_input
from tilewright.records.database import Records
from tilewright.records.entries import OK
from tilewright.schedule.schedule import Schedule
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.studio.dialogs.step import StepDialog
from tilewright_resources.loader import Library

SHIFT = Qt.KeyboardModifier.ShiftModifier


@pytest.fixture
def workspace(studio, dense):
    """The product's three loops, with no step applied."""
    workspace = studio.open(dense)
    menu = studio.show(workspace.loops).step_menu
    entries(entries(menu)["Start again, with no steps"].menu())["direct"].trigger()
    studio.settle()
    return workspace


def product_loops(workspace):
    lines = [line for line, _ in workspace.loops.tree.lines if line.loop]
    return [line for line in lines if line.stage == lines[0].stage]


def order(workspace):
    return [line.loop for line in product_loops(workspace)]


def centre(workspace, line):
    tree = workspace.loops.tree
    return tree.visualItemRect(tree.item_of(line.stage, line.loop)).center()


def drag_loop(studio, workspace, old, new):
    loops = product_loops(workspace)
    drag(workspace.loops.tree.viewport(), centre(workspace, loops[old]), centre(workspace, loops[new]))
    studio.settle()


def menu_of_loop(studio, workspace, position):
    click(workspace.loops.tree.viewport(), centre(workspace, product_loops(workspace)[position]))
    return entries(workspace.loops.step_menu)


def test_a_dragged_loop_is_reordered_timed_undone_and_redone(studio, workspace):
    rows, columns, total = order(workspace)
    drag_loop(studio, workspace, 2, 1)
    assert order(workspace) == [rows, total, columns]
    trial = workspace.editing.draft.trials[workspace.editing.schedule]
    assert (trial.status, trial.rule) == (OK, "hand")
    assert workspace.loops.verdict.text().startswith(workspace.document.time(trial.seconds))
    assert "the best so far" in workspace.loops.verdict.text()

    studio.press(Qt.Key.Key_Z, CONTROL)
    studio.settle()
    assert order(workspace) == [rows, columns, total]
    studio.press(Qt.Key.Key_Z, CONTROL | SHIFT)
    studio.settle()
    assert order(workspace) == [rows, total, columns]


def test_a_loop_moves_by_keyboard(studio, workspace):
    rows, columns, total = order(workspace)
    menu_of_loop(studio, workspace, 0)
    QTest.keyClick(workspace.loops.tree, Qt.Key.Key_Down, Qt.KeyboardModifier.AltModifier)
    studio.settle()
    assert order(workspace) == [columns, rows, total]


def test_the_menu_offers_what_is_legal_and_says_why_the_rest_is_not(studio, workspace):
    annotations = entries(menu_of_loop(studio, workspace, 2)["Annotate"].menu())
    (racing,) = [entry for title, entry in annotations.items() if title.startswith("Parallel")]
    assert not racing.isEnabled() and "reduc" in racing.defaultWidget().text()

    entries(menu_of_loop(studio, workspace, 1)["Split"].menu())["Into 5 × 8"].trigger()
    studio.settle()
    assert [line.text.split()[-1] for line in product_loops(workspace)[1:3]] == ["5:", "8:"]
    assert workspace.document.selection.loop == order(workspace)[1]


def test_steps_are_edited_and_removed_but_never_made_illegal(studio, workspace):
    stage, loop = product_loops(workspace)[1].stage, order(workspace)[1]
    for text in (f"Split('{stage}', '{loop}', (8,))", f"Annotate('{stage}', '{loop}.1', 'unroll')"):
        entries(workspace.loops.step_menu)["Write a step…"].trigger()
        dialog = studio.dialog(StepDialog)
        type_into(dialog.text, "__import__('os').abort()")
        click(dialog.confirm)
        assert dialog.problem.isVisible()
        type_into(dialog.text, text)
        click(dialog.confirm)
        studio.settle()
    steps, whole = workspace.loops.steps, workspace.editing.schedule
    assert steps.count() == 2

    def remove(row):
        click(steps.viewport(), steps.visualItemRect(steps.item(row)).center())
        steps.setFocus()
        studio.press(Qt.Key.Key_Delete)
        studio.settle()

    remove(0)
    assert workspace.editing.schedule == whole
    assert "cannot apply" in workspace.loops.notice.message.text() and workspace.loops.notice.isVisible()
    remove(1)
    assert workspace.editing.schedule.steps == whole.steps[:1]


def test_a_pinned_schedule_is_exported_though_another_is_faster(studio, workspace, dense, tmp_path):
    drag_loop(studio, workspace, 0, 2)
    schedule = workspace.editing.schedule
    studio.press(Qt.Key.Key_P, CONTROL)
    studio.tune(1)
    (kernel,) = workspace.kernels.table.rows
    assert kernel.pinned and kernel.schedule == schedule and workspace.loops.pin.isChecked()
    with tilewright.load(dense, threads=1, db=studio.db) as model:
        assert model.kernels[0].schedule == schedule

    click(workspace.controls.export)
    dialog = studio.dialog(ExportDialog)
    type_into(dialog.folder, str(tmp_path / "pinned"))
    click(dialog.confirm)
    studio.settle()
    x, library = dense_input(workspace.document.graph.values["x"].shape[0]), Library(tmp_path / "pinned")
    assert_is_dense_of(library.model().run([x])["y"], x)
    library.close()

    studio.press(Qt.Key.Key_P, CONTROL)
    studio.settle()
    assert not workspace.kernels.table.rows[0].pinned


def test_a_schedule_seeds_the_search_and_is_copied_as_python(studio, workspace):
    drag_loop(studio, workspace, 2, 0)
    schedule = workspace.editing.schedule
    studio.choose("&Kernel", "Seed the search")
    studio.settle()
    with Records(studio.db) as records:
        seeds = [pin for pin in records.pins(workspace.document.figures.key) if pin.seed]
    assert schedule in [Schedule.from_json(pin.schedule) for pin in seeds]

    studio.press(Qt.Key.Key_C, CONTROL | SHIFT)
    names = {}
    exec(QGuiApplication.clipboard().text(), names)
    assert schedule in [value for value in names.values() if isinstance(value, Schedule)]
