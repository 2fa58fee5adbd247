"""The default rule for CPUs: what it proposes is legal, and has the shape that makes it fast."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.kernels import run_kernel, vector_widths
from tests.engine.planning.test_partition import SAME, kernels
from tilewright.codegen.kernel import listing
from tilewright.lowering.ir import For, If, statements
from tilewright.lowering.pipeline import lower
from tilewright.planning.space import Space
from tilewright.schedule.nests import nests
from tilewright.targets.profiles import load_target
from tilewright.tensor.evaluate import evaluate

AVX2, AVX512 = load_target("x86-64-v3"), load_target("x86-64-v4")


def last_workload(*model):
    return kernels(*model).kernels[-1].workload


def product(rows=197, depth=64, columns=44):
    return last_workload([("y", "MatMul", "x w", {})], {"x": (rows, depth)}, {"w": (depth, columns)})


def block():
    lines = [("a", "Conv", "x u", {}), ("b", "Conv", "a v", {**SAME, "group": 48}), ("c", "Conv", "b w", {})]
    return last_workload(lines, {"x": (1, 8, 13, 15)}, {"u": (48, 8, 1, 1), "v": (48, 1, 3, 3), "w": (24, 48, 1, 1)})


def attention():
    lines = [("s", "MatMul", "q k", {}), ("p", "Softmax", "s", {}), ("y", "MatMul", "p v", {})]
    return last_workload(lines, {"q": (3, 67, 20), "k": (3, 20, 67), "v": (3, 67, 20)})


def pooled():
    lines = [("a", "Conv", "x w", {}), ("y", "GlobalAveragePool", "a", {})]
    return last_workload(lines, {"x": (1, 40, 7, 7)}, {"w": (36, 40, 1, 1)})


def grouped(groups, inputs, outputs):
    lines = [("a", "Conv", "x u", {}), ("y", "Conv", "a w", {**SAME, "group": groups, "strides": [1, 2]})]
    weights = {"u": (groups * inputs, 3, 1, 1), "w": (groups * outputs, inputs, 3, 3)}
    return last_workload([*lines, ("z", "GlobalMaxPool", "y", {})], {"x": (1, 3, 6, 11)}, weights)


def narrow_groups():
    return grouped(8, 4, 4)


def odd_groups():
    return grouped(3, 5, 26)


def mirrored_colours():
    lines = [("a", "Conv", "x u", {}), ("b", "Pad", "a p", {"mode": "reflect"}), ("y", "Conv", "b w", {})]
    constants = {"u": (40, 2, 1, 1), "p": np.int64([0, 0, 2, 2] * 2), "w": (3, 40, 5, 5)}
    return last_workload(lines, {"x": (1, 2, 9, 11)}, constants)


@pytest.mark.parametrize("make", [product, block, attention, pooled, narrow_groups, odd_groups, mirrored_colours])
def test_any_choices_give_a_legal_schedule_and_the_right_result(make):
    workload, rng = make(), random.Random(0)
    inputs = [np.random.default_rng(n).standard_normal(t.shape, np.float32) for n, t in enumerate(workload.dag.inputs)]
    (expected,) = evaluate(workload.dag, inputs)
    for target in vector_widths():
        space = Space(workload, target, 2)
        candidates = [space.sample(rng) for _ in range(25)]
        assert all(space.realise(x.choices).schedule == x.schedule for x in candidates[:5])
        for candidate in (space.first(), candidates[0]):
            (found,) = run_kernel(workload, candidate.schedule, inputs, target)
            assert np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max(), candidate.choices


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_awkward_extents_leave_no_test_in_a_reducing_loop(target):
    workload = product()
    function = lower(Space(workload, target, 1).first().schedule.state(workload), target)
    reducing = [x for x in statements(function.body) if isinstance(x, For) and x.loop == "r.0"]
    static = {x.var for x in statements(function.body) if isinstance(x, For) and x.annotation.is_static}
    assert reducing
    assert all(x.condition.axes <= static for x in statements(reducing) if isinstance(x, If))


def test_a_narrow_last_vector_shares_the_wide_broadcast():
    workload = product(280, 96, 24)
    lines = listing(workload, Space(workload, AVX512, 1).first().schedule, AVX512).assembly.splitlines()
    assert any("vfmadd" in line and "ymm" in line for line in lines)
    assert not [line for line in lines if "vbroadcastss\t%xmm" in line]


@pytest.mark.parametrize("outputs", [12, 24, 50, 160])
def test_no_tile_straddles_two_groups_of_a_convolution(outputs):
    workload = grouped(3, 40, outputs)
    state = Space(workload, AVX512, 1).first().schedule.state(workload)
    (sums,) = [stage for stage in state.stages if 40 in [axis.extent for axis in stage.tensor.reduce_axes]]
    (width,) = [loop.extent for loop in nests(state).stages[sums.name].loops if loop.annotation == "vectorize"]
    assert width > 8
    assert outputs % width == 0


@pytest.mark.parametrize(("depth", "columns", "tile"), [(16, 64, "4x2"), (64, 512, "6x2"), (400, 16, "6x2")])
def test_zen_3_takes_a_small_tile_only_for_a_short_sum_with_few_weights(depth, columns, tile):
    choices = Space(product(240, depth, columns), replace(AVX2, cpu="znver3"), 1).first().choices
    assert [value for name, value in choices.items() if name.endswith(".tile")] == [tile]


def test_a_join_is_copied_row_by_row():
    shapes = {"a": (1, 2, 300), "b": (1, 2, 300), "c": (1, 80, 300)}
    workload = last_workload([("y", "Concat", "a b c", {"axis": 1})], shapes)
    (nest,) = nests(Space(workload, AVX2, 1).first().schedule.state(workload)).stages.values()
    assert nest.loops[-1].name == "k.2"


def test_a_large_map_is_transformed_in_blocks_that_fit_the_cache():
    weights = np.random.default_rng(0).standard_normal((32, 64, 3, 3), np.float32)
    workload = last_workload([("y", "Conv", "x w", SAME)], {"x": (1, 64, 224, 224)}, {"w": weights})
    schedule = Space(workload, AVX512, 1).first().schedule
    function = lower(schedule.state(workload), AVX512)
    assert schedule.variant.startswith("winograd")
    assert function.scratch_for(1) <= 2 * AVX512.caches[1].bytes


@pytest.mark.parametrize(("rows", "threads", "parallel"), [(197, 2, True), (197, 1, False), (1, 2, False)])
def test_only_work_that_pays_for_a_second_thread_gets_one(rows, threads, parallel):
    workload = product(rows)
    state = Space(workload, AVX2, threads).first().schedule.state(workload)
    assert any(loop.annotation == "parallel" for stage in state.stages for loop in stage.loops) is parallel


@pytest.mark.parametrize("target", [AVX2, AVX512])
@pytest.mark.parametrize("tokens", [200, 700])
def test_a_block_of_queries_fills_whole_vectors_and_no_score_is_computed_twice(target, tokens):
    lines = [("s", "MatMul", "q k", {}), ("p", "Softmax", "s", {}), ("y", "MatMul", "p v", {})]
    workload = last_workload(lines, {"q": (2, tokens, 32), "k": (2, 32, tokens), "v": (2, tokens, 32)})
    state = Space(workload, target, 1).realise({"lanes": "rows"}).schedule.state(workload)
    scores = [nest for nest in nests(state).stages.values() if nest.stage.tensor.shape == (2, tokens, tokens)]
    (rows,) = {nest.spans[1].extent for nest in scores}
    assert rows % target.lanes(4) == 0


def test_long_attention_takes_keys_and_values_in_order_past_one_tile_of_queries():
    lines = [("s", "MatMul", "q k", {}), ("p", "Softmax", "s", {}), ("y", "MatMul", "p v", {})]
    workload = last_workload(lines, {"q": (2, 1200, 64), "k": (2, 64, 1200), "v": (2, 1200, 64)})
    schedule = Space(workload, AVX2, 1).first().schedule
    bound = nests(schedule.state(workload))
    scores = [nest for nest in bound.stages.values() if nest.stage.tensor.shape == (2, 1200, 1200)]
    assert (schedule.variant, {nest.spans[1].extent for nest in scores}) == ("deferred", {24})
    assert [bound.storage[f"in{n}.local"].strides.index(1) for n in range(3)] == [1, 1, 1]


def test_a_long_formula_after_a_product_is_right_in_whole_tiles_and_in_the_last():
    lines = [("a", "MatMul", "x w", {}), ("b", "Erf", "a", {}), ("y", "Mul", "a b", {})]
    workload = last_workload(lines, {"x": (17, 5)}, {"w": (5, 72)})
    inputs = [np.random.default_rng(n).standard_normal(t.shape, np.float32) for n, t in enumerate(workload.dag.inputs)]
    for target in vector_widths():
        (found,) = run_kernel(workload, Space(workload, target, 1).first().schedule, inputs, target)
        np.testing.assert_allclose(found, evaluate(workload.dag, inputs)[0], atol=1e-5)
