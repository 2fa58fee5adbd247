"""Quantising only the weights of a model's matrix products, by block, as language models are. It needs no samples."""

import hashlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tilewright.errors import UserError
from tilewright.graph.operators.packed import as_bytes
from tilewright.importers.onnx.structure import every_node, needed_nodes, reads, subgraphs
from tilewright.quantizing.preparing import MICROSOFT
from tilewright.tensor import Array

_LEAST_COLUMNS = 16
"""A narrower product, such as a classifier's last or a router's, saves little and decides much."""
_Scope = ChainMap[str, Callable[[], Array] | None]
"""How to read each stored matrix that a graph can see."""


@dataclass(frozen=True)
class BlockedLayer:
    name: str
    op_type: str
    error: float
    """The root mean square of the change in its weights, over that of the weights."""


@dataclass(frozen=True)
class _Stored:
    codes: str
    scales: str
    error: float


def in_blocks(columns: Array, bits: int, block: int) -> tuple[Array, Array, float]:
    """Packed codes and scales, by column and block, and their error. A block's extreme gets the lowest code."""
    padded = np.pad(columns.astype(np.float32), [(0, 0), (0, -columns.shape[1] % block)])
    blocks, zero = padded.reshape(len(columns), -1, block), 1 << bits - 1
    scales = (np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / -zero).astype(columns.dtype)
    steps = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)), -zero, zero - 1)
    error = np.linalg.norm(steps * scales - blocks) / (np.linalg.norm(blocks) or 1)
    return as_bytes((steps + zero).astype(np.uint8), bits), scales[..., 0], float(error)


def quantize_blocks(model: ModelProto, bits: int, block: int, kept: Collection[str] = ()) -> list[BlockedLayer]:
    """Changes a self-contained model in place, but for the nodes that are `kept` in float."""
    for name in sorted(set(kept) - {node.name for node in every_node(model.graph)}):
        raise UserError(f"it has no node '{name}' to keep in float; `tilewright inspect` lists its nodes")
    writer = _Writer(model, bits, block)
    for change in (writer.product, writer.lookup):  # A table is quantised only if a product has made it so.
        for graph, scope in _scopes(model.graph, ChainMap()):
            nodes = [new for x in graph.node for new in (x.name not in kept and change(x, scope)) or [x]]
            _set_nodes(graph, nodes)
    if not writer.layers:
        raise UserError(
            f"it has no MatMul or Gemm with stored float weights of at least {block} by {_LEAST_COLUMNS}; "
            "quantise it with samples instead"
        )
    model.graph.initializer.extend(writer.tensors)
    for graph, _ in reversed(list(_scopes(model.graph, ChainMap()))):
        _drop_unread(graph)
    if all(opset.domain != MICROSOFT for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    model.ir_version = max(model.ir_version, 4)  # Before it, every stored tensor had to be an input too.
    return writer.layers


class _Writer:
    def __init__(self, model: ModelProto, bits: int, block: int) -> None:
        self.bits, self.block = bits, block
        self.tensors: list[TensorProto] = []
        self.layers: list[BlockedLayer] = []
        self._stored: dict[object, _Stored] = {}
        self._taken = {name for node in every_node(model.graph) for name in (*node.input, *node.output, node.name)}

    def product(self, node: NodeProto, scope: _Scope) -> list[NodeProto]:
        given = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        if not (_is(node, "MatMul", "Gemm") and is_plain and (matrix := scope.get(node.input[1]))):
            return []
        columns = matrix() if given.get("transB") else matrix().T
        (count, depth), bias = columns.shape, [name for name in node.input[2:] if name]
        if depth < self.block or count < _LEAST_COLUMNS or not np.isfinite(columns).all():
            return []
        if (key := _key(columns)) not in self._stored:
            codes, scales, error = in_blocks(columns, self.bits, self.block)
            names = self._tensor(codes, f"{node.input[1]}_codes"), self._tensor(scales, f"{node.input[1]}_scales")
            self._stored[key] = _Stored(*names, error)
        stored, sums = self._used(node, key), self._name(f"{node.output[0]}_sums") if bias else node.output[0]
        inputs, sizes = [node.input[0], stored.codes, stored.scales], {"K": depth, "N": count, "accuracy_level": 4}
        nodes = [self._node("MatMulNBits", inputs, sums, node.name, sizes)]
        return nodes + [helper.make_node("Add", [sums, x], node.output, self._name(f"{node.name}_bias")) for x in bias]

    def lookup(self, node: NodeProto, scope: _Scope) -> list[NodeProto]:
        by_rows = all(item.i in (0, -2) for item in node.attribute)
        if not (_is(node, "Gather") and by_rows and (matrix := scope.get(node.input[0]))):
            return []
        if (table := matrix()).shape[1] % self.block or (key := _key(table)) not in self._stored:
            return []
        stored, rows = self._used(node, key), self._name(f"{node.output[0]}_table")
        shape = self._tensor(np.array([len(table), -1], np.int64), f"{rows}_shape")
        return [
            helper.make_node("Reshape", [stored.codes, shape], [rows], self._name(f"{node.name}_table")),
            self._node("GatherBlockQuantized", [rows, node.input[1], stored.scales], node.output[0], node.name, {}),
        ]

    def _used(self, node: NodeProto, key: object) -> _Stored:
        self.layers.append(BlockedLayer(node.name, node.op_type, self._stored[key].error))
        return self._stored[key]

    def _node(self, op_type: str, inputs: list[str], output: str, name: str, more: dict[str, int]) -> NodeProto:
        node = helper.make_node(op_type, inputs, [output], name, domain=MICROSOFT)
        attributes = {"bits": self.bits, "block_size": self.block, **more}
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return node

    def _tensor(self, array: Array, name: str) -> str:
        self.tensors.append(numpy_helper.from_array(array, name := self._name(name)))
        return name

    def _name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted


def _is(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in ("", "ai.onnx")


def _key(columns: Array) -> object:
    """An exporter may store a tied table twice, and once transposed."""
    return columns.shape, hashlib.sha256(np.ascontiguousarray(columns).data).digest()


def _scopes(graph: GraphProto, outer: _Scope) -> Iterator[tuple[GraphProto, _Scope]]:
    """Each graph before those inside it, whose nodes the caller may have replaced meanwhile."""

    def reader(tensor: TensorProto) -> Callable[[], Array] | None:
        is_matrix = len(tensor.dims) == 2 and tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        return (lambda: numpy_helper.to_array(tensor)) if is_matrix else None

    def transposed(read: Callable[[], Array], order: list[int]) -> Callable[[], Array]:
        return lambda: read().transpose(order)

    scope = outer.new_child(dict.fromkeys(item.name for item in graph.input))
    scope.update({tensor.name: reader(tensor) for tensor in graph.initializer})
    for node in graph.node:
        if _is(node, "Constant") and node.attribute[0].HasField("t"):
            scope[node.output[0]] = reader(node.attribute[0].t)
        elif _is(node, "Identity", "Transpose") and (read := scope.get(node.input[0])):
            usual = [1, 0] if node.op_type == "Transpose" else [0, 1]
            scope[node.output[0]] = transposed(read, next((list(x.ints) for x in node.attribute), usual))
    yield graph, scope
    for inner in [inner for node in graph.node for inner in subgraphs(node)]:
        yield from _scopes(inner, scope)


def _set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    copy = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copy.node)


def _drop_unread(graph: GraphProto) -> None:
    ends, stored = [item.name for item in graph.output], {tensor.name for tensor in graph.initializer}
    _set_nodes(graph, list(needed_nodes(graph.node, ends, stored)))
    unread = stored - {*ends, *(name for node in graph.node for name in reads(node))}
    for items in (graph.initializer, graph.input):
        for place in reversed([n for n, item in enumerate(items) if item.name in unread]):
            del items[place]
