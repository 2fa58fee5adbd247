import gc

import numpy as np
import psutil
import pytest

import tilewright
from tests.processes import PYTHON, run
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright import Annotate, Reorder, Schedule, Split, UserError, from_tensors, te
from tilewright.records.database import Records


def distances(schedule_rule=None):
    a, b, r = te.placeholder((37, 19)), te.placeholder((19, 21)), te.axis(19)
    return a, b, te.compute((37, 21), lambda i, j: te.sum(abs(a[i, r] - b[r, j]), r), "d", schedule_rule=schedule_rule)


A, B = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in [(37, 19), (19, 21)])
DISTANCES = np.abs(A[:, :, None] - B).sum(1)
STEPS = (Split("sum2", "j", (8,)), Reorder("sum2", ("i", "j.0", "r", "j.1")), Annotate("sum2", "j.1", "vectorize"))


def test_a_loaded_model_describes_itself_runs_and_refuses_wrong_inputs(tmp_path):
    with tilewright.load(write_dense(tmp_path / "m.onnx", "batch"), shapes={"x": [3, 48]}) as model:
        assert (model.inputs, model.outputs) == ({"x": ((3, 48), np.float32)}, {"y": ((3, 40), np.float32)})
        by_position, by_name = model.run(dense_input(3)), model.run(x=-dense_input(3))
        assert_is_dense_of(by_position["y"], dense_input(3))
        assert_is_dense_of(by_name["y"], -dense_input(3))
        with pytest.raises(UserError, match=r"must have shape \(3, 48\)"):
            model.run(dense_input(4))
    with pytest.raises(UserError, match="closed"):
        model.run(dense_input(3))


def test_an_expression_tunes_with_a_rule_from_the_users_own_script(data_folder):
    @tilewright.register_rule("cpu.lanes_of_columns")
    def rule(state, stage, target):
        return state.apply(*STEPS)

    a, b, d = distances("lanes_of_columns")
    with from_tensors([a, b], [d], threads=1) as model:
        with pytest.warns(UserWarning, match="no kernel or stage is called 'Conv'"):
            while "cpu.lanes_of_columns" not in {trial.rule for trial in stored()}:
                assert len(stored()) < 200
                assert model.tune(2, schedule_rules={"Conv": "other"}) > 0
        np.testing.assert_allclose(model.run(A, B)["d"], DISTANCES, rtol=1e-5)


def stored():
    with Records() as records:
        return list(records.trials())


def test_a_schedule_copied_as_python_is_measured_pinned_and_run():
    a, b, d = distances()
    exec(Schedule("direct", STEPS).to_python(), copied := {})
    with from_tensors([a], [d], constants={b: B}, threads=1) as model:
        (kernel,) = model.kernels
        assert kernel.state().apply(*STEPS).steps == kernel.state(copied["schedule"]).steps
        assert "j.1" in kernel.loops(copied["schedule"])
        assert kernel.measure(copied["schedule"]) == stored()[-1].seconds
        kernel.pin(Schedule())
        assert kernel.schedule == Schedule()
        kernel.pin(None)
        assert kernel.schedule == copied["schedule"]
        np.testing.assert_allclose(model.run(A)["d"], DISTANCES, rtol=1e-5)
        with pytest.raises(tilewright.IllegalStep):
            kernel.measure(Schedule("direct", STEPS[1:]))


def test_an_index_from_data_is_checked_and_a_forgotten_model_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    table, ids = te.placeholder((5,)), te.placeholder((2,), "int64")
    model = from_tensors([table, ids], [te.compute((2,), lambda i: table[te.checked(ids[i], 5)])])
    assert list(model.inputs) == ["input", "input_1"]
    assert model.run(A[0, :5], [4, 0])["compute"].tolist() == [A[0, 4], A[0, 0]]
    with pytest.raises(UserError, match="outside the tensor"):
        model.run(A[0, :5], [5, 0])
    del model
    gc.collect()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_script_needs_no_main_guard_and_no_close():
    script = """
import numpy as np
from tilewright import from_tensors, te
print("once")
x = te.placeholder((3,), "int32")
model = from_tensors([x], [te.compute((3,), lambda i: x[2 - i] * 2, "y")])
print(model.run(np.int32([1, 2, 3]))["y"])
"""
    result = run(*PYTHON, script)
    assert (result.stdout, result.stderr, result.returncode) == ("once\n[6 4 2]\n", "", 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda a, b, d: ([a], [d], {}), "not among its inputs"),
        (lambda a, b, d: ([a, b], [a], {}), "cannot be an output"),
        (lambda a, b, d: ([a, b, d], [d], {}), "cannot be an input"),
        (lambda a, b, d: ([a, b], [d], {b: B}), "once"),
        (lambda a, b, d: ([a], [d], {b: A}), r"has shape \(19, 21\)"),
    ],
)
def test_a_malformed_expression_is_explained(arguments, cause):
    inputs, outputs, constants = arguments(*distances())
    with pytest.raises(UserError, match=cause):
        from_tensors(inputs, outputs, constants=constants)


X, R = te.placeholder((8, 4), name="x"), te.axis(4)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda i: te.select(i == 0, X[i, 0], 1), r"write a.equal\(b\)"),
        (lambda i, j: X[i, j], "a function that takes 1 indices"),
        (lambda i: te.sum(X[i, R], R) / 4, "in a second compute"),
        (lambda i: te.sqrt(te.sum(X[i, R] ** 2, R)), "in a second compute"),
        (lambda i: X[i, :], "neither a number nor an expression"),
        (lambda i: None, "neither a number nor an expression"),
        (lambda i: te.exp(i), "applies exp to int32, but it takes floats"),
        (lambda i: X[i, 0] // 2, "applies floordiv to float32"),
        (lambda i: X[i, 0] & X[i, 1], "takes integers or bool"),
        (lambda i: te.sum(X[i, R] > 0, R), "applies add to bool"),
        (lambda i: te.sum(X[i, R], [R, R]), "each named once"),
        (lambda i: te.sum(X[i, 0], i), "axes from te.axis"),
        (lambda i: te.placeholder((8,), "float")[i], "use one of bool, int8"),
        (lambda i: te.placeholder(8)[i], "give a tuple"),
        (lambda i: te.sum(X[i, 0], te.axis(-1)), "none below 0"),
        (lambda i: te.compute((10**6, 10**6), lambda j, k: 0.0)[i, i], "2147483647 elements"),
    ],
)
def test_a_slip_in_an_expression_is_explained(value, cause):
    with pytest.raises(UserError, match=cause):
        from_tensors([X], [te.compute((8,), value)])


def test_a_type_may_be_given_as_numpy_has_it():
    assert [te.placeholder((1,), dtype).dtype for dtype in (np.float32, np.dtype("i1"))] == ["float32", "int8"]
