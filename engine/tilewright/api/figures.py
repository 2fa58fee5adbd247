"""The figures and findings that the studio and the command line both show."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from tilewright.cost.small_core import float_instructions
from tilewright.devices.device import Peaks
from tilewright.graph.trial_sizes import named
from tilewright.measure.subjects import subjects
from tilewright.memory.views import never_called
from tilewright.planning.context import Context
from tilewright.planning.costs import costs_of, unit_of
from tilewright.planning.plan import ModelSchedule
from tilewright.records.entries import Key
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Workload
from tilewright.tensor.printing import shape_text
from tilewright.tuning.roofline import floor, least_flops
from tilewright.variants.variant import DIRECT

Bound = Literal["arithmetic", "memory", "overhead"]

_OVERHEAD_CYCLES = 2000
"""A kernel that is over sooner than this says more about calls and loops than about the roofline."""
_VIEW = "a view, for which no code runs"


@dataclass(frozen=True, eq=False)
class KernelFigures:
    """One workload. Work and times are those of one call, and times are in the model's `unit`."""

    workload: Workload
    label: str
    """The fused operators, such as "Conv+Relu"."""
    shape: str
    kernels: tuple[str, ...]
    """The names of the kernels that run it."""
    flops: int
    arithmetic: float
    """The float32 operations that are left of `flops` after what an algorithm or a narrow dot product saves.

    It is cut to what the peak allows in `seconds`, if it is `beyond_peak`.
    """
    bytes: int
    schedule: Schedule
    """The one that an export would use."""
    rule: str
    pinned: bool
    seconds: float
    measured: bool
    """False while `seconds` is only an estimate: the analytic model's, or a `stale` time."""
    stale: bool
    """Whether the schedule was last timed under another compiler."""
    first_seconds: float | None
    trials: int
    share: float
    """Of the model's time, all calls together."""
    share_of_peak: float
    """Of the device's arithmetic that `arithmetic` uses, so at most 1."""
    beyond_peak: bool
    """The count came to more than the peak, which is then too low, or the schedule skips work such as padding."""
    share_of_roofline: float
    """The time that the arithmetic or the memory traffic must take, whichever is longer, over `seconds`."""
    bound: Bound
    """What holds it back."""
    finding: str

    @property
    def count(self) -> int:
        return len(self.kernels)

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, eq=False)
class ModelFigures:
    key: Key
    unit: str
    """What the device counts: "seconds", "cycles" or "instructions"."""
    workloads: Mapping[str, KernelFigures]
    """By hash, in the order of their first calls."""
    peak_flops: float
    bandwidths: tuple[float, ...]
    """Of each cache, nearest first, and last of memory. The first is at least what any of the kernels has shown."""
    peaks_measured: bool
    flops: int
    seconds: float
    """The sum over all kernels."""
    measured: bool
    latency: float
    """Of one whole inference, if this very plan has been timed. Otherwise the sum."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Where sizes vary, the typical ones, which all work and times are of."""

    @property
    def schedules(self) -> dict[str, Schedule]:
        return {digest: kernel.schedule for digest, kernel in self.workloads.items()}


def figures_of(
    context: Context, plan: ModelSchedule, measured_peaks: Peaks | None, timed: Mapping[Workload, float] | None = None
) -> ModelFigures:
    """A profile gives the costs that it has `timed`, in place of the trials'."""
    unit = unit_of(context, plan)
    cycle = 1 / context.target.clock_hz if unit == "seconds" else 1.0
    peaks = measured_peaks or _nominal_peaks(context.target, context.threads, cycle, plan)
    names: dict[Workload, list[str]] = defaultdict(list)
    for kernel in plan.kernels.kernels:
        names[kernel.workload].append(kernel.name)
    costs = costs_of(context, plan) if timed is None else dict.fromkeys(plan.picks, 0.0) | dict(timed)
    total = sum(costs[workload] * len(calls) for workload, calls in names.items())
    firsts = {kernel.workload: kernel for kernel in reversed(plan.kernels.kernels)}
    rows, values = {}, plan.kernels.graph.values
    views = never_called(plan.kernels, context.target) if timed is None else plan.picks.keys() - timed.keys()
    for workload, subject in subjects(plan.kernels).items():
        pick, cost, dag = plan.picks[workload], costs[workload] or cycle, workload.dag
        arithmetic = _least_arithmetic(workload, pick.schedule.variant, context.target)
        computing = arithmetic / peaks.flops / cost
        traffic = floor(workload, 0, subject.footprint, peaks, context.target, context.threads) / cost
        traffic = 0.0 if workload in views else traffic
        bound, finding = _finding(computing, traffic, cost / cycle, pick.schedule.variant)
        measured = pick.measured is not None or timed is not None
        guess = "estimated" if pick.stale is None else "timed by another release"
        first = context.records.first(workload, context.key)
        results = [values[name] for name in firsts[workload].outputs] if dag.symbols else dag.outputs
        rows[workload.hash] = KernelFigures(
            workload=workload,
            label=subject.label or "Layout change",
            shape=", ".join(shape_text(output.shape) for output in results),
            kernels=tuple(names[workload]),
            flops=dag.flops,
            arithmetic=min(arithmetic, peaks.flops * cost),
            bytes=dag.bytes,
            schedule=pick.schedule,
            rule=pick.rule,
            pinned=pick.origin == "pin",
            seconds=cost,
            measured=measured,
            stale=pick.stale is not None,
            first_seconds=first.seconds if first else None,
            trials=context.records.tried(workload, context.key),
            share=costs[workload] * len(names[workload]) / (total or 1),
            share_of_peak=min(1.0, computing),
            beyond_peak=computing > 1,
            share_of_roofline=min(1.0, max(computing, traffic)),
            bound=bound,
            finding=_VIEW if workload in views else finding if measured else f"{finding} ({guess})",
        )
    nearest, *further = peaks.bandwidths
    shown = (row.bytes / row.seconds for row in rows.values() if row.workload not in views)
    return ModelFigures(
        key=context.key,
        unit=unit,
        workloads=rows,
        peak_flops=peaks.flops,
        bandwidths=(max([nearest, *shown]), *further),
        peaks_measured=measured_peaks is not None,
        flops=sum(row.flops * row.count for row in rows.values()),
        seconds=total,
        measured=bool(rows) and all(row.measured for row in rows.values()),
        latency=plan.whole or total,
        sizes=named(plan.kernels.graph.typical_sizes()),
    )


def _nominal_peaks(target: Target, threads: int, cycle: float, plan: ModelSchedule) -> Peaks:
    """Without an FPU, a model that works mostly on floats has the peak of the routines that stand in for one."""
    dags = [kernel.workload.dag for kernel in plan.kernels.kernels]
    in_floats = sum(dag.flops for dag in dags if all(stage.dtype.is_float for stage in dag.stages))
    is_soft = target.has_soft_floats and 2 * in_floats > sum(dag.flops for dag in dags)
    each = 1 / float_instructions(target) if is_soft else 2 * target.fma_units * target.lanes(4)
    per_cycle = [*(cache.bytes_per_cycle * threads for cache in target.caches), target.memory_bytes_per_cycle]
    return Peaks(each * threads / cycle, tuple(n / cycle for n in per_cycle))


@lru_cache(maxsize=4096)
def _least_arithmetic(workload: Workload, variant: str, target: Target) -> float:
    """In float32 operations, with what another algorithm or narrow dot products save taken off."""
    dag = workload.dag
    plain = variant == DIRECT and target.precision == "float32" and all(t.dtype.is_float for t in dag.inputs)
    return dag.flops if plain else least_flops(workload, target, [variant]) or dag.flops


def _finding(arithmetic: float, traffic: float, cycles: float, variant: str) -> tuple[Bound, str]:
    """`arithmetic` and `traffic` are the shares of the kernel's time that each must take."""
    if cycles < _OVERHEAD_CYCLES and max(arithmetic, traffic) < 0.5:
        return "overhead", "too small to reach either peak"
    if traffic > arithmetic:
        speed = f"{traffic:.0%} of bandwidth" if traffic <= 1 else "faster than the bandwidth that was expected"
        return "memory", f"memory-bound: {speed}"
    saving = "" if variant == DIRECT else f", as {variant}"
    speed = f"{arithmetic:.0%} of peak" if arithmetic <= 1 else "faster than the peak that was expected"
    return "arithmetic", f"compute-bound: {speed}{saving}"
