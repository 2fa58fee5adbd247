"""Running a model's library in this process or in Node, and timing it."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tilewright.build.contents import Contents
from tilewright.build.package import built_library, load_library
from tilewright.devices.node.library import NodeLibrary
from tilewright.errors import IndexOutOfRange, UserError
from tilewright.targets import Target
from tilewright.tensor import Array
from tilewright_resources.loader import Library, RunError

_LEAST_RUNS = 2
_CONTEXT_FULL = 16


class PastBound(UserError):
    """A size that depends on data has passed the bound that the model was compiled with."""


class Runner:
    """Owns the library, and one set of pools. Threads take turns."""

    def __init__(self, library: Library | NodeLibrary) -> None:
        self._library, self._model = library, library.model()
        self._turn = threading.Lock()

    def close(self) -> None:
        with self._turn:
            self._library.close()

    def run(self, inputs: Sequence[Array]) -> dict[str, Array]:
        with self._calling():
            return self._model.run(inputs)

    def reset(self) -> None:
        with self._calling():
            self._model.reset()

    def seed(self, seed: int) -> None:
        with self._calling():
            self._model.seed(seed)

    def rewind(self, length: int) -> None:
        with self._calling():
            try:
                self._model.rewind(length)
            except (ValueError, TypeError) as error:
                raise UserError(str(error)) from error

    def times(self, inputs: Sequence[Array], seconds: float, prompt: Sequence[Array] | None = None) -> list[float]:
        """A decoder starts each run on an empty context, or on one that holds the prompt."""
        model = self._model

        def start() -> None:
            model.reset()
            if prompt is not None:
                model.run(prompt)

        with self._calling():
            if not model.context:
                return times_of(model.bind(inputs), seconds)
            start()
            undo = partial(model.rewind, model.length) if model.context["rewinds"] else start
            return times_of(model.bind(inputs), seconds, undo)

    def step_times(self, inputs: Sequence[Array]) -> list[float]:
        """Of one inference."""
        with self._calling():
            if self._model.context:
                self._model.reset()
            return [seconds for _, seconds in self._model.profile(inputs)]

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with self._turn:
                yield
        except RunError as error:
            advice = "" if error.detail or error.status == _CONTEXT_FULL else "; check its inputs"
            raise {1: IndexOutOfRange, 15: PastBound}.get(error.status, UserError)(f"{error}{advice}") from error


def runner_in(folder: Path, target: Target) -> Runner:
    """Of a library that has been built there. The folder may then go."""
    return Runner(NodeLibrary(folder) if target.system == "web" else Library(folder))


def runner_of(contents: Contents, cc: str | None) -> Runner:
    if contents.target.system != "web":
        return Runner(load_library(contents, cc))
    with built_library(contents, cc) as (folder, _):
        return runner_in(folder, contents.target)


def run_once(contents: Contents, cc: str | None, inputs: Sequence[Array]) -> dict[str, Array]:
    with closing(runner_of(contents, cc)) as runner:
        return runner.run(inputs)


@dataclass(frozen=True)
class Timing:
    """In seconds, or in what a board counts."""

    median: float
    fastest: float
    slowest: float
    runs: int

    @staticmethod
    def of(times: Sequence[float]) -> "Timing":
        return Timing(statistics.median(times), min(times), max(times), len(times))


def times_of(call: Callable[[], object], seconds: float, undo: Callable[[], object] | None = None) -> list[float]:
    """Each of as many calls as fit, after one that warms the caches and wakes the threads. `undo` is not timed.

    A call that runs in another process returns its own seconds.
    """
    end, times = time.perf_counter() + seconds, list[float]()
    call()
    while time.perf_counter() < end or len(times) < _LEAST_RUNS:
        if undo:
            undo()
        start = time.perf_counter()
        own = call()
        times.append(own if isinstance(own, float) else time.perf_counter() - start)
    return times
