"""What the builder makes of tensor expressions."""

import operator

import numpy as np
import pytest

from tilewright.errors import IndexOutOfRange
from tilewright.graph.builder import GraphBuilder
from tilewright.graph.evaluate import evaluate_graph
from tilewright.graph.operators.elementwise import elementwise
from tilewright.graph.operators.gather import gather
from tilewright.graph.operators.movement import split
from tilewright.tensor.dtype import DType

X = np.array([1, -2, 3], "float32")


def started():
    builder = GraphBuilder("model")
    return builder, builder.read(builder.input("x", (3,), DType.FLOAT32))


def test_constants_fold_and_scalars_join_the_expression():
    builder, x = started()
    (scale,) = builder.add("negate", "Neg", {"scale": elementwise(operator.neg, builder.table(np.array(2, "float32")))})
    (y,) = builder.add("scale", "Mul", {"y": elementwise(operator.mul, x, builder.read(scale))})
    graph = builder.finish({"y": y})
    assert ([node.inputs for node in graph.nodes], set(graph.values)) == ([("x",)], {"x", "y"})
    np.testing.assert_array_equal(evaluate_graph(graph, [X])[0], -2 * X)


def test_an_index_into_a_constant_of_one_element_is_still_checked():
    builder = GraphBuilder("model")
    index = builder.read(builder.input("i", (), DType.INT64))
    (y,) = builder.add("pick", "Gather", {"y": gather(builder.table(X[:1]), index, 0)})
    with pytest.raises(IndexOutOfRange):
        evaluate_graph(builder.finish({"y": y}), [np.array(1)])


def test_independent_outputs_get_a_node_each_and_unused_ones_go():
    builder, x = started()
    parts = builder.add("split", "Split", dict(zip("abc", split(x, 0, [1, 1, 1]), strict=True)))
    graph = builder.finish({"a": parts[0], "c": parts[2]})
    assert [node.outputs for node in graph.nodes] == [("a",), ("c",)]
    assert len({node.name for node in graph.nodes}) == 2


def test_state_lives_from_call_to_call():
    builder, x = started()
    total = builder.state("total", np.ones(3, "float32"))
    (updated,) = builder.add("add", "Add", {"sum": elementwise(operator.add, builder.read(total), x)})
    builder.update(total, updated, np.ones(3, "float32"))
    graph, states = builder.finish({"before": total}), {}
    np.testing.assert_array_equal(
        [evaluate_graph(graph, [X], states)[0] for _ in range(3)], [X * k + 1 for k in range(3)]
    )
