"""Stages that keep the rows which the next trip needs: they compute each once, and no result changes."""

import math
import random

import numpy as np
import pytest

from tests.engine.kernels import run_kernel, vector_widths
from tests.engine.planning.test_partition import SAME, kernels
from tests.engine.schedule.random_programs import with_random_steps
from tests.engine.schedule.test_random_steps import check
from tilewright.api.suggestions import suggestions
from tilewright.cost.work import describe
from tilewright.lowering.accesses import accesses_in, values_of
from tilewright.lowering.pipeline import lower
from tilewright.planning.space import Space
from tilewright.schedule import Schedule
from tilewright.schedule.nests import nests
from tilewright.schedule.steps import Annotate, ComputeAt, Pragma, Reorder, Split
from tilewright.targets.profiles import load_target
from tilewright.tensor import Dag, Workload, te
from tilewright.tensor.evaluate import evaluate

AVX2 = load_target("x86-64-v3")


def window(x, taps, stride, before):
    rows, columns = x.shape
    r = te.axis(taps)

    def value(i, j):
        row = i * stride + r - before
        return te.sum(te.select((row >= 0) & (row < rows), x[row, j], 0.0), r)

    return te.compute(((rows + 2 * before - taps) // stride + 1, columns), value)


def chain(shape, *windows):
    x = te.placeholder(shape)
    y = te.compute(shape, lambda i, j: x[i, j] * 2.0)
    for sizes in windows:
        y = window(y, *sizes)
    return Workload.of(Dag((x,), (y,)))


def sliding(workload, *factors):
    """Every stage slides along the second part of the last one's rows."""
    *guests, host = (stage.name for stage in workload.dag.stages)
    steps = [step for name in reversed(guests) for step in (ComputeAt(name, host, "i.1"), Pragma(name, "slide"))]
    return Schedule().state(workload).apply(Split(host, "i", factors), *steps)


def stores_of(function, stage):
    total = 0
    for access in (x for x in accesses_in(function.body) if x.writes and x.place.buffer.name == stage):
        loops = [loop for loop, _ in access.loops]
        grid = dict(zip((x.var for x in loops), np.ix_(*(range(x.start, x.stop) for x in loops)), strict=True))
        made = math.prod((values_of(x, grid) >= 0 for x in access.conditions), start=1)
        total += np.broadcast_to(made, [x.trips for x in loops]).sum()
    return total


@pytest.mark.parametrize(("trips", "repeated_rows"), [(20, 0), (10, 4)])
def test_only_the_rows_between_two_blocks_are_computed_twice(trips, repeated_rows):
    workload = chain((40, 5), (3, 1, 1), (3, 1, 1))
    state, first = sliding(workload, trips, 2), workload.dag.stages[0].name
    assert nests(state).storage[first].size == 6 * 5
    assert stores_of(lower(state, AVX2), first) == (40 + repeated_rows) * 5


@pytest.mark.parametrize("annotation", ["parallel", "unroll"])
def test_nothing_slides_along_a_loop_that_does_not_run_in_turn(annotation):
    workload = chain((12, 5), (3, 1, 1))
    state = sliding(workload, 6, 1).apply(Annotate(workload.dag.outputs[0].name, "i.1", annotation))
    assert not any(nest.slide for nest in nests(state).stages.values())


def test_the_studio_offers_to_slide_only_where_that_takes_effect():
    workload = chain((12, 5), (3, 1, 1))
    guest, host = (stage.name for stage in workload.dag.stages)
    on = sliding(workload, 6, 1)
    off = on.apply(Pragma(guest, "slide", 0))
    for state, values in ((on, [0]), (off, [1]), (off.apply(Annotate(host, "i.1", "parallel")), [])):
        offered = (x.step for x in suggestions(state, guest, None, AVX2) if x.group == "Pragma")
        assert [step.value for step in offered if step.name == "slide"] == values


def slid(seed):
    rng = random.Random(seed)
    windows = [(rng.randint(2, 5), rng.randint(1, 2), rng.randint(0, 1)) for _ in range(rng.randint(1, 2))]
    workload = chain((rng.randint(23, 40), rng.choice((1, 7, 18))), *windows)
    state = with_random_steps(sliding(workload, rng.randint(2, 7), rng.randint(1, 3)), rng)
    return workload, state, rng.choice(vector_widths())


def test_random_steps_on_sliding_stages_keep_the_result():
    programs = {seed: slid(seed) for seed in range(30)}
    slide = {seed: x for seed, x in programs.items() if any(nest.slide for nest in nests(x[1]).stages.values())}
    assert len(slide) >= 5
    for seed, (workload, state, target) in slide.items():
        check(workload, Schedule(steps=state.steps), target, seed)


def stem(size):
    lines = [("a", "Conv", "x u", {**SAME, "strides": [2, 2]}), ("b", "Conv", "a v", {})]
    lines += [
        ("c", "Conv", "b w", {**SAME, "group": 16}),
        ("y", "MaxPool", "c", {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ]
    (kernel,) = kernels(
        lines, {"x": (1, 3, *size)}, {"u": (16, 3, 3, 3), "v": (16, 16, 1, 1), "w": (16, 1, 3, 3)}
    ).kernels
    return kernel.workload


@pytest.mark.parametrize("name", ["x86-64-v4", "aarch64-linux"])
def test_a_large_map_passes_through_a_chain_a_few_rows_at_a_time(name):
    workload, target = stem((640, 200)), load_target(name)
    function = lower(Space(workload, target, 1).first().schedule.state(workload), target)
    assert function.scratch_for(1) <= 16 * (100 * 16 * 4)


def test_a_chain_that_slides_on_two_threads_keeps_a_nan_in_its_windows():
    workload, target = stem((524, 140)), vector_widths()[-1]
    inputs = [np.random.default_rng(n).standard_normal(t.shape, np.float32) for n, t in enumerate(workload.dag.inputs)]
    inputs[0][0, 1, 263, 20] = np.nan
    candidate = Space(workload, target, 2).realise({"variant": "direct", "fusion": "rows", "overlaps": "kept"})
    (found,), (expected,) = run_kernel(workload, candidate.schedule, inputs, target), evaluate(workload.dag, inputs)
    assert candidate.choices["overlaps"] == "kept"
    assert 0 < np.isnan(expected).sum() < 200
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.nanmax(expected))


@pytest.mark.parametrize("loop", ["j", "i"])
def test_the_guest_of_a_sliding_stage_is_priced_for_what_it_computes(loop):
    workload = chain((40, 8), (1, 1, 0), (3, 1, 1))
    guest, middle, host = (stage.name for stage in workload.dag.stages)
    steps = Split(host, "i", (40,)), ComputeAt(middle, host, "i.1"), Pragma(middle, "slide")
    state = Schedule().state(workload).apply(*steps, Reorder(middle, ("j", "i")), ComputeAt(guest, middle, loop))
    repeats = stores_of(lower(state, AVX2), guest) / (40 * 8)
    assert repeats == pytest.approx(3 * describe(state)[guest].fresh, rel=0.1)


@pytest.mark.parametrize("side", [5, 7])
def test_neighbouring_positions_share_the_loads_of_a_long_window(side):
    lines = [("a", "Conv", "x u", {}), ("b", "Conv", "a v", {"pads": [side // 2] * 4, "group": 64})]
    graph = kernels(lines, {"x": (1, 8, 14, 14)}, {"u": (64, 8, 1, 1), "v": (64, 1, side, side)}, outputs=["b"])
    choices = Space(graph.kernels[-1].workload, AVX2, 1).first().choices
    assert next(value for name, value in choices.items() if name.endswith(".tile")) == "7x1"
