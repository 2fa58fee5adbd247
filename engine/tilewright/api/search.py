"""Tuning models one after another, in equal shares of one budget."""

import threading
import time
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from tilewright.api.model import OpenModel
from tilewright.tuning.events import Event, Finished, Notice
from tilewright.tuning.rounds import Options
from tilewright.tuning.run import Tuning


@dataclass
class Search:
    models: Sequence[OpenModel]
    budget: float
    rules: Mapping[str, str | None]
    """Beside those that each model's source asks for."""
    started: float = field(default_factory=time.monotonic)
    only: Collection[str] = ()
    exporting: bool = False

    def __post_init__(self) -> None:
        self.ends: list[Finished] = []
        self._tuning: Tuning | None = None
        self._paused, self._stopped, self._lock = False, False, threading.RLock()

    def steer(self, *, paused: bool = False, stopped: bool = False) -> None:
        """From any thread. Once it is stopped, the events go on until the model in hand is `Finished`."""
        with self._lock:
            self._paused, self._stopped = paused, stopped
            if tuning := self._tuning:
                (tuning.stop if stopped else tuning.pause if paused else tuning.resume)()

    def events(self) -> Generator[Event]:
        batch = time.time()
        for number, model in enumerate(self.models, 1):
            if model.leave_history():
                yield Notice(f"'{model.graph.name}' had gone back to an earlier plan; tuning goes on from the best one")
            until = self.budget * number / len(self.models) - sum(end.reserved for end in self.ends)
            rules = {**(model.source.schedule_rules if model.source else {}), **self.rules}
            share = Options(until, self.started, self.exporting, frozenset(self.only), rules)
            with self._lock:
                self._tuning = Tuning(model.context, model.graph, share)
                self.steer(paused=self._paused, stopped=self._stopped)
            with closing(self._tuning.events()) as told:
                for event in told:
                    if isinstance(event, Finished):
                        self.ends.append(event)
                        model.history.note_run(event.plan, event.run, batch)
                    yield event
            if self.ends[-1].reason == "stopped":
                return
