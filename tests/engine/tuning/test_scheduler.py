"""The sharing of time between kernels and layouts, with costs that the test sets."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.engine.tuning.tuning_kit import HOST
from tilewright.devices.device import Peaks
from tilewright.measure.subjects import Subject
from tilewright.records.entries import OK, Key, Trial
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.workload import Workload
from tilewright.tuning import roofline
from tilewright.tuning.scheduler import Scheduler
from tilewright.tuning.task import Task


def product(rows, inner=64, columns=64):
    x, w, r = te.placeholder((rows, inner)), te.placeholder((inner, columns), constant=True), te.axis(inner)
    return Workload.of(Dag((x, w), (te.compute((rows, columns), lambda i, j: te.sum(x[i, r] * w[r, j], r)),)))


def timed(task, cost, floor=0.0):
    task.offer(Trial(task.workload, Key("", "", 1), {}, OK, cost))
    task.surveyed, task.floor = True, floor


def entered(*layouts, patient=False):
    """A scheduler of models whose kernels are products with these numbers of rows, and its tasks by that number."""
    scheduler = Scheduler(patient=patient)
    for rows in layouts:
        kernels = SimpleNamespace(kernels=[SimpleNamespace(workload=product(n)) for n in rows])
        scheduler.enter(kernels, lambda workload: Task(Subject(workload, "", (), 0)))
    scheduler.close_entries()
    return scheduler, {workload.dag.outputs[0].shape[0]: task for workload, task in scheduler.tasks.items()}


def rounds(scheduler, count=300):
    given = Counter()
    while given.total() < count and (task := scheduler.take(lambda _: False)):
        given[task.workload.dag.outputs[0].shape[0]] += 1
        scheduler.give_back(task, 1.0)
    return given


def test_the_heaviest_kernel_is_surveyed_first_and_by_one_slot():
    scheduler, tasks = entered([1, 9, 5, 5])
    assert [scheduler.take(lambda _: False) for _ in range(4)] == [tasks[5], tasks[9], tasks[1], True]


def test_time_follows_a_kernels_share_of_the_model_and_its_distance_from_the_roofline():
    scheduler, tasks = entered([1, 1, 1, 2, 3, 4, 5])
    for rows, cost, floor in [(1, 1.0, 0), (2, 1.0, 0), (3, 1.0, 0.93), (4, 1.0, 0.99), (5, 1e-4, 0)]:
        timed(tasks[rows], cost, floor)
    given = rounds(scheduler)
    assert 2.5 < given[1] / given[2] < 3.5
    assert 0 < given[3] < given[2] / 3
    assert given[4] == given[5] == 0


def test_nothing_is_handed_out_once_every_kernel_is_at_its_roofline():
    scheduler, tasks = entered([1, 2])
    for task in tasks.values():
        timed(task, 1.0, 1.0)
    assert scheduler.take(lambda _: False) is False


def trials_until_left(scheduler, gains=()):
    """How many each kernel has, where the trials with these numbers gain 2% and the others nothing."""
    given = Counter()
    while given.total() < 2000 and (task := scheduler.take(lambda _: False)):
        given[rows := task.workload.dag.outputs[0].shape[0]] += 1
        task.offer(
            trial := Trial(task.workload, Key("", "", 1), {}, OK, task.cost * (1 - 0.02 * (given[rows] in gains)))
        )
        task.remember(trial)
        scheduler.give_back(task, 0.1)
    return given


@pytest.mark.parametrize(
    ("kernels", "gains", "patient", "trials"),
    [(1, (), False, 400), (30, (), False, 600), (1, (50,), False, 400), (1, (300,), False, 600), (1, (), True, 2000)],
)
def test_a_search_ends_once_the_later_half_of_its_trials_has_gained_nothing(kernels, gains, patient, trials):
    scheduler, tasks = entered(range(1, kernels + 1), patient=patient)
    for task in tasks.values():
        timed(task, 1.0)
    assert trials_until_left(scheduler, gains).total() == pytest.approx(trials, abs=3)


def test_a_kernel_that_has_become_a_view_is_neither_searched_nor_counted():
    scheduler, kernels = Scheduler(), [SimpleNamespace(workload=product(n)) for n in (1, 2)]
    scheduler.enter(SimpleNamespace(kernels=kernels), lambda w: Task(Subject(w, "", (), 0)), [product(2)])
    scheduler.close_entries()
    for task in scheduler.tasks.values():
        timed(task, 1.0)
    assert (scheduler.ranking()[0].cost, set(trials_until_left(scheduler))) == (1.0, {1})


def test_a_doubtful_roofline_lessens_a_kernels_time_unless_the_kernel_beats_it():
    scheduler, tasks = entered([1, 2, 3])
    for rows, floor in [(1, 0.0), (2, 1.0), (3, 1.5)]:
        timed(tasks[rows], 1.0, floor)
        tasks[rows].floor_is_doubtful = True
    given = rounds(scheduler)
    assert 0 < given[2] < given[1] / 5
    assert abs(given[3] - given[1]) <= 1


def test_a_close_rival_layout_is_tuned_and_a_distant_one_is_not():
    scheduler, tasks = entered([1], [2], [3])
    for rows, cost in [(1, 1.04), (2, 1.0), (3, 1.5)]:
        timed(tasks[rows], cost)
    assert [round(contender.cost, 2) for contender in scheduler.ranking()] == [1.0, 1.04, 1.5]
    given = rounds(scheduler)
    assert given[2] > given[1] > given[3] == 0
    scheduler.narrow()
    assert set(rounds(scheduler)) == {2}


def test_the_roofline_is_arithmetic_for_many_rows_and_cold_weights_for_one():
    peaks = Peaks(1e11, (*[1e12] * len(HOST.caches), 1e10))

    def floor(rows, footprint):
        flops = roofline.least_flops(product(rows), HOST, ["direct"])
        return roofline.floor(product(rows), flops, footprint, peaks, HOST, 1)

    assert floor(512, 1 << 40) == 2 * 512 * 64 * 64 / 1e11
    assert floor(1, 1 << 40) == 4 * 64 * 64 / 1e10
    assert floor(1, 1 << 14) == 2 * 64 * 64 / 1e11


def test_a_long_run_keeps_its_best_and_latest_trials_in_memory_and_no_more():
    task, costs = Task(Subject(product(1), "", (), 0)), [5.0, 1.0, 9.0, *(2 + n % 7 for n in range(3000))]
    for number, cost in enumerate(costs):
        trial = Trial(task.workload, Key("", "", 1), [number], OK, cost, choices={"variant": str(cost == 9)})
        task.offer(trial)
        task.remember(trial)
    assert len(task.entries) <= 400 < task.timed == len(costs)
    assert {0, 1, 2, len(costs) - 1} <= {entry.trial.schedule[0] for entry in task.entries}
    assert task.lost_structures() == {frozenset({("variant", "True")})}
