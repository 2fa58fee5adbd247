"""The self-test sees any damaged weight, in every kind of export, and takes nothing on trust from the library."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.back_ends.gpu.test_libraries import for_gpu
from tests.engine.build.models import HOST, Sketch, compiled, export_compiled, floats, perceptron
from tests.engine.build.tools import ARM_LIBRARIES, attempt, build, run
from tilewright.build.known_outputs import known_outputs
from tilewright.codegen.link import Toolset
from tilewright.devices.gpu.local import local_gpu
from tilewright.graph.operators.reduction import arg_extreme
from tilewright.targets.profiles import load_target
from tilewright.tensor import te

WEIGHTS = -np.abs(floats(8, 24)) * np.float32([[1], [-1]] * 4)
"""On the self-test's inputs, a ReLU hides every other row."""
DAMAGED = "the weights are damaged, or are those of another export\nFAILED\n"


def export(folder, target):
    sketch = Sketch("net")
    graph = sketch.done(sketch.map("y", lambda x: te.maximum(x, 0), sketch.dense("d", sketch.vector("x", 24), WEIGHTS)))
    model = for_gpu(graph, target) if target.gpu else compiled(graph, target)
    return export_compiled([model], target, 1, folder, "net")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(WEIGHTS[2, 5].tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("name", "key"), [("host", "library"), ("host", "static_library"), ("opencl", "library")])
def test_one_flipped_bit_in_a_weight_that_no_output_shows_is_seen(name, key, tmp_path):
    target = load_target(name)
    if target.gpu and not local_gpu(target):
        pytest.skip("there is no GPU")
    library = tmp_path / export(tmp_path, target)[key]
    assert run(build(tmp_path / "selftest.c", tmp_path / "selftest", library)) == "passed\n"
    flip_a_bit(library)
    damaged = attempt(build(tmp_path / "selftest.c", tmp_path / "selftest", library))
    assert (damaged.returncode, damaged.stdout) == (1, DAMAGED)


def test_it_is_seen_in_portable_c(tmp_path):
    library = tmp_path / export(tmp_path, load_target("portable-c"))["library"]
    assert run(build(tmp_path / "selftest.c", tmp_path / "selftest", library, flags=["-O2"])) == "passed\n"
    library.write_text(re.sub(r"(?<== \{\{\n)\d+", lambda byte: str(int(byte[0]) ^ 1), library.read_text()))
    assert attempt(build(tmp_path / "selftest.c", tmp_path / "selftest", library, flags=["-O2"])).stdout == DAMAGED


def test_it_is_seen_in_a_library_for_another_computer(tmp_path):
    if not ARM_LIBRARIES.exists():
        pytest.skip("libc6-arm64-cross is not installed")
    target = load_target("aarch64-linux")
    export(tmp_path, target)
    (tools := Toolset(target)).compile(tmp_path / "selftest.c", tmp_path / "selftest.o")
    tools.program([tmp_path / "selftest.o", tmp_path / "libnet.a"], tmp_path / "test")
    assert run("qemu-aarch64", "-L", ARM_LIBRARIES, tmp_path / "test") == "passed\n"
    flip_a_bit(tmp_path / "test")
    assert attempt("qemu-aarch64", "-L", ARM_LIBRARIES, tmp_path / "test").stdout == DAMAGED


def test_it_is_seen_on_a_microcontroller(tmp_path):
    export(tmp_path, load_target("cortex-m4"))
    (tmp_path / "start.c").write_text(
        """extern void _start(void);
        static void reset(void) { *(volatile unsigned *)0xE000ED88 |= 15 << 20; _start(); } /* turns the FPU on */
        __attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void *)0x20100000, reset};
        """
    )
    flags = ["-mthumb", "-mcpu=cortex-m4", "-mfloat-abi=hard", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"]
    run("arm-none-eabi-gcc", *flags, "start.c", "selftest.c", "libnet.a", "-lm", "-o", "test", cwd=tmp_path)
    board = [
        "-machine",
        "mps2-an386",
        "-nodefaults",
        "-display",
        "none",
        "-semihosting-config",
        "enable=on,target=native",
        "-kernel",
    ]
    assert run("qemu-system-arm", *board, tmp_path / "test") == "passed\n"
    flip_a_bit(tmp_path / "test")
    assert attempt("qemu-system-arm", *board, tmp_path / "test").stdout == DAMAGED


def test_a_large_library_that_computes_something_else_fails(tmp_path):
    right = compiled(perceptron(sizes=(1200, 1200))[0])
    sketch = Sketch("other")
    other = compiled(sketch.done(sketch.map("y", abs, sketch.vector("x", 1200))))
    kernels = {**right.kernels, right.graph.kernels[-1].workload: next(iter(other.kernels.values()))}
    export_compiled([replace(right, kernels=kernels)], HOST, 1, tmp_path, "net")
    assert "but should be" in attempt(build(tmp_path / "selftest.c", tmp_path / "test", tmp_path / "libnet.so")).stdout


@pytest.mark.parametrize(("lead", "known"), [(1e-7, np.nan), (1e-2, 1)])
def test_an_index_among_near_ties_is_not_expected(lead, known):
    sketch = Sketch("best")
    graph = sketch.done(*sketch.add("y", "ArgMax", {"y": arg_extreme(sketch.read(sketch.vector("x", 3)), 0, "int64")}))
    np.testing.assert_equal(known_outputs(graph, [np.float32([0.5, 0.5 + lead, 0.1])], 1e-3), [[known]])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_mask_of_the_lowest_float_overflows_nothing():
    sketch, scores = Sketch("best"), np.float32([0.5, *[np.finfo(np.float32).min] * 7])
    graph = sketch.done(*sketch.add("y", "ArgMax", {"y": arg_extreme(sketch.read(sketch.vector("x", 8)), 0, "int64")}))
    np.testing.assert_equal(known_outputs(graph, [scores], 1e-3), [[0]])
