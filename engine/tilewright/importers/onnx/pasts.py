"""Finding a decoder's past and present tensors, by what the file's nodes do with them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, ValueInfoProto

_APPENDING = {
    ("com.microsoft", "GroupQueryAttention"): {3: 1, 4: 2},
    ("com.microsoft", "MultiHeadAttention"): {6: 1, 7: 2},
    ("", "Attention"): {4: 1, 5: 2},
}
"""The output that each past input becomes. Its positions lie along `POSITIONS`."""
POSITIONS = 2


@dataclass(frozen=True)
class Past:
    present: str
    """The output that holds it after a call."""
    axis: int


@dataclass(frozen=True)
class Pasts:
    """By the inputs' names."""

    growing: dict[str, Past]
    steady: dict[str, Past]
    """Those of an encoder's keys and values, which a merged decoder computes where it has no past."""
    switch: NodeProto | None
    """The `If` with which a merged decoder chooses between its graphs with and without a past."""

    @property
    def presents(self) -> set[str]:
        return {past.present for past in (*self.growing.values(), *self.steady.values())}


def find_pasts(graph: GraphProto) -> Pasts:
    stored = {tensor.name for tensor in graph.initializer}
    inputs = {item.name: item for item in graph.input if item.name not in stored}
    outputs = [item.name for item in graph.output]
    switches = (node for node in graph.node if node.op_type == "If" and node.input[:1] and node.input[0] in inputs)
    switch = next((node for node in switches if branch_of(node, "then")), None)
    flow = _Flow(graph, switch)
    growing = {name: past for name, item in inputs.items() if (past := flow.past_of(item, outputs))}
    # With a past, the branch gives an empty constant for each of these, so only their names pair them.
    endings = {name.partition(".")[2]: name for name in outputs if switch and "." in name and name in switch.output}
    others = (name for name, item in inputs.items() if name not in growing and _rank(item) > POSITIONS + 1)
    steady = {name: Past(endings[end], POSITIONS) for name in others if (end := name.partition(".")[2]) in endings}
    return Pasts(growing, steady if growing else {}, switch)


def branch_of(node: NodeProto, side: str) -> GraphProto | None:
    return next((item.g for item in node.attribute if item.name == f"{side}_branch"), None)


class _Flow:
    def __init__(self, graph: GraphProto, switch: NodeProto | None) -> None:
        branch = branch_of(switch, "then") if switch else None
        self._readers = defaultdict[str, list[NodeProto]](list)
        self._copies = defaultdict[str, list[str]](list)
        if switch and branch:
            for inner, outer in zip(branch.output, switch.output, strict=False):
                self._copies[inner.name].append(outer)
        nodes = [*graph.node, *(branch.node if branch else ())]
        tensors = [(x.name, x) for x in (*graph.initializer, *(branch.initializer if branch else ()))]
        tensors += [(name, x.t) for n in nodes if n.op_type == "Constant" for x in n.attribute for name in n.output]
        empty = {name for name, tensor in tensors if 0 in tensor.dims}
        for node in nodes:
            sources = [name for name in node.input if name not in empty]
            if node.op_type in ("Identity", "Cast", "Concat") and len(sources) == 1:
                self._copies[sources[0]] += node.output
            else:
                for name in node.input:
                    self._readers[name].append(node)

    def _same(self, name: str) -> list[str]:
        """It, and all that are copies of it."""
        found = [name]
        for each in found:
            found += [copy for copy in self._copies[each] if copy not in found]
        return found

    def past_of(self, item: ValueInfoProto, outputs: Sequence[str]) -> Past | None:
        for joined, axis in (found for name in self._same(item.name) for found in self._joins(name, item)):
            for present in filter(outputs.__contains__, self._same(joined)):
                return Past(present, axis)
        return None

    def _joins(self, name: str, item: ValueInfoProto) -> Iterator[tuple[str, int]]:
        dimensions = item.type.tensor_type.shape.dim
        for node in self._readers[name]:
            place, own = list(node.input).index(name), _APPENDING.get((node.domain, node.op_type), {})
            if own.get(place, len(node.output)) < len(node.output) and _rank(item) > POSITIONS:
                yield node.output[own[place]], POSITIONS
            elif node.op_type == "Concat" and node.output and len(node.input) == 2 and place == 0:
                axis = next((x.i for x in node.attribute if x.name == "axis"), 0)
                if -_rank(item) <= axis < _rank(item) and dimensions[axis].dim_value <= 0:
                    yield node.output[0], axis % _rank(item)


def _rank(item: ValueInfoProto) -> int:
    return len(item.type.tensor_type.shape.dim)
