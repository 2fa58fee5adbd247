"""The places of the true elements of a tensor, in order. Their number is a size that depends on data.

Flags are packed into words, and a running count of the words' bits tells where each place goes. Among many words,
those that have any bit are listed first, in the same way, so that a few flags among many cost one quick pass.
"""

from collections.abc import Sequence
from operator import add

from tilewright.graph.found import NodeWriter
from tilewright.graph.operators.indexing import put, unflatten
from tilewright.graph.operators.movement import filled, reshape
from tilewright.graph.operators.reduction import cumulative
from tilewright.tensor import INDEX, DType, Expr, Operand, Reduce, Tensor, as_expr, bounds_of, least_of, te, usual

WORD = DType.UINT32
_MOST_WORDS, _USUAL_WORDS = 1024, 256
"""More words than the first are sifted, and the second is how many are taken to be left."""


def true_places(
    writer: NodeWriter, flags: Tensor, label: str = "", *, most: int | None = None, typical: int | None = None
) -> Tensor:
    """Row-major places. With a label their number is the operator's own affair; without, it is its result's size."""
    flat = reshape(flags, [flags.count])
    length, most = flat.shape[0], flat.shape[0] if most is None else most
    if bounds_of(length)[1] == 0 or bounds_of(most)[1] == 0:
        return filled([0], 0, INDEX)

    def word(w: Expr) -> Reduce:
        r = te.axis(WORD.bits)
        place = w * WORD.bits + r
        is_set = flat[place] if length % WORD.bits == 0 else te.select(place < length, flat[place], False)
        return te.sum(is_set.astype(WORD) << r.astype(WORD), r)

    words = writer.emit(te.compute([-(-length // WORD.bits)], word, "words"))
    starts = te.compute(words.shape, lambda w: w * WORD.bits)
    if words.size > _MOST_WORDS:
        any_set = te.compute(words.shape, lambda w: words[w].not_equal(0))
        busy = true_places(
            writer,
            any_set,
            f"{label} words".strip(),
            most=least_of(words.count, most),
            typical=min(usual(words.count), _USUAL_WORDS),
        )
        words, starts = writer.emit(taken(words, busy), "busy"), te.compute(busy.shape, lambda w: busy[w] * WORD.bits)
    before = writer.emit(sums_before(te.compute(words.shape, lambda w: _bits_in(words[w]))), "before")
    total = before[words.shape[0]]
    count = writer.inner_size(label, total, most, typical) if label else writer.found_size(total, most, typical)

    def store(w: Expr, r: Expr) -> tuple[Sequence[Expr], Expr]:
        """An element that is not set is stored too, where the next one that is set overwrites it."""
        lower = words[w] & (te.const(1, WORD) << r.astype(WORD)) - 1
        return [within(before[w] + _bits_in(lower), count + 1)], starts[w] + r

    places = writer.emit(te.scatter(filled([count + 1], 0, INDEX), (*words.shape, WORD.bits), store), "places")
    return te.compute([count], lambda k: places[k], "places")


def nonzero_indices(writer: NodeWriter, x: Tensor, *, by_rows: bool) -> Tensor:
    """Of shape [count, rank] `by_rows`, and otherwise [rank, count]."""
    key = writer.builder.guard, x
    if key not in writer.builder.sizes.places:  # An exporter asks again for each tensor that a mask indexes.
        flags = x if x.dtype is DType.BOOL else te.compute(x.shape, lambda *i: x[i].not_equal(0))
        writer.builder.sizes.places[key] = true_places(writer, flags)
    places = writer.builder.sizes.places[key]

    def index(k: Expr, d: Expr) -> Expr:
        return te.pick(d, unflatten(places[k], x.shape) or [0]).astype(DType.INT64)

    if by_rows:
        return te.compute((*places.shape, x.rank), index, "indices")
    return te.compute((x.rank, *places.shape), lambda d, k: index(k, d), "indices")


def sums_before(counts: Tensor) -> Tensor:
    """Of a vector: the sum of the elements before each, and then that of all."""
    shifted = te.compute([counts.count + 1], lambda k: te.select(k < 1, 0, counts[k - 1]), "shifted")
    return cumulative(shifted, 0, add, 0)


def within(place: Operand, length: int) -> Expr:
    """An index that another node has worked out. It is clamped, so that a kernel can be checked on any data."""
    return te.checked(te.clip(as_expr(place), 0, length - 1), length)


def at(vector: Tensor, place: Operand) -> Expr:
    return vector[within(place, vector.shape[0])]


def taken(x: Tensor, places: Tensor, axis: int = 0) -> Tensor:
    """The slices at a vector of places that another node has worked out."""
    shape = put(x.shape, axis, *places.shape)
    return te.compute(shape, lambda *i: x[put(i, axis, within(places[i[axis]], x.shape[axis]))], "taken")


def _bits_in(word: Expr) -> Expr:
    pairs = word - (word >> 1 & 0x55555555)
    fours = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return ((fours + (fours >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).astype(INDEX)
