"""Drop, tune, export; pause, stop, and close a page in the middle."""

import json
import weakref

from PySide6.QtCore import Qt

from tests.app.studio.driver import CONTROL, click, pause, type_into, wait_until
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.studio.dialogs.shapes import ShapesDialog
from tilewright_app.studio.interpreter import collect_everything
from tilewright_resources.loader import Library


def test_a_dropped_model_is_tuned_and_exported(studio, dense, tmp_path):
    workspace = studio.open(dense)
    assert studio.window.windowTitle().startswith("dense.onnx")
    assert workspace.controls.latency.text().startswith("about ")

    studio.tune(1)
    (kernel,) = workspace.kernels.table.rows
    assert kernel.measured and kernel.trials
    assert not workspace.controls.latency.text().startswith("about ")
    assert workspace.search.is_shown
    assert {trial.id for trial in workspace.search.trials.rows} <= studio.stored()
    assert len(workspace.search.latency.items["latency"].getData()[1]) >= 2

    studio.press(Qt.Key.Key_E, CONTROL)
    dialog = studio.dialog(ExportDialog)
    type_into(dialog.folder, str(tmp_path / "my library"))
    click(dialog.confirm)
    studio.settle()
    assert "Exported" in workspace.library.place.text()
    x = dense_input(workspace.document.graph.values["x"].shape[0])
    library = Library(tmp_path / "my library")
    assert_is_dense_of(library.model().run([x])["y"], x)
    library.close()


def test_open_models_and_shapes_go_into_one_library(studio, dense, tmp_path):
    other = write_dense(tmp_path / "other.onnx", "batch")
    for shape in ("2x48", "3x48"):
        studio.drop(other)
        dialog = studio.dialog(ShapesDialog)
        type_into(dialog.shapes["x"], shape)
        click(dialog.confirm)
        studio.settle()
    assert studio.window.tabs.tabText(2) == "other.onnx 3×48"
    click(studio.open(dense).controls.export)
    dialog = studio.dialog(ExportDialog)
    for box in dialog.others.values():
        box.click()
    type_into(dialog.folder, str(tmp_path / "both"))
    click(dialog.confirm)
    studio.settle()
    manifest = json.loads((tmp_path / "both" / "manifest.json").read_text())
    assert {model["name"] for model in manifest["models"]} == {"dense", "other_2x48", "other_3x48"}


def test_a_dynamic_shape_is_asked_for_until_it_is_sound(studio, tmp_path):
    workspace = studio.drop(write_dense(tmp_path / "dynamic.onnx", "batch"))
    dialog = studio.dialog(ShapesDialog)
    for wrong in ("five", "5x47"):
        type_into(dialog.shapes["x"], wrong)
        click(dialog.confirm)
        assert dialog.isVisible() and dialog.problem.isVisible()
    type_into(dialog.shapes["x"], "5, 48")
    click(dialog.confirm)
    studio.settle()
    assert workspace.kernels.table.rows[0].shape == "5×40"
    assert not workspace.notice.isVisible()


def test_a_file_that_has_changed_is_read_again_when_it_is_dropped_again(studio, tmp_path):
    workspace = studio.open(write_dense(tmp_path / "changing.onnx", 2))
    assert studio.open(write_dense(tmp_path / "changing.onnx", 3)) is workspace
    assert workspace.kernels.table.rows[0].shape == "3×40"


def test_a_run_pauses_resumes_and_stops_with_its_trials_kept(studio, convolutions):
    workspace = studio.open(convolutions)
    tuning = workspace.tuning
    studio.start_tuning(600)
    wait_until(lambda: tuning.trials)
    assert not workspace.controls.target.isEnabled()

    studio.press(Qt.Key.Key_F5)
    wait_until(lambda: tuning.progress.paused)
    elapsed = tuning.progress.elapsed
    pause(0.3)
    assert (tuning.progress.elapsed, workspace.controls.tune.text()) == (elapsed, "Resume")

    click(workspace.controls.tune)
    wait_until(lambda: tuning.progress.elapsed > elapsed)
    click(workspace.controls.stop)
    studio.settle()
    assert workspace.controls.tune.text() == "Tune" and workspace.controls.target.isEnabled()
    assert {trial.id for trial in tuning.trials} <= studio.stored()


def test_a_closed_model_is_freed(studio, dense, monkeypatch):
    monkeypatch.setattr("tilewright_app.studio.window.collect_everything", collect_everything)
    document = studio.open(dense).document
    studio.tune(1)
    graph = weakref.ref(document.graph)
    del document
    studio.press(Qt.Key.Key_W, CONTROL)
    wait_until(lambda: graph() is None)


def test_closing_a_page_in_mid_run_leaves_the_others_working(studio, convolutions, dense):
    first = studio.open(dense)
    tuning = studio.open(convolutions).tuning
    studio.start_tuning(600)
    wait_until(lambda: tuning.progress)
    studio.press(Qt.Key.Key_W, CONTROL)
    studio.settle()
    assert studio.window.workspaces == [first]
    studio.tune(1)
    assert first.document.figures.measured
