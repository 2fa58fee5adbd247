"""Quantisation, and the operators on quantised tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto

from tilewright.errors import UserError
from tilewright.graph.operators import dimension, matmul, put, reduce, reshape
from tilewright.graph.operators.elementwise import cast, elementwise
from tilewright.graph.operators.quantized import Quantized, integer_convolution, integer_matmul, quantize
from tilewright.importers.onnx.blocked import with_blocks
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.importers.onnx.operators.products import convolution_windows, per_channel, quantized_product, with_bias
from tilewright.tensor import DType, Expr, Tensor, require_same, te

MICROSOFT = "com.microsoft"
_NARROW_BOUNDS: dict[int, tuple[int, int]] = {
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
}


def zero_point(call: Call, position: int) -> Tensor | None:
    """None where the input is absent or all zeros."""
    data = call.constant(position)
    return None if data is not None and not data.any() else call.optional(position)


def per_tensor(call: Call, position: int) -> Quantized:
    """An input followed by its scale and zero point."""
    zero = zero_point(call, position + 2)
    return Quantized(call[position], reshape(call[position + 1], ()), zero and reshape(zero, ()))


def requantized(call: Call, real: Tensor, position: int, dtype: DType) -> Tensor:
    """By the scale at a position and the zero point after it, whose type, if there is one, replaces `dtype`."""
    given, zero = call.optional(position + 1), zero_point(call, position + 1)
    return quantize(real, reshape(call[position], ()), zero and reshape(zero, ()), given.dtype if given else dtype)


def _spread(call: Call, parameter: Tensor) -> Tensor:
    """A scale or zero point for the whole tensor, for an axis or for blocks, made to broadcast to the first input."""
    x, block = call[0], call.integer("block_size", 0)
    if parameter.size == 1:
        return reshape(parameter, ())
    axis = dimension(call.integer("axis", 1), x.rank)
    wanted = put(x.shape, axis, -(-x.shape[axis] // block)) if block > 0 else (x.shape[axis],)
    if not require_same(parameter.shape, wanted):
        raise UserError(f"a scale of shape {list(parameter.shape)} does not fit axis {axis} of {list(x.shape)}")
    if block > 0:
        return te.compute(x.shape, lambda *i: parameter[put(i, axis, i[axis] // block)], "blocks")
    return reshape(parameter, (-1, *[1] * (x.rank - 1 - axis)))


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def _dequantize(call: Call) -> Tensor:
    source = Quantized(call[0], call[1], zero_point(call, 2)).with_parameters(lambda p: _spread(call, p))
    result = source.real(dtype_of(number) if (number := call.integer("output_dtype", 0)) else call[1].dtype)
    if call[0].dtype.is_integer:
        call.origins[result] = with_blocks(call, source)
    return result


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def _quantize(call: Call) -> Tensor:
    given, zero, narrow = call.optional(2), zero_point(call, 2), call.translation.narrow
    number = call.integer("output_dtype", 0) or TensorProto.UINT8
    if given:
        number = narrow.get(given) or onnx.helper.np_dtype_to_tensor_dtype(given.dtype.numpy)
    precision = dtype_of(call.integer("precision")) if call.integer("precision", 0) else call[1].dtype
    precision = precision if precision.is_float else DType.FLOAT64
    x, scale, zero = cast(call[0], precision), cast(_spread(call, call[1]), precision), zero and _spread(call, zero)
    if bounds := _NARROW_BOUNDS.get(number):
        result = quantize(x, scale, zero, DType.INT8 if bounds[0] else DType.UINT8, bounds)
        narrow[result] = number
        return result
    dtype, source = dtype_of(number), call.quantized(0)
    exact = source and source.stored.dtype is dtype and call[0].dtype is precision is DType.FLOAT32
    if source and exact and _same(call, source.scale, scale) and _same(call, source.zero, zero):
        return source.stored
    return quantize(x, scale, zero, dtype)


def _same(call: Call, a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    first, second = (call.builder.data(call.emit(tensor, "parameter")) for tensor in (a, b))
    return first is not None and second is not None and np.array_equal(first, second)


def dynamically_quantized(x: Tensor) -> Quantized:
    """As uint8, over a range that holds all of `x` and zero."""

    def widest(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        # It is enough for one end to keep a NaN, since the scale is made of both.
        return [te.select(a[0] < b[0], a[0], b[0]), te.maximum(a[1], b[1])]

    ends = reduce(x, range(x.rank), lambda v, over: te.reduce([v, v], over, [0, 0], widest), keep=False, name="range")
    low, high = ends.load((), 0), ends.load((), 1)
    scale = te.compute((), lambda: te.select(high.equal(low), 1, (high - low) / 255), "scale")
    zero = quantize(te.compute((), lambda: -low, "offset"), scale, None, DType.UINT8)
    return Quantized(quantize(x, scale, zero, DType.UINT8), scale, zero)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(call: Call) -> list[Tensor]:
    result = dynamically_quantized(call[0])
    assert result.zero is not None
    return [result.stored, result.scale, result.zero]


def for_rows(parameter: Tensor) -> Tensor:
    """A parameter of a left operand, where a vector has an element for each row."""
    return reshape(parameter, () if parameter.size == 1 else (-1, 1)) if parameter.rank < 2 else parameter


def _as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return reshape(a, (1, -1)) if a.rank == 1 else a, reshape(b, (-1, 1)) if b.rank == 1 else b


def real_product(a: Quantized, b: Quantized) -> Tensor:
    """NumPy's `matmul` of two quantised tensors."""
    left, right = _as_matrices(a.stored, b.stored)
    product = quantized_product(replace(a.with_parameters(for_rows), stored=left), replace(b, stored=right))
    return reshape(product, matmul(a.stored, b.stored).shape)


@operator("MatMulInteger")
def _matmul_integer(call: Call) -> Tensor:
    (a, b), a_zero = _as_matrices(call[0], call[1]), zero_point(call, 2)
    sums = integer_matmul(a, a_zero and for_rows(a_zero), b, zero_point(call, 3))
    return reshape(sums, matmul(call[0], call[1]).shape)


def _requantized_sums(call: Call, sums: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """With the three scales in one factor, as other runtimes have them, so that the same values are ties."""
    factor = elementwise(lambda a, b, y: a * b / y, a_scale, b_scale, reshape(call[6], ()), name="factor")
    steps = elementwise(lambda total, f: total.astype(f.dtype) * f, sums, factor, name="rescale")
    zero = zero_point(call, 7)
    return quantize(steps, None, zero and reshape(zero, ()), call[7].dtype)


@operator("QLinearMatMul")
def _qlinear_matmul(call: Call) -> Tensor:
    (a, b), a_zero = _as_matrices(call[0], call[3]), zero_point(call, 2)
    sums = integer_matmul(a, a_zero and for_rows(a_zero), b, zero_point(call, 5))
    return reshape(_requantized_sums(call, sums, for_rows(call[1]), call[4]), matmul(call[0], call[3]).shape)


def _convolved(call: Call, x: Tensor, x_zero: Tensor | None, weights: Tensor, weight_zero: Tensor | None) -> Tensor:
    if (x_zero and x_zero.size > 1) or (weight_zero and weight_zero.size not in (1, weights.shape[0])):
        raise UserError("its zero points are neither one a tensor nor one an output channel")
    windows = convolution_windows(call, x, weights)
    return integer_convolution(x, x_zero, weights, weight_zero, windows, call.integer("group"))


@operator("QLinearConv")
def _qlinear_conv(call: Call) -> Tensor:
    sums = _convolved(call, call[0], zero_point(call, 2), call[3], zero_point(call, 5))
    biased = with_bias(sums, call.optional(8), DType.INT32)
    return _requantized_sums(call, biased, reshape(call[1], ()), per_channel(call[4], sums.rank))


define(ConvInteger=lambda call: _convolved(call, call[0], zero_point(call, 2), call[1], zero_point(call, 3)))
