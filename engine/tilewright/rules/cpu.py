"""The default rule for CPUs: inline, copy awkward operands, then place and tile each group, consumers first."""

import math
from collections.abc import Mapping, Sequence

from tilewright.rules.blocks import Setting
from tilewright.rules.copies import copy_operands
from tilewright.rules.draft import Chooser, Draft, Rule, after
from tilewright.rules.groups import Group, groups_of, often_single
from tilewright.rules.inlining import inline_stages, picked_axes
from tilewright.rules.lanes import ROWS, THROUGHOUT, choose_lanes, folded_columns, is_turned
from tilewright.rules.packed import packed_operands, tile_packed_products
from tilewright.rules.tiling import Tiling
from tilewright.schedule import Site, State, bodies, nest_of
from tilewright.schedule.steps import ComputeAt, Pragma
from tilewright.tensor import Axis, Expr, Reduce, is_heavy, points
from tilewright.tensor.dag import axes_in, windows_overlap

_PARALLEL_POINTS = 20_000
"""Less work than this is done before a second thread would have started."""
_MOST_REPEATS = 2.5
"""A copy that its host's blocks would make more often than this is made once, at the root."""


def sketch(draft: Draft, threads: int, left_alone: frozenset[str]) -> State:
    inline_stages(draft, left_alone.union(packed_operands(draft.state).values()))
    left_alone |= tile_packed_products(draft, threads, left_alone)
    lanes = draft.target.lanes(4)
    folded = folded_columns(draft.state, groups_of(draft.state, lanes, left_alone, frozenset()))
    turned = choose_lanes(draft, folded, left_alone)
    turned = copy_operands(draft, groups_of(draft.state, lanes, left_alone, turned), turned)
    fetched = _fetch_large_arguments(draft, left_alone)
    state, groups = draft.state, groups_of(draft.state, lanes, left_alone, turned)
    attends = any(map(_holds_scores, groups))
    hosts = _hosts(state, groups, draft.choose, attends=attends)
    slides = _may_slide(draft, groups, hosts) and draft.choose("overlaps", ["repeated", "kept"]) == "kept"
    by_columns = not slides or draft.choose.made.get("fusion") == "columns"
    sites: dict[str, Site | None] = {}
    widest = draft.widest_state
    for group in reversed(groups):
        name = group.head.name
        host = hosts.get(name)
        site = sites.get(host.head.name) if host else None
        if site is not None and all(state.runs_within(reader, site) for reader in state.readers[name]):
            attached = after(state, *(ComputeAt(stage, site.stage, site.loop) for stage in group.stages))
            stays = state[name].is_cache and _repeats(attached, name) > _MOST_REPEATS
            if widest is not None and not stays and not attends:
                widest = after(widest, *state.steps[len(widest.steps) :])
                stays = _is_wasteful(after(widest, *attached.steps[len(state.steps) :]), group)
            state = state if stays else attached
            if slides and nest_of(sliding := after(state, Pragma(name, "slide")), name).slide:
                state = sliding
        guests = [other for other in groups if hosts.get(other.head.name) is group]
        busy = sum(points(x.work) + 8 * x.head.size * len(x.transforms) for x in (group, *guests)) >= _PARALLEL_POINTS
        alone = state[name].site == state.scan_around(name)
        only_copies = all(state[guest.head.name].is_cache for guest in guests)
        sharing = "columns" if by_columns and _splits_by_columns(group) else "rows"
        setting = Setting(
            _extents(state, group, alone),
            threads if busy and alone else 1,
            "" if not guests else "columns" if only_copies else "scores" if is_turned(group, turned) else sharing,
            sum(guest.head.bytes for guest in guests) + fetched * (bool(guests) and not only_copies),
            _whole_axes(state, group, hosts, groups),
            bool(folded),
            slides and alone and bool(guests),
        )
        tiling = Tiling(state, group, setting, draft.target, draft.choose)
        state, sites[name] = tiling.run(), tiling.site
    return state


def _fetch_large_arguments(draft: Draft, left_alone: frozenset[str]) -> int:
    """Those that no cache of a core's own holds, where there is arithmetic to do meanwhile. Gives their bytes."""
    dag, caches = draft.state.origin, draft.target.caches
    if len(caches) < 2 or left_alone or dag.symbols or not any(map(is_heavy, dag.stages)):
        return 0
    large = [x for x in (*dag.inputs, *dag.outputs) if not x.constant and x.bytes > caches[1].bytes]
    favourite = not any(map(picked_axes, dag.stages))  # Winograd's tiles leave the cache no room for it.
    fetched = [x for x in large if draft.choose.flag((x.name, "prefetched"), favourite)]
    draft.apply(*(Pragma(x.name, "prefetch") for x in fetched))
    return sum(x.bytes for x in fetched)


def _hosts(state: State, groups: Sequence[Group], choose: Chooser, *, attends: bool) -> dict[str, Group]:
    """For each group that is not at the root, the group at whose outer band it is computed.

    A decoder's attention has no choice, since all its scores together would fill the memory.
    """
    owner = {name: group for group in groups for name in group.stages}
    movable = [
        group for group in groups if isinstance(group.head.body, Expr | Reduce) and not state.is_output(group.head.name)
    ]
    fusion = "rows" if attends else choose("fusion", ["rows", "none", "columns"] if movable else ["none"])
    hosts: dict[str, Group] = {}

    def around(group: Group) -> list[Group]:
        return [group, *(around(hosts[group.head.name]) if group.head.name in hosts else [])]

    for group in reversed(movable):
        name = group.head.name
        chains = [around(owner[reader]) if reader in owner else [] for reader in state.readers[name]]
        common = [
            host
            for host in (chains[0] if chains else ())
            if all(any(host is x for x in chain) for chain in chains)
            and isinstance(host.head.body, Expr | Reduce)
            and state.scan_around(name) == state.scan_around(host.head.name)
        ]
        if not common:
            continue
        by_columns = _splits_by_columns(common[0]) or state[name].is_cache
        if state[name].is_cache or fusion == "columns":
            favourite = common[0].head.name if by_columns or not is_heavy(common[0].work) else ""
        else:
            favourite = common[-1].head.name if fusion == "rows" else ""
        host = favourite if attends else choose((name, "at"), [favourite, "", *(host.head.name for host in common)])
        if host:
            hosts[name] = owner[host]
    return hosts


def _may_slide(draft: Draft, groups: Sequence[Group], hosts: Mapping[str, Group]) -> bool:
    """Whether windows that overlap follow a guest's sums, and no size varies."""
    first = next((n for n, x in enumerate(groups) if x.head.name in hosts and is_heavy(x.work)), len(groups))
    return draft.widest_state is None and any(windows_overlap(x.work) for x in groups[first + 1 :])


def _holds_scores(group: Group) -> bool:
    """Whether it is a decoder's product for each new token and each position, which grows with the context squared."""
    varying = [often_single(axis) for axis in group.head.axes if axis.size is not None]
    return is_heavy(group.work) and any(varying) and not all(varying)


def _splits_by_columns(group: Group) -> bool:
    """Whether a window slides over each column on its own, so that a block of columns needs only the same block."""
    column = group.vectors[0] if group.vectors else ""
    return is_heavy(group.work) and all(group.depends(x, column) for x in group.operands if x.strides)


def _whole_axes(state: State, host: Group, hosts: Mapping[str, Group], groups: Sequence[Group]) -> frozenset[str]:
    """Those that vary, and all along which the host needs the same results of a guest's reduction."""
    varying, inside = [axis for axis in host.head.axes if axis.size is not None], [host]
    for group in reversed(groups if varying else ()):
        inside += [group] * any(hosts.get(group.head.name) is x for x in inside)
    names = {name for group in inside for name in group.stages}
    reductions = [guest.work.name for guest in inside[1:] if isinstance(guest.work.body, Reduce)]

    def is_shared(axis: Axis) -> bool:
        moving = {host.head.name: {x for x in state[host.head.name].tensor.axes if x.name == axis.name}}
        for name, body in reversed([*bodies(state).items()]):
            for load in (x for x in body.loads if name in moving and x.tensor.name in names):
                indices = zip(state[load.tensor.name].tensor.axes, load.indices, strict=True)
                along = {own for own, index in indices if not moving[name].isdisjoint(axes_in(index))}
                moving.setdefault(load.tensor.name, set()).update(along)
        return not all(map(moving.get, reductions))

    return frozenset(axis.name for axis in varying if reductions and is_shared(axis))


def _is_wasteful(widest: State, guest: Group) -> bool:
    """Whether repeating it would outweigh the kernel at the greatest sizes, which no estimate or timing looks at."""
    repeats, work = _repeats(widest, guest.head.name), widest[guest.work.name].tensor
    return repeats > _MOST_REPEATS and repeats * points(work) > sum(map(points, widest.origin.stages))


def _repeats(state: State, name: str) -> float:
    """How often each element of an attached stage is computed."""
    nest = nest_of(state, name)
    return nest.runs * math.prod(span.extent for span in nest.spans) / max(nest.stage.tensor.size, 1)


def _extents(state: State, group: Group, whole: bool) -> dict[str, int]:
    if whole:
        return {axis.name: axis.extent for axis in group.head.axes}
    return {span.loop: span.extent for span in nest_of(state, group.head.name).spans}


RULE = Rule(
    "cpu.tiling",
    sketch,
    (
        {"fusion": "rows"},
        {"fusion": "none"},
        {"fusion": "columns"},
        {"fusion": "rows", "lanes": ROWS},
        {"fusion": "rows", "lanes": THROUGHOUT},
        {"fusion": "rows", "overlaps": "kept"},
        {"fusion": "columns", "overlaps": "kept"},
    ),
)
