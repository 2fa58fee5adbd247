"""Operators whose indices come from data, or that find indices in it.

In StableHLO no index is an error: a gather clamps it, and a scatter drops the update.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.compound.sorting import best_of
from tilewright.graph.operators import dimension, gather, inside, movement, put, reduce
from tilewright.graph.operators.movement import Run
from tilewright.importers.tflite.call import Call, converts, define
from tilewright.importers.tflite.operators.arithmetic import dequantized
from tilewright.importers.tflite.operators.stablehlo import dimensions, listed
from tilewright.tensor import INDEX, DType, Expr, Operand, Shape, Tensor, require_at_least, require_same, te


def _indices(call: Call, position: int, least_rank: int = 0) -> Tensor:
    indices = call[position]
    if not indices.dtype.is_integer or indices.rank < least_rank:
        raise UserError(f"input {position} should hold indices, but is {indices.dtype}{list(indices.shape)}")
    return indices


@converts("GATHER")
def _gather(call: Call) -> Tensor:
    x, indices, batch = call[0], _indices(call, 1), call.option("batch_dims")
    axis, batch = dimension(call.option("axis"), x.rank), batch + indices.rank * (batch < 0)
    if not 0 <= batch <= min(axis, indices.rank):
        raise UserError(f"it has {batch} batch dimensions, but gathers along axis {axis}")
    return gather.gather(x, indices, axis, batch)


@converts("EMBEDDING_LOOKUP")
def _embedding_lookup(call: Call) -> Tensor:
    """Quantised rows stay quantised in memory, and are converted as they are picked."""
    rows = call.input(1)
    return gather.gather(dequantized(call, rows) if call.output.dtype.is_float else rows.tensor, _indices(call, 0), 0)


@converts("SCATTER_ND")
def _scatter_nd(call: Call) -> Tensor:
    zeros = movement.filled(call.sizes(2), 0, call[1].dtype)
    return gather.scatter_nd(zeros, _indices(call, 0, 1), call[1], operator.add)


_SEGMENTS: dict[str, tuple[gather.Combine, float]] = {
    "UNSORTED_SEGMENT_SUM": (operator.add, 0),
    "UNSORTED_SEGMENT_PROD": (operator.mul, 1),
    "UNSORTED_SEGMENT_MAX": (te.maximum, -math.inf),
    "UNSORTED_SEGMENT_MIN": (te.minimum, math.inf),
    "SEGMENT_SUM": (operator.add, 0),
}


@converts(*_SEGMENTS)
def _segments(call: Call) -> Tensor:
    """Rows with a negative id go to one more segment, which is dropped. An empty segment holds a finite number."""
    x, ids, (combine, start) = call[0], _indices(call, 1), _SEGMENTS[call.op_type]
    call.require_kernel(x.dtype in (DType.FLOAT32, DType.INT32) and ids.dtype.is_signed)
    if "UNSORTED" in call.op_type:
        count = call.size(2)
    elif call.is_settled(1):
        count = max(call.integers(1), default=-1) + 1
    else:
        count = call.found_size(call.emit(reduce(ids, range(ids.rank), te.max, keep=False))[()] + 1)
    if not require_same(x.shape[: ids.rank], ids.shape) or not require_at_least(count, 1):
        raise UserError(f"{count} segments with ids of shape {list(ids.shape)} do not fit the shape {list(x.shape)}")
    limits = np.finfo(np.float32) if x.dtype.is_float else np.iinfo(np.int32)
    finite = min(max(start, float(limits.min)), float(limits.max))
    empty = movement.filled((count + 1, *x.shape[ids.rank :]), finite, x.dtype)

    def store(*i: Expr) -> tuple[Sequence[Expr], Expr]:
        own = ids[i[: ids.rank]].astype(DType.INT64)
        return (te.checked(te.maximum(own, -1) + 1, count + 1), *i[ids.rank :]), x[i]

    return movement.take_along(te.scatter(empty, x.shape, store, combine), 0, Run(count, 1))


@converts("REVERSE_SEQUENCE")
def _reverse_sequence(call: Call) -> Tensor:
    x, lengths = call[0], _indices(call, 1)
    return gather.reverse_sequences(x, lengths, call.option("seq_dim"), call.option("batch_dim"))


@converts("ONE_HOT")
def _one_hot(call: Call) -> Tensor:
    indices = _indices(call, 0)
    axis = dimension(call.option("axis"), indices.rank + 1)

    def value(*i: Expr) -> Expr:
        hot = indices[*i[:axis], *i[axis + 1 :]].equal(i[axis].astype(indices.dtype))
        return te.select(hot, call.scalar(2), call.scalar(3))

    return te.compute((*indices.shape[:axis], call.size(1), *indices.shape[axis:]), value, "one_hot")


def _starts(call: Call, position: int, rank: int) -> list[Expr]:
    """An index for each dimension, in an input each."""
    return [movement.reshape(_indices(call, k), ())[()] for k in range(position, position + rank)]


def _lies_in(part: Sequence[int], shape: Shape) -> bool:
    return all(require_at_least(n, 1) and require_at_least(extent, n) for n, extent in zip(part, shape, strict=True))


@converts("DYNAMIC_UPDATE_SLICE", "STABLEHLO_DYNAMIC_UPDATE_SLICE")
def _update_slice(call: Call) -> Tensor:
    x, update = call[0], call[1]
    if call.op_type == "DYNAMIC_UPDATE_SLICE":
        vector = call.input(2, [x.rank]).tensor
        starts = [vector[d] for d in range(x.rank)]
    else:
        starts = _starts(call, 2, x.rank)
    if update.rank != x.rank or not _lies_in(update.shape, x.shape):
        raise UserError(f"an update of shape {list(update.shape)} does not fit in {list(x.shape)}")

    def value(*i: Expr) -> Expr:
        own = [j - te.clip(starts[d], 0, x.shape[d] - update.shape[d]).astype(INDEX) for d, j in enumerate(i)]
        nearest = [te.checked(te.clip(j, 0, extent - 1), extent) for j, extent in zip(own, update.shape, strict=True)]
        return te.select(inside(own, update.shape), update[nearest], x[i])

    return te.compute(x.shape, value, "update")


class _Windows:
    """Windows of an operand, each at a start from the indices, laid out as one tensor: a result, or the updates."""

    def __init__(self, call: Call, window_dims: str, collapsed_dims: str, index_map: str) -> None:
        operand, indices, self._vector = call[0], _indices(call, 1), call.option("index_vector_dim")
        self._indices = movement.reshape(indices, (*indices.shape, 1)) if self._vector == indices.rank else indices
        self.indexed, self.collapsed = (dimensions(call, name, operand.rank) for name in (index_map, collapsed_dims))
        self.kept = [d for d in range(operand.rank) if d not in self.collapsed]
        rank = self._indices.rank - 1 + len(self.kept)
        self.within = dimensions(call, window_dims, rank)
        self.across = [d for d in range(rank) if d not in self.within]
        depth = self._indices.shape[self._vector : self._vector + 1]
        if self._vector < 0 or depth != (len(self.indexed),) or len(self.within) != len(self.kept):
            raise UserError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(operand.shape)}")

    def shape(self, sizes: Sequence[int]) -> Shape:
        """Given a window's size in each dimension that is kept."""
        outer = put(self._indices.shape, self._vector)
        extents = dict(zip([*self.within, *self.across], [*sizes, *outer], strict=True))
        return tuple(extents[d] for d in sorted(extents))

    def starts(self, i: Sequence[Expr]) -> dict[int, Expr]:
        outer = [i[d] for d in self.across]
        return {d: self._indices[*outer[: self._vector], k, *outer[self._vector :]] for k, d in enumerate(self.indexed)}

    def offsets(self, i: Sequence[Expr]) -> list[Operand]:
        own = {d: i[place] for d, place in zip(self.kept, self.within, strict=True)}
        return [own.get(d, 0) for d in range(len(self.kept) + len(self.collapsed))]


def _clamped(start: Expr, offset: Operand, size: int, extent: int) -> Expr:
    start = start if start.dtype.bytes >= 4 else start.astype(DType.INT32)
    return te.checked(te.clip(start, 0, extent - size), extent - size + 1) + offset


def _sizes(call: Call, x: Tensor) -> list[int]:
    sizes = listed(call, "slice_sizes", x.rank)
    if not _lies_in(sizes, x.shape):
        raise UserError(f"slices of {sizes} do not fit in {list(x.shape)}")
    return sizes


@converts("STABLEHLO_GATHER")
def _gather_windows(call: Call) -> Tensor:
    x, windows = call[0], _Windows(call, "offset_dims", "collapsed_slice_dims", "start_index_map")
    sizes = _sizes(call, x)

    def value(*i: Expr) -> Expr:
        place = windows.offsets(i)
        for d, start in windows.starts(i).items():
            place[d] = _clamped(start, place[d], sizes[d], x.shape[d])
        return x[place]

    return te.compute(windows.shape([sizes[d] for d in windows.kept]), value, "gather")


@converts("STABLEHLO_DYNAMIC_SLICE")
def _dynamic_slice(call: Call) -> Tensor:
    x = call[0]
    starts, sizes = _starts(call, 1, x.rank), _sizes(call, x)
    return te.compute(sizes, lambda *i: x[list(map(_clamped, starts, i, sizes, x.shape))], "slice")


@converts("STABLEHLO_SCATTER")
def _scatter_windows(call: Call) -> Tensor:
    """Updates that fall outside go to one more row, which is dropped."""
    if len(call.arguments) != 3:
        raise UnsupportedModel("only a scatter into one tensor is supported")
    x, updates = call[0], call[2]
    windows = _Windows(call, "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")
    sizes = [updates.shape[d] for d in windows.within if d < updates.rank]
    fits = len(sizes) == len(windows.kept) and all(map(require_at_least, [x.shape[d] for d in windows.kept], sizes))
    fits = fits and updates.dtype is x.dtype and require_same(updates.shape, windows.shape(sizes))
    if not fits or not windows.indexed or not x.size:
        raise UserError(f"updates of shape {list(updates.shape)} do not fit its indices and the shape {list(x.shape)}")
    spare, body = min(windows.indexed), call.scalar_function(call.option("update_computation_subgraph_index"))
    roomy = movement.pad(x, [0] * x.rank, put([0] * x.rank, spare, 1))

    def store(*i: Expr) -> tuple[Sequence[Operand], Expr]:
        place, wide = windows.offsets(i), dict[int, Expr]()
        for d, start in windows.starts(i).items():
            offset = place[d]
            wide[d] = start.astype(DType.INT64) + (offset.astype(DType.INT64) if isinstance(offset, Expr) else 0)
        valid = inside(list(wide.values()), [x.shape[d] for d in wide])
        for d, index in wide.items():
            place[d] = te.checked(te.select(valid, index, roomy.shape[d] - 1), roomy.shape[d])
        return place, updates[i]

    def combine(old: Expr, new: Expr) -> Expr:
        results = body([old, new])
        if len(results) != 1:
            raise UserError(f"its body gives {len(results)} values")
        return results[0]

    return movement.take_along(te.scatter(roomy, updates.shape, store, combine), spare, Run(x.shape[spare]))


define(
    GATHER_ND=lambda call: gather.gather_nd(call[0], _indices(call, 1, 1)),
    TOPK_V2=lambda call: best_of(
        call, call[0], -1, call.size(1, call[0].shape[dimension(-1, call[0].rank)]), call.results[-1].encoding.dtype
    ),
)
