"""Tiles that are read along one axis and written along the other."""

import numpy as np
import pytest

from tests.engine.kernels import call_fenced, run_kernel, vector_widths
from tilewright.codegen.kernel import listing
from tilewright.planning.space import Space
from tilewright.schedule import Schedule
from tilewright.schedule.steps import Annotate, Reorder, Split
from tilewright.targets.profiles import load_target
from tilewright.tensor import Dag, Workload, te


def transposition(rows, columns, dtype="float32"):
    x = te.placeholder((columns, rows), dtype)
    return Workload.of(Dag((x,), (te.compute((rows, columns), lambda i, j: x[j, i] * 3),)))


def tiled(unrolled, height, vectorized, width):
    steps = Split("map1", unrolled, (height,)), Split("map1", vectorized, (width,))
    steps += (Reorder("map1", ("i.0", "j.0", f"{unrolled}.1", f"{vectorized}.1")),)
    steps += Annotate("map1", f"{unrolled}.1", "unroll"), Annotate("map1", f"{vectorized}.1", "vectorize")
    return Schedule(steps=steps)


@pytest.mark.parametrize("axes", ["ij", "ji"])
@pytest.mark.parametrize(("height", "width", "dtype"), [(4, 28, "float32"), (6, 8, "int32")])
def test_whole_and_partial_tiles_are_transposed(axes, height, width, dtype):
    workload, x = transposition(33, 35, dtype), np.arange(35 * 33, dtype=dtype).reshape(35, 33)
    for target in vector_widths():
        (y,) = run_kernel(workload, tiled(axes[0], height, axes[1], width), [x], target, call_fenced)
        np.testing.assert_array_equal(y, 3 * x.T)


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4"])
def test_a_first_schedule_moves_no_element_on_its_own(name):
    workload, target = transposition(64, 96), load_target(name)
    code = listing(workload, Space(workload, target, 1).first().schedule, target).assembly
    assert "vmulps" in code
    assert not any(word in code for word in ("vmovss", "vinsertps", "vextractps"))
