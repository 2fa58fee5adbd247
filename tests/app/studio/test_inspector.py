"""The inspector, and the graph of a model that does not open."""

import threading

import numpy as np
import onnx
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtTest import QTest

from tests.app.studio.driver import CONTROL, click, click_card, type_into, wait_until
from tests.app.studio.models import HOSTILE
from tests.engine.importers.onnx.models import parsed
from tests.engine.importers.tflite.files import Net, Op, Slot, constant, describe, pack
from tilewright.importers import statistics
from tilewright_app.studio.dialogs.shapes import ShapesDialog

FOLDED = """(float[2, 3] x) => (float[2, 3] y) <float[3] w = {1, 2, 4}> {
    twice = Add(w, w)
    sum = Add(x, twice)
    y = LeakyRelu<alpha = 0.25>(sum)
}"""
REFUSED = "(float[{n}, 3] x) => (float[{n}, 3] y) {{ a = Relu(x) b = local.Odd<level = 7>(a) y = Neg(b) }}"


@pytest.fixture
def write(tmp_path):
    def written(text):
        onnx.save(parsed(text), path := tmp_path / "Modèle 1.onnx")
        return path

    return written


def shown(tree):
    return {(fact.name, fact.text) for fact, _ in tree.rows}


def follow(studio, inspector, name, text):
    item = next(item for fact, item in inspector.tree.rows if (fact.name, fact.text) == (name, text))
    inspector.tree.scrollToItem(item)
    click(inspector.tree.viewport(), inspector.tree.visualRect(inspector.tree.indexFromItem(item, 1)).center())
    studio.settle()


def press(studio, panel, entry):
    click(panel.tools.widgetForAction(entry))
    studio.settle()


def test_a_click_shows_a_fused_node_and_links_lead_to_a_folded_one_and_back(studio, write, monkeypatch):
    monkeypatch.setattr(statistics, "_spread", lambda *_: pytest.fail(f"weighed in {threading.current_thread()}"))
    workspace = studio.open(write(FOLDED))
    inspector = workspace.inspector
    click_card(workspace.graph.view, workspace.document.kernels.kernels[0].name, "y")
    studio.settle()
    assert inspector.is_shown and {("alpha", "0.25"), ("X", "sum"), ("Fused with", "sum")} <= shown(inspector.tree)
    follow(studio, inspector, "from", "sum")
    assert workspace.document.selection.node == "sum"
    follow(studio, inspector, "from", "twice")
    assert ("Runs as", "No code: it is worked out when the model is built") in shown(inspector.tree)
    assert ("Range", "1 to 4") in shown(inspector.figures)
    assert [k for k, bar in enumerate(inspector.histogram.bars()) if bar.height()] == [0, 21, 63]
    press(studio, inspector, inspector.back)
    assert inspector.heading.text() == "Add  sum"
    press(studio, inspector, inspector.model)
    assert {("ai.onnx", "22"), ("input", "x"), ("output", "y")} <= shown(inspector.tree)


def test_a_folded_node_is_found_and_drawn_among_the_files_own(studio, write):
    workspace = studio.open(write(FOLDED))
    studio.press(Qt.Key.Key_F, CONTROL)
    type_into(workspace.graph.search, "twice")
    studio.settle()
    assert workspace.inspector.heading.text() == "Add  twice"
    workspace.graph.whole_file.trigger()
    studio.settle()
    view = workspace.graph.view
    assert [card.title for card in view.scene.cards] == ["x", "twice", "sum", "y", "y"]
    assert view.scene.cards[view.marks.current].title == "twice"


def test_a_changed_file_is_described_again(studio, write):
    workspace = studio.open(write(FOLDED))
    inspector = studio.show(workspace.inspector)
    follow(studio, inspector, *next(row for row in shown(inspector.tree) if row[0] == "Fused with"))
    studio.open(write("(float[2, 3] x) => (float[2, 3] y) { y = Elu<alpha = 3.0>(x) }"))
    assert ("alpha", "3") in shown(inspector.tree)


def test_a_tflite_weight_shows_its_scales_and_real_range_and_names_stay_text(studio, tmp_path):
    weights = constant([[-10, 20], [5, 100]], "int8", scale=[0.5, 0.25], fields={"name": HOSTILE})
    op = Op(
        "FULLY_CONNECTED",
        [Slot((1, 2), "int8", 0.5), weights, None],
        [Slot((1, 2), "int8", 1.0)],
        ("FullyConnected", {}),
    )
    (path := tmp_path / "dense.tflite").write_bytes(pack(describe(Net([op]))))
    inspector = studio.show(studio.open(path).inspector)
    assert {("Range", "-10 to 100"), ("Real range", "-5 to 25")} <= shown(inspector.figures)
    follow(studio, inspector, "weights", HOSTILE)
    assert {("Scale", "0.5, 0.25"), ("Scales", "2 along axis 0")} <= shown(inspector.tree)
    item = next(item for fact, item in inspector.tree.rows if fact.name == "Name")
    assert "<b>" not in item.toolTip(1)
    inspector.tree.setCurrentItem(item)
    QTest.keyClick(inspector.tree, Qt.Key.Key_C, CONTROL)
    assert QGuiApplication.clipboard().text() == HOSTILE


@pytest.mark.parametrize("where", ["notice", "inspector"])
def test_a_refused_model_shows_its_graph_and_one_click_opens_what_comes_before(studio, write, where):
    workspace = studio.drop(write(REFUSED.format(n=2)))
    studio.settle()
    page = workspace.file_page
    view, inspector = page.graph.view, page.inspector
    assert view.isVisible() and [card.title for card in view.scene.cards] == ["x", "a", "b", "y", "y"]
    assert [(c.title, c.caption) for c in view.scene.cards if c.is_refused] == [("b", "the operator is not supported")]
    assert {("Refused", "the operator is not supported"), ("level", "7")} <= shown(inspector.tree)
    click_card(view, "0")
    studio.settle()
    assert inspector.heading.text() == "Relu  a" and not inspector.cut.isVisible()
    studio.press(Qt.Key.Key_Down)
    studio.settle()
    click(
        workspace.notice.buttons["Cut before the marked nodes"]
        if where == "notice"
        else inspector.tools.widgetForAction(inspector.cut)
    )
    studio.settle()
    assert workspace.document.is_open and workspace.document.graph.outputs == ("a",)
    assert workspace.graph.view.isVisible() and not view.isVisible()


def test_a_model_without_shapes_shows_its_graph_before_and_after_the_cut(studio, write):
    workspace = studio.drop(write(REFUSED.format(n="rows")))
    studio.settle()
    view = workspace.file_page.graph.view
    assert view.scene.cards[0].caption == "float32 rows×3" and view.scene.refused
    click(workspace.notice.buttons["Cut before the marked nodes"])
    dialog = studio.dialog(ShapesDialog)
    studio.settle()
    assert view.isVisible() and not view.scene.refused
    type_into(dialog.shapes["x"], "5x3")
    click(dialog.confirm)
    studio.settle()
    assert workspace.document.graph.values["a"].shape == (5, 3)
    assert "float32 (rows=5)×3" in {fact.detail for fact, _ in studio.show(workspace.inspector).tree.rows}


def test_a_file_with_a_cycle_is_still_drawn(studio, write):
    workspace = studio.drop(write("(float[2] x) => (float[2] y) { y = Add(x, b) a = Neg(y) b = Abs(a) }"))
    studio.settle()
    assert "cycle" in workspace.notice.message.text()
    assert np.isfinite(workspace.file_page.graph.view.scene.card_bounds).all()
    assert len(workspace.file_page.graph.view.scene.cards) == 5


def test_a_weights_figures_do_not_cover_its_histogram_in_a_low_view(studio, convolutions):
    workspace = studio.open(convolutions)
    studio.window.resize(1366, 680)
    panel = studio.show(workspace.inspector)
    wait_until(lambda: panel.histogram.statistics)
    studio.press(Qt.Key.Key_J, CONTROL)
    studio.settle()
    histogram, figures, room = panel.histogram.geometry(), panel.figures.geometry(), panel.figures.parentWidget().rect()
    studio.window.resize(1366, 768)
    assert histogram.bottom() < figures.top() and figures.bottom() <= room.bottom()
