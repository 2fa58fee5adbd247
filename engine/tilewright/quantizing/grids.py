"""The scale and zero point of a tensor, chosen to lose least: rare extremes are clipped to make the steps finer."""

from dataclasses import dataclass

import numpy as np

from tilewright.quantizing.observing import by_channel
from tilewright.tensor import Array

_BINS, _CANDIDATES = 2048, 96
_WIDE_ROOM = 2.0
"""16 bits have steps to spare for values beyond those that were seen."""
_LEAST_RANGE = 1e-12


@dataclass(frozen=True)
class Grid:
    scale: float
    zero: int
    dtype: str

    @staticmethod
    def over(low: float, high: float, dtype: str) -> "Grid":
        """The range holds zero. int16 is symmetric."""
        if high - low < _LEAST_RANGE:
            low, high = 0.0, 1.0
        if dtype == "int16":
            return Grid(float(np.float32(_WIDE_ROOM * max(high, -low) / 32767)), 0, dtype)
        scale = float(np.float32((high - low) / 255))
        zero = np.iinfo(dtype).min + round(-low / scale)
        # A zero point of 0 makes other kernels, so no chance of the samples may decide it.
        if zero == 0 and low < 0:
            return Grid(float(np.float32(max(scale, high / (np.iinfo(dtype).max - 1)))), 1, dtype)
        return Grid(scale, zero, dtype)

    def stored(self, x: Array) -> Array:
        limits = np.iinfo(self.dtype)
        return np.asarray(np.clip(np.rint(x / np.float32(self.scale)) + self.zero, limits.min, limits.max))

    def rounded(self, x: Array) -> Array:
        return np.asarray((self.stored(x) - self.zero) * np.float32(self.scale))


class Histogram:
    """Each value counts by its channel's importance. Zeros do not count, since every grid has them exactly."""

    def __init__(self, low: float, high: float, axis: int | None = None, importance: Array | None = None) -> None:
        self._low, self._high, self._axis = low, high, axis
        self._importance = np.ones(1) if importance is None else importance
        self._counts = np.zeros(_BINS)

    def add(self, array: Array) -> None:
        if not array.size or not _LEAST_RANGE < self._high - self._low < 1e30:
            return
        x = by_channel(array, self._axis)
        with np.errstate(invalid="ignore"):
            bins = ((x - np.float32(self._low)) * np.float32(_BINS / (self._high - self._low))).astype(np.intp)
        weights = (x != 0) * self._importance[:, None]
        self._counts += np.bincount(bins.clip(0, _BINS - 1, out=bins).ravel(), weights.ravel(), _BINS)

    def best_range(self, clipping_cost: float) -> tuple[float, float]:
        """Errors of clipping count that many times those of rounding."""
        if not self._counts.any():
            return self._low, self._high
        values = self._low + (np.arange(_BINS) + 0.5) * (self._high - self._low) / _BINS
        shares = np.geomspace(1, 1 / 64, _CANDIDATES)
        lows, highs = self._low * shares, self._high * shares
        below = np.maximum(lows[:, None] - values, 0) ** 2 @ self._counts
        above = np.maximum(values - highs[:, None], 0) ** 2 @ self._counts
        rounding = ((highs - lows[:, None]) / 255) ** 2 / 12 * self._counts.sum()
        first, second = np.unravel_index(np.argmin(rounding + clipping_cost * (below[:, None] + above)), rounding.shape)
        return float(lows[first]), float(highs[second])
