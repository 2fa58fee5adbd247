"""A sortable table of any kind of row.

The cells live in Qt's own items: a Python model would take the interpreter's lock several times for each cell painted.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, TypeVar

from PySide6.QtCore import QEvent, QModelIndex, QPersistentModelIndex, QRectF, QSignalBlocker, QSize, Qt, Signal
from PySide6.QtGui import QColor, QIcon, QPainter, QPaintEvent, QPixmap, QResizeEvent
from PySide6.QtWidgets import QStyledItemDelegate, QStyleOptionViewItem, QTreeWidget, QTreeWidgetItem

from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import plain_tip
from tilewright_app.studio.widgets.saving import Cell

Row = TypeVar("Row")
BAR = QSize(44, 8)
RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
ROWS_MEASURED = 60
NARROWEST_TEXT = 76
SHORT_TEXT = "Conv+Add+Relu+MaxPool"


@dataclass(frozen=True)
class Column(Generic[Row]):
    """`value` is what sorts and is saved. A column with `text` holds numbers; None is a figure not known."""

    title: str
    value: Callable[[Row], Cell]
    text: Callable[[Any], str] | None = None
    tip: str = ""
    unit: Callable[[], str] | str = ""
    """Joins the title in a saved table, where figures have no units of their own."""
    bar: bool = False
    whole: bool = False
    """Where room is short, this text is the last to be cut."""
    minor: bool = False
    """Where room is short, it is left out before any short text is cut. A saved table has it."""
    is_name: bool = False
    """A name from the model, of which the end tells most. It is cut at its start."""
    tint: Callable[[Row], str] | None = None
    brief: Callable[[Row], str] | None = None
    """What the cell shows, if that is not the whole value. Its tooltip has the whole."""

    @property
    def saved_title(self) -> str:
        unit = self.unit if isinstance(self.unit, str) else self.unit()
        return f"{self.title} ({unit})" if unit else self.title

    def shown(self, row: Row) -> str:
        value = (self.brief or self.value)(row)
        return "–" if value is None else self.text(value) if self.text else str(value).replace("\n", " ")


class Table(QTreeWidget, Generic[Row]):
    picked = Signal(object)
    opened = Signal(object)

    def __init__(
        self, name: str, columns: Sequence[Column[Row]], key: Callable[[Row], Hashable], empty: str = ""
    ) -> None:
        super().__init__()
        self.columns, self.key, self.empty = columns, key, empty
        self.rows: list[Row] = []
        self._given: Sequence[Row] = ()
        self._texts: list[list[str]] = []
        self._chosen: set[Hashable] = set()
        self._dragged = False
        self.setAccessibleName(name)
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setAlternatingRowColors(True)
        self.setAllColumnsShowFocus(True)
        self.setIconSize(BAR)
        self.setHeaderLabels([column.title for column in columns])
        for number, column in enumerate(columns):
            self.headerItem().setToolTip(number, plain_tip(column.tip))
            if column.text and not column.bar:
                self.headerItem().setTextAlignment(number, RIGHT)
            if column.is_name:
                self.setItemDelegateForColumn(number, _KeepingTheEnd(self))
        header = self.header()
        header.setStretchLastSection(False)
        header.setSectionsClickable(True)
        header.setSortIndicator(-1, Qt.SortOrder.DescendingOrder)
        header.sortIndicatorChanged.connect(self._sort_changed)
        header.sectionResized.connect(self._note_drag)
        self.itemSelectionChanged.connect(self._selection_changed)
        self.itemActivated.connect(lambda item: self.opened.emit(self.row_of(item)))

    def row_of(self, item: QTreeWidgetItem) -> Row:
        return self.rows[self.indexOfTopLevelItem(item)]

    def chosen(self) -> list[Row]:
        return [row for row in self.rows if self.key(row) in self._chosen]

    def sort_by(self, number: int, descending: bool) -> None:
        order = Qt.SortOrder.DescendingOrder if descending else Qt.SortOrder.AscendingOrder
        self.header().setSortIndicator(number, order)

    def set_rows(self, rows: Sequence[Row]) -> None:
        """Shows `rows`, keeping the selection and the scroll position, and touching only the cells that change."""
        self._given, self.rows = rows, self._ordered(rows)
        with QSignalBlocker(self):
            while len(self._texts) > len(rows):
                self._texts.pop()
                self.takeTopLevelItem(len(self._texts))
            self.addTopLevelItems([self._new_item() for _ in range(len(rows) - len(self._texts))])
            for number, row in enumerate(self.rows):
                self._fill(number, row)
        self._mark_chosen()
        self._fit_columns()
        self.viewport().update()

    def choose(self, key: Hashable) -> None:
        """Selects a row, or none, without telling anyone."""
        if self._chosen != {key}:
            self._chosen = {key}
            self._mark_chosen()
            if items := self.selectedItems():
                with QSignalBlocker(self):
                    self.setCurrentItem(items[0])
                self.scrollToItem(items[0])

    def retitle(self, number: int, title: str) -> None:
        if self.columns[number].title != title:
            self.columns = [replace(c, title=title) if n == number else c for n, c in enumerate(self.columns)]
            self._sort_changed(self.header().sortIndicatorSection(), self.header().sortIndicatorOrder())

    def cells(self) -> Iterator[list[Cell]]:
        yield [column.saved_title for column in self.columns]
        for row in self.rows:
            yield [column.value(row) for column in self.columns]

    def _ordered(self, rows: Sequence[Row]) -> list[Row]:
        number = self.header().sortIndicatorSection()
        if not 0 <= number < len(self.columns):
            return list(rows)
        value: Callable[[Row], Any] = self.columns[number].value
        descending = self.header().sortIndicatorOrder() == Qt.SortOrder.DescendingOrder
        known = sorted((row for row in rows if value(row) is not None), key=value, reverse=descending)
        return known + [row for row in rows if value(row) is None]

    def _new_item(self) -> QTreeWidgetItem:
        item = QTreeWidgetItem()
        item.setSizeHint(0, QSize(0, self.fontMetrics().height() + 7))
        for number, column in enumerate(self.columns):
            if column.text and not column.bar:
                item.setTextAlignment(number, RIGHT)
        self._texts.append([])
        return item

    def _fill(self, position: int, row: Row) -> None:
        texts, item = [column.shown(row) for column in self.columns], self.topLevelItem(position)
        texts += [column.tint(row) for column in self.columns if column.tint]
        if item is None or texts == self._texts[position]:
            return
        self._texts[position] = texts
        for number, column in enumerate(self.columns):
            item.setText(number, f"{texts[number]} " if column.text else f" {texts[number]}")
            if column.bar:
                filled = round(BAR.width() * min(1, float(column.value(row) or 0)))
                item.setIcon(number, _bar(filled, colours().accent.name(), colours().border.name()))
            elif column.text is None:
                item.setToolTip(number, plain_tip(str(column.value(row) or "")))
            if column.tint:
                item.setForeground(number, colours().named(column.tint(row)))

    def _mark_chosen(self) -> None:
        with QSignalBlocker(self):
            self.clearSelection()
            for position, row in enumerate(self.rows):
                if self.key(row) in self._chosen and (item := self.topLevelItem(position)):
                    item.setSelected(True)

    def _fit_columns(self) -> None:
        """Figures get the room they need; text shares the rest."""
        if self._dragged:
            return
        measure, sample = self.fontMetrics().horizontalAdvance, self._texts[:ROWS_MEASURED]
        widths = []
        for number, column in enumerate(self.columns):
            cells = max((measure(texts[number]) for texts in sample), default=0) + column.bar * (BAR.width() + 6)
            widths.append(max(cells + 6, measure(self.headerItem().text(number))) + 14)
        texts = [number for number, column in enumerate(self.columns) if column.text is None]
        excess = sum(max(0, widths[number] - measure(SHORT_TEXT)) for number in texts)
        for number, column in reversed(list(enumerate(self.columns))):
            is_left_out = column.minor and sum(widths) - excess > self.viewport().width()
            self.setColumnHidden(number, is_left_out)
            if is_left_out:
                excess -= max(0, widths[number] - measure(SHORT_TEXT)) * (number in texts)
                widths[number] = 0
        spare = self.viewport().width() - sum(widths)
        least = [max(NARROWEST_TEXT, measure(self.headerItem().text(n)) + 14) for n in range(len(widths))]
        for yielding in ([number for number in texts if not self.columns[number].whole], texts):
            while spare < 0 and (wide := [number for number in yielding if widths[number] > least[number]]):
                widest = max(wide, key=widths.__getitem__)
                cut = min(-spare, max(4, widths[widest] // 10), widths[widest] - least[widest])
                widths[widest], spare = widths[widest] - cut, spare + cut
        shown = {number: width for number, width in enumerate(widths) if width}
        for number, width in shown.items():
            self.setColumnWidth(number, width + max(0, spare) // len(shown))

    def _note_drag(self) -> None:
        self._dragged |= self.header().underMouse() and self.header().cursor().shape() == Qt.CursorShape.SplitHCursor

    def _sort_changed(self, number: int, order: Qt.SortOrder) -> None:
        # In the title, because Qt's own indicator is drawn over a title that is aligned to the right.
        arrow = " ↓" if order == Qt.SortOrder.DescendingOrder else " ↑"
        self.setHeaderLabels([column.title + arrow * (n == number) for n, column in enumerate(self.columns)])
        self.set_rows(self._given)

    def _selection_changed(self) -> None:
        rows = [self.row_of(item) for item in self.selectedItems()]
        self._chosen = {self.key(row) for row in rows}
        if rows:
            self.picked.emit(rows[-1])

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_columns()

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self.rows:
            self._texts = [[] for _ in self.rows]
            self.set_rows(self._given)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self.rows:
            with QPainter(self.viewport()) as painter:
                painter.setPen(colours().muted)
                flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
                painter.drawText(self.viewport().rect().adjusted(12, 0, -12, 0), flags, self.empty)


class _KeepingTheEnd(QStyledItemDelegate):
    def initStyleOption(self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex) -> None:
        super().initStyleOption(option, index)
        option.textElideMode = Qt.TextElideMode.ElideLeft


@cache
def _bar(filled: int, colour: str, track: str) -> QIcon:
    pixmap = QPixmap(BAR * 2)
    pixmap.fill(QColor(track))
    with QPainter(pixmap) as painter:
        painter.fillRect(QRectF(0, 0, 2 * filled, 2 * BAR.height()), QColor(colour))
    icon = QIcon(pixmap)
    icon.addPixmap(pixmap, QIcon.Mode.Selected)
    return icon
