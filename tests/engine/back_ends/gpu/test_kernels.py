"""The rule's schedules for the kernels that networks are made of, in every precision."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.back_ends.gpu.kit import local_target, run_on_gpu
from tests.engine.back_ends.gpu.test_random_bindings import check
from tests.engine.back_ends.gpu.workloads import PRODUCTS, ROWS, VARYING
from tests.engine.schedule.random_programs import random_inputs
from tilewright.codegen.kernel import listing
from tilewright.lowering.pipeline import lower
from tilewright.planning.space import Space
from tilewright.schedule import Annotation, parameters_in
from tilewright.targets.profiles import load_target
from tilewright.tensor.evaluate import evaluate

H100 = load_target("cuda-sm90")


def schedules(workload, target, choices, count):
    """The first, and random ones. They are made for a large GPU, which splits sums even where this device would not."""
    large = replace(target, gpu=replace(target.gpu, multiprocessors=132), fma_units=H100.fma_units, caches=H100.caches)
    space = Space(workload, large, 1)
    return [space.realise(choices, random.Random(seed) if seed else None).schedule for seed in range(count)]


def check_exactly(workload, target, choices, count):
    """Small whole numbers are exact in every precision and in any order."""
    inputs = random_inputs(workload, 0)
    for schedule in schedules(workload, target, choices, count):
        (found,) = run_on_gpu(workload, schedule, inputs, target)
        np.testing.assert_array_equal(found, *evaluate(workload.dag, inputs), err_msg=schedule.to_python())


@pytest.mark.parametrize("name", PRODUCTS)
def test_tiled_products_are_right(target, name):
    check_exactly(PRODUCTS[name], target, {"variant": "matrix"}, 2)


@pytest.mark.parametrize("name", VARYING)
def test_tiled_products_are_right_at_every_size(target, name):
    (schedule,) = schedules(VARYING[name], target, {"variant": "matrix"}, 1)
    assert any(stage.name.endswith(".shared") for stage in schedule.state(VARYING[name]).stages)
    check(VARYING[name], schedule, target, 0)


@pytest.mark.parametrize("name", VARYING)
def test_a_block_beyond_the_size_does_nothing_else_than_find_that_out(name):
    for launch in lower(Space(VARYING[name], H100, 1).first().schedule.state(VARYING[name]), H100).launches:
        (grid,) = launch.body
        (test,) = grid.body
        assert grid.annotation is Annotation.BLOCK_X and not test.otherwise
        assert test.condition.axes - parameters_in(test.condition.axes) == {grid.var}


def test_cuda_tensor_cores_are_right_at_every_size():
    target = replace(local_target("cuda"), precision="tf32")
    (schedule,) = schedules(VARYING["dense"], target, {"variant": "matrix tf32"}, 1)
    assert "mma.sync" in listing(VARYING["dense"], schedule, target).assembly
    check(VARYING["dense"], schedule, target, 0)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_cuda_tensor_cores_are_right(name, precision):
    target = replace(local_target("cuda"), precision=precision)
    check_exactly(PRODUCTS[name], target, {"variant": f"matrix {precision}"}, 2)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_cuda_tensor_cores_round_to_nearest_and_keep_nans(precision):
    workload, target = PRODUCTS["dense"], replace(local_target("cuda"), precision=precision)
    inputs = [np.random.default_rng(0).uniform(1, 2, tensor.shape).astype(np.float32) for tensor in workload.dag.inputs]
    inputs[0].view(np.uint32)[3, 5] = 0x7FFFFFFF  # the NaN that a GPU makes
    (schedule,) = schedules(workload, target, {"variant": f"matrix {precision}"}, 1)
    (found,), (expected,) = run_on_gpu(workload, schedule, inputs, target), evaluate(workload.dag, inputs)
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    assert np.nanmax(abs(found / expected - 1)) < 2e-4  # dropping the bits would give 7e-4


@pytest.mark.parametrize("name", ROWS)
def test_rows_and_long_sums_are_right(target, name):
    workload = ROWS[name]
    inputs = [np.random.default_rng(0).random(tensor.shape, np.float32) for tensor in workload.dag.inputs]
    for schedule in schedules(workload, target, {}, 2):
        (found,), (expected,) = run_on_gpu(workload, schedule, inputs, target), evaluate(workload.dag, inputs)
        np.testing.assert_allclose(found, expected, 0, 1e-4 * abs(expected).max(), err_msg=schedule.to_python())


@pytest.mark.parametrize(("name", "launches"), [("softmax", 1), ("layer norm", 1), ("matrix-vector", 1), ("total", 2)])
def test_first_schedules_fuse_rows_and_split_long_sums(name, launches):
    assert len(listing(ROWS[name], Space(ROWS[name], H100, 1).first().schedule, H100).launches) == launches


@pytest.mark.parametrize(("precision", "instruction"), [("float32", ""), ("tf32", "m16n8k8"), ("fp16", "m16n8k16")])
def test_only_a_narrow_precision_uses_tensor_cores(precision, instruction):
    workload, target = PRODUCTS["deep"], replace(H100, precision=precision)
    ptx = listing(workload, Space(workload, target, 1).first().schedule, target).assembly
    assert ptx.partition("mma.sync.aligned.")[2].partition(".")[0] == instruction
    assert "st.shared.v4" in ptx
