"""One node as an operator's definition sees it, and the table of those definitions.

@operator("Neg")
def _neg(call: Call) -> Tensor:
    return elementwise(lambda x: -x, call[0])
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from tilewright.errors import UserError
from tilewright.graph.operators import Quantized, concatenate
from tilewright.importers.call import NodeCall
from tilewright.importers.onnx.translation import Held, Members, Nothing, Origin, Scope, Translation, as_tensor
from tilewright.tensor import Array, Tensor, whole

Inputs = Sequence[Held | None]
Attributes = Mapping[str, AttributeProto]


@dataclass(frozen=True, eq=False)
class Call(NodeCall):
    """`call[k]` is input k. Attributes have the defaults of the operator's `version`."""

    translation: Translation
    walk: Callable[[GraphProto, Scope, str, Sequence[Held]], list[Held]]
    scope: Scope
    node: NodeProto
    version: int
    inputs: Inputs
    attributes: Attributes
    origins: dict[Tensor, Origin] = field(default_factory=dict)
    """What results were made from, where a later node can do better with that than with the result."""

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise UserError(f"its input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        held = self.held(position)
        return None if isinstance(held, Nothing) else as_tensor(held)

    def held(self, position: int) -> Held:
        """An input that need not be a tensor."""
        return (self.inputs[position] if position < len(self.inputs) else None) or Nothing()

    def members(self, position: int) -> tuple[Tensor, ...]:
        held = self.held(position)
        if not isinstance(held, Members):
            raise UserError(f"its input {position} is not a sequence")
        return held.tensors

    @property
    def tensors(self) -> list[Tensor]:
        return [self[k] for k in range(len(self.inputs))]

    def wants(self, output: int) -> bool:
        return output < len(self.node.output) and bool(self.node.output[output])

    def constant(self, position: int) -> Array | None:
        """An input's data, if it is a constant."""
        return self.builder.data(self.optional(position))

    def known(self, position: int) -> Array:
        """The data of an input such as an axis. The node is unsupported if that depends on the model's inputs."""
        return self.translation.known(self[position])

    def settled(self, position: int) -> Array | None:
        """The numbers, sizes and formulas of an input that decides a shape, unless a kernel must find some."""
        return self.translation.settled(self[position])

    def sizes(self, position: int, most: int | None = None, least: int = 0) -> list[int]:
        """An input that holds sizes. Those that depend on data are found, and valid ones lie in `least..most`."""
        if self.settled(position) is None:
            return self.sizes_in(self[position], most, least)
        return list(map(whole, self.known(position).flat))

    def size(self, position: int, most: int | None = None) -> int:
        (size,) = self.sizes(position, most)
        return size

    def number(self, position: int, default: int | None = None) -> int:
        """An integer input that decides a shape. With a default, it may be left out."""
        return whole(self.known(position).item()) if default is None or self.optional(position) else default

    def listed(self, name: str, position: int) -> list[int] | None:
        """Integers that decide a shape: an attribute in early versions, and an input in later ones."""
        if self.optional(position) is not None:
            return [whole(item) for item in self.known(position).flat]
        return self.integers(name) if name in self.attributes else None

    def quantized(self, position: int) -> Quantized | None:
        """The integers from which an input was dequantised, if it was."""
        origin = self.translation.origins.get(self[position])
        return origin if isinstance(origin, Quantized) else None

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Their concatenation. If the first is a decoder's past, the second is appended to its cache."""
        if (caches := self.translation.caches) and len(parts) == 2 and caches.name_of(parts[0]):
            return caches.appended(parts[0], parts[1], axis)
        return concatenate(parts, axis)

    def check_room(self, count: int) -> None:
        """Comes before NumPy is asked for a table of this many 64-bit numbers."""
        self.builder.folding.check_room(self.name, 8 * count)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def flag(self, name: str) -> bool:
        return bool(self.integer(name, 0))

    def text(self, name: str, default: str | None = None) -> str:
        stored = self._attribute(name, AttributeProto.STRING, None if default is None else default.encode())
        return bytes(stored).decode()

    def integers(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        return list(self._attribute(name, AttributeProto.INTS, default))

    def reals(self, name: str, default: Sequence[float] | None = None) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, default))

    def texts(self, name: str) -> list[str]:
        return [item.decode() for item in self._attribute(name, AttributeProto.STRINGS, ())]

    def choice(self, name: str, options: Sequence[str]) -> str:
        """A text attribute that is one of the options, by default the first."""
        chosen = self.text(name, options[0]) or options[0]
        if chosen not in options:
            raise UserError(f"its {name} '{chosen}' is not one of {', '.join(options)}")
        return chosen

    def graph(self, name: str) -> GraphProto:
        graph: GraphProto = self._attribute(name, AttributeProto.GRAPH, None)
        return graph

    def subgraph(self, graph: GraphProto, label: str, arguments: Sequence[Held]) -> list[Held]:
        """Translates one run of a branch or a body, and gives its outputs."""
        return self.walk(graph, self.scope, f"{self.name}/{label}", arguments)

    def _attribute(self, name: str, kind: int, default: object) -> Any:
        if name not in self.attributes:
            if default is None:
                raise UserError(f"its attribute '{name}' is missing")
            return default
        if self.attributes[name].type != kind:
            raise UserError(f"its attribute '{name}' has the wrong type")
        return onnx.helper.get_attribute_value(self.attributes[name])


Definition = Callable[[Call], Held | Sequence[Held]]

OPERATORS: dict[tuple[str, str], Definition] = {}
"""By domain and operator type."""


def operator(*op_types: str, domain: str = "") -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        define(domain, **dict.fromkeys(op_types, definition))
        return definition

    return register


def define(domain: str = "", /, **definitions: Definition) -> None:
    """Registers a table of definitions that are one expression each, by their operators' types."""
    OPERATORS.update({(domain, op_type): definition for op_type, definition in definitions.items()})
