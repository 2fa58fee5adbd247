"""Resize and Upsample, one dimension after another."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.builder import check_shape
from tilewright.graph.operators.elementwise import cast, elementwise, saturated
from tilewright.graph.operators.indexing import dimension, put
from tilewright.graph.operators.movement import filled
from tilewright.graph.operators.sampling import index_map, resample
from tilewright.importers.onnx.call import Call, operator
from tilewright.tensor import te
from tilewright.tensor.dtype import Array, DType
from tilewright.tensor.expr import Tensor

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_WORKING_COPIES = 4
"""Arrays of a table's size that are alive while it is worked out."""


@dataclass(frozen=True)
class _Change:
    """What happens to one dimension. The scale is exact, so that a coordinate that is a tie stays one."""

    axis: int
    before: int
    after: int
    scale: Fraction
    region: tuple[float, float]

    def coordinates(self, mode: str) -> Array:
        """Where in the input each output element lies."""
        i, last = np.arange(self.after, dtype=np.float64), self.before - 1
        centres = (i + 0.5) * self.scale.denominator / self.scale.numerator
        match mode:
            case "asymmetric":
                return i * self.scale.denominator / self.scale.numerator
            case "align_corners":
                return i * last / max(self.after - 1, 1)
            case "tf_half_pixel_for_nn":
                return centres
            case "tf_crop_and_resize":
                start, end = self.region
                return start * last + (end - start) * (i * last / (self.after - 1) if self.after > 1 else i + last / 2)
            case "pytorch_half_pixel" if self.after == 1:
                return i
            case "half_pixel_symmetric":
                return centres - 0.5 + float(self.before - self.after / self.scale) / 2
        return centres - 0.5


@operator("Resize", "Upsample")
def _resize(call: Call) -> Tensor:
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
        places = change.coordinates(transformation)
        if change.after == change.before and (change.scale == 1 or mode == "nearest") and _stay(places, transformation):
            continue
        result = _nearest(call, result, change, places) if mode == "nearest" else _blended(call, result, change, places)
        if transformation == "tf_crop_and_resize":
            result = _extrapolated(call, result, change, places)
    if result.dtype.is_float and x.dtype.is_integer:
        wide = x.dtype.bytes >= 4
        return elementwise(lambda v: te.round(v) if wide else saturated(te.round(v), x.dtype), result, dtype=x.dtype)
    return cast(result, x.dtype)


def _turn(change: _Change) -> tuple[bool, int]:
    """Shrinking comes first. Resampling the last axis gathers single elements, so it gets the smallest tensor."""
    grows = change.scale >= 1
    return grows, -change.axis if grows else change.axis


def _stay(places: Array, transformation: str) -> bool:
    return transformation == "tf_half_pixel_for_nn" or np.array_equal(places, np.arange(len(places)))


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
            after = [int(scales[0] * extent + Fraction(1, 2)) for extent in extents]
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
    place, axis = index_map(rounding(places).astype(np.int64), change.before, call.table), change.axis
    return te.compute(put(x.shape, axis, change.after), lambda *i: x[put(i, axis, place(i[axis], 0))], "nearest")


def _blended(call: Call, x: Tensor, change: _Change, places: Array) -> Tensor:
    cubic = call.text("mode") == "cubic"
    squeeze = min(float(change.scale), 1) if call.flag("antialias") else 1
    reach = int(np.ceil((2 if cubic else 1) / squeeze))
    call.check_room(_WORKING_COPIES * change.after * 2 * reach)
    first = np.floor(places).astype(np.int64) - reach + 1
    indices = first[:, None] + np.arange(2 * reach)
    d = np.abs(indices - places[:, None]) * squeeze
    weights = np.maximum(1 - d, 0)
    if cubic:
        a = call.real("cubic_coeff_a")
        weights = np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])
    if call.flag("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < change.before))
    sums = weights.sum(axis=1, keepdims=True)
    return resample(x, change.axis, first, weights / np.where(sums == 0, 1, sums), call.table)


def _extrapolated(call: Call, x: Tensor, change: _Change, places: Array) -> Tensor:
    outside = (places < 0) | (places > change.before - 1)
    if not outside.any():
        return x
    mask, fill = call.table(outside), te.const(call.real("extrapolation_value"), DType.FLOAT32).astype(x.dtype)
    return te.compute(x.shape, lambda *i: te.select(mask[i[change.axis]], fill, x[i]), "extrapolate")
