"""A plan as a project keeps it, apart from any records, and what that holds an open model to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.build.report import Latency
from tilewright.graph import KernelGraph
from tilewright.planning.plan import ModelSchedule, Pick
from tilewright.records.entries import Key, Pin
from tilewright.tensor import Workload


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
    touched: frozenset[Workload] = frozenset()
    """Pinned or unpinned since."""

    def heeds_pin_of(self, workload: Workload) -> bool:
        """Whether a pin in the records counts."""
        own = self.picks.get(workload)
        return own is None or workload in self.touched or (not self.since and own.origin != "pin")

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
