"""What a DAG computes, in plain NumPy. It shares nothing with lowering, so it can judge compiled code."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from tilewright.errors import IndexOutOfRange, UserError
from tilewright.tensor.dag import Dag, axes_in
from tilewright.tensor.dtype import Array, DType
from tilewright.tensor.expr import Axis, Const, Expr, Load, Op, Opcode, Partial, Reduce, Scan, Scatter, Tensor, walk
from tilewright.tensor.fixing import at_sizes
from tilewright.tensor.numpy_operations import OPERATIONS

_EMPTY: Mapping[Any, Any] = MappingProxyType({})
_CHUNK_ELEMENTS = 1 << 23
_SHORT_SUM = 32
"""A longer sum of products is made in float64, since BLAS may add its terms one after another."""
_QUICK_RUN, _QUICK_SUM = 512, 1 << 14
"""In a quick evaluation only a far longer one is. The others are cut into runs, and are as exact as a good kernel's."""

Fields = Sequence[Array]
Points = tuple[Array, ...]
"""A part of a tensor: for each dimension, some of its indices in ascending order."""
Parts = Mapping[Tensor, Points]
Ranges = Mapping[Axis, Array]


def evaluate(dag: Dag, inputs: Sequence[Array], *, in_float64: bool = False, quick: bool = False) -> list[Array]:
    """The DAG's outputs. All arrays have their logical shapes, whatever the tensors' layouts.

    `in_float64` widens all float32 that comes from data. Arithmetic on indices alone stays, and picks what it picked.
    """
    held = {x.symbol: int(np.asarray(array).item()) for x, array in zip(dag.inputs, inputs, strict=True) if x.symbol}
    return Evaluation(at_sizes(dag, held) if held else dag, inputs, in_float64=in_float64, quick=quick).outputs


def stage_runs(dag: Dag) -> int:
    """Each takes the evaluator some 50 microseconds, however small the stage, so a long scan is slow."""
    return sum(map(dag.runs, dag.stages))


class Evaluation:
    """Every tensor of a DAG of fixed sizes. A stage in `parts` is held only there, which must serve its readers."""

    def __init__(
        self, dag: Dag, inputs: Sequence[Array], parts: Parts = _EMPTY, *, in_float64: bool = False, quick: bool = False
    ) -> None:
        self.dag, self.in_float64, self.quick = dag, in_float64, quick
        self._grids: dict[Tensor, Grid] = {}
        self.parts = {stage: parts[stage] for stage in dag.stages if stage in parts}
        self.values: dict[Tensor, Fields] = {
            tensor: [np.asarray(array, self.held_as(tensor.dtype)).reshape(tensor.shape)]
            for tensor, array in zip(dag.inputs, inputs, strict=True)
        }
        with np.errstate(all="ignore"):
            self._run_stages(None, {})

    @property
    def outputs(self) -> list[Array]:
        return [np.array(self.values[tensor][0], order="C") for tensor in self.dag.outputs]

    def held_as(self, dtype: DType) -> np.dtype[Any]:
        return (DType.FLOAT64 if self.in_float64 and dtype is DType.FLOAT32 else dtype).numpy

    def grid(self, stage: Tensor, fixed: Mapping[Axis, int] = _EMPTY) -> "Grid":
        """Over all the stage's axes. That of a part is kept with its values, from which its slack is traced."""
        if stage not in self.parts:
            return Grid(self, whole((*stage.axes, *stage.reduce_axes)), fixed)
        ranges = dict(zip(stage.axes, self.parts[stage], strict=True)) | whole(stage.reduce_axes)
        return self._grids.setdefault(stage, Grid(weakref.proxy(self), ranges, fixed))

    def _run_stages(self, scan: Tensor | None, fixed: Mapping[Axis, int]) -> None:
        values = self.values
        for stage in self.dag.stages:
            if self.dag.within_scan.get(stage) is not scan:
                continue
            if stage.size == 0:
                values[stage] = [np.zeros(stage.shape, dtype.numpy) for dtype in stage.dtypes]
                continue
            match stage.body:
                case Expr() as value:
                    values[stage] = [self.grid(stage, fixed).full(value)]
                case Reduce() as body:
                    values[stage] = self._reduce(body, self.grid(stage, fixed), fixed)
                case Scatter() as body:
                    values[stage] = [self._scatter(stage, body, fixed)]
                case Scan(results, earlier):
                    rows = [np.zeros(stage.shape, self.held_as(dtype)) for dtype in stage.dtypes]
                    values[stage] = values[earlier] = rows
                    for step in range(stage.shape[0]):
                        now = {**fixed, stage.axes[0]: step}
                        self._run_stages(stage, now)
                        for field, result in zip(rows, results, strict=True):
                            field[step] = Grid(self, whole(stage.axes[1:]), now).full(result)

    def _reduce(self, body: Reduce, grid: "Grid", fixed: Mapping[Axis, int]) -> Fields:
        """Pairwise, so that the error does not grow with the length."""

        def combine(left: Fields, right: Fields) -> Fields:
            grid = Grid(self, {}, {}, (left, right))
            return [np.broadcast_to(grid.value(node), left[0].shape) for node in body.combine]

        rank = len(grid.shape) - len(body.axes)
        shape, count = grid.shape[:rank], math.prod(grid.shape[rank:])
        if count and (factors := factors_of(body)) and all(grid.size_of(x) <= 4 * _CHUNK_ELEMENTS for x in factors):
            product = _contract(grid, rank, *factors)
            if product is not None:
                return [product]
        if math.prod(shape) * count > _CHUNK_ELEMENTS and count > 1:
            longest = max(body.axes, key=lambda axis: grid.ranges[axis].size)
            halves = ({**grid.ranges, longest: half} for half in np.array_split(grid.ranges[longest], 2))
            return combine(*(self._reduce(body, Grid(self, half, fixed), fixed) for half in halves))
        if count and body.code in (Opcode.MAX, Opcode.MIN):
            extreme, over = np.max if body.code is Opcode.MAX else np.min, tuple(range(rank, len(grid.shape)))
            return [np.asarray(extreme(grid.full(body.values[0]), over, initial=body.identity[0].value))]
        start = [np.full(shape, c.value, c.dtype.numpy) for c in body.identity]
        return folded([grid.full(x).reshape(*shape, count) for x in body.values], start, combine) if count else start

    def _scatter(self, stage: Tensor, body: Scatter, fixed: Mapping[Axis, int]) -> Array:
        result = np.array(Grid(self, whole(stage.axes), fixed).full(body.base), self.held_as(stage.dtype), order="C")
        if any(axis.extent == 0 for axis in body.axes):
            return result
        grid = Grid(self, whole(body.axes), fixed)
        places = np.atleast_1d(np.ravel_multi_index([grid.full(i).ravel() for i in body.indices], stage.shape))
        updates, flat = grid.full(body.value).ravel(), result.reshape(-1)
        match body.combine:
            case Partial(1):
                unique, last = np.unique(places[::-1], return_index=True)
                flat[unique] = updates[::-1][last]
                return result
            case Op(Opcode.ADD, (Partial(0), Partial(1)), dtype) if dtype.is_integer and dtype is body.value.dtype:
                np.add.at(flat, places, updates)
                return result
        while places.size:  # each round applies the earliest remaining update of every place
            unique, first = np.unique(places, return_index=True)
            flat[unique] = Grid(self, {}, {}, ([flat[unique]], [updates[first]])).value(body.combine)
            places, updates = np.delete(places, first), np.delete(updates, first)
        return result


class Grid:
    """Evaluates expressions at every point of some axes at once, each axis along its own dimension."""

    def __init__(
        self, evaluation: Evaluation, ranges: Ranges, fixed: Mapping[Axis, int], partials: Sequence[Fields] = ()
    ) -> None:
        self.evaluation, self.ranges, self.partials = evaluation, ranges, partials
        self.shape = tuple(points.size for points in ranges.values())
        self.known: dict[Expr, Array] = {axis: np.asarray(value, np.int32) for axis, value in fixed.items()}
        self.guards: list[Callable[[], Array]] = []

    def full(self, node: Expr) -> Array:
        value = self.value(node)
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def size_of(self, node: Expr) -> int:
        return math.prod(self.ranges[axis].size for axis in axes_in(node) if axis in self.ranges)

    def value(self, node: Expr) -> Array:
        if (result := self.known.get(node)) is None:
            result, dtype = np.asarray(self._compute(node)), node.dtype.numpy
            if self.evaluation.in_float64 and (result.dtype == np.float64 or _converts_data(node)):
                dtype = self.evaluation.held_as(node.dtype)
            result = self.known[node] = result.astype(dtype, copy=False)
        return result

    def _compute(self, node: Expr) -> Any:
        match node:
            case Const(value, dtype):
                return np.asarray(value, dtype.numpy)
            case Axis(name):
                if node not in self.ranges:
                    raise UserError(f"axis '{name}' is used outside the computation or reduction that it belongs to")
                return self.ranges[node].reshape([-1 if axis is node else 1 for axis in self.ranges])
            case Partial(side, field):
                return self.partials[side][field]
            case Load(tensor, indices, field):
                for d, (wanted, extent) in enumerate(zip(map(self.value, indices), tensor.shape, strict=True)):
                    if self._reached(wanted.view(f"u{wanted.itemsize}") >= extent):  # as a negative index then is
                        raise UserError(f"{tensor!r} is read out of bounds in dimension {d}; guard it with select")
                return self.read(node, self.evaluation.values[tensor][field])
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
                return self.value(source).astype(source.dtype.numpy, copy=False).view(dtype.numpy)
            case Op(code, args):
                return OPERATIONS[code](*map(self.value, args))
        raise TypeError(f"cannot evaluate {node!r}")

    def _guarded(self, node: Expr, guard: Callable[[], Array]) -> Array:
        self.guards.append(guard)
        result = self.value(node)
        self.guards.pop()
        return result

    def _reached(self, points: Array) -> bool:
        """Whether the enclosing selects let any of these points through."""
        if not np.count_nonzero(points):
            return False
        for guard in self.guards:
            points = points & guard()
        return bool(points.any())

    def read(self, load: Load, array: Array) -> Array:
        """What the load takes from an array that is held as its tensor is. A guarded index reads the nearest place."""
        if not array.size:
            return np.zeros((), array.dtype)
        indices = [self.value(index) for index in load.indices]
        if part := self.evaluation.parts.get(load.tensor):
            indices = [np.asarray(held.searchsorted(index)) for held, index in zip(part, indices, strict=True)]
        return _gathered(array, indices)


def whole(axes: Sequence[Axis]) -> dict[Axis, Array]:
    return {axis: np.arange(axis.extent, dtype=np.int32) for axis in axes}


def factors_of(body: Reduce) -> tuple[Expr, Expr] | None:
    """The two factors of a sum of products."""
    match body.values:
        case (Op(Opcode.MUL, (left, right)),) if body.code is Opcode.ADD:
            return left, right
    return None


def folded(parts: Fields, start: Fields, combine: Callable[[Fields, Fields], Fields]) -> Fields:
    """The fields' last dimension, combined pairwise."""
    while (count := parts[0].shape[-1]) > 1:
        half, odd = divmod(count, 2)
        if odd:
            start = combine(start, [part[..., -1] for part in parts])
        parts = combine([part[..., :half] for part in parts], [part[..., half : 2 * half] for part in parts])
    return combine(start, [part[..., 0] for part in parts])


def _converts_data(node: Expr) -> bool:
    return isinstance(node, Op) and node.code is Opcode.CAST and any(isinstance(x, Load) for x in walk(node.args))


def _gathered(array: Array, indices: Sequence[Array]) -> Array:
    """`array[indices]`, clipped. Indices that vary along different dimensions are taken in turn, many times faster."""
    varying = [sorted((d for d, n in enumerate(x.shape) if n != 1), key=x.shape.__getitem__) for x in indices]
    order = [d for own in varying for d in own]  # An index's longest run comes last, which makes later copies quick.
    if len(set(order)) < len(order):
        return np.asarray(array[tuple(np.clip(index, 0, n - 1) for index, n in zip(indices, array.shape, strict=True))])
    for d in sorted(range(array.ndim), key=lambda d: (1, -d) if indices[d].size > array.shape[d] else (0, d)):
        flat = np.moveaxis(indices[d], varying[d], sorted(varying[d])).ravel() if varying[d][1:] else indices[d].ravel()
        first = min(max(flat.item(0), 0), array.shape[d] - 1)
        end = min(first + flat.size, array.shape[d])
        if flat.size == 1 or flat.tobytes() == np.arange(first, end, dtype=flat.dtype).tobytes():
            array = array[(slice(None),) * d + (slice(first, end),)]
        else:
            array = array.take(flat, d, mode="clip")
    shape = [max(extents) for extents in zip(*(index.shape for index in indices if index.ndim), strict=True)]
    return array.reshape([shape[d] for d in order]).transpose([*map(order.index, sorted(order))]).reshape(shape)


def _contract(grid: Grid, rank: int, left: Expr, right: Expr) -> Array | None:
    """A sum of products as products of matrices; None for integers too large for float64 to sum exactly."""
    extents, dtype = grid.shape, left.dtype
    a, b = (x.reshape(x.shape or [1] * len(extents)) for x in (grid.value(left), grid.value(right)))
    count, held = math.prod(extents[rank:]), np.result_type(a, b)
    if not dtype.is_float and math.prod(max(int(x.max()), -int(x.min())) for x in (a, b)) * count >= 2**53:
        return None
    is_narrow = dtype.is_float and count <= (_QUICK_SUM if grid.evaluation.quick else _SHORT_SUM)
    summed = np.result_type(held, np.float32) if is_narrow else np.dtype(np.float64)
    a, b = (np.broadcast_to(x, x.shape[:rank] + extents[rank:]) for x in (a, b))
    kinds = [(a.shape[d] > 1, b.shape[d] > 1) for d in range(rank)]
    rows, columns = ([d for d in range(rank) if kinds[d] == kind] for kind in ((True, False), (False, True)))
    if columns < rows:  # The result then lies in order.
        a, b, rows, columns = b, a, columns, rows
    batch = [d for d in range(rank) if d not in rows + columns]
    x, y = _matrices(a, batch + columns, rows, rank, summed), _matrices(b, batch + rows, columns, rank, summed).mT
    run = _QUICK_RUN if is_narrow else count
    total = functools.reduce(operator.iadd, (x[..., k : k + run] @ y[:, k : k + run] for k in range(0, count, run)))
    order = batch + rows + columns
    total = total.reshape([max(a.shape[d], b.shape[d]) for d in order]).transpose([*map(order.index, range(rank))])
    exact = total if dtype.is_float else total.astype(np.int64)
    return np.broadcast_to(exact.astype(held, copy=False), extents[:rank])


def _matrices(array: Array, batch: list[int], rows: list[int], rank: int, dtype: np.dtype[Any]) -> Array:
    """Their columns are the dimensions from `rank` on. They lie by rows or by columns, whichever copies sooner."""
    columns = list(range(rank, array.ndim))
    nearest = min(rows + columns, key=lambda d: (array.shape[d] == 1, abs(array.strides[d])), default=None)
    groups = (batch, columns, rows) if nearest in rows else (batch, rows, columns)
    stack = np.ascontiguousarray(array.transpose([d for group in groups for d in group]), dtype)
    stack = stack.reshape([math.prod(array.shape[d] for d in group) for group in groups])
    return stack.mT if nearest in rows else stack
