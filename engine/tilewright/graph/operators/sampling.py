"""Reading a tensor between its elements: at coordinates known at build time, and at coordinates from data."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.formulas import MOST_TRIED, line_through, tabulated
from tilewright.graph.operators.indexing import affine, inside, put, shifted
from tilewright.graph.operators.movement import folded_index
from tilewright.tensor import (
    INDEX,
    Array,
    DType,
    Expr,
    Operand,
    Size,
    SizeOf,
    Tensor,
    as_expr,
    bounds_of,
    require_at_least,
    room_for,
    te,
    walk,
)

Table = Callable[[Array], Tensor]
"""Makes a constant."""
IndexMap = Callable[[Expr, Operand], Expr]
"""From a result's index and an offset, the index to read."""
Taps = list[tuple[Expr, Operand]]
"""Indices along one dimension, each with its weight."""

_MAX_UNROLLED_TAPS = 4
_FAR = 2.0**24


def index_map(indices: Array, extent: int, table: Table) -> IndexMap:
    """The function `indices[i] + offset`, clamped into the extent: arithmetic where that can say it, else a table."""
    count, steps = len(indices), np.arange(len(indices))
    for slope in (Fraction(extent, max(count, 1)), Fraction(max(extent - 1, 0), max(count - 1, 1))):
        rests = indices * slope.denominator - steps * slope.numerator
        if count and np.ptp(rests) < slope.denominator and 4 * count * extent < INDEX.highest:
            return functools.partial(_sloped, slope, int(rests.max()), indices, extent)
    stored = table(indices.astype(np.int32))
    return lambda i, offset: te.checked(te.clip(stored[i] + offset, 0, extent - 1), extent)


def _sloped(slope: Fraction, start: int, indices: Array, extent: int, i: Expr, offset: Operand) -> Expr:
    index = affine([(i, slope.numerator)], start)
    index = affine([(index // slope.denominator if slope.denominator > 1 else index, 1), (offset, 1)])
    if isinstance(offset, Expr) or indices.min() + offset < 0 or indices.max() + offset >= extent:
        return te.clip(index, 0, extent - 1)
    return index


def varying_index_map(
    picked: Callable[[Expr], Expr], length: int, extent: int, emit: Callable[[Tensor], Tensor]
) -> IndexMap:
    """As `index_map`, where sizes vary. Each call makes its own table, if one is needed."""
    last, count, formula = extent - 1, room_for(length), picked(te.axis(length))
    is_steady = count <= MOST_TRIED and not any(isinstance(node, SizeOf) for node in walk([formula]))
    line = line_through(tabulated(formula, lambda _: np.arange(count)).astype(np.int64)) if is_steady else None
    if line is None:
        table = emit(te.compute([length], lambda i: picked(i).astype(INDEX), "places"))
        return lambda i, offset: te.checked(te.clip(table[i] + offset, 0, last), extent)
    (over, under), start = line[0].as_integer_ratio(), line[1]
    ends = start // under, ((length - 1) * over + start) // under

    def sloped(i: Expr, offset: Operand) -> Expr:
        index = affine([(i, over)], start)
        index = affine([(index // under if under > 1 else index, 1), (offset, 1)])
        if isinstance(offset, Expr) or over < 0 or ends[0] + offset < 0 or bounds_of(last - ends[1])[0] < offset:
            return te.clip(index, 0, last)
        return index

    return sloped


def steady_ratio(above: int, below: int) -> Fraction | None:
    """Of two sizes, if it is the same over their whole range."""
    over, under = bounds_of(above)[1], bounds_of(below)[1]
    return Fraction(over, under) if under and above * under == below * over else None


def resample(x: Tensor, axis: int, first: Array, weights: Array, table: Table, *, ragged: bool = False) -> Tensor:
    """Along an axis, `sum(weights[i, t] * x[first[i] + t])`, where indices past an end read the end.

    Zero weights fill up the shorter of `ragged` windows, and must not let a NaN in.
    """
    place = index_map(first, x.shape[axis], table)
    return blended(x, axis, place, table(weights.astype(weight_type(x).numpy)), ragged=ragged)


def weight_type(x: Tensor) -> DType:
    return x.dtype if x.dtype is DType.FLOAT64 else DType.FLOAT32


def blended(x: Tensor, axis: int, place: IndexMap, stored: Tensor, *, ragged: bool) -> Tensor:
    """As `resample`, with the weights in a tensor."""
    (count, taps), dtype = stored.shape, stored.dtype

    def term(i: Sequence[Expr], tap: Operand) -> Expr:
        element, weight = x[put(i, axis, place(i[axis], tap))].astype(dtype), stored[i[axis], tap]
        return (te.select(weight.equal(0), 0, element) if ragged else element) * weight

    shape, r = put(x.shape, axis, count), te.axis(taps)
    if isinstance(taps, Size) or taps > _MAX_UNROLLED_TAPS:
        return te.compute(shape, lambda *i: te.sum(term(i, r), r), "resample")
    return te.compute(shape, lambda *i: functools.reduce(operator.add, [term(i, t) for t in range(taps)]), "resample")


def nearest_taps(coordinate: Expr) -> Taps:
    return [(_whole(te.round(coordinate)), 1)]


def linear_taps(coordinate: Expr) -> Taps:
    low = te.floor(coordinate)
    return [(_whole(low), 1 - (coordinate - low)), (_whole(low) + 1, coordinate - low)]


def cubic_taps(coordinate: Expr, a: float = -0.75) -> Taps:
    low = te.floor(coordinate)
    t = coordinate - low
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (1 + t, 2 - t)]
    return [(shifted(_whole(low), k), weight) for k, weight in enumerate([far[0], *near, far[1]], -1)]


def _whole(coordinate: Expr) -> Expr:
    return te.select(coordinate > -_FAR, te.minimum(coordinate, _FAR), -_FAR).astype(INDEX)


def weighted_corners(x: Tensor, leading: Sequence[Operand], taps: Sequence[Taps], padding: str | None) -> list[Expr]:
    """The terms of an interpolation over the last dimensions. Outside lie zeros, or what a padding mode puts there."""
    extents, terms = x.shape[len(leading) :], []
    if not all(require_at_least(extent, 1) for extent in extents):
        raise UserError(f"the shape {list(x.shape)} has no elements to sample")
    for corner in itertools.product(*taps):
        indices = [index for index, _ in corner]
        places = [te.checked(folded_index(i, n, padding or "edge"), n) for i, n in zip(indices, extents, strict=True)]
        weight = as_expr(functools.reduce(operator.mul, [weight for _, weight in corner]))
        element = x[*leading, *places]
        term = element.astype(weight.dtype) * weight if weight.dtype.is_float else element
        terms.append(term if padding else te.select(inside(indices, extents), term, 0))
    return terms


def interpolated(x: Tensor, leading: Sequence[Operand], taps: Sequence[Taps], padding: str | None = None) -> Expr:
    total: Expr = functools.reduce(operator.add, weighted_corners(x, leading, taps, padding))
    return total
