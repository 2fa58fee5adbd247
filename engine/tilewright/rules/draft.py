"""What every default rule is made of: a state that it is working on, its moves, and the choices that it leaves open."""

import itertools
import math
import pkgutil
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

from tilewright.schedule import Annotation, Site, State, Step
from tilewright.schedule.steps import Annotate, ComputeAt, Fuse, Reorder, Rfactor, Split
from tilewright.schedule.steps.rfactor import partials_of
from tilewright.targets import Gpu, Target

Choice = str | int
Option = TypeVar("Option", str, int)
Name = str | tuple[str, ...]
"""One word for a choice that belongs to no one stage. Another has its stage first, and is stored joined by dots."""
Aliases = Mapping[str, Sequence[str]]
"""For each stage, its counterparts in another DAG, the nearest first."""


class Chooser:
    """Makes the decisions that a rule leaves open. A rule lists each one's options with its own favourite first.

    Answers from `wanted` where it can, with the nearest number if need be; otherwise by chance, or the favourite.
    With `aliases`, `wanted` was chosen for another DAG.
    """

    def __init__(
        self, wanted: Mapping[str, Choice], rng: random.Random | None = None, aliases: Aliases | None = None
    ) -> None:
        self._wanted, self._rng, self._aliases = wanted, rng, aliases or {}
        self.made: dict[str, Choice] = {}
        self.options: dict[str, list[Choice]] = {}

    def __call__(self, name: Name, options: Iterable[Option]) -> Option:
        listed, parts = list(dict.fromkeys(options)), (name,) if isinstance(name, str) else name
        if len(listed) == 1:
            return listed[0]
        stored = map(".".join, itertools.product(*(self._aliases.get(part, [part]) for part in parts)))
        choice = self._pick(next((self._wanted[key] for key in stored if key in self._wanted), None), listed)
        self.made[".".join(parts)], self.options[".".join(parts)] = choice, list(listed)
        return choice

    def flag(self, name: Name, favourite: bool) -> bool:
        return bool(self(name, [int(favourite), int(not favourite)]))

    def tile(self, name: Name, tiles: Iterable[tuple[int, int]]) -> tuple[int, int]:
        spelt = {f"{height}x{width}": (height, width) for height, width in tiles}
        return spelt[self(name, spelt)]

    def _pick(self, wanted: Choice | None, options: list[Option]) -> Option:
        for option in options:
            if wanted in self._aliases.get(str(option), [option]):
                return option
        if isinstance(wanted, int) and isinstance(options[0], int):
            return min(options, key=lambda option: abs(math.log1p(int(option)) - math.log1p(abs(wanted))))
        return options[0] if self._rng is None else self._rng.choice(options)


@lru_cache(maxsize=1024)
def tile_sizes(count: int, favourite: int) -> Sequence[int]:
    """Sizes that cut `count` things into nearly equal tiles, those nearest the favourite first."""
    count = max(count, 1)
    wishes = {favourite, count, *(size << shift for size in (1, 3) for shift in range(11))}
    sizes = {-(-count // -(-count // max(wish, 1))) for wish in wishes}
    sizes |= {count // parts for parts in range(2, 9) if count % parts == 0}
    return sorted(sizes, key=lambda size: (abs(math.log(size / min(max(favourite, 1), count))), size))


@lru_cache(maxsize=4096)
def after(state: State, *steps: Step) -> State:
    """The candidates of one search share their first steps, and so the states and tensors that those make."""
    return state.apply(*steps)


@dataclass
class Draft:
    state: State
    target: Target
    choose: Chooser
    widest_state: State | None = field(default=None, kw_only=True)
    """If the state has the typical sizes for bounds: the one before any step, over their whole ranges."""

    @property
    def gpu(self) -> Gpu:
        assert self.target.gpu is not None
        return self.target.gpu

    def apply(self, *steps: Step) -> None:
        self.state = after(self.state, *steps)

    def split(self, stage: str, loop: str, *factors: int) -> list[str]:
        self.apply(step := Split(stage, loop, factors))
        return list(step.parts)

    def rfactor(self, stage: str, loop: str) -> str:
        self.apply(Rfactor(stage, loop))
        return partials_of(stage)

    def reorder(self, stage: str, loops: Sequence[str]) -> None:
        """These loops innermost, in this order."""
        names = [loop.name for loop in self.state[stage].loops]
        order = [*(name for name in names if name not in loops), *loops]
        if order != names:
            self.apply(Reorder(stage, tuple(order)))

    def fused(self, stage: str, loops: Sequence[str]) -> str:
        if len(loops) == 1:
            return loops[0]
        names = [loop.name for loop in self.state[stage].loops]
        first = names.index(loops[0])
        if names[first : first + len(loops)] != list(loops):
            self.reorder(stage, loops)
        self.apply(step := Fuse(stage, tuple(loops)))
        return step.fused

    def annotate(self, stage: str, loop: str, annotation: Annotation) -> None:
        self.apply(Annotate(stage, loop, annotation))

    def unroll(self, stage: str, loops: Sequence[str], *, vectorize_last: bool = False) -> None:
        vector = loops[-1] if vectorize_last and loops else None
        self.apply(*(Annotate(stage, x, Annotation.VECTORIZE if x == vector else Annotation.UNROLL) for x in loops))

    def write_out(self, stage: str, around: Sequence[str], tile: Sequence[str], *, vectorize_last: bool) -> None:
        """The loops of `tile` innermost and unrolled, and those `around` it just outside."""
        self.reorder(stage, [*around, *tile])
        self.unroll(stage, tile, vectorize_last=vectorize_last)

    def attach(self, stages: Sequence[str], site: Site | None) -> None:
        """With no site, the stages stay where they are."""
        if site is not None:
            self.apply(*(ComputeAt(name, site.stage, site.loop) for name in stages if name != site.stage))


@dataclass(frozen=True)
class Rule:
    """A back end's default rule."""

    name: str
    sketch: Callable[[Draft, int, frozenset[str]], State]
    """Schedules every stage but the named ones, for a number of threads."""
    openings: Sequence[Mapping[str, Choice]] = ({},)
    """Choices that change the whole shape of a schedule, so each deserves a start of its own."""


def default_rule(target: Target) -> Rule:
    rule: Rule = pkgutil.resolve_name(target.backend.rule)
    return rule
