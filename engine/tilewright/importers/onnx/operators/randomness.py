"""Operators whose results are random."""

import struct

from tilewright.errors import UserError
from tilewright.graph.compound.randomness import Draws
from tilewright.graph.operators import arithmetic_type, cast, filled
from tilewright.graph.operators.elementwise import elementwise
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.tensor import DType, Shape, Tensor, te


def _draws(call: Call) -> Draws:
    if "seed" not in call.attributes:
        return Draws.of(call)
    return Draws.of(call, struct.pack("<d", call.integer("seed") if call.op_type == "Dropout" else call.real("seed")))


def _dtype(call: Call) -> DType:
    return dtype_of(call.integer("dtype")) if "dtype" in call.attributes else call[0].dtype


def _form(call: Call) -> tuple[Shape, DType]:
    if not (dtype := _dtype(call)).is_float:
        raise UserError(f"it draws floats, not {dtype}; give it a dtype")
    return call[0].shape if call.op_type.endswith("Like") else tuple(call.integers("shape")), dtype


@operator("RandomNormal", "RandomNormalLike")
def _normal(call: Call) -> Tensor:
    return _draws(call).normal(*_form(call), call.real("mean"), call.real("scale"))


@operator("RandomUniform", "RandomUniformLike")
def _uniform(call: Call) -> Tensor:
    return _draws(call).uniform(*_form(call), call.real("low"), call.real("high"))


@operator("Bernoulli")
def _bernoulli(call: Call) -> Tensor:
    return cast(_draws(call).below(call[0].shape, lambda i: call[0][i]), _dtype(call))


@operator("Multinomial")
def _multinomial(call: Call) -> Tensor:
    return _draws(call).categories(call[0], call.integer("sample_size"), _dtype(call))


@operator("Dropout")
def _dropout(call: Call) -> list[Tensor]:
    x, training, fixed = call[0], call.constant(2), call.constant(1)
    if not call.optional(2) or any(data is not None and not data.any() for data in (training, fixed)):
        return [x, filled(x.shape, 1, DType.BOOL if call.version >= 10 else x.dtype)]
    ratio = te.select(call.scalar(2), call.scalar(1).astype(DType.FLOAT32) if call.optional(1) else 0.5, 0.0)
    kept = call.emit(_draws(call).below(x.shape, lambda _: 1 - ratio), "mask")
    factor = (1 / (1 - ratio)).astype(arithmetic_type(x.dtype))
    return [elementwise(lambda value, stays: value * te.select(stays, factor, 0), x, kept, dtype=x.dtype), kept]
