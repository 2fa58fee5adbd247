"""Memory on a small core: in an innermost loop each buffer has a pointer that walks, and loads keep their order.

Left to itself, LLVM gives every access of every loop a counter, and starts neighbouring loads together. Few registers
can hold neither.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.codegen.llvm.indices import Indices
from tilewright.codegen.llvm.memory import Memory
from tilewright.codegen.llvm.writer import Value, element_type
from tilewright.lowering.ir import Buffer, For, Read, every
from tilewright.schedule import Affine
from tilewright.targets import Target
from tilewright.tensor import Axis

_HELIUM_REACH = 127
"""How many elements from its pointer a vector load or store can be."""
_THUMB1_REACH = 31
"""The same for an M0's unsigned loads, which unlike its signed ones need no register for their offset."""
_PAIR_REACH = 1020
"""The same for LDRD, in bytes."""
_SCALAR_REACH = 2047
"""The same for other loads and stores, which on Arm reach far only forwards."""


class WalkingMemory(Memory):
    def __init__(self, indices: Indices, target: Target) -> None:
        super().__init__(indices, target)
        self._innermost: tuple[Axis, int] | None = None
        """The running loop that is being written, and its first index, if no other runs inside it."""
        self._anchors: dict[Value, list[int]] = {}
        self._on_words: set[Value] = set()
        """The pointers that are known to be multiples of four."""
        self._in_step: set[Value] = set()
        """Those that are so if their buffer's start is, which a caller's need not be."""

    def enter(self, loop: For) -> bool:
        super().enter(loop)
        inner = any(not x.annotation.is_static for x in every(For, loop.body))
        self._innermost, self._anchors = None if inner else (loop.var, loop.start), {}
        return not inner

    @contextmanager
    def seldom(self) -> Iterator[None]:
        """A pointer that walks must start before its loop, wherever it is used."""
        yield

    def _start(self, read: Read, base: Affine, numbers: Sequence[int]) -> tuple[Value, int]:
        buffer, (axis, first) = read.buffer, self._innermost or (None, 0)
        stride = base.terms.get(axis, 0) if axis is not None else 0
        rest = base - Affine({axis: stride}) if axis is not None and stride else base
        if axis in rest.axes or buffer in self.on_stack:
            return super()._start(read, base, numbers)
        pointer = self._pointer(read, rest)
        anchor = self._anchor(read, pointer, min(numbers), free=bool(stride))
        pointer = self._offset(buffer, pointer, first * stride + anchor)
        if axis is not None and stride:
            step = f"getelementptr i8, ptr {{}}, i32 {stride * read.dtype.bytes}"
            pointer = self.writer.carried(pointer, step, self.indices.running[axis].depth)
        elif anchor:  # hidden, or LLVM would fold it back into each address
            pointer = self.writer.pure("ptr", 0, f'call ptr asm "", "=r,0"({pointer.typed}) readnone', pointer)
        if not any(n * read.dtype.bytes % 4 for n in (anchor, *base.terms.values())):
            self._in_step.add(pointer)
            self._on_words |= {pointer} if buffer.role == "intermediate" else set()
        return pointer, anchor

    def _anchor(self, read: Read, pointer: Value, number: int, *, free: bool) -> int:
        """Where a pointer should stand to reach this element and those after it. Moving a walking one is `free`."""
        size, lanes = read.dtype.bytes, self.indices.lanes
        if lanes and self.target.has("mve"):
            behind = ahead = _HELIUM_REACH
        elif lanes * size == 8 and read.buffer.role == "intermediate":
            behind = ahead = _PAIR_REACH // size
        else:
            behind, ahead = 0, _SCALAR_REACH // size
        reach = range(-behind, ahead + 1)
        anchors = self._anchors.setdefault(pointer, [] if free else [0])
        if all(number - anchor not in reach for anchor in anchors):
            anchors.append(number + behind // 16 * 16)
        return next(anchor for anchor in anchors if number - anchor in reach)

    def _run(self, buffer: Buffer, start: Value, number: int, lanes: int, gate: Value | None) -> Value:
        size, byte = max(lanes, 1) * buffer.dtype.bytes, number * buffer.dtype.bytes
        words = buffer.dtype.is_integer and size in (4, 8) and not self.target.vector_bits
        if gate is not None or buffer in self.on_stack or not buffer.dtype.is_integer or (lanes and not words):
            return super()._run(buffer, start, number, lanes, gate)
        element = element_type(buffer.dtype)
        if not lanes and self.target.is_thumb1 and buffer.dtype.is_signed and size < 4 and 0 <= number <= _THUMB1_REACH:
            return self._unsigned(self._in_order(buffer, start, number, element, size))
        if not lanes:
            return self._in_order(buffer, start, number, element, buffer.dtype.bytes)
        alignment = 4 if self._is_aligned(start, byte) else buffer.dtype.bytes
        if size == 4 or (start in self._on_words and byte % 4 == 0 and abs(byte) <= _PAIR_REACH):
            whole = self._in_order(buffer, start, number, f"i{8 * size}", 4 if size == 8 else alignment)
        else:
            halves = (number, number + lanes // 2)
            whole = self.writer.gathered([self._in_order(buffer, start, n, "i32", alignment) for n in halves])
        return self.writer.convert("bitcast", whole, element, lanes)

    def _unsigned(self, loaded: Value) -> Value:
        """Keeps LLVM from joining the load and its widening into a signed load."""
        word = self.writer.convert("zext", loaded, "i32")
        hidden = self.writer.pure("i32", 0, f'call i32 asm "", "=l,0"({word.typed}) readnone', word)
        return self.writer.convert("trunc", hidden, loaded.element)

    def _store_run(self, buffer: Buffer, start: Value, number: int, value: Value) -> None:
        byte = number * buffer.dtype.bytes
        if value.lanes * buffer.dtype.bytes == 8 and start in self._on_words and byte % 4 == 0:
            self.writer.store(value, self._offset(buffer, start, number), 4)
        elif value.lanes * buffer.dtype.bytes == 4 and self._is_aligned(start, byte):
            word = self.writer.convert("bitcast", value, "i32", 0)
            self.writer.do(f"store volatile {word.typed}, {self._offset(buffer, start, number).typed}, align 4")
        else:
            super()._store_run(buffer, start, number, value)

    def _is_aligned(self, start: Value, byte: int) -> bool:
        """Whether a core that keeps to aligned accesses may move a whole word here.

        Such a move is volatile, so it stays one LDR or STR, which normal memory allows at a caller's odd address too.
        """
        return self.target.aligned_only and start in self._in_step and byte % 4 == 0

    def _in_order(self, buffer: Buffer, start: Value, number: int, element: str, alignment: int) -> Value:
        text = f"load volatile {element}, {self._offset(buffer, start, number).typed}, align {alignment}"
        return self.writer.here(element, 0, text, self._version(buffer))
