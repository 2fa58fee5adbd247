"""Functions of one real number, as tables: of every value where there are few, and otherwise of short lines."""

import math
from collections.abc import Callable

import numpy as np

from tilewright.graph.integers.known import NeedsFloats, Table, number
from tilewright.graph.integers.linear import MOST_ERROR, WORD, Linear, Whole, accumulated, product, upper_word
from tilewright.tensor import Array, Expr, te

Function = Callable[[Array], Array]
Limits = tuple[float, float]

_MOST_LISTED = 512
_BITS = 26
"""Of an entry, so that the sum of a short row fits in a word."""
_SEGMENTS = (64, 256, 512, 1024, 2048, 4096)
_SAMPLES = 2**17 + 1


def curve(function: Function, x: Linear, limits: Limits | None) -> Linear:
    """With `limits`, the result is in steps, and the caller will hold it within them."""
    one = x.single()
    ((whole, factor),) = one.terms
    if whole.slack or factor.places or one.offset.places or whole.high - whole.low >= _MOST_LISTED:
        return _in_segments(function, x, limits)
    values = function(np.arange(whole.low, whole.high + 1) * factor.numbers + one.offset.numbers)
    return _listed(np.clip(values, *limits) if limits else values, whole.word - whole.low)


def exponential(x: Linear, limits: Limits | None) -> Linear:
    """Of 16 bits, it is the product of a table for each byte."""
    one = x.single()
    ((whole, factor),) = one.terms
    step, count = factor.scalar, whole.high - whole.low + 1
    if not step or whole.slack or one.offset.places or not _MOST_LISTED < count <= 2**17 or one.span[1] > 1:
        return curve(np.exp, x, limits)
    gap, top = whole.high - whole.word if step > 0 else whole.word - whole.low, one.span[1]
    coarse = _listed(np.exp(top - abs(step) * np.arange(0, count, 256)), gap >> 8, 31)
    return product(coarse, _listed(np.exp(-abs(step) * np.arange(256)), gap & 255, 31))


def _entries(values: Array, bits: int = _BITS) -> tuple[Table, float]:
    """And what a unit of them is worth."""
    if not np.isfinite(values).all():
        raise NeedsFloats("its function is infinite or undefined for some inputs")
    unit = 2.0 ** (math.frexp(np.abs(values).max() * (1 + 2**-20))[1] - bits)
    return Table.of(np.rint(values / unit).astype(np.int32)), unit


def _listed(values: Array, index: Expr, bits: int = _BITS) -> Linear:
    table, unit = _entries(values, bits)
    low, high = min(int(table.data.min()), 0), int(table.data.max())
    return Linear.of(Whole(table[te.checked(index, values.size)], low, high, 0.5), number(unit))


def _in_segments(function: Function, x: Linear, limits: Limits | None) -> Linear:
    def shown(values: Array) -> Array:
        return np.clip(values, *limits) if limits else values

    points = np.linspace(*x.span, _SAMPLES)
    for _ in range(2):  # Where it is flat, it needs no table.
        wanted = shown(function(points))
        _entries(wanted)
        aim = MOST_ERROR / 4 if limits else np.abs(wanted).max() * 2**-19
        first, last = (int(np.argmax(np.abs(own - own[0]) > aim / 4)) for own in (wanted, wanted[::-1]))
        points = np.linspace(points[max(first - 1, 0)], points[-max(last, 1)], _SAMPLES)
    wanted = shown(function(points))
    for count in _SEGMENTS:
        knots = points[:: _SAMPLES // count]
        ends = function(knots)
        if (error := np.abs(shown(np.interp(points, knots, ends)) - wanted).max()) <= aim:
            break
    if not points[-1] > points[0]:
        return Linear((), number(wanted[0]))
    table, unit = _entries(ends)
    place = x.plus(Linear((), number(-points[0]))).times(number(count / (points[-1] - points[0])))
    fraction = min(29 - math.frexp(place.room + place.offset.peak)[1], 16)
    if fraction < 1:
        raise NeedsFloats("the argument of its function has too wide a range")
    fine = accumulated(place, fraction)
    at = te.clip(fine.value, 0, (count << fraction) - 1)
    segment = te.checked(at >> fraction, count)
    start, within = table[segment], (at & (1 << fraction) - 1) << 31 - fraction
    value = start + upper_word(table[segment + 1] - start << 1, within)
    rise = float(np.abs(np.diff(table.data)).max())
    slack = (error + aim / 2) / unit + rise * (fine.slack + 1) / 2**fraction + 2
    return Linear.of(Whole(value.astype(WORD), int(table.data.min()), int(table.data.max()), slack), number(unit))
