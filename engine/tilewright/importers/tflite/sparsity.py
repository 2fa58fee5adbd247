"""Pruned weights, which a file stores level by level: each dimension dense, or as compressed rows."""

from dataclasses import dataclass

import numpy as np

from tilewright.errors import UserError
from tilewright.tensor.dtype import Array


@dataclass(frozen=True, eq=False)
class Level:
    """Entry p of the level above has the entries `indices[segments[p] : segments[p + 1]]`."""

    segments: Array
    indices: Array


@dataclass(frozen=True, eq=False)
class Sparsity:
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
