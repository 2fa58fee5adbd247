"""Linear quantisation, and products of quantised tensors on their raw integers.

Zero points are expanded out of the sum, so that the dot product itself reads 8-bit values:
sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - zb * depth).
"""

from dataclasses import dataclass
from math import prod

from tilewright.graph.operators.convolution import convolve
from tilewright.graph.operators.elementwise import elementwise, widened
from tilewright.graph.operators.indexing import broadcast_load
from tilewright.graph.operators.matmul import matmul
from tilewright.graph.operators.reduction import total
from tilewright.graph.operators.windows import Sliding
from tilewright.tensor import te
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Expr, Tensor

MAX_DEPTH = (2**31 - 1) // 255**2
"""The longest dot product of 8-bit values that int32 is sure to hold."""


@dataclass(frozen=True)
class Quantized:
    """`real = scale * (stored - zero)`. Both broadcast to `stored`, and no zero point means 0."""

    stored: Tensor
    scale: Tensor
    zero: Tensor | None

    def varies_only_along(self, *axes: int) -> bool:
        """Whether scale and zero point are the same along every other axis. Axes count from the end."""
        parameters = [self.scale, *([self.zero] if self.zero else [])]
        return all(n == 1 or d in axes for p in parameters for d, n in enumerate(p.shape, -p.rank))

    def centred(self) -> Tensor:
        """8-bit values less their zero point, in 16 bits."""
        if self.zero is None:
            return self.stored
        return elementwise(
            lambda x, z: x.astype(DType.INT16) - z.astype(DType.INT16), self.stored, self.zero, name="centre"
        )

    def real(self, dtype: DType = DType.FLOAT32) -> Tensor:
        def value(scale: Expr, stored: Expr, *zero: Expr) -> Expr:
            steps = widened(stored) - widened(zero[0]) if zero else stored
            return steps.astype(widened(scale).dtype) * scale

        return elementwise(value, self.scale, self.stored, *filter(None, [self.zero]), dtype=dtype, name="dequantize")


def quantize(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: DType, bounds: tuple[float, float] | None = None
) -> Tensor:
    """Rounds `x / scale` to even, adds the zero point and saturates. NaN gives the lowest value."""
    low, high = bounds or (dtype.lowest, dtype.highest)

    def value(real: Expr, *parameters: Expr) -> Expr:
        steps = te.round((real / parameters[0]).astype(real.dtype) if scale else real)
        steps = steps + parameters[-1].astype(steps.dtype) if zero else steps
        raised = te.select(steps > low, steps, low)
        return te.select(raised < high, raised, high).astype(DType.INT32)

    return elementwise(value, x, *filter(None, [scale, zero]), dtype=dtype, name="quantize")


def integer_matmul(
    a: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_zero: Tensor | None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    """The int32 product of matrices less their zero points, which broadcast to the result."""
    products = matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    if a_zero is None and b_zero is None:
        return products
    depth = a.shape[-2 if transpose_a else -1]
    rows = total(a, [-2 if transpose_a else -1], keep=False)
    columns = total(b, [-1 if transpose_b else -2], keep=False)

    def value(*i: Expr) -> Expr:
        za, zb = (None if z is None else widened(broadcast_load(z, i)) for z in (a_zero, b_zero))
        return _corrected(
            products[i], broadcast_load(rows, i[:-1]), za, broadcast_load(columns, (*i[:-2], i[-1])), zb, depth
        )

    return te.compute(products.shape, value, "centred")


def integer_convolution(
    x: Tensor, x_zero: Tensor | None, weights: Tensor, weight_zero: Tensor | None, sliding: Sliding, groups: int
) -> Tensor:
    """The int32 convolution with (output, input, taps...) weights, which may have a zero point for each output."""
    channels, fill = weights.shape[0], x_zero[[0] * x_zero.rank] if x_zero else 0
    products = convolve(x, lambda k, c, taps: weights[k, c, *taps], channels, sliding, groups, fill)
    if x_zero is None and weight_zero is None:
        return products
    windows = convolve(x, lambda *_: te.const(1, DType.INT32), groups, sliding, groups, fill)
    filters = total(weights, range(1, weights.rank), keep=False)

    def value(*i: Expr) -> Expr:
        n, k, positions = sliding.split(i)
        za = widened(fill) if isinstance(fill, Expr) else None
        zb = (
            None
            if weight_zero is None
            else widened(weight_zero[[k if extent > 1 else 0 for extent in weight_zero.shape]])
        )
        window = windows[sliding.join(n, k // (channels // groups) if groups > 1 else te.const(0, k.dtype), positions)]
        return _corrected(products[i], window, za, filters[k], zb, prod(weights.shape[1:]))

    return te.compute(products.shape, value, "centred")


def _corrected(products: Expr, a_sum: Expr, za: Expr | None, b_sum: Expr, zb: Expr | None, depth: int) -> Expr:
    if zb is not None:
        products, b_sum = products - zb * a_sum, b_sum - zb * depth
    return products if za is None else products - za * b_sum
