"""Hints for the next block of a large input or output."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.kernels import run_kernel
from tests.engine.planning.test_partition import SAME, kernels
from tilewright.lowering import ir
from tilewright.lowering.pipeline import lower
from tilewright.planning.space import Space
from tilewright.targets.host import host_target
from tilewright.targets.profiles import load_target
from tilewright.targets.target import Cache
from tilewright.tensor.evaluate import evaluate

SMALL_CACHES = (Cache(4 << 10, 64), Cache(64 << 10, 32), Cache(32 << 20, 16))


@pytest.fixture(scope="module")
def workload():
    """A depthwise layer and a pointwise one, between tensors with channels last."""
    lines = [("a", "Conv", "x w", {}), ("b", "Conv", "a v", {**SAME, "group": 32}), ("c", "Conv", "b w", {})]
    lines += [("d", "Conv", "a w", {}), ("e", "Concat", "c c d", {"axis": 2})]
    graph = kernels(lines, {"x": (1, 32, 24, 36)}, {"v": (32, 1, 3, 3), "w": (32, 32, 1, 1)})
    return next(kernel.workload for kernel in graph.kernels if kernel.nodes == ("b", "c"))


def hinted_lines(block, at):
    for statement in block:
        match statement:
            case ir.Prefetch(buffer, byte):
                yield buffer.role, byte.at(at) // 64
            case ir.For(var, start, stop) if any(ir.every(ir.Prefetch, statement.body)):
                for value in range(start, stop):
                    yield from hinted_lines(statement.body, {**at, var: value})
            case ir.If(condition, then, otherwise):
                yield from hinted_lines(then if condition.at(at) >= 0 else otherwise, at)
            case ir.Allocate(_, body):
                yield from hinted_lines(body, at)


@pytest.mark.parametrize("threads", [1, 2])
def test_every_line_beyond_the_first_rows_is_fetched_ahead(workload, threads):
    target = replace(load_target("x86-64-v3"), caches=SMALL_CACHES)
    state = Space(workload, target, threads).realise({"fusion": "rows"}).schedule.state(workload)
    lines, count = set(hinted_lines(lower(state, target).body, {})), workload.dag.outputs[0].bytes // 64
    for role in ("input", "output"):
        assert {(role, line) for line in range(count // 3, count)} <= lines


def test_tensors_that_the_cache_holds_get_no_hints(workload):
    target = load_target("x86-64-v3")
    assert not any(hinted_lines(lower(Space(workload, target, 1).first().schedule.state(workload), target).body, {}))


def test_hints_change_no_result(workload):
    target, rng = replace(host_target(), caches=SMALL_CACHES), np.random.default_rng(0)
    inputs = [rng.standard_normal(tensor.shape, np.float32) for tensor in workload.dag.inputs]
    space = Space(workload, target, 2)
    for candidate in (space.first(), space.sample(random.Random(1))):
        (found,) = run_kernel(workload, candidate.schedule, inputs, target)
        np.testing.assert_allclose(found, evaluate(workload.dag, inputs)[0], atol=1e-3)
