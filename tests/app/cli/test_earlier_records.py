"""What the first release stored, after it tuned a model on two threads and had its second kernel pinned."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.processes import ROOT
from tilewright.devices import cpu
from tilewright.targets.profiles import load_target
from tilewright_resources.examples.network import Network

FORMATS = ROOT / "tests/engine/records/formats"
STORED = json.loads((FORMATS / "tuned-1.json").read_bytes())
(PLAN,), (PIN,) = STORED["plans"], STORED["pins"]
SCHEDULES = PLAN["document"]["schedules"] | {PIN["workload"]: PIN["schedule"]}
TARGET = ("--target", "x86-64-v3")


@pytest.fixture
def model(tmp_path):
    net = Network("layers")
    x = net.input("x", (8, 24))
    for shape in ((24, 32), (32, 16)):
        x = net.node("Relu", net.node("MatMul", x, net.weights(shape, 0.2)))
    onnx.save(net.finish("y", (8, 16)), tmp_path / "layers.onnx")
    return tmp_path / "layers.onnx"


@pytest.fixture(params=["db", "json"])
def db(request, tilewright, tmp_path):
    if request.param == "db":
        shutil.copy(FORMATS / "tuned-1.db", tmp_path / "old.db")
    else:
        tilewright("records", "import", FORMATS / "tuned-1.json", "--db", tmp_path / "old.db")
    return "--db", tmp_path / "old.db"


def test_they_open_whole_and_serve_their_model_with_no_time_taken_for_current(tilewright, model, db, tmp_path):
    tilewright("records", "export", tmp_path / "again.json", *db)
    assert json.loads((tmp_path / "again.json").read_bytes()) == STORED
    assert [trial["stale"] for trial in tilewright.json("records", "list", *db)] == [True] * len(STORED["trials"])
    assert tilewright("records", "list", *db).stdout.count("ok (stale)") == len(STORED["trials"])
    figures = tilewright.json("inspect", model, *TARGET, *db)
    assert {kernel["workload"]: kernel["schedule"] for kernel in figures["kernels"]} == SCHEDULES
    assert [kernel["pinned"] for kernel in figures["kernels"]] == [False, True]
    assert {(k["measured"], k["stale"], k["first_time"]) for k in figures["kernels"]} == {(False, True, None)}
    assert (figures["threads"], figures["measured"]) == (2, False)
    assert figures["latency"] != PLAN["seconds"]
    exported = tilewright("export", model, *TARGET, *db, "--output", tmp_path / "out", "--json")
    assert "Another release timed 2 of them" in exported.stderr
    assert json.loads(exported.stdout)["models"][0]["latency"]["device"] is None


def test_they_serve_the_same_model_under_another_name(tilewright, model, db):
    figures = tilewright.json("inspect", model.rename(model.with_stem("retrained")), *TARGET, *db)
    assert {kernel["workload"]: kernel["schedule"] for kernel in figures["kernels"]} == SCHEDULES
    assert figures["threads"] == 2


@pytest.mark.parametrize("db", ["db"], indirect=True)
def test_a_tuning_checks_and_times_their_schedules_again(tilewright, model, db, tmp_path, monkeypatch):
    if reason := cpu.obstacle(load_target("x86-64-v3")):
        pytest.skip(f"this CPU lacks what the records are for: {reason}")
    monkeypatch.setattr(cpu, "cpu_identity", lambda: PLAN["device"])
    monkeypatch.setattr("tilewright.tuning.task.Task.has_room", False)
    (figures,) = tilewright.json("tune", model, *TARGET, *db, "--budget", "1h")["models"]
    assert figures["measured"] and [kernel["pinned"] for kernel in figures["kernels"]] == [False, True]
    new = [trial for trial in tilewright.json("records", "list", *db) if not trial["stale"]]
    assert {trial["status"] for trial in new} == {"ok"}
    assert all(each in [(trial["workload"], trial["schedule"]) for trial in new] for each in SCHEDULES.items())
    x = np.random.default_rng(0).normal(size=(8, 24)).astype("f4")
    np.savez(tmp_path / "in.npz", x=x)
    tilewright("run", model, *TARGET, *db, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz")
    (expected,) = ReferenceEvaluator(str(model)).run(None, {"x": x})
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], expected, atol=1e-5)


def test_their_run_is_in_the_history_and_can_be_gone_back_to(tilewright, model, db):
    (run,) = tilewright.json("history", model, *db)
    (stored,) = STORED["runs"]
    assert (run["kind"], run["target"], run["threads"], run["has_plan"]) == ("run", "x86-64-v3", 2, True)
    assert run["latency"] == (PLAN["seconds"] or stored["best_seconds"])
    tilewright("history", model, *db, "--go-back", 1)
    kernels = tilewright.json("inspect", model, *TARGET, *db)["kernels"]
    assert {kernel["workload"]: kernel["schedule"] for kernel in kernels} == PLAN["document"]["schedules"]
    tilewright("history", model, *db, "--leave")
    kernels = tilewright.json("inspect", model, *TARGET, *db)["kernels"]
    assert {kernel["workload"]: kernel["schedule"] for kernel in kernels} == SCHEDULES
