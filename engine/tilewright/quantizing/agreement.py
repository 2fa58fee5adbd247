"""How near a model's outputs are to a reference's, summed over samples in constant memory."""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.tensor import Array


@dataclass(frozen=True)
class Agreement:
    """Of one output."""

    name: str
    error: float
    """The root mean square of the differences over the reference's. Of indices and truths, the share that differ.
    Infinite if a shape, a NaN or an infinity differs."""
    cosine: float | None
    """The mean over the samples. None for indices and truths."""
    least_cosine: float | None
    top1: float | None
    """The share of rows whose largest score has the same place. None unless the output is rows of scores."""
    worst: int
    """The sample that differs most."""


class Tally:
    """Takes one output of each sample in turn, as real numbers."""

    def __init__(self, name: str) -> None:
        self._name, self._count, self._worst = name, 0, (0.0, 0)
        self._gap = self._size = self._cosines = 0.0
        self._least_cosine, self._rows, self._hits, self._is_exact = 1.0, 0, 0, False

    def add(self, actual: Array, expected: Array, sample: int | None = None) -> None:
        self._is_exact = expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize > 2)
        ours, theirs = (np.asarray(array, np.float64).ravel() for array in (actual, expected))
        gap, size, cosine = math.inf, 0.0, 0.0
        if ours.size == theirs.size and self._is_exact:
            gap, size = float((ours != theirs).sum()), float(theirs.size)
        elif ours.size == theirs.size:
            finite = np.isfinite(ours) & np.isfinite(theirs)
            if np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
                a, b = ours[finite], theirs[finite]
                gap, size, lengths = float((a - b) @ (a - b)), float(b @ b), math.sqrt(a @ a) * math.sqrt(b @ b)
                cosine = min(1.0, float(a @ b) / lengths) if lengths else float(not gap)
            if classes := _classes(expected.shape):
                same = ours.reshape(-1, classes).argmax(1) == theirs.reshape(-1, classes).argmax(1)
                self._rows, self._hits = self._rows + same.size, self._hits + int(same.sum())
        if gap > self._worst[0] or not self._count:
            self._worst = gap, self._count if sample is None else sample
        self._gap, self._size, self._count = self._gap + gap, self._size + size, self._count + 1
        self._cosines, self._least_cosine = self._cosines + cosine, min(self._least_cosine, cosine)

    @property
    def agreement(self) -> Agreement:
        share = self._gap / self._size if self._size else math.inf if self._gap else 0.0
        if self._is_exact:
            return Agreement(self._name, share, None, None, None, self._worst[1])
        top1, cosine = self._hits / self._rows if self._rows else None, self._cosines / max(self._count, 1)
        return Agreement(self._name, math.sqrt(share), cosine, self._least_cosine, top1, self._worst[1])


def _classes(shape: tuple[int, ...]) -> int:
    """The length of the one axis beside the batch, or 0."""
    sizes = [size for size in shape[len(shape) > 1 :] if size != 1]
    return sizes[0] if len(sizes) == 1 else 0
