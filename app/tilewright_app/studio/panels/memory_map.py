"""A memory plan as a picture: for each pool, buffers as rectangles of lifetime by offset."""

from collections.abc import Callable, Iterator

from PySide6.QtCore import QEvent, QLineF, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QHelpEvent, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen, QWheelEvent
from PySide6.QtWidgets import QToolTip, QWidget

from tilewright.memory.plan import Buffer, MemoryPlan, PoolUsage
from tilewright_app.studio.names import brief_name
from tilewright_app.studio.theme import blend, colours
from tilewright_app.studio.widgets.controls import plain_tip
from tilewright_app.units import percent, size

KINDS = ("activation", "scratch", "constant", "state")
FEWEST_STEPS_SHOWN = 6
NARROWEST_NAMED = 64
FARTHEST_LIMIT = 4
"""A limit more than this many times the pool's use is only named, or the buffers would be slivers."""


class MemoryMap(QWidget):
    buffer_picked = Signal(object)
    step_picked = Signal(int)
    dropped = Signal(object, str)
    """A buffer, and the pool that it was dragged to."""

    def __init__(self) -> None:
        super().__init__()
        self.plan = MemoryPlan("", 0, (), (), ())
        self.step: int | None = None
        self.selected: str | None = None
        self.matches: Callable[[Buffer], bool] = lambda buffer: True
        self._span = (0.0, 1.0)
        self._held: Buffer | None = None
        self._landing: str | None = None
        self.setAccessibleName("Memory map")
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.setMinimumSize(200, 100)

    def set_plan(self, plan: MemoryPlan) -> None:
        if len(plan.steps) != len(self.plan.steps):
            self._span = (0, max(1, len(plan.steps)))
        self.plan, self._held, self._landing = plan, None, None
        self.update()

    def areas(self) -> Iterator[tuple[PoolUsage, QRectF]]:
        """Each pool's plotting area. Its heading lies above it, and its scale to the left."""
        line, pools = self.fontMetrics().height() + 8, self.plan.pools
        weights = [0.4 if not usage.bytes else 4 if usage.pool.kind == "workspace" else 1 for usage in pools]
        left, top = self.fontMetrics().horizontalAdvance("1,000 KiB") + 10, 0.0
        room = max(0, self.height() - line * (len(pools) + 1))
        for usage, weight in zip(pools, weights, strict=True):
            area = QRectF(left, top + line, self.width() - left - 12, room * weight / sum(weights))
            yield usage, area
            top = area.bottom()

    def box_of(self, buffer: Buffer, usage: PoolUsage, area: QRectF) -> QRectF:
        top, bottom = (_y(offset, usage, area) for offset in (buffer.offset + buffer.bytes, buffer.offset))
        left, right = self._x(buffer.lower, area), self._x(buffer.upper, area)
        return QRectF(left, min(top, bottom - 1), max(1, right - left), max(1, bottom - top))

    def buffer_at(self, point: QPointF) -> Buffer | None:
        """Where slivers crowd, the one whose edge is nearest."""
        for usage, area in self.areas():
            if area.contains(point):
                boxes = [(self.box_of(b, usage, area), b) for b in self.plan.buffers if b.pool == usage.pool.name]
                for slack in (0, 3):
                    if under := [b for box, b in boxes if box.adjusted(0, -slack, 0, slack).contains(point)]:
                        return under[0]
        return None

    def _x(self, step: float, area: QRectF) -> float:
        return area.left() + area.width() * (step - self._span[0]) / (self._span[1] - self._span[0])

    def _step_at(self, x: float) -> float:
        area = next((area for _, area in self.areas()), QRectF(self.rect()))
        return self._span[0] + (x - area.left()) / area.width() * (self._span[1] - self._span[0])

    def _show_steps(self, first: float, count: float) -> None:
        total = max(1, len(self.plan.steps))
        count = min(total, max(FEWEST_STEPS_SHOWN, count))
        first = max(0, min(total - count, first))
        self._span = (first, first + count)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours().surface)
            for usage, area in self.areas():
                self._draw_heading(painter, usage, area)
                painter.fillRect(area, colours().selected if usage.pool.name == self._landing else colours().canvas)
                painter.setClipRect(area.adjusted(0, -1, 0, 1))
                self._draw_buffers(painter, usage, area)
                painter.setClipping(False)
                self._draw_levels(painter, usage, area)
                if usage is self.plan.pools[-1]:
                    self._draw_axis(painter, area)

    def _draw_heading(self, painter: QPainter, usage: PoolUsage, area: QRectF) -> None:
        limit, facts = usage.pool.limit, [f"{usage.pool.name}: {size(usage.bytes)}"]
        if limit is not None:
            facts[0] += f" of {size(limit)}" + (f", {size(usage.excess)} too much" if usage.excess else "")
        if usage.bytes and usage.pool.kind == "workspace":
            gap = "at" if usage.optimal else f"{percent(usage.bytes / max(1, usage.lower_bound) - 1)} above"
            facts.append(f"{gap} the lower bound")
        box = QRectF(
            8, area.top() - self.fontMetrics().height() - 8, self.width() - 16, self.fontMetrics().height() + 8
        )
        painter.setPen(colours().bad if usage.excess else colours().text)
        text = self.fontMetrics().elidedText(" · ".join(facts), Qt.TextElideMode.ElideRight, int(box.width()))
        painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, text)

    def _draw_buffers(self, painter: QPainter, usage: PoolUsage, area: QRectF) -> None:
        c, outlined = colours(), []
        if self.step is not None:
            left, right = self._x(self.step, area), self._x(self.step + 1, area)
            painter.fillRect(QRectF(left, area.top(), max(1, right - left), area.height()), c.selected)
        fills = {kind: [blend(c.canvas, c.nth(n), part) for part in (0.1, 0.5, 0.9)] for n, kind in enumerate(KINDS)}
        for buffer in self.plan.buffers:
            if buffer.pool == usage.pool.name:
                box = self.box_of(buffer, usage, area)
                is_live = (
                    self.step is not None and buffer.lower <= self.step < buffer.upper and buffer.kind != "constant"
                )
                inset = box.adjusted(0, box.height() > 3, -(box.width() > 3), 0)
                if min(box.width(), box.height()) > 6:
                    painter.fillRect(box.adjusted(-1, 0, 0, 1), c.canvas)  # parts a buffer from one that it overwrites
                painter.fillRect(inset, fills.get(buffer.kind, fills["state"])[self.matches(buffer) * (1 + is_live)])
                if buffer.pinned:
                    painter.fillRect(inset, Qt.BrushStyle.BDiagPattern)
                if inset.height() > self.fontMetrics().height() and inset.width() > NARROWEST_NAMED:
                    painter.setPen(c.on_accent if is_live and self.matches(buffer) else c.text)
                    name, room = brief_name(buffer.name), int(box.width()) - 8
                    name = self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideLeft, room)
                    painter.drawText(inset, Qt.AlignmentFlag.AlignCenter, name)
                if buffer.name == self.selected:
                    outlined.append(box)
        painter.setPen(QPen(c.text, 2))
        for box in outlined:
            painter.drawRect(box)

    def _draw_levels(self, painter: QPainter, usage: PoolUsage, area: QRectF) -> None:
        c, height = colours(), self.fontMetrics().height()
        levels = [(usage.pool.limit, "limit", c.bad), (usage.lower_bound, "lower bound", c.muted)]
        taken: list[float] = []
        x = self._x(usage.peak_step + 0.5, area)
        is_peak_early = x < area.center().x()
        for level, name, colour in levels if usage.pool.kind == "workspace" else levels[:1]:
            if level and level <= _ceiling(usage):
                y = _y(level, usage, area)
                painter.setPen(QPen(colour, 1, Qt.PenStyle.DashLine))
                painter.drawLine(QLineF(area.left(), y, area.right(), y))
                if area.height() > 3 * height:
                    shift = 60 * any(abs(y - other) < height for other in taken)
                    side = Qt.AlignmentFlag.AlignRight if is_peak_early else Qt.AlignmentFlag.AlignLeft
                    painter.drawText(
                        QRectF(area.left(), y - height, area.width(), height).adjusted(4 + shift, 0, -4 - shift, 0),
                        side,
                        name,
                    )
                    taken.append(y)
        painter.setPen(c.muted)
        for offset in (0, usage.bytes // 2, usage.bytes) if area.height() > 6 * height and usage.bytes else ():
            top = max(area.top(), min(_y(offset, usage, area) - height / 2, area.bottom() - height))
            box = QRectF(0, top, area.left() - 6, height)
            painter.drawText(box, Qt.AlignmentFlag.AlignRight, size(offset))
        if usage.bytes and usage.pool.kind == "workspace" and area.left() <= x <= area.right():
            painter.setPen(c.text)
            text = "▼ peak" if is_peak_early else "peak ▼"
            back = self.fontMetrics().horizontalAdvance("" if text[0] == "▼" else "peak ")
            painter.drawText(QPointF(x - back - height / 3, _y(usage.bytes, usage, area) - 3), text)

    def _draw_axis(self, painter: QPainter, area: QRectF) -> None:
        box = QRectF(area.left(), area.bottom() + 3, area.width(), self.fontMetrics().height())
        painter.setPen(colours().muted)
        painter.drawText(box, Qt.AlignmentFlag.AlignLeft, str(int(self._span[0]) + 1))
        painter.drawText(box, Qt.AlignmentFlag.AlignRight, str(round(self._span[1])))
        words = [(kind, n) for n, kind in enumerate(KINDS) if any(b.kind == kind for b in self.plan.buffers)]
        box.setLeft(box.left() + 36)
        for text, number in [("kernels in order →   ", None), *words]:
            if number is not None:
                painter.fillRect(QRectF(box.left(), box.center().y() - 4, 9, 9), colours().nth(number))
                box.setLeft(box.left() + 13)
            painter.drawText(box, Qt.AlignmentFlag.AlignLeft, text)
            box.setLeft(box.left() + self.fontMetrics().horizontalAdvance(text) + 10)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            buffer = self.buffer_at(QPointF(event.pos()))
            text = f"{buffer.name}\n{size(buffer.bytes)} {buffer.kind}\n{buffer.reason}" if buffer else ""
            QToolTip.showText(event.globalPos(), plain_tip(text), self)
            return True
        return super().event(event)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        buffer = self.buffer_at(event.position())
        self._held = buffer if event.button() == Qt.MouseButton.LeftButton else None
        if buffer:
            self.buffer_picked.emit(buffer)
        else:
            self.step_picked.emit(int(self._step_at(event.position().x())))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._held is None:
            self.step_picked.emit(int(self._step_at(event.position().x())))
            return
        under = (usage.pool for usage, area in self.areas() if event.position().y() <= area.bottom())
        pool = next(under, None) if self.rect().contains(event.position().toPoint()) else None
        home = next(usage.pool for usage in self.plan.pools if usage.pool.name == self._held.pool)
        is_allowed = pool is not None and pool.kind == home.kind
        self._landing = pool.name if pool and is_allowed and pool is not home else None
        self.setCursor(Qt.CursorShape.ClosedHandCursor if is_allowed else Qt.CursorShape.ForbiddenCursor)
        self.update()

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if self._held and self._landing:
            self.dropped.emit(self._held, self._landing)
        self._held = self._landing = None
        self.unsetCursor()
        self.update()

    def wheelEvent(self, event: QWheelEvent) -> None:
        (first, last), turn = self._span, event.angleDelta()
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            factor, fixed = 0.8 ** (turn.y() / 120), self._step_at(event.position().x())
            self._show_steps(fixed - (fixed - first) * factor, (last - first) * factor)
        else:
            self._show_steps(first - (turn.x() + turn.y()) / 1200 * (last - first), last - first)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, step, count = Qt.Key(event.key()), self.step or 0, self._span[1] - self._span[0]
        if key in (Qt.Key.Key_Left, Qt.Key.Key_Right):
            self.step_picked.emit(step + (1 if key == Qt.Key.Key_Right else -1))
        elif key in (Qt.Key.Key_Plus, Qt.Key.Key_Equal, Qt.Key.Key_Minus):
            count *= 1.5 if key == Qt.Key.Key_Minus else 1 / 1.5
        else:
            super().keyPressEvent(event)
            return
        self._show_steps(step - count / 2, count)


def _ceiling(usage: PoolUsage) -> float:
    limit = usage.pool.limit or 0
    return max(1, usage.bytes, limit if limit <= FARTHEST_LIMIT * usage.bytes else 0)


def _y(offset: float, usage: PoolUsage, area: QRectF) -> float:
    headroom = min(18, area.height() / 4) if usage.pool.kind == "workspace" or usage.pool.limit else 0
    return area.bottom() - (area.height() - headroom) * offset / _ceiling(usage)
