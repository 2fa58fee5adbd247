"""Hand edits: the steps that could apply to a loop or a stage, each with the reason if it does not."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.errors import IllegalStep, UserError
from tilewright.intrinsics import INTRINSICS
from tilewright.rules.custom import rule_names
from tilewright.schedule import Schedule, State, Step, step_from_json, step_text, steps
from tilewright.schedule.nests import nest_of, nests
from tilewright.schedule.stage import Annotation, Division, Loop, Site, Stage
from tilewright.targets import Target
from tilewright.tensor import Workload
from tilewright.variants.variant import variant_names

__all__ = ["Suggestion", "checked", "moved", "rule_names", "step_from_text", "suggestions", "variant_names"]

MOST_SPLITS = 12

_Offer = tuple[str, str, Step] | tuple[str, str, Step, Site]


@dataclass(frozen=True)
class Suggestion:
    group: str
    title: str
    step: Step
    refusal: str
    """Empty if the step is legal."""
    names: Site | None = None
    """The other loop that the title names. Its loop is empty if the title names a stage."""


def suggestions(state: State, stage: str, loop: str | None, target: Target) -> list[Suggestion]:
    """The steps on the loop, if one is named, and then those on its stage."""
    offers = [*(_on_loop(state, state[stage], loop, target) if loop else ()), *_on_stage(state, state[stage], target)]
    return [Suggestion(x[0], x[1], x[2], refusal(state, x[2], target), next(iter(x[3:]), None)) for x in offers]


def refusal(state: State, step: Step, target: Target) -> str:
    """Why the step cannot follow the state's, or nothing."""
    try:
        changed = state.apply(step)
    except IllegalStep as error:
        return str(error)
    if isinstance(step, steps.Tensorize) and not INTRINSICS[step.intrinsic].runs_on(target):
        return f"the target {target.name} lacks this instruction"
    return "it is so already" if changed.stages == state.stages else ""


def moved(stage: Stage, loop: str, to: str) -> steps.Reorder:
    """The step that takes a loop to another's place."""
    old, new = stage.position(loop), stage.position(to)
    names = [other.name for other in stage.loops]
    names.insert(new, names.pop(old))
    return steps.Reorder(stage.name, tuple(names[min(old, new) : max(old, new) + 1]))


def checked(schedule: Schedule, workload: Workload) -> State:
    """The schedule's state. A refusal names the step, since an edit can break one far after it."""
    state = Schedule(schedule.variant).state(workload)
    for number, step in enumerate(schedule.steps, 1):
        try:
            state = state.apply(step)
        except IllegalStep as error:
            raise IllegalStep(f"step {number}, {step_text(step)}, cannot apply: {error}") from error
    nests(state)
    return state


def step_from_text(text: str) -> Step:
    """The inverse of `step_text`. Nothing in the text is run."""
    names = {kind.__name__: name for name, kind in steps.STEPS.items()}
    try:
        match ast.parse(text.strip().rstrip(","), mode="eval").body:
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in names:
                return step_from_json([names[name], *map(ast.literal_eval, arguments)])
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pass
    raise UserError(f"write a step such as Split('sum2', 'i', (4, 8)), with one of {', '.join(names)}")


def _on_loop(state: State, stage: Stage, name: str, target: Target) -> Iterator[_Offer]:
    place, loop, own = stage.position(name), stage.loop(name), partial(Site, stage.name)
    yield from _splits(state, stage, loop, nests(state).stages[stage.name].loops[place].extent)
    for outer in stage.loops[:place][-1:]:
        yield "Fuse", f"With {outer.name}, outside it", steps.Fuse(stage.name, (outer.name, name)), own(outer.name)
    for inner in stage.loops[place + 1 :][:1]:
        yield "Fuse", f"With {inner.name}, inside it", steps.Fuse(stage.name, (name, inner.name)), own(inner.name)
    for number, other in enumerate(stage.loops):
        if number != place:
            title = f"{'Outside' if number < place else 'Inside'} {other.name}"
            yield "Move", title, moved(stage, name, other.name), own(other.name)
    for annotation in Annotation:
        if annotation is not Annotation.TENSORIZED and (target.backend.launches or not annotation.is_binding):
            title = "Plain loop" if annotation is Annotation.NONE else annotation.capitalize()
            yield "Annotate", title, steps.Annotate(stage.name, name, annotation.value)
    for other_stage in state.stages[: state.stages.index(stage)]:
        if not other_stage.is_placeholder:
            guest = other_stage.name
            yield "Compute here", guest, steps.ComputeAt(guest, stage.name, name), Site(guest, "")
    yield "Factor the reduction", f"One partial result for each {name}", steps.Rfactor(stage.name, name)
    for intrinsic in INTRINSICS:
        yield "Tensorize", intrinsic, steps.Tensorize(stage.name, name, intrinsic)


def _splits(state: State, stage: Stage, loop: Loop, extent: int) -> Iterator[_Offer]:
    factors = [n for n in range(2, min(extent, 257)) if extent % n == 0 or n.bit_count() == 1 or n in (3, 6)]
    for factor in sorted(sorted(factors, key=lambda n: extent % n != 0)[:MOST_SPLITS]):
        rest = f", and {extent % factor} left over" if extent % factor else ""
        yield "Split", f"Into {extent // factor} × {factor}{rest}", steps.Split(stage.name, loop.name, (factor,))
    for other in state.stages:
        if other is stage or not (other.name in stage.sources or stage.name in other.sources):
            continue
        divisions = [relation for relation in other.relations if isinstance(relation, Division)]
        for division in divisions:
            title = f"As {division.whole} of {other.name}: {' × '.join(map(str, division.factors))}"
            step = steps.FollowSplit(stage.name, loop.name, other.name, division.whole, len(division.factors))
            yield "Follow a split", title, step
        wholes = tuple(division.whole for division in divisions if division.whole in loop.origins)
        if len(wholes) > 1:
            title = f"As {' and '.join(wholes)} of {other.name} together"
            yield "Follow a split", title, steps.FollowFusedSplit(stage.name, loop.name, other.name, wholes, 0)


def _on_stage(state: State, stage: Stage, target: Target) -> Iterator[_Offer]:
    name = stage.name
    yield "Place the stage", "At the root", steps.ComputeRoot(name)
    yield "Place the stage", "Inline", steps.ComputeInline(name)
    for site in _sites(state, stage):
        yield "Place the stage", f"In loop {site.loop} of {site.stage}", steps.ComputeAt(name, *site), site
    readers = tuple(other.name for other in state.stages if name in other.sources)
    for scope in ("local", "shared") if target.backend.launches else ("local",):
        yield "Cache", f"Write {name} to a {scope} cache", steps.CacheWrite(name, scope)
        for source in stage.sources:
            title = f"Read {source} through a {scope} cache"
            yield "Cache", title, steps.CacheRead(source, (name,), scope), Site(source, "")
        if readers:
            yield "Cache", f"Give the readers of {name} a {scope} copy", steps.CacheRead(name, readers, scope)
    for copies in (0, 4, 16, 64, 256) if stage.has_loops else ():
        title = f"Unroll up to {copies} copies" if copies else "Unroll nothing automatically"
        yield "Pragma", title, steps.Pragma(name, "auto_unroll", copies)
    if stage.slides:
        yield "Pragma", "Compute all rows in each trip", steps.Pragma(name, "slide", 0)
    elif stage.site and nest_of(state.apply(sliding := steps.Pragma(name, "slide")), name).slide:
        yield "Pragma", "Keep the rows that the next trip needs", sliding
    for other in (stage,) if stage.is_placeholder else map(state.__getitem__, stage.sources):
        for pragma, is_on in (("pack", other.packed), ("prefetch", other.prefetched)) if other.is_placeholder else ():
            title = f"Do not {pragma} {other.name}" if is_on else f"{pragma.capitalize()} {other.name}"
            yield "Pragma", title, steps.Pragma(other.name, pragma, int(not is_on)), Site(other.name, "")
    line = max(2, target.cache_line // stage.tensor.dtype.bytes)
    for axis in stage.tensor.axes:
        if axis.extent > 1:
            title = f"Stride of {axis.name}: an odd number of cache lines"
            yield "Align storage", title, steps.StorageAlign(name, axis.name, 2 * line, line)


def _sites(state: State, stage: Stage) -> Iterator[Site]:
    for reader in state.readers[stage.name] if not stage.is_placeholder else ():
        for host in dict.fromkeys([reader, *(site.stage for site in state.sites_around(reader))]):
            yield from (Site(host, loop.name) for loop in state[host].loops if loop.extent != 1)
