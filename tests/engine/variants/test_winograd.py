"""Winograd variants against a convolution written in NumPy."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from tests.engine.cpus import CPUS, run_or_recompile
from tests.engine.importers.onnx.models import Constant, one_node
from tests.engine.kernels import run_kernel, vector_widths
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.targets.host import host_target
from tilewright.tensor.evaluate import evaluate
from tilewright.variants.variant import variant, variant_names
from tilewright.variants.winograd.toom_cook import matrices, whole_matrices

RNG = np.random.default_rng(0)


def convolution(channels, filters, extents, taps, **attributes):
    x = RNG.standard_normal((1, channels, *extents), np.float32)
    w = RNG.standard_normal((filters, channels // attributes.get("group", 1), *taps), np.float32)
    (kernel,) = partition(one_node("Conv", x, Constant(w), **attributes).graph()).kernels
    return kernel.workload, x, w


@pytest.mark.parametrize(
    ("make", "outputs", "taps"),
    [
        (make, n - taps + 1, taps)
        for make, most in ((matrices, 8), (whole_matrices, 6))
        for n in range(4, most + 1)
        for taps in range(2, n)
    ],
)
def test_the_matrices_are_exact(make, outputs, taps):
    *three, scale = make(outputs, taps)
    a, g, b = (np.array(matrix, object) for matrix in three)
    assert make is matrices or all(c.denominator == 1 for matrix in (a, g, b) for c in matrix.flat)
    x, w = (np.array([Fraction(int(n)) for n in RNG.integers(-99, 99, size)]) for size in (outputs + taps - 1, taps))
    assert list(a @ ((g @ w) * (b @ x))) == [scale * sum(x[i : i + taps] * w) for i in range(outputs)]


@pytest.mark.parametrize(
    ("channels", "filters", "extents", "taps", "pad", "dilations"),
    [
        (9, 20, (13, 11), (3, 3), 1, (1, 1)),
        (8, 8, (9, 14), (5, 5), 0, (1, 1)),
        (12, 17, (37,), (7,), 3, (1,)),
        (8, 8, (4, 5, 6), (3,) * 3, 1, (1, 1, 1)),
        (9, 20, (17, 23), (3, 3), 2, (2, 3)),
        (8, 9, (12, 19), (3, 3), 0, (1, 2)),
        (8, 16, (101,), (5,), 4, (5,)),
    ],
)
def test_compiled_variants_match_a_direct_sum(channels, filters, extents, taps, pad, dilations):
    workload, x, w = convolution(channels, filters, extents, taps, pads=[pad] * 2 * len(taps), dilations=dilations)
    padded = np.pad(x[0].astype(float), [(0, 0), *[(pad, pad)] * len(taps)])
    spans = [(n - 1) * d + 1 for n, d in zip(taps, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, (channels, *spans))[0]
    windows = windows[(..., *(slice(None, None, d) for d in dilations))]
    expected = np.tensordot(w, windows, (list(range(1, w.ndim)), list(range(-w.ndim + 1, 0))))
    _, *names = variant_names(workload, host_target())
    assert names
    for name, target, threads in zip(names[:3], vector_widths(), itertools.cycle((1, 2)), strict=False):
        schedule = Space(workload, target, threads).realise({"variant": name}).schedule
        (found,) = run_kernel(workload, schedule, [x, w], target)
        assert np.abs(found[0] - expected).max() <= 3e-5 * np.abs(expected).max(), schedule.variant


def test_a_variant_multiplies_less_and_transforms_its_filters_at_build_time():
    workload, _, _ = convolution(64, 64, (26, 26), (3, 3))
    fast = variant(workload, "winograd 4x4")
    assert fast.dag.flops < workload.dag.flops / 2
    assert [tensor.shape for tensor in fast.dag.inputs if tensor.constant] == [(6, 6, 64, 64)]


@pytest.mark.parametrize("attributes", [{"strides": [2, 2]}, {"dilations": [6, 6], "pads": [1] * 4}, {"group": 16}])
def test_other_convolutions_stay_direct(attributes):
    assert variant_names(convolution(16, 16, (12, 12), (3, 3), **attributes)[0], host_target()) == ("direct",)


def integer_convolution(x, w, **attributes):
    (kernel,) = partition(one_node("ConvInteger", x, Constant(w), **attributes).graph()).kernels
    return kernel.workload


def integer_tiles(workload, cpu):
    return [name for name in variant_names(workload, cpu and CPUS[cpu]) if name.startswith("winograd")]


@pytest.mark.parametrize(
    ("types", "channels", "extents", "taps", "stride"),
    [
        ((np.uint8, np.int8), 226, (9, 8), (3, 3), 1),
        ((np.uint8, np.int8), 456, (6, 12), (3, 3), 1),
        ((np.int8, np.int8), 10, (13, 11), (3, 3), 1),
        ((np.uint8, np.uint8), 8, (37,), (4,), 1),
        ((np.int8, np.uint8), 8, (4, 6, 4), (3, 3, 3), 1),
        ((np.uint8, np.int8), 16, (22, 15), (3, 3), 2),
        ((np.int8, np.int8), 8, (50,), (7,), 3),
    ],
)
def test_integer_variants_are_exact_at_the_ends_of_their_types(types, channels, extents, taps, stride):
    """Half of the data and two filters hold one extreme throughout, which gives the largest sums there can be."""
    x, w = (
        RNG.choice([np.iinfo(kind).min, np.iinfo(kind).max], shape).astype(kind)
        for kind, shape in zip(types, [(1, channels, *extents), (9, channels, *taps)], strict=True)
    )
    x[..., : extents[-1] // 2 + 1], w[0], w[1] = x.max(), w.min(), w.max()
    x[..., -3:] = x.min()
    workload = integer_convolution(x, w, pads=[1] * 2 * len(taps), strides=[stride] * len(taps))
    padded = np.pad(x[0].astype(np.int64), [(0, 0), *[(1, 1)] * len(taps)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (channels, *taps))[0]
    windows = windows[(slice(None, None, stride),) * len(taps)]
    expected = np.tensordot(w.astype(np.int64), windows, (list(range(1, w.ndim)), list(range(-w.ndim + 1, 0))))
    names = integer_tiles(workload, None)
    assert names
    for name in names:
        made = variant(workload, name)
        np.testing.assert_array_equal(evaluate(made.dag, [x, *made.constants([w])])[0][0], expected, name)
    if not host_target().has("avx2"):
        pytest.skip("this CPU lacks AVX2")
    for name, threads in zip(integer_tiles(workload, "avx2"), (1, 2, 1), strict=False):
        schedule = Space(workload, CPUS["avx2"], threads).realise({"variant": name}).schedule
        assert schedule.variant == name
        np.testing.assert_array_equal(run_kernel(workload, schedule, [x, w], CPUS["avx2"])[0][0], expected, name)


def test_beside_dot_products_of_bytes_only_a_tile_that_saves_most_of_the_work_is_offered():
    x, w = RNG.integers(0, 256, (1, 64, 12, 8), np.uint8), RNG.integers(-128, 128, (64, 64, 3, 3), np.int8)
    workload = integer_convolution(x, w, pads=[1] * 4)
    assert [integer_tiles(workload, cpu) for cpu in ("vnni", "amx", "dotprod")] == [["winograd 4x4"], [], []]
    schedule = Space(workload, CPUS["vnni"], 1).realise({"variant": "winograd 4x4"}).schedule
    (found,) = run_or_recompile(CPUS["vnni"], workload, schedule, [x, w])
    np.testing.assert_array_equal(found, evaluate(workload.dag, [x, w])[0])


def test_an_integer_tile_whose_sums_could_overflow_is_not_offered():
    def tiles(channels, cpu="avx2"):
        x, w = np.zeros((1, channels, 14, 14), np.uint8), np.full((8, channels, 3, 3), 127, np.int8)
        return integer_tiles(integer_convolution(x, w), cpu)

    assert "winograd 4x4" in tiles(226, None) and "winograd 4x4" not in tiles(228, None)
    assert tiles(3640) and not tiles(3642)
    assert not tiles(64, "neon") and not tiles(64, "vnni")
