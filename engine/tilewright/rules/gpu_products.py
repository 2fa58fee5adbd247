"""Tiling a product of matrices on a GPU, with or without tensor cores.

block:                                  # a tile of the head, which is the product's one element-wise reader
  thread: for depth.0:
      left.shared, right.shared = ...   # fetched by all threads together
      accumulators += ...
    product.rf = accumulators           # in shared memory, one tile for each slice of the threads
  thread: head = f(sum of the slices)   # in the order of the head's memory
"""

import math
from collections.abc import Sequence, Set

from tilewright.cost.gpu import RESULT_PADDING, Rates, Shape, Tile, ranked_tiles
from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.intrinsics.gpu import COLUMN_GRAIN, ROW_GRAIN
from tilewright.rules.draft import Draft
from tilewright.rules.gpu_rows import memory_order
from tilewright.schedule import Affine, AffineForms, Annotation, Site, State, joined, reads_of
from tilewright.schedule.steps import Annotate, CacheRead, ComputeInline, StorageAlign, Tensorize
from tilewright.schedule.steps.cache import cache_of
from tilewright.targets import VECTOR_BYTES, WARP
from tilewright.tensor import Contraction, Expr, Tensor, fastest_dimension, is_heavy, usual

Sides = Sequence[Sequence[str]]
"""A stage's axes along a product's batch, rows and columns."""


def products_of(state: State, left_alone: Set[str]) -> list[str]:
    """The stages that have the form which the variant `matrix` gives them."""
    free = (x for x in state.stages if x.has_loops and x.name not in left_alone and not state.scan_around(x.name))
    return [stage.name for stage in free if _is_padded_product(stage.tensor)]


def inline_operands(draft: Draft, products: Sequence[str], left_alone: Set[str]) -> None:
    for source in (source for name in products for source in draft.state[name].sources):
        alone = draft.state.only_reader(source) and source not in left_alone
        if alone and isinstance(draft.state[source].tensor.body, Expr):
            draft.apply(ComputeInline(source))


def tile_product(draft: Draft, name: str, taken: Set[str]) -> set[str]:
    """Returns the stages that it has scheduled, which are none if the device can hold no tile."""
    state, target, tensor = draft.state, draft.target, draft.state[name].tensor
    if any(cache_of(source, "shared") in state for source in state[name].sources):
        return set()
    own: Sides = [[axis.name] for axis in tensor.axes]
    head, sides = _head(state, name, taken) or (name, own)
    cores = next((x for x in intrinsics_of(target) if x.precision == target.precision and x.matches(tensor)), None)
    cores = cores if cores and draft.choose.flag((name, "cores"), True) else None
    batch, rows, columns = map(max, map(usual, tensor.shape), (1, ROW_GRAIN, COLUMN_GRAIN))
    (depth,) = tensor.reduce_axes
    shape = Shape(
        *(batch, rows, columns, depth.extent, max(load.dtype.bytes for load in tensor.loads()), tensor.dtype.bytes),
        cores.depth if cores else 0,
        not state.is_output(head) and not any(is_heavy(state[reader].tensor) for reader in state.readers[head]),
    )
    if not (tiles := ranked_tiles(shape, draft.gpu, Rates.of(target))):
        return set()
    for field in Tile._fields:
        value = draft.choose((name, field), [int(getattr(tile, field)) for tile in tiles])
        tiles = [tile for tile in tiles if getattr(tile, field) == value]
    tiling, total = _Tiling(draft, tiles[0], shape, cores), name
    if tiles[0].parts > 1:
        head = total = draft.rfactor(name, draft.split(name, depth.name, depth.extent // tiles[0].parts)[0])
        sides = [[draft.state[total].tensor.axes[-1].name, *own[0]], *own[1:]]
    return tiling.run(head, sides, total)


def _is_padded_product(tensor: Tensor) -> bool:
    if tensor.rank != 3 or len(tensor.reduce_axes) != 1 or Contraction.of(tensor) is None:
        return False
    (b, m, n, k), loads = (*tensor.axes, *tensor.reduce_axes), tensor.loads()
    padded = m.length % ROW_GRAIN == n.length % COLUMN_GRAIN == 0 < tensor.size and k.size is None
    apart = len({load.tensor for load in loads if len(load.tensor.dtypes) == 1}) == 2
    return padded and apart and [load.indices for load in loads] == [(b, m, k), (b, n, k)]


def _head(state: State, name: str, taken: Set[str]) -> tuple[str, Sides] | None:
    """The product's only reader, if each of its elements needs one of the product's, in order."""
    if not (reader := state.only_reader(name)) or reader in taken or state.scan_around(reader):
        return None
    tensor, forms = state[reader].tensor, AffineForms({})
    places = {tuple(map(forms, load.indices)) for _, load in reads_of(state, name)}
    if not isinstance(tensor.body, Expr) or len(places) != 1:
        return None
    sides = []
    for index in places.pop():
        if index is None:
            return None
        strides = {axis: index.at({axis: 1}) - index.at({}) for axis in tensor.axes if axis in index.axes}
        axes = sorted(strides, key=lambda axis: -strides[axis])
        if index != joined(list(map(Affine.of, axes)), [axis.length for axis in axes]):
            return None
        sides.append(axes)
    counts = [math.prod(axis.extent for axis in axes) for axes in sides]
    whole = all(extent - ROW_GRAIN < n <= extent for n, extent in zip(counts, state[name].tensor.bounds, strict=True))
    names = [[axis.name for axis in axes] for axes in sides]
    once = sorted(x for axes in names for x in axes) == sorted(axis.name for axis in tensor.axes if axis.extent > 1)
    return (tensor.name, names) if whole and once and all(sides[1:]) else None


class _Tiling:
    def __init__(self, draft: Draft, tile: Tile, shape: Shape, cores: Intrinsic | None) -> None:
        self.draft, self.tile, self.shape, self.cores = draft, tile, shape, cores
        self.threads = tile.threads(shape)

    def run(self, head: str, sides: Sides, total: str) -> set[str]:
        """`total` adds up the slices, and may be the head itself."""
        draft, tile = self.draft, self.tile
        operands = [load.tensor for load in draft.state[total].tensor.loads()]
        depth = draft.state[total].tensor.reduce_axes[0].name
        work = draft.rfactor(total, draft.split(total, depth, tile.slices, tile.depth // tile.slices)[1])
        turned = memory_order(draft.state, head)[-1] in sides[1]
        block = self._tile_head(head, sides, total, turned=turned)
        draft.attach([work], block)
        across = [not tensor.constant and fastest_dimension(tensor) == 1 for tensor in operands]
        step = self._tile_work(work, across)
        draft.apply(StorageAlign(work, draft.state[work].tensor.axes[1].name, *((2, 1) if turned else RESULT_PADDING)))
        caches = [
            self._fetch(tensor, side, step, across=flag)
            for tensor, side, flag in zip(operands, (tile.rows, tile.columns), across, strict=True)
        ]
        return {head, total, work, *caches}

    def _tile_head(self, head: str, sides: Sides, total: str, *, turned: bool) -> Site:
        draft, tile = self.draft, self.tile
        draft.reorder(head, [*sides[0], *sides[1], *sides[2], *(x.name for x in draft.state[head].tensor.reduce_axes)])
        m = draft.split(head, draft.fused(head, sides[1]), tile.rows)
        n = draft.split(head, draft.fused(head, sides[2]), tile.columns)
        slow, fast = (n[1], m[1]) if turned else (m[1], n[1])
        fast, lanes = draft.split(head, fast, min(4, tile.sums(self.shape) // tile.slices))
        summing = [axis.name for axis in draft.state[head].tensor.reduce_axes]
        draft.reorder(head, [*sides[0], m[0], n[0], slow, fast, *summing, lanes])
        block = draft.fused(head, [*sides[0], m[0], n[0]])
        draft.annotate(head, block, Annotation.BLOCK_X)
        thread = self._share(head, draft.fused(head, [slow, fast]))
        draft.unroll(head, [*summing, lanes], vectorize_last=True)
        if total != head:
            tensor = draft.state[total].tensor
            loops = [tensor.reduce_axes[0].name, tensor.axes[1 if turned else 2].name]
            draft.attach([total], Site(head, thread))
            draft.write_out(total, [], loops, vectorize_last=False)
        return Site(head, block)

    def _tile_work(self, work: str, across: Sequence[bool]) -> Site:
        """Threads take turns along a side, so that neighbours read different banks."""
        draft, tile, tensor = self.draft, self.tile, self.draft.state[work].tensor
        (outer, inner), slices = (axis.name for axis in tensor.reduce_axes), tensor.axes[-1].name
        own_depth = tile.depth // tile.slices
        if self.cores:
            runs, k = (ROW_GRAIN, COLUMN_GRAIN), draft.split(work, inner, self.shape.core_depth)
        else:
            runs = (min(tile.height, 4) if across[0] else 1, min(tile.width, 4) if across[1] else 1)
            k = draft.split(work, inner, min(own_depth, 256 // tile.sums(self.shape), 16))
        m = draft.split(work, tensor.axes[1].name, tile.height // runs[0], tile.rows // tile.height, runs[0])
        n = draft.split(work, tensor.axes[2].name, tile.width // runs[1], tile.columns // tile.width, runs[1])
        inside = [k[0], m[1], n[1], m[3], n[3], k[1]] if self.cores else [*k, m[1], m[3], n[1], n[3]]
        draft.reorder(work, [slices, m[2], n[2], outer, *inside])
        workers = draft.fused(work, [slices, m[2], n[2]])
        draft.annotate(work, workers, Annotation.THREAD_Y if self.cores else Annotation.THREAD_X)
        if self.cores:
            draft.unroll(work, inside[:3])
            draft.apply(Tensorize(work, m[3], self.cores.name))
        else:
            draft.unroll(work, inside[1:], vectorize_last=True)
        return Site(work, outer)

    def _fetch(self, source: Tensor, side: int, site: Site, *, across: bool) -> str:
        """The tile lies in shared memory as it does in its source: along the depth, or `across` it."""
        draft, cache, widest = self.draft, cache_of(source.name, "shared"), VECTOR_BYTES // source.dtype.bytes
        draft.apply(CacheRead(source.name, (site.stage,), "shared"))
        draft.attach([cache], site)
        _, slow, fast = (axis.name for axis in draft.state[cache].tensor.axes)
        slow, fast = (fast, slow) if across else (slow, fast)
        each = -(-side * self.tile.depth // self.threads)
        width = math.gcd(widest, side if across else self.tile.depth, 1 << each.bit_length() - 1)
        fast, lanes = draft.split(cache, fast, width)
        draft.reorder(cache, [slow, fast, lanes])
        self._share(cache, draft.fused(cache, [slow, fast]))
        draft.unroll(cache, [lanes], vectorize_last=True)
        draft.apply(StorageAlign(cache, slow, *((16, 8) if across else (2 * widest, widest))))
        return cache

    def _share(self, stage: str, loop: str) -> str:
        """Deals the loop out to all threads of the block. Returns the innermost bound loop."""
        turns, *threads = self.draft.split(stage, loop, *((self.tile.workers, WARP) if self.cores else (self.threads,)))
        self.draft.unroll(stage, [turns])
        dimensions = (Annotation.THREAD_X, Annotation.THREAD_Y)
        self.draft.apply(*(Annotate(stage, *pair) for pair in zip(threads[::-1], dimensions, strict=False)))
        return threads[-1]
