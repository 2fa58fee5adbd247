"""The processors that are worth using on this computer. The runtime's cores.c counts in the same way."""

import ctypes
import math
import os
import sys
from pathlib import Path, PurePosixPath

import psutil

from tilewright.targets import windows

ROOT = Path("/")
"""Where /proc and /sys are."""

_LEAST_CAPACITY = 0.6
"""Of the best core's: Arm's middle cores have more, and its little ones less."""


def usable_processors() -> tuple[int, ...]:
    """Those that this process may use, without efficiency cores, within a container's quota. Hyperthreads come last."""
    cores = _fast_cores()
    return (*(core[0] for core in cores), *sorted(number for core in cores for number in core[1:]))[: _quota()]


def usable_cores() -> tuple[int, ...]:
    """One of those for each physical core."""
    return tuple(core[0] for core in _fast_cores())[: _quota()]


def _fast_cores() -> list[list[int]]:
    """The processors of each."""
    if sys.platform == "win32":
        return windows.fast_cores(windows.records(), psutil.Process().cpu_affinity()) or [[0]]
    cores: dict[str, list[int]] = {}
    for number in _fast_processors():
        siblings = _text(f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(number), []).append(number)
    return list(cores.values())


def _fast_processors() -> list[int]:
    """Intel's efficiency cores are listed, and Arm's have a low capacity. They count if nothing else is allowed."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(apple_number("hw.perflevel0.physicalcpu") or os.cpu_count() or 1))
    allowed = sorted(os.sched_getaffinity(0))
    spans = [span.split("-") for span in _text("sys/devices/cpu_atom/cpus").split(",") if span]
    atoms = {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
    capacities = {n: int(_text(f"sys/devices/system/cpu/cpu{n}/cpu_capacity") or 0) for n in allowed if n not in atoms}
    least = _LEAST_CAPACITY * max(capacities.values(), default=0)
    return [number for number, capacity in capacities.items() if capacity >= least] or allowed


def apple_number(name: str) -> int:
    """One of macOS's sysctls. It is 0 on other systems, and where the release does not know the name."""
    number, size = ctypes.c_int32(0), ctypes.c_size_t(4)
    if sys.platform == "darwin":
        query = ctypes.CDLL(None).sysctlbyname
        query(name.encode(), ctypes.byref(number), ctypes.byref(size), None, ctypes.c_size_t(0))
    return number.value


def _quota() -> int | None:
    """A group is bound by all above it. A container's own is the top one, and those that it names may be missing."""
    limits = []
    for line in _text("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            if not controllers:
                limits.append(_text(f"sys/fs/cgroup/{group}/cpu.max").partition(" ")[::2])
            elif "cpu" in controllers.split(","):
                files = f"sys/fs/cgroup/cpu/{group}/cpu.cfs"
                limits.append((_text(f"{files}_quota_us"), _text(f"{files}_period_us")))
    quotas = (math.ceil(int(share) / int(period)) for share, period in limits if share.isdecimal() and period)
    return min(quotas, default=None)


def _text(path: str) -> str:
    try:
        return os.fsdecode((ROOT / path).read_bytes()).strip()
    except OSError:
        return ""
