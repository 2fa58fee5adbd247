"""From dropped photographs to an int8 model of the project, by clicks and keys."""

import shlex
import tomllib

import numpy as np
import onnx
import pytest
import tomli_w
from click.testing import CliRunner
from PIL import Image
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtTest import QTest

from tests import tiny_decoders
from tests.app.studio.driver import CONTROL, click, click_card, click_row, entries, pause, pick, type_into, wait_until
from tests.app.studio.fitting import ROOM, faults_of
from tilewright.api.projects.keys import read_keys
from tilewright.api.settings import recipe_of
from tilewright_app import cli
from tilewright_app.studio.dialogs.images import ImagesDialog
from tilewright_resources.examples.network import Network

LAYERS = ("stem/Conv_0", "stem/Conv_2")


@pytest.fixture
def model(tmp_path):
    net = Network("tiny")
    net.conv(net.node("Relu", net.conv(net.input("image", (1, 3, 4, 4)), (3, 16), 1)), (16, 8), 1)
    onnx.save(net.finish("y", (1, 8, 4, 4)), path := tmp_path / "tiny.onnx")
    return path


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "my photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (16, 4, 4, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def quantised_layers(path):
    """Those whose weights the file holds as integers."""
    nodes = onnx.load(path).graph.node
    restored = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return [node.name for node in nodes if node.op_type == "Conv" and node.input[1] in restored]


def test_photographs_become_an_int8_model_of_the_project(studio, model, photos, tmp_path):
    studio.window.resize(ROOM)
    workspace = studio.open(model)
    panel, document = workspace.quantize, workspace.document
    studio.press(Qt.Key.Key_S, CONTROL)
    studio.give_file(project := tmp_path / "app.tilewright")
    studio.settle()
    pick(workspace.controls.precision, "int8…")
    studio.settle()
    assert panel.is_shown and workspace.controls.precision.currentText() == "float32" and not panel.start.isEnabled()

    studio.drop(photos)
    dialog = studio.dialog(ImagesDialog)
    assert faults_of(dialog) == []
    type_into(dialog.entries["normalize"], "usual")
    click(dialog.confirm)
    assert "not a normalisation" in dialog.problem.text()
    type_into(dialog.entries["normalize"], "-1..1")
    click(dialog.confirm)
    studio.settle()
    assert "my photos: 16 samples" in panel.samples.text() and not panel.notice.isVisible()

    click(panel.start)
    wait_until(lambda: panel.start.text() == "Stop" and workspace.controls.stop.isVisible())
    click(panel.start)
    studio.settle()
    assert document.quantization is None and panel.start.text() == "Quantise" and not panel.notice.isVisible()

    type_into(panel.budget, "20%")
    QTest.keyClick(panel.budget, Qt.Key.Key_Return)
    studio.settle()
    first, view = document.quantization, workspace.graph.view
    assert first.max_error == 0.2 and {(x.name, x.precision) for x in panel.table.rows} == {(x, "int8") for x in LAYERS}
    assert len(panel.plot.items["path"].getData()[0]) == len(first.curve) > 1 and faults_of(studio.window) == []
    worst = panel.table.rows[0]
    assert worst.error == max(x.error for x in first.layers) and view.marks.heat[view.scene.numbers[worst.name]] == 1

    click_row(panel.table, 0)
    QTest.keyClick(panel.table, Qt.Key.Key_Return)
    studio.settle()
    assert document.selection.node == worst.name and document.quantization.error < first.error
    assert view.marks.figures[view.scene.numbers[worst.name]].endswith("float")
    click(panel.types["int16"])
    click(panel.types[None])  # before the engine has answered
    studio.settle()
    assert document.quantization.error == first.error and not document.recipe.layers
    click_card(view, LAYERS[0])
    studio.choose("&Kernel", "Hold this layer to float")
    studio.settle()
    assert [x.name for x in panel.table.chosen()] == [LAYERS[0]]

    click(panel.save)
    studio.give_file(output := tmp_path / "small.onnx")
    studio.settle()
    assert quantised_layers(output) == [LAYERS[1]]
    assert studio.window.workspace.document.source.path == output and studio.window.workspace.document.is_open
    studio.press(Qt.Key.Key_S, CONTROL)
    studio.settle()
    kept = {"samples": "my photos", "normalize": "-1..1", "max-error": 0.2, "layer": {LAYERS[0]: "float"}}
    assert tomllib.loads(project.read_text())["models"] == [{"path": "tiny.onnx"} | kept, {"path": "small.onnx"}]

    studio.window.bring_forward(workspace)
    studio.show(panel)
    studio.choose("&File", "Copy as command")
    studio.settle()
    written, words = output.read_bytes(), shlex.split(QGuiApplication.clipboard().text())
    output.unlink()
    assert CliRunner().invoke(cli.tilewright, words[1:]).exit_code == 0 and output.read_bytes() == written

    recipe = document.recipe
    studio.empty()
    studio.drop(project)
    studio.settle()
    again = studio.window.workspace
    assert again.document.recipe == recipe and not studio.window.isWindowModified()
    assert studio.show(again.quantize).budget.text() == "0.2" and "16 samples" in again.quantize.samples.text()


def test_arrays_are_told_from_one_input_and_their_faults_name_the_file(studio, model, tmp_path):
    workspace = studio.open(model)
    panel, data = workspace.quantize, np.ones((8, 1, 3, 4, 4), np.float32)
    studio.show(workspace.overview)
    data[5, 0, 0, 0, 0] = np.nan
    np.savez(tmp_path / "<b>many.npz", data)
    studio.drop(tmp_path / "<b>many.npz")
    studio.settle()
    assert panel.is_shown and "8 samples" in panel.samples.text() and not panel.images.isVisible()
    click(panel.start)
    studio.settle()
    assert "<b>many.npz, sample 5" in panel.notice.message.text() and not panel.save.isEnabled()

    np.savez(tmp_path / "narrow.npz", data[..., :2])
    entries(panel.choose.menu())["Choose a file…"].trigger()
    studio.give_file(tmp_path / "narrow.npz")
    studio.settle()
    pause(0.01)
    assert "narrow.npz: the data for input 'image' has shape (8, 1, 3, 4, 2)" in panel.notice.message.text()


def test_a_decoder_gets_narrow_weights_with_no_samples_and_keeps_its_context(studio, tmp_path):
    tiny_decoders.with_grouped_queries(tmp_path / "talk.onnx")
    entry = {"path": "talk.onnx", "context": 8, "max-error": 0.1}
    (project := tmp_path / "app.tilewright").write_text(tomli_w.dumps({"format": 1, "models": [entry]}))
    studio.window.resize(ROOM)
    studio.drop(project)
    studio.settle()
    workspace = studio.window.workspace
    panel = studio.show(workspace.quantize)
    pick(panel.kind, "8-bit weights")
    wait_until(panel.start.isEnabled)
    click(panel.start)
    studio.settle()
    pick(panel.kind, "4-bit weights")
    pick(panel.block, "16")
    studio.settle()
    assert "2 layers in 4 bits and blocks of 16" in panel.weights.verdict.text() and not panel.budget.isVisible()
    click_row(panel.weights.table, 0)
    click(panel.weights.hold)
    studio.settle()
    (held,) = workspace.document.recipe.layers
    assert len(panel.weights.table.rows) == 2 and faults_of(studio.window) == []

    click(panel.save)
    studio.give_file(output := tmp_path / "small.onnx")
    studio.settle()
    (packed,) = [node for node in onnx.load(output).graph.node if node.op_type == "MatMulNBits"]
    assert {("bits", 4), ("block_size", 16)} <= {(x.name, x.i) for x in packed.attribute} and packed.name != held
    studio.press(Qt.Key.Key_S, CONTROL)
    studio.settle()
    kept = entry | {"weights": 4, "block-size": 16, "layer": {held: "float"}}
    assert tomllib.loads(project.read_text())["models"] == [kept, {"path": "small.onnx", "context": 8}]
    assert recipe_of(read_keys(kept, tmp_path)) == workspace.document.recipe

    studio.window.bring_forward(workspace)
    studio.show(panel)
    studio.choose("&File", "Copy as command")
    studio.settle()
    written, words = output.read_bytes(), shlex.split(QGuiApplication.clipboard().text())
    output.unlink()
    assert CliRunner().invoke(cli.tilewright, words[1:]).exit_code == 0 and output.read_bytes() == written
    pick(panel.kind, "int8")
    studio.settle()
    assert panel.budget.text() == "0.1" and not (panel.save.isEnabled() or panel.block.isVisible())
