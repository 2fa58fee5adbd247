"""Variants of kernels whose sizes vary: one compiled kernel, against the plain DAG at each size."""

import numpy as np
import pytest

from tests.engine.kernels import call_fenced, run_built
from tilewright.codegen.kernel import build_kernel
from tilewright.graph import GraphBuilder, holder_of
from tilewright.graph.operators import Sliding, convolve, matmul
from tilewright.graph.operators.windows import Window, max_pool
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.targets.host import host_target
from tilewright.tensor import DType, size_at
from tilewright.tensor.evaluate import evaluate
from tilewright.variants.variant import variant, variant_names

RNG = np.random.default_rng(0)


def drawn(shape, dtype):
    if dtype.is_float:
        return RNG.uniform(-1, 1, shape).astype("f4")
    return RNG.integers(dtype.lowest, dtype.highest + 1, shape).astype(dtype.numpy)


def one_kernel(extents, dtype, compute):
    """The workload, and a function from sizes to its arguments."""
    builder = GraphBuilder("model")
    shape = [builder.size(f"n{d}", n[0], n[-1]) if isinstance(n, range) else n for d, n in enumerate(extents)]
    x = builder.read(builder.input("x", shape, dtype))
    with builder.operator("node"):
        (y,) = builder.add("node", "Node", {"y": compute(x, lambda data: builder.read(builder.constant("w", data)))})
    graph = builder.finish({"y": y})
    kernel = partition(graph).kernels[-1]

    def arguments(*sizes):
        sizes = dict(zip(graph.given, sizes, strict=True))
        arrays = {holder_of(symbol): np.array(size, np.int32) for symbol, size in sizes.items()}
        arrays["x"] = drawn([size_at(n, sizes) for n in shape], dtype)
        return [arrays.get(name, graph.values[name].data) for name in kernel.inputs]

    return kernel.workload, arguments


def convolution(windows, dtype):
    def compute(x, constant):
        weights = constant(drawn((16, x.shape[1], *(window.size for window in windows)), dtype))
        return convolve(x, lambda k, c, taps: weights[k, c, *taps], 16, Sliding(tuple(windows)))

    return compute


PADDED, DILATED = Window(3, before=1, after=1), Window(5, dilation=3, before=6, after=6)
IMAGES = (range(1, 4), 16, range(1, 60), range(1, 60))
IMAGE_SIZES = [(1, 1, 1), (3, 5, 18), (2, 23, 7)]
CASES = {
    "winograd 4x4": (IMAGES, DType.FLOAT32, convolution([PADDED] * 2, DType.FLOAT32), IMAGE_SIZES),
    "winograd 2x2": (IMAGES, DType.INT8, convolution([PADDED] * 2, DType.INT8), IMAGE_SIZES),
    "winograd 2": ((1, 16, range(300)), DType.FLOAT32, convolution([DILATED], DType.FLOAT32), [(0,), (2,), (55,)]),
    "dot u8s8": (IMAGES, DType.INT8, convolution([Window(3, 2, 1, 1, 1)] * 2, DType.INT8), IMAGE_SIZES),
    "dot s16": ((1, 3, 5, range(1, 99)), DType.UINT8, convolution([PADDED] * 2, DType.INT8), [(1,), (14,), (98,)]),
    "dot s16 crossed": (
        (range(1, 5), range(1, 200), 32),
        DType.UINT8,
        lambda x, constant: matmul(x, constant(drawn((32, 40), DType.INT8))),
        [(1, 1), (3, 17), (1, 199)],
    ),
    "separable": (
        IMAGES,
        DType.FLOAT32,
        lambda x, _: max_pool(x, Sliding((Window(5, before=2, after=2),) * 2)),
        IMAGE_SIZES,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_variant_is_right_at_every_size(name):
    *model, choices = CASES[name]
    workload, arguments = one_kernel(*model)
    space = Space(workload, host_target(), 2)
    space._variants = (name,)
    schedule = space.realise({}).schedule
    assert schedule.variant == name
    kernel = build_kernel(workload, schedule, host_target(), "kernel")
    for sizes in choices:
        inputs = arguments(*sizes)
        (expected,), (found,) = evaluate(workload.dag, inputs), run_built(kernel, inputs, call_fenced)
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * expected.dtype.kind.count("f"))


def test_winograd_is_offered_and_its_guard_passes_ordinary_data_at_every_length():
    workload, arguments = one_kernel(*CASES["winograd 2"][:3])
    name = next(x for x in variant_names(workload, host_target()) if x.startswith("winograd"))
    guard = variant(workload, name).guard
    for length in range(40, 64):
        given = dict(zip(workload.dag.inputs, arguments(length), strict=True))
        constants = guard._prepared([x for tensor, x in given.items() if tensor.constant])
        assert not evaluate(guard.dag, [*(x for tensor, x in given.items() if not tensor.constant), *constants])[0]


@pytest.mark.parametrize("threads", [1, 2])
def test_the_estimate_for_a_range_is_near_that_for_its_typical_size(threads):
    def first(*extents):
        workload, _ = one_kernel((1, 32, *extents), DType.FLOAT32, convolution([Window(1)] * 2, DType.FLOAT32))
        return Space(workload, host_target(), threads).first().predicted

    assert 0.5 < first(range(1, 400), range(1, 400)) / first(100, 100) < 2
