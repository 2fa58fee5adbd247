"""Kernels for the other x86-64 systems, run in this process as they will be linked."""

import re
from dataclasses import replace

import pytest

from tests.engine.measure.kit import OnBench
from tests.engine.measure.test_checking import FAULTS, elementwise, faulty_kernel
from tests.engine.variants.test_winograd import convolution
from tilewright.codegen.kernel import build_kernel
from tilewright.devices.cpu import obstacle
from tilewright.devices.cpu_bench import CpuBench
from tilewright.measure.cases import make_case
from tilewright.measure.checking import checker_for
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Annotate
from tilewright.targets import host_target, load_target
from tilewright.tensor import te
from tilewright.variants.variant import variant_names

PARALLEL = Schedule(steps=(Annotate("map1", "i", "parallel"),))


@pytest.fixture(params=["windows-x86-64", "macos-x86-64", "x86-64-v3"])
def target(request):
    if reason := obstacle(target := load_target(request.param), kernels_only=True):
        pytest.skip(f"the CPU lacks instructions: {reason}")
    return target


def fault_of(target, workload, kernel):
    return OnBench(CpuBench(target, 2), kernel, make_case(workload, [None])).check().fault


def test_kernels_are_checked_here_though_the_library_may_not_run(target):
    assert checker_for(target, 2).where == "on this computer"
    assert bool(obstacle(target)) == (target.system != host_target().system)
    assert target.isa == load_target("x86-64-v3").isa


def test_a_parallel_loop_runs_on_this_systems_threads(target):
    workload = elementwise(te.exp, size=100)
    fault = fault_of(target, workload, build_kernel(workload, PARALLEL, target))
    assert fault == ""


def test_the_oldest_cpu_rounds_and_converts_with_no_library(target):
    """A call would find this system's library, which may have the other convention."""
    target = replace(target, cpu="x86-64", features=("+sse", "+sse2"), vector_bits=128)
    roundings = (te.floor, te.ceil, te.round, te.trunc, lambda x: x.astype("float16").astype("float32"))
    workload = elementwise(lambda x: sum((f(x * 9) for f in roundings), x), size=100)
    kernel = build_kernel(workload, PARALLEL, target)
    calls = re.findall(rb"floor|ceil|rint|trunc|hfsf", kernel.object)
    assert calls == []
    fault = fault_of(target, workload, kernel)
    assert fault == ""


def test_a_kernel_of_several_objects_is_loaded_whole(target):
    workload, _, weights = convolution(8, 8, (9,), (3,))
    winograd = next(name for name in variant_names(workload, target) if name.startswith("winograd"))
    kernel = build_kernel(workload, Schedule(winograd, ()), target)
    fault = OnBench(CpuBench(target, 1), kernel, make_case(workload, [None, weights])).check().fault
    assert (len(kernel.objects), fault) == (3, "")


@pytest.mark.parametrize(("fault", "body"), FAULTS.items())
def test_a_faulty_kernel_with_a_large_frame_is_caught(target, fault, body):
    workload = elementwise(lambda x: x, "int32", size=1)
    body = f"%frame = alloca [20000 x i8]\nstore volatile ptr %frame, ptr %frame\n{body}"
    kernel = faulty_kernel(build_kernel(workload, Schedule(), target), body, target)
    probes = b"chkstk" in kernel.object
    assert probes == (target.system == "windows")
    found = fault_of(target, workload, kernel)
    assert fault in found and bool(found) == bool(fault)
