"""What all panels share: a row of tools, a placeholder, saving, and redrawing only while they can be seen."""

from collections.abc import Callable, Mapping
from pathlib import Path

from PySide6.QtCore import QEvent, QSize, Qt, QTimer, SignalInstance
from PySide6.QtWidgets import QFrame, QMenu, QStackedWidget, QToolBar, QToolButton, QWidget

from tilewright_app.studio.dialogs.files import ask_to_save
from tilewright_app.studio.widgets.controls import action, column, label, menu_button
from tilewright_app.studio.widgets.notice import Notice
from tilewright_app.studio.widgets.saving import save_csv, save_picture
from tilewright_app.studio.widgets.table import Table

Refresh = Callable[[], None]
MOST_NEEDED = QSize(480, 180)


class Panel(QFrame):
    title = ""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("panel")
        self.tools = QToolBar(self)
        self.tools.setIconSize(QSize(17, 17))
        self.notice = Notice()
        self.placeholder = label("Preparing…", "muted", wrap=True)
        self.placeholder.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.placeholder.setMargin(16)
        self._pages = QStackedWidget(self)
        self._pages.addWidget(self.placeholder)
        self.setLayout(column(self.tools, self.notice, self._pages, spacing=0))
        self.save_menu = QMenu(self)
        self.is_shown = False
        self._refreshes: dict[Refresh, bool] = {}
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(self._catch_up)

    def set_body(self, body: QWidget, focus: QWidget, saved: Mapping[str, QWidget]) -> None:
        """Ends the row of tools with a menu that saves each of the views in `saved`, by its name."""
        self._pages.addWidget(body)
        self.setFocusProxy(focus)
        for name, view in saved.items():
            for kind in ("CSV",) if isinstance(view, Table) else ("SVG", "PNG"):
                self.save_menu.addAction(action(self, f"Save {name} as {kind}…", self._saver(name, view, kind)))
        self.tools.addWidget(menu_button(self.save_menu, "Save this view", "tray-arrow-down"))
        for tool in self.tools.findChildren(QToolButton, options=Qt.FindChildOption.FindDirectChildrenOnly):
            tool.setFocusPolicy(Qt.FocusPolicy.TabFocus)

    def show_body(self) -> None:
        self._pages.setCurrentIndex(1)

    def show_placeholder(self, text: str) -> None:
        self.placeholder.setText(text)
        self._pages.setCurrentIndex(0)

    def watch(self, refresh: Refresh, *signals: SignalInstance) -> None:
        """Calls `refresh` once after any number of the signals, as soon as the panel is in sight."""
        self._refreshes[refresh] = True
        for signal in signals:
            signal.connect(lambda *_: self.invalidate(refresh))

    def invalidate(self, refresh: Refresh) -> None:
        self._refreshes[refresh] = True
        if self.is_shown:
            self._timer.start()

    def set_shown(self, shown: bool) -> None:
        self.is_shown = shown
        self.updateGeometry()
        if shown:
            self._timer.start()

    def minimumSizeHint(self) -> QSize:
        """Tabs that are out of sight must not push the window over the screen's edge."""
        return super().minimumSizeHint().boundedTo(MOST_NEEDED if self.is_shown else MOST_NEEDED / 2)

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange:
            for refresh in self._refreshes:
                self.invalidate(refresh)

    def _catch_up(self) -> None:
        for refresh in self._refreshes:
            if self._refreshes[refresh]:
                self._refreshes[refresh] = False
                refresh()

    def _saver(self, name: str, view: QWidget, kind: str) -> Callable[[], None]:
        def save(path: Path) -> None:
            try:
                if isinstance(view, Table):
                    save_csv(view.cells(), path)
                else:
                    save_picture(view, path)
            except OSError as error:
                self.notice.warn(f"Cannot write '{path}': {error.strerror}.", {"Save elsewhere…": ask})

        def ask() -> None:
            ask_to_save(self, f"Save {name}", f"{name.replace(' ', '-')}.{kind.lower()}", save)

        return ask
