"""One open model: what the engine last said of it, the selection, and the user's drafts. Views only read it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, Signal

from tilewright.api.figures import KernelFigures, ModelFigures
from tilewright.api.history_entries import Entry
from tilewright.api.options import Held, Machine, Recipe, Source
from tilewright.api.precision import precision_name
from tilewright.api.projects.file import Function
from tilewright.api.quantizing import LayerChoice, Quantization
from tilewright.graph.kernels import Kernel, KernelGraph
from tilewright.graph.model import Graph
from tilewright.memory.plan import Buffer, MemoryPlan
from tilewright.records.entries import Trial
from tilewright.schedule.schedule import Schedule
from tilewright.service import commands, events
from tilewright.targets.target import Target
from tilewright_app.facts import Subject
from tilewright_app.studio.client import Client, Listener
from tilewright_app.studio.selection import Links, Selection
from tilewright_app.units import Rates, cost, counted, figure, rates, shape_text


class Document(QObject):
    graph_changed = Signal()
    """The graph, or the kernels that it fused into."""
    figures_changed = Signal()
    target_changed = Signal()
    memory_changed = Signal()
    selection_changed = Signal()
    history_changed = Signal()
    recipe_changed = Signal()
    quantization_changed = Signal()
    opening = Signal()
    activity_changed = Signal()
    failed = Signal(object)
    warned = Signal(str)

    def __init__(self, parent: QObject, client: Client, number: int, source: Source, machine: Machine) -> None:
        super().__init__(parent)
        self.client, self.number, self.source, self.machine = client, number, source, machine
        self.graph: Graph | None = None
        self.kernels: KernelGraph | None = None
        self.links: Links | None = None
        self.figures: ModelFigures | None = None
        self.target: Target | None = None
        self.memory: MemoryPlan | None = None
        self.plans: dict[str, MemoryPlan] = {}
        """The latest plan of each planner."""
        self._planned_for: dict[str, Schedule] = {}
        self.returned: Entry | None = None
        """The entry of its history that the model has gone back to."""
        self.selection = Selection()
        self.activities: dict[int, events.Progress] = {}
        self.is_open = False
        """Whether the figures are those of the source and machine that were last asked for."""
        self.last_good: tuple[Source, Machine] | None = None
        self.held: Held | None = None
        """What its project holds it to, if it is in one."""
        self.recipe = Recipe()
        self.quantization: Quantization | None = None
        self.layers: dict[str, LayerChoice] = {}
        """Those of the quantisation, by the names of the graph's nodes."""
        self.usual_export: commands.Export | None = None
        """Its project's, or else its last."""
        self.may_run: Callable[[Machine], bool] = lambda _: True
        self._version: int | None = None

    @property
    def title(self) -> str:
        """With the signature and the shapes that were given, since a file may be open more than once."""
        name = " ".join(filter(None, [self.source.path.name, self.source.signature]))
        return " ".join([name, *dict.fromkeys(map(shape_text, self.source.shapes.values()))])

    @property
    def machine_text(self) -> str:
        if self.target is None or self.figures is None or self.graph is None:
            return ""
        threads = [counted(self.figures.key.threads, "thread")] if self.target.backend.in_process else []
        return ", ".join([self.target.name, precision_name(self.graph, self.target.precision), *threads])

    @property
    def kernel(self) -> Kernel | None:
        return self.links.kernels.get(self.selection.kernel or "") if self.links else None

    @property
    def kernel_figures(self) -> KernelFigures | None:
        return self.figures_of(self.selection.kernel)

    def figures_of(self, name: str | None) -> KernelFigures | None:
        kernel = self.links.kernels.get(name or "") if self.links else None
        return self.figures.workloads.get(kernel.workload.hash) if kernel and self.figures else None

    def unit(self) -> str:
        """What the device counts."""
        return self.figures.unit if self.figures else "seconds"

    def time(self, amount: float) -> str:
        return cost(amount, self.unit())

    def predicted(self, trial: Trial) -> float | None:
        """In the device's unit. The analytic model gives seconds, and takes an instruction for a cycle."""
        per_second = self.target.clock_hz if self.target and self.unit() != "seconds" else 1
        return trial.predicted and trial.predicted * per_second

    def brief_time(self, amount: float) -> str:
        """For a cell, a card or an axis."""
        if self.unit() == "seconds":
            return self.time(amount)
        count = next((f"{figure(amount / n)}{x}" for x, n in (("M", 1e6), ("k", 1e3)) if amount >= n), f"{amount:.0f}")
        return f"{count} {self.unit().replace('instructions', 'instr.')}"

    @property
    def rates(self) -> Rates:
        return rates(self.unit())

    def open(self, source: Source | None = None, machine: Machine | None = None) -> None:
        self.source, self.machine = source or self.source, machine or self.machine
        self.plans, self.is_open, self._version = {}, False, _version(self.source.path)
        self.opening.emit()
        if self.may_run(self.machine):
            self.send(commands.Open(self.number, self.source, self.machine, self.held), activity="Reading the model")

    @property
    def is_outdated(self) -> bool:
        """Whether the file has changed since it was read."""
        return self._version != _version(self.source.path)

    @property
    def file_version(self) -> tuple[Path, str | None, int | None]:
        """Differs whenever what was last read does."""
        return self.source.path, self.source.signature, self._version

    def change_recipe(self, **changes: Any) -> None:
        if (recipe := replace(self.recipe, **changes)) != self.recipe:
            self.recipe = recipe
            self.recipe_changed.emit()

    def show_quantization(self, result: Quantization | None) -> None:
        layers, nodes = result.layers if result else (), self.graph.nodes if result and self.graph else ()
        known: dict[object, LayerChoice] = {key: x for x in layers for key in (x.name, x.node) if key is not None}
        self.layers = {node.name: x for node in nodes if (x := known.get(node.origin) or known.get(node.name))}
        self.quantization = result
        self.quantization_changed.emit()

    @property
    def layer(self) -> LayerChoice | None:
        """The selected one, or else the first of the selected kernel."""
        nodes = (self.selection.node or "", *(self.kernel.nodes if self.kernel else ()))
        return next((self.layers[node] for node in nodes if node in self.layers), None)

    def function(self, held: Held | None, entry: int | None = None) -> Function:
        """As a project would hold it."""
        return Function(self.source, held or Held(), entry, self.recipe)

    def change_machine(self, **changes: Any) -> None:
        self.open(machine=replace(self.machine, **changes))

    def send(self, command: commands.Command, listener: Listener | None = None, activity: str = "") -> None:
        """Without a listener, a failure is shown at the top of the workspace."""

        def receive(event: events.Event) -> None:
            if isinstance(event, events.Done | events.Failed):
                self._ended(command)
            self._receive(event)
            if listener:
                listener(event)
            elif isinstance(event, events.Failed):
                self.failed.emit(event)

        if activity:
            self._receive(events.Progress(command, activity))
        self.client.send(command, self, receive)

    @property
    def stoppable(self) -> list[commands.Command]:
        """The long jobs, other than tuning, that are under way."""
        return [event.command for event in self.activities.values() if _is_long(event.command)]

    def stop_work(self) -> None:
        for command in self.stoppable:
            self.send(commands.Cancel(command))

    def plan_memory(self, seconds: float = 0) -> None:
        activity = "Searching for the best memory plan" if seconds else ""
        self.send(commands.PlanMemory(self.number, seconds), activity=activity)

    def refresh_memory(self) -> None:
        """Plans again if other schedules, with other scratch memory, have become the best."""
        if self.memory and self.is_open and self._schedules() != self._planned_for:
            self.plan_memory()

    def _schedules(self) -> dict[str, Schedule]:
        return self.figures.schedules if self.figures else {}

    def show_plan(self, plan: MemoryPlan) -> None:
        if self._schedules() != self._planned_for:
            self.plans, self._planned_for = {}, self._schedules()
        self.memory = self.plans[plan.planner] = plan
        if self.links and self.kernel and all(buffer.name != self.selection.buffer for buffer in plan.buffers):
            self.select(buffer=self.links.buffer_of(plan, self.kernel.outputs[0]))
        self.memory_changed.emit()

    def select(self, **changes: Any) -> None:
        self._select(replace(self.selection, **changes))

    def select_kernel(self, name: str | None, node: str | None = None, subject: Subject | None = None) -> None:
        kernel = self.links.kernels.get(name or "") if self.links else None
        if kernel is None or self.links is None:
            self._select(Selection(node, subject=subject))
            return
        same = self.kernel is not None and self.kernel.workload == kernel.workload
        buffer = self.links.buffer_of(self.memory, kernel.outputs[0])
        kept = self.selection if same else Selection()
        node = node or (name if name in kernel.nodes else next(iter(kernel.nodes), None))
        self._select(replace(kept, node=node, kernel=name, buffer=buffer, value=None, subject=subject))

    def select_node(self, name: str, subject: Subject | None = None) -> None:
        kernel = self.links.kernel_for(name) if self.links else None
        self.select_kernel(kernel.name if kernel else None, name, subject)

    def select_workload(self, digest: str) -> bool:
        """False if the model has no such workload."""
        figures = self.figures.workloads.get(digest) if self.figures else None
        if figures and self.selection.kernel not in figures.kernels:
            self.select_kernel(figures.kernels[0])
        return figures is not None

    def select_buffer(self, buffer: Buffer) -> None:
        if self.links and self.memory and (kernel := self.links.kernel_of(self.memory, buffer)):
            self.select_kernel(kernel.name)
        self.select(buffer=buffer.name)

    def _select(self, selection: Selection) -> None:
        if selection != self.selection:
            self.selection = selection
            self.selection_changed.emit()

    def _ended(self, command: commands.Command) -> None:
        self.activities.pop(id(command), None)
        self.activity_changed.emit()

    def _receive(self, event: events.Event) -> None:
        match event:
            case events.GraphLoaded(graph=graph) if graph is not self.graph:
                self.graph, self.kernels, self.links, self.figures, self.memory = graph, None, None, None, None
                for signal in (self.graph_changed, self.figures_changed, self.memory_changed):
                    signal.emit()
            case events.KernelsPlanned():
                self._planned(event)
            case events.MemoryPlanned(plan=plan):
                self.show_plan(plan)
            case events.Returned(entry=entry):
                if self.held and self.returned and not entry:  # A project saved meanwhile holds the earlier plan.
                    self.held = replace(self.held, since=0)
                self.returned = entry
                self.history_changed.emit()
            case events.Exported():
                self.history_changed.emit()
            case events.Progress():
                self.activities[id(event.command)] = event
                self.activity_changed.emit()
            case events.Notice(message=message):
                self.warned.emit(message)

    def _planned(self, event: events.KernelsPlanned) -> None:
        self.figures, earlier, self.target = event.figures, self.target, event.target
        if earlier != self.target:
            self.target_changed.emit()
        if isinstance(event.command, commands.Open):
            self.last_good, self.is_open = (event.command.source, event.command.machine), True
        if event.kernels is not self.kernels:
            self.kernels, self.links = event.kernels, Links(event.kernels)
            self.graph_changed.emit()
            if (node := self.selection.node) and self.links.kernel_for(node):
                self.select_node(node, self.selection.subject)
            elif self.kernel:
                self.select_kernel(self.kernel.name)
            if self.kernel is None and self.figures.workloads:
                self.select_kernel(max(self.figures.workloads.values(), key=lambda figures: figures.share).kernels[0])
        self.figures_changed.emit()


def _is_long(command: commands.Command) -> bool:
    if isinstance(command, commands.PlanMemory):
        return bool(command.seconds)
    long = (commands.RunSelfTest, commands.FindTradeoffs, commands.Check, commands.TakeProfile, commands.Quantize)
    return isinstance(command, long)


def _version(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
