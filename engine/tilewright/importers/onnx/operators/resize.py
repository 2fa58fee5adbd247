"""Resize and Upsample, one dimension after another.

The specification gives coordinates no precision. Weights come from exact ones. Whatever is picked or counted follows
ONNX Runtime, which works in float32: there 3 / 0.33333334 is 9, as the model's author meant, and not 8.9999997.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import UserError
from tilewright.graph import check_shape
from tilewright.graph.operators import dimension, filled, put
from tilewright.graph.operators.elementwise import cast, elementwise, saturated
from tilewright.graph.operators.sampling import index_map, resample
from tilewright.importers.onnx.call import Call, operator
from tilewright.tensor import Array, DType, Tensor, Undecided, te

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_TIE = np.float32(1e-6)
"""How near to a half a coordinate counts as one."""
_RIM = 1e-5
"""How near to the end of an antialiasing filter a pixel counts as beyond it."""


def _to_nearest(tie: Callable[[Array], Array], places: Array) -> Array:
    return np.where(np.abs(places - np.floor(places) - 0.5) <= _TIE, tie(places), np.round(places))


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": partial(_to_nearest, np.floor),
    "round_prefer_ceil": partial(_to_nearest, np.ceil),
    "floor": np.floor,
    "ceil": np.ceil,
}
_WORKING_COPIES = 4
"""Arrays of a table's size that are alive while it is worked out."""


@dataclass(frozen=True)
class _Change:
    """What happens to one dimension."""

    axis: int
    before: int
    after: int
    scale: Fraction
    region: tuple[float, float]

    def coordinates(self, mode: str, real: type[np.floating[Any]]) -> Any:
        """Where in the input each output element lies."""
        i, last = np.arange(self.after, dtype=real), self.before - 1
        over, under = self.scale.as_integer_ratio() if real is np.float64 else (float(real(float(self.scale))), 1)
        centres = (i + 0.5) * under / over
        match mode:
            case "asymmetric":
                return i * under / over
            case "align_corners":
                return i * last / max(self.after - 1, 1)
            case "tf_half_pixel_for_nn":
                return centres
            case "tf_crop_and_resize":
                start, end = map(real, self.region)
                if self.after == 1:
                    return i + (start + end) / 2 * last
                return start * last + i * (end - start) * last / (self.after - 1)
            case "pytorch_half_pixel" if self.after == 1:
                return i
            case "half_pixel_symmetric":
                offset = self.before / 2 * (1 - self.after / (real(over) * self.before / under))
                return (offset + (i.astype(np.float64) + 0.5) * under / over - 0.5).astype(real)
        return centres - 0.5


@operator("Resize", "Upsample")
def _resize(call: Call) -> Tensor:
    if call[0].varies:
        return _repeated(call)
    x, changes = call[0], _changes(call)
    shape = [{change.axis: change.after for change in changes}.get(d, n) for d, n in enumerate(x.shape)]
    check_shape(f"the result of node '{call.name}'", shape)
    if 0 in shape:
        return filled(shape, 0, x.dtype)
    mode = call.choice("mode", ("nearest", "linear", "bilinear", "cubic"))
    transformation = call.choice("coordinate_transformation_mode", _COORDINATES) if call.version > 10 else "asymmetric"
    result = x
    for change in sorted(changes, key=_turn):
        call.check_room(_WORKING_COPIES * change.after)
        rounded = change.coordinates(transformation, np.float32)
        places = rounded if mode == "nearest" else _refined(rounded, change.coordinates(transformation, np.float64))
        if change.scale == 1 and (transformation != "tf_crop_and_resize" or change.region == (0, 1)):
            continue
        result = _nearest(call, result, change, places) if mode == "nearest" else _blended(call, result, change, places)
        if transformation == "tf_crop_and_resize":
            result = _extrapolated(call, result, change, rounded)
    if result.dtype.is_float and x.dtype.is_integer:
        wide = x.dtype.bytes >= 4
        return elementwise(lambda v: te.round(v) if wide else saturated(te.round(v), x.dtype), result, dtype=x.dtype)
    return cast(result, x.dtype)


def _repeated(call: Call) -> Tensor:
    """Where sizes vary: each element a whole number of times."""
    x, scales = call[0], _given(call, 2 if call.version > 10 else 1)
    modes = [call.text(name, "") for name in ("mode", "coordinate_transformation_mode", "nearest_mode")]
    if scales is None or len(scales) != x.rank or (scales % 1).any() or modes != ["nearest", "asymmetric", "floor"]:
        raise Undecided("only whole scales can resize a tensor whose size varies")
    counts = [int(scale) for scale in scales]
    shape = [extent * n for extent, n in zip(x.shape, counts, strict=True)]
    return te.compute(shape, lambda *i: x[[j // n if n > 1 else j for j, n in zip(i, counts, strict=True)]], "nearest")


def _refined(rounded: Array, exact: Array) -> Array:
    """Exact coordinates, except where they would give weight to a pixel that the rounded ones do not."""
    return np.where((np.floor(rounded) == np.floor(exact)) & (np.ceil(rounded) == np.ceil(exact)), exact, rounded)


def _turn(change: _Change) -> tuple[bool, int]:
    """Shrinking comes first. Resampling the last axis gathers single elements, so it gets the smallest tensor."""
    grows = change.scale >= 1
    return grows, -change.axis if grows else change.axis


def _given(call: Call, position: int) -> Array | None:
    tensor = call.optional(position)
    return call.known(position).ravel() if tensor and tensor.size else None


def _changes(call: Call) -> list[_Change]:
    x = call[0]
    axes = [dimension(axis, x.rank) for axis in call.integers("axes", ()) or range(x.rank)]
    extents, sizes = [x.shape[axis] for axis in axes], _given(call, 3)
    if sizes is not None:
        after = sizes.tolist()
        scales = [
            Fraction(size, extent) if extent else Fraction(1) for size, extent in zip(after, extents, strict=True)
        ]
        policy = call.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
            after = [int(float(np.float32(float(scales[0])) * np.float32(extent)) + 0.5) for extent in extents]
    else:
        factors = np.array(call.reals("scales")) if call.version < 9 else _given(call, 2 if call.version > 10 else 1)
        if factors is None or not (factors > 0).all():
            raise UserError("it needs sizes, or scales that are positive")
        scales = [Fraction(float(factor)) for factor in factors]
        after = [int(np.float32(extent) * np.float32(f)) for extent, f in zip(extents, factors, strict=True)]
    cropping = call.text("coordinate_transformation_mode", "") == "tf_crop_and_resize"
    region = _given(call, 1) if cropping else None
    regions = [(0.0, 1.0)] * len(axes) if region is None else map(tuple, region.astype(float).reshape(2, -1).T)
    return [_Change(*items) for items in zip(axes, extents, after, scales, regions, strict=True)]


def _nearest(call: Call, x: Tensor, change: _Change, places: Array) -> Tensor:
    early = "floor" if change.scale >= 1 else "ceil"
    rounding = _ROUNDINGS[call.choice("nearest_mode", list(_ROUNDINGS)) if call.version > 10 else early]
    picked, axis = rounding(places).astype(np.int64), change.axis
    if change.after == change.before and np.array_equal(picked, np.arange(change.after)):
        return x
    place = index_map(picked, change.before, call.table)
    return te.compute(put(x.shape, axis, change.after), lambda *i: x[put(i, axis, place(i[axis], 0))], "nearest")


def _blended(call: Call, x: Tensor, change: _Change, places: Array) -> Tensor:
    cubic = call.text("mode") == "cubic"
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
    beyond = (d > radius - _RIM) & (squeeze < 1)
    weights[beyond], ragged = 0, bool(beyond.any())
    if call.flag("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < change.before))
    sums = weights.sum(axis=1, keepdims=True)
    return resample(x, change.axis, first, weights / np.where(sums == 0, 1, sums), call.table, ragged=ragged)


def _extrapolated(call: Call, x: Tensor, change: _Change, places: Array) -> Tensor:
    outside = (places < 0) | (places > change.before - 1)
    if not outside.any():
        return x
    mask, fill = call.table(outside), te.const(call.real("extrapolation_value"), DType.FLOAT32).astype(x.dtype)
    return te.compute(x.shape, lambda *i: te.select(mask[i[change.axis]], fill, x[i]), "extrapolate")
