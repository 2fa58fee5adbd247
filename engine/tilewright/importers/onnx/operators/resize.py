"""Resize and Upsample, one dimension after another.

The specification gives coordinates no precision. Weights come from exact ones. Whatever is picked or counted follows
ONNX Runtime, which works in float32: there 3 / 0.33333334 is 9, as the model's author meant, and not 8.9999997.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from tilewright.graph import check_shape
from tilewright.graph.operators import filled, put
from tilewright.graph.operators.elementwise import cast, elementwise, saturated
from tilewright.graph.operators.sampling import index_map, resample
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.operators.resize_changes import RIM, TIE, Change, changes_of
from tilewright.importers.onnx.operators.resize_varying import resized
from tilewright.tensor import Array, DType, Tensor, te

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


def _to_nearest(tie: Callable[[Array], Array], places: Array) -> Array:
    return np.where(np.abs(places - np.floor(places) - 0.5) <= TIE, tie(places), np.round(places))


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": partial(_to_nearest, np.floor),
    "round_prefer_ceil": partial(_to_nearest, np.ceil),
    "floor": np.floor,
    "ceil": np.ceil,
}
_WORKING_COPIES = 4
"""Arrays of a table's size that are alive while it is worked out."""


@operator("Resize", "Upsample")
def _resize(call: Call) -> Tensor:
    x, changes = call[0], changes_of(call)
    shape = [{change.axis: change.after for change in changes}.get(d, n) for d, n in enumerate(x.shape)]
    check_shape(f"the result of node '{call.name}'", shape)
    if 0 in shape:
        return filled(shape, 0, x.dtype)
    mode = call.choice("mode", ("nearest", "linear", "bilinear", "cubic"))
    transformation = call.choice("coordinate_transformation_mode", _COORDINATES) if call.version > 10 else "asymmetric"
    result = x
    for change in sorted(changes, key=_turn):
        if change.scale == 1 and (transformation != "tf_crop_and_resize" or change.region == (0, 1)):
            continue
        if change.varies:
            result = resized(call, result, change, mode, transformation)
            continue
        call.check_room(_WORKING_COPIES * change.after)
        rounded = change.coordinates(transformation, np.float32)
        places = rounded if mode == "nearest" else _refined(rounded, change.coordinates(transformation, np.float64))
        result = _nearest(call, result, change, places) if mode == "nearest" else _blended(call, result, change, places)
        if transformation == "tf_crop_and_resize":
            result = _extrapolated(call, result, change, rounded)
    if result.dtype.is_float and x.dtype.is_integer:
        wide = x.dtype.bytes >= 4
        return elementwise(lambda v: te.round(v) if wide else saturated(te.round(v), x.dtype), result, dtype=x.dtype)
    return cast(result, x.dtype)


def _refined(rounded: Array, exact: Array) -> Array:
    """Exact coordinates, except where they would give weight to a pixel that the rounded ones do not."""
    return np.where((np.floor(rounded) == np.floor(exact)) & (np.ceil(rounded) == np.ceil(exact)), exact, rounded)


def _turn(change: Change) -> tuple[bool, int]:
    """Shrinking comes first. Resampling the last axis gathers single elements, so it gets the smallest tensor."""
    return change.grows, -change.axis if change.grows else change.axis


def _nearest(call: Call, x: Tensor, change: Change, places: Array) -> Tensor:
    early = "floor" if change.grows else "ceil"
    rounding = _ROUNDINGS[call.choice("nearest_mode", list(_ROUNDINGS)) if call.version > 10 else early]
    picked, axis = rounding(places).astype(np.int64), change.axis
    if change.after == change.before and np.array_equal(picked, np.arange(change.after)):
        return x
    place = index_map(picked, change.before, call.table)
    return te.compute(put(x.shape, axis, change.after), lambda *i: x[put(i, axis, place(i[axis], 0))], "nearest")


def _blended(call: Call, x: Tensor, change: Change, places: Array) -> Tensor:
    cubic = call.text("mode") == "cubic"
    assert isinstance(change.scale, Fraction)
    squeeze = min(float(change.scale), 1) if call.flag("antialias") else 1
    radius = 2 if cubic else 1
    reach = int(np.ceil(radius / squeeze))
    call.check_room(_WORKING_COPIES * change.after * 2 * reach)
    first = np.floor(places).astype(np.int64) - reach + 1
    indices = first[:, None] + np.arange(2 * reach)
    d = np.abs(indices - places[:, None]) * squeeze
    weights = np.maximum(1 - d, 0)
    if cubic:
        a = call.real("cubic_coeff_a")
        weights = np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])
    beyond = (d > radius - RIM) & (squeeze < 1)
    weights[beyond], ragged = 0, bool(beyond.any())
    if call.flag("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < change.before))
    sums = weights.sum(axis=1, keepdims=True)
    return resample(x, change.axis, first, weights / np.where(sums == 0, 1, sums), call.table, ragged=ragged)


def _extrapolated(call: Call, x: Tensor, change: Change, places: Array) -> Tensor:
    outside = (places < 0) | (places > change.before - 1)
    if not outside.any():
        return x
    mask, fill = call.table(outside), te.const(call.real("extrapolation_value"), DType.FLOAT32).astype(x.dtype)
    return te.compute(x.shape, lambda *i: te.select(mask[i[change.axis]], fill, x[i]), "extrapolate")
