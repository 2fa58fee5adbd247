"""ONNX operators on sizes that vary, against ONNX Runtime: all cases in the evaluator, and a sample in compiled code.

TILEWRIGHT_COMPILED_EVERY=1 pytest tests/engine/importers/onnx/test_ranges.py    # compiles them all
"""

import os
import zlib
from functools import partial

import numpy as np
import onnx
import pytest

from tests.engine.importers.onnx.models import assert_close, in_onnxruntime
from tests.engine.importers.onnx.ranged import ranged
from tests.engine.importers.onnx.ranged_cases import BATCH, CASES, SOME, branching
from tests.engine.sampled import compile_untuned, load_models
from tilewright import UnsupportedModel
from tilewright.errors import UserError
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.load import load_graph
from tilewright.targets.host import host_target
from tilewright.tensor import Load, walk

COMPILED_EVERY = int(os.environ.get("TILEWRIGHT_COMPILED_EVERY", 40))
ALWAYS_COMPILED = ("float-rounding", "if-that-pads", "resize-of-audio", "rnn")


@pytest.mark.parametrize("name", CASES)
def test_one_graph_is_right_over_its_range(name):
    CASES[name].check(partial(evaluate_graph, CASES[name].graph()))


@pytest.mark.parametrize(
    "name", [n for n in CASES if zlib.crc32(n.encode()) % COMPILED_EVERY == 0 or n in ALWAYS_COMPILED]
)
def test_one_library_is_right_over_its_range(name):
    with load_models([compile_untuned(CASES[name].graph())], host_target(), 1) as library:
        CASES[name].check(library.model().run_list)


def shapes_of(graph):
    return [str(list(graph.values[name].shape)) for name in graph.outputs]


def test_arithmetic_in_floats_is_a_size_where_a_line_gives_the_same():
    assert shapes_of(CASES["half"].graph()) == ["[N // 2]"]
    assert shapes_of(CASES["resize-of-audio"].graph()) == ["[1, 2, 300*N]", "[1, 2, N]"]
    assert CASES["root"].graph().found


def test_a_whole_scale_is_one_copy_that_needs_no_table():
    (node,) = (x for x in CASES["resize-floor-asymmetric-whole"].graph().nodes if x.op_type == "Resize")
    indices = (index for stage in node.dag.stages for load in stage.loads() for index in load.indices)
    assert not any(isinstance(x, Load) for x in walk(indices))


def test_dimensions_that_must_be_equal_become_one_size():
    case = ranged(
        "float[A, 2] x, float[B, 3] z",
        "y = Concat<axis=1>(x, z)",
        A=range(2, 99, 2),
        B=range(3, 41, 3),
        tried=[(6, 6), (36, 36)],
    )
    (symbol,) = (graph := case.graph()).given
    assert (symbol.name, symbol.least, symbol.most) == ("A", 6, 36)
    case.check(partial(evaluate_graph, graph))
    with pytest.raises(UserError, match="cannot run with A = 9"):
        evaluate_graph(graph, case.inputs({"A": 9, "B": 9}))


def test_a_mask_that_may_broadcast_leaves_the_sizes_of_what_it_masks_alone():
    body = "k = Transpose(x) s = MatMul(x, k) t = Add(s, m) p = Softmax(t) y = MatMul(p, x)"
    case = ranged(
        "float[S, 4] x, float[1, T] m", body, "t y", S=range(1, 513), T=range(1, 513), tried=[(5, 5), (5, 1), (1, 1)]
    )
    graph = case.graph()
    assert shapes_of(graph) == ["[S, S]", "[S, 4]"]
    case.check(partial(evaluate_graph, graph))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            ranged("float[N, 2] x", "y = Squeeze(x)", N=SOME),
            r"Squeeze 'y': its rank depends on N; .* to 1 or to 2\.\.40",
        ),
        (branching("r = Unsqueeze(x, first)", "r = Abs(x)"), r"If 'z': its rank depends on N; .* 1\.\.4 or to 5\.\.40"),
        (
            ranged("float[N] x", "q = SplitToSequence(x) y = SequenceLength(q)", N=SOME),
            "SplitToSequence 'q': .* size N",
        ),
    ],
)
def test_what_cannot_vary_is_refused_with_the_node_and_the_size(case, message):
    with pytest.raises(UnsupportedModel, match=message):
        case.graph()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("if-with-a-misfit", {"N": 4}),
        ("gather-last", {"N": 2}),
        ("space-to-depth", {"H": 3, "W": 4}),
        ("broadcast-ones", {"A": 2, "B": 3}),
        ("squeeze-where-it-is-1", {"N": 2, "M": 1}),
    ],
)
def test_sizes_at_which_onnx_runtime_fails_are_refused_by_name(name, sizes):
    with pytest.raises(UserError, match=r"cannot run with .* = \d.*: node '\w+' needs"):
        evaluate_graph(CASES[name].graph(), CASES[name].inputs(sizes))


def test_a_cut_input_takes_every_size_that_the_part_before_it_gives(tmp_path):
    body = "p = MaxPool<kernel_shape=[2], strides=[2]>(x) q = Neg(p) r = Abs(p) y = Add(q, r)"
    case, path = ranged("float[B, 2, N] x", body, "q r y", B=BATCH, N=range(4, 41)), tmp_path / "model.onnx"
    onnx.save(case.model, path)
    graph = load_graph(path, case.shapes(case.ranges), inputs=["q", "r"], outputs=["y"])
    assert [(x.name, x.least, x.most) for x in graph.given] == [("B", 1, 3), ("q_2", 2, 20)]
    *middle, expected = in_onnxruntime(case.model, {"x": np.linspace(-1, 1, 52, dtype="f").reshape(2, 2, 13)})
    assert_close(*evaluate_graph(graph, middle), expected)
