"""Each core's library, linked by GCC into a firmware, on an emulated core that faults on what the real one lacks.

These exports skip the check of each kernel, for which Zig would first build its runtime for every core.
"""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.benchmarks.microcontrollers import MOST_INSTRUCTIONS
from tests.engine.back_ends.small_cores.layers import Network
from tests.engine.build.models import Sketch, floats
from tests.engine.importers.tflite.files import run_litert
from tests.engine.sampled import contents_of
from tests.firmware import CORES, programs, run_firmware
from tilewright.build.package import export_package
from tilewright.codegen.kernel import build_kernel
from tilewright.importers.load import load_graph
from tilewright.memory.program import LoweredModel
from tilewright.planning.partition import LAYOUTS, partition_for
from tilewright.planning.space import Space
from tilewright.targets import load_target
from tilewright.tensor import DType, te

SOFT = ["-mfloat-abi=soft"]
SOFTFP, HARD = ([f"-mfloat-abi={name}", "-mfpu=fpv4-sp-d16"] for name in ("softfp", "hard"))
NETWORK = Network((1, 9, 7, 3)).conv(8).depthwise().conv(6, (1, 1)).pool("AVERAGE").dense(5)


def firmware_of(graph, name, folder, **changes):
    """A function that links the export with some flags, and runs it."""
    for program in programs(name):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    target = replace(load_target(name), **changes)
    kernels = partition_for(target, graph, LAYOUTS[0])
    workloads = {kernel.workload for kernel in kernels.kernels}
    built = {x: build_kernel(x, Space(x, target, 1).first().schedule, target) for x in workloads}
    export_package(contents_of([LoweredModel("model", kernels, built)], target, 1), folder / "package", "model")
    return lambda x, flags=(): run_firmware(name, folder / "package", [[x]], folder, flags=flags)


def assert_equals_litert(result, folder):
    np.testing.assert_equal(result.outputs, run_litert(NETWORK.save(folder).read_bytes(), [[NETWORK.input()]]))


def of_each_element(function):
    sketch = Sketch("model")
    return sketch.done(sketch.node("y", 16, lambda i, x: function(x[i]), sketch.vector("x", 16)))


@pytest.mark.parametrize("name", ["cortex-m3", "rv32imc"])
def test_a_model_equals_litert(name, tmp_path, monkeypatch):
    """GCC for RISC-V is too large to install for one test."""
    monkeypatch.setitem(CORES, "rv32imc", replace(CORES["rv32imc"], compiler=CORES["rv32imac"].compiler))
    assert_equals_litert(firmware_of(NETWORK.graph(tmp_path), name, tmp_path)(NETWORK.input()), tmp_path)


def test_integers_need_no_fpu_and_link_under_any_float_convention(tmp_path):
    counts = []
    for name, flags in (("cortex-m4-soft", []), ("cortex-m4-soft", HARD), ("cortex-m33", SOFT)):
        result = firmware_of(NETWORK.graph(tmp_path), name, tmp_path)(NETWORK.input(), flags)
        assert_equals_litert(result, tmp_path)
        counts.append(result.instructions)
    assert max(counts) < 1.001 * min(counts)


def test_floats_use_the_fpu_in_a_firmware_that_passes_them_in_general_registers(tmp_path):
    graph, x = of_each_element(lambda x: te.floor(x * 8) + te.sqrt(abs(x))), floats(16)
    run = firmware_of(graph, "cortex-m4", tmp_path)
    with pytest.raises(AssertionError, match=r"needs the FPU.*cortex-m4-soft"):
        run(x, SOFT)
    result = run(x, SOFTFP)
    np.testing.assert_array_equal(result.outputs[0][0], np.floor(x * 8) + np.sqrt(abs(x)))
    assert result.instructions < 16 * 60


def test_a_library_that_calls_math_h_links_only_under_its_own_convention(tmp_path):
    run, x = firmware_of(of_each_element(te.floor), "cortex-m4-soft", tmp_path), floats(16)
    np.testing.assert_array_equal(run(x).outputs[0][0], np.floor(x))
    with pytest.raises(AssertionError, match="uses VFP register arguments"):
        run(x, HARD)


def test_a_cortex_m7_can_work_in_device_memory(tmp_path):
    graph, x, trapping = NETWORK.graph(tmp_path), NETWORK.input(), ["-DTRAP_UNALIGNED"]
    assert_equals_litert(firmware_of(graph, "cortex-m7", tmp_path)(x, trapping), tmp_path)
    with pytest.raises(AssertionError, match="qemu-system-arm failed"):
        firmware_of(graph, "cortex-m7", tmp_path, aligned_only=False)(x, trapping)


def test_a_cortex_m7_reads_no_words_from_a_slice_at_an_odd_address(tmp_path):
    sketch, x = Sketch("model"), np.arange(40, dtype=np.int8)
    part = sketch.node("part", 32, lambda i, x: x[i + 3], sketch.vector("x", 40, DType.INT8))
    run = firmware_of(sketch.done(part), "cortex-m7", tmp_path)
    np.testing.assert_array_equal(run(x, ["-DTRAP_UNALIGNED"]).outputs[0][0], x[3:35])


@pytest.mark.parametrize(("name", "flags"), [("cortex-m0plus", []), ("portable-c", ["-O2"]), ("portable-c", ["-Os"])])
def test_keyword_spotting_meets_its_bar_untuned(name, flags, shared, tmp_path):
    path = shared / "models" / "mlperf_kws_int8.tflite"
    known = np.load(path.with_suffix(".tflm.npz"))
    result = firmware_of(load_graph(path), name, tmp_path)(known["inputs"][0], flags)
    np.testing.assert_array_equal(result.outputs[0][0].ravel(), known["outputs"][0].ravel())
    assert result.instructions <= MOST_INSTRUCTIONS[name, "kws"]
