"""A CPU for each family of dot-product instructions, and running a kernel on it: natively, or under qemu-user."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.engine.kernels import THREADS, call_fenced, run_built, run_kernel
from tilewright.codegen.kernel import build_kernel
from tilewright.devices.cpu import obstacle
from tilewright.devices.recompiled import can_recompile, recompiled
from tilewright.devices.stand_ins import emulator_for, run_emulated
from tilewright.errors import UserError
from tilewright.targets import host_target
from tilewright.targets.profiles import load_target


def _extended(base, *features):
    target = load_target(base)
    return replace(target, features=(*target.features, *(f"+{feature}" for feature in features)))


CPUS = {
    "sse2": replace(load_target("x86-64-v3"), cpu="x86-64", features=("+sse", "+sse2"), vector_bits=128),
    "avx2": load_target("x86-64-v3"),
    "avxvnni": _extended("x86-64-v3", "avxvnni"),
    "avx512": load_target("x86-64-v4"),
    "vnni": _extended("x86-64-v4", "avx512vnni", "avx512bf16"),
    "amx": load_target("x86-64-v4-amx"),
    "neon": load_target("aarch64-linux"),
    "dotprod": load_target("aarch64-linux-dotprod"),
    "i8mm": load_target("aarch64-linux-i8mm"),
    "armv7": load_target("armv7-linux"),
}


def run_on(target, workload, schedule, inputs):
    if target.architecture != "x86_64":
        try:
            emulator_for(target)
        except UserError as error:
            pytest.skip(str(error))
        return run_built(build_kernel(workload, schedule, target), inputs, partial(_emulate, target))
    if reason := obstacle(target):
        pytest.skip(f"the CPU lacks instructions: {reason}")
    return run_kernel(workload, schedule, inputs, target)


def run_or_recompile(target, workload, schedule, inputs):
    if obstacle(target) and can_recompile(target):
        kernel = recompiled(build_kernel(workload, schedule, target), target, host_target())
        return run_built(kernel, inputs, call_fenced)
    return run_on(target, workload, schedule, inputs)


def _emulate(target, kernel, block, parts):
    header = np.zeros(64, np.uint64)
    offsets = [header.nbytes + part.ctypes.data - block.ctypes.data for part in parts]
    header[: 2 + len(parts)] = [THREADS, len(parts), *offsets]
    memory = np.concatenate([header.view(np.uint8), block])
    assert run_emulated(target, kernel, memory) == 0
    block[:] = memory[header.nbytes :]
