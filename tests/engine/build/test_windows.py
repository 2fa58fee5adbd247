"""Libraries for Windows, run under Wine, or on Windows itself."""

import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from tests.engine.build.models import compiled, export_compiled, floats, parallel, perceptron
from tests.engine.build.tools import PROGRAMS, run
from tests.wine import bare_prefix
from tilewright import self_test
from tilewright.codegen import windows
from tilewright.codegen.link import RUNTIME, Toolset
from tilewright.devices.cpu import obstacle
from tilewright.errors import UserError
from tilewright.targets import load_target

WINDOWS = load_target("windows-x86-64")
WINE = [] if sys.platform == "win32" else ["wine"]
WIDE, WIDE_IN_NUMPY = perceptron("wide", (37, 301, 11))


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    if reason := obstacle(WINDOWS, kernels_only=True):
        pytest.skip(f"the CPU lacks instructions: {reason}")
    with bare_prefix(tmp_path_factory.mktemp("wine")) if WINE else nullcontext():
        yield


def export(folder, graph=WIDE, name="pair"):
    return export_compiled([compiled(graph, WINDOWS, schedule=parallel)], WINDOWS, 3, folder, name)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    export(folder := tmp_path_factory.mktemp("exports") / "for Windows ü")
    return folder


def test_a_dll_runs_on_its_threads_which_keep_it_loaded_until_they_are_stopped(wine, package, tmp_path):
    tools = Toolset(WINDOWS)
    tools.compile(PROGRAMS / "windows_threads.c", tmp_path / "main.o", ["-I", str(package)])
    tools.program([tmp_path / "main.o"], tmp_path / "main.exe")
    shutil.copy(package / "pair.dll", tmp_path)
    *lines, numbers = run(*WINE, tmp_path / "main.exe").splitlines()
    assert lines == ["2 more threads, right", "freed: loaded", "stopped and freed: gone"]
    np.testing.assert_allclose(np.float32(numbers.split()), WIDE_IN_NUMPY(np.arange(37) / 8), rtol=1e-4)


def test_the_self_test_links_the_import_library_and_sees_a_damaged_dll(wine, package, tmp_path):
    assert self_test(package).verdict == f"The self-test passed {'under Wine' if WINE else 'on this computer'}."
    dll = shutil.copytree(package, tmp_path / "copy") / "pair.dll"
    weights = floats(301, 37).tobytes()[:64]
    dll.write_bytes(dll.read_bytes().replace(weights, bytes(64)))
    damaged = self_test(dll.parent)
    assert not damaged.passed and "the weights are damaged" in damaged.output


def test_static_libraries_link_as_microsoft_does_and_each_keeps_its_own_weights(wine, package, tmp_path, monkeypatch):
    """Without MinGW's extensions, LLD takes what Microsoft's linker takes."""
    export(other := tmp_path / "other", perceptron("narrow", (5, 3), seed=7)[0], "other")
    tools = Toolset(WINDOWS)
    (tmp_path / "both.c").write_text("int one(void), two(void); int main(void) { return one() | two(); }")
    tools.compile(tmp_path / "both.c", tmp_path / "both.o")
    for name, folder in (("one", package), ("two", other)):
        tools.compile(folder / "selftest.c", tmp_path / f"{name}.o", [f"-Dmain={name}"])
    files = [*tmp_path.glob("*.o"), package / "pair_static.lib", other / "other_static.lib"]
    monkeypatch.setattr(windows, "LINKER", ["lld-link", "--rsp-quoting=posix", "-nodefaultlib", "-WX"])
    tools.program(files, tmp_path / "both.exe")
    assert run(*WINE, tmp_path / "both.exe").split() == ["passed", "passed"]
    assert not any(b"-exclude-symbols" in file.read_bytes() for file in files[-2:])


def test_a_dll_that_windows_would_not_load_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "MOST_BYTES", 40_000)
    with pytest.raises(UserError, match="Windows loads at most 40,000; make the weights smaller"):
        export(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_no_file_is_named_as_a_device(wine, tmp_path):
    assert not [file for file in export(tmp_path, name="Aux")["files"] if file.lower().startswith("aux.")]
    assert self_test(tmp_path).passed


def test_the_same_model_gives_the_same_bytes(package, tmp_path):
    export(tmp_path)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {x.name: x.read_bytes() for x in package.iterdir()}


@pytest.mark.parametrize("name", ["windows-x86-64", "macos-arm64"])
def test_the_gpu_drivers_and_the_engines_own_c_link_for_other_systems(name, tmp_path):
    tools = Toolset(load_target(name))
    for source in ("cuda.c", "opencl.c", "../planner/search.c", "../devices/stopwatch.c"):
        objects = [tools.cached_object(RUNTIME / file, ["-fvisibility=default"]) for file in ("gpu.c", source)]
        tools.shared_library(objects, tmp_path / "linked.dll")
        assert (tmp_path / "linked.dll").read_bytes()[:2] == (b"MZ" if name.startswith("windows") else b"\xcf\xfa")


def test_cmake_gives_a_program_the_import_library(package, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.14)
        project(app NONE)
        set_property(GLOBAL PROPERTY TARGET_SUPPORTS_SHARED_LIBS TRUE)
        find_package(pair REQUIRED PATHS "{package.as_posix()}")
        get_target_property(linked pair::pair IMPORTED_IMPLIB)
        file(COPY "${{linked}}" DESTINATION .)
        """,
        "utf-8",
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", stdin=subprocess.DEVNULL)
    assert b"__imp_wide_run" in (tmp_path / "build" / "pair.lib").read_bytes()
