"""Finds the tuned workload that most resembles another, so that a new shape starts from its choices."""

import difflib
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.errors import UserError
from tilewright.rules.draft import Aliases
from tilewright.schedule.steps.cache import cache_of
from tilewright.schedule.steps.rfactor import partials_of
from tilewright.tensor import Dag, Expr, Shape, Workload, axes_in, operations, points, role_of
from tilewright.variants.variant import variant

_LIGHT_ENDING = 3
"""Operations, as of a bias, a residual and a Relu. Requantizing takes more, and can change which variant is best."""


@dataclass(frozen=True)
class _Outline:
    """A workload's heaviest stage."""

    pattern: tuple[object, ...]
    """Its types, and which axes each load follows. Choices carry over only within one pattern."""
    extents: tuple[int, ...]
    layouts: frozenset[str]
    stages: int
    operands: tuple[Shape, ...]


def nearest(workload: Workload, others: Iterable[Workload]) -> list[Workload]:
    """The others that compute in the same pattern, nearest first."""
    ours = _outline(workload)
    outlines = {other: _outline(other) for other in others if other != workload}
    kin = {other: _distance(ours, it) for other, it in outlines.items() if ours and it and it.pattern == ours.pattern}
    return sorted(kin, key=kin.__getitem__)


def main_work(workload: Workload) -> object:
    """Equal for workloads that differ only in their layouts, or in what is fused to their heaviest stage."""
    outline = _outline(workload)
    return (outline.pattern, outline.extents, outline.operands) if outline else workload


def ranked_work(workload: Workload) -> object:
    """Equal for workloads that differ only in a light ending, which leaves their variants in the same order."""
    dag, last = workload.dag, max(workload.dag.stages, key=points)
    work = Dag(dag.inputs, (last,))
    ending = [stage for stage in dag.stages if stage not in work.stages]
    is_elementwise = all(isinstance(stage.body, Expr) and stage.shape == last.shape for stage in ending)
    if dag.symbols or not is_elementwise or sum(map(operations, ending)) > _LIGHT_ENDING:
        return workload
    read = tuple(tensor for tensor in dag.inputs if work.consumers[tensor])
    return Workload.of(Dag(read, (last,))), tuple((x.dtypes, x.storage) for x in dag.outputs)


def aliases(workload: Workload, origin: Workload, name: str) -> Aliases:
    """Choices name their stages, which are numbered: one more operand or one more stage moves all later numbers."""
    theirs, ours = (variant(each, name).dag.tensors for each in (origin, workload))
    old, new = ([(role_of(t.body, t.constant), t.rank, len(t.reduce_axes)) for t in ts] for ts in (theirs, ours))
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    matched = {ours[b + n]: [theirs[a + n]] for a, b, size in blocks for n in range(size) if a + n < len(theirs) - 1}
    matched.setdefault(ours[-1], []).append(theirs[-1])  # a kernel's tiles go by the name of its last stage
    namings = (str, cache_of, partials_of)  # a stage itself, and those that steps make of it
    return {named(t.name): [named(x.name) for x in matched.get(t, ())] for t in ours for named in namings}


def _distance(ours: _Outline, theirs: _Outline) -> float:
    shapes = sum(abs(math.log2(a / b)) for a, b in zip(ours.extents, theirs.extents, strict=True))
    return shapes + len(ours.layouts ^ theirs.layouts) + 0.25 * abs(ours.stages - theirs.stages)


@functools.lru_cache(maxsize=4096)
def _outline(workload: Workload) -> _Outline | None:
    try:
        dag = workload.dag
    except UserError:
        return None
    stage = max(dag.stages, key=points)
    axes = (*stage.axes, *stage.reduce_axes)
    follows = [tuple(axis in axes_in(load) for axis in axes) for load in stage.loads()]
    pattern = (stage.dtypes, stage.rank, len(axes), frozenset(follows))
    layouts = frozenset(str(tensor.storage) for tensor in (*dag.inputs, *dag.outputs) if not tensor.constant)
    operands = tuple(load.tensor.bounds for load in stage.loads())
    return _Outline(pattern, tuple(max(1, axis.extent) for axis in axes), layouts, len(dag.stages), operands)
