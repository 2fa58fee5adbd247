"""AMX against NumPy: on a model of its instructions, and on the CPU itself if it has them."""

import os
import random
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright
from tests.engine.cpus import CPUS
from tests.engine.importers.onnx.models import Constant, one_node
from tests.engine.kernels import THREADS, call_fenced, constants_for, run_built, status_of
from tests.engine.variants.dots.products import convolution, matrices
from tests.engine.variants.test_varying_sizes import one_kernel
from tilewright.build.entry import entry_source
from tilewright.codegen.kernel import build_kernel, listing
from tilewright.devices.cpu import obstacle
from tilewright.devices.recompiled import can_recompile, recompiled
from tilewright.graph.operators import matmul
from tilewright.intrinsics.amx import without_amx
from tilewright.planning.pipeline import Member, checked_contents
from tilewright.planning.space import Space
from tilewright.schedule.steps import Tensorize
from tilewright.targets import host_target
from tilewright.tensor import DType

AMX = CPUS["amx"]
U8S8, S8, U8 = ("uint8", "int8"), ("int8",) * 2, ("uint8",) * 2
LAYERS = {
    "whole tiles": matrices(U8S8, 64, 512, 64),
    "remainders": matrices(S8, 37, 128, 43),
    "one step": matrices(U8, 16, 64, 16),
    "convolution": convolution(U8S8, 64, 32, 17, 3),
}

pytestmark = pytest.mark.skipif(not can_recompile(AMX), reason="the CPU lacks AVX2")


def with_amx(workload, target=AMX, threads=THREADS, variant="direct", rng=None):
    space = Space(workload, target, threads)
    options = space.realise({"variant": variant}).options.items()
    choices = {name: option for name, own in options for option in own if str(option).startswith("amx.")}
    schedule = space.realise({"variant": variant, **choices}, rng).schedule
    return schedule if uses_amx(schedule) else None


def uses_amx(schedule):
    return any(isinstance(step, Tensorize) and step.intrinsic.startswith("amx.") for step in schedule.steps)


def kernels(workload, schedule, target=AMX):
    kernel = build_kernel(workload, schedule, target)
    return [recompiled(kernel, target, host_target()), *[kernel] * (not obstacle(target))]


def results(workload, schedule, inputs, target=AMX):
    return [run_built(own, inputs, call_fenced)[0] for own in kernels(workload, schedule, target)]


def check(layer, schedule):
    inputs = layer.inputs(np.random.default_rng(0))
    for found in results(layer.workload, schedule, inputs):
        np.testing.assert_array_equal(found, layer.expected(inputs), err_msg=str(schedule))


@pytest.mark.parametrize("name", LAYERS)
def test_integer_products_are_exact(name):
    check(LAYERS[name], with_amx(LAYERS[name].workload))


@pytest.mark.parametrize("seed", range(int(os.environ.get("AMX_SEEDS", 1))))
def test_random_schedules_are_exact(seed):
    rng = random.Random(seed)
    types, rows, depth, columns = map(rng.choice, ([U8S8, S8, U8], [16, 33, 49, 80], [64, 192, 320], [16, 24, 70]))
    layer = matrices(types, rows, depth, columns, transpose_b=rng.random() < 0.5)
    layer = convolution(types, 64, columns, 17, rng.choice([1, 3])) if seed % 3 == 2 else layer
    check(layer, next(filter(None, (with_amx(layer.workload, rng=rng) for _ in range(100)))))


def test_bfloat16_products_are_summed_in_float32():
    layer, target = matrices(("float32",) * 2, 35, 96, 32), replace(AMX, precision="bf16")
    inputs = [x.astype(ml_dtypes.bfloat16).astype(np.float32) for x in layer.inputs(np.random.default_rng(0))]
    for found in results(layer.workload, with_amx(layer.workload, target, variant="dot bf16"), inputs, target):
        np.testing.assert_allclose(found, layer.expected(inputs), atol=1e-4)


def test_the_number_of_rows_may_vary():
    weights = np.random.default_rng(0).integers(-128, 128, (128, 32), np.int8)
    workload, arguments = one_kernel((range(1, 40), 128), DType.UINT8, lambda x, constant: matmul(x, constant(weights)))
    for own in kernels(workload, with_amx(workload)):
        for inputs in map(arguments, (1, 17, 32, 39)):
            np.testing.assert_array_equal(run_built(own, inputs, call_fenced)[0], inputs[0].astype(np.int32) @ weights)


def test_the_sums_stay_in_their_registers_and_each_operand_is_loaded_once():
    workload = matrices(U8S8, 64, 2048, 64).workload
    blocks = re.split(r"\n\.LBB|\tj[a-z]+\t", listing(workload, with_amx(workload), AMX).assembly)
    (loop,) = (block for block in blocks if "tdpbusd" in block)
    assert loop.count("tileloadd") == loop.count("tdpbusd") and "tilestored" not in loop and "zmm" not in loop


@pytest.mark.parametrize("name", ["whole tiles", "remainders"])
def test_it_changes_no_schedule_that_has_not_been_timed(name):
    starts = [Space(LAYERS[name].workload, target, 1).starts() for target in (AMX, without_amx(AMX))]
    assert [x.schedule for x in starts[0]] == [x.schedule for x in starts[1]]


def test_a_kernel_that_linux_refuses_the_tiles_returns_a_status():
    layer = LAYERS["one step"]
    target = replace(CPUS["avx2"], features=(*CPUS["avx2"].features, "+amx-tile", "+amx-int8"))
    kernel = build_kernel(layer.workload, with_amx(layer.workload, target, 1), target)
    inputs = layer.inputs(np.random.default_rng(0))
    buffers = [inputs[0], *constants_for(kernel, inputs), np.zeros(256, np.int32), np.zeros(1 << 16, np.uint8)]
    assert status_of(kernel, buffers) == (0 if host_target().has("amx-tile") else 2)


def test_a_quantised_layer_is_checked_and_linked(tmp_path):
    weights = np.random.default_rng(0).integers(-128, 128, (128, 48), np.int8)
    numbers = np.float32(0.1), np.uint8(100), weights, np.float32(0.01), np.int8(0), np.float32(2), np.uint8(9)
    case = one_node("QLinearMatMul", np.zeros((49, 128), np.uint8), *map(Constant, numbers))
    onnx.save(case.model, tmp_path / "layer.onnx")
    with tilewright.load(tmp_path / "layer.onnx", target=AMX.name, threads=THREADS) as model:
        (kernel,) = model.kernels
        kernel.pin(with_amx(kernel._workload))
        manifest = model.export(tmp_path / "out")
        source = entry_source(checked_contents([Member("layer", model._open().planner)])[0], "layer", None)
    assert "amx-int8" in manifest["cpu_features"] and "}, 1, &preparing[0]}" in source
    assert "1 of 1 kernels checked" in (tmp_path / "out/report.md").read_text()
