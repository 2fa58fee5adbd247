"""The CUDA path without a GPU: its own tests against a mock of the driver, and what only a mock can show."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.export.models import floats, perceptron
from tests.engine.gpu import mock_cuda
from tests.engine.gpu.test_libraries import for_gpu
from tilewright.codegen.launches import Command
from tilewright.devices.gpu.driver import Driver
from tilewright.export.package import export_package
from tilewright.targets.profiles import load_target
from tilewright_resources.loader import Library, RunError

COPY = Command("", "", (1, 1, 1), (1, 1, 1), (0, 4, 4))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    environment = mock_cuda.environment(tmp_path_factory.mktemp("driver"))

    def run(*arguments):
        result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_the_tests_that_need_a_gpu_pass(python):
    report = python("-m", "pytest", "-q", "-k", "cuda and not mock and not toolkits", Path(__file__).parent)
    assert "passed" in report.splitlines()[-1] and "no NVIDIA GPU" not in report


def test_a_model_is_one_graph_and_no_failure_leaks(python, tmp_path):
    target = load_target("cuda-sm90")
    export_package([for_gpu(perceptron()[0], target)], target, 1, tmp_path, "net")
    python("-c", f"import sys, {__name__} as tests; tests.exercise(sys.argv[1])", tmp_path)


def test_a_time_leaves_out_the_upload_of_the_graph(python):
    python("-c", f"import {__name__} as tests; tests.time_one_copy()")


def time_one_copy():
    """In a process that has the mock."""
    driver = Driver("cuda")
    sequence = driver.record(driver.allocate(8), {"": driver.load(b"")}, [COPY])
    assert driver.time(sequence) == driver.time(sequence) > 0


def exercise(folder):
    """In a process that has the mock."""
    driver, x = mock_cuda.DRIVER, floats(24)
    with Library(folder) as library, pytest.MonkeyPatch.context() as patch:
        model, stop = library.model(), library._native.net_stop_threads
        model.run_list([x])
        first = driver.calls.copy()
        (y,) = model.run_list([x])
        assert abs(y - perceptron()[1](x)).max() < 1e-3
        later = [name for name in driver.calls[len(first) :] if not name.startswith("cuCtx")]
        assert later == ["cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"]
        assert first.count("cuMemAlloc_v2") == 1
        for name in sorted(x for x in set(first) if not x.startswith(("cuCtx", "cuStreamEnd")) and "Destroy" not in x):
            stop()
            assert (driver.things, driver.retained, driver.thread.depth) == ({}, 0, 0), name
            patch.setenv(mock_cuda.FAILING, name)
            with pytest.raises(RunError, match=f"{name} returned CUDA_ERROR_OUT_OF_MEMORY"):
                model.run_list([x])
            patch.delenv(mock_cuda.FAILING)
            assert (model.run_list([x])[0] == y).all()
        gpu = Driver("cuda")
        given, result = gpu.allocate(x.nbytes), gpu.allocate(y.nbytes)
        gpu.write(given, 0, x)
        pointers = ctypes.byref(given.address), ctypes.byref(result.address)
        assert library._native.perceptron_run_device(*pointers, None, None) == 0
        stop()  # with that run still queued
        assert gpu.read(result, 0, y.nbytes).tobytes() == y.tobytes()
