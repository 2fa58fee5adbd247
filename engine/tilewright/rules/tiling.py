"""Multi-level tiling of one group on a CPU.

outer band:   batch axes, row blocks, column blocks      in parallel; other groups attach here
middle:       the register tiles of one block            sized for the cache
reduction:    in the order of the data in memory
tile:         unrolled rows, vectorized columns          sized for the registers
"""

import math
from collections.abc import Sequence

from tilewright.cost.cpu import register_tiles
from tilewright.intrinsics import INTRINSICS, Intrinsic
from tilewright.rules.blocks import Grid, Setting, favourite_block, in_whole_vectors
from tilewright.rules.draft import Chooser, Draft, tile_sizes
from tilewright.rules.groups import Group
from tilewright.rules.reducing import dot_instructions, factor_lanes, reduce_across, reduce_around
from tilewright.schedule import Annotation, Site, State, nest_of
from tilewright.schedule.steps import Pragma, StorageAlign
from tilewright.schedule.steps.rfactor import partials_of
from tilewright.targets import Target, rounded_up
from tilewright.tensor import DType, Reduce, Scan, depth_of, is_heavy, usual

_FEW_FILTERS = 6
_EVERY_TILE = 2**6 * 3 * 5 * 7
_LONG_BLOCK = 32
_MANY_VECTORS = 32
_GUEST_ROWS = 12
_FEWEST_QUERIES = 24
_SQUARE = 4
"""So many rows are transposed in registers."""
_TILES_OF_TILES = ((2, 2), (1, 4), (4, 1), (1, 2), (2, 1), (1, 1))
"""The rows and columns of AMX's accumulators, those with the fewest loads first."""


class Tiling(Draft):
    def __init__(self, state: State, group: Group, setting: Setting, target: Target, choose: Chooser) -> None:
        super().__init__(state, target, choose)
        self.group, self.setting = group, setting
        self.name, self.lanes = group.head.name, target.lanes(4)
        self.extents = dict(setting.extents)
        self.varying = {axis.name for axis in group.head.axes if axis.size is not None}
        """Loops that may be of any length in a call, whatever their extents here."""
        self.reduces, self.heavy = isinstance(group.work.body, Reduce), is_heavy(group.work)
        self.cache = target.caches[min(1, len(target.caches) - 1)].bytes if target.caches else 1 << 30
        self.intrinsic: Intrinsic | None = None
        self.widest = 1 << 30
        """The most columns that a register tile may have."""
        self.site: Site | None = None
        """The innermost loop of the outer band."""

    def run(self) -> State:
        group = self.group
        vector = self.choose((self.name, "vector"), group.vectors or [""])
        across = vector if vector and vector not in group.order else ""
        partial = factor_lanes(self, group, across, self.lanes) if across else ""
        steps = group.head.axes[0].name if isinstance(group.head.body, Scan) else None
        axes = [axis for axis in group.order if axis != steps]
        unrolled = self._split_off_unrolled(axes)
        column = "" if across else vector
        if group.is_flat and column and not self.setting.guests and self.state[self.name].site is None:
            column = self._merged(axes)
            axes = [column]
        filters = self._few_filters(axes) if across and self.heavy else []
        unrolled += filters
        batch, rows = self._batch_and_rows([axis for axis in axes if axis not in (column, *filters)], column)
        flat = len(rows) > 1 and self.choose.flag((self.name, "flat"), self._favours_flat(rows))
        row = self._merged(rows) if flat else rows[-1] if rows else ""
        height, width = self._rows_across(row, filters) if across else self._register_tile(row, column)
        # A batch that is typically 1 cannot be cut into blocks, so its rows are.
        above = rows[-2] if len(rows) > 1 and not flat and self._usual(rows[-2]) > 1 else ""
        batch += [] if flat else rows[: -1 - bool(above)]
        outer, sliding, middle, tile = self._blocks(batch, (above, row, column), height, width)
        written = [*tile[:-1], *unrolled, *tile[-1:]] if column else [*tile, *unrolled]
        self._arrange(outer, sliding, middle, written, bool(column))
        inside = Site(self.name, middle[-1]) if middle else self.site
        tiled = [group.names.get(axis, axis) for axis in (rows if flat else rows[-1:])]
        if partial:
            reduce_across(self, group, partial, inside, tiled, [group.names[axis] for axis in filters])
        elif self.reduces:
            if group.work is not group.head:
                self.attach([group.work.name], inside)
                tile = [self.fused(group.work.name, tiled)] if tiled else []
                tile += [group.names[column]] if column else []
            reduce_around(self, group, tile, row, column, self.intrinsic)
        for name, along in group.transforms.items():
            self._unroll_transform(name, along, inside)
        self._pad_rows(column)
        self._pack_constants()
        return self.state

    def _merged(self, axes: Sequence[str]) -> str:
        whole = self.fused(self.name, axes)
        self.extents[whole] = math.prod(self.extents.get(axis, 1) for axis in axes)
        if self.varying.intersection(axes):
            self.varying.add(whole)
            self.extents[whole] = max(math.prod(map(self._usual, axes)), 2)
        if self.state[self.name].site is not None:  # a run of fused positions can be shorter than the box around it
            self.extents |= {x.loop: x.extent for x in nest_of(self.state, self.name).spans if x.loop == whole}
        return whole

    def _usual(self, loop: str) -> int:
        """Its extent, or 1 for a size that is typically 1."""
        lengths = (usual(axis.length) for axis in self.group.head.axes if axis.name == loop and loop in self.varying)
        return max(min([self.extents.get(loop, 1), *lengths]), loop in self.varying)

    def _tiled(self, loop: str) -> int:
        """The extent to choose a register tile for. One that varies favours no tile by its remainder."""
        is_whole = self.state[self.name].site is None or self.extents.get(loop, 1) >= _LONG_BLOCK
        return _EVERY_TILE if loop in self.varying and is_whole else self.extents.get(loop, 1)

    def _columns(self, loop: str) -> int:
        return self.extents[loop] if self._is_block(loop) else self._tiled(loop)

    def _is_block(self, loop: str) -> bool:
        """Whether it is a host's block of an axis that varies. Vectors that overhang one widen their producers' too."""
        return loop in self.varying and self.extents[loop] < self.group.head.extents.get(loop, 0)

    def _split_off_unrolled(self, axes: list[str]) -> list[str]:
        unrolled = []
        for place, axis in reversed(list(enumerate(axes))):
            count = self.group.unrolled.get(axis)
            if count is not None and count >= self.group.head.extents[axis] and axis not in self.varying:
                unrolled.append(axes.pop(place))
            elif count is not None:
                axes[place], inner = self.split(self.name, axis, count)
                self.extents[axes[place]] = -(-self.extents[axis] // count)
                unrolled.append(inner)
        return unrolled[::-1]

    def _batch_and_rows(self, axes: Sequence[str], column: str) -> tuple[list[str], list[str]]:
        """Rows share what the columns load, so a tile of them reuses it."""
        group = self.group
        axes = [axis for axis in axes if self.extents[axis] > 1]
        loaded = [x for x in group.operands if group.depends(x, column)] if self.heavy else []
        shared = min(loaded, key=lambda x: sum(group.depends(x, axis) for axis in axes), default=None)
        rows = [axis for axis in axes if shared is None or not group.depends(shared, axis)]
        rows = rows or axes[-1 - self.setting.slides :]
        return [axis for axis in axes if axis not in rows], rows

    def _favours_flat(self, rows: Sequence[str]) -> bool:
        """Fused rows leave one remainder in all, but each has an address of its own unless they lie evenly."""
        if self.group.transforms:
            return True
        slides = self.setting.slides or self.state[self.name].slides
        if not self.heavy or self.group.tap_along(rows[-1]) is not None or slides:
            return False
        names = [self.group.names.get(axis, axis) for axis in rows[-2:]]
        width = self.group.work.extents[names[1]]
        even = all(x.strides.get(names[0], 0) == x.strides.get(names[1], 0) * width for x in self.group.operands)
        return even and (self.setting.guests != "rows" or self.state[self.name].site is not None)

    def _few_filters(self, axes: Sequence[str]) -> list[str]:
        """An axis too short for a vector, as an image's colours are, can still share each load of the data."""
        sharing = [axis for axis in axes if not all(self.group.depends(x, axis) for x in self.group.operands)]
        return [axis for axis in sharing if 1 < self._tiled(axis) <= _FEW_FILTERS][-1:]

    def _rows_across(self, row: str, filters: Sequence[str]) -> tuple[int, int]:
        """The tile of a reduction that is vectorized along its depth."""
        each = math.prod(self.extents[axis] for axis in filters)
        most = min(self._tiled(row), max(((self.target.vector_registers or 10) - 1) // each - 1, 1))
        heights = (4, 2, 1) if self.heavy else (1, 2, 4)
        return self.choose((self.name, "rows"), [n for n in heights if n <= most]), 1

    def _register_tile(self, row: str, column: str) -> tuple[int, int]:
        rows, columns = self._tiled(row), self._columns(column)
        if not self.reduces:
            most = max(1, 16 // self.lanes) if self.group.transforms or self.group.transposes(column) else 4
            widths = [n for n in (most, 1, 2, 4) if n <= -(-columns // self.lanes)] or [1]
            if self._is_block(column) or (self.setting.folds and columns < self.group.head.extents.get(column, 0)):
                widths = sorted({*widths, 3}, key=lambda n: (columns % (n * self.lanes) > 0, -n))
            height = _SQUARE if rows >= _SQUARE and self.group.crosses(row, column) else 1
            return height, self.choose((self.name, "vectors"), widths if self.lanes > 1 else [1, 2, 4])
        shares = self.group.shares_rows(column)
        along = self.state[self.name].loop(row).axes if row else ()
        names = dot_instructions(self.group, along, column, (rows, columns), self.target)
        self.intrinsic = INTRINSICS.get(self.choose((self.name, "intrinsic"), names))
        registers, tall = self.target.vector_registers or 10, 1
        if self.intrinsic is not None:
            self.lanes, tall = self.intrinsic.columns, self.intrinsic.rows
            # Beyond a multiply-add, it needs one register for its product, and two for each further operand.
            spare = (not self.target.backend.loads_first) + 2 * max(len(self.group.operands) - 2, 0)
            registers = self.intrinsic.registers or registers - spare
            rows = -(-rows // tall)
            if self.intrinsic.in_tiles:
                fitting = [(h, w) for h, w in _TILES_OF_TILES if h <= rows and (w - 1) * self.lanes < columns]
                height, width = self.choose.tile((self.name, "tile"), fitting)
                return height * tall, width
        grains = [x.divisors.get(self.group.names.get(column, ""), 1) for x in self.group.operands]
        grain = max(self.group.head.storage.block, *grains, 1)
        registers //= max(sum(dtype.bytes for dtype in self.group.work.dtypes) // 4, 1)
        piece = _piece_of_run(self.group.run_of(column), self.lanes, registers)
        if piece and self.intrinsic is None and self.group.head.storage.block == 1:
            shares, columns, grain, self.widest = True, min(piece, columns), 0, piece
        if shares and self.lanes < columns < _MANY_VECTORS * self.lanes and 0 < columns % self.lanes <= self.lanes // 2:
            registers -= registers // 6  # a narrower last vector takes its operand from a register, not from memory
        tap = None if shares else self.group.tap_along(row)
        taps = tap.extent if tap is not None and tap.extent <= 7 else 1
        wide = self.intrinsic.width_cost if self.intrinsic and shares else 0.0
        tiles = register_tiles(
            rows,
            columns,
            self.lanes,
            registers,
            self.target,
            shared_rows=shares,
            taps=taps,
            grain=grain,
            width_cost=wide,
            depth=depth_of(self.group.work) if shares and self._has_near_weights(column) else math.inf,
        )
        if self.setting.folds and shares:
            # Attention's sums are short, so a full tile counts. A block of queries is a tile's width of scores.
            most, least = max(map(math.prod, tiles)), _FEWEST_QUERIES * (self.setting.guests == "scores")
            tiles = sorted(tiles, key=lambda x: (math.prod(x) < 0.8 * most, x[1] * self.lanes < least))
        height, width = self.choose.tile((self.name, "tile"), tiles)
        return height * tall, width

    def _has_near_weights(self, column: str) -> bool:
        """Whether a sum of floats reads them from the first cache, so that a smaller tile may read them more often."""
        loaded = (x.tensor for x in self.group.operands if self.group.depends(x, column))
        size = sum(x.bytes for x in loaded if x.constant and x.dtype is DType.FLOAT32)
        return self.intrinsic is None and any(0 < size <= cache.bytes for cache in self.target.caches[:1])

    def _blocks(
        self, batch: list[str], axes: tuple[str, str, str], height: int, width: int
    ) -> tuple[list[str], list[str], list[str], list[str]]:
        """Splits rows and columns twice. Gives the outer band, the loop that slides if any, the middle and the tile."""
        above, row, column = axes
        span = width * self.lanes
        if self.intrinsic is None:
            span = min(span, self.widest, max(self._columns(column), 1))
        downs = self.extents[above] if above else -(-self.extents.get(row, 1) // height)
        acrosses = -(-self.extents.get(column, 1) // span)
        grid = Grid(math.prod(map(self._usual, batch)), downs, acrosses, width)
        down, across, rows_first, panel_held = favourite_block(self.group, self.setting, grid, column, self.cache)
        slides = self.setting.slides and bool(above)
        sizes = tile_sizes(downs, down)
        if self.setting.guests == "rows" and self.setting.folds and not above and down < downs:
            sizes = [*in_whole_vectors(down, downs, height, self.lanes), *sizes]
        elif self.setting.guests == "rows" and height == 1 and (above or row) in self.varying and down > _GUEST_ROWS:
            # Blocks that are even at one size are not at the next, so it counts more that the guests' tiles fill them.
            filled = rounded_up(down, _GUEST_ROWS)
            sizes = [filled, *sizes] if self.setting.threads == 1 else [sizes[0], filled, *sizes]
        down = self.choose((self.name, "down"), sizes)
        across = self.choose((self.name, "across"), tile_sizes(acrosses, across))
        rows: list[list[str]] = [[], [], []]
        sliding: list[str] = []
        if above:
            step = self.choose((self.name, "step"), [n for n in (1, 2, 4) if n <= down]) if slides else 0
            top, *sliding, within = self.split(self.name, above, *((-(-down // step), step) if step else (down,)))
            left, cell = self.split(self.name, row, height)
            rows = [[top], [within, left], [cell]]
        elif row:
            rows = [[name] for name in self.split(self.name, row, down, height)]
        columns = [[name] for name in self.split(self.name, column, across, span)] if column else [[], [], []]
        if down < downs and across < acrosses:
            rows_first = self.choose.flag((self.name, "rows_first"), rows_first)
        if across > 1 and (down > 1 or above):
            panel_held = self.choose.flag((self.name, "panel_held"), panel_held)
        # One block of the typical size would be many in a larger call, and each would run the guests again.
        for axis, loops, is_one in ((above or row, rows, down >= downs), (column, columns, across >= acrosses)):
            if is_one and axis in self.setting.whole_axes:
                loops[:2] = [], loops[0] + loops[1]
        outer = [*batch, *(rows[0] + columns[0] if rows_first else columns[0] + rows[0])]
        return outer, sliding, columns[1] + rows[1] if panel_held else rows[1] + columns[1], rows[2] + columns[2]

    def _arrange(
        self, outer: list[str], sliding: list[str], middle: list[str], tile: list[str], vectorized: bool
    ) -> None:
        reducing = [axis.name for axis in self.state[self.name].tensor.reduce_axes]
        factored = partials_of(self.name) in self.state
        self.reorder(self.name, [*outer, *sliding, *middle, *(tile + reducing if factored else reducing + tile)])
        if outer and self.setting.threads > 1:
            outer = [self._merged(outer)]
            self.annotate(self.name, outer[0], Annotation.PARALLEL)
        self.site = Site(self.name, (outer + sliding)[-1]) if outer else None
        if self.group.work is not self.group.head or not self.reduces:
            self.unroll(self.name, tile, vectorize_last=vectorized)

    def _unroll_transform(self, name: str, column: str, site: Site | None) -> None:
        if site is None:
            return
        self.attach([name], site)
        tile = sorted((loop.name for loop in self.state[name].loops), key=lambda loop: loop == column)
        self.write_out(name, [], tile, vectorize_last=column in tile)

    def _pad_rows(self, column: str) -> None:
        """Rows of an intermediate that are a large power of two apart would share a few cache sets."""
        head, line = self.group.head, self.target.cache_line // self.group.head.dtype.bytes
        extent = self.extents.get(column, 1)
        rows = [axis.name for axis in head.axes if axis.name != column and self.extents[axis.name] > 1]
        crowded = bool(self.target.caches) and extent % (4 * line) == 0 and column in self.group.order
        crowded = crowded and column not in self.varying
        if crowded and rows and not self.state.is_output(self.name) and self.choose.flag((self.name, "padded"), True):
            padded = [axis for axis in rows if axis in self.group.unrolled or axis == rows[-1]]
            self.apply(*(StorageAlign(self.name, axis, 2 * line, line) for axis in padded))

    def _pack_constants(self) -> None:
        for tensor in self.group.constants if self.reduces else ():
            self.apply(Pragma(tensor.name, "pack"))
            if self.target.caches and tensor.bytes > 16 << 10 and self.choose.flag((tensor.name, "prefetched"), True):
                self.apply(Pragma(tensor.name, "prefetch"))


def _piece_of_run(run: int, lanes: int, registers: int) -> int:
    """A width of tile that never straddles two runs of columns, or 0 if it would leave half the lanes idle."""
    pieces = [n for n in range(lanes // 2 + 1, min(run, lanes * (registers // 5)) + 1) if run % n == 0 and n > 1]
    return max(pieces, key=lambda n: (round(n / -(-n // lanes) / lanes, 1), n), default=0)
