"""Sizes that are known only at run time: polynomials in named integers with bounds, their quotients and maxima.

n = Size.of(Symbol("n", 1, 512, 128))
(n + 2 - 3) // 2 + 1   ->   (n + 1) // 2
least_of(n, 512)       ->   n
n < 1000               ->   True
n < 100                ->   Undecided

Arithmetic whose result is the same over the whole range gives a plain int.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from tilewright.errors import UnsupportedModel

_MOST_TRIED = 1 << 16
"""With no more combinations of its symbols than this, a size's bounds are exact."""
_MOST_OPENED = 6
"""Each maximum that is opened doubles the work."""


class Undecided(UnsupportedModel):
    """Something that must be known while compiling differs within the range of a size."""


@dataclass(frozen=True)
class Symbol:
    """A size that the caller gives, or that a kernel finds. Both bounds are included."""

    name: str
    least: int
    most: int
    typical: int
    """What to tune for."""
    is_often_least: bool = False
    """Whether to tune for the least too, as for a decoder's one token."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Floor:
    """A quotient rounded down, which is 0 if `bottom` is."""

    top: int
    bottom: int

    def __str__(self) -> str:
        return f"({_bracketed(self.top)} // {_bracketed(self.bottom)})"


@dataclass(frozen=True)
class Greater:
    one: int
    other: int

    def __str__(self) -> str:
        return f"max({self.one}, {self.other})"


Atom: TypeAlias = Symbol | Floor | Greater
Monomial: TypeAlias = tuple[Atom, ...]

# Operators are written once for both kinds of size, so to a type checker this is an int. At run time it is none, so
# that nothing can take it for one number unnoticed.
_Whole = int if TYPE_CHECKING else object


def _arithmetic(operation: Callable[[int, int], int], *, swap: bool = False) -> Any:
    def method(self: Size, other: object) -> Any:
        if not isinstance(other, Size | Integral):
            return self._refuse() if isinstance(other, float | np.floating) else NotImplemented
        return operation(whole(other), self) if swap else operation(self, whole(other))

    return method


def _comparison(sign: int, margin: int) -> Any:
    """Whether `sign * (self - other) >= margin`."""

    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | Integral):
            return NotImplemented
        least, most = bounds_of(sign * (self - other) - margin)
        if least < 0 <= most:
            relation = {(1, 0): ">=", (1, 1): ">", (-1, 0): "<=", (-1, 1): "<"}[sign, margin]
            raise Undecided(f"it must know whether {self} {relation} {other}; {_WAY_OUT}")
        return least >= 0

    return method


_WAY_OUT = "narrow that range, or give one size"


def _terms(n: int) -> Mapping[Monomial, int]:
    return n.terms if isinstance(n, Size) else {(): n}


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), sorted(map(str, monomial), reverse=True)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> int:
    summed: dict[Monomial, int] = {}
    for monomial, factor in terms:
        key = tuple(sorted(monomial, key=str))
        summed[key] = summed.get(key, 0) + factor
    kept = {monomial: summed[monomial] for monomial in sorted(summed, key=_rank, reverse=True) if summed[monomial]}
    if not any(kept):
        return kept.get((), 0)
    least, most = _bounds(size := Size(kept))
    return size if least < most else least


def _add(a: int, b: int) -> int:
    return _polynomial([*_terms(a).items(), *_terms(b).items()])


def _multiply(a: int, b: int) -> int:
    return _polynomial((x + y, m * n) for x, m in _terms(a).items() for y, n in _terms(b).items())


def _divide(top: int, bottom: int) -> int:
    if isinstance(bottom, Size):
        exact = _exact_quotient(top, bottom)
        return Size.of(Floor(top, bottom)) if exact is None else exact
    if bottom < 0:
        return -top // -bottom
    multiples = _polynomial((x, n // bottom) for x, n in _terms(top).items() if not x or n % bottom == 0)
    rest = top - multiples * bottom
    if not isinstance(rest, Size):
        return multiples + rest // bottom
    if next(iter(rest.terms.values())) < 0:  # so that a quotient rounded up has one form
        return multiples - (bottom - 1 - rest) // bottom
    common = math.gcd(bottom, *(n for x, n in rest.terms.items() if x))
    rest, bottom = _polynomial((x, n // common) for x, n in _terms(rest).items()), bottom // common
    match [(x, n) for x, n in _terms(rest).items() if x]:
        case [((Floor(inner, int(first)),), 1)] if first > 0:
            return multiples + (inner + _terms(rest).get((), 0) * first) // (first * bottom)
    return multiples + Size.of(Floor(rest, bottom))


def _exact_quotient(top: int, bottom: Size) -> int | None:
    """By long division."""
    (lead, unit), quotient = next(iter(bottom.terms.items())), 0
    while top != 0:
        monomial, factor = next(iter(_terms(top).items()))
        if factor % unit or any(monomial.count(atom) < lead.count(atom) for atom in lead):
            return None
        atoms = list(monomial)
        for atom in lead:
            atoms.remove(atom)
        term = _polynomial([(tuple(atoms), factor // unit)])
        top, quotient = top - term * bottom, quotient + term
    return quotient


class Size(_Whole):  # type: ignore[valid-type, misc]
    """Equal only to a size of the same form. An order is given where it holds over the whole range."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        """The factor of each product of atoms, those of the highest degree first."""

    @staticmethod
    def of(atom: Atom) -> int:
        return _polynomial([((atom,), 1)])

    __add__ = __radd__ = _arithmetic(_add)
    __mul__ = __rmul__ = _arithmetic(_multiply)
    __sub__, __rsub__ = (_arithmetic(lambda a, b: a + b * -1, swap=swap) for swap in (False, True))
    __floordiv__, __rfloordiv__ = (_arithmetic(_divide, swap=swap) for swap in (False, True))
    __mod__, __rmod__ = (_arithmetic(lambda a, b: a - a // b * b, swap=swap) for swap in (False, True))
    __ge__, __gt__, __le__, __lt__ = _comparison(1, 0), _comparison(1, 1), _comparison(-1, 0), _comparison(-1, 1)

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __abs__(self) -> int:
        return greatest_of(self, -self)

    def __pow__(self, exponent: Any) -> Any:
        return math.prod([self] * exponent) if isinstance(exponent, int) and exponent >= 0 else self._refuse()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(tuple(self.terms.items()))

    def __bool__(self) -> bool:
        return bool(abs(self) > 0)

    def _refuse(self, *_: object) -> NoReturn:
        raise Undecided(f"it needs one value for the size {self}; {_WAY_OUT}")

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = _refuse

    def __repr__(self) -> str:
        return self._text

    def __format__(self, _specification: str) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        words: list[str] = []
        for monomial, factor in self.terms.items():
            factors = [*[abs(factor)] * (abs(factor) != 1 or not monomial), *monomial]
            word = "*".join(map(str, factors))
            is_bare = len(factors) == 1 and isinstance(factors[0], Floor) and (factor > 0 or words)
            words.append(f"{'-' if factor < 0 else '+'} {word[1:-1] if is_bare else word}")
        text = " ".join(words)
        return text[2:] if text[0] == "+" else f"-{text[2:]}"

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        atoms = (atom for monomial in self.terms for atom in monomial)
        return tuple(dict.fromkeys(x for a in atoms for x in ([a] if isinstance(a, Symbol) else symbols_in(_parts(a)))))


def whole(n: Any) -> int:
    """A Python int, or a size as it is."""
    return n if isinstance(n, Size) else int(n)


def symbols_in(sizes: Iterable[int]) -> tuple[Symbol, ...]:
    """In the order in which they appear."""
    return tuple(dict.fromkeys(symbol for n in sizes if isinstance(n, Size) for symbol in n.symbols))


def bounds_of(n: int) -> tuple[int, int]:
    """The least and the greatest value, or wider."""
    return _bounds(n) if isinstance(n, Size) else (n, n)


def room_for(n: int) -> int:
    """The extent for which loops and memory are laid out. A loop of one trip vanishes, so one that varies has two."""
    return max(_bounds(n)[1], 2) if isinstance(n, Size) else n


def greatest_of(a: int, b: int) -> int:
    least, most = bounds_of(a - b)
    return a if least >= 0 else b if most <= 0 else Size.of(Greater(*sorted((a, b), key=str)))


def least_of(a: int, b: int) -> int:
    return -greatest_of(-a, -b)


def folded(
    n: int,
    leaf: Callable[[Symbol], Any],
    floor: Callable[[Any, Any], Any] = lambda top, bottom: 0 if bottom == 0 else top // bottom,
    greater: Callable[[Any, Any], Any] = greatest_of,
) -> Any:
    """The size computed in another kind of number, which adds and multiplies with ints."""

    def value(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return leaf(atom)
        return (floor if isinstance(atom, Floor) else greater)(*(folded(x, leaf, floor, greater) for x in _parts(atom)))

    products = ([*map(value, x), *[factor] * (factor != 1 or not x)] for x, factor in _terms(n).items())
    return functools.reduce(operator.add, (functools.reduce(operator.mul, factors) for factors in products))


def size_at(n: int, values: Mapping[Symbol, int]) -> int:
    """With numbers or other sizes in place of some symbols."""
    result: int = folded(n, lambda x: values[x] if x in values else Size.of(x)) if isinstance(n, Size) else n
    return result


def usual(n: int) -> int:
    """Its value at the typical sizes."""
    return max(size_at(n, {symbol: symbol.typical for symbol in n.symbols}), 0) if isinstance(n, Size) else n


def size_over(n: int, values: Mapping[Symbol, Any]) -> Any:
    """With an array in place of each symbol."""

    def floor(top: Any, bottom: Any) -> Any:
        return np.where(bottom == 0, 0, top // np.where(bottom == 0, 1, bottom))

    return folded(n, values.__getitem__, floor, np.maximum)


def size_to_json(n: int, name: Callable[[Symbol], str] = str) -> Any:
    """A number, a symbol's name, or a list of `+`, `*`, `//` or `max` and its operands."""

    def atom_form(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return name(atom)
        return ["//" if isinstance(atom, Floor) else "max", *(size_to_json(part, name) for part in _parts(atom))]

    def joined(sign: str, operands: list[Any]) -> Any:
        return operands[0] if len(operands) == 1 else [sign, *operands]

    terms = _terms(whole(n)).items()
    return joined("+", [joined("*", [*[k] * (k != 1 or not x), *map(atom_form, x)]) for x, k in terms])


def size_from_json(form: Any, symbols: Mapping[str, Symbol]) -> int:
    if not isinstance(form, list):
        return Size.of(symbols[form]) if isinstance(form, str) else int(form)
    operation = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "max": greatest_of}[form[0]]
    return functools.reduce(operation, (size_from_json(part, symbols) for part in form[1:]))


def _parts(atom: Floor | Greater) -> tuple[int, int]:
    return (atom.top, atom.bottom) if isinstance(atom, Floor) else (atom.one, atom.other)


def _bracketed(n: int) -> str:
    return str(n) if str(n).replace("_", "").isalnum() else f"({n})"


@functools.lru_cache(maxsize=1 << 14)
def _bounds(size: Size) -> tuple[int, int]:
    low = high = 0
    for monomial, factor in size.terms.items():
        ends = factor, factor
        for atom in monomial:
            ends = _hull(x * y for x in ends for y in _atom_bounds(atom))
        low, high = low + ends[0], high + ends[1]
    atoms = [atom for monomial in size.terms for atom in monomial]
    counts = [symbol.most - symbol.least + 1 for symbol in size.symbols]
    is_exact = len(atoms) == 1 and not (isinstance(atoms[0], Floor) and isinstance(atoms[0].bottom, Size))
    if is_exact or max(-low, high) >> 62:
        return low, high
    if math.prod(counts) > _MOST_TRIED:
        least, most = _opened_bounds(size) or (low, high)
        return max(low, least), min(high, most)
    grid = np.ix_(*(np.arange(symbol.least, symbol.most + 1) for symbol in size.symbols))
    values = size_over(size, dict(zip(size.symbols, grid, strict=True)))
    return int(values.min()), int(values.max())


def _opened_bounds(size: Size) -> tuple[int, int] | None:
    """With one maximum or quotient replaced by its parts, which may then cancel against the other terms."""
    lone = [x[0] for x in size.terms if len(x) == 1 and not isinstance(x[0], Symbol)]
    if not lone or len(size.terms) - (() in size.terms) < 2 or str(size).count("max(") > _MOST_OPENED:
        return None
    atom = max(lone, key=lambda atom: len(str(atom)))
    factor, rest = size.terms[atom,], _polynomial(term for term in size.terms.items() if term[0] != (atom,))
    if isinstance(atom, Greater):
        pick, ends = max if factor > 0 else min, [bounds_of(rest + factor * part) for part in _parts(atom)]
        return pick(end[0] for end in ends), pick(end[1] for end in ends)
    if isinstance(atom.bottom, Size):
        return None
    (low, high), lost = bounds_of(rest * atom.bottom + factor * atom.top), factor * (atom.bottom - 1)
    return -((max(lost, 0) - low) // atom.bottom), (high - min(lost, 0)) // atom.bottom


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.least, atom.most
    (a, b), (c, d) = map(bounds_of, _parts(atom))
    if isinstance(atom, Greater):
        return max(a, c, *[0] * (atom.one == -atom.other)), max(b, d)
    return _hull(top // n if n else 0 for top in (a, b) for n in (c, d, -1, 0, 1) if c <= n <= d)


def _hull(values: Iterable[int]) -> tuple[int, int]:
    listed = list(values)
    return min(listed), max(listed)
