"""Operators that only move elements. Each returns its input where it would change nothing."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from tilewright.errors import UserError
from tilewright.graph.formulas import simplest
from tilewright.graph.limits import MAX_ELEMENTS
from tilewright.graph.operators import indexing
from tilewright.tensor import (
    DType,
    Expr,
    Operand,
    Shape,
    Tensor,
    as_expr,
    bounds_of,
    greatest_of,
    least_of,
    require_at_least,
    require_equal,
    require_same,
    te,
    whole,
)

_MOST_JOINED = 12
"""Each element of a join tests for every part, so more parts than this are joined in groups."""


def filled(shape: Sequence[int], value: Operand, dtype: DType) -> Tensor:
    return te.compute(shape, lambda *_: as_expr(value, dtype), "fill")


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One extent may be -1."""
    rest = prod(extent for extent in shape if extent != -1)
    target = tuple(x.count // (1 if rest == 0 else rest) if extent == -1 else whole(extent) for extent in shape)
    is_shape = list(shape).count(-1) <= 1 and all(require_at_least(extent, 0) for extent in target)
    if not is_shape or not require_equal(prod(target), x.count):
        raise UserError(f"cannot reshape {list(x.shape)} to {list(shape)}; check the input shapes")
    if target == x.shape:
        return x
    if x.size == 0:
        return filled(target, 0, x.dtype)

    def value(*i: Expr) -> Expr:
        indices: list[Operand] = []
        for old, new in _runs(x.shape, target):
            indices += indexing.unflatten(indexing.flatten(i[new], target[new]), x.shape[old])
        return x[indices + [0] * (x.rank - len(indices))]

    return te.compute(target, value, "reshape")


def agreeing(x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """`x` with its extents in the form of these, which they must equal in each call. None if they never do."""
    if not require_same(x.shape, shape):
        return None
    return x if x.shape == tuple(shape) else te.compute(shape, lambda *i: x[i], "copy")


def _runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold the same elements in both shapes."""
    ends = [{prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (old, new)]
    cuts = [(0, 0)] + [(end, ends[1][size]) for size, end in ends[0].items() if size in ends[1] and size != 1]
    if prod(old) != prod(new):  # They are equal in each call, but not in form.
        cuts.append((len(old), len(new)))
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in pairwise(cuts)]


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [indexing.dimension(axis, x.rank) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise UserError(f"{order} is not a permutation of {x.rank} dimensions")
    if order == sorted(order):
        return x
    shape = [x.shape[d] for d in order]
    return te.compute(shape, lambda *i: x[[i[order.index(d)] for d in range(x.rank)]], "transpose")


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    full = indexing.broadcast_shape(x.shape, shape)
    return x if full == x.shape else te.compute(full, lambda *i: indexing.broadcast_load(x, i, full), "expand")


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]

    def value(*i: Expr) -> Expr:
        return x[
            [j % (1 if n == 0 else n) if count != 1 else j for j, n, count in zip(i, x.shape, repeats, strict=True)]
        ]

    return te.compute(shape, value, "tile")


class Run(NamedTuple):
    """Evenly spaced indices, as a `range` is, whose start and number may vary."""

    length: int
    first: int = 0
    step: int = 1

    @staticmethod
    def of(indices: "range | Run") -> "Run":
        if isinstance(indices, range):
            indices = Run(len(indices), indices.start, indices.step)
        return Run(0) if indices.length == 0 else indices._replace(step=1) if indices.length == 1 else indices

    @staticmethod
    def sliced(extent: int, start: int, end: int, step: int, *, lenient: bool = True) -> "Run":
        """As Python slices, except that a `lenient` start before the first element is the first, backwards too."""
        if step == 0:
            raise UserError("a slice cannot have a step of 0")

        def clamped(place: int, least: int, most: int) -> int:
            place = max(min(place, MAX_ELEMENTS), -MAX_ELEMENTS - 1) if isinstance(place, int) else place
            return least_of(greatest_of(place + extent * least_of(greatest_of(-place, 0), 1), least), most)

        last = extent - (step < 0)
        first, stop = clamped(start, -(step < 0 and not lenient), last), clamped(end, -(step < 0), last)
        return Run(simplest(greatest_of(-((first - stop) // step), 0)), first, step)


def take(x: Tensor, ranges: Sequence[range | Run]) -> Tensor:
    """The elements at a run of indices in each dimension."""
    runs = list(map(Run.of, ranges))
    if runs == list(map(Run, x.shape)):
        return x
    for (length, first, step), extent in zip(runs, x.shape, strict=True):
        ends, is_taken = (first, first + (length - 1) * step), least_of(length, 1)
        if not all(require_at_least(is_taken * room, 0) for end in ends for room in (end, extent - 1 - end)):
            raise UserError(f"a slice lies outside the shape {list(x.shape)}")
    return _taken(x, runs)


def sliced(x: Tensor, slices: Mapping[int, Run]) -> Tensor:
    """With runs for some dimensions, which `Run.sliced` has kept inside them."""
    runs = [Run.of(slices.get(d, Run(n))) for d, n in enumerate(x.shape)]
    return x if runs == list(map(Run, x.shape)) else _taken(x, runs)


def _taken(x: Tensor, runs: Sequence[Run]) -> Tensor:
    def value(*i: Expr) -> Expr:
        return x[[indexing.affine([(j, run.step)], run.first) for j, run in zip(i, runs, strict=True)]]

    return te.compute([run.length for run in runs], value, "slice")


def take_along(x: Tensor, axis: int, indices: range | Run) -> Tensor:
    return take(x, indexing.put([*map(Run, x.shape)], indexing.dimension(axis, x.rank), indices))


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    extent = x.shape[indexing.dimension(axis, x.rank)]
    if not require_equal(sum(sizes), extent) or not all(require_at_least(size, 0) for size in sizes):
        raise UserError(f"parts of {list(sizes)} do not make up dimension {axis} of {list(x.shape)}")
    return [take_along(x, axis, Run(size, end - size)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.size] if any(part.size for part in parts) else parts
    axis = indexing.dimension(axis, parts[0].rank)
    rest = indexing.put(parts[0].shape, axis)
    alike = len({(part.rank, part.dtype) for part in parts}) == 1
    if not alike or not all(require_same(indexing.put(part.shape, axis), rest) for part in parts):
        raise UserError(f"cannot join {', '.join(f'{p.dtype}{list(p.shape)}' for p in parts)} along axis {axis}")
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_JOINED:
        each = -(-len(parts) // _MOST_JOINED) if len(parts) > _MOST_JOINED**2 else _MOST_JOINED
        return concatenate([concatenate(parts[k : k + each], axis) for k in range(0, len(parts), each)], axis)
    starts = [0, *accumulate(part.shape[axis] for part in parts)]

    def among(first: int, end: int, i: Sequence[Expr]) -> Expr:
        if end - first == 1:
            return parts[first][indexing.put(i, axis, indexing.shifted(i[axis], -starts[first]))]
        middle = (first + end) // 2
        return te.select(i[axis] < starts[middle], among(first, middle, i), among(middle, end, i))

    return te.compute(indexing.put(parts[0].shape, axis, starts[-1]), lambda *i: among(0, len(parts), i), "concat")


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = indexing.dimension(axis, parts[0].rank + 1)
    return concatenate([reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], fill: Operand = 0) -> Tensor:
    """Negative amounts crop."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    shape = [simplest(b + n + a) for b, n, a in zip(before, x.shape, after, strict=True)]
    if x.size == 0:
        return filled(shape, fill, x.dtype)

    def value(*i: Expr) -> Expr:
        tests = []
        for j, b, n, a in zip(i, before, x.shape, after, strict=True):
            tests += [j >= b] * _adds(b) + [j < b + n] * _adds(a)
        return te.select(te.all_of(tests), x[[indexing.shifted(j, -b) for j, b in zip(i, before, strict=True)]], fill)

    return te.compute(shape, value, "pad")


def _adds(amount: int) -> bool:
    return bounds_of(amount)[1] > 0


def spread(x: Tensor, steps: Sequence[int], fill: Operand = 0) -> Tensor:
    """The elements this many places apart in each dimension."""
    if len(steps) != x.rank or min(steps, default=1) < 1:
        raise UserError(f"the shape {list(x.shape)} cannot be spread by {list(steps)}")
    if max(steps, default=1) == 1 or x.size == 0:
        return x

    def value(*i: Expr) -> Expr:
        pairs = list(zip(i, steps, strict=True))
        own = te.all_of((j % step).equal(0) for j, step in pairs if step > 1)
        return te.select(own, x[[j // step if step > 1 else j for j, step in pairs]], fill)

    shape = [greatest_of((extent - 1) * step + 1, 0) for extent, step in zip(x.shape, steps, strict=True)]
    return te.compute(shape, value, "spread")


def pad_from_data(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str) -> Tensor:
    """Padding by one of NumPy's modes: edge, wrap, reflect or symmetric."""
    amounts = list(zip(before, x.shape, after, strict=True))
    shape = [simplest(sum(amount)) for amount in amounts]
    if not all(indexing.can_supply(n, prod(shape)) for b, n, a in amounts if _adds(b) or _adds(a)):
        raise UserError(f"an empty dimension has no data for '{mode}' padding")

    def value(*i: Expr) -> Expr:
        places = zip((indexing.shifted(j, -b) for j, b in zip(i, before, strict=True)), amounts, strict=True)
        return x[[folded_index(j, n, mode) if _adds(b) or _adds(a) else j for j, (b, n, a) in places]]

    return te.compute(shape, value, "pad")


def folded_index(index: Expr, extent: int, mode: str) -> Expr:
    """Any index, brought into `range(extent)` by a padding mode."""
    if mode == "edge" or extent == 1:
        return te.clip(index, 0, extent - 1)
    match mode:
        case "wrap":
            return index % extent
        case "reflect":
            turn = index % (2 * extent - 2)
            return te.minimum(turn, 2 * extent - 2 - turn)
        case "symmetric":
            turn = index % (2 * extent)
            return te.minimum(turn, 2 * extent - 1 - turn)
    raise UserError(f"'{mode}' is not a padding mode")
