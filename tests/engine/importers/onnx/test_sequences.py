"""Sequences of a fixed length and optionals, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.engine.importers.onnx.generated import generated
from tests.engine.importers.onnx.models import Case, assert_close, build, in_onnxruntime, parsed
from tests.engine.importers.onnx.test_control_flow import X, check_each
from tilewright import UnsupportedModel
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.load import load_graph
from tilewright.importers.references import reference_for


@generated
def test_a_tensor_is_split_edited_and_joined(draw):
    x, axis = draw.array([6, 6, 6], draw.choice(["float32", "int64"])), draw.randint(-3, 2)
    sizes = draw.choice([None, np.array(1), np.array(3), np.array(4), np.array([1, 3, 2])])
    single = sizes is None or sizes.sum() == 1
    keep = draw.flag() if single else 1
    constants = {name: np.array(draw.randint(-2, 1)) for name in ("at", "insert", "erase")}
    constants |= {} if sizes is None else {"sizes": sizes}
    stacked = int(draw.flag() and single)
    nodes = [
        helper.make_node("SplitToSequence", ["x", "sizes"][: len(constants) - 2], ["a"], axis=axis, keepdims=keep),
        helper.make_node("SequenceAt", ["a", "at"], ["one"]),
        helper.make_node("Neg", ["one"], ["other"]),
        helper.make_node("SequenceInsert", ["a", "other", "insert"][: draw.randint(2, 3)], ["b"]),
        helper.make_node("SequenceErase", ["b", "erase"][: draw.randint(1, 2)], ["c"]),
        helper.make_node("SequenceLength", ["b"], ["length"]),
        helper.make_node("ConcatFromSequence", ["c"], ["y"], axis=axis if keep else -1, new_axis=stacked),
    ]
    return Case(build(nodes, {"x": x}, ["y", "length"], constants), {"x": x})


def test_a_loop_appends_to_a_sequence():
    model = parsed("""(float[3] x) => (float[?, 3] y) {
        rows = SplitToSequence <keepdims = 0> (x)
        n = SequenceLength (rows)
        go = Constant <value = bool {1}> ()
        none = SequenceEmpty ()
        all = Loop (n, go, none) <body = b (int64 i, bool c, seq(float[3]) s) => (bool d, seq(float[3]) t) {
            d = Identity (c)
            factor = SequenceAt (rows, i)
            row = Mul (x, factor)
            t = SequenceInsert (s, row)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    }""")
    check_each(model, {"x": X})


BRANCHES = """(float[3] x, bool p, int64 i) => (float[3] y) {
    n = Neg (x)
    s = If (p) <then_branch = a () => (seq(float[3]) r) { r = SequenceConstruct (x, n) },
                else_branch = b () => (seq(float[3]) r) { e = Exp (x)  r = SequenceConstruct (MEMBERS) }>
    y = SequenceAt (s, i)
}"""


def test_the_data_may_choose_a_sequence_and_a_member():
    inputs = [{"x": X, "p": np.array(p), "i": np.array(i)} for p in (True, False) for i in (0, -1)]
    check_each(parsed(BRANCHES.replace("MEMBERS", "e, x")), *inputs)


def test_a_length_that_depends_on_the_data_is_refused():
    with pytest.raises(UnsupportedModel, match=r"If 's'.*'p'.*depends on the data"):
        Case(parsed(BRANCHES.replace("MEMBERS", "e")), {"x": X, "p": np.array(True), "i": np.array(0)}).graph()


def test_an_optional_is_full_or_empty_at_build_time():
    model = parsed("""(float[3] x) => (float[3] y, bool has) {
        full = Optional (x)
        empty = Optional <type = float[3]> ()
        has = OptionalHasElement (empty)
        y = If (has) <then_branch = a () => (float[3] r) { r = OptionalGetElement (empty) },
                      else_branch = b () => (float[3] r) { e = OptionalGetElement (full)  r = Neg (e) }>
    }""")
    check_each(model, {"x": X})


def test_sequences_among_the_inputs_and_outputs_are_their_members(tmp_path):
    model = parsed("""(seq(float[N]) parts, float[1] gain) => (seq(float[N]) scaled) {
        scaled = SequenceMap (parts, gain) <body = b (float[N] v, float[1] g) => (float[N] w) { w = Mul (v, g) }>
    }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(UnsupportedModel, match=r"input 'parts'.*--shape parts\.0="):
        load_graph(path)
    inputs = {"parts.0": X, "parts.1": X[:2], "gain": X[2:]}
    graph = load_graph(path, {name: array.shape for name, array in inputs.items()})
    assert (graph.inputs, graph.outputs) == (tuple(inputs), ("scaled.0", "scaled.1"))
    (expected,) = in_onnxruntime(model, {"parts": [X, X[:2]], "gain": X[2:]})
    reference = reference_for(path, inputs, graph.values).tensors
    for name, actual, wanted in zip(graph.outputs, evaluate_graph(graph, [*inputs.values()]), expected, strict=True):
        assert_close(actual, wanted)
        assert_close(reference[name], wanted)
