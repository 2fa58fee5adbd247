"""Which pool each block goes into: the least estimated stall time within the pools' limits."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.memory.packing import Packing, Problem
from tilewright.targets import Pool, Target

Choice = list[int]
"""A pool's number for each block."""

_REPACKINGS = 16
_WAYS_KEPT = 256
_MOST_BLOCKS_TO_SEARCH = 2_000
_MOST_LIVE = 48


def stall_seconds(pool: Pool, target: Target, read_bytes: int, written_bytes: int) -> float:
    """The time to move the bytes, plus the latency of each burst. Unknown figures are those of the target's memory."""
    access = pool.access_by(target.names)
    burst = (access.burst_bytes if access else None) or target.cache_line
    sides = (
        (read_bytes, pool.read_bytes_per_cycle, pool.read_latency_cycles),
        (written_bytes, pool.write_bytes_per_cycle, pool.write_latency_cycles),
    )
    cycles = sum(
        moved / (bandwidth or target.memory_bytes_per_cycle) + math.ceil(moved / burst) * (latency or 0)
        for moved, bandwidth, latency in sides
    )
    return cycles / (pool.clock_hz or target.clock_hz)


def assign(
    problem: Problem,
    costs: Sequence[Sequence[float]],
    limits: Sequence[int | None],
    pack: Callable[[Problem], Packing],
) -> Choice:
    """`costs[block][pool]` is infinite where a block may not go.

    The search counts only the bytes that are live together. Where packing then needs more, it tries again with less
    room. If nothing fits, the result is what overflows least.
    """
    cheapest = [min(range(len(limits)), key=row.__getitem__) for row in costs]
    if len(limits) == 1:
        return cheapest

    def parts(choice: Choice) -> list[Problem]:
        return [problem.restricted_to([n for n, own in enumerate(choice) if own == p]) for p in range(len(limits))]

    def excesses(choice: Choice) -> list[int]:
        pairs = zip(parts(choice), limits, strict=True)
        return [0 if limit is None else max(0, pack(part).height - limit) for part, limit in pairs]

    if not any(excesses(cheapest)):
        return cheapest
    candidates = [
        [pool if math.isfinite(row[pool]) else fallback for row, fallback in zip(costs, cheapest, strict=True)]
        for pool in range(len(limits))
    ]
    room = [math.inf if limit is None else limit for limit in limits]
    for _ in range(_REPACKINGS):
        search = _Search(problem, costs, room)
        candidates += [search.greedily(), *filter(None, [search.in_time()])]
        if not any(over := excesses(candidates[-1])):
            break
        peaks = [part.lower_bound for part in parts(candidates[-1])]
        room = [min(old, peak - 1) if excess else old for old, peak, excess in zip(room, peaks, over, strict=True)]
    return min(candidates, key=lambda c: (sum(excesses(c)), sum(row[p] for row, p in zip(costs, c, strict=True))))


class _Way(NamedTuple):
    """Pools for the blocks that are born up to some time."""

    cost: float
    choice: tuple[int, ...]
    """In their order of birth."""


class _Search:
    def __init__(self, problem: Problem, costs: Sequence[Sequence[float]], room: Sequence[float]) -> None:
        blocks = problem.blocks
        self.blocks, self.costs, self.room, self.shared = blocks, costs, room, problem.shared
        times = sorted({time for block in blocks for time in (block.lower, block.upper)})
        section = {time: number for number, time in enumerate(times)}
        self.spans = [slice(section[block.lower], section[block.upper]) for block in blocks]
        self.loads = np.zeros((len(room), len(times)), np.int64)
        self.options = [
            sorted((p for p, c in enumerate(row) if math.isfinite(c)), key=row.__getitem__) for row in costs
        ]
        self.regrets = [
            row[pools[1]] - row[pools[0]] if len(pools) > 1 else math.inf
            for row, pools in zip(costs, self.options, strict=True)
        ]

    def greedily(self) -> Choice:
        """The best of a few orders. It may overflow."""
        numbers, blocks, regrets = range(len(self.blocks)), self.blocks, self.regrets
        orders = [
            sorted(numbers, key=lambda n: -regrets[n]),
            sorted(numbers, key=lambda n: -regrets[n] / blocks[n].size),
            sorted(numbers, key=lambda n: -regrets[n] / blocks[n].size / (blocks[n].upper - blocks[n].lower)),
            sorted(numbers, key=lambda n: (math.isfinite(regrets[n]), -blocks[n].size)),
        ]
        return min(map(self._greedy, orders))[2]

    def _overflow(self, block: int, pool: int) -> float:
        return max(0, int(self.loads[pool, self.spans[block]].max()) + self.blocks[block].size - self.room[pool])

    def _greedy(self, order: Sequence[int]) -> tuple[float, float, Choice]:
        self.loads[:] = 0
        choice, overflow = [0] * len(order), 0.0
        for block in order:
            least, _, choice[block] = min((self._overflow(block, p), n, p) for n, p in enumerate(self.options[block]))
            overflow = max(overflow, least)
            self.loads[choice[block], self.spans[block]] += self.blocks[block].size
        return overflow, sum(row[pool] for row, pool in zip(self.costs, choice, strict=True)), choice

    def in_time(self) -> Choice | None:
        """Block by block as they are born, keeping the cheapest way to each placement of those that are still live.

        It finds the least cost, unless there are more such placements than it keeps.
        """
        blocks, overlapping = self.blocks, {below for below, _ in self.shared}
        if len(blocks) > _MOST_BLOCKS_TO_SEARCH:
            return None
        order = sorted(
            range(len(blocks)), key=lambda n: (blocks[n].lower, n not in overlapping, -self.regrets[n] / blocks[n].size)
        )
        at, ways = {block: place for place, block in enumerate(order)}, [_Way(0.0, ())]
        for place, new in enumerate(order):
            live = [n for n in range(place + 1) if blocks[order[n]].upper > blocks[new].lower]
            if len(live) > _MOST_LIVE:
                return None
            sizes, now = [blocks[order[n]].size for n in live], {order[n] for n in live}
            pairs = [(at[a], at[b], shared) for (a, b), shared in self.shared.items() if a in now and b in now]
            cheapest: dict[tuple[int, ...], _Way] = {}
            for cost, earlier in ways:
                for pool in self.options[new]:
                    way = _Way(cost + self.costs[new][pool], choice := (*earlier, pool))
                    placement = tuple(map(choice.__getitem__, live))
                    load = sum(itertools.compress(sizes, map(pool.__eq__, placement)))
                    if (
                        load - sum(shared for a, b, shared in pairs if choice[a] == choice[b] == pool)
                        <= self.room[pool]
                    ):
                        cheapest[placement] = min(cheapest.get(placement, way), way)
            ways = heapq.nsmallest(_WAYS_KEPT, cheapest.values())
        return [ways[0].choice[at[block]] for block in range(len(blocks))] if ways else None
