"""Finding the size that equals some arithmetic in floats."""

from fractions import Fraction

import numpy as np
import pytest

from tilewright.graph.formulas import as_size, extremes, line_through
from tilewright.tensor import INDEX, DType, Size, Symbol, as_expr, te
from tilewright.tensor.sizes import size_over

N, M = Symbol("n", 0, 3000, 100), Symbol("m", 1, 9000, 7)
EVERY = np.arange(N.most + 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_line_is_found_through_any_quotient(seed):
    rng = np.random.default_rng(seed)
    over, under, start, count = rng.integers([-50, 1, -99, 1], [400, 400, 99, 900])
    values = (np.arange(count) * over + start) // under
    slope, first = line_through(values)
    assert np.array_equal((np.arange(count) * slope.numerator + first) // slope.denominator, values)
    assert slope.denominator <= Fraction(int(over), int(under)).denominator


def test_no_line_is_found_through_a_bend():
    assert line_through(np.array([0, 0, 0, 1, 2, 3])) is None


def test_a_size_is_given_only_where_it_equals_float32_everywhere():
    outcomes = set()
    for scale in np.float32(np.arange(1, 60) / 20):
        size = as_size((as_expr(3 * Size.of(N) + 1, DType.FLOAT32) * float(scale)).astype(INDEX))
        outcomes.add(size is None)
        if size is not None:
            assert np.array_equal(size_over(size, {N: EVERY}), (np.float32(3 * EVERY + 1) * scale).astype(int))
    assert outcomes == {True, False}


def test_the_extremes_of_a_formula_of_several_sizes_hold_all_its_values():
    least, most, typical = extremes(te.sqrt(as_expr(Size.of(N) * Size.of(M), DType.FLOAT32)).astype(INDEX))
    assert (least, typical) == (0, 26)
    assert 5196 <= most < 5400
