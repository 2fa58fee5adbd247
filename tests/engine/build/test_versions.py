"""One library with code for several CPUs. SSE2 beside AVX2 lets any x86 computer run both versions."""

import json
from contextlib import closing

import numpy as np
import onnx
import pytest

import tilewright
from tests.engine.build.models import floats
from tests.engine.build.tools import attempt, build, run
from tests.engine.tuning.tuning_kit import TuningUntil, after
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tests.tiny_decoders import running_sum
from tilewright.api import search
from tilewright.api.model import open_models
from tilewright.api.options import Machine, Source
from tilewright.api.session import Session
from tilewright.devices.cpu import obstacle
from tilewright.errors import UserError
from tilewright.targets import load_target, versions_of
from tilewright.targets.profiles import parse_profile
from tilewright.tuning.events import Finished, Notice, TrialEnded
from tilewright_resources.examples.network import Network
from tilewright_resources.loader import Library

V3, V4 = "x86-64-v3", "x86-64-v4"
PAIR = f"""
base = "{V3}"
cpu = "x86-64"
features = ["+sse", "+sse2"]
vector_bits = 128
keys = ["x86", "cpu"]
versions = ["{V3}"]
"""
WEIGHTS, X = floats(512, 384), floats(24, 512, seed=1)

pytestmark = pytest.mark.skipif(bool(obstacle(load_target(V3))), reason="the CPU lacks AVX2")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    (path := tmp_path_factory.mktemp("profile") / "pair.toml").write_text(PAIR)
    return path


@pytest.fixture(scope="module")
def exported(pair, tmp_path_factory):
    """The package of each target."""
    folder, net = tmp_path_factory.mktemp("exports"), Network("wide")
    net.node("MatMul", net.input("x", X.shape), net.constant(WEIGHTS))
    onnx.save(net.finish("y", (24, 384)), folder / "wide.onnx")
    for name, target in {"pair": pair, "multi": "x86-64-multi", "single": V3}.items():
        with tilewright.load(folder / "wide.onnx", target=target, threads=2) as model:
            model.export(folder / name)
    return folder


def product_of(library):
    (y,) = library.model().run_list([X])
    np.testing.assert_allclose(y, X.astype(np.float64) @ WEIGHTS, atol=1e-3)
    return y.tobytes()


def test_the_best_version_runs_unless_another_is_forced(exported):
    with Library(exported / "pair") as library, Library(exported / "single") as single:
        assert (library.cpu_version, single.cpu_version) == (V3, None)
        assert product_of(library) == product_of(single)
        library.set_cpu_version("baseline")
        assert library.cpu_version == "baseline"
        assert product_of(library) != product_of(single), "SSE2 rounds each product"
        assert [name for name, _ in library.model().profile([X])] == library.manifest["models"][0]["steps"]
        with pytest.raises(ValueError, match=f"no version 'avx'; it has baseline, {V3}"):
            library.set_cpu_version("avx")
        library.set_cpu_version(None)
        assert library.cpu_version == V3


def test_avx512_runs_where_the_cpu_has_it_and_is_refused_elsewhere(exported):
    lacking = obstacle(load_target(V4))
    with Library(exported / "multi") as library:
        if lacking:
            with pytest.raises(ValueError, match=f"lacks instructions that the version '{V4}' uses"):
                library.set_cpu_version(V4)
        assert library.cpu_version == ("baseline" if lacking else V4)
        product_of(library)
        library.set_cpu_version("baseline")
        product_of(library)
    report = (exported / "multi" / "report.md").read_text()
    assert f"| wide ({V4}) |" in report and "not checked" not in report
    assert ("as the same LLVM IR" in report) == bool(lacking)


@pytest.mark.parametrize("name", ["pair", "multi"])
def test_the_file_has_one_copy_of_the_weights(exported, name):
    pools = json.loads((exported / name / "manifest.json").read_bytes())["owned_pools"]
    assert sum(pool["bytes"] for pool in pools if pool["kind"] == "constant") < 1.04 * WEIGHTS.nbytes
    assert (exported / name / "libwide.so").stat().st_size < (exported / "single/libwide.so").stat().st_size + 100_000


def test_the_self_test_tries_each_version_that_the_cpu_and_its_system_allow(exported, tmp_path):
    program = build(exported / "pair/selftest.c", tmp_path / "selftest", exported / "pair/libwide.so")
    assert run(program) == f"baseline:\n{V3}:\npassed\n"
    for cpu in ("Nehalem", "max,-xsave"):
        assert attempt("qemu-x86_64", "-cpu", cpu, program).stdout == f"baseline:\n{V3}: cannot run here\npassed\n"


def test_a_state_lasts_from_one_version_to_the_next(pair, tmp_path):
    path, x = running_sum(tmp_path / "sum.onnx"), np.array([[1, 2, 3]], np.float32)
    with tilewright.load(path, target=pair, threads=1, state={"hn": "h"}) as model:
        model.export(tmp_path / "out")
    with Library(tmp_path / "out") as library:
        assert [pool["kind"] for pool in library.manifest["pools"]].count("state") == 1
        summing = library.model()
        for count, version in enumerate([V3, "baseline", V3], 1):
            library.set_cpu_version(version)
            np.testing.assert_array_equal(summing.run_list([x])[0], 2 * count * x)


def test_each_version_that_runs_here_is_tuned_and_a_lock_keeps_them_all(tmp_path, monkeypatch):
    (tmp_path / "three.toml").write_text(PAIR.replace(f'["{V3}"]', f'["{V3}", "{V4}"]'))
    target = load_target(tmp_path / "three.toml")

    class Brief(TuningUntil):
        def __init__(self, *arguments):
            super().__init__(*arguments, after(1), together=False)

    monkeypatch.setattr(search, "Tuning", Brief)
    with Session() as session:
        source, machine = Source(write_dense(tmp_path / "dense.onnx")), Machine(target, threads=1)
        with closing(search.Search(open_models(session, [source], machine, tuning=True), 3600, {}).events()) as told:
            events = list(told)
    runnable = [own.isa for own in (target, *versions_of(target)) if not obstacle(own)]
    assert {event.trial.key.isa for event in events if isinstance(event, TrialEnded)} == set(runnable)
    assert [event.run.key.isa for event in events if isinstance(event, Finished)] == [target.isa]
    untimed = [x for x in events if isinstance(x, Notice) and f"{V4} cannot be timed" in x.message]
    assert len(untimed) == 3 - len(runnable)

    project = tmp_path / "app.tilewright"
    project.write_text(
        'format = 1\ntarget = "three.toml"\nthreads = 1\noutput = "out"\n[[models]]\npath = "dense.onnx"\n'
    )
    first = tilewright.build_project(project)
    assert first["models"][0]["cpu_versions"][V3]["latency"]["device"]
    monkeypatch.setenv("TILEWRIGHT_DATA", str(tmp_path / "no records"))
    assert tilewright.build_project(project, output=tmp_path / "again")["files"] == first["files"]
    with Library(tmp_path / "again") as library:
        assert_is_dense_of(library.model().run_list([dense_input()])[0], dense_input())


def test_an_input_cannot_be_pinned(tmp_path):
    with Session() as session:
        (model,) = open_models(session, [Source(write_dense(tmp_path / "dense.onnx"))], Machine("x86-64-multi"))
        model.pin_buffer("x", "workspace")
        with pytest.raises(UserError, match="'x' cannot be pinned to a pool in a library for several CPUs"):
            model.runner()


@pytest.mark.parametrize(
    ("base", "versions", "words"),
    [
        (V3, ["host"], "a built-in target other than host"),
        (V3, ["aarch64-linux"], "a target for one x86_64 CPU"),
        (V3, ["x86-64-multi"], "a target for one x86_64 CPU"),
        (V3, [V4, V3], f"instructions that '{V4}' lacks"),
        ("cortex-m4", ["cortex-m7"], "empty, but for a CPU with a system"),
    ],
)
def test_versions_that_make_no_sense_are_refused(base, versions, words):
    with pytest.raises(UserError, match=words):
        parse_profile(f"base = {base!r}\nversions = {versions}")
