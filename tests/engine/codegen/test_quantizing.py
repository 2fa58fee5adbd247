"""On x86, quantising takes no division and saturates as it packs. Each result is still the one that NumPy gives."""

from functools import partial

import numpy as np
import pytest

from tests.engine.cpus import CPUS, run_on, run_or_recompile
from tilewright.codegen.kernel import listing
from tilewright.codegen.llvm.quantizing import split_reciprocal
from tilewright.graph.operators.quantized import Quantized, quantize
from tilewright.planning.space import Space
from tilewright.schedule import Annotation, Schedule
from tilewright.schedule.steps import Annotate, ComputeInline, Reorder, Split
from tilewright.tensor import Dag, DType, Workload, te


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
@pytest.mark.parametrize(
    ("dtype", "zero", "bounds"),
    [("uint8", 0, None), ("uint8", 142, None), ("int8", -128, None), ("int8", 3, (-8, 7)), ("int16", -77, None)],
)
def test_values_beside_every_tie_and_beyond_all_limits_are_quantised_exactly(cpu, dtype, zero, bounds):
    scale, (low, high) = np.float32(0.04325165), bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    ties = ((np.arange(-300, 300) + 0.5) * scale).astype("f4").view("i4")
    extremes = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e8, -1e8, 2e3, -2e3, 0.0, -0.0, 1e-42, -1e-42]
    x = np.concatenate([np.float32(extremes), *((ties + step).view("f4") for step in range(-2, 3))])
    source = te.placeholder(x.shape)
    parameters = (
        te.compute((), lambda: te.const(scale, DType.FLOAT32)),
        te.compute((), lambda: te.const(zero, DType(dtype))),
    )
    stored, again = (quantize(source, *parameters, DType(dtype), bounds) for _ in range(2))
    workload = Workload.of(Dag((source,), (stored, Quantized(again, *parameters).real())))
    schedule = Space(workload, CPUS[cpu], 1).first().schedule
    assert "divp" not in listing(workload, schedule, CPUS[cpu]).assembly
    with np.errstate(over="ignore"):
        expected = np.nan_to_num(np.rint(x / scale) + zero, nan=low).clip(low, high)
    found, real = run_or_recompile(CPUS[cpu], workload, schedule, [x])
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(real, np.float32(expected - zero) * scale)


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
@pytest.mark.parametrize(("rows", "vectors"), [(7, 1), (5, 2), (2, 3)])
def test_the_rows_of_a_tile_are_packed_together_and_each_is_stored_in_its_place(cpu, rows, vectors):
    width = vectors * CPUS[cpu].lanes(4)
    x, shifts = np.random.default_rng(0).normal(0, 90, (rows, 2 * width)).astype("f4"), np.arange(rows, dtype="f4")
    a, b = te.placeholder(x.shape), te.placeholder(shifts.shape)
    zero = te.compute((), lambda: te.const(100, DType.UINT8))
    stored = quantize(te.compute(x.shape, lambda i, j: a[i, j] + b[i]), None, zero, DType.UINT8)
    workload = Workload.of(Dag((a, b), (stored,)))
    *inner, name = (stage.name for stage in workload.dag.stages)
    tile = Split(name, "j", (width,)), Reorder(name, ("j.0", "i", "j.1"))
    marks = Annotate(name, "i", Annotation.UNROLL), Annotate(name, "j.1", Annotation.VECTORIZE)
    schedule = Schedule("direct", (*map(ComputeInline, inner), *tile, *marks))
    assert listing(workload, schedule, CPUS[cpu]).assembly.count("vpackuswb") == -(-rows * vectors // 4)
    (found,) = run_or_recompile(CPUS[cpu], workload, schedule, [x, shifts])
    np.testing.assert_array_equal(found, (np.rint(x + shifts[:, None]) + 100).clip(0, 255))


@pytest.mark.parametrize(
    ("dtype", "scales", "zeros", "is_fused"),
    [
        ("uint8", (0.04325165, 0.2277824, 0.05525812), (142, 188, 0), True),
        ("int8", (0.1146334, 0.258094, 0.1182198), (-7, 0, -128), True),
        ("uint8", (0.25, 0.25, 0.5), (0, 3, 9), True),
        ("uint8", (0.1, 0.3, 0.2), (128, 128, 128), False),
        ("uint8", (1e6, 1e6, 1e-6), (5, 5, 5), False),
    ],
)
def test_a_residual_sum_is_exact_for_every_pair_of_bytes(dtype, scales, zeros, is_fused):
    """One operand is quantised in the same kernel. The last two have too many ties, and sums beyond int32."""
    (a, b, c), low, high = np.float32(scales), np.iinfo(dtype).min, np.iinfo(dtype).max
    x, y = (each.ravel() for each in np.meshgrid(np.arange(low - 2, high + 3), np.arange(low, high + 1)))
    inputs = [np.float32(x - zeros[0] - 0.25) * a, y.astype(dtype)]
    real, stored = (te.placeholder(x.shape, DType(each.dtype.name)) for each in inputs)
    first, second, last = (
        [te.compute((), partial(te.const, *number)) for number in ((scale, DType.FLOAT32), (zero, DType(dtype)))]
        for scale, zero in zip((a, b, c), zeros, strict=True)
    )
    terms = Quantized(quantize(real, *first, DType(dtype)), *first).real(), Quantized(stored, *second).real()
    total = quantize(te.compute(x.shape, lambda i: terms[0][i] + terms[1][i]), *last, DType(dtype))
    workload = Workload.of(Dag((real, stored), (total,)))
    schedule = Space(workload, CPUS["avx2"], 1).first().schedule
    assert ("vaddps" not in listing(workload, schedule, CPUS["avx2"]).assembly) == is_fused
    sums = np.float32(x.clip(low, high) - zeros[0]) * a + np.float32(y - zeros[1]) * b
    (found,) = run_on(CPUS["avx2"], workload, schedule, inputs)
    np.testing.assert_array_equal(found, (np.rint(sums / c) + zeros[2]).clip(low, high))


def is_exact(scale, high, low):
    """Of every significand whose quotient is anywhere near a tie. A long double holds the fused sum exactly."""
    x = np.arange(2**23, 2**24, dtype=np.int32).astype(np.float32)
    x = x[np.abs(((x / np.float64(scale)).view(np.int64) & 2**29 - 1) - 2**28) < 2**16]
    fused = x.astype(np.longdouble) * high + x * np.float32(low)
    return np.array_equal(fused.astype(np.float32), x / np.float32(scale))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the CPU has no instructions for wider floats")
def test_a_scale_is_refused_exactly_if_some_quotient_would_differ():
    scales = np.random.default_rng(0).uniform(0.001, 1, 400).astype("f4").tolist()
    refused = [scale for scale in scales if split_reciprocal(scale) is None]
    assert 0 < len(refused) < 40
    assert all(is_exact(scale, *split_reciprocal(scale)) for scale in (*sorted({*scales} - {*refused})[:2], 0.25, 3.0))
    high = np.float32(1 / refused[0])
    high = float(high if high < 1 / np.float64(refused[0]) else np.nextafter(high, np.float32(0)))
    assert not is_exact(refused[0], high, 1 / refused[0] - high)
