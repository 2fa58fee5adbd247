"""The layers that get a precision: convolutions, matrix products and tables. Each has its own weights and bias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod

import numpy as np
from onnx import NodeProto, helper

from tilewright.quantizing.network import Names, Network, attribute, rewired
from tilewright.quantizing.results import Precision
from tilewright.tensor import Array, Shape

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LEAST_TABLE = 1 << 12


class Level(IntEnum):
    """From the fastest to the most exact."""

    NARROW = 0
    """int8, with weights so small that sums of a few products fit 16 bits."""
    INT8 = 1
    INT16 = 2
    """Activations in 16 bits, and weights in 8."""
    FLOAT = 3

    @property
    def bits(self) -> int:
        """Of activations."""
        return (8, 8, 16, 32)[self]

    @property
    def precision(self) -> Precision:
        names: tuple[Precision, ...] = ("int8", "int8", "int16", "float")
        return names[self]


@dataclass(frozen=True, eq=False)
class Layer:
    """A table has weights and no operand. Without weights, both of a product's inputs are operands."""

    name: str
    op_type: str
    operands: tuple[str, ...]
    output: str
    weights: str | None = None
    bias: str | None = None
    adder: str | None = None
    """The node that adds the bias of a MatMul."""
    axis: int = 0
    """Of the weights, along which the outputs lie."""
    groups: int = 1
    overlap: float = 1.0
    """The share of its taps that meet at one output."""
    is_shared: bool = False
    """Other layers have the same weights, which must stay the same to be stored once."""

    @property
    def is_table(self) -> bool:
        return not self.operands

    @property
    def is_convolution(self) -> bool:
        return self.op_type.startswith("Conv")

    @property
    def channel_axis(self) -> int:
        """Of its operand and of its output."""
        return 1 if self.is_convolution else -1

    def filters(self, weights: Array) -> Array:
        """Its weights by group, output, input and tap."""
        turned = np.moveaxis(weights, self.axis, 0)
        return turned.reshape(self.groups, turned.shape[0] // self.groups, turned.shape[1], -1)

    def stored(self, filters: Array, shape: Shape) -> Array:
        """The reverse, to weights of that shape."""
        others = [n for d, n in enumerate(shape) if d != self.axis]
        return np.ascontiguousarray(np.moveaxis(filters.reshape(-1, *others), 0, self.axis))


def with_layers(network: Network, shapes: Mapping[str, Shape]) -> tuple[Network, list[Layer]]:
    """`shapes` are those of the float tensors that depend on the inputs."""
    names, constants, nodes, layers = Names(network), dict(network.constants), list[NodeProto](), []
    made: set[str] = set()
    for node in (node for node in network.nodes if made.isdisjoint(node.output)):
        found = None
        if node.domain in ("", "ai.onnx") and node.output[0] in shapes:
            found = _weighted(network, node, shapes, constants, names) or _other(network, node, shapes)
        if found:
            layers.append(found[0])
            made.add(found[0].output)
        nodes += found[1] if found else [node]
    return replace(network, nodes=nodes, constants=constants), layers


def _other(network: Network, node: NodeProto, shapes: Mapping[str, Shape]) -> tuple[Layer, list[NodeProto]] | None:
    if node.op_type in PRODUCTS and all(x in shapes or x in network.constants for x in node.input[:2]):
        return Layer(node.name, node.op_type, tuple(node.input[:2]), node.output[0]), [node]
    table = network.constants.get(node.input[0]) if node.op_type == "Gather" else None
    if table is None or table.ndim != 2 or table.size < _LEAST_TABLE or attribute(node, "axis", 0):
        return None
    return (Layer(node.name, "Gather", (), node.output[0], node.input[0]), [node]) if np.isfinite(table).all() else None


def _weighted(
    network: Network, node: NodeProto, shapes: Mapping[str, Shape], constants: dict[str, Array], names: Names
) -> tuple[Layer, list[NodeProto]] | None:
    """Adds the layer's own weights and bias to the constants."""
    if node.op_type not in PRODUCTS or node.input[0] not in shapes or node.input[1] not in network.constants:
        return None
    op_type, weights, groups = node.op_type, network.constants[node.input[1]], attribute(node, "group", 1)
    is_matrix = op_type in ("Gemm", "MatMul")
    if (is_matrix and weights.ndim != 2) or attribute(node, "transA") or (op_type == "ConvTranspose" and groups > 1):
        return None
    axis = 0 if op_type == "Conv" or attribute(node, "transB") else 1
    count, output, added = weights.shape[axis], node.output[0], node.input[2] if len(node.input) > 2 else ""
    bias = _vector(network, added, count, 2) if added else np.zeros(count, np.float32)
    if bias is None or not weights.size or not np.isfinite(weights).all():
        return None
    bias, alpha = bias * np.float32(attribute(node, "beta", 1)), attribute(node, "alpha", 1)
    rank, adder = len(shapes[output]), network.sole_reader(output)
    if is_matrix and adder and adder.op_type == "Add":
        terms = (_vector(network, name, count, rank) for name in adder.input if name != output)
        if (term := next(terms, None)) is not None:
            bias, output = bias + term, adder.output[0]
    own, own_bias = names(f"{node.input[1]}_weights"), names(f"{node.name}_bias")
    constants[own], constants[own_bias] = weights if alpha == 1 else weights * np.float32(alpha), bias
    overlap = 1 / prod(attribute(node, "strides", [1])) if op_type == "ConvTranspose" else 1.0
    is_shared = sum(reader.op_type in PRODUCTS for reader in network.readers[node.input[1]]) > 1
    layer = Layer(node.name, op_type, (node.input[0],), output, own, own_bias, None, axis, groups, overlap, is_shared)
    inputs = [node.input[0], own, own_bias]
    if not is_matrix:
        return layer, [rewired(node, inputs)]
    if rank == 2:
        return layer, [helper.make_node("Gemm", inputs, [output], node.name, transB=1 - axis)]
    add = names.node("Add", [product := names(f"{node.name}_product"), own_bias], output)
    return replace(layer, adder=add.name), [rewired(node, inputs[:2], [product]), add]


def _vector(network: Network, name: str, count: int, rank: int) -> Array | None:
    """A constant that varies only along the last axis."""
    array = network.constants.get(name)
    if array is None or array.ndim > rank or array.size not in (1, count) or prod(array.shape[:-1]) != 1:
        return None
    return np.broadcast_to(array.ravel(), count).copy() if np.isfinite(array).all() else None


def by_operand(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    found: dict[str, list[Layer]] = {}
    for layer in layers:
        for name in dict.fromkeys(layer.operands):
            found.setdefault(name, []).append(layer)
    return found
