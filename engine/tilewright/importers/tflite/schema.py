"""A TFLite file as plain values. Every offset, length and index in it is checked here."""

import itertools
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np
import tflite

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import MAX_NODES, MAX_RANK
from tilewright.importers.tflite.encoding import Encoding, Level, Sparsity
from tilewright.tensor import Array, DType, Shape

DAMAGE = (struct.error, AssertionError, IndexError, OverflowError, TypeError, ValueError)
"""What the flatbuffers package raises when an offset leads nowhere."""
ABSENT = -1
"""The index of an optional tensor that is left out."""
MAX_DECLARED_ELEMENTS = 2**26
"""Elements of a tensor that takes memory here although the file only declares it."""

_HELD_AS = {"int4": "int8", "complex64": "uint64"}
_WAY_OUT = "download or convert the model again"


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _OPTIONS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions), _names(tflite.TensorType)
_LATER_OPTIONS = _names(tflite.BuiltinOptions2)
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str
    shape: Shape
    signature: Shape
    """The shape, with -1 for each dimension that may be resized."""
    type_name: str
    scales: Array
    zero_points: Array
    quantized_axis: int
    is_variable: bool
    buffer: Array
    sparsity: Sparsity | None

    @cached_property
    def encoding(self) -> Encoding:
        name = _HELD_AS.get(self.type_name, self.type_name)
        if name not in list(DType):
            raise UnsupportedModel(f"tensor '{self.name}' has the type {self.type_name}, which is not supported")
        return Encoding(DType(name), self.scales, self.zero_points, self.quantized_axis if len(self.shape) > 1 else 0)

    @property
    def is_complex(self) -> bool:
        return self.type_name == "complex64"

    def contents(self) -> Array:
        """The data of a constant."""
        count = self.sparsity.count if self.sparsity else prod(self.shape)
        if self.type_name == "int4" and self.buffer.size == (count + 1) // 2:
            values = np.stack([self.buffer << 4, self.buffer], axis=1).view(np.int8).ravel()[:count] >> 4
        elif self.buffer.size == count * self.encoding.dtype.bytes:
            dtype = self.encoding.dtype
            values = self.buffer != 0 if dtype is DType.BOOL else self.buffer.view(dtype.numpy)
        else:
            raise UserError(f"the {self.buffer.size} bytes of '{self.name}' do not fit its shape; {_WAY_OUT}")
        if self.sparsity:
            return self.sparsity.scatter(values, self.zeros())
        return np.require(values.reshape(self.shape), requirements="A") if count else self.zeros()

    def zeros(self) -> Array:
        if prod(max(extent, 1) for extent in self.shape) > MAX_DECLARED_ELEMENTS:
            raise UnsupportedModel(
                f"tensor '{self.name}' has shape {list(self.shape)}; the limit for a state or a sparse constant is "
                f"{MAX_DECLARED_ELEMENTS:,} elements"
            )
        return np.zeros(self.shape, self.encoding.dtype.numpy)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    """A builtin's name in the schema, or a custom operator's own."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any]
    """The fields of its options table, under their names in the schema."""
    custom_options: bytes
    number: int
    """Its place among all the file's operators, subgraph after subgraph."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[FileTensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    signature: str
    """The key under which it can be called, if it can."""


def parse(data: bytes) -> tuple[Subgraph, ...]:
    """The subgraphs, the model's main one first."""
    try:
        subgraphs = _Parser(data).subgraphs()
    except DAMAGE as error:
        raise UserError(f"the TFLite file is truncated or damaged; {_WAY_OUT}") from error
    if not subgraphs or not subgraphs[0].outputs:
        raise UserError(f"the TFLite file has no outputs; {_WAY_OUT}")
    return subgraphs


class _Parser:
    """Tables may share what they point to, so all that is copied out is charged against the file's size."""

    def __init__(self, data: bytes) -> None:
        self.bytes = np.frombuffer(data, np.uint8)
        self.model = tflite.Model.GetRootAs(data)
        self._bytes_left, self._numbers = 8 * len(data), itertools.count()
        self.codes = [self._code(code) for code in self._tables(self.model, "OperatorCodes")]
        self.buffers = [self._buffer(buffer) for buffer in self._tables(self.model, "Buffers")]

    def subgraphs(self) -> tuple[Subgraph, ...]:
        for entry in self._tables(self.model, "Metadata"):
            if entry.Name() == b"COMPRESSION_METADATA":
                raise UnsupportedModel("the model's weights are compressed; use the file from before compression")
        tables, signatures = (self._tables(self.model, field) for field in ("Subgraphs", "SignatureDefs"))
        keys = {entry.SubgraphIndex(): self._text(entry.SignatureKey()) for entry in reversed(signatures)}
        if max(keys, default=-1) >= len(tables) or len(set(keys.values())) < len(keys):
            raise ValueError("the signatures do not fit the subgraphs")
        return tuple(self._subgraph(table, keys.get(k, "")) for k, table in enumerate(tables))

    def _subgraph(self, table: Any, signature: str) -> Subgraph:
        names: set[str] = set()
        tensors = tuple(self._tensor(tensor, names) for tensor in self._tables(table, "Tensors"))
        operators = tuple(self._operator(operator, len(tensors)) for operator in self._tables(table, "Operators"))
        inputs, outputs = (self._integers(table, field, range(len(tensors))) for field in ("Inputs", "Outputs"))
        return Subgraph(tensors, operators, inputs, outputs, signature)

    def _tensor(self, table: Any, taken: set[str]) -> FileTensor:
        name = self._text(table.Name()) or f"tensor_{len(taken)}"
        while name in taken:
            name += f"_{len(taken)}"
        taken.add(name)
        shape = self._integers(table, "Shape", range(2**31))
        if len(shape) > MAX_RANK:
            raise UnsupportedModel(f"a tensor has {len(shape)} dimensions; the limit is {MAX_RANK}")
        signature = self._integers(table, "ShapeSignature", range(-1, 2**31))
        quantization = table.Quantization()
        return FileTensor(
            name=name,
            shape=shape,
            signature=signature if len(signature) == len(shape) else shape,
            type_name=_TYPES.get(table.Type(), f"number {table.Type()}").lower(),
            scales=_vector(quantization, "Scale"),
            zero_points=_vector(quantization, "ZeroPoint"),
            quantized_axis=quantization.QuantizedDimension() if quantization else 0,
            is_variable=table.IsVariable(),
            buffer=self.buffers[table.Buffer()] if table.Buffer() else self.bytes[:0],
            sparsity=self._sparsity(table.Sparsity()) if table.Sparsity() else None,
        )

    def _sparsity(self, table: Any) -> Sparsity:
        def indices(kind: int, union: Any) -> Array:
            if kind not in _INDEX_VECTORS or union is None:
                raise ValueError("a sparse dimension has no indices")
            vector = _INDEX_VECTORS[kind]()
            vector.Init(union.Bytes, union.Pos)
            return _vector(vector, "Values")

        def level(entry: Any) -> int | Level:
            if entry.Format() == tflite.DimensionType.DENSE:
                return int(entry.DenseSize())
            segments = indices(entry.ArraySegmentsType(), entry.ArraySegments())
            return Level(segments, indices(entry.ArrayIndicesType(), entry.ArrayIndices()))

        order, blocked = (self._integers(table, field, range(2 * MAX_RANK)) for field in ("TraversalOrder", "BlockMap"))
        return Sparsity(order, blocked, tuple(level(entry) for entry in self._tables(table, "DimMetadata")))

    def _operator(self, table: Any, tensor_count: int) -> Operator:
        inputs = self._integers(table, "Inputs", range(ABSENT, tensor_count))
        outputs = self._integers(table, "Outputs", range(tensor_count))
        custom = _vector(table, "CustomOptions")
        self._charge(custom.size)
        name, number = self.codes[table.OpcodeIndex()], next(self._numbers)
        return Operator(name, inputs, outputs, self._options(table), custom.tobytes(), number)

    def _options(self, operator: Any) -> dict[str, Any]:
        kind = getattr(tflite, _OPTIONS.get(operator.BuiltinOptionsType(), "NONE"), None)
        union = operator.BuiltinOptions()
        if operator.BuiltinOptions2Type():
            kind = getattr(tflite, _LATER_OPTIONS.get(operator.BuiltinOptions2Type(), "NONE"), None)
            union = operator.BuiltinOptions2()
        if kind is None or union is None:
            return {}
        table = kind()
        table.Init(union.Bytes, union.Pos)
        options: dict[str, Any] = {}
        for name, field in _fields(kind).items():
            if hasattr(kind, f"{field}AsNumpy"):
                options[name] = self._integers(table, field, range(-(2**31), 2**31))
            else:
                value = getattr(table, field)()
                options[name] = self._text(value) if isinstance(value, bytes | None) else value
        return options

    def _code(self, table: Any) -> str:
        number = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        if number == tflite.BuiltinOperator.CUSTOM:
            return self._text(table.CustomCode())
        return _OPERATORS.get(number, f"builtin operator {number}")

    def _buffer(self, table: Any) -> Array:
        if table.Offset() <= 1:
            return _vector(table, "Data")
        if table.Offset() + table.Size() > self.bytes.size:  # large models keep their weights after the flatbuffer
            raise ValueError("a buffer ends after the file")
        return self.bytes[table.Offset() : table.Offset() + table.Size()]

    def _tables(self, table: Any, field: str) -> list[Any]:
        count = getattr(table, f"{field}Length")()
        self._charge(32 * count)
        if count > 8 * MAX_NODES:
            raise UnsupportedModel(f"the model has {count:,} {field.lower()}; the limit is {8 * MAX_NODES:,}")
        entry: Callable[[int], Any] = getattr(table, field)
        return [entry(k) for k in range(count)]

    def _integers(self, table: Any, field: str, allowed: range) -> tuple[int, ...]:
        vector = _vector(table, field)
        self._charge(vector.size)
        numbers = tuple(vector.tolist())
        if not all(number in allowed for number in numbers):
            raise ValueError(f"{field} is out of range")
        return numbers

    def _text(self, raw: bytes | None) -> str:
        self._charge(len(raw or b"") // 8)
        return (raw or b"").decode(errors="replace")

    def _charge(self, amount: int) -> None:
        self._bytes_left -= amount
        if self._bytes_left < 0:
            raise ValueError("the file describes more than it can hold")


def _vector(table: Any, field: str) -> Array:
    """A view of a vector of numbers, empty if it or its table is absent."""
    if table is None or getattr(table, f"{field}IsNone")():
        return np.zeros(0, np.uint8)
    return np.asarray(getattr(table, f"{field}AsNumpy")())


@cache
def _fields(kind: type) -> dict[str, str]:
    """The accessors of an options table, by their fields' names."""
    others = re.compile("^_|^Init$|^GetRoot|Identifier$|AsNumpy$|Length$|IsNone$")
    accessors = [name for name in vars(kind) if not others.search(name)]
    return {re.sub("(?<!^)(?=[A-Z])", "_", name).lower(): name for name in accessors}
