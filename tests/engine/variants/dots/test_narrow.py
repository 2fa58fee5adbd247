"""Weights from -64 to 64 are multiplied as bytes on CPUs without VNNI, exactly. No others are."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.cpus import CPUS
from tests.engine.importers.onnx.models import Constant, one_node
from tests.engine.variants.dots.products import convolution, drawn, matrices
from tests.engine.variants.dots.test_integers import S8, U8S8, check, instructions
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.tensor.workload import Workload
from tilewright.variants.dots import with_ranges_stated
from tilewright.variants.variant import variant_names

LAYERS = {
    "dense": matrices(U8S8, 35, 64, 72),
    "signed dense": matrices(S8, 33, 132, 43, transpose_b=True),
    "convolution": convolution(U8S8, 32, 32, 7, 3),
    "signed convolution": convolution(S8, 32, 24, 9, 3, stride=2),
}


def with_weights(product, seed=0):
    """The product as a model with such weights has it, and its inputs."""
    data, weights = product.inputs(np.random.default_rng(seed))
    weights, dag = weights.clip(-64, 64), product.workload.dag
    stated = with_ranges_stated(dag, [None, weights if dag.inputs[1].constant else None])
    return replace(product, workload=Workload.of(stated)), [data, weights]


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_first_schedule_multiplies_bytes_and_is_exact(layer, cpu):
    product, inputs = with_weights(LAYERS[layer])
    schedule = Space(product.workload, CPUS[cpu], 1).first().schedule
    assert instructions(schedule) == {"pmaddubsw"}
    check(product, CPUS[cpu], schedule, inputs)


@pytest.mark.parametrize(("low", "high", "offered"), [(-64, 64, True), (-65, 64, False), (-64, 65, False)])
def test_a_model_is_offered_it_only_if_no_weight_could_saturate(low, high, offered):
    weights = np.zeros((64, 32), np.int8)
    weights[5, 7], weights[63, 31] = low, high
    (kernel,) = partition(one_node("MatMulInteger", np.zeros((32, 64), np.uint8), Constant(weights)).graph()).kernels
    assert ("dot u8s7" in variant_names(kernel.workload, CPUS["avx2"])) is offered


@pytest.mark.parametrize("seed", range(10))
def test_random_schedules_of_narrow_weights_are_exact_in_every_variant(seed):
    target = CPUS[("avx2", "avx512", "avx2", "vnni", "dotprod")[seed % 5]]
    product, inputs = with_weights(drawn(np.random.default_rng(seed), (U8S8, S8)[seed % 2]), seed=seed)
    space = Space(product.workload, target, 1)
    for name in variant_names(product.workload, target):
        check(product, target, space.realise({"variant": name}, random.Random(seed)).schedule, inputs)
