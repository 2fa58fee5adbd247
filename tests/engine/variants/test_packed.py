"""Products with packed weights, compiled for each family of CPUs, against NumPy."""

import json
import random
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import tilewright
from tests.engine.cpus import CPUS, run_on
from tests.engine.importers.onnx.blocked_cases import FewBits
from tests.engine.importers.onnx.models import assert_close, build
from tests.engine.kernels import call_fenced, run_built
from tilewright.codegen.kernel import build_kernel, listing
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import read_onnx
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.targets.host import host_target
from tilewright.tuning.roofline import least_flops
from tilewright.variants.variant import variant_names
from tilewright_resources.loader import Library

WEIGHTS = {
    "4 bits": FewBits(96, 40, level=4),
    "4 bits in float16, cut short": FewBits(72, 21, block=16, zeros="packed", dtype=np.float16, level=4),
    "4 bits in long blocks": FewBits(256, 16, block=128, zeros="float", level=4),
    "2 bits": FewBits(64, 35, bits=2, zeros=1.5, level=4),
    "8 bits": FewBits(64, 17, bits=8, level=4),
    "8 bits with zero points": FewBits(64, 1, bits=8, zeros="packed", level=4),
}
INSTRUCTIONS = {
    "sse2": ("pmaddwd", "pmaddwd"),
    "avx2": ("vpmaddubsw", "vpmaddwd"),
    "avx512": ("vpmaddubsw", "vpmaddwd"),
    "avxvnni": ("vpdpbusd", "vpdpbusd"),
    "vnni": ("vpdpbusd", "vpdpbusd"),
    "neon": ("fmla", "fmla"),
    "dotprod": ("sdot", "sdot"),
}
"""For 4 bits, and for 8."""


class Kernel:
    def __init__(self, weights, *rows):
        self.weights = weights
        model = weights.case(weights.data(*[1] * len(rows))).model
        for dimension, name in zip(model.graph.input[0].type.tensor_type.shape.dim, "ab"[: len(rows)], strict=False):
            dimension.dim_param = name
        self.graph = read_onnx(ModelFile(model), {"x0": (*rows, weights.depth)})
        self.kernel = max(partition(self.graph).kernels, key=lambda kernel: kernel.workload.dag.flops)
        self.workload = self.kernel.workload

    def inputs(self, x):
        sizes = {f"size:{name}": np.int32(size) for name, size in zip("ab", x.shape, strict=False)}
        return [{"x0": x, **sizes}.get(name, self.graph.values[name].data) for name in self.kernel.inputs]

    def check(self, found, x):
        assert_close(found, self.weights.product(x).astype(x.dtype))


@pytest.mark.parametrize(
    ("cpu", "name"),
    [(cpu, name) for cpu in ("avx2", "vnni") for name in WEIGHTS]
    + [("dotprod", "4 bits"), ("dotprod", "8 bits"), ("dotprod", "8 bits with zero points"), ("avxvnni", "4 bits")]
    + [(cpu, "2 bits") for cpu in ("sse2", "avx512", "neon")],
)
def test_each_block_is_summed_exactly(cpu, name):
    kernel, x = Kernel(WEIGHTS[name], 5), WEIGHTS[name].data(5)
    schedule = Space(kernel.workload, CPUS[cpu], 1).first().schedule
    kernel.check(run_on(CPUS[cpu], kernel.workload, schedule, kernel.inputs(x))[0], x)


@pytest.mark.parametrize("cpu", INSTRUCTIONS)
def test_a_cpu_multiplies_with_its_best_instruction(cpu):
    for name, instruction in zip(("4 bits", "8 bits"), INSTRUCTIONS[cpu], strict=True):
        workload = Kernel(WEIGHTS[name], 1).workload
        assert instruction in listing(workload, Space(workload, CPUS[cpu], 1).first().schedule, CPUS[cpu]).assembly


@pytest.mark.parametrize("level", [None, 4])
@pytest.mark.parametrize("name", WEIGHTS)
def test_any_schedule_keeps_the_weights_packed(name, level):
    rng, weights = random.Random(name), replace(WEIGHTS[name], level=level)
    rows = rng.choice([(), (1,), (7,), (2, 29), (3, 1)])
    kernel, x = Kernel(weights, *rows), weights.data(*rows)
    assert all(name.startswith("packed") for name in variant_names(kernel.workload, host_target()))
    built = build_kernel(kernel.workload, Space(kernel.workload, host_target(), 2).sample(rng).schedule, host_target())
    kernel.check(run_built(built, kernel.inputs(x), call_fenced)[0], x)
    given = sum(x.bytes for x in kernel.workload.dag.inputs if x.constant)
    assert sum(x.bytes for x in built.function.parameters if x.role == "constant") == given


@pytest.mark.parametrize("level", [None, 4])
def test_one_kernel_serves_one_row_and_many(level):
    weights = FewBits(64, 40, level=level)
    kernel = Kernel(weights, range(1, 3), range(1, 200))
    built = build_kernel(kernel.workload, Space(kernel.workload, host_target(), 2).first().schedule, host_target())
    for rows in [(1, 1), (2, 1), (1, 2), (1, 3), (2, 11), (1, 199)]:
        kernel.check(run_built(built, kernel.inputs(x := weights.data(*rows)), call_fenced)[0], x)


def test_the_roofline_counts_every_product_of_a_word():
    workload = Kernel(WEIGHTS["4 bits"], 8).workload
    counts = {least_flops(workload, host_target(), [f"packed {form}"]) for form in ("u4s8", "u8s8", "s16")}
    assert counts == {2 * 8 * 96 * 48 / 4}


def test_a_row_that_is_zero_or_not_finite_stays_so_and_reaches_no_other():
    weights = WEIGHTS["4 bits"]
    kernel, x = Kernel(weights, 5), weights.data(5)
    x[1], x[2, 40], x[3, 95] = 0, np.nan, -np.inf
    schedule = Space(kernel.workload, host_target(), 1).first().schedule
    (found,) = run_on(host_target(), kernel.workload, schedule, kernel.inputs(x))
    assert not found[1].any()
    assert np.isnan(found[2:4]).all()
    kernel.check(found[::4], x[::4])


def test_a_tied_embedding_is_stored_once(tmp_path):
    weights, ids = FewBits(64, 512, zeros="packed", level=4), np.int64([[3, 511, 40]])
    nodes = [
        helper.make_node("Reshape", ["w", "rows"], ["table"]),
        helper.make_node(
            "GatherBlockQuantized", ["table", "ids", "s", "z"], "e", block_size=32, domain="com.microsoft"
        ),
        helper.make_node("MatMulNBits", "ewsz", "y", **weights.attributes),
    ]
    stored = dict(zip("wsz", weights.stored, strict=True))
    onnx.save(build(nodes, {"ids": ids}, "y", stored | {"rows": np.int64([512, -1])}), tmp_path / "tied.onnx")
    with tilewright.load(tmp_path / "tied.onnx", threads=1) as model:
        model.export(tmp_path / "library")
    pools = json.loads((tmp_path / "library/manifest.json").read_text())["pools"]
    assert sum(x["bytes"] for x in pools if x["kind"] == "constant") < 1.1 * sum(x.nbytes for x in stored.values())
    with Library(tmp_path / "library") as library:
        assert_close(library.model().run_list([ids])[0], np.float32(weights.product(weights.matrix.T[ids])))
