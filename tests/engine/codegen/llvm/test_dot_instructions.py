"""Each x86 and Arm dot product, applied by hand to a matrix product with remainders, against NumPy."""

import numpy as np
import pytest

from tests.engine.cpus import CPUS, run_on
from tilewright.codegen.kernel import build_kernel, listing
from tilewright.errors import IllegalStep
from tilewright.schedule.intrinsics import INTRINSICS, neon, x86
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Reorder, Split, Tensorize
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.workload import Workload

each_intrinsic = pytest.mark.parametrize("intrinsic", [*x86.FAMILY, *neon.FAMILY], ids=lambda intrinsic: intrinsic.name)
ROWS, DEPTH, COLUMNS = 3, 11, 21


def tensorized(intrinsic, outer=("i", "j.0", "r.0")):
    pattern = intrinsic.pattern
    left, right = (load.dtype for load in pattern.loads())
    a, b, r = te.placeholder((ROWS, DEPTH), left), te.placeholder((DEPTH, COLUMNS), right), te.axis(DEPTH)
    c = te.compute(
        (ROWS, COLUMNS), lambda i, j: te.sum(a[i, r].astype(pattern.dtype) * b[r, j].astype(pattern.dtype), r)
    )
    steps = (
        Split("sum2", "j", (pattern.size,)),
        Split("sum2", "r", (pattern.reduce_axes[0].extent,)),
        Reorder("sum2", (*outer, "j.1", "r.1")),
        Tensorize("sum2", "j.1", intrinsic.name),
    )
    return Workload.of(Dag((a, b), (c,))), Schedule(steps=steps)


def cpu_with(intrinsic):
    return next(target for target in CPUS.values() if intrinsic.runs_on(target))


@each_intrinsic
def test_the_instruction_is_selected(intrinsic):
    assert intrinsic.name.partition(".")[2] in listing(*tensorized(intrinsic), cpu_with(intrinsic)).assembly


@each_intrinsic
def test_extreme_values_do_not_saturate(intrinsic):
    workload, schedule = tensorized(intrinsic)
    rng, arrays = np.random.default_rng(0), []
    for tensor in workload.dag.inputs:
        low, high = (-128, 128) if tensor.dtype.is_float else (tensor.dtype.lowest, tensor.dtype.highest)
        arrays.append(rng.integers(low, high + 1, tensor.shape))
        lines = arrays[-1] if len(arrays) == 1 else arrays[-1].T
        lines[0], lines[1] = low, high
    typed = [array.astype(tensor.dtype.numpy) for array, tensor in zip(arrays, workload.dag.inputs, strict=True)]
    (found,) = run_on(cpu_with(intrinsic), workload, schedule, typed)
    np.testing.assert_array_equal(found, (arrays[0] @ arrays[1]).astype(found.dtype))


def test_the_sums_may_leave_the_registers_between_instructions():
    intrinsic = INTRINSICS["sse2.pmaddwd"]
    a, b = (np.arange(n * DEPTH, dtype=np.int16).reshape(n, DEPTH) for n in (ROWS, COLUMNS))
    (found,) = run_on(CPUS["sse2"], *tensorized(intrinsic, ("r.0", "i", "j.0")), [a, b.T])
    np.testing.assert_array_equal(found, a.astype(np.int32) @ b.T)


def test_a_target_without_the_instruction_refuses_it():
    with pytest.raises(IllegalStep, match=r"avx512\.vpdpbusd, an instruction that x86-64-v3 does not have"):
        build_kernel(*tensorized(INTRINSICS["avx512.vpdpbusd"]), CPUS["avx2"], "kernel")
