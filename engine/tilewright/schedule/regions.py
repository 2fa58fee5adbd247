"""The part of a tensor that a stage computes at its site, and where each element of it is stored."""

import math
from collections.abc import Sequence, Set
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from tilewright.schedule.affine import Affine
from tilewright.schedule.stage import Division, Fusion, Stage, joined
from tilewright.tensor import Axis, Size, Tensor, room_for

Indices = Sequence[Affine | None]
"""An index for each dimension; None where it depends on data."""

_CROWDED, _SPACING = 64, 16
"""Bounds are often powers of two, and rows that far apart would share a few cache sets, however short they are."""


class Span(NamedTuple):
    """`length` positions from `start`, along one dimension or along several that the stage has fused."""

    loop: str
    dimensions: tuple[int, ...]
    sizes: tuple[int, ...]
    start: Affine
    length: int
    """It varies if the span is the whole of a dimension that does."""

    @property
    def extent(self) -> int:
        return room_for(self.length)


class Storage(NamedTuple):
    """An element lies at `origin + sum(index[d] * strides[d])`, with a blocked dimension taken apart first."""

    size: int
    strides: tuple[int, ...]
    origin: Affine
    blocked: int | None = None
    block: int = 1
    dense: tuple[tuple[tuple[int, int], ...], ...] = ()
    """Runs of dimensions with their sizes, outermost first. A size that varies multiplies the strides before it."""
    ring: tuple[int, int] | None = None
    """A dimension whose index wraps around, and its length."""

    def offset(self, indices: Indices) -> Affine:
        """The place of an element, leaving out indices that depend on data."""
        along: dict[object, tuple[Affine, int]] = {"origin": (self.origin, 1)}
        for dimension, (index, stride) in enumerate(zip(indices, self.strides, strict=True)):
            if index is not None and dimension == self.blocked:
                along[dimension], along["within"] = zip(index.divided(self.block), (stride, 1), strict=True)
            elif index is not None:
                along[dimension] = index % self.ring[1] if self.ring and self.ring[0] == dimension else index, stride
        for run in self.dense:
            total = Affine()
            for dimension, size in run:  # By Horner's rule, each quotient meets its remainder.
                total = Affine.sum([(total * _varying(size), 1), along.pop(dimension, (Affine(), 1))])
            along[run] = total, 1
        return Affine.sum(along.values())

    def stride(self, dimension: int) -> int:
        """It may vary."""
        inner = (run[place + 1 :] for run in self.dense for place, (own, _) in enumerate(run) if own == dimension)
        return self.strides[dimension] * math.prod(_varying(size) for _, size in next(inner, ()))


def _varying(size: int) -> int:
    return size if isinstance(size, Size) else 1


def _steady(sizes: Sequence[int]) -> int:
    """The product of those that do not vary."""
    return math.prod(size for size in sizes if not isinstance(size, Size))


def _dense(dimensions: Sequence[int], sizes: Sequence[int]) -> tuple[tuple[tuple[int, int], ...], ...]:
    varies = any(isinstance(size, Size) for size in sizes[1:])
    return (tuple(zip(dimensions, sizes, strict=False)),) if varies else ()


def region(stage: Stage, reads: Sequence[Indices] | None, fixed: Set[Axis]) -> list[Span]:
    """What `reads` touch while the `fixed` loops stand still; with None, the whole tensor."""
    tensor = stage.tensor
    spans = {a.name: _span(a.name, (d,), tensor, reads, fixed) for d, a in enumerate(tensor.axes)}
    for relation in stage.relations:
        # A run of fused positions is far smaller than the box around it, once it starts in the middle of a row.
        if reads is not None and isinstance(relation, Fusion) and all(part in spans for part in relation.parts):
            parts = [spans[name] for name in relation.parts]
            merged = _span(relation.whole, tuple(d for p in parts for d in p.dimensions), tensor, reads, fixed)
            if merged.extent < math.prod(part.extent for part in parts) + bool(merged.start.terms):
                spans = {name: span for name, span in spans.items() if name not in relation.parts}
                spans[relation.whole] = merged
    return list(spans.values())


def _span(
    loop: str, dimensions: tuple[int, ...], tensor: Tensor, reads: Sequence[Indices] | None, fixed: Set[Axis]
) -> Span:
    sizes = tuple(tensor.shape[d] for d in dimensions)
    whole = Span(loop, dimensions, sizes, Affine(), math.prod(sizes))
    if not reads or whole.extent <= 1:
        return whole
    ranges = []
    for digits in dict.fromkeys(tuple(indices[d] for d in dimensions) for indices in reads):
        known = [digit for digit in digits if digit is not None]
        if len(known) < len(digits):
            return whole
        ranges.append((joined(known, sizes) if len(known) > 1 else known[0]).relaxed(fixed))
    terms = ranges[0][0].terms
    if any(least.terms != terms for least, _ in ranges):
        return whole
    low, high = min(least.const for least, _ in ranges), max(least.const + width for least, width in ranges)
    if not terms:
        low, high = min(max(low, 0), whole.extent - 1), min(high, whole.extent - 1)
    extent = max(high - low + 1, 1)
    return Span(loop, dimensions, sizes, Affine(terms, low), extent) if extent < whole.extent else whole


@lru_cache(maxsize=1024)
def declared_storage(tensor: Tensor) -> Storage:
    """The storage of a kernel's input or output, which is dense at the sizes of each call."""
    layout = tensor.storage
    shape = layout.stored_shape(tensor.shape)
    strides = tuple(_steady(shape[layout.order.index(d) + 1 :]) for d in range(tensor.rank))
    return Storage(tensor.size, strides, Affine(), layout.blocked, layout.block, _dense(layout.order, shape))


def private_storage(stage: Stage, spans: Sequence[Span], sliding: Span | None) -> Storage:
    """An intermediate tensor holds only its region, with its dimensions in the order of the stage's loops.

    A span that varies has room for its greatest extent, so that addresses stay constants.
    """
    depth: dict[str, tuple[int, ...]] = {loop.name: (place,) for place, loop in enumerate(stage.loops)}
    for relation in reversed(stage.relations):
        if isinstance(relation, Division):
            depth[relation.whole] = max(depth[part] for part in relation.parts)
        else:
            depth.update({part: (*depth[relation.whole], place) for place, part in enumerate(relation.parts)})
    alignments = {alignment.axis: alignment for alignment in stage.alignments}
    strides, size, unit = [0] * stage.tensor.rank, 1, 1
    runs: list[list[tuple[int, int]]] = []
    inner: Span | None = None
    spans = sorted(spans, key=lambda span: depth[span.loop], reverse=True)
    for span in spans:
        alignment = alignments.get(stage.tensor.axes[span.dimensions[-1]].name)
        # Rows that the stage runs through in one loop follow each other, so that no address needs a division.
        follows = inner and alignment is None and isinstance(inner.length, Size) and _are_fused(stage, span, inner)
        if alignment is not None:
            size += (alignment.offset - size) % alignment.factor
        if not follows:
            unit = size
            runs.append([])
        for place, dimension in enumerate(span.dimensions):
            strides[dimension] = unit * _steady(span.sizes[place + 1 :])
        runs[-1][:0] = zip(span.dimensions, span.sizes, strict=True)
        is_crowded = isinstance(span.length, Size) and size == 1 and span.extent % _CROWDED == 0
        size, unit, inner = size * (span.extent + _SPACING * is_crowded), unit * _steady(span.sizes), span
    storage = Storage(
        size, tuple(strides), Affine(), dense=tuple(x for run in runs for x in _dense(*zip(*run, strict=True)))
    )
    starts = {span.dimensions[-1]: span.start for span in spans if span is not sliding}
    storage = storage._replace(ring=sliding and (sliding.dimensions[0], sliding.extent))
    if not storage.dense:
        return storage._replace(origin=Affine.sum((start, -strides[d]) for d, start in starts.items()))
    return storage._replace(origin=storage.offset([starts.get(d) for d in range(len(strides))]) * -1)


def _are_fused(stage: Stage, outer: Span, inner: Span) -> bool:
    fusions = (relation.parts for relation in stage.relations if isinstance(relation, Fusion))
    return any((outer.loop, inner.loop) in pairwise(parts) for parts in fusions)
