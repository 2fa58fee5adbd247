"""Linked programs as the bytes that lie in a board's memory."""

import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tilewright.codegen.link import Toolset
from tilewright.targets.target import Target

_SCRIPT = """PHDRS {{ all PT_LOAD; }}
SECTIONS {{
    . = {address:#x};
    .text : {{ *(.text .text.*) *(.rodata* .srodata*) *(.got .got.* .data* .sdata*) *(.bss* .sbss* COMMON) }} :all
    /DISCARD/ : {{ *(.ARM.exidx* .ARM.extab* .eh_frame* .note*) }}
}}
"""
_LOADED = 1


@dataclass(frozen=True)
class Image:
    address: int
    data: bytes
    entry: int


def link_kernel(code: bytes, symbol: str, target: Target, address: int) -> Image:
    """An object file, with the routines that it calls, made to run at this address."""
    with tempfile.TemporaryDirectory(prefix="tilewright-") as name:
        folder = Path(name)
        (folder / "kernel.o").write_bytes(code)
        (folder / "kernel.ld").write_text(_SCRIPT.format(address=address))
        Toolset(target).executable(
            [folder / "kernel.o"], folder / "kernel.elf", ["-Wl,-T,kernel.ld", f"-Wl,-e,{symbol}"]
        )
        return read_image((folder / "kernel.elf").read_bytes())


def read_image(elf: bytes) -> Image:
    """The segments of a little-endian ELF file, at their load addresses, with zeros between them."""
    wide = elf[4] == 2
    entry, table, size, count = struct.unpack_from("<QQ14xHH" if wide else "<II10xHH", elf, 24)
    segments = {}
    for number in range(count):
        kind, offset, address, length = struct.unpack_from(
            "<I4xQ8xQQ" if wide else "<II4xII", elf, table + number * size
        )
        if kind == _LOADED and length:
            segments[address] = elf[offset : offset + length]
    start, data = min(segments), bytearray()
    for address, segment in sorted(segments.items()):
        data += bytes(address - start - len(data)) + segment
    return Image(start, bytes(data), entry & ~1)  # Thumb marks its functions with the lowest bit
