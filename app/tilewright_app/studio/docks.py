"""Panels as docks: their first arrangement, and keeping track of which can be seen."""

import zlib
from collections.abc import Sequence

from PySide6.QtCore import QByteArray, QEvent, QObject, Qt, QTimer
from PySide6.QtGui import QHelpEvent, QHideEvent, QMouseEvent, QShowEvent
from PySide6.QtWidgets import QDockWidget, QMainWindow, QTabBar, QTabWidget, QToolTip, QWidget
from shiboken6 import isValid

from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.views import COMPACT, SPACIOUS, VIEWS
from tilewright_app.studio.widgets.controls import plain_tip

WIDE = 2000
"""From this width on, there is room for five groups of panels."""
TALL = 900
"""Below this height two groups cannot both have enough, so the one that was last asked for gets the most."""
UPPER_SHARE, LOWER_SHARE = 0.69, 0.56


class Docks(QMainWindow):
    def __init__(self, parent: QWidget, panels: Sequence[Panel]) -> None:
        super().__init__(parent)
        self.setWindowFlags(Qt.WindowType.Widget)
        self.setContentsMargins(5, 2, 5, 5)
        self.setDockOptions(
            self.DockOption.AllowNestedDocks | self.DockOption.AllowTabbedDocks | self.DockOption.GroupedDragging
        )
        self.setTabPosition(Qt.DockWidgetArea.AllDockWidgetAreas, QTabWidget.TabPosition.North)
        self.docks: dict[str, QDockWidget] = {}
        self._version = zlib.crc32(",".join(sorted(panel.title for panel in panels)).encode()) >> 1
        """An arrangement that was saved for other views is not used, since it has no place for the new ones."""
        self._floating: list[QWidget] = []
        self._state_on_show = QByteArray()
        self._is_sized_by_hand = False
        self._retitling = QTimer(self, singleShot=True)
        self._retitling.timeout.connect(self._retitle)
        for panel in panels:
            dock = self.docks[panel.title] = QDockWidget(panel.title, self)
            dock.setObjectName(panel.title)
            dock.setTitleBarWidget(QWidget(dock))  # Most will be tabs, and a later change lays all of them out again.
            dock.setWidget(panel)
            dock.visibilityChanged.connect(panel.set_shown)
            for signal in (dock.visibilityChanged, dock.topLevelChanged, dock.dockLocationChanged):
                signal.connect(lambda: self._retitling.start())
            self.addDockWidget(Qt.DockWidgetArea.LeftDockWidgetArea, dock)

    def layout_state(self) -> QByteArray:
        return self._state_on_show if self._floating else self.saveState(self._version)

    def restore(self, state: QByteArray) -> None:
        self._hide_tab_bars()
        if not self.restoreState(state, self._version):
            self.reset()

    def reset(self) -> None:
        width, height = self.window().width(), self.window().height() - 110
        titles = SPACIOUS if width >= WIDE else COMPACT
        groups = [[self.docks[title] for title in group if title in self.docks] for group in titles]
        self._is_sized_by_hand = False
        self._hide_tab_bars()
        for dock in self.docks.values():
            dock.setFloating(False)
            self.removeDockWidget(dock)
        graph, upper, lower, *right = (group[0] for group in groups)
        self.addDockWidget(Qt.DockWidgetArea.LeftDockWidgetArea, graph)
        graph.show()
        across, down = Qt.Orientation.Horizontal, Qt.Orientation.Vertical
        splits = [(graph, upper, across), (upper, lower, down)]
        for first, second, way in splits + [(a, b, across) for a, b in zip((upper, lower), right, strict=False)]:
            self.splitDockWidget(first, second, way)
            second.show()
        for first, *others in groups:
            for dock in others:
                self.tabifyDockWidget(first, dock)
                dock.show()
            first.raise_()
        share = 0.25 if right else 0.26
        self.resizeDocks([graph, upper], [round(width * share), round(width * (1 - share))], across)
        for pair in zip((upper, lower), right, strict=False):
            self.resizeDocks(list(pair), [round(width * 0.39), round(width * 0.36)], across)
        share = 0.55 if right else 0.64 if self.window().height() >= TALL else UPPER_SHARE
        self.resizeDocks([upper, lower], [round(height * share), round(height * (1 - share))], down)

    def bring_forward(self, title: str, *, focus: bool = False) -> None:
        dock = self.docks[title]
        dock.show()
        dock.raise_()
        self._make_room(dock)
        if focus and (panel := dock.widget()):
            dock.activateWindow()
            panel.setFocus()

    def _make_room(self, dock: QDockWidget) -> None:
        """In the first arrangement on a low screen, until the user moves a divider."""
        if self.window().height() >= TALL or self._is_sized_by_hand:
            return
        groups = [[self.docks[title] for title in group if title in self.docks] for group in COMPACT[1:]]
        together = [{group[0], *self.tabifiedDockWidgets(group[0])} for group in groups]
        if together[0] & together[1] or any(group[0].window() is not self.window() for group in groups):
            return
        for group, own, other, share in zip(groups, together, groups[::-1], (UPPER_SHARE, LOWER_SHARE), strict=True):
            if dock in own:
                heights = [round(self.height() * part) for part in (share, 1 - share)]
                self.resizeDocks([group[0], other[0]], heights, Qt.Orientation.Vertical)

    def event(self, event: QEvent) -> bool:
        """Only its dividers lie between its docks."""
        if isinstance(event, QMouseEvent) and event.isBeginEvent() and not self.childAt(event.position()):
            self._is_sized_by_hand |= self.cursor().shape() != Qt.CursorShape.SplitHCursor
        return super().event(event)

    def eventFilter(self, bar: QObject, event: QEvent) -> bool:
        """Of the tab bars. One that moved before the button is released would tear its tab off."""
        match bar, event:
            case QTabBar(), QHelpEvent() if view := VIEWS.get(bar.tabText(bar.tabAt(event.pos()))):
                QToolTip.showText(event.globalPos(), plain_tip(f"{view.purpose} ({view.keys})"), bar)
                return True
            case QTabBar(), QMouseEvent() if event.isEndEvent():
                if dock := self.docks.get(bar.tabText(bar.tabAt(event.position().toPoint()))):
                    self._make_room(dock)
        return False

    def _hide_tab_bars(self) -> None:
        """Qt leaves the bars of an earlier arrangement on show. It shows again those that it needs."""
        for bar in self.findChildren(QTabBar, options=Qt.FindChildOption.FindDirectChildrenOnly):
            bar.hide()

    def _retitle(self) -> None:
        """A dock among tabs is named by its tab, so it needs no title bar."""
        for bar in self.findChildren(QTabBar, options=Qt.FindChildOption.FindDirectChildrenOnly):
            bar.installEventFilter(self)
        for dock in self.docks.values():
            is_tab = not dock.isFloating() and any(not other.isHidden() for other in self.tabifiedDockWidgets(dock))
            if is_tab != (dock.titleBarWidget() is not None):
                dock.setTitleBarWidget(QWidget(dock) if is_tab else None)  # type: ignore[arg-type]

    def hideEvent(self, event: QHideEvent) -> None:
        """Floating docks go with their page: alone, or in the windows that Qt makes for groups of them."""
        self._state_on_show = self.layout_state()
        self._floating += list({dock.window() for dock in self.docks.values() if dock.isVisible()} - {self.window()})
        for window in self._floating:
            window.hide()

    def showEvent(self, event: QShowEvent) -> None:
        for window in filter(isValid, self._floating):
            window.show()
        self._floating = []
