"""What is known so far of a model that is being translated. Operators read it and add to it.

A name in an ONNX graph can hold a tensor, a sequence or an optional. The last two exist only while the model is read.
"""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import AttributeProto, SparseTensorProto, TensorProto

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import (
    MAX_NODES,
    NO_WISHES,
    RANDOM_STATE,
    GraphBuilder,
    LimitExceeded,
    SizeWishes,
    Value,
    pruned,
)
from tilewright.graph.caches import Caches
from tilewright.graph.operators import Quantized
from tilewright.importers.branches import Branches
from tilewright.importers.onnx.file import DTYPES, ModelFile
from tilewright.importers.onnx.structure import every_node
from tilewright.importers.refusals import AlreadyRefused, Refusals
from tilewright.tensor import Array, Tensor

_LARGEST_SETTING = 16
"""In elements. A larger input is data, which changes from call to call."""


@dataclass(frozen=True, eq=False)
class Members:
    """A sequence, whose length is fixed."""

    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class Nothing:
    """An empty optional. One that has an element is that element."""


Held = Tensor | Members | Nothing


def member_name(sequence: str, position: int) -> str:
    return f"{sequence}.{position}"


def as_tensor(held: Held) -> Tensor:
    if not isinstance(held, Tensor):
        raise UserError(f"it needs a tensor, and has {'a sequence' if isinstance(held, Members) else 'nothing'}")
    return held


def named_tensors(name: str, held: Held) -> dict[str, Tensor]:
    if isinstance(held, Tensor):
        return {name: held}
    return {member_name(name, k): tensor for k, tensor in enumerate(tensors_in([held]))}


def tensors_in(items: Sequence[Held]) -> list[Tensor]:
    groups = (item.tensors if isinstance(item, Members) else [item] for item in items)
    return [tensor for group in groups for tensor in group if isinstance(tensor, Tensor)]


def refilled(items: Sequence[Held], tensors: Sequence[Tensor]) -> list[Held]:
    """The items, with these tensors in place of `tensors_in(items)`."""
    supply: Iterator[Tensor] = iter(tensors)

    def one(item: Held) -> Held:
        if isinstance(item, Members):
            return Members(tuple(next(supply) for _ in item.tensors))
        return next(supply) if isinstance(item, Tensor) else item

    return list(map(one, items))


def alike(a: Sequence[Held], b: Sequence[Held]) -> bool:
    """Whether the items have the same kinds, lengths, ranks and types."""

    def form(item: Held) -> object:
        return type(item), [(tensor.rank, tensor.dtype) for tensor in tensors_in([item])]

    return list(map(form, a)) == list(map(form, b))


Binding = Held | TensorProto | SparseTensorProto | AlreadyRefused | None
"""Values' placeholders, a stored tensor that nothing has read yet, a refused result, or an absent argument."""


@dataclass(frozen=True)
class Scope:
    """The names that one graph, or one call of a function, can see."""

    bindings: ChainMap[str, Binding]
    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes of the function call that this scope lies in."""
    results: Mapping[str, str] = field(default_factory=dict)
    """The caller's names for a function's outputs."""
    depth: int = 0

    def value_name(self, name: str) -> str:
        return self.results.get(name) or f"{self.prefix}{name}"


@dataclass(frozen=True)
class Summed:
    terms: Tensor
    axes: Sequence[int]
    keep: bool


Origin = Quantized | Summed


class Translation:
    """With `samples` of the inputs, settings such as an axis are read from them, and listed in `consulted`."""

    def __init__(
        self, file: ModelFile, name: str, samples: Mapping[str, Array] | None = None, wishes: SizeWishes = NO_WISHES
    ) -> None:
        self.file, self.samples = file, samples or {}
        self.builder = GraphBuilder(name, wishes)
        self.functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}
        self._file_nodes = list(every_node(file.model.graph))  # protobuf keeps an object's identity while it is held
        self.numbers = {id(node): number for number, node in enumerate(self._file_nodes)}
        self.refusals = Refusals()
        self.branches = Branches(self.builder, self.refusals)
        self.outputs: dict[str, Held] = {}
        self.consulted: set[str] = set()
        self.origins: dict[Tensor, Origin] = {}
        self.narrow: dict[Tensor, int] = {}
        """The true ONNX type of tensors that are held in another."""
        self.translated = 0
        self.caches: Caches | None = None
        """Of a model that is read as a decoder."""

    def known(self, tensor: Tensor) -> Array:
        """Where sizes vary, it may be an array of objects, which are numbers and sizes."""
        value = self.builder.source(tensor)
        if tensor.size > MAX_NODES:
            raise LimitExceeded(f"'{value.name}' holds {tensor.size:,} sizes or axes; the limit is {MAX_NODES:,}")
        if (elements := self.builder.elements(tensor)) is not None:
            return elements
        if not self.samples or not self._consults(value):
            raise UnsupportedModel(f"it must know '{value.name}' to compile, but that depends on the data")
        return self.builder.sample(value)

    def settled(self, tensor: Tensor) -> Array | None:
        """As `known`, with formulas, and None in place of a refusal. Only small samples are consulted."""
        formulas, value = self.builder.formulas(tensor), self.builder.source(tensor)
        if formulas is None and self.samples and self._consults(value, _LARGEST_SETTING):
            return self.known(tensor)
        return formulas

    def _consults(self, value: Value, largest: float = math.inf) -> bool:
        """Whether samples of no more elements than this decide the value, in which case they are listed."""
        graph = pruned(replace(self.builder.so_far([value.name]), inputs=(), states=()))
        used = [name for name in self.samples if name in graph.values]
        if RANDOM_STATE in graph.values or any(self.samples[name].size > largest for name in used):
            return False
        self.consulted.update(used)
        return True

    def constant(self, name: str, stored: TensorProto | SparseTensorProto) -> Tensor:
        data = self.file.array(stored)
        number = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
        if number not in DTYPES:
            kind = data.dtype.name
            data = data.astype(np.float32 if "float" in kind else np.uint8 if "uint" in kind else np.int8)
        sparse = isinstance(stored, SparseTensorProto)  # its zeros are not in the file, so they count as computed
        tensor = self.builder.table(data, name) if sparse else self.builder.read(self.builder.constant(name, data))
        if number not in DTYPES:
            self.narrow[tensor] = number
        return tensor
