"""Bound inference: each stage's loops with the extents that they have in place, and all that they touch.

Lowering, the analytic model and the studio all read a state through this.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from tilewright.errors import IllegalStep
from tilewright.schedule.affine import Affine, AffineForms, Quotient
from tilewright.schedule.long_sums import block_sizes
from tilewright.schedule.regions import Indices, Span, Storage, declared_storage, private_storage, region
from tilewright.schedule.sliding import Slide, slide_of, step_along
from tilewright.schedule.stage import (
    Annotation,
    Division,
    Loop,
    LoopKind,
    Scope,
    Stage,
    below,
    derived_extents,
    derived_values,
    digits_of,
)
from tilewright.schedule.state import Body, State, bodies
from tilewright.tensor import Axis, Load, Scan, Scatter, Size, bounds_of, greatest_of, least_of, room_for

_MOST_COPIES = 1024
"""Unrolling stops here, however it was asked for: beyond it, compiling takes minutes."""
_LONGEST_VECTOR, _STRIP = 128, 32
"""A longer vectorized loop runs in strips: it becomes two loops of one name."""

_Steps = tuple[tuple[Axis, Affine], ...]
"""The step of each enclosing scan."""


@dataclass(frozen=True, slots=True, eq=False)
class NestLoop:
    stage: str
    name: str
    kind: LoopKind
    annotation: Annotation
    """As it takes effect: with automatic unrolling, and with one parallel loop at most on any path."""
    var: Axis
    over_blocks: bool = False
    """Whether each trip sums one block of a long sum. A loop of the same name follows, over the block."""
    busy: Size | None = None
    """If a size that varies may leave some of its trips without work: the most that have any, in a call."""

    @property
    def extent(self) -> int:
        return self.var.extent


class Access(NamedTuple):
    load: Load
    indices: tuple[Affine | None, ...]

    @property
    def tensor(self) -> str:
        return self.load.tensor.name


@dataclass(frozen=True, eq=False)
class Nest:
    stage: Stage
    outer: tuple[NestLoop, ...]
    """The loops of other stages that enclose this one."""
    loops: tuple[NestLoop, ...]
    spans: tuple[Span, ...]
    axes: Mapping[Axis, Affine]
    """The value of each of the tensor's axes, and of the steps of enclosing scans."""
    guards: tuple[Affine, ...]
    """The statement runs where all of these are >= 0."""
    body: Body
    slide: Slide | None = None

    @property
    def index(self) -> tuple[Affine, ...]:
        """The element that the statement writes."""
        return tuple(self.axes[axis] for axis in self.stage.tensor.axes)

    @cached_property
    def forms(self) -> AffineForms:
        return AffineForms(self.axes)

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        return tuple(Access(load, tuple(map(self.forms, load.indices))) for load in self.body.loads)

    @cached_property
    def private_storage(self) -> Storage:
        return private_storage(self.stage, self.spans, self.slide and self.slide.span)

    @property
    def runs(self) -> int:
        """How often the nest is entered."""
        return math.prod(loop.extent for loop in self.outer)


@dataclass(frozen=True, eq=False)
class Nests:
    state: State
    stages: Mapping[str, Nest]
    """For the stages that have loops, producers first."""
    storage: Mapping[str, Storage]


def nests(state: State, *, in_blocks: bool = False) -> Nests:
    """With `in_blocks`, long sums have the further loops that they run in."""
    found = {nest.stage.name: nest for nest in reversed(list(_consumers_first(state, in_blocks)))}
    storage = {tensor.name: declared_storage(tensor) for tensor in (*state.origin.inputs, *state.origin.outputs)}
    for name, nest in found.items():
        if name not in storage:
            storage[name] = nest.private_storage
        if isinstance(body := nest.stage.tensor.body, Scan):
            storage[body.earlier.name] = storage[name]
    return Nests(state, found, storage)


def nest_of(state: State, name: str) -> Nest:
    """One stage's, without the cost of the stages before it."""
    return next(nest for nest in _consumers_first(state, False) if nest.stage.name == name)


def _consumers_first(state: State, in_blocks: bool) -> Iterator[Nest]:
    if not state.is_complete:
        raise IllegalStep("this is a sketch: fill in its tile sizes first")
    found: dict[str, Nest] = {}
    reads: dict[str, list[Indices]] = {}
    for name, body in reversed(list(bodies(state).items())):
        stage = state[name]
        outer, steps = _around(state, stage, found)
        whole = stage.site is None or isinstance(stage.tensor.body, Scan | Scatter)
        read = None if whole or name not in reads else tuple(reads[name])
        hosting = frozenset(site.loop for site in state.attached if site.stage == name)
        nest = _nest(stage, body, read, outer, steps, hosting, in_blocks=in_blocks)
        nest = found[name] = _slid(nest, found[stage.site.stage]) if stage.slides and stage.site else nest
        yield nest
        for access in nest.accesses:
            reads.setdefault(access.tensor, []).append(access.indices)


def _around(state: State, stage: Stage, hosts: Mapping[str, Nest]) -> tuple[tuple[NestLoop, ...], _Steps]:
    if stage.site is None:
        return (), ()
    host = hosts[stage.site.stage]
    last = max(n for n, loop in enumerate(host.loops) if loop.name == stage.site.loop)
    outer = (*host.outer, *host.loops[: last + 1])
    return outer, tuple((state[x.stage].tensor.axes[0], Affine.of(x.var)) for x in outer if x.kind is LoopKind.SPECIAL)


@lru_cache(maxsize=1024)  # a rule asks again after a few steps, and a mutation leaves most stages as they were
def _nest(
    stage: Stage,
    body: Body,
    reads: tuple[Indices, ...] | None,
    outer: tuple[NestLoop, ...],
    steps: _Steps,
    hosting: Set[str],
    *,
    in_blocks: bool,
) -> Nest:
    """`hosting` names the loops at which other stages are computed."""
    axes = dict(steps)
    # The threads of a block fill a shared tensor together, for all of them.
    shared = stage.scope is Scope.SHARED
    fixed = {x.var for x in outer if not (shared and (x.annotation.is_thread or x.annotation is Annotation.VTHREAD))}
    spans = region(stage, reads, fixed)
    reducing = stage.tensor.reduce_axes
    extents = derived_extents(stage.relations, {s.loop: s.length for s in spans} | {a.name: a.length for a in reducing})
    loops = _loops(stage, extents, outer, hosting)
    loops = _in_blocks(stage, loops) if in_blocks else loops
    loops = _with_busy_trips(stage, extents, loops)
    leaves: dict[str, Affine] = {}
    for loop in loops:
        lane = Affine.of(loop.var)
        leaves[loop.name] = leaves[loop.name] * loop.extent + lane if loop.name in leaves else lane
    values, guards = derived_values(stage.relations, extents, leaves)
    guards += [below(x, extents[name]) for name, x in leaves.items() if _overhangs(x, extents[name])]
    for span in spans:
        position = span.start + values[span.loop]
        size = math.prod(span.sizes)
        first, last = span.start.bounds
        guards += [position] * (first < 0) + [below(position, size)] * (
            last + span.extent > bounds_of(size)[0] and span.length != size
        )
        for dimension, digit in zip(span.dimensions, digits_of(position, span.sizes), strict=True):
            axes[stage.tensor.axes[dimension]] = digit
    axes.update({axis: values[axis.name] for axis in reducing})
    static = {loop.var for loop in loops if loop.annotation.is_static}
    return Nest(stage, outer, loops, tuple(spans), axes, tuple(_undivided(guard, static) for guard in guards), body)


@lru_cache(maxsize=256)
def _slid(nest: Nest, host: Nest) -> Nest:
    """It stays as it is, unless each trip of the host's loop follows the one before, and shares a part with it."""
    loop = nest.outer[-1]
    in_order = loop.annotation is Annotation.NONE and loop.kind is LoopKind.SPATIAL
    skips = any((step := step_along(guard, loop.var)) is None or step > 0 for guard in host.guards)
    is_plain = not any(
        x.annotation.is_binding or x.kind is LoopKind.MIXED for x in (*host.outer, *host.loops, *nest.loops)
    )
    slide = slide_of(nest.spans, nest.index, loop.var)
    if slide is None or not in_order or skips or not is_plain or nest.stage.tensor.varies:
        return nest
    static = {x.var for x in nest.loops if x.annotation.is_static}
    return replace(nest, guards=(*nest.guards, _undivided(slide.guard, static)), slide=slide)


def _with_busy_trips(stage: Stage, extents: Mapping[str, int], loops: tuple[NestLoop, ...]) -> tuple[NestLoop, ...]:
    busy = {name: extent for name, extent in extents.items() if isinstance(extent, Size)}
    for split in (x for x in stage.relations if isinstance(x, Division) and x.whole in busy):
        for place, name in enumerate(split.parts):
            tile = math.prod(extents[inner] for inner in split.parts[place + 1 :])
            if isinstance(trips := least_of((busy[split.whole] + tile - 1) // tile, extents[name]), Size):
                busy[name] = trips
    return tuple(replace(x, busy=busy[x.name]) if x.name in busy else x for x in loops) if busy else loops


def _overhangs(index: Affine, extent: int) -> bool:
    return index.bounds[1] >= bounds_of(extent)[0] and room_for(extent) > 0


def _undivided(guard: Affine, static: Set[Axis]) -> Affine:
    """`a + x // d >= 0` as `a*d + x >= 0`, which can be decided for each copy of an unrolled loop in `x`."""
    for atom, sign in guard.terms.items():
        if isinstance(atom, Quotient) and abs(sign) == 1 and not static.isdisjoint(atom.inner.axes):
            by = atom.divisor if isinstance(atom.divisor, int) else greatest_of(atom.divisor.size, 1)
            rest = (guard - Affine({atom: sign})) * by
            return _undivided(rest + atom.inner if sign > 0 else rest + below(atom.inner, by), static)
    return guard


def _loops(
    stage: Stage, extents: Mapping[str, int], outer: Sequence[NestLoop], hosting: Set[str]
) -> tuple[NestLoop, ...]:
    loops: list[NestLoop] = []
    copies, automatic = 1, True
    room = _MOST_COPIES // max(math.prod(x.extent for x in outer if x.annotation is Annotation.UNROLL), 1)
    for loop in reversed(stage.loops):
        extent, annotation = room_for(extents[loop.name]), loop.annotation
        automatic = automatic and (annotation.is_static or not isinstance(extents[loop.name], Size))
        name = f"{stage.name}:{loop.name}" if outer else loop.name
        automatic = automatic and loop.name not in hosting
        if annotation is Annotation.VECTORIZE and extent > _LONGEST_VECTOR:
            loops.append(NestLoop(stage.name, loop.name, loop.kind, annotation, Axis(f"{name}'", _STRIP)))
            extent, annotation, automatic = -(-extent // _STRIP), Annotation.NONE, False
        if annotation is Annotation.NONE and automatic and 1 < extent <= stage.auto_unroll // copies:
            annotation = Annotation.UNROLL
        if annotation is Annotation.UNROLL and copies * extent > room:
            annotation = Annotation.NONE
        if annotation is Annotation.PARALLEL and any(x.annotation is annotation for x in outer):
            annotation = Annotation.NONE
        if annotation.is_static:
            copies *= max(extent if annotation is Annotation.UNROLL else extent // 8, 1)
        automatic = automatic and (annotation.is_static or extent == 1)
        loops.append(NestLoop(stage.name, loop.name, loop.kind, annotation, Axis(name, extent)))
    return tuple(reversed(loops))


def _in_blocks(stage: Stage, loops: Sequence[NestLoop]) -> tuple[NestLoop, ...]:
    plain = [Loop(x.name, x.extent, x.kind, x.annotation) for x in loops]
    result: list[NestLoop] = []
    for loop, sizes in zip(loops, block_sizes(stage, plain), strict=True):
        extents = [*sizes, -(-loop.extent // math.prod(sizes))]
        parts = [
            replace(loop, var=Axis(loop.var.name + "'" * (len(extents) - 1 - level), extent), over_blocks=level > 0)
            for level, extent in enumerate(extents)
        ]
        result += parts[::-1] if sizes else [loop]
    return tuple(result)
