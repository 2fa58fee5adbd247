"""The CPU that Tilewright is running on, as a device."""

import functools
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.devices.cpu_bench import CpuBench
from tilewright.devices.device import Bench, Device
from tilewright.errors import UserError
from tilewright.targets import Target, host_target, usable_processors


@functools.cache
def cpu_identity() -> str:
    """The CPU's model, and its design and caches, which tell apart the models that a hypervisor names alike."""
    listing, host = Path("/proc/cpuinfo"), host_target()
    found = re.search(r"^model name\s*:\s*(.+)$", listing.read_text(), re.MULTILINE) if listing.exists() else None
    model = found[1].strip() if found else platform.processor() or platform.machine()
    return f"{model} ({host.cpu}, {'/'.join(str(cache.bytes >> 10) for cache in host.caches)} KiB)"


@dataclass(frozen=True)
class LocalCpu(Device):
    name: str = "local"
    identity: str = field(default_factory=lambda: cpu_identity())
    description: str = field(default_factory=lambda: f"this computer's CPU: {cpu_identity()}")
    runs_programs: bool = True
    processors: int = field(default_factory=lambda: len(usable_processors()))
    """A library for more threads runs on this many, and so do its trials."""

    def open(self, target: Target, threads: int) -> Bench:
        require_runnable(target)
        return CpuBench(target, min(threads, self.processors))


def obstacle(target: Target, *, kernels_only: bool = False) -> str | None:
    """Why this computer cannot run the target's library, if it cannot. Kernels for x86-64 run on any system."""
    host = host_target()
    is_guest = kernels_only and host.architecture == "x86_64" and target.system != "none"
    is_at_home = target.architecture == host.architecture and (target.system == host.system or is_guest)
    if not (target.backend.in_process and is_at_home):
        return f"its code is for {target.triple}, and this computer is {host.triple}"
    lacking = [f[1:] for f in target.features if f.startswith("+") and f"-{f[1:]}" in host.features]
    return f"this CPU lacks {', '.join(lacking)}" if lacking else None


def require_runnable(target: Target) -> None:
    if reason := obstacle(target, kernels_only=True):
        raise UserError(f"target '{target.name}' cannot run here: {reason}; give a --device that runs it")


def connect(argument: str, target: Target) -> LocalCpu:
    if argument:
        raise UserError(f"the device 'local' takes no argument, but was given '{argument}'; write --device local")
    require_runnable(target)
    return LocalCpu()


def discover() -> list[LocalCpu]:
    return [LocalCpu()]
