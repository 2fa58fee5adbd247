"""`--precision bf16` is only ever asked for, and every command that uses it says what it costs."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.engine.importers.onnx.blocked_cases import FewBits
from tests.small_models import WEIGHTS, dense_input, write_dense
from tilewright.api.session import precisions
from tilewright.targets.host import host_target

needs_bf16 = pytest.mark.skipif("bf16" not in precisions(host_target()), reason="the CPU lacks bf16")
ROWS = 2
"""So few that the kernel waits for its weights, and bf16 is the faster on every CPU."""


@pytest.fixture
def dense(tmp_path):
    write_dense(tmp_path / "dense.onnx", ROWS)
    return tmp_path / "dense.onnx"


@pytest.fixture
def files(tmp_path):
    np.savez(tmp_path / "in.npz", x=dense_input(ROWS))
    return "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"


def test_float32_is_the_default_and_adds_nothing(tilewright, dense, files):
    result = tilewright.json("run", dense, *files)
    assert (result["precision"], result["added_error"]) == ("float32", None)


def test_a_target_without_the_instructions_refuses_bf16(tilewright, dense):
    assert "has no instructions for bf16" in tilewright.refusal(
        "inspect", dense, "--target", "x86-64-v3", "--precision", "bf16"
    )


@needs_bf16
def test_run_rounds_the_factors_and_reports_the_error_on_the_given_inputs(tilewright, dense, files):
    result = tilewright.json("run", dense, *files, "--precision", "bf16")
    x, weights = (array.astype(ml_dtypes.bfloat16).astype(np.float64) for array in (dense_input(ROWS), WEIGHTS))
    rounded, exact = np.maximum(x @ weights, 0), np.maximum(dense_input(ROWS) @ WEIGHTS, 0)
    np.testing.assert_allclose(np.load(files[-1])["y"], rounded, atol=1e-4)
    assert result["added_error"] == pytest.approx(np.abs(rounded - exact).max() / exact.max(), rel=0.01)


@needs_bf16
@pytest.mark.parametrize("command", ["bench", "tune"])
def test_timing_commands_state_the_error(tilewright, dense, command):
    said = tilewright(command, dense, "--budget", 0.5, "--precision", "bf16").stdout
    assert "On random inputs, bf16 changes the outputs by up to 0.00" in said


@needs_bf16
def test_an_export_carries_its_error(tilewright, dense, tmp_path):
    said = tilewright("export", dense, "--output", tmp_path / "library", "--precision", "bf16").stdout
    error = json.loads((tmp_path / "library/manifest.json").read_text())["models"][0]["added_error"]
    assert 1e-4 < error < 1e-2
    assert f"{error:.2g}" in said
    assert f"{error:.2g}" in (tmp_path / "library/report.md").read_text()


def test_the_error_of_a_library_that_cannot_run_here_is_not_made_up(tilewright, dense, tmp_path):
    other = "x86-64-v4" if host_target().architecture == "aarch64" else "aarch64-linux"
    features = '"+avx512f", "+avx512bw", "+avx512bf16"' if other == "x86-64-v4" else '"+neon", "+bf16"'
    (tmp_path / "other.toml").write_text(f'base = "{other}"\nfeatures = [{features}]')
    options = "--target", tmp_path / "other.toml", "--precision", "bf16"
    assert "bf16 adds is not measured" in tilewright("export", dense, "-o", tmp_path / "library", *options).stdout
    assert json.loads((tmp_path / "library/manifest.json").read_text())["models"][0]["added_error"] is None


def test_int8_rounds_the_rows_of_packed_weights_and_reports_the_error(tilewright, tmp_path, files):
    weights = FewBits(64, 24)
    onnx.save(weights.case(x := weights.data(3)).model, tmp_path / "packed.onnx")
    np.savez(files[1], x0=x)
    result = tilewright.json("run", tmp_path / "packed.onnx", *files, "--precision", "int8")
    rounded, exact = weights.rounded(x) @ weights.matrix, x @ weights.matrix
    np.testing.assert_allclose(np.load(files[-1])["y0"], rounded, atol=1e-4)
    assert result["added_error"] == pytest.approx(np.abs(rounded - exact).max() / np.abs(exact).max(), rel=0.01)


@pytest.mark.parametrize("target", ["host", "cortex-m4"])
def test_int8_on_a_float_model_points_to_the_quantiser(tilewright, dense, target):
    assert "tilewright quantize" in tilewright.refusal("inspect", dense, "--precision", "int8", "--target", target)


def test_quantize_writes_only_weights_without_samples(tilewright, dense, tmp_path):
    options = "--weights", 8, "--output", tmp_path / "small.onnx"
    assert "--weights takes no samples" in tilewright.refusal("quantize", dense, *options, "--max-error", 0.1)
    assert "1 layer in 8 bits and blocks of 16" in tilewright("quantize", dense, *options, "--block-size", 16).stdout
    assert onnx.load(tmp_path / "small.onnx").graph.node[0].op_type == "MatMulNBits"
