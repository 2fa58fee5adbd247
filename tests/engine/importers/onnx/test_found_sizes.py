"""Sizes that depend on data, against ONNX Runtime, and their bounds."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from tests.engine.importers.onnx.found_cases import CASES, NO_LIMIT, floats, suppression
from tests.engine.importers.onnx.models import Case, assert_close, in_onnxruntime
from tests.engine.importers.onnx.ranged import ranged
from tests.engine.sampled import compile_untuned, load_models
from tilewright import onnx_backend
from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import SizeWishes, evaluate_graph
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import read_onnx
from tilewright.planning.partition import partition
from tilewright.targets.host import host_target
from tilewright_resources.loader import RunError

COMPILED = ("few nonzero among many", "branches of different lengths", "loop over a varying length", "slices")
BAD_SIZE, OVER_BOUND = 14, 15


def graph_of(case, most=None, samples=None):
    return read_onnx(
        ModelFile(case.model), case.shapes(case.ranges), wishes=SizeWishes(most=most or {}, samples=samples)
    )


def bounds(case, most=None, samples=None):
    return [symbol.most for symbol in graph_of(case, most, samples).found]


@contextmanager
def compiled(graph):
    with load_models([compile_untuned(graph)], host_target(), 1) as library:
        yield library.model().run_list


def status_of(run, *inputs):
    with pytest.raises(RunError) as caught:
        run(inputs)
    return caught.value.status


@pytest.mark.parametrize("name", CASES)
def test_the_graph_is_right_over_its_range(name):
    CASES[name].check(partial(evaluate_graph, CASES[name].graph()))


@pytest.mark.parametrize("name", COMPILED)
def test_so_is_the_library(name):
    with compiled(CASES[name].graph()) as run:
        CASES[name].check(run)


def test_a_detector_with_its_suppression_gives_onnx_runtimes_boxes():
    """As YOLO's exports: a box and a score for each class in each cell, and then the kept ones in rows of six."""
    detector = ranged(
        "float[1, 3, h, w] image",
        """maps = Conv <strides = [2, 2]> (image, filters) cells = Reshape(maps, rows)
        codes, logits = Split <axis = 1> (cells, parts) scores = Sigmoid(logits)
        shares = Sigmoid(codes) sized = Mul(shares, reach) boxes = Transpose <perm = [0, 2, 1]> (sized)
        kept = NonMaxSuppression <center_point_box = 1> (boxes, scores, limit, most, least)
        places = Gather <axis = 1> (kept, image_and_box) own = GatherND(boxes, places)
        found = GatherND(scores, kept) column = Unsqueeze(found, second)
        labels = Gather <axis = 1> (kept, second) real = Cast <to = 1> (labels)
        y = Concat <axis = 1> (own, column, real)""",
        filters=(9, 3, 2, 2),
        rows=[1, 9, -1],
        parts=[4, 5],
        reach=floats(640, 640, 200, 200).reshape(4, 1),
        limit=[10],
        most=floats(0.45),
        least=floats(0.6),
        image_and_box=[0, 2],
        second=[1],
        h=range(2, 65),
        w=range(2, 65),
    )
    with compiled(detector.graph()) as run:
        detector.check(run)


def counted(count, inputs="int64[4] x"):
    return ranged(inputs, f"{count} [steps] y = Range(zero, n, one)", zero=0, one=1, most=300, half=np.float32(2.5))


SUM = "n = ReduceSum <keepdims = 0> (v)"
UNBOUNDED = counted("n = ReduceMax <keepdims = 0> (x)")


@pytest.mark.parametrize(
    ("count", "inputs", "bound"),
    [
        ("top = ReduceMax <keepdims = 0> (x) n = Min(top, most)", "int64[4] x", 300),
        (f"v = Cast <to = 7> (x) {SUM}", "bool[3, 7] x", 21),
        (f"s = Sigmoid(x) m = Mul(s, half) c = Ceil(m) v = Cast <to = 7> (c) {SUM}", "float[10] x", 30),
        ("v = Cast <to = 7> (x) sums = CumSum(v, zero) n = ReduceMax <keepdims = 0> (sums)", "uint8[4] x", 1020),
    ],
)
def test_a_bound_follows_from_the_nodes_before(count, inputs, bound):
    assert bounds(counted(count, inputs)) == [bound]


def test_a_bound_follows_from_what_later_nodes_need():
    case = ranged(
        "float[12] x, int64[2] lengths",
        "n = ReduceMax <keepdims = 0> (lengths) y = Range(zero, n, one) real = Cast <to = 1> (y) z = Mul(x, real)",
        "y z",
        zero=0,
        one=1,
    )
    assert bounds(case) == [12]


def test_without_any_the_refusal_names_the_node_and_the_option():
    with pytest.raises(UnsupportedModel, match=r"Range 'steps': .* --max-size NODE=N$"):
        graph_of(UNBOUNDED)


def test_the_user_bounds_one_node_or_all():
    assert bounds(UNBOUNDED, {"": 9}) == [9]
    assert bounds(UNBOUNDED, {"": 9, "steps": 70}) == [70]
    with pytest.raises(UserError, match=r"names 'step'.*are 'steps'"):
        graph_of(UNBOUNDED, {"": 9, "step": 70})


def test_a_general_bound_tightens_a_derived_one_but_not_one_inside_another_found_size():
    case = ranged("bool[50] x", "y = NonZero(x) many = Tile(y, thrice) z = NonZero(many)", "y z", thrice=[1, 3])
    assert (bounds(case), bounds(case, {"": 10}), bounds(case, {"": 99})) == ([50, 150], [10, 30], [50, 150])


def test_a_bound_that_is_too_wide_for_memory_is_named_or_else_taken_from_the_samples():
    case = ranged("bool[90000] x", "[where] at = NonZero(x) column = Transpose(at) y = Sub(column, at)")
    with pytest.raises(UnsupportedModel, match=r"'where' may be 90,000.*--max-size"):
        graph_of(case)
    (bound,) = bounds(case, samples={"x": np.arange(90000) < 20})
    assert 20 <= bound < 100


def test_passing_a_bound_is_a_status_and_so_is_a_negative_size():
    case = ranged("int64[1] n, bool[40] x", "[fill] y = ConstantOfShape(n) z = NonZero(x)", "y z")
    with compiled(graph_of(case, {"": 5})) as run:
        assert [x.shape for x in run([np.array([5]), np.arange(40) < 5])] == [(5,), (1, 5)]
        assert status_of(run, np.array([5]), np.arange(40) < 6) == OVER_BOUND
        assert [status_of(run, np.array([n]), np.arange(40) < 0) for n in (6, 2**63 - 1)] == [OVER_BOUND] * 2
        assert status_of(run, np.array([-1]), np.arange(40) < 0) == BAD_SIZE


def test_a_loop_that_runs_past_its_bound_is_a_status():
    case = ranged(
        "float x",
        """y, z = Loop("", yes, x) <body = step (int64 i, bool on, float v) => (bool more, float next, float shown)
            { next = Add(v, v) more = Less(next, high) shown = Neg(v) }>""",
        "y z",
        yes=True,
        high=np.float32(100),
    )
    with compiled(graph_of(case, {"": 4})) as run:
        for x in (7, 60):
            given = Case(case.model, {"x": np.array(x, np.float32)})
            given.check(run(given.inputs))
        assert status_of(run, np.array(6, np.float32)) == OVER_BOUND
    slow = Case(case.model, {"x": np.array(0.01, np.float32)})
    slow.check(evaluate_graph(graph_of(case, samples=slow.inputs), [*slow.inputs.values()]))


def test_bounding_the_candidates_of_a_suppression_saves_their_memory():
    case = suppression((1, 80, 8400), NO_LIMIT, 0.5, 0.5)
    graphs = graph_of(case), graph_of(case, {"y/candidates": 1000})
    largest = [max(graph.values[n].bytes for node in graph.nodes for n in node.outputs) for graph in graphs]
    assert largest[1] < 100_000 < 10_000_000 < largest[0]


def test_the_backend_takes_the_bound_that_each_call_needs():
    model = counted("n = ReduceMax <keepdims = 0> (x)", "int64[20] x").model
    prepared = onnx_backend.prepare(model)
    for most in (3, 1, 500):
        inputs = {"x": np.arange(20) * most // 19}
        assert_close(prepared.run(inputs)[0], in_onnxruntime(model, inputs)[0])


@pytest.mark.parametrize(
    ("count", "is_direct"), [("v = Ceil(s)", True), ("r = Ceil(s) b = Less(r, s) v = Cast <to = 1> (b)", False)]
)
def test_a_convolution_whose_result_is_rounded_into_a_size_is_summed_directly(count, is_direct):
    case = ranged(
        "float[1, 16, 64] x",
        f"""c = Conv(x, w) s = Sigmoid(c) {count} sum = ReduceSum <keepdims = 0> (v) n = Cast <to = 7> (sum)
        y = Range(zero, n, one)""",
        w=(16, 16, 3),
        zero=0,
        one=1,
    )
    kernels = partition(case.graph()).kernels
    assert any(stage.sensitive for kernel in kernels for stage in kernel.workload.dag.stages) == is_direct
