"""The code of the schedule on show. It is compiled only when a view asks for it."""

from PySide6.QtCore import QObject, Signal

from tilewright.api.listing import CodeLine
from tilewright.codegen.launches import LaunchFacts
from tilewright.service import commands, events
from tilewright_app.studio.editing import Editing


class Listing(QObject):
    changed = Signal()

    def __init__(self, editing: Editing) -> None:
        super().__init__(editing)
        self.editing, self.document = editing, editing.document
        self.forms: dict[str, list[CodeLine]] = {}
        """By language, from the loop IR to the final code."""
        self.launches: tuple[LaunchFacts, ...] = ()
        self.problem = ""
        self.is_compiling = False
        self._request: commands.ListCode | None = None
        self._asked_for: object = None

    def ask(self) -> None:
        inspection = self.editing.inspection
        wanted = inspection and (inspection.workload, inspection.schedule, self.document.target)
        if inspection and self.document.is_open and wanted != self._asked_for:
            self._asked_for, self.is_compiling = wanted, True
            self._request = commands.ListCode(self.document.number, inspection.workload, inspection.schedule)
            self.document.send(self._request, self._receive)
            self.changed.emit()

    def _receive(self, event: events.Event) -> None:
        if event.command is not self._request:
            return
        match event:
            case events.CodeListed(forms=forms, launches=launches):
                self._take(forms, launches)
            case events.Failed(message=message):
                self._take({}, (), message)
            case events.Done(cancelled=True):
                self._asked_for = None

    def _take(self, forms: dict[str, list[CodeLine]], launches: tuple[LaunchFacts, ...], problem: str = "") -> None:
        self.forms, self.launches, self.problem, self.is_compiling = forms, launches, problem, False
        self.changed.emit()
