"""The CUDA path without a GPU: its own tests against a mock of the driver, and what only a mock can show."""

import _ctypes
import ctypes
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright
from tests.engine.back_ends.gpu import mock_cuda
from tests.engine.back_ends.gpu.test_libraries import for_gpu
from tests.engine.build.models import export_compiled, floats, perceptron
from tests.engine.tuning.tuning_kit import after, tune
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright.codegen.launches import Command
from tilewright.devices.gpu.driver import Driver
from tilewright.targets.profiles import load_target
from tilewright_resources.loader import Library, RunError

COPY = Command("", "", (1, 1, 1), (1, 1, 1), (0, 4, 4))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    environment = mock_cuda.environment(tmp_path_factory.mktemp("driver"))

    def run(*arguments, **variables):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_the_tests_that_need_a_gpu_pass(python):
    report = python("-m", "pytest", "-q", "-k", "cuda and not mock and not toolkits", Path(__file__).parent)
    assert "passed" in report.splitlines()[-1] and "no NVIDIA GPU" not in report


def test_a_model_is_one_graph_and_no_failure_leaks(python, tmp_path):
    target = load_target("cuda-sm90")
    export_compiled([for_gpu(perceptron()[0], target)], target, 1, tmp_path, "net")
    python("-c", f"import sys, {__name__} as tests; tests.exercise(sys.argv[1]); tests.unload(sys.argv[1])", tmp_path)


def test_a_time_leaves_out_the_upload_of_the_graph(python):
    python("-c", f"import {__name__} as tests; tests.time_one_copy()")


def test_a_gpu_in_exclusive_process_mode_passes_between_the_workers_and_the_program(python, tmp_path):
    script = f"import sys, {__name__} as tests; tests.share(sys.argv[1])"
    python("-c", script, tmp_path, **{mock_cuda.EXCLUSIVE: str(tmp_path / "lock")})


def share(folder):
    """In a process that has the mock."""
    x = dense_input(rows=2)
    with tilewright.load(write_dense(Path(folder, "dense.onnx"), rows=2), target="cuda") as model:
        trials = tune(model._model.context, model._model.graph, after(3), together=True).trials
        assert len(trials) >= 3 and {trial.status for trial in trials} == {"ok"}
        model.export(Path(folder, "out"))
        with Library(Path(folder, "out")) as library:
            assert_is_dense_of(*library.model().run_list([x]), x)
        with Path(os.environ[mock_cuda.EXCLUSIVE]).open() as another_process, Library(Path(folder, "out")) as library:
            fcntl.flock(another_process, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with pytest.raises(RunError, match="exclusive-process mode"):
                library.model().run_list([x])
            with pytest.raises(tilewright.UserError, match="exclusive-process mode"):
                model.tune(60)


def unload(folder):
    """In a process that has the mock. This is `dlclose` as a C program calls it."""
    driver = mock_cuda.DRIVER
    before = set(driver.things), driver.retained
    library = ctypes.CDLL(str(Path(folder, "libnet.so")))
    assert library.net_gpu_context(None) == 0 and set(driver.things) > before[0]
    _ctypes.dlclose(library._handle)
    assert (set(driver.things), driver.retained) == before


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
