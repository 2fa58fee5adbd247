"""The main window: a tab for each page, the menus, and files that are dropped on it."""

import itertools
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent, QGuiApplication
from PySide6.QtWidgets import QMainWindow, QStackedWidget, QTabBar, QTabWidget, QToolButton, QWidget

from tilewright.api import device_list
from tilewright.api.examples import example_path
from tilewright.api.options import Held, Machine, Source
from tilewright.api.projects.file import SUFFIX
from tilewright.api.samples import is_image
from tilewright.api.sources import further_sources
from tilewright.service import commands
from tilewright.targets.profiles import load_target
from tilewright.targets.target import Target
from tilewright_app.studio.client import Client
from tilewright_app.studio.dialogs.files import ask_to_open
from tilewright_app.studio.dialogs.profile import ProfileDialog
from tilewright_app.studio.document import Document
from tilewright_app.studio.interpreter import collect_everything, spare_what_exists
from tilewright_app.studio.menus import Menus
from tilewright_app.studio.panels.devices import DevicesPanel
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.panels.records import RecordsPanel
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.projects import Projects
from tilewright_app.studio.session import Session
from tilewright_app.studio.theme import application_icon, set_symbol
from tilewright_app.studio.welcome import Welcome
from tilewright_app.studio.widgets.controls import plain_tip, plain_title
from tilewright_app.studio.widgets.notice import Ways
from tilewright_app.studio.widgets.screen import keep_on_screen
from tilewright_app.studio.workspace import Workspace

RECORDS_SUFFIXES = (".json", ".db", ".sqlite", ".sqlite3")


class Window(QMainWindow):
    def __init__(self, machine: Machine, db: Path | None = None) -> None:
        super().__init__()
        self.machine = machine
        """What a newly opened model is compiled for."""
        self.db = db
        self.client = Client(self, db)
        self.client.background.failed.connect(self.warn)
        self._numbers = itertools.count(1)
        self._arranged: Workspace | None = None
        self._latest: Workspace | None = None
        self._collecting = QTimer(self, singleShot=True, interval=2000)
        self._collecting.timeout.connect(self._collect)
        self.welcome, self.tabs = Welcome(), QTabWidget(documentMode=True)
        self.tabs.tabBar().setObjectName("pages")
        self.tabs.setElideMode(Qt.TextElideMode.ElideMiddle)
        self.tabs.addTab(self.welcome, "Welcome")
        self.projects = Projects(self, self)
        self.session = Session(self.tabs, self.client, self.projects, self.welcome)
        self.projects.changed.connect(self._show_titles)
        self.tabs.currentChanged.connect(self._page_changed)
        self.welcome.browse_asked.connect(self.browse)
        self.welcome.file_asked.connect(self.open_path)
        self.welcome.example_asked.connect(self.open_example)
        self.setCentralWidget(self.tabs)
        self.menus = Menus(self, pages=self)
        self.setAcceptDrops(True)
        self.setWindowIcon(application_icon())
        self.setWindowTitle("Tilewright")
        if not self.restoreGeometry(Preferences().state("geometry")):
            self.resize(self.screen().availableSize() * (1 if self.screen().availableSize().width() < 1500 else 0.88))
        keep_on_screen(self)

    @property
    def pages(self) -> list[QWidget | None]:
        return [self.tabs.widget(number) for number in range(self.tabs.count())]

    @property
    def workspaces(self) -> list[Workspace]:
        return [page for page in self.pages if isinstance(page, Workspace)]

    @property
    def workspace(self) -> Workspace | None:
        page = self.tabs.currentWidget()
        return page if isinstance(page, Workspace) else None

    def warn(self, message: str, ways: Ways | None = None) -> None:
        page = self.tabs.currentWidget()
        assert isinstance(page, Workspace | Panel | Welcome)
        page.notice.warn(message, ways)

    def own_up(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Shows an exception that nothing caught, since a desktop program may have no terminal."""
        sys.__excepthook__(kind, error, trace)
        copy = partial(QGuiApplication.clipboard().setText, "".join(traceback.format_exception(error)))
        message = f"The studio met a fault of its own ({error!r}). Your records are safe; please report it."
        self.warn(message, {"Copy the details": copy})

    def browse(self) -> None:
        kinds = f"Models and projects (*.onnx *.tflite *.pt2 *{SUFFIX});;Records and profiles (*.json *.db *.toml)"
        ask_to_open(self, "Open", kinds, self.open_path)

    def open_example(self, name: str) -> None:
        self.client.background.run(self, name, partial(example_path, name), self.open_path)

    def open_path(self, path: Path) -> None:
        self.open(Source(path))

    def open_given(self, sources: Sequence[Source]) -> None:
        """Those of the command line. A model that came back from last time keeps what no option says."""
        for source in (replace(source, path=source.path.absolute()) for source in sources):
            loose = [w for w in self.workspaces if w.document.source.path == source.path and not self.projects.of(w)]
            same = [w for w in loose if w.document.source == source] or (loose if source == Source(source.path) else [])
            if not same:
                self.open(source)
                continue
            self.bring_forward(same[0])
            if self.machine not in (Machine(), same[0].document.machine):
                same[0].consent.named = Machine()
                same[0].document.open(machine=self.machine)

    def open(self, source: Source) -> None:
        """Opens a model or a project, imports records, takes a profile as the target, or gives the model data."""
        path = source.path.absolute()
        if path.name.lower().endswith((SUFFIX, f"{SUFFIX}.lock")):
            self.projects.open(path if path.suffix.lower() == SUFFIX else path.with_suffix(""))
        elif path.suffix.lower() in RECORDS_SUFFIXES:
            self.show_records().import_file(path)
        elif path.suffix.lower() == ".toml":
            self.client.background.run(self, "profile", partial(load_target, path), partial(self._take_profile, path))
        elif _is_data(path) and self.workspace:
            self.workspace.take_data(path)
        elif _is_data(path) and not path.is_dir():
            self.warn(f"{path.name} is data for a model. Open the model, and drop this on its page.")
        else:
            self._open_model(replace(source, path=path))

    def show_records(self) -> RecordsPanel:
        if workspace := self.workspace:
            workspace.docks.bring_forward(RecordsPanel.title)
            return workspace.records
        page = next((page for page in self.pages if isinstance(page, RecordsPanel)), None) or RecordsPanel(self.client)
        self._show_page(page, page.title)
        page.set_shown(True)
        return page

    def show_devices(self) -> DevicesPanel:
        page = next((page for page in self.pages if isinstance(page, DevicesPanel)), None)
        if page is None:
            page = DevicesPanel(self.client)
            page.use_asked.connect(self._use_device)
        self._show_page(page, page.title)
        return page

    def close_page(self, page: QWidget | None) -> None:
        """A run in it is stopped, and keeps its trials. A project closes as a whole."""
        if page is None or page is self.welcome or self.tabs.indexOf(page) < 0:
            return
        if project := self.projects.of(page):
            self.projects.close(project)
            return
        if isinstance(page, Workspace):
            self.client.send(commands.Close(page.document.number), self, lambda _: self._collecting.start())
        self.tabs.removeTab(self.tabs.indexOf(page))
        page.deleteLater()
        if page is self._latest:
            self._latest = next(reversed(self.workspaces), None)
        self.session.note_change()

    def ask_to_close(self, page: QWidget | None) -> None:
        if isinstance(page, Workspace) and (project := self.projects.of(page)):
            self.projects.ask_to_close(project, page)
        else:
            self.close_page(page)

    def bring_forward(self, page: QWidget) -> None:
        self.tabs.setCurrentWidget(page)

    def close_current_page(self) -> None:
        self.ask_to_close(self.tabs.currentWidget())

    def turn_page(self, by: int) -> None:
        self.tabs.setCurrentIndex((self.tabs.currentIndex() + by) % self.tabs.count())

    def _collect(self) -> None:
        """Frees what closed models held, once no run would be disturbed."""
        if self.client.idle:
            collect_everything()
        else:
            self._collecting.start()

    def _open_model(self, source: Source) -> None:
        for workspace in self.workspaces:
            if workspace.document.source == source:
                self.tabs.setCurrentWidget(workspace)
                if workspace.document.is_outdated:
                    workspace.document.open()
                return
        document = self._new_document(source, self.machine)
        document.graph_changed.connect(partial(Preferences().remember, "recent", str(source.path)))
        document.open()  # The engine reads it while its page is made.
        workspace = self._show_document(document)
        workspace.consent.allows(self.machine)  # The user chose it, so it is not asked about at the next start.
        beside = partial(self._open_beside, workspace)
        self.client.background.run(workspace, "signatures", partial(further_sources, source), beside)

    def add_workspace(self, source: Source, machine: Machine) -> Workspace:
        """Its model is not open yet."""
        return self._show_document(self._new_document(source, machine))

    def _new_document(self, source: Source, machine: Machine) -> Document:
        document = Document(self, self.client, next(self._numbers), source, machine)
        document.graph_changed.connect(spare_what_exists)
        return document

    def _show_document(self, document: Document) -> Workspace:
        stack = self.tabs.findChild(QStackedWidget, options=Qt.FindChildOption.FindDirectChildrenOnly)
        workspace = Workspace(stack, document, lambda: [w.document for w in self.workspaces if w.document.figures])
        workspace.open_asked.connect(self.browse)
        workspace.save_asked.connect(partial(self.projects.save, workspace))
        workspace.devices_asked.connect(self.show_devices)
        workspace.exported.connect(self.session.note_change)
        workspace.quantizing.saved.connect(partial(self._open_quantized, workspace))
        document.opening.connect(self._show_titles)
        document.recipe_changed.connect(self.session.note_change)
        self._show_page(workspace, document.title)
        return workspace

    def _open_quantized(self, origin: Workspace, path: Path) -> None:
        """On the float model's machine, and in its project."""
        own, project = origin.document, self.projects.of(origin)
        if same := [w for w in self.workspaces if w.document.source.path == path]:
            for workspace in same:
                workspace.document.open()
        else:
            inputs = own.graph.inputs if own.graph else ()
            shapes = {name: shape for name, shape in own.source.shapes.items() if name in inputs}
            typical = {name: shape for name, shape in own.source.typical.items() if name in inputs}
            kept = own.source
            source = Source(
                path, shapes, typical=typical, max_sizes=kept.max_sizes, positions=kept.positions, states=kept.states
            )
            same = [workspace := self.add_workspace(source, own.machine)]
            if project:
                project.add(workspace, Held(), None)
            workspace.document.open()
        self.bring_forward(same[0])

    def _open_beside(self, workspace: Workspace, sources: list[Source]) -> None:
        """Each further signature of a file has a tab of its own."""
        for source in sources:
            self._open_model(source)
        if sources:
            self.tabs.setCurrentWidget(workspace)

    def _use_device(self, name: str, target: str) -> None:
        """For the model that was last in front, or else for those opened from now on."""
        if self._latest:
            self.tabs.setCurrentWidget(self._latest)
            self._latest.controls.use_device(name, target)
        else:
            self.machine = device_list.moved_to(self.machine, name, target)
            self.tabs.setCurrentWidget(self.welcome)
            self.welcome.notice.tell(f"Models that you open now are compiled for {target}, and tuned on {name}.")

    def _take_profile(self, path: Path, target: Target) -> None:
        if workspace := self.workspace:
            workspace.controls.use_target(str(path))
            workspace.notice.tell(f"The target is now {target.name}.", {"Edit the profile…": workspace.edit_profile})
            return

        def use(choice: Target | str) -> None:
            self.machine = replace(self.machine, target=choice)

        use(str(path))
        Preferences().remember("profiles", str(path))
        self.tabs.setCurrentWidget(self.welcome)
        message = f"Models that you open now are compiled for {target.name}."
        self.welcome.notice.tell(message, {"Edit the profile…": lambda: ProfileDialog(self, target, use).open()})

    def _show_page(self, page: QWidget, title: str) -> None:
        if self.tabs.indexOf(page) < 0:
            close = QToolButton()
            close.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            close.setAccessibleName(f"Close {title}")
            close.setFixedSize(18, 18)
            close.clicked.connect(lambda: self.ask_to_close(page))
            set_symbol(close, "close")
            number = self.tabs.addTab(page, plain_title(title))
            self.tabs.tabBar().setTabButton(number, QTabBar.ButtonPosition.RightSide, close)
        self.tabs.setCurrentWidget(page)

    def _page_changed(self) -> None:
        """All models share one arrangement of panels."""
        self.menus.empty()
        self._remember_layout()
        self._arranged = self.workspace
        if self._arranged:
            self._latest = self._arranged
            self._arranged.docks.restore(Preferences().state("layout"))
            if not self._arranged.document.figures:
                self._arranged.begin_on_the_overview()
            self._arranged.controls.list_machines()
        self._show_titles()

    def _show_titles(self) -> None:
        """A project's tabs begin with its name, and are marked while it is not saved."""
        for workspace in self.workspaces:
            title, number = workspace.document.title, self.tabs.indexOf(workspace)
            if project := self.projects.of(workspace):
                title = f"{project.file.path.stem} › {title}{' •' * project.is_modified}"
            workspace.overview.set_saved(bool(project and not project.is_modified))
            if self.tabs.tabText(number) != plain_title(title):
                self.tabs.setTabText(number, plain_title(title))
            self.tabs.setTabToolTip(number, plain_tip(str(workspace.document.source.path)))
        front, project = self.workspace, self.projects.of(self.workspace)
        name = project.file.path.name if project else front.document.source.path.name if front else ""
        self.setWindowTitle(
            f"{name.replace('[*]', '[*][*]')}{'[*]' * bool(project)} – Tilewright" if name else "Tilewright"
        )
        self.setWindowModified(bool(project and project.is_modified))
        self.session.note_change()

    def _remember_layout(self) -> None:
        if self._arranged and self._arranged.document.figures:
            Preferences().set("layout", self._arranged.docks.layout_state())

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(any(url.isLocalFile() for url in event.mimeData().urls()))

    def dropEvent(self, event: QDropEvent) -> None:
        paths = [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]
        event.setDropAction(Qt.DropAction.CopyAction)
        event.accept()
        if len(paths) > 1 and all(_is_data(path) and path.parent == paths[0].parent for path in paths):
            paths = [paths[0].parent]  # Samples are one file or one folder, so that a project can name them.
        for path in paths:
            self.open_path(path)

    def closeEvent(self, event: QCloseEvent) -> None:
        """Every finished trial is already stored, and what is not saved comes back, so there is nothing to ask."""
        self.session.end()
        self._remember_layout()
        Preferences().set("geometry", self.saveGeometry())
        self.hide()
        self.client.close()


def _is_data(path: Path) -> bool:
    if path.is_dir():
        return not (path / "saved_model.pb").exists()
    return is_image(path) or path.suffix.lower() in (".npz", ".npy")
