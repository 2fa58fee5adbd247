"""The vendors' own tools as oracles: NVIDIA's assembler, and the headers that declare the drivers' functions."""

import re
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engine.back_ends.gpu.workloads import PRODUCTS, ROWS, VARYING, convolution, dense
from tests.engine.shared_models import shapes_of
from tilewright.codegen.kernel import build_kernel
from tilewright.codegen.link import RUNTIME
from tilewright.importers.load import load_graph
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.targets.profiles import load_target

TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
needs_toolkit = pytest.mark.skipif(not TOOLKIT.exists(), reason="nvidia-cuda-nvcc is not installed")
LARGE = [dense(128, 1536, 384), dense(128, 384, 1536), dense(2048, 2048, 2048), convolution(64, 64, 56, 3, 1, None)]


def assemble(ptx, architecture):
    """Fails unless ptxas takes the file, and keeps everything in registers."""
    command = [TOOLKIT / "bin" / "ptxas", f"-arch={architecture}", "-v", ptx, "-o", ptx.with_suffix(".cubin")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", result.stderr)) == {"0"}, result.stderr


def assemble_first_schedules(workloads, target, folder):
    for workload in workloads:
        kernel = build_kernel(workload, Space(workload, target, 1).first().schedule, target, "kernel")
        (folder / "kernel.ptx").write_bytes(kernel.object)
        assemble(folder / "kernel.ptx", target.cpu)


@needs_toolkit
@pytest.mark.parametrize(("name", "precision"), [("cuda-sm90", "float32"), ("cuda-sm90", "tf32"), ("cuda", "fp16")])
def test_first_schedules_assemble_without_spills(name, precision, tmp_path):
    workloads = [*LARGE, *([*PRODUCTS.values(), *ROWS.values(), *VARYING.values()] if precision == "float32" else [])]
    assemble_first_schedules(workloads, replace(load_target(name), precision=precision), tmp_path)


@needs_toolkit
def test_a_trained_model_assembles_without_spills(shared, tmp_path):
    path = shared / "models" / "mlperf_vww_float.tflite"
    kernels = partition(load_graph(path, shapes_of(path))).kernels
    assemble_first_schedules({kernel.workload for kernel in kernels}, load_target("cuda-sm90"), tmp_path)


@needs_toolkit
def test_the_declarations_of_the_cuda_driver_are_nvidias():
    flags = ["-fsyntax-only", "-DTW_CHECK_AGAINST_CUDA_H", "-I", TOOLKIT / "include"]
    subprocess.run(["cc", *flags, RUNTIME / "cuda.c"], check=True)


@pytest.mark.skipif(not Path("/usr/include/CL/cl.h").exists(), reason="opencl-c-headers is not installed")
def test_the_declarations_of_opencl_are_those_of_khronos():
    flags = ["-fsyntax-only", "-DTW_CHECK_AGAINST_CL_H", "-DCL_TARGET_OPENCL_VERSION=120"]
    subprocess.run(["cc", *flags, RUNTIME / "opencl.c"], check=True)
