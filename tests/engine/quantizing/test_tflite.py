"""Float TFLite files as ONNX models. LiteRT runs the one, and ONNX Runtime the other."""

import re

import numpy as np
import onnx
import pytest

from tests.engine.graph.quantized import every_tensor
from tests.engine.importers.tflite import files
from tests.engine.importers.tflite.cases import CASES
from tests.processes import ROOT
from tilewright import UnsupportedModel, UserError
from tilewright.importers.tflite.reader import main_subgraph
from tilewright.quantizing.tflite import onnx_of_tflite
from tilewright.quantizing.tflite.operators import OPERATORS


def is_float(case):
    (main, *others), kinds = case.nets, {"float32", "float16"}
    ends = (*main.inputs, *main.outputs)
    is_plain = not others and case.litert is not None and not case.is_found and main.inputs
    return is_plain and np.dtype(main.inputs[0].dtype).name in kinds and all(x.scale is None for x in ends)


def is_plain_lstm(op):
    return op.inputs[1] and not any([*op.inputs[9:12], op.inputs[16], *op.inputs[20:]])


NAMES = [name for name, case in CASES.items() if is_float(case) and all(x.name in OPERATORS for x in case.nets[0].ops)]
REFUSED = {
    "MIRROR_PAD-float32-1": "repeats the edge",
    "GATHER-float32-batch": "batch dimensions",
    "CONV_3D-float32": "--cut-output",
}
REFUSED |= {name: "peepholes" for name in NAMES if "LSTM" in name and not is_plain_lstm(CASES[name].nets[0].ops[0])}


def outputs_of(model, arrays):
    names = [item.name for item in model.graph.output]
    found = every_tensor(model, {x.name: array for x, array in zip(model.graph.input, arrays, strict=True)}, names)
    return [found[name] for name in names]


def saved(case, path):
    path.write_bytes(files.pack(files.describe(*case.nets)))
    return path


@pytest.mark.parametrize("name", [name for name in NAMES if name not in REFUSED])
def test_an_operator_gives_what_litert_gives(name, tmp_path):
    case, path = CASES[name], saved(CASES[name], tmp_path / "model.tflite")
    model, _, _ = onnx_of_tflite(path, {})
    onnx.checker.check_model(model, full_check=True)
    arrays = [slot.random(np.random.default_rng(1)) for slot in case.nets[0].inputs]
    (expected,) = files.run_litert(path.read_bytes(), [arrays], case.optimized)
    for ours, theirs in zip(outputs_of(model, arrays), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # LiteRT rounds the input of a layer with 8-bit weights too.
        np.testing.assert_allclose(ours, theirs, atol=np.abs(theirs).max() * (0.03 if "hybrid" in name else 1e-5))


@pytest.mark.parametrize("name", REFUSED)
def test_what_onnx_cannot_say_is_refused_by_name(name, tmp_path):
    with pytest.raises(UnsupportedModel, match=f"model.tflite: .* for {name.partition('-')[0]}.*{REFUSED[name]}"):
        onnx_of_tflite(saved(CASES[name], tmp_path / "model.tflite"), {})


def test_a_quantised_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="already quantised"):
        onnx_of_tflite(saved(CASES["CONV_2D-int8-0"], tmp_path / "model.tflite"), {})


def test_the_docs_list_every_operator_and_each_has_a_case():
    section = (ROOT / "docs" / "tflite.md").read_text("utf-8").partition("## Quantising")[2].partition("\n## ")[0]
    assert set(re.findall(r"[A-Z][A-Z0-9_]{2,}", section.partition("|---|---|")[2].partition("\n\n")[0])) == {
        *OPERATORS
    }
    assert {op.name for name in NAMES for op in CASES[name].nets[0].ops} == {*OPERATORS}


@pytest.mark.parametrize(
    ("name", "turns"), [("mlperf_kws_float", 0), ("mediapipe_face_detection_short", 5), ("tflm_mnist_lstm_float", 0)]
)
def test_a_trained_model_is_turned_only_at_its_ends(name, turns, shared):
    path = shared / "models" / f"{name}.tflite"
    model, _, remarks = onnx_of_tflite(path, {})
    inputs, expected = (list(np.load(path.with_suffix(f".{end}.npz")).values()) for end in ("in", "out"))
    for ours, theirs in zip(outputs_of(model, inputs), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=np.abs(theirs).max() * (0.005 if "kws" in name else 1e-5))
    assert [node.op_type for node in model.graph.node].count("Transpose") == turns
    assert bool(remarks) == ("lstm" in name)


def test_a_cut_gives_the_part_between_its_tensors(shared):
    path = shared / "models" / "mlperf_ad_float.tflite"
    whole, numbers, _ = onnx_of_tflite(path, {})
    main = main_subgraph(path, None)
    first, last = (main.tensors[main.operators[k].outputs[0]].name for k in (1, 4))
    part, own, _ = onnx_of_tflite(path, {}, [first], [last])
    assert ([x.name for x in part.graph.input], [x.name for x in part.graph.output]) == ([first], [last])
    assert {*own.values()} == {2, 3, 4} and own.items() <= numbers.items() and len(whole.graph.node) > len(own)
