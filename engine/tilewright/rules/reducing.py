"""The reducing loops of a group: around its register tile, in a dot-product instruction, or across a vector's lanes."""

import math
from collections.abc import Mapping, Sequence

from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.rules.draft import Draft
from tilewright.rules.groups import Group, Operand
from tilewright.rules.inlining import MOST_COLOURS
from tilewright.schedule import Site
from tilewright.schedule.steps import Tensorize
from tilewright.targets import Target, rounded_up
from tilewright.tensor import Axis, is_heavy
from tilewright.tensor.dag import taps_of

_LONG = 64
_SHORT_RUN = 8
"""Groups this narrow share a vector, so their data takes a shuffle, which neighbouring taps can share."""
_PARTIAL = 1.0
"""The cycles for shuffling the operands and sums of a last vector that is not full."""


def reduce_around(
    draft: Draft, group: Group, tile: list[str], row: str, column: str, intrinsic: Intrinsic | None
) -> None:
    """`tile` holds the working stage's innermost loops, which come from the head's `row` and `column`."""
    work, tap = group.work.name, group.tap_along(row)
    loops, extents = _in_memory_order(draft, group)
    if intrinsic is None and tap is not None and tap.name in loops and 1 < group.run_of(column) <= _SHORT_RUN:
        loops.sort(key=lambda name: name == tap.name)
    block: list[str] = []  # the instruction's own loops
    if intrinsic is not None:
        whole, shape = loops[-1], intrinsic.pattern.shape
        for place in range(-len(shape), 0):
            tile[place], inner = draft.split(work, tile[place], shape[place])
            block.append(inner)
        loops[-1], *summed = draft.split(work, whole, *(axis.extent for axis in intrinsic.pattern.reduce_axes))
        block += summed
        extents[loops[-1]] = -(-extents[whole] // intrinsic.depth)
    elif tap is not None and loops[-1:] == [tap.name] and group.shares_rows(column):
        # Taps along the row cannot be unrolled, as said below, but an image's colours can.
        few = [x for x in loops if 1 < extents[x] <= MOST_COLOURS and x not in (y.name for y in taps_of(group.work))]
        if few and draft.choose.flag((group.head.name, "channels_last"), True):
            loops.sort(key=lambda name: name == few[0])
    slides = tap is not None and loops[-1:] == [tap.name]
    # Unrolled taps read the same elements for neighbouring rows, and LLVM keeps each one until its last use.
    # A product has no register to spare for that. A window on its own has, if it finishes one row before the next.
    # Nor has a product one for the branch that ends unrolled steps along a size that varies.
    varies = any(axis.size is not None and loops[-1:] == [axis.name] for axis in group.work.reduce_axes)
    rolled = (slides or varies) and group.shares_rows(column)
    if draft.target.backend.loads_first:  # The registers hold the loads of one step, or of one row of a window.
        rolled = group.shares_rows(column) or not slides
    unrolled = _unrolled_steps(draft, group, loops, extents, rolled=rolled)
    if tap is not None and unrolled[-1:] == [tap.name] and len(tile) > 1:
        tile.insert(len(tile) - bool(column), unrolled.pop())
    draft.reorder(work, [*loops, *unrolled, *tile, *block])
    draft.unroll(work, [*unrolled, *tile], vectorize_last=bool(column) and not block)
    if intrinsic is not None:
        draft.apply(Tensorize(work, block[0], intrinsic.name))


def _strides(group: Group) -> dict[str, float]:
    """The shortest step that each reducing axis takes through the data."""
    data = [x for x in group.operands if not x.tensor.constant] or group.operands
    names = [axis.name for axis in group.work.reduce_axes]
    return {name: min((x.strides[name] for x in data if name in x.strides), default=0) for name in names}


def _depth(axis: Axis) -> int:
    """One that varies is long, so that it is never written out whole."""
    return axis.extent if axis.size is None else rounded_up(axis.extent, _LONG)


def _in_memory_order(draft: Draft, group: Group) -> tuple[list[str], dict[str, int]]:
    """The reducing loops and their extents, with the loop that takes the shortest steps through the data last."""
    extents, strides = {axis.name: _depth(axis) for axis in group.work.reduce_axes}, _strides(group)
    loops = []
    for name in list(extents):
        divisor = max((x.divisors.get(name, 1) for x in group.operands), default=1)
        if 1 < divisor < extents[name]:
            outer, inner = draft.split(group.work.name, name, divisor)
            extents |= {outer: -(-extents[name] // divisor), inner: divisor}
            strides |= {outer: math.inf, inner: strides[name]}
            loops += [outer, inner]
        else:
            loops.append(name)
    return sorted(loops, key=lambda name: (extents[name] > 1, -strides[name])), extents


def _unrolled_steps(
    draft: Draft, group: Group, loops: list[str], extents: Mapping[str, int], *, rolled: bool
) -> list[str]:
    """Moves the innermost reducing loops out of `loops`, as far as they are to be unrolled."""
    depth = math.prod(extents[name] for name in loops)
    if depth <= 1:
        return []
    last = extents[loops[-1]]
    favourite = 1 if rolled else depth if depth <= 9 else last if last <= 7 else 4
    favourites = [min(favourite, last), favourite] if draft.target.backend.loads_first else [favourite]
    room = draft.choose((group.head.name, "unroll"), [n for n in (*favourites, min(last, 8), 1, 2, 4) if n <= depth])
    unrolled: list[str] = []
    while loops and 0 < extents[loops[-1]] <= room:
        room //= extents[loops[-1]]
        unrolled.insert(0, loops.pop())
    if loops and room > 1 and not unrolled:
        factor = max(n for n in range(1, room + 1) if n in (1, 2, 4, 8) or extents[loops[-1]] % n == 0)
        loops[-1], inner = draft.split(group.work.name, loops[-1], factor)
        unrolled.append(inner)
    return unrolled


def factor_lanes(draft: Draft, group: Group, axis: str, lanes: int) -> str:
    """Gives each lane a partial result of its own, in a new stage, whose name it returns."""
    work, extent = group.work, next(_depth(x) for x in group.work.reduce_axes if x.name == axis)
    counts = (1, 2) if is_heavy(work) else (4, 2, 1) if extent >= 16 * lanes else (2, 1, 4)
    count = draft.choose((group.head.name, "partials"), [n for n in counts if n == 1 or n * lanes <= extent])
    return draft.rfactor(work.name, draft.split(work.name, axis, count * lanes)[1])


def reduce_across(
    draft: Draft, group: Group, partial: str, site: Site | None, rows: Sequence[str], filters: Sequence[str]
) -> None:
    """Both halves of a factored reduction, for each tile of the head."""
    work, tensor = group.work, draft.state[partial].tensor
    draft.attach([work.name, partial], site)
    tile = [*([draft.fused(partial, rows)] if rows else []), *filters] if site is not None else []
    tile.append(tensor.axes[-1].name)
    strides = dict(zip((axis.name for axis in tensor.reduce_axes), _strides(group).values(), strict=True))
    draft.write_out(partial, sorted(strides, key=lambda name: -strides[name]), tile, vectorize_last=True)
    if len(rows) > 1 and work is not group.head:
        draft.fused(work.name, rows)
    lanes = [axis.name for axis in draft.state[work.name].tensor.reduce_axes]
    draft.write_out(work.name, [], lanes, vectorize_last=True)


def dot_instructions(group: Group, row: Sequence[str], column: str, size: tuple[int, int], target: Target) -> list[str]:
    """Those that can load each lane's share of the sum in one piece, the fastest for so many rows and columns first.

    `row` holds the axes of the head that the tile's rows run over. The first may be "", for none, and is never AMX's.
    """
    rows, columns = max(size[0], 1), size[1]
    sides = [[group.names.get(axis, "") for axis in axes] for axes in (row, [column]) if axes]

    def suits(x: Intrinsic) -> bool:
        fits = 0 < x.pattern.rank <= len(sides) and x.matches(group.work, sides[-x.pattern.rank :])
        return fits and _loads_words(group, column, x.depth)

    def cycles(x: Intrinsic) -> float:
        across = x.cycles_on(target) * -(-columns // x.columns) + _PARTIAL * bool(columns % x.columns)
        return across / x.depth * (-(-rows // x.rows) / rows)

    usual = [x.name for x in sorted(filter(suits, intrinsics_of(target) if column else ()), key=cycles)]
    tiled = [x for x in intrinsics_of(target, in_tiles=True) if rows >= x.rows and columns >= x.columns and suits(x)]
    return [*(usual or [""]), *(x.name for x in tiled)]


def _loads_words(group: Group, column: str, depth: int) -> bool:
    def is_whole(operand: Operand, axis: str) -> bool:
        stride = operand.strides.get(axis, 0)
        return operand.tensor.constant or stride == 0 or (stride == 1 and not group.depends(operand, column))

    axes = [axis.name for axis in group.work.reduce_axes if axis.extent % depth == 0]
    return any(all(is_whole(operand, axis) for operand in group.operands) for axis in axes)
