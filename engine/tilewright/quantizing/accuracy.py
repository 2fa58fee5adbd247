"""How far a network's outputs lie from the float ones, over some samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.tensor import Array

Outputs = Mapping[str, Any]

USUAL_BUDGET = 0.1
_SHARE_OF_SPREAD, _LEAST_BUDGET = 0.5, 0.005
_RUIN = 1e3
"""The error of an output that has lost its finite values."""


@dataclass(frozen=True)
class Accuracy:
    """Each figure is that of the worst output."""

    error: float
    bound: float
    """With two standard errors added, since other samples will differ."""
    largest: float
    top1: float | None


def compared(found: Iterable[Outputs], expected: Sequence[Outputs]) -> Accuracy:
    names, scores = _judged(expected[0]), _scores(expected[0])
    sums, agreeing = [], []
    for own, exact in zip(found, expected, strict=True):
        sums.append([output_sums(_flat(own[name]), _flat(exact[name])) for name in names])
        if scores and (share := top1_share(own[scores], exact[scores])) is not None:
            agreeing.append(share)
    noise, signal, gaps, peaks = np.array(sums).transpose(2, 0, 1)
    total, count = np.where(signal.any(0), signal.sum(0), 1), len(sums)
    power = noise.sum(0) / total
    doubt = np.sqrt(((noise - power * signal) ** 2).sum(0) * count / (count - 1)) / total if count > 1 else power / 2
    largest = gaps.max(0) / np.where(peaks.any(0), peaks.max(0), 1)
    top1 = float(np.mean(agreeing)) if agreeing else None
    return Accuracy(math.sqrt(power.max()), math.sqrt((power + 2 * doubt).max()), float(largest.max()), top1)


def default_budget(expected: Sequence[Outputs]) -> float:
    """Outputs that differ little between samples, as a detector's scores do, would drown in the usual error."""
    budget = USUAL_BUDGET
    for name in _judged(expected[0]):
        arrays = [_flat(outputs[name]) for outputs in expected]
        if len(arrays) > 1 and len({x.shape for x in arrays}) == 1 and arrays[0].dtype.kind == "f" and arrays[0].size:
            values = np.nan_to_num(np.array(arrays, np.float64), posinf=0, neginf=0)
            if spread := values.var(0, ddof=1).mean():
                budget = min(budget, _SHARE_OF_SPREAD * math.sqrt(spread / (values**2).mean()))
    return float(f"{max(budget, _LEAST_BUDGET):.2g}")


def _flat(output: Any) -> Array:
    """Of a tensor, a sequence of them, or a sequence of maps."""
    if isinstance(output, np.ndarray):
        return output.ravel()
    parts = [np.array(list(x.values())) if isinstance(x, dict) else np.ravel(x) for x in output or ()]
    return np.concatenate(parts) if parts else np.zeros(0)


def _judged(outputs: Outputs) -> list[str]:
    """Where there are floats, only they count: an index that changes at a tie has no size."""
    return [name for name, output in outputs.items() if _flat(output).dtype.kind == "f"] or list(outputs)


def _scores(outputs: Outputs) -> str | None:
    """The first output that is one row of scores for each item of the batch."""
    for name, x in outputs.items():
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.ndim and math.prod(x.shape[2:]) == 1:
            return name if x.shape[min(1, x.ndim - 1)] > 1 else None
    return None


def top1_share(found: Array, exact: Array) -> float | None:
    """Of the rows of scores, those whose largest has the same place. None for any other output."""
    if not (_scores({"output": exact}) and np.shape(found) == exact.shape and exact.size):
        return None
    return float(np.mean(np.atleast_2d(found).argmax(1) == np.atleast_2d(exact).argmax(1)))


def output_sums(found: Array, exact: Array) -> tuple[float, float, float, float]:
    """The squares of the difference and of the exact values, and the largest of each."""
    if exact.dtype.kind != "f":
        wrong = (
            float(np.mean(found != exact)) if found.shape == exact.shape and exact.size else found.size != exact.size
        )
        return wrong, 1, bool(wrong), 1
    finite = np.isfinite(exact)
    values = np.abs(exact[finite].astype(np.float64))
    signal, peak = float(values @ values), float(values.max(initial=0))
    if found.shape != exact.shape:
        return signal or 1, signal, peak or 1, peak
    gaps = np.abs(found[finite] - exact[finite].astype(np.float64))
    if not np.isfinite(gaps).all():
        return _RUIN**2 * (signal or 1), signal, _RUIN * (peak or 1), peak
    return float(gaps @ gaps), signal, float(gaps.max(initial=0)), peak
