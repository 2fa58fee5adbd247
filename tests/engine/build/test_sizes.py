"""Libraries whose sizes vary, as their callers meet them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.back_ends.gpu.kit import local_target
from tests.engine.build.models import HOST, floats
from tests.engine.build.tools import build, run, run_fenced
from tests.engine.sampled import contents_of
from tilewright.build.package import export_package
from tilewright.build.samples import example_source
from tilewright.codegen.kernel import build_kernel
from tilewright.errors import UserError
from tilewright.graph import GraphBuilder
from tilewright.memory.program import LoweredModel
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.targets import load_target
from tilewright.tensor import INDEX, DType, require_at_least, te
from tilewright_resources.loader import Library, RunError

ROWS, COLUMNS = "rows */ int", "rows int"
"""Neither is a C identifier, and both make the same one."""


def pairs():
    """Sums of neighbouring columns of `x`, times `sizes`. It needs at least as many columns as rows."""
    builder = GraphBuilder("pairs")
    rows, columns = builder.size(ROWS, 0, 4, 2), builder.size(COLUMNS, 1, 300, 20)
    x = builder.read(builder.input("x", (rows, columns), DType.FLOAT32))
    scales = builder.read(builder.input("sizes", (rows,), DType.FLOAT32))
    with builder.operator("add"):
        require_at_least(columns, rows)
        sums = te.compute((rows, columns // 2), lambda i, j: (x[i, 2 * j] + x[i, 2 * j + 1]) * scales[i])
        (y,) = builder.add("add", "Test", {"y": sums})
    return builder.finish({"y": y})


def expected_pairs(x, scales):
    return (x[:, :-1:2] + x[:, 1::2]) * scales[:, None]


def counting():
    """The numbers below its input, of which there may be 50."""
    builder = GraphBuilder("counting")
    count = builder.size_from_data("count", builder.read(builder.input("n", (1,), INDEX)), 50)
    (y,) = builder.add("range", "Test", {"y": te.compute((count,), lambda i: i + 0)})
    return builder.finish({"y": y})


def exported(folder, graphs, target=HOST, pins=()):
    def lowered(kernels):
        workloads = {kernel.workload for kernel in kernels.kernels}
        built = {w: build_kernel(w, Space(w, target, 1).first().schedule, target) for w in workloads}
        return LoweredModel(kernels.graph.name, kernels, built)

    pool = next(pool.name for pool in target.complete_pools if pool.kind == "workspace")
    contents = contents_of([lowered(partition(graph)) for graph in graphs], target, 1, dict.fromkeys(pins, pool))
    export_package(contents, folder, "sized")
    return folder


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("sized") / "out", [pairs(), counting()])


def assert_runs_at_every_size(library):
    model, counter = library.model("pairs"), library.model("counting")
    for rows, columns in ((1, 1), (0, 7), (4, 300), (3, 37), (1, 2), (3, 37)):
        x, scales = floats(rows, columns), floats(rows)
        np.testing.assert_allclose(model.run([x, scales])["y"], expected_pairs(x, scales), 1e-6, strict=True)
    kept = [counter.run_list([np.int32([n])])[0] for n in (50, 0, 3)]
    assert [y.tolist() for y in kept] == [list(range(n)) for n in (50, 0, 3)]
    with pytest.raises(RunError, match=r"count may be 50.*--max-size") as caught:
        counter.run([np.int32([51])])
    assert caught.value.status == 15
    assert counter.run([np.int32([2])])["y"].tolist() == [0, 1]


def test_the_loader_takes_any_size_and_gives_outputs_of_their_own(package):
    with Library(package) as library:
        assert_runs_at_every_size(library)
        call = library.model("counting").bind([np.int32([4])])
        for n in (4, 9):
            call.inputs[0][0] = n
            call()
            assert call.outputs[0].tolist() == list(range(n))
        assert len(library.model().profile([floats(2, 5), floats(2)])) == len(library.manifest["models"][0]["steps"])


def test_a_gpu_library_does_the_same(tmp_path):
    with Library(exported(tmp_path / "out", [pairs(), counting()], local_target("opencl"))) as library:
        assert_runs_at_every_size(library)
    assert "passed" in run(build(tmp_path / "out/selftest.c", tmp_path / "test", tmp_path / "out/libsized.so"))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((2, 301), (2,)), r"rows int is 301 in input 'x', but its range is 1\.\.300"),
        (((2, 9), (3,)), r"int is 2 in input 'x', but 3 in input 'sizes'"),
        (((4, 3), (4,)), r"cannot run with .* = 4, rows int = 3: node 'add' needs"),
        (((4,), (4,)), r"input 'x' must be float32\[rows \*/ int, rows int\], but is float32\[4\]"),
    ],
)
def test_the_loader_names_the_size_that_is_wrong(package, shapes, message):
    with Library(package) as library, pytest.raises(ValueError, match=message):
        library.model().run([floats(*shape) for shape in shapes])


def test_the_manifest_holds_bounds_and_formulas(package):
    model = json.loads((package / "manifest.json").read_bytes())["models"][0]
    assert [(x["shape"], x["dimensions"]) for x in model["outputs"]] == [([4, 150], [ROWS, ["//", COLUMNS, 2]])]
    assert [(x["member"], x["least"], x["most"], x["typical"]) for x in model["sizes"]["given"]] == [
        ("rows_int", 0, 4, 2),
        ("rows_int_2", 1, 300, 20),
    ]


CALLER = """
#include <assert.h>
#include "sized.h"
static int32_t pool_room[4096] __attribute__((aligned(64)));
int main(void) {
    static float x[PAIRS_INPUT_X_ELEMENTS], scales[4], y[PAIRS_OUTPUT_Y_ELEMENTS];
    pairs_sizes sizes = {3, 9};
    pairs_inputs in = {x, scales, &sizes};
    pairs_outputs out = {y};
    pairs_pools pools = {pool_room};
    assert(pairs_run(&in, &out, &pools) == TW_OK);
    assert(pairs_shapes_at(&sizes).y[0] == 3 && pairs_shapes_at(&sizes).y[1] == 4);
    void *packed[] = {x, scales, &sizes, y, pool_room};
    assert(sized_call("pairs", packed, 5) == TW_OK);
    const int32_t wrong[] = {PAIRS_SIZE_ROWS_INT_2_MAX + 1, PAIRS_SIZE_ROWS_INT_2_MIN - 1, 2, INT32_MIN, INT32_MAX};
    for (int n = 0; n < 5; n++) {
        sizes.rows_int_2 = wrong[n];
        assert(pairs_run(&in, &out, &pools) == TW_BAD_SIZE);
    }
    in.sizes = NULL;
    assert(pairs_run(&in, &out, &pools) == TW_BAD_POINTER);

    int32_t count = 7, numbers[COUNTING_SIZE_COUNT_MAX];
    counting_found found;
    counting_inputs given = {&count};
    counting_outputs taken = {numbers, &found};
    counting_pools others = {pool_room};
    assert(counting_run(&given, &taken, &others) == TW_OK && found.count == 7 && numbers[6] == 6);
    assert(counting_shapes_at(&found).y[0] == 7 && counting_shapes_at(NULL).y[0] == 50);
    count = 51;
    assert(counting_run(&given, &taken, &others) == TW_OVER_BOUND);
    return 0;
}
"""


@pytest.mark.parametrize("language", ["c", "c++", "portable"])
def test_a_c_caller_gives_sizes_and_learns_shapes_and_statuses(package, tmp_path, language):
    library, flags = package / "libsized.so", []
    if language == "portable":
        package = exported(tmp_path / "out", [pairs(), counting()], load_target("portable-c"), ["x", "y"])
        library, flags = package / "libsized.c", ["-fsanitize=address,undefined", "-fno-sanitize-recover"]
        assert "passed" in run(build(package / "selftest.c", tmp_path / "test", library, flags=flags))
    (source := tmp_path / f"caller.{'cpp' if language == 'c++' else 'c'}").write_text(CALLER)
    run(build(source, tmp_path / "caller", library, flags=flags, compiler="c++" if language == "c++" else "cc"))


def test_the_example_and_the_self_test_run(package, tmp_path):
    assert "y has shape 2x10" in run(build(package / "example.c", tmp_path / "example", package / "libsized.so"))
    assert "passed" in run(build(package / "selftest.c", tmp_path / "test", package / "libsized.so"))
    assert (package / "selftest.c").read_text().count("pairs_run(") > 3
    assert "| pairs | rows int | 1..300 | 20 | the caller |" in (package / "report.md").read_text()


@pytest.mark.parametrize("pins", [(), ("x", "y")])
def test_a_caller_needs_no_byte_beyond_the_actual_sizes(tmp_path, pins):
    package = exported(tmp_path / "out", [replace(pairs(), outputs=("y", "y", "x"))], pins=pins)
    for shape in ((1, 2), (3, 37)):
        x, scales = floats(*shape), floats(shape[0])
        y = expected_pairs(x, scales)
        results = run_fenced(package, [x, scales, np.int32(shape)], [y.shape, y.shape, shape])
        for result, expected in zip(results, (y, y, x), strict=True):
            np.testing.assert_allclose(result, expected, 1e-6)


def test_an_example_takes_a_pool_that_is_too_large_to_be_static_from_the_heap(package, tmp_path):
    manifest = json.loads((package / "manifest.json").read_bytes())
    manifest["pools"][0]["bytes"] = 3 << 30
    (tmp_path / "example.c").write_text(text := example_source(manifest))
    assert "malloc" in text
    assert "y has shape 2x10" in run(build(tmp_path / "example.c", tmp_path / "example", package / "libsized.so"))


def test_a_bound_that_shapes_no_value_is_named(tmp_path):
    builder = GraphBuilder("summing")
    r = te.axis(builder.size_from_data("count", builder.read(builder.input("n", (1,), INDEX)), 50))
    (y,) = builder.add("sum", "Test", {"y": te.compute((1,), lambda _: te.sum(r + 0, r))})
    with Library(exported(tmp_path / "out", [builder.finish({"y": y})])) as library:
        assert library.model().run([np.int32([50])])["y"].tolist() == [sum(range(50))]
        with pytest.raises(RunError, match="count may be 50;"):
            library.model().run([np.int32([51])])


def test_a_bound_beyond_32_bits_is_refused_by_name():
    builder = GraphBuilder("counting")
    with pytest.raises(UserError, match=r"'count'.*3,000,000,000.*--max-size"):
        builder.size_from_data("count", builder.read(builder.input("n", (1,), INDEX)), 3_000_000_000)
