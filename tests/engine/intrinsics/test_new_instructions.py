"""Instructions of any rank, some of which only this file states. The step, variants and rules take them up unaided."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.cpus import CPUS, run_on
from tests.engine.variants.dots.products import convolution, drawn, matrices
from tests.engine.variants.test_varying_sizes import one_kernel
from tilewright.codegen.kernel import listing
from tilewright.graph.operators import matmul
from tilewright.intrinsics import INTRINSICS, Intrinsic
from tilewright.intrinsics.intrinsic import product
from tilewright.planning.space import Space
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Reorder, Split, Tensorize
from tilewright.targets.host import host_target
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.dtype import DType
from tilewright.tensor.workload import Workload
from tilewright.variants.variant import variant_names

S8, U8S8 = ("int8", "int8"), ("uint8", "int8")

SMMLA = INTRINSICS["neon.smmla"]


def imagined(name, formula, **extents):
    """An instruction that every CPU has, since it is spelled as plain vector arithmetic."""
    pattern, (inputs, result) = product(formula, extents, DType.INT8, DType.INT8), formula.split("->")
    order = [*(letter for letter in extents if letter not in result), *result]
    points = dict(zip(order, np.indices([extents[letter] for letter in order]), strict=True))
    lines, total = [], "%total"
    for step in range(points[order[0]].size // pattern.size):
        for x, letters in zip("ab", inputs.split(","), strict=True):
            places = np.ravel_multi_index([points[letter] for letter in letters], [extents[n] for n in letters])
            picks = ", ".join(f"i32 {place}" for place in places.reshape(-1, pattern.size)[step])
            lines += [f"%bytes = shufflevector ${x} %{x}, ${x} poison, $total <{picks}>"]
            lines += [f"%wide_{x} = sext <{pattern.size} x i8> %bytes to $total"]
        lines += ["%products = mul $total %wide_a, %wide_b", f"%sum = add $total {total}, %products"]
        total = "%sum"
    return Intrinsic(name, (), pattern, "\n".join(lines), 0.01, registers=5)


TILES = imagined("tiles", "irs,rjs->ij", i=2, j=4, r=3, s=4)
"""As for AMX, a row of `b` holds four steps of the sum for each column, and no word holds a whole sum's operands."""
BATCHED = imagined("batched", "gir,grj->gij", g=2, i=2, j=4, r=2)


@pytest.fixture
def stated(monkeypatch):
    return lambda intrinsic: monkeypatch.setitem(INTRINSICS, intrinsic.name, intrinsic)


def cpu_for(intrinsic):
    return CPUS["i8mm"] if intrinsic is SMMLA else host_target()


def uses(schedule, intrinsic):
    return any(isinstance(step, Tensorize) and step.intrinsic == intrinsic.name for step in schedule.steps)


def check(layer, target, schedule):
    inputs = layer.inputs(np.random.default_rng(0))
    (found,) = run_on(target, layer.workload, schedule, inputs)
    np.testing.assert_array_equal(found, layer.expected(inputs), err_msg=str(schedule))


def by_hand(intrinsic, spatial, outer):
    sides = zip(spatial, intrinsic.pattern.shape, strict=True)
    depth = tuple(axis.extent for axis in intrinsic.pattern.reduce_axes)
    tile = [*(f"{axis}.1" for axis in spatial), *(f"r.{n + 1}" for n in range(len(depth)))]
    splits = [*(Split("sum2", axis, (extent,)) for axis, extent in sides), Split("sum2", "r", depth)]
    return Schedule(steps=(*splits, Reorder("sum2", (*outer, *tile)), Tensorize("sum2", tile[0], intrinsic.name)))


@pytest.mark.parametrize("intrinsic", [SMMLA, TILES], ids=lambda x: x.name)
@pytest.mark.parametrize("spatial", ["ij", "ji"], ids=["upright", "transposed"])
@pytest.mark.parametrize("outer", [("i.0", "j.0", "r.0"), ("r.0", "j.0", "i.0")], ids=["held", "stored"])
def test_a_tensorized_product_is_exact_with_remainders_on_every_side(stated, intrinsic, spatial, outer):
    stated(intrinsic)
    check(matrices(S8, 7, 37, 9, constant=False), cpu_for(intrinsic), by_hand(intrinsic, spatial, outer))


def test_a_tile_may_have_a_batch(stated):
    stated(BATCHED)
    a, b, r = te.placeholder((3, 5, 7), "int8"), te.placeholder((3, 7, 6), "int8"), te.axis(7)
    c = te.compute((3, 5, 6), lambda g, i, j: te.sum(a[g, i, r].astype("int32") * b[g, r, j].astype("int32"), r))
    x, y = (np.random.default_rng(0).integers(-128, 128, t.shape, np.int8) for t in (a, b))
    schedule = by_hand(BATCHED, "ijk", ("i.0", "j.0", "k.0", "r.0"))
    (found,) = run_on(host_target(), Workload.of(Dag((a, b), (c,))), schedule, [x, y])
    np.testing.assert_array_equal(found, x.astype(np.int32) @ y)


def test_a_line_that_reads_no_operand_runs_once_before_the_loops(stated):
    stated(replace(TILES, spelling='%ready = call i32 asm sideeffect "nop; nop; nop", "=r"()\n' + TILES.spelling))
    layer, schedule = matrices(S8, 8, 36, 8), by_hand(TILES, "ij", ("i.0", "j.0", "r.0"))
    code = listing(layer.workload, schedule, host_target()).llvm_ir
    assert code.count("nop; nop; nop") == 1 and code.index("nop; nop; nop") < code.index(" br ")
    check(layer, host_target(), schedule)


LAYERS = {
    "dense": matrices(S8, 35, 48, 21),
    "unsigned data, odd depth": matrices(U8S8, 24, 45, 16),
    "convolution": convolution(S8, 24, 16, 5, 3),
}


@pytest.mark.parametrize("intrinsic", [SMMLA, TILES], ids=lambda x: x.name)
@pytest.mark.parametrize("name", LAYERS)
def test_the_default_rule_offers_it(stated, intrinsic, name):
    layer, target = LAYERS[name], cpu_for(intrinsic)
    stated(intrinsic)
    schedule = next(x.schedule for x in Space(layer.workload, target, 1).starts() if uses(x.schedule, intrinsic))
    check(layer, target, schedule)
    assert intrinsic is not SMMLA or "smmla" in listing(layer.workload, schedule, target).assembly


def test_it_brings_a_variant_to_the_targets_that_have_it():
    workload = LAYERS["unsigned data, odd depth"].workload
    assert "dot s8 by 8" in set(variant_names(workload, CPUS["i8mm"])) - set(variant_names(workload, CPUS["dotprod"]))


@pytest.mark.parametrize(("types", "name"), [(S8, "smmla"), (U8S8, "usmmla"), (("uint8", "uint8"), "ummla")])
def test_arms_matrix_instructions_are_first_choices_and_exact_at_the_extremes(types, name):
    layer = matrices(types, 32, 64, 32)
    schedule = Space(layer.workload, CPUS["i8mm"], 1).first().schedule
    assert f"\t{name}\t" in listing(layer.workload, schedule, CPUS["i8mm"]).assembly
    rng, inputs = np.random.default_rng(0), layer.workload.dag.inputs
    extremes = [rng.choice([x.dtype.lowest, x.dtype.highest], x.shape).astype(x.dtype.numpy) for x in inputs]
    (found,) = run_on(CPUS["i8mm"], layer.workload, schedule, extremes)
    np.testing.assert_array_equal(found, layer.expected(extremes))


def test_a_number_of_rows_that_varies_costs_one_test_a_row():
    weights = np.random.default_rng(0).integers(-128, 128, (32, 8), np.int8)
    workload, arguments = one_kernel((range(1, 60), 32), DType.INT8, lambda x, constant: matmul(x, constant(weights)))
    schedule = Space(workload, CPUS["i8mm"], 1).first().schedule
    assert uses(schedule, SMMLA) and ".b }" not in listing(workload, schedule, CPUS["i8mm"]).assembly
    for inputs in map(arguments, (1, 59)):
        (found,) = run_on(CPUS["i8mm"], workload, schedule, inputs)
        np.testing.assert_array_equal(found, inputs[0].astype(np.int32) @ weights)


@pytest.mark.parametrize("seed", range(8))
def test_random_schedules_with_it_are_exact(stated, seed):
    intrinsic = (SMMLA, TILES)[seed % 2]
    stated(replace(intrinsic, cycles=0.01))
    layer, target = drawn(np.random.default_rng(seed), (S8, U8S8)[seed // 2 % 2]), cpu_for(intrinsic)
    space = Space(layer.workload, target, 1)
    for name in variant_names(layer.workload, target):
        check(layer, target, space.realise({"variant": name}, random.Random(seed)).schedule)
