"""What a run knows of one workload."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.records.entries import OK, Trial
from tilewright.search.candidates import digest_of_json
from tilewright.search.cost_model import Samples
from tilewright.search.trials import Subject, features_of
from tilewright.tensor.workload import Workload

ROOFLINE_SHARE = 0.97
"""A kernel that reaches this share of its roofline is done."""

_MOST_SAMPLES = 400


@dataclass(eq=False)
class Entry:
    """A good trial. `cost` follows the incumbent's time whenever that is corrected, so that all stay comparable."""

    trial: Trial
    cost: float


@dataclass(eq=False)
class Task:
    subject: Subject
    max_scratch: int | None = None
    marks: Mapping[str, str] = field(default_factory=dict)
    """The custom rule that each marked stage asks for."""
    tunable: bool = True
    pin: Trial | None = None
    best: Trial | None = None
    first_cost: float | None = None
    floor: float = 0.0
    load_seconds: float = 0.0
    """How long the best kernel's weights take to pack."""
    entries: list[Entry] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)
    """The digests of schedules that need no trial."""
    codes: set[str] = field(default_factory=set)
    """The machine code that has been timed."""
    surveyed: bool = False
    rounds: int = 0
    barren_rounds: int = 0
    """How many rounds in a row have found nothing new to try."""
    lanes: int = 0
    """How many lanes work on it now."""
    spent: float = 0.0
    spent_in_vain: float = 0.0
    """The seconds since it last gained."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def workload(self) -> Workload:
        return self.subject.workload

    @property
    def chosen(self) -> Trial | None:
        return self.pin or self.best

    @property
    def cost(self) -> float:
        return (self.chosen.seconds if self.chosen else None) or 0.0

    @property
    def has_room(self) -> bool:
        """Whether another round could gain anything."""
        at_roofline = 0 < self.cost * ROOFLINE_SHARE <= self.floor
        return self.tunable and not self.pin and self.barren_rounds < 3 and not at_roofline

    def fits(self, scratch_bytes: int) -> bool:
        return self.max_scratch is None or scratch_bytes <= self.max_scratch

    def claim(self, digest: str) -> bool:
        """Whether the schedule is new. It is not, after this."""
        with self.lock:
            new = digest not in self.seen
            self.seen.add(digest)
            return new

    def remember(self, trial: Trial) -> None:
        with self.lock:
            self.seen.add(digest_of_json(trial.schedule))
            if trial.status == OK and trial.seconds:
                self.entries.append(Entry(trial, trial.seconds))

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
            if trial.status != OK or not trial.seconds or not self.fits(trial.scratch_bytes):
                return False
            if self.best and self.best.seconds and trial.seconds >= self.best.seconds:
                return False
            if self.best and self.best.seconds and trial.seconds < 0.99 * self.best.seconds:
                self.spent_in_vain = 0.0
            self.best, self.first_cost = trial, self.first_cost or trial.seconds
            return True

    def leaders(self, count: int) -> list[Entry]:
        """The fastest trials that fit."""
        with self.lock:
            return sorted((e for e in self.entries if self.fits(e.trial.scratch_bytes)), key=lambda e: e.cost)[:count]

    def samples(self) -> Samples:
        with self.lock:
            return samples_of([(entry.trial, entry.cost) for entry in self.entries[-_MOST_SAMPLES:]])


def samples_of(costs: list[tuple[Trial, float]]) -> Samples:
    rows = [(features, t.predicted, cost) for t, cost in costs if t.predicted and (features := features_of(t))]
    return Samples(tuple(row[0] for row in rows), tuple(row[1] for row in rows), tuple(row[2] for row in rows))
