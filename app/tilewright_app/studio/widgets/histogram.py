"""How a weight's values are spread."""

import math

from PySide6.QtCore import QEvent, QRectF, Qt
from PySide6.QtGui import QHelpEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QToolTip, QWidget

from tilewright.importers.statistics import Statistics
from tilewright_app.facts import number_text
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import plain_tip
from tilewright_app.units import counted

MARGIN = 8


class Histogram(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.statistics: Statistics | None = None
        self.message = ""
        self.is_logarithmic = False
        self.setAccessibleName("Histogram")
        self.setMinimumSize(140, 56)
        self.setMaximumHeight(280)

    def show_statistics(self, statistics: Statistics | None, message: str = "") -> None:
        """`message` stands in the place of the bars, if there are none."""
        self.statistics, self.message = statistics, message
        self.update()

    def set_logarithmic(self, logarithmic: bool) -> None:
        self.is_logarithmic = logarithmic
        self.update()

    def bars(self) -> list[QRectF]:
        """A bin that holds anything can be seen, since outliers are what one looks for."""
        counts, frame = self.statistics.counts if self.statistics else (), self._frame
        scale = math.log1p if self.is_logarithmic else float
        width, tallest = frame.width() / max(len(counts), 1), scale(max(counts, default=1))
        heights = (max(2, frame.height() * scale(count) / tallest) if count else 0 for count in counts)
        return [QRectF(frame.left() + k * width, frame.bottom() - h, width, h) for k, h in enumerate(heights)]

    @property
    def _frame(self) -> QRectF:
        return QRectF(self.rect()).adjusted(MARGIN, MARGIN, -MARGIN, -self.fontMetrics().height() - 4)

    def paintEvent(self, event: QPaintEvent) -> None:
        statistics, frame, c = self.statistics, self._frame, colours()
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), c.surface)
            painter.setPen(c.muted)
            if statistics is None or statistics.minimum is None or statistics.maximum is None:
                painter.drawText(frame, Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap, self.message)
                return
            for bar in self.bars():
                painter.fillRect(bar.adjusted(0, 0, -1 if bar.width() > 4 else 0, 0), c.accent)
            labels = QRectF(frame.left(), frame.bottom() + 2, frame.width(), self.fontMetrics().height())
            painter.drawText(labels, Qt.AlignmentFlag.AlignLeft, number_text(statistics.minimum, 4))
            painter.drawText(labels, Qt.AlignmentFlag.AlignRight, number_text(statistics.maximum, 4))
            low, high = statistics.edges[0] / 2, statistics.edges[-1] / 2
            if low < 0 < high and 70 < (x := frame.width() * (-low / (high - low))) < frame.width() - 70:
                painter.drawText(labels.translated(x - frame.width() / 2, 0), Qt.AlignmentFlag.AlignHCenter, "0")
            painter.setPen(c.line)
            painter.drawLine(frame.bottomLeft(), frame.bottomRight())

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            QToolTip.showText(event.globalPos(), plain_tip(self._describe(event.pos().x())), self)
            return True
        return super().event(event)

    def _describe(self, x: int) -> str:
        under = next((k for k, bar in enumerate(self.bars()) if bar.left() <= x < bar.right()), None)
        if under is None or self.statistics is None:
            return ""
        low, high = self.statistics.edges[under : under + 2]
        is_whole = isinstance(self.statistics.minimum, int) and high - low == 1
        place = f"equal to {round(low + 0.5)}" if is_whole else f"from {low:.4g} to {high:.4g}"
        return f"{counted(self.statistics.counts[under], 'value')} {place}"
