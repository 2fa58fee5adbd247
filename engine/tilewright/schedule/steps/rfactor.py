"""Turning a reducing loop into a spatial one, which can then be vectorized or run in parallel.

sum[i] += x[i, r.0*8 + r.1]   ->   sum.rf[i, f] += x[i, r.0*8 + f]
                                   sum[i] += sum.rf[i, r]
"""

from dataclasses import dataclass, replace

from tilewright.errors import IllegalStep
from tilewright.schedule.affine import Affine
from tilewright.schedule.stage import Annotation, LoopKind, Role, Stage, derived_extents, derived_values
from tilewright.schedule.state import State
from tilewright.tensor import Axis, Reduce, Tensor, substitute, te


@dataclass(frozen=True)
class Rfactor:
    """The new stage `STAGE.rf` keeps one partial result for each iteration of the loop, along a new last axis."""

    stage: str
    loop: str

    def apply(self, state: State) -> State:
        stage = state.computation(self.stage)
        tensor, body = stage.tensor, stage.tensor.body
        if stage.loop(self.loop).kind is not LoopKind.REDUCE or not isinstance(body, Reduce):
            raise IllegalStep(f"{self.loop} does not reduce, so there is nothing to factor out")
        _check(state, stage)
        extents = derived_extents(stage.relations, {x.name: x.length for x in (*tensor.axes, *body.axes)})
        reducing = [loop.name for loop in stage.loops if loop.kind is LoopKind.REDUCE]
        factored = [name for name in (stage.name, *stage.parents) if state[name].role is Role.PARTIALS]
        kept = Axis.over("f" * (1 + len(factored)), extents[self.loop])
        others = [name for name in reducing if name != self.loop]
        over = {name: Axis.over(f"r{number}", extents[name]) for number, name in enumerate(others)}
        leaves = {name: Affine.of(axis) for name, axis in {**over, self.loop: kept}.items()}
        positions, guards = derived_values(stage.relations, extents, leaves)
        values = substitute(body.values, {axis: positions[axis.name].to_expr() for axis in body.axes})
        inside = te.all_of(guard.to_expr() >= 0 for guard in guards)
        values = tuple(te.select(inside, value, unit) for value, unit in zip(values, body.identity, strict=True))
        partial = Tensor(
            partials_of(stage.name),
            (*tensor.shape, kept.length),
            tensor.dtypes,
            (*tensor.axes, kept),
            replace(body, axes=tuple(over.values()), values=values),
            label=tensor.label,
        )
        last = Axis.over("r", kept.length)
        totals = tuple(partial.load((*tensor.axes, last), field) for field in range(len(values)))
        final = stage.computing(replace(tensor, body=replace(body, axes=(last,), values=totals)))
        return state.with_stage(final, before=stage.child(partial, Role.PARTIALS, stage.site))


def partials_of(stage: str) -> str:
    """The new stage's name."""
    return f"{stage}.rf"


def _check(state: State, stage: Stage) -> None:
    if partials_of(stage.name) in state:
        raise IllegalStep(f"{stage.name} is already factored; factor {partials_of(stage.name)} instead")
    if any(loop.extent is None for loop in stage.loops):
        raise IllegalStep(f"fill the tile sizes of {stage.name} before rfactor")
    spatial = [loop.name for loop in stage.loops if loop.kind is not LoopKind.REDUCE]
    marked = any(loop.annotation is not Annotation.NONE for loop in stage.loops)
    hosts = any(site.stage == stage.name for site in state.attached)
    if marked or hosts or sorted(spatial) != sorted(axis.name for axis in stage.tensor.axes):
        raise IllegalStep(f"rfactor replaces the loops of {stage.name}, so only its reducing loops may change first")
