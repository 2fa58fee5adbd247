"""Sizes that depend on data, against ONNX Runtime, and their bounds."""

from functools import partial

import pytest

from tests.engine.importers.onnx.found_cases import CASES
from tilewright.graph.evaluate import evaluate_graph


@pytest.mark.parametrize("name", CASES)
def test_the_graph_is_right_over_its_range(name):
    CASES[name].check(partial(evaluate_graph, CASES[name].graph()))
