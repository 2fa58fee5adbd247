"""Narrow layers that read the same tensor share one product."""

import numpy as np
import pytest
from onnx import helper

from tests.engine.graph.test_channels import noise
from tests.engine.importers.onnx.models import Case, build
from tilewright.graph import evaluate_values
from tilewright.graph.siblings import with_siblings_joined
from tilewright.planning.adapting import adapted, model_identity
from tilewright.targets.profiles import load_target
from tilewright.tensor.contraction import products


def heads(*layers):
    """Each is a count of filters, their size and their stride. Every other one has a bias."""
    nodes, constants = [], {}
    for n, (count, taps, stride) in enumerate(layers):
        constants |= {f"w{n}": noise(count, 6, taps, taps) + n, f"b{n}": noise(count)}
        reads = ["x", f"w{n}", f"b{n}"][: 3 - n % 2]
        nodes.append(helper.make_node("Conv", reads, [f"y{n}"], strides=[stride] * 2))
    inputs = {"x": noise(1, 6, 18, 17)}
    return Case(build(nodes, inputs, [node.output[0] for node in nodes], constants, 19), inputs)


def widths(graph):
    return [product.stage.shape[1] for node in graph.nodes for product in products(node.dag)]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([(1, 1, 1), (4, 1, 1), (1, 1, 1), (10, 1, 1)], [16]),
        ([(2, 1, 1), (3, 1, 2), (40, 1, 1), (4, 1, 1), (1, 1, 2)], [6, 4, 40]),
        ([(8, 1, 1), (5, 1, 1)], [8, 5]),
        ([(1, 3, 1), (2, 3, 1)], [1, 2]),
    ],
    ids=["heads", "by stride", "no vector saved", "windows"],
)
def test_layers_are_joined_where_that_saves_vectors_and_every_value_stays(layers, expected):
    case = heads(*layers)
    joined = with_siblings_joined(graph := case.graph(), 8)
    assert widths(joined) == expected
    before, after = (evaluate_values(x, case.inputs) for x in (graph, joined))
    for name in graph.outputs:
        np.testing.assert_allclose(after[name], before[name], 0, 1e-5 * np.abs(before[name]).max(), err_msg=name)


def test_an_infinite_weight_of_one_product_stays_out_of_its_sibling():
    nodes = [helper.make_node("MatMul", ["x", w], [y]) for w, y in ("va", "wb")]
    inputs, constants = {"x": noise(70, 5)}, {"v": np.full((5, 2), np.inf, np.float32), "w": noise(5, 3)}
    joined = with_siblings_joined(Case(build(nodes, inputs, ["a", "b"], constants, 19), inputs).graph(), 8)
    assert widths(joined) == [5]
    np.testing.assert_allclose(evaluate_values(joined, inputs)["b"], inputs["x"] @ constants["w"], 0, 1e-5)


@pytest.mark.parametrize(("target", "expected"), [("x86-64-v3", [3]), ("cortex-m4", [1, 2]), ("cuda", [1, 2])])
def test_only_cpus_join_layers_and_the_model_stays_the_same_one(target, expected):
    graph = heads((1, 1, 1), (2, 1, 1)).graph()
    assert widths(own := adapted(graph, load_target(target))) == expected
    assert model_identity(own) == model_identity(graph)
