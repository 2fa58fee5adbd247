"""Kernels for other Linux computers, under qemu-user. Faulty ones are written in LLVM IR."""

import shutil
from dataclasses import replace

import pytest

from tests.engine.measure.kit import OnBench
from tests.engine.measure.test_checking import FAULTS, elementwise, faulty_kernel
from tilewright.codegen.kernel import build_kernel
from tilewright.devices.stand_ins import QemuUser, emulator_for
from tilewright.errors import UserError
from tilewright.measure.cases import make_case
from tilewright.measure.checking import checker_for
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Annotate
from tilewright.targets.profiles import load_target
from tilewright.tensor import te


@pytest.fixture(params=["aarch64-linux", "armv7-linux", "x86-64-v3"])
def target(request):
    target = load_target(request.param)
    if not shutil.which("qemu-aarch64"):
        pytest.skip("qemu-user is not installed")
    return target


def emulated_fault(target, threads, kernel, case):
    return OnBench(QemuUser(emulator_for(target)).open(target, threads), kernel, case).check().fault


def test_every_thread_does_its_share(target):
    workload = elementwise(te.exp, size=100)
    kernel = build_kernel(workload, Schedule(steps=(Annotate("map1", "i", "parallel"),)), target)
    assert emulated_fault(target, 3, kernel, make_case(workload, [None])) == ""


@pytest.mark.parametrize(
    ("fault", "body"), [*FAULTS.items(), ("it faulted", "store volatile i32 0, ptr inttoptr (i64 8 to ptr)")]
)
def test_a_faulty_kernel_is_caught(target, fault, body):
    workload = elementwise(lambda x: x, "int32", size=1)
    kernel = faulty_kernel(build_kernel(workload, Schedule(), target), body, target)
    found = emulated_fault(target, 1, kernel, make_case(workload, [None]))
    assert fault in found and bool(found) == bool(fault)


def test_a_kernel_for_apple_silicon_is_checked_as_it_compiles_for_linux():
    if not shutil.which("qemu-aarch64"):
        pytest.skip("qemu-aarch64 is not installed")
    mac, workload = load_target("macos-arm64"), elementwise(te.exp, size=100)
    kernel = build_kernel(workload, Schedule(steps=(Annotate("map1", "i", "parallel"),)), mac)
    setup = checker_for(mac, 2).setup
    bench = setup.device.open(mac, 2)
    faults = [
        OnBench(bench, kernel, make_case(x, [None])).check().fault for x in (workload, elementwise(te.erf, size=100))
    ]
    assert not faults[0] and "differ" in faults[1]


def test_what_no_emulator_runs_is_named():
    with pytest.raises(UserError, match="QEMU lacks avx512"):
        emulator_for(load_target("x86-64-v4"))
    with pytest.raises(UserError, match="no emulator runs code for x86_64-pc-windows"):
        emulator_for(replace(load_target("x86-64-v3"), triple="x86_64-pc-windows-msvc"))
