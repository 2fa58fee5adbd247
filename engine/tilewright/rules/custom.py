"""Custom schedule rules: registering them, marking stages with `schedule_rule`, and applying them."""

import functools
import itertools
import runpy
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from tilewright.errors import UserError
from tilewright.graph import Kernel, KernelGraph
from tilewright.schedule import Schedule, State
from tilewright.targets import Target
from tilewright.tensor import Workload, points

Rule = Callable[[State, str, Target], State | Iterable[State] | None]
"""Given the loop state, the marked stage's name and the target. It returns None to leave the stage to others."""

Annotations = Mapping[str, str | None]
"""A rule's name for each `KERNEL` or `KERNEL:STAGE`. A kernel goes by a node's name, an operator type or its hash."""

Report = Callable[[str], None]

ENTRY_POINTS = "tilewright.rules"
MOST_SCHEDULES = 256
_OPT_OUT = (None, "None")

_SomeRule = TypeVar("_SomeRule", bound=Rule)
_RULES: dict[str, Rule] = {}


def register_rule(name: str) -> Callable[[_SomeRule], _SomeRule]:
    """A decorator. `name` is `KEY.NAME`: the rule serves stages marked NAME on targets that have the key."""
    if not isinstance(name, str) or not all(name.partition(".")):
        raise UserError(f"a rule's name is KEY.NAME, such as 'cpu.my_rule', but {name!r} was given")

    def register(rule: _SomeRule) -> _SomeRule:
        _RULES[name] = rule
        return rule

    return register


def load_rules(path: Path | str) -> None:
    """Runs a Python file that the user has named, for the rules that it registers."""
    if not Path(path).is_file():
        raise UserError(f"the rules file '{path}' does not exist; check its name")
    try:
        runpy.run_path(str(path), run_name="tilewright_rules")
    except (Exception, SystemExit) as error:
        raise UserError(f"the rules file '{path}' failed: {_described(error)}; mend it or leave it out") from error


def rule_names() -> list[str]:
    _load_entry_points()
    return sorted(_RULES)


@functools.cache
def _load_entry_points() -> tuple[str, ...]:
    """Each is a module that registers rules, or a rule under its `KEY.NAME`. Returns what went wrong."""
    faults = []
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            if callable(loaded := entry.load()):
                _RULES.setdefault(entry.name, loaded)
        except Exception as error:
            faults.append(f"the rules of entry point '{entry.name}' did not load: {_described(error)}")
    return tuple(faults)


def marked_stages(kernels: KernelGraph, annotations: Annotations, report: Report) -> dict[Workload, dict[str, str]]:
    """For each workload, the rule that each of its stages asks for. `annotations` override the tensors' own marks."""
    operators = {node.name: node.op_type for node in kernels.graph.nodes}
    marks: dict[Workload, dict[str, str | None]] = {}
    for kernel in kernels.kernels:
        own = {stage.name: stage.rule for stage in kernel.workload.dag.stages if stage.rule}
        marks.setdefault(kernel.workload, {}).update(own)
    for place, name in annotations.items():
        found = [(k.workload, stage) for k in kernels.kernels if (stage := _stage_at(place, k, operators))]
        if not found:
            report(f"schedule_rule={name} marks nothing: no kernel or stage is called '{place}'")
        for workload, stage in found:
            marks[workload][stage] = name
    return {w: {s: name for s, name in stages.items() if name and name not in _OPT_OUT} for w, stages in marks.items()}


def _stage_at(place: str, kernel: Kernel, operators: Mapping[str, str]) -> str | None:
    """Without a stage's name, the place means the stage that does most of the kernel's work."""

    def names_kernel(name: str) -> bool:
        by_hash = len(name) >= 6 and any(x.startswith(name) for x in (kernel.workload.hash, kernel.workload.form))
        return by_hash or name in (kernel.name, *kernel.nodes, *(operators.get(node) for node in kernel.nodes))

    stages = kernel.workload.dag.stages
    if names_kernel(place):
        return max(stages, key=points).name
    owner, _, wanted = place.rpartition(":")
    return next((s.name for s in stages if wanted in (s.name, s.label)), None) if names_kernel(owner) else None


def custom_schedules(
    workload: Workload, marks: Mapping[str, str], target: Target, report: Report
) -> list[tuple[Schedule, str]]:
    """The schedules that the marked stages' rules make, one rule after another, each with those rules' names."""
    if not marks:
        return []
    for fault in _load_entry_points():
        report(fault)
    start = Schedule().state(workload)
    running = {stage.tensor.label: stage.name for stage in _relabelled(workload).stages if stage.has_loops}
    made: list[tuple[State, tuple[str, ...]]] = [(start, ())]
    for stage, name in marks.items():
        checked = [f"{key}.{name}" for key in target.keys]
        if not any(full in _RULES for full in checked):
            report(f"no rule is registered for schedule_rule={name} (checked {', '.join(checked)}); the defaults apply")
        elif stage in running:
            made = [
                grown
                for state, names in made
                for grown in _applied(checked, state, names, running[stage], target, report)
            ][:MOST_SCHEDULES]
    return [(Schedule(steps=state.steps), "+".join(names)) for state, names in made if names]


def _relabelled(workload: Workload) -> State:
    """The loop state with each stage labelled by its name in the workload: hoisting constants renumbers them."""
    notes = tuple((tensor.name, None) for tensor in workload.dag.tensors)
    return Schedule().state(replace(workload, notes=notes))


def _applied(
    checked: list[str], state: State, names: tuple[str, ...], stage: str, target: Target, report: Report
) -> list[tuple[State, tuple[str, ...]]]:
    """The results of the most specific rule that takes the stage, or else the state as it was."""
    for name in filter(_RULES.__contains__, checked):
        try:
            result = _RULES[name](state, stage, target)
            states = [result] if isinstance(result, State) else list(itertools.islice(result or (), MOST_SCHEDULES))
            if not all(isinstance(made, State) for made in states):
                raise TypeError("a rule returns a State, several, or None")
        except (Exception, SystemExit) as error:
            report(f"rule {name} failed, and the search goes on without it: {_described(error)}")
            break
        if states:
            return [(made, (*names, name)) for made in states]
    return [(state, names)]


def _described(error: BaseException) -> str:
    """The error, and the last line outside Tilewright that led to it."""
    package = Path(__file__).parents[1]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not Path(f.filename).is_relative_to(package)]
    frames = [frame for frame in frames if not frame.filename.startswith("<frozen")]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
