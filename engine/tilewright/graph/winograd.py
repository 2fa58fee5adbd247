"""Winograd's minimal filtering, as a rewrite of any sum that slides a constant filter over a tensor.

On 8-bit integers it is exact. The transformed operands fit in 16 bits, and the sums give a multiple of the result
modulo 2**32. An odd factor has an inverse there, so only the multiple's powers of two take room from the result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.dilation import in_phases, interleaved
from tilewright.graph.dots import has_vnni
from tilewright.graph.toom_cook import (
    POINTS,
    WHOLE_POINTS,
    Matrix,
    Transforms,
    by_paired_columns,
    by_paired_rows,
    growth,
    matrices,
    whole_matrices,
)
from tilewright.targets.target import Target
from tilewright.tensor import te
from tilewright.tensor.dag import Dag, axes_in, is_constant
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Axis, Const, Expr, Load, Op, Opcode, Reduce, Tensor, substitute

_FEWEST_CHANNELS = 8
_MOST_TILES = 6


@dataclass(frozen=True)
class _Window:
    """The data's dimension `place` is read at `axis + tap * dilation`."""

    axis: Axis
    tap: Axis
    place: int
    dilation: int = 1

    def count(self, outputs: int) -> int:
        """How many tiles of that many outputs it takes."""
        return min(self.dilation, self.axis.extent) * -(-self.axis.extent // (self.dilation * outputs))


@dataclass(frozen=True)
class _Convolution:
    stage: Tensor
    data: Load
    weights: Load
    windows: tuple[_Window, ...]

    @property
    def is_whole(self) -> bool:
        return self.stage.dtype.is_integer

    @property
    def operand_type(self) -> DType:
        return DType.INT16 if self.is_whole else DType.FLOAT32

    def transforms(self, tile: tuple[int, ...]) -> list[Transforms]:
        make = whole_matrices if self.is_whole else matrices
        return [make(m, window.tap.extent) for window, m in zip(self.windows, tile, strict=True)]


def winograd_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    found = [match for stage in dag.stages if stage not in dag.within_scan and (match := _convolution(stage))]
    found.sort(key=lambda match: -match.stage.size * match.weights.tensor.size)
    if not found or (target is not None and target.kind != "cpu"):
        return {}
    if found[0].is_whole and target is not None and (has_vnni(target) or not target.has("sse2")):
        return {}  # it takes dot products of 16 bits, and saves little beside ones of 8
    tiles = _tiles(found[0])
    if target is not None:
        tiles = sorted(tiles, key=lambda tile: _cycles(found[0], tile, target))[:_MOST_TILES]
    return {
        f"winograd {'x'.join(map(str, tile))}": functools.partial(_rewritten, dag, found[0], tile) for tile in tiles
    }


def _cycles(convolution: _Convolution, tile: tuple[int, ...], target: Target) -> float:
    """Roughly. Larger tiles save products, but cost more to transform and make larger filters to fetch."""
    stage, pairs = convolution.stage, list(zip(convolution.windows, tile, strict=True))
    enlarged = math.prod((m + w.tap.extent - 1) / w.tap.extent for w, m in pairs)
    share = math.prod(w.count(m) / w.axis.extent for w, m in pairs)
    products = stage.size * math.prod(axis.extent for axis in stage.reduce_axes) * share * enlarged / target.fma_units
    fetching = convolution.weights.tensor.bytes * enlarged / target.memory_bytes_per_cycle * target.lanes(4)
    elements = (stage.size + convolution.data.tensor.size) * share * math.prod(m + w.tap.extent - 1 for w, m in pairs)
    transforms = elements * sum(0.6 + 0.2 * (m + w.tap.extent - 1) for w, m in pairs)
    return max(products, fetching) + 0.2 * min(products, fetching) + transforms


def _tiles(convolution: _Convolution) -> list[tuple[int, ...]]:
    """Tile shapes that save at least a third of the multiplications, overhang included."""
    windows = convolution.windows
    most = len(WHOLE_POINTS) + 1 if convolution.is_whole else 8 if len(windows) < 3 else 6
    options = [
        [n - w.tap.extent + 1 for n in POINTS if w.tap.extent < n <= most and w.axis.extent > w.dilation]
        for w in windows
    ]

    def work(tile: tuple[int, ...]) -> float:
        pairs = zip(windows, tile, strict=True)
        return math.prod(w.count(m) * (m + w.tap.extent - 1) / w.axis.extent / w.tap.extent for w, m in pairs)

    tiles = [tile for tile in itertools.product(*options) if work(tile) <= 0.67]
    if convolution.is_whole:
        return [tile for tile in tiles if _cannot_overflow(convolution, convolution.transforms(tile))]
    # Rounding errors multiply across dimensions: 8 × 8 points would pass 1e-4 in a deep network.
    return [
        t for t in tiles if math.prod(m + w.tap.extent - 1 for w, m in zip(windows, t, strict=True)) not in (56, 64)
    ]


def _cannot_overflow(convolution: _Convolution, sets: Sequence[Transforms]) -> bool:
    """Whatever values the operands' types hold."""
    x, w = (int(max(-load.dtype.lowest, load.dtype.highest)) for load in (convolution.data, convolution.weights))
    operand = max(x * math.prod(growth(each.b) for each in sets), w * math.prod(growth(each.g) for each in sets))
    result = x * w * math.prod(axis.extent for axis in convolution.stage.reduce_axes)
    return operand <= DType.INT16.highest and result << _twos(sets) <= DType.INT32.highest


def _twos(sets: Sequence[Transforms]) -> int:
    """The power of two in their scale."""
    return sum((each.scale & -each.scale).bit_length() - 1 for each in sets)


def _unscaled(value: Expr, sets: Sequence[Transforms]) -> Expr:
    odd = math.prod(each.scale for each in sets) >> _twos(sets)
    inverse = (pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31
    return (value * inverse if odd > 1 else value) >> _twos(sets)


def _convolution(stage: Tensor) -> _Convolution | None:
    match stage.body:
        case Reduce(values=(Op(Opcode.MUL, factors, DType.FLOAT32 | DType.INT32),), code=Opcode.ADD):
            data, weights = map(_before_widening, factors)
        case _:
            return None
    if not isinstance(data, Load) or not isinstance(weights, Load):
        return None
    if is_constant(data.tensor):
        data, weights = weights, data
    windows: list[_Window] = []
    for place, index in enumerate(data.indices):
        match _simplified(index):
            case Op(Opcode.ADD, (Axis() as axis, Axis() as tap)) if axis in stage.axes and tap in stage.reduce_axes:
                windows.append(_Window(axis, tap, place))
            case Op(Opcode.ADD, (Axis() as axis, Op(Opcode.MUL, (Axis() as tap, Const(int(dilation)))))):
                if axis in stage.axes and tap in stage.reduce_axes and dilation > 0:
                    windows.append(_Window(axis, tap, place, dilation))
    sliding = {axis for window in windows for axis in (window.axis, window.tap)}
    others = [index for place, index in enumerate(data.indices) if all(w.place != place for w in windows)]
    in_weights = set().union(*map(axes_in, weights.indices))
    channels = math.prod(axis.extent for axis in stage.reduce_axes if axis not in sliding)
    filters = math.prod(axis.extent for axis in stage.axes if axis in in_weights)
    if (
        not windows
        or len(sliding) < 2 * len(windows)
        or not is_constant(weights.tensor)
        or min(channels, filters) < _FEWEST_CHANNELS
        or any(axes_in(index) & sliding for index in others)
        or any(window.axis in in_weights for window in windows)
        or (stage.dtype.is_integer and (channels % 2 or any(window.dilation > 1 for window in windows)))
    ):
        return None
    return _Convolution(stage, data, weights, tuple(windows))


def _before_widening(factor: Expr) -> Expr:
    narrow = (DType.INT8, DType.UINT8) if factor.dtype.is_integer else (DType.FLOAT16,)
    widens = isinstance(factor, Op) and factor.code is Opcode.CAST and factor.args[0].dtype in narrow
    return factor.children()[0] if widens else factor


def _simplified(index: Expr) -> Expr:
    """The index without `* 1`, `+ 0` and axes that have one value."""
    if isinstance(index, Axis) and index.extent == 1:
        return Const(0, index.dtype)
    if not isinstance(index, Op):
        return index
    match index.code, tuple(map(_simplified, index.args)):
        case (Opcode.MUL, (x, Const(1)) | (Const(1), x)) | (Opcode.ADD, (x, Const(0)) | (Const(0), x)):
            return x
        case _, args:
            return index.with_children(args)
    return index


def _transformed(
    source: Tensor, place: int, matrix: Matrix, product: Callable[[Matrix, Sequence[Expr]], list[Expr]], name: str
) -> Tensor:
    """`source` with `matrix` applied along one dimension."""

    def value(*index: Expr) -> Expr:
        column = [source[(*index[:place], k, *index[place + 1 :])] for k in range(source.shape[place])]
        return te.pick(index[place], product(matrix, column))

    return te.compute((*source.shape[:place], len(matrix), *source.shape[place + 1 :]), value, name)


def _rewritten(dag: Dag, convolution: _Convolution, tile: tuple[int, ...]) -> Dag:
    result = _winograd(convolution, tile)
    kept = replace(result, layout=convolution.stage.layout, rule=convolution.stage.rule)
    return dag.rebuilt(lambda original, updated: kept if original is convolution.stage else updated)


def _winograd(convolution: _Convolution, tile: tuple[int, ...]) -> Tensor:
    stage, data, weights = convolution.stage, convolution.data, convolution.weights
    dilated = {w.place: (w.axis, w.tap, w.dilation) for w in convolution.windows if w.dilation > 1}
    if not dilated:
        return _without_gaps(convolution, tile)
    phased = in_phases(stage, data, weights, dilated)
    plain = _convolution(phased)
    return interleaved(stage, _without_gaps(plain, tile) if plain else phased, dilated)


def _without_gaps(convolution: _Convolution, tile: tuple[int, ...]) -> Tensor:
    """Every tensor here leads with a position in the tile for each window, and has a tile's number in its place."""
    stage, windows, count = convolution.stage, convolution.windows, len(tile)
    sets = convolution.transforms(tile)
    points = tuple(len(each.b) for each in sets)
    tiles = {window.axis: -(-window.axis.extent // m) for window, m in zip(windows, tile, strict=True)}
    data = _input_tiles(convolution, tile, points)
    for place, each in enumerate(sets):
        data = _transformed(data, place, each.b, by_paired_rows, "input transform")
    filter_axes, filters = _filters(convolution, [each.g for each in sets])
    channels = {a: te.axis(a.extent) for a in stage.reduce_axes if all(a is not w.tap for w in windows)}

    def product(*index: Axis) -> Reduce:
        axes: dict[Axis, Expr] = {**dict(zip(stage.axes, index[count:], strict=True)), **channels}
        where = list(substitute(convolution.data.indices, axes))
        for window in windows:
            where[window.place] = axes[window.axis]
        x, w = data[(*index[:count], *where)], filters[(*index[:count], *(axes[a] for a in filter_axes))]
        return te.sum(x.astype(stage.dtype) * w.astype(stage.dtype), list(channels.values()))

    result = te.compute((*points, *(tiles.get(axis, axis.extent) for axis in stage.axes)), product, stage.label)
    for place, each in enumerate(sets):
        result = _transformed(result, place, each.a, by_paired_columns, "output transform")

    def untiled(*index: Axis) -> Expr:
        sizes = {stage.axes.index(window.axis): m for window, m in zip(windows, tile, strict=True)}
        within = [index[d] % m for d, m in sizes.items()]
        value = result[(*within, *(i // sizes[d] if d in sizes else i for d, i in enumerate(index)))]
        return _unscaled(value, sets) if convolution.is_whole else value

    return te.compute(stage.shape, untiled, stage.label)


def _input_tiles(convolution: _Convolution, tile: tuple[int, ...], points: tuple[int, ...]) -> Tensor:
    """The overlapping tiles of the data, with zeros where the last ones hang over its edge."""
    source, shape = convolution.data.tensor, list(convolution.data.tensor.shape)
    for window, m in zip(convolution.windows, tile, strict=True):
        shape[window.place] = -(-window.axis.extent // m)

    def value(*index: Axis) -> Expr:
        where: list[Expr] = list(index[len(tile) :])
        inside = []
        for window, m, within in zip(convolution.windows, tile, index, strict=False):
            where[window.place] = where[window.place] * m + within
            if window.axis.extent % m:
                inside.append(where[window.place] < window.axis.extent + window.tap.extent - 1)
        element = source.load(where, convolution.data.field).astype(convolution.operand_type)
        return te.select(te.all_of(inside), element, 0.0)

    return te.compute((*points, *shape), value, "input tiles")


def _filters(convolution: _Convolution, transforms: Sequence[Matrix]) -> tuple[list[Axis], Tensor]:
    """The transformed filters, and the axes that index them after the positions in the tile."""
    stage, taps = convolution.stage, [window.tap for window in convolution.windows]
    used = set().union(*map(axes_in, convolution.weights.indices))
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
        (weight,) = substitute(
            [convolution.weights], dict(zip([*axes, *taps], [*index[len(taps) :], *over], strict=True))
        )
        return te.sum(table[(*index[: len(taps)], *over)] * weight.astype(stage.dtype), over)

    filters = te.compute([*map(len, transforms), *(axis.extent for axis in axes)], value, "filters")
    if convolution.is_whole:
        return axes, te.compute(filters.shape, lambda *i: filters[i].astype(convolution.operand_type), "filters")
    return axes, filters
