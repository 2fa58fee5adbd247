"""Learns where the analytic model is wrong: gradient-boosted trees on the logarithm of measured over predicted.

Each workload's errors are taken about their own mean, so the trees learn only what ranks its schedules.
"""

import base64
import functools
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilewright.errors import UserError
from tilewright.planning.space import Candidate
from tilewright.records.entries import Trial
from tilewright.tensor import Array

if TYPE_CHECKING:
    import xgboost

_SETTINGS = {"max_depth": 5, "eta": 0.15, "min_child_weight": 1.5, "subsample": 0.85, "colsample_bytree": 0.7}
_TREES = 60
_WORST = 1.0
"""Errors are clipped here: how slow a hopeless schedule is tells nothing about the good ones."""


class Unavailable(UserError):
    """The analytic model alone must rank."""


@dataclass(frozen=True)
class Samples:
    """The trials of one workload."""

    features: tuple[bytes, ...]
    predicted: tuple[float, ...]
    measured: tuple[float, ...]


def features_text(candidate: Candidate) -> str:
    """As a trial stores them."""
    return base64.b64encode(np.asarray(candidate.features, "<f4").tobytes()).decode()


def samples_of(costs: Sequence[tuple[Trial, float]]) -> Samples:
    rows = [(features, t.predicted, cost) for t, cost in costs if t.predicted and (features := _features_of(t))]
    return Samples(tuple(row[0] for row in rows), tuple(row[1] for row in rows), tuple(row[2] for row in rows))


def _features_of(trial: Trial) -> bytes:
    """None if another compiler made them."""
    try:
        return b"" if trial.is_stale else base64.b64decode(trial.details.get("features", ""))
    except (TypeError, ValueError):
        return b""


def train(groups: Sequence[Samples]) -> bytes:
    """The fitted trees, or nothing if no workload has two trials to compare. Raises Unavailable."""
    try:
        import xgboost
    except Exception as failure:  # It has errors of its own for a library that is missing, or lacks another.
        way_out = "run `brew install libomp`" if sys.platform == "darwin" else "install it again"
        cause = str(failure).strip().partition("\n")[0].rstrip(".")
        raise Unavailable(f"XGBoost does not load ({cause}), so the search learns no cost model; {way_out}") from None

    width = statistics.mode([len(features) // 4 for group in groups for features in group.features] or [0])
    rows, errors, weights = [], [], []
    for group in groups:
        kept = [n for n, features in enumerate(group.features) if len(features) == 4 * width]
        if len(kept) < 2:
            continue
        predicted, measured = np.array(group.predicted)[kept], np.array(group.measured)[kept]
        weight, error = (measured.min() / measured) ** 3 + 0.05, np.log(measured / predicted)
        features = np.frombuffer(b"".join(group.features[n] for n in kept), "<f4").reshape(len(kept), width)
        rows.append(_inputs(features, predicted, predicted.min()))
        errors.append(np.clip(error - np.average(error, weights=weight), -_WORST, _WORST))
        weights.append(weight)
    if not rows:
        return b""
    data = xgboost.DMatrix(np.concatenate(rows), np.concatenate(errors), weight=np.concatenate(weights), nthread=1)
    settings = {**_SETTINGS, "base_score": 0.0, "max_bin": 64, "nthread": 1, "verbosity": 0}
    return bytes(xgboost.train(settings, data, _TREES).save_raw())


def scores(trees: bytes, candidates: Sequence[Candidate], least_predicted: float) -> Array:
    """Each candidate's expected cost, up to a factor that the whole workload shares."""
    predicted = np.array([candidate.predicted for candidate in candidates])
    if not trees or not candidates:
        return predicted
    features = np.array([candidate.features for candidate in candidates], np.float32)
    inputs, booster = _inputs(features, predicted, least_predicted), _booster(trees)
    if inputs.shape[1] != booster.num_features():  # it has learnt from another release's records
        return predicted
    corrected: Array = predicted * np.exp(booster.inplace_predict(inputs))
    return corrected


def _inputs(features: Array, predicted: Array, least_predicted: float) -> Array:
    table = np.column_stack([features, np.log(predicted / least_predicted)])
    return np.nan_to_num(table.astype(np.float32), posinf=1e30, neginf=-1e30)


@functools.lru_cache(maxsize=1)
def _booster(trees: bytes) -> "xgboost.Booster":
    import xgboost

    booster = xgboost.Booster({"nthread": 1})
    booster.load_model(bytearray(trees))
    return booster
