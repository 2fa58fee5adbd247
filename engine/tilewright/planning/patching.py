"""Choosing whether a model's first kernels run in patches, before anything is compiled or measured."""

from tilewright.graph import KernelGraph
from tilewright.graph.patches import Patching, patchings
from tilewright.memory.limits import capacity, has_limit
from tilewright.targets import Target

_LITTLE_WORK = 0.05
_WORTHWHILE_BYTES, _WORTHWHILE_SHARE = 4096, 0.25
"""Patches at the borders need code of their own, so a smaller saving is not worth the flash."""
_SCRATCH_BYTES = 3072


def default_patching(kernels: KernelGraph, target: Target) -> Patching | None:
    """On a microcontroller, the fastest that should fit the limits; without limits, the least RAM for little work."""
    if not target.backend.scarce_memory:
        return None
    options, room = patchings(kernels), capacity(target, "workspace")
    if has_limit(target, "workspace"):
        return next((x for x in options if x.peak_bytes + _SCRATCH_BYTES <= room), None)
    light = (x for x in reversed(options) if x.extra_work <= _LITTLE_WORK)
    return next((x for x in light if is_worthwhile(x.peak_bytes, options[0].peak_bytes)), None)


def is_worthwhile(in_patches: int, without: int) -> bool:
    """Whether patches bring the peak down by enough bytes."""
    return in_patches <= without - max(_WORTHWHILE_BYTES, _WORTHWHILE_SHARE * without)


def promising(kernels: KernelGraph, target: Target) -> list[Patching]:
    """Those that may fit the limits, the fastest first; or else the one that comes nearest."""
    options, room = patchings(kernels), capacity(target, "workspace")
    return [x for x in options if x.peak_bytes <= room] or options[-1:]
