"""Compares a challenger's speed with the incumbent's, on a machine whose own speed drifts.

The two run in turns, and only their ratio counts. Its median ignores the runs that something interrupted.
"""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Timer = Callable[[], float]

CLEAR_LOSS = 1.2
"""A challenger that is this much slower in its first turn gets no second."""

LEAST_GAIN = 0.003
_CONFIDENCE = 2.0  # standard errors


@dataclass(frozen=True)
class Outcome:
    ratio: float
    """The challenger's cost over the incumbent's. Below 1 only for a confirmed win."""
    incumbent: float | None
    """The incumbent's typical cost, if it ran often enough to say."""
    turns: int


def settle(timer: Timer, seconds: float = 0.05) -> float:
    """The typical cost of a kernel that has no rival yet."""
    deadline, samples = time.monotonic() + seconds, [timer()]
    while len(samples) < 200 and (time.monotonic() < deadline or (len(samples) < 5 and sum(samples) < 10 * seconds)):
        samples.append(timer())
    return _typical(samples)


def duel(challenger: Timer, incumbent: Timer, hint: float = math.inf) -> Outcome:
    """`hint` is the cost of an earlier run of the challenger, which saves it from one unlucky turn."""
    theirs = incumbent()
    ours = hint if 4 * theirs < hint < math.inf and hint > 0.02 else challenger()
    if min(ours, hint) > CLEAR_LOSS * theirs:
        return Outcome(min(ours, hint) / theirs if ours > 2 * hint else ours / theirs, None, 1)
    heat = _Turns(challenger, incumbent)
    heat.play(least=3, most=24, seconds=0.08)
    if heat.gain <= LEAST_GAIN:
        return Outcome(max(1.0, heat.ratio), heat.incumbent, heat.count + 1)
    # The turns that singled the challenger out flatter it, so the verdict rests on new ones.
    final = _Turns(challenger, incumbent)
    final.play(least=8, most=120, seconds=0.3)
    won = final.gain > max(LEAST_GAIN, _CONFIDENCE * final.error)
    return Outcome(final.ratio if won else max(1.0, final.ratio), final.incumbent, heat.count + final.count + 1)


def median_and_error(values: list[float]) -> tuple[float, float]:
    """The median, and its standard error as the median absolute deviation gives it."""
    middle = statistics.median(values)
    spread = statistics.median(abs(value - middle) for value in values)
    return middle, 1.86 * spread / math.sqrt(max(1, len(values) - 2))


def _typical(samples: list[float]) -> float:
    """The lower quartile: interference only ever adds time."""
    return sorted(samples)[len(samples) // 4]


class _Turns:
    def __init__(self, challenger: Timer, incumbent: Timer) -> None:
        self._challenger, self._incumbent = challenger, incumbent
        self._gains: list[float] = []
        self._theirs: list[float] = []
        self.gain = self.error = 0.0

    @property
    def count(self) -> int:
        return len(self._gains)

    @property
    def ratio(self) -> float:
        return math.exp(-self.gain)

    @property
    def incumbent(self) -> float | None:
        return _typical(self._theirs) if self.count >= 8 else None

    def play(self, least: int, most: int, seconds: float) -> None:
        """Until the difference is plain or the time is up. Kernels that take long get fewer than `least` turns."""
        start = time.monotonic()
        while self.count < most:
            self._turn()
            spent = time.monotonic() - start
            plain = abs(self.gain) > 2 * _CONFIDENCE * self.error
            if (self.count >= least and (plain or spent > seconds)) or (self.count >= 3 and spent > 5 * seconds):
                return

    def _turn(self) -> None:
        if self.count % 2:
            theirs, ours = self._incumbent(), self._challenger()
        else:
            ours, theirs = self._challenger(), self._incumbent()
        self._theirs.append(theirs)
        self._gains.append(math.log(theirs / ours))
        self.gain, self.error = median_and_error(self._gains)
