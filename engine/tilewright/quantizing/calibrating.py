"""All that the samples say about a network: each tensor's range, and from that each layer's integers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.quantizing.grids import Grid, Histogram
from tilewright.quantizing.layers import Layer, Level, by_operand
from tilewright.quantizing.network import Network
from tilewright.quantizing.observing import Report, by_channel, observe, tensors_over
from tilewright.quantizing.placing import Placing, Style
from tilewright.quantizing.samples import Samples
from tilewright.quantizing.weights import corrected_bias, rounded
from tilewright.tensor import Array

_DRIFT_SAMPLES = 32
_ROOM = 1.5
"""Over the root of the number of samples, the share by which a range is widened for the data that was not seen."""
_OUTPUT_ROOM = 1.15
"""Of an output, or of a softmax's input, where the largest values matter most and other data may pass them."""
_BOUNDED = {"Softmax": (0.0, 255 / 256), "Sigmoid": (0.0, 255 / 256), "Tanh": (-1.0, 127 / 128)}


@dataclass(frozen=True, eq=False)
class Integers:
    """A layer's constants at one level."""

    weights: Array
    scales: Array
    bias: Array
    bias_scales: Array
    noise: float
    full_noise: float


def spread_over(samples: Samples, count: int) -> Samples:
    """At most so many, from all over: folders are often sorted by class."""
    return samples.subset(sorted(np.random.default_rng(1).permutation(len(samples))[:count].tolist()))


class Calibration:
    def __init__(
        self,
        network: Network,
        layers: Sequence[Layer],
        floats: set[str],
        style: Style,
        samples: Samples,
        report: Report,
    ) -> None:
        self.network, self.layers, self.style = network, layers, style
        self.placing = Placing(network, layers, floats, style)
        owners = list(dict.fromkeys(map(self.placing.owner, self.placing.tensors)))
        self._observed = observe(network, layers, owners, samples, report, fully=True)
        self._ranges = self._chosen_ranges(owners, samples, report)
        self._drifts = self._measured_drifts(spread_over(samples, _DRIFT_SAMPLES), report)
        self._integers: dict[tuple[str, Level], Integers] = {}

    def grid(self, name: str, bits: int) -> Grid:
        dtype = self.style.dtype if bits == 8 else "int16"
        if (constant := self.network.constants.get(name)) is not None:
            finite = constant[np.isfinite(constant)]
            return Grid.over(float(finite.min(initial=0)), float(finite.max(initial=0)), dtype)
        owner = self.placing.owner(name)
        return Grid.over(*(self._ranges[owner] if bits == 8 else self._observed.extremes(owner)), dtype)

    def integers(self, layer: Layer, level: Level) -> Integers:
        if (layer.name, level) not in self._integers:
            self._integers[layer.name, level] = self._made(layer, level)
        return self._integers[layer.name, level]

    def noise_shares(self, layer: Layer, first: Level) -> dict[Level, float]:
        """How much of the noise that the layer makes at its first level is left at each."""
        inputs, weights, full = (0.0, 1.0, 1.0) if layer.is_table else (1.0, 0.0, 0.0)
        if layer.bias:
            inputs = float((self._importance(layer) * self._drifts[layer.name][1]).sum())
            weights, full = self.integers(layer, first).noise, self.integers(layer, first).full_noise
        left = (inputs + weights, inputs + full, inputs / 1e4 + full, 0.0)
        return {level: left[level] / (left[0] or 1) for level in Level}

    def _made(self, layer: Layer, level: Level) -> Integers:
        weights, bias = (self.network.constants[str(name)] for name in (layer.weights, layer.bias))
        filters, seen = layer.filters(weights), self._observed.of(layer)
        scale = self.grid(layer.operands[0], level.bits).scale
        result = rounded(filters, bias, seen, scale, level.bits, narrow=level is Level.NARROW)
        drift = self._drifts[layer.name][0] * (level.bits == 8)
        bias_scales = result.scales * np.float32(scale)
        steps = corrected_bias(filters, bias, result, seen.mean, drift, layer.overlap) / bias_scales
        whole = np.rint(steps).clip(-(2**31 - 1), 2**31 - 1).astype(np.int32)
        stored = layer.stored(result.filters, weights.shape)
        return Integers(stored, result.scales, whole, bias_scales, result.noise, result.full_noise)

    def _importance(self, layer: Layer) -> Array:
        """How much an error in each input channel adds to the variance of the outputs."""
        filters = layer.filters(self.network.constants[str(layer.weights)])
        return np.einsum("goct,goct->gc", filters, filters).ravel().astype(np.float64)  # type: ignore[no-any-return]

    def _chosen_ranges(self, owners: Sequence[str], samples: Samples, report: Report) -> dict[str, tuple[float, float]]:
        network, readers, ranges, histograms = self.network, by_operand(self.layers), {}, {}
        for name in owners:
            low, high = self._observed.extremes(name)
            own, maker = readers.get(name, []), network.producers.get(name)
            is_logits = any(node.op_type in ("Softmax", "LogSoftmax", "ArgMax") for node in network.readers[name])
            if maker and maker.op_type in _BOUNDED and high > 0.5:
                ranges[name] = _BOUNDED[maker.op_type]
            elif name in network.outputs or is_logits:
                ranges[name] = low * _OUTPUT_ROOM, high * _OUTPUT_ROOM
            elif len(own) == len(network.readers[name]) and all(
                x.bias and x.channel_axis == own[0].channel_axis for x in own
            ):
                importance = np.sum([self._importance(layer) for layer in own], axis=0)
                histograms[name] = Histogram(low, high, own[0].channel_axis, importance)
            else:
                histograms[name] = Histogram(low, high)
        for tensors in tensors_over(network, histograms, samples, report, "Choosing ranges"):
            for name, histogram in histograms.items():
                histogram.add(tensors[name])
        for name, histogram in histograms.items():
            room = 1 if self._observed.is_bounded(name) else 1 + _ROOM / max(len(samples), 12) ** 0.5
            low, high = histogram.best_range()
            ranges[name] = low * room, high * room
        return ranges

    def _measured_drifts(self, samples: Samples, report: Report) -> dict[str, tuple[Array, Array]]:
        """For each layer, the mean and the mean square of what rounding to 8 bits does to each input channel."""
        keys = {layer.name: (layer.operands[0], layer.channel_axis) for layer in self.layers if layer.bias}
        sums = dict.fromkeys(keys.values(), np.zeros((3, 1)))
        for tensors in tensors_over(self.network, list(dict(sums.keys())), samples, report, "Correcting biases"):
            for name, axis in (key for key in sums if tensors[key[0]].size):
                x = by_channel(self.grid(name, 8).rounded(tensors[name]) - tensors[name], axis)
                moments = np.full(x.shape[1], x.size / x.shape[1]), x.sum((0, 2)), np.einsum("ijk,ijk->j", x, x)
                sums[name, axis] = sums[name, axis] + moments
        means = {key: own[1:] / np.maximum(own[0], 1) for key, own in sums.items()}
        return {name: (means[key][0], means[key][1]) for name, key in keys.items()}
