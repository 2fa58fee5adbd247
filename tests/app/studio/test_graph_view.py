"""Panning paints only the strip that comes into sight, which must join what was there."""

import pytest
from PySide6.QtCore import QPoint, QRectF
from PySide6.QtWidgets import QApplication

from tilewright_app.studio.graph.cards import Card, Diagram, Scene
from tilewright_app.studio.graph.painting import MOST_CARDS_DRAWN_SINGLY, Marks, chip_width
from tilewright_app.studio.graph.view import GraphView

CARDS = 4000


@pytest.mark.parametrize("zoom", [0.011, 0.004])
def test_a_crowded_graph_looks_the_same_panned_as_painted_whole(qtbot, zoom):
    view = GraphView("graph", lambda card, chip: "")
    qtbot.addWidget(view)
    view.resize(300, 400)
    cards = [Card("box", str(n), "", "") for n in range(CARDS)]
    view.set_scene(Scene(Diagram(cards, [(n, n + 1) for n in range(CARDS - 1)]), chip_width))
    view.set_marks(Marks([n % 97 / 97 for n in range(CARDS)]))
    with qtbot.waitExposed(view):
        view.show()
    view.move_to(QRectF(*view.scene.extent).center(), zoom)
    assert view.scene.count_in(view.area) > MOST_CARDS_DRAWN_SINGLY

    def on_screen():
        QApplication.processEvents()
        return view.screen().grabWindow(view.winId()).toImage()

    before = on_screen()
    for step in (7, 31, -3, 50):
        view.pan(QPoint(0, step))
        panned = on_screen()
    view.update()
    assert before != panned == on_screen()
