"""How the elements that a file stores stand for a tensor's numbers, where they are quantised or sparse."""

from dataclasses import dataclass, field

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Multiplier, requantize
from tilewright.tensor import Array, DType, Expr, Size


@dataclass(frozen=True, eq=False)
class Encoding:
    """`real = scale * (stored - zero_point)`, with no scales, one, or one for each index along `axis`."""

    dtype: DType
    scales: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    zero_points: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    axis: int = 0

    @staticmethod
    def symmetric(dtype: DType, scale: float) -> "Encoding":
        return Encoding(dtype, np.array([scale], np.float32), np.zeros(1, np.int64))

    @property
    def is_quantized(self) -> bool:
        """Wider integers are plain numbers, although a bias carries a scale."""
        return self.scales.size > 0 and self.dtype.is_integer and self.dtype.bytes <= 2

    @property
    def scale(self) -> float:
        if self.scales.size != 1 or not 0 < self.scales[0] < np.inf:
            raise UserError(f"a tensor of {self.dtype} needs one positive scale, but has {self.scales[:4].tolist()}")
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        if not self.dtype.is_integer or not self.zero_points.any():
            return 0
        first = int(self.zero_points[0])
        if (self.zero_points != first).any():
            raise UnsupportedModel("its zero point differs from channel to channel; quantise it symmetrically")
        if not max(self.dtype.lowest, -(2**29)) <= first <= min(self.dtype.highest, 2**29):
            raise UserError(f"the zero point {first} is outside the range of {self.dtype}")
        return first

    def channel_scales(self, channels: int) -> Array:
        if self.scales.size not in (1, channels) or not (np.isfinite(self.scales) & (self.scales >= 0)).all():
            raise UserError(f"its {self.dtype} weights need one positive scale, or {channels}")
        return self.scales if isinstance(channels, Size) else np.broadcast_to(self.scales, channels)

    def centred(self, stored: Expr) -> Expr:
        """As int32, less the zero point."""
        return stored.astype(DType.INT32) - self.zero_point if self.zero_point else stored.astype(DType.INT32)

    def limits(self, low: float = -np.inf, high: float = np.inf) -> tuple[int, int]:
        """The stored values nearest to two real numbers."""
        if not self.dtype.is_integer:
            raise UserError(f"a quantised result cannot have the type {self.dtype}")
        steps = round_away(np.array([low, high], np.float32) / np.float32(self.scale)) + self.zero_point
        lowest, highest = np.clip(steps, self.dtype.lowest, self.dtype.highest)
        return int(lowest), int(highest)

    def requantized(self, x: Expr, factor: float | Multiplier, low: float = -np.inf, high: float = np.inf) -> Expr:
        """The stored form of `x * factor` steps, held between two real numbers."""
        multiplier = factor if isinstance(factor, Multiplier) else Multiplier.of(factor)
        return requantize(x, [multiplier], self.zero_point, self.limits(low, high)).astype(self.dtype)


def round_away(values: Array) -> Array:
    """C's `round`, for float32."""
    wide = values.astype(np.float64)
    rounded: Array = np.trunc(wide + np.copysign(0.5, wide))
    return rounded


@dataclass(frozen=True, eq=False)
class Level:
    """Entry p of the level above has the entries `indices[segments[p] : segments[p + 1]]`."""

    segments: Array
    indices: Array


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Pruned weights, which a file stores level by level: each dimension dense, or as compressed rows."""

    order: tuple[int, ...]
    """The dimension at each level. Those past the tensor's own run within a block."""
    blocked: tuple[int, ...]
    """The tensor's dimension that each dimension of a block subdivides."""
    levels: tuple[int | Level, ...]
    """A dense level is its extent."""

    @property
    def count(self) -> int:
        """How many values are stored."""
        count = 1
        for level in self.levels:
            count = level.indices.size if isinstance(level, Level) else count * level
        return count

    def scatter(self, values: Array, dense: Array) -> Array:
        """`dense`, with the values in their places."""
        rank = dense.ndim
        _require(sorted(self.order) == list(range(rank + len(self.blocked))) and len(self.order) == len(self.levels))
        places = dict(zip(self.order, self._coordinates(dense.size), strict=True))
        for k, dimension in enumerate(self.blocked):
            block = self.levels[self.order.index(rank + k)]
            _require(isinstance(block, int) and dimension < rank)
            places[dimension] = places[dimension] * block + places[rank + k]
        _require(rank > 0 and all(((places[d] >= 0) & (places[d] < dense.shape[d])).all() for d in range(rank)))
        dense[tuple(places[d] for d in range(rank))] = values
        return dense

    def _coordinates(self, most: int) -> list[Array]:
        """For each level, every stored value's index in it."""
        columns: list[Array] = []
        repeats: Array
        count = 1
        for level in self.levels:
            if isinstance(level, Level):
                repeats, own = np.diff(level.segments.astype(np.int64)), level.indices.astype(np.int64)
                _require(repeats.size == count and (repeats >= 0).all() and repeats.sum() == own.size)
            else:
                _require(0 < level <= most and count * level <= most)
                repeats, own = np.full(count, level), np.tile(np.arange(level), count)
            columns, count = [*(np.repeat(column, repeats) for column in columns), own], own.size
        return columns


def _require(condition: object) -> None:
    if not condition:
        raise UserError("the indices of a sparse tensor are damaged; download or convert the model again")
