"""ONNX Runtime's operators on weights that are quantised by block. Those that the file stores stay packed."""

from collections.abc import Callable

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import dimension, filled, flatten, gather, matmul, put, reshape, wrapped
from tilewright.graph.operators.elementwise import cast
from tilewright.graph.operators.packed import WORD_BITS, PackedWeights, as_bytes, from_bytes, packed_product
from tilewright.importers.onnx.blocked import code_bits, packed_weights, tables_of
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.operators.microsoft import plus
from tilewright.importers.onnx.operators.quantization import MICROSOFT
from tilewright.tensor import INDEX, Array, DType, Expr, Operand, Tensor, require_equal, te

_INT8_ACCURACY = 4
"""The `accuracy_level` that lets the rows be rounded."""


def _bits(call: Call) -> int:
    if (bits := call.integer("bits", 4)) not in (2, 4, 8):
        raise UnsupportedModel(f"its codes have {bits} bits; only 2, 4 and 8 are supported")
    return bits


@operator("MatMulNBits", domain=MICROSOFT)
def _matmul_few_bits(call: Call) -> Tensor:
    x, depth, columns, block = call[0], call.integer("K"), call.integer("N"), call.integer("block_size")
    if call.flag("weight_prepacked"):
        raise UnsupportedModel("its weights are laid out for one CUDA kernel; export it with weight_prepacked=0")
    if block < 1 or block * _bits(call) % 8:
        raise UserError(f"its blocks of {block} codes do not fill whole bytes")
    if x.rank == 0 or not require_equal(x.shape[-1], depth):
        raise UserError(f"an input of shape {list(x.shape)} does not fit its K of {depth}")
    if call[1].size == 0:  # an optional projection that is left out
        sums = filled((*x.shape[:-1], columns), 0, DType.FLOAT32)
    else:
        _check_counts(call, columns, -(-depth // block))
        sums = _with_packed_weights(call) or matmul(x, call.emit(_unpacked_weights(call), "weights"))
    return cast(plus(sums, call.optional(5)), x.dtype)


def _check_counts(call: Call, columns: int, blocks: int) -> None:
    bits, zeros = _bits(call), call.optional(3)
    counts = {
        "B": (call[1], columns * blocks * call.integer("block_size") * bits // 8),
        "scales": (call[2], columns * blocks),
        "zero_points": (zeros, columns * (blocks if zeros and zeros.dtype.is_float else -(-blocks * bits // 8))),
        "g_idx": (call.optional(4), call.integer("K")),
    }
    for name, (tensor, count) in counts.items():
        if tensor and tensor.size != count and not (name == "g_idx" and tensor.size > count):
            raise UserError(f"its {name} has {tensor.size} elements, but its K, N and block_size need {count}")


def _with_packed_weights(call: Call) -> Tensor | None:
    """None unless the file stores them, in blocks of whole words."""
    x, bits, depth, block = call[0], _bits(call), call.integer("K"), call.integer("block_size")
    codes, scales, zeros, groups = map(call.constant, (1, 2, 3, 4))
    unknown = any(call.optional(n) and call.constant(n) is None for n in (3, 4))
    if codes is None or scales is None or unknown or codes.dtype != np.uint8 or block * bits % WORD_BITS:
        return None
    scales = scales.reshape(call.integer("N"), -1)
    codes = codes.reshape(len(scales), -1)
    if zeros is not None:
        zeros = zeros.reshape(len(scales), -1)
        zeros = zeros if DType.of(zeros).is_float else from_bytes(zeros, bits)[:, : scales.shape[1]]
    if groups is not None and not np.array_equal(groups := groups.ravel()[:depth], np.arange(depth) // block):
        # The rows of each group are put together, and the data is read in that order.
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], np.arange(depth) // block):
            return None
        each = from_bytes(codes, bits)
        each[:, :depth] = each[:, order]
        codes, x = as_bytes(each, bits), call.emit(gather.gather(x, call.builder.table(order), -1), "ordered")
    given = 1 << bits - 1 if zeros is None else zeros
    weights = PackedWeights.stored(tables_of(call), codes.reshape(*scales.shape, -1), scales, given, bits, depth)
    return packed_product(x, weights, rounded=call.integer("accuracy_level", 0) == _INT8_ACCURACY and groups is None)


def _codes(packed: Tensor, rows: int, bits: int) -> Callable[[Expr, Expr], Expr]:
    """Reads rows of unsigned codes, which fill each byte from its lowest bit."""
    data, each = reshape(packed, (rows, -1)), 8 // bits
    return lambda row, k: (data[row, k // each].astype(INDEX) >> k % each * bits) & (2**bits - 1)


def _unpacked_weights(call: Call) -> Tensor:
    columns, bits, zeros, groups = call.integer("N"), _bits(call), call.optional(3), call.optional(4)
    codes, scales = _codes(call[1], columns, bits), reshape(call[2], (columns, -1))

    def zero(n: Expr, group: Expr) -> Operand:
        if zeros is None:
            return 1 << bits - 1
        if zeros.dtype.is_float:
            return reshape(zeros, scales.shape)[n, group].astype(DType.FLOAT32)
        return _codes(zeros, columns, bits)(n, group).astype(DType.FLOAT32)

    def weight(k: Expr, n: Expr) -> Expr:
        group = te.checked(reshape(groups, [-1])[k], scales.shape[1]) if groups else k // call.integer("block_size")
        return ((codes(n, k).astype(DType.FLOAT32) - zero(n, group)) * scales[n, group]).astype(call[0].dtype)

    return te.compute((call.integer("K"), columns), weight, "unpack")


@operator("GatherBlockQuantized", domain=MICROSOFT)
def _gather_block_quantized(call: Call) -> Tensor:
    """An index outside the table gives zeros."""
    indices, dtype, rank = call[1], call[2].dtype, call[0].rank
    axis, along = dimension(call.integer("gather_axis", 0), rank), dimension(call.integer("quantize_axis", 1), rank)
    shape, element = _table(call, along)

    def value(*i: Expr) -> Expr:
        index = indices[i[axis : axis + indices.rank]].astype(DType.INT64)
        place = (*i[:axis], wrapped(index, shape[axis]), *i[axis + indices.rank :])
        return te.select((index >= -shape[axis]) & (index < shape[axis]), element(*place), 0).astype(dtype)

    return te.compute(put(shape, axis, *indices.shape), value, "gather")


def _table(call: Call, along: int) -> tuple[tuple[int, ...], Callable[..., Expr]]:
    """The shape of the dequantised table, and its element at an index."""
    data, scales, zeros = map(call.constant, (0, 2, 3))
    if data is None or scales is None or (call.optional(3) and zeros is None):
        raise UnsupportedModel("its table, scales and zero points must be stored in the file")
    if not data.size:
        raise UserError("its table is empty")
    in_bytes = call[0].dtype is DType.UINT8 and call[0] not in call.translation.narrow
    bits = _bits(call) if in_bytes else code_bits(call, call[0])
    shape = (*data.shape[:-1], data.shape[-1] * 8 // bits) if in_bytes else data.shape
    block = call.integer("block_size", 128) or shape[along]
    blocks = put(shape, along, -(-shape[along] // max(block, 1)))
    if block < 1 or scales.ndim != data.ndim or any(n not in (1, m) for n, m in zip(scales.shape, blocks, strict=True)):
        raise UserError(f"scales of shape {list(scales.shape)} do not fit blocks of {block} in {list(shape)}")
    if call[0].dtype.is_float:  # floats of 8 or 4 bits, which are held widened

        def scaled(*i: Expr) -> Expr:
            place = zip(put(i, along, i[along] // block), scales.shape, strict=True)
            return call[0][i] * call[2][[index if extent > 1 else 0 for index, extent in place]].astype(DType.FLOAT32)

        return shape, scaled
    zero: Array | int = (1 << bits - 1) * in_bytes if zeros is None else zeros
    if in_bytes and zeros is not None:
        zero = from_bytes(zeros, bits)[..., : blocks[-1]]
    if np.shape(zero) not in ((), blocks):
        raise UserError(f"zero points of shape {list(call[3].shape)} do not fit scales of shape {list(blocks)}")
    codes = from_bytes(data, bits) if in_bytes else data
    weights = packed_weights(call, codes, np.broadcast_to(scales, blocks), zero, bits, along, block)
    if weights is None:
        raise UserError(f"its block_size of {block} is not a power of two from 16 up")
    return shape, lambda *i: weights.weight(i[along], flatten(put(i, along), put(shape, along)))
