"""From a plan to what a project keeps of it, and back."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from tilewright.compiler_digest import compiler_digest
from tilewright.graph import Graph, KernelGraph
from tilewright.graph.patches import patchings
from tilewright.measure.subjects import subjects
from tilewright.planning.candidates import replays
from tilewright.planning.context import Context
from tilewright.planning.costs import latency_of
from tilewright.planning.kept import Hold, Kept
from tilewright.planning.pipeline import Planner
from tilewright.planning.plan import ModelSchedule, Pick, calls
from tilewright.planning.stored import buffer_pins
from tilewright.tensor import Workload

_WHOLE = (0, 1)


def keep(planner: Planner, plan: ModelSchedule) -> Kept:
    kept, versions = _keep(planner, plan), tuple(_keep(own, own.schedule()) for own in planner.versions)
    return kept if kept.versions == versions else replace(kept, versions=versions)


def _keep(planner: Planner, plan: ModelSchedule) -> Kept:
    context, kernels = planner.context, plan.kernels
    if kept := context.as_kept(plan):
        return kept
    made = list(context.fusions(planner.graph).items()) if kernels.whole else []
    patches = next(((x.depth, x.count) for (_, x), own in made if x and own is kernels), _WHOLE)
    return Kept(
        planner.graph.name,
        planner.identity,
        context.key,
        _grounds(context, buffer_pins(context, planner.graph, planner.identity)),
        compiler_digest(),
        kernels.layout,
        patches,
        latency_of(context, plan),
        {workload.hash: _plain(pick) for workload, pick in plan.picks.items()},
        {workload.hash: subject.label for workload, subject in subjects(kernels).items()},
        forms={workload.hash: workload.form for workload in plan.picks if workload.form != workload.hash},
    )


def hold(planner: Planner, known: Sequence[Kept], buffers: Mapping[str, str], since: float) -> None:
    """Has the model follow the first of the plans that is its own, as far as that still applies."""
    context, graph, threads = planner.context, planner.graph, planner.context.threads
    for version in planner.versions:
        hold(version, [*(own for kept in known for own in kept.versions), *known], buffers, since)
    context.fusions(graph).hold = Hold(buffers, 0)
    code = context.key.isa, context.key.precision
    own = [x for x in known if (x.key.isa, x.key.precision) == code]
    own = [x for x in own if x.identity == planner.identity or x.model == graph.name]
    if not own:
        return
    latest = min(own, key=lambda x: (x.identity != planner.identity, x.model != graph.name))
    kept = min(own, key=lambda x: (x.identity != planner.identity, x.model != graph.name, x.key.threads != threads))
    kept = _with_pins_of(latest, kept)
    kernels, same_threads = _kernels(context, graph, kept), kept.key.threads == threads
    kept = _carried(kept, kernels)
    grounds = _grounds(context, buffer_pins(context, graph, planner.identity))
    is_fitted = same_threads and (kept.identity, kept.grounds) == (planner.identity, grounds)
    is_fitted = is_fitted and {workload.hash for workload in calls(kernels)} == kept.picks.keys()
    timed_here = kept.key == context.key and kept.compiler == compiler_digest()
    picks = {
        workload: pick if timed_here else replace(pick, measured=None, stale=pick.recorded)
        for workload in calls(kernels)
        if (pick := kept.picks.get(workload.hash))
        and (is_fitted or pick.origin == "pin" or (pick.recorded and same_threads))
    }
    context.fusions(graph).hold = Hold(buffers, since if is_fitted else 0, kept, kernels, picks, is_fitted)


def release(planner: Planner) -> None:
    """Has the model follow the records alone."""
    for own in (planner, *planner.versions):
        own.context.fusions(own.graph).hold = None


def note_pin(planner: Planner, workload: Workload) -> None:
    """From now on the records say whether the workload is pinned."""
    fusions = planner.context.fusions(planner.graph)
    if held := fusions.hold:
        form = workload.form
        picks = {w: _plain(replace(pick, origin="plan")) if w.form == form else pick for w, pick in held.picks.items()}
        picks = {w: pick for w, pick in picks.items() if pick.recorded or w.form != form}
        fusions.hold = replace(held, picks=picks, touched=held.touched | {form})


def pin_buffer(planner: Planner, buffer: str, pool: str | None) -> None:
    """A project's pins are its own. Any other model's go into the records."""
    context, fusions = planner.context, planner.context.fusions(planner.graph)
    if held := fusions.hold:
        pins = {name: own for name, own in {**held.buffers, buffer: pool}.items() if own}
        fusions.hold = replace(held, buffers=pins, is_fitted=False)
    else:
        context.records.pin_buffer(planner.identity, context.target.name, buffer, pool)


def _with_pins_of(latest: Kept, kept: Kept) -> Kept:
    """A pin holds at every thread count, so an earlier plan for these threads takes those that were changed since."""
    pins, earlier = ({key: x.schedule for key, x in own.picks.items() if x.origin == "pin"} for own in (latest, kept))
    if pins == earlier:
        return kept
    if not pins.keys() <= kept.picks.keys():
        return latest
    picks = {key: pick for key, pick in kept.picks.items() if pick.origin != "pin"}
    picks |= {key: replace(latest.picks[key], measured=None, stale=None) for key in pins}
    return replace(kept, grounds="", picks=picks, places={**kept.places, **{x: latest.places.get(x, "") for x in pins}})


def _carried(kept: Kept, kernels: KernelGraph) -> Kept:
    """A schedule that other numbers have made illegal is no fault of the project's, so it is only left out."""
    carried = kept.carried_to(calls(kernels))
    new = (x for x in calls(kernels) if x.hash in carried.picks and x.hash not in kept.picks)
    illegal = {x.hash for x in new if not replays(x, carried.picks[x.hash].schedule.to_json())}
    return replace(carried, picks={digest: pick for digest, pick in carried.picks.items() if digest not in illegal})


def _kernels(context: Context, graph: Graph, kept: Kept) -> KernelGraph:
    usual = context.kernels(graph, kept.layout)
    if kept.patches == _WHOLE:
        return usual.whole or usual
    patching = next((x for x in patchings(usual.whole or usual) if (x.depth, x.count) == kept.patches), None)
    return context.kernels(graph, kept.layout, patching)


def _plain(pick: Pick) -> Pick:
    return replace(pick, origin="pin" if pick.origin == "pin" else "plan" if pick.recorded else "first")


def _grounds(context: Context, buffers: Mapping[str, str]) -> str:
    text = json.dumps([asdict(context.target), buffers], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
