"""Model files as people have them: shapes, cuts, refusals, damage and limits."""

import contextlib
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

from tests import processes
from tests.engine.importers.onnx.models import build, parsed
from tilewright import UnsupportedModel, UserError
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.load import declared_inputs, load_graph, tensor_names
from tilewright.importers.shapes import MissingShapes

X = np.array([1, -2, 3], "float32")
WEIGHTS = np.arange(900, dtype="float32").reshape(3, 300)


def dense():
    return build([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": WEIGHTS})


@pytest.fixture
def save(tmp_path):
    def saved(model, name="model.onnx", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        onnx.save(parsed(model) if isinstance(model, str) else model, tmp_path / name, "protobuf", **options)
        return tmp_path / name

    return saved


def refusal(path, kind=UserError, **options):
    with pytest.raises(kind) as caught:
        load_graph(path, **options)
    assert str(caught.value).startswith(str(path))
    return caught.value


TWO_INPUTS = "(float[batch, length] a, float[batch, 3] b) => (float[] y) { y = Concat <axis = 1> (a, b) }"


def test_dynamic_inputs_are_asked_for_with_an_example(save):
    error = pickle.loads(pickle.dumps(refusal(save(TWO_INPUTS), MissingShapes)))
    assert "input 'a' has dynamic shape (batch, length); give --shape a=1x128" in str(error)
    assert [item.dimensions for item in error.inputs] == [("batch", "length"), ("batch", 3)]
    assert list(error.inputs) == declared_inputs(save(TWO_INPUTS))


def test_a_named_dimension_is_given_once(save):
    assert load_graph(save(TWO_INPUTS), {"a": (2, 5)}).values["y"].shape == (2, 8)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"c": (1, 2)}, "there is no input 'c'; the inputs are 'a', 'b'"),
        ({"a": (1, 2, 3)}, "input 'a' has shape (batch, length), so it cannot be (1, 2, 3)"),
        ({"a": (1, 2), "b": (1, 4)}, "input 'b' has shape (batch, 3), so it cannot be (1, 4)"),
        ({"a": (1, 2), "b": (2, 3)}, "Concat 'y': cannot join float32[1, 2], float32[2, 3]"),
    ],
)
def test_wrong_shapes_are_explained(save, shapes, cause):
    assert cause in str(refusal(save(TWO_INPUTS), shapes=shapes))


def test_shape_arithmetic_is_folded_and_unused_nodes_are_never_read(save):
    text = """(float[n, 6] x) => (float[] y) {
        size = Shape <end = 1> (x)
        rest = Constant <value = int64[2] {2, -1}> ()
        shape = Concat <axis = 0> (size, rest)
        unused = NonZero (x)
        y = Reshape (x, shape)
    }"""
    graph = load_graph(save(text), {"x": (4, 6)})
    assert ([node.op_type for node in graph.nodes], graph.values["y"].shape) == (["Reshape"], (4, 2, 3))


DETECTOR = """(float[1, N, 4] x, float[1, 1, N] s) => (float[] y, int64[] z, float[] w) {
    boxes = Abs (x)
    scores = Sigmoid (s)
    [suppress] kept = local.Suppression (boxes, scores)
    [custom] odd = local.Mystery (kept)
    [where] z = StringNormalizer (odd)
    [noise] y = local.Noise (boxes)
    w = Neg (s)
}"""


@pytest.mark.parametrize("shapes", [{}, {"x": (1, 5, 4)}])
def test_every_unsupported_node_is_listed_at_once_with_a_cut_that_compiles(save, shapes):
    error = refusal(save(DETECTOR), UnsupportedModel, shapes=shapes)
    for part in (
        "local.Suppression 'suppress'",
        "local.Mystery 'custom'",
        "StringNormalizer 'where'",
        "'noise': the operator is not supported",
    ):
        assert part in str(error)
    assert load_graph(save(DETECTOR), {"x": (1, 5, 4)}, outputs=error.cut_outputs).outputs == ("boxes", "scores", "w")


def test_causes_that_need_shapes_are_listed_with_the_rest(save):
    text = """(float[6] x, int64[2] shape, string[1] words, seq(float[1]) many) => (float[] y, string[] z, int64 n) {
        y = Unsqueeze (x, shape)
        z = StringNormalizer (words)
        n = SequenceLength (many)
    }"""
    message = str(refusal(save(text), UnsupportedModel))
    for part in (
        "must know 'shape'",
        "input 'words'",
        "input 'many'",
        "StringNormalizer",
    ):
        assert part in message


@pytest.mark.parametrize("kinds", [1, 300])
def test_a_refusal_fits_a_screen_whatever_the_model(save, kinds):
    names = [f"/decoder/generator/resblocks.{k}/" + "long/" * 40 for k in range(300)]
    nodes = [helper.make_node("Abs", ["x"], [f"{name}in"]) for name in names]
    for k, name in enumerate(names):
        nodes.append(helper.make_node(f"Mystery{chr(0x4E00 + k % kinds)}", [f"{name}in"], [name]))
        nodes.append(helper.make_node("Unsqueeze", ["x", f"{name}size"], [f"{name}shaped"]))
        nodes.append(helper.make_node("Cast", ["x"], [f"{name}size"], to=onnx.TensorProto.INT64))
    path = save(build(nodes, {"x": X}, [*names, *(f"{name}shaped" for name in names)]))
    error = refusal(path, UnsupportedModel)
    assert sum(-(-len(line) // 100) for line in str(error).removeprefix(str(path)).splitlines()) <= 24
    assert "Mystery" in str(error) and "depends on the data" in str(error) and " more" in str(error)
    assert len(load_graph(path, outputs=error.cut_outputs).outputs) == 600


@pytest.mark.parametrize(("opset", "cause"), [(6, "too old"), (99, "too new")])
def test_opsets_out_of_range_are_refused(save, opset, cause):
    assert cause in str(
        refusal(save(parsed("(float[3] x) => (float[3] y) { y = Add (x, x) }", opset)), UnsupportedModel)
    )


CHAIN = "(float[3] x, float[3] b) => (float[3] y) { p = Neg (x)  q = Relu (p)  r = Add (q, b)  y = Exp (r) }"


def test_a_cut_keeps_only_what_lies_between_its_tensors(save):
    graph = load_graph(save(CHAIN), inputs=["p"], outputs=["r"])
    assert (graph.inputs, graph.outputs) == (("b", "p"), ("r",))
    np.testing.assert_array_equal(evaluate_graph(graph, [2 * X, X])[0], np.maximum(X, 0) + 2 * X)
    assert load_graph(save(CHAIN), outputs=["q"]).inputs == ("x",)


def test_a_model_can_start_after_an_unsupported_node(save):
    path = save(CHAIN.replace("Neg", "local.Mystery"))
    refusal(path, MissingShapes, inputs=["p"])
    assert len(load_graph(path, {"p": (3,)}, inputs=["p"]).nodes) == 3


def test_a_misspelt_cut_gets_suggestions(save):
    assert "similar names are 'scores'" in str(refusal(save(DETECTOR), outputs=["score"]))
    assert tensor_names(save(CHAIN)) == ["x", "b", "p", "q", "r", "y"]


@pytest.mark.parametrize(
    "name", ["MODEL.ONNX", "my modèle 模型/v1.2 final.onnx", "model.bin", "model.json", "model.tflite"]
)
def test_any_file_name_works_with_external_data(save, name):
    path = save(dense(), name, save_as_external_data=True, location="weights 1.data")
    assert path.stat().st_size < WEIGHTS.nbytes
    np.testing.assert_array_equal(evaluate_graph(load_graph(path), [X])[0], X @ WEIGHTS)


def with_data_at(save, location):
    path = save(dense(), "folder/model.onnx", save_as_external_data=True, location="data")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "'other' is missing"),
        (bytes(100), "truncated"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
    ids=["missing", "truncated", "pointer"],
)
def test_bad_external_data_is_named(save, contents, cause):
    path = with_data_at(save, "other")
    if contents:
        path.with_name("other").write_bytes(contents)
    assert cause in str(refusal(path))


@pytest.mark.parametrize("location", ["../private", "..\\private", "sub/../../private", "{}/private", "link"])
def test_external_data_cannot_leave_the_folder(save, tmp_path, location):
    (tmp_path / "private").write_bytes(WEIGHTS.tobytes())
    path = with_data_at(save, location.format(tmp_path))
    path.with_name("link").symlink_to(tmp_path / "private")
    assert "outside the model's folder" in str(refusal(path))


def test_a_download_caches_links_into_one_store_work(save, tmp_path):
    stored = with_data_at(save, "model.data")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(stored)
    (tmp_path / "snapshot/model.data").symlink_to(stored.with_name("data"))
    np.testing.assert_array_equal(load_graph(tmp_path / "snapshot/model.onnx").values["w"].data, WEIGHTS)


@pytest.mark.parametrize("name", ["model.onnx", "model.TFLITE"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (dense().SerializeToString()[:2000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>", "web page"),
        (pickle.dumps({"weights": [1.0]}, 2), "torch.onnx.export"),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), "Keras"),
        (b'\x10\0\0\0\0\0\0\0{"weight": {}}  ', "safetensors"),
        (b"404: Not Found", "TFLite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_models_are_explained(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    assert cause in str(refusal(tmp_path / name)).removeprefix(str(tmp_path / name))


@pytest.mark.parametrize(
    ("member", "cause"), [("archive/data.pkl", "torch.onnx.export"), ("metadata.json", "Keras"), ("a.onnx", "unpack")]
)
def test_archives_are_explained(tmp_path, member, cause):
    with zipfile.ZipFile(tmp_path / "model.onnx", "w") as archive:
        archive.writestr(member, "{}")
    assert cause in str(refusal(tmp_path / "model.onnx"))


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [("hands.task", b"\0\0PK\x03\x04", "MediaPipe"), ("frozen.pb", b"\n\x03\n\x01x", "tf2onnx")],
)
def test_bundles_and_tensorflow_graphs_are_explained(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    assert cause in str(refusal(tmp_path / name))


def test_missing_files_folders_cycles_and_undefined_names_are_explained(save, tmp_path):
    assert "no such file" in str(refusal(tmp_path / "absent.onnx"))
    assert "folder" in str(refusal(tmp_path)).removeprefix(str(tmp_path))
    assert "has a cycle" in str(refusal(save("(float[3] x) => (float[3] y) { a = Add (x, y)  y = Neg (a) }")))
    assert "defines 'ghost'" in str(refusal(save("(float[3] x) => (float[3] y) { y = Add (x, ghost) }")))


def test_damage_anywhere_gives_a_graph_or_a_message(tmp_path):
    text = """(float[1, 2, 6, 6] x, bool p) => (float[] y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}, int64[2] s = {2, -1}> {
        a = Conv <pads = [1, 1, 0, 0], auto_pad = "NOTSET"> (x, w)
        b = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        c = Reshape (b, s)
        d, e = Split <axis = 0, num_outputs = 2> (c)
        y = If (p) <then_branch = t () => (float[] r) { r = Softmax (d) },
                    else_branch = f () => (float[] r) { r = Elu (e) }>
    }"""
    sound, rng, refused = parsed(text).SerializeToString(), random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(sound)
        damaged[rng.randrange(len(sound))] = rng.choice([0, 1, 2, 7, 255, rng.randrange(256)])
        (tmp_path / "model.onnx").write_bytes(damaged)
        refused += 1
        with contextlib.suppress(UserError):
            load_graph(tmp_path / "model.onnx")
            refused -= 1
    assert 500 < refused < 1000


def doubling_functions(levels, recursive=False):
    header = '<domain: "local", opset_import: ["": 22, "local": 1]>'
    bodies = [f"{header} F{k} (a) => (c) {{ b = local.F{k + 1} (a)  c = local.F{k + 1} (b) }}" for k in range(levels)]
    last = f"{header} F{levels} (a) => (c) {{ c = {'local.F0' if recursive else 'Neg'} (a) }}"
    return parsed("(float[3] x) => (float[3] y) { y = local.F0 (x) }", functions="\n".join([*bodies, last]))


def filled_with_zeros(*shape):
    sizes = f"int64[{len(shape)}] s = {{{', '.join(map(str, shape))}}}"
    return f"(float[1] x) => (float[] y) <{sizes}> {{ c = ConstantOfShape (s)  d = MatMul (c, c)  y = Add (d, x) }}"


def loop(count, inner="w = Neg (v)"):
    body = f"b (int64 i, bool c, float[3] v) => (bool c, float[3] w) {{ {inner} }}"
    return f'(float[3] x) => (float[3] y) <int64 n = {{{count}}}> {{ y = Loop (n, "", x) <body = {body}> }}'


def nested_branches(levels):
    model = build([], {"x": X, "p": np.array(True)}, ["y"])
    graph = model.graph
    for _ in range(levels):
        node = graph.node.add(op_type="If", input=["p"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return model


def of_ones(shape, dtype, node):
    sizes = f"int64[{len(shape)}] s = {{{', '.join(map(str, shape))}}}"
    return f"(float[4] x) => (float[] y) <{sizes}> {{ c = ConstantOfShape <value = {dtype}[1] {{1}}> (s)  {node} }}"


def resized(before, after):
    node = 'y = Resize <mode = "linear", antialias = 1> (x, "", "", s)'
    return f"(float[{before}] x) => (float[] y) <int64[1] s = {{{after}}}> {{ {node} }}"


PAST_THE_LIMITS = {
    "limit of about 30": nested_branches(40),
    "node 'places', the constants": of_ones([4] * 12, "bool", "[places] y = NonZero (c)"),
    "sizes or axes": of_ones([10**7], "int64", "y = Reshape (x, c)"),
    "node 'y', the constants": resized(4, 2 * 10**9),
    "the constants that the model computes": resized(2 * 10**9, 4),
    "store them in the file": "(float[1, 500000000, 1] x) => (float[] y) { y = DFT (x) }",
    "200,000 nodes": doubling_functions(40),
    "limit of 64": doubling_functions(3, recursive=True),
    "2,147,483,647 elements": filled_with_zeros(10**6, 10**6),
    "1024 MiB": filled_with_zeros(30_000, 30_000),
    "operations a node": filled_with_zeros(4000, 4000),
    "the limit is 16": filled_with_zeros(*[1] * 17),
    "4,096 iterations": loop(10**12),
    "loops unrolled": loop(
        4000, 'w = Loop (n, "", v) <body = k (int64 j, bool d, float[3] p) => (bool d, float[3] q) { q = Neg (p) }>'
    ),
}


def test_models_past_the_limits_are_refused_within_caps_on_memory_and_time(save):
    paths = [save(model, f"{k}.onnx") for k, model in enumerate(PAST_THE_LIMITS.values())]
    script = """
import sys, tilewright.importers.load
for path in sys.argv[1:]:
    try:
        tilewright.importers.load.load_graph(path)
    except tilewright.UnsupportedModel as error:
        print(error)
"""
    result = processes.run(*processes.limited(cpu=10, **{"as": 1 << 30}), *processes.PYTHON, script, *paths)
    assert result.returncode == 0, result.stderr
    for cause, message in zip(PAST_THE_LIMITS, result.stdout.splitlines(), strict=True):
        assert cause in message


def test_long_chains_and_wide_nodes_need_no_deep_recursion(save):
    nodes = [helper.make_node("Neg", [f"t{k}"], [f"t{k + 1}"]) for k in range(2001)]
    nodes.append(helper.make_node("Sum", [f"t{k}" for k in range(2001)], ["y"]))
    graph = load_graph(save(build(nodes[::-1], {"t0": X}, ["y"])))
    np.testing.assert_array_equal(evaluate_graph(graph, [X])[0], X)
