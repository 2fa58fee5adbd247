"""What a run knows of one workload."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.measure.subjects import Subject
from tilewright.memory.limits import MemoryLimit
from tilewright.planning.plan import Origin, Pick
from tilewright.planning.space import Candidate, digest_of
from tilewright.records.entries import OK, Pin, Trial
from tilewright.tensor import Workload
from tilewright.tuning.cost_model import Samples, samples_of
from tilewright.tuning.evolution import Elite, Structure, structure_of

_ROOFLINE_SHARE = 0.97
"""A kernel that reaches this share of its roofline has little left to gain."""

_REFUTED = 1.05
"""A floor that lies this far above a kernel's cost says nothing about it."""

_MOST_ENTRIES = 400
"""Past this, a task keeps only its best and its latest trials in memory, so that a long run does not grow."""

_CLEARLY_BEHIND = 1.05


@dataclass(eq=False)
class Entry:
    """A good trial. `cost` follows the incumbent's time whenever that is corrected, so that all stay comparable."""

    trial: Trial
    cost: float


@dataclass(eq=False)
class Task:
    subject: Subject
    memory_limit: MemoryLimit | None = None
    """What the limits of the pools leave it."""
    marks: Mapping[str, str] = field(default_factory=dict)
    """The custom rule that each marked stage asks for."""
    tunable: bool = True
    pin: Trial | None = None
    planned: Any = None
    """Its schedule in the plan that the run began with."""
    best: Trial | None = None
    news: Trial | None = None
    """The last trial that gained enough to be worth a trial to each twin."""
    first: Trial | None = None
    """The best when the run began."""
    first_cost: float | None = None
    expected: float = 0.0
    """What it is thought to cost before it is timed. Set only when there may be no time to survey it."""
    least_flops: float | None = None
    floor: float = 0.0
    floor_is_doubtful: bool = False
    """It rests on timed peaks, which a busy machine lowers. It then steers the search, and never ends it."""
    build_seconds: float = 0.0
    """How long one of its kernels has lately taken to compile."""
    load_seconds: float = 0.0
    """How long the best kernel's weights take to pack."""
    starts: list[Candidate] = field(default_factory=list)
    """The analytic best of each structure, until it has been tried."""
    twins: list["Task"] = field(default_factory=list, repr=False)
    """Tasks with the same main work. What one finds, the others try."""
    entries: list[Entry] = field(default_factory=list)
    timed: int = 0
    """How many entries it has had."""
    seen: set[str] = field(default_factory=set)
    """The digests of schedules that need no trial."""
    codes: set[str] = field(default_factory=set)
    """The machine code that has been timed."""
    borrowed: set[int] = field(default_factory=set)
    """The ids of other tasks' trials whose choices it has tried."""
    pins_tried: list[Pin] = field(default_factory=list)
    surveyed: bool = False
    rounds: int = 0
    barren_rounds: int = 0
    """How many rounds in a row have found nothing new to try."""
    slots: int = 0
    """How many slots work on it now."""
    last_slot: object = None
    """Its worker may still have the kernel's cases, its weights and its incumbent."""
    spent: float = 0.0
    spent_in_vain: float = 0.0
    """The seconds since it last gained."""
    _pick: tuple[Trial, Pick] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def workload(self) -> Workload:
        return self.subject.workload

    @property
    def chosen(self) -> Trial | None:
        return self.pin or self.best

    @property
    def pick(self) -> Pick | None:
        """Kept, since the plan so far is asked for twice a second."""
        chosen = self.chosen
        origin: Origin = "pin" if self.pin else "record"
        if chosen and (self._pick is None or self._pick[0] is not chosen or self._pick[1].origin != origin):
            self._pick = chosen, Pick.of(chosen, origin)
        return self._pick[1] if self._pick else None

    @property
    def cost(self) -> float:
        return (chosen.seconds if (chosen := self.pin or self.best) else None) or 0.0

    @property
    def chosen_bytes(self) -> int:
        """The size of the chosen kernel's weights."""
        size = self.chosen.details.get("constant_bytes") if self.chosen else None
        return size if isinstance(size, int) else 0

    @property
    def is_at_roofline(self) -> bool:
        return 0 < self.cost * _ROOFLINE_SHARE <= self.floor

    @property
    def headroom(self) -> float:
        """The share of its cost that the roofline leaves to gain."""
        if not self.cost or self.floor > _REFUTED * self.cost:
            return 1.0
        return max(1 - self.floor / self.cost, 1 - _ROOFLINE_SHARE)

    @property
    def has_room(self) -> bool:
        """Whether another round could gain anything."""
        finished = self.is_at_roofline and not self.floor_is_doubtful
        return self.tunable and not self.pin and self.barren_rounds < 3 and not finished

    def serves(self, other: "Task") -> bool:
        """Whether a search for the other would be this one again."""
        ours, theirs = ((x.workload.form, x.memory_limit, x.marks, x.tunable) for x in (self, other))
        return ours == theirs

    def claim(self, digest: str) -> bool:
        """Whether the schedule is new. It is not, after this."""
        with self.lock:
            new = digest not in self.seen
            self.seen.add(digest)
            return new

    def remember(self, trial: Trial) -> None:
        with self.lock:
            self.seen.add(digest_of(trial.schedule))
            if trial.status == OK and trial.seconds:
                self.entries.append(Entry(trial, trial.seconds))
                self.timed += 1
            if len(self.entries) > _MOST_ENTRIES:
                ranked = sorted(self.entries, key=lambda entry: entry.cost)
                kept = {*ranked[: _MOST_ENTRIES // 8], *_heads(ranked).values(), *self.entries[-_MOST_ENTRIES // 2 :]}
                self.entries = [entry for entry in self.entries if entry in kept or entry.trial is self.first]

    def retimed(self, incumbent: Trial) -> None:
        """The machine was slower when the earlier trials were timed, and they were all measured against this one."""
        with self.lock:
            if self.best and self.best.id == incumbent.id and self.best.seconds and incumbent.seconds:
                factor = incumbent.seconds / self.best.seconds
                for entry in self.entries:
                    entry.cost *= factor
                self.best, self.first_cost = incumbent, self.first_cost and self.first_cost * factor

    def offer(self, trial: Trial) -> bool:
        """Makes the trial the best if it is."""
        with self.lock:
            if trial.status != OK or not trial.seconds:
                return False
            if self.best and self.best.seconds and trial.seconds >= self.best.seconds:
                return False
            if self.best and self.best.seconds and trial.seconds < 0.99 * self.best.seconds:
                self.spent_in_vain, self.news = 0.0, trial
            self.best, self.first, self.first_cost = trial, self.first or trial, self.first_cost or trial.seconds
            return True

    def leaders(self, count: int) -> list[Entry]:
        """The fastest trials."""
        with self.lock:
            return sorted(self.entries, key=lambda entry: entry.cost)[:count]

    def elites(self, count: int) -> list[Elite]:
        """The fastest trials that have choices, and as many that are each the fastest of their structure."""
        made = [(structure_of(e.trial.choices), e) for e in self.leaders(len(self.entries)) if e.trial.choices]
        sizes, fastest = Counter(niche for niche, _ in made), dict(reversed(made))
        heads = [entry for niche, entry in made if fastest[niche] is entry][:count]
        chosen = [(niche, entry) for place, (niche, entry) in enumerate(made) if place < count or entry in heads]
        return [Elite(entry.trial.choices, entry.cost, sizes[niche]) for niche, entry in chosen]

    def lost_structures(self) -> set[Structure]:
        """Those whose fastest trial is clearly behind the best."""
        ranked = self.leaders(len(self.entries))
        return {niche for niche, entry in _heads(ranked).items() if entry.cost > _CLEARLY_BEHIND * ranked[0].cost}

    def samples(self) -> Samples:
        with self.lock:
            return samples_of([(entry.trial, entry.cost) for entry in self.entries])


def _heads(ranked: list[Entry]) -> dict[Structure, Entry]:
    """The fastest of each structure."""
    return {structure_of(entry.trial.choices): entry for entry in reversed(ranked) if entry.trial.choices}
