"""Pooling, and reductions along axes."""

import operator
from math import prod

from tilewright.graph.operators import Multiplier, dimension, multiply, reduction, rounding_shift
from tilewright.graph.operators.elementwise import cast, elementwise
from tilewright.graph.operators.windows import Sliding, average_pool, max_pool, sum_pool, window_count
from tilewright.importers.tflite.call import Call, converts
from tilewright.importers.tflite.linear import clamped
from tilewright.importers.tflite.operators.layers import sliding
from tilewright.tensor import DType, Expr, Size, Tensor, as_expr, te

_FOLDS: dict[str, reduction.Fold] = {
    "REDUCE_ALL": te.min,
    "REDUCE_ANY": te.max,
    "REDUCE_MAX": te.max,
    "REDUCE_MIN": te.min,
    "REDUCE_PROD": te.prod,
}


def pooling_windows(call: Call) -> tuple[Tensor, Sliding]:
    x = call.input(0, (None,) * 4).tensor
    return x, sliding(call, x.shape[1:3], (call.option("filter_height"), call.option("filter_width")))


def activated(call: Call, value: Expr) -> Expr:
    limits = call.output.limits(*call.activation) if call.output.is_quantized else call.activation
    return clamped(value, limits).astype(call.output.dtype)


@converts("MAX_POOL_2D")
def _max_pool(call: Call) -> Tensor:
    return elementwise(lambda v: activated(call, v), max_pool(*pooling_windows(call)), name="activation")


@converts("AVERAGE_POOL_2D")
def _average_pool(call: Call) -> Tensor:
    x, windows = pooling_windows(call)
    sums = sum_pool(x, windows)

    def value(*i: Expr) -> Expr:
        total, count = sums[i], window_count(x, windows, i).astype(sums.dtype)
        if not x.dtype.is_float:
            total += te.select(total > 0, count >> 1, -(count >> 1))
        return activated(call, total / count)

    return te.compute(sums.shape, value, "average")


@converts("L2_POOL_2D")
def _l2_pool(call: Call) -> Tensor:
    x, windows = pooling_windows(call)
    call.require_kernel(x.dtype.is_float)
    means = average_pool(elementwise(lambda v: v * v, x, name="square"), windows)
    return elementwise(lambda v: activated(call, te.sqrt(v)), means, name="root")


@converts("MEAN", "SUM")
def _sum(call: Call) -> Tensor:
    x, axes, keep = call.input(0), call.integers(1), call.flag("keep_dims")
    averages = call.op_type == "MEAN"
    if not x.encoding.is_quantized:
        fold = reduction.mean if averages else reduction.total
        return cast(fold(x.tensor, axes, keep=keep), x.dtype)
    count = prod(x.shape[d] for d in {dimension(axis, len(x.shape)) for axis in axes})
    factor = Multiplier.of(x.encoding.scale / call.output.scale)
    sums = reduction.total(x.tensor, axes, keep=keep)
    if averages and isinstance(count, Size):
        return elementwise(lambda v: _mean(call, v - x.encoding.zero_point * count, as_expr(count), factor), sums)
    if averages and count:
        shift = max(min(count.bit_length() - 1, 31 + factor.shift), 0)
        factor = Multiplier((factor.significand << shift) // count, factor.shift - shift)
    return elementwise(lambda v: call.output.requantized(v - x.encoding.zero_point * count, factor), sums)


def _mean(call: Call, total: Expr, count: Expr, factor: Multiplier) -> Expr:
    """As for a fixed count, with the multiplier worked out in each call."""
    shift = te.maximum(te.minimum(31 - te.leading_zeros(count), 31 + factor.shift), 0)
    significand = (factor.significand << shift.astype(DType.INT64)) // count.astype(DType.INT64)
    high = multiply(total << te.maximum(factor.shift - shift, 0), significand.astype(DType.INT32))
    steps = rounding_shift(high, shift - factor.shift) + call.output.zero_point
    return te.clip(steps, *call.output.limits()).astype(call.output.dtype)


@converts(*_FOLDS)
def _reduce(call: Call) -> Tensor:
    x = call.input(0)
    call.require_kernel(call.op_type != "REDUCE_PROD" or not (x.encoding.is_quantized or x.dtype is DType.BOOL))
    folded = reduction.reduce(x.tensor, call.integers(1), _FOLDS[call.op_type], keep=call.flag("keep_dims"))
    return cast(folded, x.dtype)


@converts("ARG_MAX", "ARG_MIN")
def _arg_extreme(call: Call) -> Tensor:
    largest = call.op_type == "ARG_MAX"
    return reduction.arg_extreme(call[0], call.number(1), call.output.dtype, largest=largest, keep=False)


@converts("CUMSUM")
def _cumulative_sum(call: Call) -> Tensor:
    x, exclusive, reverse = call.input(0), call.flag("exclusive"), call.flag("reverse")

    def running(terms: Tensor) -> Tensor:
        return reduction.cumulative(terms, call.number(1), operator.add, 0, exclusive=exclusive, reverse=reverse)

    if not x.encoding.is_quantized:
        return running(x.tensor)
    call.require_kernel(x.dtype.bytes == 1)
    sums = running(elementwise(lambda v: x.encoding.centred(v) << 19, x.tensor))
    return elementwise(lambda v: call.output.requantized(v, x.encoding.scale / 2**19 / call.output.scale), sums)
