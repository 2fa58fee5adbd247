"""Which axes of a graph's stages run over the same channels, so that a channel can only leave all of them at once."""

from collections import defaultdict
from typing import NamedTuple

from tilewright.graph.channels.constants import Constants
from tilewright.graph.model import Graph, Node
from tilewright.graph.operators.packed import has_packed_product
from tilewright.tensor import Axis, Dag, Expr, Load, Op, Opcode, Reduce, Tensor, as_expr, rewrite, te, walk
from tilewright.tensor.dag import plain_axis


class Place(NamedTuple):
    stage: Tensor
    axis: Axis

    @property
    def is_summed(self) -> bool:
        return self.axis in self.stage.reduce_axes


class Stages:
    """All of a graph's stages. Each node has its own, and all read a value through one placeholder."""

    def __init__(self, graph: Graph) -> None:
        self.holders = {
            name: te.placeholder(value.shape, value.dtype, name, constant=value.data is not None)
            for name, value in graph.values.items()
        }
        self.constants = Constants({self.holders[n]: x.data for n, x in graph.values.items() if x.data is not None})
        self.dags: dict[Node, Dag] = {}
        self.nodes: dict[Tensor, Node] = {}
        """Of each stage that depends on data, in an order in which they can run."""
        self.reads: dict[Tensor, list[tuple[Tensor, Load]]] = defaultdict(list)
        self._makers: dict[Tensor, Tensor] = {}
        self._whole: set[Tensor] = set()
        for node in graph.nodes:
            self._add(node)
        leaving = (*graph.results, *(x.updated for x in graph.states), *(x for n in graph.nodes for x in n.controls))
        self.leaving = {self.source(self.holders[name]) for name in leaving}
        """They keep all their own channels, but may sum over fewer."""

    def _add(self, node: Node) -> None:
        inputs = [self.holders[name] for name in node.inputs]
        dag = self.dags[node] = Dag(tuple(inputs), node.dag.called_on(inputs))
        self._makers.update(zip(map(self.holders.__getitem__, node.outputs), dag.outputs, strict=True))
        for stage in (stage for stage in dag.stages if not self.constants.has(stage)):
            if stage in self.nodes or not is_plain(node):
                self._whole.add(stage)
            self.nodes[stage] = node
            for load in stage.loads():
                self.reads[self.source(load.tensor)].append((stage, load))

    def source(self, tensor: Tensor) -> Tensor:
        """The stage that a placeholder stands for. Any other tensor is its own."""
        return self._makers.get(tensor, tensor)

    def tied_to(self, start: Place) -> list[Place] | None:
        """None if the channels leave the model, or if any stage tells one from another by more than its constants."""
        found, seen = [start], {start}
        for stage, axis in found:
            if stage not in self.nodes or stage in self._whole or axis.size is not None or not _is_index(axis, stage):
                return None
            if stage in self.leaving and axis in stage.axes:
                return None
            near: list[Place] = []
            for load in (load for load in stage.loads() if not self.constants.has(load.tensor)):
                source = self.source(load.tensor)
                if (places := dimensions_along(load, axis)) and not source.is_computed:
                    return None
                near += [Place(source, source.axes[d]) for d in places]
            for reader, load in self.reads[stage] if axis in stage.axes else ():
                if (own := plain_axis(load.indices[stage.axes.index(axis)])) is None:
                    return None
                near.append(Place(reader, own))
            if any(place.axis.extent != axis.extent for place in near):
                return None
            found += [place for place in dict.fromkeys(near) if place not in seen]
            seen.update(near)
        made = [place.stage for place in found if not place.is_summed]
        return found if len(set(made)) == len(made) else None


def dimensions_along(load: Load, axis: Axis) -> list[int]:
    return [d for d, index in enumerate(load.indices) if plain_axis(index) is axis]


def is_plain(node: Node) -> bool:
    """Whether it always runs, cannot fail, and is made of maps and reductions of one value."""
    stages = node.dag.stages
    if node.guard or not all(isinstance(x.body, Expr | Reduce) and len(x.dtypes) == 1 and x.size for x in stages):
        return False
    checks = (isinstance(x, Op) and x.code is Opcode.CHECKED for stage in stages for x in walk(stage.expressions()))
    return not any(checks) and not has_packed_product(node.dag)


def _is_index(axis: Axis, stage: Tensor) -> bool:
    """Whether the stage uses the axis only as the whole index of dimensions that are as long."""

    def without(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        own = [d for d in dimensions_along(node, axis) if node.tensor.shape[d] == axis.extent]
        return node.with_children(tuple(as_expr(0) if d in own else x for d, x in enumerate(node.indices)))

    return all(node is not axis for node in walk(rewrite(stage.expressions(), without)))
