"""Random numbers as a function of the seed, the call, the node and the element, so that no schedule can change them.

The function is Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3").
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.found import NodeWriter
from tilewright.graph.model import RANDOM_STATE
from tilewright.graph.operators.elementwise import elementwise, widened
from tilewright.graph.operators.indexing import flatten
from tilewright.graph.operators.reduction import cumulative, reduce
from tilewright.tensor import INDEX, DType, Expr, Operand, Reduce, Tensor, as_expr, te

_WORD = DType.UINT32
_ROTATIONS, _PARITY, _ROUNDS = (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA, 20
_FRACTION_BITS = 24

Pair = tuple[Expr, Expr]


def threefry(key: Pair, counter: Pair) -> Pair:
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(_ROUNDS):
        turn = _ROTATIONS[number % len(_ROTATIONS)]
        a = a + b
        b = (b << turn | b >> _WORD.bits - turn) ^ a
        if number % 4 == 3:
            added = number // 4 + 1
            a, b = a + keys[added % 3], b + keys[(added + 1) % 3] + added
    return a, b


@dataclass(frozen=True)
class Draws:
    """The random numbers of one node in one call."""

    key: Tensor

    @staticmethod
    def of(writer: NodeWriter, seed: bytes | None = None) -> "Draws":
        """Nodes with the same `seed` draw the same numbers, and one without draws numbers of its own.

        Each further use of a node, as in a loop, draws others.
        """
        builder, state = writer.builder, _state(writer)
        uses, owner = builder.random_uses, None if seed is None else builder.origin
        stream = writer.table(np.array([0 if seed is None else zlib.crc32(seed) | 1 << 31, uses[owner]], np.uint32))
        uses[owner] += 1
        words = threefry(threefry((state[0], state[1]), (state[2], state[3])), (stream[0], stream[1]))
        return Draws(writer.emit(te.compute([2], lambda k: te.select(k < 1, *words), "key")))

    def each(self, shape: Sequence[int], value: Callable[[Sequence[Expr], Expr, Expr], Expr]) -> Tensor:
        """`value(index, u, v)` for each element, with two independent float32 that are uniform in [0, 1)."""

        def element(*i: Expr) -> Expr:
            words = threefry((self.key[0], self.key[1]), (flatten(i, shape).astype(_WORD), te.const(0, _WORD)))
            fractions = ((word >> _WORD.bits - _FRACTION_BITS).astype(INDEX) for word in words)
            return value(i, *(x.astype(DType.FLOAT32) * 2.0**-_FRACTION_BITS for x in fractions))

        return te.compute(shape, element, "random")

    def uniform(self, shape: Sequence[int], dtype: DType, low: float = 0.0, high: float = 1.0) -> Tensor:
        """It is never `high`, however the type rounds."""
        wide = DType.FLOAT64 if dtype is DType.FLOAT64 else DType.FLOAT32
        last = float(np.nextafter(dtype.numpy.type(high), dtype.numpy.type(low)))

        def value(_: Sequence[Expr], u: Expr, v: Expr) -> Expr:
            share = u if wide is DType.FLOAT32 else u.astype(wide) + v.astype(wide) * 2.0**-_FRACTION_BITS
            return (te.minimum if low <= high else te.maximum)(low + share * (high - low), last).astype(dtype)

        return self.each(shape, value)

    def normal(self, shape: Sequence[int], dtype: DType, mean: float = 0.0, scale: float = 1.0) -> Tensor:
        """By Box and Muller's transform."""

        def value(_: Sequence[Expr], u: Expr, v: Expr) -> Expr:
            standard = te.sqrt(abs(2 * te.log(1 - u))) * te.cos(2 * math.pi * v)
            return (standard.astype(dtype if dtype is DType.FLOAT64 else DType.FLOAT32) * scale + mean).astype(dtype)

        return self.each(shape, value)

    def below(self, shape: Sequence[int], chance: Callable[[Sequence[Expr]], Operand]) -> Tensor:
        """True with the probability `chance(index)`."""
        return self.each(shape, lambda i, u, _: u < as_expr(chance(i)).astype(DType.FLOAT32))

    def categories(self, logits: Tensor, count: int, dtype: DType) -> Tensor:
        """For each row of unnormalised logarithms of probabilities, `count` of its columns."""
        if logits.rank != 2:
            raise UserError(f"it draws from the rows of a matrix, not from the shape {list(logits.shape)}")
        rows, columns = logits.shape
        finite = elementwise(lambda x: te.select(abs(x) < math.inf, widened(x), -math.inf), logits, name="finite")
        weights = elementwise(lambda x, top: te.exp(x - top), finite, reduce(finite, [1], te.max), name="weights")
        sums = cumulative(weights, 1, add, 0)
        marks = self.each((rows, count), lambda i, u, _: u.astype(sums.dtype) * sums[i[0], columns - 1])

        def passed(row: Expr, k: Expr) -> Reduce:
            r = te.axis(columns)
            return te.sum(((sums[row, r] <= marks[row, k]) & (sums[row, r] < sums[row, columns - 1])).astype(INDEX), r)

        chosen = te.compute((rows, count), passed, "passed")
        return te.compute(chosen.shape, lambda *i: chosen[i].astype(dtype), "category")


def _state(writer: NodeWriter) -> Tensor:
    """The seed, and then the number of calls since it was set. Each has 64 bits, the low word first."""
    builder, initial = writer.builder, np.zeros(4, np.uint32)
    if RANDOM_STATE not in builder.values:
        state = builder.read(current := builder.state(RANDOM_STATE, initial))

        def advanced(k: Expr) -> Expr:
            return state[k] + (k.equal(2) | k.equal(3) & state[2].equal(_WORD.highest)).astype(_WORD)

        with builder.guarded(None), builder.operator(RANDOM_STATE):
            updated = builder.emit(f"{RANDOM_STATE}/next", writer.op_type, te.compute([4], advanced, "next"))
        builder.update(current, builder.source(updated), initial)
    return builder.read(builder.values[RANDOM_STATE])
