"""`tilewright build`, and the same from Python."""

import contextlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

import onnx
import pytest

import tilewright as library
from tests import processes
from tests.app.studio.models import write_padded
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright.api.projects.build import Build
from tilewright.api.projects.file import Project
from tilewright.api.projects.lock import lock_text
from tilewright.tuning.events import TrialEnded
from tilewright_app import cli
from tilewright_resources.examples.network import Network
from tilewright_resources.loader import Library

PROJECT = """\
format = 1
name = "app"
output = "out"
{}
[[models]]
path = "dense.onnx"
shape = {{ x = "5x48" }}
"""
FORMAT_1 = Path(__file__).with_name("format_1")

pytestmark = pytest.mark.usefixtures("workers_on_demand")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def lock_of(path):
    return path.with_name(f"{path.name}.lock")


def kernels(path):
    return [kernel for model in json.loads(lock_of(path).read_text())["models"] for kernel in model["kernels"]]


def write_project(folder, keys=""):
    folder.mkdir(exist_ok=True)
    write_dense(folder / "dense.onnx", "batch")
    (folder / "app.tilewright").write_text(PROJECT.format(keys))
    return folder / "app.tilewright"


def copied(path, folder):
    return shutil.copytree(path.parent, folder, ignore=shutil.ignore_patterns("out")) / path.name


def assert_runs(folder):
    (y,) = Library(folder).model().run([dense_input(5)]).values()
    assert_is_dense_of(y, dense_input(5))


@pytest.fixture(scope="module")
def tuned(tilewright, tmp_path_factory):
    """It leaves the target and the threads to this computer."""
    path = write_project(tmp_path_factory.mktemp("tuned") / "my prøject")
    manifest = tilewright.json("build", path, "--budget", 0.1, "--db", path.parent.with_name("records.db"))
    assert manifest == json.loads((path.parent / "out" / "manifest.json").read_text())
    assert all(kernel["time"] for kernel in kernels(path))
    return path


@pytest.fixture
def copy(tuned, tmp_path):
    return copied(tuned, tmp_path / "copy")


def test_a_read_only_copy_builds_the_same_bytes_with_no_records_no_cache_and_one_core(tuned, copy, tmp_path):
    copy.parent.chmod(0o555)
    alone = ["env", f"TILEWRIGHT_CACHE={tmp_path / 'cache'}", "taskset", "-c", min(os.sched_getaffinity(0))]
    command = [*alone, *processes.WITHOUT_PRIVILEGE, *processes.TILEWRIGHT, "build", copy, "--output", tmp_path / "o"]
    result = processes.run(*command)
    assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
    assert files(tmp_path / "o") == files(tuned.parent / "out")
    assert_runs(tmp_path / "o")


def test_other_records_change_nothing_until_they_are_asked_for(tilewright, tuned, copy):
    threads = json.loads(lock_of(copy).read_text())["models"][0]["threads"]
    with library.load(copy.with_name("dense.onnx"), shapes={"x": (5, 48)}, threads=threads) as model:
        model.kernels[0].pin(library.Schedule())
    assert "--update" in tilewright("build", copy).stderr
    assert files(copy.parent / "out") == files(tuned.parent / "out")
    assert lock_of(copy).read_bytes() == lock_of(tuned).read_bytes()
    copy.write_text(PROJECT.format(f"threads = {threads}"))
    tilewright("build", copy, "--update")
    assert [(kernel["pinned"], kernel["steps"]) for kernel in kernels(copy)] == [(True, [])]
    tilewright("build", copy, "--budget", 0.1, "--db", copy.with_name("empty.db"))
    assert [(kernel["pinned"], kernel["steps"]) for kernel in kernels(copy)] == [(True, [])]


def test_a_tuned_schedule_gives_way_only_once_a_search_has_timed_it_here(tilewright, copy):
    document = json.loads(lock_of(copy).read_text())
    (kept,), threads = document["models"][0]["kernels"], document["models"][0]["threads"]
    kept |= {"steps": [["split", "map3", "j", [7]]], "time": 1.0}
    lock_of(copy).write_text(json.dumps(document))
    with library.load(copy.with_name("dense.onnx"), shapes={"x": (5, 48)}, threads=threads) as model:
        model.kernels[0].measure(model.kernels[0].schedule)
    tilewright("build", copy, "--update")
    assert kernels(copy) == [kept]
    with Build(Project.read(copy), processes.PATIENCE, False, None, None, pytest.fail, pytest.fail) as build:
        search = build.search(time.monotonic())
        for event in search.events():
            if isinstance(event, TrialEnded) and event.trial.schedule["steps"] == kept["steps"]:
                assert event.trial.rule == kept["rule"]
                search.steer(stopped=True)
        build.export()
    assert kernels(copy)[0]["time"] < 1


def test_a_changed_model_keeps_the_schedules_that_still_apply(tilewright, copy):
    (kept,) = kernels(copy)
    copy.write_text(copy.read_text().replace("5x48", "3x48,5x48"))
    manifest = library.build_project(copy)
    assert [model["name"] for model in manifest["models"]] == ["app_3x48", "app_5x48"]
    assert kernels(copy)[1] == kept and kernels(copy)[0]["time"] is None


def test_tuned_schedules_come_back_with_their_threads_and_take_the_pins_made_meanwhile(tuned, copy):
    (kept,), threads = kernels(copy), json.loads(lock_of(copy).read_text())["models"][0]["threads"]

    def build(count):
        copy.write_text(PROJECT.format(f"threads = {count}"))
        library.build_project(copy)
        return kernels(copy)

    assert [kernel["time"] for kernel in build(threads + 1)] == [None, kept["time"]]
    assert build(threads) == [kept] and files(copy.parent / "out") == files(tuned.parent / "out")
    build(threads + 1)
    document = json.loads(lock_of(copy).read_text())
    document["models"][0]["kernels"][0] |= {"pinned": True, "steps": []}
    lock_of(copy).write_text(json.dumps(document))
    assert [(kernel["pinned"], kernel["steps"]) for kernel in build(threads)] == [(True, [])]


@pytest.mark.parametrize(
    ("keys", "own", "line", "cause"),
    [
        ('target = "cortex-m4"\nthreads = 2', "", 5, "cannot use 2 threads"),
        ('target = "cortex-m4"\nprecision = "bfloat16"', "", 5, "no instructions for bfloat16"),
        ("", '[[models]]\npath = "dense.onnx"\n', 9, "dynamic shape"),
    ],
)
def test_what_cannot_be_built_is_told_with_its_line(tilewright, tmp_path, keys, own, line, cause):
    path = write_project(tmp_path / "p", keys)
    path.write_text(path.read_text() + own)
    assert f"app.tilewright, line {line}: " in (message := tilewright.refusal("build", path)) and cause in message


def test_a_budget_in_the_file_is_spent_only_until_the_project_is_tuned(tilewright, tmp_path):
    path = write_project(tmp_path / "p", 'budget = "0.1s"\ndb = "own.db"')
    assert "trial" in tilewright("build", path).stderr
    first = files(path.parent / "out")
    path.with_name("own.db").unlink()
    assert "trial" not in tilewright("build", path).stderr and files(path.parent / "out") == first
    assert not path.with_name("own.db").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "update Tilewright"),
        ('"threads": ', '"threads": -', "above 0"),
        ('"pinned": false', '"pinned": "no"', "true or false"),
        ('"pinned": false', "<<<<<<< HEAD", "not valid JSON"),
        ('"layout": "', '"layout": "no-', "channels-last"),
        ('["reorder"', '["shuffle"', "not a step"),
        ('["reorder", "', '["reorder", "no_', "does not apply"),
    ],
)
def test_a_damaged_lock_is_told_with_its_line_and_left_alone(tilewright, copy, old, new, cause):
    lock_of(copy).write_text(text := lock_of(copy).read_text().replace(old, new, 1))
    line = text[: text.index('"workload"' if "apply" in cause else new)].count("\n") + 1
    message = tilewright.refusal("build", copy)
    assert f"app.tilewright.lock, line {line}:" in message and cause in message
    assert lock_of(copy).read_text() == text and not (copy.parent / "out").exists()


def test_a_host_whose_code_cannot_run_here_gives_way_with_a_warning_and_stays_in_the_lock(tilewright, copy):
    document = json.loads(lock_of(copy).read_text())
    document["computer"] |= {"triple": "riscv64-unknown-linux-gnu", "cpu": "generic-rv64", "features": []}
    document["models"][0]["isa"] = "riscv64/a/b"
    lock_of(copy).write_text(text := json.dumps(document))
    assert "another computer" in tilewright("build", copy).stderr
    assert_runs(copy.parent / "out")
    assert lock_of(copy).read_text() == text


def test_a_lock_describes_another_host_but_brings_no_flags(tilewright, tuned, copy):
    document = json.loads(lock_of(copy).read_text())
    document["computer"] |= {"clock_hz": 1e6, "toolchain": {"zig_flags": ["--no-such-flag"]}}
    lock_of(copy).write_text(json.dumps(document))
    assert Project.read(copy).setup(pytest.fail, 0).machine.target.clock_hz == 1e6
    tilewright("build", copy)
    assert files(copy.parent / "out")["libapp.so"] == files(tuned.parent / "out")["libapp.so"]


def test_pools_and_pins_of_a_microcontroller_are_kept_to(tilewright, tmp_path):
    pools = '[[pools]]\nname = "fast"\nlimit = 8000\n[[pools]]\nname = "slow"\nlimit = 1000\n'
    path = write_project(tmp_path / "p", f'target = "cortex-m4"\n{pools}')
    write_padded(path.with_name("padded.onnx"))
    text = path.read_text() + 'pin = { x = "slow" }\n[[models]]\npath = "padded.onnx"\n'
    path.write_text(text)
    manifest = tilewright.json("build", path)
    assert manifest["models"][0]["inputs"][0]["pool"] == "slow"
    assert all(pool["bytes"] <= {"fast": 8000, "slow": 1000}[pool["name"]] for pool in manifest["pools"])
    library.build_project(copy := copied(path, tmp_path / "copy"))
    assert files(copy.parent / "out") == files(path.parent / "out")
    assert lock_of(copy).read_bytes() == lock_of(path).read_bytes()
    for pin, cause in (('x = "flash"', "no pool 'flash'"), ('z = "slow"', "no buffer 'z'")):
        path.write_text(text.replace('x = "slow"', pin))
        assert "line 15: " in (message := tilewright.refusal("build", path)) and cause in message


def test_the_patches_that_were_kept_are_used_again(tmp_path):
    net = Network("wide")
    wide = net.node("Relu", net.conv(net.input("image", (1, 1, 32, 32)), (1, 16), 1))
    net.node("MaxPool", wide, kernel_shape=(4, 4), strides=(4, 4))
    path = write_project(tmp_path / "p")
    onnx.save(net.finish("y", (1, 16, 8, 8)), path.with_name("wide.onnx"))
    path.write_text('target = "cortex-m4"\npools = [{ name = "w", limit = 30000 }]\nmodels = [{ path = "wide.onnx" }]')
    library.build_project(path)
    assert json.loads(lock_of(path).read_text())["models"][0]["patches"] != [0, 1]
    library.build_project(copy := copied(path, tmp_path / "copy"))
    assert files(copy.parent / "out") == files(path.parent / "out")
    assert lock_of(copy).read_bytes() == lock_of(path).read_bytes()


def test_a_person_at_a_terminal_is_asked_once(copy, monkeypatch):
    copy.write_text(PROJECT.format('cc = "false"'))
    for reply, told in (("n", "--trust"), ("y", "false failed"), ("", "false failed")):
        ours, theirs = os.openpty()
        os.write(ours, f"{reply}\n".encode())
        with os.fdopen(theirs) as keys, os.fdopen(os.dup(theirs), "w") as screen, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", keys)
            patch.setattr(sys, "stderr", screen)
            with pytest.raises(SystemExit, match="2"):
                cli.tilewright(["build", str(copy)])
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while part := terminal.read(4096):
                shown += part
        assert told.encode() in shown and (b"[y/N]" in shown) == bool(reply)


def test_nothing_that_a_project_names_runs_without_trust(tilewright, tmp_path):
    path = write_project(tmp_path / "p", 'rules = ["rules.py"]')
    path.with_name("rules.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    tilewright("build", path)
    assert "rules.py" in (message := tilewright.refusal("build", path, "--budget", 0.1)) and "--trust" in message
    path.with_name("cc").write_text(f"#!/bin/sh\ntouch '{tmp_path}/ran'\nexit 1")
    path.with_name("cc").chmod(0o755)
    path.with_name("own.tilewright").write_text(PROJECT.format('cc = "./cc"'))
    with pytest.raises(library.UserError, match="trust=True"):
        library.build_project(path.with_name("own.tilewright"))
    assert not (tmp_path / "ran").exists()
    tilewright("build", path, "--budget", 0.1, "--trust")
    assert (tmp_path / "ran").exists()


def test_a_project_of_format_1_builds_with_the_schedule_that_it_keeps(tilewright, tmp_path):
    """These two files are never to change."""
    path = shutil.copytree(FORMAT_1, tmp_path / "p") / "app.tilewright"
    write_dense(path.with_name("dense.onnx"), "batch")
    before = kernels(path)
    assert json.loads(lock_text(Project.read(path).lock)) == json.loads(lock_of(path).read_text())
    manifest = tilewright.json("build", path)
    assert (manifest["name"], manifest["max_threads"], manifest["models"][0]["inputs"][0]["pool"]) == ("app", 1, "sram")
    assert [(x["workload"], x["steps"], x["pinned"]) for x in kernels(path)] == [
        (x["workload"], x["steps"], x["pinned"]) for x in before
    ]
