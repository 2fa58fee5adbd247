"""The overview, beside the export, the firmware and the runtimes that it speaks of."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright
from tests.engine.back_ends.small_cores import layers
from tests.firmware import programs, run_firmware
from tests.small_models import WEIGHTS, dense_input, write_dense, write_long_running
from tilewright.api import overview
from tilewright.api.model import open_models
from tilewright.api.options import Machine, Source
from tilewright.api.overview import estimate
from tilewright.api.race import PEERS, in_turns
from tilewright.api.running import Timing
from tilewright.api.session import Session
from tilewright_resources.examples.network import Network

BRIEFLY = 0.01


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with Session(tmp_path_factory.mktemp("overview") / "records.db") as session:
        yield session


def opened(session, path, target="host"):
    return open_models(session, [Source(path)], Machine(str(target), threads=1))[0]


def test_it_is_of_the_library_that_an_export_writes(tmp_path):
    with tilewright.load(write_dense(tmp_path / "dense.onnx"), threads=1) as model:
        found, manifest = model.overview({"x": dense_input()}, budget=BRIEFLY), model.export(tmp_path / "out")
    assert (found.basis, found.rival, found.agrees, found.next_step.action) == ("library", "ONNX Runtime", True, "tune")
    assert found.speedup == found.rival_latency / found.latency
    file_bytes, (ram, flash) = (tmp_path / "out" / manifest["library"]).stat().st_size, usages(found)
    assert flash.bytes == found.footprint.library_bytes == pytest.approx(file_bytes, abs=256)
    assert flash.parts["weights"] >= WEIGHTS.nbytes
    assert ram.bytes == 4 * 24 * (48 + 40) + sum(pool["bytes"] for pool in manifest["pools"])
    assert [(layer.kind, layer.time) for layer in found.layers] == [("Matrix products", pytest.approx(found.latency))]


def usages(found):
    return found.footprint.ram, found.footprint.flash


def test_outputs_that_differ_come_before_tuning(tmp_path):
    with tilewright.load(path := write_dense(tmp_path / "dense.onnx"), threads=1) as model:
        other = onnx.load(path)
        (weights,) = other.graph.initializer
        weights.CopyFrom(numpy_helper.from_array(2 * WEIGHTS, weights.name))
        onnx.save(other, path)
        found = model.overview(budget=BRIEFLY)
    assert (found.agrees, found.next_step.action) == (False, "check")
    assert found.comparison.outputs[0].error == pytest.approx(0.5)


def test_onnx_runtime_runs_the_same_cut(tmp_path):
    path = write_long_running(tmp_path / "waves.onnx")
    with tilewright.load(path, cut_inputs=["stem/MatMul_0_output"], threads=1) as model:
        found = model.overview(budget=BRIEFLY)
    assert found.speedup and found.agrees


def test_times_that_vary_widely_are_said_to(tmp_path, monkeypatch):
    timings = {"tilewright": Timing(1e-3, 0.95e-3, 9e-3, 9), "onnxruntime": Timing(3e-3, 1.4e-3, 9e-3, 9)}
    monkeypatch.setattr(overview, "in_turns", lambda *_: timings)
    monkeypatch.setattr(overview, "open_peer", lambda *_: None)
    with tilewright.load(write_dense(tmp_path / "dense.onnx"), threads=1) as model:
        found = model.overview(budget=BRIEFLY)
    assert found.disturbed and found.speedup == pytest.approx(3)


def test_a_runtime_that_is_not_installed_is_named_with_its_command(session, tmp_path, monkeypatch):
    monkeypatch.setitem(PEERS, "onnxruntime", replace(PEERS["onnxruntime"], module="no_such_runtime"))
    found = estimate(opened(session, write_dense(tmp_path / "dense.onnx")))
    assert found.no_rival == found.no_comparison == "ONNX Runtime is not installed."
    assert "onnxruntime" in found.install and found.speedup is found.agrees is None


def test_the_runtimes_take_turns_and_a_slow_model_takes_fewer(session, tmp_path):
    model, order = opened(session, write_dense(tmp_path / "dense.onnx")), []
    timers = {name: lambda _, name=name: order.append(name) or [len(order)] for name in "ab"}
    timings = in_turns(model, timers, 1, lambda *_: None)
    assert "".join(order) == "ab" * 5 and (timings["a"].median, timings["b"].median) == (5, 6)
    assert in_turns(model, timers, 1, lambda *_: None, patience=-1)["a"].runs == 2


@pytest.mark.parametrize(
    ("flash", "fits", "step"),
    [(WEIGHTS.nbytes // 2, ("tight", "over"), "memory"), (1 << 20, ("tight", "fits"), "device")],
)
def test_a_target_that_cannot_run_here_has_estimates_beside_its_limits(session, tmp_path, flash, fits, step):
    """Its inputs lie in no pool, and are alone more than the RAM."""
    pools = f'[{{name = "ram", limit = 4000}}, {{name = "rom", kind = "constant", limit = {flash}}}]'
    (tmp_path / "board.toml").write_text(f'format = 1\nbase = "aarch64-linux"\ncores = 1\npools = {pools}\n')
    found = estimate(opened(session, write_dense(tmp_path / "dense.onnx"), tmp_path / "board.toml"))
    if not found.obstacle:
        pytest.skip("this CPU lacks nothing of AArch64")
    assert found.basis == "estimate" and "cannot run board" in found.obstacle and found.speedup is None
    assert not found.fits
    assert tuple(usage.fit for usage in usages(found)) == fits and found.next_step.action == step
    assert [usage.limit for usage in usages(found)] == [4000, flash]


@pytest.mark.parametrize("target", ["cortex-m55", "rv32imac"])
def test_ram_and_flash_are_no_less_than_a_firmware_finds_and_little_more(target, tmp_path):
    if missing := [program for program in programs(target) if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not installed")
    network = layers.Network((1, 12, 12, 4)).conv(8).depthwise()
    with tilewright.load(network.save(tmp_path), target=target, device="qemu") as model:
        found, profile = model.overview(), model.profile()
        model.export(tmp_path / "package", name="model")
    real, (ram, flash) = run_firmware(target, tmp_path / "package", [[network.input(0)]], tmp_path), usages(found)
    assert (found.basis, found.unit, found.agrees, found.speedup) == ("library", "instructions", True, None)
    assert found.latency == pytest.approx(real.instructions, rel=0.01) == pytest.approx(profile.total, rel=0.05)
    assert real.stack_bytes <= ram.parts["stack"] <= real.stack_bytes + 32
    assert real.errors == pytest.approx([0, 0], abs=0.02) and found.footprint.to_json() == real.stated
    assert flash.parts["weights"] == real.weight_bytes


def test_each_kind_of_layer_is_told_apart(session, tmp_path):
    net = Network("kinds")
    image, rows = (net.input(name, shape) for name, shape in (("image", (1, 8, 8, 8)), ("rows", (8, 64))))
    ends = {
        "Convolutions": net.conv(image, (8, 8), 3),
        "Depthwise convolutions": net.conv(image, (8, 8), 3, groups=8),
        "Pooling": net.node("MaxPool", image, kernel_shape=[2, 2]),
        "Matrix products": net.dense(rows, 64, 8),
        "Softmax": net.node("Softmax", rows),
        "Normalisation": net.node("LayerNormalization", rows, net.constant(np.arange(64))),
        "Reductions": net.node("ReduceMax", rows),
        "Element-wise": net.node("Tanh", rows),
        "Copies": net.node("Transpose", rows),
    }
    onnx.save(net.finish("y", (64, 8)), path := tmp_path / "kinds.onnx")
    for kind, end in ends.items():
        source = Source(path, cut_outputs=("y" if kind == "Copies" else end,))
        (model,) = open_models(session, [source], Machine(threads=1))
        assert estimate(model).layers[0].kind == kind
