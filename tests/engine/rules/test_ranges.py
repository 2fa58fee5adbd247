"""Schedules are drawn for the typical sizes. At the greatest, they must not repeat their work."""

import math
import random

import numpy as np
import pytest

from tilewright.graph import GraphBuilder
from tilewright.graph.operators.movement import reshape, transpose
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.schedule.nests import nests
from tilewright.targets import load_target
from tilewright.tensor import DType, points, te


def centred_scores(builder):
    """Typically, a row is shorter than one tile."""
    n = builder.size("n", 1, 400, 20)
    x = builder.read(builder.input("x", (n, 8), DType.FLOAT32))
    r, s = te.axis(8), te.axis(n)
    scores = te.compute((n, n), lambda i, j: te.sum(x[i, r] * x[j, r], r))
    top = te.compute((n,), lambda i: te.max(scores[i, s], s))
    return te.compute((n, n), lambda i, j: te.exp(scores[i, j] - top[i]))


def merged_rows(builder):
    """A product over `n * batch` rows, which its reader takes with `batch` outermost."""
    batch, n = builder.size("batch", 1, 16, 1), builder.size("n", 1, 512, 128)
    x = builder.read(builder.input("x", (n * batch, 256), DType.FLOAT32))
    w, r = builder.read(builder.constant("w", np.ones((256, 64), "f4"))), te.axis(256)
    product = te.compute((n * batch, 64), lambda i, j: te.sum(x[i, r] * w[r, j], r))
    rows = transpose(reshape(product, (n, batch, 64)), (1, 0, 2))
    return te.compute(rows.shape, lambda *i: te.exp(rows[i]))


@pytest.mark.parametrize("compute", [centred_scores, merged_rows])
def test_no_candidate_repeats_much_work_at_the_greatest_sizes(compute):
    builder = GraphBuilder("model")
    with builder.operator("node"):
        (y,) = builder.add("node", "Node", {"y": compute(builder)})
    workload = partition(builder.finish({"y": y})).kernels[-1].workload
    space, rng = Space(workload, load_target("x86-64-v3"), 2), random.Random(0)
    for candidate in (*space.starts(), *(space.sample(rng) for _ in range(10))):
        stages = nests(candidate.schedule.state(workload)).stages.values()
        made = [(x.stage.tensor, x.runs * math.prod(span.extent for span in x.spans)) for x in stages]
        done = sum(points(tensor) * count / tensor.size for tensor, count in made)
        assert done <= 4 * sum(points(tensor) for tensor, _ in made), candidate.choices
