"""Sizes that vary, on emulated cores."""

import random

import numpy as np
import pytest

from tests.engine.back_ends.gpu.workloads import dense
from tests.engine.back_ends.small_cores.layers import Network, assert_equal
from tests.engine.importers.tflite.files import Net
from tests.engine.importers.tflite.test_ranges import resizable
from tests.engine.schedule.random_programs import varying_workload, with_sizes
from tests.engine.schedule.test_random_steps import check
from tilewright.codegen.kernel import build_kernel
from tilewright.graph import evaluate_values
from tilewright.importers.load import load_graph
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.schedule import Schedule
from tilewright.schedule.steps import Annotate, Reorder, Split, Tensorize
from tilewright.tensor import Dag, Size, Symbol, te

ROWS, DEPTH = Size.of(Symbol("rows", 0, 11, 5)), Size.of(Symbol("depth", 0, 48, 20))
LAYERS = {
    "convolution": Network((1, 9, 11, 8)).conv(16),
    "strided": Network((1, 13, 10, 3)).conv(8, stride=2),
    "pointwise": Network((1, 5, 7, 24)).conv(20, (1, 1)),
    "depthwise": Network((1, 7, 9, 16)).depthwise(),
}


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


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_over_a_range_is_right_and_not_far_behind_one_of_that_size(core, name, tmp_path):
    path, (batch, *sides, channels) = tmp_path / "layer.tflite", LAYERS[name].input().shape
    (source,) = resizable(path, Net(LAYERS[name].ops))
    graph = load_graph(path, {source: (batch, *(range(1, 2 * side) for side in sides), channels)})
    ((workload, inputs, expected),) = LAYERS[name].calls(tmp_path)
    core.run(workload, Space(workload, core.target, 1).first().schedule, inputs)
    least, ranged = core.instructions, partition(graph).kernels[-1]
    kernel = build_kernel(ranged.workload, Space(ranged.workload, core.target, 1).first().schedule, core.target)
    for shape in ((1, 1), (2 * sides[0] - 1, 2), sides):
        x = np.resize(inputs[0], (batch, *shape, channels))
        values = evaluate_values(graph, {source: x})
        found = core.run_built(kernel, [values[x] for x in ranged.inputs])
        assert_equal(found, [values[x] for x in ranged.outputs])
    assert_equal(found, expected)
    assert core.instructions < 2.5 * least


def test_instructions_follow_the_size(core):
    workload = dense(Size.of(Symbol("rows", 1, 96, 24)), 8, 32, "int8", "int32")
    counts = {}

    def run(kernel, inputs):
        outputs = core.run_built(kernel, inputs)
        counts[len(outputs[0])] = core.instructions
        return outputs

    check(workload, Space(workload, core.target, 1).first().schedule, core.target, 0, run)
    assert all(count < 1.5 * (rows + 8) * counts[96] / 96 for rows, count in counts.items()), counts
