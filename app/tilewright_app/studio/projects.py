"""The window's projects: opening, saving and closing them, and the command that repeats a page."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QMessageBox, QWidget

from tilewright.api.options import Held, Machine, Source
from tilewright.api.projects.command import model_command, project_command, quantize_command
from tilewright.api.projects.file import SUFFIX, ChangedOnDisk, Setup, files_of
from tilewright.api.projects.saving import gather, outside, save
from tilewright.api.projects.session import Opened, open_project
from tilewright.api.projects.trust import agree, programs, unagreed
from tilewright.api.records import data_folder
from tilewright.errors import UserError
from tilewright.service import commands
from tilewright_app.studio.client import Client
from tilewright_app.studio.dialogs.files import ask_to_save
from tilewright_app.studio.open_project import OpenProject, ask_for_choices, travelling
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.widgets.notice import Ways
from tilewright_app.studio.workspace import Workspace

Then = Callable[[], object] | None


class Tabs(Protocol):
    """What the projects ask of the window."""

    client: Client
    db: Path | None

    @property
    def workspaces(self) -> list[Workspace]: ...
    def add_workspace(self, source: Source, machine: Machine) -> Workspace: ...
    def bring_forward(self, page: QWidget) -> None: ...
    def close_page(self, page: QWidget | None) -> None: ...
    def warn(self, message: str, ways: Ways | None = None) -> None: ...


class Projects(QObject):
    changed = Signal()

    def __init__(self, parent: QObject, tabs: Tabs) -> None:
        super().__init__(parent)
        self._tabs = tabs
        self.all: list[OpenProject] = []

    def of(self, page: QWidget | None) -> OpenProject | None:
        return next((project for project in self.all if page in project.workspaces), None)

    def open(self, path: Path) -> None:
        """One that is open already is read again if its files have changed."""
        if project := self._at(path):
            self._tabs.bring_forward(project.workspaces[0])
            if not _has_changed(project):
                for document in (w.document for w in project.workspaces if w.document.is_outdated):
                    document.open()
                return
            if project.is_modified:
                message = f"{path.name} has changed on disk, and has changes here that are not saved."
                self._tabs.warn(message, {"Discard them, and read it again": partial(self._read, path)})
                return
        self._read(path)

    def _read(self, path: Path) -> None:
        warnings: list[str] = []

        def show(opened: Opened) -> None:
            if earlier := self._at(path):
                self.close(earlier)
            self._tabs.bring_forward(first := self.show(opened)[0])
            Preferences().remember("recent", str(path))
            if warnings and not first.notice.isVisible():
                first.notice.tell("\n".join(warnings))

        self._tabs.client.background.run(self, path, partial(open_project, path, warnings.append), show)

    def show(self, opened: Opened) -> list[Workspace]:
        setup = opened.now or opened.saved
        assert setup is not None
        workspaces = [self._tabs.add_workspace(function.source, setup.machine) for function in setup.functions]
        for workspace, function in zip(workspaces, setup.functions, strict=True):
            workspace.document.change_recipe(**vars(function.recipe))
        project = (
            OpenProject(self, opened.project, opened.saved, opened.now) if opened.project and opened.saved else None
        )
        if project:
            self._enlist(project, workspaces, setup)
        for workspace in workspaces:
            document, workspace.consent.named = workspace.document, setup.machine
            if setup.folder and not project:
                document.usual_export = commands.Export(document.number, setup.folder, setup.name, (), setup.package)
            document.open()
        return workspaces

    def opened(self) -> list[tuple[Opened, list[Workspace]]]:
        """In the order of their first tabs."""
        found = []
        for workspace in self._tabs.workspaces:
            if (project := self.of(workspace)) is None:
                found.append((Opened(None, None, _loose_setup(workspace, Held())), [workspace]))
            elif workspace is project.workspaces[0]:
                found.append((project.opened, project.workspaces))
        return found

    def save(self, workspace: Workspace, then: Then = None) -> None:
        if project := self.of(workspace):
            self._save(workspace, project.file.path, then)
        else:
            self.save_as(workspace, then)

    def save_as(self, workspace: Workspace, then: Then = None) -> None:
        """The dialog starts beside the model, so that the folder holds all that a build needs."""
        project, model = self.of(workspace), workspace.document.source.path
        usual = project.file.path if project else model.with_suffix(SUFFIX)
        is_example = usual.is_relative_to(data_folder().absolute())

        def chosen(path: Path) -> None:
            self._save(workspace, path if path.suffix.lower() == SUFFIX else path.with_name(path.name + SUFFIX), then)

        ask_to_save(workspace, "Save the project", usual.name if is_example else str(usual), chosen)

    def _save(self, front: Workspace, path: Path, then: Then = None, *, overwrite: bool = False) -> None:
        project = self.of(front)
        workspaces = project.workspaces if project else self._loose_like(front)

        def write(choices: list[Held | None]) -> None:
            if self.of(front) is not project or not {*workspaces} <= {*self._tabs.workspaces}:
                return
            try:
                if self._at(path) not in (None, project):
                    raise UserError(f"{path} is open as another project; close that first, or choose another name")
                saved = self._write(workspaces, choices, path, project, overwrite=overwrite)
            except UserError as error:
                ways: dict[str, Callable[[], object]] = {"Save as…": partial(self.save_as, front, then)}
                if isinstance(error, ChangedOnDisk):
                    ways["Read it again"] = partial(self._read, path)
                    ways["Overwrite it"] = partial(self._save, front, path, then, overwrite=True)
                front.notice.warn(f"{error}.", ways)
                return
            Preferences().remember("recent", str(path))
            self._tell_of_save(front, saved)
            if then:
                then()

        ask_for_choices([workspace.document for workspace in workspaces], write)

    def _write(
        self,
        workspaces: list[Workspace],
        choices: list[Held | None],
        path: Path,
        project: OpenProject | None,
        *,
        overwrite: bool,
    ) -> OpenProject:
        found, consent = programs(workspaces[0].document.machine), workspaces[0].consent
        agreed = [program for program in found if not unagreed([program], consent.project)]
        if project:
            for workspace, held in zip(workspaces, choices, strict=True):
                project.take(workspace, held)
            file, saved = save(path, project.setup, (project.file, project.saved), overwrite=overwrite)
        else:
            exports = (w.document.usual_export for w in workspaces)
            last = next(filter(None, exports), None)
            functions = (w.document.function(x) for w, x in zip(workspaces, choices, strict=True))
            name, folder = (last.name, travelling(last.folder, path)) if last else (path.stem, None)
            machine, package = workspaces[0].document.machine, last.package if last else None
            file, saved = save(path, Setup(machine, tuple(functions), name, folder, package))
            self._enlist(project := OpenProject(self, file, saved), workspaces, saved)
        agree(agreed, path)
        project.now_saved(file, saved)
        return project

    def _tell_of_save(self, front: Workspace, project: OpenProject) -> None:
        path, titles = project.file.path, [workspace.document.title for workspace in project.workspaces]
        message, ways = f"Saved {path}, with {', '.join(titles)}.", {}
        if beyond := outside(project.setup, path.parent):
            message += f" A copy of its folder would lack {', '.join(own.name for own in beyond)}."
            ways["Copy into the folder"] = partial(self._gather, front, project, beyond)
        front.notice.tell(message, ways)

    def _gather(self, front: Workspace, project: OpenProject, paths: list[Path]) -> None:
        def use(moved: dict[Path, Path]) -> None:
            machine, target = project.machine, project.machine.target
            if isinstance(target, str) and Path(target) in moved:
                machine = replace(machine, target=str(moved[Path(target)]))
            for document in (workspace.document for workspace in project.workspaces):
                path = document.source.path
                document.open(replace(document.source, path=moved.get(path, path)), machine)
            self.save(front)

        self._tabs.client.background.run(project, "gather", partial(gather, paths, project.file.path.parent), use)

    def add_to(self, project: OpenProject, workspace: Workspace) -> None:
        """It takes the project's machine."""

        def add(choices: list[Held | None]) -> None:
            if project in self.all and not self.of(workspace):
                project.add(workspace, choices[0] or Held(), None)
                if workspace.document.machine != project.machine:
                    workspace.document.open(machine=project.machine)

        ask_for_choices([workspace.document], add)

    def take_out(self, workspace: Workspace) -> None:
        if project := self.of(workspace):
            project.remove(workspace)
        self._tabs.close_page(workspace)

    def ask_to_close(self, project: OpenProject, front: Workspace) -> None:
        if not project.is_modified:
            self.close(project)
            return
        kinds = QMessageBox.StandardButton
        text = f"{project.file.path.name} has changes that are not saved. Its trials are in your records either way."
        buttons = kinds.Save | kinds.Discard | kinds.Cancel
        box = QMessageBox(QMessageBox.Icon.NoIcon, "Close the project", text, buttons, front.window())
        box.setTextFormat(Qt.TextFormat.PlainText)
        box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        box.setDefaultButton(kinds.Save)
        box.button(kinds.Save).clicked.connect(lambda: self.save(front, partial(self.close, project)))
        box.button(kinds.Discard).clicked.connect(lambda: self.close(project))
        self._tabs.bring_forward(front)
        box.open()

    def close(self, project: OpenProject) -> None:
        if project in self.all:
            self.all.remove(project)
            for workspace in project.workspaces:
                project.remove(workspace)
                self._tabs.close_page(workspace)
            project.deleteLater()

    def copy_command(self, workspace: Workspace, *, tuning: bool = False) -> None:
        project, budget = self.of(workspace), workspace.controls.seconds.value() if tuning else None

        def copy(choices: list[Held | None]) -> None:
            if workspace.quantize.is_shown and workspace.quantizing.can_start and not tuning:
                line = quantize_command(_to_export(workspace, Held()), self._tabs.db, workspace.quantizing.output)
            elif project and project.is_modified:
                again = partial(self.copy_command, workspace, tuning=tuning)
                message = f"The command builds {project.file.path.name} as it is saved, and it has changed since."
                workspace.notice.tell(message, {"Save and copy": partial(self.save, workspace, again)})
                return
            elif project:
                line = project_command(project.file.path, self._tabs.db, budget)
            else:
                line = model_command(_to_export(workspace, choices[0] or Held()), self._tabs.db, budget)
            QGuiApplication.clipboard().setText(line)
            workspace.notice.tell(f"Copied: {line}")

        def guarded(choices: list[Held | None]) -> None:
            try:
                copy(choices)
            except UserError as error:
                workspace.notice.warn(str(error))

        ask_for_choices([workspace.document], guarded)

    def _enlist(self, project: OpenProject, workspaces: list[Workspace], setup: Setup) -> None:
        self.all.append(project)
        for workspace, function in zip(workspaces, setup.functions, strict=True):
            project.add(workspace, function.held, function.entry)
        project.changed.connect(self.changed)

    def _at(self, path: Path) -> OpenProject | None:
        return next((project for project in self.all if project.file.path.resolve() == path.resolve()), None)

    def _loose_like(self, front: Workspace) -> list[Workspace]:
        """The open models that can share a library with this one, and are in no project."""
        own = front.document
        others = [w for w in self._tabs.workspaces if w is front or (w.document.is_open and not self.of(w))]
        threads = {w: w.document.figures and w.document.figures.key.threads for w in others}
        return [w for w in others if w.document.machine == own.machine and threads[w] == threads[front]]


def _has_changed(project: OpenProject) -> bool:
    try:
        return files_of(project.file.path) != (project.file.data, project.file.lock_data)
    except UserError:
        return True


def _loose_setup(workspace: Workspace, held: Held) -> Setup:
    document, last = workspace.document, workspace.document.usual_export
    export = (last.name, last.folder, last.package) if last and not last.others else ()
    return Setup(document.machine, (document.function(held),), *export)


def _to_export(workspace: Workspace, held: Held) -> Setup:
    """With all that the window has chosen by itself, since a command might choose otherwise."""
    document, setup = workspace.document, _loose_setup(workspace, held)
    threads = document.figures.key.threads if document.figures else document.machine.threads
    folder = setup.folder or Path(f"./{document.source.path.stem}-library")
    return replace(setup, machine=replace(document.machine, threads=threads), folder=folder)
