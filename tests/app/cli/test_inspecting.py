"""`inspect` of a file, a node, a tensor, and loops."""

import onnx
import pytest

from tests.engine.graph.test_channels import two_layers
from tests.engine.importers.onnx.models import parsed
from tilewright import describe, load
from tilewright_resources.examples.network import Network


@pytest.fixture
def conv(tmp_path):
    net = Network("net")
    net.node("Relu", net.conv(net.input("x", (1, 3, 6, 7)), (3, 4), 3))
    onnx.save(net.finish("y", (1, 4, 6, 7)), path := tmp_path / "Mein Modell ü.onnx")
    return path


def test_a_node_is_shown_with_its_weights_and_its_kernels_loops(tilewright, conv):
    text = tilewright("inspect", conv, "--node", "stem/Conv_0").stdout
    for part in ("pads     1, 1, 1, 1", "float32 4×3×3×3", "Fused with  stem/Relu_1", "Range", "####", "# kernel row"):
        assert part in text
    found = tilewright.json("inspect", conv, "--node", "stem/Conv_0")
    assert found.items() >= describe(conv, node="stem/Conv_0").items() and found["fate"] == "computed"
    assert {line["node"] for line in found["kernel"]["loops"]} == {"stem/Conv_0", "stem/Relu_1"}


def test_every_kernels_loops_are_listed_as_in_python(tilewright, conv):
    (kernel,) = tilewright.json("inspect", conv, "--loops")["kernels"]
    assert {"output channel", "input channel", "kernel column"} <= {line["meaning"] for line in kernel["loops"]}
    assert "# Relu 'stem/Relu_1'" in tilewright("inspect", conv, "--loops").stdout
    with load(conv) as model:
        assert "for j in 4:  # output channel" in model.kernels[0].loops(explain=True)
        assert "#" not in model.kernels[0].loops()


def test_the_file_and_a_tensor_are_shown(tilewright, conv):
    assert tilewright.json("inspect", conv, "--nodes") == describe(conv)
    assert "ai.onnx  17" in tilewright("inspect", conv, "--nodes").stdout
    assert "0 of 108" in tilewright("inspect", conv, "--tensor", "stem/constant_0").stdout
    assert "similar names are 'stem/Conv_0'" in tilewright.refusal("inspect", conv, "--node", "conv_0")
    assert "only one of" in tilewright.refusal("inspect", conv, "--nodes", "--loops")
    assert "nowhere" in tilewright.refusal("inspect", conv, "--node", "y", "--target", "nowhere")


def test_a_node_of_a_refused_model_is_shown_with_its_cause(tilewright, tmp_path):
    model = parsed('(float[n] x) => (float[n] y) { a = Relu(x) y = local.Odd<mode = "red">(a) }')
    model.graph.node[1].attribute[0].s = b"\x1b[31m"
    onnx.save(model, path := tmp_path / "odd.onnx")
    found = tilewright.json("inspect", path, "--node", "y")
    assert (found["refusals"], found["kernel"]) == (["the operator is not supported"], None)
    assert "\\x1b[31m" in tilewright("inspect", path, "--node", "y").stdout


def test_removed_channels_are_shown_and_their_tensors_can_be_cut_pinned_and_checked(tilewright, tmp_path):
    onnx.save(two_layers(range(60), count=96).model, path := tmp_path / "pruned.onnx")
    small = ["--target", "x86-64-v3"]
    assert "Left out 96 of the 192 channels of 2 tensors" in tilewright("inspect", path, *small).stdout
    (kept,) = tilewright.json("inspect", path, *small)["kept_channels"]["hidden"]
    assert (kept["dimension"], kept["count"], kept["indices"][-36:]) == (1, 96, list(range(60, 96)))
    shown = tilewright("inspect", path, *small, "--node", "hidden").stdout
    assert "48 of 96 channels" in shown and "2×96×5×5" in shown
    assert tilewright.json("inspect", path, *small, "--cut-output", "hidden")["outputs"][0]["shape"] == [2, 96, 5, 5]
    tilewright("plan", path, *small, "--pin", "hidden=workspace")
    assert "hidden" in {row["tensor"] for row in tilewright.json("check", path)["nodes"] if row["agrees"]}
