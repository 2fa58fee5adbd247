"""Stored integers with a scale for each block, as weights that stay packed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tilewright.graph.operators import Quantized, dimension
from tilewright.graph.operators.packed import WORD_BITS, PackedWeights, as_bytes
from tilewright.importers.onnx.call import Call
from tilewright.tensor import Array, Tensor

_BITS: dict[int, int] = {TensorProto.INT2: 2, TensorProto.UINT2: 2, TensorProto.INT4: 4, TensorProto.UINT4: 4}


@dataclass(frozen=True)
class Blocked(Quantized):
    """A matrix that was dequantised, with its parameters as the file stores them."""

    scales: Array
    zeros: Array | int
    axis: int
    block: int


def tables_of(call: Call) -> Callable[[Array, str], Tensor]:
    return lambda array, label: call.builder.table(array, f"{call.name}:{label}")


def code_bits(call: Call, tensor: Tensor) -> int:
    return _BITS.get(call.translation.narrow.get(tensor, 0), tensor.dtype.bits)


def with_blocks(call: Call, source: Quantized) -> Quantized:
    """The source of a DequantizeLinear, as `Blocked` if it is a stored matrix in blocks, or of less than a byte."""
    x, (codes, scales, zeros), block = call[0], map(call.constant, range(3)), call.integer("block_size", 0)
    if codes is None or scales is None or (call.optional(2) and zeros is None) or x.rank != 2 or not x.size:
        return source
    if not x.dtype.is_integer or code_bits(call, x) > (8 if block else 4) or call[1].dtype.bytes > 4:
        return source
    axis = dimension(call.integer("axis", 1), 2)
    if block and scales.size > 1:
        return Blocked(x, source.scale, source.zero, scales, 0 if zeros is None else zeros, axis, block)
    # Each channel is one block, which runs along the other axis.
    axis = 0 if scales.size == 1 else 1 - axis
    scales, zeros = (
        np.expand_dims(np.broadcast_to(np.ravel(given), x.shape[1 - axis]), axis)
        for given in (scales, 0 if zeros is None else zeros)
    )
    return Blocked(x, source.scale, source.zero, scales, zeros, axis, x.shape[axis])


def dequantized_weights(call: Call, position: int, axis: int) -> PackedWeights | None:
    """An input as packed weights, if it was dequantised in blocks along this axis."""
    source = call.quantized(position)
    if not isinstance(source, Blocked) or source.axis != axis or (codes := call.builder.data(source.stored)) is None:
        return None
    return packed_weights(call, codes, source.scales, source.zeros, code_bits(call, source.stored), axis, source.block)


def packed_weights(
    call: Call, codes: Array, scales: Array, zeros: Array | int, bits: int, axis: int, block: int
) -> PackedWeights | None:
    """From codes of a byte each, in blocks along an axis. None if a block would end within a word."""
    depth, per_word = codes.shape[axis], WORD_BITS // bits
    block = depth + -depth % per_word if block >= depth else block
    if block % per_word:
        return None

    def columns(array: Array) -> Array:
        return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

    offset = np.uint8((1 << bits - 1) * (codes.dtype == np.int8))  # It makes signed codes unsigned.
    unsigned = np.pad(columns(codes).view(np.uint8) + offset, [(0, 0), (0, -depth % block)])
    zeros = columns(np.broadcast_to(zeros, scales.shape)).astype(np.uint8) + offset
    packed = as_bytes(unsigned, bits).reshape(*zeros.shape, -1)
    return PackedWeights.stored(tables_of(call), packed, columns(scales), zeros, bits, depth)
