"""Winograd's minimal filtering, as a rewrite of any sum that slides a constant filter over a tensor.

On floats it mixes all of a tile's inputs into each of its outputs, so a guard keeps it from data on which that shows.
On 8-bit integers it is exact. The transformed operands fit in 16 bits, and the sums give a multiple of the result
modulo 2**32. An odd factor has an inverse there, so only the multiple's powers of two take room from the result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from tilewright.intrinsics import intrinsics_of
from tilewright.targets.target import Target
from tilewright.tensor.contraction import products
from tilewright.tensor.dag import Dag, depth_of, producers
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Reduce, Tensor
from tilewright.tensor.sizes import usual
from tilewright.variants.dots import multiplies_only_words
from tilewright.variants.winograd.guard import Guarded, evenness, widest_ratio
from tilewright.variants.winograd.tiles import Convolution, centre_of, convolution_in, holds_sums, in_tiles, tile_count
from tilewright.variants.winograd.toom_cook import POINTS, WHOLE_POINTS, Transforms, growth

_MOST_TILES, _MOST_GROWTH, _MOST_POINTS = 6, 7, 12
_MOST_WORK, _MOST_STRIDED_WORK = 0.67, 0.75
"""The share of the multiplications that may remain. With a stride, windows overlap less, and transforms are cheaper."""
_MOST_BESIDE_BYTES, _MANY_CHANNELS = 0.27, 64
_USUAL_RATIO = 22
"""Trained networks show ratios of up to 15 on photographs. A tile that allows little more would often go unused."""


def winograd_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag | Guarded]]:
    found = [match for match in map(convolution_in, products(dag)) if match and not match.stage.sensitive]
    found.sort(key=lambda match: -match.stage.size * match.weights.tensor.size)
    if not found or (target is not None and not target.backend.wide_vectors):
        return {}
    if not found[0].is_whole and target is not None and _follows_work(found[0].data.tensor):
        return {}  # the guard would do that work a second time
    tiles = _tiles(found[0])
    if target is not None:
        tiles = [tile for tile in tiles if _is_worth_trying(found[0], tile, target)]
        tiles = sorted(tiles, key=lambda tile: _cycles(found[0], tile, target))[:_MOST_TILES]
    return {
        f"winograd {'x'.join(map(str, tile))}": functools.partial(_rewritten, dag, found[0], tile) for tile in tiles
    }


def _is_worth_trying(convolution: Convolution, tile: tuple[int, ...], target: Target) -> bool:
    """Integer tiles take dot products of 16 bits, which have half the speed of VNNI's of 8, and no match in AMX."""
    if not convolution.is_whole:
        return widest_ratio(convolution, tile) >= _USUAL_RATIO
    if multiplies_only_words(target):
        return True
    has_words = any(x.factors == (DType.INT16, DType.INT16) for x in intrinsics_of(target))
    channels = math.prod(axis.extent for axis in convolution.channels)
    filters = convolution.weights.tensor.size // depth_of(convolution.stage)
    saves = math.prod(_shares(convolution, tile)) <= _MOST_BESIDE_BYTES and min(channels, filters) >= _MANY_CHANNELS
    return has_words and saves and not intrinsics_of(target, in_tiles=True)


def _follows_work(tensor: Tensor) -> bool:
    return isinstance(tensor.body, Reduce) or any(map(_follows_work, producers(tensor)))


def _shares(convolution: Convolution, tile: tuple[int, ...]) -> tuple[float, float]:
    """The tiles for each output, overhang included, and how many times as large the filters become."""
    windows = convolution.windows
    share = math.prod(
        1 / m if w.axis.size is not None else tile_count(w, m) / w.axis.extent
        for w, m in zip(windows, tile, strict=True)
    )
    return share, math.prod(n / w.tap.extent for w, n in zip(windows, convolution.points(tile), strict=True))


def _cycles(convolution: Convolution, tile: tuple[int, ...], target: Target) -> float:
    """Roughly. Larger tiles save products, but cost more to transform and make larger filters to fetch."""
    stage, points, (share, enlarged) = convolution.stage, convolution.points(tile), _shares(convolution, tile)
    products = usual(stage.count) * depth_of(stage) * share * enlarged / target.fma_units
    fetching = convolution.weights.tensor.bytes * enlarged / target.memory_bytes_per_cycle * target.lanes(4)
    elements = usual(stage.count + convolution.data.tensor.count) * share * math.prod(points)
    transforms = elements * sum(0.6 + 0.2 * n for n in points)
    return max(products, fetching) + 0.2 * min(products, fetching) + transforms


def _tiles(convolution: Convolution) -> list[tuple[int, ...]]:
    """Tile shapes that save enough of the multiplications, overhang included."""
    windows = convolution.windows
    most = len(WHOLE_POINTS) + 1 if convolution.is_whole else 8 if len(windows) < 3 else 6
    longest = [-(-w.tap.extent // w.stride) for w in windows]  # of each window's phases
    options = [
        [n - taps + 1 for n in (*[3] * (w.stride > 1), *POINTS) if taps < n <= most and w.axis.extent > w.dilation]
        for w, taps in zip(windows, longest, strict=True)
    ]
    limit = _MOST_STRIDED_WORK if windows[0].stride > 1 else _MOST_WORK
    tiles = [tile for tile in itertools.product(*options) if math.prod(_shares(convolution, tile)) <= limit]
    if convolution.is_whole:
        tiles = [tile for tile in tiles if windows[0].stride == 1 or _is_compact(convolution, tile)]
        return [tile for tile in tiles if _cannot_overflow(convolution, convolution.transforms(tile))]
    # Rounding errors multiply across dimensions: 8 × 8 points would pass 1e-4 in a deep network.
    return [tile for tile in tiles if math.prod(convolution.points(tile)) not in (56, 64)]


def _is_compact(convolution: Convolution, tile: tuple[int, ...]) -> bool:
    """With a stride, every output of a tile adds that many points, to the filters and to the transforms' code."""
    return _shares(convolution, tile)[1] <= _MOST_GROWTH and max(convolution.points(tile)) <= _MOST_POINTS


def _cannot_overflow(convolution: Convolution, sets: Sequence[Transforms]) -> bool:
    """Whatever values the operands' types hold."""
    x, w = (int(max(-load.dtype.lowest, load.dtype.highest)) for load in (convolution.data, convolution.weights))
    operand = max(x * math.prod(growth(each.b) for each in sets), w * math.prod(growth(each.g) for each in sets))
    return operand <= DType.INT16.highest and holds_sums(convolution, sets, centre_of(convolution.data.dtype))


def _rewritten(dag: Dag, convolution: Convolution, tile: tuple[int, ...]) -> Dag | Guarded:
    kept = in_tiles(convolution, tile)
    tiled = dag.rebuilt(lambda original, updated: kept if original is convolution.stage else updated)
    return tiled if convolution.is_whole else Guarded(tiled, lambda: Dag(dag.inputs, (evenness(convolution, tile),)))
