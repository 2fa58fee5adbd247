"""Half-width operands are converted in registers or ahead of the product, whichever a core does sooner."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.kernels import run_kernel
from tilewright.planning.space import Space
from tilewright.targets.host import host_target
from tilewright.targets.profiles import load_target
from tilewright.tensor import Dag, DType, Workload, te
from tilewright.variants.variant import variant_names

AVX2 = load_target("x86-64-v3")


def product(rows, depth, columns, data="float32", weights="float16"):
    x, w = te.placeholder((rows, depth), data), te.placeholder((depth, columns), weights, constant=True)
    r, single = te.axis(depth), DType.FLOAT32
    y = te.compute((rows, columns), lambda i, j: te.sum(x[i, r].astype(single) * w[r, j].astype(single), r))
    return Workload.of(Dag((x, w), (y,)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["widened", "widened data"])
def test_widened_operands_give_the_same_product(name, dtype):
    workload, rng = product(19, 21, 27, dtype, dtype), np.random.default_rng(0)
    x, w = (rng.normal(size=tensor.shape).astype(tensor.dtype.numpy) for tensor in workload.dag.inputs)
    schedule = Space(workload, host_target(), 1).realise({"variant": name}).schedule
    assert schedule.variant == name
    np.testing.assert_allclose(run_kernel(workload, schedule, [x, w])[0], np.float64(x) @ np.float64(w), atol=1e-5)


@pytest.mark.parametrize(
    ("cpu", "rows", "data", "chosen"),
    [
        ("skylake", 4, "float32", "direct"),
        ("skylake", 128, "float32", "widened"),
        ("znver3", 128, "float32", "direct"),
        ("znver3", 128, "float16", "widened data"),
    ],
)
def test_weights_stay_narrow_where_reading_them_binds_or_converting_is_free(cpu, rows, data, chosen):
    assert Space(product(rows, 384, 384, data), replace(AVX2, cpu=cpu), 1).first().schedule.variant == chosen


def test_a_microcontroller_keeps_its_halves():
    assert "widened" not in variant_names(product(64, 32, 32), load_target("cortex-m7"))
