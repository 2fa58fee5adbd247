"""Tiling a product with packed weights on a CPU, so that one schedule serves one row and many.

blocks of rows                  sized for the cache
  panels of columns             in parallel, so each thread streams its own weights
    tiles of rows
      blocks of the sum         a block's integer sums are computed here, and then scaled
        tile                    unrolled rows, vectorized columns
"""

import math
from collections.abc import Sequence

from tilewright.graph.operators.packed import PANEL, PackedWeights
from tilewright.intrinsics import INTRINSICS, Intrinsic, intrinsics_of
from tilewright.rules.draft import Draft, tile_sizes
from tilewright.rules.groups import Group, groups_of
from tilewright.schedule import Annotation, Site, State
from tilewright.schedule.steps import ComputeInline, Pragma, Tensorize
from tilewright.tensor import Axis, Const, Dag, DType, Op, Opcode, Reduce, Tensor, points, producers, usual, walk

_PARALLEL_POINTS = 20_000
_MANY_ROWS = 24
"""So many share the cost of storing a panel of floats, and of reading it again."""
_LEAST_BLOCK_OF_ROWS = 128
_ROWS_OF_A_TASK, _VECTORS_OF_A_MAP = 8, 4
_LEAST_STREAMED_BYTES = 16 << 10


def packed_operands(state: State) -> dict[str, str]:
    """For each product with packed weights, the stage that unpacks them: to floats, or in dot products."""
    sums = [
        stage
        for stage in state.origin.stages
        if isinstance(stage.body, Reduce) and state.scan_around(stage.name) is None
    ]
    return {
        stage.name: source.name
        for stage in sums
        for source in producers(stage)
        if (PackedWeights.of(source) or _is_dots_of(source, stage)) and state.only_reader(source.name) == stage.name
    }


def _is_dots_of(dots: Tensor, stage: Tensor) -> bool:
    loads = [load.indices for load in stage.loads() if load.tensor is dots]
    in_words = any(x.constant and x.dtype is DType.INT32 and x.shape[3:] == (PANEL,) for x in producers(dots))
    return in_words and len(dots.reduce_axes) == 2 and loads == [(*stage.axes, *stage.reduce_axes)]


def tile_packed_products(draft: Draft, threads: int, left_alone: frozenset[str]) -> set[str]:
    """Gives the stages that it has scheduled."""
    operands, done = packed_operands(draft.state), set[str]()
    for group in groups_of(draft.state, draft.target.lanes(4), left_alone, frozenset()) if operands else ():
        if (operand := operands.get(group.work.name)) and operand not in left_alone:
            product = _Product(draft, group, draft.state[operand].tensor)
            product.tile(threads)
            rounding = [x for x in _rounding_stages(draft.state, group.work, operand) if x.name not in left_alone]
            for stage in rounding:
                _tile_rounding(draft, stage, [axis.name for axis in product.rows], threads)
            done |= {group.head.name, group.work.name, operand, *(stage.name for stage in rounding)}
    return {stage.name for stage in draft.state.stages if stage.origin in done}


def _rounding_stages(state: State, work: Tensor, operand: str) -> list[Tensor]:
    """Those from the search for each block's peak up to the product."""
    found: list[Tensor] = []
    for stage in Dag(state.origin.inputs, (work,)).stages[:-1]:
        is_peak = isinstance(stage.body, Reduce) and stage.body.code is Opcode.MAX
        if stage.shape[: work.rank - 1] == work.shape[:-1] and (is_peak or set(found) & set(producers(stage))):
            found.append(stage)
    return [stage for stage in found if state[stage.name].has_loops and stage.name != operand]


def _tile_rounding(draft: Draft, stage: Tensor, rows: Sequence[str], threads: int) -> None:
    """Row by row, with vectors along the row, so that one row costs no more than its share."""
    name, lanes, partial = stage.name, draft.target.lanes(4), ""
    if stage.reduce_axes:
        (along,) = stage.reduce_axes
        partial = draft.rfactor(name, draft.split(name, along.name, lanes)[1])
        draft.attach([partial], Site(name, stage.axes[-1].name))
        tensor = draft.state[partial].tensor
        draft.write_out(partial, [], [tensor.reduce_axes[0].name, tensor.axes[-1].name], vectorize_last=True)
        vector = draft.state[name].loops[-1].name
    else:
        vector = draft.split(name, stage.axes[-1].name, min(stage.bounds[-1], _VECTORS_OF_A_MAP * lanes))[1]
    draft.annotate(name, vector, Annotation.VECTORIZE)
    if threads > 1 and rows and points(stage) >= _PARALLEL_POINTS:
        draft.annotate(name, draft.split(name, rows[-1], _ROWS_OF_A_TASK)[0], Annotation.PARALLEL)


def _steps_of_word(dots: Tensor) -> int:
    """How many steps in a row shift one word of weights."""
    for node in walk(dots.expressions()):
        match node:
            case Op(Opcode.FLOORMOD, (step, Const(count))) if step is dots.reduce_axes[0]:
                return int(count)
    return 1


class _Product:
    def __init__(self, draft: Draft, group: Group, operand: Tensor) -> None:
        self.draft, self.group, self.operand, self.name = draft, group, operand, group.head.name
        self.weights = PackedWeights.of(operand)
        *rows, self.column = group.work.axes
        self.rows = sorted(
            (x for x in rows if x.extent > 1), key=lambda axis: (usual(axis.length), axis.size is not None)
        )
        """The last is cut into tiles."""
        self.count = math.prod(usual(axis.length) for axis in self.rows[-1:])
        self.intrinsic = None if self.weights else self._intrinsic()
        self.lanes = self.intrinsic.columns if self.intrinsic else draft.target.lanes(4)
        self.is_stored = bool(self.weights and self.rows) and self._flag("stored", self.count >= _MANY_ROWS)
        """Whether a panel is unpacked into memory, once for all its rows."""

    def _flag(self, name: str, favourite: bool) -> bool:
        return self.draft.choose.flag((self.name, name), favourite)

    def _intrinsic(self) -> Intrinsic | None:
        group = self.operand.reduce_axes[1].extent
        fitting = [
            x
            for x in intrinsics_of(self.draft.target)
            if x.pattern.rank == 1 and x.depth == group and x.matches(self.operand)
        ]
        fitting.sort(key=lambda x: x.cycles_on(self.draft.target) / x.columns)
        return INTRINSICS.get(self.draft.choose((self.name, "intrinsic"), [x.name for x in fitting] or [""]))

    def _register_tile(self) -> tuple[int, int]:
        """In rows and vectors."""
        registers = self.draft.target.vector_registers or 10
        most_rows = math.prod(registers if x.size is not None else x.extent for x in self.rows[-1:])
        most_vectors = -(-self.column.extent // self.lanes)
        if self.weights:
            sums = registers - (4 if self.is_stored and not self.draft.target.backend.loads_first else 6)
            tiles = [(sums // width, width) for width in ((2, 1, 4) if self.is_stored else (1, 2, 4))]
        else:  # The integer sums stay in registers. The float ones are touched once a block, so they need not.
            sums = registers // 2
            tiles = [(sums // 2, 2), (sums // 2 + 1, 2), (sums // 2 - 1, 2), (sums, 1), (sums // 3, 3), (sums // 4, 4)]
        if most_rows == 1:
            tiles = [(1, width) for width in (2, 4, 1, 3)]
        fitted = ((max(min(height, most_rows), 1), min(width, most_vectors)) for height, width in tiles)
        return self.draft.choose.tile((self.name, "tile"), fitted)

    def tile(self, threads: int) -> None:
        draft, head, work = self.draft, self.name, self.group.work.name
        height, width = self._register_tile()
        own = {theirs: mine for mine, theirs in self.group.names.items()}
        batch, outer, middle, tile = [own[axis.name] for axis in self.rows[:-1]], [], [], []
        for row in self.rows[-1:]:
            block, within, cell = draft.split(head, own[row.name], self._tiles_down(row, height), height)
            outer, middle, tile = [block], [within], [cell]
        if batch and self._flag("batch_outside", self.count >= _MANY_ROWS):
            outer, batch = [*batch, *outer], []
        panels = []
        if self.column.name in own:
            across = max(PANEL // (width * self.lanes), 1)
            *panels, vector = draft.split(head, own[self.column.name], across, width * self.lanes)
            tile.append(vector)
        middle = [*panels[1:], *batch, *middle]
        reducing = [axis.name for axis in draft.state[head].tensor.reduce_axes]
        draft.reorder(head, [*outer, *panels[:1], *middle, *reducing, *tile])
        is_busy = points(self.group.work if self.weights else self.operand) >= _PARALLEL_POINTS
        if threads > 1 and is_busy and (shared := panels[:1] if self.column.extent > PANEL else outer[-1:]):
            draft.annotate(head, shared[0], Annotation.PARALLEL)
        if work != head:
            draft.unroll(head, tile, vectorize_last=bool(panels))
            draft.attach([work], Site(head, middle[-1]) if middle else None)
            tile = [axis.name for axis in (*self.rows[-1:], self.column) if axis.extent > 1]
        if self.weights:
            self._sum_floats(self.weights, tile, Site(head, panels[-1]) if panels and self.is_stored else None)
        else:
            self._sum_blocks(tile)
        self._stream_weights()

    def _stream_weights(self) -> None:
        """Where the rows vary it is no choice: the search times several rows, and only one row waits for memory."""
        constants = [x for stage in (self.operand, self.group.work) for x in producers(stage) if x.constant]
        varies = any(axis.size is not None for axis in self.rows)
        if sum(x.bytes for x in constants) >= _LEAST_STREAMED_BYTES and (varies or self._flag("streamed", True)):
            self.draft.apply(*(Pragma(x.name, "stream") for x in constants))

    def _tiles_down(self, row: Axis, height: int) -> int:
        """The rows of a block are read again for each panel, so they should stay in the second cache."""
        caches, work = self.draft.target.caches, self.group.work
        depth = math.prod(x.extent for x in (*work.reduce_axes, *self.operand.reduce_axes))
        fitting = caches[:2][-1].bytes // 2 // (depth * (4 if self.weights else 1)) if caches else row.extent
        most = -(-max(min(fitting, row.extent), _LEAST_BLOCK_OF_ROWS) // height)
        sizes = tile_sizes(-(-row.extent // height), most) if row.size is None else [most, most * 2, -(-most // 2)]
        return self.draft.choose((self.name, "down"), sizes[:4])

    def _sum_floats(self, weights: PackedWeights, tile: Sequence[str], panel: Site | None) -> None:
        draft, work, operand = self.draft, self.group.work, self.operand
        by_words = weights.block // weights.per_word, weights.per_word
        unrolled = 1 if draft.target.backend.loads_first else 4
        steps = draft.split(work.name, work.reduce_axes[0].name, *((unrolled,) if panel else by_words))
        draft.write_out(work.name, steps[:-1], [steps[-1], *tile], vectorize_last=self.column.extent > 1)
        if panel is None:
            draft.apply(ComputeInline(operand.name))
            return
        draft.attach([operand.name], panel)
        *around, code = draft.split(operand.name, operand.axes[0].name, *by_words)
        draft.write_out(operand.name, around, [code, operand.axes[1].name], vectorize_last=True)

    def _sum_blocks(self, tile: Sequence[str]) -> None:
        draft, work, dots, intrinsic = self.draft, self.group.work, self.operand, self.intrinsic
        block, (step, part) = work.reduce_axes[0].name, dots.reduce_axes
        draft.write_out(work.name, [block], tile, vectorize_last=self.column.extent > 1)
        draft.attach([dots.name], Site(work.name, block))
        rows = [axis.name for axis in self.rows[-1:]]
        if intrinsic is None:
            draft.write_out(dots.name, [step.name], [part.name, *rows, self.column.name], vectorize_last=True)
            return
        vectors, lanes = draft.split(dots.name, self.column.name, intrinsic.columns)
        once, parts = draft.split(dots.name, part.name, part.extent)
        # Given much more than one word of weights at a time, LLVM reorders the sums and spills them.
        counts = [n for n in (max(_steps_of_word(dots), 2), 4, 8, 2, 1) if step.extent % n == 0]
        around, steps = draft.split(dots.name, step.name, draft.choose((self.name, "unroll"), counts))
        draft.reorder(dots.name, [once, around, steps, *rows, vectors, lanes, parts])
        draft.unroll(dots.name, [steps, *rows, vectors])
        draft.apply(Tensorize(dots.name, lanes, intrinsic.name))
