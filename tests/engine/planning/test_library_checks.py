"""No kernel goes into a library unchecked where it can be run, and none that was found wrong."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import tilewright
from tests.engine.importers.onnx.models import parsed
from tilewright import UserError, onnx_backend, te
from tilewright.api.model import export_models, open_models
from tilewright.api.options import Machine, Source
from tilewright.api.session import Session
from tilewright.codegen.kernel import build_kernel
from tilewright.codegen.llvm import machine
from tilewright.devices.gpu.local import local_gpu
from tilewright.planning import building
from tilewright.targets.profiles import load_target
from tilewright.tensor.dag import Dag
from tilewright.tensor.workload import Workload
from tilewright_resources.loader import Library

X = np.linspace(-2, 2, 6 * 40, dtype="f4").reshape(6, 40)
WHERE = {
    "host": ("on this computer", None),
    "aarch64-linux": ("under qemu-aarch64", "qemu-aarch64"),
    "cortex-m4": ("under QEMU", "qemu-system-arm"),
    "rv32imac": ("under QEMU", "qemu-system-riscv32"),
    "portable-c": ("as C", None),
    "opencl": ("on ", None),
}


def relu(sound=True):
    """The unsound one is right on all finite inputs."""
    x = te.placeholder(X.shape, name="x")
    return [x], [
        te.compute(X.shape, lambda *i: te.maximum(x[i], 0) if sound else te.select(x[i] > 0, x[i], 0) + 0, "y")
    ]


def unsound(kernel, schedule, target):
    other = Workload.of(Dag(*map(tuple, relu(sound=False))))
    return replace(build_kernel(other, schedule, target, kernel.symbol), workload=kernel.workload)


def crashing(kernel, _, target):
    text = f"define i32 @{kernel.symbol}() {{\nstore volatile i32 0, ptr inttoptr (i64 8 to ptr)\nret i32 0 }}"
    return replace(kernel, object=machine.object_code(text, target))


def spoil(monkeypatch, how=unsound, schedules=1):
    """The compiler gets the first so many schedules that it meets wrong. Returns the list of them."""
    spoilt, build = [], building.build_one

    def build_badly(context, slot, workload, schedule):
        if schedule not in spoilt and len(spoilt) < schedules:
            spoilt.append(schedule)
        kernel = build(context, slot, workload, schedule)
        return how(kernel, schedule, context.target) if schedule in spoilt else kernel

    monkeypatch.setattr(building, "build_one", build_badly)
    return spoilt


@pytest.mark.provokes_faults
@pytest.mark.parametrize("target", WHERE)
def test_a_wrong_kernel_gives_way_on_every_target_that_can_be_run(target, monkeypatch, tmp_path):
    where, emulator = WHERE[target]
    if emulator and not shutil.which(emulator):
        pytest.skip(f"{emulator} is not installed")
    if target == "opencl" and not local_gpu(load_target(target)):
        pytest.skip("there is no GPU")
    spoilt = spoil(monkeypatch)
    with tilewright.from_tensors(*relu(), target=target) as model:
        with pytest.warns(RuntimeWarning, match="since its own was wrong: on inputs with .*non-finite values"):
            model.export(tmp_path / "out")
        assert model.kernels[0].schedule not in spoilt
    report = (tmp_path / "out" / "report.md").read_text()
    assert f"- 1 of 1 kernels checked {where}" in report and "replaces a schedule that was wrong" in report


@pytest.mark.provokes_faults
@pytest.mark.parametrize("how", [unsound, crashing])
def test_a_run_gets_no_such_kernel_either_even_if_it_is_pinned(how, monkeypatch):
    spoil(monkeypatch, how)
    with tilewright.from_tensors(*relu()) as model, pytest.warns(RuntimeWarning, match="its own was wrong"):
        model.kernels[0].pin(model.kernels[0].schedule)
        np.testing.assert_array_equal(model.run(np.where(X > 1, np.nan, X))["y"], np.where(X > 1, np.nan, X.clip(0)))


@pytest.mark.provokes_faults
def test_a_kernel_that_is_always_wrong_makes_no_library(monkeypatch, tmp_path):
    spoil(monkeypatch, schedules=99)
    with tilewright.from_tensors(*relu()) as model, pytest.raises(UserError, match="is wrong under each of"):
        model.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def not_compiling(*_):
    raise RuntimeError("no code")


@pytest.mark.provokes_faults
@pytest.mark.parametrize(
    ("how", "cause", "models"), [(crashing, "was wrong", 1), (not_compiling, "did not compile", 2)]
)
def test_a_constant_whose_first_call_kernel_fails_is_stored_whole(how, cause, models, monkeypatch, tmp_path):
    def build_badly(context, slot, workload, schedule, build=building.build_one):
        kernel = build(context, slot, workload, schedule)
        return kernel if workload.dag.outputs[0].dtype.is_float else how(kernel, schedule, context.target)

    text = """(float[640,512] x) => (float[640,512] y)
    <int64[1] down = {1}, float zero = {0}, float one = {1}, float height = {640}, float width = {512}> {
        rows = Range(zero, height, one)  row = Unsqueeze(rows, down)  column = Range(zero, width, one)
        seen = Less(column, row)  y = Where(seen, x, zero)
    }"""
    paths, x = [tmp_path / f"masked{n}.onnx" for n in range(models)], np.ones((640, 512), np.float32)
    for path in paths:
        onnx.save(parsed(text), path)
    monkeypatch.setattr(building, "build_one", build_badly)
    with (
        Session() as session,
        pytest.warns(RuntimeWarning, match=f"is stored whole, since the kernel that makes it {cause}"),
    ):
        export_models(open_models(session, [Source(path) for path in paths], Machine()), tmp_path / "out")
    with Library(tmp_path / "out") as library:
        assert "prepared" not in [pool["kind"] for pool in library.manifest["owned_pools"]]
        np.testing.assert_array_equal(library.model("masked0").run_list([x])[0], np.tril(x, -1))


def test_a_second_export_compiles_and_checks_nothing_until_the_cache_is_deleted(jobs, tmp_path):
    def export(name):
        jobs.clear()
        with tilewright.from_tensors(*relu()) as model:
            model.export(tmp_path / name)
        return {"compiled", "run"} & set(jobs), (tmp_path / name / "report.md").read_text()

    work, report = export("first")
    assert len(work) == 2 and export("second") == (set(), report)
    shutil.rmtree(tmp_path / "cache")
    assert export("third") == (work, report)


@pytest.mark.provokes_faults
@pytest.mark.filterwarnings("ignore:.*its own was wrong")
def test_a_wrong_verdict_holds_at_another_thread_count_and_with_other_records(monkeypatch, jobs, tmp_path):
    spoilt = spoil(monkeypatch)
    with tilewright.from_tensors(*relu(), threads=1) as model:
        model.run(X)
    with tilewright.from_tensors(*relu(), threads=2, db=tmp_path / "other.db") as model:
        jobs.clear()
        model.kernels[0].pin(spoilt[0])
        assert np.isnan(model.run(X * np.nan)["y"]).all()
    assert jobs.count("run") == 1  # that of the stand-in


def test_the_report_says_what_could_not_be_checked(monkeypatch, tmp_path):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name.startswith("qemu") else which(name))
    with tilewright.from_tensors(*relu(), target="cortex-m4") as model:
        model.export(tmp_path / "out")
    assert "- 1 of 1 kernels not checked: qemu-system-arm is not on" in (tmp_path / "out" / "report.md").read_text()


@pytest.mark.provokes_faults
def test_the_onnx_backend_checks_its_kernels(monkeypatch):
    spoil(monkeypatch)
    model = parsed("(float[6, 40] x) => (float[6, 40] y) { y = Relu (x) }")
    with pytest.warns(RuntimeWarning, match="takes another schedule"):
        assert np.isnan(onnx_backend.run_model(model, [X * np.nan])[0]).all()
