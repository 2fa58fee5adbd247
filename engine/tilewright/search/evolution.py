"""Proposes a workload's next candidates, in a worker: many are bred and ranked, and only a few are returned."""

import functools
import json
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.search.candidates import digest, space_of, transferred
from tilewright.search.cost_model import scores
from tilewright.search.space import Candidate, Space
from tilewright.targets.target import Target
from tilewright.tensor.workload import Workload

_GENERATION = 12
_KEPT = 48
_MOST_BRED = 400
_CROSSED, _FRESH = 0.15, 0.1
"""The shares of children that have two parents, or none. The rest are mutations."""


@dataclass(frozen=True)
class Request:
    workload: Workload
    target: Target
    threads: int
    count: int
    seconds: float
    seed: int
    seen: frozenset[str]
    """The digests of the schedules that need no further trial."""
    elites: tuple[Mapping[str, Any], ...] = ()
    """The choices of the best trials, best first."""
    trees: bytes = b""
    least_predicted: float = 1.0


def at_random(request: Request) -> list[Candidate]:
    """The baseline that the evolutionary search is compared with."""
    space, rng = space_of(request.workload, request.target, request.threads), random.Random(request.seed)
    found: dict[str, Candidate] = {}
    for _ in range(8 * request.count):
        candidate = space.sample(rng)
        if (name := digest(candidate.schedule)) not in request.seen:
            found[name] = candidate
        if len(found) == request.count:
            break
    return list(found.values())


def evolve(request: Request) -> list[Candidate]:
    """The most promising new candidates, and one or two long shots that keep the cost model honest."""
    place = (request.workload, request.target, request.threads)
    space, rng, pool = space_of(*place), random.Random(request.seed), _survivors(*place)
    deadline = time.monotonic() + request.seconds
    elites = [elite for choices in request.elites if (elite := _elite(*place, json.dumps(choices)))]
    for name in request.seen.intersection(pool):
        del pool[name]
    ranked = _ranked(request, pool)
    for generation in range(_MOST_BRED // _GENERATION):
        parents = [pool[name] for name in ranked[:8]]
        for _ in range(_GENERATION):
            child = _child(space, rng, elites if elites and (rng.random() < 0.65 or not parents) else parents, elites)
            if (name := digest(child.schedule)) not in request.seen:
                pool[name] = child
        ranked = _ranked(request, pool)
        if time.monotonic() > deadline and (len(pool) >= request.count or generation >= 3):
            break
    chosen = [pool.pop(name) for name in _chosen(ranked, pool, request.count, rng)]
    for name in ranked[_KEPT:]:
        pool.pop(name, None)
    return chosen


@functools.lru_cache(maxsize=64)
def _survivors(workload: Workload, target: Target, threads: int) -> dict[str, Candidate]:
    """Candidates that earlier rounds bred but did not return, by digest."""
    return {}


@functools.lru_cache(maxsize=512)
def _elite(workload: Workload, target: Target, threads: int, choices: str) -> Candidate | None:
    return transferred(workload, target, threads, json.loads(choices))


def _child(space: Space, rng: random.Random, parents: list[Candidate], mates: list[Candidate]) -> Candidate:
    luck = rng.random()
    if not parents or luck < _FRESH:
        return space.sample(rng)
    parent = parents[int(len(parents) * rng.random() ** 2)]
    if mates and luck < _FRESH + _CROSSED:
        return space.cross(parent.choices, rng.choice(mates).choices, rng)
    return space.mutate(parent.choices, rng)


def _ranked(request: Request, pool: Mapping[str, Candidate]) -> list[str]:
    costs = scores(request.trees, list(pool.values()), request.least_predicted)
    return [name for _, name in sorted(zip(costs, pool, strict=True))]


def _chosen(ranked: list[str], pool: Mapping[str, Candidate], count: int, rng: random.Random) -> list[str]:
    """Candidates that the models cannot tell apart are likely to run alike, so the second of them waits."""
    unlike = {tuple(pool[name].features): name for name in reversed(ranked)}
    order = sorted(ranked, key=lambda name: unlike[tuple(pool[name].features)] != name)
    best, rest = order[: count - count // 4], order[count - count // 4 :]
    hopeful = rest[: max(count, len(rest) // 2)]
    return best + rng.sample(hopeful, min(len(hopeful), count // 4))
