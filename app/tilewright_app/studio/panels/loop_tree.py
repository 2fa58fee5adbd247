"""A loop nest as foldable, annotated text, in which a loop can be dragged to another's place."""

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QPoint, QRect, QSignalBlocker, QSize, Qt, Signal
from PySide6.QtGui import QEnterEvent, QFontMetrics, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QHeaderView, QStyledItemDelegate, QStyleOptionViewItem, QTreeWidget, QTreeWidgetItem

from tilewright.api.inspection import Inspection, holder
from tilewright.schedule.printing import Line, without_single_loops
from tilewright.schedule.stage import Annotation, LoopKind, Site
from tilewright.targets.target import Target
from tilewright.tensor.workload import Workload
from tilewright_app.studio.names import stage_title
from tilewright_app.studio.theme import application, code_font, colours
from tilewright_app.studio.widgets.controls import plain_tip
from tilewright_app.studio.widgets.table import RIGHT
from tilewright_app.units import size

LINE = Qt.ItemDataRole.UserRole
SPANS = Qt.ItemDataRole.UserRole + 1
WIDEST_COLUMN = 165
REMARK = "remark"
"""In place of a colour role: words about the code, which are set as text."""
MARK_TINTS = {Annotation.NONE: "muted", Annotation.UNROLL: "keyword", Annotation.PARALLEL: "warning"}


class LoopTree(QTreeWidget):
    picked = Signal(str, object)
    """A stage, and its loop or None."""
    approached = Signal()
    """The pointer or the keyboard has come to the tree, so an edit may follow."""
    dragged = Signal(str, str, str)
    """A stage, its loop, and the loop whose place it should take."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[Line, QTreeWidgetItem]] = []
        self._grip: tuple[Line, QPoint] | None = None
        self._landing: QTreeWidgetItem | None = None
        self._workload: Workload | None = None
        self.setAccessibleName("Loop nest")
        self.setHeaderLabels(["Loops: drag to reorder, right-click to change", "Stage", "Working set", "Fits in"])
        self.headerItem().setToolTip(2, "The data that the whole loop touches, with all that is inside it")
        self.headerItem().setTextAlignment(2, RIGHT)
        self.setIndentation(13)
        self.setUniformRowHeights(True)
        self.setAllColumnsShowFocus(True)
        self.setExpandsOnDoubleClick(False)
        self.setItemDelegateForColumn(0, _Spans(self))
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.header().setStretchLastSection(False)
        self.header().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.currentItemChanged.connect(self._current_changed)

    def show_nest(self, inspection: Inspection, target: Target, *, with_single: bool) -> None:
        """Loops that run once are left out, unless `with_single`."""
        kept = self.lines if inspection.workload == self._workload else []  # other kernels use the same names
        folded = {(line.stage, line.loop) for line, item in kept if item.childCount() and not item.isExpanded()}
        scrolled = self.verticalScrollBar().value() if kept else 0
        if not kept:
            self._grip = None
        self._workload, self._landing = inspection.workload, None
        with QSignalBlocker(self):
            self.lines = []
            self.clear()
            parents = [self.invisibleRootItem()]
            for line in inspection.lines if with_single else without_single_loops(inspection.lines):
                del parents[line.depth + 1 :]
                parents.append(QTreeWidgetItem(parents[-1]))
                self._fill(parents[-1], line, inspection, target)
            for line, item in self.lines:
                item.setExpanded((line.stage, line.loop) not in folded)
        for column in (1, 2, 3):
            texts = [self.headerItem().text(column), *(item.text(column) for _, item in self.lines)]
            self.setColumnWidth(column, min(WIDEST_COLUMN, max(map(self.fontMetrics().horizontalAdvance, texts)) + 16))
        self.doItemsLayout()
        self.verticalScrollBar().setValue(scrolled)

    def item_of(self, stage: str | None, loop: str | None) -> QTreeWidgetItem | None:
        return next((item for line, item in self.lines if (line.stage, line.loop) == (stage, loop)), None)

    def choose(self, stage: str | None, loop: str | None) -> None:
        item = self.item_of(stage, loop) or self.item_of(stage, None)
        with QSignalBlocker(self):
            if item is None:
                self.setCurrentIndex(QModelIndex())
            elif item is not self.currentItem():
                self.setCurrentItem(item)
                self.scrollToItem(item, self.ScrollHint.PositionAtCenter)

    def picture_size(self) -> QSize:
        measure = QFontMetrics(code_font()).horizontalAdvance
        texts = ((line.depth, "".join(item.data(0, SPANS)[::2])) for line, item in self.lines)
        text = max((self.indentation() * depth + measure(words) for depth, words in texts), default=0)
        return QSize(text + 120 + sum(map(self.columnWidth, (1, 2, 3))), self._row_height * len(self.lines) + 8)

    def draw_picture(self, painter: QPainter) -> None:
        """Every line in full, also those that are folded or scrolled out of sight."""
        width = self.picture_size().width()
        for number, (line, item) in enumerate(self.lines):
            box = QRect(0, 4 + number * self._row_height, width, self._row_height)
            _draw_spans(painter, box.adjusted(8 + self.indentation() * line.depth, 0, 0, 0), item.data(0, SPANS))
            painter.setFont(self.font())
            painter.setPen(colours().muted)
            for column in (3, 2, 1):
                painter.drawText(box.adjusted(0, 0, -8, 0), RIGHT, item.text(column))
                box.setRight(box.right() - self.columnWidth(column))

    @property
    def _row_height(self) -> int:
        return self.fontMetrics().height() + 4

    def _fill(self, item: QTreeWidgetItem, line: Line, inspection: Inspection, target: Target) -> None:
        item.setText(0, line.text)
        item.setData(0, LINE, len(self.lines))
        item.setSizeHint(0, QSize(0, self._row_height))
        self.lines.append((line, item))
        legend = inspection.legend
        if line.loop is None:
            item.setData(0, SPANS, [line.text, "text"])
            axes = (f"{axis}: {word}" for axis, word in legend.axes(line.stage).items())
            item.setToolTip(0, plain_tip("\n".join(filter(None, [line.text, legend.source(line.stage), *axes]))))
            item.setFirstColumnSpanned(True)
            return
        nest = inspection.nests.stages[line.stage]
        loop = nest.loops[nest.stage.position(line.loop)]
        word = "for" if loop.annotation is Annotation.NONE else str(loop.annotation)
        spans = [word, MARK_TINTS.get(loop.annotation, "good"), f" {loop.name}", "text"]
        spans += [" in ", "muted", str(loop.extent), "accent"]
        remarks = [legend.note(line), "" if loop.kind is LoopKind.SPATIAL else loop.kind]
        item.setData(0, SPANS, [*spans, f"  {' · '.join(filter(None, remarks))}", REMARK])
        item.setToolTip(0, plain_tip(" · ".join(filter(None, [line.text.rstrip(":"), *remarks]))))
        touched = inspection.working_sets[Site(line.stage, line.loop)]
        level = holder(touched, target, static=loop.annotation.is_static)
        for column, text in enumerate((stage_title(legend, line.stage), f"{size(touched)} ", f" {level}"), 1):
            item.setText(column, text)
        item.setToolTip(1, plain_tip(f"{line.stage}\n{legend.source(line.stage)}".strip()))
        item.setTextAlignment(2, RIGHT)
        item.setForeground(1, colours().muted)
        item.setForeground(3, colours().warning if level == "memory" and target.caches else colours().muted)
        item.setToolTip(3, ", ".join(f"L{n} {size(cache.bytes)}" for n, cache in enumerate(target.caches, 1)))

    def _line(self, item: QTreeWidgetItem | None) -> Line | None:
        return None if item is None else self.lines[item.data(0, LINE)][0]

    def _current_changed(self, item: QTreeWidgetItem | None) -> None:
        if line := self._line(item):
            self.picked.emit(line.stage, line.loop)

    def enterEvent(self, event: QEnterEvent) -> None:
        super().enterEvent(event)
        self.approached.emit()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        super().mousePressEvent(event)
        self.approached.emit()
        point = event.position().toPoint()
        line = self._line(self.itemAt(point))
        self._grip = (line, point) if line and line.loop and event.button() == Qt.MouseButton.LeftButton else None

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._grip is None:
            return
        (held, start), point = self._grip, event.position().toPoint()
        if (point - start).manhattanLength() > 4:
            item = self.itemAt(point)
            line = self._line(item)
            self._landing = item if line and line.loop and line.stage == held.stage and line != held else None
            refused = self._landing is None and line != held
            self.viewport().setCursor(Qt.CursorShape.ForbiddenCursor if refused else Qt.CursorShape.ClosedHandCursor)
            self.viewport().update()

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        grip, landing = self._grip, self._line(self._landing)
        self._grip = self._landing = None
        self.viewport().unsetCursor()
        self.viewport().update()
        if grip and landing:
            self.dragged.emit(landing.stage, grip[0].loop, landing.loop)
        else:
            super().mouseReleaseEvent(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        self.approached.emit()
        line = self._line(self.currentItem())
        step = {Qt.Key.Key_Up: -1, Qt.Key.Key_Down: 1}.get(Qt.Key(event.key()))
        if step and line and line.loop and event.modifiers() & Qt.KeyboardModifier.AltModifier:
            loops = [other.loop for other, _ in self.lines if other.stage == line.stage and other.loop]
            if 0 <= (place := loops.index(line.loop) + step) < len(loops):
                self.dragged.emit(line.stage, line.loop, loops[place])
        else:
            super().keyPressEvent(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self._landing is not None and self._grip is not None:
            box = self.visualItemRect(self._landing)
            y = box.top() if box.top() < self._grip[1].y() else box.bottom()
            with QPainter(self.viewport()) as painter:
                painter.setPen(QPen(colours().accent, 2))
                painter.drawLine(box.left(), y, self.viewport().width(), y)


class _Spans(QStyledItemDelegate):
    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        if option.state & option.state.State_Selected:
            painter.fillRect(option.rect, colours().selected)
        _draw_spans(painter, QRect(option.rect), index.data(SPANS))


def _draw_spans(painter: QPainter, box: QRect, spans: list[str]) -> None:
    """`spans` has texts and colour roles, in turn."""
    for text, tint in zip(spans[::2], spans[1::2], strict=True):
        painter.setFont(application().font() if tint == REMARK else code_font())
        painter.setPen(colours().named("muted" if tint == REMARK else tint))
        metrics = painter.fontMetrics()
        shown = metrics.elidedText(text, Qt.TextElideMode.ElideRight, box.width())
        painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, shown)
        box.setLeft(box.left() + metrics.horizontalAdvance(text))
