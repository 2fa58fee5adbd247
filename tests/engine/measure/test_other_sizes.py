"""Checking, timing and tuning a kernel over the range of its sizes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.tuning.tuning_kit import HOST, after, tune
from tilewright.codegen.kernel import build_kernel
from tilewright.graph import GraphBuilder
from tilewright.graph.operators import matmul
from tilewright.measure.checking import checker_for
from tilewright.measure.other_sizes import checked_sizes, timed_sizes
from tilewright.measure.paired import compare_over_sizes
from tilewright.measure.subjects import subjects
from tilewright.planning.context import Context
from tilewright.planning.partition import partition
from tilewright.records.entries import OK
from tilewright.schedule import Schedule
from tilewright.tensor import DType, as_expr, require_equal, te, valid_sizes


def ranged(compute, least=0, most=300, columns=16, step=1):
    builder = GraphBuilder("model")
    x = builder.read(builder.input("x", (builder.size("n", least, most), columns), DType.FLOAT32))
    with builder.operator("node"):
        require_equal(x.shape[0] % step, 0)
        (y,) = builder.add("node", "Node", {"y": compute(x, builder)})
    return builder.finish({"y": y})


def doubled(unless=-1):
    def compute(x, _):
        return te.compute(x.shape, lambda *i: te.select(as_expr(x.shape[0]).equal(unless), 0, x[i] * 2))

    return compute


def last_subject(graph):
    return list(subjects(partition(graph)).values())[-1]


def lengths(choose, graph):
    dag = last_subject(graph).workload.dag
    return [n for sizes in choose(dag, valid_sizes(dag)) for n in sizes.values()]


def test_the_sizes_span_the_range_and_meet_the_kernels_conditions():
    assert lengths(checked_sizes, ranged(doubled())) == [0, 1, 49, 74, 300]
    assert lengths(timed_sizes, ranged(doubled())) == [9, 151]
    assert lengths(checked_sizes, ranged(doubled(), least=5, step=32)) == [32, 288]


def test_a_size_that_is_too_large_to_check_is_left_out_and_one_that_is_timed_stays_near():
    graph = ranged(doubled(), most=10**6, columns=64)
    assert 10**6 not in lengths(checked_sizes, graph)
    assert max(lengths(timed_sizes, graph)) <= 8 * graph.given[0].typical


@pytest.mark.parametrize("size", [None, 1, 49, 300])
def test_a_kernel_that_is_wrong_at_one_awkward_size_is_caught(workers, size):
    subject, other = (last_subject(ranged(doubled(unless))) for unless in (-1, size or -2))
    faulty = build_kernel(other.workload, Schedule(), HOST, "kernel")
    kernel = replace(build_kernel(subject.workload, Schedule(), HOST, "kernel"), object=faulty.object)
    found = checker_for(HOST, 1).check(workers.slots(1)[0], subject, kernel)
    assert not found.obstacle
    assert found.fault.startswith(f"at the sizes {size},") if size else not found.fault


def costing(*costs):
    return [lambda cost=cost: cost for cost in costs]


def test_a_gain_at_the_typical_size_does_not_outweigh_a_larger_loss_at_the_others():
    assert compare_over_sizes(costing(9, 2, 200), costing(10, 1, 100)).ratio > 1
    assert compare_over_sizes(costing(9, 1, 100), costing(10, 1, 100)).ratio < 1


def test_noise_at_the_other_sizes_does_not_lower_the_typical_cost():
    noisy = [lambda: 10, itertools.cycle([1, 4, 2]).__next__]
    assert 10 <= compare_over_sizes(costing(10, 2), noisy).incumbent <= 11


def test_trials_are_stored_under_their_range(workers, records):
    def product(x, builder):
        return matmul(x, builder.read(builder.constant("w", np.linspace(-1, 1, 16 * 24, dtype="f4").reshape(16, 24))))

    graph, context = ranged(product), Context(workers, records, HOST, 1)
    outcome = tune(context, graph, after(8))
    assert {trial.status for trial in outcome.trials} == {OK}
    tuned = last_subject(graph).workload
    stored = next(trial.workload for trial in records.trials() if trial.workload == tuned)
    assert [(x.least, x.typical, x.most) for x in stored.dag.symbols] == [(0, 75, 300)]
    assert not records.best(last_subject(ranged(product, most=301)).workload, context.key)
