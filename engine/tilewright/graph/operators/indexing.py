"""Arithmetic on indices: broadcasting, flat positions and bounds."""

import functools
import operator
from collections.abc import Iterable, Sequence
from math import prod
from typing import TypeVar

from tilewright.errors import UserError
from tilewright.tensor import (
    INDEX,
    Axis,
    Expr,
    Operand,
    Shape,
    Size,
    Tensor,
    as_expr,
    bounds_of,
    greatest_of,
    least_of,
    require,
    require_equal,
    room_for,
    te,
    whole,
)
from tilewright.tensor.conditions import will_equal

Item = TypeVar("Item")


def dimension(axis: int, rank: int) -> int:
    """An axis that may count from the end, as a position."""
    if not -rank <= axis < rank:
        raise UserError(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def put(items: Sequence[Item], position: int, *new: Item) -> tuple[Item, ...]:
    """`items` with the one at `position` replaced by any number of new ones."""
    return (*items[:position], *new, *items[position + 1 :])


def affine(terms: Iterable[tuple[Operand, int]], offset: int = 0) -> Expr:
    """The sum of `index * factor` and the offset, without terms that do nothing."""
    parts: list[Expr] = []
    for index, factor in terms:
        if not isinstance(index, Expr):
            offset += whole(index) * factor
        elif factor != 0:
            parts.append(index if factor == 1 else index * factor)
    if offset != 0 or not parts:
        parts.append(as_expr(offset, INDEX))
    return functools.reduce(operator.add, parts)


def shifted(index: Operand, offset: int) -> Expr:
    return affine([(index, 1)], offset)


def flatten(indices: Sequence[Operand], shape: Sequence[int]) -> Expr:
    """The row-major position of an index."""
    if any(isinstance(extent, Size) for extent in shape[1:]):  # By Horner's rule, which `unflatten` undoes.
        return affine([(flatten(indices[:-1], shape[:-1]), shape[-1]), *[(indices[-1], 1)] * (shape[-1] != 1)])
    return affine((index, prod(shape[d + 1 :])) for d, index in enumerate(indices) if shape[d] != 1)


def unflatten(position: Expr, shape: Sequence[int]) -> tuple[Operand, ...]:
    """The index at a row-major position."""
    if any(isinstance(extent, Size) for extent in shape[1:]):
        *outer, last = shape
        if all(extent == 1 for extent in outer):
            return (*[0] * len(outer), position)
        return (*unflatten(position, outer), 0) if last == 1 else (*unflatten(position // last, outer), position % last)
    indices: list[Operand] = []
    for d, extent in enumerate(map(room_for, shape)):
        stride = prod(shape[d + 1 :])
        index = position // stride if stride > 1 else position
        indices.append(0 if extent <= 1 else index % extent if room_for(prod(shape[:d])) > 1 else index)
    return tuple(indices)


def broadcast_shape(*shapes: Sequence[int]) -> Shape:
    rank = max(map(len, shapes))

    def both(a: int, b: int) -> int:
        if (extent := _broadcast_extent(a, b)) is None:
            raise UserError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        return extent

    columns = zip(*((1,) * (rank - len(s)) + tuple(s) for s in shapes), strict=True)
    return tuple(functools.reduce(both, column) for column in columns)


def _broadcast_extent(a: int, b: int) -> int | None:
    """None if they never broadcast. A size that varies does in each call where it is 1."""
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    loose = [extent for extent in (a, b) if may_be_one(extent)]
    if not loose:
        return (b if isinstance(a, Size) else a) if require_equal(a, b) else None
    misfit = functools.reduce(least_of, (abs(extent - 1) for extent in loose), abs(a - b))
    result = (b if loose == [a] else a) if len(loose) == 1 else greatest_of(a, b) * least_of(least_of(a, b), 1)
    rivals = () if result in (a, b) else (result - a, result - b)
    if not require(-misfit, f"that {a} and {b} broadcast", rivals):
        return None
    return next((x for x in (a, b) if rivals and will_equal(result, x) and require_equal(result, x)), result)


def may_be_one(extent: int) -> bool:
    return bounds_of(abs(extent - 1))[0] <= 0


def broadcast_index(shape: Sequence[int], indices: Sequence[Operand], full: Sequence[int] = ()) -> tuple[Operand, ...]:
    """The index into `shape` that an index into a broadcast of it stands for.

    Given the broadcast's `full` shape, a dimension of size 1 in both keeps its index, so that fusion sees a plain map.
    """
    own = indices[len(indices) - len(shape) :]
    wide = full[len(full) - len(shape) :] if full else [0] * len(shape)

    def kept(index: Operand, extent: int, w: int) -> Operand:
        if isinstance(extent, Size) and extent != (index.length if isinstance(index, Axis) else w):
            return affine([(index, least_of(abs(extent - 1), 1))])
        return index if extent != 1 or w == 1 else 0

    return tuple(map(kept, own, shape, wide))


def broadcast_load(tensor: Tensor, indices: Sequence[Operand], full: Sequence[int] = ()) -> Expr:
    index = broadcast_index(tensor.shape, indices, full)
    if not index or not isinstance(last := tensor.shape[-1], Size) or index[-1] is indices[-1]:
        return tensor[index]
    # A stride that is 0 or 1 would make each vector a gather.
    return te.select(as_expr(last).equal(1), tensor[*index[:-1], 0], tensor[*index[:-1], indices[-1]])


def can_supply(extent: int, count: int) -> bool:
    """Requires a dimension not to be empty, in a call that reads any of `count` elements from it."""
    return bounds_of(extent)[0] > 0 or require(least_of(extent, 1) - least_of(count, 1), f"{extent} >= 1")


def inside(indices: Sequence[Expr], shape: Sequence[int]) -> Expr | bool:
    return te.all_of((index >= 0) & (index < extent) for index, extent in zip(indices, shape, strict=True))


def wrapped(index: Expr, extent: int) -> Expr:
    """A checked index from data, which counts from the end if it is negative."""
    if index.dtype.is_signed:
        index = index.astype(INDEX) if index.dtype.bytes < INDEX.bytes else index
        index = te.select(index < 0, index + extent, index)
    return te.checked(index, extent)
