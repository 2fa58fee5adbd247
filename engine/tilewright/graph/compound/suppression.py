"""Non-maximum suppression: in each group of scores, boxes are kept from the best down, unless a kept one overlaps them.

The candidates are listed and sorted, and a scan compares each with those before it in its group. Where few may be kept
from a group, a first scan looks only at its best, and a second at the groups for which those were not enough.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import NamedTuple

from tilewright.graph.compound.compaction import at, sums_before, taken, true_places, within
from tilewright.graph.compound.sorting import group_key, keys_of, sorted_order
from tilewright.graph.found import NodeWriter
from tilewright.graph.operators.movement import filled, reshape
from tilewright.graph.operators.reduction import extreme
from tilewright.tensor import (
    INDEX,
    Axis,
    DType,
    Expr,
    Operand,
    Reduce,
    Tensor,
    bounds_of,
    least_of,
    room_for,
    te,
    usual,
)

_SIDES = 5
"""A box's corners, and then its area."""
_USUAL_CANDIDATES, _USUAL_KEPT = 128, 32
_TRIED_PER_KEPT, _LEAST_TRIED = 2, 64


class Box(NamedTuple):
    top: Expr
    left: Expr
    bottom: Expr
    right: Expr

    @property
    def area(self) -> Expr:
        return (self.bottom - self.top) * (self.right - self.left)

    def upright(self) -> "Box":
        """Whichever two opposite corners it was given by."""
        pairs = (self.top, self.bottom), (self.left, self.right)
        return Box(*(end(*pair) for end in (te.minimum, te.maximum) for pair in pairs))


def overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """The intersection over the union of two boxes, each with its area after its corners. It is 0 if one is empty."""

    def shared(low: int, high: int) -> Expr:
        return te.select(a[high] < b[high], a[high], b[high]) - te.select(a[low] < b[low], b[low], a[low])

    height, width = shared(0, 2), shared(1, 3)
    meet = (height > 0) & (width > 0) & (a[4] > 0) & (b[4] > 0)
    both = te.select(meet, height * width, 0)
    return both / te.select(meet, a[4] + b[4] - both, 1)


def _candidates(writer: NodeWriter, flags: Tensor) -> Tensor:
    """They take most of the memory, so the user may bound them too, by their own name."""
    wished = replace(writer, name=f"{writer.name}/candidates").wished_bound(is_nested=True)
    most = flags.count if wished is None else least_of(flags.count, wished)
    return true_places(writer, flags, "candidates", most=most, typical=min(usual(most), _USUAL_CANDIDATES))


@dataclass(frozen=True)
class Suppression:
    scores: Tensor
    """A row for each group, with a score for each box."""
    box: Callable[[Expr, Expr], Box]
    """From a group and a box's number, which both come from data and are in range."""
    passes: Callable[[Expr], Expr]
    """Whether a score makes a candidate."""
    suppresses: Callable[[Expr], Expr]
    """Whether an overlap is too great."""
    limit: Expr
    """How many may be kept in each group, of any integer type."""

    def kept(self, writer: NodeWriter, label: str = "") -> Tensor:
        """Row-major places in the scores: group by group, the best first, and of equal ones the earlier."""
        groups, boxes = self.scores.shape
        flat, limit = reshape(self.scores, [self.scores.count]), self._limit
        most_kept = least_of(boxes, int(max(min(writer.span(limit)[1], INDEX.highest), 0)))
        if bounds_of(groups * most_kept)[1] == 0:
            return filled([0], 0, INDEX)
        flags = te.compute(flat.shape, lambda k: self.passes(flat[k]), "passes")
        found = _candidates(writer, flags)
        order = sorted_order(
            writer,
            found.count,
            lambda k: [*group_key(found[k] // boxes, groups), *keys_of(at(flat, found[k]), descending=True)],
        )
        ranked = writer.emit(taken(found, order), "ranked")
        lengths = writer.emit(self._tally(ranked, lambda _: te.const(1, INDEX)), "lengths")
        if _TRIED_PER_KEPT * writer.span(limit)[0] + _LEAST_TRIED < bounds_of(boxes)[1] // 2:
            tried = te.minimum(limit, INDEX.highest // (2 * _TRIED_PER_KEPT)) * _TRIED_PER_KEPT + _LEAST_TRIED
            best = te.compute([groups], lambda g: te.minimum(lengths[g], tried))
            first = self._among(writer, "best", ranked, lengths, best)
            counts = self._tally(ranked, lambda k: first[k].astype(INDEX))
            rest = te.compute(
                [groups], lambda g: te.select((counts[g] < limit) & (best[g] < lengths[g]), lengths[g], 0)
            )
            second = self._among(writer, "rest", ranked, lengths, rest)
            stays = te.compute(ranked.shape, lambda k: first[k] | second[k])
        else:
            stays = self._among(writer, "all", ranked, lengths, lengths)
        return taken(
            ranked,
            true_places(
                writer, stays, label, most=least_of(groups * most_kept, room_for(found.count)), typical=_USUAL_KEPT
            ),
        )

    @property
    def _limit(self) -> Expr:
        return te.clip(self.limit.astype(DType.INT64), 0, INDEX.highest).astype(INDEX)

    def _group(self, place: Expr) -> Expr:
        groups, boxes = self.scores.shape
        return te.const(0, INDEX) if groups == 1 else within(place // boxes, groups)

    def _tally(self, ranked: Tensor, count: Callable[[Expr], Expr]) -> Tensor:
        zeros = filled(self.scores.shape[:1], 0, INDEX)
        return te.scatter(zeros, ranked.shape, lambda k: ([self._group(ranked[k])], count(k)), add)

    def _among(self, writer: NodeWriter, label: str, ranked: Tensor, lengths: Tensor, tried: Tensor) -> Tensor:
        """Whether each candidate is kept, if only as many of each group's best as `tried` says take part."""
        (groups, boxes), tried = self.scores.shape, writer.emit(tried, "tried")
        starts, own_starts = (writer.emit(sums_before(x), "starts") for x in (lengths, tried))
        g = te.axis(groups)
        longest = writer.emit(te.compute((), lambda: te.max(te.maximum(tried[g] - 1, 0), g), "longest"))
        count = writer.inner_size(label, own_starts[groups], ranked.count, usual(ranked.count))
        window = writer.inner_size(
            f"{label} rivals", te.maximum(longest[()], 0), least_of(boxes, ranked.count), usual(ranked.count) // 2
        )

        def position(k: Expr) -> Expr:
            """Among those that take part, or past their end."""
            group = self._group(ranked[k])
            rank = k - starts[group]
            return within(te.select(rank < tried[group], own_starts[group] + rank, count), count + 1)

        places = te.scatter(filled([count + 1], 0, INDEX), ranked.shape, lambda k: ([position(k)], ranked[k]))

        def side(d: Expr, k: Expr) -> Expr:
            box = self.box(self._group(places[k]), within(places[k] % boxes, boxes))
            return te.pick(d, [*box, box.area])

        sides = te.compute((_SIDES, count), side, "sides")
        members = te.compute([count], lambda k: self._group(places[k]), "groups")
        made = writer.builder.add(writer.name, writer.op_type, {f"{writer.name}/{x.name}": x for x in (sides, members)})
        sides, members = map(writer.builder.read, made)
        kept = writer.emit(self._scanned(sides, members, window), "kept")

        def stays(k: Expr) -> Expr:
            return kept[position(k)].not_equal(0)

        return writer.emit(te.compute(ranked.shape, stays, "stays"))

    def _scanned(self, sides: Tensor, groups: Tensor, window: int) -> Tensor:
        """1 for each box that is kept, and then a 0. No group begins more than `window` boxes before a member."""
        (count,) = groups.shape

        def corners(k: Operand) -> list[Expr]:
            return [sides[d, k] for d in range(sides.shape[0])]

        def row(step: Axis, earlier: Tensor) -> list[Tensor]:
            def beaten() -> Reduce:
                r = te.axis(window)
                rival = step - window + r
                meets = groups[rival].equal(groups[step]) & self.suppresses(overlap(corners(rival), corners(step)))
                return te.max(te.select(rival >= 0, earlier[rival] & meets.astype(INDEX), 0), r)

            rivals = te.compute((), beaten, "beaten")
            so_far = te.select(
                step > 0, te.select(groups[step - 1].equal(groups[step]), earlier.load([step - 1], 1), 0), 0
            )
            stays = te.compute((), lambda: ((rivals[()] < 1) & (so_far < self._limit)).astype(INDEX), "stays")
            return [stays, te.compute((), lambda: so_far + stays[()], "count")]

        rows = te.recurrence([count], [INDEX, INDEX], row)
        return te.compute([count + 1], lambda k: te.select(k < count, rows[k], 0), "kept")


def softly_kept(writer: NodeWriter, rule: Suppression, limit: int, sigma: Expr) -> tuple[Tensor, Tensor]:
    """Of one group: the boxes that are kept, and their last scores. Each lowers those of the boxes that it overlaps."""
    flat = reshape(rule.scores, [rule.scores.count])
    flags = te.compute(flat.shape, lambda k: rule.passes(flat[k]), "passes")
    found = _candidates(writer, flags)
    count, steps = found.count, least_of(limit, found.count)

    def side(d: Expr, k: Expr) -> Expr:
        box = rule.box(te.const(0, INDEX), within(found[k], flat.count))
        return te.pick(d, [*box, box.area])

    sides = writer.emit(te.compute((_SIDES, count), side, "sides"))

    def leader(score: Callable[[Expr], Expr]) -> Reduce:
        r = te.axis(count)
        return extreme(score(r), r, [r])

    def advance(step: Axis, states: Sequence[Tensor]) -> list[Tensor]:
        """A row holds the scores from which its step picks, with minus infinity for the boxes that are out."""
        (scores,), best = states, te.compute((), lambda: leader(lambda r: states[0][r]), "best")

        def lowered(k: Expr) -> Expr:
            picked = within(best.load((), 1), count)
            share = overlap(*([sides[d, j] for d in range(_SIDES)] for j in (picked, k)))
            score = scores[k] * te.select(sigma > 0, te.exp(-0.5 / sigma * share * share), 1)
            stays = k.not_equal(picked) & ~rule.suppresses(share) & rule.passes(score)
            return te.select(step < 1, scores[k], te.select(stays, score, -math.inf))

        return [te.compute([count], lowered, "lowered")]

    rows = te.scan(steps, [writer.emit(taken(flat, found), "scores")], advance)
    picks = te.compute([steps], lambda t: leader(lambda r: rows[t, r]), "picks")
    fields = {f"{writer.name}/pick{n}": te.compute([steps], lambda t, n=n: picks.load([t], n)) for n in range(2)}
    scores, places = map(writer.builder.read, writer.builder.add(writer.name, writer.op_type, fields))
    real = true_places(writer, te.compute([steps], lambda t: scores[t] > -math.inf), "kept")
    return writer.emit(taken(found, taken(places, real)), "kept"), taken(scores, real)
