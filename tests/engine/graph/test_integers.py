"""Quantised ONNX models on integers alone. ONNX Runtime's floats are the reference, for each node on its own."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from tests.engine.graph.quantized import FORMS, every_tensor, quantized, with_integer_ends
from tests.engine.importers.onnx.generated import Draw
from tests.engine.importers.onnx.models import parsed
from tests.engine.importers.onnx.test_quantized_models import network
from tilewright.graph import Quantization, dag_of, evaluate_graph
from tilewright.graph.integers import float_causes, with_integers_alone
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import read_onnx
from tilewright.planning.partition import partition
from tilewright.tensor.evaluate import evaluate
from tilewright.variants.gathering import gathering_rewrites

RNG = np.random.default_rng(0)
SX, SU, SY = 0.02134567, 0.01712345, 0.03698765
IMAGE = (1, 6, 12, 10)


def graph_of(model, shapes=None):
    return with_integers_alone(read_onnx(ModelFile(model), shapes or {}))


def drawn(value, shape=None):
    return RNG.integers(value.dtype.lowest, value.dtype.highest + 1, shape or value.shape).astype(value.dtype.numpy)


def differing_share(model, graph, inputs):
    """Of the node that differs most often, given the reference's inputs. None differs by more than a step."""
    theirs = every_tensor(model, inputs, {name for node in graph.nodes for name in node.outputs})
    arrays, shares = {name: x.data for name, x in graph.values.items() if x.data is not None} | inputs, []
    for node in graph.nodes:
        for name, ours in zip(node.outputs, evaluate(node.dag, [arrays[x] for x in node.inputs]), strict=True):
            arrays[name] = theirs.get(name, ours)
            gaps = np.abs(ours.astype(np.int64) - arrays[name])
            assert ours.dtype == arrays[name].dtype and gaps.max() <= 1, name
            shares += [gaps.mean()] * (name in theirs and ours.size >= 100)
    assert theirs.keys() >= {*graph.outputs}
    return max(shares, default=0)


def between_integers(body, kind="int8", result="int8", step=SY, shape=IMAGE, **constants):
    """`body` makes `y` of `x` and `u`, which are dequantised from the inputs."""
    finer, dimensions = (256 if "16" in name else 1 for name in (kind, result)), ",".join(map(str, shape))
    inputs = ", ".join(f"{kind}[{dimensions}] q{name}" for name in "xu")
    model = parsed(
        f"""({inputs}) => ({result}[] qy) {{
            x = DequantizeLinear(qx, sx, zx)
            u = DequantizeLinear(qu, su, zu)
            {body}
            qy = QuantizeLinear(y, sy, zy)
        }}""",
        21,
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    middle, (fine, finest) = (
        {name: 128 * name.startswith("u") * (256 if "16" in name else 1) for name in (kind, result)},
        finer,
    )
    parameters = {"sx": SX / fine, "su": SU / fine, "sy": step / finest}
    parameters |= {"zx": np.array(middle[kind] - 9, kind), "zu": np.array(middle[kind] + 20, kind)}
    parameters |= {"zy": np.array(middle[result] - 31, result)}
    for name, data in (parameters | constants).items():
        data = np.asarray(data)
        model.graph.initializer.append(from_array(data.astype(np.float32) if data.dtype == np.float64 else data, name))
    return model


def weights(*shape, low=-127):
    return RNG.integers(low, 128, shape).astype(np.int8)


def scales(count, size=0.002):
    return RNG.uniform(size / 3, size, count)


CONVOLVED = "w = DequantizeLinear<axis=0>(qw, sw) c = Conv<pads=[1,1,1,1]>(x, w, b)"
LAYER = {"qw": weights(6, 6, 3, 3), "sw": scales(6), "b": RNG.normal(size=6)}
CHANNELS = RNG.normal(size=(6, 1, 1))
DENSE = {"qw": weights(720, 120), "sw": scales(120, 0.0005), "b": RNG.normal(size=120)}

EXACT = {
    "sigmoid": ("y = Sigmoid(x)", {"step": 1 / 256}),
    "swish": ("s = Sigmoid(x) y = Mul(x, s)", {}),
    "hard swish": ("y = HardSwish(x)", {}),
    "leaky": ("y = LeakyRelu(x)", {}),
    "floor": ("y = Floor(x)", {}),
    "relu": ("y = Relu(x)", {"step": SX}),
    "another type": ("y = Identity(x)", {"result": "uint8", "step": SX}),
    "concat": ("t = Tanh(u) y = Concat<axis=1>(x, t, u)", {}),
    "pad": ("y = Pad(x, p, v)", {"p": np.array([0, 1, 2, 0, 0, 0, 1, 3]), "v": 0.5}),
    "mirror": ('y = Pad<mode="reflect">(x, p)', {"p": np.array([0, 0, 2, 0, 0, 0, 1, 3])}),
    "moves": ("t = Transpose<perm=[0,2,3,1]>(x) y = Flatten(t)", {}),
    "nearest": ('y = Resize(x, "", k)', {"k": [1, 1, 2, 1.5]}),
    "max pool": ("m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) y = Relu(m)", {}),
    "where": ("less = Less(x, v) y = Where(less, u, x)", {"v": 0.0}),
    "ties": ("y = Add(x, u)", {"sx": 2.0**-5, "su": 2.0**-6, "step": 2.0**-4}),
    "ties in a mean": ("y = AveragePool<kernel_shape=[2,2]>(x)", {"sx": 2.0**-5, "step": 2.0**-5}),
    "ties in a layer": (
        f"{CONVOLVED} y = Relu(c)",
        LAYER | {"sx": 2.0**-5, "sw": [2.0**-7] * 6, "b": [0.25] * 6, "step": 0.125},
    ),
}
NEAR = {
    "conv": (f"{CONVOLVED} y = Identity(c)", LAYER),
    "conv, add, clip": (
        f"{CONVOLVED} a = Add(c, k) y = Clip(a, low, high)",
        LAYER | {"k": CHANNELS, "low": 0.0, "high": 2.5},
    ),
    "residual": (f"{CONVOLVED} a = Add(c, u) y = Relu(a)", LAYER),
    "conv, prelu": (f"{CONVOLVED} y = PRelu(c, k)", LAYER | {"k": CHANNELS}),
    "conv, hard swish": (f"{CONVOLVED} y = HardSwish(c)", LAYER),
    "conv, relu, pool": (f"{CONVOLVED} r = Relu(c) y = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(r)", LAYER),
    "two convs joined": (f"{CONVOLVED} d = Conv<pads=[1,1,1,1]>(u, w) y = Concat<axis=1>(c, d)", LAYER),
    "dead channel": (
        f"{CONVOLVED} y = Identity(c)",
        LAYER | {"sw": [1e-12, *scales(5)], "b": [1.0, -1e9, 1e9, 0, 0, 0]},
    ),
    "transposed conv": ("w = DequantizeLinear(qw, sw) y = ConvTranspose<strides=[2,2]>(x, w, b)", LAYER),
    "flatten, dense": ("f = Flatten(x) w = DequantizeLinear(qw, sw) m = MatMul(f, w) y = Add(m, b)", DENSE),
    "attention": ("t = Transpose<perm=[0,1,3,2]>(u) y = MatMul(x, t)", {"step": 0.11}),
    "add": ("y = Add(x, u)", {}),
    "sub": ("y = Sub(x, u)", {"step": 0.001}),
    "mul": ("y = Mul(x, u)", {}),
    "max": ("y = Max(x, u)", {}),
    "div": ("a = Abs(u) d = Add(a, v) y = Div(x, d)", {"v": 0.3}),
    "batch norm": ("y = BatchNormalization(x, k, k, k, v)", {"k": CHANNELS.ravel(), "v": scales(6, 1)}),
    "average pool": ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {}),
    "padding counted": ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", {}),
    "squeeze, excite": ("m = GlobalAveragePool(u) s = HardSigmoid(m) y = Mul(x, s)", {}),
    "mean": ("y = ReduceMean(x, a)", {"a": np.array([1])}),
    "reduce min": ("y = ReduceMin(x, a)", {"a": np.array([1])}),
    "bilinear": ('y = Resize<mode="linear">(x, "", k)', {"k": [1, 1, 2, 1.5]}),
    "per axis": ("y = Add(x, u)", {"sx": scales(6, 0.03), "zx": weights(6), "sy": scales(6, 0.05), "zy": weights(6)}),
    "softmax": ("y = Softmax(x)", {"step": 1 / 256}),
    "long softmax": ("f = Flatten<axis=2>(x) y = Softmax(f)", {"step": 1 / 256}),
    "softmax of channels": ("y = Softmax<axis=1>(x)", {"step": 1 / 256}),
}
CURVED = {
    "conv, sigmoid": (f"{CONVOLVED} y = Sigmoid(c)", LAYER | {"step": 1 / 200}),
    "conv, swish": (f"{CONVOLVED} s = Sigmoid(c) y = Mul(c, s)", LAYER),
    "tanh of a sum": ("a = Add(x, u) y = Tanh(a)", {"step": 1 / 100}),
    "conv, softmax": (f"{CONVOLVED} y = Softmax<axis=1>(c)", LAYER | {"step": 1 / 256}),
    "log softmax": ("y = LogSoftmax(x)", {"step": 1 / 16}),
}
WIDE = [
    "conv",
    "residual",
    "conv, prelu",
    "dead channel",
    "transposed conv",
    "flatten, dense",
    "attention",
    "add",
    "mul",
]
WIDE += ["div", "average pool", "bilinear", "softmax", "long softmax", "sigmoid", "hard swish", "concat", "max pool"]


def share_of(body, options):
    model = between_integers(body, **options)
    graph = graph_of(model)
    assert not float_causes(graph)
    return differing_share(model, graph, {name: drawn(graph.values[name]) for name in graph.inputs})


@pytest.mark.parametrize("name", EXACT)
def test_a_function_of_one_byte_and_a_binary_fraction_are_exact(name):
    assert share_of(*EXACT[name]) == 0


@pytest.mark.parametrize("name", NEAR)
def test_arithmetic_is_a_step_off_only_beside_a_tie(name):
    assert share_of(*NEAR[name]) <= 0.003


@pytest.mark.parametrize("name", CURVED)
def test_a_curve_of_a_wide_argument_is_at_most_a_step_off(name):
    assert share_of(*CURVED[name]) <= 0.05


@pytest.mark.parametrize("name", WIDE)
def test_sixteen_bits_are_at_most_a_step_off(name):
    body, options = (EXACT | NEAR)[name]
    assert share_of(body, options | {"kind": "int16", "result": "uint16"}) <= 0.05


@pytest.mark.parametrize("form", FORMS)
def test_what_onnx_runtime_quantises_has_no_float_left(form, tmp_path):
    model, inputs = network(Draw(0))
    model = with_integer_ends(quantized(model, [inputs], tmp_path / "model.onnx", form))
    graph = graph_of(model)
    assert not float_causes(graph) and not any(value.dtype.is_float for value in graph.values.values())
    differing_share(model, graph, {name: drawn(graph.values[name]) for name in graph.inputs})


@pytest.mark.parametrize("depth", [1, 9, 300, 4608])
def test_a_layer_is_rounded_from_within_a_2048th_of_a_step(depth):
    w, scale, bias = (
        weights(depth, 64),
        scales(64, 0.03 / depth**0.5).astype(np.float32),
        np.float32(RNG.normal(size=64)),
    )
    body = "w = DequantizeLinear(qw, sw) y = Gemm(x, w, b)"
    graph = graph_of(between_integers(body, shape=(400, depth), qw=w, sw=scale, b=bias))
    x = drawn(graph.values["qx"])
    steps = ((x + 9.0) @ w * (np.float32(SX) * scale) + bias) / np.float32(SY) - 31
    (found,) = evaluate_graph(graph, [x, x])
    assert np.abs(found - np.clip(steps, -128, 127)).max() <= 0.5 + 2**-11
    assert np.abs(np.median(found)) < 100 and len(np.unique(found)) > 200


def test_the_largest_of_dequantised_values_is_found_on_integers():
    model = between_integers("y = Identity(x) n = Neg(x) best = ArgMax<axis=1, select_last_index=1>(n)")
    model.graph.output[0].name, model.graph.output[0].type.tensor_type.elem_type = "best", 7
    graph = graph_of(model)
    assert not float_causes(graph)
    assert differing_share(model, graph, {name: drawn(graph.values[name]) // 32 for name in graph.inputs}) == 0


def test_sizes_may_vary():
    model = between_integers(
        "m = GlobalAveragePool(x) a = Add(m, u) y = Softmax(a)", shape=(1, 6, "n", 10), step=1 / 256
    )
    graph = graph_of(model, {name: (1, 6, range(1, 40), 10) for name in ("qx", "qu")})
    assert not float_causes(graph)
    for rows in (1, 7, 39):
        inputs = {name: drawn(graph.values[name], (1, 6, rows, 10)) for name in graph.inputs}
        gaps = evaluate_graph(graph, [*inputs.values()])[0].astype(int) - every_tensor(model, inputs, ["qy"])["qy"]
        assert np.abs(gaps).max() <= 1 and np.abs(gaps).mean() < 0.01


@pytest.mark.parametrize(
    ("body", "constants", "cause"),
    [
        ("y = Div(x, u)", {}, "divides by a number that may be zero"),
        ("a = Add(x, u) y = Floor(a)", {}, "takes the floor of a float"),
        ("f = Flatten(x) y = MatMul(f, w)", {"w": RNG.normal(size=(720, 8))}, "steps from its result"),
        ("y = Add(x, u)", {"step": 0.0}, "scale of zero"),
    ],
)
def test_what_integers_cannot_do_stays_as_it_was_and_says_why(body, constants, cause):
    model = between_integers(body, **constants)
    graph, plain = graph_of(model), read_onnx(ModelFile(model), {})
    inputs = [drawn(graph.values[name]) for name in graph.inputs]
    assert [node.name for node in graph.nodes] == [node.name for node in plain.nodes]
    np.testing.assert_equal(evaluate_graph(graph, inputs), evaluate_graph(plain, inputs))
    assert any(cause in text for text in float_causes(graph)), float_causes(graph)


def test_a_sum_whose_floats_leave_the_model_runs_once():
    model = between_integers(f"{CONVOLVED} y = Relu(c)", **LAYER)
    model.graph.output.add(name="c").type.tensor_type.elem_type = 1
    graph = graph_of(model)
    assert [node.op_type for node in graph.nodes].count("Conv") == 1
    assert list(float_causes(graph)) == ["output 'c' is float32"]


def test_integer_inputs_and_outputs_have_their_scales():
    graph = read_onnx(ModelFile(between_integers("y = Add(x, u)", kind="uint8")), {})
    found = [graph.values[name].quantization for name in (*graph.inputs, *graph.outputs)]
    assert found == [Quantization(float(np.float32(s)), z) for s, z in ((SX, 119), (SU, 148), (SY, -31))]


def workloads(body, **options):
    return [kernel.workload for kernel in partition(graph_of(between_integers(body, **options)), chains=False).kernels]


ROUNDED = "q{0} = QuantizeLinear({0}, sy, zy) r{0} = DequantizeLinear(q{0}, sy, zy)"
BLOCK = f"{CONVOLVED} d = Conv<pads=[1,1,1,1]>(u, w) {ROUNDED.format('c')} {ROUNDED.format('d')} y = Add(rc, rd)"


def test_a_residual_block_stores_only_bytes():
    assert [own.dag.outputs[0].dtype for own in workloads(BLOCK, **LAYER)] == ["int8", "int8"]
    assert [node.op_type for node in graph_of(between_integers(BLOCK, **LAYER)).nodes] == ["Conv", "Conv", "Add"]


def test_calibrating_again_keeps_the_kernels_forms():
    body = f"{BLOCK.replace('y = ', 'a = ')} {ROUNDED.format('a')} y = Softmax(ra)"
    again = {"sx": SX * 1.3, "su": SU * 0.7, "step": SY * 1.2, "zx": np.int8(-77), "zy": np.int8(5), "b": -LAYER["b"]}
    first, second = workloads(body, **LAYER), workloads(body, **LAYER | again)
    assert [x.form for x in first] == [x.form for x in second] and first != second


def test_rows_behind_a_transposition_are_gathered_in_the_order_of_memory():
    body = "t = Transpose<perm=[0,3,1,2]>(x) w = DequantizeLinear<axis=0>(qw, sw) y = Conv(t, w)"
    (workload,) = workloads(body, shape=(1, 5, 5, 6), qw=LAYER["qw"], sw=LAYER["sw"])
    dag = gathering_rewrites(workload.dag, None)["gathered"]()
    (rows,) = (stage for stage in dag.stages if stage.name == "gathered")
    x = np.arange(150, dtype=np.uint8).view(np.int8)
    (found,) = evaluate(dag_of([rows]), [x])
    assert found[0, 0, 0, :18].tolist() == [*range(18)]
