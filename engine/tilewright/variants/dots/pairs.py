"""Two forms that take products in pairs, for CPUs whose exact dot products are of 16 bits.

One is Winograd's inner product. The other is for weights of seven bits, which quantisers write for CPUs without VNNI.
`pmaddubsw` adds two products of bytes in 16 bits, and saturates. With weights from -64 to 64 it cannot, since
2 * 255 * 64 < 2**15. A workload holds no data, so it states that range by clipping its weights to it at build time.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.operators import put
from tilewright.graph.operators.elementwise import elementwise
from tilewright.intrinsics.x86 import saturated_pair
from tilewright.tensor import Array, Contraction, DType, course, is_constant, is_contiguous, points, te
from tilewright.tensor.expr import Axis, Const, Expr, Load, Op, Opcode, Tensor, substitute
from tilewright.variants.dots.retyping import TOP_BIT, mapped, summed, without_offsets

_LEAST_REUSE = 16
_LIMIT = 64


def crossed(product: Contraction) -> Tensor | None:
    """Half the multiplications, for CPUs that add integers faster than they multiply them.

    a0*b0 + a1*b1 = (a0 + b1) * (a1 + b0) - a0*a1 - b0*b1, whose last two terms are summed once a row and once a column.
    Sums of two 8-bit values fit in 16 bits, so it is exact.
    """
    stage, data, weights = product.stage, product.data, product.weights
    narrow = all(x.dtype.is_integer and x.dtype.bytes == 1 for x in (data, weights)) and stage.dtype is DType.INT32
    reused = points(stage) >= _LEAST_REUSE * max(data.tensor.size, weights.tensor.size)
    axes = [x for x in stage.reduce_axes if x.extent % 4 == 0 and is_contiguous(data, x) and course(weights, x)]
    if not (narrow and reused and axes and is_constant(weights.tensor)):
        return None
    axis, half = axes[0], te.axis(axes[0].extent // 2)
    over = [half if other is axis else other for other in stage.reduce_axes]

    def halves(value: Expr) -> tuple[Expr, Expr]:
        return substitute([value], {axis: half})[0], substitute([value], {axis: half + half.extent})[0]

    def times(a: Expr, b: Expr) -> Expr:
        return a.astype(DType.INT32) * b.astype(DType.INT32)

    (a0, a1), (b0, b1) = (halves(mapped(load, DType.INT16)) for load in (data, weights))
    sums = replace(stage, body=te.sum(times(a0 + b1, a1 + b0), over), layout=None)
    rows, columns = summed(stage, times(a0, a1), over), summed(stage, times(b0, b1), over)
    return replace(stage, body=sums[sums.axes] - rows - columns)


def stated_narrow(weights: Tensor, data: Array) -> Tensor | None:
    """The weights, which are an input with this data, clipped if that changes none."""
    if data.min() < -_LIMIT or data.max() > _LIMIT:
        return None
    return elementwise(lambda w: te.clip(w, -_LIMIT, _LIMIT), weights, name="narrow")


def in_byte_pairs(product: Contraction) -> Tensor | None:
    stage, data, weights = product.stage, product.data, product.weights
    axes = [x for x in stage.reduce_axes if x.extent % 4 == 0 and is_contiguous(data, x)]
    axes = [x for x in axes if x in data.indices and x in weights.indices]
    if not (axes and data.dtype in (DType.UINT8, DType.INT8) and stage.dtype is DType.INT32 and _is_narrow(weights)):
        return None
    axis, half = axes[0], te.axis(axes[0].extent // 2)
    offset = TOP_BIT if data.dtype is DType.INT8 else 0
    (a,), (b,) = byte_pairs(data, axis, [half], DType.UINT16, offset), byte_pairs(weights, axis, [half], DType.INT16, 0)
    over = [half if other is axis else other for other in stage.reduce_axes]
    sums = replace(stage, body=te.sum(saturated_pair(a, b), over), layout=None)
    return without_offsets(product, sums, offset, 0) if offset else sums


def _is_narrow(weights: Load) -> bool:
    match weights.tensor.body:
        case Op(Opcode.MIN, (Op(Opcode.MAX, (_, Const(low))), Const(high)), DType.INT8):
            return low >= -_LIMIT and high <= _LIMIT and is_constant(weights.tensor)
    return False


def byte_pairs(load: Load, axis: Axis, places: Sequence[Expr], dtype: DType, offset: int) -> list[Expr]:
    """These elements of a copy that holds each two neighbours along the axis in one word."""
    source, d = load.tensor, load.indices.index(axis)

    def word(*i: Expr) -> Expr:
        both = (source.load(put(i, d, i[d] * 2 + n), load.field) for n in (0, 1))
        low, high = (byte.bitcast(DType.UINT8).astype(dtype) for byte in both)
        return (low | high << 8) ^ (offset | offset << 8) if offset else low | high << 8

    words = te.compute(put(source.shape, d, axis.extent // 2), word, "pairs")
    return [words[put(load.indices, d, place)] for place in places]
