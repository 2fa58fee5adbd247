"""Multi-level tiling of one group on a CPU.

outer band:   batch axes, row blocks, column blocks      in parallel; other groups attach here
middle:       the register tiles of one block            sized for the cache
reduction:    in the order of the data in memory
tile:         unrolled rows, vectorized columns          sized for the registers
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.schedule.intrinsics import INTRINSICS, Intrinsic
from tilewright.schedule.loops import Annotation
from tilewright.schedule.stage import Site
from tilewright.schedule.state import State, Step
from tilewright.schedule.steps import (
    Annotate,
    ComputeAt,
    Fuse,
    Reorder,
    Rfactor,
    Split,
    StorageAlign,
    Tensorize,
)
from tilewright.search.sketches.choices import Chooser, tile_sizes
from tilewright.search.sketches.dot_products import dot_instructions, spare_registers
from tilewright.search.sketches.groups import Group
from tilewright.search.sketches.registers import register_tiles
from tilewright.targets.target import Target
from tilewright.tensor.dag import is_heavy
from tilewright.tensor.expr import Reduce, Scan


@dataclass(frozen=True)
class Setting:
    """Where a group is computed, and what is asked of its outer band."""

    extents: Mapping[str, int]
    """Of the head's axes, at its site."""
    threads: int
    guests: str
    """How the groups that attach here share the work: by "rows", by "columns", or "" if there are none."""
    guest_bytes: int
    """What the guests store, for the whole of this group."""


class Tiling:
    def __init__(self, state: State, group: Group, setting: Setting, target: Target, choose: Chooser) -> None:
        self.state, self.group, self.setting, self.target, self.choose = state, group, setting, target, choose
        self.name, self.lanes = group.head.name, target.lanes(4)
        self.extents = dict(setting.extents)
        self.reduces, self.heavy = isinstance(group.work.body, Reduce), is_heavy(group.work)
        self.cache = target.caches[min(1, len(target.caches) - 1)].bytes if target.caches else 1 << 30
        self.intrinsic: Intrinsic | None = None
        self.site: Site | None = None
        """The innermost loop of the outer band."""

    def run(self) -> State:
        group = self.group
        vector = self.choose(f"{self.name}.vector", group.vectors or [""])
        across = vector if vector and vector not in group.order else ""
        partial = self._factor(across) if across else ""
        axes = [axis for axis in group.order if not (isinstance(group.head.body, Scan) and axis == "step")]
        unrolled = self._split_off_unrolled(axes)
        column = "" if across else vector
        if group.is_flat and column and not self.setting.guests and self.state[self.name].site is None:
            column = self._fused(self.name, axes)
            axes = [column]
        batch, rows = self._batch_and_rows([axis for axis in axes if axis != column], column)
        flat = len(rows) > 1 and self.choose.flag(f"{self.name}.flat", self._favours_flat(rows))
        row = self._fused(self.name, rows) if flat else rows[-1] if rows else ""
        height, width = self._register_tile(row, column, across)
        above = rows[-2] if len(rows) > 1 and not flat else ""
        batch += [] if flat else rows[:-2]
        outer, middle, tile = self._blocks(batch, (above, row, column), height, width)
        self._arrange(
            outer, middle, [*tile[:-1], *unrolled, *tile[-1:]] if column else [*tile, *unrolled], bool(column)
        )
        inside = Site(self.name, middle[-1]) if middle else self.site
        tiled = [group.names.get(axis, axis) for axis in (rows if flat else rows[-1:])]
        if partial:
            self._reduce_across(partial, inside, tiled)
        elif group.work is not group.head:
            self._fuse_work(inside, tiled, column)
        elif self.reduces:
            self._reduce(tile, bool(column))
        for name, along in group.transforms.items():
            self._unroll_transform(name, along, inside)
        self._pad_rows(column)
        return self.state

    def _apply(self, *steps: Step) -> None:
        self.state = self.state.apply(*steps)

    def _split(self, stage: str, loop: str, *factors: int) -> list[str]:
        self._apply(Split(stage, loop, factors))
        return [f"{loop}.{level}" for level in range(len(factors) + 1)]

    def _reorder(self, stage: str, loops: Sequence[str]) -> None:
        """These loops innermost, in this order."""
        names = [loop.name for loop in self.state[stage].loops]
        order = (*(name for name in names if name not in loops), *loops)
        if list(order) != names:
            self._apply(Reorder(stage, order))

    def _fused(self, stage: str, loops: Sequence[str]) -> str:
        if len(loops) == 1:
            return loops[0]
        names = [loop.name for loop in self.state[stage].loops]
        first = names.index(loops[0])
        if names[first : first + len(loops)] != list(loops):
            self._reorder(stage, loops)
        self._apply(step := Fuse(stage, tuple(loops)))
        if stage == self.name:
            self.extents[step.fused] = math.prod(self.extents.get(loop, 1) for loop in loops)
        return step.fused

    def _split_off_unrolled(self, axes: list[str]) -> list[str]:
        unrolled = []
        for place, axis in reversed(list(enumerate(axes))):
            count = self.group.unrolled.get(axis)
            if count is not None and count >= self.group.head.shape[[a.name for a in self.group.head.axes].index(axis)]:
                unrolled.append(axes.pop(place))
            elif count is not None:
                axes[place], inner = self._split(self.name, axis, count)
                self.extents[axes[place]] = -(-self.extents[axis] // count)
                unrolled.append(inner)
        return unrolled[::-1]

    def _batch_and_rows(self, axes: Sequence[str], column: str) -> tuple[list[str], list[str]]:
        """Rows share what the columns load, so a tile of them reuses it."""
        group = self.group
        axes = [axis for axis in axes if self.extents[axis] > 1]
        loaded = [x for x in group.operands if group.depends(x, column)] if self.heavy else []
        shared = min(loaded, key=lambda x: sum(group.depends(x, axis) for axis in axes), default=None)
        rows = [axis for axis in axes if shared is None or not group.depends(shared, axis)] or list(axes[-1:])
        return [axis for axis in axes if axis not in rows], rows

    def _shares_rows(self, column: str) -> bool:
        """Whether some operand is the same in every column, as the left matrix of a product is."""
        return self.heavy and any(x.strides and not self.group.depends(x, column) for x in self.group.operands)

    def _favours_flat(self, rows: Sequence[str]) -> bool:
        """Fused rows leave one remainder in all, but each has an address of its own unless they lie evenly."""
        if self.group.transforms:
            return True
        if not self.heavy:
            return False
        names = [self.group.names.get(axis, axis) for axis in rows[-2:]]
        width = self.group.work.shape[[axis.name for axis in self.group.work.axes].index(names[1])]
        even = all(x.strides.get(names[0], 0) == x.strides.get(names[1], 0) * width for x in self.group.operands)
        return even and (self.setting.guests != "rows" or self.state[self.name].site is not None)

    def _register_tile(self, row: str, column: str, across: str) -> tuple[int, int]:
        rows, columns = self.extents.get(row, 1), self.extents.get(column, 1)
        if not self.reduces:
            most = max(1, 16 // self.lanes) if self.group.transforms else 4
            widths = [n for n in (most, 1, 2, 4) if n <= -(-columns // self.lanes)] or [-(-columns // self.lanes)]
            return 1, self.choose(f"{self.name}.vectors", widths if self.lanes > 1 else [1, 2, 4])
        if across:
            return self.choose(
                f"{self.name}.rows", [n for n in ((4, 2, 1) if self.heavy else (1, 2, 4)) if n <= rows]
            ), 1
        shares = self._shares_rows(column)
        names = [x.name for x in dot_instructions(self.group, column, columns, self.target)]
        self.intrinsic = INTRINSICS.get(self.choose(f"{self.name}.intrinsic", names or [""]))
        if self.intrinsic is not None:
            self.lanes = self.intrinsic.pattern.size
        grains = [x.divisors.get(self.group.names.get(column, ""), 1) for x in self.group.operands]
        grain = max(self.group.head.storage.block, *grains, 1)
        registers = (self.target.vector_registers or 10) - (spare_registers(self.group) if self.intrinsic else 0)
        registers //= max(sum(dtype.bytes for dtype in self.group.work.dtypes) // 4, 1)
        tiles = register_tiles(
            rows, columns, self.lanes, registers, self.target.fma_units, shared_rows=shares, grain=grain
        )
        height, width = self.choose(f"{self.name}.tile", [f"{h}x{w}" for h, w in tiles]).split("x")
        return int(height), int(width)

    def _blocks(
        self, batch: list[str], axes: tuple[str, str, str], height: int, width: int
    ) -> tuple[list[str], list[str], list[str]]:
        """Splits rows and columns twice, and returns the loops of the outer band, of the middle and of the tile."""
        above, row, column = axes
        span = (
            min(width * self.lanes, max(self.extents.get(column, 1), 1))
            if self.intrinsic is None
            else width * self.lanes
        )
        downs = self.extents[above] if above else -(-self.extents.get(row, 1) // height)
        acrosses = -(-self.extents.get(column, 1) // span)
        down, across, rows_first, panel_held = self._favourite_block(batch, downs, acrosses, column)
        down = self.choose(f"{self.name}.down", tile_sizes(downs, down))
        across = self.choose(f"{self.name}.across", tile_sizes(acrosses, across))
        rows: list[list[str]] = [[], [], []]
        if above:
            (top, within), (left, cell) = self._split(self.name, above, down), self._split(self.name, row, height)
            rows = [[top], [within, left], [cell]]
        elif row:
            rows = [[name] for name in self._split(self.name, row, down, height)]
        columns = [[name] for name in self._split(self.name, column, across, span)] if column else [[], [], []]
        if down < downs and across < acrosses:
            rows_first = self.choose.flag(f"{self.name}.rows_first", rows_first)
        if across > 1 and (down > 1 or above):
            panel_held = self.choose.flag(f"{self.name}.panel_held", panel_held)
        outer = [*batch, *(rows[0] + columns[0] if rows_first else columns[0] + rows[0])]
        return outer, columns[1] + rows[1] if panel_held else rows[1] + columns[1], rows[2] + columns[2]

    def _favourite_block(
        self, batch: Sequence[str], downs: int, acrosses: int, column: str
    ) -> tuple[int, int, bool, bool]:
        """Tiles down and across a block, whether row blocks are outermost, and whether a panel of columns is held."""
        group, setting = self.group, self.setting
        batches = math.prod(self.extents[axis] for axis in batch)
        share = math.prod(self.extents[a.name] for a in group.head.axes) / max(group.head.size, 1) / batches
        streamed = share * sum(x.tensor.bytes for x in group.operands if not group.depends(x, column))
        held = sum(x.tensor.bytes for x in group.operands if group.depends(x, column)) / batches
        wanted = 1 if setting.threads == 1 else -(-4 * setting.threads // batches)
        product = self._shares_rows(column)
        if setting.guests == "columns":
            blocks = math.ceil(setting.guest_bytes / batches / acrosses / (self.cache / 4))
            return -(-downs // max(blocks, 1)), 1, False, True
        if setting.guests == "rows" or not product or held <= min(streamed, self.cache / 2):
            blocks = math.ceil((setting.guest_bytes / batches + streamed) / (self.cache / 2))
            if wanted > 1:
                blocks = -(-max(blocks, wanted // 2) // setting.threads) * setting.threads
            spare = -(-wanted // downs) if not setting.guests else 1
            return max(downs // max(blocks, 1), 1), -(-acrosses // spare), True, product and held > self.cache / 2
        blocks = math.ceil(streamed / (self.cache * 0.6))
        if acrosses * blocks < wanted:
            blocks = -(-wanted // acrosses)
        return -(-downs // max(blocks, 1)), 1 if wanted > 1 else acrosses, True, True

    def _arrange(self, outer: Sequence[str], middle: Sequence[str], tile: list[str], vectorized: bool) -> None:
        reducing = [axis.name for axis in self.state[self.name].tensor.reduce_axes]
        self._reorder(
            self.name, [*outer, *middle, *(tile + reducing if f"{self.name}.rf" in self.state else reducing + tile)]
        )
        if outer and self.setting.threads > 1:
            outer = [self._fused(self.name, outer)]
            self._apply(Annotate(self.name, outer[0], Annotation.PARALLEL))
        self.site = Site(self.name, outer[-1]) if outer else None
        if self.group.work is not self.group.head or not self.reduces:
            self._mark_tile(self.name, tile, vectorized)

    def _mark_tile(self, stage: str, tile: Sequence[str], vectorized: bool) -> None:
        for loop in tile:
            last = vectorized and loop == tile[-1]
            self._apply(Annotate(stage, loop, Annotation.VECTORIZE if last else Annotation.UNROLL))

    def _fuse_work(self, site: Site | None, rows: Sequence[str], column: str) -> None:
        work = self.group.work.name
        if site is not None:
            self._apply(ComputeAt(work, site.stage, site.loop))
        tile = [self._fused(work, rows)] if rows else []
        self._reduce([*tile, *([self.group.names[column]] if column else [])], bool(column))

    def _reduce(self, tile: list[str], vectorized: bool) -> None:
        """Puts the reducing loops around the tile, with the innermost unrolled."""
        work = self.group.work
        data = [x for x in self.group.operands if not x.tensor.constant] or self.group.operands
        extents = {axis.name: axis.extent for axis in work.reduce_axes}
        strides = {name: min((x.strides[name] for x in data if name in x.strides), default=0) for name in extents}
        loops = []
        for name in list(extents):
            divisor = max((x.divisors.get(name, 1) for x in self.group.operands), default=1)
            if 1 < divisor < extents[name]:
                outer, inner = self._split(work.name, name, divisor)
                extents |= {outer: -(-extents[name] // divisor), inner: divisor}
                strides |= {outer: math.inf, inner: strides[name]}
                loops += [outer, inner]
            else:
                loops.append(name)
        loops.sort(key=lambda name: (extents[name] > 1, -strides[name]))
        instruction: list[str] = []
        if self.intrinsic is not None:
            depth = self.intrinsic.pattern.reduce_axes[0].extent
            whole, (tile[-1], lanes) = loops[-1], self._split(work.name, tile[-1], self.lanes)
            loops[-1], inner = self._split(work.name, whole, depth)
            extents[loops[-1]], instruction = -(-extents[whole] // depth), [lanes, inner]
        unrolled = self._unrolled_steps(loops, extents)
        self._reorder(work.name, [*loops, *unrolled, *tile, *instruction])
        self._mark_tile(work.name, [*unrolled, *tile], vectorized and not instruction)
        if self.intrinsic is not None:
            self._apply(Tensorize(work.name, instruction[0], self.intrinsic.name))

    def _unrolled_steps(self, loops: list[str], extents: Mapping[str, int]) -> list[str]:
        """Moves the innermost reducing loops out of `loops`, as far as they are to be unrolled."""
        small = self.target.kind == "mcu"
        depth = math.prod(extents[name] for name in loops)
        if depth <= 1:
            return []
        favourite = depth if depth <= 9 and not small else extents[loops[-1]] if extents[loops[-1]] <= 7 else 4
        room = self.choose(f"{self.name}.unroll", [n for n in (favourite, 1, 2, 4, 8) if n <= depth])
        unrolled: list[str] = []
        while loops and 0 < extents[loops[-1]] <= room:
            room //= extents[loops[-1]]
            unrolled.insert(0, loops.pop())
        if loops and room > 1 and not unrolled:
            factor = max(n for n in range(1, room + 1) if n in (1, 2, 4, 8) or extents[loops[-1]] % n == 0)
            loops[-1], inner = self._split(self.group.work.name, loops[-1], factor)
            unrolled.append(inner)
        return unrolled

    def _factor(self, axis: str) -> str:
        """Gives each lane a partial result of its own, in a new stage, whose name it returns."""
        work = self.group.work
        extent = next(a.extent for a in work.reduce_axes if a.name == axis)
        counts = (1, 2) if self.heavy else (4, 2, 1) if extent >= 16 * self.lanes else (2, 1, 4)
        count = self.choose(f"{self.name}.partials", [n for n in counts if n == 1 or n * self.lanes <= extent])
        self._apply(Rfactor(work.name, self._split(work.name, axis, count * self.lanes)[1]))
        return f"{work.name}.rf"

    def _reduce_across(self, partial: str, site: Site | None, rows: Sequence[str]) -> None:
        """Both halves of a factored reduction, for each tile of the head."""
        work = self.group.work
        if site is not None:
            self._apply(
                *(ComputeAt(name, site.stage, site.loop) for name in (work.name, partial) if name != site.stage)
            )
        lane = self.state[partial].tensor.axes[-1].name
        tile = [self._fused(partial, rows)] if rows and site is not None else []
        self._reorder(partial, [*(axis.name for axis in self.state[partial].tensor.reduce_axes), *tile, lane])
        self._mark_tile(partial, [*tile, lane], vectorized=True)
        if len(rows) > 1 and work is not self.group.head:
            self._fused(work.name, rows)
        self._apply(Annotate(work.name, "r", Annotation.VECTORIZE))

    def _unroll_transform(self, name: str, column: str, site: Site | None) -> None:
        if site is None:
            return
        self._apply(ComputeAt(name, site.stage, site.loop))
        tile = sorted((loop.name for loop in self.state[name].loops), key=lambda loop: loop == column)
        self._reorder(name, tile)
        self._mark_tile(name, tile, vectorized=column in tile)

    def _pad_rows(self, column: str) -> None:
        """Rows of an intermediate that are a large power of two apart would share a few cache sets."""
        head, line = self.group.head, self.target.cache_line // self.group.head.dtype.bytes
        extent = self.extents.get(column, 1)
        rows = [axis.name for axis in head.axes if axis.name != column and self.extents[axis.name] > 1]
        crowded = extent % (4 * line) == 0 and column in self.group.order and bool(self.target.caches)
        if crowded and rows and not self.state.is_output(self.name) and self.choose.flag(f"{self.name}.padded", True):
            self._apply(
                *(
                    StorageAlign(self.name, axis, 2 * line, line)
                    for axis in rows
                    if axis in self.group.unrolled or axis == rows[-1]
                )
            )
