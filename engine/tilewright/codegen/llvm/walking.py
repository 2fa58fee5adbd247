"""Addresses on a small core: in an innermost loop, each buffer has one pointer that walks.

LLVM's own strength reduction gives every access of every loop a counter, which few registers cannot hold.
"""

from tilewright.codegen.llvm.indices import Indices
from tilewright.codegen.llvm.memory import Memory
from tilewright.codegen.llvm.writer import Value, Writer
from tilewright.lowering.ir import For, Read, statements
from tilewright.schedule.affine import Affine
from tilewright.targets.target import Target
from tilewright.tensor.expr import Axis

_HELIUM_REACH = 127
"""How many elements from its pointer a vector load or store can be."""


class WalkingMemory(Memory):
    def __init__(self, writer: Writer, indices: Indices, target: Target) -> None:
        super().__init__(writer, indices, target)
        self.innermost: tuple[Axis, int] | None = None
        """The running loop that is being written, and its first index, if no other runs inside it."""
        self.anchors: dict[Value, list[int]] = {}

    def enter(self, loop: For) -> bool:
        inner = any(isinstance(x, For) and not x.annotation.is_static for x in statements(loop.body))
        self.innermost, self.anchors = None if inner else (loop.var, loop.start), {}
        return not inner

    def _start(self, read: Read, base: Affine, number: int) -> tuple[Value, int]:
        if self.innermost is None or self.innermost[0] not in base.terms:
            return super()._start(read, base, number)
        axis, first = self.innermost
        stride = base.terms[axis]
        rest = base - Affine({axis: stride})
        if axis in rest.axes:
            return super()._start(read, base, number)
        pointer = self._pointer(read, rest)
        anchor = self._anchor(pointer, number)
        pointer = self._offset(read.buffer, pointer, first * stride + anchor)
        step = f"getelementptr i8, ptr {{}}, i32 {stride * read.dtype.bytes}"
        return self.writer.carried(pointer, step, self.indices.running[axis].depth), anchor

    def _anchor(self, pointer: Value, number: int) -> int:
        """Where a pointer should stand to reach this element, and those after it."""
        reach = _HELIUM_REACH if self.target.vector_bits else 1 << 11
        anchors = self.anchors.setdefault(pointer, [])
        near = [a for a in anchors if -reach * bool(self.target.vector_bits) <= number - a <= reach]
        if not near:
            anchors.append(number + 112 * bool(self.target.vector_bits) * bool(anchors))
        return near[0] if near else anchors[-1]
