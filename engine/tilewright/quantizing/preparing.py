"""From an ONNX file as people have it to a float32 network of a recent opset, and back to a file."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, inliner, numpy_helper, version_converter

from tilewright.errors import UserError
from tilewright.importers.onnx.file import ModelFile, tensors_within
from tilewright.importers.onnx.structure import every_node, needed_nodes, node_name, reads, subgraphs
from tilewright.importers.shapes import DeclaredInput
from tilewright.quantizing.network import Names, Network, copied
from tilewright.quantizing.runtime import folded

MICROSOFT = "com.microsoft"
"""Its QuantizeLinear and DequantizeLinear take 16 bits at any opset."""

_PER_CHANNEL_OPSET, _WIDE_OPSET = 13, 21
_MOST_BYTES = 2000 << 20
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_INTEGER_OPERATORS = ("QuantizeLinear", "QLinear", "Integer", "DynamicQuantize", "MatMulNBits", "QGemm", "QAttention")


def self_contained(file: ModelFile) -> ModelProto:
    """A copy with its external data inside, and a name of its own for each node."""
    if states := file.terms.states:
        raise UserError(
            f"a call changes its buffer '{next(iter(states))}', which a quantised model would hold fixed; "
            "make the buffer an input and an output of the module"
        )
    model: ModelProto = copied(file.model)
    external = [tensor for tensor in tensors_within(model) if tensor.data_location == TensorProto.EXTERNAL]
    if sum(file.place(tensor)[2] for tensor in external) > _MOST_BYTES:
        raise UserError("it has more than 2 GB of weights, which is too many to quantise; quantise it in parts")
    for tensor in external:
        tensor.CopyFrom(numpy_helper.from_array(file.array(tensor), tensor.name))
    for sparse in model.graph.sparse_initializer:
        model.graph.initializer.append(numpy_helper.from_array(file.array(sparse), sparse.values.name))
    del model.graph.sparse_initializer[:]
    _name_apart(model)
    for node in every_node(model.graph):
        if node.op_type != "DequantizeLinear" and any(part in node.op_type for part in _INTEGER_OPERATORS):
            raise UserError(
                f"it is already quantised (node '{node.name}' is a {node.op_type}); "
                "run it as it is, or quantise the float model that it was made from"
            )
    return model


def cut(model: ModelProto, inputs: Sequence[DeclaredInput], outputs: Sequence[str]) -> None:
    """Leaves what lies between these tensors. No outputs are the model's own."""
    graph, starts = model.graph, {item.name: item for item in inputs}
    inferred = onnx.shape_inference.infer_shapes(model).graph
    known = {item.name: copied(item) for item in (*inferred.value_info, *graph.output, *graph.input)}
    ends = list(outputs or [item.name for item in graph.output])
    nodes = list(map(copied, needed_nodes(graph.node, ends, starts)))
    used = {*ends, *(name for node in nodes for name in reads(node))}
    for node in nodes:
        node.output[:] = [f"{name} (cut)" if name in starts else name for name in node.output]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    for name in (name for name in starts if name in used):
        number = helper.np_dtype_to_tensor_dtype(starts[name].dtype.numpy)
        graph.input.append(known.get(name) or helper.make_tensor_value_info(name, number, starts[name].dimensions))
    graph.output.extend(known.get(name) or helper.make_empty_tensor_value_info(name) for name in ends)


def prepared(original: ModelProto) -> Network:
    model = inliner.inline_local_functions(original) if original.functions else copied(original)
    stored = {tensor.name for tensor in model.graph.initializer}
    for graph in _graphs(model.graph):
        _widen(graph)
    if _opset(model) < _PER_CHANNEL_OPSET:
        model = _converted(model, _PER_CHANNEL_OPSET)
    inputs = [copied(item) for item in model.graph.input if item.name not in stored]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = min(max(model.ir_version, 7), max(helper.find_min_ir_version_for(model.opset_import, True), 10))
    network = Network.of(_name_apart(folded(model)))
    header = ModelProto(metadata_props=model.metadata_props, doc_string=model.doc_string)
    header.ir_version, header.producer_name = model.ir_version, "tilewright"
    header.opset_import.extend(x for x in model.opset_import if x.domain != MICROSOFT)
    header.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return replace(network, header=header)


def half_ports(model: ModelProto) -> dict[str, int]:
    """The type of each input and output that `prepared` widens."""
    ports = {item.name: item.type.tensor_type.elem_type for item in (*model.graph.input, *model.graph.output)}
    return {name: number for name, number in ports.items() if number in _HALVES}


def has_wide_opset(network: Network) -> bool:
    return _opset(network.header) >= _WIDE_OPSET


def finished(network: Network, halves: Mapping[str, int]) -> ModelProto:
    """A standard file, whose float inputs and outputs have the types that they came with."""
    model = _stored_once(_with_halves(network, halves)).proto()
    wide = {x.name for x in model.graph.node if x.domain == MICROSOFT and x.op_type.lower().endswith("quantizelinear")}
    if wide and _opset(model) < _WIDE_OPSET:
        with suppress(UserError):
            model = _converted(model, _WIDE_OPSET)
    if wide and _opset(model) >= _WIDE_OPSET:
        model.ir_version = max(model.ir_version, 10)
        for node in (node for node in model.graph.node if node.name in wide):
            node.domain = ""
    domains = {"", "ai.onnx", *(node.domain for node in every_node(model.graph))}
    opsets = [copied(x) for x in model.opset_import if x.domain in domains]
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.extend(opsets)
    return model


def retyped(port: ValueInfoProto, number: int) -> ValueInfoProto:
    copy: ValueInfoProto = copied(port)
    copy.type.tensor_type.elem_type = number
    return copy


def _stored_once(network: Network) -> Network:
    """Equal matrices become one. Vectors stay apart, since other samples may part them."""
    first: dict[object, str] = {}
    twins = {
        name: first.setdefault((x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()), name)
        for name, x in network.constants.items()
        if x.squeeze().ndim > 1 and x.dtype.kind in "fi" and x.size
        if network.readers[name] and name not in network.outputs
    }
    return network.renamed(twins)


def _with_halves(network: Network, halves: Mapping[str, int]) -> Network:
    names, inputs, outputs = Names(network), dict(network.inputs), dict(network.outputs)
    ports = inputs | outputs
    inner = {x: names(f"{x}_float") for x in halves if x in ports and ports[x].type.tensor_type.elem_type == 1}
    casts = []
    for name, own in inner.items():
        if name in inputs:
            inputs[name] = retyped(inputs[name], halves[name])
            casts.append(names.node("Cast", [name], own, to=TensorProto.FLOAT))
        else:
            casts.append(names.node("Cast", [own], name, to=halves[name]))
        if name in outputs:
            outputs[name] = retyped(outputs[name], halves[name])
    constants = {inner.get(name, name): array for name, array in network.constants.items()}
    return Network(network.header, [*network.renamed(inner).nodes, *casts], constants, inputs, outputs)


def _name_apart(model: ModelProto) -> ModelProto:
    taken: set[str] = set()
    for number, node in enumerate(every_node(model.graph)):
        node.name = f"{node_name(node)}#{number}" if node_name(node) in taken else node_name(node)
        taken.add(node.name)
    return model


def _opset(model: ModelProto) -> int:
    return max((int(x.version) for x in model.opset_import if x.domain in ("", "ai.onnx")), default=_WIDE_OPSET)


def _converted(model: ModelProto, opset: int) -> ModelProto:
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UserError(
            f"quantised files need opset {opset}, and this one cannot be converted from {_opset(model)}: {error}; "
            "export it again with a newer opset"
        ) from error


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    yield from (inner for node in every_node(graph) for inner in subgraphs(node))


def _widen(graph: GraphProto) -> None:
    """Float16 is only storage, and scales in it would be too coarse."""
    del graph.value_info[:]
    attributes = [item for node in graph.node for item in node.attribute]
    for tensor in (*graph.initializer, *(item.t for item in attributes if item.HasField("t"))):
        if tensor.data_type in _HALVES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for item in attributes:
        if item.name in ("to", "dtype", "output_dtype") and item.i in _HALVES:
            item.i = TensorProto.FLOAT
    for port in (*graph.input, *graph.output):
        if port.type.tensor_type.elem_type in _HALVES:
            port.type.tensor_type.elem_type = TensorProto.FLOAT
