"""The operators that ONNX Runtime's quantiser writes, and those into which its optimiser fuses others."""

import operator as python
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Quantized, average_pool, matmul, max_pool, mean, softmax
from tilewright.graph.operators import elementwise as scalars
from tilewright.graph.operators.elementwise import cast, elementwise
from tilewright.graph.operators.movement import concatenate, reshape, transpose
from tilewright.importers.onnx.call import OPERATORS, Call, define, operator
from tilewright.importers.onnx.operators.activations import ACTIVATIONS, Activation, softmax_axes
from tilewright.importers.onnx.operators.normalization import layer_normalization, rms_normalization
from tilewright.importers.onnx.operators.products import quantized_product
from tilewright.importers.onnx.operators.quantization import (
    MICROSOFT,
    dynamically_quantized,
    per_tensor,
    real_product,
    requantized,
    zero_point,
)
from tilewright.importers.onnx.operators.windows import pool_windows
from tilewright.tensor import Tensor, te

_FUSED = {"none": Activation(lambda x: x), "Clip": Activation(te.clip, {"min": None, "max": None}), **ACTIVATIONS}


def _on_reals(op_type: str, function: Callable[[Call, Tensor], Tensor]) -> None:
    """Registers an operator of one quantised input, which is followed by the result's scale and zero point."""
    operator(op_type, domain=MICROSOFT)(lambda c: requantized(c, function(c, per_tensor(c, 0).real()), 3, c[0].dtype))


def _channels_second(x: Tensor) -> Tensor:
    return transpose(x, [0, -1, *range(1, x.rank - 1)])


def _channels_first(function: Callable[[Call, Tensor], Tensor]) -> Callable[[Call, Tensor], Tensor]:
    def pooled(call: Call, x: Tensor) -> Tensor:
        if not call.flag("channels_last"):
            return function(call, x)
        return transpose(function(call, _channels_second(x)), [0, *range(2, x.rank), 1])

    return pooled


_on_reals("QLinearSigmoid", lambda _, x: elementwise(scalars.sigmoid, x))
_on_reals("QLinearLeakyRelu", lambda c, x: elementwise(lambda v: scalars.leaky_relu(v, c.real("alpha", 0.01)), x))
_on_reals("QLinearSoftmax", lambda c, x: softmax(x, softmax_axes(x, c.integer("axis", -1), c.integer("opset"))))
_on_reals("QLinearGlobalAveragePool", _channels_first(lambda _, x: mean(x, range(2, x.rank))))
_on_reals(
    "QLinearAveragePool",
    _channels_first(lambda c, x: average_pool(x, pool_windows(c, x), padding=c.flag("count_include_pad"))),
)


def _standard(call: Call, op_type: str, x: Tensor) -> Tensor:
    """A standard operator's result, with this first input."""
    result = OPERATORS["", op_type](replace(call, inputs=[x, *call.inputs[1:]]))
    assert isinstance(result, Tensor)
    return result


@operator("NhwcMaxPool", domain=MICROSOFT)
def _nhwc_max_pool(call: Call) -> Tensor:
    return max_pool(call[0], replace(pool_windows(call, _channels_second(call[0])), channels_last=True))


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _qlinear_binary(call: Call) -> Tensor:
    function = python.add if call.op_type == "QLinearAdd" else python.mul
    real = elementwise(function, per_tensor(call, 0).real(), per_tensor(call, 3).real())
    return requantized(call, real, 6, call[0].dtype)


@operator("QLinearConcat", domain=MICROSOFT)
def _qlinear_concat(call: Call) -> Tensor:
    parts = [requantized(call, per_tensor(call, k).real(), 0, call[1].dtype) for k in range(2, len(call.inputs), 3)]
    return concatenate(parts, call.integer("axis"))


@operator("QLinearWhere", domain=MICROSOFT)
def _qlinear_where(call: Call) -> Tensor:
    real = elementwise(te.select, call[0], per_tensor(call, 1).real(), per_tensor(call, 4).real())
    return requantized(call, real, 7, call[1].dtype)


@operator("QGemm", domain=MICROSOFT)
def _qgemm(call: Call) -> Tensor:
    a, b, swapped = per_tensor(call, 0), Quantized(call[3], call[4], zero_point(call, 5)), call.flag("transB")
    columns = b.with_parameters(lambda p: reshape(p, (-1, 1))) if swapped else b
    real, alpha = quantized_product(a, columns, call.flag("transA"), swapped), call.real("alpha", 1)
    if call.optional(6):
        terms = (real, call[6], a.scale, b.scale)
        real = elementwise(lambda x, n, s, t: x + n.astype(x.dtype) * (s * t), *terms, name="bias")
    real = real if alpha == 1 else elementwise(lambda x: x * alpha, real)
    return requantized(call, real, 7, call[0].dtype) if call.optional(7) else real


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else elementwise(python.add, x, bias, name="bias")


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_quantize_matmul(call: Call) -> Tensor:
    weights = Quantized(call[1], call[2], zero_point(call, 3))
    return plus(real_product(dynamically_quantized(call[0]), weights), call.optional(4))


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul_integer_to_float(call: Call) -> Tensor:
    a, b = (Quantized(call[k], call[k + 2], zero_point(call, k + 4)) for k in (0, 1))
    return cast(plus(real_product(a, b), call.optional(6)), call[2].dtype)


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(call: Call) -> Tensor:
    x, fast = plus(call[0], call.optional(1)), call.op_type == "FastGelu"
    return elementwise(lambda v: scalars.gelu(v, approximate=fast), x, dtype=call[0].dtype, name="gelu")


@operator("SkipLayerNormalization", domain=MICROSOFT)
def _skip_layer_normalization(call: Call) -> list[Tensor]:
    x, dtype = plus(plus(call[0], call[1]), call.optional(4)), call[0].dtype
    return [*layer_normalization(x, call[2], call.optional(3), -1, call.real("epsilon", 1e-12), dtype), cast(x, dtype)]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_rms_normalization(call: Call) -> list[Tensor]:
    if call.wants(1) or call.wants(2):
        raise UnsupportedModel("its statistics serve only training; export the model for inference")
    x = cast(plus(plus(call[0], call[1]), call.optional(3)), call[0].dtype)
    return [rms_normalization(x, call[2], -1, call.real("epsilon", 1e-12)), x, x, x]


def _activated(call: Call, op_type: str, addend: Tensor | None, parameters: Sequence[float]) -> Tensor:
    """A standard operator's result, plus the addend, through the function that the node names."""
    result = _standard(call, op_type, call[0])
    activation = _FUSED[call.choice("activation", list(_FUSED))]
    if len(parameters) < (count := len(activation.attributes)):
        raise UserError(f"its activation needs {count} parameters")
    return elementwise(lambda x: activation.function(x, *parameters[:count]), plus(result, addend), dtype=result.dtype)


@operator("FusedGemm", domain=MICROSOFT)
def _fused_gemm(call: Call) -> Tensor:
    names = [f"activation_{name}" for name in ("alpha", "beta", "gamma")]
    return _activated(call, "Gemm", None, [call.real(name) for name in names if name in call.attributes])


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_matmul(call: Call) -> Tensor:
    a, b = (
        transpose(x, [*range(1, x.rank - 1), 0, -1]) if call.flag(f"transBatch{side}") else x
        for x, side in zip(call.tensors, "AB", strict=True)
    )
    sums, alpha = matmul(a, b, transpose_a=call.flag("transA"), transpose_b=call.flag("transB")), call.real("alpha", 1)
    return cast(sums if alpha == 1 else elementwise(lambda x: x * alpha, sums), a.dtype)


define(
    MICROSOFT,
    QLinearConv=lambda call: _channels_first(lambda c, x: _standard(c, "QLinearConv", x))(call, call[0]),
    FusedConv=lambda call: _activated(call, "Conv", call.optional(3), call.reals("activation_params", ())),
    QuickGelu=Activation(lambda x, alpha: x * scalars.sigmoid(alpha * x), {"alpha": 1.702}),
)
