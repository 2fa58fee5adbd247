"""Softmax, and the other normalisations along the last dimension."""

import math

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.operators import Multiplier, fixed_point, multiply, pad, reduction, rescale, rounding_shift
from tilewright.graph.operators.elementwise import elementwise, saturated
from tilewright.importers.tflite import tables
from tilewright.importers.tflite.call import Argument, Call, converts
from tilewright.importers.tflite.encoding import Encoding
from tilewright.tensor import Array, DType, Expr, Tensor, te


@converts("SOFTMAX")
def _softmax(call: Call) -> Tensor:
    x, beta = call.input(0), call.option("beta")
    if x.dtype.is_float:
        scaled = x.tensor if beta == 1 else elementwise(lambda v: v * beta, x.tensor, dtype=x.dtype)
        return reduction.softmax(scaled, [-1])
    call.require_kernel(x.encoding.is_quantized and call.output.is_quantized and beta >= 0)
    return (_softmax8 if x.dtype.bytes == 1 else _softmax16)(call, x, x.encoding.scale * beta)


def _gaps(x: Tensor) -> Tensor:
    """How far each element lies below the largest of its row."""
    largest = reduction.reduce(x, [-1], te.max, name="max")
    return elementwise(lambda v, top: top.astype(DType.INT32) - v.astype(DType.INT32), x, largest, name="gap")


def _in_q5(step: float) -> tuple[Multiplier, int]:
    """What turns a gap into a Q5, and the widest gap that fits."""
    fraction, shift = math.frexp(min(step * 2**26, 2**31 - 1))
    factor = Multiplier.of(fraction)
    shift += factor.shift
    return Multiplier(factor.significand, max(shift, -32)), min(math.floor(31 * 2.0 ** (26 - shift)), 255)


def _exponentials(step: float) -> Array:
    """exp(-gap · step) in Q0, for every gap."""
    factor, widest = _in_q5(step)

    def power(gap: Expr) -> Expr:
        return te.select(gap > widest, 0, fixed_point.exp_of_negative(rescale(-gap, factor), 5))

    return tables.mapped(power, np.arange(256, dtype=np.int32))


def _powers_and_sums(call: Call, gaps: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """The exponentials in Q0, and their sums in Q12."""
    table = call.table(_exponentials(step))
    powers = elementwise(lambda gap: tables.looked_up(table, gap.astype(DType.UINT8)), gaps, name="exp")
    return powers, reduction.reduce(powers, [-1], lambda v, over: te.sum((v >> 11) + 1 >> 1, over), name="sum")


def _softmax8(call: Call, x: Argument, step: float) -> Tensor:
    powers, sums = _powers_and_sums(call, _gaps(x.tensor), step)
    inverses = elementwise(lambda total: fixed_point.reciprocal(total)[0], sums, name="inverse")
    dtype = call.output.dtype

    def share(power: Expr, inverse: Expr, total: Expr) -> Expr:
        shift = 43 - dtype.bits - te.leading_zeros(total)
        return saturated(rounding_shift(multiply(power, inverse), shift) + dtype.lowest, dtype)

    return elementwise(share, powers, inverses, sums, name="softmax")


def _segments(call: Call, function: tables.Function, span: float, zero_point: int) -> Tensor:
    source = Encoding(DType.INT16, np.array([span], np.float32) / 65535, np.array([zero_point]))
    return call.table(tables.segment_table(function, source, Encoding.symmetric(DType.INT16, 2 / 65535)))


def _softmax16(call: Call, x: Argument, step: float) -> Tensor:
    """exp is a table over [-10, 0], and 1 / (1 + x) one over [0, 1]."""
    exponentials, reciprocals = _segments(call, te.exp, 10, 32767), _segments(call, lambda v: 1 / (1 + v), 1, -32768)
    factor = Multiplier.of(step / (10 / 65535))

    def power(gap: Expr) -> Expr:
        return tables.interpolated(exponentials, te.clip(rescale(-gap, factor) + 32767, -32768, 32767))

    def inverse(total: Expr) -> Expr:
        normal = (total << te.leading_zeros(total | 1) - 1 >> 13) + 1 >> 1
        return tables.interpolated(reciprocals, te.clip(normal - 3 * 32768, -32768, 32767))

    def share(value: Expr, inverted: Expr, total: Expr) -> Expr:
        return te.clip(rounding_shift(value * inverted, 31 - te.leading_zeros(total)), 0, 32767)

    powers = elementwise(power, _gaps(x.tensor), name="exp")
    sums = reduction.total(powers, [-1])
    return elementwise(share, powers, elementwise(inverse, sums, name="inverse"), sums, dtype=x.dtype, name="softmax")


@converts("LOG_SOFTMAX")
def _log_softmax(call: Call) -> Tensor:
    x = call.input(0)
    if x.dtype.is_float:
        return reduction.softmax(x.tensor, [-1], log=True)
    call.require_kernel(x.encoding.is_quantized and x.dtype.bytes == 1)
    gaps, (factor, widest) = _gaps(x.tensor), _in_q5(x.encoding.scale)
    logs = elementwise(fixed_point.log, _powers_and_sums(call, gaps, x.encoding.scale)[1], name="log")

    def value(gap: Expr, log: Expr) -> Expr:
        scaled = te.maximum(rescale(-gap, factor), -(2**30))  # the output's range ends there, at -16
        steps = te.select(gap > widest, -255, rounding_shift(scaled - log, 22))
        return saturated(steps + x.dtype.highest, x.dtype)

    return elementwise(value, gaps, logs, name="log_softmax")


@converts("L2_NORMALIZATION")
def _l2_normalization(call: Call) -> Tensor:
    x = call.input(0)
    call.require_kernel(x.dtype.is_float or (x.encoding.is_quantized and x.dtype.bytes == 1))
    data = x.tensor if x.dtype.is_float else elementwise(x.encoding.centred, x.tensor, name="centred")
    sums = reduction.reduce(data, [-1], lambda v, over: te.sum(v * v, over), name="sum")
    if x.dtype.is_float:
        lengths = elementwise(lambda total: te.maximum(te.sqrt(total), 1e-6), sums, name="length")
        return elementwise(lambda v, length: v / length, data, lengths, dtype=x.dtype)
    fractions = elementwise(lambda total: fixed_point.inverse_square_root(total)[0], sums, name="inverse")

    def value(v: Expr, fraction: Expr, total: Expr) -> Expr:
        shift = fixed_point.inverse_square_root(total)[1]
        if x.dtype is DType.UINT8:
            return saturated(rounding_shift(multiply(v << 7, fraction), shift) + 128, x.dtype)
        return saturated(rounding_shift(multiply(v << te.maximum(7 - shift, 0), fraction), shift - 7), x.dtype)

    return elementwise(value, data, fractions, sums)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(call: Call) -> Tensor:
    x = call.input(0, (None,) * 4).tensor
    radius = min(call.option("radius"), x.bounds[3])
    call.require_kernel(x.dtype.is_float)
    if radius < 0:
        raise UserError(f"its radius is {radius}")
    squares = pad(elementwise(lambda v: v * v, x, name="square"), (0, 0, 0, radius), (0, 0, 0, radius))
    r = te.axis(2 * radius + 1)
    sums = te.compute(x.shape, lambda *i: te.sum(squares[*i[:3], i[3] + r], r), "sum")
    bias, alpha, beta = (call.option(name) for name in ("bias", "alpha", "beta"))
    return elementwise(lambda v, total: v * te.power(total * alpha + bias, -beta), x, sums, dtype=x.dtype)
