"""How far a network's outputs lie from the float ones, and which tensors can be compared at all."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.importers.onnx.structure import reads
from tilewright.quantizing.network import Network
from tilewright.tensor import Array

Outputs = Mapping[str, Any]

USUAL_BUDGET = 0.1
_SHARE_OF_SPREAD, _LEAST_BUDGET = 0.5, 0.005
_LEAST_SCATTER = 0.5
"""Of a sample's squared error, over its mean. A few samples may be alike by chance."""
_RUIN = 1e3
"""The error of an output that has lost its finite values."""
_SELECTING = ("NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique")


@dataclass(frozen=True)
class Accuracy:
    """Each figure is that of the worst output."""

    error: float
    bound: float
    """With two standard errors added, since other samples will differ."""
    largest: float
    top1: float | None
    worst_first: tuple[int, ...]
    """The samples' numbers."""
    errors: Mapping[str, float]
    """Of each output."""


def after_selection(network: Network) -> set[str]:
    """The tensors whose order or length a near tie can change, so that they cannot be compared element by element."""
    varying = network.downstream(network.inputs)
    selecting = (node for node in network.nodes if node.op_type in _SELECTING and node.input[0] in varying)
    rounded = network.downstream(x.output[0] for x in network.nodes if x.op_type in ("Conv", "Gemm", "MatMul"))
    return network.downstream(name for x in selecting if not rounded.isdisjoint(x.input) for name in x.output)


def judged_tensors(network: Network, floats: Collection[str]) -> list[str]:
    """The outputs. For those after a selection, the floats that go into it and into all that follows."""
    late = after_selection(network)
    feeding = (name for node in network.nodes if not late.isdisjoint(node.output) for name in reads(node))
    names = [*network.outputs, *(name for name in feeding if name in floats and name not in network.inputs)]
    return [name for name in dict.fromkeys(names) if name not in late] or list(network.outputs)


def compared(found: Iterable[Outputs], expected: Iterable[Outputs]) -> Accuracy:
    sums: dict[str, list[tuple[float, float, float, float]]] = {}
    shares: dict[str, list[float]] = {}
    for own, exact in zip(found, expected, strict=True):
        sums = sums or {name: [] for name in _counting(exact)}
        for name in sums:
            ours, theirs = _array(own[name]), _array(exact[name])
            sums[name].append(output_sums(ours.ravel(), theirs.ravel()))
            if (share := top1_share(ours, theirs)) is not None:
                shares.setdefault(name, []).append(share)
    figures = {name: _figures(*np.array(own).T) for name, own in sums.items()}
    error, bound, largest = np.max(list(figures.values()), axis=0).tolist()
    blame = np.max([[x[0] / (sum(y[1] for y in own) or 1) for x in own] for own in sums.values()], axis=0)
    top1 = min((float(np.mean(own)) for own in shares.values()), default=None)
    return Accuracy(
        error, bound, largest, top1, tuple(np.argsort(-blame).tolist()), {k: x[0] for k, x in figures.items()}
    )


def default_budget(expected: Sequence[Outputs]) -> float:
    """Outputs that differ little between samples, as a detector's scores do, would drown in the usual error."""
    budget = min(USUAL_BUDGET, _SHARE_OF_SPREAD * min(spreads(expected).values(), default=1))
    return float(f"{max(budget, _LEAST_BUDGET):.2g}")


def spreads(expected: Sequence[Outputs]) -> dict[str, float]:
    """How much each output that differs between samples does so, as a share of its size."""
    found = {}
    for name in _counting(expected[0]):
        arrays = [_array(outputs[name]) for outputs in expected]
        if len(arrays) > 1 and len({x.shape for x in arrays}) == 1 and arrays[0].dtype.kind == "f":
            mean = sum(map(_finite, arrays)) / len(arrays)
            if spread := sum(np.square(_finite(x) - mean).sum() for x in arrays) / (len(arrays) - 1):
                found[name] = math.sqrt(spread / (spread + np.square(mean).sum()))
    return found


def top1_share(found: Array, exact: Array) -> float | None:
    """Of the rows of scores, those whose largest has the same place. None for any other output."""
    rows = np.atleast_2d(exact)
    if exact.dtype.kind != "f" or found.shape != exact.shape or not 1 < rows.shape[1] == rows.size / (len(rows) or 1):
        return None
    return float(np.mean(np.atleast_2d(found).argmax(1) == rows.argmax(1)))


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


def _figures(noise: Array, signal: Array, gaps: Array, peaks: Array) -> tuple[float, float, float]:
    """The error, its bound and the largest difference, from each sample's `output_sums`."""
    count, total = len(noise), signal.sum() or 1
    power = noise.sum() / total
    scatter = math.sqrt(np.square(noise - power * signal).sum() * count / max(count - 1, 1)) / total
    doubt = max(scatter, power * _LEAST_SCATTER / math.sqrt(count))
    return math.sqrt(power), math.sqrt(power + 2 * doubt), gaps.max() / (peaks.max() or 1)


def _array(output: Any) -> Array:
    """Of a tensor, a sequence of them, or a sequence of maps."""
    if not isinstance(output, np.ndarray):
        parts = [np.array(list(x.values())) if isinstance(x, dict) else np.ravel(x) for x in output or ()]
        output = np.concatenate(parts) if parts else np.zeros(0)
    return np.asarray(output)


def _counting(outputs: Outputs) -> list[str]:
    """Where there are floats, only they count: an index that changes at a tie has no size."""
    return [name for name, output in outputs.items() if _array(output).dtype.kind == "f"] or list(outputs)


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
