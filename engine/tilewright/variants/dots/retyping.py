"""A sum of products on operands of other types, with each lane's share of the sum side by side in memory.

Between int8 and uint8, an operand moves by an offset of 128, which is then taken out of the sum:
sum(a * b) = sum((a + p) * (b + q)) - q * sum(a) - p * sum(b) - p * q * depth.
Constants are converted, summed and interleaved at build time. Data that lies in another order is stored as words.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.operators import affine, put, shifted
from tilewright.tensor import Axis, Contraction, DType, Expr, Load, Reduce, Tensor, bounds_of, room_for, substitute, te
from tilewright.tensor.dag import axes_in, course, is_constant, is_contiguous, terms

_OFFSETS = {(DType.INT8, DType.UINT8): 128, (DType.UINT8, DType.INT8): -128}
_UNSIGNED = {1: DType.UINT8, 2: DType.UINT16}
_SIGNED = {2: DType.INT16, 4: DType.INT32, 8: DType.INT64}
TOP_BIT = 0x80


def retyped(
    data_type: DType, weight_type: DType, group: int, product: Contraction, *, by_taps: bool = False
) -> Tensor | None:
    """`group` is the number of products that an instruction adds to each lane.

    `by_taps` fills it from a long window where a few channels would leave more of it idle, whatever the copy costs.
    """
    stage, data, weights = product.stage, product.data, product.weights
    total = DType.FLOAT32 if data_type.is_float else DType.INT32
    if stage.dtype is not total or not (_converts(data.dtype, data_type) and _converts(weights.dtype, weight_type)):
        return None
    in_words = all(group * dtype.bytes in _SIGNED for dtype in (data_type, weight_type))
    axis = _grouped_axis(product, group, in_words=in_words)
    if by_taps:
        usual, axis = axis, _grouped_axis(product, group, in_words=in_words, copying_counts=False)
        axis = None if axis is usual else axis
    if axis is None:
        return None
    if (data.dtype, weights.dtype) == (weight_type, data_type):
        data_type, weight_type = weight_type, data_type
    p, q = _OFFSETS.get((data.dtype, data_type), 0), _OFFSETS.get((weights.dtype, weight_type), 0)
    in_order = _is_in_order(data, axis, group)
    if in_order and is_constant(weights.tensor):
        if (data.dtype, weights.dtype) == (data_type, weight_type):
            return None
        a, b, over = mapped(data, data_type, p), mapped(weights, weight_type, q), stage.reduce_axes
    else:
        whole, part = te.axis(-(-axis.extent // group)), te.axis(group)
        place = {axis: affine([(whole, group), (part, 1)])}
        if in_order or not in_words:
            (a,) = substitute([_padded(data, data_type, p, axis, whole.extent * group)], place)
        else:
            a = _from_words(data, data_type, p, axis, whole, part)
        if is_constant(weights.tensor):
            (b,) = substitute([_padded(weights, weight_type, q, axis, whole.extent * group)], place)
        else:
            b = _from_words(weights, weight_type, q, axis, whole, part)
        over = (*(whole if other is axis else other for other in stage.reduce_axes), part)
    sums = replace(stage, body=te.sum(a.astype(total) * b.astype(total), over), layout=None)
    return without_offsets(product, sums, p, q) if p or q else sums


def _converts(source: DType, dtype: DType) -> bool:
    if dtype.is_float:
        return source.is_float and source.bytes <= 4
    return dtype.holds(source) or (source, dtype) in _OFFSETS


def _is_in_order(data: Load, axis: Axis, group: int) -> bool:
    return axis.extent % group == 0 and is_contiguous(data, axis)


def _grouped_axis(product: Contraction, group: int, *, in_words: bool, copying_counts: bool = True) -> Axis | None:
    """The reducing axis that wastes least when it is padded to whole groups, and then needs the least copying."""
    data, weights = product.data, product.weights

    def is_possible(axis: Axis) -> bool:
        # A group that no word holds must lie in a row already, and only constants are interleaved for it.
        if not (in_words or (product.has_constant_weights and axis in data.indices and is_contiguous(data, axis))):
            return False
        # Zero weights cancel whatever integers lie beyond a window, but not an infinity.
        exact = axis.extent % group == 0 or data.dtype.is_integer or axis in data.indices
        return axis.extent > 1 and exact and axis in weights.indices and all(course(x, axis) for x in (data, weights))

    def cost(axis: Axis) -> tuple[float, float]:
        copying = 0.0 if _is_in_order(data, axis, group) else 0.1 if axis in data.indices else 0.3
        return -(-axis.extent // group) * group / axis.extent + copying * copying_counts, copying * (not copying_counts)

    return min(filter(is_possible, reversed(product.stage.reduce_axes)), key=cost, default=None)


def _padded(load: Load, dtype: DType, offset: int, axis: Axis, extent: int) -> Expr:
    """The same element of a converted copy that has zeros from the axis's end to `extent`."""
    if extent == axis.extent:
        return mapped(load, dtype, offset)
    source, d = load.tensor, load.indices.index(axis)

    def element(*i: Expr) -> Expr:
        return te.select(i[d] < axis.extent, converted(source.load(i, load.field), dtype, offset), 0)

    return te.compute(put(source.shape, d, extent), element)[load.indices]


def _from_words(load: Load, dtype: DType, offset: int, axis: Axis, whole: Axis, part: Axis) -> Expr:
    """Element `part` of group `whole` along the axis, from a copy that holds each group in one word.

    Where the axis slides, groups overlap: the copy has a word for each place at which one may start.
    """
    source, group, bits = load.tensor, part.extent, _UNSIGNED[dtype.bytes]
    found = course(load, axis)
    assert found is not None
    d, step = found
    end = axis.extent if load.indices[d] is axis else source.shape[d]
    start = [(x, n) for x, n in terms(load.indices[d]) if x is not axis] + [(whole, group * step)] * (whole.extent > 1)
    spacing = math.gcd(*(n for _, n in start)) or room_for(end)
    extent, wide, flip = -(-end // spacing), _SIGNED[group * dtype.bytes], TOP_BIT if offset else 0

    def word(*i: Expr) -> Expr:
        pieces = []
        for n in range(count := min(group, axis.extent)):
            at = shifted(affine([(i[d], spacing)]), n * step)
            value = source.load(put(i, d, at), load.field)
            value = (value if offset else value.astype(dtype)).bitcast(bits).astype(wide)
            if bounds_of((extent - 1) * spacing + n * step - end)[1] >= 0:
                value = te.select(at < end, value, flip)
            pieces.append(value << n * dtype.bits if n else value)
        joined = functools.reduce(operator.or_, pieces)
        flips = int.from_bytes(bytes([flip] * count).ljust(wide.bytes, b"\0"), "little", signed=True)
        return joined ^ flips if flips else joined

    words = te.compute(put(source.shape, d, extent), word, "words")
    indices = put(load.indices, d, affine((x, n // spacing) for x, n in start))
    return (words[indices] >> (part * dtype.bits).astype(wide)).astype(bits).bitcast(dtype)


def summed(stage: Tensor, value: Expr, over: Sequence[Axis]) -> Expr:
    """The sum of `value`, read from a new stage that has only those of this one's axes on which it depends."""
    own = [axis for axis in stage.axes if axis in axes_in(value)]

    def total(*index: Expr) -> Reduce:
        return te.sum(substitute([value], dict(zip(own, index, strict=True)))[0], over)

    return te.compute([axis.length for axis in own], total, "sums")[own]


def mapped(load: Load, dtype: DType, offset: int = 0) -> Expr:
    """The same element of a copy in another type, to which `offset` was added."""
    if load.dtype is dtype:
        return load
    source = load.tensor
    return te.compute(source.shape, lambda *i: converted(source.load(i, load.field), dtype, offset))[load.indices]


def converted(value: Expr, dtype: DType, offset: int) -> Expr:
    """An offset is half of an 8-bit range, so adding it flips the top bit."""
    return (value.bitcast(DType.UINT8) ^ TOP_BIT).bitcast(dtype) if offset else value.astype(dtype)


def without_offsets(product: Contraction, sums: Tensor, p: int, q: int) -> Tensor:
    """The product, from the sums of its data plus `p` times its weights plus `q`."""
    value, over = sums[sums.axes], product.stage.reduce_axes
    if p:
        value -= summed(product.stage, (product.weights.astype(DType.INT32) + q) * p, over)
    if q:
        value -= summed(product.stage, product.data.astype(DType.INT32), over) * q
    return replace(product.stage, body=value)
