"""Compares a challenger's speed with the incumbent's, on a machine whose own speed drifts.

The two run in turns, and only their ratio counts. Turns that something interrupted are left out, and the
median of the others decides.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

Timer = Callable[[], float]

CLEAR_LOSS = 1.2
"""A challenger that is this much slower in its first turn gets no second."""

LEAST_GAIN = 0.003
_CONFIDENCE = 2.0  # standard errors
_CONFIRMATIONS = 2
"""A search has thousands of near ties. With one, a fortieth of them win by luck, and their gains seem to add up."""

_INTERRUPTED = 1.3
"""A run that takes this much longer than the same kernel's fastest has been disturbed."""

_LUCK = 0.08
"""How far a fastest run may lie from a typical one, as a logarithm."""

_MOST_DRIFT = 1.25

_TIE = 1.0005
"""A challenger that has not won is stored as at least this much slower, so that the records rank as the turns did."""

_CHEAP_SECONDS = 0.0003
"""A kernel that is shorter than this may be slow in its first runs only because its code is cold."""


@dataclass(frozen=True)
class Outcome:
    ratio: float
    """The challenger's cost over the incumbent's. Below 1 only for a confirmed win."""
    incumbent: float
    """The incumbent's typical cost; after only a few runs, a bound on it."""
    turns: int

    def cost_beside(self, stored: float) -> float:
        """The challenger's cost, where the incumbent's is `stored`.

        A win on a much slower machine than that cost was found on keeps its place, but not its size: a kernel that is
        long enough to be interrupted in every run loses by far too much.
        """
        if self.ratio >= 1:
            return stored * max(self.ratio, _TIE)
        return min(self.ratio * max(stored, self.incumbent / _MOST_DRIFT), stored * (1 - LEAST_GAIN))


def settle(timer: Timer, seconds: float = 0.02) -> float:
    """The typical cost of a kernel that has no rival yet."""
    deadline, samples = time.monotonic() + seconds, [timer()]
    while len(samples) < 200 and (time.monotonic() < deadline or (len(samples) < 5 and sum(samples) < 10 * seconds)):
        samples.append(timer())
    return _typical(samples)


def compare(challenger: Timer, incumbent: Timer, hint: float = math.inf) -> Outcome:
    """`hint` is the cost of an earlier run of the challenger, which saves it from one unlucky turn."""
    theirs = incumbent()
    ours = hint if 4 * theirs < hint < math.inf and hint > 0.02 else challenger()
    if min(ours, hint) > CLEAR_LOSS * theirs and theirs < _CHEAP_SECONDS and min(ours, hint) < 3 * _CHEAP_SECONDS:
        # One more turn costs less than a wrong verdict.
        ours, theirs = min(ours, challenger()), min(theirs, incumbent())
    if min(ours, hint) > CLEAR_LOSS * theirs:
        return Outcome((hint if ours > 2 * hint else ours) / theirs, _bound([theirs]), 1)
    first = _Turns(challenger, incumbent)
    first.add(ours, theirs)
    first.play(least=3, most=24, seconds=0.01, behind=0.05)
    if first.gain <= max(LEAST_GAIN, first.error / 2):
        return Outcome(max(1.0, first.ratio), first.incumbent, first.count)
    # The turns that singled the challenger out flatter it, so the verdict rests on new ones.
    ratios, count = [], first.count
    for _ in range(_CONFIRMATIONS):
        again = _Turns(challenger, incumbent)
        again.play(least=8, most=120, seconds=0.06, behind=0.0)
        ratios.append(again.ratio)
        count += again.count
        if again.gain <= max(LEAST_GAIN, _CONFIDENCE * again.error):
            return Outcome(max(1.0, again.ratio), again.incumbent, count)
    return Outcome(max(ratios), again.incumbent, count)


def compare_over_sizes(challenger: Sequence[Timer], incumbent: Sequence[Timer]) -> Outcome:
    """By the geometric mean of their costs, in which the first, at the typical sizes, weighs as much as all others.

    The incumbent's cost is that at the typical sizes, which is what the records hold.
    """

    def score(timers: Sequence[Timer], typical: list[float]) -> float:
        typical.append(timers[0]())
        return math.sqrt(typical[-1] * statistics.geometric_mean(timer() for timer in timers[1:]))

    costs: list[float] = []
    outcome = compare(lambda: score(challenger, []), lambda: score(incumbent, costs))
    return replace(outcome, incumbent=_typical_or_bound(costs))


def gain_and_error(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """The median of log(theirs / ours) over the quiet turns, and its standard error from their median deviation.

    On a busy machine one side or the other is interrupted in most turns. Whatever such turns say, the gain cannot be
    far from that of each side's fastest run, and any distance between the two adds to the error.
    """
    our_least, their_least = min(ours), min(theirs)
    turns = sorted((max(a / our_least, b / their_least), math.log(b / a)) for a, b in zip(ours, theirs, strict=True))
    gains = [gain for n, (load, gain) in enumerate(turns) if n < 3 or load < _INTERRUPTED]
    middle, fastest = statistics.median(gains), math.log(their_least / our_least)
    spread = statistics.median(abs(gain - middle) for gain in gains)
    believed = min(max(middle, fastest - _LUCK), fastest + _LUCK)
    return believed, 1.86 * spread / math.sqrt(max(1, len(gains) - 2)) + abs(middle - believed)


def _typical_or_bound(samples: list[float]) -> float:
    """The typical cost; after only a few runs, a bound on it."""
    return min(_typical(samples) if len(samples) >= 8 else math.inf, _bound(samples))


def _typical(samples: list[float]) -> float:
    """The lower quartile: interference only ever adds time."""
    return sorted(samples)[len(samples) // 4]


def _bound(samples: list[float]) -> float:
    return 1.1 * min(samples)


class _Turns:
    def __init__(self, challenger: Timer, incumbent: Timer) -> None:
        self._challenger, self._incumbent = challenger, incumbent
        self._ours: list[float] = []
        self._theirs: list[float] = []
        self._order = random.Random(0)
        self.gain = self.error = 0.0

    @property
    def count(self) -> int:
        return len(self._ours)

    @property
    def ratio(self) -> float:
        return math.exp(-self.gain)

    @property
    def incumbent(self) -> float:
        return _typical_or_bound(self._theirs)

    def play(self, least: int, most: int, seconds: float, behind: float) -> None:
        """Until the difference is plain, the time is up, or the challenger is so far `behind`.

        Kernels that take long get fewer than `least` turns.
        """
        start = time.monotonic()
        while self.count < most:
            self._turn()
            spent = time.monotonic() - start
            plain = self.gain > 2 * _CONFIDENCE * self.error or self.gain + _CONFIDENCE * self.error < LEAST_GAIN
            if self.count > least // 2 and min(self.ratio, min(self._ours) / min(self._theirs)) > 1 + behind:
                return
            if (self.count >= least and (plain or spent > seconds)) or (self.count >= 3 and spent > 5 * seconds):
                return

    def _turn(self) -> None:
        # In a fixed order, the system's time slices could end in the same side's run turn after turn.
        if self._order.random() < 0.5:
            theirs, ours = self._incumbent(), self._challenger()
        else:
            ours, theirs = self._challenger(), self._incumbent()
        self.add(ours, theirs)

    def add(self, ours: float, theirs: float) -> None:
        self._theirs.append(theirs)
        self._ours.append(ours)
        self.gain, self.error = gain_and_error(self._ours, self._theirs)
