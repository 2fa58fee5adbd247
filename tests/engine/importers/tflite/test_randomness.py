"""TFLite's random operators, against their distributions."""

import numpy as np
import pytest

from tests.engine.importers.tflite.files import Net, Op, Slot, constant, describe, pack
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.load import load_graph

COUNT = 20_000
DRAWING = {
    "RANDOM_UNIFORM": ([constant([COUNT])], Slot((COUNT,)), 1 / 2, 1 / 12),
    "RANDOM_STANDARD_NORMAL": ([constant([COUNT])], Slot((COUNT,)), 0, 1),
    "MULTINOMIAL": ([constant(np.log([[1, 3]]), "float32"), constant(COUNT)], Slot((1, COUNT), "int64"), 3 / 4, 3 / 16),
}
"""Each one's inputs and output, and the mean and the variance of what it draws."""


@pytest.mark.parametrize("name", DRAWING)
def test_draws_have_their_distribution_and_follow_the_files_seeds(name, tmp_path):
    inputs, output, mean, variance = DRAWING[name]

    def drawn(seed):
        path = tmp_path / "random.tflite"
        path.write_bytes(pack(describe(Net([Op(name, inputs, [output], ("Random", {"seed": 1, "seed2": seed}))]))))
        return evaluate_graph(load_graph(path), [])[0]

    first = drawn(2)
    assert (first.shape, first.dtype) == (output.shape, output.dtype)
    assert (first.mean(), first.var()) == (pytest.approx(mean, abs=0.03), pytest.approx(variance, rel=0.05))
    assert np.array_equal(first, drawn(2)) and not np.array_equal(first, drawn(3))
