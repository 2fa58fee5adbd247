import sys

import numpy as np
import onnx
import pytest

import tilewright as package
from tests.engine.quantizing.float_models import error, fragile, matrix, outputs, parsed, rows


@pytest.fixture
def files(tmp_path):
    onnx.save(fragile()[0], tmp_path / "model.onnx")
    np.savez(tmp_path / "samples.npz", x=[sample["x"] for sample in rows(32)])
    return [tmp_path / "model.onnx", "--samples", tmp_path / "samples.npz", "--output", tmp_path / "int8.onnx"]


def test_quantize_writes_a_model_within_its_budget_that_compiles_to_the_same_results(tilewright, files, tmp_path):
    (model, names), others = fragile(), rows(16, seed=1)
    result = tilewright.json("quantize", *files, "--max-error", "5%")
    made = onnx.load(files[-1])
    assert error(made, model, others) < result["max_error"] == 0.05
    assert [(x["name"], x["precision"] == "int8") for x in result["layers"]] == list(zip(names, [1, 0, 1], strict=True))
    assert [model.graph.node[x["node"]].name for x in result["layers"]] == names
    assert (result["before"]["bytes"], result["after"]["bytes"]) == (files[0].stat().st_size, files[-1].stat().st_size)
    assert result["before"]["time"] > 0 < result["after"]["time"]
    with package.load(files[-1]) as compiled:
        found = np.concatenate([compiled.run(**sample)["y"].ravel() for sample in others])
    assert np.linalg.norm(found - outputs(made, others)["y"]) < 0.01 * np.linalg.norm(found)

    written = files[-1].read_bytes()
    assert "over the budget of 0.1" in tilewright.refusal("quantize", *files, "--layer", f"{names[1]}=int8")
    assert files[-1].read_bytes() == written


def test_python_quantises_a_part_of_a_model_whose_batch_stays_dynamic(tmp_path):
    graph = "(float[n, 32] raw) => (float[n, 8] y) { x = Abs(raw) a = MatMul(x, w) y = Sin(a) }"
    onnx.save(parsed(graph, w=matrix(32, 8)), tmp_path / "model.onnx")
    cuts = {"cut_inputs": ["x"], "cut_outputs": ["a"], "shapes": {"raw": (4, 32)}}
    with pytest.warns(UserWarning) as warnings:
        result = package.quantize(tmp_path / "model.onnx", rows(8), tmp_path / "int8.onnx", **cuts)
    assert "8 samples say little" in str(warnings[-1].message)
    x = rows(1, seed=1)[0]["x"][:3]
    found = outputs(onnx.load(tmp_path / "int8.onnx"), [{"x": x}])["a"]
    np.testing.assert_allclose(found, (x @ matrix(32, 8)).ravel(), atol=0.1)
    assert 0 < result.error < 0.05


def test_quantize_never_writes_over_what_it_reads(tilewright, files):
    before = files[0].read_bytes()
    assert "would be lost" in tilewright.refusal("quantize", *files[:-1], files[0])
    assert "would hold an ONNX model" in tilewright.refusal("quantize", *files[:-1], files[2])
    assert "is a folder" in tilewright.refusal("quantize", *files[:-1], files[0].parent)
    assert "--samples" in tilewright.refusal("quantize", files[0], *files[3:])
    assert files[0].read_bytes() == before


def test_quantize_names_its_extra(tilewright, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "quantising needs ONNX Runtime; install it with" in tilewright.refusal("quantize", *files)
