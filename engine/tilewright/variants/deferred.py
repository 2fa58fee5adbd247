"""A softmax that weighs the terms of a product, as attention's does, divides after that product.

    out[i, d] += (power[i, r] * inverse[i]) * v[r, d]   ->   out[i, d] = (sum of power[i, r] * v[r, d]) * inverse[i]

Nothing else sees the powers, so they are cheaper too. Their exponents are at most 0, they may all share a factor, and
a NaN reaches the result through its own power, whatever the maximum makes of it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tilewright.graph.operators import reduce, total
from tilewright.graph.operators.elementwise import elementwise
from tilewright.targets import Target
from tilewright.tensor import Axis, Const, Dag, DType, Expr, Load, Op, Opcode, Reduce, Tensor, axes_in, te
from tilewright.tensor.contraction import Contraction, products, with_products_rewritten
from tilewright.tensor.expr import rewrite, substitute

_LN2 = math.log(2)
_EXP = (0.008290313, 0.041897938, 0.16667636, 0.4999915, 0.9999997, 1.0)
"""exp(x) within ±ln(2) / 2, the highest term first: the least relative error, 1e-7, that leaves exp(0) exact."""
_FRACTION_BITS, _BIAS = 23, 127


class _Softmax(NamedTuple):
    """The product's `operand` is a softmax of the scores' last axis. It reads this power, and this inverse."""

    operand: Load
    scores: Tensor
    power: Load
    inverse: Load


def deferred_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    if (target is not None and not target.backend.wide_vectors) or not any(map(_softmax_in, products(dag))):
        return {}
    return {"deferred": partial(with_products_rewritten, dag, _deferred)}


def _softmax_in(product: Contraction) -> _Softmax | None:
    if product.stage.dtype is not DType.FLOAT32 or any(symbol.is_often_least for symbol in product.stage.symbols):
        return None  # A decoder has one row in most calls, and waits for its cache.
    for operand in (product.data, product.weights):
        stage, value = _through_copies(operand)
        match value, _scores_of(stage):
            case Op(args=(Load() as power, Load() as inverse)), Tensor(dtypes=(DType.FLOAT32,)) as scores:
                if axes_in(inverse).isdisjoint(product.stage.reduce_axes):
                    return _Softmax(operand, scores, power, inverse)
    return None


def _through_copies(load: Load) -> tuple[Tensor, Expr]:
    """The stage that computes the element, and its formula there."""
    stage, value = load.tensor, load.tensor.body
    if not isinstance(value, Expr):
        return stage, load
    (value,) = substitute([value], dict(zip(stage.axes, load.indices, strict=True)))
    return _through_copies(value) if isinstance(value, Load) else (stage, value)


def _scores_of(stage: Tensor) -> Tensor | None:
    """If it ends a softmax along the last axis, what that is of."""
    match stage.body:
        case Op(Opcode.MUL, (Load(powers), Load(inverse))):
            match powers.body, inverse.body:
                case (
                    Op(Opcode.EXP, (Op(Opcode.SUB, (Load(scores), Load(largest))),)),
                    Op(Opcode.DIV, (Const(1), Load(sums))),
                ) if _folds(largest, Opcode.MAX, scores) and _folds(sums, Opcode.ADD, powers):
                    return scores if all(map(_keeps_to_its_row, (largest, powers, sums, inverse, stage))) else None
    return None


def _folds(stage: Tensor, code: Opcode, source: Tensor) -> bool:
    match stage.body:
        case Reduce(axes=(axis,), values=(Load(tensor),), code=own) if own is code and tensor is source:
            return source.shape == (*stage.shape[:-1], axis.length) and stage.shape[-1:] == (1,)
    return False


def _keeps_to_its_row(stage: Tensor) -> bool:
    """Whether it reads only at its own indices, with its reducing axis for the last if it has one."""
    own = (*stage.axes[:-1], *(stage.reduce_axes or stage.axes[-1:]))
    return all(
        load.tensor.shape[:-1] == stage.shape[:-1]
        and all(x is axis or length == 1 for x, axis, length in zip(load.indices, own, load.tensor.shape, strict=True))
        for load in stage.loads()
    )


def _deferred(product: Contraction) -> Tensor | None:
    if (softmax := _softmax_in(product)) is None:
        return None
    stage, scores = product.stage, softmax.scores
    halvings = scores.bounds[-1].bit_length()  # The powers add up to less than 1, so the product cannot overflow.
    largest = reduce(scores, [-1], _largest, name="max")
    powers = elementwise(lambda x, top: _scaled_exp(x - top, halvings), scores, largest, name="exp")
    least = 0.5**halvings  # Only a sum of nothing is less.
    inverses = elementwise(lambda x: 1 / te.maximum(x, least), total(powers, [-1]), name="inverse")
    power = powers[softmax.power.indices]
    sums = stage.with_expressions(rewrite(stage.expressions(), lambda x: power if x is softmax.operand else x))

    def element(*index: Axis) -> Expr:
        row = substitute(softmax.inverse.indices, dict(zip(stage.axes, index, strict=True)))
        return sums[index] * inverses[row]

    return te.compute(stage.shape, element)


def _largest(score: Expr, over: Sequence[Axis]) -> Reduce:
    """One instruction on x86, where a maximum that keeps a NaN takes three."""
    return te.reduce([score], over, [-math.inf], lambda a, b: [te.select(a[0] > b[0], a[0], b[0])])


def _scaled_exp(x: Expr, halvings: int) -> Expr:
    """exp(x) / 2**halvings for x <= 0, and zero where that is no normal number."""
    bias = _BIAS - halvings
    x = te.maximum(x, -bias * _LN2)
    rounder = 1.5 * 2.0**_FRACTION_BITS + bias
    rounded = x * (1 / _LN2) + rounder
    rest = (rounded - rounder) * -_LN2 + x
    power = rest * _EXP[0] + _EXP[1]
    for coefficient in _EXP[2:]:
        power = power * rest + coefficient
    return power * (rounded.bitcast(DType.INT32) << _FRACTION_BITS).bitcast(x.dtype)
