"""What loops run over. Every dimension here has a size of its own, which tells what it must be called."""

import math

import numpy as np
import onnx
import pytest

from tests.engine.importers.onnx.models import parsed
from tests.engine.importers.tflite.files import Net, Op, Slot, constant, describe, pack
from tilewright import CacheRead, CacheWrite, Fuse, Reorder, Rfactor, Schedule, Split
from tilewright.api.legend import explained, legend_of
from tilewright.graph.patches import Patching, in_patches
from tilewright.importers.load import load_graph
from tilewright.planning.partition import LAYOUTS, partition
from tilewright.variants.variant import variant_names
from tilewright_resources.examples.network import Network

CONVOLUTION = {2: "batch", 24: "output channel", 11: "row", 13: "column", 16: "input channel"}
TAPS = {3: "kernel row", 5: "kernel column"}


@pytest.fixture
def load(tmp_path):
    def loaded(model):
        if isinstance(model, Net):
            (path := tmp_path / "model.tflite").write_bytes(pack(describe(model)))
        else:
            onnx.save(model, path := tmp_path / "model.onnx")
        return load_graph(path)

    return loaded


def onnx_convolution(taps=(3, 5)):
    net = Network("net")
    pads = [n // 2 for n in taps] * 2
    net.node("Relu", net.node("Conv", net.input("x", (2, 16, 11, 13)), net.weights((24, 16, *taps), 1), pads=pads))
    return net.finish("y", (2, 24, 11, 13))


def tflite_convolution(taps=(3, 5)):
    weights = constant(np.random.default_rng(0).integers(-60, 60, (24, *taps, 16)), "int8", scale=0.1)
    x, y, bias = Slot((2, 11, 13, 16), "int8", 0.1), Slot((2, 11, 13, 24), "int8", 0.1), constant([0] * 24, scale=0.01)
    options = ("Conv2D", {"strideW": 1, "strideH": 1, "dilationWFactor": 1, "dilationHFactor": 1})
    return Net([Op("CONV_2D", [x, weights, bias], [y], options)])


def sized(legend, stage):
    tensor = legend.state[stage].tensor
    return dict(zip((*tensor.shape, *(x.extent for x in tensor.reduce_axes)), legend.words[stage], strict=True))


def sums(legend):
    return [stage.name for stage in legend.state.stages if stage.tensor.reduce_axes]


def plain_legends(graph, layout=LAYOUTS[0]):
    return [legend_of(graph, kernel, Schedule()) for kernel in partition(graph, layout).kernels]


@pytest.mark.parametrize("make", [onnx_convolution, tflite_convolution])
def test_a_convolution_has_the_same_words_with_its_channels_first_or_last(load, make):
    (legend,) = plain_legends(load(make()))
    assert sized(legend, *sums(legend)) == CONVOLUTION | TAPS
    assert sized(legend, "in0") == {n: word for n, word in CONVOLUTION.items() if n != 24}
    assert sized(legend, legend.state.stages[-1].name) == {n: word for n, word in CONVOLUTION.items() if n != 16}


@pytest.mark.parametrize("make", [onnx_convolution, tflite_convolution])
@pytest.mark.parametrize("taps", [(3, 5), (3, 3)])
def test_every_variant_names_every_loop_and_each_stage_has_its_node(load, make, taps):
    (kernel,) = partition(graph := load(make(taps))).kernels
    families = {name.split()[0]: name for name in variant_names(kernel.workload)}
    dots = [name for name in variant_names(kernel.workload) if name.startswith("dot")]
    assert len(families) >= 3
    for name in {*families.values(), *dots}:
        legend = legend_of(graph, kernel, Schedule(name))
        for stage in legend.state.stages:
            assert legend.origins[stage.name].node in kernel.nodes
            assert all(
                legend.loop(stage.name, loop.name) for loop in stage.loops if loop.extent > 1 and stage.has_loops
            ), name
            words = sized(legend, stage.name)
            assert all(words[n] == CONVOLUTION[n] for n in words.keys() & ({24, 11, 13} if 11 in words else {24})), name
        main = max(sums(legend), key=lambda stage: math.prod(legend.state[stage].tensor.extents.values()))
        summed = " × ".join(legend.words[main][legend.state[main].tensor.rank :])
        wanted = {"input channel"} if "winograd" in name else {"input channel", *TAPS.values()}
        assert set(summed.split(" × ")) == wanted, name


def test_sizes_that_vary_keep_their_words(tmp_path):
    model = onnx_convolution()
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    onnx.save(model, path := tmp_path / "model.onnx")
    legends = plain_legends(load_graph(path, {"x": (2, 16, range(4, 12), 13)}))
    (legend,) = (legend for legend in legends if sums(legend))
    assert legend.words[sums(legend)[0]] == [*CONVOLUTION.values(), *TAPS.values()]
    assert "for k in 11:  # row" in explained(legend)


def test_winograd_has_tiles_and_transforms(load):
    (kernel,) = partition(graph := load(onnx_convolution((3, 3)))).kernels
    legend = legend_of(graph, kernel, Schedule("winograd 2x4"))
    (product,) = sums(legend)
    shape, words = legend.state[product].tensor.shape, legend.words[product]
    assert list(zip(shape, words, strict=False)) == [
        *((4, "transformed row"), (6, "transformed column"), (2, "batch"), (24, "output channel")),
        *((6, "row tile"), (4, "column tile")),
    ]
    assert {"input transform", "output transform"} <= {origin.part for origin in legend.origins.values()}


def test_words_hold_through_splits_fusions_caches_and_partial_sums(load):
    (kernel,) = partition(graph := load(onnx_convolution())).kernels
    steps = [CacheRead("const1", ("sum3",)), CacheWrite("sum3"), Split("sum3.local", "r", (2, 4))]
    steps += [Split("map4", "j", (3, 2)), Reorder("map4", ("k", "l", "j.1", "j.2")), Fuse("map4", ("k", "l"))]
    legend = legend_of(graph, kernel, Schedule(steps=tuple(steps)))
    assert sized(legend, "sum3.local") == CONVOLUTION | TAPS
    assert sized(legend, "const1.local") == {24: "output channel", 16: "input channel"} | TAPS
    text = explained(legend)
    for line in (
        "j.0 in 4:  # output channel, by 6",
        "j.1 in 3:  # output channel, by 2",
        "(k*l) in 143:  # row × column",
    ):
        assert f"for {line}\n" in text
    assert "# Conv 'stem/Conv_0': conv, write cache\n" in text and "# Relu 'stem/Relu_1'\n" in text

    factored = legend_of(graph, kernel, Schedule(steps=(*steps, Rfactor("sum3.local", "r.2"))))
    assert factored.words["sum3.local.rf"][4:] == ["partial result", *["input channel"] * 2, *TAPS.values()]
    assert factored.words["sum3.local"][4:] == ["partial result"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chain_and_its_twin_each_name_their_own_nodes(load, layout):
    net = Network("net")
    x = net.conv(net.input("x", (1, 3, 20, 28)), (3, 16), 1)
    for net.scope in "abc":
        x = net.conv(net.conv(net.conv(x, (16, 96), 1), (96, 96), 3, groups=96), (96, 16), 1)
    graph = load(net.finish("y", (1, 16, 20, 28)))
    kernels = partition(graph, layout).kernels
    assert len({kernel.workload for kernel in kernels}) < len(kernels) and max(len(x.nodes) for x in kernels) == 3
    for kernel, legend in zip(kernels, plain_legends(graph, layout), strict=True):
        assert [legend.origins[stage].node for stage in sums(legend)] == list(kernel.nodes)
    chain = plain_legends(graph, layout)[-1]
    assert [sized(chain, stage)[96] for stage in sums(chain)] == ["output channel", "channel", "input channel"]


def test_groups_pools_and_patches(load):
    net = Network("net")
    x = net.conv(net.input("x", (1, 8, 22, 26)), (8, 12), 3, groups=2)
    net.conv(net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), (12, 5), 3)
    kernels = partition(graph := load(net.finish("y", (1, 5, 11, 13))), chains=False)
    grouped, pool, _ = (legend_of(graph, kernel, Schedule()) for kernel in kernels.kernels)
    assert grouped.words[sums(grouped)[0]][1:5] == ["output channel", "row", "column", "input channel"]
    assert pool.words[sums(pool)[0]] == ["batch", "channel", "row", "column", "window row", "window column"]
    patches = [
        kernel for kernel in in_patches(kernels, Patching(2, 2, 0, 0)).kernels if kernel.nodes == ("stem/Conv_0",)
    ]
    assert len(patches) == 2
    for legend in (legend_of(graph, kernel, Schedule()) for kernel in patches):
        assert legend.words[sums(legend)[0]] == grouped.words[sums(grouped)[0]]


def test_attention_gives_tokens_and_heads_to_the_layers_round_it(load):
    net = Network("net")
    x, memory = net.input("x", (2, 7, 12)), net.input("memory", (2, 9, 12))

    def heads(source, tokens, order):
        split = net.node("Reshape", net.dense(source, 12, 15), net.constant((2, tokens, 3, 5), np.int64))
        return net.node("Transpose", split, perm=order)

    scores = net.node("MatMul", heads(x, 7, (0, 2, 1, 3)), heads(memory, 9, (0, 2, 3, 1)))
    net.node("MatMul", net.node("Softmax", scores, axis=-1), heads(memory, 9, (0, 2, 1, 3)))
    legends = plain_legends(load(net.finish("y", (2, 3, 7, 5))))
    found = [sized(legend, stage) for legend in legends for stage in sums(legend)]
    assert found[0] == {2: "batch", 7: "token", 15: "output feature", 12: "input feature"}
    attention = {2: "batch", 3: "head", 7: "query token", 9: "key token", 5: "head feature"}
    assert found.count(attention) == 2
    assert all(words.items() - {(1, "")} <= attention.items() for words in found if 3 in words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[2, 3, 4, 5] x) => (float[2, 3, 4, 5] y) { y = Relu(x) }", set()),
        ("(float[2, 6, 4] x) => (float[2, 6, 4] y) { y = LRN<size = 3>(x) }", set()),
        ("(float[2, 6, 4, 5] x) => (float[2, 6, 4, 5] y) { y = Softmax(x) }", set()),
        (
            "(float[4, 5] a, float[5, 5] b) => (float[4, 5] y) { p = MatMul(a, b) s = Exp(p) y = MatMul(s, b) }",
            {"matrix row", "matrix column", "inner dimension"},
        ),
        (
            "(float[2, 3, 4, 5] a, float[2, 3, 5, 6] b) => (float[2, 3, 4, 6] y) { y = MatMul(a, b) }",
            {"matrix row", "matrix column", "inner dimension"},
        ),
    ],
)
def test_no_meaning_is_claimed_that_the_model_does_not_settle(load, text, words):
    legends = plain_legends(load(parsed(text)))
    assert {word for legend in legends for own in legend.words.values() for word in own} - {""} == words
