"""Tuning models one after another, in equal shares of one budget."""

import threading
import time
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from tilewright.api.model import OpenModel
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.planning.context import Context
from tilewright.tuning.events import Event, Finished, Improved, Notice, Progress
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

    @property
    def is_settled(self) -> bool:
        """Whether every model's search ended early, with nothing more to gain."""
        return len(self.ends) == len(self.models) and all(end.is_settled for end in self.ends)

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
            each = self.budget / len(self.models)
            until = each * number - sum(end.reserved for end in self.ends)
            rules = {**(model.source.schedule_rules if model.source else {}), **self.rules}
            share = Options(until, self.started, self.exporting, frozenset(self.only), rules)
            share = yield from self._tune_versions(model, share, each)
            with closing(self._start(model.context, model.graph, share)) as told:
                for event in told:
                    if isinstance(event, Finished):
                        self.ends.append(event)
                        model.history.note_run(event.plan, event.run, batch)
                    yield event
            if self.ends[-1].reason == "stopped":
                return

    def _start(self, context: Context, graph: Graph, share: Options) -> Generator[Event]:
        with self._lock:
            self._tuning = Tuning(context, graph, share)
            self.steer(paused=self._paused, stopped=self._stopped)
            return self._tuning.events()

    def _tune_versions(self, model: OpenModel, share: Options, seconds: float) -> Generator[Event, None, Options]:
        """Those that the model's device runs, in equal parts of its `seconds`. Returns the baseline's share."""
        timed = [x for x in model.context.versions if x.device and x.key.device == model.key.device]
        for name in (x.target.name for x in model.context.versions if x not in timed):
            yield Notice(f"the code for {name} cannot be timed on this device, so it has records or first schedules")
        end = share.budget
        for number, context in enumerate(timed):
            own, name = (
                replace(share, budget=end - seconds * (len(timed) - number) / (len(timed) + 1)),
                context.target.name,
            )
            try:
                with closing(self._start(context, model.graph, own)) as told:
                    for event in told:
                        if isinstance(event, Progress):
                            share = replace(share, started=time.monotonic() - event.elapsed)  # which leaves out pauses
                            yield replace(event, budget=end, activity=f"{event.activity} ({name})", seconds=None)
                        elif isinstance(event, Finished):
                            share = replace(share, budget=share.budget - event.reserved)
                        elif not isinstance(event, Improved):
                            yield event
            except UserError as error:
                yield Notice(f"the code for {name} was not tuned: {error}")
        return share
