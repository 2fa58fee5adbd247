"""The cost model and the evolutionary search, on a machine whose true costs the test makes up."""

import math
import random
from types import SimpleNamespace

import numpy as np

from tests.benchmarks.random_search import at_random
from tests.engine.tuning.tuning_kit import HOST, after, product, tune
from tilewright.planning.context import Context
from tilewright.planning.partition import partition
from tilewright.tuning import cost_model, evolution
from tilewright.workers.pool import Workers


def samples(candidates, costs):
    features = tuple(np.asarray(candidate.features, "<f4").tobytes() for candidate in candidates)
    return cost_model.Samples(features, tuple(candidate.predicted for candidate in candidates), tuple(costs))


def test_an_error_learnt_on_some_workloads_ranks_another():
    rng = np.random.default_rng(0)

    def workload(scale, bias):
        """The analytic model misses a penalty that goes with the third feature, and each workload's own bias."""
        drawn = [SimpleNamespace(features=rng.random(6), predicted=scale * rng.uniform(1, 1.1)) for _ in range(60)]
        return drawn, [c.predicted * bias * (1.5 if c.features[2] > 0.5 else 1) for c in drawn]

    trees = cost_model.train([samples(*workload(scale, bias)) for scale, bias in [(1e-3, 3), (1e-6, 0.5), (1, 1e9)]])
    unseen, costs = workload(1e-4, 2)
    assert np.corrcoef(cost_model.scores(trees, unseen, 1e-4), costs)[0, 1] > 0.9
    assert np.corrcoef(cost_model.scores(b"", unseen, 1e-4), costs)[0, 1] < 0.5


def test_without_xgboost_a_run_says_so_once_and_goes_on(records, tmp_path, monkeypatch):
    (tmp_path / "xgboost.py").write_text("raise ValueError('libxgboost.dylib could not be loaded.\\nLikely causes')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # Then the workers are new processes, which have not loaded it.
    monkeypatch.setattr("tilewright.tuning.learner._LEAST_SAMPLES", 2)
    with Workers(1) as workers:
        outcome = tune(Context(workers, records, HOST, 1), product()[0], after(30))
    assert outcome.finished and len(outcome.trials) >= 30
    assert [x.partition("), so")[0] for x in outcome.notices] == [
        "XGBoost does not load (libxgboost.dylib could not be loaded"
    ]


def test_trees_from_other_features_leave_the_analytic_ranking():
    old = [SimpleNamespace(features=[n, 1.0], predicted=1.0 + n) for n in range(20)]
    trees = cost_model.train([samples(old, [1.0 + n * n for n in range(20)])])
    assert list(cost_model.scores(trees, [SimpleNamespace(features=[1, 2, 3], predicted=7.0)], 1.0)) == [7.0]


def test_evolution_beats_random_choice_on_equal_trials_and_repeats_none():
    workload = partition(product(96, 256, 192)[0]).kernels[0].workload

    def best_after_rounds(propose):
        tried, rng = {}, random.Random(0)
        for _ in range(4):
            ranked = sorted(tried.values(), key=lambda candidate: candidate.predicted)
            elites = [evolution.Elite(candidate.choices, candidate.predicted, len(tried)) for candidate in ranked[:4]]
            chosen = propose(workload, HOST, 1, evolution.Request(8, 0, rng.random(), frozenset(tried), elites))
            assert len({candidate.digest for candidate in chosen} - tried.keys()) == len(chosen) == 8
            tried |= {candidate.digest: candidate for candidate in chosen}
        return math.fsum(sorted(candidate.predicted for candidate in tried.values())[:8])

    assert best_after_rounds(evolution.evolve) < best_after_rounds(at_random)
