"""The menu bar. Menus fill as they open, from whichever page is in front."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from PySide6.QtCore import Qt, qVersion
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QMainWindow, QMenu, QMessageBox

from tilewright.api.examples import EXAMPLES
from tilewright.api.records import data_folder
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.projects import Projects
from tilewright_app.studio.theme import THEMES, apply_theme
from tilewright_app.studio.widgets.controls import action
from tilewright_app.studio.workspace import Workspace

KEYS = """\
Everywhere
    Ctrl+S: save the project.  Ctrl+Tab: next page.
    Ctrl+Shift+E: copy as a command.
    The View menu has the keys of the views.
    Menu key: the context menu.
Graphs
    Arrows: select a neighbour.  0: fit.
    Shift+arrows, wheel or drag: pan.
    + and −, or Ctrl+wheel: zoom.
    Enter: unfold, or show the loops.
Loop nest
    Drag, or Alt+Up and Alt+Down: reorder.
    Enter: the steps that apply.
    Left and Right: fold and unfold.
Steps
    Enter: edit.  Del: remove.
    Alt+Up and Alt+Down: move.
Memory
    Left and Right: step through the kernels.
    + and −: zoom.
    Drag a buffer to another pool to pin it."""


class Pages(Protocol):
    """What the menus ask of the window."""

    projects: Projects

    @property
    def workspace(self) -> Workspace | None: ...
    def browse(self) -> None: ...
    def open_path(self, path: Path) -> None: ...
    def open_example(self, name: str) -> None: ...
    def close_current_page(self) -> None: ...
    def turn_page(self, by: int) -> None: ...
    def show_devices(self) -> object: ...
    def show_records(self) -> object: ...


class Menus:
    def __init__(self, window: QMainWindow, pages: Pages) -> None:
        self.window, self.pages = window, pages
        self.open = action(window, "Open…", pages.browse, "folder-open-outline", "Ctrl+O")
        projects, tuning = pages.projects, partial(pages.projects.copy_command, tuning=True)
        self.saving = [
            self._on_front("Save the project", projects.save, "content-save-outline", "Ctrl+S"),
            self._on_front("Save the project as…", projects.save_as, keys="Ctrl+Shift+S"),
        ]
        self.copying = [
            self._on_front("Copy as command", projects.copy_command, "console-line", "Ctrl+Shift+E"),
            self._on_front("Copy as a command that tunes", tuning),
        ]
        self.close = action(window, "Close the page", pages.close_current_page, keys="Ctrl+W")
        self.quit = action(window, "Quit", window.close, keys="Ctrl+Q")
        self.devices = action(window, "Devices", pages.show_devices, "chip", "Ctrl+D")
        self.keys = action(window, "Keyboard and mouse", self._show_keys, "keyboard-outline", "F1")
        for keys, by in (("Ctrl+Tab", 1), ("Ctrl+Shift+Tab", -1)):
            action(window, "Turn the page", partial(pages.turn_page, by), keys=keys)
        fillers = {"&File": self._file, "&Model": self._model, "&Kernel": self._kernel, "&View": self._view}
        self.menus = {title: window.menuBar().addMenu(title) for title in fillers}
        for title, fill in fillers.items():
            self.menus[title].aboutToShow.connect(partial(_refill, self.menus[title], fill))
        window.menuBar().addMenu("&Help").addActions([self.keys, action(window, "About Tilewright", self._show_about)])

    def empty(self) -> None:
        """A shortcut works while any menu holds its action, so the last page's would clash with the next one's."""
        for menu in self.menus.values():
            _refill(menu, lambda _: None)

    def _on_front(self, text: str, run: Callable[[Workspace], object], symbol: str = "", keys: str = "") -> QAction:
        return action(self.window, text, lambda: self.pages.workspace and run(self.pages.workspace), symbol, keys)

    def _membership(self, menu: QMenu, workspace: Workspace) -> None:
        projects = self.pages.projects
        if own := projects.of(workspace):
            menu.addAction(entry := action(menu, "Take out of the project", partial(projects.take_out, workspace)))
            entry.setEnabled(len(own.workspaces) > 1)
        for project in [] if own else projects.all:
            menu.addAction(
                action(menu, f"Add to {project.file.path.name}", partial(projects.add_to, project, workspace))
            )

    def _file(self, menu: QMenu) -> None:
        pages = self.pages
        menu.addAction(self.open)
        recent, examples = menu.addMenu("Open a recent file"), menu.addMenu("Open an example")
        recent.addActions([action(recent, str(p), partial(pages.open_path, p)) for p in Preferences().recent_files()])
        recent.setEnabled(not recent.isEmpty())
        examples.addActions(
            [action(examples, e.title, partial(pages.open_example, name)) for name, e in EXAMPLES.items()]
        )
        menu.addSeparator()
        if pages.workspace:
            menu.addActions(self.saving)
            self._membership(menu, pages.workspace)
            menu.addSeparator()
            menu.addActions([pages.workspace.export, *self.copying])
            save = menu.addMenu("Save a view")
            for panel in pages.workspace.panels:
                save.addActions(panel.save_menu.actions() if panel.is_shown else [])
            menu.addSeparator()
        menu.addActions([self.close, self.quit])

    def _model(self, menu: QMenu) -> None:
        if self.pages.workspace:
            self.pages.workspace.fill_model_menu(menu)
        else:
            menu.addAction(self.open)

    def _kernel(self, menu: QMenu) -> None:
        if workspace := self.pages.workspace:
            workspace.fill_kernel_menu(menu)
            menu.addSeparator()
            menu.addActions(workspace.loops.commands)
        else:
            menu.addAction("Open a model first").setEnabled(False)

    def _view(self, menu: QMenu) -> None:
        if workspace := self.pages.workspace:
            menu.addActions([*workspace.views, self.devices])
            menu.addSeparator()
            menu.addAction(workspace.find_node)
            menu.addMenu("Show or hide").addActions(
                [dock.toggleViewAction() for dock in workspace.docks.docks.values()]
            )
            menu.addAction(action(menu, "Reset the layout", workspace.docks.reset))
        else:
            menu.addActions([action(menu, "Records", self.pages.show_records), self.devices])
        themes = menu.addMenu("Theme")
        for name in THEMES:
            themes.addAction(entry := action(themes, name.capitalize(), partial(choose_theme, name)))
            entry.setCheckable(True)
            entry.setChecked(name == Preferences().text("theme", THEMES[0]))

    def _show_keys(self) -> None:
        self._say("Keyboard and mouse", KEYS)

    def _show_about(self) -> None:
        self._say(
            "About Tilewright",
            f"Tilewright {version('tilewright')}, with Qt {qVersion()}\nData folder: {data_folder()}",
        )

    def _say(self, title: str, text: str) -> None:
        box = QMessageBox(QMessageBox.Icon.NoIcon, title, text, parent=self.window)
        box.setTextFormat(Qt.TextFormat.PlainText)
        box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        box.open()


def choose_theme(name: str) -> None:
    Preferences().set("theme", name)
    apply_theme(name)


def _refill(menu: QMenu, fill: Callable[[QMenu], None]) -> None:
    for old in menu.findChildren(QMenu):
        old.deleteLater()
    menu.clear()
    fill(menu)
