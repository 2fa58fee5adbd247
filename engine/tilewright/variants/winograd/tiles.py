"""A convolution as transforms of its tiles, products, and transforms back.

Tiles and dilations both fold each dimension that a window slides along into two, and join them again:
folded[within, n] = data[n * step + within]          result[i] = folded[i % step, i // step]
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.graph.operators import put
from tilewright.tensor import (
    Axis,
    Contraction,
    DType,
    Expr,
    Load,
    Reduce,
    Tensor,
    Window,
    axes_in,
    depth_of,
    substitute,
    te,
)
from tilewright.variants.dots.retyping import summed
from tilewright.variants.winograd import toom_cook

_FEWEST_CHANNELS = 8
_OPERANDS = {DType.FLOAT32: {DType.FLOAT32, DType.FLOAT16}, DType.INT32: {DType.INT32, DType.INT8, DType.UINT8}}


def phases_of(window: Window) -> int:
    """How many tiles of a dilated window interleave."""
    return min(window.dilation, window.axis.extent)


def output_place(window: Window, tile: Expr, within: Axis) -> Expr:
    """Where an output of a tile lies."""
    phases = phases_of(window)
    return (tile // phases * within.extent + within) * window.dilation + tile % phases


def tile_count(window: Window, outputs: int) -> int:
    """How many tiles of that many outputs it takes."""
    return phases_of(window) * _pieces(window.axis, window.dilation * outputs)


def _pieces(axis: Axis, step: int) -> int:
    return (axis.length + step - 1) // step


@dataclass(frozen=True)
class Convolution:
    """A product that the tiles suit: one that slides a constant filter over a tensor. Floats go a step at a time."""

    stage: Tensor
    data: Load
    weights: Load
    windows: tuple[Window, ...]

    @property
    def is_whole(self) -> bool:
        return self.stage.dtype.is_integer

    @property
    def operand_type(self) -> DType:
        return DType.INT16 if self.is_whole else DType.FLOAT32

    @property
    def channels(self) -> list[Axis]:
        """The reducing axes that are no window's taps."""
        return [axis for axis in self.stage.reduce_axes if all(axis is not window.tap for window in self.windows)]

    def points(self, tile: tuple[int, ...]) -> list[int]:
        """For each window, the inputs of a tile with that many outputs."""
        return [(m - 1) * window.stride + window.tap.extent for window, m in zip(self.windows, tile, strict=True)]

    def transforms(self, tile: tuple[int, ...]) -> list[toom_cook.Transforms]:
        return [
            toom_cook.whole_matrices(m, w.tap.extent, w.stride)
            if self.is_whole
            else toom_cook.matrices(m, w.tap.extent)
            for w, m in zip(self.windows, tile, strict=True)
        ]


def convolution_in(product: Contraction) -> Convolution | None:
    stage, data, weights = product.stage, product.data, product.weights
    windows = [window for window in product.windows if window.stride == 1]
    if not windows and stage.dtype.is_integer:
        windows = [window for window in product.windows if window.tap.extent > window.stride]
    sliding = {axis for window in windows for axis in (window.axis, window.tap)}
    others = [index for place, index in enumerate(data.indices) if all(w.place != place for w in windows)]
    in_weights = axes_in(weights)
    channels = math.prod(axis.extent for axis in stage.reduce_axes if axis not in sliding)
    filters = math.prod(axis.extent for axis in stage.axes if axis in in_weights)
    if (
        not windows
        or any(axis.size is not None for axis in (*stage.reduce_axes, *in_weights))
        or len(sliding) < 2 * len(windows)
        or not product.has_constant_weights
        or not _OPERANDS.get(stage.dtype, set()).issuperset((data.dtype, weights.dtype))
        or min(channels, filters) < _FEWEST_CHANNELS
        or any(axes_in(index) & sliding for index in others)
        or any(window.axis in in_weights for window in windows)
        or (stage.dtype.is_integer and (channels % 2 or any(window.dilation > 1 for window in windows)))
    ):
        return None
    return Convolution(stage, data, weights, tuple(windows))


def in_tiles(convolution: Convolution, tile: tuple[int, ...]) -> Tensor:
    """The outputs of a dilated window that lie a dilation apart, in one phase, slide over the data without gaps."""
    stage, dilated = convolution.stage, [window for window in convolution.windows if window.dilation > 1]
    if not dilated:
        return _without_gaps(convolution, tile)
    product = Contraction.of(phased := _in_phases(convolution, dilated))
    if plain := product and convolution_in(product):
        phased = _without_gaps(plain, tile)
    return replace(stage, body=_unfolded(phased, {w.axis: w.dilation for w in dilated}, stage.axes))


def _in_phases(convolution: Convolution, dilated: Sequence[Window]) -> Tensor:
    """The same sums, with a leading dimension for the phase of each of these windows."""
    stage, count = convolution.stage, len(dilated)
    steps = {w.axis: _pieces(w.axis, w.dilation) for w in dilated}
    folds = [Fold(w, w.dilation, phases_of(w), steps[w.axis] + w.tap.extent - 1) for w in dilated]
    thin, closed = _folded(convolution.data, stage.dtype, folds, "phases"), {w.place: w.axis + w.tap for w in dilated}

    def value(*index: Axis) -> Reduce:
        where = [closed.get(d, position) for d, position in enumerate(convolution.data.indices)]
        product = thin[(*index[:count], *where)] * convolution.weights.astype(stage.dtype)
        return te.sum(substitute([product], dict(zip(stage.axes, index[count:], strict=True)))[0], stage.reduce_axes)

    return te.compute((*thin.shape[:count], *(steps.get(axis, axis.length) for axis in stage.axes)), value, stage.label)


def _without_gaps(convolution: Convolution, tile: tuple[int, ...]) -> Tensor:
    """Every tensor here leads with a position in the tile for each window, and has a tile's number in its place."""
    stage, windows, count = convolution.stage, convolution.windows, len(tile)
    sets, points = convolution.transforms(tile), convolution.points(tile)
    outputs = {window.axis: m for window, m in zip(windows, tile, strict=True)}
    tiles = {axis: _pieces(axis, m) for axis, m in outputs.items()}
    folds = [Fold(w, outputs[w.axis] * w.stride, n, tiles[w.axis]) for w, n in zip(windows, points, strict=True)]
    data = _folded(convolution.data, convolution.operand_type, folds, "input tiles")
    for place, each in enumerate(sets):
        data = _transformed(data, place, each.b, toom_cook.by_paired_rows, "input transform")
    filter_axes, filters = _filters(convolution, [each.g for each in sets])
    channels = {axis: te.axis(axis.extent) for axis in convolution.channels}

    def product(*index: Axis) -> Reduce:
        axes: dict[Axis, Expr] = {**dict(zip(stage.axes, index[count:], strict=True)), **channels}
        where = list(substitute(convolution.data.indices, axes))
        for window in windows:
            where[window.place] = axes[window.axis]
        x, w = data[(*index[:count], *where)], filters[(*index[:count], *(axes[a] for a in filter_axes))]
        return te.sum(x.astype(stage.dtype) * w.astype(stage.dtype), list(channels.values()))

    result = te.compute((*points, *(tiles.get(axis, axis.length) for axis in stage.axes)), product, stage.label)
    for place, each in enumerate(sets):
        result = _transformed(result, place, each.a, toom_cook.by_paired_columns, "output transform")
    value = _unfolded(result, outputs, stage.axes)
    return replace(stage, body=_unscaled(convolution, sets, value) if convolution.is_whole else value)


def holds_sums(convolution: Convolution, sets: Sequence[toom_cook.Transforms], centre: int = 0) -> bool:
    """Whether int32 has room for the scale's twos beside any sum over data from which `centre` was taken."""
    data, weights = convolution.data.dtype, convolution.weights.dtype
    term = max(centre - data.lowest, data.highest - centre) * max(-weights.lowest, weights.highest)
    return int(term) * depth_of(convolution.stage) << twos(sets) <= DType.INT32.highest


def centre_of(dtype: DType) -> int:
    return int(dtype.lowest + dtype.highest + 1) // 2


def _unscaled(convolution: Convolution, sets: Sequence[toom_cook.Transforms], value: Expr) -> Expr:
    """Sums of unsigned data lie within half their range of those of its centre, which spares a bit if one is needed."""
    stage, shift = convolution.stage, twos(sets)
    if (odd := math.prod(each.scale for each in sets) >> shift) > 1:
        value *= (pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31
    if holds_sums(convolution, sets):
        return value >> shift
    middle = summed(
        stage, convolution.weights.astype(stage.dtype) * centre_of(convolution.data.dtype), stage.reduce_axes
    )
    return (value - (middle << shift) >> shift) + middle


def _transformed(
    source: Tensor,
    place: int,
    matrix: toom_cook.Matrix,
    product: Callable[[toom_cook.Matrix, Sequence[Expr]], list[Expr]],
    name: str,
) -> Tensor:
    """`source` with `matrix` applied along one dimension."""

    def value(*index: Expr) -> Expr:
        column = [source[put(index, place, k)] for k in range(source.shape[place])]
        return te.pick(index[place], product(matrix, column))

    return te.compute(put(source.shape, place, len(matrix)), value, name)


def _filters(convolution: Convolution, transforms: Sequence[toom_cook.Matrix]) -> tuple[list[Axis], Tensor]:
    """The transformed filters, and the axes that index them after the positions in the tile."""
    stage, taps = convolution.stage, [window.tap for window in convolution.windows]
    used = axes_in(convolution.weights)
    axes = [axis for axis in (*stage.axes, *stage.reduce_axes) if axis in used and axis not in taps]
    over = [te.axis(tap.extent) for tap in taps]

    def coefficient(*index: Axis) -> Expr:
        factors = (
            te.pick(point, [te.pick(tap, [float(c) for c in row]) for row in g])
            for g, point, tap in zip(transforms, index, index[len(taps) :], strict=False)
        )
        return functools.reduce(Expr.__mul__, factors).astype(stage.dtype)

    table = te.compute([*map(len, transforms), *(tap.extent for tap in taps)], coefficient, "filter transform")

    def value(*index: Axis) -> Reduce:
        places = dict(zip([*axes, *taps], [*index[len(taps) :], *over], strict=True))
        (weight,) = substitute([convolution.weights], places)
        return te.sum(table[(*index[: len(taps)], *over)] * weight.astype(stage.dtype), over)

    filters = te.compute([*map(len, transforms), *(axis.extent for axis in axes)], value, "filters")
    if convolution.is_whole:
        return axes, te.compute(filters.shape, lambda *i: filters[i].astype(convolution.operand_type), "filters")
    return axes, filters


def twos(sets: Sequence[toom_cook.Transforms]) -> int:
    """The power of two in their scale."""
    return sum((each.scale & -each.scale).bit_length() - 1 for each in sets)


class Fold(NamedTuple):
    """So many pieces of `length` elements, which start `step` apart."""

    window: Window
    step: int
    length: int
    pieces: int


def _folded(data: Load, dtype: DType, folds: Sequence[Fold], name: str) -> Tensor:
    """The data's tensor with a leading dimension for each fold, and zeros where the last pieces hang over its edge."""
    counts = {fold.window.place: fold.pieces for fold in folds}

    def value(*index: Axis) -> Expr:
        where: list[Expr] = list(index[len(folds) :])
        inside = []
        for (window, step, _, _), within in zip(folds, index, strict=False):
            where[window.place] = where[window.place] * step + within
            if window.axis.length * window.stride % step != 0:
                inside.append(where[window.place] < (window.axis.length - 1) * window.stride + 1 + window.reach)
        return te.select(te.all_of(inside), data.tensor.load(where, data.field).astype(dtype), 0.0)

    shape = (counts.get(d, extent) for d, extent in enumerate(data.tensor.shape))
    return te.compute((*(fold.length for fold in folds), *shape), value, name)


def _unfolded(source: Tensor, steps: Mapping[Axis, int], axes: Sequence[Axis]) -> Expr:
    """The element at `axes` of a result that is folded along some of them."""
    outer = (axis // steps[axis] if axis in steps else axis for axis in axes)
    return source[(*(axis % step for axis, step in steps.items()), *outer)]
