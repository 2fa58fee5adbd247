"""Runs peers as on a CPU that has only AVX2, for a race against the target x86-64-v3."""

from pathlib import Path

from tilewright.codegen.link import native_library
from tilewright.targets.host import host_target


def keep_to_avx2():
    """Hides wider instructions from every library that this process imports from now on."""
    if not (host_target().has("avx512f") or host_target().has("avxvnni")):
        return
    if native_library(Path(__file__).with_suffix(".c")).keep_to_avx2():
        raise OSError("it cannot be kept to AVX2, since /proc/cpuinfo does not list cpuid_fault")
