"""Node as the device of `wasm32`, and life without it."""

import numpy as np
import pytest

import tilewright
from tests.engine.build.test_preparing import convolution
from tests.small_models import assert_is_dense_of, dense_input, write_dense, write_text
from tilewright.api import device_list
from tilewright.devices.catalogue import find_device
from tilewright.errors import UserError
from tilewright.planning.space import Space
from tilewright.targets import load_target


def test_a_model_is_measured_run_checked_and_profiled_in_node(tmp_path):
    with tilewright.load(write_dense(tmp_path / "dense.onnx"), target="wasm32", db=tmp_path / "records.db") as model:
        (kernel,) = model.kernels
        assert kernel.measure(kernel.schedule) > 0
        assert_is_dense_of(model.run(dense_input())["y"], dense_input())
        assert model.check().agrees
        assert model.profile(budget=0.01).calls
        assert model.overview(budget=0.01).latency > 0
        manifest = model.export(tmp_path / "out", "selftest")
    assert manifest["models"][0]["latency"]["device"].startswith("Node on ")
    assert tilewright.self_test(tmp_path / "out").passed


def test_the_module_makes_the_weights_that_are_not_stored(tmp_path):
    case = convolution(16, 16)
    (path := tmp_path / "tiled.onnx").write_bytes(case.model.SerializeToString())
    with tilewright.load(path, target="wasm32") as model:
        (kernel,) = model.kernels
        kernel.pin(Space(kernel._workload, load_target("wasm32"), 1).realise({"variant": "winograd 4x4"}).schedule)
        case.check(list(model.run(**case.inputs).values()))
        pools = model.export(tmp_path / "out")["owned_pools"]
    assert [pool["kind"] for pool in pools] == ["constant", "prepared"]


def test_a_decoder_is_rewound_and_its_statuses_are_errors_in_python(package):
    path = package.with_name("decoder.onnx")
    with tilewright.load(path, target="wasm32", context=8, db=package.with_name("records.db")) as model:
        first = model.run(np.array([[1, 2, 3, 4, 5]]))["logits"]
        with pytest.raises(UserError, match="no room for these tokens"):
            model.run(np.array([[1, 2, 3, 4]]))
        with pytest.raises(UserError, match="cannot keep 6"):
            model.rewind(6)
        model.rewind(4)
        np.testing.assert_allclose(model.run(np.array([[5]]))["logits"], first, atol=1e-5)


def test_node_runs_only_webassembly():
    assert find_device(None, load_target("wasm32")).name == "node"
    assert ("node", "wasm32") in [(entry.name, entry.target) for entry in device_list.entries()]
    with pytest.raises(UserError, match="give --target wasm32"):
        find_device("node", load_target("host"))


def test_without_node_an_export_is_unchecked_and_a_run_says_what_to_install(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        path = write_dense(tmp_path / "dense.onnx", rows=5)
        with tilewright.load(path, target="wasm32", db=tmp_path / "records.db") as model:
            model.export(tmp_path / "out")
            with pytest.raises(UserError, match="install Node"):
                model.run(dense_input(5))
    assert "not checked: program 'node' is not on the PATH" in (tmp_path / "out" / "report.md").read_text()
    assert tilewright.self_test(tmp_path / "out").passed


def test_a_library_beyond_four_gigabytes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # so that no check needs that much
    path = write_text(tmp_path / "wide.onnx", "(float[n] x) => (float[n] y) { y = Neg(x) }")
    sizes = {"shapes": {"x": [range(1, (1 << 29) + 1)]}, "typical": {"x": [8]}}
    model = tilewright.load(path, target="wasm32", db=tmp_path / "records.db", **sizes)
    with model, pytest.raises(UserError, match="WebAssembly has 4 GiB"):
        model.export(tmp_path / "out")
