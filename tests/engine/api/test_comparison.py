"""Checking a compiled model against a reference runtime."""

import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import tilewright
from tests.engine.importers.onnx.generated import Draw
from tests.engine.importers.onnx.models import build, parsed
from tests.engine.sampled import compile_untuned, contents_of
from tilewright import UserError
from tilewright.api.comparison import compare, random_inputs
from tilewright.api.model import open_models
from tilewright.api.options import Machine, Source
from tilewright.api.session import Session
from tilewright.importers.load import load_graph
from tilewright.targets.host import host_target


def network(path, activation="Relu", middle="Sigmoid", **options):
    draw, node = Draw(0), helper.make_node
    nodes = [
        node("Conv", ["x", "w1"], ["a"], "first", pads=[1, 1, 1, 1]),
        node(middle, ["a"], ["b"], "squash"),
        node("Conv", ["b", "w2"], ["c"], "second"),
        node(activation, ["c"], ["d"], "activation"),
        node("GlobalAveragePool", ["d"], ["y"], "pool"),
    ]
    weights = {"w1": draw.array([16, 3, 3, 3]), "w2": draw.array([16, 16, 1, 1])}
    onnx.save(build(nodes, {"x": draw.array([1, 3, 6, 6])}, ["y"], weights), path, **options)
    return path


def check(path, graph, compiled=None, inputs=None):
    contents = contents_of([compiled or compile_untuned(graph)], host_target(), 1)
    return compare(Source(path), graph, contents, None, random_inputs(graph) if inputs is None else inputs, None)


def test_a_right_model_agrees_at_every_stored_tensor(tmp_path):
    path = network(tmp_path / "model.onnx", save_as_external_data=True)
    result = check(path, load_graph(path))
    assert (result.agrees, result.first, result.tolerance) == (True, None, 1e-4)
    assert len(result.nodes) >= 2 and all(row.error < 1e-5 for row in result.nodes)
    assert result.verdict.startswith("Agrees with ONNX Runtime")


def test_a_check_can_be_sent_to_another_process_with_the_library_s_own_contents(tmp_path):
    with Session() as session:
        (model,) = open_models(session, [Source(network(tmp_path / "model.onnx"))], Machine(threads=1))
        result = session.workers.call(model.checker(None))
    assert result.agrees and len(result.nodes) >= 2


def test_a_node_that_is_read_wrongly_is_found_inside_its_fused_kernel(tmp_path):
    result = check(network(tmp_path / "model.onnx"), load_graph(network(tmp_path / "other.onnx", middle="Tanh")))
    assert (result.agrees, result.first.node, result.first.tensor) == (False, "squash", "b")
    assert "'squash' (Tanh)" in result.verdict


def test_a_kernel_that_is_compiled_wrongly_is_found(tmp_path):
    graph = load_graph(network(tmp_path / "model.onnx"))
    right, wrong = compile_untuned(graph), compile_untuned(load_graph(network(tmp_path / "other.onnx", "Abs")))
    pairs = zip(right.graph.kernels, wrong.graph.kernels, strict=True)
    swapped = replace(right, kernels={own.workload: wrong.kernels[other.workload] for own, other in pairs})
    first = check(tmp_path / "model.onnx", graph, swapped).first
    (kernel,) = (kernel for kernel in right.graph.kernels if "activation" in kernel.nodes)
    assert first.node in kernel.nodes


def test_an_output_too_faint_to_judge_is_named(tmp_path):
    for name, factor in (("model", "1e-8"), ("other", "2e-8")):
        text = f"(float[4] x) => (float[4] y) <float k = {{{factor}}}> {{ y = Mul (x, k) }}"
        onnx.save(parsed(text), tmp_path / f"{name}.onnx")
    assert "in 'y' only to within 1e-06" in check(tmp_path / "model.onnx", load_graph(tmp_path / "other.onnx")).verdict


def test_a_cut_model_is_checked_on_the_users_inputs_and_nan_equals_nan(tmp_path):
    graph = load_graph(network(tmp_path / "model.onnx"), inputs=["a"], outputs=["b"])
    given = np.where(Draw(1).array([1, 16, 6, 6]) > 1, np.nan, 0.5).astype("float32")
    assert check(tmp_path / "model.onnx", graph, inputs=[given]).agrees


@pytest.mark.parametrize("name", ["tflm_hello_world_float", "tflm_micro_speech_int8"])
def test_tflite_models_are_checked_against_litert(shared, name):
    path = shared / "models" / f"{name}.tflite"
    result = check(path, load_graph(path))
    assert result.agrees and result.reference.startswith("LiteRT") and len(result.nodes) > 1


def test_a_missing_runtime_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"install it with: .*onnxruntime"):
        check(network(tmp_path / "model.onnx"), load_graph(tmp_path / "model.onnx"))


def magnifying(path, scale="1"):
    """Each sum's last bits become a thousandth of the output."""
    draw, node = np.random.default_rng(0), helper.make_node
    nodes = [node("MatMul", ["x", "w"], ["s"]), node("Sub", ["s", "c"], ["d"]), node("Mul", ["d", "k"], ["y"])]
    x, w = np.float32(1 + draw.normal(0, 0.003, (8, 600))), np.float32(1 + draw.normal(0, 0.003, (600, 8)))
    onnx.save(build(nodes, {"x": x}, ["y"], {"w": w, "c": np.float32(600), "k": np.float32(scale)}), path)
    return x, x.astype("f8") @ w.astype("f8") - 600


def test_float64_decides_a_small_difference(tmp_path):
    x, exact = magnifying(tmp_path / "model.onnx")
    with tilewright.load(tmp_path / "model.onnx", threads=1) as model:
        result, found = model.check({"x": x}), model.run(x)["y"]
        assert not model.check({"x": x}, tolerance=1e-7).agrees
    (row,) = result.outputs
    assert result.agrees and row.error > result.tolerance
    assert row.float64_error == pytest.approx(np.abs(found - exact).max() / np.abs(exact).max(), rel=1e-3)
    assert "from the model in float64" in result.verdict


def test_float64_sides_against_a_kernel_that_is_slightly_wrong(tmp_path):
    for name, factor in (("model", "1.5"), ("other", "1.501")):
        text = f"(float[40] x) => (float[40] y) <float k = {{{factor}}}> {{ y = Mul (x, k) }}"
        onnx.save(parsed(text), tmp_path / f"{name}.onnx")
    graph, other = (load_graph(tmp_path / f"{name}.onnx") for name in ("model", "other"))
    result = check(tmp_path / "model.onnx", graph, compile_untuned(other))
    assert not result.agrees and result.first.float64_error == pytest.approx(0.001 / 1.5, rel=0.01)


def test_float64_does_not_excuse_a_node_that_is_read_slightly_wrongly(tmp_path):
    x, _ = magnifying(tmp_path / "model.onnx")
    magnifying(tmp_path / "other.onnx", "1.003")
    assert not check(tmp_path / "model.onnx", load_graph(tmp_path / "other.onnx"), inputs=[x]).agrees
