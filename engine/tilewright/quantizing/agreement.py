"""How near a model's outputs are to a reference's, summed over samples in constant memory."""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.quantizing.accuracy import output_sums, top1_share
from tilewright.tensor import Array


@dataclass(frozen=True)
class Agreement:
    """Of one output."""

    name: str
    error: float
    """As the quantiser measures it, but infinite if a NaN or an infinity differs."""
    cosine: float | None
    """The mean over the samples. None for indices and truths."""
    least_cosine: float | None
    top1: float | None
    """The share of rows whose largest score has the same place. None unless the output is rows of scores."""
    worst: int
    """The sample that differs most."""


class Tally:
    """Takes one output of each sample in turn."""

    def __init__(self, name: str) -> None:
        self._name, self._count, self._worst = name, 0, (-1.0, 0)
        self._noise = self._signal = self._cosines = self._hits = 0.0
        self._least_cosine, self._scored, self._is_measure = 1.0, 0, False

    def add(self, found: Array, exact: Array, sample: int) -> None:
        self._is_measure = exact.dtype.kind != "b" and (exact.dtype.kind not in "iu" or exact.itemsize <= 2)
        if self._is_measure:
            found, exact = found.astype(np.float64), exact.astype(np.float64)
        noise, signal, *_ = output_sums(found.ravel(), exact.ravel())
        cosine = 0.0
        if self._is_measure and found.size == exact.size:
            found, finite = found.reshape(exact.shape), np.isfinite(exact)
            if np.isfinite(found[finite]).all() and np.array_equal(found[~finite], exact[~finite], equal_nan=True):
                lengths = float(np.linalg.norm(found[finite])) * math.sqrt(signal)
                cosine = min(1.0, float(found[finite] @ exact[finite]) / lengths) if lengths else float(not noise)
            else:
                noise = math.inf
        if (share := top1_share(found, exact)) is not None:
            self._hits, self._scored = self._hits + share, self._scored + 1
        self._worst = max(self._worst, (noise, sample), key=lambda worst: worst[0])
        self._noise, self._signal, self._count = self._noise + noise, self._signal + signal, self._count + 1
        self._cosines, self._least_cosine = self._cosines + cosine, min(self._least_cosine, cosine)

    @property
    def agreement(self) -> Agreement:
        error, top1 = math.sqrt(self._noise / (self._signal or 1)), self._hits / self._scored if self._scored else None
        mean, least = (self._cosines / self._count, self._least_cosine) if self._is_measure else (None, None)
        return Agreement(self._name, error, mean, least, top1, self._worst[1])
