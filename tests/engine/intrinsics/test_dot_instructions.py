"""Each x86 and Arm dot product, applied by hand to a matrix product with remainders, against NumPy."""

import numpy as np
import pytest

from tests.engine.cpus import CPUS, run_on
from tilewright.build.cpu_features import needed_features
from tilewright.codegen.kernel import build_kernel, listing
from tilewright.errors import IllegalStep
from tilewright.intrinsics import INTRINSICS
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Reorder, Split, Tensorize
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.expr import Load, rewrite
from tilewright.tensor.workload import Workload

NATIVE = [x for x in INTRINSICS.values() if "simd128" not in x.features]
ALL = [x for x in NATIVE if x.pattern.rank == 1 and len(x.layouts) == 2 and x.pattern.body.code]
SATURATING = [intrinsic for intrinsic in ALL if intrinsic.name.endswith("pmaddubsw")]
ROWS, DEPTH, COLUMNS = 3, 11, 21


def each_of(intrinsics):
    return pytest.mark.parametrize("intrinsic", intrinsics, ids=lambda intrinsic: intrinsic.name)


def tensorized(intrinsic, outer=("i", "j.0", "r.0")):
    pattern = intrinsic.pattern
    left, right = pattern.loads()
    a, b, r = te.placeholder((ROWS, DEPTH), left.dtype), te.placeholder((DEPTH, COLUMNS), right.dtype), te.axis(DEPTH)

    def element(i, j):
        operands = {left.tensor: a[i, r], right.tensor: b[r, j]}
        (value,) = rewrite(pattern.expressions(), lambda x: operands[x.tensor] if isinstance(x, Load) else x)
        return te.sum(value, r)

    c = te.compute((ROWS, COLUMNS), element)
    steps = (
        Split("sum2", "j", (pattern.size,)),
        Split("sum2", "r", (pattern.reduce_axes[0].extent,)),
        Reorder("sum2", (*outer, "j.1", "r.1")),
        Tensorize("sum2", "j.1", intrinsic.name),
    )
    return Workload.of(Dag((a, b), (c,))), Schedule(steps=steps)


def cpu_with(intrinsic):
    return next(target for target in CPUS.values() if intrinsic.runs_on(target))


@each_of(ALL)
def test_the_instruction_is_selected(intrinsic):
    assert intrinsic.name.partition(".")[2] in listing(*tensorized(intrinsic), cpu_with(intrinsic)).assembly


@each_of([x for x in NATIVE if x.pattern.rank and not x.by_warp])
def test_a_library_asks_its_cpu_for_the_instruction(intrinsic):
    """A feature that `build/cpu_features.py` lacks would end in an illegal instruction, and not in a status."""
    assert set(intrinsic.features) - {"sse2"} <= set(needed_features(cpu_with(intrinsic)))


@each_of([intrinsic for intrinsic in ALL if intrinsic not in SATURATING])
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


@each_of(SATURATING)
def test_pairs_of_bytes_saturate_as_their_pattern_says(intrinsic):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (ROWS, DEPTH, 2), np.uint8), rng.integers(-128, 128, (DEPTH, COLUMNS, 2), np.int8)
    pairs = np.einsum("irn,rjn->ijr", a.astype(np.int32), b)
    assert pairs.min() < -(2**15) < 2**15 < pairs.max()
    words = [a.view(np.uint16)[..., 0], b.view(np.int16)[..., 0]]
    (found,) = run_on(cpu_with(intrinsic), *tensorized(intrinsic), words)
    np.testing.assert_array_equal(found, pairs.clip(-(2**15), 2**15 - 1).sum(-1))


def test_a_plain_sum_of_products_cannot_be_made_to_saturate():
    workload, schedule = tensorized(INTRINSICS["avx2.pmaddwd"])
    steps = (*schedule.steps[:-1], Tensorize("sum2", "j.1", "avx2.pmaddubsw"))
    with pytest.raises(IllegalStep, match="and sum2 does not"):
        Schedule(steps=steps).state(workload)


def test_the_sums_may_leave_the_registers_between_instructions():
    intrinsic = INTRINSICS["sse2.pmaddwd"]
    a, b = (np.arange(n * DEPTH, dtype=np.int16).reshape(n, DEPTH) for n in (ROWS, COLUMNS))
    (found,) = run_on(CPUS["sse2"], *tensorized(intrinsic, ("r.0", "i", "j.0")), [a, b.T])
    np.testing.assert_array_equal(found, a.astype(np.int32) @ b.T)


def test_a_target_without_the_instruction_refuses_it():
    with pytest.raises(IllegalStep, match=r"avx512\.vpdpbusd, an instruction that x86-64-v3 does not have"):
        build_kernel(*tensorized(INTRINSICS["avx512.vpdpbusd"]), CPUS["avx2"], "kernel")
