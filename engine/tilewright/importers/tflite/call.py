"""What a converter sees of one operator, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from flatbuffers import flexbuffers

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.compound.computed import operands
from tilewright.graph.operators import Lookup
from tilewright.importers.call import NodeCall
from tilewright.importers.tflite.encoding import Encoding
from tilewright.importers.tflite.schema import DAMAGE, FileTensor, Operator
from tilewright.tensor import Array, DType, Expr, Shape, Tensor, require_equal, whole

_ACTIVATION_LIMITS = {0: (-np.inf, np.inf), 1: (0.0, np.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
Item = TypeVar("Item")
ScalarFunction: TypeAlias = Callable[[Sequence[Expr]], list[Expr]]


@dataclass(frozen=True, eq=False)
class Argument:
    """A tensor, with what its elements mean."""

    tensor: Tensor
    encoding: Encoding

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def holding(self, tensor: Tensor) -> "Argument":
        return replace(self, tensor=tensor)


@dataclass(frozen=True, eq=False)
class Call(NodeCall):
    operator: Operator
    arguments: Sequence[Argument | None]
    results: Sequence[FileTensor]
    own_state: Callable[[Array], Tensor]
    """Gives the operator a state that the file does not declare, from its first contents."""
    scalar_function: Callable[[int], ScalarFunction]
    """A subgraph of scalars, by its index."""
    assigned: dict[int | None, Tensor] = field(default_factory=dict)
    """The next contents of variable inputs, by position, and under None those of the operator's own state."""

    def __getitem__(self, position: int) -> Tensor:
        return self.input(position).tensor

    def optional(self, position: int, shape: Sequence[int | None] | None = None) -> Argument | None:
        """An input that may be left out. In the shape that it must have, None stands for any extent."""
        argument = self.arguments[position] if position < len(self.arguments) else None
        if argument and shape is not None:
            fits = all(n is None or require_equal(n, extent) for n, extent in zip(shape, argument.shape, strict=False))
            if not fits or len(shape) != len(argument.shape) or argument.tensor.size == 0:
                expected = ", ".join("any" if extent is None else str(extent) for extent in shape)
                raise UserError(f"input {position} has shape {list(argument.shape)}, but should have [{expected}]")
        return argument

    def input(self, position: int, shape: Sequence[int | None] | None = None) -> Argument:
        argument = self.optional(position, shape)
        if argument is None:
            raise UserError(f"input {position} is missing")
        return argument

    def inputs(self) -> list[Argument]:
        return [self.input(position) for position in range(max(len(self.arguments), 1))]

    def constant(self, position: int, count: int | None = None) -> Array:
        """An input such as an axis. Where sizes vary, it may hold objects, which are numbers and sizes."""
        data = self.builder.elements(self[position])
        if data is None:
            raise UnsupportedModel(f"it must know input {position} to compile, but that depends on the data")
        if count not in (None, data.size):
            raise UserError(f"input {position} should have {count} elements, but has {data.size}")
        return data

    def integers(self, position: int, count: int | None = None) -> list[int]:
        data = self.constant(position, count)
        if not self[position].dtype.is_integer:
            raise UserError(f"input {position} should hold integers, but holds {self[position].dtype}")
        return [whole(number) for number in data.flat]

    def number(self, position: int) -> int:
        return self.integers(position, 1)[0]

    def is_settled(self, position: int) -> bool:
        return self.builder.formulas(self[position]) is not None

    def operands(self, position: int, count: int | None = None) -> Sequence[int | Expr]:
        """An input's integers, with the loads of those that depend on data."""
        return (
            self.integers(position, count)
            if self.is_settled(position)
            else operands(self, self._whole(position, count))
        )

    def sizes(self, position: int, count: int | None = None, most: int | None = None) -> list[int]:
        """An input that holds sizes. Those that depend on data are found, and valid ones are at most `most`."""
        if self.is_settled(position):
            return self.integers(position, count)
        return self.sizes_in(self._whole(position, count), most)

    def size(self, position: int, most: int | None = None) -> int:
        return self.sizes(position, 1, most)[0]

    def _whole(self, position: int, count: int | None) -> Tensor:
        if not (tensor := self[position]).dtype.is_integer or count not in (None, tensor.count):
            raise UserError(f"input {position} should hold {count or 'some'} integers, but is {tensor!r}")
        return tensor

    @property
    def output(self) -> Encoding:
        return self.results[0].encoding

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def flag(self, name: str) -> bool:
        return bool(self.option(name))

    def custom_option(self, name: str, read: Callable[[Any], Item], default: Item | None = None) -> Item:
        """A field of a custom operator's FlexBuffer."""
        try:
            return read(flexbuffers.GetRoot(self.operator.custom_options).AsMap[name])
        except (KeyError, *DAMAGE) as error:
            if default is not None and isinstance(error, KeyError):
                return default
            raise UserError(f"its option '{name}' is missing or damaged") from error

    def custom_integer(self, name: str, allowed: range) -> int:
        number = self.custom_option(name, lambda field: int(field.AsInt))
        if number not in allowed:
            raise UserError(f"its option '{name}' is {number}, which is not from {allowed.start} to {allowed.stop - 1}")
        return number

    def typed(self, position: int, dtype: DType, shape: Sequence[int | None] | None = None) -> Tensor:
        """An input of an operator that has only one arithmetic."""
        self.require_kernel(self[position].dtype is dtype)
        return self.input(position, shape).tensor

    @property
    def activation(self) -> tuple[float, float]:
        """The real limits of the fused activation."""
        if (number := self.option("fused_activation_function")) not in _ACTIVATION_LIMITS:
            raise UnsupportedModel(f"its fused activation {number} is not a clamp; make it a layer of its own")
        return _ACTIVATION_LIMITS[number]

    def lookup(self, channel: Expr) -> Lookup:
        return lambda numbers, dtype: self.table(np.array(numbers, dtype.numpy))[channel]

    def require_kernel(self, exists: bool) -> None:
        """Refuses the operator unless it can compute with these types."""
        if not exists:
            types = ", ".join(argument.dtype for argument in self.arguments if argument)
            raise UnsupportedModel(f"it has no kernel from {types} to {self.output.dtype}; keep this layer in float32")


Converter: TypeAlias = Callable[[Call], Tensor | Sequence[Tensor]]
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Registers a function that gives the outputs of the named operators."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def define(**converters: Converter) -> None:
    """Registers a table of converters that are one expression each, by their operators' names."""
    CONVERTERS.update(converters)
