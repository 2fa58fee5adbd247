"""Weights that are quantised by block, judged by ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import _pybind_state as runtime

import tilewright
from tests.engine.importers.onnx.models import Case, build, in_onnxruntime
from tilewright.errors import UserError
from tilewright.quantizing.blocks import in_blocks

RNG = np.random.default_rng(0)
TABLE, WIDE, BACK = (RNG.standard_normal(shape, np.float32) / 8 for shape in ((200, 64), (64, 80), (64, 80)))
INPUTS = {"ids": np.int64([3, 199, 40]), "choice": np.array(True)}


@pytest.fixture
def decoder(tmp_path):
    """Its embedding is tied, and its head lies in a branch."""
    head = [helper.make_node("Transpose", ["table"], ["turned"]), helper.make_node("MatMul", ["h", "turned"], ["a"])]
    twin = [helper.make_node("MatMul", ["h", "twin"], ["b"])]
    branches = {
        f"{name}_branch": helper.make_graph(nodes, name, [], [helper.make_empty_tensor_value_info(nodes[-1].output[0])])
        for name, nodes in (("then", head), ("else", twin))
    }
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["words"]),
        helper.make_node("Gather", ["places", "ids"], ["where"]),
        helper.make_node("Add", ["words", "where"], ["x"]),
        helper.make_node("Gemm", ["x", "wide", "bias"], ["up"], "up"),
        helper.make_node("Gemm", ["up", "back"], ["h"], "down", transB=1),
        helper.make_node("If", ["choice"], ["y"], **branches),
    ]
    stored = {"table": TABLE, "twin": TABLE.T, "places": TABLE[::-1], "wide": WIDE, "back": BACK, "bias": WIDE[0]}
    onnx.save(build(nodes, INPUTS, ["y"], stored), tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


def matrices_in(path):
    arrays = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    return sorted((x.dtype.name, len(x)) for x in arrays if x.ndim > 1 and x.shape[-1] > 8)


@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_are_those_of_onnx_runtimes_quantiser(bits):
    codes, scales, _ = in_blocks(WIDE.T, bits, 32)
    theirs = np.zeros_like(codes, order="C"), np.zeros_like(scales, order="C")
    quantize = getattr(runtime, f"quantize_matmul_{bits}bits")
    quantize(theirs[0], WIDE, theirs[1], np.zeros((80, 2), np.uint8), 32, 80, 64, True)
    np.testing.assert_allclose(scales, theirs[1], 1e-6)
    assert (codes != theirs[0]).mean() < 1e-3


@pytest.mark.parametrize(("bits", "error"), [(4, 0.25), (8, 0.025)])
def test_a_decoder_stays_near_float_and_its_tied_table_is_stored_once(decoder, bits, error):
    result = tilewright.quantize_weights(decoder, output := decoder.with_name("small.onnx"), bits=bits)
    assert matrices_in(output) == [("float32", 200), ("uint8", 64), ("uint8", 80), ("uint8", 200)]
    assert (len(result.layers), result.bytes_after) == (5, output.stat().st_size)
    for inputs in (INPUTS, INPUTS | {"choice": np.array(False)}):
        (exact,), (found,) = (in_onnxruntime(onnx.load(path), inputs) for path in (decoder, output))
        assert error / 10 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < error
        case = Case(onnx.load(output), inputs, tolerance=0.01)
        case.check(case.evaluated())


def test_a_node_can_be_kept_in_float(decoder):
    result = tilewright.quantize_weights(decoder, decoder.with_name("small.onnx"), keep=["up"])
    assert [layer.name for layer in result.layers if layer.op_type == "Gemm"] == ["down"]
    assert ("float32", 64) in matrices_in(decoder.with_name("small.onnx"))


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("float.onnx", {}, "would be lost"),
        ("out.onnx", {"bits": 3}, "choose 4 or 8"),
        ("out.onnx", {"block_size": 48}, "choose one of 16, 32"),
        ("out.onnx", {"block_size": 256}, "no MatMul or Gemm with stored float weights of at least 256 by 16"),
        ("out.onnx", {"keep": ["middle"]}, "no node 'middle'"),
    ],
)
def test_a_refusal_writes_nothing(decoder, name, options, said):
    before = decoder.read_bytes()
    with pytest.raises(UserError, match=said):
        tilewright.quantize_weights(decoder, decoder.with_name(name), **options)
    assert [path.read_bytes() for path in decoder.parent.glob("*.onnx")] == [before]
