"""Looking up, in a table of 256, each byte that a costly formula makes of one other byte.

    quantize(dequantize(x) * dequantize(quantize(sigmoid(dequantize(x)))))   ->   table[x]

It reads expressions, and never an operator's name. The table holds what the nodes would have given.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tilewright.graph.model import Graph, Node, Value, free_name
from tilewright.graph.operators.elementwise import elementwise
from tilewright.graph.pruning import pruned
from tilewright.tensor import (
    TRANSCENDENTALS,
    Axis,
    Const,
    Dag,
    DType,
    Expr,
    Load,
    Op,
    Opcode,
    Tensor,
    rewrite,
    te,
    walk,
)
from tilewright.tensor.evaluate import evaluate

_BYTES = (DType.INT8, DType.UINT8)
_EVERY = np.arange(256, dtype=np.uint8)


@dataclass(frozen=True, eq=False)
class _Curve:
    """A value whose elements each follow from the same element of the bytes `source`."""

    source: str
    guard: str | None
    every: Tensor
    """A placeholder for the 256 values of those."""
    results: Tensor


def with_lookups(graph: Graph) -> Graph:
    if not any(value.dtype in _BYTES and value.data is None for value in graph.values.values()):
        return graph
    values, curves, nodes = dict(graph.values), dict[str, _Curve](), list[Node]()
    for node in graph.nodes:
        for name in (
            x for x in node.inputs if x not in curves and values[x].dtype in _BYTES and values[x].data is None
        ):
            every = te.placeholder(_EVERY.shape, values[name].dtype)
            curves[name] = _Curve(name, node.guard, every, every)
        if curve := _curve_of(node, curves):
            curves[node.outputs[0]] = curve
        is_wanted = curve and curve.results.dtype in _BYTES and _is_costly(curve)
        nodes.append(_looking_up(node, curve, values) if curve and is_wanted else node)
    return graph if len(values) == len(graph.values) else pruned(replace(graph, values=values, nodes=tuple(nodes)))


def _curve_of(node: Node, curves: Mapping[str, _Curve]) -> _Curve | None:
    given, result = [curves[name] for name in node.inputs if name in curves], node.dag.outputs[0]
    if not given or len(given) < len(node.inputs) or len(node.outputs) > 1 or node.margins:
        return None
    if (
        any((x.source, x.guard) != (given[0].source, node.guard) for x in given)
        or result.shape != node.dag.inputs[0].shape
    ):
        return None
    made = {tensor: curve.results for tensor, curve in zip(node.dag.inputs, given, strict=True)}
    for stage in node.dag.stages:
        if not _is_pointwise(stage):
            return None
        made[stage] = _over_every(stage, made)
    return replace(given[0], results=made[result])


def _is_pointwise(stage: Tensor) -> bool:
    """Whether each element follows from constant scalars and the same element of each source."""

    def without_loads(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        same = node.tensor.shape == stage.shape and all(
            index is axis or (axis.extent == 1 and isinstance(index, Const))
            for index, axis in zip(node.indices, stage.axes, strict=True)
        )
        is_number = not node.tensor.rank and _reads_nothing(node.tensor)
        return Const(0, node.dtype) if same or is_number else node

    if not isinstance(stage.body, Expr):
        return False
    nodes = walk(rewrite([stage.body], without_loads))
    return all(isinstance(x, Const) or (isinstance(x, Op) and x.code is not Opcode.CHECKED) for x in nodes)


def _reads_nothing(tensor: Tensor) -> bool:
    return tensor.is_computed and all(_reads_nothing(load.tensor) for load in tensor.loads())


def _over_every(stage: Tensor, made: Mapping[Tensor, Tensor]) -> Tensor:
    def value(byte: Axis) -> Expr:
        return rewrite(stage.expressions(), lambda x: made[x.tensor][byte] if isinstance(x, Load) else x)[0]

    return te.compute(_EVERY.shape, value)


def _is_costly(curve: _Curve) -> bool:
    stages = Dag((curve.every,), (curve.results,)).stages
    return any(isinstance(x, Op) and x.code in TRANSCENDENTALS for stage in stages for x in walk(stage.expressions()))


def _looking_up(node: Node, curve: _Curve, values: dict[str, Value]) -> Node:
    """Adds its table to the values."""
    source, name = values[curve.source], free_name(f"{node.outputs[0]}:table", values)
    (data,) = evaluate(Dag((curve.every,), (curve.results,)), [_EVERY.view(source.dtype.numpy)])
    values[name] = Value(name, data.shape, DType.of(data), data)
    x = te.placeholder(source.shape, source.dtype, source.name)
    table = te.placeholder(data.shape, DType.of(data), name, constant=True)
    result = elementwise(lambda byte: table[te.checked(byte.bitcast(DType.UINT8), 256)], x, name="lookup")
    return replace(node, inputs=(source.name, name), dag=Dag((x, table), (result,)))
