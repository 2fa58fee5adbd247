"""A project that is open: a tab for each of its functions, all on one machine, and how they differ from its file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from tilewright.api.options import Held, Machine
from tilewright.api.projects.file import Project, Setup, holds
from tilewright.api.projects.session import Opened
from tilewright.api.projects.trust import Program, programs, unagreed, without
from tilewright.service import commands, events
from tilewright_app.studio.document import Document
from tilewright_app.studio.workspace import Workspace


class OpenProject(QObject):
    changed = Signal()

    def __init__(self, parent: QObject, file: Project, saved: Setup, now: Setup | None = None) -> None:
        super().__init__(parent)
        self.file, self.saved, self._came_modified = file, saved, now is not None
        self.machine, self.name, self.folder = (now or saved).machine, (now or saved).name, (now or saved).folder
        self._named, self.package = self.machine, (now or saved).package
        self._entries: dict[Workspace, int | None] = {}
        self._unplanned: set[Workspace] = set()
        """What each is first planned as counts as saved: it is what a build would choose too."""
        if now:
            in_use = programs(now.machine)
            self._do_without([x for x in unagreed(programs(saved.machine), file.path) if x not in in_use])

    @property
    def workspaces(self) -> list[Workspace]:
        return list(self._entries)

    @property
    def setup(self) -> Setup:
        functions = (w.document.function(w.document.held, at) for w, at in self._entries.items())
        return Setup(self.machine, tuple(functions), self.name, self.folder, self.package)

    @property
    def is_modified(self) -> bool:
        return self._came_modified or _essence(self.setup) != _essence(self.saved)

    @property
    def opened(self) -> Opened:
        return Opened(self.file, self.saved, self.setup if self.is_modified else None)

    def add(self, workspace: Workspace, held: Held, entry: int | None) -> None:
        document, consent = workspace.document, workspace.consent
        self._entries[workspace], document.held = entry, held
        consent.project, consent.named = self.file.path, self._named
        consent.reopen, consent.declined = self._reopen, self._do_without
        if document.graph:
            document.send(commands.Follow(document.number, held))
        else:
            self._unplanned.add(workspace)
        for signal in (document.figures_changed, document.memory_changed, workspace.tuning.state_changed):
            signal.connect(partial(self._refresh, workspace))
        document.opening.connect(partial(self._share_machine, workspace))
        document.recipe_changed.connect(self._changed)
        workspace.exported.connect(partial(self._take_export, workspace))
        self._changed()

    def remove(self, workspace: Workspace) -> None:
        del self._entries[workspace]
        self._changed()

    def now_saved(self, file: Project, saved: Setup) -> None:
        self.file, self.saved, self._came_modified, self._named = file, saved, False, saved.machine
        self.name, self.folder = saved.name, saved.folder
        for workspace, function in zip(self.workspaces, saved.functions, strict=True):
            self._entries[workspace] = function.entry
            workspace.consent.project, workspace.consent.named = file.path, saved.machine
            if workspace.document.source != function.source:
                workspace.document.open(function.source)
        self._changed()

    def take(self, workspace: Workspace, held: Held | None) -> None:
        """Plans for other machines stay, for when the user goes back to one."""
        if held is None or workspace not in self._entries:
            return
        (new,), document = held.plans, workspace.document
        earlier = document.held.plans if document.held else ()
        others = (x for x in earlier if (x.identity, x.key) != (new.identity, new.key))
        document.held = replace(held, plans=(new, *others))
        if workspace in self._unplanned:
            self._unplanned.remove(workspace)
            functions = (replace(x, held=held) if x.source == document.source else x for x in self.saved.functions)
            self.saved = replace(self.saved, functions=tuple(functions))
        self._changed()

    def _refresh(self, workspace: Workspace) -> None:
        if workspace in self._entries and workspace.document.is_open and not workspace.tuning.running:
            self._agree_on_threads()
            ask_for_choices([workspace.document], lambda found: self.take(workspace, found[0]))

    def _agree_on_threads(self) -> None:
        """Left to itself, each model has the threads that it was last tuned with. A library has the first's."""
        counts = [w.document.figures.key.threads for w in self._entries if w.document.is_open and w.document.figures]
        if self.machine.threads is None and len(counts) == len(self._entries) and len(set(counts)) > 1:
            self.saved = replace(self.saved, machine=replace(self.saved.machine, threads=counts[0]))
            self._reopen(replace(self.machine, threads=counts[0]))

    def _share_machine(self, workspace: Workspace) -> None:
        if workspace in self._entries:
            if (machine := workspace.document.machine) != self.machine:
                self._reopen(machine, workspace)
            self._changed()

    def _reopen(self, machine: Machine, but: Workspace | None = None) -> None:
        self.machine = machine
        for workspace in self.workspaces:
            if workspace is not but:
                workspace.document.open(machine=machine)

    def _do_without(self, declined: list[Program]) -> None:
        """The file goes on naming them."""
        self.saved = replace(self.saved, machine=without(self.saved.machine, declined))

    def _take_export(self, workspace: Workspace, command: commands.Export) -> None:
        numbers = {w.document.number for w in self._entries}
        if workspace in self._entries and {command.model, *command.others} == numbers:
            if command.name != self._library_name:
                self.name = command.name
            self.folder, self.package = travelling(command.folder, self.file.path) or self.folder, command.package
        self._changed()

    @property
    def _library_name(self) -> str:
        return self.name or self.workspaces[0].document.source.path.stem

    def _changed(self) -> None:
        if self._entries and self.folder:
            first, *others = (workspace.document.number for workspace in self._entries)
            usual = commands.Export(first, self.folder, self._library_name, tuple(others), self.package)
            for workspace in self._entries:
                workspace.document.usual_export = usual
        self.changed.emit()


def travelling(folder: Path, project: Path) -> Path | None:
    """The folder, if it can be the project's output: copies of a project must not write into one place."""
    return folder if folder.resolve().is_relative_to(project.parent.resolve()) and not holds(folder, project) else None


def ask_for_choices(documents: Sequence[Document], done: Callable[[list[Held | None]], object]) -> None:
    """What a project would hold each model to now; None for one that is not open."""
    found: list[Held | None] = [None] * len(documents)
    waiting = {at for at, document in enumerate(documents) if document.is_open}

    def receive(at: int, event: events.Event) -> None:
        if isinstance(event, events.Chosen):
            found[at] = event.held
        elif isinstance(event, events.Done | events.Failed):
            waiting.remove(at)
            if not waiting:
                done(found)

    if not waiting:
        done(found)
    for at in list(waiting):
        documents[at].client.send(commands.Choose(documents[at].number), documents[at], partial(receive, at))


def _essence(setup: Setup) -> object:
    functions = [(x.source, dict(x.held.pins), x.held.plans[:1], x.recipe) for x in setup.functions]
    return setup.machine, setup.name, setup.folder, setup.package, functions
