"""An ONNX graph in the form that the quantiser rewrites: a list of nodes, and constants as arrays."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from tilewright.importers.onnx.structure import every_node, needed_nodes, reads, subgraphs
from tilewright.tensor import Array

_LONGEST_NAME = 48
"""Converters join names into hundreds of letters, and a dozen of those a layer outweigh a small model's weights."""


@dataclass(frozen=True, eq=False)
class Network:
    """Its nodes are never changed in place."""

    header: ModelProto
    """All of a model but the graph."""
    nodes: Sequence[NodeProto]
    constants: Mapping[str, Array]
    inputs: Mapping[str, ValueInfoProto]
    outputs: Mapping[str, ValueInfoProto]

    @staticmethod
    def of(model: ModelProto) -> "Network":
        """It keeps no part of the model, each of which would keep the whole alive."""
        graph = model.graph
        header = ModelProto(**{field.name: value for field, value in model.ListFields() if field.name != "graph"})
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        inputs = {x.name: copied(x) for x in graph.input if x.name not in constants}
        outputs = {x.name: copied(x) for x in graph.output}
        return Network(header, list(map(copied, needed_nodes(graph.node, outputs))), constants, inputs, outputs)

    @cached_property
    def producers(self) -> Mapping[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def readers(self) -> Mapping[str, Sequence[NodeProto]]:
        """The nodes that need a tensor's values, and not only its shape."""
        found = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(reads(node)) if node.op_type not in ("Shape", "Size") else ():
                found[name].append(node)
        return found

    def sole_reader(self, name: str) -> NodeProto | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all whose values depend on theirs."""
        found = set(names)
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
                found.update(filter(None, node.output))
        return found

    def part(self, outputs: Iterable[str], given: Mapping[str, Array] | None = None) -> "Network":
        """What computes the outputs, from the inputs and from tensors like the given ones."""
        wanted = {name: self.outputs.get(name) or helper.make_empty_tensor_value_info(name) for name in outputs}
        known = dict(given or {})
        while True:
            nodes = needed_nodes(self.nodes, wanted, known)
            if not (made := known.keys() & {name for node in nodes for name in node.output}):
                break
            known = {name: array for name, array in known.items() if name not in made}
        used = {*wanted, *(name for node in nodes for name in reads(node))}
        inputs = {name: _like(name, array) for name, array in known.items()} | dict(self.inputs)
        return replace(self, nodes=nodes, inputs={k: v for k, v in inputs.items() if k in used}, outputs=wanted)

    def renamed(self, names: Mapping[str, str]) -> "Network":
        """Only the nodes change."""
        return replace(self, nodes=[renamed(node, names, names) for node in self.nodes])

    def proto(self) -> ModelProto:
        model, nodes = copied(self.header), needed_nodes(self.nodes, self.outputs, self.inputs)
        graph = model.graph
        graph.name = graph.name or "main"
        graph.node.extend(nodes)
        graph.input.extend(self.inputs.values())
        graph.output.extend(self.outputs.values())
        for name in dict.fromkeys([*(name for node in nodes for name in reads(node)), *self.outputs]):
            if name in self.constants:
                graph.initializer.add().CopyFrom(numpy_helper.from_array(self.constants[name], name))
        return model  # type: ignore[no-any-return]


class Names:
    """Makes names that nothing in a network has."""

    def __init__(self, network: Network) -> None:
        nodes = [*network.nodes, *(x for node in network.nodes for g in subgraphs(node) for x in every_node(g))]
        self._taken = {*network.constants, *network.inputs}
        self._taken.update(name for node in nodes for name in (node.name, *node.input, *node.output))

    def __call__(self, wish: str) -> str:
        wish = wish[-_LONGEST_NAME:]
        name = next(x for n in count() if (x := f"{wish}_{n}" if n else wish) not in self._taken)
        self._taken.add(name)
        return name

    def node(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
        return helper.make_node(op_type, inputs, [output], self(f"{output}_{op_type}"), **attributes)


def copied(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def rewired(node: NodeProto, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None) -> NodeProto:
    copy: NodeProto = copied(node)
    copy.input[:], copy.output[:] = node.input if inputs is None else inputs, outputs or node.output
    return copy


def renamed(node: NodeProto, read: Mapping[str, str], written: Mapping[str, str] | None = None) -> NodeProto:
    """What its subgraphs read changes too."""
    copy = rewired(node, [read.get(x, x) for x in node.input], [(written or {}).get(x, x) for x in node.output])
    for graph in subgraphs(copy):
        _rename_within(graph, read)
    return copy


def _rename_within(graph: GraphProto, names: Mapping[str, str]) -> None:
    own = {item.name for item in (*graph.input, *graph.initializer)} | {x for node in graph.node for x in node.output}
    outer = {old: new for old, new in names.items() if old not in own}
    for node in graph.node:
        node.CopyFrom(renamed(node, outer))
    for item in graph.output:
        item.name = outer.get(item.name, item.name)


def _like(name: str, array: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
