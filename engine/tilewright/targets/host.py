"""The machine that Tilewright is running on, as a target."""

import contextlib
import ctypes
import functools
import platform
import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import psutil

from tilewright.targets import windows
from tilewright.targets.arm_features import arm_features
from tilewright.targets.processors import apple_number
from tilewright.targets.target import Cache, Target, Toolchain

_TYPICAL_CACHE_BYTES = (32 << 10, 512 << 10, 16 << 20)
_APPLE_CACHES = {1: "hw.perflevel0.l1dcachesize", 2: "hw.perflevel0.l2cachesize"}
_ASK_FOR_AMX = tuple(map(ctypes.c_long, (158, 0x1023, 18)))
"""The system call by which a kernel asks too. A sandbox may refuse it."""
_ONE_512_BIT_UNIT = ("znver4", "cannonlake", "icelake-client", "tigerlake", "rocketlake")
_FOUR_NEON_UNITS = ("apple", "neoverse-v", "cortex-x", "grace", "oryon")


@functools.cache
def host_target() -> Target:
    features = tuple(sorted(llvm.get_host_cpu_features().flatten().split(",")))
    target = Target(
        "host",
        "cpu",
        portable_triple(llvm.get_process_triple()),
        llvm.get_host_cpu_name(),
        tuple(feature for feature in features if feature),
        clock_hz=_nominal_clock(),
        memory_bytes_per_cycle=6.0,
        keys=("cpu",),
    )
    describe = {"x86_64": _with_x86_vectors, "aarch64": _with_arm_vectors}.get(target.architecture)
    target = describe(target) if describe else target
    speeds = (max(16.0, target.vector_bits / 4), 32.0, 16.0)
    caches = tuple(Cache(size, speed) for size, speed in zip(_cache_bytes(), speeds, strict=False))
    return replace(target, caches=caches, toolchain=Toolchain(f"{target.architecture}-{_zig_system(target)}"))


def portable_triple(triple: str) -> str:
    """That of the built-in target for the same system. LLVM's own names this very release of macOS."""
    architecture = triple.partition("-")[0]
    if "apple" in triple:
        return f"{architecture}-apple-macosx11.0.0"
    return f"{architecture}-w64-windows-gnu" if "windows" in triple else triple


def _with_x86_vectors(target: Target) -> Target:
    if target.has("amx-tile") and target.system == "linux" and ctypes.CDLL(None).syscall(*_ASK_FOR_AMX):
        target = replace(target, features=tuple(sorted(x.replace("+amx", "-amx") for x in target.features)))
    if all(target.has(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        units = 1 if target.cpu in _ONE_512_BIT_UNIT else 2
        keys = ("avx512", "avx2", "x86", "cpu")
        return replace(target, vector_bits=512, vector_registers=32, masked_vectors=True, fma_units=units, keys=keys)
    if target.has("avx2") and target.has("fma"):
        return replace(target, vector_bits=256, vector_registers=16, fma_units=2, keys=("avx2", "x86", "cpu"))
    return replace(target, vector_bits=128, vector_registers=16, keys=("x86", "cpu"))


def _with_arm_vectors(target: Target) -> Target:
    present = {feature[1:]: target.has(feature[1:]) for feature in target.features} | arm_features(target.system)
    features, keys = tuple(sorted("-+"[has] + name for name, has in present.items())), ("neon", "arm", "cpu")
    units = 4 if target.cpu.startswith(_FOUR_NEON_UNITS) else 2
    return replace(target, features=features, vector_bits=128, vector_registers=32, fma_units=units, keys=keys)


def _nominal_clock() -> float:
    """The current frequency is of no use: it would change the first schedules from one run to the next."""
    with contextlib.suppress(AttributeError, OSError, RuntimeError):  # as on some Macs, and in virtual machines
        if (megahertz := psutil.cpu_freq().max) > 100:
            return float(megahertz) * 1e6
    return 3e9


def _cache_bytes() -> tuple[int, ...]:
    """Those for data, or typical sizes where the system lists none."""
    sizes = {level: size for level, name in _APPLE_CACHES.items() if (size := apple_number(name))}
    if sys.platform == "win32":
        sizes = windows.cache_bytes(windows.records())
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if (index / "size").exists() and (index / "type").read_text().strip() != "Instruction":
            sizes[int((index / "level").read_text())] = int((index / "size").read_text().strip().rstrip("K")) << 10
    return tuple(sizes[level] for level in sorted(sizes)) or _TYPICAL_CACHE_BYTES


def _zig_system(target: Target) -> str:
    if target.system == "linux":
        return "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    return {"windows": "windows-gnu", "macos": "macos.11.0"}.get(target.system, target.system)
