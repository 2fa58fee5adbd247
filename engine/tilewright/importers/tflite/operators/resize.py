"""Resizing images, one dimension after the other."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.operators import put, rounded_away
from tilewright.graph.operators.elementwise import cast, elementwise
from tilewright.graph.operators.sampling import steady_ratio, varying_index_map
from tilewright.importers.tflite.call import Call, converts
from tilewright.importers.tflite.encoding import round_away
from tilewright.tensor import (
    Array,
    DType,
    Expr,
    Opcode,
    Tensor,
    apply,
    as_expr,
    greatest_of,
    least_of,
    require_at_least,
    symbols_in,
    te,
)

_MAX_EXTENT = 2**20
_FRACTION_BITS = 10
_UNIT = 1 << _FRACTION_BITS

_Taps = tuple[list[Callable[[Expr], Expr]], Tensor]
"""From a new element to the old ones on either side of it, and the weight of each second one."""


def _operands(call: Call) -> tuple[Tensor, Sequence[int]]:
    sizes = call.sizes(1, 2)
    if not all(require_at_least(size, 1) and require_at_least(_MAX_EXTENT, size) for size in sizes):
        raise UserError(f"it cannot resize to {sizes}; each size must lie between 1 and {_MAX_EXTENT:,}")
    x = call.input(0, (None,) * 4).tensor
    for extent in x.shape[1:3]:
        require_at_least(extent, 1)
    return x, sizes


def _ratio(call: Call, old: int, new: int) -> tuple[int, int]:
    corner = least_of(greatest_of(new - 1, 0), 1) if call.option("align_corners") else 0
    return old - corner, new - corner


def _centres(call: Call, old: int, new: int) -> Array:
    """Where each new element lies among the old ones, in float32."""
    above, below = _ratio(call, old, new)
    offset = 0.5 if call.option("half_pixel_centers") else 0.0
    return (np.arange(new, dtype=np.float32) + offset) * (np.float32(above) / np.float32(below))


def _centre(call: Call, old: int, new: int, index: Expr) -> Expr:
    """One of `_centres`, where a size varies."""
    above, below = _ratio(call, old, new)
    ratio = steady_ratio(above, below)
    scale = as_expr(above, DType.FLOAT32) / below if ratio is None else float(ratio)
    return apply(Opcode.ROUNDED_MUL, index.astype(DType.FLOAT32) + 0.5 * call.flag("half_pixel_centers"), scale)


def _source(call: Call, places: Array, extent: int, index: Expr) -> Expr:
    """`places[index]` held inside the old extent: as arithmetic where each old element is simply repeated."""
    places = np.clip(places, 0, extent - 1).astype(np.int32)
    repeats, steps = max(places.size // extent, 1), np.arange(places.size)
    if np.array_equal(places, steps // repeats):
        return index // repeats
    return te.checked(call.table(places)[index], extent)


@converts("RESIZE_NEAREST_NEIGHBOR")
def _nearest(call: Call) -> Tensor:
    x, sizes = _operands(call)

    def source(axis: int, index: Expr) -> Expr:
        old, new = x.shape[axis], sizes[axis - 1]

        def picked(i: Expr) -> Expr:
            centre = _centre(call, old, new, i)
            return rounded_away(centre, 0, 2**30) if call.option("align_corners") else te.floor(centre)

        if symbols_in([old, new]):
            return varying_index_map(picked, new, old, call.emit)(index, 0)
        centres = _centres(call, old, new)
        places = round_away(centres) if call.option("align_corners") else np.floor(centres)
        return _source(call, places, x.shape[axis], index)

    shape = (x.shape[0], *sizes, x.shape[3])
    return te.compute(shape, lambda n, h, w, c: x[n, source(1, h), source(2, w), c], "resize")


@converts("RESIZE_BILINEAR")
def _bilinear(call: Call) -> Tensor:
    """Signed integers are interpolated with 10-bit weights, and all other types in float32."""
    x, sizes = _operands(call)
    dtype = {DType.INT8: DType.INT32, DType.INT16: DType.INT64}.get(x.dtype, DType.FLOAT32)
    result = _stretched(call, _stretched(call, x, 2, sizes[1], dtype), 1, sizes[0], dtype)
    if x.dtype.is_float:
        return cast(result, x.dtype)
    if dtype.is_float:
        return elementwise(lambda v: v + 0.5, result, dtype=x.dtype, name="round")
    bits, sign = 2 * _FRACTION_BITS, dtype.bits - 1
    return elementwise(lambda v: v + (v >> sign) + (1 << bits - 1) >> bits, result, dtype=x.dtype, name="round")


def _steps(call: Call, old: int, new: int) -> tuple[int, int]:
    """From one new element to the next, and to the first, in units."""
    above, below = _ratio(call, old, new)
    if (ratio := steady_ratio(above, below)) is not None and _UNIT % ratio.denominator == 0:
        above, below = ratio.as_integer_ratio()
    step = (_UNIT * above + below // 2) // below
    return step, (step // 2 - _UNIT // 2) * call.flag("half_pixel_centers")


def _taps(call: Call, old: int, new: int, dtype: DType) -> _Taps:
    if dtype.is_float:
        places = _centres(call, old, new) - 0.5 * call.flag("half_pixel_centers")
        lower, upper = np.floor(places), np.ceil(places)
        weights = call.table(places - lower)
    else:
        step, start = _steps(call, old, new)
        lower, fractions = np.divmod(np.arange(new) * step + start, _UNIT)
        upper, weights = lower + 1, call.table(fractions.astype(np.int16))
    return [partial(_source, call, side, old) for side in (lower, upper)], weights


def _varying_taps(call: Call, old: int, new: int, dtype: DType) -> _Taps:
    def taps(i: Expr) -> tuple[Expr, Expr, Expr]:
        if dtype.is_float:
            place = _centre(call, old, new, i) - 0.5 * call.flag("half_pixel_centers")
            return te.floor(place), te.ceil(place), place - te.floor(place)
        step, start = _steps(call, old, new)
        place = i * step + start
        return place // _UNIT, place // _UNIT + 1, (place % _UNIT).astype(DType.INT16)

    def side(which: int) -> Callable[[Expr], Expr]:
        source = varying_index_map(lambda i: taps(i)[which], new, old, call.emit)
        return lambda i: source(i, 0)

    return [side(0), side(1)], call.emit(te.compute([new], lambda i: taps(i)[2], "weights"))


def _stretched(call: Call, x: Tensor, axis: int, new: int, dtype: DType) -> Tensor:
    old = x.shape[axis]
    sides, weights = (_varying_taps if symbols_in([old, new]) else _taps)(call, old, new, dtype)

    def value(*i: Expr) -> Expr:
        first, second = (x[put(i, axis, side(i[axis]))].astype(dtype) for side in sides)
        weight = weights[i[axis]].astype(dtype)
        return first * (1 - weight) + second * weight if dtype.is_float else first * _UNIT + (second - first) * weight

    return te.compute(put(x.shape, axis, new), value, "resize")
