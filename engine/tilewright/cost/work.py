"""The analytic model: each stage's arithmetic and the memory that it moves, read from its loops with no lowering.

Nothing here knows a machine. Each back end puts its own prices on this description.
It only has to rank schedules roughly: its features go to the learned model, which corrects it.
"""

import math
import pkgutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, takewhile
from typing import NamedTuple

from tilewright.schedule import Affine, Annotation, Body, LoopKind, State, atom_axes, parameters_in
from tilewright.schedule.nests import Nest, NestLoop, nests
from tilewright.schedule.regions import Storage
from tilewright.targets import Target
from tilewright.tensor import Axis, DType, Op, Opcode, Reduce, on_data

_DESCRIBED_PARTS = 4


class Arithmetic(NamedTuple):
    """What a stage does at one point."""

    operations: Mapping[tuple[Opcode, bool], int]
    """Those on data, by their code and by whether they give a float. The combining of a reduction is not among them."""
    formulas: int
    """The most that one pick chooses between. Each unrolled copy keeps only its own."""
    selects: bool
    fused: int
    """The additions of floats that a multiplication joins, in one instruction."""

    def cost(self, prices: Mapping[Opcode, float]) -> float:
        """An operation that has no price costs 1."""
        return sum(count * prices.get(code, 1) for (code, _), count in self.operations.items())


class Buffer(NamedTuple):
    name: str
    storage: Storage
    dtype: DType
    resident: int
    """Its bytes, if it is the kernel's own: it never leaves a cache that holds it."""
    constant: bool
    packed: bool
    prefetched: bool

    @property
    def item(self) -> int:
        return self.dtype.bytes


class Stream(NamedTuple):
    """One load or store of a stage."""

    buffer: Buffer
    offset: Affine

    def footprint(self, moving: Set[Axis]) -> int:
        """The bytes that it touches while the `moving` loops run: overlapping steps count once."""
        steps = []
        for atom, factor in self.offset.terms.items():
            if isinstance(atom, Axis):
                if atom in moving:
                    steps.append((abs(factor), atom.extent))
            elif not (axes := atom_axes(atom)).isdisjoint(moving):
                steps.append((abs(factor), Affine({atom: 1}).relaxed(axes - moving)[1] + 1))
        return distinct(steps) * self.buffer.item


@dataclass(frozen=True, eq=False)
class Work:
    """One stage's statement, in all the loops around it."""

    nest: Nest
    arithmetic: Arithmetic
    loads: tuple[Stream, ...]
    store: Stream
    loops: tuple[NestLoop, ...]
    """Those that repeat, outermost first, the hosts' among them."""
    running: tuple[NestLoop, ...]
    """The same, without the stage's own that are written out. One trip of them runs all of those."""
    reducing: frozenset[Axis]
    held: int
    """The trips for which results stay in registers."""
    useful: float
    """The share of iterations that the guards let through."""
    fresh: float
    """The share that is left where it slides, or a stage around it does. The rest costs nothing."""

    @property
    def streams(self) -> tuple[Stream, ...]:
        return (*self.loads, self.store)

    @property
    def reduces(self) -> bool:
        return isinstance(self.nest.stage.tensor.body, Reduce)

    def loop_marked(self, *annotations: Annotation) -> NestLoop | None:
        return next((loop for loop in self.nest.loops if loop.annotation in annotations), None)

    def copies(self, lanes: int) -> dict[Axis, int]:
        """How often each of the stage's static loops repeats its instructions, with vectors of so many lanes."""
        widths = {Annotation.UNROLL: 1, Annotation.VECTORIZE: lanes}
        static = (loop for loop in self.nest.loops if loop.annotation.is_static)
        return {x.var: -(-x.extent // widths[x.annotation]) if x.annotation in widths else 1 for x in static}

    def results(self, copies: Mapping[Axis, int]) -> int:
        """The registers of results among those copies."""
        return math.prod(count for var, count in copies.items() if var not in self.reducing)

    def traffic(self, capacities: Sequence[int]) -> list[float]:
        """The bytes that enter each cache: what fits in it is loaded once for each trip of the loops outside."""
        kinds = {(x.offset.axes, x.buffer.resident, x.buffer.constant, x.buffer.prefetched): x for x in self.streams}
        streams, found = list(kinds.values()), []
        levels = self._footprints(streams)
        trips, sizes = next(levels)
        for capacity in capacities:
            missing = [not 0 < x.buffer.resident <= capacity / 3 for x in streams]
            while any(missing) and sum(sizes) <= 0.75 * capacity and (wider := next(levels, None)):
                trips, sizes = wider
            found.append(trips * sum(compress(sizes, missing)) * self.useful * self.fresh)
        return found

    def _footprints(self, streams: Sequence[Stream]) -> Iterator[tuple[int, list[int]]]:
        """From the statement outwards, one loop at a time: how often that much runs, and the bytes of each stream."""
        trips, sizes = math.prod(loop.extent for loop in self.loops), [x.buffer.item for x in streams]
        moving: set[Axis] = set()
        yield trips, sizes
        for loop in reversed(self.loops):
            moving.add(loop.var)
            trips //= loop.extent
            sizes = [
                x.footprint(moving) if loop.var in x.offset.axes else n for x, n in zip(streams, sizes, strict=True)
            ]
            yield trips, sizes


def describe(state: State) -> dict[str, Work]:
    """For the stages that have loops, producers first."""
    bound, buffers = nests(state), {}
    for name, storage in bound.storage.items():
        stage = state[name]
        dtype, own = stage.tensor.dtype, not stage.is_placeholder and not state.is_output(name)
        resident = storage.size * dtype.bytes * own
        prefetched = stage.prefetched or stage.streamed
        buffers[name] = Buffer(name, storage, dtype, resident, stage.tensor.constant, stage.packed, prefetched)
    slides = {name: nest.slide for name, nest in bound.stages.items() if nest.slide}

    def fresh(name: str) -> float:
        """A guest is spared only inside the loop that decides what its host skips."""
        outer, hosts = {x.var for x in bound.stages[name].outer}, [site.stage for site in state.sites_around(name)]
        around = [slides[x] for x in hosts if x in slides and slides[x].guard.axes <= outer]
        return math.prod(x.share for x in (*around, *filter(None, [slides.get(name)])))

    return {
        name: _work(nest, tuple(buffers[access.tensor] for access in nest.accesses), buffers[name], fresh(name))
        for name, nest in bound.stages.items()
    }


@lru_cache(maxsize=1024)  # the candidates of one search differ in few stages
def _work(nest: Nest, read: tuple[Buffer, ...], written: Buffer, fresh: float) -> Work:
    loads = tuple(
        Stream(x, _at_greatest(x.storage.offset(y.indices))) for x, y in zip(read, nest.accesses, strict=True)
    )
    loops = tuple(loop for loop in (*nest.outer, *nest.loops) if loop.extent > 1)
    running = tuple(x for x in loops if x.stage != nest.stage.name or not x.annotation.is_static)
    reducing = frozenset(loop.var for loop in nest.loops if loop.kind is not LoopKind.SPATIAL)
    held = math.prod(loop.extent for loop in takewhile(lambda loop: loop.var in reducing, reversed(running)))
    store = Stream(written, _at_greatest(written.storage.offset(nest.index)))
    return Work(nest, _arithmetic(nest.body), loads, store, loops, running, reducing, held, _useful(nest), fresh)


@lru_cache(maxsize=1024)
def _arithmetic(body: Body) -> Arithmetic:
    operations = [node for node in body.nodes if isinstance(node, Op)]
    return Arithmetic(
        Counter((node.code, node.dtype.is_float) for node in on_data(body.nodes)),
        max((len(node.args) - 1 for node in operations if node.code is Opcode.PICK), default=0),
        any(node.code is Opcode.SELECT for node in operations),
        sum(map(_is_multiply_add, on_data(body.nodes))),
    )


def _is_multiply_add(node: Op) -> bool:
    multiplies = any(isinstance(x, Op) and x.code is Opcode.MUL for x in node.args)
    return node.code is Opcode.ADD and node.dtype.is_float and multiplies


def _at_greatest(form: Affine) -> Affine:
    """The work is that of one call, with each size that varies at its bound."""
    return form.substituted({size: Affine(const=size.extent - 1) for size in parameters_in(form.axes)})


def _useful(nest: Nest) -> float:
    shares: dict[frozenset[Axis], float] = {}
    for guard in nest.guards[: -1 if nest.slide else None]:
        low, high = _at_greatest(guard).bounds
        loops = guard.axes - parameters_in(guard.axes)
        shares[loops] = min(shares.get(loops, 1.0), max(high + 1, 1) / (high - low + 1))
    return math.prod(shares.values())


def distinct(steps: Sequence[tuple[int, int]]) -> int:
    """The places that loops reach, each given as its step and its extent. A step of 0 stands for an irregular one."""
    unit = math.gcd(*[step for step, _ in steps])
    count = reach = irregular = 1
    for step, extent in sorted(steps):
        if step:
            reach += step // unit * (extent - 1)
            count = min(count * extent, reach)
        else:
            irregular *= extent
    return count * irregular


class Price(NamedTuple):
    """What a back end's `prices(works, target, threads)` returns."""

    cycles: float
    parts: Sequence[Sequence[float]]
    """The features of each stage or launch, the most important first."""


def estimate(state: State, target: Target, threads: int) -> tuple[float, tuple[float, ...]]:
    """Seconds, and features."""
    price: Price = pkgutil.resolve_name(target.backend.prices)(describe(state), target, threads)
    whole = [math.log(price.cycles), math.log1p(state.origin.flops), math.log1p(state.origin.bytes), len(price.parts)]
    parts = [*price.parts, *[[0.0] * len(price.parts[0])] * _DESCRIBED_PARTS][:_DESCRIBED_PARTS]
    return price.cycles / target.clock_hz, (*whole, *(x for part in parts for x in part))
