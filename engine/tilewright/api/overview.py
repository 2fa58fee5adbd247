"""What a user asks first: is it faster than the usual runtime, does it agree with that, does it fit, and what next?"""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tilewright.api.comparison import Comparison, random_inputs
from tilewright.api.figures import ModelFigures
from tilewright.api.generation import Generation, generation_of, prompt_and_step, tokens_in
from tilewright.api.layers import Layer, by_kind
from tilewright.api.library_process import LibraryProcess, emulator_of, why_not_here
from tilewright.api.model import OpenModel
from tilewright.api.race import (
    OURS,
    Peer,
    SizeTimings,
    Timer,
    in_turns,
    medians,
    open_peer,
    peer_of,
    quiet,
    timed_across,
)
from tilewright.api.running import Timing
from tilewright.build.footprint import Footprint, footprint_of
from tilewright.errors import UserError
from tilewright.extras import install_command
from tilewright.graph.trial_sizes import input_elements, sizes_across
from tilewright.planning.pipeline import Report, silent
from tilewright.tensor import Array
from tilewright.workers.pool import Workers
from tilewright.workers.worker import WorkerLost

SECONDS = 1.0
"""Spent timing, unless the user says."""
LEVEL = 0.03
"""Two runtimes that differ by less are as fast as each other."""
_PROFILE_SHARE, _PATIENCE = 0.1, 4
_LONGEST_RUN = 1.0
_DISTURBED, _JITTER_SECONDS = 1.4, 10e-6

Basis = Literal["library", "trials", "estimate"]
Action = Literal["memory", "check", "device", "tune", "profile", "export"]


@dataclass(frozen=True)
class NextStep:
    action: Action
    reason: str


@dataclass(frozen=True, eq=False)
class Overview:
    figures: ModelFigures
    """Those of the plan that all this is true of."""
    latency: float
    basis: Basis
    """Whether the whole library was timed, each kernel was timed in a trial, or some of them never were."""
    obstacle: str
    """Why the library does not run here, if it does not."""
    footprint: Footprint
    layers: tuple[Layer, ...]
    can_tune: bool
    rival: str = ""
    """The runtime that reads the model's file."""
    rival_latency: float | None = None
    disturbed: bool = False
    """Most runs of one or the other took far longer than its fastest, as when other programs are busy."""
    no_rival: str = ""
    """Why that runtime is not timed."""
    install: str = ""
    """The command that adds it."""
    comparison: Comparison | None = None
    no_comparison: str = ""
    over_range: tuple[SizeTimings, ...] = ()
    """Where the model has ranges, its times from the least sizes up. `latency` is for the typical ones."""
    generation: Generation | None = None
    """Of a decoder, whose `latency` is that of a prompt."""
    delay_seconds: float = 0.0
    """An estimate of what pools that are slower than the target's own memory add to `latency`."""

    @property
    def unit(self) -> str:
        return self.figures.unit

    @property
    def speedup(self) -> float | None:
        """The other runtime's latency over the library's, when the two were timed in turns."""
        return self.rival_latency / self.latency if self.rival_latency and self.latency else None

    @property
    def agrees(self) -> bool | None:
        return self.comparison.agrees if self.comparison else None

    @property
    def fits(self) -> bool:
        return self.footprint.fits

    @property
    def next_step(self) -> NextStep:
        if self.footprint.ram.excess or self.footprint.flash.excess:
            return NextStep("memory", "The model does not fit the target's memory, so it cannot be exported yet.")
        if self.agrees is False:
            return NextStep("check", f"The outputs differ from {self.rival}'s. A check finds the node where it begins.")
        is_tuned = self.figures.measured or not self.figures.workloads
        if not is_tuned and not self.can_tune:
            return NextStep("device", "Tuning needs a device that runs this target. An export works without one.")
        if not is_tuned and any(kernel.stale for kernel in self.figures.workloads.values()):
            return NextStep("tune", "Another release timed these schedules. Tuning times them again, and goes on.")
        if not is_tuned:
            begun = any(kernel.measured for kernel in self.figures.workloads.values())
            state = "Some kernels still have their" if begun else "These figures are of"
            return NextStep("tune", f"{state} first schedules. Tuning searches for faster ones on this device.")
        if self.speedup and self.speedup < 1 - LEVEL:
            return NextStep("profile", f"{self.rival} is still ahead. A profile shows where the time is lost.")
        room = "within its limits" if self.fits else "within its pools, though the rest needs room beside them"
        return NextStep("export", f"The model is tuned and {room}. An export writes it as a library.")


def estimate(model: OpenModel, report: Report = silent, library: LibraryProcess | None = None) -> Overview:
    """What the plan and the records tell, with nothing run."""
    plan, linked = (library.plan, library.sizes) if library else (model.plan(report), None)
    figures, obstacle = model.figures(plan), "" if emulator_of(model) else why_not_here(model)
    layers = by_kind((kernel, kernel.seconds) for kernel in figures.workloads.values() for _ in kernel.kernels)
    basis: Basis = "trials" if figures.measured else "estimate"
    footprint, can_tune = footprint_of(plan.layout, model.target, linked), model.context.device is not None
    found = Overview(figures, figures.latency, basis, obstacle, footprint, layers, can_tune)
    found = replace(found, delay_seconds=max(0.0, plan.memory.delay_seconds))
    if model.source is None:
        reason = "The model came from no file, so no other runtime can run it."
        return replace(found, no_rival=reason, no_comparison=reason)
    peer = peer_of(model.source)
    if obstacle:
        return replace(found, rival=peer.title, no_comparison="The library does not run on this computer.")
    if not peer.is_installed:
        reason = f"{peer.title} is not installed."
        found = replace(found, no_rival=reason, no_comparison=reason, install=install_command(peer.name))
    if not model.target.backend.in_process:
        found = replace(found, no_rival=f"{peer.title} would run on this computer's CPU, so it is not timed.")
    return replace(found, rival=peer.title)


def survey(
    model: OpenModel,
    workers: Workers | None,
    seconds: float = SECONDS,
    inputs: Sequence[Array] | None = None,
    report: Report = silent,
) -> Generator[Overview]:
    """Ever fuller overviews: with the library's size, with its times, and with its outputs compared.

    All the work is done by `workers`, and ends as soon as they are closed.
    """
    workers = workers or model.context.workers
    with LibraryProcess(model, workers, report) as library:
        yield (found := estimate(model, report, library))
        if found.obstacle:
            return
        arrays = random_inputs(model.graph) if inputs is None else inputs
        try:
            report("Running", 0, 0)
            library.run(arrays)
        except (UserError, WorkerLost) as error:
            reason = f"The library did not run{' on random inputs' * (inputs is None)}: {_cause(error)}."
            yield replace(found, obstacle=reason, no_comparison="The library did not run.")
            return
        if emulator_of(model):
            yield (found := replace(found, latency=Timing.of(library.times(0)).median, basis="library"))
        else:
            peer = peer_of(model.source) if model.source and not found.no_rival else None
            yield (found := _timed(found, model, library, workers, peer, arrays, seconds, report))
        if model.source and not found.no_comparison:
            report("Comparing the outputs", 0, 0)
            try:
                yield (found := replace(found, comparison=library.compare(model.source)))
            except (UserError, WorkerLost) as error:
                yield (found := replace(found, no_comparison=_cause(error)))
        if model.graph.given and not model.graph.context and inputs is None and not emulator_of(model):
            yield from _over_range(found, model, library, workers, seconds, report)


def _over_range(
    found: Overview, model: OpenModel, library: LibraryProcess, workers: Workers, seconds: float, report: Report
) -> Generator[Overview]:
    """Sizes at which a run would keep the user waiting are left out."""
    graph, peer = model.graph, peer_of(model.source) if model.source and found.rival_latency else None
    room = input_elements(graph, graph.valid_sizes()) * max(_LONGEST_RUN / found.latency, 1)
    with closing(workers.extra()) as worker:

        def timers(arrays: Sequence[Array]) -> dict[str, Timer]:
            library.run(arrays)
            return {OURS: library.times} | ({peer.name: open_peer(worker, peer, model, arrays)} if peer else {})

        choices = [sizes for sizes in sizes_across(graph) if input_elements(graph, sizes) <= room]
        for point in timed_across(model, choices, timers, seconds, report):
            yield (found := replace(found, over_range=(*found.over_range, point)))


def _timed(
    found: Overview,
    model: OpenModel,
    library: LibraryProcess,
    workers: Workers,
    peer: Peer | None,
    inputs: Sequence[Array],
    seconds: float,
    report: Report,
) -> Overview:
    timers: dict[str, Timer] = {}
    with closing(workers.extra()) as worker:
        if peer:
            report(f"Loading {peer.title}", 0, 0)
            try:
                timers[peer.name] = open_peer(worker, peer, model, inputs)
            except UserError as error:
                found = replace(found, no_rival=str(error))
        timings = in_turns(model, {OURS: library.times, **timers}, seconds, report, _PATIENCE * seconds)
        if calls := prompt_and_step(model.graph, inputs):
            past = tokens_in(model.graph, calls[0])
            timers = {peer.name: open_peer(worker, peer, model, calls[1], past)} if peer and timers else {}
            timers = {OURS: partial(library.decoding_times, *calls), **timers}
            tokens = in_turns(model, timers, seconds, report, _PATIENCE * seconds)
            found = replace(found, generation=generation_of(model, inputs, medians(timings), medians(tokens)))
    disturbed = any(t.median > _DISTURBED * t.fastest + _JITTER_SECONDS for t in timings.values())
    with quiet(model):
        times, _ = library.step_times(_PROFILE_SHARE * seconds)
    steps, latency, total = library.plan.layout.programs[0].steps, timings.pop(OURS).median, sum(times) or 1
    kernels = (found.figures.workloads.get(step.kernel.workload.hash) if step.kernel else None for step in steps)
    layers = by_kind((kernel, time * latency / total) for kernel, time in zip(kernels, times, strict=True))
    theirs = next((timing.median for timing in timings.values()), None)
    return replace(found, latency=latency, basis="library", layers=layers, rival_latency=theirs, disturbed=disturbed)


def _cause(error: UserError | WorkerLost) -> str:
    if isinstance(error, WorkerLost) and error.status == "interrupted":
        raise error
    return str(error)
