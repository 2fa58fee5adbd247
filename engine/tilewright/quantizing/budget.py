"""The order in which layers go back to wider types, and how far along it the error fits the budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.quantizing.layers import Level

_ROUNDS, _SURPRISE = 4, 4.0
"""How often the order may be made, and by what factor a step must beat its estimate for it to be made again."""


@dataclass(frozen=True)
class Option:
    """A layer at one level."""

    level: Level
    noise: float
    """The square of the error that it causes alone. Those of different layers about add up."""
    time: float
    cost: float
    """Its time, with a little for its bytes."""


@dataclass(frozen=True)
class Stop:
    levels: Mapping[str, Level]
    noise: float
    time: float
    changed: str | None


def fitted(
    options: Mapping[str, Sequence[Option]], error_of: Callable[[Stop], float], budget: float, *, floats_last: bool
) -> tuple[list[Stop], int]:
    """A path, and the place on it that fits the budget.

    Where the last step removes far more error than its layer showed alone, the layer is weighed anew.
    """
    options, found = dict(options), []
    for _ in range(_ROUNDS):
        stops = path_through(options, floats_last=floats_last)
        place = first_within(stops, error_of, budget)
        found.append((stops, place))
        if (name := stops[place].changed) is None:
            break
        before, after = stops[place - 1 : place + 1]
        removed = error_of(before) ** 2 - error_of(after) ** 2
        if removed < max(_SURPRISE * (before.noise - after.noise), budget**2 / _SURPRISE):
            break
        options[name] = [replace(x, noise=x.noise + removed * (x.level < after.levels[name])) for x in options[name]]
    return min(found, key=lambda own: (error_of(own[0][own[1]]) > budget, own[0][own[1]].time))


def path_through(options: Mapping[str, Sequence[Option]], *, floats_last: bool) -> list[Stop]:
    """From every layer's first option to its last. Each step removes the most noise for its cost."""
    now = {name: own[0] for name, own in options.items()}

    def stop(changed: str | None) -> Stop:
        chosen = now.values()
        levels = {name: option.level for name, option in now.items()}
        return Stop(levels, sum(x.noise for x in chosen), sum(x.time for x in chosen), changed)

    def worth(step: tuple[str, Option]) -> tuple[bool, float, int]:
        old, new = now[step[0]], step[1]
        gain = (old.noise - new.noise) / (new.cost - old.cost) if new.cost > old.cost else math.inf
        return not (floats_last and new.level is Level.FLOAT), gain, -new.level

    stops = [stop(None)]
    while steps := [(name, x) for name, own in options.items() for x in own if x.level > now[name].level]:
        name, now[name] = max(steps, key=worth)
        stops.append(stop(name))
    return stops


def first_within(stops: Sequence[Stop], error_of: Callable[[Stop], float], budget: float) -> int:
    """An early stop whose error fits, or else the last. Guesses from the layers' noise take turns with halving."""
    low, high, known = -1, len(stops), dict[int, float]()
    while high - low > 1:
        guesses = estimates(stops, known)
        fitting = [k for k in range(low + 1, high) if guesses[k] <= budget]
        place = 0 if not known else (low + high) // 2 if len(known) % 3 == 0 else min(fitting, default=high - 1)
        known[place] = error_of(stops[place])
        low, high = (low, place) if known[place] <= budget else (place, high)
    return min(high, len(stops) - 1)


def estimates(stops: Sequence[Stop], known: Mapping[int, float]) -> list[float]:
    """The error at every stop, scaled to pass through those that were measured."""
    plain = np.sqrt([max(stop.noise, 0) for stop in stops])
    anchors = [k for k in sorted(known) if plain[k] > 0]
    factors = np.interp(range(len(stops)), anchors, [known[k] / plain[k] for k in anchors]) if anchors else 1
    return [known.get(k, float(error)) for k, error in enumerate(plain * factors)]
