"""One tensor of the DAG, with all that has been decided about its loops and its place."""

from dataclasses import dataclass
from enum import StrEnum

from tilewright.errors import IllegalStep
from tilewright.schedule.loops import Loop, LoopKind, Relation
from tilewright.tensor.expr import Scan, Tensor


class Scope(StrEnum):
    """Who sees an intermediate tensor. Only GPUs tell the two apart."""

    LOCAL = "local"  # one thread
    SHARED = "shared"  # the threads of a block


@dataclass(frozen=True, slots=True)
class Site:
    """The top of a loop's body."""

    stage: str
    loop: str


@dataclass(frozen=True, slots=True)
class Alignment:
    """The stride of `axis` is padded until it leaves `offset` when divided by `factor`."""

    axis: str
    factor: int
    offset: int


@dataclass(frozen=True, slots=True)
class Stage:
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

    @staticmethod
    def of(tensor: Tensor, site: Site | None = None) -> "Stage":
        """The stage with one loop for each axis."""
        loops = [Loop(axis.name, axis.extent, LoopKind.SPATIAL) for axis in tensor.axes]
        loops += [Loop(axis.name, axis.extent, LoopKind.REDUCE) for axis in tensor.reduce_axes]
        if isinstance(tensor.body, Scan):
            loops[0] = Loop(loops[0].name, loops[0].extent, LoopKind.SPECIAL)
        sources = tuple(dict.fromkeys(load.tensor.name for load in tensor.loads()))
        return Stage(tensor, sources, tuple(loops), site=site)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def is_placeholder(self) -> bool:
        return not self.tensor.is_computed

    @property
    def has_loops(self) -> bool:
        return self.tensor.is_computed and not self.inlined

    @property
    def is_untouched(self) -> bool:
        """Whether the loops are still the tensor's axes, in order and with no annotation."""
        return self.loops == Stage.of(self.tensor).loops

    def position(self, loop: str) -> int:
        for position, candidate in enumerate(self.loops):
            if candidate.name == loop:
                return position
        raise IllegalStep(f"{self.name} has no loop '{loop}'; its loops are {', '.join(x.name for x in self.loops)}")

    def loop(self, name: str) -> Loop:
        return self.loops[self.position(name)]
