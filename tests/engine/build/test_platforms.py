"""Packages for Arduino, PlatformIO, Zephyr and ESP-IDF. `tests.benchmarks.packages` gives them to their own tools."""

import json
import shutil

import numpy as np
import pytest

import tilewright
from tests.engine.back_ends.small_cores.layers import Network
from tests.engine.importers.tflite.files import run_litert
from tests.packages import HERE, WARNINGS, built_with_cmake, call
from tilewright.build.platforms import platform_files
from tilewright.targets import load_target

NETWORK = Network((1, 8)).dense(5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return NETWORK.save(tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="module")
def portable(path):
    with tilewright.load(path, target="portable-c") as model:
        model.pin("inputs", "workspace")
        yield model


@pytest.mark.parametrize("platform", ["arduino", "platformio", "zephyr", "esp-idf"])
def test_the_example_finds_what_litert_does(portable, path, platform, tmp_path):
    manifest = portable.export(package := tmp_path / "package", "m", package=platform)
    if platform in ("arduino", "platformio"):
        (sketch,), program = [*package.rglob("*.ino"), *package.rglob("main.cpp")], tmp_path / "app"
        call("cc", "-Os", *WARNINGS, "-c", package / "src/libm.c", "-o", tmp_path / "m.o")
        sources = [tmp_path / "m.o", "-xc++", sketch, HERE / "arduino/core.cpp"]
        call("c++", "-std=gnu++11", *WARNINGS, "-I", HERE / "arduino", "-I", package / "src", *sources, "-o", program)
    else:
        program = built_with_cmake(package, tmp_path / "build")
    zero = np.full((1, 8), manifest["models"][0]["inputs"][0]["quantization"]["zero_point"], np.int8)
    ((expected,),) = run_litert(path.read_bytes(), [[zero]])
    assert call(program).startswith(f"m: status 0, largest output at {expected.argmax()}")
    written = {file.relative_to(package).as_posix() for file in package.rglob("*") if file.is_file()}
    assert written == {"manifest.json", *manifest["files"]}
    assert platform != "platformio" or json.loads((package / "library.json").read_text())["headers"] == "m.h"


@pytest.mark.parametrize(
    ("target", "folder"),
    [
        ("cortex-m0plus", "cortex-m0plus"),
        ("cortex-m4", "cortex-m4/fpv4-sp-d16-hard"),
        ("cortex-m4-soft", "cortex-m4"),
        ("cortex-m7", "imxrt1062"),
        ("rv32imc", "esp32c3"),
        ("rv32imac", "esp32c6"),
    ],
)
def test_arduino_finds_the_library_by_its_boards_mcu(target, folder):
    files = platform_files("arduino", "m", load_target(target))
    assert f"src/{folder}/libtilewright_m.a" in files
    assert target == "rv32imc" or not any("esp32c3" in file for file in files)


def test_a_project_builds_a_package_whose_header_suits_any_float_calls(path, tmp_path):
    if not shutil.which("arm-none-eabi-gcc"):
        pytest.skip("arm-none-eabi-gcc is not installed")
    keys = f'format = 1\nname = "m"\ntarget = "cortex-m4"\npackage = "arduino"\n[[models]]\npath = "{path.as_posix()}"'
    (tmp_path / "app.tilewright").write_text(keys)
    tilewright.build_project(tmp_path / "app.tilewright")
    stated = dict(line.split("=", 1) for line in (tmp_path / "out/library.properties").read_text().splitlines())
    assert {"name", "version", "author", "maintainer", "sentence", "paragraph", "url"} < stated.keys()
    assert (stated["precompiled"], stated["includes"]) == ("true", "m.h")
    command = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-fsyntax-only", tmp_path / "out/src/m.h"]
    for convention in ("hard", "softfp", "soft"):
        call(*command, f"-mfloat-abi={convention}")


@pytest.mark.parametrize(
    ("platform", "target", "cause"),
    [
        ("mbed", "cortex-m4", "give arduino"),
        ("zephyr", "host", "for a microcontroller"),
        ("esp-idf", "cortex-m4", "C3"),
    ],
)
def test_a_package_that_cannot_be_is_refused(platform, target, cause):
    with pytest.raises(tilewright.UserError, match=cause):
        platform_files(platform, "m", load_target(target))
