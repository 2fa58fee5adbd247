"""Finds blocks that repeat back to back, such as a transformer's layers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

LONGEST_BLOCK = 512
FEWEST_FOLDED = 3


@dataclass(frozen=True)
class Repeat:
    start: int
    period: int
    count: int

    @property
    def copies(self) -> range:
        """The positions after the first block."""
        return range(self.start + self.period, self.start + self.period * self.count)


def find_repeats(signatures: Sequence[Hashable]) -> list[Repeat]:
    """Runs that do not overlap, in order. Those that fold away the most are taken first."""
    numbers: dict[Hashable, int] = {}
    sequence = np.array([numbers.setdefault(signature, len(numbers)) for signature in signatures])
    found = []
    for period in range(1, min(LONGEST_BLOCK, len(sequence) // 2) + 1):
        same = np.concatenate(([False], sequence[:-period] == sequence[period:], [False]))
        starts, ends = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).T
        copies = (ends - starts) // period
        worthwhile = copies * period >= FEWEST_FOLDED
        found += [
            Repeat(int(s), period, int(n) + 1) for s, n in zip(starts[worthwhile], copies[worthwhile], strict=True)
        ]
    taken, chosen = np.zeros(len(sequence), bool), []
    for repeat in sorted(found, key=lambda repeat: (-len(repeat.copies), repeat.period)):
        span = taken[repeat.start : repeat.copies.stop]
        if not span.any():
            span[:] = True
            chosen.append(repeat)
    return sorted(chosen, key=lambda repeat: repeat.start)
