"""Integer sums of products are exact in every variant, on every family of CPUs, and use its dot products untuned."""

import os
import random
import re

import numpy as np
import pytest

from tests.engine.cpus import CPUS, run_on
from tests.engine.variants.dots.products import convolution, drawn, matrices
from tilewright.codegen.kernel import listing
from tilewright.graph.operators.quantized import MAX_DEPTH
from tilewright.planning.space import Space
from tilewright.schedule.steps import Tensorize
from tilewright.variants.variant import variant_names

U8S8, S8, U8, S8U8, S16S8 = ("uint8", "int8"), ("int8",) * 2, ("uint8",) * 2, ("int8", "uint8"), ("int16", "int8")

LAYERS = {
    "dense": matrices(U8S8, 35, 64, 72),
    "dense, odd depth": matrices(S8, 9, 67, 40),
    "attention": matrices(U8, 32, 32, 32, constant=False, transpose_b=True),
    "convolution": convolution(S8, 16, 32, 7, 3),
    "first convolution": convolution(U8S8, 3, 32, 16, 3, stride=2, layout=None),
    "depthwise": convolution(S8, 48, 48, 14, 3, groups=48),
}
INSTRUCTIONS = {"avx2": ("pmaddwd",), "vnni": ("vpdpbusd", "vpdpwssd"), "dotprod": ("sdot", "udot")}


def instructions(schedule):
    return {step.intrinsic.partition(".")[2] for step in schedule.steps if isinstance(step, Tensorize)}


def check(product, target, schedule, inputs):
    (found,) = run_on(target, product.workload, schedule, inputs)
    np.testing.assert_array_equal(found, product.expected(inputs), err_msg=str(schedule))


@pytest.mark.parametrize("cpu", INSTRUCTIONS)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_first_schedule_uses_the_dot_product_and_is_exact(layer, cpu):
    product = LAYERS[layer]
    schedule = Space(product.workload, CPUS[cpu], 1).first().schedule
    assert instructions(schedule).intersection(INSTRUCTIONS[cpu])
    check(product, CPUS[cpu], schedule, product.inputs(np.random.default_rng(0)))


@pytest.mark.parametrize("cpu", ["avx2", "dotprod"])
def test_a_long_window_fills_the_lanes_that_three_colours_would_not(cpu):
    product = convolution(U8S8, 3, 32, 37, 7, stride=2, layout=None)
    schedule = Space(product.workload, CPUS[cpu], 1).first().schedule
    assert schedule.variant.endswith("by taps")
    check(product, CPUS[cpu], schedule, product.inputs(np.random.default_rng(0)))


@pytest.mark.parametrize("cpu", ["neon", "dotprod", "i8mm", "armv7"])
def test_arm_loads_a_rows_bytes_together(cpu):
    workload = matrices(S8, 16, 64, 32).workload
    code = listing(workload, Space(workload, CPUS[cpu], 1).first().schedule, CPUS[cpu]).assembly
    assert not re.search(r"ushll|vmovl|ld1\s+\{ v\d+\.b \}", code)


@pytest.mark.parametrize("cpu", ["avx2", "vnni", "neon", "dotprod", "armv7"])
@pytest.mark.parametrize("types", [U8, S8], ids=["uint8", "int8"])
def test_the_longest_sum_of_the_largest_products_is_exact(types, cpu):
    product = matrices(types, 16, MAX_DEPTH // 4 * 4, 16)
    inputs = [np.full(t.shape, t.dtype.lowest or t.dtype.highest, t.dtype.numpy) for t in product.workload.dag.inputs]
    space = Space(product.workload, CPUS[cpu], 1)
    for name in variant_names(product.workload, CPUS[cpu]):
        check(product, CPUS[cpu], space.realise({"variant": name}).schedule, inputs)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DOT_PRODUCT_SEEDS", 28))))
def test_random_schedules_of_random_products_are_exact(seed):
    rng, cpus = np.random.default_rng(seed), [name for name in CPUS if name not in ("avxvnni", "amx")]
    product = drawn(rng, (U8S8, S8, U8, S8U8, S16S8)[rng.integers(5)])
    target, inputs = CPUS[cpus[seed % len(cpus)]], product.inputs(rng)
    space = Space(product.workload, target, 1)
    for name in variant_names(product.workload, target):
        check(product, target, space.realise({"variant": name}, random.Random(seed)).schedule, inputs)
