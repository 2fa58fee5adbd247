"""Records of other threads, other people and other releases, beside one's own."""

from dataclasses import replace

import onnx
import pytest

from tests.engine.tuning.test_tuning import hand_made, only
from tests.engine.tuning.tuning_kit import Counter, after, on_device, product, tune
from tilewright.api.model import OpenModel
from tilewright.api.options import Machine
from tilewright.api.session import Session
from tilewright.graph.layouts import LAYOUTS
from tilewright.importers.load import load_graph
from tilewright.planning.adapting import model_identity
from tilewright.planning.context import Context
from tilewright.planning.picks import assemble
from tilewright.records.database import Records
from tilewright.records.entries import OK, Pin, Run, StoredPlan, Trial
from tilewright.records.exchange import import_records
from tilewright.targets.profiles import load_target
from tilewright.tuning import hand_edits
from tilewright_resources.examples.network import Network

GRAPH = product()[0]


def on_threads(context, threads):
    return Context(context.workers, context.records, context.target, threads)


def store(context, factor, seconds, status=OK, **fields):
    workload = only(assemble(context, GRAPH))[0]
    schedule = hand_made(workload, factor).to_json()
    return context.records.add(Trial(workload, context.key, schedule, status, seconds, **fields))


def chosen(context):
    return only(assemble(context, GRAPH))[1]


@pytest.fixture(scope="module")
def convolutions(tmp_path_factory):
    net = Network("pair")
    net.conv(net.conv(net.input("x", (1, 4, 3, 3)), (4, 32), 1), (32, 8), 1)
    path = tmp_path_factory.mktemp("whose") / "pair.onnx"
    onnx.save(net.finish("y", (1, 8, 3, 3)), path)
    return load_graph(path)


def plan_in(context, graph, layout, **fields):
    return StoredPlan(model_identity(graph), context.key, {"format": 1, "layout": layout, "schedules": {}}, **fields)


@pytest.mark.parametrize("recalling", [False, True])
@pytest.mark.parametrize("change", [{"device": "theirs"}, {"threads": 7}, {"device": "theirs", "threads": 7}])
def test_a_colleagues_newer_runs_leave_ones_own_in_use(context, tmp_path, change, recalling):
    context.records.begin_run(Run("net", "host", context.key, 1, started=1))
    with Records(tmp_path / "theirs.db") as theirs:
        for model in ("net", "only theirs"):
            theirs.begin_run(Run(model, "host", replace(context.key, **change), 1, started=2))
    import_records(context.records, theirs.path)
    with Session(context.records.path) as session:
        assert session.context(Machine(), "net", recalling=recalling).key == context.key
        assert session.context(Machine(threads=1), "renamed", recalling=recalling).key == context.key
        followed = session.context(Machine(), "only theirs", recalling=recalling).key
        usual = session.context(Machine()).key
    assert followed == (replace(context.key, **change) if recalling or "device" not in change else usual)


def test_a_colleagues_newer_plan_leaves_ones_own_layout(context, convolutions, tmp_path):
    with Records(tmp_path / "theirs.db") as theirs:
        theirs.add_plan(plan_in(context, convolutions, LAYOUTS[1], created=2))
    import_records(context.records, theirs.path)
    assert assemble(context, convolutions).kernels.layout == LAYOUTS[1]
    context.records.add_plan(plan_in(context, convolutions, LAYOUTS[0], created=1))
    assert assemble(context, convolutions).kernels.layout == LAYOUTS[0]


def test_a_pin_holds_at_every_thread_count_until_it_is_removed_at_any(context):
    one, two, three = (OpenModel(GRAPH, on_threads(context, n), Machine()) for n in (1, 2, 3))
    workload = only(one.plan())[0]
    one.pin(workload, hand_made(workload, 3))
    assert (chosen(two.context).schedule, chosen(two.context).origin) == (hand_made(workload, 3), "pin")
    assert only(tune(two.context, GRAPH).finished.plan)[1].schedule == hand_made(workload, 3)
    two.pin(workload, hand_made(workload, 4))
    assert [chosen(each.context).schedule for each in (one, two, three)] == [hand_made(workload, n) for n in (3, 4, 4)]
    three.pin(workload, None)
    assert context.records.pins() == []


def test_a_pin_that_was_made_with_no_device_outlasts_the_first_tuning_on_a_board(workers, records):
    target = load_target("cortex-m4")
    model = OpenModel(GRAPH, Context(workers, records, target, 1), Machine())
    workload = only(model.plan())[0]
    model.pin(workload, hand_made(workload))
    records.begin_run(Run(GRAPH.name, target.name, replace(model.context.key, device="a board"), 1))
    later = Context(workers, records, target, 1, recalling=True)
    assert (later.key.device, chosen(later).schedule) == ("a board", hand_made(workload))


@pytest.mark.parametrize(("pinned_in", "other"), [(1, None), (1, 0), (None, 1)])
def test_a_pin_brings_its_layout_to_another_thread_count(context, convolutions, pinned_in, other):
    two = on_threads(context, 2)
    for each, place in ((context, pinned_in), (two, other)):
        if place is not None:
            context.records.add_plan(plan_in(each, convolutions, LAYOUTS[place]))
    workload, pick = next(iter(assemble(context, convolutions).picks.items()))
    assert workload not in assemble(two, convolutions).picks
    context.records.pin(Pin(workload, context.key, pick.schedule.to_json()))
    assert assemble(two, convolutions).picks[workload].origin == "pin"


def test_what_was_wrong_on_other_threads_is_never_used_or_tried(context):
    context, two = on_device(context, Counter()), on_device(on_threads(context, 2), Counter())
    workload, first = only(assemble(context, GRAPH))
    fastest = store(context, 3, 1.0)
    for schedule in (first.schedule.to_json(), fastest.schedule):
        context.records.add(Trial(workload, two.key, schedule, "wrong"))
    wrong = [first.schedule, hand_made(workload, 3)]
    assert chosen(context).schedule not in wrong
    assert hand_edits.measure(context, GRAPH, workload, first.schedule).trial.status == "wrong"
    context.records.pin(Pin(workload, context.key, fastest.schedule))
    with pytest.warns(UserWarning, match="wrong result"):
        outcome = tune(context, GRAPH, after(8))
    assert first.schedule.to_json() not in [trial.schedule for trial in outcome.trials]
    assert only(outcome.finished.plan)[1].schedule not in wrong


def test_a_stale_schedule_serves_until_it_has_been_timed_again(context):
    old = store(context, 3, 1.0, compiler="1")
    store(context, 4, 1.1, compiler="1")
    new = store(context, 5, 2.0)
    assert (chosen(context).schedule.to_json(), chosen(context).measured, chosen(context).stale) == (
        old.schedule,
        None,
        1.0,
    )
    store(context, 3, 3.0)
    assert (chosen(context).schedule.to_json(), chosen(context).measured) == (new.schedule, 2.0)


def test_of_two_other_releases_the_one_that_timed_both_schedules_counts(context):
    store(context, 3, 1.0, compiler="1", created=1)
    store(context, 3, 3.0, compiler="2", created=2)
    better = store(context, 4, 2.0, compiler="2", created=3)
    assert chosen(context).schedule.to_json() == better.schedule


def test_a_run_times_stale_schedules_again_and_is_not_held_to_their_times(context):
    context = on_device(context, Counter())
    stale = [store(context, factor, factor * 1e-9, compiler="1") for factor in (2, 3, 4)]
    outcome = tune(context, GRAPH, after(6))
    assert outcome.trials[0].schedule == stale[0].schedule
    assert all(trial.schedule in [new.schedule for new in outcome.trials] for trial in stale)
    assert only(outcome.finished.plan)[1].measured == min(trial.seconds for trial in outcome.trials) > 1
    assert [context.records.trial(trial.id) for trial in stale] == stale


def test_a_hand_edit_is_compared_with_a_new_time_of_the_stale_best(context):
    context = on_device(context, Counter())
    old = store(context, 3, 1e-9, compiler="1")
    old = context.records.add(replace(old, schedule=old.schedule | {"spelling": "another"}, seconds=1e-10))
    best = hand_edits.measure(context, GRAPH, old.workload, hand_made(old.workload, 4)).best
    assert (best.schedule, best.is_stale) == (old.schedule, False)
    assert best.seconds > 1


@pytest.mark.provokes_faults
def test_a_stale_schedule_that_is_now_wrong_is_dropped(context):
    context = on_device(context, Counter(faults=("wrong",)))
    old = store(context, 3, 1e-9, compiler="1")
    first = tune(context, GRAPH, after(1)).trials[0]
    assert (first.schedule, first.status) == (old.schedule, "wrong")
    assert chosen(context).schedule.to_json() != old.schedule
