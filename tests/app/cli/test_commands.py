import json
import subprocess

import numpy as np
import pytest

from tests.processes import PYTHON, run
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright import load
from tilewright_app import cli
from tilewright_resources.loader import Library


@pytest.fixture(scope="module")
def tuned(tilewright, tmp_path_factory):
    """A folder with a model, its records and its export, and what `tune` said."""
    folder = tmp_path_factory.mktemp("tuned")
    model = write_dense(folder / "dense.onnx")
    options = ["--threads", 1, "--db", folder / "r.db", "--export", folder / "out", "--name", "my net"]
    return folder, tilewright.json("tune", model, "--budget", 4, *options)


def test_tuning_exports_a_library_that_a_plain_c_program_links(tuned):
    folder, _ = tuned
    dense_input().tofile(folder / "x.bin")
    (folder / "main.c").write_text(
        """#include <stdio.h>
        #include <stdlib.h>
        #include "my_net.h"
        static float x[24 * 48], y[24 * 40];
        int main(void) {
            my_net_inputs inputs = {x};
            my_net_outputs outputs = {y};
            my_net_pools pools = {aligned_alloc(64, 1 << 20)};
            if (!fread(x, sizeof x, 1, stdin) || my_net_run(&inputs, &outputs, &pools)) return 1;
            return !fwrite(y, sizeof y, 1, stdout);
        }"""
    )
    out = folder / "out"
    subprocess.run(["cc", "main.c", f"-I{out}", f"-L{out}", "-lmy_net", f"-Wl,-rpath,{out}"], cwd=folder, check=True)
    printed = subprocess.run([folder / "a.out"], input=dense_input().tobytes(), capture_output=True, check=True).stdout
    assert_is_dense_of(np.frombuffer(printed, np.float32).reshape(24, 40), dense_input())


@pytest.mark.usefixtures("impatient")
def test_a_search_with_nothing_more_to_gain_ends_early_and_says_so(tilewright, dense):
    assert "ended early" in tilewright("tune", dense, "--budget", "1h", "--threads", 1).stderr
    with load(dense, threads=1) as model:
        assert not model.settled and model.tune(3600) > 0 and model.settled


def test_the_records_hold_each_trial_that_tuning_reported(tilewright, tuned):
    folder, said = tuned
    trials = tilewright.json("records", "list", "--db", folder / "r.db")
    assert len(trials) == said["trials"] > 0
    assert {(trial["model"], trial["threads"]) for trial in trials} == {("dense", 1)}
    assert tilewright.json("records", "list", "--db", folder / "r.db", "--limit", 1) == trials[-1:]
    assert "MatMul" in tilewright("records", "list", "--db", folder / "r.db").stdout


def test_records_carry_a_tuning_to_another_database_which_exports_the_same_bytes(tilewright, tuned, tmp_path):
    folder, said = tuned
    tilewright("records", "export", tmp_path / "r.json", "--db", folder / "r.db")
    assert tilewright.json("records", "import", tmp_path / "r.json")["trials"] == said["trials"]
    result = tilewright("export", folder / "dense.onnx", "--output", tmp_path / "out", "--name", "my net")
    assert f"1 thread, float32, {said['device']}" in result.stderr
    assert (tmp_path / "out/libmy_net.so").read_bytes() == (folder / "out/libmy_net.so").read_bytes()


def test_inspect_shows_estimates_until_a_model_is_tuned_and_writes_nothing(tilewright, tuned, data_folder):
    folder, said = tuned
    before = tilewright.json("inspect", folder / "dense.onnx")
    assert before["inputs"] == [{"name": "x", "dtype": "float32", "shape": [24, 48], "quantization": None}]
    assert before["flops"] == 2 * 24 * 48 * 40 + 24 * 40
    assert not before["measured"]
    assert sum(kernel["share"] for kernel in before["kernels"]) == pytest.approx(1)
    assert not data_folder.exists()
    after = tilewright("inspect", folder / "dense.onnx", "--db", folder / "r.db").stdout
    assert "Measured latency" in after
    assert said["models"][0]["kernels"][0]["workload"][:8] in after


def test_run_takes_its_shapes_from_the_inputs(tilewright, dynamic, tmp_path):
    np.savez(tmp_path / "in.npz", dense_input(5))
    tilewright("run", dynamic, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "résultat")
    assert_is_dense_of(np.load(tmp_path / "résultat")["y"], dense_input(5))


def test_a_graph_is_cut_at_named_tensors(tilewright, dense, tmp_path):
    x = dense_input()[:, :40]
    np.savez(tmp_path / "in.npz", x)
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    tilewright("run", dense, "--cut-input", "stem/MatMul_0_output", *files)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], np.maximum(x, 0))


def test_a_library_holds_a_function_for_each_model_and_shape(tilewright, dynamic, tmp_path):
    other = write_dense(tmp_path / "2nd.onnx", rows="n")
    manifest = tilewright.json("export", dynamic, other, "--shape", "x=1x48,3x48", "-o", tmp_path / "out", "--cc", "cc")
    assert manifest == json.loads((tmp_path / "out/manifest.json").read_bytes())
    names = [model["name"] for model in manifest["models"]]
    assert [name[-5:] for name in names] == ["_1x48", "_3x48"] * 2
    with Library(tmp_path / "out") as library:
        for name, rows in zip(names, [1, 3, 1, 3], strict=True):
            assert_is_dense_of(library.model(name).run([dense_input(rows)])["y"], dense_input(rows))


def test_bench_times_both_runtimes_in_one_run(tilewright, dense):
    result = tilewright.json("bench", dense, "--against", "onnxruntime", "--budget", 0.5, "--threads", 1)
    ours, theirs = result["timings"]["tilewright"], result["timings"]["onnxruntime"]
    assert 0 < ours["fastest"] <= ours["median"] <= ours["slowest"]
    assert result["speedup"] == theirs["median"] / ours["median"]


def test_check_finds_a_model_in_agreement_with_its_reference(tilewright, dense):
    assert "Agrees with ONNX Runtime" in tilewright("check", dense).stdout


def test_plan_places_a_table_of_buffers_without_overlaps(tilewright, tmp_path):
    (tmp_path / "B.CSV").write_text("id,lower,upper,size\n1,0,2,600\n2,1,3,400\n3,2,4,600\n")
    buffers = tilewright.json("plan", tmp_path / "B.CSV", "--capacity", "1KiB", "--budget", "10m")["buffers"]
    assert [(b["name"], b["bytes"]) for b in buffers] == [("1", 600), ("2", 400), ("3", 600)]
    one, two, three = (set(range(b["offset"], b["offset"] + b["bytes"])) for b in buffers)
    assert two.isdisjoint(one | three)
    assert max(one | two | three) < 1024
    assert "1 bytes short" in tilewright("plan", tmp_path / "B.CSV", "--capacity", 999, status=2).stderr


def test_plan_keeps_a_pinned_buffer_in_its_pool(tilewright, tmp_path):
    profile = tmp_path / "two.toml"
    profile.write_text('base = "host"\n[[pools]]\nname = "near"\n[[pools]]\nname = "far"\n')
    model = ["example:cnn", "--cut-output", "block.0/Relu_3_output", "--target", profile]
    free = next(b for b in tilewright.json("plan", *model)["buffers"] if b["kind"] != "constant")
    other = {"near": "far", "far": "near"}[free["pool"]]
    pinned = tilewright.json("plan", *model, "--pin", f"{free['name']}={other}")["buffers"]
    assert [b["pool"] for b in pinned if b["name"] == free["name"]] == [other]


def test_devices_lists_this_cpu_and_tests_it(tilewright, data_folder):
    assert "local" in [device["name"] for device in tilewright.json("devices")]
    assert "right result" in tilewright("devices", "test").stdout
    assert [file.name for file in data_folder.iterdir()] == ["devices.json"]


def test_a_model_in_place_of_a_command_opens_the_studio(tilewright, dynamic, monkeypatch):
    opened = []
    monkeypatch.setattr("tilewright_app.studio.main.run", lambda *arguments: opened.append(arguments))
    tilewright()
    tilewright("--threads", 1, dynamic, "--shape", "x=2x48")
    (nothing, _, _), ((source,), machine, _) = opened
    assert (nothing, source.path, source.shapes, machine.threads) == ([], dynamic, {"x": (2, 48)}, 1)


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (["tilewright", "tilewright_app.cli"], ["numpy", "rich"]),
        ([f"tilewright_app.cli.{name}" for name in cli.COMMANDS], ["PySide6", "xgboost", "onnxruntime"]),
    ],
)
def test_the_command_line_imports_only_what_it_needs(modules, unwanted):
    loaded = run(*PYTHON, f"import sys, {', '.join(modules)}; print(*sys.modules)").stdout.split()
    assert modules[-1] in loaded
    assert not set(unwanted) & set(loaded)
