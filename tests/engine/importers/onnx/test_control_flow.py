"""If, Loop, Scan and functions, flattened into one graph."""

import numpy as np
import onnx
import pytest

from tests.engine.importers.onnx.models import Case, assert_close, in_onnxruntime, parsed
from tilewright import UnsupportedModel, onnx_backend
from tilewright.api.comparison import random_inputs
from tilewright.errors import IndexOutOfRange
from tilewright.importers.references import reference_for

X = np.array([1, -2, 3], "float32")


def check_each(model, *input_sets):
    """One compiled program serves every set of inputs, so no branch can have been decided at build time."""
    prepared = onnx_backend.prepare(model)
    for inputs in input_sets:
        case = Case(model, inputs)
        case.check(case.evaluated())
        case.check(prepared.run(inputs))


def test_nested_branches_follow_the_data():
    model = parsed("""(float[3] x, bool p, bool q) => (float[3] y) {
        y = If (p) <
            then_branch = a () => (float[3] r) { r = If (q) <
                then_branch = b () => (float[3] s) { s = Mul (x, x) },
                else_branch = c () => (float[3] s) { s = Identity (x) }> },
            else_branch = d () => (float[3] r) { r = Constant <value = float[3] {7, 8, 9}> () }>
    }""")
    check_each(model, *({"x": X, "p": np.array(p), "q": np.array(q)} for p in (True, False) for q in (True, False)))


def test_a_bad_index_in_the_branch_not_taken_is_no_error():
    model = parsed("""(float[3] x, int64 i) => (float y) {
        n = Constant <value = int64 {3}> ()
        valid = Less (i, n)
        y = If (valid) <then_branch = a () => (float r) { r = Gather (x, i) },
                        else_branch = b () => (float r) { r = ReduceMax <keepdims = 0> (x) }>
    }""")
    check_each(model, {"x": X, "i": np.array(1)}, {"x": X, "i": np.array(1000)})


def test_a_branch_that_shapes_rule_out_may_hold_anything():
    model = parsed("""(float[3] x) => (float[3] y) {
        size = Size (x)
        three = Constant <value = int64 {3}> ()
        usual = Equal (size, three)
        y = If (usual) <then_branch = a () => (float[3] r) { r = Neg (x) },
                        else_branch = b () => (float[3] r) { r = local.Mystery (x) }>
    }""")
    assert [node.op_type for node in Case(model, {"x": X}).graph().nodes if node.op_type != "Identity"] == ["Neg"]
    case = Case(model, {"x": X}, [-X])
    case.check(case.compiled())


RATES = """(float[N] x, int64 rate) => (float[2] y) <int64 usual = {16000}, int64[2] pairs = {2, 2}> {
    wide = Equal (rate, usual)
    y = If (wide) <
        then_branch = a () => (float[2] r) {
            rows = Reshape (x, pairs)
            r = Einsum <equation = "ij->i"> (rows)
        },
        else_branch = b () => (float[2] r) {
            w = Constant <value = float[3, 2] {1, 2, 3, 4, 5, 6}> ()
            r = MatMul (x, w)
        }>
}"""


@pytest.mark.parametrize(("length", "fitting", "other"), [(4, 16000, 8000), (3, 8000, 16000)])
def test_a_branch_that_does_not_fit_the_shapes_fails_only_when_it_is_taken(length, fitting, other):
    x, model = np.arange(length, dtype="float32"), parsed(RATES)
    case = Case(model, {"x": x, "rate": np.array(fitting)})
    check_each(model, case.inputs)
    for run in (Case.evaluated, Case.compiled):
        with pytest.raises(IndexOutOfRange):
            run(Case(model, {"x": x, "rate": np.array(other)}))
    made_up = Case(model, dict(zip(case.inputs, random_inputs(case.graph()), strict=True)))
    made_up.check(made_up.evaluated())


def test_a_model_with_such_a_branch_has_a_reference_to_be_checked_against(tmp_path):
    onnx.save(parsed(RATES), tmp_path / "model.onnx")
    case = Case(parsed(RATES), {"x": np.arange(4, dtype="float32"), "rate": np.array(16000)})
    case.check([reference_for(tmp_path / "model.onnx", case.inputs, {"y": case.graph().values["y"]}).tensors["y"]])


def test_a_model_is_refused_if_no_branch_fits_or_one_is_only_unsupported():
    with pytest.raises(UnsupportedModel, match=r"If 'y': neither branch fits.*Reshape 'rows'.*MatMul 'r'"):
        Case(parsed(RATES), {"x": np.zeros(5, "float32"), "rate": np.array(0)}).graph()
    odd = parsed(RATES.replace("MatMul (x, w)", "local.Mystery (x)"))
    with pytest.raises(UnsupportedModel, match="the operator is not supported"):
        Case(odd, {"x": np.zeros(4, "float32"), "rate": np.array(0)}).graph()


DOUBLING = """(float[3] x, float limit) => (float[3] y, int64 count) {
    bound = Constant <value = int64 {BOUND}> ()
    zero = Constant <value = int64 {0}> ()
    top = ReduceMax <keepdims = 0> (x)
    start = Less (top, limit)
    y, count = Loop (bound, start, x, zero) <body = b (int64 i, bool go, float[3] v, int64 n)
            => (bool more, float[3] w, int64 m) {
        w = Add (v, v)
        largest = ReduceMax <keepdims = 0> (w)
        more = Less (largest, limit)
        m = Add (n, i)
    }>
}"""


def test_a_bounded_loop_stops_when_the_data_says_so():
    model = parsed(DOUBLING.replace("BOUND", "4"))
    check_each(model, *({"x": X, "limit": np.array(limit, "float32")} for limit in (0, 5, 20, 1e9)))


def test_a_loop_that_only_the_data_ends_needs_a_bound():
    with pytest.raises(UnsupportedModel, match=r"Loop 'y'.*--max-size"):
        Case(parsed(DOUBLING.replace("BOUND", str(2**63 - 1))), {"x": X, "limit": np.array(9, "float32")}).graph()


def test_a_while_loop_on_a_counter_is_unrolled_and_may_grow_its_values():
    model = parsed("""(float[3] x) => (float[?] y, float[?] sums) {
        go = Constant <value = bool {1}> ()
        y, sums = Loop ("", go, x) <body = b (int64 i, bool c, float[?] v) => (bool more, float[?] w, float sum) {
            two = Constant <value = int64 {2}> ()
            more = Less (i, two)
            w = Concat <axis = 0> (v, x)
            sum = ReduceSum <keepdims = 0> (w)
        }>
    }""")
    check_each(model, {"x": X})


def test_scan_honours_axes_and_directions():
    model = parsed("""(float[2] start, float[2, 3] x, float[3, 2] z) => (float[2] last, float[2, 3] y) {
        last, y = Scan (start, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] row) {
                scaled = Mul (s, p)
                t = Add (scaled, q)
                row = Neg (t)
            }>
    }""")
    grid = np.arange(6, dtype="float32")
    check_each(model, {"start": X[:2], "x": grid.reshape(2, 3), "z": grid.reshape(3, 2) - 2})


def test_local_functions_nest_and_take_attributes_with_defaults():
    functions = """
        <domain: "local", opset_import: ["": 22]>
        Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
        <domain: "local", opset_import: ["": 22, "local": 1]>
        Twice <first> (a) => (b, c) { b = local.Leak <slope: float = @first> (a)  c = local.Leak (b) }
    """
    model = parsed(
        "(float[3] x) => (float[3] y, float[3] z) { y, z = local.Twice <first = 0.5> (x) }", functions=functions
    )
    for actual, expected in zip(Case(model, {"x": X}).evaluated(), ([1, -1, 3], [1, -0.25, 3]), strict=True):
        assert_close(actual, np.array(expected, "float32"))


def test_nodes_out_of_order_are_sorted():
    model = parsed("(float[3] x) => (float[3] y) { y = Add (a, b)  b = Abs (a)  a = Neg (x) }")
    assert_close(Case(model, {"x": X}).evaluated()[0], in_onnxruntime(model, {"x": X})[0])
