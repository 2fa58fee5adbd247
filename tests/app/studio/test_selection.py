"""One selection, whichever view it is made in."""

import numpy as np
import pytest
from PySide6.QtCore import QPoint, QRect, Qt
from PySide6.QtGui import QImage
from PySide6.QtTest import QTest

from tests.app.studio.driver import CONTROL, click, click_card, click_row, drag, pick, type_into


@pytest.fixture
def workspace(studio, convolutions):
    return studio.open(convolutions)


def test_a_node_selects_its_kernel_loops_stages_and_buffer(studio, workspace):
    click_card(workspace.graph.view, "stem/Conv_0")
    studio.settle()
    (row,) = workspace.kernels.table.chosen()
    assert (row.kernels, row.shape) == (("stem/Conv_0",), "1×16×8×8")
    assert workspace.editing.inspection.workload == row.workload
    selection = workspace.document.selection
    assert workspace.loops.tree.currentItem() is workspace.loops.tree.item_of(selection.stage, selection.loop)
    view = studio.show(workspace.dag).view
    assert view.scene.cards[view.marks.current].key == selection.stage
    assert "stem/Relu_1_output" in studio.show(workspace.memory).table.chosen()[0].holds
    assert studio.show(workspace.roofline).findings.chosen()[0].workload == row.workload


def test_a_row_of_kernels_marks_every_call_in_the_graph(studio, workspace):
    studio.show(workspace.graph).folding.trigger()
    table = workspace.kernels.table
    click_row(table, next(number for number, row in enumerate(table.rows) if row.count == 5))
    studio.settle()
    view = workspace.graph.view
    assert {view.scene.cards[n].key.split("/")[0] for n in view.marks.related} == {f"block.{n}" for n in range(5)}


def test_a_stage_a_loop_and_a_line_of_code_select_each_other(studio, workspace):
    tree = studio.show(workspace.loops).tree
    line, item = [(line, item) for line, item in tree.lines if line.loop][-1]
    tree.scrollToItem(item)
    click(tree.viewport(), tree.visualItemRect(item).center())
    studio.settle()
    assert (workspace.document.selection.stage, workspace.document.selection.loop) == (line.stage, line.loop)
    assert any(tile.written for tile, _ in workspace.loops.coverage.tiles)

    code = studio.show(workspace.code)
    for form in range(code.forms.count()):
        click(code.forms, code.forms.tabRect(form).center())
        studio.settle()
        assert any(line.site for line in code.lines)
    number, site = next((n, line.site) for n, line in enumerate(code.lines) if line.site)
    code.text.go_to(number)
    assert (workspace.document.selection.stage, workspace.document.selection.loop) == (site.stage, site.loop)

    view = studio.show(workspace.dag).view
    click_card(view, "in0")
    assert workspace.document.selection.stage == "in0"


def test_a_buffer_selects_the_kernel_that_writes_it(studio, workspace):
    picture, plan = studio.show(workspace.memory).map, workspace.document.memory
    buffer = next(buffer for buffer in plan.buffers if "stem/Relu_1_output" in buffer.holds)
    usage, area = next(pair for pair in picture.areas() if pair[0].pool.name == buffer.pool)
    click(picture, picture.box_of(buffer, usage, area).center().toPoint())
    studio.settle()
    assert workspace.kernels.table.chosen()[0].kernels == ("stem/Conv_0",)
    assert f"{buffer.bytes:,} bytes at offset {buffer.offset:,}" in workspace.memory.why.text()
    QTest.keyClick(picture, Qt.Key.Key_Right)
    assert workspace.document.selection.kernel == "block.0/Conv_2"


def test_repeated_blocks_fold_and_a_search_unfolds_them(studio, workspace):
    view = workspace.graph.view
    (stack,) = [card for card in view.scene.cards if card.kind == "stack"]
    assert len(stack.members) == 4
    studio.press(Qt.Key.Key_F, CONTROL)
    type_into(workspace.graph.search, "block.3/relu")
    studio.settle()
    assert workspace.document.selection.node == "block.3/Relu_9"
    card = view.scene.cards[view.marks.current]
    assert [chip.text for chip in card.chips] == ["Conv", "Relu"]
    assert view.rect().contains(view.point_of(view.marks.current))


def test_the_graph_is_walked_and_opened_by_keyboard(studio, workspace):
    studio.press(Qt.Key.Key_5, CONTROL)
    studio.press(Qt.Key.Key_1, CONTROL)
    for key in (Qt.Key.Key_Home, Qt.Key.Key_Down, Qt.Key.Key_Down):
        studio.press(key)
    assert workspace.document.selection.kernel == "block.0/Conv_2"
    studio.press(Qt.Key.Key_Return)
    studio.settle()
    assert workspace.loops.is_shown and workspace.loops.tree.hasFocus()


def test_a_dragged_graph_looks_as_if_it_were_drawn_anew(studio, workspace):
    view = studio.show(workspace.graph).view
    view.move_to(view.centre, 1.5)
    studio.settle()
    before = view.point_of(1)
    drag(view, QPoint(40, 300), QPoint(70, 170))
    studio.settle()
    assert view.point_of(1) == before + QPoint(30, -130)
    area = QRect(view.mapTo(studio.window, QPoint()), view.size())
    pictures = (view.screen().grabWindow(studio.window.winId(), *area.getRect()), view.grab())
    images = [picture.toImage().convertToFormat(QImage.Format.Format_Grayscale8) for picture in pictures]
    shown, anew = (np.array(image.constBits(), int).reshape(area.height(), -1)[:, : area.width()] for image in images)
    assert anew.std() > 5 and np.mean(abs(shown - anew) > 60) < 0.002


def test_each_colouring_puts_its_own_figure_on_the_cards(studio, workspace):
    view = workspace.graph.view
    for name, ending in (("Memory", "B"), ("Roofline", "%"), ("Time", "s")):
        pick(workspace.graph.colouring, name)
        studio.settle()
        assert view.marks.figures[view.scene.numbers["stem/Conv_0"]].endswith(ending)
    times = {card.key: heat for card, heat in zip(view.scene.cards, view.marks.heat, strict=True)}
    slowest = max(workspace.document.figures.workloads.values(), key=lambda figures: figures.seconds)
    assert times[slowest.kernels[0]] == 1


def test_a_click_on_a_heading_sorts_the_kernels(workspace):
    table, header = workspace.kernels.table, workspace.kernels.table.header()
    count = [column.title for column in table.columns].index("Count")
    orders = []
    for _ in range(2):
        click(header.viewport(), QPoint(header.sectionViewportPosition(count) + 15, 5))
        orders.append([row.count for row in table.rows])
    assert sorted(orders) == [[1, 1, 5], [5, 1, 1]]
