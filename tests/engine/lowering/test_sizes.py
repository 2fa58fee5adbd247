"""Sizes that vary, where random programs seldom go."""

import numpy as np
import pytest

from tests.engine.codegen.c.test_portable import run_as_c
from tests.engine.kernels import fenced, status_of
from tests.engine.schedule.random_programs import with_sizes
from tests.engine.schedule.test_random_steps import check
from tilewright.codegen.kernel import build_kernel
from tilewright.schedule import Schedule
from tilewright.schedule.steps import Fuse
from tilewright.targets.host import host_target
from tilewright.tensor import Dag, Size, Symbol, te

N = Size.of(Symbol("n", 0, 40, 9))


def lookup():
    table, places = te.placeholder((N,)), te.placeholder((1,), "int64")
    return with_sizes(Dag((table, places), (te.compute((1,), lambda i: table[te.checked(places[i], N)]),)))


@pytest.mark.parametrize(("length", "index", "status"), [(4, 3, 0), (4, 4, 1), (4, -1, 1), (4, 1 << 32, 1), (0, 0, 1)])
def test_an_index_is_checked_against_the_actual_size_and_an_empty_table_is_not_read(length, index, status, tmp_path):
    inputs = [np.ones(length, np.float32), np.array([index]), np.array(length, np.int32)]
    kernel = build_kernel(lookup(), Schedule(), host_target(), "kernel")
    assert status_of(kernel, [fenced(x) for x in (*inputs, np.zeros(1, np.float32), np.zeros(0))]) == status
    assert run_as_c(lookup(), Schedule(), inputs, tmp_path)[0] == status


def test_nothing_is_scattered_into_an_empty_tensor(tmp_path):
    base, places = te.placeholder((N,)), te.placeholder((1,), "int32")
    result = te.scatter(base, (1,), lambda n: ((te.checked(places[n], N),), te.const(1, "float32")))
    inputs = [np.ones(0, np.float32), np.int32([0]), np.array(0, np.int32)]
    assert run_as_c(with_sizes(Dag((base, places), (result,))), Schedule(), inputs, tmp_path)[1][0].shape == (0,)


def test_a_shape_may_vary_while_its_count_does_not():
    """Its bounds then leave room for more elements than the caller ever has."""
    rows = Size.of(Symbol("rows", 1, 4, 2))
    x, r = te.placeholder((12, 2)), te.axis(2)
    sums = te.compute((rows, 12 // rows), lambda i, j: te.sum(x[i * (12 // rows) + j, r], r))
    check(with_sizes(Dag((x,), (sums,))), Schedule(steps=(Fuse("sum2", ("j", "r")),)), host_target(), 0)
