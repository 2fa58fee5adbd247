"""A small core's prices. It runs one instruction at a time, so a trip costs as many cycles as it has instructions."""

import math
from dataclasses import dataclass
from functools import partial

from tilewright.cost.cores import Trip, on_cores, with_remainders
from tilewright.cost.work import Stream, Work
from tilewright.intrinsics import INTRINSICS, Intrinsic
from tilewright.schedule import Annotation
from tilewright.targets import Target
from tilewright.tensor import DType, Op, Opcode

_FREE = (Opcode.CAST, Opcode.BITCAST, Opcode.PICK, Opcode.SELECT)
_LOOP, _ENTRY, _BORDER_TEST = 2, 6, 8
_PAIR_SPAN = 1900
"""The bytes over which one pointer can load rows two words at a time."""


def _trip(work: Work, target: Target) -> Trip:
    stage, reduces, tests = work.nest.stage, work.reduces, work.arithmetic.selects
    intrinsic, vector = INTRINSICS.get(stage.intrinsic or ""), work.loop_marked(Annotation.VECTORIZE)
    on_floats = float_instructions(target)
    adding = 0 if _has_multiply_add(work, target) else on_floats if stage.tensor.dtype.is_float else 1
    each = reduces * adding + sum(
        count * (on_floats if is_float else 1)
        for (code, is_float), count in work.arithmetic.operations.items()
        if code not in _FREE or (code is Opcode.CAST and is_float and not target.has_fpu)
    )
    lanes = target.lanes(4) if each else max(max(target.vector_bits, 32) // 8 // work.store.buffer.item, 1)
    copies = work.copies(lanes)
    count, results = math.prod(copies.values()), work.results(copies)

    def moves(stream: Stream) -> float:
        scattered = vector and not stream.buffer.packed and abs(stream.offset.terms.get(vector.var, 1)) > 1
        cost = 2 * min(lanes, vector.extent) if vector and scattered else _fetching(stream.buffer.item, intrinsic)[0]
        cost = _thumb1_load(stream.buffer.dtype) if target.is_thumb1 and stream is not work.store else cost
        return cost * math.prod(n for var, n in copies.items() if var in stream.offset.axes)

    loads, stores = sum(map(moves, work.loads)), results if reduces else moves(work.store)
    registers = target.vector_registers if vector else _spare_registers(stage.tensor.dtype, target)
    spills = 2 * max(results + 2 - registers, 0) * count / results if reduces else 0
    arithmetic = count * (intrinsic.cycles if intrinsic else each + 4 * (tests and reduces))
    overhead = _LOOP + _BORDER_TEST * tests + (stores + _ENTRY * reduces) / work.held
    return Trip(arithmetic + loads + spills + overhead, copies, loads)


prices = partial(on_cores, _trip)


def float_instructions(target: Target) -> int:
    """Those of one sum or product of float32. With no FPU, they are the mean of GCC's two routines."""
    return 1 if target.has_fpu else 40 if target.is_thumb2 else 90


def _has_multiply_add(work: Work, target: Target) -> bool:
    """Whether a product joins the sum that takes it. Helium has no such instruction for vectors of integers."""
    multiplies = any(isinstance(x, Op) and x.code is Opcode.MUL for x in work.nest.body.expressions)
    dtype, scalar = work.nest.stage.tensor.dtype, work.loop_marked(Annotation.VECTORIZE) is None
    return multiplies and _multiplies_and_adds(dtype, target) and (dtype.is_float or scalar)


def _multiplies_and_adds(dtype: DType, target: Target) -> bool:
    return target.has_fpu if dtype.is_float else target.is_thumb2


def _spare_registers(dtype: DType, target: Target) -> int:
    """For sums of this type and their operands, beside two pointers, a count and one to spare."""
    if dtype.is_float:  # only ten survive a call that multiplies floats
        return 30 if dtype is DType.FLOAT32 and target.has_fpu else 10
    if target.is_thumb1:  # its count has a high register
        return 6
    return 10 if target.is_thumb2 or target.source else 24  # C must suit a core with sixteen registers


def _thumb1_load(dtype: DType) -> int:
    """The instructions that fetch a number. A short signed one is widened apart."""
    return 2 if dtype.is_integer and dtype.is_signed and dtype.bytes < 4 else 1


def _fetching(item: int, intrinsic: Intrinsic | None) -> tuple[int, int]:
    """The instructions that fetch an operand for one step of a sum, and the registers that hold it."""
    if intrinsic is None or intrinsic.cycles == 1:
        return 1, 1
    return 3 if item == 1 else 1, 2


@dataclass(frozen=True)
class Tiles:
    """A step of the sum loads each row's data and each column's weights, and holds one kind while the other passes."""

    data: DType
    weights: DType
    total: DType
    intrinsic: Intrinsic | None
    target: Target
    depth: int

    def instructions(self, height: int, width: int) -> float:
        (data, _), (weights, _) = (_fetching(x.bytes, self.intrinsic) for x in (self.data, self.weights))
        each = self.intrinsic.cycles if self.intrinsic else 1 if _multiplies_and_adds(self.total, self.target) else 2
        if self.target.is_thumb1:  # signed rows lie far apart, while packed weights and unsigned rows lie together
            data, weights = _thumb1_load(self.data) + self.data.is_signed * (height > 1), _thumb1_load(self.weights)
        return height * data + width * weights + height * width * each

    def fits(self, height: int, width: int) -> bool:
        if self.intrinsic is not None and self.intrinsic.registers:
            return height * width <= self.intrinsic.registers
        (_, data), (_, weights) = (_fetching(x.bytes, self.intrinsic) for x in (self.data, self.weights))
        if data == 2 and self.data.bytes == 2 and height > max(1 + _PAIR_SPAN // (2 * self.depth), 2):
            return False
        sums = height * width * max(self.total.bytes // 4, 1)
        operands = min(height * data + weights, width * weights + data)
        return sums <= 16 and sums + operands <= _spare_registers(self.total, self.target)

    def fastest(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """Those that fit, the fastest first. A remainder costs code too."""

        def cost(tile: tuple[int, int]) -> float:
            total = with_remainders(lambda height, width: self.instructions(height, width) + 0.5, (rows, columns), tile)
            return total * (1 + 0.03 * bool(rows % tile[0]) + 0.03 * bool(columns % tile[1]))

        shapes = ((h, w) for h in range(1, min(rows, 8) + 1) for w in range(1, min(columns, 8) + 1))
        return sorted((tile for tile in shapes if self.fits(*tile)), key=cost)[:8] or [(1, 1)]
