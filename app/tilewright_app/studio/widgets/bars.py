"""Bars that set figures side by side, or show the parts of a whole."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PySide6.QtCore import QPoint, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QWidget

from tilewright_app.studio.theme import colours

LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
GAP, SWATCH = 10, 9


class Part(NamedTuple):
    name: str
    amount: float
    text: str
    colour: QColor


class _Parts(QWidget):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.parts: Sequence[Part] = ()

    def show_parts(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.setAccessibleDescription(", ".join(f"{part.name} {part.text}" for part in parts))
        self._fit()
        self.update()

    def _fit(self) -> None:
        raise NotImplementedError

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit()


class Bars(_Parts):
    """One under another, each between its name and its figure."""

    def _fit(self) -> None:
        self.setFixedHeight(len(self.parts) * (self.fontMetrics().height() + 6))

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.parts:
            return
        measure, height = self.fontMetrics().horizontalAdvance, self.height() / len(self.parts)
        start = max(measure(part.name) for part in self.parts) + GAP
        room = self.width() - start - max(measure(part.text) for part in self.parts) - GAP
        longest = max(part.amount for part in self.parts) or 1
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for number, part in enumerate(self.parts):
                top, length = number * height, max(3, room * part.amount / longest)
                painter.setPen(colours().text)
                painter.drawText(QRectF(0, top, start, height), LEFT, part.name)
                painter.drawText(QRectF(start + length + GAP - 2, top, self.width(), height), LEFT, part.text)
                painter.fillPath(_rounded(QRectF(start, top + height / 2 - 6, length, 12), 3), part.colour)


class Stack(_Parts):
    """The parts end to end, as shares of `whole` or of their sum, over a legend that wraps."""

    def __init__(self, name: str, thickness: int, *, legend: bool = True) -> None:
        super().__init__(name)
        self._thickness, self._has_legend = thickness, legend
        self.whole = 0.0

    def _entries(self) -> Iterator[tuple[Part, QPoint]]:
        metrics, x, y = self.fontMetrics(), 0, self._thickness + 6
        for part in self.parts if self._has_legend else ():
            width = SWATCH + 5 + metrics.horizontalAdvance(f"{part.name} {part.text}")
            if x and x + width > self.width():
                x, y = 0, y + metrics.height() + 2
            yield part, QPoint(x, y)
            x += width + 16

    def _fit(self) -> None:
        ends = (at.y() + self.fontMetrics().height() for _, at in self._entries())
        self.setFixedHeight(max(ends, default=self._thickness))

    def paintEvent(self, event: QPaintEvent) -> None:
        bar, line = QRectF(0, 0, self.width(), self._thickness), self.fontMetrics().height()
        whole, x = max(self.whole, sum(part.amount for part in self.parts)) or 1, 0.0
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for part, at in self._entries():
                painter.fillPath(_rounded(QRectF(at.x(), at.y() + (line - SWATCH) / 2, SWATCH, SWATCH), 2), part.colour)
                place = QRectF(at.x() + SWATCH + 5, at.y(), self.width(), line)
                painter.setPen(colours().text)
                painter.drawText(place, LEFT, part.name)
                painter.setPen(colours().muted)
                painter.drawText(
                    place.translated(self.fontMetrics().horizontalAdvance(f"{part.name} "), 0), LEFT, part.text
                )
            painter.setClipPath(_rounded(bar, 3))
            painter.fillRect(bar, colours().hover)
            for part in self.parts:
                width = bar.width() * part.amount / whole
                painter.fillRect(QRectF(x, 0, max(width - 1.5, width / 2), self._thickness), part.colour)
                x += width


def _rounded(area: QRectF, radius: float) -> QPainterPath:
    path = QPainterPath()
    path.addRoundedRect(area, radius, radius)
    return path
