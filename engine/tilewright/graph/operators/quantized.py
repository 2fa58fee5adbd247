"""Linear quantisation, and products of quantised tensors on their raw integers.

Zero points are expanded out of the sum, so that the dot product itself reads 8-bit values:
sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - zb * depth).
Constant weights with a zero point are moved to int8, the one type that every CPU's dot products take for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from tilewright.graph.operators.elementwise import elementwise, widened
from tilewright.graph.operators.indexing import broadcast_load
from tilewright.graph.operators.movement import reshape
from tilewright.graph.operators.products import convolve, matmul
from tilewright.graph.operators.reduction import total
from tilewright.graph.operators.windows import Sliding, Window
from tilewright.tensor import Array, DType, Expr, Operand, Reduce, Tensor, is_constant, te

ZeroPoint = Tensor | None

MAX_DEPTH = (2**31 - 1) // 255**2
"""The longest dot product of 8-bit values that int32 is sure to hold."""

_LEAST_FILTERS = 8
"""With fewer filters in a group, summing its windows costs more than weights of 16 bits do."""


@dataclass(frozen=True)
class Quantized:
    """`real = scale * (stored - zero)`. Both broadcast to `stored`, and no zero point means 0."""

    stored: Tensor
    scale: Tensor
    zero: ZeroPoint

    def varies_only_along(self, *axes: int) -> bool:
        """Whether scale and zero point are the same along every other axis. Axes count from the end."""
        parameters = [self.scale, *([self.zero] if self.zero else [])]
        return all(n == 1 or d in axes for p in parameters for d, n in enumerate(p.shape, -p.rank))

    def with_parameters(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return Quantized(self.stored, change(self.scale), self.zero and change(self.zero))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Quantized":
        """For integers that share one scale and one zero point."""
        return Quantized(move(self.stored), reshape(self.scale, ()), self.zero and reshape(self.zero, ()))

    def centred(self) -> Tensor:
        """8-bit values less their zero point, in 16 bits."""
        return self.stored if self.zero is None else _centred(self.stored, self.zero)

    def as_int16(self) -> "Quantized":
        """The same real numbers, from 16-bit integers that have a sign."""
        if self.stored.dtype is DType.INT16:
            return self
        zero = self.zero or te.compute((), lambda: te.const(0, DType.UINT16), "zero")
        return Quantized(signed(self.stored), self.scale, signed(zero))

    def real(self, dtype: DType = DType.FLOAT32) -> Tensor:
        def value(scale: Expr, stored: Expr, *zero: Expr) -> Expr:
            steps = widened(stored) - widened(zero[0]) if zero else stored
            return steps.astype(widened(scale).dtype) * scale

        return elementwise(value, self.scale, self.stored, *filter(None, [self.zero]), dtype=dtype, name="dequantize")


def quantize(
    x: Tensor, scale: Tensor | None, zero: ZeroPoint, dtype: DType, bounds: tuple[float, float] | None = None
) -> Tensor:
    """Rounds `x / scale` to even, adds the zero point and saturates. NaN gives the lowest value."""
    low, high = bounds or (dtype.lowest, dtype.highest)

    def value(real: Expr, *parameters: Expr) -> Expr:
        steps = widened((real / parameters[0]).astype(real.dtype) if scale else real)
        origin = parameters[-1].astype(DType.INT32) if zero else te.const(0, DType.INT32)
        least, most = (limit - origin.astype(steps.dtype) if zero else limit for limit in (low, high))
        raised = te.select(steps > least, steps, least)
        whole = te.round(te.select(raised < most, raised, most)).astype(DType.INT32)
        return whole + origin if zero else whole

    return elementwise(value, x, *filter(None, [scale, zero]), dtype=dtype, name="quantize")


def signed(x: Tensor) -> Tensor:
    """uint8 or uint16 values less half of their range, as int8 or int16."""
    dtype = DType.INT8 if x.dtype.bytes == 1 else DType.INT16
    return elementwise(lambda value: (value ^ 1 << dtype.bits - 1).bitcast(dtype), x, name="signed")


def holds_wide_sums(weights: Array, summed: Sequence[int]) -> bool:
    """Whether int32 holds every sum of these weights times 16-bit values less a zero point.

    Those values span 65,535 steps around zero, so a sum is within that times the heavier side of its weights.
    """
    sides = (side.sum(tuple(summed), np.int64) for side in (np.maximum(weights, 0), np.minimum(weights, 0)))
    return all(np.abs(side).max(initial=0) <= 2**15 for side in sides)


def _as_signed(weights: Tensor, zero: ZeroPoint) -> tuple[Tensor, ZeroPoint]:
    if zero is not None and weights.dtype is zero.dtype is DType.UINT8 and is_constant(weights):
        return signed(weights), signed(zero)
    return weights, zero


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    return elementwise(lambda a, z: a.astype(DType.INT16) - z.astype(DType.INT16), x, zero, name="centre")


def integer_matmul(
    a: Tensor, a_zero: ZeroPoint, b: Tensor, b_zero: ZeroPoint, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """The int32 product of matrices less their zero points, which broadcast to the result."""
    b, b_zero = _as_signed(b, b_zero)
    products = matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    if a_zero is None and b_zero is None:
        return products
    depth = a.shape[-2 if transpose_a else -1]
    rows = total(a, [-2 if transpose_a else -1], keep=False)
    columns = total(b, [-1 if transpose_b else -2], keep=False)

    def value(*i: Expr) -> Expr:
        za, zb = (None if z is None else widened(broadcast_load(z, i)) for z in (a_zero, b_zero))
        row, column = broadcast_load(rows, i[:-1]), broadcast_load(columns, (*i[:-2], i[-1]))
        return _corrected(products[i], row, za, column, zb, depth)

    return te.compute(products.shape, value, "centred")


def integer_convolution(
    x: Tensor, x_zero: ZeroPoint, weights: Tensor, weight_zero: ZeroPoint, sliding: Sliding, groups: int
) -> Tensor:
    """The int32 convolution with (output, input, taps...) weights, which may have a zero point for each output."""
    channels, fill = weights.shape[0], x_zero[[0] * x_zero.rank] if x_zero else 0
    if weight_zero is not None and groups > 1 and channels // groups < _LEAST_FILTERS:
        weights, weight_zero = _centred(weights, reshape(weight_zero, (-1, *[1] * (weights.rank - 1)))), None
    weights, weight_zero = _as_signed(weights, weight_zero)
    products = convolve(x, lambda k, c, taps: weights[k, c, *taps], channels, sliding, groups, fill)
    if x_zero is None and weight_zero is None:
        return products
    windows = window_sums(x, sliding, groups, fill)
    filters = total(weights, range(1, weights.rank), keep=False)

    def value(*i: Expr) -> Expr:
        n, k, positions = sliding.split(i)
        za = widened(fill) if isinstance(fill, Expr) else None
        zb = widened(weight_zero[[k if extent > 1 else 0 for extent in weight_zero.shape]]) if weight_zero else None
        window = windows[sliding.join(n, k // (channels // groups) if groups > 1 else te.const(0, k.dtype), positions)]
        return _corrected(products[i], window, za, filters[k], zb, prod(weights.shape[1:]))

    return te.compute(products.shape, value, "centred")


def window_sums(x: Tensor, sliding: Sliding, groups: int, fill: Operand) -> Tensor:
    """The sum of each group's window. Each position's channels are summed once, however many windows hold it."""
    batch, channels, extents = sliding.split(x.shape)
    depth = channels // groups

    def at_position(*i: Expr) -> Reduce:
        (n, group, positions), c = sliding.split(i), te.axis(depth, "c")
        return te.sum(widened(x[sliding.join(n, group * depth + c if groups > 1 else c, positions)]), c)

    sums = te.compute(sliding.join(batch, groups, extents), at_position, "sum") if depth > 1 else x
    if depth > 1 and all(window == Window(1) for window in sliding.windows):
        return sums
    padding = (widened(fill) if isinstance(fill, Expr) else fill) * depth if depth > 1 else fill
    return convolve(sums, lambda *_: te.const(1, DType.INT32), groups, sliding, groups, padding)


def _corrected(products: Expr, a_sum: Expr, za: Expr | None, b_sum: Expr, zb: Expr | None, depth: int) -> Expr:
    if zb is not None:
        products, b_sum = products - zb * a_sum, b_sum - zb * depth
    return products if za is None else products - za * b_sum
