"""What WebAssembly needs written differently: its addresses, and its least and greatest."""

import math
from collections.abc import Sequence

from tilewright.codegen.llvm.indices import Indices
from tilewright.codegen.llvm.lacking import SelfContained
from tilewright.codegen.llvm.memory import Memory, stored_type
from tilewright.codegen.llvm.walking import WalkingMemory
from tilewright.codegen.llvm.writer import Value
from tilewright.lowering.ir import Buffer, Read
from tilewright.schedule import Affine
from tilewright.targets import Target

_LEAST_ADDRESS = 1 << 18
"""Only the far end of the stack lies below it."""


class WebMemory(WalkingMemory):
    """A load adds its constant offset without wrapping round, so LLVM must be told that no such sum would."""

    def __init__(self, indices: Indices, target: Target) -> None:
        super().__init__(indices, target)
        self._unwrapped: set[Value] = set()

    def _start(self, read: Read, base: Affine, numbers: Sequence[int]) -> tuple[Value, int]:
        pointer, anchor = super()._start(read, base, numbers)
        if (base.bounds[0] + anchor) * read.dtype.bytes > -_LEAST_ADDRESS:
            self._unwrapped.add(pointer)
        return pointer, anchor

    def _anchor(self, read: Read, pointer: Value, number: int, *, free: bool) -> int:
        anchors = self._anchors.setdefault(pointer, [])
        if all(number < anchor for anchor in anchors):
            anchors.append(min(number, 0))
        return next(anchor for anchor in anchors if number >= anchor)

    def _run(self, buffer: Buffer, start: Value, number: int, lanes: int, gate: Value | None) -> Value:
        return Memory._run(self, buffer, self._element(buffer, start, number), 0, lanes, gate)

    def _store_run(self, buffer: Buffer, start: Value, number: int, value: Value) -> None:
        Memory._store_run(self, buffer, self._element(buffer, start, number), 0, value)

    def _element(self, buffer: Buffer, start: Value, number: int) -> Value:
        """Its address. That is not hoisted, since an offset joins its load only within one block."""
        if number <= 0 or start not in self._unwrapped:
            return self._offset(buffer, start, number)
        text = f"getelementptr nuw {stored_type(buffer.dtype)}, {start.typed}, i32 {number}"
        return self.writer.here("ptr", 0, text, start)


class WebExpressions(SelfContained):
    def _extreme(self, comparison: str, a: Value, b: Value) -> Value:
        """`pmin` and `pmax` keep a NaN in their first operand, and are one instruction each on x86, unlike `min`."""
        value, limit = (a, b) if b.known is not None else (b, a)
        if limit.known is None or limit.lanes or math.isnan(limit.known[0]) or value.suffix != "v4f32":
            return super()._extreme(comparison, a, b)
        name = "pmin" if comparison == "fcmp olt" else "pmax"
        return self.writer.call("float", 4, f"llvm.wasm.{name}.v4f32", value, self.writer.spread(limit, 4))
