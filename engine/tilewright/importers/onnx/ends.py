"""What a model's integer inputs and outputs stand for. ONNX states that only in the nodes that read and write them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from tilewright.graph import Graph, Quantization
from tilewright.graph.model import ChannelQuantization, Value
from tilewright.tensor import Array

_SAME_STEPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "MaxPool")
_BINARY = ("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul")
_UNARY = ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearAveragePool", "QLinearGlobalAveragePool")
_RESULT_SCALES = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7} | dict.fromkeys(_BINARY, 6)
_RESULT_SCALES |= dict.fromkeys(_UNARY, 3)
"""The position of the scale of a node's result. Its zero point comes next."""
_OPERANDS = {"DequantizeLinear": (0,), "QGemm": (0, 3)} | dict.fromkeys(_BINARY, (0, 3)) | dict.fromkeys(_UNARY, (0,))
"""The inputs that their scales and zero points follow."""
_MOST_MOVES = 8

Constants = Callable[[str], Array | None]
Parameters = Sequence[str]


def with_ends_described(graph: Graph, nodes: Sequence[NodeProto], constants: Constants) -> Graph:
    """Each that has scales and zero points on which all those nodes agree."""
    values = dict(graph.values)
    for name in (*graph.inputs, *graph.outputs):
        if values[name].dtype.is_integer and values[name].dtype.bytes <= 2:
            uses = _read_with(name, nodes, _MOST_MOVES) if name in graph.inputs else _made_with(name, nodes)
            if len(found := {_quantization(parameters, constants) for parameters in uses}) == 1:
                values[name] = replace(values[name], quantization=found.pop())
            if len(each := {_by_channel(values[name], node, constants) for node in _beside(name, graph, nodes)}) == 1:
                values[name] = replace(values[name], channel_quantization=each.pop())
    return replace(graph, values=values)


def _beside(name: str, graph: Graph, nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """An axis means something only to the nodes that take the value as it is."""
    if name in graph.inputs:
        return (node for node in nodes if node.op_type == "DequantizeLinear" and node.input[:1] == [name])
    return (node for node in nodes if node.op_type == "QuantizeLinear" and node.output[:1] == [name])


def _by_channel(value: Value, node: NodeProto, constants: Constants) -> ChannelQuantization | None:
    stated, (scale, zero) = {attribute.name: attribute.i for attribute in node.attribute}, [*node.input, "", ""][1:3]
    scales, zeros = constants(scale), constants(zero) if zero else np.zeros(1, int)
    if scales is None or zeros is None or scales.ndim != 1 or scales.size < 2 or stated.get("block_size"):
        return None
    numbers, origins = scales.astype(np.float32).tolist(), np.resize(zeros, scales.size).astype(int).tolist()
    each = ChannelQuantization(stated.get("axis", 1) % len(value.shape), tuple(numbers), tuple(origins))
    return each if np.isfinite(numbers).all() else None


def _read_with(name: str, nodes: Sequence[NodeProto], moves: int) -> Iterator[Parameters]:
    for node in (node for node in nodes if name in node.input):
        if node.op_type in _SAME_STEPS and node.input[0] == name and node.output and moves:
            yield from _read_with(node.output[0], nodes, moves - 1)
        yield from (
            node.input[k + 1 : k + 3] for k in _OPERANDS.get(node.op_type, ()) if node.input[k : k + 1] == [name]
        )


def _made_with(name: str, nodes: Sequence[NodeProto]) -> Iterable[Parameters]:
    makers = {node.output[0]: node for node in nodes if node.output and node.input}
    for _ in range(_MOST_MOVES):
        if (node := makers.get(name)) and node.op_type in _RESULT_SCALES:
            return [node.input[_RESULT_SCALES[node.op_type] :][:2]]
        name = node.input[0] if node and node.op_type in _SAME_STEPS else name
    return []


def _quantization(parameters: Parameters, constants: Constants) -> Quantization | None:
    numbers = [data.item() if (data := constants(x)) is not None and data.size == 1 else None for x in parameters if x]
    if not numbers or None in numbers or not 0 < float(numbers[0] or 0) < np.inf:
        return None
    return Quantization(float(numbers[0] or 0), int(sum(x or 0 for x in numbers[1:])))
