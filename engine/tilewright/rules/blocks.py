"""Cache blocks: how many register tiles make one block of a group's outer band, and in which order they run."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tilewright.rules.groups import Group
from tilewright.targets import rounded_up

_TASKS_A_THREAD = 4
"""Enough for a thread that is held up to leave its work to the others."""
_USUAL_HEIGHT = 6
_ROWS_KEPT = 3


class Setting(NamedTuple):
    """Where a group is computed, and what is asked of its outer band."""

    extents: Mapping[str, int]
    """Of the head's axes, at its site."""
    threads: int
    guests: str
    """How the groups that attach here share the work: by "rows", by "columns", or "" if there are none.

    "scores" is by columns too, but every row needs all that the guests compute for a column.
    """
    guest_bytes: int
    """What the guests store, for the whole of this group."""
    whole_axes: frozenset[str] = frozenset()
    """The head's axes that vary, and along which every block would need the same work of a guest."""
    folds: bool = False
    """Whether the kernel folds the columns of a product, as attention does, so that its rows may lie in the lanes."""
    slides: bool = False
    """Whether its rows run a few at a time, in order, so that the guests keep those that the next windows need."""


class Grid(NamedTuple):
    """A group's register tiles: `batches` of `down` by `across`, each `vectors` wide."""

    batches: int
    down: int
    across: int
    vectors: int


class Block(NamedTuple):
    down: int
    across: int
    rows_first: bool
    """Whether blocks of rows are outermost."""
    panel_held: bool
    """Whether a block runs down one panel of columns before it starts the next."""


def favourite_block(group: Group, setting: Setting, grid: Grid, column: str, cache: int) -> Block:
    batches, downs, acrosses, vectors = grid
    share = math.prod(setting.extents.values()) / max(group.head.size, 1) / batches
    streamed = share * sum(x.tensor.bytes for x in group.operands if not group.depends(x, column))
    held = sum(x.tensor.bytes for x in group.operands if group.depends(x, column)) / batches
    guests = share * setting.guest_bytes
    wanted = 1 if setting.threads == 1 else -(-_TASKS_A_THREAD * setting.threads // batches)
    product = group.shares_rows(column)
    if setting.slides:  # A block holds only a few rows at a time, and each but the first repeats some.
        caches = guests * min(_ROWS_KEPT / downs, 1) / acrosses / (cache / 2)
        across = (
            acrosses if setting.guests == "rows" else _columns_for_guests(acrosses, vectors, setting.threads, caches)
        )
        blocks = setting.threads // math.gcd(batches * -(-acrosses // across), setting.threads)
        return Block(-(-downs // blocks), across, True, False)
    if setting.guests == "scores":
        return Block(downs, 1, True, True)
    if setting.guests == "columns":
        across = _columns_for_guests(acrosses, vectors, setting.threads, guests / acrosses / (cache / 2))
        blocks = math.ceil(guests * across / acrosses / (cache / 2))
        if -(-acrosses // across) * batches * blocks % setting.threads and downs >= 8 * blocks:
            blocks = rounded_up(blocks, setting.threads)
        return Block(-(-downs // max(blocks, 1)), across, True, True)
    if not setting.guests and group.transposes(column):
        return Block(-(-downs // math.ceil(wanted / acrosses)), 1, True, True)
    if setting.guests == "rows" or not product or held <= min(streamed, cache / 2):
        blocks = math.ceil((guests + streamed) / (cache / 2))
        if wanted > 1:
            blocks = rounded_up(max(blocks, wanted // 2), setting.threads)
        spare = -(-wanted // downs) if not setting.guests else 1
        return Block(_evenly(downs, blocks, setting.threads), -(-acrosses // spare), True, product and held > cache / 2)
    blocks = math.ceil(streamed / (cache * 0.6))
    if wanted > 1 and acrosses * blocks % setting.threads and acrosses * blocks < 4 * wanted:
        blocks = rounded_up(blocks, setting.threads)
    return Block(-(-downs // max(blocks, 1)), 1 if wanted > 1 else acrosses, True, True)


def in_whole_vectors(down: int, downs: int, height: int, lanes: int) -> list[int]:
    """Blocks of tiles whose rows fill both vectors and a product's usual tiles: the least, then one near `down`."""
    unit = math.lcm(height if height > 1 else _USUAL_HEIGHT, lanes) // height
    return [min(count * unit, downs) for count in (1, max(round(down / unit), 1), 2, 4)]


def _evenly(count: int, blocks: int, threads: int) -> int:
    """A size that cuts `count` into about that many blocks, and gives the busiest thread the least."""
    most = -(-count // max(blocks, 1))

    def busiest(size: int) -> int:
        return min(-(-count // size // threads) * size, count)

    return min(range(most, most // 2, -1), key=busiest)


def _columns_for_guests(acrosses: int, vectors: int, threads: int, caches: float) -> int:
    """A guest's product wants a few vectors of columns, unless one tile of them already fills `caches` caches."""

    def cost(across: int) -> float:
        blocks = -(-acrosses // across)
        uneven = rounded_up(blocks, threads) * across / acrosses
        return (1 + 0.25 / (across * vectors)) * (1 + 0.03 * max(across * caches - 1, 0)) * math.sqrt(uneven)

    return min(range(1, min(max(4 // vectors, 1), acrosses) + 1), key=cost)
