"""AVX-512 kernels, as the same LLVM IR compiled for this CPU."""

import numpy as np
import pytest

from tests.engine.cpus import CPUS
from tests.engine.intrinsics.test_dot_instructions import ALL, COLUMNS, DEPTH, ROWS, cpu_with, each_of, tensorized
from tests.engine.kernels import call_fenced, run_built
from tests.engine.measure.kit import OnBench
from tests.engine.measure.test_checking import elementwise
from tilewright.codegen.kernel import build_kernel
from tilewright.devices.recompiled import Recompiled, can_recompile, recompiled
from tilewright.measure.cases import make_case
from tilewright.planning.space import Space
from tilewright.targets import host_target
from tilewright.tensor import te

pytestmark = pytest.mark.skipif(not can_recompile(CPUS["avx512"]), reason="the CPU lacks AVX2")


@each_of([intrinsic for intrinsic in ALL if "avx512" in intrinsic.spelling])
def test_each_dot_product_has_a_plain_twin(intrinsic):
    (workload, schedule), target, rng = tensorized(intrinsic), cpu_with(intrinsic), np.random.default_rng(0)
    types = [tensor.dtype.numpy for tensor in workload.dag.inputs]
    if intrinsic.name.endswith("pmaddubsw"):
        a, b = rng.integers(0, 256, (ROWS, DEPTH, 2), np.uint8), rng.integers(-128, 128, (DEPTH, COLUMNS, 2), np.int8)
        expected = np.einsum("irn,rjn->ijr", a.astype(np.int32), b).clip(-(2**15), 2**15 - 1).sum(-1)
        a, b = a.view(types[0])[..., 0], b.view(types[1])[..., 0]
    else:
        a, b = (rng.integers(-128, 128, x.shape).astype(x.dtype.numpy) for x in workload.dag.inputs)
        expected = a.astype(np.float64) @ b.astype(np.float64)
    (found,) = run_built(
        recompiled(build_kernel(workload, schedule, target), target, host_target()), [a, b], call_fenced
    )
    np.testing.assert_array_equal(found, expected)


def test_it_is_the_loop_ir_that_is_judged():
    target, right, other = CPUS["avx512"], elementwise(te.exp, size=37), elementwise(te.tanh, size=37)
    bench, case = Recompiled().open(target, 1), make_case(right, [None])
    kernels = (build_kernel(x, Space(x, target, 1).first().schedule, target) for x in (right, other))
    assert [bool(OnBench(bench, kernel, case).check().fault) for kernel in kernels] == [False, True]
