"""What Resize and Upsample do to each dimension."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.operators import dimension
from tilewright.graph.operators.sampling import steady_ratio
from tilewright.importers.onnx.call import Call
from tilewright.tensor import INDEX, Array, DType, Expr, Size, as_expr, room_for, te

TIE = np.float32(1e-6)
"""How near to a half a coordinate counts as one."""
RIM = 1e-5
"""How near to the end of an antialiasing filter a pixel counts as beyond it."""


@dataclass(frozen=True)
class Change:
    """What happens to one dimension."""

    axis: int
    before: int
    after: int
    scale: Fraction | Expr
    """An expression of sizes, in float32, if it varies."""
    region: tuple[float, float]

    @property
    def varies(self) -> bool:
        return isinstance(self.scale, Expr) or isinstance(self.before, Size) or isinstance(self.after, Size)

    @property
    def grows(self) -> bool:
        """If the scale varies: whether it does at the bounds."""
        return room_for(self.after) >= room_for(self.before) if isinstance(self.scale, Expr) else self.scale >= 1

    def coordinates(self, mode: str, real: type[np.floating[Any]]) -> Any:
        """Where in the input each output element lies, if nothing varies."""
        assert isinstance(self.scale, Fraction)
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


def _given(call: Call, position: int) -> Array | None:
    tensor = call.optional(position)
    if not tensor or not tensor.size:
        return None
    return call.known(position).ravel() if tensor.dtype.is_float else np.array(call.sizes(position), object)


def single(number: Fraction | float | Expr) -> Expr:
    """In float32."""
    return as_expr(float(number) if isinstance(number, Fraction) else number, DType.FLOAT32)


def _scales(call: Call) -> list[Fraction | Expr]:
    position = 2 if call.version > 10 else 1
    if call.version < 9:
        factors = call.reals("scales")
    else:
        given = call.builder.formulas(call.optional(position))
        given = _given(call, position) if given is None else given
        factors = [] if given is None else given.ravel().tolist()
    scales = [single(x) if isinstance(x, Size | Expr) else Fraction(float(x)) for x in factors]
    if not scales or any(isinstance(scale, Fraction) and scale <= 0 for scale in scales):
        raise UserError("it needs sizes, or scales that are positive")
    return scales


def _ratio(after: int, before: int) -> Fraction | Expr:
    ratio = Fraction(1) if before == 0 else steady_ratio(after, before)
    return single(after) / single(before) if ratio is None else ratio


def _extreme(scales: Sequence[Fraction | Expr], *, largest: bool) -> Fraction | Expr:
    if len(steady := [scale for scale in scales if isinstance(scale, Fraction)]) == len(scales):
        return max(steady) if largest else min(steady)
    return functools.reduce(te.maximum if largest else te.minimum, map(single, scales))


def _scaled(call: Call, extent: int, scale: Fraction | Expr, rounding: float) -> int:
    if isinstance(scale, Fraction) and not isinstance(extent, Size):
        return int(float(np.float32(extent) * np.float32(float(scale))) + rounding)
    if scale == 1:
        return extent
    product = single(extent) * single(scale)
    product = product.astype(DType.FLOAT64) + rounding if rounding else product
    return call.builder.size_from_formula(call.name, product.astype(INDEX))


def changes_of(call: Call) -> list[Change]:
    x = call[0]
    axes = [dimension(axis, x.rank) for axis in call.integers("axes", ()) or range(x.rank)]
    extents, sizes = [x.shape[axis] for axis in axes], _given(call, 3)
    if sizes is not None:
        after = sizes.tolist()
        scales = [_ratio(size, extent) for size, extent in zip(after, extents, strict=True)]
        policy = call.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
        if policy != "stretch":
            scales = [_extreme(scales, largest=policy == "not_smaller")] * len(axes)
            after = [_scaled(call, extent, scales[0], 0.5) for extent in extents]
    else:
        scales = _scales(call)
        after = [_scaled(call, extent, scale, 0) for extent, scale in zip(extents, scales, strict=True)]
    cropping = call.text("coordinate_transformation_mode", "") == "tf_crop_and_resize"
    region = _given(call, 1) if cropping else None
    regions = [(0.0, 1.0)] * len(axes) if region is None else map(tuple, region.astype(float).reshape(2, -1).T)
    return [Change(*items) for items in zip(axes, extents, after, scales, regions, strict=True)]
