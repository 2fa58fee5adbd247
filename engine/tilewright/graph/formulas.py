"""Arithmetic on sizes that no polynomial states, such as that in floats. It is tried at every size in range.

int(floor(float(n) * 0.5))   ->   n // 2
int(sqrt(float(n)))          ->   no size of that form, so a kernel computes it, within the bounds that it reaches
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.tensor import (
    INDEX,
    Array,
    Const,
    Expr,
    Op,
    Opcode,
    Size,
    SizeOf,
    Symbol,
    bounds_of,
    greatest_of,
    least_of,
    symbols_in,
    walk,
    whole,
)
from tilewright.tensor.numpy_operations import OPERATIONS
from tilewright.tensor.sizes import size_over

MOST_TRIED = 1 << 24
_MOST_SAMPLED = 1 << 20


def tabulated(formula: Expr, leaf: Callable[[Expr], Array]) -> Array:
    """Its values, given those of each size or axis in it."""
    values: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for node in walk([formula]):
            match node:
                case Const(value):
                    result: Any = value
                case Op(Opcode.CAST, (source,)):
                    result = values[source]
                case Op(code, args):
                    result = OPERATIONS.get(code, np.where)(*(values[x] for x in args))
                case _:
                    result = leaf(node)
            values[node] = np.asarray(result).astype(node.dtype.numpy, copy=False)
    return values[formula]


def form_of(formula: Expr) -> object:
    """Equal for formulas that are written alike."""
    places = {node: place for place, node in enumerate(walk([formula]))}
    return tuple((x.code, x.dtype, *map(places.get, x.args)) if isinstance(x, Op) else repr(x) for x in places)


def as_size(formula: Expr) -> int | None:
    """The size that equals it over the whole range, if one is found."""
    sizes = _sizes_in(formula)
    symbols = symbols_in(sizes)
    if not sizes:
        return _through(tabulated(formula, np.asarray).reshape(1), 0)
    for base in dict.fromkeys([_primitive(sizes[0]), *map(Size.of, symbols * (len(symbols) == 1))]):
        least, most = bounds_of(base)
        if most - least < MOST_TRIED and (given := _in_terms_of(base, sizes, np.arange(least, most + 1))):
            size = _through(_over(formula, given), base - least)
            if size is not None:
                return size
    return None


@functools.lru_cache(maxsize=1 << 10)
def simplest(size: int) -> int:
    """In its usual form, if it is a staircase in one symbol: `n + -n % 4` is `4 * ((n + 3) // 4)`."""
    if not isinstance(size, Size) or len(size.symbols) > 1 or len(size.terms) - (() in size.terms) < 2:
        return size
    (symbol,) = size.symbols
    if symbol.most - symbol.least >= _MOST_SAMPLED:
        return size
    values = size_over(size, {symbol: np.arange(symbol.least, symbol.most + 1)})
    first, step = int(values[0]), max(int(np.gcd.reduce(values - values[0])), 1)
    if (line := line_through((values - first) // step)) is None:
        return size
    slope, start = line
    return first + step * (((Size.of(symbol) - symbol.least) * slope.numerator + start) // slope.denominator)


def extremes(formula: Expr) -> tuple[int, int, int]:
    """The least, the greatest and the typical value of an integer. Of very many sizes, only some are tried."""
    sizes = _sizes_in(formula)
    symbols = symbols_in(sizes)
    each = max(int(_MOST_SAMPLED ** (1 / len(symbols))), 2)
    tried = [np.unique(np.linspace(x.least, x.most, min(each, x.most - x.least + 1)).round()) for x in symbols]

    def at(values: Mapping[Symbol, Any]) -> Array:
        return _over(formula, {size: size_over(size, values) for size in sizes})

    values = at(dict(zip(symbols, np.ix_(*(x.astype(np.int64) for x in tried)), strict=True)))
    values = values[(values > INDEX.lowest) & (values < INDEX.highest)]  # the rest come of dividing by zero
    least, most = (int(values.min()), int(values.max())) if values.size else (0, 1)
    margin = any(x.most - x.least >= each for x in symbols) * ((most - least) // 64 + 1)
    least, most = max(least - margin, min(least, 0)), most + margin
    return least, most, min(max(int(at({x: np.int64(x.typical) for x in symbols})), least), most)


def line_through(values: Array) -> tuple[Fraction, int] | None:
    """The simplest slope p/q, and a start, with which `values[i]` is `(i * p + start) // q` in 32 bits."""
    steps, run, rise = np.arange(len(values)), max(len(values) - 1, 1), int(values[-1] - values[0])
    low, high = Fraction(rise - 1, run), Fraction(rise + 1, run)
    while low < high:
        slope = _simplest_between(low, high)
        rests = values * slope.denominator - steps * slope.numerator
        top, bottom = int(rests.argmax()), int(rests.argmin())
        if rests[top] - rests[bottom] < slope.denominator:
            fits = abs(slope.numerator) * len(values) + abs(int(rests[top])) < INDEX.highest
            return (slope, int(rests[top])) if fits else None
        limit = Fraction(int(values[top] - values[bottom]) - 1, top - bottom)
        low, high = (limit, high) if top > bottom else (low, limit)
    return None


def _simplest_between(low: Fraction, high: Fraction) -> Fraction:
    """Both ends are excluded."""
    floor = math.floor(low)
    if floor + 1 < high:
        return Fraction(floor + 1)
    if low == floor:
        return floor + Fraction(1, math.floor(1 / (high - floor)) + 1)
    return floor + 1 / _simplest_between(1 / (high - floor), 1 / (low - floor))


def _sizes_in(formula: Expr) -> list[Size]:
    return [node.size for node in walk([formula]) if isinstance(node, SizeOf)]


def _over(formula: Expr, values: Mapping[Size, Array]) -> Array:
    def leaf(node: Expr) -> Array:
        assert isinstance(node, SizeOf)
        return values[node.size]

    return tabulated(formula, leaf)


def _primitive(size: Size) -> int:
    """Without its constant, and without the factor that its other terms share."""
    shared = math.gcd(*(factor for atoms, factor in size.terms.items() if atoms))
    return whole((size - size.terms.get((), 0)) // shared)


def _in_terms_of(base: int, sizes: Sequence[Size], values: Array) -> dict[Size, Array] | None:
    """Each size where the base has these values. None if the base does not decide them."""
    found = {}
    for size in sizes:
        constant = size.terms.get((), 0)
        if [base] == list(map(Size.of, size.symbols)):
            found[size] = size_over(size, {size.symbols[0]: values})
        elif isinstance(factor := (size - constant) // base, int) and factor * base + constant == size:
            found[size] = factor * values + constant
        else:
            return None
    return found


def _through(values: Array, place: int) -> int | None:
    """`values[place]` as a size: a line, which may level off at either end."""
    if not (np.abs(values.astype(np.float64)) < INDEX.highest).all() or (
        values.dtype.kind == "f" and (values % 1).any()
    ):
        return None
    values = values.astype(np.int64)
    if not (changes := np.flatnonzero(np.diff(values))).size:
        return int(values[0])
    for first, last in dict.fromkeys([(0, len(values) - 1), (int(changes[0]), int(changes[-1]) + 1)]):
        if line := line_through(values[first : last + 1]):
            slope, start = line
            return (
                least_of(greatest_of(place - first, 0), last - first) * slope.numerator + start
            ) // slope.denominator
    return None
