"""Reductions over some of a tensor's dimensions, and the normalisations made of them."""

import operator
from collections.abc import Callable, Sequence
from math import prod

from tilewright.graph.operators.elementwise import elementwise, log1p, widened
from tilewright.graph.operators.gather import Combine
from tilewright.graph.operators.indexing import dimension, put
from tilewright.tensor import INDEX, Axis, DType, Expr, Operand, Reduce, Tensor, greatest_of, room_for, te

Fold = Callable[[Expr, Sequence[Axis]], Reduce]

_LONGEST_RUNNING_SUM = 1024


def reduce(x: Tensor, axes: Sequence[int], fold: Fold, *, keep: bool = True, name: str = "reduce") -> Tensor:
    """`fold(element, reduction axes)`, such as `te.sum`. With `keep`, reduced dimensions stay, with size 1."""
    over = {d: te.axis(x.shape[d], f"r{d}") for d in sorted({dimension(axis, x.rank) for axis in axes})}
    kept = [d for d in range(x.rank) if keep or d not in over]

    def value(*i: Expr) -> Reduce:
        return fold(x[[over[d] if d in over else i[kept.index(d)] for d in range(x.rank)]], list(over.values()))

    return te.compute([1 if d in over else x.shape[d] for d in kept], value, name)


def total(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    """The sum, in at least 32 bits."""
    return reduce(x, axes, lambda value, over: te.sum(widened(value), over), keep=keep, name="sum")


def mean(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    """The mean, in at least 32 bits. That of nothing is 0, as in ONNX Runtime."""
    count = prod(x.shape[d] for d in {dimension(axis, x.rank) for axis in axes})
    return elementwise(lambda value: value / greatest_of(count, 1), total(x, axes, keep=keep), name="mean")


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the data less the mean, and the variance."""
    average = mean(x, axes)
    centred = elementwise(lambda value, centre: value - centre, x, average, name="centre")
    return average, centred, mean(elementwise(lambda value: value * value, centred, name="square"), axes)


def log_total(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    """The logarithm of the sum. Terms that are 1 are counted apart, so that tiny ones beside them are not lost."""

    def fold(value: Expr, over: Sequence[Axis]) -> Reduce:
        parts = [te.select(value.equal(1), 0, widened(value)), value.equal(1).astype(widened(value).dtype)]
        return te.reduce(parts, over, [0, 0], lambda a, b: [a[0] + b[0], a[1] + b[1]])

    sums = reduce(x, axes, fold, keep=keep, name="sum")

    def logarithm(*i: Expr) -> Expr:
        rest, ones = sums.load(i, 0), sums.load(i, 1)
        return te.select(ones > 0, log1p(rest + (ones - 1)), te.log(rest))

    return te.compute(sums.shape, logarithm, "log")


def softmax(x: Tensor, axes: Sequence[int], *, log: bool = False) -> Tensor:
    largest = reduce(x, axes, te.max, name="max")
    powers = elementwise(lambda value, top: te.exp(value - top), x, largest, name="exp")
    if log:
        logs = log_total(powers, axes)
        return elementwise(lambda v, top, s: v - top - s, x, largest, logs, dtype=x.dtype, name="log_softmax")
    inverse = elementwise(lambda s: 1 / s, total(powers, axes), name="inverse")
    return elementwise(lambda power, s: power * s, powers, inverse, dtype=x.dtype, name="softmax")


def beats(a: Expr, b: Expr, a_wins_ties: Expr, *, largest: bool) -> Expr:
    """A total order for picking extremes, in which NaN beats every number."""
    better, same = a > b if largest else a < b, a.equal(b)
    if a.dtype.is_float:
        better |= a.not_equal(a) & b.equal(b)
        same |= a.not_equal(a) & b.not_equal(b)
    return better | (same & a_wins_ties)


def extreme(value: Expr, position: Expr, axes: Sequence[Axis], *, largest: bool = True, last: bool = False) -> Reduce:
    """The largest or smallest value (field 0) and its first or last position (field 1)."""

    def combine(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        wins = beats(a[0], b[0], a[1] > b[1] if last else a[1] < b[1], largest=largest)
        return [te.select(wins, a[0], b[0]), te.select(wins, a[1], b[1])]

    start = [value.dtype.lowest if largest else value.dtype.highest, -1 if last else INDEX.highest]
    return te.reduce([value, position], axes, start, combine)


def arg_extreme(
    x: Tensor, axis: int, dtype: DType, *, largest: bool = True, last: bool = False, keep: bool = True
) -> Tensor:
    """Where along an axis the largest or smallest value lies."""
    best = reduce(x, [axis], lambda v, r: extreme(v, r[0], r, largest=largest, last=last), keep=keep, name="best")
    return te.compute(best.shape, lambda *i: best.load(i, 1).astype(dtype), "position")


def cumulative(
    x: Tensor, axis: int, combine: Combine, identity: Operand, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """The running fold along an axis."""
    axis = dimension(axis, x.rank)
    steps, rest = x.shape[axis], put(x.shape, axis)
    wide = widened(te.const(0, x.dtype)).dtype
    drifts = combine is operator.add and wide is DType.FLOAT32 and room_for(steps) > _LONGEST_RUNNING_SUM

    def turned(step: Expr) -> Expr:
        return steps - 1 - step if reverse else step

    def advance(step: Axis, states: Sequence[Tensor]) -> list[Tensor]:
        def term(i: Sequence[Expr]) -> Expr:
            value = widened(x[*i[:axis], turned(step), *i[axis:]])
            return value + states[1][i] if drifts else value

        def lost(*i: Expr) -> Expr:
            """What the sum has rounded away, which the next step adds again (Kahan's summation)."""
            return te.select(abs(after[i]) < wide.highest, term(i) - (after[i] - states[0][i]), 0)

        after = te.compute(rest, lambda *i: combine(states[0][i], term(i)))
        return [after, te.compute(rest, lost, "lost")] if drifts else [after]

    start = te.compute(rest, lambda *_: te.const(0, wide) + identity, "start")
    rows = te.scan(steps, [start] * (1 + drifts), advance)

    def value(*i: Expr) -> Expr:
        step, others = turned(i[axis]), put(i, axis)
        result = te.select(step < 1, identity, rows[step - 1, *others]) if exclusive else rows[step, *others]
        return result.astype(x.dtype)

    return te.compute(x.shape, value, "cumulative")
