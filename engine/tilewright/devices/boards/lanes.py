"""Lanes for devices whose monitor times kernels out itself."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from tilewright.devices import runner
from tilewright.devices.lane import Lane
from tilewright.devices.worker import Result

_LINE_SECONDS = 900.0
"""Every exchange has a deadline of its own, so this only has to cover slow uploads, retries and a board's absence."""


@dataclass(frozen=True)
class _PatientLane:
    lane: Lane
    batch: int = 1

    def working(self, *, urgent: bool = False) -> AbstractContextManager[None]:
        return self.lane.working(urgent=urgent)

    def timing(self, *, urgent: bool = False) -> AbstractContextManager[None]:
        return self.lane.timing(urgent=urgent)

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        jobs_on_the_line: tuple[object, ...] = (runner.check, runner.measure)
        return self.lane.call(function, *arguments, timeout=timeout + _LINE_SECONDS * (function in jobs_on_the_line))

    def recycle(self) -> None:
        self.lane.recycle()

    def interrupt(self) -> None:
        self.lane.interrupt()


def patient(lanes: Sequence[Lane]) -> list[Lane]:
    return [_PatientLane(lane) for lane in lanes]
