"""The ONNX graph that is being written, and what an operator's translation sees of it.

ONNX's layers want channels first, and TFLite has them last. A tensor stays as its operator left it until one needs it
the other way, so a chain of layers is turned only at its ends.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tilewright.errors import UnsupportedModel
from tilewright.graph import Value
from tilewright.importers.tflite.schema import ABSENT, Operator, Subgraph
from tilewright.tensor import Array, Shape

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)
"""The orders that bring an image's channels there."""
_OPSET, _IR_VERSION = 21, 10
_ACTIVATIONS = {1: (0, None), 2: (-1, 1), 3: (0, 6)}
_TANH = 4


class Writer:
    def __init__(self, main: Subgraph, values: Mapping[str, Value]) -> None:
        self.main, self._values = main, values
        self.label, self.number = "", 0
        """What the nodes that are added are named after, and the file's operator that they come from."""
        self.numbers: dict[str, int] = {}
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._taken = {tensor.name for tensor in main.tensors}
        self.held: dict[tuple[int, bool], str] = {(index, False): main.tensors[index].name for index in main.inputs}
        """The name of each tensor as the file has it, and with its channels first."""

    def shape(self, index: int) -> Shape:
        value = self._values.get(self.main.tensors[index].name)
        if value and value.varies:
            raise UnsupportedModel("one of its sizes depends on the data")
        return value.shape if value else self.main.tensors[index].shape

    def data(self, index: int) -> Array | None:
        """Of a constant. Weights of 8 or 16 bits are float32."""
        tensor = self.main.tensors[index]
        value = self._values.get(tensor.name)
        is_stored = tensor.buffer.size > 0 and index not in self.main.inputs and not tensor.is_variable
        data = tensor.contents() if is_stored else value.data if value else None
        if data is not None and tensor.encoding.is_quantized:
            encoding = tensor.encoding
            shape = [-1 if d == encoding.axis else 1 for d in range(data.ndim)]
            # Early converters stored signed weights as uint8, with no zero point.
            steps = data.view(np.int8) if data.dtype == np.uint8 and not encoding.zero_point else data
            return np.asarray((steps.astype(np.float32) - encoding.zero_point) * encoding.scales.reshape(shape))
        return data.astype(np.float32) if data is not None and data.dtype == np.float16 else data

    def read(self, index: int, first: bool = False) -> str:
        if (data := self.data(index)) is not None:
            return self.constant(data.reshape((1, 1, 1, 1, *data.shape)[-4:]).transpose(FIRST) if first else data)
        if (index, first) not in self.held:
            if (index, not first) not in self.held:
                raise UnsupportedModel("it reads a state, which ONNX does not keep between calls")
            source, shape = self.held[index, not first], self.shape(index)
            if len(shape) < 4 or shape[3] == 1 or shape[1] * shape[2] == 1:
                full = (1, 1, 1, 1, *shape)[-4:]
                is_plain = full[3] == 1 or full[1] * full[2] == 1
                source = self.reshaped(source, [full[d] for d in FIRST] if first and is_plain else full)
                self.held[index, first] = source if is_plain else self.node("Transpose", source, perm=FIRST)
            else:
                self.held[index, first] = self.node("Transpose", source, perm=FIRST if first else LAST)
        return self.held[index, first]

    def constant(self, data: Any, dtype: type | None = None) -> str:
        name = self._free(f"{self.label}/constant")
        self._constants.append(numpy_helper.from_array(np.asarray(data, dtype, order="C"), name))
        return name

    def integers(self, numbers: Sequence[int]) -> str:
        return self.constant(numbers, np.int64)

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self._free(f"{self.label}/{op_type}")
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        self.numbers[name] = self.number
        return name

    def reshaped(self, name: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", name, self.integers(shape), **({"allowzero": 1} if 0 in shape else {}))

    def model(self, name: str) -> ModelProto:
        """The outputs take the file's names."""
        for index in dict.fromkeys(self.main.outputs):
            self.label = wanted = self.main.tensors[index].name
            own = self.read(index)
            if own != wanted and not any(own in node.output for node in self._nodes if own not in self._file_names()):
                own = self.node("Identity", own)
            for names in (names for node in self._nodes for names in (node.input, node.output)):
                names[:] = [wanted if x == own else x for x in names]
            self.held = {key: wanted if x == own else x for key, x in self.held.items()}
        inputs, outputs = (list(map(self._declared, ends)) for ends in (self.main.inputs, self.main.outputs))
        graph = helper.make_graph(self._nodes, name, inputs, outputs, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)

    def _file_names(self) -> set[str]:
        return {self.main.tensors[index].name for index in (*self.main.inputs, *self.main.outputs)}

    def element_type(self, index: int) -> int:
        return helper.np_dtype_to_tensor_dtype(self.main.tensors[index].encoding.dtype.numpy)

    def _declared(self, index: int) -> ValueInfoProto:
        return helper.make_tensor_value_info(self.main.tensors[index].name, self.element_type(index), self.shape(index))

    def _free(self, wanted: str) -> str:
        name = next(
            x for n in range(len(self._taken) + 1) if (x := f"{wanted}_{n}" if n else wanted) not in self._taken
        )
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class Source:
    """One of the file's operators. Its inputs go by their positions."""

    writer: Writer
    operator: Operator

    def __post_init__(self) -> None:
        self.writer.label = self.writer.main.tensors[self.operator.outputs[0]].name
        self.writer.number = self.operator.number

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] != ABSENT

    def read(self, position: int, first: bool = False) -> str:
        return self.writer.read(self.operator.inputs[position], first)

    def shape(self, position: int) -> Shape:
        return self.writer.shape(self.operator.inputs[position])

    def data(self, position: int) -> Array:
        if (data := self.writer.data(self.operator.inputs[position])) is None:
            raise UnsupportedModel(f"its input {position} is not a constant")
        return data

    def option(self, name: str) -> Any:
        return self.operator.options.get(name, 0)

    @property
    def result_shape(self) -> Shape:
        return self.writer.shape(self.operator.outputs[0])

    @property
    def is_first(self) -> bool:
        """Whether an operator that can work either way should have channels first."""
        inputs, held = self.operator.inputs, self.writer.held
        return len(self.result_shape) == 4 and any((x, True) in held and len(self.writer.shape(x)) == 4 for x in inputs)

    def axis(self, axis: int, first: bool, rank: int = 4) -> int:
        return LAST[axis % 4] if first else int(axis) % rank

    def activated(self, name: str) -> str:
        kind, writer = self.option("fused_activation_function"), self.writer
        if kind in (0, _TANH):
            return writer.node("Tanh", name) if kind else name
        return self.clipped(name, *_ACTIVATIONS[kind])

    def clipped(self, name: str, low: float, high: float | None) -> str:
        if high is None:
            return self.writer.node("Relu", name)
        return self.writer.node("Clip", name, *(self.writer.constant(end, np.float32) for end in (low, high)))

    def give(self, name: str, first: bool = False, output: int = 0) -> None:
        self.writer.held[self.operator.outputs[output], first] = name

    def give_shaped(self, name: str, shape: Sequence[int]) -> None:
        """From the shape that the result has so far."""
        self.give(name if tuple(shape) == self.result_shape else self.writer.reshaped(name, self.result_shape))
