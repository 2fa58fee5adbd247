"""Equal computations are one workload, in every process."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from tests.engine.schedule.random_programs import random_inputs, random_workload
from tests.processes import ROOT
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.evaluate import evaluate
from tilewright.tensor.workload import Workload


def product(name="a", rows=5, dtype="float32", constant=True, scale=2, reduction=te.sum, transposed=False):
    a, b = te.placeholder((rows, 4), dtype, name), te.placeholder((4, 4), dtype, name * 2, constant=constant)
    r = te.axis(4, name)
    out = te.compute((rows, 4), lambda i, j: reduction(a[i, r] * b[(j, r) if transposed else (r, j)] * scale, r), name)
    return Workload.of(Dag((a, b), (out,)))


def test_names_are_no_part_of_the_identity():
    assert (product("x"), product("x").hash) == (product("y"), product("y").hash)


@pytest.mark.parametrize(
    "change",
    [{"rows": 6}, {"dtype": "float64"}, {"constant": False}, {"scale": 3}, {"reduction": te.max}, {"transposed": True}],
)
def test_any_other_change_makes_another_workload(change):
    assert product(**change).hash != product().hash


def test_the_hash_is_the_same_in_every_process():
    program = (
        "import random; from tests.engine.schedule.random_programs import random_workload;"
        "print(*(random_workload(random.Random(seed)).hash for seed in range(30)))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
    assert printed.split() == [random_workload(random.Random(seed)).hash for seed in range(30)]


def test_a_workload_read_from_its_text_writes_the_same_text_and_computes_the_same():
    for seed in range(60):
        workload = random_workload(random.Random(seed))
        copy, inputs = Workload.of(Workload(workload.text).dag), random_inputs(workload, seed)
        assert copy == workload
        for found, expected in zip(evaluate(copy.dag, inputs), evaluate(workload.dag, inputs), strict=True):
            np.testing.assert_array_equal(found, expected)
