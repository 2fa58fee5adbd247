"""Weights as int8 with a scale for each output, and the int32 bias that makes up for what rounding shifts."""

from dataclasses import dataclass

import numpy as np

from tilewright.quantizing.observing import Channels
from tilewright.tensor import Array
from tilewright.variants.dots.light import HEAVIEST, LARGEST, SIZES, heft

_MOST_BIAS = {8: 2.0**22, 16: 2.0**30}
"""In steps of the sum, by the activations' bits. A channel whose weights have all but died gets a coarser scale."""
_BLOCK = 64
_FULL, _SEVEN_BITS = 127, 64


@dataclass(frozen=True, eq=False)
class Rounded:
    filters: Array
    """int8, by group, output, input and tap."""
    scales: Array
    noise: float
    """The variance that rounding adds, summed over the outputs."""
    full_noise: float
    """About the same, of weights that fill their type."""


def rounded(filters: Array, bias: Array, seen: Channels, input_scale: float, bits: int, *, narrow: bool) -> Rounded:
    """`narrow` weights cannot saturate a 16-bit sum: they are light where the channels allow, or else have 7 bits."""
    groups, outputs, inputs, taps = filters.shape
    size = next((size for size in SIZES if inputs % (2 * size) == 0), 0) if narrow and groups == 1 else 0
    limit, peaks = LARGEST if size else _SEVEN_BITS if narrow else _FULL, np.abs(filters).max((2, 3)).ravel()
    scales = (heft(filters, 2, size).max((2, 3)).ravel() if size else peaks).astype(np.float64) / limit
    least = np.maximum(np.abs(bias) / (input_scale * _MOST_BIAS[bits]), max(scales.max() * 2.0**-16, 1e-20))
    scales = np.maximum(scales, least).astype(np.float32) if scales.any() or bias.any() else np.ones_like(bias)
    steps = filters / scales.reshape(groups, outputs, 1, 1)
    factor = _triangle(seen) if groups == 1 else None
    if factor is None:
        whole = np.rint(steps).clip(-limit, limit)
        variance = np.broadcast_to(seen.variance, groups * inputs).reshape(groups, inputs)
        losses = np.einsum("goct,gc->go", (steps - whole) ** 2, variance).ravel()
    else:
        columns = np.ascontiguousarray(steps[0].transpose(1, 0, 2)).reshape(inputs, -1)
        whole, losses = _with_feedback(columns, factor, limit, size)
        whole, losses = whole.reshape(inputs, outputs, taps).transpose(1, 0, 2)[None], losses.reshape(-1, taps).sum(1)
    noise, full = (float(losses @ np.float64(x) ** 2) for x in (scales, np.maximum(peaks / _FULL, least)))
    return Rounded(whole.astype(np.int8), scales, noise, min(full, noise))


def corrected_bias(filters: Array, bias: Array, result: Rounded, mean: Array, drift: Array, overlap: float) -> Array:
    """Keeps each output's mean. `drift` is how far rounding moves the mean of each input channel."""
    groups, _, inputs, _ = filters.shape

    def response(sums: Array, means: Array) -> Array:
        return np.einsum("goc,gc->go", sums, np.broadcast_to(means, groups * inputs).reshape(groups, inputs)).ravel()  # type: ignore[no-any-return]

    after = response(result.filters.sum(3, np.int32), mean + drift) * result.scales
    return bias + overlap * (response(filters.sum(3), mean) - after)  # type: ignore[no-any-return]


def table_rows(table: Array) -> tuple[Array, Array]:
    """A table as int8, and the scale of each row."""
    scales = np.maximum(np.abs(table).max(1, keepdims=True) / 127, np.float32(1e-20))
    return np.rint(table / scales).astype(np.int8), scales


def _triangle(seen: Channels) -> Array | None:
    """The Cholesky factor of the inputs' covariance, which is trusted less the fewer rows it comes from."""
    if (covariance := seen.covariance) is None or not (variances := np.diag(covariance)).any():
        return None
    trust = min(seen.rows / (seen.rows + len(variances)), 0.99)
    damped = trust * covariance + np.diag((1 - trust) * variances + 0.01 * variances.mean())
    try:
        return np.linalg.cholesky(damped).astype(np.float32)
    except np.linalg.LinAlgError:
        return None


def _with_feedback(columns: Array, factor: Array, limit: int, size: int) -> tuple[Array, Array]:
    """Rounds one input's weights at a time, so as to cancel the errors of the inputs that move with it.

    This is GPTQ's rounding. With a `size`, groups of it stay light. Also gives each column's variance.
    """
    pivots = np.diag(factor)
    feedback = np.ascontiguousarray((factor / pivots).T)
    whole, errors, losses = np.empty_like(columns), np.zeros_like(columns), np.zeros(columns.shape[1])
    room = np.full((len(columns) // size if size else 0, 2, columns.shape[1]), HEAVIEST, np.float32)
    for end in range(len(columns), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wishes = columns[start:end] + feedback[start:end, end:] @ errors[end:]
        for k in range(end - 1, start - 1, -1):
            wishes[k - start] += feedback[k, k + 1 : end] @ errors[k + 1 : end]
            whole[k] = np.minimum(np.maximum(np.rint(wishes[k - start]), -limit), limit)
            if size:
                up, down = room[k // 2 % len(room)]
                whole[k] = np.minimum(np.maximum(whole[k], -down), up)
                up -= np.maximum(whole[k], 0)
                down += np.minimum(whole[k], 0)
            errors[k] = columns[k] - whole[k]
        losses += pivots[start:end].astype(np.float64) ** 2 @ (wishes - whole[start:end]) ** 2
    return whole, losses
