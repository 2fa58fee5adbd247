"""Which tensors are stored as integers, and which share a scale.

A CPU with wide vectors does all that lies between two layers in floats, inside the first one's kernel, so only what a
layer reads is rounded. A small core stores every tensor as integers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.quantizing.layers import Layer, Level, by_operand
from tilewright.quantizing.network import Network
from tilewright.targets import Target
from tilewright.variants.dots import multiplies_only_words, saturates_bytes

_KEEPING = ("MaxPool", "GlobalMaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity")
"""Rounding their input or their output gives the same."""
_SELECTING = ("Slice", "Split", "Gather", "Expand", "Tile", "Pad", "DepthToSpace", "SpaceToDepth", "ReduceMax")
_CLAMPS = ("Relu", "Clip")
_POINTWISE = (*_CLAMPS, "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softplus")


@dataclass(frozen=True)
class Style:
    """What suits a target."""

    dtype: str
    """Of 8-bit activations."""
    everywhere: bool
    integer_ports: bool
    narrow_weights: bool
    """Whether narrow weights get a faster instruction."""

    @staticmethod
    def of(target: Target) -> "Style":
        is_small, is_x86 = target.backend.in_order, target.architecture == "x86_64" and not target.gpu
        is_narrow = target.backend.wide_vectors and multiplies_only_words(target) and saturates_bytes(target)
        return Style("uint8" if is_x86 else "int8", is_small, is_small and not target.has_fpu, is_narrow)


class Placing:
    def __init__(self, network: Network, layers: Sequence[Layer], floats: set[str], style: Style) -> None:
        """`floats` are the float tensors that depend on the inputs."""
        self._network, self._style, self._floats = network, style, floats
        self._layers, self._readers = {layer.name: layer for layer in layers}, by_operand(layers)
        self._shortcuts = {} if style.everywhere else self._found_shortcuts()
        inner = {network.producers[x.output].input[0] for x in layers if x.adder} | self._inside_activations()
        every = floats - inner if style.everywhere else {*self._readers, *self._shortcuts} & floats
        self.tensors = [name for name in (*network.inputs, *network.producers) if name in every]
        """Those that may need a grid."""
        self._owners = self._shared()

    def owner(self, name: str) -> str:
        """The tensor whose grid it takes."""
        while name in self._owners:
            name = self._owners[name]
        return name

    def stored(self, levels: Mapping[str, Level], *, integer_ports: bool) -> dict[str, int]:
        """The bits of each tensor that every node reads as integers. Layers round other operands for themselves."""
        if not self._style.everywhere:
            return self._between_convolutions(levels)
        network, needs = self._network, self._needs(levels)
        for name in (*network.inputs, *network.outputs) if integer_ports else ():
            needs[name] = min(needs.get(name, 8), 16)
        return {name: bits for name in self.tensors if (bits := needs.get(name, 32)) < 32}

    def _inside_activations(self) -> set[str]:
        """What a Relu or a Clip alone reads, and the steps of a function of one tensor, such as x * sigmoid(x)."""
        network, origins, found = self._network, dict[str, str](), set()
        for node in network.nodes:
            sources = {origins.get(name, name) for name in node.input if name and name not in network.constants}
            is_uniform = all(network.constants[name].size == 1 for name in node.input if name in network.constants)
            if node.op_type in _POINTWISE and len(sources) == 1 and is_uniform:
                origins[node.output[0]] = sources.pop()
        for name in self._floats - {*network.inputs, *network.outputs}:
            readers, maker = network.readers[name], network.producers[name]
            is_clamped = len(readers) == 1 and readers[0].op_type in _CLAMPS
            is_step = name in origins and all(origins.get(node.output[0]) == origins[name] for node in readers)
            is_first_clamp = (
                maker.op_type in _CLAMPS and maker.input[0] not in origins and network.sole_reader(maker.input[0])
            )
            if is_clamped or (is_step and not is_first_clamp):
                found.add(name)
        return found

    def _found_shortcuts(self) -> dict[str, Layer]:
        """Where two convolutions are added, only the later can do it in its own kernel. These are the earlier."""
        network, makers = self._network, {x.output: x for x in self._layers.values() if x.is_convolution}
        order, found = {name: number for number, name in enumerate(network.producers)}, {}
        for node in network.nodes:
            if node.op_type == "Add" and all(name in makers and network.sole_reader(name) for name in node.input):
                name = min(node.input, key=lambda x: order.get(makers[x].operands[0], -1))
                found[name] = makers[name]
        return found

    def _shared(self) -> dict[str, str]:
        network, owners, known = self._network, dict[str, str](), set(self.tensors)
        for node in network.nodes if self._style.everywhere else ():
            if node.op_type in (*_KEEPING, *_SELECTING) and (source := node.input[0]) in known:
                is_filled = node.op_type == "Pad" and len(node.input) > 2 and node.input[2]
                if not is_filled and (
                    node.op_type in _SELECTING or source in owners or not network.sole_reader(source)
                ):
                    owners |= {name: source for name in node.output if name in known}
        moves = (*_KEEPING, "Concat") if self._style.everywhere else ("MaxPool", "Concat")
        for node in reversed(network.nodes):
            if node.op_type in moves and ((result := node.output[0]) in known or result in owners):
                sources = [x for x in node.input if x in self._floats and x not in owners and network.sole_reader(x)]
                owners |= {x: result for x in sources if owners.get(result) != x}
        return owners

    def _between_convolutions(self, levels: Mapping[str, Level]) -> dict[str, int]:
        """A skip connection reads the integers too. A transformer's stays in floats, where its outliers are safe."""
        network = self._network
        found = {name for name, layer in self._shortcuts.items() if levels[layer.name].bits == 8}
        for name, readers in self._readers.items():
            if name in network.producers and all(x.is_convolution and levels[x.name].bits == 8 for x in readers):
                found.add(name)
        found = (found & self._floats) - set(network.outputs)
        return dict.fromkeys(found | {name for name in self._owners if self.owner(name) in found}, 8)

    def _needs(self, levels: Mapping[str, Level]) -> dict[str, int]:
        """A tensor is as wide as the layers that it leads to. After the last layers, it is as wide as they are."""
        network, before, needs = self._network, dict[str, int](), dict[str, int]()
        for node in network.nodes:
            bits = max((before.get(name, 8) for name in node.input), default=8)
            before |= dict.fromkeys(node.output, levels[node.name].bits if node.name in levels else bits)
        for name in reversed([name for name in (*network.inputs, *network.producers) if name in self._floats]):
            wishes = [before.get(name, 8)] * (name in network.outputs)
            for reader in network.readers[name]:
                after = [needs[x] for x in reader.output if x in needs] or [before.get(name, 8)]
                wishes += [levels[reader.name].bits] if reader.name in levels else after
            needs[name] = max(wishes, default=before.get(name, 8))
        return needs
