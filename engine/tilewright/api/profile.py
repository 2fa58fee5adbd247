"""The time of every kernel inside the whole model, where its neighbours have left the caches as they will be."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.api.advice import Finding, advise
from tilewright.api.arrays import sizes_of
from tilewright.api.comparison import random_inputs
from tilewright.api.figures import ModelFigures, figures_of
from tilewright.api.layers import Layer, by_kind, kind_of
from tilewright.api.library_process import LibraryProcess, why_not_here
from tilewright.api.model import OpenModel
from tilewright.api.race import quiet
from tilewright.errors import UserError
from tilewright.graph.trial_sizes import named, sizes_text
from tilewright.measure.runner import SET_UP_SECONDS, Failed, Runner
from tilewright.measure.subjects import Subject, subjects
from tilewright.planning.pipeline import Report, silent
from tilewright.planning.plan import Plan
from tilewright.tensor import Array, Workload
from tilewright.workers.pool import Workers, spread
from tilewright.workers.slots import Slot

SECONDS = 1.0
"""Spent timing, unless the user says."""


@dataclass(frozen=True, eq=False)
class Call:
    """One step of an inference."""

    name: str
    nodes: tuple[str, ...]
    label: str
    kind: str
    workload: str | None
    """Its hash. A plain copy has none."""
    time: float
    share: float
    finding: str


@dataclass(frozen=True, eq=False)
class Profile:
    figures: ModelFigures
    """With the times that were found here."""
    in_model: bool
    """Otherwise the device cannot time the steps of a library, and each kernel ran by itself."""
    method: str
    """How it was timed, in words."""
    calls: tuple[Call, ...]
    """In the order in which they run."""
    layers: tuple[Layer, ...]
    findings: tuple[Finding, ...]
    """With the most time at stake first."""

    @property
    def unit(self) -> str:
        return self.figures.unit

    @property
    def total(self) -> float:
        return sum(call.time for call in self.calls)


def profile(
    model: OpenModel,
    workers: Workers | None,
    seconds: float = SECONDS,
    inputs: Sequence[Array] | None = None,
    report: Report = silent,
) -> Profile:
    """Nothing is stored. On this computer the work is done by `workers`, and ends as soon as they are closed."""
    workers = workers or model.context.workers
    context, obstacle = model.context, why_not_here(model)
    if not obstacle:
        with LibraryProcess(model, workers, report) as library:
            report("Timing each kernel", 0, 0)
            library.run(arrays := random_inputs(model.graph) if inputs is None else inputs)
            with quiet(model):
                plan, (times, runs) = library.plan, library.step_times(seconds)
        method = f"Each kernel was timed inside the whole model; these are the medians of {runs:,} runs."
        if sizes := named(sizes_of(model.graph, arrays)):
            method += f" They are with {sizes_text(sizes)}."
        if model.target.gpu:
            method += " Copies to and from the GPU are left out."
    elif context.device:
        times = _alone(model, plan := model.plan(report), report)
        method = f"Each kernel ran by itself on {context.device.name}, " + (
            "which counts as many instructions for it as inside the model."
            if context.device.exact
            else "which cannot time the steps of a whole library."
        )
    else:
        raise UserError(f"{obstacle} A profile needs a device that runs it, such as qemu for a microcontroller")
    report("Measuring the device's peaks", 0, 0)
    steps, own = plan.layout.programs[0].steps, defaultdict[Workload, list[float]](list)
    for step, time in zip(steps, times, strict=True):
        if step.kernel:
            own[step.kernel.workload].append(time)
    figures = figures_of(context, plan, context.peaks(), {w: statistics.fmean(t) for w, t in own.items()})
    kernels = [figures.workloads[step.kernel.workload.hash] if step.kernel else None for step in steps]
    total, calls = sum(times) or 1, []
    for step, kernel, time in zip(steps, kernels, times, strict=True):
        label, digest, finding = (kernel.label, kernel.workload.hash, kernel.finding) if kernel else ("Copy", None, "")
        calls.append(Call(step.name, step.nodes, label, kind_of(kernel), digest, time, time / total, finding))
    timed = list(zip(kernels, times, strict=True))
    return Profile(figures, not obstacle, method, tuple(calls), by_kind(timed), advise(model, plan, figures, timed))


def _alone(model: OpenModel, plan: Plan, report: Report) -> list[float]:
    """The cost of each step, as a trial finds it. A plain copy is not timed."""
    context, steps = model.context, plan.layout.programs[0].steps

    def cost(slot: Slot, subject: Subject) -> float:
        runner = Runner(slot, context.setup, subject, brief=True)
        try:
            compiled = runner.load(plan.picks[subject.workload].schedule, SET_UP_SECONDS, lasting=True)
            with slot.timing():
                found = runner.time(compiled, SET_UP_SECONDS)
        except Failed as failure:
            raise UserError(f"{subject.label} failed on {context.key.device}: {failure.reason}") from failure
        runner.forget()
        return found

    called = {step.kernel.workload for step in steps if step.kernel}
    jobs = {workload: subject for workload, subject in subjects(plan.kernels).items() if workload in called}
    found = spread(context.slots(), cost, list(jobs.values()), partial(report, "Timing each kernel"))
    costs = dict(zip(jobs, found, strict=True))
    return [costs[step.kernel.workload] if step.kernel else 0.0 for step in steps]
