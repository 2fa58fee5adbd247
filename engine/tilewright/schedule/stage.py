"""One tensor of the DAG: its place, its loops, and the splits and fusions that derive them from its axes."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from tilewright.errors import IllegalStep
from tilewright.schedule.affine import Affine
from tilewright.tensor import Scan, Size, Tensor


class LoopKind(StrEnum):
    SPATIAL = "spatial"
    REDUCE = "reduce"
    MIXED = "mixed"
    SPECIAL = "special"  # the steps of a scan, which run in order


class Annotation(StrEnum):
    NONE = "none"
    UNROLL = "unroll"
    VECTORIZE = "vectorize"
    PARALLEL = "parallel"
    VTHREAD = "vthread"
    BLOCK_X = "block.x"
    BLOCK_Y = "block.y"
    BLOCK_Z = "block.z"
    THREAD_X = "thread.x"
    THREAD_Y = "thread.y"
    THREAD_Z = "thread.z"
    TENSORIZED = "tensorized"

    @property
    def is_thread(self) -> bool:
        return self in (Annotation.THREAD_X, Annotation.THREAD_Y, Annotation.THREAD_Z)

    @property
    def is_binding(self) -> bool:
        return self not in _UNBOUND

    @property
    def is_static(self) -> bool:
        """Whether the loop's index is known while its code is written."""
        return self in _STATIC


_STATIC = {Annotation.UNROLL, Annotation.VECTORIZE, Annotation.TENSORIZED}
_UNBOUND = {Annotation.NONE, Annotation.PARALLEL, *_STATIC}


class Loop(NamedTuple):
    name: str
    extent: int | None
    """With the stage at the root; None while a tile size is unfilled. `nests` gives the extents in place."""
    kind: LoopKind
    annotation: Annotation = Annotation.NONE
    origins: tuple[str, ...] = ()
    """The loops that this one was split or fused from."""
    axes: tuple[str, ...] = ()
    """The tensor's axes that it runs over, in whole or in part."""
    level: int | None = None
    """Its place among the parts of a split, with 0 outermost. None for an axis or a fusion."""


class Division(NamedTuple):
    """`whole` is split into `parts`; `factors` are the extents of all but the outermost."""

    whole: str
    parts: tuple[str, ...]
    factors: tuple[int | None, ...]

    @property
    def tile(self) -> int:
        return math.prod(factor or 1 for factor in self.factors)


class Fusion(NamedTuple):
    whole: str
    parts: tuple[str, ...]


Relation = Division | Fusion


def derived_extents(relations: Sequence[Relation], roots: Mapping[str, int]) -> dict[str, int]:
    """The extent of every loop, from those of the axes, which may vary. A fused loop among `roots` keeps its own."""
    extents = dict(roots)
    for relation in relations:
        if isinstance(relation, Division):
            sizes = (
                (extents[relation.whole] + relation.tile - 1) // relation.tile,
                *(factor or 1 for factor in relation.factors),
            )
            extents.update(zip(relation.parts, sizes, strict=True))
        elif relation.whole not in roots and all(part in extents for part in relation.parts):
            extents[relation.whole] = math.prod(extents[part] for part in relation.parts)
    return extents


def derived_values(
    relations: Sequence[Relation], extents: Mapping[str, int], leaves: Mapping[str, Affine]
) -> tuple[dict[str, Affine], list[Affine]]:
    """The value of every loop from those of the leaves, and the guards (each >= 0) that cut off tiles' overhang."""
    values, guards = dict(leaves), []
    for relation in reversed(relations):
        if isinstance(relation, Division):
            values[relation.whole] = joined([values[p] for p in relation.parts], [extents[p] for p in relation.parts])
            guards.append(below(values[relation.whole], extents[relation.whole]))
        elif all(part in extents for part in relation.parts):
            digits = digits_of(values[relation.whole], [extents[part] for part in relation.parts])
            values.update(zip(relation.parts, digits, strict=True))
    return values, [guard for guard in guards if guard.bounds[0] < 0]


def joined(digits: Sequence[Affine], extents: Sequence[int]) -> Affine:
    """The row-major position of `digits`."""
    if any(isinstance(extent, Size) for extent in extents[1:]):
        return joined(digits[:-1], extents[:-1]) * extents[-1] + digits[-1]
    return Affine.sum((digit, math.prod(extents[place + 1 :])) for place, digit in enumerate(digits))


def below(position: Affine, extent: int) -> Affine:
    """The guard for `position < extent`."""
    return position * -1 + (Affine.of_size(extent - 1) if isinstance(extent, Size) else extent - 1)


def digits_of(position: Affine, extents: Sequence[int]) -> list[Affine]:
    """The inverse of `joined`."""
    digits = []
    for extent in reversed(extents[1:]):
        position, digit = position.divided(extent if isinstance(extent, Size) else max(extent, 1))
        digits.append(digit)
    return [position, *reversed(digits)]


class Scope(StrEnum):
    """Who sees an intermediate tensor. Only GPUs tell the two apart."""

    LOCAL = "local"  # one thread
    SHARED = "shared"  # the threads of a block


class Role(StrEnum):
    """Why a stage exists."""

    ORIGINAL = "original"  # it is in the DAG
    READ_CACHE = "read cache"
    WRITE_CACHE = "write cache"
    PARTIALS = "partial results"


class Site(NamedTuple):
    """The top of a loop's body."""

    stage: str
    loop: str


class Alignment(NamedTuple):
    """The stride of `axis` is padded until it leaves `offset` when divided by `factor`."""

    axis: str
    factor: int
    offset: int


class Stage(NamedTuple):
    tensor: Tensor
    """Its loads refer to other stages by their tensors' names."""
    sources: tuple[str, ...]
    loops: tuple[Loop, ...]
    relations: tuple[Relation, ...] = ()
    site: Site | None = None
    """Where the stage is computed; None at the root, or when inlined."""
    inlined: bool = False
    scope: Scope = Scope.LOCAL
    auto_unroll: int = 0
    alignments: tuple[Alignment, ...] = ()
    intrinsic: str | None = None
    packed: bool = False
    prefetched: bool = False
    streamed: bool = False
    slides: bool = False
    role: Role = Role.ORIGINAL
    parents: tuple[str, ...] = ()
    """For a stage that a step has added: the one that it was made from, then that one's, back to the DAG."""

    @staticmethod
    def of(tensor: Tensor, site: Site | None = None) -> "Stage":
        """The stage with one loop for each axis."""
        loops = [Loop(axis.name, axis.extent, LoopKind.SPATIAL, axes=(axis.name,)) for axis in tensor.axes]
        loops += [Loop(axis.name, axis.extent, LoopKind.REDUCE, axes=(axis.name,)) for axis in tensor.reduce_axes]
        if isinstance(tensor.body, Scan):
            loops[0] = loops[0]._replace(kind=LoopKind.SPECIAL)
        sources = tuple(dict.fromkeys(load.tensor.name for load in tensor.loads()))
        return Stage(tensor, sources, tuple(loops), site=site)

    def child(self, tensor: Tensor, role: Role, site: Site | None, scope: Scope = Scope.LOCAL) -> "Stage":
        return Stage.of(tensor, site)._replace(scope=scope, role=role, parents=(self.name, *self.parents))

    def computing(self, tensor: Tensor) -> "Stage":
        """The same stage in the same place, with another formula and fresh loops."""
        return Stage.of(tensor, self.site)._replace(scope=self.scope, role=self.role, parents=self.parents)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def origin(self) -> str:
        """The stage of the DAG that this one is, or comes from. Both have the label of the model's own tensor."""
        return self.parents[-1] if self.parents else self.name

    @property
    def is_cache(self) -> bool:
        return self.role in (Role.READ_CACHE, Role.WRITE_CACHE)

    @property
    def is_placeholder(self) -> bool:
        return not self.tensor.is_computed

    @property
    def has_loops(self) -> bool:
        return self.tensor.is_computed and not self.inlined

    def position(self, loop: str) -> int:
        for position, candidate in enumerate(self.loops):
            if candidate.name == loop:
                return position
        raise IllegalStep(f"{self.name} has no loop '{loop}'; its loops are {', '.join(x.name for x in self.loops)}")

    def loop(self, name: str) -> Loop:
        return self.loops[self.position(name)]
