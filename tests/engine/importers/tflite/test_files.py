"""TFLite files as people have them: shapes, cuts, refusals, stored forms and limits."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests import processes
from tests.engine.importers.tflite import files
from tests.engine.importers.tflite.cases.stateful import loop, streaming
from tests.engine.importers.tflite.files import Net, Op, Slot, constant
from tilewright import UnsupportedModel, UserError
from tilewright.errors import IndexOutOfRange
from tilewright.graph import SizeWishes
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.load import load_graph, tensor_names

X = np.array([1, -2, 3], "float32")


@pytest.fixture
def save(tmp_path):
    def saved(*nets, name="modèle 1.TFLITE"):
        (tmp_path / name).write_bytes(files.pack(files.describe(*nets)))
        return tmp_path / name

    return saved


def named(*names, shape=(3,)):
    return [Slot(shape, fields={"name": name}) for name in names]


def detector():
    x, boxes, scores, side, kept, odd, late, y, w = named(
        "x", "boxes", "scores", "side", "kept", "odd", "late", "y", "w"
    )
    ops = [
        Op("ABS", [x], [boxes]),
        Op("LOGISTIC", [x], [scores]),
        Op("EXP", [x], [side]),
        Op("Mystery", [boxes, scores], [kept]),
        Op("FlexErf", [kept], [odd]),
        Op("edgetpu-custom-op", [odd], [late]),
        Op("MAXIMUM", [late, side], [y]),
        Op("NEG", [x], [w]),
    ]
    return Net(ops, outputs=[y, w])


def test_every_unsupported_node_is_listed_at_once_with_a_cut_that_loses_nothing(save):
    with pytest.raises(UnsupportedModel, match=r"(?s)'kept'.*not supported.*'odd'.*TensorFlow.*Edge TPU") as caught:
        load_graph(save(detector()))
    graph = load_graph(save(detector()), outputs=caught.value.cut_outputs)
    assert graph.outputs == ("boxes", "scores", "side", "w")
    np.testing.assert_allclose(evaluate_graph(graph, [X]), [abs(X), 1 / (1 + np.exp(-X)), np.exp(X), -X], 1e-6)


def test_a_model_can_start_after_an_unsupported_node(save):
    graph = load_graph(save(detector()), inputs=["late"], outputs=["y"])
    assert graph.inputs == ("x", "late")
    np.testing.assert_allclose(evaluate_graph(graph, [X, 2 * X])[0], np.maximum(np.exp(X), 2 * X), 1e-6)


def test_a_misspelt_cut_gets_suggestions(save):
    assert "scores" in tensor_names(save(detector()))
    with pytest.raises(UserError, match="similar names are 'scores'"):
        load_graph(save(detector()), outputs=["score"])


def test_a_cut_keeps_the_state_that_feeds_it(save):
    nets = streaming("float32")
    nets[0].outputs[1].fields = {"name": "earlier"}
    graph, states = load_graph(save(*nets), outputs=["earlier"]), {}
    rows = np.arange(8, dtype="float32").reshape(2, 1, 4)
    last = [evaluate_graph(graph, [row], states) for row in rows][-1]
    np.testing.assert_array_equal(last[0][-1:], rows[0])


def test_only_dimensions_that_the_file_leaves_open_can_change(save):
    x = Slot((1, 3), fields={"name": "x", "shapeSignature": [-1, 3]})
    path = save(Net([Op("NEG", [x], named("y", shape=(1, 3)))]))
    assert [load_graph(path, shapes).values["y"].shape for shapes in ({}, {"x": (5, 3)})] == [(1, 3), (5, 3)]
    with pytest.raises(UserError, match=r"input 'x' has shape \(\?, 3\), so it cannot be \(1, 4\)"):
        load_graph(path, {"x": (1, 4)})
    with pytest.raises(UserError, match="there is no input 'z'; the inputs are 'x'"):
        load_graph(path, {"z": (1, 3)})


def test_a_cycle_and_a_truncated_file_are_explained(save):
    x, a, y = named("x", "a", "y")
    path = save(Net([Op("MAXIMUM", [x, y], [a]), Op("NEG", [a], [y])]))
    with pytest.raises(UserError, match="cycle"):
        load_graph(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match=r"1\.TFLITE: the TFLite file is truncated"):
        load_graph(path)


def test_weights_after_the_flatbuffer_are_read(tmp_path):
    model = files.describe(Net([Op("MAXIMUM", [Slot((3,)), constant(X, "float32")], [Slot((3,))])]))
    model.buffers[1] = schema.BufferT(offset=4096, size=X.nbytes)
    (tmp_path / "large.tflite").write_bytes(files.pack(model).ljust(4096, b"\0") + (2 * X).tobytes())
    np.testing.assert_array_equal(evaluate_graph(load_graph(tmp_path / "large.tflite"), [X])[0], np.maximum(X, 2 * X))


def filled(*shape):
    made = Slot(shape)
    fill = Op("FILL", [constant(shape), constant(1, "float32")], [made])
    return [Net([fill, Op("MAXIMUM", [made, Slot((1,))], [Slot(shape)])])]


def recursive():
    def calling():
        options = ("StableHLOComposite", {"name": "again", "decompositionSubgraphIndex": 1})
        return Net([Op("STABLEHLO_COMPOSITE", [Slot((3,))], [Slot((3,))], options)])

    return [calling(), calling()]


PAST_THE_LIMITS = {
    "2,147,483,647 elements": filled(10**6, 10**6),
    "1024 MiB": filled(30_000, 30_000),
    "the limit is 16": filled(*[1] * 17),
    "more than 64 deep": recursive(),
    "4,096 iterations": loop(constant([-(10**9)])),
    "limit for a state": [Net([Op("NEG", [Slot((30_000, 30_000), variable=True)], [Slot((30_000, 30_000))])])],
}


def test_models_past_the_limits_are_refused_within_caps_on_memory_and_time(save):
    paths = [save(*nets, name=f"{k}.tflite") for k, nets in enumerate(PAST_THE_LIMITS.values())]
    script = """
import sys, tilewright.importers.load
for path in sys.argv[1:]:
    try:
        tilewright.importers.load.load_graph(path)
    except tilewright.UnsupportedModel as error:
        print(repr(error))
"""
    result = processes.run(
        *processes.limited(cpu=20, **{"as": 1 << 30}), *processes.PYTHON, script, *paths, timeout=600
    )
    assert result.returncode == 0, result.stderr
    for cause, message in zip(PAST_THE_LIMITS, result.stdout.splitlines(), strict=True):
        assert cause in message


def test_a_further_signature_that_shares_a_variable_is_refused(save):
    nets = streaming("float32")
    nets[0].signature = "step"
    path = save(*nets, replace(nets[0], signature="again"))
    assert load_graph(path, signature="step").states
    with pytest.raises(UnsupportedModel, match=r"'again' shares the variable .* with 'step'"):
        load_graph(path, signature="again")


def test_a_branch_that_does_not_fit_the_shapes_fails_only_when_it_is_taken(save):
    def branch(length):
        return Net([Op("MAXIMUM", [Slot((3,)), constant(np.zeros(length), "float32")], [Slot((3,))])])

    options = ("If", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2})
    graph = load_graph(
        save(Net([Op("IF", [Slot((), "bool"), Slot((3,))], [Slot((3,))], options)]), branch(3), branch(4))
    )
    np.testing.assert_array_equal(evaluate_graph(graph, [np.array(True), X])[0], np.maximum(X, 0))
    with pytest.raises(IndexOutOfRange):
        evaluate_graph(graph, [np.array(False), X])


def test_a_loop_that_the_data_ends_runs_within_its_bound(tmp_path):
    data = files.pack(files.describe(*loop(Slot((1,), "int32"))))
    (path := tmp_path / "loop.tflite").write_bytes(data)
    with pytest.raises(UnsupportedModel, match=r"WHILE node .*--max-size"):
        load_graph(path)
    graph = load_graph(path, wishes=SizeWishes(most={"": 6}))
    calls = [[np.int32([start]), np.float32([1, 2, 3])] for start in (-2, 3, 9)]
    for inputs, expected in zip(calls, files.run_litert(data, calls), strict=True):
        for ours, theirs in zip(evaluate_graph(graph, inputs), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-6)
    with pytest.raises(IndexOutOfRange):
        evaluate_graph(graph, [np.int32([-3]), np.float32([1, 2, 3])])
