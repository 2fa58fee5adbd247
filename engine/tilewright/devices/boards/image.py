"""Linked programs as the bytes that lie in a board's memory."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.codegen.link import Toolset, object_files
from tilewright.targets import Target
from tilewright.temporary import temporary_folder

_SCRIPT = """PHDRS {{ all PT_LOAD; }}
SECTIONS {{
    . = {address:#x};
    /DISCARD/ : {{ *(.ARM.exidx* .ARM.extab* .eh_frame* .note* .fini_array*) }}
    .text : {{
        *(.text .text.*) *(.rodata* .srodata*) *(.got .got.* .data* .sdata*) *(.bss* .sbss* COMMON)
        INPUT_SECTION_FLAGS(SHF_ALLOC) *.o(*) /* pools in sections of their user's naming */
    }} :all
}}
"""
_LOADED = 1


@dataclass(frozen=True)
class Image:
    address: int
    data: bytes
    entry: int


@functools.lru_cache(maxsize=4)
def link_kernel(objects: tuple[tuple[str, bytes], ...], symbol: str, target: Target, address: int) -> Image:
    """Object files by their symbols, with the routines that they call, made to run at this address."""
    with temporary_folder() as folder:
        return link_files(object_files(dict(objects), folder), symbol, target, address)


def warm_linker(target: Target) -> None:
    """A user's first link for Linux builds its C library, which takes longer than a trial may."""
    with temporary_folder() as folder:
        (folder / "empty.c").write_text("void empty(void) {}")
        Toolset(target).compile(folder / "empty.c", folder / "empty.o")
        link_files([folder / "empty.o"], "empty", target, 0x10000)


def link_files(files: Sequence[Path], symbol: str, target: Target, address: int) -> Image:
    """The same for the objects and archives of a temporary folder."""
    folder = files[0].parent
    (folder / "image.ld").write_text(_SCRIPT.format(address=address))
    # Zig builds its libraries anew for each choice of stripping, so this follows the monitor's own link.
    flags = ["-Wl,-T,image.ld", f"-Wl,-e,{symbol}", *(["-s"] if target.system == "linux" else [])]
    Toolset(target).executable(files, folder / "image.elf", flags)
    return read_image((folder / "image.elf").read_bytes())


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
