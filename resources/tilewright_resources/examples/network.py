"""Writes an ONNX model one layer at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper


class Network:
    """Nodes are named `scope/Op_n`, as PyTorch names them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.scope = "stem"
        self._random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, shape: Sequence[int], element: int = onnx.TensorProto.FLOAT) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, data: ArrayLike, dtype: type = np.float32) -> str:
        name = f"{self.scope}/constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    def weights(self, shape: Sequence[int], spread: float, mean: float = 0.0) -> str:
        return self.constant(self._random.normal(mean, spread, shape))

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def conv(self, x: str, channels: tuple[int, int], size: int, stride: int = 1, groups: int = 1) -> str:
        shape = (channels[1], channels[0] // groups, size, size)
        kernel, bias = self.weights(shape, math.sqrt(2 / math.prod(shape[1:]))), self.weights(shape[:1], 0.1)
        return self.node("Conv", x, kernel, bias, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        product = self.node("MatMul", x, self.weights((inputs, outputs), math.sqrt(1 / inputs)))
        return self.node("Add", product, self.weights((outputs,), 0.1))

    def classifier(self, x: str, channels: int, classes: int) -> onnx.ModelProto:
        self.scope = "head"
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        self.dense(pooled, channels, classes)
        return self.finish("logits", (1, classes))

    def finish(self, output: str, shape: Sequence[int]) -> onnx.ModelProto:
        """The model whose output is the last node's."""
        self._nodes[-1].output[0] = output
        outputs = [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, shape)]
        graph = helper.make_graph(self._nodes, self.name, self._inputs, outputs, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
