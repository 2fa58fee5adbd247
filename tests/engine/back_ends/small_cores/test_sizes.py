"""Sizes that vary, on emulated cores."""

import random

import pytest

from tests.engine.back_ends.gpu.workloads import dense
from tests.engine.schedule.random_programs import varying_workload, with_sizes
from tests.engine.schedule.test_random_steps import check
from tilewright.planning.space import Space
from tilewright.schedule import Schedule
from tilewright.schedule.steps import Annotate, Reorder, Split, Tensorize
from tilewright.tensor import Dag, Size, Symbol, te

ROWS, DEPTH = Size.of(Symbol("rows", 0, 11, 5)), Size.of(Symbol("depth", 0, 48, 20))


def test_the_rule_schedules_any_dag(core):
    for seed in range(4):
        workload = varying_workload(random.Random(seed), most_elements=1000)
        check(workload, Space(workload, core.target, 1).first().schedule, core.target, seed, core.run_built)


@pytest.mark.parametrize(
    ("core", "name", "depth"),
    [("cortex-m4", "dsp.smlad.bytes", 4), ("cortex-m55", "mve.vmladav.bytes", 16)],
    indirect=["core"],
)
def test_an_instruction_sums_only_as_far_as_the_depth_goes(core, name, depth):
    x, w, r = te.placeholder((ROWS, DEPTH), "int8"), te.placeholder((2, DEPTH), "int8"), te.axis(DEPTH)
    sums = te.compute((ROWS, 2), lambda i, j: te.sum(x[i, r].astype("int32") * w[j, r].astype("int32"), r))
    tiling = Split("sum4", "r", (depth,)), Reorder("sum4", ("r.0", "j")), Annotate("sum4", "j", "unroll")
    schedule = Schedule(steps=(*tiling, Tensorize("sum4", "r.1", name)))
    check(with_sizes(Dag((x, w), (sums,))), schedule, core.target, 0, core.run_built)


def test_instructions_follow_the_size(core):
    workload = dense(Size.of(Symbol("rows", 1, 96, 24)), 8, 32, "int8", "int32")
    counts = {}

    def run(kernel, inputs):
        outputs = core.run_built(kernel, inputs)
        counts[len(outputs[0])] = core.instructions
        return outputs

    check(workload, Space(workload, core.target, 1).first().schedule, core.target, 0, run)
    assert all(count < 3 * (rows + 1) * counts[96] / 96 for rows, count in counts.items()), counts
