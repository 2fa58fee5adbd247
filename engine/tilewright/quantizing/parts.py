"""Small values that an output joins to large ones, as a detector does its scores to its boxes.

The error of the whole would hide their ruin, so each such part is judged as an output of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.quantizing.accuracy import Outputs
from tilewright.quantizing.network import Network, attribute
from tilewright.tensor import Array, Shape

_MOST_SHARE = 1 / 8
"""Of the whole output's largest value."""
_MOVES = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity")
_SCORING = {"Sigmoid", "Softmax"}
"""Pieces that are all scores have one unit, however small the samples leave some of them."""


@dataclass(frozen=True)
class Part:
    output: str
    shape: Shape
    """Of the output, on the samples."""
    places: Array
    """Of its elements, in the flat output."""


def small_parts(network: Network, shapes: Mapping[str, Shape], expected: Sequence[Outputs]) -> dict[str, Part]:
    """`shapes` are those of one sample. Samples on which the output has another leave its parts out."""
    found = {}
    for name in (name for name in expected[0] if name in shapes):
        pieces = _pieces(network, shapes, name)
        if len(makers := np.unique(pieces)) < 2 or {network.nodes[k].op_type for k in makers if k >= 0} <= _SCORING:
            continue
        peaks = np.zeros(pieces.size, np.float32)
        for array in (outputs[name] for outputs in expected if outputs[name].shape == shapes[name]):
            peaks = np.maximum(peaks, np.nan_to_num(np.abs(array.ravel()), posinf=0))
        for places in (np.flatnonzero(pieces == maker) for maker in makers):
            if 0 < peaks[places].max() < _MOST_SHARE * peaks.max():
                found[f"{name} from element {places[0]}"] = Part(name, shapes[name], places)
    return found


def with_parts(outputs: Outputs, parts: Mapping[str, Part]) -> Outputs:
    """Each is a column, which has no top score."""
    added = {}
    for label, part in parts.items():
        whole = outputs[part.output]
        added[label] = whole.ravel()[part.places if whole.shape == part.shape else slice(0), None]
    return {**outputs, **added}


def _pieces(network: Network, shapes: Mapping[str, Shape], name: str) -> Array:
    """For each element, the number of the node that computes it, or -1."""
    node = network.producers.get(name)
    if name not in shapes or node is None:
        return np.full(shapes[name] if name in shapes else network.constants[name].shape, -1, np.int32)
    if node.op_type == "Concat" and all(x in shapes or x in network.constants for x in node.input):
        return np.concatenate([_pieces(network, shapes, x) for x in node.input], attribute(node, "axis"))
    if node.op_type in _MOVES and node.input[0] in shapes:
        pieces = _pieces(network, shapes, node.input[0])
        return (
            pieces.transpose(attribute(node, "perm")) if node.op_type == "Transpose" else pieces.reshape(shapes[name])
        )
    return np.full(shapes[name], next(k for k, x in enumerate(network.nodes) if x is node), np.int32)
