"""What a network's tensors hold over the samples. Each sample is forgotten once it has been counted."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import UserError
from tilewright.quantizing.layers import Layer
from tilewright.quantizing.network import Network
from tilewright.quantizing.runtime import Runner
from tilewright.quantizing.samples import Samples
from tilewright.tensor import Array

Report = Callable[[str, int, int], None]
"""Told the activity, how many of its steps are done, and how many there are. It cancels the work by raising."""

_MOST_CHANNELS, _ROWS_A_SAMPLE, _ROWS_A_CHANNEL = 3072, 512, 32
"""Of a covariance matrix."""


def tensors_over(
    network: Network, names: Collection[str], samples: Samples, report: Report, activity: str
) -> Iterator[dict[str, Array]]:
    computed = [name for name in names if name not in network.inputs]
    run = Runner(network.part(computed)) if computed else None
    for number in range(len(samples)):
        report(activity, number, len(samples))
        sample = samples[number]
        try:
            found = run(sample) if run else {}
        except UserError as error:
            raise UserError(f"{samples.name_of(number)}: {error}") from error
        yield {name: found[name] if name in found else _widened(sample[name]) for name in names}


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def by_channel(array: Array, axis: int | None) -> Array:
    """With three axes, the channels in the middle. None makes it all one channel."""
    if axis is None:
        return array.reshape(1, 1, -1)
    return array.reshape(-1, array.shape[-1], 1) if axis == -1 else array.reshape(*array.shape[:2], -1)


class Channels:
    """The extremes and moments of each channel of a tensor."""

    def __init__(self, axis: int | None, *, correlating: bool = False) -> None:
        self.axis, self._correlating = axis, correlating
        self.low: Array = np.zeros(1)
        self.high: Array = np.zeros(1)
        self.recurring: Array = np.zeros(1)
        """The largest magnitude that two samples have reached."""
        self.count = self.rows = 0
        self._sum: Array = np.zeros(1)
        self._squares: Array = np.zeros(1)
        self._products: Array | None = None

    def add(self, array: Array) -> bool:
        """False if some values were not finite. They count as zeros."""
        if not array.size:
            return True
        x = by_channel(array, self.axis)
        low, high = x.min((0, 2)), x.max((0, 2))
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            self.add(np.nan_to_num(array, nan=0, posinf=0, neginf=0))
            return False
        self.recurring = np.maximum(
            self.recurring, np.minimum(np.maximum(high, -low), np.maximum(self.high, -self.low))
        )
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        if self.axis is not None:
            self.count += x.shape[0] * x.shape[2]
            self._sum = self._sum + x.sum((0, 2), np.float64)
            self._squares = self._squares + np.einsum("ijk,ijk->j", x, x, dtype=np.float64)
        if self._correlating and x.shape[1] <= _MOST_CHANNELS:
            self._correlate(x)
        return True

    def _correlate(self, x: Array) -> None:
        """About the running mean, which keeps float32 from cancelling."""
        if self.rows >= _ROWS_A_CHANNEL * max(x.shape[1], _ROWS_A_SAMPLE):
            return
        places = np.random.default_rng(self.count).permutation(x.shape[0] * x.shape[2])[:_ROWS_A_SAMPLE]
        rows = x[places // x.shape[2], :, places % x.shape[2]] - self.mean.astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            self._products = rows.T @ rows + (0 if self._products is None else self._products)
        self.rows += len(rows)

    @property
    def mean(self) -> Array:
        return self._sum / max(self.count, 1)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self._squares / max(self.count, 1) - self.mean**2, 0))

    @property
    def covariance(self) -> Array | None:
        return None if self._products is None or not np.isfinite(self._products).all() else self._products / self.rows


@dataclass(frozen=True)
class Observed:
    channels: Mapping[tuple[str, int | None], Channels]
    """By tensor and axis."""

    def of(self, layer: Layer) -> Channels:
        return self.channels[layer.operands[0], layer.channel_axis]

    def extremes(self, name: str) -> tuple[float, float]:
        """They include zero."""
        return float(self._any(name).low.min()), float(self._any(name).high.max())

    def is_bounded(self, name: str) -> bool:
        """Whether several samples reach the same extreme, as they do with pixels or after a Clip."""
        low, high = self.extremes(name)
        return bool(self._any(name).recurring.max() >= 0.99999 * max(high, -low))

    def _any(self, name: str) -> Channels:
        return next(x for axis in (None, 1, -1) if (x := self.channels.get((name, axis))))


def observe(
    network: Network, layers: Sequence[Layer], others: Collection[str], samples: Samples, report: Report, *, fully: bool
) -> Observed:
    """The operands of layers by channel, and other tensors as wholes. `fully` adds the covariance of the channels."""
    channels: dict[tuple[str, int | None], Channels] = {}
    for layer in sorted((layer for layer in layers if layer.bias), key=lambda layer: (layer.is_shared, -layer.groups)):
        correlating = fully and layer.groups == 1 and not layer.is_shared
        channels[layer.operands[0], layer.channel_axis] = Channels(layer.channel_axis, correlating=correlating)
    operands = {name for name, _ in channels}
    channels |= {(name, None): Channels(None) for name in others if name not in operands}
    names, activity = list(dict.fromkeys(name for name, _ in channels)), "Calibrating" if fully else "Finding outliers"
    for number, tensors in enumerate(tensors_over(network, names, samples, report, activity)):
        for (name, _), own in channels.items():
            if not own.add(tensors[name]) and name in operands:
                raise UserError(
                    f"{samples.name_of(number)}: on this sample, the float model's tensor '{name}' holds a NaN or an "
                    "infinity; check how the sample is normalised, or remove it"
                )
    return Observed(channels)
