"""The test that tells whether a convolution's data suits Winograd's tiles.

Each output of a tile carries rounding errors in proportion to the largest input of the whole tile. They stay unseen
if every value is finite, if no window is far smaller than its tile (as one of zeros, or one beside -9999, is), and if
the data is not mostly an offset, which the filter or a later node may cancel.

A size here is the bits of a float's magnitude. Sizes order as magnitudes do, with NaN last, and their difference is
the logarithm of a ratio.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.tensor import (
    Axis,
    Const,
    Dag,
    DType,
    Expr,
    Op,
    Opcode,
    Reduce,
    Tensor,
    axes_in,
    greatest_of,
    least_of,
    substitute,
    te,
    walk,
)
from tilewright.variants.winograd.tiles import Convolution, output_place, tile_count
from tilewright.variants.winograd.toom_cook import noise_gain

_WIDEST_RATIO = 450
"""At a noise gain of 1. Errors then stay within 1e-4 of the smallest window's result."""
_OFFSET_SHARE = 0.4
"""The share of that ratio that is allowed between that window and the largest step from pixel to pixel."""
_DOUBLING = 1 << 23
_LARGEST_SIZE = (127 + 80) * _DOUBLING
_LEAST_WEIGHT = 2.0**-40
"""With the largest size, it leaves the transforms room below overflow, even on a channel that no filter reads."""


class Guarded(NamedTuple):
    """`dag` is right for the inputs on which `guard` runs through. On others, an index check of the guard fails."""

    dag: Dag
    guard: Callable[[], Dag]


def widest_ratio(convolution: Convolution, tile: Sequence[int]) -> float:
    """How many times as large as its smallest window a tile may be."""
    gains = (noise_gain(m, w.tap.extent) for w, m in zip(convolution.windows, tile, strict=True))
    return _WIDEST_RATIO / math.prod(gains)


def evenness(convolution: Convolution, tile: Sequence[int]) -> Tensor:
    data = _Weighted(convolution)
    ratio = widest_ratio(convolution, tile)
    tiles, steps = _tile_ranges(data, tile), _largest_steps(data, tile)
    index = [te.axis(extent) for extent in tiles.shape]
    least, largest = tiles.load(index, 0), tiles.load(index, 1)
    uneven = (
        (largest > _LARGEST_SIZE)
        | (largest - least > int(math.log2(ratio) * _DOUBLING))
        | (least - steps[index[: steps.rank]] > int(math.log2(ratio * _OFFSET_SHARE) * _DOUBLING))
    )
    if any(window.dilation > 1 for window in convolution.windows):
        uneven &= least <= largest  # The last tile of a phase may hold no output at all.
    worst = te.compute((1,), lambda _: te.max(uneven.astype(DType.INT32), index), "uneven")
    return te.compute((1,), lambda i: te.checked(worst[i], 1), "verdict")


class _Weighted:
    """The convolution's data, with each channel scaled by its largest weight, so that channels compare.

    It falls into planes that no tile crosses: the items of a batch, and the groups.
    """

    def __init__(self, convolution: Convolution) -> None:
        stage, self.data, self.windows = convolution.stage, convolution.data, convolution.windows
        self.channels, sliding = convolution.channels, {window.axis for window in self.windows}
        self.runs = {axis: _run(axis, self.data.indices) for axis in stage.axes if axis not in sliding}
        self.planes = [axis for axis, run in self.runs.items() if run < axis.extent]
        self.shape = tuple(axis.length // self.runs[axis] for axis in self.planes)
        in_weights = axes_in(convolution.weights)
        self.scaled = [axis for axis in (*self.planes, *self.channels) if axis in in_weights]

        def largest_weight(*index: Axis) -> Reduce:
            own = dict(zip(self.scaled, index, strict=True))
            free = {x: te.axis(self.runs.get(x, x.extent)) for x in (*self.runs, *(w.tap for w in self.windows))}
            firsts = self._firsts(own)
            places = {**own, **{axis: firsts.get(axis, 0) + within for axis, within in free.items()}}
            (weight,) = substitute([convolution.weights], places)
            return te.max(te.maximum(abs(weight), _LEAST_WEIGHT), [free[axis] for axis in free if axis in in_weights])

        extents = [axis.extent // self.runs.get(axis, 1) for axis in self.scaled]
        self.scales = te.compute(extents, largest_weight, "channel scales")

    def largest(self, plane: Sequence[Expr], over: Sequence[Axis], *pixels: Sequence[Expr]) -> Reduce:
        """The largest size, across channels and `over`, of one pixel or of the difference between two."""
        channels = [te.axis(axis.extent) for axis in self.channels]
        own = dict(zip((*self.planes, *self.channels), (*plane, *channels), strict=True))
        where, values = list(substitute(self.data.indices, {**own, **self._firsts(own)})), []
        for pixel in pixels:
            for window, position in zip(self.windows, pixel, strict=True):
                where[window.place] = position
            values.append(self.data.tensor.load(where, self.data.field))
        value = (values[0] - values[1] if values[1:] else values[0]) * self.scales[[own[x] for x in self.scaled]]
        return te.max(abs(value).bitcast(DType.INT32), [*over, *channels])

    def _firsts(self, planes: Mapping[Axis, Expr]) -> dict[Axis, Expr]:
        """The first of the outputs that read these planes."""
        return {axis: planes.get(axis, te.const(0, axis.dtype)) * run for axis, run in self.runs.items()}


def _run(axis: Axis, indices: Sequence[Expr]) -> int:
    """How many neighbours along an axis of the result read the same data, as the filters of one group do."""
    match [node for node in walk(indices) if axis in node.children()]:
        case [] if axis not in indices:
            return axis.extent
        case [Op(Opcode.FLOORDIV, (_, Const(int(run))))] if axis not in indices and axis.extent % run == 0:
            return run
    return 1


def _tile_ranges(data: _Weighted, tile: Sequence[int]) -> Tensor:
    """For each tile, the sizes of its smallest window (field 0) and its largest. A window's is its largest pixel's."""
    windows, rank = data.windows, len(data.shape)
    pixels = te.compute(
        (*data.shape, *(w.axis.length + w.reach for w in windows)),
        lambda *i: data.largest(i[:rank], (), i[rank:]),
        "pixel sizes",
    )

    def window_size(*i: Axis) -> Reduce:
        taps = [te.axis(w.tap.extent) for w in windows]
        places = (place + tap * w.dilation for w, place, tap in zip(windows, i[rank:], taps, strict=True))
        return te.max(pixels[(*i[:rank], *places)], taps)

    sizes = te.compute((*data.shape, *(w.axis.length for w in windows)), window_size, "window sizes")

    def extremes(*i: Axis) -> Reduce:
        within = [te.axis(m) for m in tile]
        places = [output_place(w, number, n) for w, number, n in zip(windows, i[rank:], within, strict=True)]
        inside = te.all_of(place < w.axis.length for w, place in zip(windows, places, strict=True))
        units = (DType.INT32.highest, 0)
        values = [te.select(inside, sizes[(*i[:rank], *places)], unit) for unit in units]
        return te.reduce(values, within, units, lambda a, b: [te.minimum(a[0], b[0]), te.maximum(a[1], b[1])])

    return te.compute((*data.shape, *map(tile_count, windows, tile)), extremes, "tile ranges")


def _largest_steps(data: _Weighted, tile: Sequence[int]) -> Tensor:
    """For each plane, the size of the largest difference between diagonal neighbours of a coarse grid."""
    samples, here, there = [], [], []
    for window, m in zip(data.windows, tile, strict=True):
        is_long = least_of(greatest_of(window.axis.length - window.reach - 1, 0), 1)
        margin = window.reach * is_long  # padding would look like a step
        length = window.axis.length + window.reach - 2 * margin
        stride = least_of(m, greatest_of(length // 8, 1))
        samples.append(te.axis(greatest_of(length - 1, 0) // stride))
        here.append(samples[-1] * stride + margin)
        there.append(here[-1] + stride)
    return te.compute(data.shape, lambda *plane: data.largest(plane, samples, here, there), "largest steps")
