"""Kernels as WebAssembly give what the evaluator gives, and the bench sees those that do not."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.codegen.operations import TYPES, assert_same, operations_case
from tests.engine.kernels import constants_for, dag_for
from tests.engine.schedule.random_programs import random_workload, varying_workload
from tests.engine.schedule.test_random_steps import check, stepped
from tilewright.codegen.kernel import build_kernel, listing
from tilewright.devices.device import BEYOND_OUTPUTS, Call, Program, Tensors
from tilewright.devices.native import Placed
from tilewright.devices.node.bench import NodeBench
from tilewright.planning.space import Space
from tilewright.schedule import Schedule
from tilewright.targets import load_target
from tilewright.tensor import Dag, Workload, te

WEB = load_target("wasm32")


@pytest.fixture(scope="module")
def bench():
    bench = NodeBench(WEB)
    yield bench
    bench.node.close()


def ran(bench, kernel, inputs):
    dag = dag_for(kernel.workload, inputs)
    given = [t.storage.store(x) for t, x in zip(dag.inputs, inputs, strict=True) if not t.constant]
    tensors = Tensors(given, [np.zeros(t.bytes, np.uint8) for t in dag.outputs], dag.bytes)
    return bench.load(kernel, Placed(constants_for(kernel, inputs)), tensors).run()


def outputs_of(bench, kernel, inputs):
    result, outputs = ran(bench, kernel, inputs), dag_for(kernel.workload, inputs).outputs
    assert not result.mishap
    return [t.storage.restore(x.view(t.dtype.numpy), t.shape) for t, x in zip(outputs, result.outputs, strict=True)]


def by_rule(inputs, outputs):
    workload = Workload.of(Dag(tuple(inputs), tuple(outputs)))
    return workload, Space(workload, WEB, 1).first().schedule


@pytest.mark.parametrize("dtype", TYPES)
def test_every_operation_follows_the_evaluator_with_no_library(bench, dtype):
    workload, inputs, expected = operations_case(dtype)
    for schedule in (Schedule(), Space(workload, WEB, 1).first().schedule):
        assert_same(outputs_of(bench, build_kernel(workload, schedule, WEB), inputs), expected)


def test_every_float16_converts_exactly_and_ties_go_to_even(bench):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    with np.errstate(all="ignore"):
        middles = (exact + np.roll(exact, -1)) / 2
        middles[0x7BFF] = 65520
        singles = np.concatenate(
            [exact, middles, np.nextafter(middles, np.float32(0)), middles * np.float32(1 + 2**-23)]
        )
        expected = [exact, singles.astype(np.float16)]
    a, b = te.placeholder(halves.shape, "float16"), te.placeholder(singles.shape)
    casts = te.compute(a.shape, lambda i: a[i].astype("float32")), te.compute(b.shape, lambda i: b[i].astype("float16"))
    found = outputs_of(bench, build_kernel(*by_rule([a, b], casts), WEB), [halves, singles])
    assert_same(found, expected)
    assert np.signbit(found[0][0x8000]) and np.signbit(found[1][0x8000])


def test_a_clamp_takes_the_quick_instructions_and_keeps_a_nan(bench):
    x, given = te.placeholder((8,)), np.float32([np.nan, -np.inf, -1, 0, 3, 7, np.inf, np.nan])
    workload, schedule = by_rule([x], [te.compute(x.shape, lambda i: te.minimum(6, te.maximum(x[i], 0)))])
    assert_same(outputs_of(bench, build_kernel(workload, schedule, WEB), [given]), [np.clip(given, 0, 6)])
    assert all(f"f32x4.{name}" in listing(workload, schedule, WEB).assembly for name in ("pmin", "pmax"))


def test_a_product_of_bytes_takes_the_dot_instruction_and_constant_offsets(bench):
    x, w, r = te.placeholder((9, 64), "int8"), replace(te.placeholder((64, 24), "int8"), constant=True), te.axis(64)
    total = te.compute((9, 24), lambda i, j: te.sum(x[i, r].astype("int32") * w[r, j].astype("int32"), r))
    workload, schedule = by_rule([x, w], [total])
    a, b = (np.random.default_rng(0).integers(-128, 128, t.shape, np.int8) for t in (x, w))
    assert_same(outputs_of(bench, build_kernel(workload, schedule, WEB), [a, b]), [np.int32(a) @ np.int32(b)])
    words = " ".join(listing(workload, schedule, WEB).assembly.split())
    assert "i32x4.dot_i16x8_s" in words and "v128.load 16" in words


def test_a_reversed_tensor_may_be_longer_than_its_own_address(bench):
    """Its pointer would wrap round if it stood that far before the tensor, and a load's offset does not."""
    x = te.placeholder((3 << 20,))
    workload, schedule = by_rule([x], [te.compute(x.shape, lambda i: x[x.size - 1 - i])])
    given = np.arange(x.size, dtype=np.float32)
    assert_same(outputs_of(bench, build_kernel(workload, schedule, WEB), [given]), [given[::-1]])


@pytest.mark.parametrize(("draw", "count"), [(random_workload, 12), (varying_workload, 4)])
def test_random_schedules_keep_the_result(bench, draw, count):
    for seed in range(count):
        workload, schedule, _ = stepped(seed, draw)
        for own in (schedule, Space(workload, WEB, 1).realise({"variant": "direct"}, random.Random(seed)).schedule):
            check(workload, own, WEB, seed, lambda kernel, inputs: outputs_of(bench, kernel, inputs))


def test_the_bench_sees_a_stray_write_and_a_trap(bench):
    def filling(size):
        x = te.placeholder((4,))
        return build_kernel(*by_rule([x], [te.compute((size,), lambda i: x[i % 4])]), WEB)

    def mishap(size):
        return ran(bench, replace(filling(size), workload=filling(4).workload), [np.ones(4, np.float32)]).mishap

    assert mishap(8) == BEYOND_OUTPUTS
    bench.recover()
    assert "trapped" in mishap(1 << 24)
    bench.recover()
    assert not mishap(4)


def test_a_program_times_each_call_whose_guard_is_set(bench):
    x = te.placeholder((1 << 12,))
    workload, schedule = by_rule([x], [te.compute(x.shape, lambda i: te.exp(x[i]))])
    options = tuple(build_kernel(workload, own, WEB) for own in (schedule, Schedule()))
    calls = tuple(Call(options, (None,), (64,), (64 + x.bytes,), guard) for guard in (None, 0, 1))
    seconds = bench.load_program(Program(calls, 64 + 2 * x.bytes, ((0, np.uint8([0, 1])),))).time([0, 0, 1])
    assert seconds[1] < min(seconds[0], seconds[2])
