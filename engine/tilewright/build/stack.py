"""The deepest stack of a linked program for Thumb or RV32, read from its instructions.

A function's frame is all that it ever takes from the stack pointer, and any of its calls may come at that depth.
"""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from tilewright.build.firmware import Firmware
from tilewright.targets import Target

_Effect = tuple[Literal["takes", "reaches", "calls a pointer"], int]
"""With the bytes that an instruction takes, or the offset in the code that it may go to."""
_Decoder = Callable[[bytes, int, int], Iterator[_Effect]]

_NESTED_POINTERS = 2
"""The interpreter calls a kernel through a pointer, and so does a kernel the body of a parallel loop."""
ARCHITECTURES = ("thumb", "riscv32")


def deepest_stack(firmware: Firmware, entries: Sequence[str], target: Target) -> int:
    """From the call of any of these functions."""
    effects = _effects(firmware, _thumb if target.architecture.startswith("thumb") else _riscv)
    starts = sorted(effects)
    callees = {
        start: {starts[bisect.bisect(starts, to) - 1] for what, to in own if what == "reaches"} - {start}
        for start, own in effects.items()
    }
    roots = {symbol.address - firmware.address for symbol in firmware.symbols if symbol.name in entries}
    pointed_to = effects.keys() - roots.union(*callees.values())

    @functools.cache
    def depth(start: int, pointers: int, callers: frozenset[int] = frozenset()) -> int:
        """Routines that are written by hand may branch into each other."""
        below = [depth(callee, pointers, callers | {start}) for callee in callees[start] - callers]
        if pointers and ("calls a pointer", 0) in effects[start]:
            below += [depth(callee, pointers - 1) for callee in pointed_to]
        return sum(count for what, count in effects[start] if what == "takes") + max(below, default=0)

    return max(depth(root, _NESTED_POINTERS) for root in roots)


def _effects(firmware: Firmware, decode: _Decoder) -> dict[int, list[_Effect]]:
    """Of each function, by its offset. The symbols `$d` and `$t` or `$x` mark where data and code begin."""
    found: dict[int, list[_Effect]] = {}
    marks = [symbol for symbol in firmware.symbols if symbol.is_function or symbol.name[:2] in ("$d", "$t", "$x")]
    offsets = [symbol.address - firmware.address for symbol in marks]
    own, end = list[_Effect](), 0
    for symbol, start, stop in zip(marks, offsets, [*offsets[1:], len(firmware.code)], strict=True):
        if symbol.is_function:
            own, end = found.setdefault(start, []), max(end, start + symbol.bytes if symbol.bytes else stop)
        if not symbol.name.startswith("$d"):
            own += decode(firmware.code, start, min(stop, end))
    return found


def _word(code: bytes, at: int, size: int) -> int:
    return int.from_bytes(code[at : at + size], "little")


def _gathered(word: int, *places: int, signed: bool = True) -> int:
    """The number whose bits, from the highest down, are at these places."""
    value = functools.reduce(lambda value, place: value << 1 | word >> place & 1, places, 0)
    return value - (signed and value >> len(places) - 1 << len(places))


def _down(high: int, low: int) -> range:
    return range(high, low - 1, -1)


def _thumb(code: bytes, at: int, end: int) -> Iterator[_Effect]:
    literal = last = 0
    while at < end:
        first, second = _word(code, at, 2), _word(code, at + 2, 2)
        both = first << 16 | second
        immediate = _gathered(both, 26, *_down(14, 12), *_down(7, 0), signed=False)
        if first & 0xFE00 == 0xB400:  # push
            yield "takes", 4 * (first & 0x1FF).bit_count()
        elif first == 0xE92D:  # push.w
            yield "takes", 4 * second.bit_count()
        elif first == 0xE96D or both & 0xFFBF0E00 == 0xED2D0A00:  # strd with sp lowered first, vpush
            yield "takes", 4 * (second & 0xFF)
        elif both & 0xFFFF0F00 == 0xF84D0D00:  # str with sp lowered first
            yield "takes", second & 0xFF
        elif first & 0xFF80 == 0xB080:  # sub sp
            yield "takes", 4 * (first & 0x7F)
        elif both & 0xFBFF8F00 == 0xF2AD0D00:  # subw sp
            yield "takes", immediate
        elif both & 0xFBEF8F00 == 0xF1AD0D00:  # sub.w sp, whose constant is a rotated byte
            yield "takes", immediate if immediate < 256 else (immediate & 0x7F | 0x80) << 32 - (immediate >> 7)
        elif first & 0xF800 == 0x4800:  # ldr of a literal, which is how Armv6-M states a large frame
            literal = _gathered(_word(code, (at + 4 & ~3) + 4 * (first & 0xFF), 4), *_down(31, 0))
        elif first & 0xFF87 == 0x4485:  # add sp, register
            yield "takes", max(0, -literal)
            literal = 0
        elif last == 0x466C and first == 0xF36F:  # mov r4, sp, and bfc to align it
            yield "takes", 2 << (second & 31)
        elif last == 0x466C and first & 0xF83F == 0x0824:  # the same with lsrs
            yield "takes", 1 << (first >> 6 & 31)
        elif both & 0xF8009000 == 0xF0009000:  # bl, b.w
            both ^= 0 if both >> 26 & 1 else 0x2800
            yield "reaches", at + 4 + 2 * _gathered(both, 26, 13, 11, *_down(25, 16), *_down(10, 0))
        elif first & 0xFF87 == 0x4780:  # blx
            yield "calls a pointer", 0
        at, last = at + (4 if first >= 0xE800 else 2), first


def _riscv(code: bytes, at: int, end: int) -> Iterator[_Effect]:
    upper = last = 0
    while at < end:
        size = 4 if code[at] & 3 == 3 else 2
        word = _word(code, at, size)
        immediate = _gathered(word, *_down(31, 20))
        if word & 0xFFFFF in (0x10113, 0x17113):  # addi sp, andi sp
            yield "takes", max(0, -immediate)
        elif word & 0xEF83 == 0x6101:  # c.addi16sp
            yield "takes", max(0, -16 * _gathered(word, 12, 4, 3, 5, 2, 6))
        elif word & 0xEF83 == 0x0101:  # c.addi sp
            yield "takes", max(0, -_gathered(word, 12, *_down(6, 2)))
        elif word & 0x7F == 0x37 or word & 0xE003 == 0x6001:  # lui, c.lui
            upper = word & ~0xFFF if size == 4 else _gathered(word, 12, *_down(6, 2)) << 12
        elif word & 0xFE0FFFFF == 0x40010133:  # sub sp, register, to which addi may have added
            yield "takes", upper + 2047
        elif word & 0x7F == 0x6F:  # jal
            yield "reaches", at + 2 * _gathered(word, 31, *_down(19, 12), 20, *_down(30, 21))
        elif word & 0x6003 == 0x2001:  # c.jal, c.j
            yield "reaches", at + 2 * _gathered(word, 12, 8, 10, 9, 6, 7, 2, 11, 5, 4, 3)
        elif word & 0x7F == 0x67 and last & 0x7F == 0x17:  # jalr after auipc
            yield "reaches", at - 4 + (_gathered(last, *_down(31, 12)) << 12) + immediate
        elif word & 0xFFF == 0x0E7 or word & 0xF07F == 0x9002 != word:  # jalr ra, c.jalr
            yield "calls a pointer", 0
        at, last = at + size, word
