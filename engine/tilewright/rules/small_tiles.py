"""Tiling a small core's sums, which are products or windows, with the copy that feeds each tile."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cost.small_core import Tiles
from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.rules.draft import Draft
from tilewright.rules.groups import Group
from tilewright.schedule.steps import ComputeAt, Tensorize
from tilewright.targets import Target
from tilewright.tensor import Contraction, DType, axes_in, is_constant, is_heavy, sliding_axes
from tilewright.tensor.expr import Axis, Const, Load, Op, Opcode, Reduce, Tensor, walk

_COPIES = 16
"""The loads that one trip of a copy's innermost running loop should make."""
_LOOP_INSTRUCTIONS = 100
"""The most in the innermost loop. More would save under 3%, and flash is scarce."""
_THUMB1_REACH = 32
"""The elements that an M0 reaches from one pointer. Its loops cost more, so each trip takes them all."""
_SHORTEST_RUN = 4
_WAITING_BYTES = 2048
"""The most for sums that wait to be scaled as vectors."""
_BUFFER_BYTES = 2560
_MOST_TERMS = 64
"""Taps times positions that are written out."""


def data_of(work: Tensor) -> Load:
    """The load that changes from call to call; the first, if there are several."""
    return min(work.loads(), key=lambda load: is_constant(load.tensor))


def _even_step(count: int, most: int) -> int:
    """How many of `count` trips to unroll: at most `most`, and if it costs little, with no remainder."""
    divisor = max(n for n in range(1, max(most, 1) + 1) if count % n == 0)
    return divisor if 2 * divisor >= min(most, count) else most * 2 // 3


@dataclass
class Tiler(Draft):
    group: Group
    source: str
    """The stage that copies the data for each tile, or ""."""

    def copy(self, outer: Sequence[str], run: Sequence[tuple[str, int]], innermost: Sequence[str] = ()) -> None:
        """Arranges the source's loops. Those of `run` follow its input's memory, and the last is contiguous."""
        tensor, (last, extent) = self.state[self.source].tensor, run[-1]
        converts = any(load.dtype is not tensor.dtype for load in tensor.loads())
        if self.target.vector_bits:
            lanes = self.target.lanes(tensor.dtype.bytes)
        elif not self.target.is_thumb2:
            lanes = 1
        elif converts:
            widens = self.target.has("dsp") and [x.dtype for x in tensor.loads()] == [DType.INT8]
            lanes = 4 if widens and extent % 4 == 0 else 1
        else:
            lanes = max(4 // tensor.dtype.bytes, 1)
        lanes = lanes if extent >= min(lanes, 4) else 1
        loops = [name for name, _ in run]
        counts = [*(n for _, n in run[:-1]), -(-extent // lanes)]
        if counts[-1] > _COPIES:
            loops[-1:], unrolled = self.split(self.source, last, _even_step(counts[-1], _COPIES) * lanes), 1
        else:
            unrolled = max(n for n in range(1, len(run) + 1) if math.prod(counts[-n:]) <= _COPIES)
            if unrolled < len(run) and (each := math.prod(counts[-unrolled:])) <= 2:
                place, unrolled = len(run) - unrolled - 1, unrolled + 1
                loops[place : place + 1] = self.split(self.source, loops[place], 8 // each)
        written = [*loops[-unrolled:], *innermost]
        self.write_out(self.source, [*outer, *loops[:-unrolled]], written, vectorize_last=lanes > 1)


def is_product(tensor: Tensor, target: Target) -> bool:
    """Whether the tensor is a matrix product that this core computes in general-purpose or scalar float registers."""
    found = Contraction.of(tensor)
    if not (found and found.has_constant_weights and len(tensor.loads()) == 2 and len(tensor.reduce_axes) == 1):
        return False
    if not is_heavy(tensor) or sliding_axes(tensor) or found.batch or len(found.columns) > 1:
        return False
    in_order = found.weights.indices[-1] is tensor.reduce_axes[0]
    return target.lanes(4) == 1 or (in_order and bool(_intrinsics(tensor, target)))


def _intrinsics(work: Tensor, target: Target) -> list[Intrinsic]:
    """Those with a scalar result whose depth divides the sum's, the fastest first."""
    scalar = (x for x in intrinsics_of(target) if x.pattern.rank == 0 and work.reduce_axes[0].extent % x.depth == 0)
    return sorted((x for x in scalar if x.matches(work)), key=lambda x: x.cycles / x.depth)


def tile_product(tiler: Tiler) -> None:
    """A product of rows with constant weights.

    for each few rows:
      gather them
      for each few columns:
        for each stretch of the depth:        unrolled
          a tile of dot products              in general-purpose registers
        scale and store the tile              or, on a core with vectors, many columns afterwards
    """
    group, target = tiler.group, tiler.target
    head, work, extents = group.head.name, group.work.name, group.head.extents
    product = Contraction.of(group.work)
    assert product is not None
    data, weights = product.data, product.weights
    columns = [axis for axis in group.names if any(x.name == group.names[axis] for x in product.columns)]
    rows = [axis for axis in group.order if axis in group.names and axis not in columns]
    in_order = data.indices[-1] is group.work.reduce_axes[0] or not tiler.source
    intrinsic = next(iter(_intrinsics(group.work, target)), None) if in_order else None
    shape = math.prod(extents[x] for x in rows), math.prod(extents[x] for x in columns)
    registers = Tiles(data.dtype, weights.dtype, group.work.dtype, intrinsic, target, group.work.reduce_axes[0].extent)
    height, width = tiler.choose.tile((head, "tile"), registers.fastest(*shape))
    lanes = target.lanes(4) if columns else 1

    down = tiler.split(head, tiler.fused(head, rows), height) if rows else []
    factors = [width] if lanes == 1 else [*_vectors_per_block(shape[1], height, width, lanes), lanes]
    across = tiler.split(head, columns[0], *factors) if columns else []
    tiler.write_out(head, [*down[:1], *across[:-1]], [*down[1:], *across[-1:]], vectorize_last=lanes > 1)
    sites = [*down[:1], *across[: -1 if lanes == 1 else -2]]
    if sites:
        tiler.apply(ComputeAt(work, head, sites[-1]))
    own_rows = [tiler.fused(work, [group.names[axis] for axis in rows])] if rows else []
    own_columns = [group.names[axis] for axis in columns]
    outer = []
    if lanes > 1:
        *outer, own_columns[0] = tiler.split(work, own_columns[0], width)
    each = registers.instructions(height, width)
    remainders = (1 + bool(shape[0] % height) / 2) * (1 + bool(shape[1] % width) / 2)
    tile = [*own_rows, *own_columns]
    if len(tile) > 1 and tiler.choose.flag((head, "rows_held"), height <= width):
        tile.reverse()
    most = int(_LOOP_INSTRUCTIONS / each / remainders**0.5)
    if target.is_thumb1 and group.work.dtype is DType.INT32:
        most = _THUMB1_REACH // max(height, width, 2)
    _reduce(tiler, outer, tile, intrinsic, most)
    if tiler.source:
        if down:
            tiler.apply(ComputeAt(tiler.source, head, down[0]))
        _gather(tiler, [group.names[axis] for axis in rows], side_by_side=target.is_thumb1 and height > 1)


def _vectors_per_block(columns: int, height: int, width: int, lanes: int) -> list[int]:
    """Nothing, if the sums of all columns may wait together. Unequal blocks would put a test into their loops."""
    most, unit = _WAITING_BYTES // (4 * height), math.lcm(width, lanes)
    if columns <= most:
        return []
    even = [n for n in range(most, most // 8, -1) if columns % n == 0 and n % lanes == 0]
    return [min(even, key=lambda n: n % width > 0, default=most // unit * unit) // lanes]


def _reduce(tiler: Tiler, outer: Sequence[str], tile: Sequence[str], intrinsic: Intrinsic | None, most: int) -> None:
    work, (axis,) = tiler.group.work.name, tiler.group.work.reduce_axes
    shape = [x.extent for x in intrinsic.pattern.reduce_axes] if intrinsic else []
    count = axis.extent // math.prod(shape)
    unrolled = tiler.choose((work, "unroll"), [_even_step(count, max(n, 1)) for n in (most, most // 2, most * 3 // 2)])
    running, written, *parts = tiler.split(work, axis.name, unrolled, *shape)
    # Reversed, the parts of a two-dimensional tile put neighbours in the data into one of its columns.
    tiler.reorder(work, [*outer, running, written, *tile, *parts[::-1]])
    tiler.unroll(work, [written, *tile])
    if intrinsic:
        tiler.apply(Tensorize(work, parts[-1], intrinsic.name))


def _gather(tiler: Tiler, rows: Sequence[str], *, side_by_side: bool) -> None:
    """Splits the source's last axis back into the taps that it joins, so that no index needs a division.

    A buffer follows the order of its loops, so an innermost loop of one trip puts the rows `side_by_side`.
    """
    source, load = tiler.state[tiler.source].tensor, data_of(tiler.group.work)
    names = {
        index.name: axis.name for index, axis in zip(load.indices, source.axes, strict=True) if type(index) is Axis
    }
    own = [names[axis] for axis in rows if axis in names]
    outer = [tiler.fused(source.name, own)] if own else []
    depth = next((x for x in source.axes if x.name == names.get(tiler.group.work.reduce_axes[0].name)), None)
    if depth is None:
        return
    quotients = (x.args for x in walk(source.expressions()) if isinstance(x, Op) and x.code is Opcode.FLOORDIV)
    divisors = (int(by.value) for dividend, by in quotients if dividend is depth and isinstance(by, Const))
    strides = sorted({1, *divisors}, reverse=True)
    if len(strides) > 2 and strides[-2] < _SHORTEST_RUN:  # neighbouring taps of few channels are one run in memory
        del strides[-2]
    factors = [a // b for a, b in itertools.pairwise(strides)]
    loops = tiler.split(source.name, depth.name, *factors) if factors else [depth.name]
    outer = tiler.split(source.name, outer[0], 1) if outer and side_by_side else outer
    tiler.copy(outer[:1], list(zip(loops, [-(-depth.extent // strides[0]), *factors], strict=True)), outer[1:])


def is_window(tensor: Tensor) -> bool:
    """Whether the tensor is a depthwise convolution or a pooling: no loaded element serves two channels."""
    if not isinstance(tensor.body, Reduce) or len(tensor.dtypes) != 1 or not tensor.size:
        return False
    long = {axis for axis in tensor.axes if axis.extent > 1}
    sliding = long & sliding_axes(tensor)
    return bool(sliding) and sliding < long <= axes_in(data_of(tensor))


def tile_window(tiler: Tiler) -> None:
    """A window that slides over each channel on its own.

    for each few rows, or else each block of channels:
      copy the rows under the window, with their padding
      for each row, each few positions along it, and each vector of channels:
        all taps                               unrolled, so that neighbouring positions share loads
    """
    group, target, choose = tiler.group, tiler.target, tiler.choose
    head, work, extents = group.head.name, group.work.name, group.head.extents
    slides = {axis.name for axis in sliding_axes(group.work)}
    axes = [axis for axis in group.order if axis in group.names]
    *above, along = (axis for axis in axes if group.names[axis] in slides)
    *batch, channel = (axis for axis in axes if group.names[axis] not in slides)
    lanes = min(target.lanes(4), extents[channel])
    taps = [axis for axis in group.work.reduce_axes if axis.extent > 1]
    most = 3 if lanes > 1 or target.is_thumb1 else 5 if target.is_thumb2 or target.source else 8
    even = _even_step(extents[along], most)
    sizes = [most if extents[along] % even else even, *range(min(most + 1, extents[along]), 0, -1)]
    count = choose((head, "positions"), sizes)

    block = choose((head, "block"), _blocks(tiler, extents[channel]))
    lefts, positions = tiler.split(head, along, count)
    block_loop, vectors, lane = tiler.split(head, channel, -(-block // lanes), lanes)
    bands = rows = ""
    if above:
        height = extents[above[-1]] if block < extents[channel] else _rows(tiler, above[-1])
        bands, rows = tiler.split(head, above[-1], height)
    order = [*batch, *above[:-1], bands, block_loop, rows, lefts, vectors]
    tiler.write_out(head, [loop for loop in order if loop], [positions, lane], vectorize_last=lanes > 1)

    tiler.apply(ComputeAt(work, head, vectors))
    written = sum(math.prod(x.extent for x in taps[n:]) * count <= _MOST_TERMS for n in range(len(taps)))
    written = choose((work, "unrolled"), [written, max(written - 1, min(written, 1))])
    running, unrolled = ([x.name for x in part] for part in (taps[: len(taps) - written], taps[len(taps) - written :]))
    tile = [*unrolled[:-1], group.names[along], *unrolled[-1:], group.names[channel]]
    tiler.write_out(work, running, tile, vectorize_last=lanes > 1)
    if tiler.source:
        tiler.apply(ComputeAt(tiler.source, head, block_loop))
        own = [_source_axis(tiler, axis) for axis in (*batch, *above, along, channel)]
        tiler.copy([name for name, _ in own[:-2]], [own[-2], (own[-1][0], min(block, own[-1][1]))])


def _blocks(tiler: Tiler, channels: int) -> list[int]:
    """The channels for each copy. A block takes all its rows at once, or the result could not overwrite the input."""
    each = data_of(tiler.group.work).tensor.bytes / channels
    blocks = [n for n in (64, 32, 16, 8) if tiler.source and channels % n == 0 and n * each <= 2 * _BUFFER_BYTES]
    small = [n for n in blocks if n >= 16 and n * each <= 1.25 * _BUFFER_BYTES]
    return [*small[-1:], channels, *blocks]


def _source_axis(tiler: Tiler, axis: str) -> tuple[str, int]:
    """The name and extent of the source's axis that follows one of the head's."""
    load, name = data_of(tiler.group.work), tiler.group.names[axis]
    pairs = zip(load.indices, load.tensor.axes, strict=True)
    return next((own.name, own.extent) for index, own in pairs if any(x.name == name for x in axes_in(index)))


def _rows(tiler: Tiler, axis: str) -> int:
    """The rows of results for each copy: neighbouring rows need the same data, and a larger buffer copies it less."""
    if not tiler.source:
        return 1
    head, source = tiler.group.head, data_of(tiler.group.work).tensor
    count, height = head.extents[axis], _source_axis(tiler, axis)[1]
    stride = max(height // count, 1)
    room = _BUFFER_BYTES // (source.bytes / height) - (height - count * stride)
    most = min(max(int(room // stride), 1), count)
    return tiler.choose((head.name, "rows"), [-(-count // -(-count // n)) for n in (most, 1, 2 * most)])
