"""A CPU's prices. Its instructions overlap, so a trip takes as long as its busiest unit, or its longest wait."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache, partial

from tilewright.cost.cores import Trip, on_cores, with_remainders
from tilewright.cost.work import Stream, Work, distinct
from tilewright.intrinsics import INTRINSICS
from tilewright.schedule import Annotation, NestLoop, atom_axes
from tilewright.targets import Target
from tilewright.tensor import TRANSCENDENTALS, Axis, DType, Opcode

_LATENCY = 4
"""Cycles from one multiply-add to the next that needs its result."""
_PRICES = {Opcode.DIV: 8.0, Opcode.SQRT: 10.0, Opcode.PICK: 0.0, Opcode.MAX: 1.5} | dict.fromkeys(TRANSCENDENTALS, 16.0)
_OPERAND_SUM = 0.26
"""Cycles for adding two loads to make one operand of an instruction, as crossed products do."""
_SHUFFLES = 4
"""For each vector of a tile that is transposed in registers, with its loads."""
_LATE, _LONG_SUM = 0.2, 16
"""Cycles for each load that nothing has fetched ahead, in a sum of so many trips."""
_ZEN3_GAP = 18
"""Cycles between two tiles of a product, unless they are two vectors wide at most and have no sum to spare."""
_MOST_UNSHARED = 16
"""Where rows share no load, a larger tile only makes more code."""


def _trip(work: Work, target: Target) -> Trip:
    stage, lanes, formulas = work.nest.stage, target.lanes(4), work.arithmetic.formulas
    vector, copies = work.loop_marked(Annotation.VECTORIZE, Annotation.TENSORIZED), work.copies(lanes)
    count, results = math.prod(copies.values()), work.results(copies)
    # A half-width operand is widened once for each load, however many results share it.
    streams = zip(work.loads, (x.load.dtype for x in work.nest.accesses), strict=True)
    halves = [(x, dtype) for x, dtype in streams if dtype.is_half and work.reduces and not stage.intrinsic]
    widening = sum(_accesses(x, copies, vector, lanes) * _widening(x, dtype, vector, target) for x, dtype in halves)
    free = len(halves) + work.arithmetic.fused * (not formulas)
    each = max((work.arithmetic.cost(_PRICES) - free) / (2 * formulas or 1), 1.0) / target.fma_units
    if stage.intrinsic:
        intrinsic = INTRINSICS[stage.intrinsic]
        each = intrinsic.cycles_on(target) + _OPERAND_SUM * max(len(work.loads) - len(intrinsic.layouts), 0)
    loads = sum(_accesses(x, copies, vector, lanes) for x in work.loads) / max(formulas / 4, 1)
    stores = _accesses(work.store, copies, vector, lanes)
    if not work.reduces and any(_is_crossed(x, copies, vector) for x in work.streams):
        loads, stores = _SHUFFLES * count, count
    late = sum(_accesses(x, copies, vector, lanes) for x in work.loads if _is_late(x, work, target))
    steps = count / results if work.reduces else 0
    spills = max(results * len(stage.tensor.dtypes) + 2 - (target.vector_registers or 12), 0) * steps
    computing = count * each + widening / target.fma_units
    if target.backend.loads_first and work.reduces:
        spills = max(spills, results + loads - target.vector_registers)
    busiest = max(computing, (loads + spills) / target.fma_units, _LATENCY * steps, stores / work.held + spills)
    return Trip(busiest + _LATE * late + (0.05 * loads + 0.4 + (stores + 12 * work.reduces) / work.held), copies, loads)


prices = partial(on_cores, _trip)


def _widening(stream: Stream, dtype: DType, vector: NestLoop | None, target: Target) -> float:
    """The multiply-adds that one load's conversion displaces. Zen 3 converts float16 in its other pipes."""
    spreading = 0.0 if vector and vector.var in stream.offset.axes else 1.0
    if dtype is DType.BFLOAT16:
        return spreading + (2.0 if target.vector_bits > 256 else 1.0)
    converts = target.has("f16c") or target.has("vfp4") or target.architecture == "aarch64"
    return spreading + (0.0 if target.cpu == "znver3" else 1.0 if converts else 10.0)


def _is_crossed(stream: Stream, copies: Mapping[Axis, int], vector: NestLoop | None) -> bool:
    """Whether its words lie along a tile's unrolled rows, so that they are transposed in registers."""
    steps = stream.offset.terms
    is_apart = vector is not None and steps.get(vector.var, 0) >= 4 and stream.buffer.item == 4
    return is_apart and any(count >= 4 and steps.get(axis) == 1 for axis, count in copies.items())


def _is_late(stream: Stream, work: Work, target: Target) -> bool:
    """Whether a long sum strides through more than the second cache keeps, which no core fetches ahead in time."""
    if work.held < _LONG_SUM or stream.buffer.constant or len(target.caches) < 2:
        return False
    step = stream.offset.terms.get(work.running[-1].var, 0) * stream.buffer.item
    return step > 8 * target.cache_line and step * work.held > target.caches[1].bytes / 2


def _accesses(stream: Stream, copies: Mapping[Axis, int], vector: NestLoop | None, lanes: int) -> float:
    """The instructions for a stream in one trip."""
    offset, along = stream.offset, vector.var if vector else None
    unrolled = [(x, n) for x, n in copies.items() if n > 1 and x in offset.axes and x is not along]
    count = distinct([(abs(offset.terms.get(x, 0)), n) for x, n in unrolled])
    if along is None or along not in offset.axes:
        return count
    count *= copies[along]
    if stream.buffer.packed:
        return count
    if any(atom is not along and along in (axes := atom_axes(atom)) and len(axes) > 1 for atom in offset.terms):
        return count * 4.0 * lanes
    stride = abs(offset.terms.get(along, 1))
    return count * (1.0 if stride == 1 else 4.0 if stride == 2 else 2.0 * min(lanes, along.extent))


@lru_cache(maxsize=1024)
def register_tiles(
    rows: int,
    columns: int,
    lanes: int,
    registers: int,
    target: Target,
    *,
    shared_rows: bool,
    taps: int,
    grain: int,
    width_cost: float,
    depth: float,
) -> list[tuple[int, int]]:
    """`(rows, vectors)` that fit in the registers, the fastest first, by the price of one step of the sum.

    With `shared_rows`, each step loads one value a row and one a vector, as a matrix product does; without, it loads
    one for each result, and `taps` neighbouring rows share it. A tile's width must divide `grain`, or be a multiple;
    with a grain of 0, it takes all the columns. What is lost between two tiles is shared by `depth` steps.
    """
    vectors, units = -(-columns // lanes), target.fma_units
    held = 2 * taps if taps <= 3 else taps + 1  # A long window gains more from a tall tile than it loses to spills.

    def cycles(height: int, width: int) -> float:
        loads = height + width if shared_rows else (height + 2 * taps - 1) * width / taps
        gap = _ZEN3_GAP if target.cpu == "znver3" and (height * width > _LATENCY * units or width > 2) else 0
        return max(height * width / units, loads / units, _LATENCY) + 0.08 * loads + 0.1 + gap / max(depth, 1)

    @cache
    def total(tile: tuple[int, int]) -> float:
        tight = 1.02 if tile[0] * tile[1] + tile[1] + 1 >= registers else 1.0
        return tight * (1 + width_cost * tile[1]) * with_remainders(cycles, (rows, vectors), tile)

    def loads_fit(height: int, width: int) -> bool:
        loads = height + width if shared_rows else (height + 2 * taps - 1) * width
        return not target.backend.loads_first or height * width <= max(registers - loads, 2)

    tiles = [
        (height, width)
        for height in range(1, min(rows, registers) + 1)
        for width in range(1, min(vectors, 8) + 1)
        if height * width + (min(width, height) + 1 if shared_rows or height > 1 else 1) <= registers
        and (height == 1 or height * width + width + 1 <= registers)
        and loads_fit(height, width)
        and (shared_rows or height * width <= _MOST_UNSHARED)
        and (taps == 1 or height == 1 or (height + held) * width <= registers)
        and (width == vectors or (grain and (grain % (width * lanes) == 0 or width * lanes % grain == 0)))
    ] or [(1, 1)]
    tiles.sort(key=total)
    return [tile for tile in tiles if total(tile) <= 1.35 * total(tiles[0])][:10]
