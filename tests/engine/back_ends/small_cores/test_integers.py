"""Float models that are quantised for small cores, exported, and run under QEMU."""

import json
import re

import numpy as np
import onnx
import onnxruntime
from onnx.numpy_helper import from_array

import tilewright
from tests.engine.graph.test_integers import CURVED, between_integers
from tests.engine.importers.onnx.models import parsed
from tests.firmware import run_firmware
from tilewright.importers.load import load_graph

FLOAT_ROUTINE = re.compile(rb"(?<=\0)(?:__[a-z]+[sd]f[a-z]*\d?|(?:exp|log|tanh|sqrt|rint|roundeven|floor)f?)(?=\0)")


def float_routines(package):
    return set(FLOAT_ROUTINE.findall((package / "libmodel.a").read_bytes()))


def in_onnxruntime(path, images):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {session.get_inputs()[0].name: x})[0] for x in images])


def classified_on_integers(path, samples, images, folder):
    """The scores of each image, as real numbers."""
    tilewright.quantize(path, samples, folder / "int8.onnx", target="rv32imac")
    with tilewright.load(folder / "int8.onnx", target="rv32imac") as model:
        (entry,) = model.export(package := folder / "package", name="model")["models"]
    (x,), (y,) = ([end["quantization"] for end in entry[side]] for side in ("inputs", "outputs"))
    assert not float_routines(package) and entry["soft_floats"] == []
    stated = dict(
        re.findall(r"#define MODEL_OUT\w+_(SCALE|ZERO_POINT) \(?([^\sf)]+)", (package / "model.h").read_text())
    )
    assert (np.float32(stated["SCALE"]), int(stated["ZERO_POINT"])) == (np.float32(y["scale"]), y["zero_point"])
    assert "No floating-point routine is called." in (package / "report.md").read_text()
    steps = np.clip(np.rint(images / x["scale"]) + x["zero_point"], -128, 127).astype(np.int8)
    result = run_firmware("rv32imac", package, [[image] for image in steps], folder)
    return (np.concatenate([scores for (scores,) in result.outputs]).astype(int) - y["zero_point"]) * y["scale"]


def test_mnist_classifies_as_in_floats_with_no_float_routine(shared, tmp_path):
    path, known = shared / "models" / "mnist_cntk.onnx", np.load(shared / "models" / "samples_digits.npz")
    digits = known["images"].astype(np.float32).reshape(-1, 1, 1, 28, 28) / 255
    moved = np.concatenate([np.roll(digits, shift, (-2, -1)) for shift in ((1, 0), (0, 1), (-1, 0), (0, -1))])
    scores, expected = classified_on_integers(path, moved, digits, tmp_path), in_onnxruntime(path, digits)
    assert scores.argmax(1).tolist() == expected.argmax(1).tolist()
    assert np.abs(scores - expected).max() < 0.05 * np.abs(expected).max()


def strokes(labels, rng):
    """A bar in one of four directions, somewhere on a noisy ground."""
    rows, columns = (grid - rng.uniform(4, 7, (len(labels), 1, 1)) for grid in np.mgrid[:12, :12])
    angles = np.pi / 4 * labels.reshape(-1, 1, 1)
    bars = np.exp(-((rows * np.cos(angles) + columns * np.sin(angles)) ** 2))
    return (bars + rng.uniform(0, 0.1, bars.shape)).astype(np.float32).reshape(-1, 1, 1, 12, 12)


def test_a_classifier_of_our_own_does_so_too(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "strokes.onnx"
    layers = """c = Conv<auto_pad="SAME_UPPER">(x, w) a = Add(c, b) r = Relu(a)
        p = MaxPool<kernel_shape=[4, 4], strides=[4, 4]>(r) features = Flatten(p)"""
    weights = {"w": rng.normal(size=(8, 1, 3, 3)) / 3, "b": rng.normal(size=(8, 1, 1)) / 8}

    def saved(text):
        model = parsed(f"(float[1, 1, 12, 12] x) => {text}", 13)
        model.graph.initializer.extend(from_array(data.astype(np.float32), name) for name, data in weights.items())
        onnx.save(model, path)
        return path

    labels = np.arange(200) % 4
    features = in_onnxruntime(saved(f"(float[1, 72] features) {{ {layers} }}"), images := strokes(labels, rng))
    centred = features - features.mean(0)
    fit = np.linalg.solve(centred.T @ centred + 3 * np.eye(72), centred.T @ np.eye(4)[labels] * 6)
    weights |= {"v": fit, "d": -features.mean(0) @ fit}
    saved(f"(float[1, 4] y) {{ {layers} m = MatMul(features, v) z = Add(m, d) y = Softmax(z) }}")
    unseen = strokes(labels[:12], rng)
    scores = classified_on_integers(path, images[:48], unseen, tmp_path)
    assert scores.argmax(1).tolist() == labels[:12].tolist()
    np.testing.assert_allclose(scores, in_onnxruntime(path, unseen), atol=0.05)


def test_an_export_names_what_keeps_floats(tmp_path):
    onnx.save(between_integers("y = Div(x, u)"), path := tmp_path / "ratio.onnx")
    with tilewright.load(path, target="rv32imac") as model:
        model.export(tmp_path / "package", name="model")
    (floats,) = json.loads((tmp_path / "package" / "manifest.json").read_text())["models"][0]["soft_floats"]
    assert "may be zero" in floats["cause"] and floats["nodes"] == ["x", "u", "y", "qy"]
    assert floats["cause"] in (tmp_path / "package" / "report.md").read_text()
    assert b"__divsf3" in float_routines(tmp_path / "package")


def test_check_agrees_on_the_core_itself(tmp_path):
    body, options = CURVED["conv, softmax"]
    onnx.save(between_integers(body, **options), path := tmp_path / "model.onnx")
    with tilewright.load(path, target="cortex-m55", device="qemu") as model:
        found = model.check()
    assert found.agrees and found.outputs[0].error < 0.02


def test_a_float_tflite_file_is_quantised_with_its_own_inputs_and_outputs(shared, tmp_path):
    source, path = shared / "models" / "tflm_hello_world_float.tflite", tmp_path / "sine.onnx"
    angles = np.linspace(0, 2 * np.pi, 32, dtype=np.float32).reshape(-1, 1, 1)
    report, graph = tilewright.quantize(source, angles, path, target="rv32imac"), load_graph(source)
    x, y = report.integer_ports
    assert (x.name, y.name) == (*graph.inputs, *graph.outputs) and not report.warnings
    steps = in_onnxruntime(path, np.clip(np.rint(angles / x.scale) + x.zero_point, -128, 127).astype(np.int8))
    np.testing.assert_allclose((steps.ravel().astype(int) - y.zero_point) * y.scale, np.sin(angles).ravel(), atol=0.12)
