"""Products of bytes that are added in 16 bits, two or four at a time, on CPUs without VNNI.

That is exact if the weights are *light*: in each group that is added so, the positive ones sum to at most 128, and so
do the negative ones, since 255 * 128 < 2**15. A group of two is two neighbouring channels, and one of four has two from
each half. A workload holds no data, so it states this by zeroing, at build time, each group that is not light.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.operators import put
from tilewright.intrinsics.x86_light import wrapped_pairs
from tilewright.tensor import Array, Axis, Contraction, Dag, DType, Expr, Reduce, Tensor, Workload, is_contiguous, te
from tilewright.tensor.dag import producers
from tilewright.variants.dots.pairs import byte_pairs
from tilewright.variants.dots.retyping import TOP_BIT, without_offsets

SIZES = (4, 2)
HEAVIEST = 128
LARGEST = 126
_FILLING = (63, 64, 127, 128)
"""Weights that fill seven or eight bits are light only by luck, which should not decide what their workload is."""


def heft(weights: Array, axis: int, size: int) -> Array:
    """For each group along the axis, the larger of its positive and negative sums. The axis shrinks by `size`."""
    parts = weights.reshape(*weights.shape[:axis], size // 2, -1, 2, *weights.shape[axis + 1 :])
    wide = np.result_type(weights, np.int16)
    sides = np.maximum(parts, 0).sum(axis, wide), -np.minimum(parts, 0).sum(axis, wide)
    return np.asarray(np.maximum(*(side.take(0, axis + 1) + side.take(1, axis + 1) for side in sides)))


def stated_light(product: Contraction, data: Array, sizes: Sequence[int]) -> Tensor | None:
    """The product's weights, which are an input with this data, in the largest groups that are light."""
    source, axis = product.weights.tensor, _channels(product)
    if axis is None or max(-int(data.min()), int(data.max())) in _FILLING:
        return None
    d, data = product.weights.indices.index(axis), data.reshape(source.shape)
    light = (size for size in sizes if axis.extent % (2 * size) == 0 and heft(data, d, size).max() <= HEAVIEST)
    return _only_light(source, d, size) if (size := next(light, 0)) else None


def in_light_groups(size: int, product: Contraction) -> Tensor | None:
    stage, data, weights, axis = product.stage, product.data, product.weights, _channels(product)
    if axis is None or not is_contiguous(data, axis) or data.dtype not in (DType.UINT8, DType.INT8):
        return None
    if stage.dtype is not DType.INT32 or not _is_stated(weights.tensor, weights.indices.index(axis), size):
        return None
    pair, offset = te.axis(axis.extent // size), TOP_BIT if data.dtype is DType.INT8 else 0
    places = [pair + n * pair.extent for n in range(size // 2)]
    a, b = byte_pairs(data, axis, places, DType.UINT16, offset), byte_pairs(weights, axis, places, DType.INT16, 0)
    over = [pair if other is axis else other for other in stage.reduce_axes]
    sums = replace(stage, body=te.sum(wrapped_pairs(a, b), over), layout=None)
    return without_offsets(product, sums, offset, 0) if offset else sums


def _channels(product: Contraction) -> Axis | None:
    whole = (x for x in product.stage.reduce_axes if x in product.data.indices and x in product.weights.indices)
    return max((x for x in whole if x.size is None and x.extent % 4 == 0), key=lambda x: x.extent, default=None)


def _only_light(source: Tensor, d: int, size: int) -> Tensor:
    groups = source.shape[d] // size

    def side(sign: int) -> Tensor:
        def total(*i: Expr) -> Reduce:
            part, within = te.axis(size // 2), te.axis(2)
            weight = source[put(i, d, part * (2 * groups) + i[d] * 2 + within)].astype(DType.INT32)
            return te.sum(te.maximum(weight * sign, 0), [part, within])

        return te.compute(put(source.shape, d, groups), total, "heft")

    up, down = side(1), side(-1)
    is_light = te.compute(up.shape, lambda *i: te.maximum(up[i], down[i]) <= HEAVIEST, "light")
    return te.compute(
        source.shape, lambda *i: te.select(is_light[put(i, d, i[d] // 2 % groups)], source[i], 0), "light"
    )


def _is_stated(weights: Tensor, d: int, size: int) -> bool:
    match producers(weights):
        case [is_light, source] if source.constant and source.dtype is DType.INT8 and is_light.dtype is DType.BOOL:
            if is_light.shape != put(source.shape, d, source.shape[d] // size) or source.shape[d] % (2 * size):
                return False
            is_own = all(x is source for heft in producers(is_light) for x in producers(heft) or [heft])
            ours, theirs = (Dag((source,), (x,)) for x in (_only_light(source, d, size), weights))
            return is_own and Workload.of(ours) == Workload.of(theirs)
    return False
