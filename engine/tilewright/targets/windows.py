"""What Windows reports of this computer's cores and caches, as SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records."""

import ctypes
import struct
from collections.abc import Collection, Iterator

_CORE, _CACHE, _EVERYTHING = 0, 2, 0xFFFF
_CODE = 1


def records() -> bytes:
    ask, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_uint32()
    ask(_EVERYTHING, None, ctypes.byref(size))
    ask(_EVERYTHING, buffer := ctypes.create_string_buffer(size.value), ctypes.byref(size))
    return buffer.raw


def fast_cores(data: bytes, allowed: Collection[int]) -> list[list[int]]:
    """The allowed processors of each core in the fastest class. A process has at most the 64 of one group."""
    cores = [(rank, _processors(mask)) for rank, mask, group in _each(data, _CORE, "<xB22xQH") if group == 0]
    usable = [(rank, own) for rank, listed in cores if (own := [number for number in listed if number in allowed])]
    best = max((rank for rank, _ in usable), default=0)
    return [own for rank, own in usable if rank == best]


def cache_bytes(data: bytes) -> dict[int, int]:
    """The data caches of the first processor, by level."""
    caches = _each(data, _CACHE, "<B3x2I20xQH")
    return {level: size for level, size, kind, mask, group in caches if kind != _CODE and mask & 1 and not group}


def _each(data: bytes, relationship: int, layout: str) -> Iterator[tuple[int, ...]]:
    while data:
        own, size = struct.unpack_from("<2I", data)
        if own == relationship:
            yield struct.unpack_from(layout, data, 8)
        data = data[size:]


def _processors(mask: int) -> list[int]:
    return [number for number in range(mask.bit_length()) if mask >> number & 1]
