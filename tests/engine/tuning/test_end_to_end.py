"""The comparison of whole models, on a device whose kernels cost one thing alone and another inside a model."""

import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.engine.tuning.tuning_kit import Counter, costing, on_device, tune
from tilewright.codegen.link import kernel_symbol
from tilewright.importers.load import load_graph
from tilewright.planning.partition import LAYOUTS, partition
from tilewright.planning.picks import assemble
from tilewright.planning.space import Space
from tilewright.schedule.schedule import Schedule
from tilewright.tuning.end_to_end import presumed
from tilewright.tuning.task import Task
from tilewright_resources.examples.network import Network


@dataclass(frozen=True)
class Deceiver(Counter):
    runs_programs: bool = True
    firsts: frozenset = frozenset()
    """The symbols of the untuned kernels, which look slowest alone."""
    others_in_model: float = 1.0
    flattered: frozenset = frozenset()
    """The hashes of workloads that take half their time alone."""
    flattered_in_model: float = 1.0
    breaks: bool = False
    next_in_model: float = 0.0
    """What a tuned kernel adds to the call after it."""

    def open(self, target, threads):
        return self

    def peaks(self):
        return None

    def load(self, kernel, weights, tensors):
        cost = 1.1 if kernel.symbol in self.firsts else 1 + zlib.crc32(kernel.symbol.encode()) % 100 / 1e4
        return costing(tensors, 1e-4 * cost * (0.5 if kernel.workload.hash in self.flattered else 1))

    def load_program(self, program):
        def cost(kernel):
            layout = self.flattered_in_model if kernel.workload.hash in self.flattered else 1
            return 1e-4 * layout * (1 if kernel.symbol in self.firsts else self.others_in_model)

        def time(picks):
            kernels = [call.options[n] for call, n in zip(program.calls, picks, strict=True)]
            harms = [0, *(1e-4 * self.next_in_model * (kernel.symbol not in self.firsts) for kernel in kernels)]
            return [cost(kernel) + harm for kernel, harm in zip(kernels, harms, strict=False)]

        if self.breaks:
            raise MemoryError("no room for the model")
        return SimpleNamespace(time=time)


@pytest.fixture(autouse=True)
def _few_trials(monkeypatch):
    monkeypatch.setattr(Task, "has_room", property(lambda task: len(task.entries) < 2 and task.rounds < 4))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Two convolutions, with enough channels between them for the layouts to differ."""
    net, rng = Network("pair"), np.random.default_rng(0)
    x = net.input("x", (1, 4, 3, 3))
    for shape in [(32, 4, 1, 1), (8, 32, 2, 2)]:
        x = net.node("Conv", x, net.constant(rng.normal(size=shape).astype("f4")))
    path = tmp_path_factory.mktemp("pair") / "pair.onnx"
    onnx.save(net.finish("y", (1, 8, 2, 2)), path)
    return load_graph(path)


def workloads(graph, layout):
    return [kernel.workload for kernel in partition(graph, layout).kernels]


def firsts(context, graph):
    every = [workload for layout in LAYOUTS for workload in workloads(graph, layout)]
    return frozenset(kernel_symbol(w, Space(w, context.target, 1).first().schedule, context.target) for w in every)


@pytest.mark.parametrize(("others_in_model", "untuned"), [(1.2, True), (0.9, False)])
def test_a_schedule_that_won_alone_must_win_inside_the_model_too(context, graph, others_in_model, untuned):
    device = Deceiver(firsts=firsts(context, graph), others_in_model=others_in_model)
    context = on_device(context, device)
    assert tune(context, graph, together=True).notices == []
    plan = assemble(context, graph)
    assert all(context.records.best(workload, context.key)[0].seconds < 1.05e-4 for workload in plan.picks)
    kept = [kernel_symbol(w, pick.schedule, context.target) in device.firsts for w, pick in plan.picks.items()]
    assert kept == [untuned] * 2
    assert plan.whole == pytest.approx(2e-4 * min(1, others_in_model))


@pytest.mark.parametrize(("others_in_model", "speedup"), [(1.2, 1), (0.98, 1 / 0.98)])
def test_a_run_reports_the_gain_of_the_whole_model(context, graph, others_in_model, speedup):
    context = on_device(context, Deceiver(firsts=firsts(context, graph), others_in_model=others_in_model))
    run = tune(context, graph, together=True).finished.run
    assert run.first_seconds / run.best_seconds == pytest.approx(speedup)


def test_gains_that_cost_the_next_kernel_more_leave_the_model_as_fast_as_it_was(context, graph):
    context = on_device(context, Deceiver(firsts=firsts(context, graph), others_in_model=0.9, next_in_model=0.5))
    assert tune(context, graph, together=True).finished.plan.whole <= 2e-4


@pytest.mark.parametrize(("in_model", "winner"), [(1.05, 0), (0.95, 1)])
def test_the_first_layout_is_replaced_only_by_one_that_beats_it_as_a_whole(context, graph, in_model, winner):
    rival = frozenset(workload.hash for workload in workloads(graph, LAYOUTS[1]))
    context = on_device(context, Deceiver(flattered=rival, flattered_in_model=in_model))
    assert tune(context, graph, together=True).finished.plan.kernels.layout == LAYOUTS[winner]


@pytest.mark.provokes_faults
def test_a_comparison_that_fails_leaves_each_kernel_its_best_trial(context, graph):
    context = on_device(context, Deceiver(breaks=True))
    outcome = tune(context, graph, together=True)
    assert any("no room for the model" in notice for notice in outcome.notices)
    for workload, pick in outcome.finished.plan.picks.items():
        assert pick.schedule == Schedule.from_json(context.records.best(workload, context.key)[0].schedule)


def test_without_a_race_a_narrow_lead_changes_no_layout():
    holder, narrow, wide = (SimpleNamespace(cost=cost) for cost in (1.0, 0.9, 0.7))
    noisy, exact = (SimpleNamespace(setup=SimpleNamespace(device=Counter(exact=exact))) for exact in (False, True))
    assert presumed(noisy, [narrow, holder], holder) is holder
    assert presumed(noisy, [wide, holder], holder) is wide
    assert presumed(exact, [narrow, holder], holder) is narrow
