"""The gather and scatter families."""

import operator as python
from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.operators import dimension, filled, gather, put, reshape, take_along
from tilewright.graph.operators.elementwise import arithmetic_type, cast, elementwise
from tilewright.graph.operators.movement import Run
from tilewright.graph.operators.packed import gathered_columns
from tilewright.importers.onnx.blocked import dequantized_weights
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.tensor import Array, DType, Expr, Size, Tensor, bounds_of, require_same, te


def gathered(call: Call, axis: int) -> Tensor:
    """The first input's slices at the second's indices."""
    x, axis, indices = call[0], dimension(axis, call[0].rank), call.constant(1)
    if indices is not None and (run := _as_run(indices.ravel(), x.shape[axis])):
        return reshape(take_along(x, axis, run), put(x.shape, axis, *indices.shape))
    if (source := call.quantized(0)) and source.varies_only_along():
        return source.moved(lambda stored: gather.gather(stored, call[1], axis)).real(x.dtype)
    if indices is None and (table := dequantized_weights(call, 0, 1 - axis)):
        return gathered_columns(table, call[1], axis, x.dtype)
    return gather.gather(x, call[1], axis)


def _as_run(indices: Array, extent: int) -> Run | None:
    """Evenly spaced indices are a slice, which needs neither a table nor a check."""
    most = bounds_of(extent)[1]
    if not 0 < len(indices) <= most or indices.min() < -most or indices.max() >= most:
        return None
    if isinstance(extent, Size) and indices.min() < 0 <= indices.max():
        return None
    places = indices.astype(np.int32) % most
    first, step = int(places[0]), int(places[1] - places[0]) if len(places) > 1 else 1
    first += (extent - most) * bool(indices[0] < 0)
    return Run(len(places), first, step) if step and (np.diff(places) == step).all() else None


def _scattered(call: Call, scatter: Callable[[Tensor, Tensor, Tensor, gather.Combine], Tensor]) -> Tensor:
    x, indices, updates = call[0], call[1], call[2]
    numbers = {"add": python.add, "mul": python.mul, "max": te.maximum, "min": te.minimum}
    truths = {"add": python.or_, "mul": python.and_, "max": python.or_, "min": python.and_}
    reduction = call.choice("reduction", ("none", "mean", *numbers))
    if reduction == "none":
        return scatter(x, indices, updates, lambda _old, new: new)
    if reduction != "mean":
        return scatter(x, indices, updates, (truths if x.dtype is DType.BOOL else numbers)[reduction])
    wide = arithmetic_type(x.dtype) if x.dtype.is_float else DType.INT64 if x.dtype.is_signed else DType.UINT64
    sums = scatter(cast(x, wide), indices, cast(updates, wide), python.add)
    counts = scatter(filled(x.shape, 1, wide), indices, filled(updates.shape, 1, wide), python.add)
    return elementwise(python.truediv if wide.is_float else python.floordiv, sums, counts, dtype=x.dtype, name="mean")


@operator("TensorScatter")
def _tensor_scatter(call: Call) -> Tensor:
    cache, update, starts = call[0], call[1], call.optional(2)
    axis = dimension(call.integer("axis"), cache.rank)
    circular = call.choice("mode", ("linear", "circular")) == "circular"
    fits = require_same(put(cache.shape, axis), put(update.shape, axis))
    if not fits or (starts and not require_same(starts.shape, cache.shape[:1])):
        raise UserError(f"an update of shape {list(update.shape)} does not fit a cache of shape {list(cache.shape)}")

    def store(*i: Expr) -> tuple[tuple[Expr, ...], Expr]:
        place = i[axis].astype(DType.INT64) + (starts[i[0]] if starts else 0)
        return put(i, axis, te.checked(place % cache.shape[axis] if circular else place, cache.shape[axis])), update[i]

    return te.scatter(cache, update.shape, store)


@operator("OneHot")
def _one_hot(call: Call) -> Tensor:
    indices, depth, values = call[0], call.size(1), reshape(call[2], [2])
    axis = dimension(call.integer("axis"), indices.rank + 1)

    def value(*i: Expr) -> Expr:
        index, place = indices[put(i, axis)].astype(DType.INT64), i[axis].astype(DType.INT64)
        hot = index.equal(place) | index.equal(place - depth) if call.version >= 11 else index.equal(place)
        return te.select(hot, values[1], values[0])

    return te.compute((*indices.shape[:axis], depth, *indices.shape[axis:]), value, "one_hot")


define(
    Gather=lambda call: gathered(call, call.integer("axis")),
    GatherElements=lambda call: gather.gather_elements(call[0], call[1], call.integer("axis")),
    GatherND=lambda call: gather.gather_nd(call[0], call[1], call.integer("batch_dims", 0)),
    Scatter=lambda call: _scattered(call, partial(gather.scatter_elements, axis=call.integer("axis"))),
    ScatterElements=lambda call: _scattered(call, partial(gather.scatter_elements, axis=call.integer("axis"))),
    ScatterND=lambda call: _scattered(call, gather.scatter_nd),
)
