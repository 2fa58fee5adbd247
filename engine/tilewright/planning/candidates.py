"""Jobs for workers that turn a workload, stored choices or a bare schedule into candidates."""

import functools
from collections.abc import Mapping
from typing import Any

from tilewright.cache import cached
from tilewright.errors import UserError
from tilewright.planning.neighbours import aliases
from tilewright.planning.space import GIVEN, Candidate, Space, structural
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Workload
from tilewright.variants.variant import DIRECT, variant_names
from tilewright.workers.faults import log_exception

PLAIN = "plain"
"""The rule's name for the loops as they are written: always right, and rarely fast."""

HAND = "hand"
"""The rule's name for a schedule that a person wrote."""

_STALE = (UserError, LookupError, TypeError, ValueError, AttributeError)


@functools.lru_cache(maxsize=64)
def space_of(workload: Workload, target: Target, threads: int) -> Space:
    return Space(workload, target, threads)


@cached
def starts(workload: Workload, target: Target, threads: int) -> list[Candidate]:
    """The analytic best of each variant and sketch, best first."""
    return space_of(workload, target, threads).starts()


@cached
def start_like(workload: Workload, target: Target, threads: int, ranked: Workload) -> Candidate:
    """With the variant and the sketch that are best for another, of the same `ranked_work`."""
    return space_of(workload, target, threads).realise(structural(starts(ranked, target, threads)[0].choices))


def realised(workload: Workload, target: Target, threads: int, choices: Mapping[str, Any]) -> Candidate | None:
    """The nearest thing to stored choices, which may be of any release."""
    try:
        return space_of(workload, target, threads).realise(dict(choices))
    except _STALE as error:
        log_exception("realising stored choices", error)
        return None


def transferred(
    workload: Workload, target: Target, threads: int, origin: Workload, choices: Mapping[str, Any]
) -> Candidate | None:
    """The nearest thing here to the choices that were made for another workload. A given schedule is for its own."""
    if GIVEN in choices or (name := choices.get("variant", DIRECT)) not in variant_names(workload, target):
        return None
    try:
        return space_of(workload, target, threads).realise(choices, aliases=aliases(workload, origin, name))
    except _STALE as error:
        log_exception("translating another kernel's choices", error)
        return None


@cached
def described(workload: Workload, target: Target, threads: int, schedule: Schedule, rule: str) -> Candidate:
    """A schedule from outside the space, with its analytic estimate. Raises IllegalStep if it does not replay."""
    return space_of(workload, target, threads).adopt(schedule, rule, completing=False)


def hand_made(workload: Workload, target: Target, threads: int, stored: Any, rule: str = "") -> Candidate:
    return described(workload, target, threads, Schedule.from_json(stored), rule or HAND)


def completed(workload: Workload, target: Target, threads: int, schedule: Schedule, rule: str) -> Candidate:
    """A custom rule's schedule, with the stages that it left alone scheduled by the default rules."""
    return space_of(workload, target, threads).adopt(schedule, rule, completing=True)


@cached
def replays(workload: Workload, stored: Any) -> bool:
    """Whether this release can still apply a stored schedule."""
    try:
        return Schedule.from_json(stored).state(workload).is_complete
    except UserError:
        return False
