"""A kernel's schedule as the user edits it."""

from dataclasses import dataclass, field

from tilewright.records.entries import Trial
from tilewright.schedule.schedule import Schedule


@dataclass
class Draft:
    """A history with undo and redo. None in it stands for the best schedule, whichever that is at the time."""

    history: list[Schedule | None] = field(default_factory=lambda: [None])
    position: int = 0
    trials: dict[Schedule, Trial] = field(default_factory=dict)
    rivals: dict[Schedule, float | None] = field(default_factory=dict)
    """The best time when each hand edit was measured."""
    rules: dict[Schedule, str] = field(default_factory=dict)
    """What proposed each schedule that was shown and is no edit."""
    obstacles: dict[Schedule, str] = field(default_factory=dict)
    """Why an edit could not be timed, such as that no device runs the target."""

    @property
    def schedule(self) -> Schedule | None:
        return self.history[self.position]

    def can_move(self, by: int) -> bool:
        return 0 <= self.position + by < len(self.history)

    def push(self, schedule: Schedule | None, shown: Schedule) -> None:
        """`shown` is what undo returns to, even if the edit becomes the best."""
        self.history[self.position :] = [shown, schedule]
        self.position += 1
