"""Attention that divides after its second product, against a softmax in float64."""

import functools

import numpy as np
import pytest

from tests.engine.kernels import call_fenced, run_built
from tests.engine.variants.test_varying_sizes import one_kernel
from tilewright.codegen.kernel import build_kernel
from tilewright.graph.operators import matmul, reduce, softmax, total, transpose
from tilewright.graph.operators.elementwise import elementwise
from tilewright.planning.space import Space
from tilewright.targets.host import host_target
from tilewright.targets.profiles import load_target
from tilewright.tensor import Dag, DType, Workload, te
from tilewright.variants.variant import variant_names

ROWS, KEYS, DEPTH = 27, 37, 10


def weighing(weights=lambda scores: softmax(scores, [-1])):
    scores, values = te.placeholder((ROWS, KEYS)), te.placeholder((KEYS, DEPTH))
    return Workload.of(Dag((scores, values), (matmul(weights(scores), values),)))


def built(workload, **choices):
    candidate = Space(workload, host_target(), 1).realise({"variant": "deferred", **choices})
    assert choices.items() <= candidate.choices.items()
    assert candidate.schedule.variant == "deferred"
    return build_kernel(workload, candidate.schedule, host_target())


@functools.cache
def kernel():
    return built(weighing())


def weighed(scores, values):
    with np.errstate(invalid="ignore"):
        powers = np.exp(np.float64(scores) - scores.max(-1, keepdims=True, initial=-np.inf))
        return powers / powers.sum(-1, keepdims=True) @ np.float64(values)


def drawn(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_each_weight_is_as_exact_as_its_score():
    scores = np.full((ROWS, KEYS), -np.inf, np.float32)
    scores[:, :DEPTH] = np.linspace(-70, 0, ROWS * DEPTH).reshape(DEPTH, ROWS).T
    values = np.eye(KEYS, DEPTH, dtype=np.float32)
    error = abs(run_built(kernel(), [scores, values])[0] / weighed(scores, values) - 1)
    assert (error < 4e-7 + 1.2e-7 * abs(scores[:, :DEPTH])).all()


@pytest.mark.parametrize("mask", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_a_masked_key_has_no_weight_at_all(mask):
    scores, values = drawn(ROWS, KEYS), np.zeros((KEYS, DEPTH), np.float32)
    scores[:, 5], values[5] = mask, 3e38
    assert not run_built(kernel(), [scores, values])[0].any()


def test_scores_that_are_no_numbers_spoil_their_own_rows_alone():
    scores, values = drawn(ROWS, KEYS), drawn(KEYS, DEPTH)
    scores[0, 0] = scores[1, 17] = scores[2, -1] = np.nan
    scores[3, 3], scores[4], scores[5], scores[6, 9] = np.inf, -np.inf, -3e38, 3e38
    scores.view(np.uint32)[7, 8] = 0xFFC0_0101
    expected = weighed(scores, values)
    assert np.isnan(expected).any(1).sum() == 6
    np.testing.assert_allclose(run_built(kernel(), [scores, values])[0], expected, atol=1e-6)


def test_the_mean_of_huge_values_does_not_overflow():
    inputs = [np.zeros((ROWS, KEYS), np.float32), np.full((KEYS, DEPTH), 3e38, np.float32)]
    np.testing.assert_allclose(run_built(kernel(), inputs)[0], 3e38, rtol=1e-5)


def test_the_softmax_may_be_the_second_operand():
    scores, values = te.placeholder((ROWS, KEYS)), te.placeholder((DEPTH, KEYS))
    workload = Workload.of(Dag((scores, values), (matmul(values, transpose(softmax(scores, [-1]), [1, 0])),)))
    x, v = drawn(ROWS, KEYS), drawn(DEPTH, KEYS)
    np.testing.assert_allclose(run_built(built(workload), [x, v])[0], weighed(x, v.T).T, atol=1e-6)


@pytest.mark.parametrize("lanes", ["rows", "rows throughout"])
def test_attention_serves_a_range_of_lengths(lanes):
    def attention(x, _):
        return matmul(softmax(matmul(x, transpose(x, [0, 2, 1])), [-1]), x)

    workload, arguments = one_kernel([2, range(1, 61), 16], DType.FLOAT32, attention)
    code = built(workload, lanes=lanes)
    for length in (1, 25, 60):
        x, _ = inputs = arguments(length)
        (result,) = run_built(code, inputs, call_fenced)
        np.testing.assert_allclose(result, weighed(x @ x.transpose(0, 2, 1), x), atol=3e-6)


def less_another_maximum(scores):
    powers = elementwise(lambda x, top: te.exp(x - top), scores, reduce(scores, [0], te.max))
    return elementwise(lambda x, y: x * y, powers, elementwise(lambda x: 1 / x, total(powers, [1])))


@pytest.mark.parametrize(
    "weights", [lambda x: softmax(x, [0]), lambda x: softmax(x, [1], log=True), less_another_maximum]
)
def test_other_weights_are_left_alone(weights):
    assert "deferred" not in variant_names(weighing(weights))


def test_only_cpus_with_vectors_are_offered_it():
    offered = [
        name for name in ("x86-64-v3", "cortex-m7") if "deferred" in variant_names(weighing(), load_target(name))
    ]
    assert offered == ["x86-64-v3"]
