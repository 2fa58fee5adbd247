"""A package as an outside program meets it."""

import ctypes
import json
import platform
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.engine.build.models import HOST, Sketch, compiled, export_compiled, floats, parallel, perceptron
from tests.engine.build.tools import ARM_LIBRARIES, PROGRAMS, attempt, build, run
from tests.engine.importers.onnx.models import Case, parsed
from tests.engine.importers.onnx.test_control_flow import RATES
from tilewright.build.report import Latency, Remarks
from tilewright.codegen.link import Toolset
from tilewright.errors import UserError
from tilewright.targets.pools import Pool
from tilewright.targets.profiles import load_target
from tilewright.tensor import te
from tilewright_resources.loader import Library

WIDE, NARROW = perceptron(sizes=(37, 301, 11))[1], perceptron(sizes=(5, 19, 3), seed=7)[1]


def numbers(text):
    return np.array(text.split(), float)


def export(folder, graph=None, target=HOST, **options):
    graph = graph or perceptron()[0]
    return export_compiled([compiled(graph, target, schedule=parallel)], target, 2, folder, graph.name, **options)


def test_the_manifest_has_the_fixed_keys_and_the_models_share_one_workspace(pair):
    manifest = json.loads((pair / "manifest.json").read_text())
    assert (manifest["format"], manifest["library"], manifest["max_threads"]) == (1, "libpair.so", 2)
    assert [model["name"] for model in manifest["models"]] == ["wide", "narrow"]
    assert {"name": "x", "dtype": "float32", "shape": [37]}.items() <= manifest["models"][0]["inputs"][0].items()
    (pool,) = manifest["pools"]
    assert {"name": "workspace", "kind": "workspace", "bytes": 1216 + 64, "alignment": 64}.items() <= pool.items()
    assert {*manifest["files"], "manifest.json"} == {path.name for path in pair.iterdir()}


def test_each_constant_lies_at_the_offset_that_the_manifest_gives(pair):
    (pool,) = json.loads((pair / "manifest.json").read_text())["owned_pools"]
    library, weights = (pair / "libpair.so").read_bytes(), [floats(301, 37), floats(11, 301, seed=1)]
    start = library.index(weights[0].tobytes())
    for entry, matrix in zip(pool["constants"], weights, strict=False):
        assert library[start + entry["offset"] :][: entry["bytes"]] == matrix.tobytes()
    assert [entry["offset"] % 64 for entry in pool["constants"]] == [0] * 4


def test_a_cmake_project_calls_two_models_by_name_under_address_sanitizer(pair, tmp_path):
    shutil.copy(PROGRAMS / "by_name.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.14)
        project(user C)
        add_compile_options(-fsanitize=address)
        add_link_options(-fsanitize=address)
        find_package(pair REQUIRED PATHS "{pair}")
        add_subdirectory("{pair}" pair)
        foreach(kind pair static)
          add_executable(with_${{kind}} by_name.c)
          target_link_libraries(with_${{kind}} pair::${{kind}})
        endforeach()
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    expected = np.concatenate([WIDE(np.arange(37) / 8), NARROW(np.arange(5) / 8)])
    for program in ("with_pair", "with_static"):
        np.testing.assert_allclose(numbers(run(tmp_path / "build" / program)), expected, atol=1e-2)


@pytest.mark.parametrize("suffix", ["so", "a"])
def test_two_exports_link_into_one_cpp_program(pair, total, suffix, tmp_path):
    libraries = pair / f"libpair.{suffix}", total / f"libtotal.{suffix}"
    program = build(PROGRAMS / "two_exports.cpp", tmp_path / "both", *libraries, compiler="c++")
    np.testing.assert_allclose(numbers(run(program)), [*NARROW(np.arange(1, 6)), 108], atol=1e-4)


def test_calls_with_separate_pools_are_safe_from_several_threads(pair, tmp_path):
    run(build(PROGRAMS / "callers.c", tmp_path / "callers", pair / "libpair.so"))


def test_the_library_needs_only_the_c_library_and_exports_only_its_own_names(pair):
    needed = [line.split("[")[1] for line in run("readelf", "-d", pair / "libpair.so").splitlines() if "NEEDED" in line]
    assert {name.split(".")[0] for name in needed} <= {"libc", "libm", "libpthread"}
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", pair / "libpair.so").split()
    assert {symbol.split("_")[0] for symbol in symbols} == {"pair", "wide", "narrow"}


def test_the_self_test_passes_and_notices_damaged_weights(pair, tmp_path):
    copy = shutil.copytree(pair, tmp_path / "copy")
    program = build(copy / "selftest.c", tmp_path / "selftest", copy / "libpair.so")
    assert run(program) == "passed\n"
    weights = floats(3, 19, seed=8)
    (copy / "libpair.so").write_bytes((pair / "libpair.so").read_bytes().replace(weights.data, (weights * 1.1).data))
    damaged = attempt(program)
    assert (damaged.returncode, damaged.stdout.split(":")[0]) == (1, "narrow")


def test_the_example_runs_a_stateful_model(total, tmp_path):
    assert run(build(total / "example.c", tmp_path / "example", total / "libtotal.so")) == "total: after[0] = 100\n"


def test_the_loader_needs_nothing_of_tilewright_and_keeps_a_state_for_each_model(total):
    script = """if True:
        import sys, numpy
        sys.modules["tilewright"] = sys.modules["tilewright_resources"] = None
        from total_loader import Library
        library, x = Library(), {"x": numpy.ones(4, "f4")}
        first, second = library.model(), library.model("total")
        sums = [first.run(x), first.run(x), second.run(x), first.reset() or first.run(x)]
        print(*(outputs["after"][0] for outputs in sums))
    """
    assert run(sys.executable, "-B", "-c", script, cwd=total) == "101.0 102.0 101.0 101.0\n"


def test_the_loader_explains_wrong_inputs_and_thread_counts(pair):
    with Library(pair) as library:
        with pytest.raises(ValueError, match=r"'x' must be float32\[37\], but is float64\[37\]"):
            library.model("wide").run({"x": np.zeros(37)})
        with pytest.raises(ValueError, match="1 to 2 threads, not 3"):
            library.set_threads(3)
        library.set_threads(1)
        np.testing.assert_allclose(library.model("wide").run_list([floats(37)])[0], WIDE(floats(37)), atol=1e-3)


def test_a_missing_or_misaligned_pointer_gets_an_error_code(pair):
    memory = np.zeros(8192, np.uint8)
    base = memory.ctypes.data + -memory.ctypes.data % 64
    function = ctypes.CDLL(str(pair / "libpair.so")).narrow_run

    def status(*addresses):
        return function(*((ctypes.c_void_p * 1)(address) for address in addresses))

    assert status(base + 4, base + 68, base + 128) == 0
    assert status(None, base + 68, base + 128) == status(base + 2, base + 68, base + 128) == 3
    assert status(base + 4, base + 68, base + 132) == function(None, None, None) == 3


def test_the_same_models_give_the_same_bytes(tmp_path):
    remarks = [Remarks(Latency(0.0015, "seconds", "a board"), [])]
    manifests = [export(tmp_path / name, remarks=remarks) for name in ("one", "deeper/another name")]
    assert manifests[0] == manifests[1]
    for name in (*manifests[0]["files"], "manifest.json"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "deeper/another name" / name).read_bytes()
    assert "| perceptron | 4 | 1.5 ms | a board |" in (tmp_path / "one/report.md").read_text()


def test_names_stay_text_in_c_and_cpp(tmp_path):
    sketch = Sketch("1 */ #error ü\\")
    given = [sketch.vector(name, 3) for name in ("class", "a/b:0", "a.b.0", '*/ "\n#error', "")]
    manifest = export(tmp_path, sketch.done(sketch.map("int", lambda *v: sum(v[1:], v[0]), *given)))
    assert [tensor["name"] for tensor in manifest["models"][0]["inputs"]] == [value.name for value in given]
    run("c++", "-fsyntax-only", "-x", "c++", tmp_path / manifest["header"])
    assert run(build(tmp_path / "selftest.c", tmp_path / "selftest", tmp_path / manifest["library"])) == "passed\n"


def test_an_internal_pool_lies_in_its_section_and_is_not_asked_of_the_caller(tmp_path):
    pools = Pool("tcm", internal=True, section=".tcm", alignment=256), Pool("rom", "constant", section=".weights")
    manifest = export(tmp_path, target=replace(HOST, pools=pools))
    assert manifest["pools"] == []
    rows = map(str.split, run("objdump", "-h", tmp_path / "libperceptron.so").splitlines())
    sections = {row[1]: (int(row[2], 16), row[6]) for row in rows if row[1:2] in ([".tcm"], [".weights"])}
    assert sections == {".tcm": (512, "2**8"), ".weights": ((24 + 8) * 40 * 4, "2**6")}
    assert run(build(tmp_path / "selftest.c", tmp_path / "selftest", tmp_path / "libperceptron.a")) == "passed\n"


def test_an_input_that_is_pinned_to_a_pool_may_be_given_there(tmp_path):
    (given,) = export(tmp_path, pins={"x": "workspace"})["models"][0]["inputs"]
    memory, y = np.zeros(4096, np.uint8), np.zeros(8, np.float32)
    workspace = memory[-memory.ctypes.data % 64 :]
    x = workspace[given["offset"] :][:96].view(np.float32)
    x[:] = floats(24)
    arguments = ((ctypes.c_void_p * 1)(array.ctypes.data) for array in (x, y, workspace))
    assert ctypes.CDLL(str(tmp_path / "libperceptron.so")).perceptron_run(*arguments) == 0
    np.testing.assert_allclose(y, perceptron()[1](floats(24)), atol=1e-4)


def test_large_pools_are_offered_huge_pages(tmp_path):
    sketch, weights, x = Sketch("large"), floats(1024, 1600), floats(1600)
    wide = sketch.node("wide", 1 << 20, lambda i, t: t[i % 1024], sketch.dense("d", sketch.vector("x", 1600), weights))
    export(tmp_path, sketch.done(sketch.node("y", 1024, lambda i, t: te.maximum(t[i * 1025 % (1 << 20)], 0), wide)))

    def advised():
        return Path("/proc/self/smaps").read_text().count(" hg")

    with Library(tmp_path) as library:
        model = library.model()
        before = advised()
        for _ in range(2):
            np.testing.assert_allclose(model.run_list([x])[0], np.maximum(weights @ x, 0), atol=1e-2)
        setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
        assert (advised() > before) == (setting.exists() and "[never]" not in setting.read_text())


@pytest.mark.parametrize(
    ("name", "emulator", "libraries", "enough", "too_old"),
    [
        ("aarch64-linux-dotprod", "qemu-aarch64", ARM_LIBRARIES, "cortex-a76", "cortex-a72"),
        ("aarch64-linux-i8mm", "qemu-aarch64", ARM_LIBRARIES, "max", "neoverse-n1"),
        ("armv7-linux", "qemu-arm", Path("/usr/arm-linux-gnueabihf"), "cortex-a8", "cortex-a9,neon=off"),
    ],
    ids=["dotprod", "i8mm", "armv7"],
)
def test_an_arm_export_runs_on_threads_and_refuses_an_older_cpu(tmp_path, name, emulator, libraries, enough, too_old):
    if not libraries.exists():
        pytest.skip(f"the C library in {libraries} is not installed")
    target, graph = load_target(name), perceptron()[0]
    export_compiled([compiled(graph, target, schedule=parallel)], target, 2, tmp_path, graph.name)
    (tools := Toolset(target)).compile(tmp_path / "selftest.c", tmp_path / "selftest.o")
    for library in ("libperceptron.so", "libperceptron.a"):
        tools.program([tmp_path / "selftest.o", tmp_path / library], tmp_path / "selftest")
        command = ["-L", libraries, "-E", "LD_LIBRARY_PATH=.", "selftest"]
        assert run(emulator, "-cpu", enough, *command, cwd=tmp_path) == "passed\n"
    assert "returned status 2" in attempt(emulator, "-cpu", too_old, *command, cwd=tmp_path).stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU lacks x86 instructions")
def test_a_cpu_without_the_needed_instructions_gets_an_error_code(tmp_path):
    export(tmp_path, target=load_target("x86-64-v3"))
    program = build(tmp_path / "selftest.c", tmp_path / "selftest", tmp_path / "libperceptron.so")
    assert run("qemu-x86_64", "-cpu", "max", program) == "passed\n"
    for cpu in ("Nehalem", "max,-fma"):
        refused = attempt("qemu-x86_64", "-cpu", cpu, program)
        assert (refused.returncode, "returned status 2" in refused.stdout) == (1, True)


def test_the_users_own_compiler_is_used_and_a_missing_one_is_explained(tmp_path):
    run("cc", "--version")
    export(tmp_path / "own", cc="cc")
    with Library(tmp_path / "own") as library:
        np.testing.assert_allclose(library.model().run_list([floats(24)])[0], perceptron()[1](floats(24)), atol=1e-4)
    with pytest.raises(UserError, match="cannot run the compiler 'no-such-cc'"):
        export(tmp_path / "none", cc="no-such-cc")
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_the_self_test_takes_the_branch_that_fits_the_shapes(tmp_path):
    graph = Case(parsed(RATES), {"x": np.zeros(4, "float32"), "rate": np.array(0)}).graph()
    export_compiled([compiled(graph, HOST)], HOST, 1, tmp_path, graph.name)
    assert "known_y" in (tmp_path / "selftest.c").read_text()
    assert run(build(tmp_path / "selftest.c", tmp_path / "selftest", tmp_path / "libmodel.so")) == "passed\n"
