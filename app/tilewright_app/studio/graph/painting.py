"""Draws a scene, with less detail the further out it is seen from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QFontMetricsF, QImage, QPainter, QPainterPath, QPen

from tilewright_app.studio.graph.cards import MARGIN, TEXT_ROW, Box, Scene
from tilewright_app.studio.graph.layout import Point
from tilewright_app.studio.theme import blend, colours, drawing_font

SMALLEST_LEGIBLE_ZOOM = 0.4
MOST_CARDS_DRAWN_SINGLY = 250
REFUSED_LEVEL = 17
LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


@dataclass
class Marks:
    """What is laid over a scene. `heat` (0 to 1) and `figures` have an entry for each card, or are empty."""

    heat: Sequence[float] = ()
    figures: Sequence[str] = ()
    current: int | None = None
    related: Collection[int] = field(default_factory=frozenset)
    chip: str | None = None


@cache
def chip_width(text: str) -> float:
    return QFontMetricsF(drawing_font(12, bold=True)).horizontalAdvance(text)


def draw_scene(painter: QPainter, scene: Scene, marks: Marks, area: Box, zoom: float) -> None:
    """Draws what lies in `area`. The painter is in the scene's coordinates."""
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    for number in scene.routes_in(area):
        edge, points = scene.routes[number]
        _draw_route(painter, points, colours().accent if marks.current in edge else colours().line, zoom)
    writer = _CardWriter(painter, scene, marks)
    left, top, width, height = area
    for number in scene.cards_in((left - 30, top - 30, width + 60, height + 60)):
        _draw_frame(painter, scene, marks, number, zoom)
        if zoom >= SMALLEST_LEGIBLE_ZOOM:
            writer.write(number)


def overview(scene: Scene, marks: Marks, area: Box, width: int, height: int) -> QImage:
    """The cards in `area` as plain blocks of pixels. Where several share a pixel, the hottest shows."""
    numbers = scene.cards_in(area)
    levels = [1 + int(marks.heat[number] * 15) if marks.heat else 1 for number in numbers]
    if scene.refused:
        levels = [REFUSED_LEVEL if scene.cards[number].is_refused else 1 for number in numbers]
    scale = np.array([width / area[2], height / area[3]] * 2)
    corners = np.floor((scene.card_bounds[numbers] - (*area[:2], *area[:2])) * scale + 1e-6).astype(int)
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2] + 1)
    edges = corners.clip(0, [width, height] * 2).T.tolist()
    pixels = np.zeros((height, width), np.uint8)
    for level, left, top, right, bottom in sorted(set(zip(levels, *edges, strict=True))):
        pixels[top:bottom, left:right] = level
    image = QImage(pixels.data, width, height, width, QImage.Format.Format_Indexed8)
    cold, hot = colours().border, blend(colours().heat, colours().nth(1), 0.3)
    image.setColorTable([0, *(blend(cold, hot, level / 15).rgba() for level in range(16)), colours().bad.rgba()])
    return image.convertToFormat(QImage.Format.Format_ARGB32_Premultiplied)


def _draw_route(painter: QPainter, points: list[Point], colour: QColor, zoom: float) -> None:
    path = QPainterPath(QPointF(*points[0]))
    end_x, end_y = points[-1]
    for (x0, y0), (x1, y1) in pairwise([*points[:-1], (end_x, end_y - 5)]):
        if x0 == x1:
            path.lineTo(x1, y1)
        else:
            path.cubicTo(x0, (y0 + y1) / 2 + 3, x1, (y0 + y1) / 2 - 3, x1, y1)
    # Qt strokes a line of one pixel many times faster than any other.
    painter.strokePath(path, QPen(colour, 1.2 if zoom > 1.2 else 0))
    if zoom >= SMALLEST_LEGIBLE_ZOOM:
        head = QPainterPath(QPointF(end_x, end_y))
        head.lineTo(end_x - 3.5, end_y - 6)
        head.lineTo(end_x + 3.5, end_y - 6)
        painter.fillPath(head, colour)


def _draw_frame(painter: QPainter, scene: Scene, marks: Marks, number: int, zoom: float) -> None:
    c, card, box = colours(), scene.cards[number], QRectF(*scene.boxes[number])
    painter.setBrush(c.hover if card.kind == "port" else c.heated(marks.heat[number] if marks.heat else 0))
    painter.setPen(QPen(blend(c.border, c.line, 0.5), 0))
    if card.is_refused:
        painter.setBrush(c.bad_surface)
        painter.setPen(QPen(c.bad, 2 / min(1, zoom)))
    if card.kind == "stack":
        for offset in (8, 4):
            painter.drawRoundedRect(box.translated(offset, offset), 6, 6)
    for stubs, x, y, down in (
        (scene.stubs_in, box.right(), box.top(), -1),
        (scene.stubs_out, box.right(), box.bottom(), 1),
    ):
        if number in stubs:
            painter.drawLine(QPointF(x - 20, y), QPointF(x - 20, y + 9 * down))
            painter.drawEllipse(QPointF(x - 20, y + 12 * down), 3, 3)
    if number == marks.current:
        painter.setPen(QPen(c.accent, 2.5 / min(1, zoom)))
    elif number in marks.related:
        painter.setPen(QPen(c.accent, 1.5 / min(1, zoom), Qt.PenStyle.DashLine))
    radius = 16 if card.kind == "port" else 6
    painter.drawRoundedRect(box, radius, radius)


class _CardWriter:
    def __init__(self, painter: QPainter, scene: Scene, marks: Marks) -> None:
        self.painter, self.scene, self.marks, self.colours = painter, scene, marks, colours()
        self.small, self.bold = drawing_font(11), drawing_font(12, bold=True)
        self.small_metrics, self.bold_metrics = QFontMetricsF(self.small), QFontMetricsF(self.bold)

    def write(self, number: int) -> None:
        painter, card = self.painter, self.scene.cards[number]
        x, y, width, height = self.scene.boxes[number]
        top = QRectF(x + MARGIN, y + 3, width - 2 * MARGIN, TEXT_ROW)
        bottom = top.translated(0, height - TEXT_ROW - 6)
        figure = self.marks.figures[number] if self.marks.figures else ""
        is_hot = bool(self.marks.heat) and self.marks.heat[number] > 0.3
        align = Qt.AlignmentFlag.AlignCenter if card.kind == "port" else LEFT
        elide, room = self.small_metrics.elidedText, top.width() - self.small_metrics.horizontalAdvance(figure)
        painter.setFont(self.small)
        painter.setPen(self.colours.bad if card.is_refused else self.colours.text if is_hot else self.colours.muted)
        painter.drawText(bottom, align, elide(card.caption, Qt.TextElideMode.ElideRight, room - 4))
        if not card.chips:
            painter.setPen(self.colours.text)
        painter.drawText(top, align, elide(card.title.replace("\n", " "), Qt.TextElideMode.ElideLeft, top.width()))
        painter.setPen(self.colours.text)
        painter.drawText(bottom, RIGHT, figure)
        self._write_chips(number, x, y)

    def _write_chips(self, number: int, x: float, y: float) -> None:
        painter, shade = self.painter, QColor(self.colours.text)
        shade.setAlpha(22)
        painter.setFont(self.bold)
        for chip, place in self.scene.chips[number]:
            box, chosen = QRectF(*place).translated(x, y), chip.key == self.marks.chip
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(self.colours.accent if chosen else shade)
            painter.drawRoundedRect(box, 4, 4)
            painter.setPen(self.colours.on_accent if chosen else self.colours.text)
            text = self.bold_metrics.elidedText(chip.text, Qt.TextElideMode.ElideRight, box.width() - 4)
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
