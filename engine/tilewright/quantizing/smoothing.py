"""Evens out the channels of a tensor that shares one scale, and gives the difference to the weights that read it.

    y = W x   becomes   y = (W s) (x / s)

The division joins the weights of the layer that makes x where it can, and is otherwise a Mul, which fuses with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from tilewright.quantizing.layers import Layer, by_operand
from tilewright.quantizing.network import Names, Network, renamed
from tilewright.quantizing.observing import Channels, Observed
from tilewright.tensor import Array

_LEAST_GAIN = 1.5
"""In the power of the noise. Less is not worth the risk that other data fills other channels."""
_LEAST_SHARE, _DOUBT = 0.05, 8.0
"""A channel that the samples hardly woke may be far larger on other data. It counts as a share of the median channel:
the doubt over the root of the values that were seen of it."""
_STRENGTHS = ((0.25, 0.0), (0.5, 0.0), (0.75, 0.0), (0.25, 0.25), (0.5, 0.5), (0.75, 0.25))
"""The powers of a channel's range and of its largest weight."""
_ON_BYTES = ("MaxPool", "Concat")
"""A Mul after one of these keeps its inputs in floats."""
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


def smoothed(
    network: Network, layers: Sequence[Layer], observed: Observed, *, adding_nodes: bool
) -> tuple[Network, list[Layer]]:
    names, constants, makers = (
        Names(network),
        dict(network.constants),
        {x.output: x for x in layers if x.bias and not x.is_shared},
    )
    nodes, result = {node.name: [node] for node in network.nodes}, {layer.name: layer for layer in layers}
    first: list[NodeProto] = []
    for name, readers in by_operand(layers).items():
        if not all(x.bias and not x.is_shared and x.channel_axis == readers[0].channel_axis for x in readers):
            continue
        others = [node for node in network.readers[name] if node.name not in {x.name for x in readers}]
        maker = None if others or name in network.outputs else _maker(network, makers, name, readers[0].channel_axis)
        filters = [layer.filters(constants[str(layer.weights)]) for layer in readers]
        factors = _factors(observed.of(readers[0]), filters) if maker or adding_nodes else None
        is_free = adding_nodes and not maker and getattr(network.producers.get(name), "op_type", "") not in _ON_BYTES
        if factors is None and is_free and (channels := len(filters[0]) * filters[0].shape[2]) > 1:
            factors = np.ones(channels, np.float32)  # Other samples must give the same nodes, to keep their tuning.
        if factors is None:
            continue
        for layer, own in zip(readers, filters, strict=True):
            scaled = own * factors.reshape(layer.groups, 1, -1, 1)
            constants[str(layer.weights)] = layer.stored(scaled, constants[str(layer.weights)].shape)
        if maker:
            _divide_outputs(maker, factors, constants)
            continue
        rank = constants[str(readers[0].weights)].ndim
        factors, even = factors.reshape(-1, *[1] * (rank - 2)), names(f"{name}_smooth")
        constants[inverse := names(f"{name}_smoothing")] = 1 / factors
        added, sources = [names.node("Mul", [name, inverse], even)], {layer.name: even for layer in readers}
        if others and readers[0].is_convolution and name in network.producers:
            # A skip connection then reads the integers too, and the floats need not be stored.
            constants[factor := names(f"{name}_restoring")] = factors
            added.append(names.node("Mul", [even, factor], restored := names(f"{name}_restored")))
            sources |= {node.name: restored for node in others}
        (nodes[network.producers[name].name] if name in network.producers else first).extend(added)
        for reader, source in sources.items():
            nodes[reader][0] = renamed(nodes[reader][0], {name: source})
        result |= {layer.name: replace(result[layer.name], operands=(even,)) for layer in readers}
    ordered = [*first, *(node for group in nodes.values() for node in group)]
    return replace(network, nodes=ordered, constants=constants), list(result.values())


def _maker(network: Network, makers: Mapping[str, Layer], name: str, axis: int) -> Layer | None:
    """The layer whose output channels become this tensor's, through nodes that a positive factor passes."""
    while name not in makers:
        node = network.producers.get(name)
        if node is None or node.op_type not in _HOMOGENEOUS or (axis != 1 and "Pool" in node.op_type):
            return None
        if not network.sole_reader(name := node.input[0]):
            return None
    return makers[name] if makers[name].channel_axis == axis else None


def _divide_outputs(layer: Layer, factors: Array, constants: dict[str, Array]) -> None:
    weights = constants[str(layer.weights)]
    scaled = layer.filters(weights) / factors.reshape(layer.groups, -1, 1, 1)
    constants[str(layer.weights)] = layer.stored(scaled, weights.shape)
    constants[str(layer.bias)] = constants[str(layer.bias)] / factors


def _factors(channels: Channels, filters: Sequence[Array]) -> Array | None:
    """Those that leave the least rounding noise in the readers' outputs. None if they would gain little.

    They are made without each channel's largest sample, so the tensor's range has room for what other data brings.
    """
    ranges, peaks = channels.recurring, [np.abs(own).max(3) for own in filters]
    largest = np.max([own.max(1).ravel() for own in peaks], axis=0).astype(np.float64)
    if len(ranges) < 2 or not (ranges.any() and largest.any()):
        return None
    is_live, share = ranges > 1e-4 * ranges.max(), min(max(_DOUBT / channels.count**0.5, _LEAST_SHARE), 1)
    ranges = np.maximum(ranges, np.where(is_live, share, 1) * np.median(ranges[is_live]))
    largest = np.maximum(largest, _LEAST_SHARE * np.median(largest[largest > 1e-4 * largest.max()]))
    powers = [np.einsum("goct,goct->gc", own, own).ravel() for own in filters]

    def noise(factors: Array) -> float:
        step = ((channels.high / factors).max() - (channels.low / factors).min()) / 255
        total = sum(step**2 * float(power @ factors**2) for power in powers)
        for own, peak in zip(filters, peaks, strict=True):
            steps = (peak * factors.reshape(len(own), 1, -1).astype(np.float32)).max(2) / 127
            variances = (channels.variance / factors**2).reshape(len(own), -1).sum(1)
            total += own.shape[3] * float((steps.astype(np.float64) ** 2).sum(1) @ variances)
        return float(total)

    candidates = [ranges**a / largest**b for a, b in _STRENGTHS]
    best = min((factors / np.median(factors) for factors in candidates), key=noise)
    return best.astype(np.float32) if _LEAST_GAIN * noise(best) < noise(np.ones_like(best)) else None
