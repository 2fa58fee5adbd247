"""Findings in plain words from a profile, each with the most time that acting on it could save."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.api.figures import KernelFigures, ModelFigures
from tilewright.api.layers import COPIES, kind_of
from tilewright.api.model import OpenModel
from tilewright.api.session import precisions
from tilewright.graph.integers import float_causes, floats_text
from tilewright.measure.subjects import moving_bytes
from tilewright.planning.plan import Plan
from tilewright.schedule.steps import Annotate
from tilewright.tensor.contraction import Contraction

Action = Literal["tune", "tune_kernel", "loops", "threads", "precision", "unpin"]
Timed = Sequence[tuple[KernelFigures | None, float]]
"""Each call's kernel and time. A plain copy has no kernel."""

_LEAST_SHARE, _MOST_FINDINGS = 0.01, 12
_REACHABLE = 0.9
"""The share of a measured roofline that the best kernels come to."""
_NEARLY, _AT_THE_ROOF = 0.9, 0.6
_HEAVY_SHARE = 0.05
_WELL_SEARCHED = 150
"""Trials, after which more of the same search seldom finds much."""
_CROWDED = 1.3
"""A kernel that takes so much longer in the model than in its trial, beyond what the others do, suffers from them."""
_WORTH_THREADS = 10e-6
"""A shorter kernel loses as much to waking threads as it gains."""


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    text: str
    at_stake: float
    """The most that it could save of one inference, in the device's unit. Findings overlap, so these do not add up."""
    action: Action | None = None
    value: int | str | None = None
    """The threads or the precision to use."""
    workload: str | None = None
    """The hash of the kernel that it is about, or of the one with most at stake."""
    kernel: str | None = None
    """The name of that kernel's first call."""


@dataclass(frozen=True)
class _Facts:
    model: OpenModel
    plan: Plan
    figures: ModelFigures
    timed: Timed

    @property
    def kernels(self) -> list[KernelFigures]:
        return list(dict.fromkeys(kernel for kernel, _ in self.timed if kernel))

    @property
    def working(self) -> list[KernelFigures]:
        """Those that compute, and for long enough that the roofline says something of them."""
        return [kernel for kernel in self.kernels if kind_of(kernel) != COPIES and kernel.bound != "overhead"]

    @property
    def reachable(self) -> float:
        """No code comes near a profile's nominal peaks, so there the model's own best kernel sets the mark."""
        heavy = (kernel.share_of_roofline for kernel in self.working if kernel.share > _HEAVY_SHARE)
        return _REACHABLE if self.figures.peaks_measured else max(heavy, default=0.0)


def advise(model: OpenModel, plan: Plan, figures: ModelFigures, timed: Timed) -> tuple[Finding, ...]:
    """`figures` has the profile's times, and `plan` those of the trials."""
    facts, least = _Facts(model, plan, figures, timed), _LEAST_SHARE * sum(time for _, time in timed)
    found = sorted((x for rule in _RULES for x in rule(facts) if x.at_stake > least), key=lambda x: -x.at_stake)
    return (*found[:_MOST_FINDINGS], *_at_the_roof(facts))


def _spent(kernel: KernelFigures) -> float:
    return kernel.seconds * kernel.count


def _room(kernel: KernelFigures, reachable: float) -> float:
    return _spent(kernel) * max(0.0, 1 - kernel.share_of_roofline / reachable) if reachable else 0.0


def _about(kernel: KernelFigures, kind: str, title: str, text: str, stake: float, action: Action | None) -> Finding:
    calls = f" in {kernel.count} calls" * (kernel.count > 1)
    text = f"It takes {kernel.share:.0%} of the time{calls}. {text}"
    name = f"{kernel.label} {kernel.shape}"
    return Finding(kind, f"{name} {title}", text, stake, action, None, kernel.workload.hash, kernel.kernels[0])


def _kernels(count: int) -> str:
    return "1 kernel" if count == 1 else f"{count} kernels"


def _untuned(facts: _Facts) -> Iterator[Finding]:
    fresh, reachable = [kernel for kernel in facts.working if kernel.trials < 2 and not kernel.pinned], facts.reachable
    if len(fresh) > 1:
        share = sum(kernel.share for kernel in fresh)
        text = f"They take {share:.0%} of the time with their first schedules. A search may find faster ones."
        stake = sum(_room(kernel, reachable) for kernel in fresh)
        yield Finding("untuned", f"{_kernels(sum(k.count for k in fresh))} have not been tuned", text, stake, "tune")


def _below_the_roof(facts: _Facts) -> Iterator[Finding]:
    reachable = facts.reachable
    for kernel in facts.working:
        roof = "the memory's bandwidth" if kernel.bound == "memory" else "the peak arithmetic"
        action: Action = "loops" if kernel.pinned or kernel.trials >= _WELL_SEARCHED else "tune_kernel"
        if kernel.pinned:
            text = "Its schedule is pinned, so only a hand edit changes it."
        elif action == "loops":
            text = f"{kernel.trials:,} trials have found nothing faster. A hand edit or a custom rule might."
        else:
            text = f"It has had only {kernel.trials} trials." if kernel.trials > 1 else "It has not been tuned."
        title = f"reaches {kernel.share_of_roofline:.0%} of {roof}"
        yield _about(kernel, "below_roofline", title, text, _room(kernel, reachable), action)


def _memory_bound(facts: _Facts) -> Iterator[Finding]:
    """No schedule takes a kernel past the memory's roof, but fewer bytes do."""
    stakes: dict[str, dict[KernelFigures, float]] = defaultdict(dict)
    for kernel in facts.working:
        dag = kernel.workload.dag
        width = max(dag.inputs or dag.outputs, key=lambda tensor: tensor.bytes).dtype.bytes
        if kernel.bound == "memory" and kernel.share_of_roofline > _AT_THE_ROOF and width > 1:
            what = "weights" if 2 * moving_bytes(dag) < dag.bytes else "inputs and outputs"
            stakes[what][kernel] = _spent(kernel) * kernel.share_of_roofline * (1 - 1 / width)
    for what, own in stakes.items():
        text, stake = f"Most of that is waiting for {what}, which an int8 model has fewer bytes of.", sum(own.values())
        finding = _about(max(own, key=own.__getitem__), "memory_bound", "is bound by memory", text, stake, None)
        if len(own) > 1:
            text = f"They take {sum(kernel.share for kernel in own):.0%} of the time. {text}"
            finding = replace(finding, title=f"{_kernels(sum(k.count for k in own))} are bound by memory", text=text)
        yield finding


def _copies(facts: _Facts) -> Iterator[Finding]:
    for kernel in facts.kernels:
        if kind_of(kernel) == COPIES:
            text = "It computes nothing. It would go if the model made and used this tensor in one arrangement."
            yield _about(kernel, "copy", "only copies data", text, _spent(kernel), "loops")
    text = "Plain copies fill outputs and states that are other tensors' values. Fewer of those would save them."
    yield Finding("copy", "Results are copied into place", text, sum(t for k, t in facts.timed if k is None))


def _tiny(facts: _Facts) -> Iterator[Finding]:
    tiny = [kernel for kernel in facts.kernels if kernel.bound == "overhead" and kind_of(kernel) != COPIES]
    if count := sum(kernel.count for kernel in tiny):
        title = f"{_kernels(count)} {'is' if count == 1 else 'are'} too small to keep the processor busy"
        text = "The time goes to calls and short loops. A larger batch would share that among more work."
        yield Finding("overhead", title, text, sum(_spent(k) * (1 - k.share_of_roofline) for k in tiny))


def _crowded(facts: _Facts) -> Iterator[Finding]:
    """The usual ratio is taken out, since the whole machine may be slower now than during the trials."""
    ratios = {k: k.seconds / alone for k in facts.working if (alone := facts.plan.picks[k.workload].measured)}
    usual = max(1.0, statistics.median(ratios.values() or [1.0]))
    for kernel, ratio in ratios.items():
        if ratio > _CROWDED * usual:
            title = f"takes {ratio:.1f}× as long in the model as alone"
            text = "Its neighbours may leave its data in a far cache. A search ends by trying schedules in the model."
            yield _about(kernel, "crowded", title, text, _spent(kernel) * (1 - usual / ratio), "tune_kernel")


def _pins(facts: _Facts) -> Iterator[Finding]:
    context = facts.model.context
    for kernel in (kernel for kernel in facts.kernels if kernel.pinned):
        own, best = facts.plan.picks[kernel.workload].measured, context.records.best(kernel.workload, context.key)
        fastest = next((trial.seconds for trial in best if not trial.is_stale), None)
        if own and fastest and fastest < own:
            text = f"The pinned schedule took {own / fastest:.2f}× as long as the best on record."
            stake = _spent(kernel) * (1 - fastest / own)
            yield _about(kernel, "pin", "is pinned to a slower schedule", text, stake, "unpin")


def _threads(facts: _Facts) -> Iterator[Finding]:
    context, target = facts.model.context, facts.model.target
    if not target.backend.in_process or facts.figures.unit != "seconds":
        return
    is_here = context.key.device == context.home
    threads, cores = context.threads, target.cores or (len(context.workers.cores) if is_here else 0)
    long = [kernel for kernel in facts.working if kernel.seconds > _WORTH_THREADS]
    if threads < cores:
        title = f"The model runs on {threads} of {cores} cores"
        text = "More threads shorten one inference, if your program can spare the cores. They need their own tuning."
        yield Finding("threads", title, text, sum(map(_spent, long)) * (1 - threads / cores), "threads", cores)
    for kernel in long if threads > 1 else ():
        if not any(isinstance(step, Annotate) and step.annotation == "parallel" for step in kernel.schedule.steps):
            title, text = f"runs on one of {threads} threads", "None of its loops is parallel."
            yield _about(kernel, "serial", title, text, _spent(kernel) * (1 - 1 / threads), "loops")


def _precision(facts: _Facts) -> Iterator[Finding]:
    target = facts.model.target
    products = [
        kernel
        for kernel in facts.working
        if any(stage.dtype.is_float and Contraction.of(stage) for stage in kernel.workload.dag.stages)
    ]
    spent = sum(map(_spent, products))
    if target.precision == "float32":
        for name in precisions(target, facts.model.graph)[1:]:
            text = "Products of floats could take half as long, and be less exact. Choosing it reports the added error."
            yield Finding("precision", f"This target has {name} arithmetic", text, spent / 2, "precision", name)
    if target.has_soft_floats:
        text = "This core has no floating-point unit, so each operation is a call. An int8 model needs none."
        text += "".join(f" {floats_text(*item)}" for item in float_causes(facts.model.graph).items())
        yield Finding("soft_floats", "Floats are computed in software", text, spent)


def _at_the_roof(facts: _Facts) -> Iterator[Finding]:
    """Nothing is at stake, but it tells a user when to stop."""
    done = [kernel for kernel in facts.working if kernel.share_of_roofline > _NEARLY * _REACHABLE]
    if (share := sum(kernel.share for kernel in done)) > _HEAVY_SHARE:
        text = "Those kernels compute or read nearly as fast as this device can, so no schedule gains much there."
        yield Finding("at_roofline", f"{share:.0%} of the time is spent close to the device's limits", text, 0.0)


_RULES: tuple[Callable[[_Facts], Iterator[Finding]], ...] = (
    _untuned,
    _below_the_roof,
    _memory_bound,
    _copies,
    _tiny,
    _crowded,
    _pins,
    _threads,
    _precision,
)
