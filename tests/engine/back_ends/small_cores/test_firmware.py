"""Untuned exports, linked into a firmware of their own and counted under QEMU."""

import shutil

import numpy as np
import pytest

import tilewright
from tests.benchmarks.microcontrollers import row
from tests.engine.back_ends.small_cores.cores import TARGETS
from tests.engine.back_ends.small_cores.layers import Network
from tests.engine.importers.tflite.files import run_litert
from tests.firmware import programs, run_firmware


def exported_and_run(path, target, runs, folder):
    for program in programs(target):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    with tilewright.load(path, target=target) as model:
        model.export(folder / "package", name="model")
    return run_firmware(target, folder / "package", runs, folder)


@pytest.mark.parametrize("target", [*TARGETS, "cortex-m7"])
def test_a_model_in_patches_equals_litert_in_less_than_its_largest_map(target, tmp_path):
    network = Network((1, 64, 24, 3)).conv(8).conv(24, (1, 1)).depthwise(stride=2).pool("MAX").conv(4)
    path, runs = network.save(tmp_path), [[network.input(seed)] for seed in range(2)]
    result = exported_and_run(path, target, runs, tmp_path)
    np.testing.assert_equal(result.outputs, run_litert(path.read_bytes(), runs))
    assert result.ram_bytes < 0.7 * 64 * 24 * 24
    assert result.errors == pytest.approx([0, 0], abs=0.02)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["kws", "ad"])
def test_mlperf_tiny_meets_its_bars_untuned(name, target, shared, tmp_path):
    path = shared / "models" / f"mlperf_{name}_int8.tflite"
    known = np.load(path.with_suffix(".tflm.npz"))
    result = exported_and_run(path, target, [[x] for x in known["inputs"]], tmp_path)
    equal = [np.array_equal(x.ravel(), y.ravel()) for (x,), y in zip(result.outputs, known["outputs"], strict=True)]
    *_, missed = row(target, name, result, equal)
    assert not missed
