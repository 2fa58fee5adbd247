"""Light weights are multiplied as bytes and added in 16 bits on CPUs without VNNI, exactly. No others are."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.cpus import CPUS
from tests.engine.importers.onnx.models import Constant, one_node
from tests.engine.variants.dots.products import convolution, matrices
from tests.engine.variants.dots.test_integers import S8, U8S8, check
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.schedule.steps import Tensorize
from tilewright.tensor import Workload
from tilewright.variants.dots import with_ranges_stated
from tilewright.variants.dots.light import heft
from tilewright.variants.variant import variant_names

LAYERS = {
    "dense": (matrices(U8S8, 35, 64, 72), 1, 0),
    "signed dense": (matrices(S8, 33, 136, 43, transpose_b=True), 0, 1),
    "convolution": (convolution(U8S8, 32, 24, 9, 3, stride=2), 0, 1),
}


@pytest.mark.parametrize(("size", "instruction"), [(4, "avx2.pmaddubsw.twice"), (2, "avx2.pmaddubsw")])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_heaviest_light_weights_are_exact_on_the_largest_data(layer, size, instruction):
    (product, channels, depth), rng = LAYERS[layer], np.random.default_rng(0)
    data, weights = product.inputs(rng)
    data[rng.random(data.shape) < 0.8] = np.iinfo(data.dtype).max
    real = rng.normal(size=weights.shape)
    weights = np.rint(real * 126 / heft(real, depth, size).max()).astype(np.int8)
    np.moveaxis(weights, (channels, depth), (0, 1))[:2] = (
        np.reshape([1, -1], [2, *[1] * (weights.ndim - 1)]) * 128 // size
    )
    np.moveaxis(weights, (channels, depth), (0, 1))[2] = 0
    np.moveaxis(weights, (channels, depth), (0, 1))[2, 0] = 126
    product = replace(product, workload=Workload.of(with_ranges_stated(product.workload.dag, [None, weights])))
    space = Space(product.workload, CPUS["avx2"], 1)
    first = space.first().schedule
    assert [step.intrinsic for step in first.steps if isinstance(step, Tensorize)] == [instruction]
    for schedule in (first, space.realise({"variant": first.variant}, random.Random(size)).schedule):
        check(product, CPUS["avx2"], schedule, [data, weights])


@pytest.mark.parametrize(
    ("given", "offered"),
    [
        ({0: 100, 1: 10, 32: 10, 33: 8, 2: 100}, {"dot light 4"}),
        ({0: 100, 1: -100, 32: 28, 33: -28}, {"dot light 4"}),
        ({0: 100, 1: 28, 33: 1}, {"dot light 2"}),
        ({30: -100, 63: -29}, {"dot light 2"}),
        ({0: 100, 1: 29}, set()),
        ({0: -65, 1: -64}, set()),
        ({0: 127}, set()),
        ({0: 64}, set()),
    ],
)
def test_a_model_is_offered_only_the_groups_that_cannot_overflow(given, offered):
    weights = np.zeros((64, 32), np.int8)
    weights[list(given), 7] = list(given.values())
    (kernel,) = partition(one_node("MatMulInteger", np.zeros((32, 64), np.uint8), Constant(weights)).graph()).kernels
    assert {name for name in variant_names(kernel.workload, CPUS["avx2"]) if "light" in name} == offered
    assert not any("light" in name for name in variant_names(kernel.workload, CPUS["vnni"]))
