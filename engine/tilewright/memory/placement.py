"""Buffers of one kind, given a pool and an offset each, and the reasons in words."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import UserError
from tilewright.memory.assignment import assign, stall_seconds
from tilewright.memory.exact import pack_exactly, pack_to_fit
from tilewright.memory.packing import Block, Leads, Packing, Problem, pack_greedily
from tilewright.memory.plan import Buffer, PoolUsage
from tilewright.targets import Pool, Target, rounded_up

_MOST_POOLS_TRIED_ALONE = 3
_SHARE_TO_CHOOSE = 0.1
"""Of a budget in wall-clock time, for each set of pools that is tried."""


@dataclass(frozen=True)
class Budget:
    """The exact planner's time."""

    seconds: float
    to_fit: bool = False
    """Spend it only on pools that overflow, and in a way that always gives the same plan."""


@dataclass(frozen=True)
class _Spread:
    """The buffers, shared out among some of the pools."""

    problem: Problem
    members: dict[int, list[int]]
    """The numbers of the buffers, by that of their pool."""
    packings: dict[int, Packing]
    excess: int
    stall_seconds: float


def place(
    buffers: Sequence[Buffer], pools: Sequence[Pool], target: Target, leads: Leads, budget: Budget | None
) -> tuple[list[Buffer], list[PoolUsage]]:
    """A pinned buffer comes with its pool. `pools` are all of one kind. Without a budget, the plan is greedy."""
    started, costs = time.monotonic(), [_costs(buffer, pools, target) for buffer in buffers]
    is_exact = budget and not budget.to_fit and pools[0].kind == "workspace"
    to_choose = Budget(budget.seconds * _SHARE_TO_CHOOSE * (len(pools) > 1)) if budget and is_exact else budget
    spread, placed, usages = _best_spread(buffers, pools, costs, leads, to_choose), {}, []
    for number, pool in enumerate(pools):
        members = spread.members.get(number, [])
        own, names = spread.problem.restricted_to(members), [buffers[n].name for n in members]
        packing = spread.packings.get(number, Packing({}, 0, 0))
        if budget and is_exact:
            left = (started + budget.seconds - time.monotonic()) / (len(pools) - number)
            packing = min(pack_exactly(own, pool.limit, left), packing, key=lambda found: found.height)
        for position, n in enumerate(members):
            reason = _why_this_pool(buffers[n], costs[n], pools, number)
            if pool.kind == "workspace":
                reason += " " + why_this_offset(own, packing, position, names)
            reason = f"{reason} {buffers[n].reason}".strip()
            placed[n] = replace(buffers[n], pool=pool.name, offset=packing.offsets[position], reason=reason)
        stall, least = math.fsum(costs[n][number] for n in members), math.fsum(min(costs[n]) for n in members)
        usual = (stall_seconds(Pool(""), target, buffers[n].read_bytes, buffers[n].written_bytes) for n in members)
        times = stall, stall - math.fsum(usual), stall - least
        usages.append(PoolUsage(pool, packing.height, packing.lower_bound, own.peak_time, *times))
    return [placed[n] for n in range(len(buffers))], usages


def selections(count: int) -> Iterator[tuple[int, ...]]:
    """The numbers of all of so many pools, and then those of fewer."""
    yield tuple(range(count))
    for size in range(1, min(count, _MOST_POOLS_TRIED_ALONE + 1)):
        yield from itertools.combinations(range(count), size)


def _best_spread(
    buffers: Sequence[Buffer],
    pools: Sequence[Pool],
    costs: Sequence[Sequence[float]],
    leads: Leads,
    budget: Budget | None,
) -> _Spread:
    """Neither search is complete, so each is also run without some pools. A further pool then never does harm."""
    best = None
    for numbers in selections(len(pools)):
        least = math.fsum(min(row[n] for n in numbers) for row in costs)
        if best is None or least < (math.inf if best.excess else best.stall_seconds):
            found = _spread(buffers, {n: pools[n] for n in numbers}, costs, leads, budget)
            if best is None or (not found.excess and (best.excess or found.stall_seconds < best.stall_seconds)):
                best = found
    assert best is not None
    return best


def _spread(
    buffers: Sequence[Buffer],
    pools: dict[int, Pool],
    costs: Sequence[Sequence[float]],
    leads: Leads,
    budget: Budget | None,
) -> _Spread:
    # Sizes are padded for the strictest pool, so that a block is the same in each.
    alignment = max(pool.alignment or 1 for pool in pools.values())
    blocks = [Block(rounded_up(buffer.bytes, alignment), buffer.lower, buffer.upper) for buffer in buffers]
    problem = Problem(blocks, {pair: rounded_up(lead, alignment) for pair, lead in leads.items()})
    is_workspace = all(pool.kind == "workspace" for pool in pools.values())
    pack = pack_greedily if is_workspace else _one_after_another
    own, limits = [[row[n] for n in pools] for row in costs], [pool.limit for pool in pools.values()]
    choice = assign(problem, own, limits, pack)
    members = {number: [n for n, chosen in enumerate(choice) if chosen == at] for at, number in enumerate(pools)}
    packings, excess = {}, 0
    for number, pool in pools.items():
        part = problem.restricted_to(members[number])
        packing = pack_to_fit(part, pool.limit, budget.seconds / len(pools)) if budget and is_workspace else pack(part)
        packings[number], excess = packing, excess + (0 if pool.limit is None else max(0, packing.height - pool.limit))
    return _Spread(problem, members, packings, excess, math.fsum(row[at] for row, at in zip(own, choice, strict=True)))


def why_this_offset(problem: Problem, packing: Packing, block: int, names: Sequence[str]) -> str:
    offset = packing.offsets[block]
    for other in problem.conflicts[block]:
        if (other, block) in problem.leads and 0 <= offset - packing.offsets[other] < problem.blocks[other].size:
            return f"It overlaps '{names[other]}', which is written only over bytes of it that have been read."
    for other in problem.conflicts[block]:
        if packing.offsets[other] + problem.blocks[other].size == offset:
            return f"It lies just above '{names[other]}', which is live at the same time."
    return "It lies at the start of the pool." if offset == 0 else "It lies above all that is live at the same time."


def _one_after_another(problem: Problem) -> Packing:
    """Constants stay in their order of use, in which kernels prefetch them."""
    *offsets, end = itertools.accumulate((block.size for block in problem.blocks), initial=0)
    return Packing(dict(enumerate(offsets)), end, end)


def _costs(buffer: Buffer, pools: Sequence[Pool], target: Target) -> list[float]:
    kind = pools[0].kind
    usable = [pool.name for pool in pools if pool.access_by(target.names)]
    if not usable:
        raise UserError(
            f"target '{target.name}' has access to no {kind} pool, so '{buffer.name}' has no place; "
            f"add '{target.backend.name}' to the access list of {' or '.join(repr(pool.name) for pool in pools)}"
        )
    if buffer.pinned and buffer.pool not in usable:
        raise UserError(
            f"'{buffer.name}' is pinned to '{buffer.pool}', which is not a {kind} pool that target '{target.name}' "
            f"has access to; unpin it, or pin it to {' or '.join(map(repr, usable))}"
        )
    allowed = [buffer.pool] if buffer.pinned else usable
    return [
        stall_seconds(pool, target, buffer.read_bytes, buffer.written_bytes) if pool.name in allowed else math.inf
        for pool in pools
    ]


def _why_this_pool(buffer: Buffer, costs: Sequence[float], pools: Sequence[Pool], chosen: int) -> str:
    others = sorted((cost, pool.name) for cost, pool in zip(costs, pools, strict=True) if pool is not pools[chosen])
    if buffer.pinned:
        return f"Pinned to '{buffer.pool}'."
    if not others or math.isinf(others[0][0]):
        return f"'{pools[chosen].name}' is the only {pools[chosen].kind} pool that the target has access to."
    (cost, other), traffic = others[0], buffer.read_bytes + buffer.written_bytes
    difference = f"{abs(cost - costs[chosen]) * 1e6:,.2f} µs"
    if cost < costs[chosen]:
        return f"'{other}' would save {difference} on its {traffic:,} bytes of traffic, but has no room for it."
    if cost > costs[chosen]:
        return f"Its {traffic:,} bytes of traffic stall {difference} less here than in '{other}'."
    return f"'{other}' would be no faster."
