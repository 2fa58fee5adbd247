"""A real number as integers times known factors, plus a known offset; and the integer arithmetic that rounds one.

round(0.0031 * sum + 2.4)   ->   (upper word of (sum << 8) * 852_121_512) + 47_514 >> 14

Each integer carries its range, and how far it may be from the real number that it stands for.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.graph.integers.known import Known, NeedsFloats, joined, number
from tilewright.tensor import DType, Expr, te

WORD, LONG = DType.INT32, DType.INT64
MOST_ERROR = 0.25
"""In steps of a result, before it is rounded."""
_BYTE_FRACTION, _FRACTIONS = 20, (14, 13, 12)
"""Bits below the point. They do not follow the scales, so that a model that is calibrated again has the same code."""
USUAL_ROOM = 2 ** (30 - _FRACTIONS[0])
"""In steps. A result that may reach further is rounded from fewer bits, or in 64."""


@dataclass(frozen=True, eq=False)
class Whole:
    """An integer expression of at most 32 bits."""

    value: Expr
    low: int
    high: int
    slack: float = 0.0

    @property
    def reach(self) -> int:
        return max(self.high, -self.low, 1)

    @property
    def bits(self) -> int:
        """Beside the sign."""
        return max(self.high, -self.low - 1, 1).bit_length()

    @property
    def word(self) -> Expr:
        return self.value.astype(WORD)

    def shifted_up(self) -> Expr:
        return self.word << 31 - self.bits if self.bits < 31 else self.word


class Term(NamedTuple):
    whole: Whole
    factor: Known


@dataclass(frozen=True, eq=False)
class Linear:
    """The sum of the terms and the offset, held from `low` to `high`."""

    terms: tuple[Term, ...]
    offset: Known
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(whole: Whole, factor: Known | None = None, offset: Known | None = None) -> "Linear":
        return Linear((Term(whole, factor or number(1)),), offset or number(0))

    @property
    def is_clamped(self) -> bool:
        return self.low > -math.inf or self.high < math.inf

    @property
    def error(self) -> float:
        return sum(whole.slack * factor.peak for whole, factor in self.terms if whole.slack)

    @property
    def room(self) -> float:
        """What the terms can reach with every bit of their integers in use."""
        return sum(factor.peak * 2**whole.bits for whole, factor in self.terms)

    @property
    def span(self) -> tuple[float, float]:
        low = high = self.offset
        for whole, factor in self.terms:
            ends = factor * whole.low, factor * whole.high
            low, high = low + joined(np.minimum, *ends), high + joined(np.maximum, *ends)
        least, most = np.clip([low.numbers.min(), high.numbers.max()], self.low, self.high).tolist()
        return least, most

    def clamped(self, low: float, high: float) -> "Linear":
        return replace(self, low=min(max(self.low, low), high), high=min(max(self.high, low), high))

    def times(self, factor: Known) -> "Linear":
        if not np.isfinite(factor.numbers).all():
            raise NeedsFloats("one of its factors is infinite, as it is with a scale of zero")
        x = self if factor.scalar else self.settled()
        low, high = sorted(end * (factor.scalar or 1) for end in (x.low, x.high))
        return Linear(tuple(Term(whole, own * factor) for whole, own in x.terms), x.offset * factor, low, high)

    def plus(self, other: "Linear") -> "Linear":
        for a, b in ((self, other), (other, self)):
            if not b.terms and not b.is_clamped and (shift := b.offset.scalar) is not None and math.isfinite(shift):
                return Linear(a.terms, a.offset + shift, a.low + shift, a.high + shift)
        a, b, terms = self.settled(), other.settled(), dict[Expr, Term]()
        for whole, factor in (*a.terms, *b.terms):
            terms[whole.value] = Term(whole, factor + terms[whole.value].factor if whole.value in terms else factor)
        return Linear(tuple(term for term in terms.values() if term.factor.peak), a.offset + b.offset)

    def minus(self, other: "Linear") -> "Linear":
        return self.plus(other.times(number(-1)))

    def settled(self) -> "Linear":
        """With its limits applied to its integer."""
        if not self.is_clamped:
            return self
        if not self.terms:
            return Linear((), joined(np.clip, self.offset, self.low, self.high))
        x = replace(self, low=-math.inf, high=math.inf)
        least, most = x.span
        for limit, larger, cuts in ((self.low, True, self.low > least), (self.high, False, self.high < most)):
            x = extreme(x, Linear((), number(limit)), larger=larger) if cuts else x
        return x

    def single(self) -> "Linear":
        """With one term."""
        x = self.merged()
        return x if len(x.terms) == 1 else x.fixed()

    def merged(self) -> "Linear":
        """Settled, and with one term if all have the same factor but for its sign, which costs no accuracy."""
        x = self.settled()
        signs = [(factor / x.terms[0].factor).scalar for _, factor in x.terms]
        if len(signs) < 2 or any(sign not in (1, -1) for sign in signs) or sum(w.reach for w, _ in x.terms) >= 2**31:
            return x
        parts = [whole if sign == 1 else _negated(whole) for (whole, _), sign in zip(x.terms, signs, strict=True)]
        value = functools.reduce(operator.add, (part.word for part in parts))
        low, high = sum(part.low for part in parts), sum(part.high for part in parts)
        return Linear.of(Whole(value, low, high, sum(part.slack for part in parts)), x.terms[0].factor, x.offset)

    def fixed(self) -> "Linear":
        """As one integer of 30 bits, times one power of two."""
        x = self.settled()
        fraction = _finest([x])
        return Linear.of(accumulated(x, fraction), number(2.0**-fraction))

    def centred(self) -> Term:
        """With one term and no offset."""
        x = self.single()
        ((whole, factor),) = x.terms
        if not x.offset.peak:
            return Term(whole, factor)
        if not (shift := x.offset / factor).is_whole() or whole.reach + shift.peak >= 2**31:
            return x.fixed().terms[0]
        low, high = whole.low + round(shift.numbers.min()), whole.high + round(shift.numbers.max())
        return Term(Whole(whole.word + shift.stored(WORD), low, high, whole.slack), factor)


def _negated(whole: Whole) -> Whole:
    return Whole(-whole.word, -whole.high, -whole.low, whole.slack)


def _finest(values: Sequence[Linear]) -> int:
    """The most bits below the point with which all of these fit in 30."""
    most = max(x.room + x.offset.peak for x in values)
    if not math.isfinite(most):
        raise NeedsFloats("one of its constants is infinite or NaN")
    return 30 - math.frexp(most * (1 + 2**-20))[1]


def upper_word(a: Expr, b: Expr) -> Expr:
    """Of a product. It is one instruction on Arm, with Helium and on RISC-V."""
    return (a.astype(LONG) * b.astype(LONG) >> 32).astype(WORD)


def accumulated(x: Linear, fraction: int, *, plainly: bool = False) -> Whole:
    """`x * 2**fraction`, which must fit, without its limits. `plainly` rounds the factors, which suits bytes."""
    x = replace(x, low=-math.inf, high=math.inf).times(number(2.0**fraction))
    parts, offset, slack = list[Expr](), x.offset, x.error
    for whole, factor in x.terms:
        if plainly or factor.is_whole():
            parts.append(whole.word if factor.scalar == 1 else whole.word * factor.stored(WORD))
            slack += 0 if factor.is_whole() else whole.reach / 2
        else:
            parts.append(upper_word(whole.shifted_up(), (factor * 2.0 ** (whole.bits + 1)).stored(WORD)))
            offset, slack = offset + 0.5, slack + 0.75
    if offset.peak or not parts:
        parts.append(offset.stored(WORD))
        slack += 0 if offset.is_whole() else 0.5
    (low, high), own = x.span, slack - x.error
    return Whole(functools.reduce(operator.add, parts), math.floor(low - own), math.ceil(high + own), slack)


def aligned(a: Linear, b: Linear) -> tuple[Whole, Whole, Known, Known]:
    """Two integers, and the positive factor and the offset that both have."""
    a, b = a.merged(), b.merged()
    if exact := _in_steps_of(a, b):
        return exact
    if exact := _in_steps_of(b, a):
        return exact[1], exact[0], exact[2], exact[3]
    fraction = _finest([a, b])
    return accumulated(a, fraction), accumulated(b, fraction), number(2.0**-fraction), number(0)


def _in_steps_of(a: Linear, b: Linear) -> tuple[Whole, Whole, Known, Known] | None:
    if len(a.terms) != 1 or len(b.terms) > 1 or not (a.terms[0].factor.numbers > 0).all():
        return None
    ((whole, factor),) = a.terms
    # A select may be all that keeps any other index in range.
    if not all(getattr(x.at, "extent", None) == x.extent for x in (*factor.places, *a.offset.places)):
        return None
    steps, dtype = (b.offset - a.offset) / factor, whole.value.dtype
    if not b.terms and steps.is_whole() and steps.peak < 2**31:
        low, high = round(steps.numbers.min()), round(steps.numbers.max())
        if not dtype.lowest <= low <= high <= dtype.highest:
            whole, dtype = replace(whole, value=whole.word), WORD
        return whole, Whole(steps.stored(dtype), low, high), factor, a.offset
    if b.terms and not steps.peak and not (b.terms[0].factor - factor).peak:
        other = b.terms[0].whole
        if other.value.dtype is not dtype:
            whole, other = replace(whole, value=whole.word), replace(other, value=other.word)
        return whole, other, factor, a.offset
    return None


def extreme(a: Linear, b: Linear, *, larger: bool) -> Linear:
    x, y, factor, offset = aligned(a, b)
    value, pick = (te.maximum if larger else te.minimum)(x.value, y.value), max if larger else min
    return Linear.of(Whole(value, pick(x.low, y.low), pick(x.high, y.high), max(x.slack, y.slack)), factor, offset)


def chosen(condition: Expr, a: Linear, b: Linear) -> Linear:
    x, y, factor, offset = aligned(a, b)
    value = te.select(condition, x.value, y.value)
    return Linear.of(Whole(value, min(x.low, y.low), max(x.high, y.high), max(x.slack, y.slack)), factor, offset)


def product(a: Linear, b: Linear) -> Linear:
    (x, f), (y, g) = a.centred(), b.centred()
    ends = [p * q for p in (x.low, x.high) for q in (y.low, y.high)]
    slack = x.slack * y.reach + y.slack * x.reach + x.slack * y.slack
    if x.reach * y.reach < 2**31:
        return Linear.of(Whole(x.word * y.word, min(ends), max(ends), slack), f * g)
    unit = 2.0 ** (x.bits + y.bits - 30)
    low, high = math.floor(min(ends) / unit), math.floor(max(ends) / unit)
    return Linear.of(Whole(upper_word(x.shifted_up(), y.shifted_up()), low, high, slack / unit + 1), f * g * unit)


def quotient(a: Linear, b: Linear) -> Linear:
    (x, f), (y, g) = a.centred(), b.centred()
    least = y.low if y.low > 0 else -y.high
    if least <= 2 * y.slack or not g.numbers.all():
        raise NeedsFloats("it divides by a number that may be zero")
    shift = min(29 + least.bit_length(), 62) - x.bits
    top, bottom = x.word.astype(LONG) << max(shift, 0), y.word.astype(LONG) << max(-shift, 0)
    ends = [p * 2.0**shift / q for p in (x.low, x.high) for q in (y.low, y.high)]
    slack = 2.0**shift * (x.slack + x.reach * y.slack / least) / (least - y.slack) + 1
    whole = Whole((top / bottom).astype(WORD), math.floor(min(ends)), math.ceil(max(ends)), slack)
    return Linear.of(whole, f / g * 2.0**-shift)


def rounded(x: Linear, zero: int) -> Expr:
    """The nearest integer plus `zero`, in 32 bits. Ties go to even, wherever the factors are exact in binary."""
    x = x if math.isfinite(x.high - x.low) else x.clamped(*x.span)
    if not math.isfinite(x.high - x.low + x.room):
        raise NeedsFloats("it rounds a number that has no bounds")
    # The bias of a dead channel may be of any size, and beyond this it changes nothing.
    x = replace(x, offset=joined(np.clip, x.offset, x.low - x.room - 1, x.high + x.room + 1))
    reach = sum(whole.reach * factor.peak for whole, factor in x.terms) + x.offset.peak + abs(zero) + 2
    if not reach < 2**30:
        raise NeedsFloats("its scales are too far apart, or one of its constants is NaN")
    parts = [x.offset, *(factor for _, factor in x.terms)]
    exact = next((n for n in (0, *_FRACTIONS[:1]) if all((part * 2.0**n).is_whole() for part in parts)), None)
    options = [(_BYTE_FRACTION, True)] * all(whole.bits <= 8 for whole, _ in x.terms)
    options += [(n, False) for n in _FRACTIONS if x.room * 2**n < 2**30 * (1 - 2**-20)]
    fitting = [(n, plainly) for n, plainly in options if reach * 2**n < 2**31]
    halfway = replace(x, offset=x.offset + (zero + 0.5))
    if exact == 0:
        value, error = accumulated(replace(x, offset=x.offset + zero), 0).value, x.error
    elif exact:
        total = accumulated(x, exact).value if reach * 2**exact < 2**31 else _long_sum(x, exact)
        value, error = (total + (total >> exact & 1) + (2 ** (exact - 1) - 1) >> exact).astype(WORD) + zero, x.error
    elif fitting:
        fraction, plainly = fitting[0]
        whole = accumulated(halfway, fraction, plainly=plainly)
        value, error = whole.value >> fraction, whole.slack / 2**fraction
    else:
        fraction = min(31 - math.frexp(max(part.peak for part in parts[1:]) * 1.001)[1], 62 - math.frexp(reach)[1])
        value = (_long_sum(halfway, fraction) >> fraction).astype(WORD)
        error = x.error + (1 + sum(whole.reach for whole, _ in x.terms)) / 2 ** (fraction + 1)
    if error > MOST_ERROR:
        raise NeedsFloats(f"32-bit integers could be {error:.2g} steps from its result")
    return te.clip(value, round(x.low) + zero, round(x.high) + zero)


def _long_sum(x: Linear, fraction: int) -> Expr:
    total = (x.offset * 2.0**fraction).stored(LONG)
    for whole, factor in x.terms:
        scaled = factor * 2.0**fraction
        total = whole.word.astype(LONG) * scaled.stored(WORD if scaled.peak < 2**31 - 1 else LONG).astype(LONG) + total
    return total
