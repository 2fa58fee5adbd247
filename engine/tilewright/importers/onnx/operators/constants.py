"""Operators that make tensors from attributes and shapes."""

from collections.abc import Sequence

import numpy as np
from onnx import AttributeProto

from tilewright.errors import UnsupportedModel
from tilewright.graph.compound.computed import range_length
from tilewright.graph.operators import filled, widened
from tilewright.graph.symbolic import size_tensor
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.importers.refusals import STRINGS
from tilewright.tensor import Array, DType, Expr, Size, Tensor, room_for, te


def _named(call: Call, data: Array) -> Tensor:
    return call.builder.table(data, call.scope.value_name(call.node.output[0]))


@operator("Constant")
def _constant(call: Call) -> Tensor:
    (item,) = call.attributes.values()
    match item.type:
        case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
            stored = item.t if item.type == AttributeProto.TENSOR else item.sparse_tensor
            return call.translation.constant(call.scope.value_name(call.node.output[0]), stored)
        case AttributeProto.INT | AttributeProto.INTS:
            return _named(call, np.array(item.i if item.type == AttributeProto.INT else item.ints, np.int64))
        case AttributeProto.FLOAT | AttributeProto.FLOATS:
            return _named(call, np.array(item.f if item.type == AttributeProto.FLOAT else item.floats, np.float32))
    raise UnsupportedModel(STRINGS)


@operator("Shape")
def _shape(call: Call) -> Tensor:
    return _sizes(call, call[0].shape[call.integer("start", 0) : call.integer("end", call[0].rank)])


def _sizes(call: Call, sizes: Sequence[int] | int) -> Tensor:
    varies = any(isinstance(size, Size) for size in np.array(sizes, object).flat)
    return size_tensor(sizes, DType.INT64) if varies else _named(call, np.array(sizes, np.int64))


@operator("ConstantOfShape")
def _constant_of_shape(call: Call) -> Tensor:
    shape = call.sizes(0)
    if "value" not in call.attributes:
        return filled(shape, 0, DType.FLOAT32)
    stored = call.attributes["value"].t
    dtype = dtype_of(stored.data_type)
    return filled(shape, call.translation.file.array(stored).item(), dtype)


@operator("Range")
def _range(call: Call) -> Tensor:
    dtype, given = call[0].dtype, [call.settled(k) for k in range(3)]
    if len(ends := [x.item() for x in given if x is not None]) == len(given):
        count = call.builder.steps_between(call.name, ends[0], ends[1], ends[2], dtype)
    else:
        count = range_length(call, call.tensors)

    def value(i: Expr) -> Expr:
        first, step = widened(call.scalar(0)), widened(call.scalar(2))
        return (first + i.astype(step.dtype) * step).astype(dtype)

    return te.compute([count], value, "range")


@operator("EyeLike")
def _eye_like(call: Call) -> Tensor:
    dtype = dtype_of(call.integer("dtype")) if "dtype" in call.attributes else call[0].dtype
    rows, columns = call[0].shape
    offset = min(max(call.integer("k"), -room_for(rows)), room_for(columns))
    return te.compute((rows, columns), lambda i, j: (j - i).equal(offset).astype(dtype), "eye")


define(Size=lambda call: _sizes(call, call[0].count))
