"""Kernels printed as C99, built by a strict compiler, give what the evaluator gives."""

import ctypes
import random
import subprocess

import numpy as np
import pytest

from tests.engine.codegen.operations import TYPES, assert_same, operations_case
from tests.engine.kernels import constants_for, dag_for, fenced
from tests.engine.schedule.random_programs import random_inputs, random_workload, varying_workload, with_random_steps
from tests.engine.schedule.test_random_steps import check, stepped
from tilewright.codegen.c.portable import portable_source
from tilewright.codegen.kernel import build_kernel
from tilewright.schedule.schedule import Schedule
from tilewright.targets.host import host_target
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.evaluate import evaluate
from tilewright.tensor.workload import Workload

STRICT = ["-std=c99", "-pedantic-errors", "-fsanitize=signed-integer-overflow", "-fsanitize-undefined-trap-on-error"]


def run_as_c(workload, schedule, inputs, folder, flags=STRICT):
    """The status and the outputs."""
    return run_built_as_c(build_kernel(workload, schedule, host_target(), "kernel"), inputs, folder, flags)


def run_built_as_c(kernel, inputs, folder, flags=STRICT):
    dag, library = dag_for(kernel.workload, inputs), folder / f"{kernel.workload.hash}.so"
    if not library.exists():
        source = portable_source({"kernel": kernel.function}).encode()
        subprocess.run(["cc", *flags, "-shared", "-fPIC", "-xc", "-", "-lm", "-o", library], input=source, check=True)
    given = [t.storage.store(x) for t, x in zip(dag.inputs, inputs, strict=True) if not t.constant]
    outputs = [fenced(np.full(tensor.bytes, 0xFF, np.uint8)) for tensor in dag.outputs]
    scratch = np.full(kernel.function.scratch_for(1), 0xFF, np.uint8)
    arrays = [*map(fenced, given), *constants_for(kernel, inputs), *outputs, scratch]
    status = ctypes.CDLL(library).kernel((ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays)), None)
    return status, [
        t.storage.restore(x.view(t.dtype.numpy), t.shape) for t, x in zip(dag.outputs, outputs, strict=True)
    ]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_operation_follows_the_evaluator(dtype, tmp_path):
    workload, inputs, expected = operations_case(dtype)
    assert_same(run_as_c(workload, Schedule(), inputs, tmp_path)[1], expected)


def test_random_steps_keep_the_result(tmp_path):
    for seed in range(40):
        rng = random.Random(seed)
        workload = random_workload(rng)
        schedule = Schedule(steps=with_random_steps(Schedule().state(workload), rng).steps)
        inputs = random_inputs(workload, seed)
        status, found = run_as_c(workload, schedule, inputs, tmp_path)
        assert status == 0
        assert_same(found, evaluate(workload.dag, inputs), f"seed {seed}")


def test_one_kernel_is_right_at_every_size(tmp_path):
    def run(kernel, inputs):
        status, outputs = run_built_as_c(kernel, inputs, tmp_path)
        assert status == 0
        return outputs

    for seed in range(8):
        check(*stepped(seed, varying_workload), seed, run)


@pytest.mark.parametrize(("index", "status"), [(3, 0), (4, 1), (-1, 1), (1 << 32, 1)])
def test_an_index_out_of_range_fails_the_kernel(index, status, tmp_path):
    table, places = te.placeholder((4,)), te.placeholder((1,), "int64")
    workload = Workload.of(Dag((table, places), (te.compute((1,), lambda i: table[te.checked(places[i], 4)]),)))
    assert run_as_c(workload, Schedule(), [np.ones(4, np.float32), np.array([index])], tmp_path)[0] == status
