"""Removing channels that are constant or unread.

python -m tests.engine.graph.test_channels FIRST_SEED COUNT    # the long form, on random quantised networks
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from tests.engine.graph.quantized import FORMS, quantized
from tests.engine.importers.onnx.models import Case, build, in_onnxruntime
from tests.engine.random_pruned import random_pruned_case
from tilewright.graph import evaluate_graph, evaluate_values
from tilewright.graph.channels import without_idle_channels
from tilewright.graph.integers import with_integers_alone
from tilewright.importers.load import load_graph
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import read_onnx
from tilewright.planning.adapting import adapted, model_identity
from tilewright.targets.profiles import load_target


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def two_layers(dead=range(24), unread=(), taps=1, between="Relu", outputs=("y",), count=32, **attributes):
    first, second = noise(count, 4, 1, 1), noise(6, count, taps, taps)
    first[list(dead)], second[:, list(unread)] = 0, 0
    nodes = [
        helper.make_node("Conv", ["x", "v", "a"], ["sums"]),
        helper.make_node(between, ["sums"], ["hidden"], **attributes),
        helper.make_node("Conv", ["hidden", "w", "b"], ["y"], pads=[taps // 2] * 4),
    ]
    inputs, constants = {"x": noise(2, 4, 5, 5)}, {"v": first, "a": noise(count), "w": second, "b": noise(6)}
    return Case(build(nodes, inputs, outputs, constants, 19), inputs)


def widths(graph):
    """Of the tensors that have lost channels."""
    return {len(kept.indices) for value in graph.narrowed for kept in value.kept}


def in_integers(case, path, form):
    return Case(quantized(case.model, [case.inputs], path, form), case.inputs).graph()


def assert_unchanged(whole, narrow, inputs):
    """In every channel that stays. Floats that a node sums are rounded in another order."""
    before, after = (evaluate_values(graph, inputs) for graph in (whole, narrow))
    for name in (name for node in narrow.nodes for name in node.outputs):
        expected = narrow.values[name].kept_of(before[name])
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(after[name], expected, 0, 1e-5 * np.abs(expected).max(), err_msg=name)
        else:
            np.testing.assert_array_equal(after[name], expected, name)


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("hole", [1, np.nan, np.inf, -np.inf])
def test_one_float_channel_stands_for_all_whose_filters_are_zeros(taps, hole):
    case = two_layers(taps=taps)
    case.inputs["x"][0, 1, 2, 2] = hole
    narrow = without_idle_channels(case.graph(), 1)
    assert widths(narrow) == {9}
    case.check(evaluate_graph(narrow, [case.inputs["x"]]))


def test_an_unread_float_channel_stays_since_its_infinity_makes_a_nan():
    graph = two_layers(dead=(), unread=range(24)).graph()
    assert without_idle_channels(graph, 1) is graph


@pytest.mark.parametrize(
    "options", [{"between": "Softmax", "axis": 1}, {"between": "ThresholdedRelu"}, {"outputs": ("y", "hidden")}]
)
def test_channels_stay_if_they_mix_or_may_lose_a_nan_or_leave_the_model(options):
    graph = two_layers(**options).graph()
    assert without_idle_channels(graph, 1) is graph


@pytest.mark.parametrize("outputs", [("y",), ("y", "biased")])
@pytest.mark.parametrize("is_integer", [False, True])
def test_a_sum_that_is_an_output_reads_fewer_channels(is_integer, outputs):
    arrays = {"x": noise(3, 4), "v": noise(4, 32), "a": noise(32), "w": noise(32, 6), "b": noise(6)}
    arrays = {name: (9 * x).astype(np.int32) for name, x in arrays.items()} if is_integer else arrays
    arrays["v"][:, :24], inputs = 0, {"x": arrays.pop("x")}
    steps = [
        ("MatMul", "x v", "sums"),
        ("Add", "sums a", "hidden"),
        ("MatMul", "hidden w", "y"),
        ("Add", "y b", "biased"),
    ]
    nodes = [helper.make_node(op_type, given.split(), [made]) for op_type, given, made in steps]
    case = Case(build(nodes, inputs, outputs, arrays, 19), inputs)
    narrow = without_idle_channels(case.graph(), 1)
    assert widths(narrow) == {8 if is_integer else 9}
    case.check(evaluate_graph(narrow, [inputs["x"]]))


def test_sizes_may_vary():
    case, shape = two_layers(), (range(1, 5), 4, range(1, 10), 5)
    for dimension, name in ((0, "n"), (2, "h")):
        case.model.graph.input[0].type.tensor_type.shape.dim[dimension].dim_param = name
    narrow, x = without_idle_channels(read_onnx(ModelFile(case.model), {"x": shape}), 1), noise(3, 4, 9, 5)
    assert widths(narrow) == {9}
    np.testing.assert_allclose(evaluate_graph(narrow, [x])[0], in_onnxruntime(case.model, {"x": x})[0], atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("arithmetic", [lambda graph: graph, with_integers_alone])
def test_constant_channels_of_each_quantised_form_become_a_bias(form, arithmetic, tmp_path):
    case = two_layers()
    whole = arithmetic(in_integers(case, tmp_path / "model.onnx", form))
    narrow = without_idle_channels(whole, 4)
    assert widths(narrow) <= {8, 12} and narrow.narrowed
    assert_unchanged(whole, narrow, case.inputs)


def test_unread_integers_are_not_computed(tmp_path):
    case = two_layers(dead=(), unread=range(3, 25), taps=3)
    whole = in_integers(case, tmp_path / "model.onnx", "int8")
    narrow = without_idle_channels(whole, 1)
    assert widths(narrow) == {10}
    assert_unchanged(whole, narrow, case.inputs)


def test_a_constant_integer_channel_stays_where_its_padding_differs_from_it(tmp_path):
    case = two_layers(taps=3)
    whole = in_integers(case, tmp_path / "model.onnx", "int8")
    hidden = evaluate_values(whole, case.inputs)["hidden_QuantizeLinear_Output"]
    narrow = without_idle_channels(whole, 1)
    assert widths(narrow) == {8 + (hidden[0, :24, 0, 0] != -128).sum()}
    assert_unchanged(whole, narrow, case.inputs)


@pytest.mark.parametrize(
    ("target", "dead", "expected"),
    [("cortex-m4", 55, {12}), ("x86-64-v3", 55, {16}), ("cuda", 55, {32}), ("cortex-m4", 3, set())],
)
def test_the_channels_that_stay_fill_the_targets_vectors(target, dead, expected):
    graph = two_layers(range(dead), count=64).graph()
    narrow = adapted(graph, load_target(target))
    assert widths(narrow) == expected
    assert model_identity(narrow) == model_identity(graph)


def test_visual_wake_words_loses_two_fifths_of_its_arithmetic_and_no_bit(shared):
    whole = load_graph(shared / "models" / "mlperf_vww_int8.tflite")
    narrow, known = adapted(whole, load_target("cortex-m4")), np.load(shared / "models" / "mlperf_vww_int8.tflm.npz")
    assert sum(node.dag.flops for node in narrow.nodes) < 0.6 * sum(node.dag.flops for node in whole.nodes)
    assert_unchanged(whole, narrow, {whole.inputs[0]: known["inputs"][0].reshape(1, 96, 96, 3)})
    assert evaluate_graph(narrow, [known["inputs"][1]])[0].tobytes() == known["outputs"][1].tobytes()


def narrowed_at_random(seed, folder):
    """How many of a network's two graphs lose channels."""
    case, count = random_pruned_case(seed), 0
    plain = in_integers(case, folder / "model.onnx", list(FORMS)[seed % len(FORMS)])
    for whole in (plain, with_integers_alone(plain)):
        if (narrow := without_idle_channels(whole, 1 + seed % 3)) is not whole:
            assert_unchanged(whole, narrow, case.inputs)
            count += 1
    return count


def test_random_quantised_networks_keep_every_integer(tmp_path):
    assert sum(narrowed_at_random(seed, tmp_path) for seed in range(8)) >= 4


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        narrowed = sum(narrowed_at_random(seed, Path(folder)) for seed in range(first, first + count))
    print(f"{2 * count} graphs, of which {narrowed} lost channels, and all agree")
