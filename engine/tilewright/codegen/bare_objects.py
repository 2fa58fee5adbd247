"""Making 32-bit ELF objects fit to be linked into any firmware."""

import re
import struct
from typing import NamedTuple

_ARM, _SYMBOLS, _ARM_ATTRIBUTES = b"\x28\0", 2, 0x7000_0003
_SECTION, _SYMBOL = struct.Struct("<4xI8xIII12x"), struct.Struct("<I10xH")
_FILE_ATTRIBUTES = re.compile(rb"A.{4}aeabi\0\x01.{4}", re.DOTALL)
_ATTRIBUTE = re.compile(rb"[\x04\x05\x41\x43][^\0]*\0|.[\x80-\xff]*.", re.DOTALL)
_NUMBER_MODEL, _FLOAT_ARGUMENTS, _EITHER = 23, 28, 3
_TAKE_NO_FPU_REGISTERS = re.compile(rb"tw_|mem(cpy|move|set)\0|__aeabi_|__gnu_|__[a-z]+[sd]i[23]\0")


class _Section(NamedTuple):
    kind: int
    start: int
    size: int
    link: int


def for_any_firmware(elf: bytes) -> bytes:
    elf = _without_stack_note(elf)
    return _for_either_float_convention(elf) if elf.startswith(b"\x7fELF\x01") and elf[18:20] == _ARM else elf


def _without_stack_note(elf: bytes) -> bytes:
    """GNU ld warns when an object with this empty section meets newlib's, which have none. Names end the file."""
    head, note, tail = elf.rpartition(b".note.GNU-stack\0")
    return head + note.replace(b"GNU", b"not") + tail


def _for_either_float_convention(elf: bytes) -> bytes:
    """A library takes only pointers, so unless it calls math.h it suits soft, softfp and hard alike.

    LLVM cannot say so in the object's attributes. Linkers before 2015 heed only the absence of a number model.
    """
    table, count = struct.unpack_from("<I12xH", elf, 32)
    places = range(table, table + count * _SECTION.size, _SECTION.size)
    sections = [_Section(*_SECTION.unpack_from(elf, place)) for place in places]
    for symbols in (x for x in sections if x.kind == _SYMBOLS):
        entries = _SYMBOL.iter_unpack(elf[symbols.start : symbols.start + symbols.size])
        called = (sections[symbols.link].start + name for name, section in entries if name and not section)
        if not all(_TAKE_NO_FPU_REGISTERS.match(elf, name) for name in called):
            return elf
    for place, section in zip(places, sections, strict=True):
        if section.kind == _ARM_ATTRIBUTES and (head := _FILE_ATTRIBUTES.match(elf, section.start)):
            listed = _ATTRIBUTE.findall(elf, head.end(), section.start + section.size)
            body = b"".join(x for x in listed if x[0] not in (_NUMBER_MODEL, _FLOAT_ARGUMENTS))
            body += bytes([_FLOAT_ARGUMENTS, _EITHER])
            data = struct.pack("<cI6sBI", b"A", len(body) + 15, b"aeabi", 1, len(body) + 5) + body
            return elf[: place + 16] + struct.pack("<II", len(elf), len(data)) + elf[place + 24 :] + data
    return elf
