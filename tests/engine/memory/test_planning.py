import itertools
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.build.models import HOST, Sketch, compiled, floats, kernel_graph, perceptron
from tests.engine.sampled import load_models
from tilewright.errors import UserError
from tilewright.memory.assignment import assign
from tilewright.memory.limits import memory_limits
from tilewright.memory.packing import Block, Packing, Problem
from tilewright.memory.placement import Budget
from tilewright.memory.plan import DoesNotFit
from tilewright.memory.planning import lay_out
from tilewright.targets.pools import Access, Pool
from tilewright.tensor import te

FAST = Pool("tcm", limit=1024, read_bytes_per_cycle=8, write_bytes_per_cycle=8)
SLOW = Pool("dram", read_bytes_per_cycle=1, write_bytes_per_cycle=1)
WEIGHTS = floats(256, 256)


def plan_memory(*arguments, **options):
    return lay_out(*arguments, **options).plan


def with_pools(*pools):
    return replace(HOST, pools=pools)


def hot_and_cold():
    """Two buffers of 1,024 bytes are live together. One is read 256 times, and the other once."""
    sketch = Sketch("model")
    x = sketch.vector("x", 256)
    hot, cold = sketch.map("hot", lambda v: v + 1, x), sketch.map("cold", lambda v: v * 2, x)
    return compiled(sketch.done(sketch.dense("y", hot, WEIGHTS), sketch.map("z", lambda a, b: a - b, cold, hot)))


def pools_of(plan):
    return {name: buffer.pool for buffer in plan.buffers for name in buffer.holds}


def buffer_of(plan, name):
    return next(buffer for buffer in plan.buffers if name in buffer.holds)


def outputs(model, target, *inputs, **options):
    with load_models([model], target, 1, **options) as library:
        return library.model().run_list(inputs)


def test_the_hot_buffer_takes_the_small_fast_pool_and_the_result_stays_right():
    model, target, x = hot_and_cold(), with_pools(SLOW, FAST), floats(256)
    plan = plan_memory([model], target, 1)
    assert (pools_of(plan)["hot"], pools_of(plan)["cold"]) == ("tcm", "dram")
    assert buffer_of(plan, "hot").read_bytes == 257 * 1024
    assert "'tcm' would save" in buffer_of(plan, "cold").reason
    y, z = outputs(model, target, x)
    np.testing.assert_allclose(y, WEIGHTS @ (x + 1), atol=1e-3)
    np.testing.assert_allclose(z, x - 1, atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"read_bytes_per_cycle": 0.5},
        {"read_latency_cycles": 100},
        {"clock_hz": 1e6},
        {"read_latency_cycles": 10, "access": (Access("cpu", burst_bytes=4),)},
    ],
)
def test_a_change_of_speed_changes_the_plan(change):
    assert pools_of(plan_memory([hot_and_cold()], with_pools(SLOW, replace(FAST, **change)), 1))["hot"] == "dram"


def test_the_stall_time_follows_from_bandwidth_latency_and_burst():
    pool = Pool("ram", "workspace", None, 1e6, 4, 2, 10, 20, (Access("host", 32),))
    usage = plan_memory([hot_and_cold()], with_pools(pool), 1).pools[0]
    read, written = 258 * 1024, 2 * 1024
    assert usage.stall_seconds == pytest.approx((read / 4 + read / 32 * 10 + written / 2 + written / 32 * 20) / 1e6)


def test_a_buffer_goes_only_where_its_target_has_access():
    private = replace(FAST, access=(Access("npu"),))
    assert "tcm" not in pools_of(plan_memory([hot_and_cold()], with_pools(private, SLOW), 1)).values()
    with pytest.raises(UserError, match="access to no workspace pool"):
        plan_memory([hot_and_cold()], with_pools(private), 1)


def test_a_pool_is_aligned_for_any_element_whatever_its_profile_asks():
    sketch = Sketch("model")
    x = sketch.vector("x", 3)
    flags, a = sketch.map("flags", lambda v: v > 0, x), sketch.map("a", lambda v: v + 1, x)
    model = compiled(sketch.done(sketch.node("y", 3, lambda i, f, t: te.select(f[2 - i], t[2 - i], 0.0), flags, a)))
    plan = plan_memory([model], with_pools(Pool("sram", alignment=1)), 1)
    assert (plan.pools[0].pool.alignment, [buffer.offset % 8 for buffer in plan.buffers]) == (8, [0, 0])


def test_a_pin_overrules_speed_and_a_stale_one_is_reported():
    plan = plan_memory([hot_and_cold()], with_pools(SLOW, FAST), 1, pins={"cold": "tcm", "gone": "tcm"})
    assert (pools_of(plan)["hot"], pools_of(plan)["cold"]) == ("dram", "tcm")
    assert buffer_of(plan, "cold").pinned
    assert plan.unused_pins == ("gone",)
    with pytest.raises(UserError, match=r"pinned to 'constants'.*'dram' or 'tcm'"):
        plan_memory([hot_and_cold()], with_pools(SLOW, FAST), 1, pins={"cold": "constants"})


@pytest.mark.parametrize("seed", range(20))
def test_the_assignment_has_the_least_cost_of_all_that_fit(seed):
    rng, limits = random.Random(seed), [10, 14, None]
    blocks = [Block(rng.randint(2, 9), at, at + rng.randint(1, 4)) for at in (rng.randrange(4) for _ in range(7))]
    costs = [sorted(rng.random() for _ in limits) for _ in blocks]

    def height(members):
        return max((sum(blocks[n].size for n in members if blocks[n].lower <= t < blocks[n].upper)) for t in range(8))

    def cost(choice):
        fits = all(height([n for n, p in enumerate(choice) if p == pool]) <= limits[pool] for pool in range(2))
        return sum(row[pool] for row, pool in zip(costs, choice, strict=True)) if fits else np.inf

    best = min(map(cost, itertools.product(range(3), repeat=len(blocks))))
    assert cost(assign(Problem(blocks), costs, limits, lambda x: Packing({}, x.lower_bound, 0))) == pytest.approx(best)


def test_when_nothing_fits_the_message_names_the_pool_the_shortfall_and_the_peak():
    target = with_pools(Pool("sram", limit=1500))
    plan = plan_memory([hot_and_cold()], target, 1)
    assert not plan.fits
    with pytest.raises(DoesNotFit, match=r"'sram' is 548 bytes short.*nodes '(cold|z)'.*'hot' \(1,024 bytes\).*'cold'"):
        load_models([hot_and_cold()], target, 1)


def test_equal_constants_are_stored_once_and_lie_in_order_of_use():
    sketch, other = Sketch("model"), floats(256, 256, seed=1)
    value = sketch.vector("x", 256)
    for name, matrix in (("a", WEIGHTS), ("b", other), ("c", WEIGHTS.copy())):
        value = sketch.dense(name, value, matrix)
    constants = [b for b in plan_memory([compiled(sketch.done(value))], HOST, 1).buffers if b.kind == "constant"]
    assert [(b.offset, b.holds) for b in constants] == [
        (0, ("a:constant0", "c:constant0")),
        (WEIGHTS.nbytes, ("b:constant0",)),
    ]


def test_constants_that_do_not_fit_one_pool_spill_into_the_next():
    graph, reference = perceptron()
    target = with_pools(Pool("rom", "constant", 2000, read_bytes_per_cycle=64), Pool("flash", "constant"))
    plan = plan_memory([compiled(graph)], target, 1)
    assert {usage.pool.name: usage.bytes for usage in plan.pools if usage.pool.kind == "constant"} == {
        "rom": 8 * 40 * 4,
        "flash": 40 * 24 * 4,
    }
    np.testing.assert_allclose(outputs(compiled(graph), target, floats(24))[0], reference(floats(24)), atol=1e-4)


def test_element_wise_results_reuse_their_argument_but_a_reversal_does_not():
    sketch, x = Sketch("model"), floats(64)
    a = sketch.map("a", lambda v: v + 1, sketch.vector("x", 64))
    b = sketch.map("b", lambda v: v * v, a)
    c = sketch.node("c", 64, lambda i, t: t[63 - i], b)
    model = compiled(sketch.done(sketch.map("y", lambda v: -v, c)))
    assert [buffer.holds for buffer in plan_memory([model], HOST, 1).buffers] == [("a", "b"), ("c",)]
    np.testing.assert_allclose(outputs(model, HOST, x)[0], -((x + 1) ** 2)[::-1])


def test_slices_and_concatenations_become_views():
    sketch, x = Sketch("model"), floats(64)
    given = sketch.vector("x", 64)
    joined = sketch.concat("joined", sketch.map("a", lambda v: v + 1, given), sketch.map("b", lambda v: v * 3, given))
    model = compiled(sketch.done(sketch.map("y", lambda v: -v, sketch.slice("middle", joined, 40, 100))))
    plan = plan_memory([model], HOST, 1)
    assert [step.name for step in plan.steps] == ["a", "b", "y"]
    assert plan.pools[0].bytes == 128 * 4
    np.testing.assert_allclose(outputs(model, HOST, x)[0], -np.concatenate([x + 1, x * 3])[40:100])


def test_a_view_is_given_up_when_keeping_the_whole_alive_would_not_fit():
    sketch = Sketch("model")
    big = sketch.map("big", lambda v: v + 1, sketch.vector("x", 256))
    part = sketch.slice("part", big, 0, 16)
    again = sketch.node("again", 256, lambda i, t: t[i % 16] * 2, part)
    model = compiled(sketch.done(sketch.node("y", 16, lambda i, p, q: p[i] + q[255 - i], part, again)))
    assert plan_memory([model], HOST, 1).pools[0].bytes == 2048
    assert plan_memory([model], with_pools(Pool("sram", limit=1100)), 1).pools[0].bytes == 1024 + 64


def test_kernels_are_reordered_to_lower_the_peak():
    sketch = Sketch("model")
    x = sketch.vector("x", 16)
    wide = [sketch.node(f"wide{n}", 1024, lambda i, t, n=n: t[i % 16] + n, x) for n in range(3)]
    narrow = [sketch.node(f"narrow{n}", 16, lambda i, t: t[i * 64] * 2, value) for n, value in enumerate(wide)]
    model = compiled(sketch.done(sketch.map("y", lambda a, b, c: a + b + c, *narrow)))
    assert plan_memory([model], HOST, 1).pools[0].bytes == 4096 + 3 * 64


def test_under_a_limit_a_result_overlaps_the_argument_that_it_has_read():
    sketch, x = Sketch("model"), floats(1026)
    value = sketch.map("a", lambda v: v + 1, sketch.vector("x", 1026))
    grown = sketch.node("grown", 2048, lambda i, t: t[i // 2] + t[i // 2 + 2], value)
    model = compiled(sketch.done(sketch.node("y", 2048, lambda i, t: t[2047 - i], grown)))
    target = with_pools(Pool("sram", limit=8400))
    assert "overlaps 'grown'" in buffer_of(plan_memory([model], target, 1), "a").reason
    np.testing.assert_allclose(outputs(model, target, x)[0], np.repeat(x[:-2] + x[2:] + 2, 2)[::-1], atol=1e-5)


def test_scratch_is_planned_with_the_activations_and_may_use_what_they_leave():
    sketch = Sketch("model")
    a = sketch.map("a", lambda v: v + 1, sketch.vector("x", 2048))
    doubled = te.compute((2048,), lambda i: sketch.read(a)[i] * 2)
    (y,) = sketch.add("y", "Test", {"y": te.compute((2048,), lambda i: doubled[2047 - i] + doubled[i])})
    graph, target = sketch.done(y), with_pools(Pool("sram", limit=10_000))
    plan = plan_memory([compiled(graph)], target, 1)
    assert [(b.name, b.bytes) for b in plan.at_peak(plan.pools[0])] == [("a", 8192), ("y:scratch", 8192)]
    allowed = memory_limits(kernel_graph(graph), target, 1)
    excesses = [allowed[workload].excess(kernel.function, 1) for workload, kernel in compiled(graph).kernels.items()]
    assert sorted(excesses) == [0, 2 * 8192 - 10_000]
    assert memory_limits(kernel_graph(graph), HOST, 1) == {}


def test_a_plan_pickles_without_the_weights():
    plan = plan_memory([hot_and_cold()], HOST, 1, budget=Budget(10))
    assert len(pickle.dumps(plan)) < 3000
    assert plan.pools[0].optimal


def test_ten_thousand_live_blocks_in_a_chain_are_packed_to_the_bound():
    problem = Problem([Block(64 * (1 + n % 2), n, n + 2) for n in range(10_000)])
    assert problem.height(problem.first_fit(sorted(range(10_000), key=lambda n: n % 2))) == problem.lower_bound == 192
