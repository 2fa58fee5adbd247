"""A plan as a project keeps it, apart from any records, and what that holds an open model to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from tilewright.build.report import Latency
from tilewright.graph import KernelGraph
from tilewright.planning.plan import ModelSchedule, Pick
from tilewright.records.entries import Key, Pin
from tilewright.tensor import Workload

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Kept:
    """All that decides the files of an export, beside the model, the target and the buffers' pins."""

    model: str
    identity: str
    key: Key
    grounds: str
    """A digest of the target and the buffers' pins, which the plan was fitted to."""
    compiler: str
    layout: str
    patches: tuple[int, int]
    """So many of the first kernels run so many times."""
    latency: Latency
    picks: Mapping[str, Pick]
    """By workload hash."""
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The file and line of each pick, for messages."""
    forms: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Of the workloads whose form is not their hash."""
    versions: tuple["Kept", ...] = ()
    """The plans of the target's further versions."""

    def pick_of(self, workload: Workload) -> Pick | None:
        return self.picks.get(workload.hash) or self.carried_to([workload]).picks.get(workload.hash)

    def carried_to(self, workloads: Iterable[Workload]) -> "Kept":
        """For a model that was calibrated again. The workloads of one form take that form's picks in order."""
        hashes = {workload.hash: workload.form for workload in workloads}
        sources: dict[str, str] = {}
        for digest, form in hashes.items():
            alike = [old for old in self.picks if self.forms.get(old) == form]
            if alike and digest not in self.picks:
                free = (old for old in alike if old not in hashes and old not in sources.values())
                sources[digest] = next(free, alike[-1])
        sources |= {old: old for old in self.picks if old in hashes or old not in sources.values()}

        def carried(table: Mapping[str, _Value]) -> dict[str, _Value]:
            return {new: table[old] for new, old in sources.items() if old in table}

        labels, places, forms = map(carried, (self.labels, self.places, self.forms))
        return replace(self, picks=carried(self.picks), labels=labels, places=places, forms=forms)

    @property
    def is_tuned(self) -> bool:
        return any(pick.recorded for pick in self.picks.values())


@dataclass(frozen=True, eq=False)
class Hold:
    buffers: Mapping[str, str]
    """In place of the pins that the records hold."""
    since: float
    """Only what the records have learnt since then can displace a pick. At 0, all that they hold can."""
    kept: Kept | None = None
    kernels: KernelGraph | None = None
    """In the kept layout and patches."""
    picks: Mapping[Workload, Pick] = field(default_factory=dict)
    """Those that still apply. A time from another device or release is only an estimate here."""
    is_fitted: bool = False
    """Whether the model, the machine and the pins are still those that the plan was made for."""
    touched: frozenset[str] = frozenset()
    """The forms that were pinned or unpinned since."""

    def heeds_pin_of(self, workload: Workload) -> bool:
        """Whether a pin in the records counts."""
        own = [pick for other, pick in self.picks.items() if other.form == workload.form]
        return not own or workload.form in self.touched or (not self.since and all(x.origin != "pin" for x in own))

    @cached_property
    def pins(self) -> list[Pin]:
        """For a search. The other tuned schedules are seeds, so that it starts from them on any computer."""
        return [
            Pin(workload, self.kept.key, pick.schedule.to_json(), seed, pick.rule if seed else "")
            for workload, pick in self.picks.items()
            if self.kept and (not (seed := pick.origin != "pin") or pick.recorded)
        ]

    def as_kept(self, plan: ModelSchedule) -> Kept | None:
        """The kept plan, if this is it."""
        same = self.is_fitted and not self.touched and plan.kernels is self.kernels and plan.picks == self.picks
        return self.kept if same else None
