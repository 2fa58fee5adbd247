"""The one selection that all views share, and how choosing one thing chooses what belongs to it."""

from dataclasses import dataclass

from tilewright.graph.kernels import Kernel, KernelGraph
from tilewright.memory.plan import Buffer, MemoryPlan
from tilewright.schedule.state import State
from tilewright_app.facts import Subject


@dataclass(frozen=True)
class Selection:
    node: str | None = None
    kernel: str | None = None
    stage: str | None = None
    loop: str | None = None
    buffer: str | None = None
    trial: int | None = None
    value: str | None = None
    """One of the model's inputs or outputs."""
    subject: Subject | None = None
    """What was picked in the file itself, of which the node is then only the nearest that is compiled."""


class Links:
    """Which kernel runs each node, and which writes each value."""

    def __init__(self, graph: KernelGraph) -> None:
        self.views = graph.views
        self.kernels = {kernel.name: kernel for kernel in graph.kernels}
        by_work = sorted(graph.kernels, key=lambda kernel: -kernel.workload.dag.flops)
        self.of_node = {node: kernel for kernel in reversed(by_work) for node in kernel.nodes}
        """Where several kernels share a node, the one that does most."""
        read = ((name, kernel) for kernel in reversed(graph.kernels) for name in kernel.inputs)
        self.of_value = {known: kernel for name, kernel in read for known in (name, self.stored(name))}
        self.of_value |= {name: kernel for kernel in graph.kernels for name in kernel.outputs}
        self._viewed: dict[str, str] = {}
        """For each node that no kernel runs, the value whose bytes its result is."""
        sources: dict[str, str] = {}
        for node in (node for node in graph.graph.nodes if node.name not in self.of_node and node.inputs):
            self._viewed[node.name] = sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])

    def kernel_for(self, node: str) -> Kernel | None:
        """The one that runs it. A node that only reshapes has none, and gets the one that writes or reads its bytes."""
        return self.of_value.get(self._viewed[node]) if node in self._viewed else self.of_node.get(node)

    def stored(self, value: str) -> str:
        while value in self.views:
            value = self.views[value]
        return value

    def values_of_stages(self, kernel: Kernel, state: State) -> dict[str, str]:
        """The model's value for each stage that is an input or an output of the kernel."""
        inputs = [
            name for name, tensor in zip(kernel.inputs, kernel.workload.dag.inputs, strict=True) if not tensor.constant
        ]
        pairs = [
            *zip(state.origin.inputs, inputs, strict=False),
            *zip(state.origin.outputs, kernel.outputs, strict=True),
        ]
        return {tensor.name: self.stored(value) for tensor, value in pairs}

    def buffer_of(self, plan: MemoryPlan | None, value: str | None) -> str | None:
        return next((buffer.name for buffer in plan.buffers if value in buffer.holds), None) if plan else None

    def kernel_of(self, plan: MemoryPlan, buffer: Buffer) -> Kernel | None:
        """The kernel that first needs the buffer."""
        users = [self.of_value[value] for value in buffer.holds if value in self.of_value]
        first = self.kernels.get(plan.steps[buffer.lower].name) if buffer.lower < len(plan.steps) else None
        return first if first in users or not users else users[0]
