"""Joining narrow layers that read the same tensor, as a detector's heads do, so that together they fill vectors.

a[p, k] = sum(x[p, c] * v[k, c]) + s[k], k < 1            both[p, k] = sum(x[p, c] * vw[k, c]), k < 5
b[p, k] = sum(x[p, c] * w[k, c]) + t[k], k < 4     ->     a[p, k] = both[p, k] + s[k]
                                                          b[p, k] = both[p, k + 1] + t[k]

Every node and every value between nodes keeps its name.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilewright.graph.model import Graph, Node, Value
from tilewright.graph.operators.movement import take_along
from tilewright.graph.pruning import dag_of, pruned
from tilewright.tensor import Array, Axis, Dag, DType, Expr, Load, Tensor, Workload, axes_in, rewrite, te
from tilewright.tensor.contraction import Contraction, products

_MOST_VECTORS = 2
"""A wider layer fills its tiles by itself."""
_LEAST_ROWS = 64
"""With fewer, the further kernel costs what the lanes save."""


class _Layer(NamedTuple):
    node: Node
    product: Contraction
    column: Axis
    weights: Array

    @property
    def source(self) -> str:
        return self.node.inputs[self.node.dag.inputs.index(self.product.data.tensor)]

    @property
    def filters(self) -> int:
        """The dimension of the weights that the column picks."""
        return self.product.weights.indices.index(self.column)

    def widened(self, count: int) -> Dag:
        """Its sum alone, with so many columns."""
        stage, old, column = self.product.stage, self.product.weights.tensor, Axis(self.column.name, count)
        shape = [count if d == self.filters else extent for d, extent in enumerate(old.shape)]
        new = te.placeholder(shape, old.dtype, old.name, constant=True)

        def rule(node: Expr) -> Expr:
            is_weight = isinstance(node, Load) and node.tensor is old
            return new.load(node.children()) if is_weight else column if node is self.column else node

        axes = tuple(column if axis is self.column else axis for axis in stage.axes)
        stage = stage.with_expressions(rewrite(stage.expressions(), rule))
        return Dag((self.product.data.tensor, new), (replace(stage, axes=axes, shape=tuple(x.length for x in axes)),))


def with_siblings_joined(graph: Graph, lanes: int) -> Graph:
    """The graph itself, unless that saves vectors of so many lanes."""
    families: dict[tuple[str, Workload], list[_Layer]] = {}
    for node in graph.nodes:
        if (layer := _layer_of(graph, node)) and layer.column.extent < _MOST_VECTORS * lanes:
            families.setdefault((layer.source, Workload.of(layer.widened(lanes))), []).append(layer)
    values, changed = dict(graph.values), dict[Node, Sequence[Node]]()
    for family in families.values():
        counts = [layer.column.extent for layer in family]
        if -(-sum(counts) // lanes) < sum(-(-count // lanes) for count in counts):
            changed |= _joined(family, values)
    nodes = tuple(new for node in graph.nodes for new in changed.get(node, [node]))
    return pruned(replace(graph, values=values, nodes=nodes)) if changed else graph


def _layer_of(graph: Graph, node: Node) -> _Layer | None:
    """If it always runs, and multiplies each row of an input by a matrix of float32 weights."""
    found = products(node.dag)
    if len(found) != 1 or node.guard or node.symbols or not (product := found[0]).is_ordinary:
        return None
    data, weights = product.data, product.weights
    held = dict(zip(node.dag.inputs, (graph.values[name].data for name in node.inputs), strict=True))
    array, slides = held.get(weights.tensor), any(window.tap.extent > 1 for window in product.windows)
    if array is None or data.tensor not in held or slides or {data.dtype, weights.dtype} != {DType.FLOAT32}:
        return None
    match [axis for axis in product.stage.axes if axis in axes_in(weights)]:
        case [column] if column not in axes_in(data) and product.stage.size >= _LEAST_ROWS * column.extent:
            picking = [(x, n) for x, n in zip(weights.indices, array.shape, strict=True) if column in axes_in(x)]
            is_plain = len(picking) == 1 and picking[0][0] is column and picking[0][1] == column.extent
            return _Layer(node, product, column, array) if is_plain else None
    return None


def _joined(family: Sequence[_Layer], values: dict[str, Value]) -> dict[Node, Sequence[Node]]:
    """The nodes that take the place of each. Adds their values."""
    first, data = family[0], np.concatenate([layer.weights for layer in family], family[0].filters)
    dag, name = first.widened(data.shape[first.filters]), "+".join(layer.node.name for layer in family)
    while f"{name}/sums" in values or f"{name}/weights" in values:
        name += "'"
    weights, sums = Value(f"{name}/weights", data.shape, DType.FLOAT32, data), dag.outputs[0]
    values |= {x.name: x for x in (weights, Value(f"{name}/sums", sums.shape, sums.dtype))}
    shared = replace(first.node, name=name, inputs=(first.source, weights.name), outputs=(f"{name}/sums",), dag=dag)
    ends = accumulate(layer.column.extent for layer in family)
    own = {x.node: [_reading(x, values[shared.outputs[0]], end)] for x, end in zip(family, ends, strict=True)}
    return {**own, first.node: [shared, *own[first.node]]}


def _reading(layer: _Layer, sums: Value, end: int) -> Node:
    """The node, with those columns of `sums` that come before `end` in place of its own sum."""
    node, stage = layer.node, layer.product.stage
    columns = range(end - layer.column.extent, end)
    own = take_along(te.placeholder(sums.shape, sums.dtype, sums.name), stage.axes.index(layer.column), columns)
    names = dict(zip(node.dag.inputs, node.inputs, strict=True))

    def change(original: Tensor, updated: Tensor) -> Tensor:
        return own if original is stage else replace(updated, name=names[original]) if original in names else updated

    dag = dag_of(node.dag.rebuilt(change).outputs)
    return replace(node, inputs=tuple(tensor.name for tensor in dag.inputs), dag=dag)
