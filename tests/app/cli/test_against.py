"""`check --against`, with figures that NumPy works out from the weights."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import tilewright as engine
from tests.engine.importers.tflite.files import Net, Op, Slot, describe, pack
from tests.small_models import WEIGHTS, write_dense
from tilewright.quantizing.agreement import Tally
from tilewright_resources.examples.network import Network

pytestmark = pytest.mark.usefixtures("workers_on_demand")

NOISY = WEIGHTS + np.random.default_rng(5).normal(size=WEIGHTS.shape).astype(np.float32) * WEIGHTS.std() * 0.3


def write_noisy(path, rows):
    net = Network("noisy")
    net.node("Relu", net.node("MatMul", net.input("renamed", (rows, 48)), net.constant(NOISY)))
    onnx.save(net.finish("scores", (rows, 40)), path)
    return path


def test_the_figures_are_over_all_samples_of_any_size(tilewright, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    samples = [np.random.default_rng(rows).normal(size=(rows, 48)) for rows in (2, 7, 5)]
    for number, sample in enumerate(samples):
        np.save(folder / f"{number}.npy", sample)
    ours, theirs = ([np.maximum(x @ weights, 0) for x in samples] for weights in (NOISY, WEIGHTS))
    cosines = [(a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)]
    a, b = np.concatenate(ours), np.concatenate(theirs)
    models = write_noisy(tmp_path / "noisy.onnx", "rows"), "--against", write_dense(tmp_path / "dense.onnx", "n")
    found = json.loads(tilewright("check", *models, "--inputs", folder, "--json", status=1).stdout)
    assert (found["samples"], found["agrees"], found["tolerance"]) == (3, False, 1e-4)
    assert found["error"] == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), 1e-4)
    assert [found["cosine"], found["outputs"][0]["least_cosine"]] == pytest.approx([np.mean(cosines), min(cosines)])
    hits = [(x.argmax(1) == y.argmax(1)).mean() for x, y in zip(ours, theirs, strict=True)]
    assert 1 > found["top1"] == pytest.approx(np.mean(hits))
    assert found["worst_sample"].endswith(
        f"{np.argmax([np.linalg.norm(x - y) for x, y in zip(ours, theirs, strict=True)])}.npy"
    )
    assert "Agrees with dense.onnx on 3" in tilewright("check", *models, "--inputs", folder, "--tolerance", 0.5).stdout


def test_an_integer_input_that_nothing_reads_needs_no_scale(tilewright, tmp_path):
    for name, number in ("int8", onnx.TensorProto.INT8), ("float", onnx.TensorProto.FLOAT):
        net = Network(name)
        net.input("unused", (3,), number)
        net.node("Relu", net.input("x", (3,)))
        onnx.save(net.finish("y", (3,)), tmp_path / f"{name}.onnx")
    np.savez(samples := tmp_path / "samples.npz", unused=np.full((2, 3), 0.5, "f"), x=np.ones((2, 3), "f"))
    found = tilewright("check", tmp_path / "int8.onnx", "--against", tmp_path / "float.onnx", "--inputs", samples)
    assert "Agrees" in found.stdout


def test_integer_inputs_and_outputs_go_by_their_scales(tilewright, tmp_path):
    def write(name, dtype, first=(), last=()):
        shape = (1, 4, 4, 3)
        net = Net([Op("RELU", [Slot(shape, dtype, *first)], [Slot(shape, dtype, *last)])])
        (tmp_path / name).write_bytes(pack(describe(net)))
        return tmp_path / name

    quantised, plain = write("q.tflite", "int8", (0.125, 9), (0.0625, -128)), write("f.tflite", "float32")
    (folder := tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8)
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"{number}.png")
    real = np.maximum(pixels / 127.5 - 1, 0)
    error = np.linalg.norm(np.rint(real * 8) / 8 - real) / np.linalg.norm(real)
    found = tilewright.json("check", quantised, "--against", plain, "--inputs", folder, "--normalize", "-1..1")
    assert found["agrees"] and found["error"] == pytest.approx(error, 1e-4) and found["top1"] is None
    assert "--normalize" in tilewright.refusal("check", quantised, "--against", plain, "--inputs", folder)
    with engine.load(quantised) as model:
        assert model.check_against(plain, folder, normalize="-1..1").error == found["error"]
        assert model.check_against(quantised, pixels.view(np.int8), tolerance=0).agrees


@pytest.mark.parametrize(
    ("found", "exact", "error"),
    [
        ([3.0, np.nan], [3.0, 4.0], np.inf),
        ([3.0, 4.0], [3.0, np.nan], np.inf),
        ([3.0, -np.inf, np.nan], [4.0, -np.inf, np.nan], 0.25),
        ([3.0], [3.0, 4.0], 1),
        ([1, 2, 3, 900], [1, 2, 3, 4], 0.5),
    ],
)
def test_nans_must_match_and_indices_have_no_size(found, exact, error):
    tally = Tally("y")
    tally.add(np.array(found), np.array(exact), 7)
    assert (tally.agreement.error, tally.agreement.worst) == (error, 7)


def test_what_cannot_be_compared_is_refused(tilewright, dense, tmp_path):
    other = write_dense(tmp_path / "other.onnx", 3)
    assert "give --inputs" in tilewright.refusal("check", dense, "--against", other)
    assert "is (24, 48), but (3, 48) in" in tilewright.refusal("check", dense, "--against", other, "--inputs", tmp_path)
    assert "no such file" in tilewright.refusal("check", dense, "--against", "gone.onnx", "--inputs", tmp_path)
    assert "is for the samples of --against" in tilewright.refusal("check", dense, "--normalize", "0..1")
