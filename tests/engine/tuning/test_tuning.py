import math
import os
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from tests.engine.tuning.tuning_kit import HOST, Counter, after, costing, on_device, outputs_of, product, tune
from tilewright.api.expression import graph_of
from tilewright.build.report import Finding
from tilewright.devices.device import Peaks
from tilewright.errors import IllegalStep, UserError
from tilewright.measure.runner import Runner
from tilewright.measure.subjects import subjects
from tilewright.planning.adapting import model_identity
from tilewright.planning.building import build_checked
from tilewright.planning.context import Context
from tilewright.planning.partition import partition
from tilewright.planning.picks import assemble
from tilewright.planning.space import Space, digest_of
from tilewright.records.entries import OK, Pin, StoredPlan
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Split
from tilewright.targets.profiles import load_target
from tilewright.tensor import te
from tilewright.tuning import hand_edits, trials
from tilewright.tuning.events import Progress, TrialEnded
from tilewright.tuning.rounds import Options, Round, Search
from tilewright.tuning.run import Tuning
from tilewright.tuning.scheduler import Scheduler
from tilewright.tuning.task import Task
from tilewright.workers.pool import Workers
from tilewright.workers.slots import Slot

X = np.random.default_rng(2).normal(size=(24, 40)).astype("f4")


def only(plan):
    (entry,) = plan.picks.items()
    return entry


def hand_made(workload, factor=5):
    stage = next(stage for stage in Schedule().state(workload).stages if stage.tensor.reduce_axes)
    return Schedule(steps=(Split(stage.name, "i", (factor,)),))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_commits_distinct_trials_and_its_plan_computes_the_model(workers, records, threads):
    context, (graph, oracle) = Context(workers, records, HOST, threads), product()
    outcome = tune(context, graph, after(14), together=True)
    stored = list(records.trials())
    assert {trial.id for trial in stored} == {trial.id for trial in outcome.trials}
    assert {trial.status for trial in stored} == {OK}
    assert len({digest_of(trial.schedule) for trial in stored}) == len(stored)
    pick = only(outcome.finished.plan)[1]
    assert (pick.schedule.to_json(), pick.measured) in [(trial.schedule, trial.seconds) for trial in stored]
    assert records.runs()[0].best_seconds <= records.runs()[0].first_seconds
    np.testing.assert_allclose(outputs_of(context, outcome.finished.plan, X)[0], oracle(X), atol=1e-4)


def test_a_second_run_resumes_and_repeats_nothing(context):
    graph, _ = product()
    first = tune(on_device(context, Counter()), graph, after(10))
    second = tune(on_device(context, Counter()), graph, after(10))
    assert second.finished.run.first_seconds == min(trial.seconds for trial in first.trials)
    digests = [digest_of(trial.schedule) for trial in first.trials + second.trials]
    assert len(set(digests)) == len(digests)


@pytest.mark.provokes_faults
def test_crashes_hangs_and_wrong_results_each_cost_one_trial_and_are_never_chosen(context, monkeypatch):
    monkeypatch.setattr(trials, "RUN_SECONDS", 0.25)
    context, (graph, oracle) = (
        on_device(context, Counter(faults=("", "crash", "wrong", "", "hang", "wrong"))),
        product(),
    )
    wanted = {OK, "crashed", "timeout", "wrong"}
    outcome = tune(context, graph, lambda trials: {trial.status for trial in trials} >= wanted, together=True)
    assert {trial.status for trial in context.records.trials()} == wanted
    assert any("wrong result" in notice for notice in outcome.notices)
    workload, pick = only(outcome.finished.plan)
    assert context.records.find(workload, context.key, pick.schedule.to_json()).status == OK
    np.testing.assert_allclose(outputs_of(context, outcome.finished.plan, X)[0], oracle(X), atol=1e-4)


@pytest.mark.provokes_faults
def test_a_record_that_now_gives_a_wrong_result_is_dropped(context):
    graph, _ = product()
    (workload, before) = only(tune(on_device(context, Counter()), graph, after(1)).finished.plan)
    broken = on_device(context, Counter(faults=("wrong",)))
    outcome = tune(broken, graph, after(3))
    assert context.records.find(workload, broken.key, before.schedule.to_json()).status == "wrong"
    assert only(outcome.finished.plan)[1].schedule != before.schedule


@dataclass(frozen=True)
class SlowToOpen(Counter):
    def open(self, target, threads):
        time.sleep(1.5)
        return super().open(target, threads)


def test_no_candidate_is_charged_for_what_a_new_worker_must_set_up(context, monkeypatch):
    context, (graph, _) = on_device(context, SlowToOpen()), product()
    (subject,), slot, made = subjects(partition(graph)).values(), context.slots()[0], []
    first, second = Space(subject.workload, HOST, 1).first(), hand_made(subject.workload)
    runner = Runner(slot, context.setup, subject)
    rival, ours = (runner.load(schedule, 600) for schedule in (first.schedule, second))
    slot.worker.interrupt()
    monkeypatch.setattr(
        Slot, "call", lambda *a, call=Slot.call, **k: made.append((a[1], k["timeout"])) or call(*a, **k)
    )
    assert runner.measure(ours, rival, math.inf, 1.0).cost > 0
    assert {job.__name__ for job, timeout in made if timeout == 1.0} == {"run", "run_harsh"}
    assert {"open_device", "load_case", "load", "load_harsh"} <= {job.__name__ for job, _ in made}


@pytest.mark.parametrize("threads", [1, 2])
def test_an_export_after_tuning_compiles_and_checks_nothing_unless_the_weights_differ(
    workers, records, threads, monkeypatch, tmp_path
):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))  # and not that of the workers
    graph, _ = product(inner=39)
    plan = tune(Context(workers, records, HOST, threads), graph, after(8), together=True).finished.plan
    context, jobs = Context(workers, records, HOST, threads), []
    monkeypatch.setattr(Slot, "call", lambda *a, call=Slot.call, **k: jobs.append(a[1].__name__) or call(*a, **k))
    ((_, check),) = build_checked(context, plan)
    assert (jobs, check.finding) == ([], Finding("on this computer", sampled=False, harsh=True))
    values = {name: v if v.data is None else replace(v, data=v.data + 1) for name, v in graph.values.items()}
    assert build_checked(context, replace(plan, kernels=partition(replace(graph, values=values))))
    assert "run_harsh" in jobs and "compiled" not in jobs


def test_a_kernel_at_the_roofline_of_an_exact_device_ends_the_run_early(context):
    outcome = tune(on_device(context, Counter(peak=1e-3)), product()[0])
    assert (outcome.finished.reason, len(outcome.trials)) == ("roofline", 1)


@dataclass(frozen=True)
class BusyAtFirst(Counter):
    """Every kernel takes a microsecond, and the peak is `peak` until it has been measured `busy` times."""

    exact: bool = False
    busy: int = 1
    probes: list = field(default_factory=list, compare=False)

    def open(self, target, threads):
        return self

    def load(self, kernel, weights, tensors):
        return costing(tensors, 1e-6)

    def peaks(self):
        self.probes.append(None)
        return Peaks(self.peak * (1 if len(self.probes) <= self.busy else 2), (1e15,))


@pytest.mark.parametrize(("busy", "found"), [(1, 2), (1000, 1)])
def test_a_peak_that_was_timed_on_a_busy_machine_is_timed_again_and_ends_no_run(records, busy, found):
    peak = 2 * 24 * 40 * 48 / 1e-6  # that of which every schedule seems to reach 100%
    with Workers(1) as workers:
        context = on_device(Context(workers, records, HOST, 1), BusyAtFirst(peak=peak, busy=busy))
        assert tune(context, product()[0], after(14)).finished.reason == "stopped"
        assert context.peaks().flops == found * peak


@dataclass(frozen=True)
class CrashingProbe(BusyAtFirst):
    def peaks(self):
        os.abort()


@pytest.mark.provokes_faults
def test_a_crash_in_measuring_the_peaks_leaves_the_search_without_a_roofline(context):
    context = on_device(context, CrashingProbe())
    outcome = tune(context, product()[0], after(3))
    assert (len(outcome.trials), outcome.notices, context.peaks()) == (3, [], None)


def test_even_a_spent_budget_gives_one_trial_and_a_plan(context):
    outcome = tune(context, product()[0], budget=0.001)
    assert (outcome.finished.reason, len(outcome.trials)) == ("budget", 1)
    assert only(outcome.finished.plan)[1].measured == outcome.trials[0].seconds


def test_a_run_that_ends_in_its_first_survey_still_tells_the_models_time(context):
    tune(context, product(30)[0], after(1))  # A neighbour's choices are then the survey's next step.
    *_, last, finished = Tuning(context, product()[0], Options(0.001)).events()
    assert last.seconds == finished.run.best_seconds == finished.run.first_seconds > 0


def test_a_pause_holds_the_clock_and_the_trials_but_not_a_hand_edit(context):
    context, (graph, _) = on_device(context, Counter()), product()
    tuning = Tuning(context, graph, Options(3600))
    with closing(tuning.events()) as events:
        workload = next(event for event in events if isinstance(event, TrialEnded)).trial.workload
        tuning.pause()
        for slot in context.slots():
            with slot.timing():  # the jobs in flight have ended
                pass
        count, ticks = context.records.count(), (event for event in events if isinstance(event, Progress))
        paused = [next(ticks) for _ in range(6)]
        assert len({(tick.elapsed, tick.paused) for tick in paused}) == 1
        assert hand_edits.measure(context, graph, workload, hand_made(workload)).trial.status == OK
        assert context.records.count() == count + 1
        tuning.resume()
        assert any(isinstance(event, TrialEnded) and event.trial.id > count + 1 for event in events)


def test_closing_the_events_ends_every_thread_and_keeps_the_trials(context):
    with closing(Tuning(context, product()[0], Options(3600)).events()) as events:
        trial = next(event for event in events if isinstance(event, TrialEnded)).trial
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tilewright")]
    assert context.records.trial(trial.id).schedule == trial.schedule
    assert context.records.runs()[0].ended


def test_a_run_is_stopped_while_a_custom_rule_never_returns(context, monkeypatch):
    def rule(*_):
        tuning.stop()
        released.wait()

    monkeypatch.setattr("tilewright.rules.custom._RULES", {"cpu.stuck": rule})
    tuning, released = Tuning(context, product(rule="stuck")[0], Options(3600)), threading.Event()
    *_, finished = tuning.events()
    (stuck,) = (thread for thread in threading.enumerate() if thread.name.startswith("tilewright"))
    released.set()
    stuck.join()
    assert (finished.reason, context.records.count()) == ("stopped", 1)


def test_a_hand_edit_is_timed_beside_the_best_and_an_illegal_one_refused(context):
    graph, _ = product()
    workload, pick = only(tune(context, graph, after(1)).finished.plan)
    result = hand_edits.measure(context, graph, workload, hand_made(workload))
    assert (result.trial.rule, result.best.schedule) == ("hand", pick.schedule.to_json())
    assert context.records.trial(result.trial.id).seconds == result.trial.seconds
    with pytest.raises(IllegalStep, match="no stage"):
        hand_edits.measure(context, graph, workload, Schedule(steps=(Split("nothing", "i", (2,)),)))


def test_a_seed_is_tried_and_a_pin_is_kept_whatever_the_search_found(context):
    context, (graph, _) = on_device(context, Counter()), product()
    workload, _ = only(assemble(context, graph))
    seed, pin = hand_made(workload, 3), hand_made(workload, 7)
    context.records.pin(Pin(workload, context.key, seed.to_json(), seed=True))
    tune(context, graph, lambda trials: seed.to_json() in [trial.schedule for trial in trials])
    assert context.records.find(workload, context.key, seed.to_json()).rule == "hand"
    context.records.pin(Pin(workload, context.key, pin.to_json()))
    assert only(assemble(context, graph))[1].schedule == pin
    outcome = tune(context, graph)
    assert [trial.schedule for trial in outcome.trials] == [pin.to_json()]
    assert (only(outcome.finished.plan)[1].schedule, only(outcome.finished.plan)[1].origin) == (pin, "pin")


def test_a_new_shape_starts_from_the_nearest_tuned_one(context):
    context, (near, _), (far, _), (new, _) = on_device(context, Counter()), product(48), product(3, 7, 400), product(60)
    for graph in (near, far):
        tune(context, graph, after(12))
    (best,) = context.records.best(only(assemble(context, near))[0], context.key)
    outcome = tune(context, new, after(2))
    expected = Space(outcome.trials[0].workload, HOST, 1).realise(dict(best.choices)).schedule
    assert expected.to_json() in [trial.schedule for trial in outcome.trials[:2]]


def test_records_and_plans_that_no_longer_apply_are_skipped(context):
    graph, _ = product()
    (good,) = tune(context, graph, after(1)).trials[:1]
    best = context.records.best(good.workload, context.key)[0]
    for steps in [[["retired_step"]], *([["split", "gone", "i", [n]]] for n in range(2, 8))]:
        context.records.add(replace(best, schedule={"variant": "direct", "steps": steps}, seconds=1e-12))
    for document in ({"format": 99}, {"format": 1, "layout": "retired", "schedules": {}}, []):
        context.records.add_plan(StoredPlan(model_identity(graph), context.key, document, created=time.time()))
    assert only(assemble(context, graph))[1].schedule.to_json() == best.schedule


def test_a_target_that_cannot_run_here_is_planned_but_not_tuned(workers, records, monkeypatch):
    monkeypatch.setenv("PATH", "")  # and so no emulator
    context = Context(workers, records, load_target("cortex-m4"), 1)
    assert only(assemble(context, product()[0]))[1].origin == "first"
    with pytest.raises(UserError, match="--device"):
        Tuning(context, product()[0], Options(10))


def test_an_export_recalls_the_device_that_was_last_tuned(context):
    graph, _ = product()
    tune(on_device(context, Counter()), graph, after(1))
    recalling = Context(context.workers, context.records, HOST, 1, recalling=True)
    assert (recalling.key.device, only(assemble(recalling, graph))[1].origin) == ("counter", "plan")
    assert only(assemble(context, graph))[1].origin == "first"


def test_an_expression_that_no_rule_was_written_for_is_tuned(context):
    a, b, r = te.placeholder((19, 33)), te.placeholder((33, 21)), te.axis(33)
    shortest = te.compute((19, 21), lambda i, j: te.min(abs(a[i, r] - b[r, j]) + a[i, 32 - r], r))
    outcome = tune(context, graph_of([a, b], [shortest], {}, "tropical"), after(6))
    assert {trial.status for trial in outcome.trials} == {OK}
    x, y = (np.random.default_rng(n).normal(size=t.shape).astype("f4") for n, t in enumerate((a, b)))
    expected = (np.abs(x[:, :, None] - y) + x[:, ::-1, None]).min(1)
    np.testing.assert_allclose(outputs_of(context, outcome.finished.plan, x, y)[0], expected, atol=1e-5)


def test_a_gain_of_one_kernel_is_tried_at_once_on_another_with_the_same_main_work(context):
    x, w, r = te.placeholder((24, 40), name="x"), te.placeholder((40, 48), name="w"), te.axis(40)

    sums = te.compute((24, 48), lambda i, j: te.sum(x[i, r] * w[r, j], r))
    twin = graph_of([x], [te.compute((24, 48), lambda i, j: sums[i, j] + 1)], {w: X.repeat(2, 0).T}, "twin")
    context, scheduler = on_device(context, Counter()), Scheduler()
    slot = context.slots()[0]
    for kernels in (partition(product()[0]), partition(twin)):
        scheduler.enter(kernels, lambda workload, kernels=kernels: Task(subjects(kernels)[workload]))
    one, other = scheduler.tasks.values()
    search = Search(context, scheduler, None, Options(0, seed=0), lambda *_: None, pytest.fail)
    Round(search, slot, other).play()
    while one.news is None:
        assert one.rounds < 8
        Round(search, slot, one).play()
    assert search.is_urgent(other)
    Round(search, slot, other).play()
    assert (other.rounds, other.best.choices) == (0, one.news.choices)
    assert not search.is_urgent(one) and not search.is_urgent(other)
