"""What a DAG computes, in plain NumPy. It shares nothing with lowering, so it can judge compiled code."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import IndexOutOfRange, UserError
from tilewright.tensor.dag import Dag, axes_in
from tilewright.tensor.dtype import Array
from tilewright.tensor.expr import Axis, Const, Expr, Load, Op, Opcode, Partial, Reduce, Scan, Scatter, Tensor
from tilewright.tensor.numpy_operations import OPERATIONS

_CHUNK_ELEMENTS = 1 << 23

Fields = Sequence[Array]


def evaluate(dag: Dag, inputs: Sequence[Array]) -> list[Array]:
    """The DAG's outputs. All arrays have their logical shapes, whatever the tensors' layouts."""
    values: dict[Tensor, Fields] = {
        tensor: [np.asarray(array, tensor.dtype.numpy).reshape(tensor.shape)]
        for tensor, array in zip(dag.inputs, inputs, strict=True)
    }
    with np.errstate(all="ignore"):
        _run_stages(dag, None, values, {})
    return [np.array(values[tensor][0], order="C") for tensor in dag.outputs]


def _run_stages(dag: Dag, scan: Tensor | None, values: dict[Tensor, Fields], fixed: Mapping[Axis, int]) -> None:
    for stage in dag.stages:
        if dag.within_scan.get(stage) is not scan:
            continue
        if stage.size == 0:
            values[stage] = [np.zeros(stage.shape, dtype.numpy) for dtype in stage.dtypes]
            continue
        match stage.body:
            case Expr() as value:
                values[stage] = [_Grid(stage.axes, values, fixed).full(value)]
            case Reduce() as body:
                values[stage] = _reduce(stage, body, values, fixed)
            case Scatter() as body:
                values[stage] = [_scatter(stage, body, values, fixed)]
            case Scan(results, earlier):
                rows = values[stage] = values[earlier] = [np.zeros(stage.shape, d.numpy) for d in stage.dtypes]
                for step in range(stage.shape[0]):
                    now = {**fixed, stage.axes[0]: step}
                    _run_stages(dag, stage, values, now)
                    for field, result in zip(rows, results, strict=True):
                        field[step] = _Grid(stage.axes[1:], values, now).full(result)


class _Grid:
    """Evaluates expressions at every point of some axes at once, each axis along its own dimension."""

    def __init__(
        self,
        axes: Sequence[Axis],
        tensors: Mapping[Tensor, Fields],
        fixed: Mapping[Axis, int],
        partials: Sequence[Fields] = (),
    ) -> None:
        self.axes, self.tensors, self.partials = tuple(axes), tensors, partials
        self.known: dict[Expr, Array] = {axis: np.asarray(value, np.int32) for axis, value in fixed.items()}
        self.guards: list[Callable[[], Array]] = []

    def full(self, node: Expr) -> Array:
        return np.broadcast_to(self.value(node), [axis.extent for axis in self.axes])

    def value(self, node: Expr) -> Array:
        if node not in self.known:
            self.known[node] = np.asarray(self._compute(node)).astype(node.dtype.numpy, copy=False)
        return self.known[node]

    def _compute(self, node: Expr) -> Any:
        match node:
            case Const(value, dtype):
                return np.asarray(value, dtype.numpy)
            case Axis(name, extent):
                if node not in self.axes:
                    raise UserError(f"axis '{name}' is used outside the computation or reduction that it belongs to")
                return np.arange(extent).reshape([extent if axis is node else 1 for axis in self.axes])
            case Partial(side, field):
                return self.partials[side][field]
            case Load():
                return self._load(node)
            case Op(Opcode.SELECT, (condition, chosen, otherwise)):
                mask = self.value(condition)
                return np.where(mask, self._guarded(chosen, lambda: mask), self._guarded(otherwise, lambda: ~mask))
            case Op(Opcode.CHECKED, (index, Const(extent))):
                wanted = self.value(index)
                outside = (wanted < 0) | (wanted >= extent)
                if self._reached(outside):
                    raise IndexOutOfRange(f"index {wanted[outside].flat[0]} is outside a dimension of size {extent}")
                return np.where(outside, 0, wanted)
            case Op(Opcode.BITCAST, (source,), dtype):
                return self.value(source).view(dtype.numpy)
            case Op(code, args):
                return OPERATIONS[code](*(self.value(arg) for arg in args))
        raise TypeError(f"cannot evaluate {node!r}")

    def _guarded(self, node: Expr, guard: Callable[[], Array]) -> Array:
        self.guards.append(guard)
        result = self.value(node)
        self.guards.pop()
        return result

    def _reached(self, points: Array) -> bool:
        """Whether the enclosing selects let any of these points through."""
        if not points.any():
            return False
        for guard in self.guards:
            points = points & guard()
        return bool(points.any())

    def _load(self, load: Load) -> Array:
        array = self.tensors[load.tensor][load.field]
        whole = [i for i, n in zip(load.indices, array.shape, strict=True) if i in self.axes and _extent(i) == n]
        if len(set(whole)) == array.ndim:
            places = [self.axes.index(axis) for axis in whole]
            shape = [axis.extent if axis in whole else 1 for axis in self.axes]
            return array.transpose(np.argsort(places)).reshape(shape)
        indices = []
        for dimension, (index, extent) in enumerate(zip(load.indices, array.shape, strict=True)):
            wanted = self.value(index)
            if self._reached((wanted < 0) | (wanted >= extent)):
                raise UserError(f"{load.tensor!r} is read out of bounds in dimension {dimension}; guard it with select")
            indices.append(np.clip(wanted, 0, max(extent - 1, 0)))
        return np.asarray(array[tuple(indices)]) if array.size else np.zeros((), array.dtype)


def _extent(index: Expr) -> int | None:
    return index.extent if isinstance(index, Axis) else None


def _reduce(stage: Tensor, body: Reduce, tensors: Mapping[Tensor, Fields], fixed: Mapping[Axis, int]) -> Fields:
    def combine(left: Fields, right: Fields) -> Fields:
        grid = _Grid((), {}, {}, (left, right))
        return [np.broadcast_to(grid.value(node), left[0].shape) for node in body.combine]

    start: Fields = [np.full(stage.shape, c.value, c.dtype.numpy) for c in body.identity]
    count = math.prod(axis.extent for axis in body.axes)
    if count == 0:
        return start
    match body.values:
        case (Op(Opcode.MUL, (left, right)),) if body.code is Opcode.ADD and _fits((left, right)):
            product = _contract(stage, _Grid((*stage.axes, *body.axes), tensors, fixed), left, right)
            if product is not None:
                return [product]
    if stage.size * count > _CHUNK_ELEMENTS and body.axes:
        first = min(body.axes, key=lambda axis: axis.extent)
        rest = Reduce(tuple(a for a in body.axes if a is not first), body.values, body.identity, body.combine)
        for position in range(first.extent):
            start = combine(start, _reduce(stage, rest, tensors, {**fixed, first: position}))
        return start
    grid = _Grid((*stage.axes, *body.axes), tensors, fixed)
    parts: Fields = [grid.full(value).reshape(*stage.shape, count) for value in body.values]
    while count > 1:
        half, odd = divmod(count, 2)
        if odd:
            start = combine(start, [part[..., -1] for part in parts])
        parts = combine([part[..., :half] for part in parts], [part[..., half : 2 * half] for part in parts])
        count = half
    return combine(start, [part[..., 0] for part in parts])


def _fits(factors: Sequence[Expr]) -> bool:
    return all(math.prod(axis.extent for axis in axes_in(factor)) <= 16 * _CHUNK_ELEMENTS for factor in factors)


def _contract(stage: Tensor, grid: _Grid, left: Expr, right: Expr) -> Array | None:
    """A sum of products as one einsum; None for integers too large for float64 to sum exactly."""
    a, b = (grid.value(factor) for factor in (left, right))
    extents = [axis.extent for axis in grid.axes]
    a, b = (x.reshape(x.shape or [1] * len(extents)) for x in (a, b))
    unused = [d for d in range(stage.rank, len(extents)) if a.shape[d] == b.shape[d] == 1]
    a = np.broadcast_to(a, [extents[d] if d in unused else n for d, n in enumerate(a.shape)])
    if not stage.dtype.is_float:
        a, b = a.astype(np.float64), b.astype(np.float64)
        if np.abs(a).max() * np.abs(b).max() * math.prod(extents[stage.rank :]) >= 2.0**53:
            return None
    in_a, in_b = ([d for d, n in enumerate(x.shape) if n > 1] for x in (a, b))
    kept = [d for d in range(stage.rank) if d in in_a or d in in_b]
    total = np.einsum(a.squeeze(), in_a, b.squeeze(), in_b, kept, optimize=True)
    total = np.asarray(total).reshape([extents[d] if d in kept else 1 for d in range(stage.rank)])
    exact = total if stage.dtype.is_float else total.astype(np.int64)
    return np.broadcast_to(exact.astype(stage.dtype.numpy, copy=False), stage.shape)


def _scatter(stage: Tensor, body: Scatter, tensors: Mapping[Tensor, Fields], fixed: Mapping[Axis, int]) -> Array:
    result = np.array(_Grid(stage.axes, tensors, fixed).full(body.base), order="C")
    if any(axis.extent == 0 for axis in body.axes):
        return result
    grid = _Grid(body.axes, tensors, fixed)
    places = np.atleast_1d(np.ravel_multi_index([grid.full(i).ravel() for i in body.indices], stage.shape))
    updates, flat = grid.full(body.value).ravel(), result.reshape(-1)
    while places.size:  # each round applies the earliest remaining update of every place
        unique, first = np.unique(places, return_index=True)
        flat[unique] = _Grid((), {}, {}, ([flat[unique]], [updates[first]])).value(body.combine)
        places, updates = np.delete(places, first), np.delete(updates, first)
    return result
