"""Devices that run another machine's code on this computer, so that it can be checked. Their times mean nothing."""

import functools
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import numpy as np

from tilewright.build.cpu_features import needed_features
from tilewright.codegen.c.portable import portable_source
from tilewright.codegen.kernel import BuiltKernel
from tilewright.codegen.link import NO_RUNTIME, ToolFailed, Toolset, object_files
from tilewright.devices.cpu_bench import CpuBench, Rig
from tilewright.devices.device import Bench, Device, Loaded, Ran, Tensors
from tilewright.devices.native import Placed, lay_out
from tilewright.devices.recompiled import recompiled
from tilewright.errors import UserError
from tilewright.targets import Target, host_target
from tilewright.targets.target import Toolchain
from tilewright.temporary import temporary_folder
from tilewright.tensor import Array

_START = Path(str(resources.files("tilewright_resources") / "devices" / "emulated.c"))
_SYMBOL = b"tw_kernel_" + b"0" * 20
_EMULATORS = {"aarch64": "qemu-aarch64", "armv7": "qemu-arm", "x86_64": "qemu-x86_64"}
_FAULTS = {signal.SIGSEGV, signal.SIGFPE}
_SECONDS, _SLOWEST_FLOPS = 60, 2e6


@dataclass(frozen=True)
class PortableC(Device):
    """A library of source holds a kernel as C, and not the object code that was tuned."""

    identity: str = "C"

    def open(self, target: Target, threads: int) -> Bench:
        return _CBench(host_target(), 1)


class _CBench(CpuBench):
    def load(self, kernel: BuiltKernel, weights: Placed, tensors: Tensors) -> Loaded:
        return super().load(_as_c(kernel), weights, tensors)


@functools.lru_cache(maxsize=1)
def _as_c(kernel: BuiltKernel) -> BuiltKernel:
    with temporary_folder() as folder:
        source, code = folder / "kernel.c", folder / "kernel.o"
        source.write_text(portable_source({kernel.symbol: kernel.function}), "utf-8")
        Toolset(host_target()).compile(source, code, ["-fno-strict-aliasing", "-fvisibility=default"])
        return replace(kernel, object=code.read_bytes(), parts={})


@dataclass(frozen=True)
class QemuUser(Device):
    """Another Linux computer, or the same CPU as another system has. It goes by the emulator's name."""

    identity: str
    exact = True

    def open(self, target: Target, threads: int) -> Bench:
        return _EmulatedBench(target, threads)


def under_linux(target: Target) -> Target:
    """The same machine, if it has macOS or Windows. Any other is itself."""
    if target.system not in ("macos", "windows"):
        return target
    toolchain = Toolchain(f"{target.architecture}-linux-gnu")
    return replace(target, triple=f"{target.architecture}-unknown-linux-gnu", toolchain=toolchain)


def emulator_for(target: Target) -> str:
    """Raises UserError if there is none."""
    if target.system != "linux" or target.architecture not in _EMULATORS:
        raise UserError(f"no emulator runs code for {target.triple}")
    if beyond := [name for name in needed_features(target) if name.startswith("avx") and name not in ("avx", "avx2")]:
        raise UserError(f"this CPU cannot run the target, and QEMU lacks {beyond[0]}")
    if not shutil.which(program := _EMULATORS[target.architecture]):
        raise UserError(f"{program} is not on the PATH; on Linux, install the package qemu-user")
    return program


@dataclass(frozen=True)
class _EmulatedBench(Bench):
    target: Target
    threads: int

    def load(self, kernel: BuiltKernel, weights: Placed, tensors: Tensors) -> Loaded:
        linux = under_linux(self.target)
        kernel = kernel if linux is self.target else recompiled(kernel, self.target, linux)
        return _Emulated(linux, self.threads, kernel, weights, tensors)


@dataclass(frozen=True)
class _Emulated(Loaded):
    target: Target
    threads: int
    kernel: BuiltKernel
    weights: Placed
    tensors: Tensors

    def run(self) -> Ran:
        rig, blobs = Rig(self.tensors, self.kernel, self.threads), self.weights.blobs
        rig.reset()
        count = len(rig.inputs) + len(blobs) + len(rig.outputs) + 1
        block, (header, memory, *weights) = lay_out([np.zeros(2 + count, np.uint64), rig.block, *blobs])
        moved, base = memory.ctypes.data - rig.block.ctypes.data, block.ctypes.data
        arguments = rig.arguments([blob.ctypes.data - moved for blob in weights])
        header.view(np.uint64)[:] = [self.threads, count, *(address + moved - base for address in arguments)]
        status = run_emulated(self.target, self.kernel, block)
        if -status in _FAULTS:
            return Ran((), 0.0, f"it faulted: {signal.strsignal(-status)}")
        if status not in (0, 1):
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise UserError(f"QEMU could not run it: {cause}")
        rig.block[:] = memory
        return rig.ran(status, 0.0)

    def time(self, footprint: int) -> float:
        raise TypeError("an emulator's times mean nothing")


def run_emulated(target: Target, kernel: BuiltKernel, block: Array) -> int:
    """`block` is what emulated.c takes, and is changed in place. Returns the exit status."""
    seconds = _SECONDS + kernel.workload.dag.flops / _SLOWEST_FLOPS
    with temporary_folder(runnable=True) as folder, tempfile.TemporaryFile() as memory:
        program = folder / "program"
        program.write_bytes(_program(target, kernel))
        program.chmod(0o700)
        memory.write(block.data)
        memory.flush()
        command = [emulator_for(target), "-cpu", "max", str(program)]
        try:
            done = subprocess.run(command, stdin=memory, capture_output=True, cwd=folder, timeout=seconds, check=False)
        except subprocess.TimeoutExpired as error:
            raise UserError(f"QEMU had not run it after {seconds:.0f} s") from error
        if done.returncode > 0 and done.stderr:
            raise UserError(f"QEMU could not run it: {done.stderr.decode(errors='replace').strip()[-200:]}")
        memory.seek(0)
        memory.readinto(block.data)
    return done.returncode


@functools.lru_cache(maxsize=1)
def _program(target: Target, kernel: BuiltKernel) -> bytes:
    tools = Toolset(target)
    with temporary_folder() as folder:
        program, code = folder / "program", {"kernel": kernel.object.replace(kernel.symbol.encode(), _SYMBOL)}
        objects = [tools.cached_object(_START, ["-ffreestanding"]), *object_files(code | dict(kernel.parts), folder)]
        try:
            tools.executable(objects, program, ["-nostdlib", NO_RUNTIME])
        except ToolFailed:  # Zig takes some twenty seconds to build its compiler runtime, which few kernels call.
            tools.executable(objects, program, ["-nostdlib", "-rtlib=compiler-rt"])
        return program.read_bytes()
