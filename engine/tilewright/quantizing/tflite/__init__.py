"""A float TFLite model as an ONNX model with the same inputs and outputs, which the quantiser can then take."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx import ModelProto

from tilewright.errors import UnsupportedModel, UserError
from tilewright.importers.load import load_graph
from tilewright.importers.shapes import Shapes
from tilewright.importers.tflite.reader import main_subgraph
from tilewright.importers.tflite.schema import Operator
from tilewright.quantizing.tflite.operators import OPERATORS
from tilewright.quantizing.tflite.writer import Source, Writer

_NO_STATE = (
    "ONNX keeps no state between calls, so each call of the quantised model starts as this one does after a reset"
)


def onnx_of_tflite(
    path: Path, shapes: Shapes, inputs: Sequence[str] = (), outputs: Sequence[str] = (), signature: str | None = None
) -> tuple[ModelProto, dict[str, int], list[str]]:
    """At fixed sizes. Also the file's operator that each node comes from, and what the user must be told.

    The importer reads the file first: it checks it, and works out every shape and constant.
    """
    read = partial(load_graph, path, inputs=inputs, signature=signature)
    whole, main = read(shapes, outputs=outputs), main_subgraph(path, signature)
    if whole.given:
        raise UserError(f"{path}: a TFLite model is quantised at fixed sizes; give --shape one size for each dimension")
    indices = {tensor.name: index for index, tensor in enumerate(main.tensors)}
    ends = tuple(indices[name] for name in outputs) or main.outputs
    main = replace(main, inputs=tuple(indices[name] for name in whole.inputs), outputs=ends)
    operators = _needed(Writer(main, {}))
    tensors = [main.tensors[k] for operator in operators for k in operator.outputs if not main.tensors[k].is_complex]
    names = [tensor.name for tensor in tensors if tensor.type_name != "resource"]
    graph = read(shapes, outputs=names) if names else whole
    writer = Writer(
        main, {**whole.values, **{x: graph.values[own] for x, own in zip(names, graph.outputs, strict=False)}}
    )
    operators = _needed(writer)
    for index in (*main.inputs, *(k for operator in operators for k in operator.outputs)):
        if (tensor := main.tensors[index]).scales.size and tensor.encoding.is_quantized:
            raise UserError(
                f"{path}: it is already quantised (tensor '{tensor.name}' is {tensor.type_name}); "
                "run it as it is, or quantise the float model that it was made from"
            )
    if unknown := {operator.name for operator in operators} - OPERATORS.keys():
        raise _refusal(path, ", ".join(sorted(unknown)))
    for operator in operators:
        try:
            OPERATORS[operator.name](Source(writer, operator))
        except UnsupportedModel as error:
            raise _refusal(path, f"{operator.name} '{writer.label}', since {error}") from None
    return writer.model(whole.name), writer.numbers, [_NO_STATE] * bool(whole.states)


def _needed(writer: Writer) -> list[Operator]:
    """Those between the inputs and the outputs, but for any whose results it has as constants."""
    main, found = writer.main, []
    wanted = {*main.outputs}
    for operator in reversed(main.operators):
        if any(k in wanted and k not in main.inputs and writer.data(k) is None for k in operator.outputs):
            wanted.update(operator.inputs)
            found.append(operator)
    return found[::-1]


def _refusal(path: Path, what: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{path}: the quantiser writes ONNX, and has no form in it for {what}; cut the model there with --cut-output, "
        "quantise its ONNX export, or use tf.lite.TFLiteConverter's own quantiser"
    )
