"""A decoder's float32 weights in 16 bits, where that changes none of them.

A token takes as long as reading the weights does. Most decoders were trained in float16 or bfloat16, and only their
export made them twice as wide.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.model import Graph, Node, Value
from tilewright.tensor import Array, DType
from tilewright.tensor.contraction import products
from tilewright.tensor.expr import Expr, Load, Tensor, rewrite

_LEAST_ELEMENTS = 1 << 12
_SAMPLED = 256


def with_exact_halves(graph: Graph, dtypes: Sequence[DType]) -> Graph:
    """Each large weight takes the first of the `dtypes` that holds it."""
    if graph.context is None:
        return graph
    fixed = {*graph.results, *(name for node in graph.nodes for name in _other_than_weights(node))}
    narrow = {name: x for name, value in graph.values.items() if name not in fixed and (x := _narrowed(value, dtypes))}
    if not narrow:
        return graph
    nodes = tuple(node if narrow.keys().isdisjoint(node.inputs) else _reading(node, narrow) for node in graph.nodes)
    return replace(graph, values={**graph.values, **narrow}, nodes=nodes)


def _other_than_weights(node: Node) -> list[str]:
    """Its inputs, less the operands of products and the tables that it only picks from."""
    plain = {product.stage for product in products(node.dag)} | {x for x in node.dag.stages if isinstance(x.body, Load)}
    inputs = zip(node.inputs, node.dag.inputs, strict=True)
    return [name for name, x in inputs if x in node.dag.outputs or not plain.issuperset(node.dag.consumers[x])]


def _narrowed(value: Value, dtypes: Sequence[DType]) -> Value | None:
    if value.data is None or value.dtype is not DType.FLOAT32 or value.size < _LEAST_ELEMENTS:
        return None
    sample = value.data.flat[:: value.size // _SAMPLED | 1]
    for dtype in dtypes:
        if _exactly(sample, dtype) is not None and (data := _exactly(value.data, dtype)) is not None:
            return replace(value, dtype=dtype, data=data)
    return None


def _exactly(data: Array, dtype: DType) -> Array | None:
    with np.errstate(over="ignore"):
        narrow = data.astype(dtype.numpy)
    return narrow if np.array_equal(narrow, data) else None


def _reading(node: Node, narrow: Mapping[str, Value]) -> Node:
    dtypes = {
        tensor: narrow[name].dtype for tensor, name in zip(node.dag.inputs, node.inputs, strict=True) if name in narrow
    }

    def change(original: Tensor, stage: Tensor) -> Tensor:
        if original in dtypes:
            return replace(stage, dtypes=(dtypes[original],))
        return stage if stage is original else stage.with_expressions(rewrite(stage.expressions(), _widened))

    return replace(node, dag=node.dag.rebuilt(change))


def _widened(node: Expr) -> Expr:
    if isinstance(node, Load) and node.tensor.dtypes[node.field] is not node.dtype:
        return node.tensor.load(node.indices, node.field).astype(node.dtype)
    return node
