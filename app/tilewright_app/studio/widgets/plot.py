"""A titled pyqtgraph plot in the studio's colours."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import pyqtgraph
from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QColor, QFontMetrics, QPainter
from PySide6.QtWidgets import QStackedWidget, QWidget

from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import Line, column, label

Format = Callable[[float], str]


class Plot(QWidget):
    """Coordinates are given as they are, also on logarithmic axes. `draw` calls replace what had the same name."""

    picked = Signal(object)

    def __init__(self, title: str, x: Format, y: Format, *, logarithmic: bool = False) -> None:
        super().__init__()
        self.title = Line(title, "muted")
        self.title.setContentsMargins(8, 4, 4, 0)
        self.items: dict[str, Any] = {}
        self._scale: Callable[[float], float] = math.log10 if logarithmic else float
        self._make_canvas = partial(_canvas, title, x, y, logarithmic)
        self.message = label(role="muted", wrap=True)
        self.message.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._pages = QStackedWidget()
        self._pages.addWidget(self.message)
        self.setLayout(column(self.title, self._pages, spacing=0))
        self.setMinimumSize(120, 90)
        self._theme: object = None

    @cached_property
    def canvas(self) -> Any:
        canvas = self._make_canvas()
        self._pages.addWidget(canvas)
        if not self.message.text():
            self._pages.setCurrentWidget(canvas)
        return canvas

    def prepare(self) -> bool:
        """Makes the canvas, which takes long, ahead of its first use. False if that has been done."""
        return self._pages.count() == 1 and self.canvas is not None

    def explain(self, reason: str) -> None:
        """Says why there is nothing to plot, in the plot's place. Without a reason the plot shows."""
        self.message.setText(reason)
        self._pages.setCurrentWidget(self.message if reason else self.canvas)

    def erase(self, prefix: str) -> None:
        for name in [name for name in self.items if name.startswith(prefix)]:
            self.canvas.removeItem(self.items.pop(name))

    def draw_text(self, name: str, point: tuple[float, float], text: str, anchor: tuple[float, float]) -> None:
        """`anchor` is the place in the text's box, from 0 to 1 across and down, that lies on the point."""
        item = self._item(name, pyqtgraph.TextItem)
        item.setText(text, colours().muted)
        item.setAnchor(anchor)
        item.fill = pyqtgraph.mkBrush(colours().surface) if anchor == (0.5, 0.5) else item.fill
        item.textItem.document().setDocumentMargin(2)
        item.setPos(*map(self._scale, point))

    def draw_line(self, name: str, points: Sequence[tuple[float, float]], colour: QColor, dashed: bool = False) -> None:
        style = Qt.PenStyle.DashLine if dashed else Qt.PenStyle.SolidLine
        pen = pyqtgraph.mkPen(colour, width=1 if dashed else 2, style=style)
        self._item(name, pyqtgraph.PlotCurveItem).setData(*self._coordinates(points), pen=pen, antialias=True)

    def draw_points(
        self,
        name: str,
        points: Sequence[tuple[float, float]],
        colour: QColor,
        *,
        keys: Sequence[object] = (),
        size: float | list[float] = 6,
        describe: Callable[[Any], str] | None = None,
        solid: bool = False,
    ) -> None:
        """A click on a point emits its key. `describe` gives a key's tooltip."""
        is_new = name not in self.items
        item = self._item(name, pyqtgraph.ScatterPlotItem)
        if is_new:
            item.sigClicked.connect(self._clicked)
        fill = QColor(colour)
        fill.setAlpha(255 if solid else 190)
        x, y = self._coordinates(points)
        item.setData(x=x, y=y, data=list(keys) or None, size=size, pen=None, brush=fill)
        item.opts.update(hoverable=describe is not None, tip=lambda x, y, data: describe(data) if describe else "")

    def set_range(self, x: tuple[float, float], y: tuple[float, float]) -> None:
        """Frames the data, unless the user has zoomed or panned."""
        view = self.canvas.getViewBox()
        if "frame" not in self.items:
            self.items["frame"] = pyqtgraph.PlotCurveItem(pen=None)
            view.addItem(self.items["frame"])
        self.items["frame"].setData(*self._coordinates([(x[0], y[0]), (x[1], y[1])]))

    def picture_size(self) -> QSize:
        return self.size()

    def draw_picture(self, painter: QPainter) -> None:
        painter.setPen(colours().muted)
        painter.drawText(self.title.contentsRect(), self.title.text())
        self.canvas.scene().render(painter, self._pages.geometry().toRectF())

    def _coordinates(self, points: Sequence[tuple[float, float]]) -> tuple[list[float], list[float]]:
        return [self._scale(x) for x, _ in points], [self._scale(y) for _, y in points]

    def _item(self, name: str, kind: Any) -> Any:
        if self._theme is not colours():
            self._theme = colours()
            self.canvas.setBackground(colours().surface)
            for side in ("bottom", "left"):
                self.canvas.getAxis(side).setPen(colours().border)
                self.canvas.getAxis(side).setTextPen(colours().muted)
        if name not in self.items:
            self.items[name] = kind()
            self.canvas.addItem(self.items[name], ignoreBounds=kind is pyqtgraph.TextItem)
        return self.items[name]

    def _clicked(self, _item: Any, points: Any, _event: Any) -> None:
        if points[0].data() is not None:
            self.picked.emit(points[0].data())


def _canvas(title: str, x: Format, y: Format, logarithmic: bool) -> Any:
    canvas = pyqtgraph.PlotWidget(enableMenu=False)
    canvas.setAccessibleName(title)
    canvas.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    canvas.plotItem.setContentsMargins(4, 6, 14, 0)
    for side, text in (("bottom", x), ("left", y)):
        axis = canvas.getAxis(side)
        axis.setStyle(maxTickLevel=0, tickLength=-4, tickTextOffset=6, hideOverlappingLabels=False)
        axis.setGrid(130)
        axis.setZValue(-1000)
        axis.setTickDensity(0.8)
        axis.tickStrings = lambda values, *_, text=text: [text(10**v if logarithmic else v) for v in values]
        if logarithmic:
            axis.tickValues = partial(_across, text, canvas.fontMetrics()) if side == "bottom" else partial(_decades, 2)
    return canvas


def _across(
    text: Format, metrics: QFontMetrics, low: float, high: float, pixels: float
) -> list[tuple[float, list[float]]]:
    """Labels side by side need more room the longer they are."""
    width = metrics.horizontalAdvance(text(10 ** max(-30, min(30, (low + high) / 2))))
    return _decades(min(1, 48 / max(width, 1)), low, high, pixels)


def _decades(density: float, low: float, high: float, pixels: float) -> list[tuple[float, list[float]]]:
    """Ticks for a logarithmic axis: at powers of ten, and at 2 and 5 times those where there is room."""
    low, high = sorted((max(low, -30), min(high, 30)))
    room = density * pixels / max(high - low, 1e-9)
    parts = (1, 2, 5) if room > 230 else (1, 3) if room > 130 else (1,)
    powers = range(math.floor(low), math.ceil(high) + 1, max(1, math.ceil(60 / max(room, 1))))
    return [(1, [tick for power in powers for part in parts if low <= (tick := power + math.log10(part)) <= high])]
