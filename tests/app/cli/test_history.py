"""Runs and exports are listed and compared, and going back to one gives its bytes again."""

import json
import shutil

import numpy as np
import pytest

from tests.app.studio.models import write_convolutions
from tests.engine.importers.tflite.files import write_signatures
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright import Schedule, UserError, load
from tilewright.records.database import Records
from tilewright.records.entries import Key, Run, Trial
from tilewright.targets import load_target

ONE = ("--threads", 1)

pytestmark = pytest.mark.usefixtures("workers_on_demand")


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def find_plain_loops_fastest(path, place=0, **machine):
    """As a tuning that is luckier than any real one. Returns the kernel's name."""
    with load(path, **machine) as model, Records() as records:
        kernel = model.kernels[place]
        records.add(Trial(kernel._workload, model._model.key, Schedule().to_json(), "ok", 1e-9, rule="lucky"))
        return kernel.name


def test_going_back_gives_an_exports_bytes_again_and_leaving_loses_nothing(tilewright, tmp_path):
    model = write_convolutions(tmp_path / "net.onnx")

    def export(name, *flags):
        tilewright("export", model, "-o", tmp_path / name, *flags)
        return files_of(tmp_path / name)

    assert tilewright.json("history", model) == []
    first = export("first", *ONE)
    changed = find_plain_loops_fastest(model, 1, threads=1)
    second = export("second", *ONE)
    assert first["libnet.so"] != second["libnet.so"]
    entries = tilewright.json("history", model)
    assert [(x["number"], x["kind"], x["folder"], x["library_bytes"]) for x in entries] == [
        (1, "export", str(tmp_path / "first"), len(first["libnet.so"])),
        (2, "export", str(tmp_path / "second"), len(second["libnet.so"])),
    ]

    compared = tilewright.json("history", model, "--compare", 1, 2)
    (change,) = compared["changes"]
    assert (change["names"][0], change["second"]["rule"], change["second"]["measured"]) == (changed, "lucky", True)
    assert change["second"]["time"] == pytest.approx(1e-9 * len(change["names"])) and compared["unchanged"] >= 2
    assert change["cost"] == pytest.approx(entries[1]["latency"] - entries[0]["latency"])
    assert changed in tilewright("history", model, "--compare", 1, 2).stdout

    assert "export, in use" in tilewright("history", model, "--go-back", 1).stdout
    assert export("back") == first
    assert export("on two threads", "--threads", 2)["libnet.so"] != first["libnet.so"]
    tilewright("history", model, "--leave")
    assert export("again", *ONE) == second


def test_a_microcontrollers_export_comes_back_with_its_pinned_buffer(tilewright, dense, tmp_path):
    (profile := tmp_path / "two.toml").write_text('base = "cortex-m4"\npools = [{ name = "a" }, { name = "b" }]\n')
    tilewright("export", dense, "--target", profile, "-o", tmp_path / "first", "--pin", "y=b")
    find_plain_loops_fastest(dense, target=profile)
    tilewright("history", dense, "--go-back", 1)
    tilewright("export", dense, "--target", profile, "-o", tmp_path / "back")
    assert files_of(tmp_path / "back") == files_of(tmp_path / "first")


@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs qemu-system-arm")
def test_an_export_with_no_device_compares_with_counts_from_qemu(tilewright, tmp_path):
    model = write_dense(tmp_path / "dense.onnx", 2)
    tilewright("export", model, "--target", "cortex-m4", "-o", tmp_path / "untuned")
    with load(model, target="cortex-m4") as opened:
        (kernel,) = opened.kernels
        first, plain = kernel.measure(kernel.schedule), kernel.measure(Schedule())
        kernel.pin(Schedule())
        differences = opened.compare(1)
    assert (differences.changes[0].cost, differences.speedup) == (plain - first, pytest.approx(first / plain))


def test_every_signature_goes_back_with_its_export(tilewright, tmp_path):
    model, shape = write_signatures(tmp_path / "net.tflite", 2), ("--shape", "codes=2x2")
    tilewright("export", model, *shape, *ONE, "-o", tmp_path / "out")
    tilewright("history", model, *shape, "--go-back", 1)
    assert tilewright.json("history", model, *shape, "--signature", "decode")[0]["in_use"]


def test_in_python_a_pin_holds_beside_an_earlier_plan_and_tuning_leaves_it(tmp_path):
    path = write_convolutions(tmp_path / "net.onnx")
    with load(path, threads=1) as model:
        model.export(tmp_path / "first")
        before = [kernel.schedule for kernel in model.kernels]
        find_plain_loops_fastest(path, 0, threads=1)
        assert [change.second.schedule for change in model.compare(1).changes] == [Schedule()]
        model.go_back(1)
        model.kernels[-1].pin(Schedule())
    with load(path, threads=1) as model:
        assert [kernel.schedule for kernel in model.kernels] == [*before[:-1], Schedule()]
        with pytest.warns(UserWarning, match="had gone back"):
            model.tune(0.1)
        assert [(entry.kind, entry.in_use) for entry in model.history()] == [("export", False), ("run", False)]
        assert model.compare(2).changes == ()
    with load(path, threads=2) as model, pytest.raises(UserError, match="threads=1"):
        model.go_back(1)


def test_a_colleague_gets_the_history_but_no_path_and_no_return(tilewright, dense, tmp_path):
    tilewright("export", dense, *ONE, "-o", tmp_path / "secret folder")
    tilewright("history", dense, "--go-back", 1)
    tilewright("records", "export", shared := tmp_path / "shared.json")
    assert "secret" not in shared.read_text()

    document = json.loads(shared.read_text())
    (plan,) = document["plans"]
    plan["document"]["private"] = {"folder": "/", "cc": "a command of theirs"}
    document["plans"].append(plan | {"created": 5, "document": plan["document"] | {"plan": {"a": None}}})
    shared.write_text(json.dumps(document))
    tilewright("records", "import", shared, *(theirs := ("--db", tmp_path / "theirs.db")))
    (entry,) = tilewright.json("history", dense, *theirs)
    assert (entry["imported"], entry["in_use"], entry["folder"]) == (True, False, None)
    tilewright("history", dense, "--go-back", 1, *theirs)
    np.savez(tmp_path / "in.npz", x=dense_input())
    tilewright("run", dense, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz", *theirs)
    assert_is_dense_of(np.load(tmp_path / "out.npz")["y"], dense_input())


def test_a_killed_run_is_listed_for_its_own_shapes_and_has_no_plan_to_go_back_to(tilewright, dense, tmp_path):
    with load(dense) as model, Records() as records:
        run = records.begin_run(Run("dense", "host", key := Key(load_target("host").isa, "another", 1), 60))
        records.add(Trial(model.kernels[0]._workload, key, Schedule().to_json(), "ok", 1.0, run=run.id))
    assert "unfinished run" in tilewright("history", dense).stdout
    assert "ended before it had a plan" in tilewright("history", dense, "--compare", 1, 0).stdout
    assert "no earlier plan" in tilewright.refusal("history", dense, "--go-back", 1)
    assert "it has 1 to 1" in tilewright.refusal("history", dense, "--compare", 1, 7)
    (tmp_path / "other").mkdir()
    assert tilewright.json("history", write_dense(tmp_path / "other" / "dense.onnx", 5)) == []


def test_an_export_makes_no_database_that_was_named_and_is_not_there(tilewright, dense, tmp_path, data_folder):
    tilewright("export", dense, "-o", tmp_path / "out", "--db", tmp_path / "typo.db")
    assert not (tmp_path / "typo.db").exists()
    shutil.rmtree(data_folder, ignore_errors=True)
    data_folder.write_text("not a folder")
    tilewright("export", dense, "-o", tmp_path / "out")
