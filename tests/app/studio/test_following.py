"""However a node is selected, the loop nest shows its kernel, and says what its loops are."""

import numpy as np
import onnx
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest

from tests.app.studio.driver import CONTROL, LEFT, PLAIN, click, click_card, drag, entries, type_into
from tilewright_app.studio.panels.loop_tree import SPANS
from tilewright_resources.examples.network import Network

STEM, FIRST, HEAD = "stem/Conv_0", "block.0/Conv_2", "head/Conv_12"


@pytest.fixture
def workspace(studio, convolutions):
    opened = studio.open(convolutions)
    studio.show(opened.loops)
    return opened


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """Two dense layers, with a reshape before them that both read, and one after. Neither runs any code."""
    net = Network("views")
    rows = net.node("Reshape", net.input("x", (32,)), net.constant((4, 8), np.int64))
    first = net.node("MatMul", rows, net.weights((8, 8), 1))
    both = net.node("Concat", first, net.node("MatMul", net.node("Add", first, rows), net.weights((8, 3), 1)), axis=1)
    flat = net.node("Reshape", both, net.constant((44,), np.int64))
    net.node("Reshape", flat, net.constant((2, 22), np.int64))
    onnx.save(net.finish("y", (2, 22)), path := tmp_path_factory.mktemp("models") / "views.onnx")
    return path


def nodes_shown(studio, workspace):
    """The nodes whose stages are in the tree, as its tooltips name them."""
    studio.settle()
    tree = workspace.loops.tree
    assert tree.isVisible() and tree.currentItem() is not None
    tips = " ".join(item.toolTip(column) for _, item in tree.lines for column in (0, 1))
    return {node.name for node in workspace.document.graph.nodes if f";{node.name}&" in tips}


def test_kernels_of_one_workload_each_show_their_own_nodes(studio, workspace):
    view = workspace.graph.view
    click_card(view, FIRST)
    assert nodes_shown(studio, workspace) == {FIRST, "block.0/Relu_3"}
    (stack,) = (card for card in view.scene.cards if card.kind == "stack")
    click_card(view, stack.key)
    assert nodes_shown(studio, workspace) == {"block.1/Conv_4", "block.1/Relu_5"}
    assert workspace.loops.subject.text() == "Conv+Relu · block.1"
    studio.press(Qt.Key.Key_F, CONTROL)
    type_into(workspace.graph.search, "/relu")
    for node in ("stem/Relu_1", "block.0/Relu_3", "block.1/Relu_5", "block.2/Relu_7"):
        assert node in nodes_shown(studio, workspace) and node in workspace.loops.remark.text()
        studio.press(Qt.Key.Key_Return)


def test_a_fused_node_selects_its_stage_and_a_stage_its_node(studio, workspace):
    view, tree = workspace.graph.view, workspace.loops.tree
    for node, statement in (("stem/Relu_1", "= max("), (STEM, None), ("stem/Relu_1", "= max(")):
        click_card(view, STEM, node)
        studio.settle()
        assert statement in tree.currentItem().text(0) if statement else workspace.document.selection.loop
    item = next(item for line, item in tree.lines if "+=" in line.text)
    tree.scrollToItem(item)
    click(tree.viewport(), tree.visualItemRect(item).center())
    studio.settle()
    assert view.marks.chip == STEM and tree.currentItem() is item


def test_a_click_by_an_unsteady_hand_is_a_click(studio, workspace):
    view = workspace.graph.view
    for name in (STEM, FIRST):
        point = view.point_of(view.scene.numbers[name])
        drag(view, point, point + QPoint(4, 3))
        assert name in nodes_shown(studio, workspace)


def test_the_second_click_of_two_quick_ones_counts(studio, workspace):
    view = workspace.graph.view
    click_card(view, STEM)
    QTest.mouseDClick(view, LEFT, PLAIN, view.point_of(view.scene.numbers[FIRST]))
    assert FIRST in nodes_shown(studio, workspace)


def test_keys_pressed_faster_than_the_views_follow_all_count(studio, workspace):
    studio.press(Qt.Key.Key_1, CONTROL)
    for key in (Qt.Key.Key_Home, *[Qt.Key.Key_Down] * 4):
        QTest.keyClick(workspace.graph.view, key)
    assert nodes_shown(studio, workspace) == {HEAD}


def test_loops_folded_in_one_kernel_hide_nothing_in_the_next(studio, workspace):
    click_card(workspace.graph.view, STEM)
    studio.settle()
    tree = workspace.loops.tree
    for _, item in reversed(tree.lines):
        tree.setCurrentItem(item)
        QTest.keyClick(tree, Qt.Key.Key_Minus)
    assert not any(item.isExpanded() for _, item in tree.lines if item.childCount())
    click_card(workspace.graph.view, FIRST)
    assert FIRST in nodes_shown(studio, workspace)
    assert all(item.isExpanded() for _, item in tree.lines if item.childCount())


def test_a_draft_stays_with_its_kernel(studio, workspace):
    view, editing = workspace.graph.view, workspace.editing
    click_card(view, STEM)
    studio.settle()
    step = next(
        x for x in entries(entries(workspace.loops.step_menu)["Pragma"].menu()).values() if x.isEnabled() and x.text()
    )
    step.trigger()
    draft = editing.schedule
    click_card(view, FIRST)
    step.trigger()  # before the views have followed, so it is still a step of the other kernel
    assert FIRST in nodes_shown(studio, workspace) and editing.draft.schedule is None
    click_card(view, STEM)
    assert STEM in nodes_shown(studio, workspace) and editing.inspection.schedule == draft


def test_a_loop_nest_that_was_out_of_sight_catches_up(studio, workspace, dense):
    studio.press(Qt.Key.Key_5, CONTROL)
    click_card(workspace.graph.view, STEM)
    studio.settle()
    studio.press(Qt.Key.Key_3, CONTROL)
    assert STEM in nodes_shown(studio, workspace)

    tabs = studio.window.tabs
    studio.show(studio.open(dense).loops)
    click(tabs.tabBar(), tabs.tabBar().tabRect(tabs.indexOf(workspace)).center())
    click_card(workspace.graph.view, FIRST)
    assert FIRST in nodes_shown(studio, workspace)

    workspace.docks.docks[workspace.loops.title].close()
    click_card(workspace.graph.view, HEAD)
    studio.press(Qt.Key.Key_3, CONTROL)
    assert HEAD in nodes_shown(studio, workspace)

    studio.window.showMinimized()
    studio.settle()
    studio.window.showNormal()
    click_card(workspace.graph.view, STEM)
    assert STEM in nodes_shown(studio, workspace)


def test_a_node_with_no_kernel_leads_to_its_neighbour_and_stays_selected(studio, views):
    workspace = studio.open(views)
    loops, view = studio.show(workspace.loops), workspace.graph.view
    click(view, view.point_of(view.scene.ports["x"]))
    assert nodes_shown(studio, workspace) == {"stem/MatMul_1"}
    workspace.graph.fused.trigger()
    studio.settle()
    click_card(view, "stem/MatMul_3")
    click_card(view, "stem/Reshape_0")
    assert nodes_shown(studio, workspace) == {"stem/MatMul_1"}
    assert loops.remark.text().startswith("'stem/Reshape_0' runs no code")
    studio.press(Qt.Key.Key_P, CONTROL)  # new figures come
    studio.settle()
    assert workspace.document.selection.node == "stem/Reshape_0"


def test_the_nest_the_dag_and_the_menu_say_what_a_loop_is(studio, workspace):
    click_card(workspace.graph.view, STEM)
    studio.settle()
    tree = workspace.loops.tree
    line, item = next((line, item) for line, item in tree.lines if line.loop and line.loop.startswith("r"))
    assert "input channel" in "".join(item.data(0, SPANS)) and item.text(1) == f"{line.stage} · Conv"
    tree.scrollToItem(item)
    click(tree.viewport(), tree.visualItemRect(item).center())
    menu = entries(workspace.loops.step_menu)
    assert f"Loop {line.loop} (input channel) of {line.stage} · Conv" in menu
    moves = [title for title, entry in entries(menu["Move"].menu()).items() if title and entry.isEnabled()]
    assert moves and all(title.partition("\t")[2].endswith(("batch", "channel", "row", "column")) for title in moves)
    text = studio.show(workspace.dag).text.toPlainText()
    assert f"# Conv '{STEM}'" in text and "j: output channel, k: row, l: column, r: input channel" in text
