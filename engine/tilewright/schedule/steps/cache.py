"""Adding a copy between a tensor and its readers, or between a computation and its result.

The copy can then be computed at a loop, where it is small, and stored in the order of its own loops.
"""

from dataclasses import dataclass, replace

from tilewright.errors import IllegalStep
from tilewright.schedule.stage import Role, Scope, Stage
from tilewright.schedule.state import State
from tilewright.tensor import Axis, Earlier, Scan, Scatter, Tensor, axis_names, redirected


@dataclass(frozen=True)
class CacheRead:
    """`readers` read the new stage `STAGE.local` or `STAGE.shared` in place of the stage."""

    stage: str
    readers: tuple[str, ...]
    scope: str = "local"

    def apply(self, state: State) -> State:
        stage = state[self.stage]
        source = stage.tensor
        name = _cache_name(state, source, self.scope)
        if isinstance(source.body, Earlier):
            raise IllegalStep(f"{source.name} is still being written, so it cannot be copied")
        if not self.readers:
            raise IllegalStep(f"name the stages that should read the copy of {source.name}")
        axes = tuple(map(Axis.over, axis_names(source.rank), source.shape))
        copy = Tensor(name, source.shape, source.dtypes, axes, source[axes], label=source.label)
        readers = []
        for reader in map(state.__getitem__, self.readers):
            if source.name not in reader.sources:
                raise IllegalStep(f"{reader.name} does not read {source.name} directly")
            old = {load.tensor: copy for load in reader.tensor.loads() if load.tensor.name == source.name}
            sources = tuple(name if other == source.name else other for other in reader.sources)
            readers.append(reader._replace(tensor=redirected(reader.tensor, old), sources=sources))
        site = stage.site or state.scan_around(stage.name)
        return state.with_stage(*readers, before=stage.child(copy, Role.READ_CACHE, site, Scope(self.scope)))


@dataclass(frozen=True)
class CacheWrite:
    """The new stage `STAGE.local` or `STAGE.shared` does the work, and the stage copies its result."""

    stage: str
    scope: str = "local"

    def apply(self, state: State) -> State:
        stage = state.computation(self.stage)
        tensor = stage.tensor
        name = _cache_name(state, tensor, self.scope)
        if isinstance(tensor.body, Scan | Scatter):
            raise IllegalStep(f"{stage.name} reads what it has written, so it cannot write to a cache")
        if stage.loops != Stage.of(tensor).loops or any(site.stage == stage.name for site in state.attached):
            raise IllegalStep(
                f"cache_write replaces the loops of {stage.name}, so it must come before steps that use them"
            )
        work = replace(tensor, name=name, layout=None)
        copy = stage.computing(replace(tensor, body=work[tensor.axes]))._replace(alignments=stage.alignments)
        return state.with_stage(copy, before=stage.child(work, Role.WRITE_CACHE, stage.site, Scope(self.scope)))


def cache_of(stage: str, scope: str = "local") -> str:
    """The name that either step gives its new stage."""
    return f"{stage}.{scope}"


def _cache_name(state: State, tensor: Tensor, scope: str) -> str:
    if scope not in list(Scope):
        raise IllegalStep(f"'{scope}' is not a scope; choose one of {', '.join(Scope)}")
    if len(tensor.dtypes) > 1:
        raise IllegalStep(f"{tensor.name} has several fields, and a cache holds one")
    name = cache_of(tensor.name, scope)
    if name in state:
        raise IllegalStep(f"{tensor.name} already has the cache {name}")
    return name
