"""What goes wrong is said in place, with a way out."""

import pytest
from PySide6.QtGui import QGuiApplication

from tests.app.studio.driver import click, pick, type_into
from tests.app.studio.models import write_detector
from tests.small_models import write_dense
from tilewright.schedule.schedule import Schedule
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.studio.dialogs.source import CutDialog


def complaint(page):
    assert page.notice.isVisible() and page.notice.property("role") == "bad"
    return page.notice.message.text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS"),
        (b"<!DOCTYPE html><html></html>", "web page"),
    ],
    ids=["empty", "pointer", "page"],
)
def test_a_bad_file_is_named_with_its_cause_and_opens_once_mended(studio, tmp_path, content, cause):
    path = tmp_path / "Modèle 1.ONNX"
    path.write_bytes(content)
    workspace = studio.drop(path)
    studio.settle()
    assert path.name in complaint(workspace) and cause in complaint(workspace)
    assert not workspace.controls.tune.isEnabled() and not workspace.controls.export.isEnabled()

    write_dense(path, 2)
    click(workspace.notice.buttons["Try again"])
    studio.settle()
    assert workspace.kernels.table.rows and not workspace.notice.isVisible()


def test_an_unsupported_tail_is_cut_off(studio, tmp_path):
    workspace = studio.drop(write_detector(tmp_path / "detector.onnx"))
    studio.settle()
    assert "FindBoxes" in complaint(workspace)
    click(workspace.notice.buttons["Cut the graph…"])
    dialog = studio.dialog(CutDialog)
    assert dialog.outputs.toPlainText() == "stem/Relu_0_output"
    click(dialog.confirm)
    studio.settle()
    assert workspace.document.graph.outputs == ("stem/Relu_0_output",)


def test_a_wrong_cut_leads_back(studio, dense):
    workspace = studio.open(dense)
    studio.choose("&Model", "Cut the graph…")
    dialog = studio.dialog(CutDialog)
    type_into(dialog.outputs, "nowhere")
    click(dialog.confirm)
    studio.settle()
    assert "nowhere" in complaint(workspace)
    click(workspace.notice.buttons["Go back"])
    studio.settle()
    assert workspace.document.graph.outputs == ("y",) and workspace.docks.isVisible()


def test_an_export_that_fails_names_the_cause_and_can_be_changed(studio, dense):
    workspace = studio.open(dense)
    before = dense.read_bytes()
    click(workspace.controls.export)
    dialog = studio.dialog(ExportDialog)
    type_into(dialog.folder, str(dense))
    click(dialog.confirm)
    studio.settle()
    assert dense.name in complaint(workspace) and dense.read_bytes() == before

    click(workspace.notice.buttons["Change the export…"])
    dialog = studio.dialog(ExportDialog)
    type_into(dialog.folder, str(dense.with_name("library")))
    type_into(dialog.compiler, "no-such-compiler")
    click(dialog.confirm)
    studio.settle()
    assert "no-such-compiler" in complaint(workspace) and not dense.with_name("library").exists()


def test_a_target_that_cannot_run_here_is_shown_but_not_tuned(studio, dense, monkeypatch):
    monkeypatch.setenv("PATH", "")  # and so no emulator
    workspace = studio.open(dense)
    pick(workspace.controls.target, "rv32imac")
    studio.settle()
    assert workspace.document.target.name == "rv32imac" and studio.show(workspace.loops).tree.lines
    workspace.editing.change(Schedule())
    studio.settle()
    assert workspace.loops.verdict.text().startswith("Not timed: ") and "rv32imac" in workspace.loops.verdict.text()
    studio.tune(1)
    assert "rv32imac" in complaint(workspace) and not workspace.tuning.running
    assert "Choose a device…" in workspace.notice.buttons


@pytest.mark.parametrize("name", ["records.json", "records.db", "profile.toml"])
def test_a_damaged_file_of_another_kind_is_refused_and_left_alone(studio, tmp_path, name):
    (tmp_path / name).write_text("{[ not this")
    studio.drop(tmp_path / name)
    studio.settle()
    assert name in complaint(studio.window.tabs.currentWidget())
    assert (tmp_path / name).read_text() == "{[ not this"


def test_a_fault_of_the_studio_itself_is_shown_with_its_details(studio):
    error = ZeroDivisionError("in a view")
    studio.window.own_up(type(error), error, None)
    assert "in a view" in complaint(studio.window.welcome)
    click(studio.window.welcome.notice.buttons["Copy the details"])
    assert "ZeroDivisionError" in QGuiApplication.clipboard().text()
