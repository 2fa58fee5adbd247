"""Constants that a library makes at its first call, in place of storing them."""

import math
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright
from tests.engine.build.models import HOST, Sketch, compiled, export_compiled, floats
from tests.engine.build.test_processes import apart
from tests.engine.importers.onnx.models import Case, parsed
from tests.engine.sampled import compile_untuned, contents_of, load_models
from tilewright.build.package import load_library
from tilewright.codegen.kernel import build_kernel
from tilewright.lowering.packing import Packing
from tilewright.memory.making import can_unpack, from_sources, maker
from tilewright.memory.planning import lay_out
from tilewright.memory.program import Constant, LoweredModel
from tilewright.planning.adapting import adapted
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.targets import Pool, load_target
from tilewright.tensor.evaluate import evaluate
from tilewright_resources.loader import Library

CODE_BYTES = 300_000


def case_of(text, constants, **inputs):
    model = parsed(text, opset=18)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(data), name) for name, data in constants.items())
    return Case(model, inputs)


def convolution(channels, filters):
    text = f"(float[1,{channels},16,16] x) => (float[1,{filters},16,16] y) {{ y = Conv<pads=[1,1,1,1]>(x, w) }}"
    return case_of(text, {"w": floats(filters, channels, 3, 3)}, x=floats(1, channels, 16, 16, seed=1))


def in_tiles(case):
    kernels = partition(case.graph())
    (workload,) = (kernel.workload for kernel in kernels.kernels)
    schedule = Space(workload, HOST, 2).realise({"variant": "winograd 4x4"}).schedule
    return LoweredModel("tiled", kernels, {workload: build_kernel(workload, schedule, HOST)})


TILED = convolution(96, 88)


@pytest.fixture(scope="module")
def tiled():
    return in_tiles(TILED)


@pytest.fixture(scope="module")
def package(tiled, tmp_path_factory):
    export_compiled([tiled], HOST, 2, folder := tmp_path_factory.mktemp("exports") / "tiled", "tiled")
    return folder


def test_transformed_filters_are_not_in_the_file(package):
    with Library(package) as library:
        sizes = {pool["kind"]: pool["bytes"] for pool in library.manifest["owned_pools"]}
        assert sizes["constant"] < 1.04 * TILED.model.ByteSize() and sizes["prepared"] > 3 * sizes["constant"]
        for file in ("library", "static_library"):
            assert (package / library.manifest[file]).stat().st_size < sizes["constant"] + CODE_BYTES
        library.prepare()
        TILED.check(library.model().run_list([TILED.inputs["x"]]))
        harsh = replace(TILED, inputs={"x": np.where(np.arange(16) < 8, TILED.inputs["x"], np.float32(0))})
        harsh.check(detoured := library.model().run_list([harsh.inputs["x"]]))
        assert not detoured[0][..., 9:].any()


def call_first_together(folder):
    """Each opening starts afresh. One thread forks while the others may be making the weights."""
    results, x, (expected,) = set(), TILED.inputs["x"], TILED.evaluated()

    def call(model, start, forks):
        start.wait()
        if forks and (child := os.fork()):
            assert os.waitpid(child, 0)[1] == 0
        elif forks:
            os._exit(int(not np.allclose(model.run_list([x])[0], expected, atol=0.02)))
        return model.run_list([x])[0].tobytes()

    for _ in range(5):
        with Library(folder) as library, ThreadPoolExecutor(4) as threads:
            start = threading.Barrier(4)
            results.update(threads.map(call, [library.model() for _ in range(4)], [start] * 4, [0, 0, 0, 1]))
    assert np.allclose(np.frombuffer(min(results), np.float32), expected.ravel(), atol=0.02)
    print(len(results))


def test_callers_that_come_first_together_get_the_same_bits(package):
    assert apart(call_first_together, package) == "1"


@pytest.mark.parametrize(
    "pool", [Pool("rom", "constant", section=".rom"), Pool("rom", "constant", 1 << 30), Pool("ram", limit=1 << 30)]
)
def test_a_profile_that_places_or_limits_memory_keeps_every_constant_in_the_file(tiled, pool):
    assert lay_out([tiled], HOST, 1).preparations
    assert not lay_out([tiled], replace(HOST, pools=(pool,)), 1).plan.bytes_of("prepared")


def test_a_boards_image_has_every_constant_stored(tiled):
    stored = contents_of([tiled], HOST, 2).all_stored()
    assert not stored.layout.preparations
    with load_library(stored) as library:
        TILED.check(library.model().run_list([TILED.inputs["x"]]))


def test_a_pinned_constant_stays_in_the_file(tiled):
    pins = {made.result.name: "constants" for made in lay_out([tiled], HOST, 1).preparations}
    assert pins and not lay_out([tiled], HOST, 1, pins=pins).preparations


def test_what_folding_enlarges_and_tied_weights_are_stored_as_the_model_has_them(tmp_path):
    text = """(int64[384] ids) => (float[384,1024] y) {
        rows = Gather(table, ids)
        position = Range(zero, count, one)
        column = Unsqueeze(position, last)
        seen = GreaterOrEqual(column, position)
        mask = Where(seen, share, nothing)
        place = Cast<to=1>(column)
        angle = Mul(place, rates)
        waves = Sin(angle)
        placed = Add(rows, waves)
        mixed = MatMul(mask, placed)
        up = DequantizeLinear<axis=1>(codes, scales)
        wide = MatMul(mixed, up)
        down = Cast<to=1>(halves)
        narrow = MatMul(wide, down)
        head = Transpose(table)
        y = MatMul(narrow, head)
    }"""
    rng = np.random.default_rng(0)
    constants = {
        **{"zero": 0, "count": 384, "one": 1, "last": [1], "share": np.float32(0.1), "nothing": np.float32(0)},
        **{"table": floats(1024, 192), "rates": floats(192), "scales": np.abs(floats(512))},
        **{"codes": rng.integers(-128, 128, (192, 512), np.int8), "halves": floats(512, 192).astype(np.float16)},
    }
    case = case_of(text, constants, ids=rng.integers(0, 1024, 384))
    (path := tmp_path / "grown.onnx").write_bytes(case.model.SerializeToString())
    with tilewright.load(path) as model:
        model.export(tmp_path / "out")
    with Library(tmp_path / "out") as library:
        case.check(library.model().run_list(list(case.inputs.values())))
        assert library.manifest["owned_pools"][0]["bytes"] < 1.035 * path.stat().st_size + (128 << 10)
    assert "weights, at the first call" in (tmp_path / "out/report.md").read_text()


def test_widened_weights_that_lose_channels_are_still_made_from_their_halves():
    text = """(float[4,256] x) => (float[4,256] y) {
        up = Cast<to=1>(first) down = Cast<to=1>(second)
        wide = MatMul(x, up) on = Relu(wide) sums = MatMul(on, down) y = Relu(sums)
    }"""
    first, second = floats(256, 512).astype(np.float16), floats(512, 256, seed=1).astype(np.float16)
    first[:, 1::4] = 0
    case = case_of(text, {"first": first, "second": second}, x=floats(4, 256))
    graph = adapted(case.graph(), HOST)
    assert graph.narrowed
    with load_models([compile_untuned(graph)], HOST, 1) as library:
        case.check(library.model().run_list([case.inputs["x"]]))
        assert library.manifest["owned_pools"][0]["bytes"] < 1.035 * case.model.ByteSize() + (128 << 10)


def test_a_mask_of_truths_is_made_at_the_first_call():
    text = "(float[512,512] x) => (float[512,512] y) { seen = Less(column, row) y = Where(seen, x, hidden) }"
    constants = {"column": np.arange(512)[:, None], "row": np.arange(512), "hidden": np.float32(-1)}
    case = case_of(text, constants, x=floats(512, 512))
    with load_models([compile_untuned(case.graph())], HOST, 1) as library:
        case.check(library.model().run_list([case.inputs["x"]]))
        assert [pool["bytes"] for pool in library.manifest["owned_pools"]][1:] == [512 * 512]


def test_a_table_that_a_last_bit_could_change_is_stored():
    text = "(float[256,256] x) => (float[256,256] y) { p = Mul(a, b) q = Floor(p) r = Add(x, p) y = Add(r, q) }"
    graph = case_of(text, {"a": floats(256, 1), "b": floats(256)}, x=floats(256, 256)).graph()
    assert [recipe.result.name for recipe in graph.recipes] == ["p"]


def running_total(size):
    sketch, zeros = Sketch("total"), np.zeros(size, np.float32)
    before = sketch.state("before", zeros)
    sketch.update(before, after := sketch.map("after", lambda a, b: a + b, before, sketch.vector("x", size)), zeros)
    return sketch.done(after)


@pytest.mark.parametrize("name", ["macos-arm64", "windows-x86-64"])
def test_the_prepared_pool_takes_no_room_in_the_files_of_other_systems(name, tmp_path):
    target = load_target(name)
    manifest = export_compiled([compiled(running_total(200_000), target)], target, 1, tmp_path, "total")
    assert manifest["owned_pools"][-1]["bytes"] == 800_000
    assert all((tmp_path / manifest[file]).stat().st_size < CODE_BYTES for file in ("library", "static_library"))


def test_a_state_that_starts_as_zeros_is_not_stored():
    with load_models([compile_untuned(running_total(100_000))], HOST, 1) as library:
        model, x = library.model(), floats(100_000)
        for _ in range(2):
            model.reset()
            np.testing.assert_array_equal([model.run_list([x])[0] for _ in range(2)], [x, 2 * x])
        assert library.manifest["owned_pools"][0]["bytes"] == 0


def drawn_packing(shape, rng):
    """Each axis in tiles that may hang over its end, in any order."""
    loops = []
    for d, extent in enumerate(shape):
        tile, stride = rng.randint(1, extent), math.prod(shape[d + 1 :])
        loops += [(-(-extent // tile) - (rng.random() < 0.05 and tile < extent), stride * tile), (tile, stride)]
    rng.shuffle(loops)
    return Packing(*zip(*loops, strict=True), rng.choice([0, 0, 0, -2])).simplified(math.prod(shape))


def test_any_packing_is_made_from_any_other_that_holds_it_all():
    unpacked = 0
    for rng in map(random.Random, range(200)):
        shape = [rng.randint(1, 12) for _ in range(rng.randint(1, 3))]
        data = np.arange(1, math.prod(shape) + 1, dtype=np.int32)
        stored, wanted = drawn_packing(shape, rng), drawn_packing(shape, rng)
        if wanted and stored and can_unpack(stored, data.size):
            dag = from_sources(Constant(("w",), 4 * wanted.size, None, wanted), [data.nbytes], {})
            (made,) = evaluate(maker(dag, wanted, [stored], HOST).dag, [stored.apply(data)])
            np.testing.assert_array_equal(made.ravel(), wanted.apply(data))
            unpacked += 1
    assert unpacked > 40
