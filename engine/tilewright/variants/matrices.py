"""Variants for GPUs, which write each sum of products as a product of two padded matrices.

    out[n, o, y, x] += data[n, c, y + r, x + s] * w[o, c, r, s]
    ->  product[b, m, o] += left[b, m, k] * right[b, o, k]        with m = (n, y, x) and k = (r, s, c)

`left` only gathers, so a schedule inlines it into the fetch of a tile. A constant `right` is stored at build time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilewright.graph.operators import flatten, unflatten
from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.intrinsics.gpu import COLUMN_GRAIN, ROW_GRAIN
from tilewright.targets import Target, rounded_up
from tilewright.tensor import INDEX, Dag, DType, Size, axes_in, is_contiguous, room_for, te
from tilewright.tensor.contraction import Contraction, products, with_products_rewritten
from tilewright.tensor.expr import Axis, Expr, Load, Tensor, as_expr, substitute

_DEPTH_GRAINS = (128, 64, 32, 16)
_MOST_PADDING = 1.12
_LEAST_SIDE = 4


def matrix_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    if (target and not target.gpu) or not any(map(_oriented, products(dag))):
        return {}
    cores = {x.precision: x for x in intrinsics_of(None) if x.by_warp}
    return {
        f"matrix {precision}" if core else "matrix": partial(with_products_rewritten, dag, partial(_as_matrices, core))
        for precision, core in {"float32": None, **cores}.items()
        if target is None or target.precision == precision
    }


def _oriented(product: Contraction) -> Contraction | None:
    """The product with the result's last axis among its columns, unless the weights are constant.

    None if it is too small, or if its depth varies: a tile takes a fixed share of that.
    """
    stage, last = product.stage, [axis for axis in product.stage.axes if axis.extent > 1][-1:]
    if not product.is_ordinary or not stage.size or isinstance(_count(stage.reduce_axes), Size):
        return None
    if not product.has_constant_weights and axes_in(product.data).intersection(last):
        product = replace(product, data=product.weights, weights=product.data)
    sides = (room_for(_count(axes)) for axes in (product.rows, product.columns, stage.reduce_axes))
    return product if min(sides) >= _LEAST_SIDE else None


def _as_matrices(core: Intrinsic | None, found: Contraction) -> Tensor | None:
    if (product := _oriented(found)) is None:
        return None
    stage = product.stage
    core = core if stage.dtype is DType.FLOAT32 else None
    left = _matrix(product, product.data, product.rows, ROW_GRAIN, core)
    right = _matrix(product, product.weights, product.columns, COLUMN_GRAIN, core)
    k = te.axis(left.shape[2])
    sums = te.compute(
        (*left.shape[:2], right.shape[1]),
        lambda b, m, n: te.sum(left[b, m, k].astype(stage.dtype) * right[b, n, k].astype(stage.dtype), k),
        stage.label or stage.name,
    )
    places = [flatten(axes, [x.length for x in axes]) for axes in (product.batch, product.rows, product.columns)]
    return replace(stage, body=sums[places])


def _matrix(product: Contraction, load: Load, own: Sequence[Axis], grain: int, core: Intrinsic | None) -> Tensor:
    summed = sorted(product.stage.reduce_axes, key=lambda axis: axis.extent > 1 and is_contiguous(product.data, axis))
    groups, depth = (product.batch, own, summed), _count(summed)
    fitting = (x for x in (rounded_up(depth, n) for n in _DEPTH_GRAINS) if x <= _MOST_PADDING * depth)
    shape = (_count(product.batch), rounded_up(_count(own), grain), next(fitting, rounded_up(depth, _DEPTH_GRAINS[-1])))

    def element(*index: Expr) -> Expr:
        values = {axis: as_expr(0, INDEX) for axis in product.stage.axes}
        for position, axes in zip(index, groups, strict=True):
            digits = unflatten(position, [axis.length for axis in axes])
            values.update({axis: as_expr(digit, INDEX) for axis, digit in zip(axes, digits, strict=True)})
        ends = zip(index, map(_count, groups), shape, strict=True)
        inside = te.all_of(position < end for position, end, extent in ends if end != extent)
        value = te.select(inside, substitute([load], values)[0], 0)
        return core.rounded(value) if core else value

    return te.compute(shape, element, "matrix")


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.length for axis in axes)
