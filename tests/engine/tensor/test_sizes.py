import itertools
import operator
import random

import numpy as np
import pytest

from tilewright.errors import UserError
from tilewright.tensor import (
    Size,
    Symbol,
    Undecided,
    bounds_of,
    conditions,
    greatest_of,
    least_of,
    require_equal,
    size_at,
)
from tilewright.tensor.conditions import collecting, nearest_sizes
from tilewright.tensor.sizes import size_from_json, size_to_json

A, B = Symbol("a", 0, 13, 4), Symbol("b", 1, 7, 2)
WIDE = Symbol("wide", 1, 10**6, 100)
a, b, wide = map(Size.of, (A, B, WIDE))
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (greatest_of, max),
    (least_of, min),
]


def drawn(rng, depth):
    """A size, and a function that gives its value by Python's own arithmetic."""
    if not depth:
        n = rng.randint(-4, 9)
        return rng.choice([(a, lambda x, _: x), (b, lambda _, y: y), (n, lambda *_: n)])
    (left, f), (right, g) = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    if rng.random() < 0.4:
        n = rng.choice([-3, 2, 3, 4, 8])
        right, g = rng.choice([(n, lambda *_: n), (b, lambda _, y: y), (2 * b + 1, lambda _, y: 2 * y + 1)])
        symbolic = plain = rng.choice([operator.floordiv, operator.mod])
    return symbolic(left, right), lambda x, y: plain(f(x, y), g(x, y))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_agrees_with_pythons_and_stays_in_its_bounds(seed):
    rng = random.Random(seed)
    for _ in range(40):
        size, value = drawn(rng, 3)
        stored = size_from_json(size_to_json(size), {"a": A, "b": B})
        least, most = bounds_of(size)
        for x, y in itertools.product((0, 1, 6, 13), (1, 2, 7)):
            assert size_at(size, {A: x, B: y}) == size_at(stored, {A: x, B: y}) == value(x, y), size
            assert least <= value(x, y) <= most, size


def test_equal_sizes_have_one_form():
    assert ((wide - 1) // 2 + 1 + 1) // 2 == (wide + 3) // 4
    assert (wide + 1) * (b + 2) * 64 // ((b + 2) * 4) == 16 * wide + 16
    assert least_of(wide, 10**6) == wide
    assert type(wide - wide + 3) is int


@pytest.mark.parametrize("use", [int, float, range, bool, lambda n: n < 5, lambda n: n * 0.5, lambda n: np.zeros(n)])
def test_a_size_is_never_taken_for_one_number(use):
    with pytest.raises((Undecided, TypeError)):
        use(a)


def test_sizes_that_fit_are_found_however_far_from_those_wanted():
    assert nearest_sizes({WIDE: 10**6, A: 13}, [a - wide])[WIDE] <= 13
    assert nearest_sizes({WIDE: 1}, [wide - 999_000])[WIDE] >= 999_000


def test_the_nearest_sizes_meet_the_conditions():
    with collecting(stated := []):
        assert require_equal(wide % 32, 0) and require_equal(a, b + 6)
        assert not require_equal(a, b + 20)
    found = nearest_sizes({WIDE: 70, A: 2, B: 5}, [condition.margin for condition in stated])
    assert found == {WIDE: 64, A: 7, B: 1}
    with pytest.raises(UserError, match="fit together at no sizes"):
        nearest_sizes({A: 1}, [a - 9, 3 - a])


def test_wishes_far_from_any_valid_sizes_take_few_tries(monkeypatch):
    """The most that a mask of the fewest elements might select."""
    wishes = {Symbol("batch", 1, 64, 1): 1, Symbol("n", 0, 1 << 16, 1): 1}
    wishes |= {Symbol("rows", 0, 1 << 22, 1): 1, Symbol("kept", 0, 1 << 22, 1): 1 << 22}
    batch, n, rows, kept = map(Size.of, wishes)
    margins, tries, size_over = [batch * n - rows, rows - kept], itertools.count(), conditions.size_over

    def counted(*arguments):
        assert next(tries) < 10_000
        return size_over(*arguments)

    monkeypatch.setattr(conditions, "size_over", counted)
    found = conditions.nearest_sizes(wishes, margins)
    assert all(size_at(margin, found) >= 0 for margin in margins)
