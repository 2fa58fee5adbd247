"""A sum of products with constant weights, rewritten for small cores as a product of two matrices of whole words.

sum[p, k] += x[p + r, c] * w[k, r, c]   ->   rows[p, n] = x[p + n // C, n % C]
                                             sum[p, k] += rows[p, n] * w[k, n]

A schedule gathers only the few rows that a tile needs. That takes borders and widening out of the innermost loop,
and zero weights round its length up to what one instruction takes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilewright.graph import is_reshape
from tilewright.graph.operators import unflatten
from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.targets import Target
from tilewright.tensor import INDEX, Dag, DType, axes_in, depth_of, points, producers, te
from tilewright.tensor.contraction import Contraction, products, with_products_rewritten
from tilewright.tensor.expr import Axis, Expr, Load, Tensor, as_expr, substitute
from tilewright.variants.dots.retyping import TOP_BIT, converted, without_offsets

_LONGEST_WIDENED_ROW = 1024

_Forms = dict[Intrinsic, tuple[DType, DType]]
"""Instructions with one result, each with the types of its data and of its weights."""


def gathering_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    if target is not None and not target.backend.in_order:
        return {}
    found = [product for product in products(dag) if _column(product) is not None]
    if not found:
        return {}
    forms = {x: x.factors for x in intrinsics_of(target) if x.factors and not x.pattern.rank}
    forms = {x: types for x, types in forms.items() if all(_takes(x, types, product) for product in found)}
    offered: dict[str, Intrinsic | None] = {
        f"gathered {data} x {weights} by {x.depth}": x
        for x, (data, weights) in (forms if target is None else _worth_trying(forms, found)).items()
    }
    if target is None or (not forms and target.lanes(4) == 1):
        offered["gathered"] = None
    rewrites = {name: partial(_as_matrices, x) for name, x in offered.items()}
    if (target is None or target.is_thumb1) and all(x.rows and x.data.dtype is DType.INT8 for x in found):
        rewrites["gathered unsigned"] = partial(_as_matrices, None, raised=TOP_BIT)
    return {name: partial(with_products_rewritten, dag, rewrite) for name, rewrite in rewrites.items()}


def _worth_trying(forms: _Forms, found: Sequence[Contraction]) -> _Forms:
    """Those of the core's best instruction set that keep the weights smallest.

    Widening a lone row saves a few percent, and a long one would be the largest thing in RAM.
    """
    kinds = [(x.features, weights) for x, (_, weights) in forms.items()]
    best = {x: types for x, types in forms.items() if (x.features, types[1]) == kinds[0]}
    long = [x for x in found if not x.rows and depth_of(x.stage) > _LONGEST_WIDENED_ROW]
    return {x: types for x, types in best.items() if all(types[0] is product.data.dtype for product in long)} or best


def _column(product: Contraction) -> Axis | None:
    """The one axis that picks the constant weights, and along which the data stays the same. It may have one value."""
    stage, in_weights = product.stage, axes_in(product.weights)
    columns = product.batch + product.columns or [axis for axis in stage.axes if axis in in_weights]
    whole = product.has_constant_weights and not (product.data.field or product.weights.field) and points(stage)
    fixed = all(axis.size is None for axis in (*columns, *stage.reduce_axes))
    return columns[0] if whole and fixed and len(columns) == 1 and columns[0] not in axes_in(product.data) else None


def _takes(intrinsic: Intrinsic, types: tuple[DType, DType], product: Contraction) -> bool:
    own = (product.data.dtype, product.weights.dtype)
    return product.stage.dtype is intrinsic.pattern.dtype and all(map(DType.holds, types, own))


def _as_matrices(intrinsic: Intrinsic | None, product: Contraction, raised: int = 0) -> Tensor | None:
    """With no instruction, both operands keep their own types, unless int8 data is `raised` to be unsigned.

    An M0 loads an unsigned byte in one instruction, and a signed one in two.
    """
    if (column := _column(product)) is None:
        return None
    stage, depth = product.stage, depth_of(product.stage)
    dtype, weight_type = (intrinsic and intrinsic.factors) or (product.data.dtype, product.weights.dtype)
    dtype = DType.UINT8 if raised else dtype
    taps, length = _in_memory_order(product), depth + (-depth % intrinsic.depth if intrinsic else 0)
    others = [axis for axis in stage.axes if axis is not column]
    # An instruction that sums two by two takes every other byte, and so does the one that widens the data for it.
    by_pairs = intrinsic is not None and [axis.extent for axis in intrinsic.axes] == [2, 2]
    interleaved = by_pairs and product.data.dtype is DType.INT8 and taps[-1].extent % 4 == 0

    def matrix(load: Load, rows: Sequence[Axis], dtype: DType, name: str, offset: int = 0) -> Tensor:
        def element(*index: Expr) -> Expr:
            digits = [as_expr(digit, INDEX) for digit in unflatten(index[-1], [tap.extent for tap in taps])]
            if interleaved:
                digits[-1] = digits[-1] // 4 * 4 + digits[-1] % 2 * 2 + digits[-1] % 4 // 2
            places = dict(zip((*rows, *taps), (*index[:-1], *digits), strict=True))
            (value,) = substitute([load], {axis: as_expr(0) for axis in stage.axes if axis.extent == 1} | places)
            return te.select(index[-1] < depth if length > depth else True, converted(value, dtype, offset), 0)

        return te.compute([*(axis.length for axis in rows), length], element, name)

    step = te.axis(length)
    weights = matrix(product.weights, [column], weight_type, "weights")
    source = product.data.tensor
    if length == depth and dtype is source.dtype and _lies_in_rows(product, others):
        (data,) = substitute([product.data], {tap: step if tap.extent > 1 else as_expr(0) for tap in taps})
        if isinstance(data, Load) and isinstance(source.body, Load):
            (data,) = substitute([source.body], dict(zip(source.axes, data.indices, strict=True)))
    else:
        data = matrix(product.data, others, dtype, "gathered", raised)[*others, step]
    value = data.astype(stage.dtype) * weights[column, step].astype(stage.dtype)
    sums = replace(stage, body=te.sum(value, step))
    return without_offsets(product, replace(sums, layout=None), raised, 0) if raised else sums


def _in_memory_order(product: Contraction) -> list[Axis]:
    """The reducing axes from the slowest to the fastest, in the tensor that the data is a padded or turned view of."""
    source, indices = product.data.tensor, product.data.indices
    while source.is_computed and (behind := [x for x in source.loads() if x.tensor.rank == source.rank]):
        if set(behind[0].indices) == set(source.axes):  # It may be a transposition.
            indices = substitute(behind[0].indices, dict(zip(source.axes, indices, strict=True)))
        source = behind[0].tensor
    places = {
        axis: place for place, dimension in enumerate(source.storage.order) for axis in axes_in(indices[dimension])
    }
    return sorted(product.stage.reduce_axes, key=lambda axis: places.get(axis, -1) if axis.extent > 1 else -2)


def _lies_in_rows(product: Contraction, others: Sequence[Axis]) -> bool:
    """Whether the data is an input, perhaps reshaped, that is already the matrix, which gathering would copy."""
    source, long = product.data.tensor, [axis for axis in product.stage.reduce_axes if axis.extent > 1]
    if (source.is_computed and not _reshapes_input(source)) or source.storage.blocked is not None or len(long) != 1:
        return False
    fastest = next(d for d in reversed(source.storage.order) if source.bounds[d] > 1)
    whole = source.count == long[0].extent * math.prod(axis.length for axis in others)
    return whole and product.data.indices[fastest] is long[0]


def _reshapes_input(stage: Tensor) -> bool:
    match producers(stage):
        case [source] if not source.is_computed and source.storage.is_plain and not source.varies and not stage.symbols:
            return is_reshape(Dag((source,), (stage,)))
    return False
