"""Which nodes share a kernel, and how tensors lie between kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tilewright
from tests.engine.importers.onnx.models import Case, build
from tilewright.memory.planning import lay_out
from tilewright.memory.program import LoweredModel
from tilewright.planning.partition import partition
from tilewright.targets.host import host_target
from tilewright.tensor.dag import fastest_dimension


def case_of(lines, inputs, constants=None, outputs=None):
    """Each line is `(output, operator, inputs, attributes)`. Inputs are shapes; constants are shapes or arrays."""
    nodes = [helper.make_node(op, reads.split(), [name], name, **more) for name, op, reads, more in lines]
    given, stored = (
        {name: np.ones(x, np.float32) if isinstance(x, tuple) else x for name, x in shapes.items()}
        for shapes in (inputs, constants or {})
    )
    return Case(build(nodes, given, outputs or [lines[-1][0]], stored), given)


def kernels(lines, inputs, constants=None, outputs=None, layout="channels-last"):
    return partition(case_of(lines, inputs, constants, outputs).graph(), layout)


def groups(graph):
    return [" ".join(kernel.nodes) for kernel in graph.kernels]


SAME = {"pads": [1] * 4}
RESIDUAL = [
    ("a", "Conv", "x w", SAME),
    ("b", "Relu", "a", {}),
    ("c", "Conv", "b w", SAME),
    ("d", "Add", "c x", {}),
    ("e", "Relu", "d", {}),
]
MAP, WEIGHTS = {"x": (1, 64, 14, 14)}, {"w": (64, 64, 3, 3)}


def test_element_wise_work_joins_the_product_that_feeds_it():
    assert groups(kernels(RESIDUAL, MAP, WEIGHTS)) == ["a b", "c d e"]


def test_an_output_of_the_model_ends_its_kernel():
    assert groups(kernels(RESIDUAL, MAP, WEIGHTS, outputs=["c", "e"])) == ["a b", "c", "d e"]


@pytest.mark.parametrize(("side", "expected"), [(28, ["a b c"]), (4, ["a", "b", "c"])])
def test_a_depthwise_convolution_is_chained_with_its_neighbours_unless_the_maps_are_small(side, expected):
    lines = [("a", "Conv", "x u", {}), ("b", "Conv", "a v", {**SAME, "group": 192}), ("c", "Conv", "b w", {})]
    weights = {"u": (192, 96, 1, 1), "v": (192, 1, 3, 3), "w": (160, 192, 1, 1)}
    assert groups(kernels(lines, {"x": (1, 96, side, side)}, weights)) == expected


@pytest.mark.parametrize(("tokens", "width", "count"), [(128, 32, 1), (128, 64, 1), (128, 256, 2)])
def test_attention_is_one_kernel_where_its_scores_would_cost_more_than_its_products(tokens, width, count):
    lines = [
        ("t", "Transpose", "k", {"perm": [0, 2, 1]}),
        ("s", "MatMul", "q t", {}),
        ("p", "Softmax", "s", {}),
        ("y", "MatMul", "p v", {}),
    ]
    assert len(kernels(lines, dict.fromkeys("qkv", (4, tokens, width))).kernels) == count


def test_a_reshape_is_a_view_and_a_transpose_is_not():
    lines = [("a", "Relu", "x", {}), ("b", "Reshape", "a s", {}), ("c", "Transpose", "a", {})]
    graph = kernels(lines, {"x": (4, 4)}, {"s": np.array([2, 8])}, outputs=["b", "c"])
    assert (groups(graph), graph.views) == (["a", "c"], {"b": "a"})


@pytest.mark.parametrize(("policy", "name"), [("channels-last", "NHWC"), ("blocked", "NCHW16c")])
def test_only_tensors_inside_the_model_change_their_layout(policy, name):
    first, second = (kernel.workload.dag for kernel in kernels(RESIDUAL, MAP, WEIGHTS, layout=policy).kernels)
    edges = first.inputs[0], first.outputs[0], second.inputs[0], second.outputs[0]
    assert [str(tensor.storage) for tensor in edges] == ["NCHW", name, name, "NCHW"]


def test_keys_are_stored_as_their_product_makes_them_and_attention_does_not_inherit_that():
    lines = [
        ("a", "MatMul", "x w", {}),
        ("b", "Reshape", "a heads", {}),
        ("c", "Transpose", "b", {"perm": [0, 2, 3, 1]}),
    ]
    lines += [("k", "Relu", "c", {}), ("s", "MatMul", "q k", {}), ("p", "Softmax", "s", {}), ("o", "MatMul", "p q", {})]
    constants = {"w": (32, 32), "heads": np.array([1, 80, 2, 16]), "u": (16, 512)}
    graph = kernels([*lines, ("y", "MatMul", "o u", {})], {"x": (1, 80, 32), "q": (1, 2, 80, 16)}, constants)
    orders = {kernel.nodes[-1]: kernel.workload.dag.outputs[0].storage.order for kernel in graph.kernels}
    assert orders == {"k": (0, 1, 3, 2), "o": (0, 1, 2, 3), "y": (0, 1, 2, 3)}


def test_a_convolution_that_is_transposed_into_tokens_leaves_them_row_major():
    lines = [("a", "Conv", "x w", {}), ("b", "Conv", "a w", {}), ("c", "Transpose", "b", {"perm": [0, 2, 1]})]
    lines += [("d", "Relu", "c", {}), ("y", "MatMul", "d u", {})]
    graph = kernels(lines, {"x": (1, 16, 20)}, {"w": (16, 16, 3), "u": (16, 8)})
    assert [kernel.workload.dag.outputs[0].storage.order for kernel in graph.kernels[:2]] == [(0, 2, 1), (0, 1, 2)]


def test_channels_stay_side_by_side_when_an_image_is_transposed_into_tokens():
    lines = [("a", "Conv", "x w", SAME), ("b", "Conv", "a w", SAME), ("c", "Transpose", "b", {"perm": [0, 2, 3, 1]})]
    lines += [("d", "MatMul", "c m", {})]
    last = kernels(lines, MAP, {**WEIGHTS, "m": (64, 64)}).kernels[-1].workload.dag
    assert last.inputs[0].shape[fastest_dimension(last.inputs[0])] == 64


def test_channels_stay_side_by_side_when_tokens_are_made_an_image():
    lines = [("a", "Transpose", "x", {"perm": [0, 2, 1]}), ("b", "Reshape", "a s", {})]
    lines += [("c", "Resize", "b r scales", {"mode": "linear"}), ("d", "Conv", "c w", SAME)]
    constants = {**WEIGHTS, "s": np.array([1, 64, 7, 7]), "r": (0,), "scales": np.float32([1, 1, 2, 2])}
    last = kernels(lines, {"x": (1, 49, 64)}, constants).kernels[-1].workload.dag
    assert (last.inputs[0].shape, str(last.inputs[0].storage)) == ((1, 64, 14, 14), "NHWC")


def test_channels_stay_side_by_side_through_a_normalisation_of_groups():
    lines = [("a", "Conv", "x w", SAME), ("b", "Reshape", "a s", {}), ("c", "InstanceNormalization", "b g g", {})]
    lines += [("d", "Reshape", "c t", {}), ("e", "Relu", "d", {}), ("f", "Conv", "e w", SAME)]
    constants = {**WEIGHTS, "s": np.array([1, 8, -1]), "g": (8,), "t": np.array(MAP["x"])}
    assert str(kernels(lines, MAP, constants).kernels[-1].workload.dag.inputs[0].storage) == "NHWC"


@pytest.mark.parametrize("side", [14, 128])
def test_channels_stay_side_by_side_after_a_transposed_convolution(side):
    lines = [("a", "Conv", "x w", SAME), ("b", "ConvTranspose", "a u", {"strides": [2, 2]}), ("c", "Relu", "b", {})]
    graph = kernels([*lines, ("d", "Conv", "c w", SAME)], {"x": (1, 64, side, side)}, {**WEIGHTS, "u": (64, 64, 2, 2)})
    assert str(graph.kernels[-1].workload.dag.inputs[0].storage) == "NHWC"


def test_each_branch_of_a_quantised_sum_is_quantised_where_it_is_made():
    lines = [
        ("a", "Conv", "x w", SAME),
        ("b", "QuantizeLinear", "a step", {}),
        ("c", "Conv", "x w", {**SAME, "dilations": [1, 1]}),
        ("d", "DequantizeLinear", "b step", {}),
        ("e", "Add", "c d", {}),
    ]
    assert groups(kernels(lines, MAP, {**WEIGHTS, "step": ()})) == ["a b", "c d e"]


def test_a_large_map_that_overlapping_windows_read_is_the_one_that_is_stored():
    depthwise = {**SAME, "group": 32}
    lines = [("a", "Conv", "x w", {}), ("b", "Conv", "a v", depthwise), ("c", "Conv", "b w", {})]
    lines += [("d", "Conv", "c v", depthwise), ("e", "MaxPool", "d", {"kernel_shape": [2, 2], "strides": [2, 2]})]
    assert groups(kernels(lines, {"x": (1, 32, 128, 128)}, {"v": (32, 1, 3, 3), "w": (32, 32, 1, 1)})) == [
        "a b c",
        "d e",
    ]


def calls(graph):
    """The steps that are left once views have been made."""
    program = lay_out([LoweredModel("model", graph, {})], host_target(), 1).programs[0]
    return [" ".join(step.nodes) for step in program.steps]


HALVES = {"zero": np.array([0]), "half": np.array([16]), "end": np.array([32]), "one": np.array([1])}
SPLIT_AND_JOINED = [
    ("a", "Conv", "x u", {}),
    ("low", "Slice", "a zero half one", {}),
    ("high", "Slice", "a half end one", {}),
    ("b", "Conv", "high v", SAME),
    ("c", "Add", "b high", {}),
    ("d", "Concat", "low high c", {"axis": 1}),
    ("e", "Conv", "d w", {}),
]
SPLIT_WEIGHTS = {"u": (32, 8, 1, 1), "v": (16, 16, 3, 3), "w": (8, 48, 1, 1), **HALVES}


@pytest.mark.parametrize("batch", [1, 3])
def test_channels_are_split_and_joined_with_no_copy(batch):
    graph = kernels(SPLIT_AND_JOINED, {"x": (batch, 8, 12, 12)}, SPLIT_WEIGHTS)
    assert calls(graph) == ["a", "high b c", "e"]
    assert len({kernel.name for kernel in graph.kernels}) == len(graph.kernels)


def test_a_join_that_is_a_view_is_not_compiled_and_takes_no_time(tmp_path):
    lines = [("a", "Sin", "x", {}), ("b", "Cos", "x", {}), ("c", "Add", "a b", {}), ("d", "Concat", "a b", {"axis": 0})]
    onnx.save(case_of(lines, {"x": (4, 64)}, outputs=["c", "d"]).model, tmp_path / "joined.onnx")
    with tilewright.load(tmp_path / "joined.onnx", threads=1) as model:
        model.export(tmp_path / "out")
        rows = model._open().figures(model._open().plan()).workloads.values()
        assert model.check().agrees
    assert [(row.label, row.finding) for row in rows if not row.share] == [("Concat", "a view, for which no code runs")]
    assert "- 3 of 3 kernels checked" in (tmp_path / "out/report.md").read_text()


def test_a_join_with_a_part_that_the_caller_owns_keeps_its_layout():
    graph = kernels(SPLIT_AND_JOINED, {"x": (1, 8, 12, 12)}, SPLIT_WEIGHTS, outputs=["c", "e"])
    assert calls(graph) == ["a", "high b c", "high low d", "e"]
    assert str(graph.kernels[-1].workload.dag.inputs[0].storage) == "NHWC"


def test_a_join_that_is_only_taken_apart_is_read_through():
    lines = [("a", "Conv", "x u", {}), ("b", "Conv", "y u", {}), ("c", "Concat", "a b", {"axis": 3})]
    lines += [("low", "Slice", "c zero half one", {}), ("high", "Slice", "c half end one", {})]
    lines += [("p", "Softmax", "low", {"axis": 1}), ("q", "Sigmoid", "high", {})]
    graph = kernels(lines, dict.fromkeys("xy", (1, 8, 4, 4)), SPLIT_WEIGHTS, outputs=["p", "q"])
    assert sorted(calls(graph)) == ["a", "b", "c high q", "c low p"]
