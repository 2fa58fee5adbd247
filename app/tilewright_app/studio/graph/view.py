"""A scene that pans and zooms, by mouse and by keyboard, and its minimap."""

from collections.abc import Callable
from dataclasses import replace

from PySide6.QtCore import QEvent, QPoint, QPointF, QRectF, QSize, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QContextMenuEvent,
    QHelpEvent,
    QImage,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QApplication, QToolTip, QWidget

from tilewright_app.studio.graph.cards import Box, Card, Chip, Diagram, Scene
from tilewright_app.studio.graph.painting import (
    MOST_CARDS_DRAWN_SINGLY,
    SMALLEST_LEGIBLE_ZOOM,
    Marks,
    chip_width,
    draw_scene,
    overview,
)
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import plain_tip

ARROWS = {Qt.Key.Key_Left: (-1, 0), Qt.Key.Key_Right: (1, 0), Qt.Key.Key_Up: (0, -1), Qt.Key.Key_Down: (0, 1)}
LARGEST_ZOOM = 3
READABLE_ZOOM = 0.7
EDGE = 12
"""Pixels by which outlines and arrowheads may reach beyond their bounds."""


class GraphView(QWidget):
    picked = Signal(object, object)
    """A card, and the chip on it or None."""
    opened = Signal(object)
    menu_asked = Signal(QPoint)
    moved = Signal()
    marked = Signal()

    def __init__(self, name: str, describe: Callable[[Card, Chip | None], str]) -> None:
        super().__init__()
        self.scene, self.marks = Scene(Diagram(), chip_width), Marks()
        self.zoom, self.centre = 1.0, QPointF()
        self.untouched = True
        """True until the user moves the view: until then it frames itself."""
        self._describe = describe
        self._grip: QPointF | None = None
        self._dragging = False
        self.setAccessibleName(name)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMinimumSize(120, 80)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)

    @property
    def area(self) -> Box:
        width, height = self.width() / self.zoom, self.height() / self.zoom
        return self.centre.x() - width / 2, self.centre.y() - height / 2, width, height

    def set_scene(self, scene: Scene) -> None:
        self.scene, self.marks = scene, Marks()
        self._frame()

    def set_marks(self, marks: Marks) -> None:
        self.marks = marks
        self.update()
        self.marked.emit()

    def look_at(self, centre: QPointF, zoom: float | None = None) -> None:
        """Moves the view, but never so far that the scene is lost."""
        self.zoom = min(LARGEST_ZOOM, max(min(self._fitting_zoom(), 0.5), zoom or self.zoom))
        self.centre = self._within_scene(centre)
        self.update()
        self.moved.emit()

    def pan(self, pixels: QPoint) -> None:
        """Moves what is drawn, so that only the strip that comes into sight has to be painted."""
        was_crowded, self.untouched = self._is_crowded(), False
        pixels = ((self.centre - self._within_scene(self.centre - QPointF(pixels) / self.zoom)) * self.zoom).toPoint()
        self.centre -= QPointF(pixels) / self.zoom
        if was_crowded != self._is_crowded():
            self.update()
        else:
            self.scroll(pixels.x(), pixels.y())
        self.moved.emit()

    def move_to(self, centre: QPointF, zoom: float | None = None) -> None:
        self.untouched = False
        self.look_at(centre, zoom)

    def fit(self) -> None:
        self.move_to(QRectF(*self.scene.extent).center(), min(1, self._fitting_zoom()))

    def zoom_by(self, factor: float, fixed: QPointF | None = None) -> None:
        fixed = QRectF(self.rect()).center() if fixed is None else fixed
        before = self.to_scene(fixed)
        self.move_to(self.centre, self.zoom * factor)
        self.move_to(self.centre + before - self.to_scene(fixed))

    def reveal(self, number: int) -> None:
        box = QRectF(*self.scene.boxes[number])
        if self.zoom < SMALLEST_LEGIBLE_ZOOM and not QRectF(*self.area).contains(box):
            self.move_to(box.center(), READABLE_ZOOM)
            return
        left, top, width, height = self.area
        across = self.centre.x() if left <= box.left() and box.right() <= left + width else box.center().x()
        if across != self.centre.x() or box.top() < top or box.bottom() > top + height:
            highest = self.scene.extent[1] + height / 2
            lowest = max(highest, highest + self.scene.extent[3] - height)
            self.move_to(QPointF(across, min(lowest, max(highest, box.center().y()))))

    def to_scene(self, point: QPointF) -> QPointF:
        return self.centre + (point - QRectF(self.rect()).center()) / self.zoom

    def point_of(self, number: int) -> QPoint:
        """Where a card's title is on the widget."""
        x, y, width, _ = self.scene.boxes[number]
        return ((QPointF(x + width / 2, y + 10) - self.centre) * self.zoom + QRectF(self.rect()).center()).toPoint()

    def picture_size(self) -> QSize:
        return QRectF(*self.scene.extent).size().toSize()

    def draw_picture(self, painter: QPainter) -> None:
        painter.translate(-self.scene.extent[0], -self.scene.extent[1])
        draw_scene(painter, self.scene, self.marks, self.scene.extent, 1)

    def _within_scene(self, point: QPointF) -> QPointF:
        left, top, width, height = self.scene.extent
        return QPointF(min(left + width, max(left, point.x())), min(top + height, max(top, point.y())))

    def _is_crowded(self) -> bool:
        return self.scene.count_in(self.area) > MOST_CARDS_DRAWN_SINGLY

    def _fitting_zoom(self) -> float:
        return min(self.width() / self.scene.extent[2], self.height() / self.scene.extent[3])

    def _frame(self) -> None:
        """All of a small scene, or the top of a large one at a size that reads."""
        if not self.untouched or not self.scene.cards:
            self.look_at(self.centre)
            return
        extent = QRectF(*self.scene.extent)
        if self._fitting_zoom() >= READABLE_ZOOM:
            self.look_at(extent.center(), min(1.15, self._fitting_zoom()))
            return
        zoom = min(1, max(READABLE_ZOOM, self.width() / extent.width()))
        top = self.scene.cards_in((extent.left(), extent.top(), extent.width(), self.height() / zoom))
        middles = sorted(self.scene.boxes[n][0] + self.scene.boxes[n][2] / 2 for n in top)
        x = extent.center().x() if extent.width() * zoom <= self.width() + 1 else middles[len(middles) // 2]
        self.look_at(QPointF(x, extent.top() + min(extent.height(), self.height() / zoom) / 2), zoom)

    def _under(self, point: QPointF) -> tuple[Card, Chip | None] | None:
        place = self.to_scene(point)
        hit = self.scene.hit(place.x(), place.y())
        return hit and (self.scene.cards[hit[0]], hit[1])

    def _walk_to(self, number: int) -> None:
        """Marks it at once, since the next key may come before the views have caught up."""
        self.set_marks(replace(self.marks, current=number))
        self.reveal(number)
        self.picked.emit(self.scene.cards[number], None)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours().canvas)
            exposed = event.rect().adjusted(-EDGE, -EDGE, EDGE, EDGE)
            corner = self.to_scene(QPointF(exposed.topLeft()))
            area = corner.x(), corner.y(), exposed.width() / self.zoom, exposed.height() / self.zoom
            if self._is_crowded():
                painter.drawImage(exposed, overview(self.scene, self.marks, area, exposed.width(), exposed.height()))
                return
            painter.scale(self.zoom, self.zoom)
            painter.translate(-self.area[0], -self.area[1])
            draw_scene(painter, self.scene, self.marks, area, self.zoom)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._frame()

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            under = self._under(QPointF(event.pos()))
            QToolTip.showText(event.globalPos(), plain_tip(self._describe(*under)) if under else "", self)
            return True
        return super().event(event)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._grip, self._dragging = event.position(), False

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        slip = QApplication.startDragDistance()  # a hand that clicks moves a little
        if self._grip is not None and (self._dragging or (event.position() - self._grip).manhattanLength() > slip):
            self.pan(event.position().toPoint() - self._grip.toPoint())
            self._grip, self._dragging = event.position(), True
            self.setCursor(Qt.CursorShape.ClosedHandCursor)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if self._grip is not None and not self._dragging and (under := self._under(self._grip)):
            self.picked.emit(*under)
        self._grip = None
        self.unsetCursor()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        if under := self._under(event.position()):
            self.picked.emit(*under)  # two quick clicks may be on two neighbours
            self.opened.emit(under[0])

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        self._grip = None
        if event.reason() == QContextMenuEvent.Reason.Mouse and (under := self._under(QPointF(event.pos()))):
            self.picked.emit(*under)
        self.menu_asked.emit(event.globalPos())

    def wheelEvent(self, event: QWheelEvent) -> None:
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.zoom_by(1.2 ** (event.angleDelta().y() / 120), event.position())
        else:
            self.pan(event.angleDelta() if event.pixelDelta().isNull() else event.pixelDelta())

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, current, cards = Qt.Key(event.key()), self.marks.current, self.scene.cards
        if key in ARROWS and event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.pan(QPoint(*ARROWS[key]) * -80)
        elif key in ARROWS and cards:
            self._walk_to(0 if current is None else self.scene.neighbour(current, *ARROWS[key]))
        elif key in (Qt.Key.Key_PageUp, Qt.Key.Key_PageDown):
            self.move_to(self.centre + QPointF(0, self.area[3] * (0.9 if key == Qt.Key.Key_PageDown else -0.9)))
        elif key in (Qt.Key.Key_Home, Qt.Key.Key_End) and cards:
            self._walk_to(0 if key == Qt.Key.Key_Home else len(cards) - 1)
        elif key in (Qt.Key.Key_Return, Qt.Key.Key_Enter) and current is not None:
            self.opened.emit(cards[current])
        elif key in (Qt.Key.Key_Plus, Qt.Key.Key_Equal, Qt.Key.Key_Minus):
            self.zoom_by(0.8 if key == Qt.Key.Key_Minus else 1.25)
        elif key == Qt.Key.Key_0:
            self.fit()
        else:
            super().keyPressEvent(event)


class Minimap(QWidget):
    """The whole scene, squeezed into a strip beside the view, since models are far taller than they are wide."""

    def __init__(self, view: GraphView) -> None:
        super().__init__()
        self._view = view
        self._image: QImage | None = None
        self.setFixedWidth(26)
        self.setAccessibleName("Minimap")
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        view.moved.connect(self.update)
        view.marked.connect(self._redraw)

    def _redraw(self) -> None:
        self._image = None
        self.update()

    def _mapped(self, box: Box) -> QRectF:
        left, top, width, height = self._view.scene.extent
        across, down = self.width() / width, self.height() / height
        return QRectF(0, (box[1] - top) * down, self.width(), max(3, box[3] * down)) & QRectF(
            (box[0] - left) * across, 0, max(3, box[2] * across), self.height()
        )

    def paintEvent(self, event: QPaintEvent) -> None:
        view = self._view
        if self._image is None or self._image.size() != self.size():
            self._image = overview(view.scene, view.marks, view.scene.extent, self.width(), self.height())
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours().surface)
            painter.drawImage(0, 0, self._image)
            for number in {*list(view.marks.related)[:200], view.marks.current} - {None}:
                painter.fillRect(self._mapped(view.scene.boxes[number or 0]), colours().accent)
            for number in view.scene.refused[:200]:
                painter.fillRect(self._mapped(view.scene.boxes[number]), colours().bad)
            seen, veil = self._mapped(view.area), QColor(colours().surface)
            veil.setAlpha(110)
            painter.fillRect(QRectF(0, 0, self.width(), seen.top()), veil)
            painter.fillRect(QRectF(0, seen.bottom(), self.width(), self.height()), veil)
            painter.setPen(colours().line)
            painter.drawRect(seen.adjusted(0, 0, -1, -1))

    def changeEvent(self, event: QEvent) -> None:
        self._redraw()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        left, top, width, height = self._view.scene.extent
        point = event.position()
        x = left + width * point.x() / self.width() if width > 2 * self._view.area[2] else self._view.centre.x()
        self._view.move_to(QPointF(x, top + height * point.y() / self.height()))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)
