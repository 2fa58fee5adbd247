"""The matrices of Winograd's minimal filtering, and cheap ways to multiply by them.

For tiles of m outputs under a filter of r taps, y = A·((G·w) ⊙ (B·x)) takes m + r - 1 multiplications, not m·r.
The matrices come from interpolation at 0, at pairs ±p, and at infinity (the Toom-Cook construction).
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from tilewright.tensor import Expr

Matrix = list[list[Fraction]]

# By the number of multiplications along one dimension. Points near 1 and their reciprocals keep the error lowest.
POINTS = {
    4: ("0", "1", "-1"),
    5: ("0", "1", "-1", "1/2"),
    6: ("0", "2/3", "-2/3", "3/2", "-3/2"),
    7: ("0", "1", "-1", "2", "-2", "1/2"),
    8: ("0", "1", "-1", "2", "-2", "1/2", "-1/2"),
}
WHOLE_POINTS = (0, 1, -1, 2, -2)


class Transforms(NamedTuple):
    """A is outputs × n, G is n × taps and B is n × n, for the n inputs of a tile. They give `scale` times y."""

    a: Matrix
    g: Matrix
    b: Matrix
    scale: int = 1


@cache
def matrices(outputs: int, taps: int) -> Transforms:
    return _interpolating(outputs, taps, [Fraction(point) for point in POINTS[outputs + taps - 1]])


@cache
def whole_matrices(outputs: int, taps: int, stride: int = 1) -> Transforms:
    """Of whole numbers. G's denominators move to A, which works on wider values, and are cleared there.

    Taps that lie a stride apart slide over their own share of the data one step at a time, so each such phase is
    a filter with its own points.
    """
    phases = [_in_whole_points(outputs, len(range(start, taps, stride))) for start in range(stride)]

    def in_place(row: Sequence[Fraction], start: int, length: int) -> list[Fraction]:
        spread = [Fraction(0)] * length
        spread[start::stride] = row
        return spread

    a = [[c for phase in phases for c in phase.a[output]] for output in range(outputs)]
    g = [in_place(row, start, taps) for start, phase in enumerate(phases) for row in phase.g]
    b = [in_place(row, start, len(g)) for start, phase in enumerate(phases) for row in phase.b]
    denominators = [math.lcm(*(c.denominator for c in row)) for row in g]
    scale = math.lcm(*denominators)
    a = [[c * scale / d for c, d in zip(row, denominators, strict=True)] for row in a]
    return Transforms(a, [[c * d for c in row] for row, d in zip(g, denominators, strict=True)], b, scale)


def _in_whole_points(outputs: int, taps: int) -> Transforms:
    if taps > 1:
        return _interpolating(outputs, taps, [Fraction(point) for point in WHOLE_POINTS[: outputs + taps - 2]])
    identity = [[Fraction(row == column) for column in range(outputs)] for row in range(outputs)]
    return Transforms(identity, [[Fraction(1)]] * outputs, identity)


def growth(matrix: Matrix) -> int:
    """For a matrix of whole numbers, how many times as large as the largest value a result can be."""
    return max(sum(abs(c.numerator) for c in row) for row in matrix)


@cache
def noise_gain(outputs: int, taps: int) -> float:
    """How many times a direct sum's rounding error the worst output has, on independent random operands."""
    a, g, b, _ = matrices(outputs, taps)
    products = [sum(c * c for c in row) * sum(c * c for c in points) for row, points in zip(g, b, strict=True)]
    return math.sqrt(max(sum(c * c * size for c, size in zip(row, products, strict=True)) for row in a) / taps)


def _interpolating(outputs: int, taps: int, points: Sequence[Fraction]) -> Transforms:
    n = outputs + taps - 1

    def polynomial(roots: Sequence[Fraction]) -> list[Fraction]:
        zero, coefficients = Fraction(0), [Fraction(1)]
        for root in roots:
            coefficients = [a - root * b for a, b in zip([zero, *coefficients], [*coefficients, zero], strict=True)]
        return coefficients + [zero] * (n - len(coefficients))

    a = [[p**i for p in points] + [Fraction(i == outputs - 1)] for i in range(outputs)]
    g = [[p**k / math.prod(p - q for q in points if q != p) for k in range(taps)] for p in points]
    b = [polynomial([q for q in points if q != p]) for p in points]
    return Transforms(a, [*g, [Fraction(k == taps - 1) for k in range(taps)]], [*b, polynomial(points)])


def _dot(row: Sequence[Fraction], values: Sequence[Expr]) -> Expr:
    """Led by a term that needs no multiplication, so that each of the others is one multiply-add."""
    terms = sorted(((c, value) for c, value in zip(row, values, strict=True) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * float(terms[0][0])
    for c, value in terms[1:]:
        total = total + value if c == 1 else total - value if c == -1 else total + value * float(c)
    return total


def by_paired_rows(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """`matrix · values`. The rows of ±p differ only in the signs of alternate entries, so they share two sums."""
    results: list[Expr] = []
    while len(results) < len(matrix):
        row, *rest = matrix[len(results) :]
        same = [a if a == b else Fraction(0) for a, b in zip(row, rest[0], strict=True)] if rest else []
        opposite = [a - b for a, b in zip(row, same, strict=False)]
        if any(same) and any(opposite) and rest[0] == [a - b for a, b in zip(same, opposite, strict=True)]:
            scale = next(c for c in reversed(opposite) if c)
            shared = [_dot(same, values), _dot([c / scale for c in opposite], values)]
            results += [_dot([Fraction(1), sign * scale], shared) for sign in (1, -1)]
        else:
            results.append(_dot(row, values))
    return results


def by_paired_columns(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """`matrix · values`. The columns of ±p enter even rows as a sum, and odd rows as a difference."""
    rows, sums, differences = [list(row) for row in matrix], list(values), list(values)
    for k in range(1, len(values) - 2):
        if matrix[1][k] == -matrix[1][k + 1] != 0:
            sums[k], differences[k] = values[k] + values[k + 1], values[k] - values[k + 1]
            for row in rows:
                row[k + 1] = Fraction(0)
    return [_dot(row, differences if i % 2 else sums) for i, row in enumerate(rows)]
