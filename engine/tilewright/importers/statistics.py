"""The range and histogram of a stored tensor, in two passes that each hold one piece of it at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.importers.description import Chunks, DescribedTensor
from tilewright.tensor import Array

BINS = 64
MOST_WHOLE_BINS = 256
"""Integers with no more values than this between their ends get a bin each."""
VALUES_SHOWN = 64


@dataclass(frozen=True)
class Statistics:
    """The range, mean, deviation and histogram are those of the finite values, as they are stored."""

    count: int
    first_values: tuple[Any, ...]
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    minimum: float | None = None
    maximum: float | None = None
    mean: float | None = None
    deviation: float | None = None
    real_range: tuple[float, float] | None = None
    """Of a quantised tensor, with its scales and zero points applied."""
    edges: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()
    """Of the values from each edge up to the next. The last bin includes its upper edge."""


def statistics_of(tensor: DescribedTensor, chunks: Chunks) -> Statistics:
    """Complex numbers count by their magnitudes."""
    first: list[Any] = []
    ends: list[Any] = []
    real: list[float] = []
    count = zeros = nans = finite_count = 0
    for chunk in chunks():
        first += _listed(chunk[: VALUES_SHOWN - len(first)])
        if chunk.dtype != object:
            values = _numbers(chunk)
            finite = _finite(values)
            ends += [finite.min().item(), finite.max().item()] if finite.size else []
            real += _real_ends(tensor, values, count)
            zeros += int(np.count_nonzero(values == 0))
            nans += int(np.count_nonzero(np.isnan(values)))
            finite_count += finite.size
        else:
            finite_count += chunk.size
        count += chunk.size
    counted = count, tuple(first), zeros, nans, count - finite_count - nans
    if not ends:
        return Statistics(*counted)
    low, high = min(ends), max(ends)
    mean, deviation, edges, counts = _spread(chunks, low, high, finite_count)
    return Statistics(*counted, low, high, mean, deviation, (min(real), max(real)) if real else None, edges, counts)


def _spread(
    chunks: Chunks, low: float, high: float, count: int
) -> tuple[float, float, tuple[float, ...], tuple[int, ...]]:
    """Works on each value's place from 0 to 1 in the range, so that the largest floats overflow nothing."""
    is_whole = isinstance(low, int) and high - low < MOST_WHOLE_BINS
    bins = int(high - low) + 1 if is_whole else BINS if high > low else 1
    half = (high / 2 - low / 2) or 0.5
    counts, total, squares = np.zeros(bins, np.int64), 0.0, 0.0
    for chunk in chunks():
        values = _finite(_numbers(chunk))
        places = (values.astype(np.float64) / 2 - low / 2) / half
        chosen = values - values.dtype.type(low) if is_whole else np.minimum(places * bins, bins - 1)
        counts += np.bincount(chosen.astype(np.int64), minlength=bins)
        total, squares = total + float(places.sum()), squares + float(np.square(places).sum())
    mean = total / count
    deviation = math.sqrt(max(0.0, squares / count - mean**2)) * 2 * half
    shares = [k / bins for k in range(bins + 1)]
    edges = [low + k - 0.5 for k in range(bins + 1)] if is_whole else [low * (1 - x) + high * x for x in shares]
    return low * (1 - mean) + high * mean, deviation, tuple(edges), tuple(counts.tolist())


def _numbers(chunk: Array) -> Array:
    """In a type of 64 bits, which NumPy can compare and add."""
    name = chunk.dtype.name
    if "complex" in name:
        return np.abs(chunk).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return chunk.astype(np.float64 if "float" in name else np.uint64 if name == "uint64" else np.int64)


def _finite(values: Array) -> Array:
    finite: Array = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return finite


def _listed(values: Array) -> list[Any]:
    if values.dtype == object or values.dtype.kind == "c":
        return list(map(str, values))
    listed: list[Any] = _numbers(values).tolist()
    return [float(str(x)) for x in values] if values.dtype.kind == "f" else listed


def _real_ends(tensor: DescribedTensor, values: Array, start: int) -> list[float]:
    """Nothing, if the scales are not known or do not fit the shape. `start` is the place of the first value."""
    scaling, shape = tensor.scaling, [n for n in tensor.shape or () if isinstance(n, int)]
    if scaling is None or scaling.scales is None or scaling.zero_points is None:
        return []
    scales, zero_points, chosen = scaling.scales.reshape(-1), scaling.zero_points.reshape(-1), np.zeros(1, np.int64)
    if scales.size != 1:
        if scaling.axis is None or not -len(shape) <= scaling.axis < len(shape):
            return []
        axis, block = scaling.axis % len(shape), scaling.block_size
        inner, blocks = math.prod(shape[axis + 1 :]), -(-shape[axis] // max(block, 1))
        if scales.size != (math.prod(shape[:axis]) * blocks * inner if block > 0 else blocks):
            return []
        rest, within = np.divmod(np.arange(start, start + values.size), inner)
        outer, chosen = np.divmod(rest, shape[axis])
        chosen = (outer * blocks + chosen // block) * inner + within if block > 0 else chosen
    if zero_points.size not in (1, scales.size):
        return []
    with np.errstate(all="ignore"):
        real = _finite((values - zero_points[chosen % zero_points.size].astype(np.float64)) * scales[chosen])
    return [float(real.min()), float(real.max())] if real.size else []
