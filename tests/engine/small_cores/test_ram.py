"""Trading time for RAM, from records whose costs the tests choose."""

import itertools
import random

import pytest

from tests.engine.small_cores.layers import Network
from tilewright.devices.workers import Workers
from tilewright.lowering.pipeline import lower
from tilewright.records.database import Records
from tilewright.records.entries import OK, Trial
from tilewright.search.fitting import fitted, tradeoffs
from tilewright.search.lab import Lab
from tilewright.search.plan import assemble
from tilewright.search.space import Space
from tilewright.targets.profiles import load_target

M4 = load_target("cortex-m4")


@pytest.fixture(scope="module")
def workers():
    with Workers(1) as workers:
        yield workers


@pytest.fixture
def lab(workers, tmp_path):
    with Records(tmp_path / "records.db") as records:
        yield Lab(workers, records, M4, 1)


def scratch(workload, schedule):
    return lower(schedule.state(workload), M4).function.scratch_bytes


def record(lab, workload, schedule, instructions):
    facts = {"scratch_bytes": scratch(workload, schedule), "details": {"unit": "instructions"}}
    lab.records.add(Trial(workload, lab.key, schedule.to_json(), OK, instructions, **facts))


@pytest.mark.parametrize(
    ("instructions", "limit", "is_lean"), [(101_000, None, True), (110_000, None, False), (101_000, 50_000, False)]
)
def test_without_a_limit_a_little_time_buys_less_ram(lab, instructions, limit, is_lean, tmp_path):
    graph = Network((1, 24, 16, 32)).depthwise().graph(tmp_path)
    (workload,) = assemble(lab, graph).picks
    space, rng = Space(workload, M4, 1), random.Random(0)
    lean, *_, roomy = sorted((space.sample(rng).schedule for _ in range(8)), key=lambda x: scratch(workload, x))
    record(lab, workload, roomy, 100_000)
    record(lab, workload, lean, instructions)
    plan = fitted(lab, assemble(lab, graph), target=M4.with_workspace_limit(limit))
    assert plan.picks[workload].schedule == (lean if is_lean else roomy)


def test_plans_that_were_counted_are_ranked_with_those_that_were_not(lab, tmp_path):
    graph = Network((1, 24, 8, 3)).conv(16).pool("MAX").dense(2).graph(tmp_path)
    untuned = assemble(lab, graph)
    for workload, pick in untuned.picks.items():
        record(lab, workload, pick.schedule, 0.8 * pick.predicted * M4.clock_hz)
    fastest, *_, smallest = front = tradeoffs(lab, assemble(lab, graph))
    assert all(pick.measured for pick in fastest.plan.picks.values())
    assert smallest.plan.kernels.whole
    for faster, smaller in itertools.pairwise(front):
        assert faster.cost <= smaller.cost
        assert faster.workspace_bytes > smaller.workspace_bytes
