"""Variants that give sums of products the operands that a CPU's dot-product and matrix instructions take.

The integer ones are exact. The others round, so they are offered only to a target that asks for their precision.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.intrinsics.x86 import saturated_pairs
from tilewright.targets.target import Target
from tilewright.tensor.contraction import Contraction, products, with_products_rewritten
from tilewright.tensor.dag import Dag, depth_of
from tilewright.tensor.dtype import Array, DType
from tilewright.tensor.expr import Tensor
from tilewright.variants.dots.light import SIZES, in_light_groups, stated_light
from tilewright.variants.dots.pairs import crossed, in_byte_pairs, stated_narrow
from tilewright.variants.dots.retyping import retyped

_SHORT = {DType.INT8: "s8", DType.UINT8: "u8", DType.INT16: "s16", DType.BFLOAT16: "bf16"}
_ONE_MULTIPLIER = ("znver1", "znver2")
_SLIGHT = 64

_Form = Callable[[Contraction], Tensor | None]
"""Gives None where the product cannot take the form, or has it already."""


def dot_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    found = [product for product in products(dag) if _suits(product)]
    if not found or (target is not None and not target.backend.wide_vectors):
        return {}
    forms = _retypings(target)
    if target is None or multiplies_only_words(target):
        forms["dot s16 crossed"] = crossed
        if target is None or saturates_bytes(target):
            forms["dot u8s7"] = in_byte_pairs
            forms |= {f"dot light {size}": partial(in_light_groups, size) for size in SIZES}
    offered = {name: partial(_rewritten, dag, form) for name, form in forms.items() if any(map(form, found))}
    if target and any(name == "dot u8s7" or "light" in name for name in offered):
        offered.pop("dot s16 crossed", None)  # it takes four instructions for what these weights do in three
    if target and target.cpu not in _ONE_MULTIPLIER and all(map(_is_slight, found)):
        offered.pop("dot s16 crossed", None)
    return offered


def with_ranges_stated(dag: Dag, data: Sequence[Array | None]) -> Dag:
    """What lets int8 weights be multiplied as bytes without VNNI. `data` has that of each constant input.

    The result is the same for this data.
    """
    arrays, stated = dict(zip(dag.inputs, data, strict=True)), dict[Tensor, Tensor]()
    for product in (x for x in map(Contraction.of, dag.stages) if x and x.multiplies and x.is_ordinary):
        weights = product.weights.tensor
        if weights.dtype is DType.INT8 and (array := arrays.get(weights)) is not None:
            narrow = stated_narrow(weights, array)
            stated[weights] = stated_light(product, array, SIZES[:-1] if narrow else SIZES) or narrow or weights
    if all(new is old for old, new in stated.items()):
        return dag
    return Dag(dag.inputs, tuple(dag.called_on([stated.get(tensor, tensor) for tensor in dag.inputs])))


def rests_on_neighbours(dag: Dag, data: Sequence[Array | None], target: Target) -> bool:
    """Whether the target multiplies faster because of which weights lie side by side."""
    arrays = dict(zip(dag.inputs, data, strict=True))
    layers = ((x, arrays.get(x.weights.tensor)) for x in products(dag) if x.weights.dtype is DType.INT8)
    is_possible = target.backend.wide_vectors and multiplies_only_words(target) and saturates_bytes(target)
    return is_possible and any(array is not None and stated_light(x, array, SIZES) for x, array in layers)


def _suits(product: Contraction) -> bool:
    """Products are taken in groups, which needs a sum of one length."""
    return product.is_ordinary and all(axis.size is None for axis in product.stage.reduce_axes)


def _is_slight(product: Contraction) -> bool:
    """Whether crossing would save two multipliers less than its corrections cost, for each row and each result."""
    return min(depth_of(product.stage), math.prod(axis.extent for axis in product.columns)) <= _SLIGHT


def multiplies_only_words(target: Target) -> bool:
    """Whether the narrowest integers of which the target has exact dot products are of 16 bits."""
    return min((x.factors[0].bits for x in intrinsics_of(target) if x.factors and not x.precision), default=0) == 16


def saturates_bytes(target: Target) -> bool:
    """Zen 1 and 2 have one vector multiplier, and `pmaddubsw` takes it twice as long as crossing does."""
    pairs = saturated_pairs(1)
    return target.cpu not in _ONE_MULTIPLIER and any(x.matches(pairs) for x in intrinsics_of(target))


def _retypings(target: Target | None) -> dict[str, _Form]:
    """One for each instruction, but for those that a deeper one of the same types and rank outdoes."""
    usable = [x for x in intrinsics_of(target) if x.pattern.rank and not x.by_warp]
    forms: dict[str, _Form] = {}
    for x in usable:
        deepest = max(y.depth for y in usable if (y.factors, y.pattern.rank) == (x.factors, x.pattern.rank))
        if x.factors and _is_worth_converting(x, x.factors[1], target) and (target is None or x.depth == deepest):
            name, form = _name(*x.factors, x.depth), partial(retyped, *x.factors, x.depth)
            forms |= {name: form, f"{name} by taps": partial(form, by_taps=True)}
    return forms


def _is_worth_converting(intrinsic: Intrinsic, weights: DType, target: Target | None) -> bool:
    """Unsigned weights are not: taking their offset out again costs a sum of the data in every run."""
    if weights.is_float:
        return intrinsic.precision is not None and (target is None or target.precision == intrinsic.precision)
    return weights.lowest < 0


def _name(data: DType, weights: DType, depth: int) -> str:
    """Such as "dot u8s8". The depth is named only if a lane's share is not one word."""
    types = "".join(_SHORT.get(dtype, dtype) for dtype in dict.fromkeys((data, weights)))
    return f"dot {types}" + ("" if depth * data.bytes == 4 else " pairs" if depth == 2 else f" by {depth}")


def _rewritten(dag: Dag, form: _Form) -> Dag:
    return with_products_rewritten(dag, lambda product: form(product) if _suits(product) else None)
