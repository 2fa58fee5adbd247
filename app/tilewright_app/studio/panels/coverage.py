"""How the selected loop's tile covers each tensor."""

from collections.abc import Sequence

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from tilewright.api.inspection import Footprint
from tilewright.api.legend import Legend
from tilewright_app.studio.names import stage_title
from tilewright_app.studio.theme import blend, colours
from tilewright_app.studio.widgets.controls import plain_tip
from tilewright_app.units import shape_text, size

TALLEST_ROW = 110
LEGEND = (
    "Each picture is a tensor, along the two dimensions that the loop tiles most. "
    "The solid part is one iteration of the loop; the pale part is the whole loop."
)


class Coverage(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.tiles: Sequence[tuple[Footprint, Footprint]] = ()
        """For each tensor, what one iteration touches and what the whole loop does."""
        self.setAccessibleName("Tile coverage")
        self.setToolTip(plain_tip(LEGEND))

    @property
    def _lowest_row(self) -> int:
        return 2 * self.fontMetrics().height() + 12

    def show_tiles(self, tiles: Sequence[tuple[Footprint, Footprint]], legend: Legend | None = None) -> None:
        self.tiles = sorted(tiles, key=lambda pair: -pair[1].bytes)
        tensors = [_dimensions(legend, tile) for tile, _ in self.tiles] if legend else []
        self.setToolTip(plain_tip("\n\n".join([LEGEND, *tensors])))
        self.setMinimumHeight(len(tiles) * self._lowest_row)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours().surface)
            if not self.tiles:
                painter.setPen(colours().muted)
                flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
                hint = "Select a loop to see how its tile covers each tensor."
                painter.drawText(self.rect().adjusted(12, 0, -12, 0), flags, hint)
            step = min(TALLEST_ROW, self.height() // max(1, len(self.tiles)))
            width, text = min(2 * step, self.width() // 4), 2 * self.fontMetrics().height() + 2
            for number, (tile, sweep) in enumerate(self.tiles):
                frame = QRectF(8, number * step + 4, width, step - 8)
                _draw_tensor(painter, frame, tile, sweep)
                self._write(
                    painter, QRectF(width + 16, frame.center().y() - text / 2, self.width() - width - 20, text), tile
                )

    def _write(self, painter: QPainter, box: QRectF, tile: Footprint) -> None:
        first = f"{tile.tensor} · {size(tile.bytes)} {'written' if tile.written else 'read'}"
        real = [number for number, extent in enumerate(tile.shape) if extent > 1]
        second = " of ".join(shape_text([extents[number] for number in real]) for extents in (tile.box, tile.shape))
        rows = (
            (first, colours().text, Qt.AlignmentFlag.AlignTop),
            (second, colours().muted, Qt.AlignmentFlag.AlignBottom),
        )
        for text, colour, side in rows:
            painter.setPen(colour)
            painter.drawText(
                box, side, self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, int(box.width()))
            )


def _dimensions(legend: Legend, tile: Footprint) -> str:
    words = legend.words.get(tile.tensor) or [""] * len(tile.shape)
    sizes = enumerate(zip(words, tile.box, tile.shape, strict=False))
    lines = (f"  {word or f'dimension {d}'}: {part} of {whole}" for d, (word, part, whole) in sizes if whole > 1)
    return "\n".join([stage_title(legend, tile.tensor), *lines])


def _draw_tensor(painter: QPainter, frame: QRectF, tile: Footprint, sweep: Footprint) -> None:
    dimensions = [d for d, extent in enumerate(tile.shape) if extent > 1]
    by_interest = sorted(dimensions, key=lambda d: (sweep.box[d] == tile.box[d], tile.box[d] / tile.shape[d]))
    shown = sorted(by_interest[:2], reverse=True)

    def part(footprint: Footprint) -> QRectF:
        across, down, *_ = [*(footprint.box[d] / tile.shape[d] for d in shown), 1, 1]
        return QRectF(frame.x(), frame.y(), max(3, frame.width() * across), max(3, frame.height() * down))

    colour, one = colours().nth(tile.written), part(tile)
    painter.fillRect(frame, colours().canvas)
    painter.fillRect(part(sweep), blend(colours().surface, colour, 0.3))
    painter.setPen(QPen(colours().border, 0))
    for step in range(1, int(frame.width() / one.width()) + 1) if one.width() >= 5 else ():
        painter.drawLine(
            one.topLeft() + (one.topRight() - one.topLeft()) * step,
            frame.bottomLeft() + (one.topRight() - one.topLeft()) * step,
        )
    for step in range(1, int(frame.height() / one.height()) + 1) if one.height() >= 5 else ():
        painter.drawLine(
            one.topLeft() + (one.bottomLeft() - one.topLeft()) * step,
            frame.topRight() + (one.bottomLeft() - one.topLeft()) * step,
        )
    painter.setPen(QPen(colours().line, 0))
    painter.drawRect(frame)
    painter.fillRect(one, colour)
