"""Saving, opening and closing projects in the window, and the command that repeats a page."""

import json
import os
import shlex
import shutil
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QMessageBox

import tilewright
from tests import processes
from tests.app.cli.test_build import files, kernels, lock_of, write_project
from tests.app.studio.driver import CONTROL, click, pick, type_into
from tests.small_models import write_dense
from tilewright.service.commands import PinBuffer
from tilewright.targets import Pool, load_target
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.studio.dialogs.shapes import ShapesDialog

SHIFTED = CONTROL | Qt.KeyboardModifier.ShiftModifier


def press(studio, key, modifiers=CONTROL):
    studio.press(key, modifiers)
    studio.settle()


def answer(studio, title):
    click(studio.window.workspace.notice.buttons[title])
    studio.settle()


def said(studio):
    return studio.window.tabs.currentWidget().notice.message.text()


def open_project(studio, path):
    studio.drop(path)
    studio.settle()
    return studio.window.workspace


def reshape(studio, shape):
    studio.choose("&Model", "Input shapes…")
    type_into((dialog := studio.dialog(ShapesDialog)).shapes["x"], shape)
    click(dialog.confirm)
    studio.settle()


def export(studio, folder=None):
    studio.press(Qt.Key.Key_E, CONTROL)
    dialog = studio.dialog(ExportDialog)
    if folder:
        dialog.folder.setText(str(folder))
    click(dialog.confirm)
    studio.settle()


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path / "p", "threads = 1  # one core is ours")


def test_tuned_and_pinned_models_are_saved_and_a_copy_builds_what_the_window_exports(studio, dense, tmp_path):
    (folder := tmp_path / "my project").mkdir()
    first = studio.open(dense)
    studio.tune_until(lambda: first.tuning.trials)
    second = studio.open(write_dense(folder / "second.onnx", 3))
    studio.show(second.loops)
    press(studio, Qt.Key.Key_P)
    studio.press(Qt.Key.Key_S, CONTROL)
    studio.give_file(folder / "app")
    studio.settle()
    assert "would lack dense.onnx" in said(studio)
    answer(studio, "Copy into the folder")
    table = tomllib.loads((path := folder / "app.tilewright").read_text())
    assert table["models"] == [{"path": "dense.onnx"}, {"path": "second.onnx"}] and table["output"] == "app-library"
    assert kernels(path)[0]["time"] and not kernels(path)[0]["pinned"]
    assert kernels(path)[1]["pinned"] and not studio.window.isWindowModified()

    export(studio)
    assert not studio.window.isWindowModified()
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("app-library"))
    tilewright.build_project(copy / path.name, db=tmp_path / "none.db")
    assert files(copy / "app-library") == files(folder / "app-library")
    assert lock_of(copy / path.name).read_bytes() == lock_of(path).read_bytes()

    press(studio, Qt.Key.Key_W)
    assert not studio.window.workspaces
    studio.choose("&File", "Open a recent file", str(path))
    studio.settle()
    assert [studio.window.tabs.tabText(at) for at in (1, 2)] == ["app › dense.onnx", "app › second.onnx"]


def test_a_project_shows_its_own_schedule_and_a_pin_can_be_taken_off(studio, project, tmp_path):
    options = {"shapes": {"x": (5, 48)}, "threads": 1, "db": tmp_path / "theirs.db"}
    with tilewright.load(project.with_name("dense.onnx"), **options) as model:
        model.kernels[0].measure(theirs := tilewright.Schedule(steps=(tilewright.Split("map3", "j", (7,)),)))
        model.kernels[0].pin(theirs)
    tilewright.build_project(project, db=tmp_path / "theirs.db")
    workspace = open_project(studio, project)
    assert (workspace.document.kernel_figures.schedule, workspace.document.kernel_figures.pinned) == (theirs, True)
    assert not studio.window.isWindowModified()
    studio.show(workspace.loops)
    press(studio, Qt.Key.Key_P)
    assert studio.window.isWindowModified()
    press(studio, Qt.Key.Key_S)
    assert [(x["pinned"], x["steps"]) for x in kernels(project)] == [(False, theirs.to_json()["steps"])]


def test_a_change_is_marked_asked_about_and_saved_beside_the_comments(studio, project):
    project.write_text(project.read_text().replace("5x48", "5x48,6x48"))
    workspace, window = open_project(studio, project), studio.window
    assert not window.isWindowModified()
    pick(workspace.controls.target, "x86-64-v3")
    reshape(studio, "7x48")
    assert {other.document.target.name for other in window.workspaces} == {"x86-64-v3"}
    assert window.isWindowModified() and window.tabs.tabText(1).endswith("•")
    for button, left in ((QMessageBox.StandardButton.Cancel, 2), (QMessageBox.StandardButton.Save, 0)):
        studio.press(Qt.Key.Key_W, CONTROL)
        click(studio.dialog(QMessageBox).button(button))
        studio.settle()
        assert len(window.workspaces) == left
    table = tomllib.loads(project.read_text())
    assert [model["shape"]["x"] for model in table["models"]] == ["7x48", "6x48"] and table["target"] == "x86-64-v3"
    assert "# one core is ours" in project.read_text()


def test_a_model_joins_a_project_and_another_leaves_it(studio, project, dense):
    first = open_project(studio, project)
    studio.open(dense)
    studio.choose("&File", "Add to app.tilewright")
    studio.settle()
    studio.window.bring_forward(first)
    studio.choose("&File", "Take out of the project")
    press(studio, Qt.Key.Key_S)
    assert tomllib.loads(project.read_text())["models"] == [{"path": dense.as_posix()}]


def test_a_file_that_changed_on_disk_is_not_saved_over_and_a_bad_one_is_told_with_its_line(studio, project):
    open_project(studio, project)
    reshape(studio, "7x48")
    project.write_text(theirs := project.read_text().replace("5x48", "9x48"))
    press(studio, Qt.Key.Key_S)
    assert "changed since" in said(studio) and project.read_text() == theirs
    answer(studio, "Read it again")
    assert [workspace.document.source.shapes for workspace in studio.window.workspaces] == [{"x": (9, 48)}]
    project.write_text(newer := theirs.replace("format = 1", "format = 2"))
    press(studio, Qt.Key.Key_S)
    assert "line 1" in said(studio) and "Overwrite it" not in studio.window.workspace.notice.buttons
    press(studio, Qt.Key.Key_W)
    assert open_project(studio, project) is None
    assert "line 1" in said(studio) and project.read_text() == newer


def test_a_rule_file_runs_only_once_the_user_has_agreed_to_what_it_holds(studio, tmp_path):
    project, ran = write_project(tmp_path / "p", 'rules = ["rules.py"]'), tmp_path / "ran"
    (rules := project.with_name("rules.py")).write_text(f"open({str(ran)!r}, 'w').close()")
    workspace = open_project(studio, project)
    assert str(rules) in said(studio) and not workspace.document.is_open
    answer(studio, "Open without")
    reshape(studio, "7x48")
    press(studio, Qt.Key.Key_S)
    assert not ran.exists() and tomllib.loads(project.read_text())["rules"] == ["rules.py"]

    press(studio, Qt.Key.Key_W)
    workspace = open_project(studio, project)
    answer(studio, "Run")
    assert workspace.document.is_open
    ran.unlink()
    rules.write_text(rules.read_text() + "  # pulled from someone else")
    press(studio, Qt.Key.Key_R)
    assert str(rules) in said(studio) and not ran.exists()


def run_copied(folder):
    line, path = QGuiApplication.clipboard().text(), os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    with processes.start("sh", "-c", line, cwd=folder, env=os.environ | {"PATH": path}) as shell:
        errors = shell.communicate()[1]
    assert shell.returncode == 0, (line, errors)


def test_the_copied_command_builds_the_library_that_the_window_exports(studio, tmp_path):
    workspace = studio.open_with_usual_shapes(write_dense(tmp_path / "it's $(a) mödel; ok.onnx", "batch"))
    document, folder = workspace.document, tmp_path / 'a "b"'
    workspace.controls.use_target(replace(load_target("host"), pools=(Pool("fast"), Pool("far away"))))
    reshape(studio, "6x48")
    document.send(PinBuffer(document.number, "x", "far away"))
    studio.tune_until(lambda: workspace.tuning.trials)
    export(studio, folder)
    exported = files(folder)
    shutil.rmtree(folder)
    press(studio, Qt.Key.Key_E, SHIFTED)
    run_copied(tmp_path)
    assert files(folder) == exported
    assert json.loads(exported["manifest.json"])["models"][0]["inputs"][0]["pool"] == "far away"


def test_a_changed_project_is_saved_before_its_command_is_copied(studio, project):
    open_project(studio, project)
    reshape(studio, "7x48")
    press(studio, Qt.Key.Key_E, SHIFTED)
    answer(studio, "Save and copy")
    assert shlex.split(QGuiApplication.clipboard().text()) == ["tilewright", "build", str(project)]
    assert "7x48" in project.read_text()
    studio.choose("&File", "Copy as a command that tunes")
    studio.settle()
    budget = studio.window.workspace.controls.seconds.value()
    assert shlex.split(QGuiApplication.clipboard().text())[3:5] == ["--budget", str(budget)]
