"""Facts under headings, some of which lead elsewhere."""

from collections.abc import Iterator

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QPoint, QSize, Qt, Signal
from PySide6.QtGui import QGuiApplication, QKeyEvent, QKeySequence, QMouseEvent, QPainter, QResizeEvent
from PySide6.QtWidgets import QMenu, QStyledItemDelegate, QStyleOptionViewItem, QTreeWidget, QTreeWidgetItem

from tilewright_app.facts import Fact, Sections
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import action, plain_tip

NUMBER = Qt.ItemDataRole.UserRole
LONGEST_SHOWN = 400
LONGEST_TIP = 4000


class FactTree(QTreeWidget):
    followed = Signal(object)
    """The subject that a link leads to."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.sections: Sections = {}
        self.rows: list[tuple[Fact, QTreeWidgetItem]] = []
        self.setAccessibleName(name)
        self.setColumnCount(3)
        self.setItemDelegate(_Overflowing(self))
        self.setHeaderHidden(True)
        self.setRootIsDecorated(False)
        self.setIndentation(0)
        self.setUniformRowHeights(True)
        self.setAllColumnsShowFocus(True)
        self.setMouseTracking(True)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.customContextMenuRequested.connect(self._offer_copying)

    def show_sections(self, sections: Sections) -> None:
        """A section with no title has no heading. The same facts again keep their place."""
        place = self.verticalScrollBar().value() if sections == self.sections else 0
        self.sections, self.rows = sections, []
        self.clear()
        for title, facts in sections.items():
            if title:
                self._add_heading(title)
            for fact in facts:
                self._add(fact)
        self._fit_columns()
        self.doItemsLayout()
        self.verticalScrollBar().setValue(place)

    def text(self) -> str:
        def lines() -> Iterator[str]:
            for title, facts in self.sections.items():
                yield title
                yield from ("\t".join(fact[:3]).rstrip() for fact in facts)

        return "\n".join(lines()).strip()

    def _new_item(self, *texts: str) -> QTreeWidgetItem:
        item = QTreeWidgetItem(self, [" ".join(text[:LONGEST_SHOWN].splitlines()) for text in texts])
        item.setSizeHint(0, QSize(0, self.fontMetrics().height() + 4))
        return item

    def _add_heading(self, title: str) -> None:
        item, font = self._new_item(f" {title}"), self.font()
        font.setBold(True)
        item.setFont(0, font)
        item.setBackground(0, colours().canvas)
        item.setFlags(Qt.ItemFlag.ItemIsEnabled)
        item.setFirstColumnSpanned(True)

    def _add(self, fact: Fact) -> None:
        c, item = colours(), self._new_item("     " * fact.is_minor + f" {fact.name}", fact.text, fact.detail)
        item.setData(0, NUMBER, len(self.rows))
        self.rows.append((fact, item))
        tints = (
            c.muted,
            c.accent if fact.link else c.bad if fact.is_fault else c.text,
            c.bad if fact.is_fault else c.muted,
        )
        for column, (tint, text) in enumerate(zip(tints, fact[:3], strict=True)):
            item.setForeground(column, tint)
            item.setToolTip(column, plain_tip(text[:LONGEST_TIP]))

    def _fit_columns(self) -> None:
        """Names and types get what they need, within a share of the room."""
        measure, room = self.fontMetrics().horizontalAdvance, self.viewport().width()
        names, details = (max((measure(item.text(k)) for _, item in self.rows), default=0) for k in (0, 2))
        texts = max((measure(item.text(1)) for fact, item in self.rows if fact.detail), default=0) + 16
        names = min(names + 16, room * 3 // 10)
        details = details and min(details + 12, max(room * 3 // 10, room - names - texts))
        texts = min(texts, room - names - details) if details else room - names
        for column, width in enumerate((names, texts, room - names - texts)):
            self.setColumnHidden(column, not width)
            self.setColumnWidth(column, width)

    def _fact(self, item: QTreeWidgetItem | None) -> Fact | None:
        number = None if item is None else item.data(0, NUMBER)
        return None if number is None else self.rows[number][0]

    def _link_at(self, event: QMouseEvent) -> object:
        point = event.position().toPoint()
        fact = self._fact(self.itemAt(point))
        return fact.link if fact and self.columnAt(point.x()) == 1 else None

    def _offer_copying(self, at: QPoint) -> None:
        menu, copy = QMenu(self), QGuiApplication.clipboard().setText
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        if fact := self._fact(self.itemAt(at)):
            menu.addAction(action(menu, "Copy", lambda: copy(fact.text)))
        menu.addAction(action(menu, "Copy all", lambda: copy(self.text())))
        menu.popup(self.viewport().mapToGlobal(at))

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_columns()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        super().mouseMoveEvent(event)
        self.viewport().setCursor(
            Qt.CursorShape.PointingHandCursor if self._link_at(event) else Qt.CursorShape.ArrowCursor
        )

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        is_pressed = self.itemAt(event.position().toPoint()) is self.currentItem()
        if event.button() == Qt.MouseButton.LeftButton and is_pressed and (link := self._link_at(event)):
            self.followed.emit(link)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        fact = self._fact(self.currentItem())
        if fact and fact.link and event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.followed.emit(fact.link)
        elif fact and event.matches(QKeySequence.StandardKey.Copy):
            QGuiApplication.clipboard().setText(fact.text)
        else:
            super().keyPressEvent(event)


class _Overflowing(QStyledItemDelegate):
    """A fact with no detail has that column's room too."""

    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        tree, wide = self.parent(), QStyleOptionViewItem(option)
        assert isinstance(tree, QTreeWidget)
        if index.column() and not index.sibling(index.row(), 2).data():
            if index.column() == 2:
                return
            wide.rect = option.rect.adjusted(0, 0, tree.columnWidth(2), 0)
        super().paint(painter, wide, index)
