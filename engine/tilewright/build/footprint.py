"""All the RAM and flash that a library takes, and whether that is within the target's limits."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tilewright.build.contents import Contents
from tilewright.build.firmware import linked_alone
from tilewright.build.library import build_library
from tilewright.build.manifest import Manifest, entry_points
from tilewright.build.stack import ARCHITECTURES, deepest_stack
from tilewright.codegen.link import ToolFailed, Toolset
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.limits import capacity
from tilewright.memory.plan import DoesNotFit
from tilewright.targets import PoolKind, Target
from tilewright.temporary import temporary_folder

Fit = Literal["unlimited", "fits", "unsure", "tight", "over"]
"""It is tight when the pools are within their limits, and what lies outside them takes the whole beyond their sum. It
is unsure while a microcontroller's code has not been counted as it will be."""


@dataclass(frozen=True)
class Linked:
    """The sizes that only the built library tells."""

    file_bytes: int
    code_bytes: int | None = None
    variable_bytes: int | None = None
    stack_bytes: int | None = None
    is_estimate: bool = False
    """The user's compiler will make some of the code."""


@dataclass(frozen=True)
class Usage:
    parts: Mapping[str, int]
    """The bytes of each thing that is counted."""
    limit: int | None
    """The target's for the whole, or else that of its pools of this kind, together."""
    excess: int
    """By how much a pool or the whole overflows its own limit, which stops an export."""
    left_out: str
    """What is not counted."""
    is_estimate: bool = False

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fit(self) -> Fit:
        if self.excess or self.limit is None:
            return "over" if self.excess else "unlimited"
        return "tight" if self.bytes > self.limit else "unsure" if self.is_estimate else "fits"

    @property
    def verdict(self) -> str:
        limit, about = self.limit or 1, "about " * self.is_estimate
        return {
            "unlimited": "The target sets no limit.",
            "fits": f"Fits, in {self.bytes / limit:.0%} of the limit.",
            "unsure": f"Should fit, in about {self.bytes / limit:.0%} of the limit.",
            "tight": f"Does not fit: the pools do, but the whole is {about}{self.bytes - limit:,} bytes over.",
            "over": f"Does not fit: it is {self.excess:,} bytes short.",
        }[self.fit]

    def to_json(self) -> dict[str, Any]:
        return {"bytes": self.bytes, "fit": self.fit} | asdict(self)


@dataclass(frozen=True)
class Footprint:
    ram: Usage
    flash: Usage
    """Under an operating system, this is the library's file."""
    library_bytes: int | None
    """The size of that file, once it has been built."""

    @property
    def fits(self) -> bool:
        return not {self.ram.fit, self.flash.fit} & {"tight", "over"}

    @property
    def named(self) -> dict[str, Usage]:
        return {"RAM": self.ram, "Flash": self.flash}

    def to_json(self) -> dict[str, Any]:
        return {"fits": self.fits, "ram": self.ram.to_json(), "flash": self.flash.to_json()}

    @staticmethod
    def from_json(stated: Mapping[str, Any]) -> "Footprint":
        ram, flash = (Usage(*(stated[kind][key] for key in Usage.__match_args__)) for kind in ("ram", "flash"))
        return Footprint(ram, flash, None)

    def require_fit(self) -> None:
        for name, usage in (pair for pair in self.named.items() if pair[1].excess):
            parts = ", ".join(f"{part} {count:,}" for part, count in usage.parts.items())
            raise DoesNotFit(
                f"{name} is {usage.excess:,} bytes short: the library takes {usage.bytes:,} ({parts}), and the "
                f"target's {name.lower()}_bytes is {usage.limit:,}; raise that, or take a smaller model"
            )


def footprint_of(layout: MemoryLayout, target: Target, linked: Linked | None) -> Footprint:
    memory, is_bare, sizes = layout.plan, target.system == "none", linked or Linked(0)
    given = [datum for x in layout.programs for datum in (*x.inputs, *x.outputs) if datum not in x.pooled]
    ram = {
        "workspace": memory.bytes_of("workspace"),
        "prepared weights": memory.bytes_of("prepared"),
        "state": memory.bytes_of("state"),
        "inputs": sum(datum.bytes for datum in given if datum.kind == "input"),
        "outputs": sum(datum.bytes for datum in given if datum.kind == "output"),
        "variables": sizes.variable_bytes,
        "stack": sizes.stack_bytes,
    }
    flash = {"weights": memory.bytes_of("constant"), "code": sizes.code_bytes}
    beside_ram = beside_flash = ""
    if not is_bare:
        beside_ram = "the threads' stacks, and the library itself" + ", with the GPU's driver" * bool(target.gpu)
    elif sizes.stack_bytes is None:
        beside_ram = "the stack"
    else:
        beside_ram = beside_flash = "what your compiler makes differently" if sizes.is_estimate else "your own program"
    if sizes.code_bytes is None:
        beside_flash = "the code, until it is linked"

    def usage(parts: Mapping[str, int | None], kind: PoolKind, whole: int | None, left_out: str) -> Usage:
        counted = {name: n for name, n in parts.items() if n}
        room = capacity(target, kind)
        limit = whole or (int(room) if math.isfinite(room) else None)
        beyond = sum(counted.values()) - whole if whole and not sizes.is_estimate else 0
        is_estimate = is_bare and (sizes.is_estimate or None in parts.values())
        return Usage(counted, limit, max(memory.excess_of(kind), beyond), left_out, is_estimate)

    return Footprint(
        usage(ram, "workspace", target.ram_bytes, beside_ram),
        usage(flash, "constant", target.flash_bytes, beside_flash),
        linked.file_bytes if linked else None,
    )


def linked_sizes(contents: Contents, manifest: Manifest, folder: Path, cc: str | None) -> Linked:
    """Of the library in a temporary folder. For C, the same schedules as machine code give an estimate."""
    target, library = contents.target, folder / manifest["library"]
    size, plan, entries = library.stat().st_size, contents.layout.plan, entry_points(manifest)
    if target.system != "none":
        return Linked(size, size - plan.bytes_of("constant"))
    if target.source:
        tools = Toolset(replace(target, source=False))
        with temporary_folder() as other:
            compiled = replace(contents, target=tools.target)
            try:
                manifest = build_library(compiled, tools, manifest["name"], other, static=True)
            except ToolFailed:  # A profile for C need name no toolchain.
                return Linked(size)
            return replace(linked_sizes(compiled, manifest, other, None), file_bytes=size, is_estimate=True)
    if not target.architecture.startswith(ARCHITECTURES):
        return Linked(size)
    try:
        firmware = linked_alone(library, entries, Toolset(target, cc))
    except ToolFailed:  # The user's own link may have routines that this one lacks.
        return Linked(size)
    owned = contents.layout.owned_pools
    code = sum(section.bytes for section in firmware.sections if section.is_in_flash) - plan.bytes_of("constant")
    variables = sum(section.bytes for section in firmware.sections if section.is_in_ram)
    variables -= sum(usage.bytes for usage in owned if usage.pool.kind != "constant")
    return Linked(
        size, max(0, code), max(0, variables), deepest_stack(firmware, entries, target), firmware.has_stand_ins
    )
