"""One node's stages on integers.

A map of floats is never computed: it stays an expression, until a reduction or an integer takes its value.
A reduction of floats becomes one of integers, and such an expression of that.
"""

import math
from dataclasses import replace

import numpy as np

from tilewright.graph.integers.expressions import Rewriting, has_floats, lone_byte
from tilewright.graph.integers.known import Known, NeedsFloats, Sharing, joined, known_along, number, summed
from tilewright.graph.integers.linear import LONG, WORD, Linear, Whole
from tilewright.graph.integers.ranges import Ranges
from tilewright.tensor import (
    COMPARISONS,
    Array,
    Axis,
    Const,
    Dag,
    DType,
    Expr,
    Load,
    Op,
    Opcode,
    Partial,
    Reduce,
    Tensor,
    depth_of,
    is_constant,
    redirected,
    rewrite,
    substitute,
    te,
    walk,
)

_MOST_SLACK = 2.0**-12
"""Of a sum's range. With more, no result that is made of it could be near enough."""
_STEP_COUNTS = (127, 128, *range(255, 128, -1), *range(126, 0, -1))
"""The whole numbers for which the largest of some weights may stand, the usual ones first."""


class Stages:
    def __init__(self, ranges: Ranges, *, may_round: bool) -> None:
        self.ranges, self.shared = ranges, Sharing()
        self.rewriting = Rewriting(ranges, self.shared, may_round=may_round)
        self._stored: dict[Tensor, Tensor] = {}
        self._inlined: dict[Load, Expr] = {}

    def converted(self, stage: Tensor) -> Tensor:
        """The stage reads what its producers have become."""
        if is_constant(stage) or not (stage.dtype.is_float or has_floats(stage.expressions())):
            return stage
        match stage.body:
            case Expr() as value if stage.dtype.is_float:
                return stage
            case Expr() as value:
                return replace(stage, body=self.rewriting.integral(self._inline(value, stage)))
            case Reduce(values=(value,)) if not stage.dtype.is_float:
                return stage.with_expressions([self.rewriting.integral(self._inline(value, stage))])
            case Reduce(code=Opcode.ADD) as body:
                return self._sum(stage, body)
            case Reduce() as body:
                return self._pick(stage, body)
        raise NeedsFloats("it scans or scatters floats")

    def _inline(self, value: Expr, reader: Tensor) -> Expr:
        """With no load of floats left, but for constants. What the reader would work out again and again is stored."""

        def expanded(node: Expr) -> Expr:
            if not (isinstance(node, Load) and node.dtype.is_float) or is_constant(node.tensor):
                return node
            if node not in self._inlined:
                source = node.tensor
                if not isinstance(source.body, Expr):
                    raise NeedsFloats("it reads a float")
                if source.size < reader.size and lone_byte(self._inline(source.body, source)) is None:
                    self._store(source)
                source = self._stored.get(source, source)
                (body,) = substitute(source.expressions(), dict(zip(source.axes, node.indices, strict=True)))
                self._inlined[node] = self._inline(body, source)
            return self._inlined[node]

        return self.shared(rewrite([self.shared(value)], expanded)[0])

    def _store(self, stage: Tensor, *, ends: bool = False) -> None:
        if stage not in self._stored:
            x = self.linear_of(stage, ends=ends)
            if x.terms:
                self._stored[stage] = as_real(stage, self.integers_of(stage, x.terms[0].whole), x)

    def linear_of(self, stage: Tensor, *, ends: bool = False) -> Linear:
        """Of a map, with at most one term. With `ends`, an infinite padding becomes the end of the integers' type."""
        assert isinstance(stage.body, Expr)
        value = self._inline(stage.body, stage)
        match value:
            case Op(Opcode.SELECT, (test, inner, Const(fill))) if ends and math.isinf(fill):
                x = self.rewriting.real(inner).single()
                x = x if (x.terms[0].factor.numbers > 0).all() else x.fixed()
                ((whole, factor),) = x.terms
                end = whole.low if fill < 0 else whole.high
                padded = te.select(self.rewriting.integral(test), whole.value, end)
                return Linear.of(replace(whole, value=padded), factor, x.offset)
        x = self.rewriting.real(value).settled()
        return x.single() if x.terms else x

    def integers_of(self, stage: Tensor, whole: Whole) -> Tensor:
        """The tensor of an expression over the stage's axes."""
        value = whole.value
        if isinstance(value, Load) and value.tensor.shape == stage.shape and len(value.tensor.dtypes) == 1:
            places = zip(value.indices, stage.axes, strict=True)
            if all(index is axis or axis.extent == 1 for index, axis in places):
                return value.tensor
        made = replace(stage, dtypes=(value.dtype,), body=value)
        self.ranges.stated[made] = whole
        return made

    def _term_of(self, stage: Tensor, value: Expr, *, ends: bool = False) -> Linear:
        """The maps that a reduction reads keep their stages, since the rules look for a padding there."""
        for load in stage.loads():
            if load.dtype.is_float and isinstance(load.tensor.body, Expr) and not is_constant(load.tensor):
                self._store(load.tensor, ends=ends)
        self._inlined.clear()
        return self.rewriting.real(self._inline(value, stage)).settled()

    def _sum(self, stage: Tensor, body: Reduce) -> Tensor:
        x, over = self._term_of(stage, body.values[0]).single(), set(body.axes)
        if any(axis.size is not None for axis in over):
            x = Linear((x.centred(),), number(0))
        ((whole, factor),), count = x.terms, depth_of(stage)
        low, high, slack, value = min(whole.low, 0) * count, max(whole.high, 0) * count, whole.slack * count, None
        if over.isdisjoint(factor.axes):
            dtype = WORD if max(high, -low) < 2**31 else LONG
            value = whole.value.astype(dtype)
        else:
            factor, weights, rest = _as_integers(factor, stage.axes, body.axes)
            worst = summed(joined(np.abs, weights), stage.axes, body.axes).peak
            # The types' own bound keeps layers of one shape alike, but can cost a sum its 32 bits.
            loose = count * 2.0 ** math.ceil(math.log2(max(weights.peak, 128)))
            high = int(whole.reach * (loose if whole.reach * loose < 2**26 else worst))
            low, slack = -high, whole.slack * worst + summed(rest, stage.axes, body.axes).peak * whole.reach
            if slack > _MOST_SLACK * high:
                raise NeedsFloats("its weights or its inputs are not quantised")
            dtype, narrow = WORD if high < 2**31 else LONG, DType.INT8 if _fits_byte(weights) else DType.INT16
            value = whole.value.astype(dtype) * weights.stored(narrow).astype(dtype)
        sums = replace(stage, dtypes=(dtype,), body=te.sum(value, body.axes))
        self.ranges.stated[sums] = Whole(value, low, high, slack)
        return as_real(stage, sums, Linear.of(whole, factor, summed(x.offset, stage.axes, body.axes)))

    def _pick(self, stage: Tensor, body: Reduce) -> Tensor:
        """An extreme, and perhaps its position. Integers with a positive factor lie in the same order."""
        uses = (node for node in walk(body.combine) if isinstance(node, Op) and has_floats(node.args[-1:]))
        orders = (*COMPARISONS, Opcode.MAX, Opcode.MIN, Opcode.SELECT, Opcode.AND, Opcode.OR)
        if any(node.code not in orders for node in uses) or has_floats(body.values[1:]):
            raise NeedsFloats("it reduces floats by more than adding or comparing them")
        x = self._term_of(stage, body.values[0], ends=True).single()
        if not (x.terms[0].factor.numbers > 0).all() or (x.terms[0].factor.axes | x.offset.axes) & {*body.axes}:
            x = x.fixed()
        whole, dtype = x.terms[0].whole, x.terms[0].whole.value.dtype
        if body.values[1:] and whole.slack > 2.0**-22 * whole.reach:
            raise NeedsFloats("it compares floats that were not quantised")

        def retyped(node: Expr) -> Expr:
            return replace(node, dtype=dtype) if isinstance(node, Op | Partial) and node.dtype.is_float else node

        start = te.const(dtype.lowest if body.identity[0].value < 0 else dtype.highest, dtype)
        values, combine = (whole.value, *body.values[1:]), rewrite(body.combine, retyped)
        fold = Reduce(body.axes, values, (start, *body.identity[1:]), combine)
        picked = replace(stage, dtypes=(dtype, *stage.dtypes[1:]), body=fold)
        if body.values[1:]:
            return picked
        self.ranges.stated[picked] = whole
        return as_real(stage, picked, x)


def as_real(stage: Tensor, integers: Tensor, x: Linear) -> Tensor:
    """The map that the stage is, given the tensor of the one integer in its value."""
    value = integers[stage.axes].astype(DType.FLOAT64) * x.terms[0].factor.stored(DType.FLOAT64)
    return replace(stage, body=(value + x.offset.stored(DType.FLOAT64)).astype(stage.dtype))


def _fits_byte(weights: Known) -> bool:
    return bool(weights.numbers.min() >= -128 and weights.numbers.max() <= 127)


def _as_integers(weights: Known, axes: tuple[Axis, ...], over: tuple[Axis, ...]) -> tuple[Known, Known, Known]:
    """A scale for each sum, the whole numbers that the weights are multiples of it by, and how far they are not.

    Weights that were dequantised get their integers back. Any others are rounded to 16 bits.
    """
    numbers = weights.along((*axes, *over))
    outer = numbers.shape[: len(axes)]
    rows = numbers.reshape(math.prod(outer), -1)
    shared = _scales(rows.reshape(1, -1))
    scales = np.broadcast_to(shared, len(rows)) if np.isfinite(shared).all() else _scales(rows)
    is_exact = np.isfinite(scales)
    scales = np.where(is_exact, scales, np.abs(rows).max(axis=1) / 32767)
    steps = rows / np.where(scales > 0, scales, 1)[:, None]
    rest = np.where(is_exact[:, None], 0, np.abs(steps - np.rint(steps)))
    whole, lost = (known_along(x.reshape(numbers.shape), (*axes, *over)) for x in (np.rint(steps), rest))
    return known_along(scales.reshape(outer), axes), whole, lost


def _scales(rows: Array) -> Array:
    """For each row, that of which it holds multiples within 8 bits, but for float32's rounding; or else NaN."""
    peaks = np.abs(rows).max(axis=1)
    scales = np.where(peaks > 0, np.nan, 0)
    for count in _STEP_COUNTS:
        (rest,) = np.nonzero(np.isnan(scales))
        for columns in (slice(64), slice(None)):
            steps = rows[rest, columns] * (count / peaks[rest, None])
            rest = rest[np.abs(steps - np.rint(steps)).max(axis=1) <= count * 2.0**-22]
        scales[rest] = peaks[rest] / count
        if not np.isnan(scales).any():
            break
    return scales


def with_softmax_bounded(dag: Dag) -> Dag:
    """States what no ranges show: `x - max(x)` is never positive, and the sum of its exponentials is at least 1."""
    new: dict[Tensor, Tensor] = {}
    peaked: dict[Tensor, Tensor] = {}
    split: dict[Tensor, Tensor] = {}  # The sum that `log_total` keeps in two parts, in one.
    for stage in dag.stages:
        made = redirected(stage, new)
        match stage.body, made.body:
            case Op(Opcode.EXP, (Op(Opcode.SUB, (Load(x), Load(top))),)), Op(args=(gap,)) if _folds(top, x, Opcode.MAX):
                made, peaked[stage] = replace(made, body=te.exp(te.minimum(gap, 0))), top
            case Reduce(values=(Load(x),)), _ if x in peaked and _folds(stage, x, Opcode.ADD):
                if stage.shape == peaked[x].shape:
                    made = replace(made, body=te.maximum(made[made.axes], 1))
            case Reduce(over, (_, _)), _ if (power := made.loads()[0]).tensor in map(new.get, peaked):
                split[stage] = replace(made, dtypes=made.dtypes[:1], body=te.sum(power, over))
            case Expr(), _ if stage.loads() and (sums := split.get(stage.loads()[0].tensor)):
                made = replace(made, body=te.log(te.maximum(sums[made.axes], 1)))
        new[stage] = made
    return Dag(dag.inputs, tuple(new[tensor] for tensor in dag.outputs))


def _folds(stage: Tensor, source: Tensor, code: Opcode) -> bool:
    """Whether the stage reduces whole dimensions of the source, and keeps them with one element."""
    match stage.body:
        case Reduce(over, (Load(tensor, indices),)) as body if tensor is source and stage.rank == source.rank:
            own = zip(indices, stage.axes, source.shape, strict=True)
            return body.code is code and all(
                i is axis or any(i is r and r.length == n for r in over) for i, axis, n in own
            )
    return False
