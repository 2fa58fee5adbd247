"""Views as SVG and PNG files, and tables as CSV."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from PySide6.QtCore import QBuffer, QPoint, QRect, QSize
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgGenerator
from PySide6.QtWidgets import QWidget

from tilewright_app.studio.theme import colours

MOST_PIXELS_A_SIDE = 16_000
Cell = str | float | None


@runtime_checkable
class Drawing(Protocol):
    """A view that can draw all of itself, also what is scrolled out of sight."""

    def picture_size(self) -> QSize: ...
    def draw_picture(self, painter: QPainter) -> None: ...


def save_picture(view: QWidget, path: Path) -> None:
    size = view.picture_size() if isinstance(view, Drawing) else view.size()
    buffer = QBuffer()
    if path.suffix.lower() == ".svg":
        generator = QSvgGenerator()
        generator.setOutputDevice(buffer)
        generator.setSize(size)
        generator.setViewBox(QRect(QPoint(), size))
        generator.setResolution(view.logicalDpiX())
        _draw(view, QPainter(generator), size)
    else:
        scale = min(2, MOST_PIXELS_A_SIDE / max(size.width(), size.height()))
        image = QImage((size * scale).expandedTo(QSize(1, 1)), QImage.Format.Format_RGB32)
        painter = QPainter(image)
        painter.scale(scale, scale)
        _draw(view, painter, size)
        image.save(buffer, "PNG")  # type: ignore[call-overload]
    path.write_bytes(buffer.data().data())


def _draw(view: QWidget, painter: QPainter, size: QSize) -> None:
    with painter:
        painter.fillRect(QRect(QPoint(), size), colours().surface)
        if isinstance(view, Drawing):
            view.draw_picture(painter)
        else:
            view.render(painter, QPoint())


def save_csv(rows: Iterable[Sequence[Cell]], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([_inert(cell) for cell in cells] for cells in rows)


def _inert(cell: Cell) -> Cell:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")))
    return f"'{cell}" if risky else cell
