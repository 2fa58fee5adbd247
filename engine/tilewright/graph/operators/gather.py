"""Loads and stores at indices that come from data. Every index is checked, and may count from the end."""

from collections.abc import Callable, Sequence

from tilewright.errors import UserError
from tilewright.graph.operators.indexing import can_supply, dimension, put, wrapped
from tilewright.tensor import Expr, Tensor, require_at_least, require_same, te

Combine = Callable[[Expr, Expr], Expr]


def gather(x: Tensor, indices: Tensor, axis: int, batch: int = 0) -> Tensor:
    """Whole slices along an axis. The first `batch` dimensions of both tensors pair up."""
    axis, picked = dimension(axis, x.rank), indices.shape[batch:]
    _check_not_empty(x.shape[axis : axis + 1], indices)
    if not require_same(x.shape[:batch], indices.shape[:batch]):
        raise UserError(f"shapes {list(x.shape)} and {list(indices.shape)} differ in their batch dimensions")

    def value(*i: Expr) -> Expr:
        index = indices[*i[:batch], *i[axis : axis + len(picked)]]
        return x[*i[:axis], wrapped(index, x.shape[axis]), *i[axis + len(picked) :]]

    return te.compute(put(x.shape, axis, *picked), value, "gather")


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    place = _element_place(x, indices, axis)
    return te.compute(indices.shape, lambda *i: x[place(i)], "gather")


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, combine: Combine, axis: int) -> Tensor:
    place = _element_place(x, indices, axis)
    _check_updates(updates, indices.shape)
    return te.scatter(x, indices.shape, lambda *i: (place(i), updates[i]), combine)


def gather_nd(x: Tensor, indices: Tensor, batch: int = 0) -> Tensor:
    """Slices whose leading indices lie along the last dimension of `indices`."""
    shape, place = _slice_places(x, indices, batch)
    return te.compute(shape, lambda *i: x[place(i)], "gather")


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, combine: Combine) -> Tensor:
    shape, place = _slice_places(x, indices, 0)
    _check_updates(updates, shape)
    return te.scatter(x, shape, lambda *i: (place(i), updates[i]), combine)


def reverse_sequences(x: Tensor, lengths: Tensor, time: int, batch: int) -> Tensor:
    """Each member of the batch, with as many of its first steps reversed as its length says."""
    time, batch = dimension(time, x.rank), dimension(batch, x.rank)
    if not require_same(lengths.shape, [x.shape[batch]]):
        raise UserError(f"it has {lengths.count} lengths for a batch of {x.shape[batch]}")

    def value(*i: Expr) -> Expr:
        length, step = lengths[i[batch]], i[time].astype(lengths.dtype)
        return x[put(i, time, te.checked(te.select(step < length, length - 1 - step, step), x.shape[time]))]

    return te.compute(x.shape, value, "reverse")


def _element_place(x: Tensor, indices: Tensor, axis: int) -> Callable[[Sequence[Expr]], Sequence[Expr]]:
    axis = dimension(axis, x.rank)
    _check_not_empty(x.shape, indices)
    if x.rank != indices.rank or not all(map(require_at_least, put(x.shape, axis), put(indices.shape, axis))):
        raise UserError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    return lambda i: put(i, axis, wrapped(indices[i], x.shape[axis]))


def _slice_places(
    x: Tensor, indices: Tensor, batch: int
) -> tuple[Sequence[int], Callable[[Sequence[Expr]], Sequence[Expr]]]:
    *outer, depth = indices.shape
    if batch + depth > x.rank or not require_same(x.shape[:batch], outer[:batch]):
        raise UserError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    _check_not_empty(x.shape[batch : batch + depth], indices)

    def place(i: Sequence[Expr]) -> Sequence[Expr]:
        picked = [wrapped(indices[*i[: len(outer)], k], x.shape[batch + k]) for k in range(depth)]
        return (*i[:batch], *picked, *i[len(outer) :])

    return (*outer, *x.shape[batch + depth :]), place


def _check_not_empty(extents: Sequence[int], indices: Tensor) -> None:
    if not all(can_supply(extent, indices.count) for extent in extents):
        raise UserError("no index lies inside an empty dimension")


def _check_updates(updates: Tensor, shape: Sequence[int]) -> None:
    if not require_same(updates.shape, shape):
        raise UserError(f"the updates have shape {list(updates.shape)}, but the indices need {list(shape)}")
