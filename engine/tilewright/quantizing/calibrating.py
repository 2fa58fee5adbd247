"""All that the samples say about a network: each tensor's range, and from that each layer's integers."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.quantizing.grids import Grid, Histogram
from tilewright.quantizing.layers import Layer, Level, by_operand
from tilewright.quantizing.network import Network
from tilewright.quantizing.observing import Report, by_channel, observe, tensors_over
from tilewright.quantizing.placing import Placing, Style
from tilewright.quantizing.samples import Samples
from tilewright.quantizing.weights import Rounded, corrected_bias, rounded
from tilewright.tensor import Array

CLIPPING_COSTS = (64.0, 3.0)
"""Rounding errors cancel in the next sum, and those of clipping do not. How much that matters depends on the model."""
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
        self._histograms = self._counted(owners, samples, report)
        self._owners, self._samples = owners, samples
        self._rounded: dict[tuple[str, Level], Rounded] = {}
        self._choose_ranges(CLIPPING_COSTS[0], report)

    def with_clipping_cost(self, cost: float, report: Report) -> "Calibration":
        """Another, which shares the weights."""
        other = copy.copy(self)
        other._choose_ranges(cost, report)
        return other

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
        if (result := self._rounded.get((layer.name, level))) is None:
            result = rounded(filters, bias, seen, scale, level.bits, narrow=level is Level.NARROW)
            self._rounded[layer.name, level] = result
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

    def _counted(self, owners: Sequence[str], samples: Samples, report: Report) -> dict[str, Histogram]:
        """Of the tensors that may be clipped."""
        network, readers, histograms = self.network, by_operand(self.layers), {}
        for name in (name for name in owners if not self._whole_range(name)):
            extremes, own = self._observed.extremes(name), readers.get(name, [])
            axes = {layer.channel_axis if layer.bias else None for layer in own}
            if len(own) == len(network.readers[name]) and axes in ({1}, {-1}):
                histograms[name] = Histogram(*extremes, axes.pop(), np.sum(list(map(self._importance, own)), axis=0))
            else:
                histograms[name] = Histogram(*extremes)
        for tensors in tensors_over(network, histograms, samples, report, "Choosing ranges"):
            for name, histogram in histograms.items():
                histogram.add(tensors[name])
        return histograms

    def _whole_range(self, name: str) -> tuple[float, float] | None:
        """Of a tensor that must not be clipped."""
        network, (low, high) = self.network, self._observed.extremes(name)
        if (maker := network.producers.get(name)) and maker.op_type in _BOUNDED and high > 0.5:
            return _BOUNDED[maker.op_type]
        is_logits = any(node.op_type in ("Softmax", "LogSoftmax", "ArgMax") for node in network.readers[name])
        return (low * _OUTPUT_ROOM, high * _OUTPUT_ROOM) if name in network.outputs or is_logits else None

    def _choose_ranges(self, clipping_cost: float, report: Report) -> None:
        def chosen(name: str) -> tuple[float, float]:
            room = 1 if self._observed.is_bounded(name) else 1 + _ROOM / max(len(self._samples), 12) ** 0.5
            low, high = self._histograms[name].best_range(clipping_cost)
            return low * room, high * room

        self._ranges = {name: self._whole_range(name) or chosen(name) for name in self._owners}
        self._drifts = self._measured_drifts(spread_over(self._samples, _DRIFT_SAMPLES), report)
        self._integers: dict[tuple[str, Level], Integers] = {}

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
