"""An ONNX file as it is written. Nothing here needs its operators to be supported."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, TypeProto, defs, helper

from tilewright.errors import UserError
from tilewright.importers.description import (
    CHUNK,
    MOST_SCALES,
    Chunks,
    DescribedNode,
    DescribedTensor,
    Description,
    Port,
    Scaling,
    in_chunks,
)
from tilewright.importers.onnx.file import ModelFile, type_name
from tilewright.importers.onnx.structure import function_key, node_name, subgraphs
from tilewright.importers.shapes import UNNAMED
from tilewright.tensor import Array

Names = ChainMap[str, int]
Stored = TensorProto | SparseTensorProto

_LARGEST_SHOWN = 1024
"""Elements of a tensor that is an attribute, or that shape inference may want to read."""
_FLOATS = {"float": "float32", "double": "float64"}
_MICROSOFT_ROLES = {
    "MatMulNBits": "A B scales zero_points g_idx bias",
    "QGemm": "A a_scale a_zero_point B b_scale b_zero_point C y_scale y_zero_point",
    "QLinearAdd": "A A_scale A_zero_point B B_scale B_zero_point C_scale C_zero_point",
    "QLinearMul": "A A_scale A_zero_point B B_scale B_zero_point C_scale C_zero_point",
    "QuantizeLinear": "x y_scale y_zero_point",
    "DequantizeLinear": "x x_scale x_zero_point",
}
_SCALED: dict[str, dict[int, tuple[int, int, int | None]]] = {
    "DequantizeLinear": {0: (1, 2, 1)},
    "QuantizeLinear": {-1: (1, 2, 1)},
    "QLinearConv": {0: (1, 2, None), 3: (4, 5, 0), -1: (6, 7, None)},
    "QLinearMatMul": {0: (1, 2, -2), 3: (4, 5, -1), -1: (6, 7, None)},
    "QGemm": {0: (1, 2, None), 3: (4, 5, 1), -1: (7, 8, None)},
    **{f"QLinear{name}": {0: (1, 2, None), 3: (4, 5, None), -1: (6, 7, None)} for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": {0: (1, 2, None), -1: (3, 4, None)}
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "MatMulNBits": {1: (2, 3, 1)},
    "GatherBlockQuantized": {0: (2, 3, 1)},
}
"""For each quantised input, or with -1 the output: the inputs that are its scale and zero point, and the usual axis."""


def describe_onnx(file: ModelFile) -> Description:
    """Takes the weights out of the file's model, so that inferring shapes does not copy them."""
    reader = _Reader(file)
    model, graph = file.model, file.model.graph
    reader.declare(graph)
    for stored in reader.stored.values():
        if isinstance(stored, TensorProto) and prod(stored.dims) > _LARGEST_SHOWN:
            stored.CopyFrom(TensorProto(name=stored.name, dims=stored.dims, data_type=stored.data_type))
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        reader.declare(onnx.shape_inference.infer_shapes(model, data_prop=True).graph, inferred=True)
    properties = {
        "producer": f"{_text(model.producer_name)} {_text(model.producer_version)}".strip(),
        "IR version": str(model.ir_version),
        "graph": _text(graph.name),
        "domain": _text(model.domain),
        "model version": str(model.model_version or ""),
        "description": _text(model.doc_string or graph.doc_string),
        "functions": ", ".join(_text(function.name) for function in model.functions),
    }
    return Description(
        "ONNX",
        {name: text for name, text in properties.items() if text},
        {domain or "ai.onnx": version for domain, version in reader.opsets.items()},
        {_text(entry.key): _text(entry.value) for entry in (*model.metadata_props, *graph.metadata_props)},
        [reader.nodes[number] for number in range(len(reader.nodes))],
        reader.tensors,
        reader.main,
        tuple(k for item in graph.input if (k := reader.scopes[0][item.name]) not in reader.stored),
        tuple(reader.scopes[0][item.name] for item in graph.output),
    )


def onnx_weights(file: ModelFile, number: int) -> tuple[DescribedTensor, Chunks]:
    reader = _Reader(file)
    chunks = partial(_chunks, file, reader.stored[number])
    return reader.tensors[number], partial(
        _unpacked, chunks, reader.packed[number]
    ) if number in reader.packed else chunks


class _Reader:
    def __init__(self, file: ModelFile) -> None:
        self.file, model = file, file.model
        self.opsets = {_domain(item.domain): item.version for item in model.opset_import}
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.nodes: dict[int, DescribedNode] = {}
        self.tensors: list[DescribedTensor] = []
        self.stored: dict[int, Stored] = {}
        self.packed: dict[int, int] = {}
        """The bits of each value, in bytes that hold several."""
        self.scopes: list[Names] = []
        self._count = 0
        self._sizes: set[int | str] = set()
        self.main = self._graph(model.graph, ChainMap())

    def declare(self, main: GraphProto, *, inferred: bool = False) -> None:
        """Takes types and shapes from a graph of the file's structure. A size keeps only a name that the file has."""
        for names, graph in zip(self.scopes, _every_graph(main), strict=False):
            for item in (*graph.value_info, *graph.output, *graph.input):
                number = names.maps[0].get(item.name)
                if number is not None and number not in self.stored and item.type.WhichOneof("value"):
                    dtype, shape = _type(item.type)
                    if not inferred:
                        self._sizes.update(shape or ())
                    shape = shape and tuple(n if isinstance(n, int) or n in self._sizes else UNNAMED for n in shape)
                    self.tensors[number] = replace(self.tensors[number], dtype=dtype, shape=shape)

    def _graph(self, graph: GraphProto, outer: Names) -> tuple[int, ...]:
        names = outer.new_child()
        self.scopes.append(names)
        for stored in (*graph.initializer, *graph.sparse_initializer):
            name = stored.name if isinstance(stored, TensorProto) else stored.values.name
            self._store(self._own(names, name), stored)
        for name in (*(item.name for item in graph.input), *(n for node in graph.node for n in node.output if n)):
            self._own(names, name)
        for item in graph.output:
            if item.name not in names:
                self._own(names, item.name)
        for node in graph.node:
            if node.op_type == "Constant" and any(node.output) and (value := _constant(node)) is not None:
                self._store(names[next(filter(None, node.output))], value)
        return tuple(self._node(node, names) for node in graph.node)

    def _own(self, names: Names, name: str) -> int:
        if name not in names.maps[0]:
            names[name] = len(self.tensors)
            self.tensors.append(DescribedTensor(_text(name)))
        return names[name]

    def _store(self, number: int, stored: Stored) -> None:
        values = stored if isinstance(stored, TensorProto) else stored.values
        place = {entry.key: entry.value for entry in values.external_data}.get("location", "")
        storage = f"in {_text(place)}" if values.data_location == TensorProto.EXTERNAL else "in the file"
        storage += "" if values is stored else ", sparse"
        self.stored[number] = stored
        self.tensors[number] = DescribedTensor(
            self.tensors[number].name, _type_name(values.data_type), tuple(stored.dims), storage
        )

    def _node(self, node: NodeProto, names: Names) -> int:
        number, self._count = self._count, self._count + 1
        domain, op_type = _domain(node.domain), _text(node.op_type)
        function = self.functions.get(function_key(node))
        formal = (function.input, function.output) if function else _roles(domain, op_type, self.opsets.get(domain, 1))
        inputs, outputs = (
            tuple(
                Port(_role(roles, k, len(used), side), (names[n] if n in names else self._own(names, n)) if n else None)
                for k, n in enumerate(used)
            )
            for used, roles, side in ((node.input, formal[0], "input"), (node.output, formal[1], "output"))
        )
        bodies = {_text(item.name): self._graph(item.g, names) for item in node.attribute if item.HasField("g")}
        attributes = {_text(item.name): self._value(item) for item in node.attribute if not item.HasField("g")}
        notes = {_text(entry.key): _text(entry.value) for entry in node.metadata_props}
        notes |= {"description": _text(node.doc_string)} if node.doc_string else {}
        notes |= {"function": ", ".join(_text(inner.op_type) for inner in function.node)} if function else {}
        described = DescribedNode(node_name(node), op_type, domain, attributes, inputs, outputs, bodies, notes)
        self.nodes[number] = described
        if domain in ("", "com.microsoft"):
            self._note_scaling(described)
        return number

    def _note_scaling(self, node: DescribedNode) -> None:
        given = dict(enumerate(port.tensor for port in node.inputs)) | {-1: next(iter(node.writes), None)}
        numbers = {name: value for name, value in node.attributes.items() if isinstance(value, int)}
        for place, (scale, zero, axis) in _SCALED.get(node.op_type, {}).items():
            if (tensor := given.get(place)) is None or given.get(scale) is None:
                continue
            scales, zero_points = self._small(given[scale]), self._small(given.get(zero))
            axis = (
                0 if place == 3 and numbers.get("transB") else numbers.get("axis", numbers.get("quantize_axis", axis))
            )
            block_size = numbers.get("block_size", 0)
            if scales is not None and scales.size == 1 and not block_size:
                axis = None
            if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
                self._note_packing(tensor, numbers.get("bits", 4))
                scales = zero_points = None  # packed, with a default of their own
            elif given.get(zero) is None:
                zero_points = np.zeros(1, np.int64)
            scaling = Scaling(scales, zero_points, axis, block_size, given[scale], given.get(zero))
            self.tensors[tensor] = replace(self.tensors[tensor], scaling=scaling)

    def _note_packing(self, number: int, bits: int) -> None:
        tensor = self.tensors[number]
        if bits in (2, 4) and tensor.dtype == "uint8" and tensor.storage and number not in self.packed:
            self.packed[number] = bits
            self.tensors[number] = replace(tensor, storage=f"{tensor.storage}, {8 // bits} values a byte")

    def _small(self, number: int | None) -> Array | None:
        stored = self.stored.get(-1 if number is None else number)
        if stored is None or prod(stored.dims) > MOST_SCALES:
            return None
        try:
            array = self.file.array(stored)
        except (UserError, OSError):
            return None
        return array.astype(np.int64 if "int" in array.dtype.name else np.float32)

    def _value(self, attribute: AttributeProto) -> Any:
        if attribute.type not in AttributeProto.AttributeType.values() or not attribute.type:
            return None
        return self._plain(helper.get_attribute_value(attribute) if not attribute.ref_attr_name else None)

    def _plain(self, value: object) -> Any:
        match value:
            case list():
                return list(map(self._plain, value))
            case bytes():
                return _text(value)
            case float():
                return float(str(np.float32(value)))
            case TensorProto() | SparseTensorProto():
                return self._listed(value)
            case TypeProto():
                return _type(value)[0]
            case GraphProto():
                return f"a graph of {len(value.node)} nodes"
        return value

    def _listed(self, stored: Stored) -> Any:
        if prod(stored.dims) <= _LARGEST_SHOWN:
            try:
                return [self._plain(x) for chunk in _chunks(self.file, stored) for x in chunk.real.tolist()]
            except (UserError, OSError):
                pass
        return f"a tensor of shape {list(stored.dims)}"


def _every_graph(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _every_graph(inner)


def _chunks(file: ModelFile, stored: Stored) -> Iterator[Array]:
    """External data is never in memory as a whole."""
    if isinstance(stored, TensorProto) and stored.data_type == TensorProto.STRING:
        yield np.array([_text(item) for item in stored.string_data], object)
    elif isinstance(stored, SparseTensorProto) or stored.data_location != TensorProto.EXTERNAL:
        yield from in_chunks(file.array(stored))
    else:
        (source, offset, length), count = file.place(stored), prod(stored.dims)
        bits = 8 * length // max(count, 1)
        with source.open("rb") as opened:
            opened.seek(offset)
            for start in range(0, count, CHUNK):
                size = min(CHUNK, count - start)
                data = opened.read(length if count <= CHUNK else -(-size * bits // 8))
                yield file.array(TensorProto(name=stored.name, dims=[size], data_type=stored.data_type, raw_data=data))


def _unpacked(chunks: Chunks, bits: int) -> Iterator[Array]:
    for chunk in chunks():
        yield (chunk[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).reshape(-1)


def _constant(node: NodeProto) -> Stored | None:
    for item in node.attribute:
        match item.type:
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                stored: Stored = item.t if item.type == AttributeProto.TENSOR else item.sparse_tensor
                return stored
            case AttributeProto.INT | AttributeProto.INTS:
                return onnx.numpy_helper.from_array(np.array(helper.get_attribute_value(item), np.int64))
            case AttributeProto.FLOAT | AttributeProto.FLOATS:
                return onnx.numpy_helper.from_array(np.array(helper.get_attribute_value(item), np.float32))
    return None


@cache
def _roles(domain: str, op_type: str, opset: int) -> tuple[Sequence[str], Sequence[str]]:
    if not (0 < opset < 2**31 and defs.has(op_type, opset, domain)):
        return _MICROSOFT_ROLES.get(op_type, "").split() if domain == "com.microsoft" else (), ()
    schema = defs.get_schema(op_type, opset, domain)
    variadic = defs.OpSchema.FormalParameterOption.Variadic

    def names(parameters: Iterable[Any]) -> list[str]:
        return [item.name + " " * (item.option == variadic) for item in parameters]

    return names(schema.inputs), names(schema.outputs)


def _role(roles: Sequence[str], place: int, count: int, side: str) -> str:
    """A last role that ends in a space takes any number of tensors."""
    if roles and roles[-1].endswith(" ") and place >= len(roles) - 1:
        return f"{roles[-1]}{place - len(roles) + 1}"
    return _text(roles[place]) if place < len(roles) else f"{side} {place}" if count > 1 else side


def _type(declared: TypeProto) -> tuple[str | None, tuple[int | str, ...] | None]:
    match declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind:
            tensor = getattr(declared, kind)
            sizes = (d.dim_value if d.HasField("dim_value") else _text(d.dim_param) for d in tensor.shape.dim)
            shape = tuple(UNNAMED if size in ("", -1) else size for size in sizes)
            return _type_name(tensor.elem_type) if tensor.elem_type else None, shape if tensor.HasField(
                "shape"
            ) else None
        case "sequence_type":
            return f"sequence of {_type(declared.sequence_type.elem_type)[0]}", None
        case "optional_type":
            dtype, held = _type(declared.optional_type.elem_type)
            return f"optional {dtype}", held
        case "map_type":
            return (
                f"map from {_type_name(declared.map_type.key_type)} to {_type(declared.map_type.value_type)[0]}",
                None,
            )
    return None, None


def _type_name(number: int) -> str:
    return _FLOATS.get(name := type_name(number), name)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text
