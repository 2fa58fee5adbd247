"""Random operators: their generator, their distributions, and their seeds."""

import math
import random

import numpy as np
import onnx
import pytest

import tilewright
from tests.engine.importers.onnx.ranged import ranged
from tests.engine.sampled import sampled_library
from tilewright.graph import dag_of, evaluate_graph
from tilewright.graph.compound.randomness import threefry
from tilewright.tensor import te
from tilewright.tensor.evaluate import evaluate

COUNT = 40_000
ZEROS = np.zeros(COUNT, np.float32)


def drawn(body, *inputs, outputs="y", declared=f"float[{COUNT}] x", **given):
    return evaluate_graph(ranged(declared, body, outputs, **given).graph(), inputs or [ZEROS])


def distance_from(cumulative, draws):
    """Kolmogorov and Smirnov's, scaled so that true draws pass 1.95 once in a thousand times."""
    shares = np.vectorize(cumulative)(np.sort(draws.astype(float)))
    return np.abs(shares - (np.arange(draws.size) + 0.5) / draws.size).max() * math.sqrt(draws.size)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_generator_gives_threefrys_known_answers(key, counter, expected):
    words = threefry(*(tuple(te.const(word, "uint32") for word in pair) for pair in (key, counter)))
    assert tuple(evaluate(dag_of([te.compute([2], lambda k: te.pick(k, words))]), [])[0]) == expected


@pytest.mark.parametrize("source", ["Like <{}> (x)", f" <{{}}, shape = [{COUNT}]> ()"])
@pytest.mark.parametrize("dtype", [1, 11])
def test_normal_and_uniform_draws_have_their_distributions_and_are_independent(source, dtype):
    normal, uniform = (source.format(f"dtype = {dtype}, {x}") for x in ("mean = 1.0, scale = 2.0", "low = -3.0"))
    y, z = drawn(f"y = RandomNormal{normal} z = RandomUniform{uniform}", outputs="y z")
    assert y.dtype == z.dtype == onnx.helper.tensor_dtype_to_np_dtype(dtype)
    assert distance_from(lambda x: (1 + math.erf((x - 1) / math.sqrt(8))) / 2, y) < 1.95
    assert distance_from(lambda x: (x + 3) / 4, z) < 1.95
    assert np.abs(np.corrcoef([y[1:], y[:-1], z[1:], z[:-1]]) - np.eye(4)).max() < 0.02


def test_a_uniform_half_is_never_rounded_up_to_its_end():
    (y,) = drawn("y = RandomUniformLike <dtype = 10> (x)")
    assert 0.999 < y.max() < 1


def test_bernoulli_follows_each_elements_chance():
    chances = np.float32([0, 0.2, 0.9, 1])
    (y,) = drawn("y = Bernoulli <dtype = 9> (x)", np.resize(chances, COUNT))
    np.testing.assert_allclose(y.reshape(-1, 4).mean(0), chances, rtol=0.05)


def test_multinomial_follows_each_rows_logits():
    logits = np.float32([[1000, 1000 + math.log(3), -np.inf], [-np.inf, 0, 0]])
    (y,) = drawn(f"y = Multinomial <sample_size = {COUNT}> (x)", logits, declared="float[2, 3] x")
    shares = [np.bincount(row, minlength=3) / COUNT for row in y]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0.5, 0.5]], rtol=0.03)


@pytest.mark.parametrize(("training", "share"), [(True, 0.75), (False, 1)])
def test_dropout_keeps_a_share_and_scales_it_up(training, share):
    declared, ratio = f"float[{COUNT}] x, bool on", np.float32(0.25)
    y, mask = drawn(
        "y, z = Dropout(x, r, on)", ZEROS + 3, np.array(training), outputs="y z", declared=declared, r=ratio
    )
    assert mask.mean() == pytest.approx(share, abs=0.01)
    np.testing.assert_allclose(y, mask * 3 / share, rtol=1e-6)


def test_nodes_draw_alike_only_with_the_same_seed():
    seeds = {"a": "<seed = 1.0>", "b": "<seed = 1.0>", "c": "<seed = 2.0>", "d": "", "e": ""}
    a, b, *others = drawn(" ".join(f"{n} = RandomNormalLike {x} (x)" for n, x in seeds.items()), outputs="a b c d e")
    assert np.array_equal(a, b) and len({x.tobytes() for x in (a, *others)}) == 4


def test_each_iteration_of_a_loop_draws_anew():
    (y,) = drawn(
        """length = Size(x) y = Loop(length, "") <body = step (int64 i, bool on) => (bool more, float[1] shown)
            { more = Identity(on) shown = RandomUniform <seed = 5.0, shape = [1]> () }>""",
        ZEROS[:4],
        declared="float[n] x",
        n=range(6),
    )
    assert np.unique(y).size == 4


def test_a_seed_gives_the_same_series_of_calls_whatever_the_schedule():
    graph = ranged("float[n, 50] x", "u = RandomUniformLike(x) y = Add(x, u)", n=range(1, 900)).graph()
    inputs, states, series = [np.zeros((777, 50), np.float32)], {}, []
    for schedule in range(3):
        with sampled_library(graph, random.Random(schedule)) as library:
            model = library.model()
            np.testing.assert_equal(model.run_list(inputs), evaluate_graph(graph, inputs))
            model.seed(2**40 + 1)
            series.append([model.run_list(inputs)[0].tobytes() for _ in range(2)])
    unseeded = [evaluate_graph(graph, inputs, states)[0].tobytes() for _ in range(2)]
    assert series[0] == series[1] == series[2] and len({*series[0], *unseeded}) == 4


def test_a_check_hands_the_other_runtime_the_same_draws(tmp_path):
    onnx.save(ranged("float[9] x", "noise = RandomNormalLike(x) y = Mul(x, noise)").model, tmp_path / "noisy.onnx")
    with tilewright.load(tmp_path / "noisy.onnx", threads=1) as model:
        found = model.check()
    assert found.agrees and [row.tensor for row in found.outputs] == ["y"]
