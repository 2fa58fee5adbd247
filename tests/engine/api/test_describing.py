"""A file's nodes, tensors and weights, as the file has them."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from onnx import TensorProto, helper, numpy_helper

import tilewright
from tests.engine.importers.onnx.models import build, parsed
from tests.engine.importers.tflite.files import Net, Op, Slot, constant, describe, pack
from tilewright.api.cuts import cut_before
from tilewright.api.describing import describe_file
from tilewright.api.fates import Fates
from tilewright.api.options import Source
from tilewright.api.sources import read_graph
from tilewright.importers import description
from tilewright.importers.onnx import description as onnx_description
from tilewright.importers.refusals import UnsupportedNodes
from tilewright.importers.shapes import MissingShapes
from tilewright.planning.partition import partition

RANDOM = np.random.default_rng(0)


@pytest.fixture
def save(tmp_path):
    def saved(model, **options):
        if isinstance(model, Net):
            (path := tmp_path / "Modèle 1.tflite").write_bytes(pack(describe(model)))
        else:
            onnx.save(model, path := tmp_path / "Modèle 1.onnx", **options)
        return path

    return saved


@pytest.fixture
def small_chunks(monkeypatch):
    """So that small weights come in several pieces, as huge ones do."""
    for module in (description, onnx_description):
        monkeypatch.setattr(module, "CHUNK", 64)


def holding(array):
    return build([helper.make_node("Identity", ["w"], ["y"])], {}, ["y"], {"w": array})


def refusal_of(path):
    with pytest.raises(UnsupportedNodes) as caught:
        read_graph(Source(path))
    return caught.value


def test_an_onnx_node_has_its_attributes_tensors_and_neighbours(save):
    nodes = [
        helper.make_node("Relu", ["x"], ["a"], "first"),
        helper.make_node("Conv", ["a", "w", ""], ["b"], "conv", strides=[2, 1], auto_pad="VALID"),
        helper.make_node("LeakyRelu", ["b"], ["y"], alpha=0.1),
    ]
    model = build(nodes, {"x": np.zeros((1, 2, 8, 8), np.float32)}, ["y"], {"w": np.ones((4, 2, 3, 3), np.float32)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.producer_name, model.producer_version = "maker", "1.2"
    helper.set_model_props(model, {"licence": "none"})
    path = save(model)
    whole, conv = tilewright.describe(path), tilewright.describe(path, node="conv")
    assert (whole["properties"]["producer"], whole["metadata"]) == ("maker 1.2", {"licence": "none"})
    assert whole["opsets"] == {"ai.onnx": 22, "com.microsoft": 1}
    assert [(x["name"], x["shape"]) for x in whole["inputs"]] == [("x", ["batch", 2, 8, 8])]
    assert conv["attributes"] == {"strides": [2, 1], "auto_pad": "VALID"}
    (x, w, bias), (y,) = conv["inputs"], conv["outputs"]
    assert (x["role"], x["producer"], x["weight"], w["role"], w["weight"]["count"], bias) == (
        "X",
        "first",
        None,
        "W",
        72,
        None,
    )
    assert (y["dtype"], y["shape"], y["consumers"]) == ("float32", ["batch", 4, 3, 6], ["y"])
    assert tilewright.describe(path, node="y")["attributes"] == {"alpha": 0.1}
    with pytest.raises(tilewright.UserError, match="no node 'cnov'; similar names are 'conv'"):
        tilewright.describe(path, node="cnov")


def test_a_tflite_node_has_its_options_in_words_and_its_scales(save):
    data, scales = RANDOM.integers(-127, 128, (3, 1, 1, 4)), [0.5, 0.25, 2.0]
    x, y, z = Slot((1, 2, 2, 4), "int8", 0.5, -3), Slot((1, 2, 2, 3), "int8", 0.25, 1), Slot((1,), "string")
    options = ("Conv2D", {"padding": 1, "strideW": 2, "strideH": 1, "fusedActivationFunction": 3})
    custom = Op("Speak", [y], [z], bytes(flexbuffers.Dumps({"voice": "alto", "rates": [1, 2]})))
    path = save(Net([Op("CONV_2D", [x, constant(data, "int8", scale=scales), None], [y], options), custom]))
    conv = tilewright.describe(path, node="#0")
    assert (
        conv["attributes"].items() >= {"padding": "VALID", "stride_w": 2, "fused_activation_function": "RELU6"}.items()
    )
    given, weights, bias = conv["inputs"]
    assert (given["quantization"]["scales"], given["quantization"]["zero_points"], bias) == ([0.5], [-3], None)
    assert (weights["role"], weights["quantization"]["scales"], weights["quantization"]["axis"]) == (
        "weights",
        scales,
        0,
    )
    real = data * np.reshape(scales, (3, 1, 1, 1))
    assert weights["weight"]["real_range"] == [real.min(), real.max()]
    assert tilewright.describe(path, node="#1")["attributes"] == {"voice": "alto", "rates": [1, 2]}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_a_histogram_is_numpys_and_leaves_out_what_is_not_finite(save, small_chunks, dtype, external):
    array = RANDOM.normal(0, 3, 1001).astype(dtype)
    array[[0, 500, 900, 901, 7]] = np.nan, np.nan, np.inf, -np.inf, 0
    array[[1, 2]] = -16, 16
    path = save(holding(array), save_as_external_data=external, location="my weights.bin", size_threshold=0)
    tensor = tilewright.describe(path, tensor="w")
    found, finite = tensor["weight"], array.astype(np.float64)[np.isfinite(array.astype(np.float64))]
    assert tensor["storage"] == ("in my weights.bin" if external else "in the file")
    assert (found["count"], found["nans"], found["infinities"], found["zeros"]) == (1001, 2, 2, np.sum(finite == 0))
    counts, edges = np.histogram(finite, 64)
    assert (found["counts"], found["edges"]) == (counts.tolist(), edges.tolist())
    assert [found[key] for key in ("mean", "deviation")] == pytest.approx([finite.mean(), finite.std()])


@pytest.mark.parametrize(
    ("array", "ends", "bins"),
    [
        (np.full(3, np.nan, np.float32), [None, None], 0),
        (np.zeros((0, 4), np.float32), [None, None], 0),
        (np.array(["a", "b"], object), [None, None], 0),
        (np.float32(2.5), [2.5, 2.5], 1),
        (np.array([True, False]), [0, 1], 2),
        (np.array([-1.7e308, 1.7e308]), [-1.7e308, 1.7e308], 64),
        (np.array([-(2**63), 2**63 - 1]), [-(2**63), 2**63 - 1], 64),
        (np.array([2**64 - 2, 2**64 - 1], np.uint64), [2**64 - 2, 2**64 - 1], 2),
    ],
)
def test_odd_weights_have_their_true_ends(save, array, ends, bins):
    found = tilewright.describe(save(holding(array)), tensor="w")["weight"]
    assert ([found["minimum"], found["maximum"]], len(found["counts"])) == (ends, bins)
    assert sum(found["counts"]) == (array.size if bins else 0)


@pytest.mark.parametrize("external", [False, True])
def test_four_bit_weights_count_each_value_and_take_each_blocks_scale(save, small_chunks, external):
    stored, scales = RANDOM.integers(-8, 8, (7, 33)), RANDOM.uniform(0.1, 2, (7, 3)).astype(np.float32)
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "s"], ["w"], axis=1, block_size=16),
        helper.make_node("MatMul", ["x", "w"], ["y"], "product"),
    ]
    model = build(nodes, {"x": np.zeros((1, 7), np.float32)}, ["y"], {"q": stored.astype(ml_dtypes.int4), "s": scales})
    path = save(model, save_as_external_data=external, size_threshold=0)
    found, real = (
        tilewright.describe(path, node="product")["inputs"][1]["weight"],
        stored * scales.repeat(16, 1)[:, :33],
    )
    assert (found["name"], found["counts"]) == ("q", np.bincount(stored.ravel() + 8).tolist())
    assert found["real_range"] == pytest.approx([real.min(), real.max()])
    scaling = tilewright.describe(path, tensor="q")["quantization"]
    assert (scaling["axis"], scaling["block_size"], scaling["scale_tensor"]) == (1, 16, "s")


def test_packed_weights_of_matmulnbits_count_as_two_values_a_byte(save):
    node = helper.make_node("MatMulNBits", ["x", "b", "s"], ["y"], domain="com.microsoft", bits=4, block_size=16)
    constants = {"b": np.full((2, 1, 8), 0x93, np.uint8), "s": np.ones(2, np.float32)}
    found = tilewright.describe(save(build([node], {"x": np.zeros((1, 16), np.float32)}, ["y"], constants)), tensor="b")
    assert (found["weight"]["minimum"], found["weight"]["counts"]) == (3, [16, 0, 0, 0, 0, 0, 16])


def test_missing_external_data_costs_only_the_histogram(save):
    path = save(holding(np.ones(8, np.float32)), save_as_external_data=True, location="w.bin", size_threshold=0)
    path.with_name("w.bin").unlink()
    found = tilewright.describe(path, tensor="w")
    assert found["shape"] == [8] and "'w.bin' is missing" in found["weight"]["error"]


def test_a_constant_node_is_a_weight_and_every_attribute_is_json(save):
    value = numpy_helper.from_array(np.arange(4, dtype=np.float32))
    odd = {"text": b"\xff", "kind": helper.make_tensor_type_proto(TensorProto.INT8, [1]), "names": ["a", "b"]}
    nodes = [
        helper.make_node("Constant", [], ["c"], value=value),
        helper.make_node("Odd", ["c"], ["y"], domain="x", **odd),
    ]
    found = json.loads(json.dumps(tilewright.describe(save(build(nodes, {}, ["y"])), node="y")))
    assert found["attributes"] == {"text": "\ufffd", "kind": "int8", "names": ["a", "b"]}
    assert found["inputs"][0]["weight"]["first_values"] == [0, 1, 2, 3]


def test_each_node_has_its_fate_whatever_its_name(save):
    text = """(float[2, 3] x, bool c) => (float[6] y) <int64[1] flat = {6}, float[3] w = {1, 2, 3}> {
        twice = Add(w, w)
        same = Identity(x)
        sum = Add(same, twice)
        spare = Neg(sum)
        chosen = If(c) <then_branch = a () => (float[2, 3] t) { t = Exp(sum) },
                        else_branch = b () => (float[2, 3] t) { t = local.f(sum) }>
        view = Reshape(x, flat)
        other = Reshape(chosen, flat)
        y = Max(other, view)
    }"""
    model = parsed(text, functions='<domain: "local", opset_import: ["": 22]> f (a) => (b) { c = Sin(a) b = Cos(c) }')
    for node in model.graph.node:
        node.name = "same name"
    graph, described = read_graph(Source(path := save(model))), describe_file(path)
    fates = Fates(described, graph, partition(graph))
    made = [
        (node.op_type, fates.of(n).kind, {x.op_type for x in fates.of(n).nodes})
        for n, node in enumerate(described.nodes)
    ]
    assert made[:4] == [
        ("Add", "constant", set()),
        ("Identity", "absorbed", set()),
        ("Add", "computed", {"Add"}),
        ("Neg", "unused", set()),
    ]
    assert made[5:7] == [("Exp", "computed", {"Exp"}), ("f", "computed", {"Sin", "Cos"})]
    assert [fates.nearest(n) and fates.nearest(n).outputs for n in (0, 1, 3)] == [("sum",), ("sum",), None]


REFUSED = {
    "a custom operator": ("a = Relu(x) b = local.Odd(a) y = Add(b, a)", {"Odd"}, ("a",)),
    "two in a row": ("a = Relu(x) b = local.Odd(a) c = Neg(b) y = local.Odder(c)", {"Odd", "Odder"}, ("a",)),
    "strings": ("a = Relu(x) s = Cast<to = 8>(a) t = StringConcat(s, s) y = Cast<to = 1>(t)", {"StringConcat"}, ("a",)),
    "a type that no output has": ("a = Relu(x) n = Cast<to = 17>(a) y = local.Odd(n)", {"Odd"}, ("a",)),
    "a branch": (
        """a = Relu(x) m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m)
        y = If(c) <then_branch = p () => (float[2] t) { t = local.Odd(a) },
                   else_branch = q () => (float[2] u) { u = Neg(a) }>""",
        {"Odd"},
        ("c", "a"),
    ),
}


@pytest.mark.parametrize(("body", "marked", "outputs"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_knows_its_nodes_and_the_cut_before_them_is_read(save, body, marked, outputs):
    refusal = refusal_of(path := save(parsed(f"(float[2] x) => (float[2] y) {{ {body} }}")))
    nodes = describe_file(path).nodes
    assert {nodes[n].op_type for n in refusal.causes if isinstance(n, int)} >= marked
    assert not {nodes[n].op_type for n in refusal.causes if isinstance(n, int)} & {"Relu", "Neg", "Add"}
    assert read_graph(Source(path, cut_outputs=cut_before(Source(path), refusal))).outputs == outputs


def test_a_cut_is_found_while_shapes_are_missing(save):
    path = save(parsed("(float[n] x) => (float[n] y) { a = Relu(x) y = local.Odd(a) }"))
    refusal = refusal_of(path)
    assert list(refusal.causes) == [1] and cut_before(Source(path), refusal) == ("a",)
    with pytest.raises(MissingShapes):
        read_graph(Source(path, cut_outputs=("a",)))


def test_there_is_no_cut_before_a_first_node(save):
    path = save(parsed("(float[2] x) => (float[2] y) { a = local.Odd(x) y = Relu(a) }"))
    with pytest.raises(tilewright.UserError, match="computes nothing before"):
        cut_before(Source(path), refusal_of(path))


def test_a_tflite_file_with_a_string_input_is_cut_before_what_reads_it(save):
    x, text, a, y = Slot((2,)), Slot((1,), "string"), Slot((2,)), Slot((2,))
    refusal = refusal_of(path := save(Net([Op("RELU", [x], [a]), Op("FlexOdd", [a, text], [y])])))
    assert set(refusal.causes) == {"t1", 1}
    graph = read_graph(Source(path, cut_outputs=cut_before(Source(path), refusal)))
    assert (graph.inputs, graph.outputs) == (("t0",), ("t2",))
