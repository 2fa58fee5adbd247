"""The end of a run: whole models are timed in turns, since a kernel's neighbours change what it costs.

First each kernel's close runners-up, and the schedule that it began with, take its place inside the model. Then the
plan with those that won there meets the plan without them, the plan that the run began with, and the plans of the
nearest rival layouts.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.measure import jobs
from tilewright.measure.paired import LEAST_GAIN, gain_and_error
from tilewright.planning.building import build_one
from tilewright.planning.context import Context
from tilewright.planning.picks import has_failed
from tilewright.planning.plan import ModelSchedule, Pick
from tilewright.records.entries import Trial
from tilewright.schedule import Schedule
from tilewright.tensor import Workload
from tilewright.tuning.evolution import structure_of
from tilewright.tuning.programs import program_of
from tilewright.tuning.scheduler import Contender
from tilewright.tuning.task import Task
from tilewright.tuning.trials import Trials
from tilewright.workers.clock import Halted
from tilewright.workers.pool import spread
from tilewright.workers.slots import Slot

_SHARE = 0.1
"""Of the budget, at most."""

_CLOSE_KERNEL, _CLOSE_STRUCTURE, _CLOSE_FORMER, _CLOSE_START, _CLOSE_LAYOUT = 1.04, 1.1, 4.0, 1.25, 1.1
"""How much slower each may have been alone, and still be tried inside the model."""

_MOST_WEIGHT_BYTES = 700 << 20
_MOST_TURNS = 16
_LEAST_TURNS = 5
_RUNNERS_UP = 2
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
    """That of each call."""

    def by_workload(self, costs: Sequence[float]) -> Mapping[Workload, float]:
        totals: dict[Workload, float] = dict.fromkeys(self.workloads, 0.0)
        for workload, cost in zip(self.workloads, costs, strict=True):
            totals[workload] += cost
        return totals


@dataclass
class _Room:
    """What loading may still take."""

    seconds: float
    bytes: int

    def take(self, seconds: float, size: int) -> bool:
        if fits := seconds < self.seconds and size < self.bytes:
            self.seconds, self.bytes = self.seconds - seconds, self.bytes - size
        return fits


def seconds_needed(context: Context, leader: Contender, budget: float) -> float:
    """The seconds to keep for this: none if there is no room for a comparison that means something."""
    if not context.setup.device.runs_programs or not leader.is_surveyed or sum(leader.calls.values()) < 2:
        return 0.0
    loading, turn = _loading_seconds(context, leader), _turn_seconds(context, leader)
    wanted = 2 * loading + 2 * sum(task.build_seconds for task in leader.heavy) + (_RUNNERS_UP + 3) * _MOST_TURNS * turn
    room = _SHARE * budget
    fits = _weight_bytes(leader) < _MOST_WEIGHT_BYTES and room > loading + 2 * _LEAST_TURNS * turn
    return min(wanted, room) if fits else 0.0


def presumed(context: Context, ranking: Sequence[Contender], holder: Contender) -> Contender:
    """The layout to keep if there is no race. Each was timed at its own moment, so only a wide lead counts."""
    return ranking[0] if context.setup.device.exact or _CLOSE_START * ranking[0].cost < holder.cost else holder


def decide(
    context: Context,
    slots: Sequence[Slot],
    ranking: Sequence[Contender],
    holder: Contender,
    end: float,
) -> tuple[ModelSchedule, float | None]:
    """The fastest plan by the time that the slots' clock shows `end`, and its speed-up if the whole first plan raced.

    The run began with the layout of `holder`, which takes part however far behind it seems.
    """
    slot, leader, fallback = slots[0], ranking[0], presumed(context, ranking, holder)
    left = end - slot.clock.elapsed
    racing = min(left / 2, 2 * _MOST_TURNS * _turn_seconds(context, leader))
    room = _Room(left - racing - _loading_seconds(context, leader), _MOST_WEIGHT_BYTES - _weight_bytes(leader))
    field = [leader]
    if holder is not leader:
        field = [leader, holder] if room.take(_loading_seconds(context, holder), _weight_bytes(holder)) else [fallback]
    extras: dict[Contender, dict[Task, list[Trial]]] = defaultdict(dict)
    formers = _formers(context, holder) if holder in field else {}
    _admit(holder, formers, extras[holder], room, len(slots))
    start = dict.fromkeys((task.workload for task in extras[holder]), 1)
    close = [rival for rival in ranking[1:] if rival not in field and rival.cost < _CLOSE_LAYOUT * leader.cost]
    field += [rival for rival in close if room.take(_loading_seconds(context, rival), _weight_bytes(rival))]
    _admit(field[0], _runners_up(context, field[0]), extras[field[0]], room, len(slots))
    track = _Track(context, slots)
    champion, *others = entrants = [track.load(number, each, extras[each]) for number, each in enumerate(field)]
    now = slot.clock.elapsed
    picks = track.best_in_context(champion, now + (end - now) * (0.55 if others else 0.7))
    lineup = [(champion, picks), *([(champion, {})] if picks else []), *((other, {}) for other in others)]
    lineup += [(each, start) for each in entrants if each.contender is holder and (each, start) not in lineup]
    totals = [[sum(costs) for costs in turns] for turns in track.race(lineup, end)]
    slot.call(jobs.forget_all, timeout=_LOADING_SECONDS)
    place = _winner(totals) if len(totals[0]) >= _LEAST_TURNS else [e.contender for e, _ in lineup].index(fallback)
    speedup = None
    if holder in field and len(totals[0]) >= _LEAST_TURNS:
        first = [(each.contender, used) for each, used in lineup].index((holder, start))
        gain, _ = gain_and_error(totals[place], totals[first])
        place = place if gain > 0 else first  # However narrowly, no run ends with a plan that lost to its first.
        changed = (task for task in holder.calls if task.chosen and _began(task) != task.chosen.schedule)
        speedup = math.exp(max(gain, 0)) if all(task.workload in start for task in changed) else None
    entrant, picks = lineup[place]
    chosen = {workload: trials[picks.get(workload, 0)] for workload, trials in entrant.options.items()}

    def verify(slot: Slot, task: Task) -> None:
        """A runner-up has yet to meet harsh inputs. What there is no time for, an export checks."""
        if slot.clock.elapsed < end:
            Trials(context, slot, task, None, lambda *_: None).verify(chosen[task.workload])

    with contextlib.suppress(Halted):
        spread(slots, verify, [task for task in entrant.contender.calls if task.workload in picks], recycling=False)
    whole = sorted(totals[place])[len(totals[place]) // 4]
    final = {w: Pick.of(chosen[task.workload]) for w, task in entrant.contender.tasks.items()}
    return ModelSchedule(entrant.contender.kernels, final, whole), speedup


def _loading_seconds(context: Context, contender: Contender) -> float:
    seconds = 0.1 + 0.02 * len(contender.calls) + _weight_bytes(contender) / 1e9
    return contender.load_seconds + context.slowdown * seconds


def _runs(context: Context, contender: Contender) -> int:
    """A model that fits in the cache needs a run to take the cache back from its rival."""
    footprint = max(task.subject.footprint for task in contender.calls)
    return 3 if context.target.caches and footprint < context.target.caches[-1].bytes else 1


def _turn_seconds(context: Context, contender: Contender) -> float:
    return context.slowdown * (0.002 + _runs(context, contender) * contender.cost)


def _weight_bytes(contender: Contender) -> int:
    return sum(count * task.chosen_bytes for task, count in contender.calls.items())


def _admit(
    contender: Contender, wanted: Mapping[Task, list[Trial]], found: dict[Task, list[Trial]], room: _Room, slots: int
) -> None:
    """Adds to `found`, for the heaviest kernels first, as far as the time and the memory for loading them go."""
    tasks = sorted(wanted, key=lambda task: -contender.calls[task] * task.cost)
    for place in range(_RUNNERS_UP):
        for task, trial in ((task, wanted[task][place]) for task in tasks if place < len(wanted[task])):
            held = found.get(task, [])
            if len(held) == _RUNNERS_UP or any(other.id == trial.id for other in held):
                continue
            loaded = [other.details.get("weights", "") for other in (task.best, *held) if other]
            copies = 0 if trial.details.get("weights") in loaded else contender.calls[task]
            if room.take(task.build_seconds / slots + copies * task.load_seconds, copies * task.chosen_bytes):
                found[task] = [*held, trial]


def _formers(context: Context, holder: Contender) -> dict[Task, list[Trial]]:
    """What each kernel began with, unless it has since gained more than its neighbours could take away."""
    return {
        task: [trial for trial in _within(context, task, _CLOSE_FORMER) if trial.schedule == _began(task)][:1]
        for task in holder.calls
    }


def _began(task: Task) -> Any:
    return task.first and (task.planned or task.first.schedule)


def _runners_up(context: Context, leader: Contender) -> dict[Task, list[Trial]]:
    """For each heavy kernel, the best of another structure, which context may favour, and then the nearest."""
    found = {}
    for task in leader.heavy:
        if task.best:
            unlike = [trial for trial in _within(context, task, _CLOSE_STRUCTURE) if _kind(trial) != _kind(task.best)]
            found[task] = list({t.id: t for t in (*unlike[:1], *_within(context, task, _CLOSE_KERNEL))}.values())
    return found


def _within(context: Context, task: Task, factor: float) -> list[Trial]:
    """The usable trials that are at most this much slower than the best, fastest first. A pin has no rival."""
    if task.pin or not task.best:
        return []
    return [
        entry.trial
        for entry in task.leaders(len(task.entries))
        if entry.cost < factor * task.cost
        and entry.trial.schedule != task.best.schedule
        and not has_failed(context, task.workload, entry.trial.schedule)
    ]


def _kind(trial: Trial) -> object:
    return trial.rule, trial.schedule["variant"], structure_of(trial.choices)


class _Track:
    """All the slots compile, and the first one times whole models. Their workers first drop what the trials left."""

    def __init__(self, context: Context, slots: Sequence[Slot]) -> None:
        self._context, self._slots = context, slots
        for slot in slots:
            slot.call(jobs.forget_all, timeout=_LOADING_SECONDS)

    def load(self, number: int, contender: Contender, extra: Mapping[Task, list[Trial]]) -> _Entrant:
        context, slots = self._context, self._slots
        options = {task.workload: [task.chosen, *extra.get(task, [])] for task in contender.calls if task.chosen}
        wanted = [(w, Schedule.from_json(trial.schedule)) for w, trials in options.items() for trial in trials]
        kernels = iter(spread(slots, lambda slot, job: build_one(context, slot, *job), wanted, recycling=False))
        built = {workload: [next(kernels) for _ in trials] for workload, trials in options.items()}
        program = program_of(context, contender.as_timed, built)
        slots[0].call(jobs.load_program, context.setup, program, timeout=_LOADING_SECONDS)
        return _Entrant(number, contender, options, [call.options[0].workload for call in program.calls])

    def best_in_context(self, entrant: _Entrant, end: float) -> Picks:
        """All kernels try their nth runner-up at once, and each is judged by the time of its own calls."""
        counts = {workload: len(trials) for workload, trials in entrant.options.items()}
        if (depth := max(counts.values())) == 1:
            return {}
        lineup = [(entrant, {w: n for w, count in counts.items() if n < count}) for n in range(depth)]
        shares = [list(map(entrant.by_workload, turns)) for turns in self.race(lineup, end)]
        costs = {w: [[turn[w] for turn in turns] for turns in shares[: counts[w]]] for w in entrant.workloads}
        return {workload: place for workload, own in costs.items() if (place := _winner(own))}

    def race(self, lineup: Sequence[tuple[_Entrant, Picks]], end: float) -> list[list[list[float]]]:
        """For each in the lineup and each turn, the cost of each call. The order of running rotates."""
        context, slot = self._context, self._slots[0]
        results: list[list[list[float]]] = [[] for _ in lineup]
        for turn in range(-1, _MOST_TURNS):
            if turn > 0 and slot.clock.elapsed > end:
                break
            for place in [(turn + n) % len(lineup) for n in range(len(lineup))]:
                entrant, picks = lineup[place]
                job = (entrant.number, [picks.get(w, 0) for w in entrant.workloads], _runs(context, entrant.contender))
                with slot.timing():
                    costs = slot.call(jobs.time_program, *job, timeout=30 + 100 * entrant.contender.cost)
                if turn >= 0:
                    results[place].append(costs)
        return results


def _winner(costs: Sequence[Sequence[float]]) -> int:
    """The first holds its place unless another beats it, turn by turn, by more than the noise."""
    margins = [0.0]
    for theirs in costs[1:]:
        gain, error = gain_and_error(theirs, costs[0])
        margins.append(gain - max(LEAST_GAIN, 1.5 * error) if len(theirs) >= _LEAST_TURNS else -1.0)
    return margins.index(max(margins))
