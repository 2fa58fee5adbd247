"""Models whose sizes vary, from the dialog that asks for them to the export."""

import numpy as np

from tests import tiny_decoders
from tests.app.studio.driver import click, type_into, wait_until
from tests.pytorch_files import convert_in_process, pytorch, saved
from tests.small_models import COUNTING, assert_is_dense_of, dense_input, write_dense, write_text
from tilewright.api.sources import convert
from tilewright_app.studio.dialogs.shapes import ShapesDialog
from tilewright_app.studio.dialogs.state import StateDialog
from tilewright_resources.loader import Library

ENCODER = """(float[batch, length, 4] x, float[batch, length, 4] mask) => (float[batch, length, 4] y)
<int64 zero = {0}, int64 one = {1}, int64[2] room = {77, 4}> {
    table = ConstantOfShape(room)
    shape = Shape(x)
    length = Gather(shape, one)
    places = Range(zero, length, one)
    rows = Gather(table, places)
    sum = Add(x, rows)
    y = Mul(sum, mask)
}"""
"""Adds to each token a row of a table of 77 positions."""


def texts(fields):
    return [field.text() for field in fields.values()]


def test_the_proposed_ranges_keep_within_the_models_table_and_follow_an_edit(studio, tmp_path):
    workspace = studio.drop(write_text(tmp_path / "encoder.onnx", ENCODER))
    dialog = studio.dialog(ShapesDialog)
    wait_until(lambda: not dialog.status.isVisible())
    assert (texts(dialog.shapes), texts(dialog.typical)) == (["1..8x1..77x4"] * 2, ["1x77x4"] * 2)
    type_into(dialog.shapes["x"], "1x2..40x4")
    type_into(dialog.typical["mask"], "1x41x4")
    click(dialog.confirm)
    assert "cannot be typical" in dialog.problem.text()
    type_into(dialog.typical["mask"], "1x9x4")
    assert (texts(dialog.shapes), texts(dialog.typical)) == (["1x2..40x4"] * 2, ["1x9x4"] * 2)
    click(dialog.confirm)
    studio.settle()
    assert workspace.document.figures.sizes == {"length": 9}
    assert any("1×length×4" in card.caption for card in studio.show(workspace.graph).view.scene.cards)

    studio.choose("&Model", "Input shapes…")
    click((dialog := studio.dialog(ShapesDialog)).fix)
    click(dialog.confirm)
    studio.settle()
    assert workspace.document.graph.values["y"].shape == (1, 9, 4)


def test_a_decoder_asks_for_a_context_and_shows_its_tokens_and_its_cache(studio, tmp_path):
    workspace = studio.drop(tiny_decoders.with_grouped_queries(tmp_path / "talk.onnx"))
    type_into((dialog := studio.dialog(StateDialog)).positions, "many")
    click(dialog.confirm)
    assert "not a whole number" in dialog.problem.text()
    type_into(dialog.positions, "12")
    click(dialog.confirm)
    studio.settle()
    assert workspace.document.graph.inputs == ("input_ids",)
    for panel in workspace.panels:
        studio.show(panel)
    click(studio.show(overview := workspace.overview).again)
    studio.settle()
    assert (overview.cache.value.text(), overview.outputs.value.text()) == ("3.00 KiB", "✓ Agree")
    assert overview.tokens.value.text().endswith("tokens a second") and "ONNX Runtime" in overview.tokens.detail.text()


def test_every_view_works_on_a_model_that_was_opened_as_proposed(studio, tmp_path):
    workspace = studio.open_with_usual_shapes(write_dense(tmp_path / "dense.onnx", "batch"))
    assert workspace.document.title == "dense.onnx 1..8×48" and not workspace.notice.isVisible()
    workspace.document.select_kernel(workspace.document.kernels.kernels[-1].name)
    for panel in workspace.panels:
        studio.show(panel)
    inspection = workspace.editing.inspection
    assert any("up to batch" in inspection.legend.note(line) for line in inspection.lines)

    click(studio.show(workspace.overview).again)
    studio.settle()
    assert workspace.overview.plot.isVisible() and "batch = 1" in workspace.overview.detail.text()
    for name in ("ours", "theirs"):
        assert np.round(10 ** workspace.overview.plot.items[name].getData()[0])[[0, -1]].tolist() == [1, 8]

    click(studio.show(workspace.check).random)
    studio.settle()
    assert [row.sizes["batch"] for row in workspace.check.sizes.rows if row.agrees][-1] == 8

    studio.export(tmp_path / "out")
    with Library(tmp_path / "out") as library:
        assert_is_dense_of(library.model().run([dense_input(5)])["y"], dense_input(5))


def test_a_model_that_needs_a_bound_offers_to_take_one(studio, tmp_path):
    workspace = studio.drop(write_text(tmp_path / "counting.onnx", COUNTING))
    studio.settle()
    click(workspace.notice.buttons["Give a bound…"])
    dialog = studio.dialog(ShapesDialog)
    assert dialog.bound.text() == "4096"
    for text in ("many", "30"):
        assert dialog.isVisible()
        type_into(dialog.bound, text)
        click(dialog.confirm)
    studio.settle()
    assert workspace.document.graph.values["y"].largest_shape == (30,) and not workspace.notice.isVisible()


def test_a_dropped_pytorch_program_asks_only_for_its_unbounded_size(studio, tmp_path, monkeypatch):
    convert_in_process(monkeypatch)
    torch = pytorch()
    sizes = ({0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("length", min=3)},)
    convert(path := saved(tmp_path / "tanh.pt2", torch.nn.Tanh(), torch.ones(2, 5), dynamic_shapes=sizes))
    workspace = studio.drop(path)
    dialog = studio.dialog(ShapesDialog)
    wait_until(lambda: not dialog.status.isVisible())
    assert texts(dialog.shapes) == ["1..4x3..512"]
    type_into(dialog.shapes["input"], "1x3")
    click(dialog.confirm)
    studio.settle()
    assert workspace.document.graph.values["output"].shape == (1, 3)
