"""The schedules that the rules allow for one workload, each named by a few choices.

A schedule from outside, such as a custom rule's or a hand edit, has choices too: its steps with the tile sizes left
open, those sizes, and the default rule's choices for the stages that it leaves alone.
"""

import hashlib
import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from tilewright.cost.work import estimate
from tilewright.measure.other_sizes import smaller_sizes
from tilewright.rules.draft import Aliases, Choice, Chooser, Draft, default_rule, tile_sizes
from tilewright.schedule import Annotation, LoopKind, Schedule, State
from tilewright.schedule.steps import Annotate, Split
from tilewright.targets import Target
from tilewright.tensor import Workload, as_usual, at_sizes, points, valid_sizes
from tilewright.variants.variant import variant, variant_names

Choices = Mapping[str, Choice]

GIVEN = "given"
"""The choice that holds such a schedule's steps, and the name of its rule."""
STRUCTURAL = ("variant", "fusion", "lanes", "overlaps", GIVEN)
"""The choices that belong to no one stage."""

_PROMISING_VARIANTS = 4
_NEAR_SIZES = 5
_predicted = attrgetter("predicted")


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    rule: str
    choices: Choices
    predicted: float
    """The analytic model's seconds."""
    features: tuple[float, ...]
    options: Mapping[str, Sequence[Choice]] = field(default_factory=dict)
    """What each choice could have been, the rule's favourite first."""
    is_given: bool = False
    """It came from outside as it is, and was not made from choices."""

    @cached_property
    def stored(self) -> dict[str, Any]:
        """Its schedule as JSON. Once a worker has made this, it travels with the candidate."""
        return self.schedule.to_json()

    @cached_property
    def digest(self) -> str:
        return digest_of(self.stored)


def digest_of(stored: Any) -> str:
    """Of a schedule's JSON."""
    return hashlib.blake2b(json.dumps(stored, sort_keys=True).encode(), digest_size=8).hexdigest()


class Space:
    def __init__(self, workload: Workload, target: Target, threads: int) -> None:
        self.workload, self.target, self.threads = workload, target, threads
        self._rule = default_rule(target)
        self._variants = variant_names(workload, target)
        self._starts: list[Candidate] = []

    def first(self) -> Candidate:
        return self.starts()[0]

    def starts(self) -> list[Candidate]:
        """The rule's favourite for each opening of the promising variants, the fastest by estimate first."""
        if not self._starts:
            first, *others = self._rule.openings
            found = sorted((self.realise({"variant": name, **first}) for name in self._variants), key=_predicted)
            found += [
                self.realise({"variant": promising.schedule.variant, **opening})
                for promising in found[:_PROMISING_VARIANTS]
                for opening in others
                if opening.keys() <= promising.choices.keys()
            ]
            self._starts = sorted({x.schedule: x for x in reversed(found)}.values(), key=self._rank)
        return list(self._starts)

    def _rank(self, candidate: Candidate) -> float:
        """Where sizes vary, smaller ones count too: a few rows leave threads idle that share the work by rows."""
        dag = variant(self.workload, candidate.schedule.variant).dag
        typical = valid_sizes(dag)
        fixed = [at_sizes(dag, sizes) for sizes in (typical, smaller_sizes(dag, typical))] if typical else []
        states = (State.of(each).apply(*candidate.schedule.steps) for each in fixed if all(map(points, each.stages)))
        return math.prod([candidate.predicted, *(estimate(x, self.target, self.threads)[0] for x in states)])

    def realise(self, choices: Choices, rng: random.Random | None = None, aliases: Aliases | None = None) -> Candidate:
        """The nearest legal choices, as a `Chooser` with these arguments makes them."""
        if GIVEN in choices:
            return self._refilled(choices)
        choose = Chooser(choices, rng, aliases)
        name = choose("variant", self._variants)
        dag = variant(self.workload, name).dag
        draft = Draft(State.of(as_usual(dag)), self.target, choose, widest_state=State.of(dag) if dag.symbols else None)
        state = self._rule.sketch(draft, self.threads, frozenset())
        return replace(self._candidate(name, state, choose.made), options=choose.options)

    def adopt(self, schedule: Schedule, rule: str, *, completing: bool) -> Candidate:
        """A schedule from outside. With `completing`, the default rule schedules the stages that it leaves alone."""
        state, choices = schedule.state(self.workload), _opened(schedule, rule)
        if completing:
            state = self._completed(state, choose := Chooser({"fusion": "none"}))
            choices = {**choose.made, **choices}
        return replace(self._candidate(schedule.variant, state, choices), rule=rule, is_given=True)

    def _refilled(self, choices: Choices) -> Candidate:
        rule, stored = json.loads(str(choices[GIVEN]))
        sketch, choose = Schedule.from_json(stored), Chooser({**choices, "fusion": "none"})
        state = Schedule(sketch.variant).state(self.workload)
        for step in sketch.steps:
            if isinstance(step, Split):
                extent = state.computation(step.stage).loop(step.loop).extent or 1
                sizes = (
                    size or choose(name, _sizes_near(int(choices.get(name, 1)), extent))
                    for name, size in _factors(step).items()
                )
                step = replace(step, factors=tuple(sizes))
            state = state.apply(step)
        state = self._completed(state, choose)
        candidate = self._candidate(sketch.variant, state, {**choose.made, GIVEN: choices[GIVEN]})
        return replace(candidate, rule=f"{rule}, mutated", options=choose.options)

    def _completed(self, state: State, choose: Chooser) -> State:
        touched = {step.stage for step in state.steps}
        touched |= {x.stage for x in state.attached if state[x.stage].loop(x.loop).kind is not LoopKind.SPECIAL}
        touched |= {stage.name for stage in state.stages if stage.origin in touched}
        touched |= {
            reader
            for stage in state.stages
            if stage.site and stage.name in touched
            for reader in state.readers[stage.name]
        }
        state = self._rule.sketch(Draft(state, self.target, choose), self.threads, frozenset(touched))
        # The given steps may rely on where the other stages are computed, so that is no choice.
        choose.made.pop("fusion", None)
        choose.options.pop("fusion", None)
        return state

    def sample(self, rng: random.Random) -> Candidate:
        return self.realise({}, rng)

    def mutate(self, parent: Candidate, rng: random.Random) -> Candidate:
        """One or two choices changed, more often to options that the rule favours."""
        options, changed = parent.options, dict(parent.choices)
        for name in rng.sample(list(options), min(len(options), rng.choice((1, 1, 2)))):
            others = [option for option in options[name] if option != changed[name]]
            changed[name] = rng.choices(others, [1 / (2 + place) for place in range(len(others))])[0]
            if name in STRUCTURAL:  # the other choices were made for another structure
                return self.realise(structural(changed))
        return self.realise(changed)

    def _candidate(self, variant_name: str, state: State, choices: Choices) -> Candidate:
        if state.origin is not (usual := as_usual(variant(self.workload, variant_name).dag)) and usual.symbols:
            state = State.of(usual).apply(*state.steps)
        cost = estimate(state, self.target, self.threads)
        return Candidate(Schedule(variant_name, state.steps), self._rule.name, choices, *cost)


def _opened(schedule: Schedule, rule: str) -> Choices:
    """A vector's width is no tile size, and stays."""
    marks = (step for step in schedule.steps if isinstance(step, Annotate))
    vectors = {f"{mark.stage}.{mark.loop}" for mark in marks if mark.annotation == Annotation.VECTORIZE}
    steps, sizes = list(schedule.steps), dict[str, int]()
    for place, step in enumerate(steps):
        if isinstance(step, Split):
            factors = _factors(step)
            sizes |= {name: size for name, size in factors.items() if size and name not in vectors}
            steps[place] = replace(step, factors=tuple(None if name in sizes else factors[name] for name in factors))
    return {GIVEN: json.dumps([rule, Schedule(schedule.variant, tuple(steps)).to_json()]), **sizes}


def _factors(split: Split) -> dict[str, int | None]:
    """By the loops whose extents they are."""
    return {f"{split.stage}.{split.loop}.{level}": size for level, size in enumerate(split.factors, 1)}


def _sizes_near(size: int, extent: int) -> list[int]:
    others = (*tile_sizes(extent, size)[:_NEAR_SIZES], size - 1, size + 1)
    return [size, *(other for other in others if 1 <= other <= extent)]


def structural(choices: Choices) -> dict[str, Choice]:
    return {name: value for name, value in choices.items() if name in STRUCTURAL}
