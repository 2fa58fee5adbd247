"""Resizing a dimension whose size varies. Each call works out its own tables, in float32 as ONNX Runtime does."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from math import prod

from tilewright.errors import UserError
from tilewright.graph.operators import put, total
from tilewright.graph.operators.indexing import can_supply, may_be_one
from tilewright.graph.operators.sampling import blended, varying_index_map, weight_type
from tilewright.importers.onnx.call import Call
from tilewright.importers.onnx.operators.resize_changes import RIM, TIE, Change, single
from tilewright.tensor import (
    INDEX,
    DType,
    Expr,
    Opcode,
    Operand,
    Tensor,
    apply,
    as_expr,
    greatest_of,
    te,
)

Coordinate = Callable[[Expr], Expr]
"""Where in the input the result's element at an index lies."""


def resized(call: Call, x: Tensor, change: Change, mode: str, transformation: str) -> Tensor:
    if not can_supply(change.before, prod(put(x.shape, change.axis, change.after))):
        raise UserError("an empty dimension cannot be resized")
    coordinate, axis = functools.partial(_coordinate, change, transformation), change.axis
    if mode == "nearest":
        place = varying_index_map(
            lambda i: _nearest(call, change, coordinate(i)), change.after, change.before, call.emit
        )
        result = te.compute(put(x.shape, axis, change.after), lambda *i: x[put(i, axis, place(i[axis], 0))], "nearest")
    else:
        result = _blended(call, x, change, coordinate)
    if transformation != "tf_crop_and_resize":
        return result
    fill = te.const(call.real("extrapolation_value"), DType.FLOAT32).astype(result.dtype)

    def extrapolated(*i: Expr) -> Expr:
        place = coordinate(i[axis])
        return te.select((place < 0) | (place > change.before - 1), fill, result[i])

    return te.compute(result.shape, extrapolated, "extrapolate")


def _coordinate(change: Change, transformation: str, index: Expr) -> Expr:
    i, scale, last = index.astype(DType.FLOAT32), single(change.scale), single(change.before - 1)
    gaps = single(greatest_of(change.after - 1, 1))

    def unless_alone(place: Expr, alone: Operand) -> Expr:
        return te.select(as_expr(change.after) > 1, place, alone) if may_be_one(change.after) else place

    match transformation:
        case "asymmetric":
            return i / scale
        case "align_corners":
            return i * last / gaps
        case "tf_half_pixel_for_nn":
            place = (i + 0.5) / scale
            return te.select(scale.equal(1), i, place) if isinstance(change.scale, Expr) else place
        case "tf_crop_and_resize":
            start, end = map(single, change.region)
            return unless_alone(
                apply(Opcode.ROUNDED_MUL, start, last) + i * (end - start) * last / gaps, (start + end) / 2 * last
            )
        case "pytorch_half_pixel":
            return unless_alone((i + 0.5) / scale - 0.5, 0)
        case "half_pixel_symmetric":
            offset = single(change.before) / 2 * (1 - single(change.after) / (scale * change.before))
            centre = (i.astype(DType.FLOAT64) + 0.5) / scale.astype(DType.FLOAT64)
            return (offset.astype(DType.FLOAT64) + centre - 0.5).astype(DType.FLOAT32)
    return (i + 0.5) / scale - 0.5


def _nearest(call: Call, change: Change, place: Expr) -> Expr:
    if call.version <= 10:
        return te.select(single(change.scale) < 1, te.ceil(place), te.floor(place))
    mode = call.choice("nearest_mode", ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
    directed = te.floor(place) if mode.endswith("floor") else te.ceil(place)
    is_tie = abs(place - te.floor(place) - 0.5) <= float(TIE)
    return te.select(is_tie, directed, te.round(place)) if mode.startswith("round") else directed


def _blended(call: Call, x: Tensor, change: Change, coordinate: Coordinate) -> Tensor:
    cubic, scale = call.text("mode") == "cubic", change.scale
    reach = radius = 2 if cubic else 1
    squeezes = call.flag("antialias") and (isinstance(scale, Expr) or scale < 1)
    if squeezes and isinstance(scale, Fraction):
        reach = math.ceil(radius / scale)
    elif squeezes:
        widest = te.clip(te.ceil(radius / single(scale)), radius, 2 * radius * single(change.before))
        reach = call.builder.size_from_formula(f"{call.name}/reach", widest.astype(INDEX))

    def first(i: Expr) -> Expr:
        return te.floor(coordinate(i))

    def weight(i: Expr, tap: Expr) -> Expr:
        index = first(i) + (tap + (1 - reach)).astype(DType.FLOAT32)
        d = abs(index - coordinate(i)).astype(weight_type(x))
        d = d * te.minimum(single(scale), 1).astype(d.dtype) if squeezes else d
        share = _cubic(d, call.real("cubic_coeff_a")) if cubic else te.maximum(1 - d, 0)
        share = te.select(d > radius - RIM, 0, share) if squeezes else share
        return te.select((index >= 0) & (index < change.before), share, 0) if call.flag("exclude_outside") else share

    weights = shares = te.compute((change.after, 2 * reach), weight, "weights")
    if squeezes or call.flag("exclude_outside"):
        sums = total(shares, [1], keep=False)
        weights = te.compute(shares.shape, lambda i, t: shares[i, t] / te.select(sums[i].equal(0), 1, sums[i]), "share")
    place = varying_index_map(first, change.after, change.before, call.emit)
    return blended(x, change.axis, lambda i, tap: place(i, tap + (1 - reach)), call.emit(weights), ragged=squeezes)


def _cubic(d: Expr, a: float) -> Expr:
    return te.select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, te.select(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))
