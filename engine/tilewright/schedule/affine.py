"""Index arithmetic in a normal form: a constant plus multiples of axes, quotients and remainders.

Splitting, fusing and reshaping all cancel here: `(x // 7) * 7 + x % 7` is `x`, and `(8*a + b) // 8` is `a` if b < 8.
A size that varies is a `Parameter`, by which a form can also be multiplied and divided: `(x // n) * n + x % n` is `x`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias

from tilewright.tensor import INDEX, Axis, Const, Expr, Op, Opcode, Size, SizeOf, bounds_of


@dataclass(frozen=True, slots=True, eq=False)
class Parameter(Axis):
    """A size that varies, as an index that stands still through a whole call. Those of one size are equal."""

    size: Size = field(kw_only=True)

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(size: Size) -> Parameter:
        return Parameter(str(size) if str(size).isidentifier() else f"({size})", bounds_of(size)[1] + 1, size=size)

    @property
    def first(self) -> int:  # type: ignore[override]
        return bounds_of(self.size)[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameter) and self.size == other.size

    def __hash__(self) -> int:
        return hash(self.extent)


def _factored(size: Size) -> tuple[int, Parameter]:
    """With the largest number taken out."""
    factor = math.gcd(*size.terms.values())
    rest = size // factor
    assert isinstance(rest, Size)
    return factor, Parameter.of(rest)


@dataclass(frozen=True, slots=True)
class Quotient:
    """Rounded down. A parameter that is less than 1 divides as 1 does."""

    inner: Affine
    divisor: int | Parameter


@dataclass(frozen=True, slots=True)
class Remainder:
    """Never negative."""

    inner: Affine
    divisor: int | Parameter


@dataclass(frozen=True, slots=True)
class Product:
    inner: Affine
    """One atom."""
    by: Parameter


Atom: TypeAlias = Axis | Quotient | Remainder | Product


def atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Axis):
        return atom.first, atom.extent - 1
    if isinstance(atom, Product):
        ends = [x * n for x in atom.inner.bounds for n in atom_bounds(atom.by)]
        return min(ends), max(ends)
    divisors = (atom.divisor,) if isinstance(atom.divisor, int) else [max(n, 1) for n in atom_bounds(atom.divisor)]
    if isinstance(atom, Remainder):
        return 0, divisors[-1] - 1
    low, high = atom.inner.bounds
    return min(low // divisors[0], low // divisors[-1]), max(high // divisors[0], high // divisors[-1])


def atom_axes(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset((atom,))
    by = atom.by if isinstance(atom, Product) else atom.divisor
    return atom.inner.axes if isinstance(by, int) else atom.inner.axes | {by}


def parameters_in(axes: Iterable[Axis]) -> set[Axis]:
    return {axis for axis in axes if type(axis) is Parameter}


class Affine:
    """Immutable, and equal by structure. Every candidate makes thousands, so each works out only what it is asked."""

    __slots__ = ("_axes", "_bounds", "_hash", "const", "terms")

    def __init__(self, terms: Mapping[Atom, int] | None = None, const: int = 0) -> None:
        self.terms: Mapping[Atom, int] = terms or {}
        self.const = const
        self._hash: int | None = None
        self._bounds: tuple[int, int] | None = None
        self._axes: frozenset[Axis] | None = None

    @staticmethod
    def of(atom: Atom) -> Affine:
        low, high = atom_bounds(atom)
        return Affine(const=low) if low >= high else Affine({atom: 1})

    @staticmethod
    def of_size(size: int) -> Affine:
        if not isinstance(size, Size):
            return Affine(const=size)
        terms = {Parameter.of(Size({monomial: 1})): n for monomial, n in size.terms.items() if monomial}
        return Affine(dict(terms.items()), size.terms.get((), 0))

    @staticmethod
    def sum(parts: Iterable[tuple[Affine, int]], const: int = 0) -> Affine:
        """The sum of each part times its weight."""
        terms: dict[Atom, int] = {}
        for part, weight in parts:
            const += part.const * weight
            for atom, factor in part.terms.items():
                terms[atom] = terms.get(atom, 0) + factor * weight
        return _rejoined({atom: n for atom, n in terms.items() if n} if 0 in terms.values() else terms, const)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.const == other.const and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.const))
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Affine, (self.terms, self.const)  # the cached hash holds only in this process

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest values, or wider."""
        if self._bounds is None:
            low = high = self.const
            for atom, factor in self.terms.items():
                first, last = atom_bounds(atom)
                low += factor * (first if factor > 0 else last)
                high += factor * (last if factor > 0 else first)
            self._bounds = low, high
        return self._bounds

    @property
    def axes(self) -> frozenset[Axis]:
        if self._axes is None:
            self._axes = frozenset().union(*map(atom_axes, self.terms))
        return self._axes

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.const + other)
        return Affine.sum([(self, 1), (other, 1)])

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __mul__(self, factor: int) -> Affine:
        if isinstance(factor, Size):
            number, by = _factored(factor)
            sizes = self.const + sum(atom.size * n for atom, n in self.terms.items() if isinstance(atom, Parameter))
            moving = ((atom, n) for atom, n in self.terms.items() if not isinstance(atom, Parameter))
            terms: dict[Atom, int] = {Product(Affine({atom: 1}), by): n * number for atom, n in moving}
            return Affine(terms) + Affine.of_size(sizes * factor)
        return Affine({atom: c * factor for atom, c in self.terms.items()} if factor else None, self.const * factor)

    def __floordiv__(self, divisor: int) -> Affine:
        return self.divided(divisor)[0]

    def __mod__(self, divisor: int) -> Affine:
        return self.divided(divisor)[1]

    def divided(self, divisor: int) -> tuple[Affine, Affine]:
        """Quotient and remainder by a positive number or size."""
        if isinstance(divisor, Size):
            return self._divided_by_size(divisor)
        whole, rest = self._multiples(divisor)
        low, high = rest.bounds
        if low // divisor == high // divisor:
            return whole + low // divisor, rest - low // divisor * divisor
        for unit in sorted({math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}, reverse=True):
            coarse, fine = rest._multiples(unit)
            if fine.bounds[0] >= 0 and fine.bounds[1] < unit:
                quotient, remainder = coarse.divided(divisor // unit)
                return whole + quotient, remainder * unit + fine
        return whole + Affine.of(Quotient(rest, divisor)), Affine.of(Remainder(rest, divisor))

    def _divided_by_size(self, size: Size) -> tuple[Affine, Affine]:
        number, by = _factored(size)
        coarse, fine = self.divided(number)
        if coarse.bounds[0] >= 0 and coarse.bounds[1] < max(by.first, 1):
            return Affine(), self
        return Affine.of(Quotient(coarse, by)), Affine.of(Remainder(coarse, by)) * number + fine

    def _multiples(self, unit: int) -> tuple[Affine, Affine]:
        """`(a, b)` such that this is `a * unit + b`, with as much as possible in `a`."""
        exact = {atom: factor // unit for atom, factor in self.terms.items() if factor % unit == 0}
        others = {atom: factor for atom, factor in self.terms.items() if factor % unit}
        return Affine(exact, self.const // unit), Affine(others, self.const % unit)

    def substituted(self, values: Mapping[Axis, Affine]) -> Affine:
        if self.axes.isdisjoint(values):
            return self
        return Affine.sum([(_substituted(atom, values), factor) for atom, factor in self.terms.items()], self.const)

    def at(self, values: Mapping[Axis, int]) -> int:
        """With every other parameter at its greatest, and every other axis at zero."""
        total = self.const
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                total += factor * values.get(atom, atom.extent - 1 if type(atom) is Parameter else 0)
            elif isinstance(atom, Product):
                total += factor * atom.inner.at(values) * values.get(atom.by, atom.by.extent - 1)
            else:
                by = atom.divisor if isinstance(atom.divisor, int) else max(Affine({atom.divisor: 1}).at(values), 1)
                total += factor * divmod(atom.inner.at(values), by)[isinstance(atom, Remainder)]
        return total

    def relaxed(self, fixed: Set[Axis]) -> tuple[Affine, int]:
        """`(least, span)`: as the axes outside `fixed` vary, the value stays in `[least, least + span]`."""
        parts, span = [], 0
        for atom, factor in self.terms.items():
            least, width = _relaxed(atom, fixed)
            parts.append((least if factor > 0 else least + width, factor))
            span += abs(factor) * width
        return Affine.sum(parts, self.const), span

    def to_expr(self) -> Expr:
        total: Expr = Const(self.const, INDEX)
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                value: Expr = SizeOf(atom.size) if isinstance(atom, Parameter) else atom
            elif isinstance(atom, Product):
                value = atom.inner.to_expr() * atom.by.size
            else:
                inner, by = atom.inner.to_expr(), _size_of(atom.divisor)
                value = inner // by if isinstance(atom, Quotient) else inner % by
            term = value if factor == 1 else value * factor
            total = term if isinstance(total, Const) and total.value == 0 else total + term
        return total

    def __repr__(self) -> str:
        words = [_text(atom) + ("" if factor == 1 else f"*{factor}") for atom, factor in self.terms.items()]
        return " + ".join([*words, str(self.const)] if self.const or not words else words).replace("+ -", "- ")


def _text(atom: Atom) -> str:
    if isinstance(atom, Axis):
        return atom.name
    inner = f"({atom.inner})" if " " in repr(atom.inner) else repr(atom.inner)
    if isinstance(atom, Product):
        return f"{inner}*{atom.by.name}"
    by = atom.divisor if isinstance(atom.divisor, int) else atom.divisor.name
    return f"({inner} {'//' if isinstance(atom, Quotient) else '%'} {by})"


def _size_of(by: int | Parameter) -> int:
    return by if isinstance(by, int) else by.size


def _rejoined(terms: dict[Atom, int], const: int) -> Affine:
    """The sum, with any `(x // d) * d + x % d` put back together."""
    for atom, factor in terms.items():
        if type(atom) is Remainder:
            partner: Atom = Quotient(atom.inner, by := atom.divisor)
            partner, scale = (partner, by) if isinstance(by, int) else (Product(Affine({partner: 1}), by), 1)
            if terms.get(partner) == factor * scale:
                others = {a: c for a, c in terms.items() if a is not atom and a != partner}
                return Affine.sum([(Affine(others, const), 1), (atom.inner, factor)])
    return Affine(terms, const)


def _substituted(atom: Atom, values: Mapping[Axis, Affine]) -> Affine:
    if isinstance(atom, Axis):
        return values[atom] if atom in values else Affine({atom: 1})
    inner, by = atom.inner.substituted(values), atom.by if isinstance(atom, Product) else atom.divisor
    number = values[by].const if isinstance(by, Parameter) and by in values else _size_of(by)
    if isinstance(atom, Product) and isinstance(number, Size):  # With no new parameter, which nothing would work out.
        products = Affine({Product(Affine({own: 1}), atom.by): n for own, n in inner.terms.items()})
        return products + Affine({atom.by: 1}) * inner.const
    if isinstance(atom, Product):
        return inner * number
    return inner.divided(number if isinstance(number, Size) else max(number, 1))[isinstance(atom, Remainder)]


def _relaxed(atom: Atom, fixed: Set[Axis]) -> tuple[Affine, int]:
    axes = atom_axes(atom)
    if axes <= fixed or all(axis in fixed or type(axis) is Parameter for axis in axes):
        return Affine({atom: 1}), 0
    if isinstance(atom, Quotient) and isinstance(atom.divisor, int) and not axes.isdisjoint(fixed):
        least, span = atom.inner.relaxed(fixed)
        grain = math.gcd(atom.divisor, *least.terms.values())
        latest_start = atom.divisor - grain + least.const % grain
        return least // atom.divisor, (latest_start + span) // atom.divisor
    low, high = atom_bounds(atom)
    return Affine(const=low), high - low


class AffineForms:
    """Converts integer expressions, given what each axis stands for. Other axes stand for themselves."""

    def __init__(self, axes: Mapping[Axis, Affine]) -> None:
        self._known: dict[Expr, Affine | None] = dict(axes.items())

    def __call__(self, node: Expr) -> Affine | None:
        """The normal form, or None if the expression has none."""
        if node not in self._known:
            self._known[node] = self._convert(node) if node.dtype is INDEX else None
        return self._known[node]

    def _convert(self, node: Expr) -> Affine | None:
        match node:
            case Const(value):
                return Affine(const=int(value))
            case Axis():
                return Affine.of(node)
            case SizeOf(size):
                return Affine.of_size(size)
            case Op(Opcode.MUL, (other, SizeOf(size)) | (SizeOf(size), other)):
                return None if (inner := self(other)) is None else inner * size
            case Op(Opcode.FLOORDIV | Opcode.FLOORMOD as code, (top, SizeOf(size))) if bounds_of(size)[0] >= 0:
                return None if (inner := self(top)) is None else inner.divided(size)[code is Opcode.FLOORMOD]
            case Op(Opcode.NEG, (only,)):
                return None if (inner := self(only)) is None else inner * -1
            case Op(code, (left, right)) if (a := self(left)) is not None and (b := self(right)) is not None:
                return _binary(code, a, b)
        return None


def _binary(code: Opcode, a: Affine, b: Affine) -> Affine | None:
    by_positive = not b.terms and b.const > 0
    match code:
        case Opcode.ADD:
            return a + b
        case Opcode.SUB:
            return a - b
        case Opcode.MUL if not (a.terms and b.terms):
            return a * b.const if a.terms else b * a.const
        case Opcode.FLOORDIV | Opcode.FLOORMOD if by_positive:
            return a.divided(b.const)[code is Opcode.FLOORMOD]
        case Opcode.DIV | Opcode.REM if by_positive and a.bounds[0] >= 0:
            return a.divided(b.const)[code is Opcode.REM]
        case Opcode.MIN | Opcode.MAX:
            low, high = (a - b).bounds
            if high <= 0 or low >= 0:
                return a if (high <= 0) == (code is Opcode.MIN) else b
    return None
