"""All the RAM and flash that a model's library takes, as far as that is known before it is part of a program."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm

from tilewright.build.contents import Contents
from tilewright.cache import cached
from tilewright.codegen.llvm import machine
from tilewright.codegen.llvm.statements import module_text
from tilewright.lowering.ir import Function
from tilewright.memory.plan import PoolUsage
from tilewright.planning.plan import Plan
from tilewright.targets import Target

Fit = Literal["unlimited", "fits", "tight", "over"]
"""It is tight when the pools are within their limits, and what lies outside them takes the total beyond."""

_ENTRY_STACK_BYTES = 192
"""Allowed for the frames of the entry function and the interpreter, and of a C routine that a kernel calls."""
_FRAME = re.compile(r"^\s*(?:\.(v?save)\s*\{(.*)\}|\.pad\s*#(\d+)|addi\s+sp, sp, -(\d+))", re.MULTILINE)
_IN_FLASH, _IN_RAM = (".text", ".rodata", ".srodata", ".data", ".sdata"), (".data", ".sdata", ".bss", ".sbss")
_ARCHIVE_START, _MEMBER_HEADER = 8, 60


@dataclass(frozen=True)
class Linked:
    """The sizes that only the built library tells."""

    file_bytes: int
    code_bytes: int | None = None
    variable_bytes: int | None = None
    stack_bytes: int | None = None


@dataclass(frozen=True)
class Usage:
    parts: Mapping[str, int]
    """The bytes of each thing that is counted."""
    limit: int | None
    """Of the target's pools of this kind, together."""
    excess: int
    """By how much pools overflow, which stops an export."""
    left_out: str
    """What is not counted."""

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fit(self) -> Fit:
        if self.excess:
            return "over"
        return "unlimited" if self.limit is None else "tight" if self.bytes > self.limit else "fits"


@dataclass(frozen=True)
class Footprint:
    ram: Usage
    flash: Usage
    """Under an operating system, this is the library's file."""
    library_bytes: int | None
    """The size of that file, once it has been built."""


def footprint_of(plan: Plan, target: Target, linked: Linked | None) -> Footprint:
    memory, (program,), is_bare = plan.memory, plan.layout.programs, target.system == "none"
    sizes = linked or Linked(0)
    ram = {
        "workspace": memory.bytes_of("workspace"),
        "state": memory.bytes_of("state"),
        "prepared weights": memory.bytes_of("prepared"),
        "inputs": sum(datum.bytes for datum in program.inputs if datum not in program.pooled),
        "outputs": sum(datum.bytes for datum in program.outputs if datum not in program.pooled),
        "variables": sizes.variable_bytes,
        "stack": sizes.stack_bytes,
    }
    flash = {"weights": memory.bytes_of("constant"), "code": sizes.code_bytes}
    if not is_bare:
        beside_ram = "the threads' stacks, and the library itself" + ", with the GPU's driver" * bool(target.gpu)
    else:
        beside_ram = "the stack" if sizes.stack_bytes is None else "your own program, and its interrupts"
    if sizes.code_bytes is None:
        beside_flash = "the code, which your compiler makes" if target.source else "the code, until it is compiled"
    else:
        beside_flash = "the C library's routines, such as memcpy and floats in software" * is_bare

    def usage(parts: Mapping[str, int | None], pools: list[PoolUsage], left_out: str) -> Usage:
        limits = [pool.pool.limit for pool in pools if pool.pool.kind != "state"]
        limit = None if None in limits or not limits else sum(filter(None, limits))
        return Usage({name: n for name, n in parts.items() if n}, limit, sum(pool.excess for pool in pools), left_out)

    return Footprint(
        usage(ram, [pool for pool in memory.pools if pool.pool.kind != "constant"], beside_ram),
        usage(flash, [pool for pool in memory.pools if pool.pool.kind == "constant"], beside_flash),
        linked.file_bytes if linked else None,
    )


def linked_sizes(contents: Contents, library: Path) -> Linked:
    target, size = contents.target, library.stat().st_size
    if target.source:
        return Linked(size)
    if target.system != "none":
        return Linked(size, size - contents.layout.plan.bytes_of("constant"))
    own = {usage.pool.section for usage in contents.layout.owned_pools}
    sections = [(name, n) for name, n in _sections(library.read_bytes()) if name not in own and ".tw_pool" not in name]
    code, variables = (sum(n for name, n in sections if name.startswith(kinds)) for kinds in (_IN_FLASH, _IN_RAM))
    deepest = max((_stack_bytes(kernel.function, target) for kernel in contents.kernels), default=0)
    arguments = max((len(step.arguments) for step in contents.layout.programs[0].steps), default=0)
    return Linked(size, code, variables, deepest + _ENTRY_STACK_BYTES + arguments * target.pointer_bits // 8)


def _sections(archive: bytes) -> list[tuple[str, int]]:
    """The name and the size of each section of each of its objects."""
    found, start = [], _ARCHIVE_START
    while start < len(archive):
        size, start = int(archive[start + 48 : start + 58]), start + _MEMBER_HEADER
        if (member := archive[start : start + size]).startswith(b"\x7fELF"):
            file = llvm.ObjectFileRef.from_data(member)
            found += [((section.name() or b"").decode(errors="replace"), section.size()) for section in file.sections()]
        start += size + size % 2
    return found


@cached
def _stack_bytes(function: Function, target: Target) -> int:
    """Its frame, as Arm's directives or RISC-V's prologue show it, and that of the deepest of its parts."""
    frame = 0
    for kind, registers, pad, lowered in _FRAME.findall(machine.assembly(module_text(function, target, "f"), target)):
        frame += (registers.count(",") + 1) * (8 if kind == "vsave" else 4) if kind else int(pad or lowered)
    return frame + max((_stack_bytes(part.function, target) for part in function.parts), default=0)
