"""Blocks tied into larger rectangles, which makes a packing problem much smaller at the risk of making it impossible.

Blocks with one lifetime are stacked, and a block is followed by one of its size that is born as it dies. Networks are
full of both, and each bundle may form further ones.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.memory.packing import Block, Problem


@dataclass(frozen=True, slots=True)
class Bundle:
    block: Block
    members: tuple[tuple[int, int], ...]
    """The number of each block in it, and its offset."""


def bundled(problem: Problem, share: float, rng: random.Random) -> list[Bundle]:
    """The problem's blocks, with about this share of them free to be tied to others."""
    tied: list[Bundle] = []
    loose: list[Bundle] = []
    for number in problem.occupying:
        (tied if rng.random() < share else loose).append(Bundle(problem.blocks[number], ((number, 0),)))
    count = None
    while count != len(tied):
        count = len(tied)
        rng.shuffle(tied)
        for tie in rng.sample((_stacked, _chained), 2):
            tied = tie(tied)
    return tied + loose


def _stacked(bundles: Sequence[Bundle]) -> list[Bundle]:
    stacks: dict[tuple[int, int], Bundle] = {}
    for bundle in bundles:
        lifetime = bundle.block.lower, bundle.block.upper
        if under := stacks.get(lifetime):
            raised = tuple((number, offset + under.block.size) for number, offset in bundle.members)
            bundle = Bundle(Block(under.block.size + bundle.block.size, *lifetime), under.members + raised)
        stacks[lifetime] = bundle
    return list(stacks.values())


def _chained(bundles: Sequence[Bundle]) -> list[Bundle]:
    ending: defaultdict[tuple[int, int], list[Bundle]] = defaultdict(list)
    for bundle in sorted(bundles, key=lambda bundle: bundle.block.lower):
        size, lower, upper = bundle.block.size, bundle.block.lower, bundle.block.upper
        if ending[size, lower]:
            before = ending[size, lower].pop()
            bundle = Bundle(Block(size, before.block.lower, upper), before.members + bundle.members)
        ending[size, upper].append(bundle)
    return [bundle for chains in ending.values() for bundle in chains]
