"""The end of a run: whole models are timed in turns, since a kernel's neighbours change what it costs.

First each kernel's close runners-up take its place inside the model. Then the plan with those that won there meets
the plan without them, and the plans of the nearest rival layouts.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.codegen.kernel import COMPILER_VERSION
from tilewright.devices import runner
from tilewright.devices.duel import LEAST_GAIN, median_and_error
from tilewright.records.entries import Trial
from tilewright.schedule.schedule import Schedule
from tilewright.search.building import build_one
from tilewright.search.control import GovernedLane
from tilewright.search.lab import Lab
from tilewright.search.plan import ModelPlan, Pick, has_failed
from tilewright.search.programs import program_of
from tilewright.search.scheduler import Contender
from tilewright.search.task import Task
from tilewright.tensor.workload import Workload

_SHARE = 0.1
"""Of the budget, at most."""

_CLOSE_KERNEL, _CLOSE_LAYOUT = 1.05, 1.08
_SMALL_SHARE = 0.01
"""A kernel that takes less of the model's time has no runners-up."""

_MOST_WEIGHT_BYTES = 700 << 20
_MOST_TURNS = 40
_LEAST_TURNS = 5
_RUNNERS_UP = 2
_BUILD_SECONDS = 0.15
_LOADING_SECONDS = 600

Picks = Mapping[Workload, int]
"""The option that each workload uses, where that is not its first."""


@dataclass(frozen=True, eq=False)
class _Entrant:
    """A layout as the worker has loaded it."""

    number: int
    contender: Contender
    options: Mapping[Workload, Sequence[Trial]]
    workloads: Sequence[Workload]

    def plan(self, picks: Picks, whole: float) -> ModelPlan:
        chosen = {workload: Pick.of(trials[picks.get(workload, 0)]) for workload, trials in self.options.items()}
        return ModelPlan(self.contender.kernels, chosen, whole)


def load_seconds(contender: Contender) -> float:
    """How long it takes to pack the model's weights."""
    return sum(count * task.load_seconds for task, count in contender.calls.items())


def allowance(lab: Lab, ranking: Sequence[Contender], budget: float) -> float:
    """The seconds to keep for the finals: none if there is no room for a comparison that means something."""
    leader = ranking[0]
    if not lab.setup.device.runs_programs or not leader.is_surveyed or sum(leader.calls.values()) < 2:
        return 0.0
    loading, turn = _loading_seconds(leader), _turn_seconds(lab, leader)
    wanted = 4 * loading + _BUILD_SECONDS * min(len(leader.calls), 20) + 4 * _MOST_TURNS * turn
    room = _SHARE * budget
    fits = _weight_bytes(leader) < _MOST_WEIGHT_BYTES and room > loading + _LEAST_TURNS * turn
    return min(wanted, room) if fits else 0.0


def decide(
    lab: Lab, lane: GovernedLane, ranking: Sequence[Contender], earlier: Mapping[str, Any], end: float
) -> ModelPlan:
    """The fastest plan, by the time that the lane's clock shows `end`. `earlier` has the last plan's schedules."""
    clock, leader = lane.clock, ranking[0]
    room = (end - clock.elapsed) / 2 - _loading_seconds(leader)
    weights = _MOST_WEIGHT_BYTES - _weight_bytes(leader)
    rivals = []
    for rival in ranking[1:3]:
        if (
            rival.cost < _CLOSE_LAYOUT * leader.cost
            and _loading_seconds(rival) < room
            and _weight_bytes(rival) < weights
        ):
            rivals.append(rival)
            room, weights = room - _loading_seconds(rival), weights - _weight_bytes(rival)
    with lane.working():
        lane.call(runner.drop_programs, timeout=_LOADING_SECONDS)
    champion = _load(lab, lane, 0, leader, _runners_up(lab, leader, earlier, room, weights))
    others = [_load(lab, lane, number, rival, {}) for number, rival in enumerate(rivals, 1)]
    picks = _best_in_context(lab, lane, champion, clock.elapsed + (end - clock.elapsed) * 0.55)
    lineup = [(champion, picks), *([(champion, {})] if picks else []), *((other, {}) for other in others)]
    totals = [[sum(costs) for costs in turns] for turns in _race(lab, lane, lineup, end)]
    place = _winner(totals)
    with lane.working():
        lane.call(runner.drop_programs, timeout=_LOADING_SECONDS)
    return lineup[place][0].plan(lineup[place][1], statistics.median(totals[place]))


def _loading_seconds(contender: Contender) -> float:
    return 0.1 + load_seconds(contender) + _weight_bytes(contender) / 300e6


def _runs(lab: Lab, contender: Contender) -> int:
    """A model that fits in the cache needs a run to take the cache back from its rival."""
    footprint = max(task.subject.footprint for task in contender.calls)
    return 3 if lab.target.caches and footprint < lab.target.caches[-1].bytes else 1


def _turn_seconds(lab: Lab, contender: Contender) -> float:
    return 0.002 + _runs(lab, contender) * contender.cost


def _weight_bytes(contender: Contender) -> int:
    return sum(count * _packed_bytes(task.chosen) for task, count in contender.calls.items())


def _packed_bytes(trial: Trial | None) -> int:
    size = trial.details.get("constant_bytes") if trial else None
    return size if isinstance(size, int) else 0


def _runners_up(
    lab: Lab, leader: Contender, earlier: Mapping[str, Any], seconds: float, weights: int
) -> dict[Task, list[Trial]]:
    """The heaviest kernels get theirs first, as far as the time and the memory for loading them go."""
    heavy = [task for task, n in leader.calls.items() if not task.pin and n * task.cost > _SMALL_SHARE * leader.cost]
    heavy.sort(key=lambda task: -leader.calls[task] * task.cost)
    close = {task: _close_trials(lab, task, earlier.get(task.workload.hash)) for task in heavy}
    found: dict[Task, list[Trial]] = {}
    for place in range(_RUNNERS_UP):
        for task, trial in ((task, trials[place]) for task, trials in close.items() if place < len(trials)):
            time_taken = _BUILD_SECONDS + leader.calls[task] * task.load_seconds
            room_taken = leader.calls[task] * _packed_bytes(trial)
            if time_taken < seconds and room_taken < weights:
                found.setdefault(task, []).append(trial)
                seconds, weights = seconds - time_taken, weights - room_taken
    return found


def _close_trials(lab: Lab, task: Task, earlier: Any) -> list[Trial]:
    """The last plan's choice, then the best of another variant or rule, which context may favour, then the nearest."""
    assert task.best is not None
    best = task.best
    rivals = [entry for entry in task.leaders(200) if entry.trial.schedule != best.schedule]
    close = [entry.trial for entry in rivals if entry.cost < _CLOSE_KERNEL * task.cost]
    unlike = [
        entry.trial
        for entry in rivals
        if entry.cost < _CLOSE_KERNEL**2 * task.cost and _kind(entry.trial) != _kind(best)
    ]
    former = [entry.trial for entry in rivals if entry.trial.schedule == earlier]
    trials = {trial.id: trial for trial in (*former[:1], *unlike[:1], *close)}.values()
    return [
        trial
        for trial in trials
        if trial.compiler == str(COMPILER_VERSION) and not has_failed(lab, task.workload, trial.schedule)
    ]


def _kind(trial: Trial) -> tuple[str, str]:
    return trial.rule, trial.schedule["variant"]


def _load(
    lab: Lab, lane: GovernedLane, number: int, contender: Contender, extra: Mapping[Task, list[Trial]]
) -> _Entrant:
    options = {task.workload: [task.chosen, *extra.get(task, [])] for task in contender.calls if task.chosen}
    built = {
        w: [build_one(lab, lane, w, Schedule.from_json(t.schedule)) for t in trials] for w, trials in options.items()
    }
    for workload, trials in options.items():
        lab.keep(workload, Schedule.from_json(trials[0].schedule), built[workload][0])
    sequenced = program_of(lab, contender.kernels, built)
    with lane.working():
        lane.call(runner.load_program, lab.setup, sequenced.program, timeout=_LOADING_SECONDS)
    return _Entrant(number, contender, options, sequenced.workloads)


def _best_in_context(lab: Lab, lane: GovernedLane, entrant: _Entrant, end: float) -> Picks:
    """All kernels try their nth runner-up at once, and each is judged by the time of its own calls."""
    depth = max(map(len, entrant.options.values()))
    if depth == 1:
        return {}
    lineup = [(entrant, {w: n for w, trials in entrant.options.items() if n < len(trials)}) for n in range(depth)]
    shares = [[_by_workload(entrant, costs) for costs in turns] for turns in _race(lab, lane, lineup, end)]
    winners = {
        workload: _winner([[turn[workload] for turn in turns] for turns in shares[: len(entrant.options[workload])]])
        for workload in entrant.workloads
    }
    return {workload: place for workload, place in winners.items() if place}


def _by_workload(entrant: _Entrant, costs: Sequence[float]) -> Mapping[Workload, float]:
    totals: dict[Workload, float] = dict.fromkeys(entrant.workloads, 0.0)
    for workload, cost in zip(entrant.workloads, costs, strict=True):
        totals[workload] += cost
    return totals


def _race(
    lab: Lab, lane: GovernedLane, lineup: Sequence[tuple[_Entrant, Picks]], end: float
) -> list[list[list[float]]]:
    """For each in the lineup and each turn, the cost of each call. The order of running rotates."""
    results: list[list[list[float]]] = [[] for _ in lineup]
    for turn in range(-1, _MOST_TURNS):
        if turn > 0 and lane.clock.elapsed > end:
            break
        for place in [(turn + n) % len(lineup) for n in range(len(lineup))]:
            entrant, picks = lineup[place]
            job = (entrant.number, [picks.get(w, 0) for w in entrant.workloads], _runs(lab, entrant.contender))
            with lane.timing():
                costs = lane.call(runner.time_program, *job, timeout=30 + 100 * entrant.contender.cost)
            if turn >= 0:
                results[place].append(costs)
    return results


def _winner(costs: Sequence[Sequence[float]]) -> int:
    """The first holds its place unless another beats it, turn by turn, by more than the noise."""
    margins = [0.0]
    for theirs in costs[1:]:
        gain, error = median_and_error([math.log(ours / other) for ours, other in zip(costs[0], theirs, strict=True)])
        margins.append(gain - max(LEAST_GAIN, 1.5 * error) if len(theirs) >= _LEAST_TURNS else -1.0)
    return margins.index(max(margins))
