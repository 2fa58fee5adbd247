"""What became of each of a file's nodes: the kernels that compute it, or why none does."""

from collections import defaultdict
from typing import Literal, NamedTuple

from tilewright.graph import Graph, Kernel, KernelGraph, Node
from tilewright.importers.description import Description

Kind = Literal["computed", "view", "constant", "absorbed", "unused"]
_OF_SHAPES = ("Shape", "Size", "SHAPE", "RANK")


class Fate(NamedTuple):
    kind: Kind
    nodes: tuple[Node, ...] = ()
    """What the graph has of it."""
    kernels: tuple[Kernel, ...] = ()
    """Those that compute it, the largest first."""


class Fates:
    """Without `kernels`, every node that the graph has counts as computed."""

    def __init__(self, description: Description, graph: Graph, kernels: KernelGraph | None) -> None:
        self.description, self.graph, self.kernels = description, graph, kernels
        self.origins: dict[str, int] = {}
        """The file's node for each of the graph's."""
        self._made: dict[int, list[Node]] = defaultdict(list)
        self._running: dict[str, list[Kernel]] = defaultdict(list)
        for node in graph.nodes:
            named = description.producers.get(description.named.get(node.outputs[0], -1))
            origin = named if node.origin is None else node.origin
            if origin is not None and origin < len(description.nodes):
                self.origins[node.name] = origin
                self._made[origin].append(node)
        for kernel in kernels.kernels if kernels else ():
            for name in kernel.nodes:
                self._running[name].append(kernel)
        self.kernel_names: dict[int, set[str]] = defaultdict(set)
        """Those that compute each node of the main graph."""
        for name, origin in self.origins.items():
            self.kernel_names[description.outermost(origin)].update(x.name for x in self._running.get(name, ()))
        self._needed, self._constant = self._needed_nodes(), self._constant_nodes()

    def of(self, number: int) -> Fate:
        nodes = tuple(node for inner in self.description.within(number) for node in self._made.get(inner, ()))
        kernels = dict.fromkeys(kernel for node in nodes for kernel in self._running.get(node.name, ()))
        if kernels or (nodes and self.kernels is None):
            return Fate("computed", nodes, tuple(sorted(kernels, key=lambda kernel: -kernel.workload.dag.flops)))
        if nodes:
            return Fate("view", nodes)
        if self.description.outermost(number) not in self._needed:
            return Fate("unused")
        return Fate("constant" if number in self._constant else "absorbed")

    def nearest(self, number: int) -> Node | None:
        """What the graph has of the node, or else of the first that takes its result, or of the one before it."""
        description = self.description
        for is_forward in (True, False):
            reached, known = [number], {number}
            for current in reached:
                fate = self.of(current)
                if fate.kernels:
                    return next(node for node in fate.nodes if node.name in fate.kernels[0].nodes)
                if fate.nodes:
                    return fate.nodes[0]
                if fate.kind == "unused":
                    continue
                node = description.nodes[current]
                after = (n for tensor in node.writes for n in description.consumers.get(tensor, ()))
                before = (description.producers[tensor] for tensor in node.reads if tensor in description.producers)
                new = [n for n in (after if is_forward else before) if n not in known]
                known.update(new)
                reached += new
        return None

    def _needed_nodes(self) -> set[int]:
        """The nodes between the graph's ends, which a cut may have moved, and those that assign to variables."""
        description = self.description
        ends = (description.named.get(name, -1) for name in self.graph.outputs)
        starts = {description.named.get(name) for name in self.graph.inputs}
        pending = [description.producers[tensor] for tensor in ends if tensor in description.producers]
        pending += [
            *map(description.outermost, self._made),
            *(n for n in description.main if not description.nodes[n].writes),
        ]
        needed = set[int]()
        while pending:
            if (number := pending.pop()) not in needed:
                needed.add(number)
                sources = (tensor for tensor in description.sources(number) if tensor not in starts)
                pending += [description.producers[tensor] for tensor in sources if tensor in description.producers]
        return needed

    def _constant_nodes(self) -> set[int]:
        """The nodes that need only constants and shapes."""
        description, found = self.description, set[int]()
        known = {number for number, tensor in enumerate(description.tensors) if tensor.storage}
        for number, node in enumerate(description.nodes):
            has_value = bool(node.reads) or (bool(node.writes) and known.issuperset(node.writes))
            if (has_value and not node.bodies and known.issuperset(node.reads)) or node.op_type in _OF_SHAPES:
                found.add(number)
                known.update(node.writes)
        return found
