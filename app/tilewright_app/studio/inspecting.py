"""A model's file as the views show it. Worker processes read it, and only once a view has asked."""

from dataclasses import replace
from functools import partial

from PySide6.QtCore import QObject, Signal

from tilewright.api.fates import Fates
from tilewright.importers.description import Description
from tilewright.importers.refusals import UnsupportedNodes
from tilewright.importers.statistics import Statistics
from tilewright.service import commands, events
from tilewright_app.facts import Facts, Subject
from tilewright_app.studio.document import Document


class Inspecting(QObject):
    changed = Signal()
    """The description, or what is known of its nodes."""
    weighed = Signal()
    was_cut = Signal(tuple)

    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.document = document
        self.description: Description | None = None
        self.problem = ""
        """Why there is no description."""
        self.refusal: UnsupportedNodes | None = None
        self.weights: dict[int, Statistics | str] = {}
        """By the tensor's number. Text says why one cannot be read."""
        self._fates: Fates | None = None
        self._has_failed = False
        self._request: commands.Describe | None = None
        self._weighing: commands.Weigh | None = None
        self._cutting: commands.FindCut | None = None
        self._file = document.file_version
        document.opening.connect(self._opening)
        document.failed.connect(self._failed)
        document.graph_changed.connect(self._follow_graph)

    @property
    def fates(self) -> Fates | None:
        fates, is_current = self._fates, not self._has_failed
        return fates if is_current and fates and fates.graph is self.document.graph else None

    @property
    def facts(self) -> Facts | None:
        causes = self.refusal.causes if self.refusal else {}
        return Facts(self.description, self.fates, causes) if self.description else None

    @property
    def subject(self) -> Subject:
        """What the selection is in the file."""
        selection, description = self.document.selection, self.description
        if selection.subject:
            return selection.subject
        if description and selection.value is not None and selection.value in description.named:
            return Subject("tensor", description.named[selection.value])
        if self.fates and selection.node in self.fates.origins:
            return Subject("node", self.fates.origins[selection.node])
        return Subject("model")

    @property
    def can_cut(self) -> bool:
        """Whether anything may lie before what is refused."""
        if self.refusal is None:
            return False
        return bool(self.refusal.cut_outputs) or all(isinstance(place, str) for place in self.refusal.causes)

    def ask(self) -> None:
        if self._request is None:
            self._request = commands.Describe(self.document.source)
            self.document.send(self._request, self._described)

    def select(self, subject: Subject) -> None:
        """The other views go to the nearest node that is compiled."""
        description, fates = self.description, self.fates
        if description is None or fates is None or subject.kind == "model":
            self.document.select(subject=subject, value=None)
            return
        numbers = [subject.number]
        if subject.kind == "tensor":
            maker = description.producers.get(subject.number)
            numbers = [maker] if maker is not None else list(description.consumers.get(subject.number, ()))
        if node := fates.nearest(numbers[0]) if numbers else None:
            self.document.select_node(node.name, subject)
        else:
            self.document.select_kernel(None, subject=subject)

    def weigh(self, tensor: int) -> None:
        if self.description is None or tensor in self.weights or (self._weighing and self._weighing.tensor == tensor):
            return
        if self._weighing:
            self.document.send(commands.Cancel(self._weighing))
        self._weighing = commands.Weigh(self.document.source, tensor, self.description.tensors[tensor].size)
        self.document.send(self._weighing, self._weighed)

    def cut(self) -> None:
        """Opens what comes before the refused nodes."""
        if self.refusal and self._cutting is None:
            self._cutting = commands.FindCut(self.document.source, self.refusal)
            self.document.send(self._cutting, self._cut_found, "Finding the cut")

    def _opening(self) -> None:
        self.refusal, self._has_failed, self._cutting = None, False, None
        if self._file != self.document.file_version or self.problem:
            self._file, self.problem, self.weights = self.document.file_version, "", {}
            self.description = self._fates = self._request = self._weighing = None
            self.document.select(subject=None)
        self.changed.emit()

    def _failed(self, event: events.Failed) -> None:
        if isinstance(event.command, commands.Open) and not self.document.is_open:
            self.refusal, self._has_failed = event.error if isinstance(event.error, UnsupportedNodes) else None, True
            self.document.select_kernel(None)
            self.ask()
            self.changed.emit()

    def _described(self, event: events.Event) -> None:
        if event.command is self._request and isinstance(event, events.Described):
            self.description = event.description
            self._follow_graph()
            self.changed.emit()
        elif event.command is self._request and isinstance(event, events.Failed):
            self.problem = event.message
            self.changed.emit()

    def _follow_graph(self) -> None:
        def done(fates: Fates) -> None:
            if fates.description is self.description:
                self._fates = fates
                self.changed.emit()

        document = self.document
        if self.description and document.graph:
            work = partial(Fates, self.description, document.graph, document.kernels)
            document.client.background.run(self, "fates", work, done)

    def _weighed(self, event: events.Event) -> None:
        if event.command is self._weighing and isinstance(event, events.Weighed | events.Failed):
            self.weights[self._weighing.tensor] = (
                event.message if isinstance(event, events.Failed) else event.statistics
            )
            self._weighing = None
            self.weighed.emit()

    def _cut_found(self, event: events.Event) -> None:
        if event.command is self._cutting and isinstance(event, events.CutFound):
            self.document.select_kernel(None)
            self.document.open(replace(self.document.source, cut_outputs=event.outputs))
            self.was_cut.emit(event.outputs)
        elif event.command is self._cutting and isinstance(event, events.Failed):
            self._cutting = None
            self.document.failed.emit(event)
