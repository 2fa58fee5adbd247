"""Ranges of sizes, through the commands, projects and Python."""

import json

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.small_models import COUNTING, assert_is_dense_of, dense_input, write_text
from tilewright.api.flags import FLAGS
from tilewright.api.projects.keys import read_keys, write_keys
from tilewright_resources.examples.network import Network
from tilewright_resources.loader import Library, Model

RANGE = ("--shape", "x=1..100x48", "--typical", "x=7x48", "--threads", 1)


def test_inspect_shows_names_bounds_and_the_work_at_the_typical_size(tilewright, dynamic):
    found, fixed = (tilewright.json("inspect", dynamic, *x) for x in (RANGE, ("--shape", "x=7x48")))
    assert (found["outputs"][0]["shape"], found["outputs"][0]["dimensions"]) == ([100, 40], ["batch", 40])
    assert found["sizes"] == [{"name": "batch", "least": 1, "most": 100, "typical": 7, "from_data": False}]
    assert found["flops"] == pytest.approx(fixed["flops"], abs=20)
    assert "sizes" not in fixed and "dimensions" not in fixed["outputs"][0]
    text = tilewright("inspect", dynamic, *RANGE, "--loops").stdout
    assert "batch×40" in text and "1..100" in text and "for batch = 7" in text
    assert "greatest" in tilewright("plan", dynamic, *RANGE).stderr


def test_one_exported_function_takes_every_size(tilewright, dynamic, tmp_path):
    assert "batch in 1..100" in tilewright("export", dynamic, *RANGE, "-o", tmp_path / "out").stdout
    with Library(tmp_path / "out") as library:
        for rows in (1, 13, 100):
            assert_is_dense_of(library.model().run([dense_input(rows)])["y"], dense_input(rows))


def test_a_range_holds_for_the_other_inputs_of_a_run(tilewright, tmp_path):
    net = Network("sum")
    net.node("Add", net.input("a", ("n", 3)), net.input("b", ("n", 3)))
    onnx.save(net.finish("y", ("n", 3)), path := tmp_path / "sum.onnx")
    files = ("--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz")
    np.savez(files[1], a=np.ones((5, 3), "f4"), b=np.ones((5, 3), "f4"))
    assert tilewright.json("run", path, *files, "--shape", "a=1..9x3")["outputs"][0]["shape"] == [5, 3]
    np.testing.assert_array_equal(np.load(files[3])["y"], np.full((5, 3), 2))
    assert "n is 5, which is outside its range 1..4" in tilewright.refusal("run", path, *files, "--shape", "a=1..4x3")


def test_check_and_bench_go_over_the_range(tilewright, dynamic):
    found = tilewright.json("check", dynamic, *RANGE)
    tried = [row["sizes"]["batch"] for row in found["over_range"]]
    assert found["agrees"] and found["sizes"] == {"batch": 7} and found["nodes"]
    assert {1, 7, 17, 100} <= {*tried} and all(row["error"] < 1e-5 for row in found["over_range"])
    timed = tilewright.json("bench", dynamic, *RANGE, "--against", "onnxruntime", "--budget", 0.01)
    assert [row["sizes"]["batch"] for row in timed["over_range"]] == tried
    assert all(row["speedup"] > 0 for row in timed["over_range"])


def test_check_finds_a_fault_that_shows_only_at_some_sizes(tilewright, dynamic, monkeypatch):
    run = Model.run

    def spoilt(model, arrays):
        return {name: x + (len(arrays[0]) == 17) if x.dtype == "f4" else x for name, x in run(model, arrays).items()}

    monkeypatch.setattr("tilewright_resources.loader.Model.run", spoilt)
    found = json.loads(tilewright("check", dynamic, *RANGE, "--json", status=1).stdout)
    assert [row["sizes"] for row in found["over_range"] if not row["agrees"]] == [found["sizes"]] == [{"batch": 17}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "or ranges as in x=1..8x48"),
        (("--shape", "x=9..2x48"), "give the least size first"),
        (("--shape", "x=1..x48"), "is not a shape"),
        (("--shape", "x=4x1..48"), "so it cannot be 4x1..48"),
        (("--shape", "x=1..9x48", "--typical", "x=10x48"), "cannot be typical"),
        (("--shape", "x=1..9x48", "--typical", "x=1..2x48"), "is not one shape"),
        (("--shape", "x=1x48", "--max-size", "0"), "above 0"),
    ],
)
def test_a_mistake_in_sizes_is_named(tilewright, dynamic, arguments, message):
    assert message in tilewright.refusal("inspect", dynamic, *arguments)


@pytest.mark.parametrize("bounds", [["9"], ["a=b=4"], ["9", "nms=4"]])
def test_a_project_keeps_ranges_typical_shapes_and_bounds(tmp_path, bounds):
    texts = {"shape": ["x=1..8x48"], "typical": ["x=2x48"], "max-size": bounds}
    settings = {FLAGS[key].field: FLAGS[key].value_of(own) for key, own in texts.items()}
    assert settings["shapes"] == {"x": [(range(1, 9), 48)]}
    assert read_keys(write_keys(settings, tmp_path), tmp_path) == read_keys(texts, tmp_path) == settings
    assert read_keys({"shape": {"x": ["1..8", 48]}}, tmp_path)["shapes"] == settings["shapes"]


def test_python_takes_a_range(dynamic):
    with tw.load(dynamic, shapes={"x": (range(1, 101), 48)}, typical={"x": (7, 48)}, threads=1) as model:
        assert model.outputs["y"][0] == (range(1, 101), 40)
        for rows in (3, 64):
            assert_is_dense_of(model.run(dense_input(rows))["y"], dense_input(rows))
        with pytest.raises(tw.UserError, match="batch is 101"):
            model.run(dense_input(101))


def test_run_and_check_bound_a_size_that_an_export_needs_a_bound_for(tilewright, tmp_path):
    path, files = write_text(tmp_path / "counting.onnx", COUNTING), (tmp_path / "in.npz", tmp_path / "out.npz")
    np.savez(files[0], n=np.array(5000))
    assert "--max-size N" in tilewright.refusal("export", path, "-o", tmp_path / "out")
    tilewright("run", path, "--inputs", files[0], "--outputs", files[1])
    np.testing.assert_array_equal(np.load(files[1])["y"], np.arange(5000))
    assert "--max-size 4096" in tilewright("check", path).stderr
    assert "passed its bound" in tilewright.refusal(
        "run", path, "--inputs", files[0], "--outputs", files[1], "--max-size", 9
    )


def test_a_seed_repeats_a_models_random_numbers(tmp_path):
    text = "(float[64] x) => (float[64] y) { y = RandomUniformLike(x) }"
    with tw.load(write_text(tmp_path / "noise.onnx", text), threads=1) as model:

        def drawn(seed):
            model.seed(seed)
            return [tuple(model.run(np.zeros(64, "f4"))["y"]) for _ in range(2)]

        first, *others = map(drawn, (7, 7 + 2**40, 0))
        assert drawn(7) == first and len({*first, *others[0], *others[1]}) == 6
        model.reset()
        assert tuple(model.run(np.zeros(64, "f4"))["y"]) == others[1][0]
