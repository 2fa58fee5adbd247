"""A microcontroller's library, linked by itself, which shows what it will add to any firmware."""

import contextlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tilewright.codegen.link import NO_RUNTIME, ToolFailed, Toolset

_SCRIPT = """ENTRY({first}) EXTERN({names})
SECTIONS {{
    . = 0x10000;
    .text : {{ *(.text*) *(.rodata* .srodata*) }}
    .ARM.exidx : {{ *(.ARM.exidx*) }}
    .data : {{ *(.data* .sdata*) }}
    .bss : {{ *(.bss* .sbss* COMMON) }}
    /DISCARD/ : {{ *(.eh_frame* .note*) }}
}}
"""
_USUAL_COMPILERS = {
    "thumb": ["arm-none-eabi-gcc"],
    "riscv32": ["riscv64-unknown-elf-gcc", "riscv64-unknown-elf-gcc --specs=picolibc.specs", "riscv32-esp-elf-gcc"],
}
_SYMBOLS, _NO_BITS = 2, 8
_WRITTEN, _LOADED = 1, 2
_FUNCTION = 2


class Section(NamedTuple):
    name: str
    kind: int
    flags: int
    address: int
    start: int
    bytes: int
    link: int

    @property
    def is_in_flash(self) -> bool:
        return bool(self.flags & _LOADED) and self.kind != _NO_BITS

    @property
    def is_in_ram(self) -> bool:
        return bool(self.flags & _LOADED and self.flags & _WRITTEN)


class Symbol(NamedTuple):
    address: int
    name: str
    bytes: int
    is_function: bool


@dataclass(frozen=True)
class Firmware:
    sections: Sequence[Section]
    symbols: Sequence[Symbol]
    """Of the code, by address."""
    address: int
    code: bytes
    has_stand_ins: bool = False
    """Its routines for floats and divisions are Zig's, whose sizes a firmware's will not have."""


def linked_alone(library: Path, entries: Sequence[str], tools: Toolset) -> Firmware:
    """With all that these functions need, and with nothing else.

    Few libraries call the compiler's or the C library's routines. Those that do get an installed GCC's.
    """
    script, output = library.with_name("alone.ld"), library.with_name("alone.elf")
    script.write_text(_SCRIPT.format(first=entries[0], names=" ".join(entries)), "utf-8")

    def link(cc: str | None, *flags: str) -> Firmware:
        placing = ["-T", script.name] if cc else [f"-Wl,-T,{script.name}"]
        replace(tools, cc=cc).executable([library], output, [*placing, f"-Wl,-e,{entries[0]}", *flags])
        return _read(output.read_bytes())

    if tools.cc:
        return link(tools.cc)
    with contextlib.suppress(ToolFailed):
        return link(None, NO_RUNTIME)
    for family, commands in _USUAL_COMPILERS.items():
        for command in commands if tools.target.architecture.startswith(family) else ():
            with contextlib.suppress(ToolFailed):
                return link(command)
    return replace(link(None), has_stand_ins=True)


def _read(elf: bytes) -> Firmware:
    """A little-endian file of 32 bits."""

    def text(table: int, offset: int) -> str:
        start = rows[table][4] + offset
        return elf[start : elf.index(b"\0", start)].decode(errors="replace")

    start, size, count, names = struct.unpack_from("<I10xHHH", elf, 32)
    rows = [struct.unpack_from("<7I", elf, start + number * size) for number in range(count)]
    sections = [Section(text(names, name), *rest) for name, *rest in rows]
    code, table = next(x for x in sections if x.name == ".text"), next(x for x in sections if x.kind == _SYMBOLS)
    symbols = [
        Symbol(value & ~1, text(table.link, name), length, info & 15 == _FUNCTION)  # Thumb sets the lowest bit.
        for name, value, length, info, at in struct.iter_unpack("<IIIBxH", elf[table.start : table.start + table.bytes])
        if at == sections.index(code)
    ]
    return Firmware(sections, sorted(symbols), code.address, elf[code.start : code.start + code.bytes])
