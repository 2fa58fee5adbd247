"""A stable sort of any number of elements, in time that follows their number, and the operators that rest on it.

Elements are sorted by keys of whole words, a byte in each pass from the last. All passes are one kernel.
"""

from collections.abc import Callable, Sequence
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.compound.compaction import WORD, at, sums_before, taken, true_places, within
from tilewright.graph.found import NodeWriter
from tilewright.graph.operators.indexing import dimension, flatten, put, unflatten
from tilewright.graph.operators.movement import Run, filled, reshape, take_along, transpose
from tilewright.graph.operators.reduction import cumulative
from tilewright.graph.operators.selection import top_k
from tilewright.tensor import (
    INDEX,
    DType,
    Expr,
    Reduce,
    Size,
    Tensor,
    as_expr,
    bounds_of,
    least_of,
    require_at_least,
    te,
    usual,
)

_DIGITS, _DIGIT_BITS = 256, 8
_BLOCK = 256
"""Within a block of this many, each element is compared with all the others."""
_LONG_ROW = 1024
_FEW = 16
"""So many of the best are sooner picked one by one than sorted."""


class Key(NamedTuple):
    """An unsigned word, of which only the low `bits` may be set."""

    word: Expr
    bits: int


def keys_of(value: Expr, *, descending: bool = False) -> list[Key]:
    """Words that are in the order of the numbers, the weightiest first. NaN is greatest, and the zeros are equal."""
    value = value.astype(DType.FLOAT32) if value.dtype.is_half else value
    bits, unsigned = value.dtype.bits, DType.UINT64 if value.dtype.bytes == 8 else WORD
    sign, ones = 1 << bits - 1, (1 << bits) - 1
    if value.dtype.is_float:
        word = te.select(value < 0, ~value.bitcast(unsigned), value.bitcast(unsigned) | sign)
        word = te.select(value.equal(value), word, ones)
    else:
        word = (value.astype(unsigned) & ones) ^ sign * value.dtype.is_signed
    word = word ^ ones if descending else word
    return [Key(x.astype(WORD), WORD.bits) for x in (word >> 32, word)] if bits == 64 else [Key(word, bits)]


def group_key(number: Expr, groups: int) -> list[Key]:
    """For a number in `range(groups)`."""
    bits = max(bounds_of(groups)[1] - 1, 0).bit_length()
    return [Key(number.astype(WORD), bits)] if bits else []


def sorted_order(writer: NodeWriter, count: int, keys: Callable[[Expr], Sequence[Key]]) -> Tensor:
    """The places of `count` elements in ascending order of `keys(place)`. Of equal ones, the earlier comes first."""
    bits = [key.bits for key in keys(te.const(0, INDEX))]
    words = te.compute((len(bits), count), lambda c, k: te.pick(c, [key.word for key in keys(k)]), "keys")
    return _order(writer, writer.emit(words), bits)


def _order(writer: NodeWriter, keys: Tensor, bits: Sequence[int]) -> Tensor:
    """`keys` has a row for each word."""
    count = keys.shape[1]
    if bounds_of(count)[1] <= _BLOCK:
        return writer.emit(_compared(keys), "order")
    order = writer.emit(te.compute([count], lambda k: k, "order"))
    for row in reversed(range(len(bits))):
        for shift in range(0, bits[row], _DIGIT_BITS):
            order = writer.emit(_passed(keys, order, writer.table(np.array([row, shift], np.int32))), "order")
    return order


def _compared(keys: Tensor) -> Tensor:
    rows, count = keys.shape

    def first_difference(k: Expr, other: Expr) -> Reduce:
        """Twice its row, and one more if the other is the greater there."""
        r = te.axis(rows)
        own = 2 * r + (keys[r, other] > keys[r, k]).astype(INDEX)
        return te.min(te.select(keys[r, other].equal(keys[r, k]), 2 * rows + (other >= k).astype(INDEX), own), r)

    def before(k: Expr, other: Expr) -> Expr:
        if rows > 2:
            return (differences[k, other] & 1).equal(0)
        is_before = other < k
        for r in reversed(range(rows)):
            is_before = te.select(keys[r, other].equal(keys[r, k]), is_before, keys[r, other] < keys[r, k])
        return is_before

    differences, other = te.compute((count, count), first_difference, "differences"), te.axis(count)
    ranks = te.compute([count], lambda k: te.sum(before(k, other).astype(INDEX), other), "ranks")
    return te.scatter(filled([count], 0, INDEX), [count], lambda k: ([within(ranks[k], count)], k))


def _passed(keys: Tensor, order: Tensor, part: Tensor) -> Tensor:
    """The order after a counting sort by one digit: that in the row `part[0]`, at the bit `part[1]`."""
    rows, count = keys.shape
    blocks, other = count // _BLOCK + 1, te.axis(least_of(count, _BLOCK))

    def digit(block: Expr, place: Expr) -> Expr:
        k = block * _BLOCK + place
        word = keys[within(part[0], rows), within(order[k], count)]
        return te.select(k < count, (word >> (part[1] & WORD.bits - 1).astype(WORD) & _DIGITS - 1).astype(INDEX), 0)

    digits = te.compute((blocks, _BLOCK), digit, "digits")

    def own(k: Expr) -> Expr:
        return digits[k // _BLOCK, k % _BLOCK]

    def ahead_in_block(k: Expr) -> Reduce:
        return te.sum(((other < k % _BLOCK) & digits[k // _BLOCK, other].equal(own(k))).astype(INDEX), other)

    def tally(k: Expr) -> tuple[Sequence[Expr], Expr]:
        return [k // _BLOCK + 1, te.checked(own(k), _DIGITS)], te.const(1, INDEX)

    ahead = te.compute([count], ahead_in_block, "ahead")
    earlier = cumulative(te.scatter(filled((blocks + 1, _DIGITS), 0, INDEX), [count], tally, add), 0, add, 0)
    smaller = sums_before(te.compute([_DIGITS], lambda d: earlier[blocks, d], "totals"))

    def store(k: Expr) -> tuple[Sequence[Expr], Expr]:
        d = te.checked(own(k), _DIGITS)
        return [te.checked(smaller[d] + earlier[k // _BLOCK, d] + ahead[k], count)], order[k]

    return te.scatter(filled([count], 0, INDEX), [count], store)


def best_of(
    writer: NodeWriter, x: Tensor, axis: int, count: int, positions: DType, *, largest: bool = True
) -> list[Tensor]:
    """As `top_k`, where the count and the axis's length may vary."""
    axis = dimension(axis, x.rank)
    extent, outer, most = x.shape[axis], put(x.shape, axis), bounds_of(count)[1]
    if not require_at_least(count, 0) or not require_at_least(extent, count):
        raise UserError(f"cannot take {count} of {extent} elements")
    if most == 0 or (isinstance(extent, Size) and most <= _FEW):
        return top_k(x, axis, count, positions, largest=largest)
    if not isinstance(extent, Size) and (not isinstance(count, Size) or _FEW * most <= extent):
        best = top_k(x, axis, most, positions, largest=largest)
        return [take_along(tensor, axis, Run(count)) for tensor in best]

    rows = reshape(transpose(x, [*put(range(x.rank), axis), axis]), (prod(outer), extent))
    rank = (_ranks_of_best if bounds_of(extent)[1] > _LONG_ROW else _ranks)(writer, rows, count, largest)
    shape = put(x.shape, axis, count)

    def place(i: Sequence[Expr]) -> Expr:
        return rank(flatten(put(i, axis), outer), i[axis])

    values = te.compute(shape, lambda *i: x[put(i, axis, within(place(i), extent))], "top")
    return [values, te.compute(shape, lambda *i: place(i).astype(positions), "position")]


Ranks = Callable[[Expr, Expr], Expr]
"""The column of a row's element that has a given rank."""


def _ranks(writer: NodeWriter, rows: Tensor, _count: int, largest: bool) -> Ranks:
    (height, width), flat = rows.shape, reshape(rows, [rows.count])
    order = sorted_order(
        writer, flat.count, lambda k: [*group_key(k // width, height), *keys_of(flat[k], descending=largest)]
    )
    return lambda row, rank: at(order, row * width + rank) - row * width


def _ranks_of_best(writer: NodeWriter, rows: Tensor, count: int, largest: bool) -> Ranks:
    """A row is dealt into piles. Only what is as good as the leaders of `count` piles is sorted."""
    (height, width), flat = rows.shape, reshape(rows, [rows.count])
    piles = least_of(width, 2 * count + _FEW)

    def leader(row: Expr, pile: Expr) -> Reduce:
        r = te.axis(-(-width // piles))
        column, worst = r * piles + pile, rows.dtype.lowest if largest else rows.dtype.highest
        return (te.max if largest else te.min)(te.select(column < width, rows[row, column], worst), r)

    leaders = writer.emit(te.compute((height, piles), leader, "leaders"))
    best = _ranks(writer, leaders, count, largest)
    bars = writer.emit(te.compute([height], lambda r: leaders[r, within(best(r, as_expr(count - 1)), piles)], "bars"))
    flags = te.compute(rows.shape, lambda r, c: ~(rows[r, c] < bars[r] if largest else rows[r, c] > bars[r]), "good")
    found = true_places(writer, writer.emit(flags), "rivals", typical=usual(height * piles))

    def keys(k: Expr) -> list[Key]:
        return [*group_key(found[k] // width, height), *keys_of(at(flat, found[k]), descending=largest)]

    def tally(k: Expr) -> tuple[Sequence[Expr], Expr]:
        return [within(found[k] // width, height)], te.const(1, INDEX)

    ranked = writer.emit(taken(found, sorted_order(writer, found.count, keys)), "ranked")
    starts = writer.emit(sums_before(te.scatter(filled([height], 0, INDEX), found.shape, tally, add)), "starts")
    return lambda row, rank: at(ranked, starts[row] + rank) - row * width


class Distinct(NamedTuple):
    """The different slices of a tensor."""

    firsts: Tensor
    """Where each first occurs."""
    inverse: Tensor
    """Which of them each of the tensor's slices is."""
    counts: Tensor


def distinct(writer: NodeWriter, x: Tensor, axis: int, *, ascending: bool) -> Distinct:
    """In ascending order, or else in the order in which they first occur."""
    count, rest = x.shape[axis], put(x.shape, axis)
    if bounds_of(count)[1] == 0:
        return Distinct(*[filled([0], 0, INDEX)] * 3)
    bits = [key.bits for key in keys_of(te.const(0, x.dtype))]

    def word(row: Expr, k: Expr) -> Expr:
        others = unflatten(row // len(bits), rest)
        return te.pick(row % len(bits), [key.word for key in keys_of(x[*others[:axis], k, *others[axis:]])])

    keys = writer.emit(te.compute((len(bits) * prod(rest), count), word, "keys"))
    order, r = _order(writer, keys, bits * int(prod(rest))), te.axis(keys.shape[0])

    def differs(k: Expr) -> Reduce:
        own, last = (keys[r, within(place, count)] for place in (order[k], order[te.maximum(k - 1, 0)]))
        return te.max(own.not_equal(last), r)

    changes = te.compute([count], differs, "changes")
    is_new = writer.emit(te.compute([count], lambda k: (k < 1) | changes[k], "new"))
    starts = true_places(writer, is_new)
    firsts, (number,) = writer.emit(taken(order, starts), "firsts"), starts.shape
    counts = te.compute([number], lambda u: te.select(u + 1 < number, starts[u + 1], count) - starts[u], "counts")
    before = sums_before(te.compute([count], lambda k: is_new[k].astype(INDEX)))
    inverse = _placed(order, lambda k: before[k + 1] - 1)
    if ascending:
        return Distinct(firsts, inverse, counts)
    turn = sorted_order(writer, number, lambda u: group_key(firsts[u], max(bounds_of(count)[1], 2)))
    return Distinct(taken(firsts, turn), taken(_placed(turn, lambda u: u), inverse), taken(counts, turn))


def _placed(places: Tensor, value: Callable[[Expr], Expr]) -> Tensor:
    """The vector that has `value(k)` at `places[k]`."""
    (count,) = places.shape
    return te.scatter(filled([count], 0, INDEX), [count], lambda k: ([within(places[k], count)], value(k)))
