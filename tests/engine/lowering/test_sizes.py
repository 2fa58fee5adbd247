"""Sizes that vary, where random programs seldom go."""

import random

import numpy as np
import pytest

from tests.engine.codegen.c.test_portable import run_as_c
from tests.engine.kernels import fenced, status_of
from tests.engine.schedule.random_programs import with_sizes
from tests.engine.schedule.test_random_steps import check
from tilewright.codegen.kernel import build_kernel
from tilewright.lowering import ir
from tilewright.lowering.pipeline import lower
from tilewright.lowering.whole_vectors import fillings
from tilewright.planning.space import Space
from tilewright.schedule import Schedule
from tilewright.schedule.nests import nests
from tilewright.schedule.steps import Fuse
from tilewright.targets import load_target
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


def attention():
    """With a threshold in place of the exponential, so that every sum is exact."""
    n = Size.of(Symbol("n", 0, 112, 64))
    q, k, v, bias = (*(te.placeholder((n, 16)) for _ in range(3)), te.placeholder((n,)))
    r, s, t = te.axis(16), te.axis(n), te.axis(n)
    products = te.compute((n, n), lambda i, j: te.sum(q[i, r] * k[j, r], r))
    scores = te.compute((n, n), lambda i, j: products[i, j] + bias[j])
    top = te.compute((n,), lambda i: te.max(scores[i, s], s))
    weights = te.compute((n, n), lambda i, j: te.maximum(scores[i, j] - top[i] + 20, 0))
    return with_sizes(Dag((q, k, v, bias), (te.compute((n, 16), lambda i, j: te.sum(weights[i, t] * v[t, j], t)),)))


@pytest.mark.parametrize("lanes", ["rows", "columns"])
def test_stages_that_fill_their_last_vectors_keep_the_result(lanes):
    workload, filled, target = attention(), set(), load_target("x86-64-v3")
    for seed in range(3):
        choices = {"variant": "direct", "fusion": "rows", "lanes": lanes}
        candidate = Space(workload, target, 1).realise(choices, random.Random(seed) if seed else None)
        assert candidate.choices["lanes"] == lanes
        filled |= fillings(nests(candidate.schedule.state(workload))).keys()
        check(workload, candidate.schedule, host_target(), seed)
    assert len(filled) >= 3


def test_a_tile_that_has_no_rows_prefetches_nothing():
    n, target = Size.of(Symbol("n", 1, 512, 128)), load_target("x86-64-v3")
    x, w, r = te.placeholder((n, 256)), te.placeholder((256, 256), constant=True), te.axis(256)
    workload = with_sizes(Dag((x, w), (te.compute((n, 256), lambda i, j: te.sum(x[i, r] * w[r, j], r)),)))
    body = lower(Space(workload, target, 1).realise({"variant": "direct"}).schedule.state(workload), target).body
    hinting = [loop for loop in ir.every(ir.For, body) if any(ir.every(ir.Prefetch, loop.body))]
    assert hinting
    assert all(any(ir.every(ir.Store, loop.body)) for loop in hinting)


def test_only_the_short_last_tiles_sum_in_runs_and_keep_the_result():
    n, target = Size.of(Symbol("n", 0, 31, 19)), load_target("x86-64-v3")
    x, w, r = te.placeholder((n, 64)), te.placeholder((64, 32), constant=True), te.axis(64)
    workload = with_sizes(Dag((x, w), (te.compute((n, 32), lambda i, j: te.sum(x[i, r] * w[r, j], r)),)))
    schedule = Space(workload, target, 1).realise({"variant": "direct", "sum2.tile": "6x2"}).schedule
    allocations = ir.every(ir.Allocate, lower(schedule.state(workload), target).body)
    assert sum(buffer.role == "partial" for x in allocations for buffer in x.buffers) == 2  # for one row, and for two
    check(workload, schedule, host_target(), 0)


def test_a_sum_over_a_size_that_is_never_positive_reads_nothing():
    depth = Size.of(Symbol("n", 0, 1, 1)) - 1
    x, r = te.placeholder((3, depth)), te.axis(depth)
    check(with_sizes(Dag((x,), (te.compute((3,), lambda i: te.sum(x[i, r], r)),))), Schedule(), host_target(), 0)
