"""A quantised graph on integers alone, for small cores.

quantize(relu(dequantize(a) + dequantize(b)))   ->   clip(a * 701_213 + b * 388_407 + 5_767_168 >> 20, -128, 127)

It reads expressions, and never an operator's name. Floats that only lie between integers vanish: each node that makes
integers of them takes over their arithmetic, and a node that sums or compares them does so on integers.
A node for which that cannot be done well enough stays as it was, with the nodes that make its floats.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from tilewright.errors import UserError
from tilewright.graph.integers.expressions import has_floats
from tilewright.graph.integers.floats import FLOAT_CAUSE, float_causes, floats_text, uses_floats
from tilewright.graph.integers.known import NeedsFloats, Table
from tilewright.graph.integers.ranges import Ranges
from tilewright.graph.integers.stages import Stages, as_real, with_softmax_bounded
from tilewright.graph.model import Graph, Node, Value, free_name
from tilewright.graph.pruning import dag_of, pruned
from tilewright.tensor import Dag, Expr, Op, Opcode, Tensor, is_constant, te, walk

__all__ = ["ROUNDED", "float_causes", "floats_text", "with_integers_alone"]

ROUNDED = "arithmetic"
"""The attribute of a node that now rounds in fixed point."""
_FIXED = "fixed point"
_MOST_STAGES = 48


def with_integers_alone(graph: Graph) -> Graph:
    """The graph itself, if no node makes integers of floats."""
    wanted, causes = _between_integers(graph), dict[str, str]()
    while wanted:
        conversion = _Conversion(graph, wanted, causes)
        result = conversion.graph()
        # A sum whose floats are needed after all must not run twice.
        twice = conversion.summed & {node.name for node in result.nodes if node.dag.outputs[0].dtype.is_float}
        if not twice:
            graph = result if conversion.has_changed else graph
            break
        wanted -= twice
    nodes = (
        replace(x, attributes={**x.attributes, FLOAT_CAUSE: causes[x.name]}) if x.name in causes else x
        for x in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes)) if causes else graph


def _between_integers(graph: Graph) -> set[str]:
    """The nodes that make integers of floats, and those that make such floats."""
    wanted, needed = set[str](), set[str]()
    for node in reversed(graph.nodes):
        floats = [name for name in node.outputs if graph.values[name].dtype.is_float]
        if needed.intersection(floats) or (not floats and uses_floats(node)):
            wanted.add(node.name)
            needed.update(node.inputs)
    return wanted


def _with_sums_rounded(graph: Graph, new: Collection[str]) -> Graph:
    """Each new sum takes in the node that alone rounds it, as in a TFLite file, so that no fusion can part them."""
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    sums = {node.outputs[0]: node for node in graph.nodes if node.outputs[0] in new and readers[node.outputs[0]] == 1}

    def merged(node: Node) -> Node:
        first, *others = [name for name in node.inputs if graph.values[name].data is None] or [""]
        own, (stage, *later) = sums.get(first), node.dag.stages
        if not own or others or later or own.guard != node.guard or stage.shape != graph.values[first].shape:
            return node
        given = dict(zip((*node.inputs, *own.inputs), (*node.dag.inputs, *own.dag.inputs), strict=True))
        given[first] = own.dag.outputs[0]
        dag = dag_of(node.dag.called_on([given[name] for name in node.inputs]))
        inputs, attributes = tuple(x.name for x in dag.inputs), {**own.attributes, ROUNDED: _FIXED}
        return replace(own, inputs=inputs, outputs=node.outputs, dag=dag, attributes=attributes, margins=node.margins)

    return replace(graph, nodes=tuple(merged(node) if ROUNDED in node.attributes else node for node in graph.nodes))


class _Conversion:
    def __init__(self, graph: Graph, wanted: Collection[str], causes: dict[str, str]) -> None:
        """It adds the nodes that it had to leave to `causes`."""
        self._graph, self._values, self._ranges = graph, dict(graph.values), Ranges()
        self._placeholders: dict[str, Tensor] = {}
        self._reals: dict[str, tuple[Tensor, Node]] = {}
        """Each float value that is an expression of integers, and the node that the graph has for it."""
        self._nodes: list[Node] = []
        self.summed: set[str] = set()
        self.has_changed = False
        for node in graph.nodes:
            if node.name in wanted and all(self._is_at_hand(name, node) for name in node.inputs):
                try:
                    node, self.has_changed = self._converted(node), True
                except NeedsFloats as cause:
                    causes[node.name] = str(cause)
                except UserError:  # such as an index that fails its check for some value in a table
                    causes[node.name] = "its constants cannot be worked out for every input"
            elif not uses_floats(node) and any(x.dtype.is_integer and x.dtype.bytes > 2 for x in node.dag.outputs):
                stages = node.dag.called_on([self._placeholder(name) for name in node.inputs])
                self._ranges.stages.update(zip(map(self._placeholder, node.outputs), stages, strict=True))
            self._nodes.append(node)

    def graph(self) -> Graph:
        graph = pruned(replace(self._graph, values=self._values, nodes=tuple(self._nodes)))
        return pruned(_with_sums_rounded(graph, self._values.keys() - self._graph.values.keys()))

    def _is_at_hand(self, name: str, reader: Node) -> bool:
        value = self._values[name]
        if name in self._reals:
            return self._reals[name][1].guard in (None, reader.guard)
        return not value.dtype.is_float or value.data is not None

    def _placeholder(self, name: str) -> Tensor:
        if name not in self._placeholders:
            value = self._values[name]
            known = None if value.data is None else Table.of(value.data, name)
            self._placeholders[name] = known or te.placeholder(value.shape, value.dtype, name)
        return self._placeholders[name]

    def _converted(self, node: Node) -> Node:
        """One that makes floats is given back as it is, for the case that they are needed."""
        reals = [self._reals[name] for name in node.inputs if name in self._reals]
        margins = tuple(dict.fromkeys(margin for own in (node, *(x for _, x in reals)) for margin in own.margins))
        operations = (x for stage in node.dag.stages for x in walk(stage.expressions()) if isinstance(x, Op))
        quantizes = any(x.code is Opcode.ROUND for x in operations) and node.dag.outputs[0].dtype.bytes <= 2
        stages, dag = Stages(self._ranges, may_round=quantizes), with_softmax_bounded(node.dag)
        inputs = (self._reals[name][0] if name in self._reals else self._placeholder(name) for name in node.inputs)
        given = dict(zip(dag.inputs, inputs, strict=True))
        results = dag.rebuilt(lambda old, new: given.get(old) or stages.converted(new)).outputs
        # A node that takes over an Add is shown as one.
        taken = (own.op_type for _, own in reals if own.name not in self.summed and self._reals.keys() & {*own.inputs})
        is_map = all(isinstance(stage.body, Expr) or is_constant(stage) for stage in dag.stages)
        whole = replace(node, margins=margins, op_type=next(taken, node.op_type) if is_map else node.op_type)
        if len(dag_of(results).stages) > _MOST_STAGES:
            raise NeedsFloats("it comes after too many nodes that are not quantised")
        if not any(tensor.dtype.is_float for tensor in results):
            marked = {**node.attributes, ROUNDED: _FIXED} if quantizes else node.attributes
            return self._node(replace(whole, attributes=marked), results)
        if is_map:
            self._reals.update(
                {name: (x, whole) for name, x in zip(node.outputs, results, strict=True) if x.dtype.is_float}
            )
            return node
        if len(results) > 1 or not (x := stages.linear_of(results[0])).terms:
            raise NeedsFloats("it makes several results of one sum")
        integers = stages.integers_of(results[0], x.terms[0].whole)
        name = self._add(Value(f"{node.outputs[0]}:integers", integers.shape, integers.dtype))
        self._nodes.append(self._node(replace(whole, outputs=(name,)), (integers,)))
        self._ranges.stated[self._placeholder(name)] = x.terms[0].whole
        self._ranges.stages[self._placeholder(name)] = integers
        self._reals[node.outputs[0]] = as_real(results[0], self._placeholder(name), x), whole
        self.summed.add(node.name)
        return node

    def _node(self, node: Node, results: tuple[Tensor, ...]) -> Node:
        dag = dag_of(results)
        if any(has_floats(stage.expressions()) for stage in dag.stages if not is_constant(stage)):
            raise NeedsFloats("it needs a float to find its data")
        names = [
            self._add(Value(f"{node.name}:table", x.shape, x.dtype, x.data))
            if isinstance(x, Table) and not x.name
            else x.name
            for x in dag.inputs
        ]
        plain = [
            te.placeholder(x.shape, x.dtype, name, constant=x.constant)
            for x, name in zip(dag.inputs, names, strict=True)
        ]
        return replace(node, inputs=tuple(names), dag=Dag(tuple(plain), dag.called_on(plain)))

    def _add(self, value: Value) -> str:
        name = free_name(value.name, self._values)
        self._values[name] = replace(value, name=name)
        return name
