"""Offsets for blocks with known lifetimes: the problem, its lower bound, and the greedy planner."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

Leads = Mapping[tuple[int, int], int]
"""`leads[a, b]`: block a, which is born as b dies, may overlap b if it starts at least this far before it."""


@dataclass(frozen=True, slots=True)
class Block:
    """`size` bytes that are live over [lower, upper)."""

    size: int
    lower: int
    upper: int


@dataclass(frozen=True)
class Problem:
    blocks: Sequence[Block]
    leads: Leads = field(default_factory=dict)

    @cached_property
    def conflicts(self) -> list[list[int]]:
        """For each block, the others that are live at the same time."""
        found: list[list[int]] = [[] for _ in self.blocks]
        live: list[tuple[int, int]] = []
        for new in sorted(self.occupying, key=lambda n: self.blocks[n].lower):
            while live and live[0][0] <= self.blocks[new].lower:
                heapq.heappop(live)
            for _, other in live:
                found[new].append(other)
                found[other].append(new)
            heapq.heappush(live, (self.blocks[new].upper, new))
        return found

    @cached_property
    def occupying(self) -> list[int]:
        return [n for n, block in enumerate(self.blocks) if block.size and block.lower < block.upper]

    @cached_property
    def shared(self) -> dict[tuple[int, int], int]:
        """The most bytes that each pair with a lead can have in common."""
        blocks = self.blocks
        return {(a, b): min(blocks[a].size - max(lead, 0), blocks[b].size) for (a, b), lead in self.leads.items()}

    @cached_property
    def loads(self) -> dict[int, int]:
        """The least bytes that the live blocks take, at each time when that may change."""
        changes: Counter[int] = Counter()
        for block in (self.blocks[n] for n in self.occupying):
            changes[block.lower] += block.size
            changes[block.upper] -= block.size
        for (below, _), shared in self.shared.items():
            changes[self.blocks[below].lower] -= shared
            changes[self.blocks[below].lower + 1] += shared
        total, loads = 0, {}
        for time in sorted(changes):
            total = loads[time] = total + changes[time]
        return loads

    @property
    def peak_time(self) -> int:
        return max(self.loads, key=self.loads.__getitem__, default=0)

    @cached_property
    def lower_bound(self) -> int:
        return max([*self.loads.values(), *(block.size for block in self.blocks)], default=0)

    def height(self, offsets: Mapping[int, int]) -> int:
        return max((offset + self.blocks[n].size for n, offset in offsets.items()), default=0)

    def lowest_offset(self, new: int, offsets: Mapping[int, int]) -> int:
        """The first place where a block clears those that already have offsets."""
        size, leads = self.blocks[new].size, self.leads
        forbidden = sorted(
            (offsets[n] - leads.get((new, n), size), offsets[n] + leads.get((n, new), self.blocks[n].size))
            for n in self.conflicts[new]
            if n in offsets
        )
        offset = 0
        for after, before in forbidden:
            if after >= offset:
                break
            offset = max(offset, before)
        return offset

    def first_fit(self, order: Sequence[int]) -> dict[int, int]:
        offsets: dict[int, int] = {}
        for number in order:
            offsets[number] = self.lowest_offset(number, offsets)
        return offsets

    def restricted_to(self, members: Sequence[int]) -> "Problem":
        """The problem of these blocks alone, numbered by their position."""
        new = {old: position for position, old in enumerate(members)}
        leads = {(new[a], new[b]): lead for (a, b), lead in self.leads.items() if a in new and b in new}
        return Problem([self.blocks[n] for n in members], leads)


@dataclass(frozen=True)
class Packing:
    offsets: Mapping[int, int]
    height: int
    lower_bound: int


def pack_greedily(problem: Problem) -> Packing:
    """The best of first-fit in a few orders."""
    best: Packing | None = None
    for order in greedy_orders(problem):
        offsets = problem.first_fit(order)
        if best is None or problem.height(offsets) < best.height:
            best = Packing(offsets, problem.height(offsets), problem.lower_bound)
        if best.height <= best.lower_bound:
            break
    assert best is not None
    return best


def greedy_orders(problem: Problem) -> Iterator[list[int]]:
    blocks, numbers = problem.blocks, range(len(problem.blocks))
    yield sorted(numbers, key=lambda n: -blocks[n].size)
    yield sorted(numbers, key=lambda n: (blocks[n].lower, -blocks[n].size))
    # Backwards in time, an output is placed before the input that may lie over its end.
    yield sorted(numbers, key=lambda n: (-blocks[n].upper, -blocks[n].size))
    yield sorted(numbers, key=lambda n: (-blocks[n].size, -blocks[n].upper))
    yield sorted(numbers, key=lambda n: (blocks[n].lower - blocks[n].upper, -blocks[n].size))
    yield sorted(numbers, key=lambda n: blocks[n].size * (blocks[n].lower - blocks[n].upper))
    peak = problem.peak_time
    yield sorted(numbers, key=lambda n: (max(0, blocks[n].lower - peak, peak + 1 - blocks[n].upper), -blocks[n].upper))
