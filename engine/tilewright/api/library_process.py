"""A model's library, linked and run in a process of its own, which can be ended at any moment."""

import statistics
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from tilewright.api.comparison import Comparison, compare_decoder, compare_outputs
from tilewright.api.model import OpenModel
from tilewright.api.options import Source
from tilewright.api.running import Runner, runner_in
from tilewright.build.c_text import prefixes
from tilewright.build.contents import Contents
from tilewright.build.footprint import Linked, linked_sizes
from tilewright.build.package import built_library
from tilewright.build.weights import Weights
from tilewright.codegen.kernel import BuiltKernel
from tilewright.codegen.link import Toolset
from tilewright.devices.boards.bench import BoardBench
from tilewright.devices.boards.library import BoardRunner
from tilewright.devices.catalogue import find_device, kind_of
from tilewright.devices.cpu import obstacle
from tilewright.devices.device import Device
from tilewright.errors import UserError
from tilewright.graph import Graph, KernelGraph
from tilewright.memory.layout import MemoryLayout
from tilewright.planning.building import build_checked, build_preparations
from tilewright.planning.pipeline import Report
from tilewright.planning.plan import Plan
from tilewright.targets import Target
from tilewright.tensor import Array
from tilewright.workers.pool import Workers

_LONGEST_SECONDS = 1800
_LEAST_RUNS, _MOST_RUNS = 3, 2000


def emulator_of(model: OpenModel) -> Device | None:
    """The model's device, if that is an emulated board, of which any process can start its own."""
    device = model.context.device
    return device if device and device.exact and kind_of(device.name).monitored else None


def why_not_here(model: OpenModel) -> str:
    """Empty if the model's device is this computer, and can load its library."""
    target, device = model.target, model.context.device
    if device and device.identity != model.context.home:
        return f"Its device is {device.name}, and not this computer."
    if target.driver:
        try:
            find_device(None, target)
        except UserError as error:
            return f"The {error}."
    elif target.source:
        return f"{target.name} is exported as C for another processor, so it does not run on this computer."
    elif reason := obstacle(target):
        return f"This computer cannot run {target.name}: {reason}."
    return ""


class LibraryProcess(AbstractContextManager["LibraryProcess"]):
    """It ends with `workers`, which compile the kernels. Unlike an export's, those are not checked one by one."""

    def __init__(self, model: OpenModel, workers: Workers, report: Report) -> None:
        self._model, self._worker = model, workers.extra()
        try:
            self._worker.start([__name__])
            self.plan, self.sizes = self._link(workers, report)
        except BaseException:
            self._worker.close()
            raise

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def _link(self, workers: Workers, report: Report) -> tuple[Plan, Linked]:
        """The model is planned again if one of its kernels does not compile."""
        model, built, makers, progress = self._model, None, None, partial(report, "Compiling kernels")
        while built is None or makers is None:
            plan = model.plan(report)
            built = build_checked(model.context, plan, progress, workers=workers, checking=False, layout=plan.layout)
            makers = build_preparations(model.context, plan.layout, workers=workers, checking=False)
        built += makers
        report("Linking", 0, 0)
        layout, kernels = plan.layout.called(prefixes([model.graph.name])[0]), [kernel for kernel, _ in built]
        parts = (model.graph, model.target, layout, plan.kernels, kernels, model.machine.cc, not why_not_here(model))
        return plan, self._worker.call(_link, *parts, timeout=_LONGEST_SECONDS)

    def run(self, inputs: Sequence[Array]) -> None:
        """The first inference, whose outputs `compare` judges. The others are on the same inputs."""
        self._worker.call(_run, inputs, emulator_of(self._model), timeout=_LONGEST_SECONDS)

    def times(self, seconds: float) -> list[float]:
        return self._worker.call(_times, seconds, timeout=seconds + _LONGEST_SECONDS)

    def decoding_times(self, prompt: Sequence[Array], step: Sequence[Array], seconds: float) -> list[float]:
        return self._worker.call(_decoding_times, prompt, step, seconds, timeout=seconds + _LONGEST_SECONDS)

    def step_times(self, seconds: float) -> tuple[list[float], int]:
        """The median time of each step within whole inferences, and how many of those there were."""
        return self._worker.call(_step_times, seconds, timeout=seconds + _LONGEST_SECONDS)

    def compare(self, source: Source) -> Comparison:
        return self._worker.call(_compare, source, timeout=_LONGEST_SECONDS)


@dataclass
class _Held:
    graph: Graph
    contents: Contents
    cc: str | None
    runner: Runner | BoardRunner | None = None
    inputs: Sequence[Array] = ()
    outputs: dict[str, Array] = field(default_factory=dict)


_held: list[_Held] = []


def _link(
    graph: Graph,
    target: Target,
    layout: MemoryLayout,
    fused: KernelGraph,
    kernels: Sequence[BuiltKernel],
    cc: str | None,
    loading: bool,
) -> Linked:
    contents = Contents(target, layout, [fused], Weights(layout, [fused]), kernels)
    with built_library(contents, cc) as (folder, manifest):
        _held.append(_Held(graph, contents, cc, runner_in(folder, target) if loading else None))
        return linked_sizes(contents, manifest, folder, cc)


def _run(inputs: Sequence[Array], emulator: Device | None) -> None:
    (held,) = _held
    if emulator:
        bench = emulator.open(held.contents.target, 1)
        assert isinstance(bench, BoardBench)
        held.runner = BoardRunner(bench, held.contents, Toolset(held.contents.target, held.cc))
    assert held.runner is not None
    if held.graph.context:
        held.runner.reset()
    held.inputs, held.outputs = inputs, held.runner.run(inputs)


def _times(seconds: float) -> list[float]:
    (held,) = _held
    assert held.runner is not None
    return held.runner.times(held.inputs, seconds)


def _decoding_times(prompt: Sequence[Array], step: Sequence[Array], seconds: float) -> list[float]:
    (held,) = _held
    assert isinstance(held.runner, Runner)
    return held.runner.times(step, seconds, prompt)


def _step_times(seconds: float) -> tuple[list[float], int]:
    (held,) = _held
    assert isinstance(held.runner, Runner)
    end, runs = time.perf_counter() + seconds, list[list[float]]()
    while len(runs) < _LEAST_RUNS or (time.perf_counter() < end and len(runs) < _MOST_RUNS):
        runs.append(held.runner.step_times(held.inputs))
    return [statistics.median(step) for step in zip(*runs, strict=True)], len(runs)


def _compare(source: Source) -> Comparison:
    (held,) = _held
    if held.graph.context and isinstance(held.runner, Runner):
        return compare_decoder(source, held.graph, held.contents.target, held.runner, held.inputs, None)
    return compare_outputs(source, held.graph, held.contents.target, held.inputs, held.outputs)
