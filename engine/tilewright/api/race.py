"""Times a model, alone or in turns with another runtime.

That runtime gets a process of its own and a pause after each turn, since an idle thread pool goes on spinning.
"""

import importlib
import importlib.util
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from tilewright.api.comparison import random_inputs
from tilewright.api.generation import Generation, generation_of, prompt_and_step, tokens_in
from tilewright.api.model import OpenModel
from tilewright.api.options import Source
from tilewright.api.running import Runner, Timing, times_of
from tilewright.api.streams import file_inputs
from tilewright.errors import UserError
from tilewright.extras import how_to_install
from tilewright.graph import Value
from tilewright.graph.trial_sizes import Choice, named
from tilewright.importers.load import Format, model_format
from tilewright.importers.onnx.file import onnx_path
from tilewright.importers.references import cut_onnx, litert_call
from tilewright.planning.pipeline import Report, silent
from tilewright.targets import usable_processors
from tilewright.tensor import Array
from tilewright.workers.worker import Worker, WorkerLost

OURS = "tilewright"
_TURNS, _LEAST_TURNS = 5, 2
_SETTLING_SECONDS = 0.1
_OPENING_SECONDS = 600

Call = Callable[[], object]
Timer = Callable[[float], list[float]]
"""Runs a model for about so many seconds, and gives the time of each run."""


@dataclass(frozen=True)
class SizeTimings:
    sizes: Mapping[str, int]
    timings: Mapping[str, Timing]
    """By each runtime's name."""
    problem: str = ""
    """Why there are none."""

    @property
    def ours(self) -> float | None:
        return self.timings[OURS].median if self.timings else None

    @property
    def theirs(self) -> float | None:
        return next((timing.median for name, timing in self.timings.items() if name != OURS), None)

    @property
    def speedup(self) -> float | None:
        return self.theirs / self.ours if self.theirs and self.ours else None

    @property
    def extent(self) -> int:
        """The product of the sizes, against which time is plotted."""
        return math.prod(self.sizes.values())


def _onnxruntime(source: Source, inputs: dict[str, Array], outputs: dict[str, Value], threads: int) -> Call:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = importlib.import_module("onnxruntime")
    options, model = runtime.SessionOptions(), onnx_path(source.path)
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if is_cut := source.cut_inputs or source.cut_outputs:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.parent))
    session = runtime.InferenceSession(
        cut_onnx(source.path, inputs, outputs).SerializeToString() if is_cut else str(model),
        options,
        providers=["CPUExecutionProvider"],
    )
    return lambda: session.run(None, inputs)


def _litert(source: Source, inputs: dict[str, Array], outputs: dict[str, Value], threads: int) -> Call:
    if source.cut_inputs or source.cut_outputs:
        raise UserError("LiteRT would run the whole model, so a graph that is cut cannot be timed against it")
    runtime = importlib.import_module("ai_edge_litert.interpreter")
    return litert_call(
        runtime.Interpreter(str(source.path), num_threads=threads), source.path, source.signature, inputs
    )


@dataclass(frozen=True)
class Peer:
    name: str
    """What `--against` takes, and the extra that holds it."""
    title: str
    module: str
    open: Callable[[Source, dict[str, Array], dict[str, Value], int], Call]
    """With its own default optimisations."""

    @property
    def is_installed(self) -> bool:
        importlib.invalidate_caches()  # It may have been installed while the studio was open.
        return importlib.util.find_spec(self.module) is not None


PEERS = {
    "onnxruntime": Peer("onnxruntime", "ONNX Runtime", "onnxruntime", _onnxruntime),
    "litert": Peer("litert", "LiteRT", "ai_edge_litert", _litert),
}

_opened: list[Call] = []


def peer_of(source: Source) -> Peer:
    """The runtime that reads the model's file."""
    return PEERS["litert" if model_format(source.path) is Format.TFLITE else "onnxruntime"]


def race(
    model: OpenModel, inputs: Sequence[Array], seconds: float, peer: str | None, report: Report, sizes: Sequence[Choice]
) -> tuple[dict[str, Timing], list[SizeTimings], Generation | None]:
    """Each runtime's timing by its name, on the inputs; and in as long again, on made-up ones at these sizes, or on
    the token that follows a decoder's prompt.
    """
    if model.runs_on_a_board and peer:
        raise UserError(f"{peer} runs on this computer and not on {model.machine.device}; leave out --against")
    with closing(model.context.workers.extra()) as worker:
        theirs = {peer: open_peer(worker, PEERS[peer], model, inputs)} if peer else {}
        with closing(model.runner(report)) as runner:

            def timers(arrays: Sequence[Array]) -> dict[str, Timer]:
                other = {peer: open_peer(worker, PEERS[peer], model, arrays)} if peer else {}
                return {OURS: partial(runner.times, arrays), **other}

            first = in_turns(model, {OURS: partial(runner.times, inputs), **theirs}, seconds, report)
            if isinstance(runner, Runner) and (calls := prompt_and_step(model.graph, inputs)):
                prompt, step = calls
                past = tokens_in(model.graph, prompt)
                theirs = {peer: open_peer(worker, PEERS[peer], model, step, past)} if peer else {}
                steps = in_turns(model, {OURS: partial(runner.times, step, prompt=prompt), **theirs}, seconds, report)
                return first, [], generation_of(model, inputs, medians(first), medians(steps))
            return first, list(timed_across(model, sizes, timers, seconds, report)), None


def medians(timings: Mapping[str, Timing]) -> dict[str, float]:
    return {name: timing.median for name, timing in timings.items()}


def timed_across(
    model: OpenModel,
    choices: Sequence[Choice],
    timers: Callable[[Sequence[Array]], Mapping[str, Timer]],
    seconds: float,
    report: Report,
) -> Iterator[SizeTimings]:
    for number, sizes in enumerate(choices):
        report("Timing across the range", number, len(choices))
        arrays, share = random_inputs(model.graph, sizes=sizes), seconds / len(choices)
        try:
            yield SizeTimings(named(sizes), in_turns(model, timers(arrays), share, silent, share))
        except UserError as error:
            yield SizeTimings(named(sizes), {}, str(error))


def in_turns(
    model: OpenModel, timers: Mapping[str, Timer], seconds: float, report: Report, patience: float = math.inf
) -> dict[str, Timing]:
    """A model so slow that its turns outlast the seconds of `patience` gets fewer."""
    if model.runs_on_a_board:
        report("Timing", 0, 0)
        return {name: Timing.of(timer(seconds)) for name, timer in timers.items()}
    times: dict[str, list[float]] = {name: [] for name in timers}
    end = time.monotonic() + patience
    for number in range(_TURNS):
        if number >= _LEAST_TURNS and time.monotonic() > end:
            break
        report("Timing", number, _TURNS)
        for name, timer in timers.items():
            with quiet(model):
                times[name] += timer(seconds / _TURNS / len(timers))
            if len(timers) > 1 and model.context.threads > 1:
                time.sleep(_SETTLING_SECONDS)
    return {name: Timing.of(taken) for name, taken in times.items()}


@contextmanager
def quiet(model: OpenModel) -> Iterator[None]:
    """Waits until the program's workers neither compile nor time, and keeps them so."""
    with model.context.workers.claims.claim(usable_processors()):
        yield


def open_peer(worker: Worker, peer: Peer, model: OpenModel, inputs: Sequence[Array], past: int = 0) -> Timer:
    """Has the worker load the model, or the same cut of it, into that runtime. A decoder has `past` positions."""
    source, graph = model.source, model.graph
    assert source is not None
    given, outputs = dict(zip(graph.inputs, inputs, strict=True)), {name: graph.values[name] for name in graph.outputs}
    given = file_inputs(source, graph, given, past)
    threads = min(model.context.threads, len(usable_processors()))  # as the library has it
    try:
        worker.call(_open, peer, source, given, outputs, threads, timeout=_OPENING_SECONDS)
    except WorkerLost as lost:
        if lost.status == "interrupted":
            raise
        raise UserError(f"{source.path}: {peer.name} cannot run this model: {lost}") from lost
    return lambda seconds: worker.call(_take_turn, seconds, timeout=seconds + _OPENING_SECONDS)


def _open(peer: Peer, source: Source, inputs: dict[str, Array], outputs: dict[str, Value], threads: int) -> None:
    try:
        _opened.clear()
        _opened.append(peer.open(source, inputs, outputs, threads))
        _opened[-1]()
    except ImportError as error:
        raise UserError(f"timing this model against {peer.title} needs it; {how_to_install(peer.name)}") from error
    except UserError:
        raise
    except Exception as error:  # The runtimes' errors share no other base class.
        raise UserError(f"{source.path}: {peer.name} cannot run this model: {error}") from error


def _take_turn(seconds: float) -> list[float]:
    return times_of(_opened[-1], seconds)
