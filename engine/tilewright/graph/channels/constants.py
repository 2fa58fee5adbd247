"""Working out stages that need no input, with no more work than their formulas call for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.pruning import dag_of
from tilewright.tensor import (
    Array,
    Axis,
    DType,
    Expr,
    Load,
    SizeOf,
    Tensor,
    as_expr,
    producers,
    rewrite,
    substitute,
    te,
    walk,
)
from tilewright.tensor.evaluate import evaluate


class Constants:
    def __init__(self, data: Mapping[Tensor, Array]) -> None:
        self._data = dict(data)

    def has(self, tensor: Tensor) -> bool:
        """Whether it follows from constants alone."""
        if tensor.body is None:
            return tensor in self._data
        return tensor.is_computed and not tensor.symbols and all(map(self.has, producers(tensor)))

    def decide(self, value: Expr) -> bool:
        nodes = list(walk([value]))
        varies = any(isinstance(x, SizeOf) or (isinstance(x, Axis) and x.size is not None) for x in nodes)
        return not varies and all(self.has(x.tensor) for x in nodes if isinstance(x, Load))

    def of(self, tensor: Tensor) -> Array:
        if tensor.body is None:
            return self._data[tensor].reshape(tensor.shape)
        dag = dag_of([tensor])
        return evaluate(dag, [self._data[source] for source in dag.inputs])[0]

    def table(self, data: Array, name: str) -> Tensor:
        """The placeholder of a new constant."""
        tensor = te.placeholder(data.shape, DType.of(data), name, constant=True)
        self._data[tensor] = data
        return tensor

    def over(self, axes: Sequence[Axis], value: Expr) -> Array:
        return self.of(Tensor("values", tuple(axis.extent for axis in axes), (value.dtype,), tuple(axes), value))

    def anywhere(self, truth: Expr, axis: Axis) -> Array:
        """For each value of the axis, whether this holds at any value of the others.

        Trained weights answer at their first few elements, so a look at those comes first.
        """
        truth = _inlined(truth)
        others = [x for x in walk([truth]) if isinstance(x, Axis) and x is not axis]
        for most in (4, None):
            few = {x: Axis(x.name, min(x.extent, most or x.extent)) for x in others}
            found = self.over([axis, *few.values()], substitute([truth], few)[0]).reshape(axis.extent, -1).any(1)
            if found.all():
                break
        return np.asarray(found)

    def worked_out(self, stage: Tensor, arrays: Callable[[Load], Array]) -> Array | None:
        """The stage, given what each load of data reads. None if it depends on a size that varies.

        In those arrays and in the result, a dimension along which nothing changes may have one element.
        """

        def rule(node: Expr) -> Expr:
            if not isinstance(node, Load) or self.has(node.tensor):
                return node
            return broadcast(self.table(arrays(node), "known"), node.indices)

        expressions = rewrite(stage.expressions(), rule)
        if not all(map(self.decide, (*expressions, *stage.reduce_axes))):
            return None
        used = set(walk(expressions))
        axes = tuple(axis if axis in used else Axis(axis.name, 1) for axis in stage.axes)
        return self.of(replace(stage.with_expressions(expressions), axes=axes, shape=tuple(x.extent for x in axes)))


def broadcast(table: Tensor, indices: Sequence[Expr]) -> Expr:
    return table[[index if extent > 1 else as_expr(0) for index, extent in zip(indices, table.shape, strict=True)]]


def _inlined(value: Expr) -> Expr:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and isinstance(body := node.tensor.body, Expr):
            return substitute([_inlined(body)], dict(zip(node.tensor.axes, node.indices, strict=True)))[0]
        return node

    return rewrite([value], rule)[0]
