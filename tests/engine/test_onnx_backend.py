"""The ONNX backend: its interface, and that data goes through compiled code."""

import numpy as np
import pytest
from onnx import helper
from onnx.backend.base import Backend

from tests.engine.importers.onnx.models import parsed
from tilewright import UnsupportedModel, UserError, onnx_backend

X = np.arange(6, dtype="float32")


@pytest.fixture
def compilations(monkeypatch):
    graphs, load = [], onnx_backend._loaded
    monkeypatch.setattr(onnx_backend, "_loaded", lambda graph: graphs.append(graph) or load(graph))
    return graphs


def test_only_inputs_that_decide_a_shape_cause_a_new_compilation(compilations):
    text = "(float[n] x, float k, int64[2] shape) => (float[] y) { scaled = Mul (x, k)  y = Reshape (scaled, shape) }"
    prepared = onnx_backend.prepare(parsed(text))
    for x, k, shape, count in [(X, 2, [2, 3], 1), (-X, 5, [2, 3], 1), (X, 2, [3, 2], 2), (X[:4], 2, [-1, 2], 3)]:
        results = prepared.run([x, np.float32(k), np.array(shape)])
        np.testing.assert_array_equal(results["y"], (x * k).reshape(shape))
        assert len(compilations) == count


def test_a_single_node_runs():
    (y,) = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [X, np.float32(2)])
    np.testing.assert_array_equal(y, np.minimum(X, 2))


def test_what_no_input_can_mend_is_refused_when_prepared():
    model = parsed("(float[6] x) => (float[] y, int64[] z) { y = local.Odd (x)  z = local.Even (x) }")
    assert not onnx_backend.is_compatible(model)
    with pytest.raises(UnsupportedModel, match=r"(?s)Odd 'y'.*Even 'z'"):
        onnx_backend.prepare(model)


def test_wrong_inputs_and_devices_are_explained():
    model = parsed("(float[6] x) => (float[6] y) { y = Neg (x) }")
    assert issubclass(onnx_backend.Backend, Backend)
    assert (onnx_backend.supports_device("CPU"), onnx_backend.supports_device("CUDA:0")) == (True, False)
    with pytest.raises(UserError, match="not 'CUDA'"):
        onnx_backend.prepare(model, "CUDA")
    with pytest.raises(UserError, match="input 'x' must be float32, not float64"):
        onnx_backend.run_model(model, [X.astype(float)])
    with pytest.raises(UserError, match="input 'x' is missing"):
        onnx_backend.run_model(model, {"z": X})
