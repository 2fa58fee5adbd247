"""What a tuning reports as it goes. Costs are in the device's unit."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.planning.plan import ModelSchedule
from tilewright.records.entries import Run, Trial


@dataclass(frozen=True)
class TrialEnded:
    """The trial is already committed."""

    trial: Trial
    elapsed: float


@dataclass(frozen=True)
class Progress:
    elapsed: float
    """Seconds of the budget, which leaves out pauses."""
    budget: float
    activity: str
    trials: int
    seconds: float | None
    """The sum of the model's kernels, once each has been timed."""
    spent: Mapping[str, float]
    """The seconds that slots have given each workload, by its form."""
    paused: bool


@dataclass(frozen=True)
class Improved:
    """The best plan so far. Sent once every kernel has been timed, and then at most twice a second."""

    plan: ModelSchedule


@dataclass(frozen=True)
class Notice:
    """A warning that stops nothing. Each is sent once a run."""

    message: str


@dataclass(frozen=True)
class Finished:
    plan: ModelSchedule
    run: Run
    """With its first and best costs."""
    trials: int
    reason: str
    """ "budget", "stopped", or "roofline" when no kernel had more to gain."""
    reserved: float = 0.0
    """The seconds that it left for the export."""

    @property
    def is_settled(self) -> bool:
        """Whether it ended before its time, with nothing more to gain."""
        return self.reason == "roofline"


Event = TrialEnded | Progress | Improved | Notice | Finished
