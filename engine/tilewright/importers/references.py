"""What ONNX Runtime and LiteRT compute for a model file. Both are optional, and serve only as references."""

import importlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from tilewright.errors import UserError
from tilewright.extras import how_to_install
from tilewright.graph import Value
from tilewright.importers import tflite
from tilewright.importers.load import Format, model_format
from tilewright.importers.onnx.file import onnx_path, open_model
from tilewright.importers.onnx.reader import with_members
from tilewright.importers.onnx.structure import needed_nodes
from tilewright.importers.onnx.translation import member_name
from tilewright.tensor import Array, DType


@dataclass(frozen=True, eq=False)
class Reference:
    name: str
    tensors: Mapping[str, Array]


def reference_for(
    path: Path, inputs: Mapping[str, Array], wanted: Mapping[str, Value], signature: str | None = None
) -> Reference:
    """Those of the wanted tensors that the file names. Each runtime's inexact optimisations are off."""
    run, name, package, extra = (
        (partial(_litert, signature), "LiteRT", "ai-edge-litert", "litert")
        if model_format(path) is Format.TFLITE
        else (_onnxruntime, "ONNX Runtime", "onnxruntime", "onnxruntime")
    )
    with _explained(path, name, extra):
        tensors = run(path, inputs, wanted)
    return Reference(f"{name} {importlib.metadata.version(package)}", tensors)


class OnnxSession:
    """The whole of a file in ONNX Runtime, for many calls. It gives the file's outputs, and any others asked for."""

    def __init__(self, path: Path, outputs: Sequence[str]) -> None:
        self._path, model = path, open_model(path).model
        own = {item.name for item in model.graph.output}
        model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs if name not in own)
        self._outputs = [item.name for item in model.graph.output]
        with _explained(path, "ONNX Runtime", "onnxruntime"):
            self._session = _exact_session(path, model)
        self.name = f"ONNX Runtime {importlib.metadata.version('onnxruntime')}"

    def run(self, inputs: Mapping[str, Array]) -> Reference:
        with _explained(self._path, "ONNX Runtime", "onnxruntime"):
            tensors = self._session.run(self._outputs, dict(inputs))
        return Reference(self.name, dict(zip(self._outputs, tensors, strict=True)))


@contextmanager
def _explained(path: Path, name: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f"checking this model needs {name}; {how_to_install(extra)}") from error
    except UserError:
        raise
    except Exception as error:  # the runtimes' errors share no other base class
        raise UserError(
            f"{path}: {name} cannot run this model, so there is nothing to compare with: {error}"
        ) from error


def _exact_session(path: Path, model: ModelProto) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    folder = onnx_path(path).parent
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _onnxruntime(path: Path, inputs: Mapping[str, Array], wanted: Mapping[str, Value]) -> dict[str, Array]:
    session = _exact_session(path, model := cut_onnx(path, inputs, wanted))
    names = [item.name for item in model.graph.output]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def cut_onnx(path: Path, inputs: Mapping[str, Array], wanted: Mapping[str, Value]) -> ModelProto:
    return _exposed(_of_tensors(with_members(open_model(path), inputs).model, wanted), inputs, wanted)


def _of_tensors(model: ModelProto, wanted: Mapping[str, Value]) -> ModelProto:
    """The model with tensors where the library has them: for the members of sequences, and in place of maps."""
    graph = model.graph
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    named = {name for node in graph.node for name in node.output}
    taken = named | {item.name for item in (*graph.input, *graph.initializer)}
    for name in named:
        members = takewhile(lambda own: own in wanted and own not in taken, (member_name(name, k) for k in count()))
        for position, member in enumerate(members):
            graph.initializer.append(numpy_helper.from_array(np.array(position), f"{member} (position)"))
            graph.node.append(helper.make_node("SequenceAt", [name, f"{member} (position)"], [member]))
    return model


def _exposed(model: ModelProto, inputs: Mapping[str, Array], wanted: Mapping[str, Value]) -> ModelProto:
    """The model between the inputs and the wanted tensors, all of which are outputs."""
    graph = model.graph
    named = {*inputs, *(t.name for t in graph.initializer), *(name for node in graph.node for name in node.output)}
    last = {item.name for item in graph.output}
    names = [
        name for name, value in wanted.items() if name in named and (value.dtype is not DType.BFLOAT16 or name in last)
    ]
    nodes = needed_nodes(graph.node, names, inputs)
    for node in nodes:
        node.output[:] = [f"{name} (cut)" if name in inputs else name for name in node.output]
    # An input keeps its open sizes, since ONNX Runtime refuses a branch that it can tell does not fit.
    own = {item.name: item for item in graph.input if item.type.HasField("tensor_type")}
    declared = [
        own.get(name) or helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    stored = [tensor for tensor in graph.initializer if tensor.name not in inputs]
    outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    cut = helper.make_graph(nodes, "cut", declared, outputs, stored, sparse_initializer=graph.sparse_initializer)
    version = max(model.ir_version, 4)
    return helper.make_model(cut, opset_imports=model.opset_import, functions=model.functions, ir_version=version)


def litert_call(
    interpreter: Any, path: Path, signature: str | None, inputs: Mapping[str, Array]
) -> Callable[[], object]:
    """What runs a signature in LiteRT's interpreter, on inputs by the names of their tensors."""
    subgraphs = tflite.schema.parse(path.read_bytes())
    main = subgraphs[number := tflite.reader.subgraph_of(subgraphs, signature)]
    if {main.tensors[index].name for index in main.inputs} != set(inputs):
        raise UserError("LiteRT runs only from a model's own inputs; check the model without cutting them away")
    arrays = {index: inputs[main.tensors[index].name] for index in main.inputs}
    if number:
        runner = interpreter.get_signature_runner(signature)
        return partial(runner, **{name: arrays[port["index"]] for name, port in runner.get_input_details().items()})
    for index, array in arrays.items():
        if main.tensors[index].shape != array.shape:
            interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def call() -> None:
        for index, array in arrays.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()

    return call


def _litert(
    signature: str | None, path: Path, inputs: Mapping[str, Array], wanted: Mapping[str, Value]
) -> dict[str, Array]:
    runtime = importlib.import_module("ai_edge_litert.interpreter")
    interpreter = runtime.Interpreter(
        model_content=(data := path.read_bytes()),
        experimental_op_resolver_type=runtime.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    litert_call(interpreter, path, signature, inputs)()
    subgraphs = tflite.schema.parse(data)
    number = tflite.reader.subgraph_of(subgraphs, signature)
    places = {tensor.name: index for index, tensor in enumerate(subgraphs[number].tensors) if tensor.name in wanted}
    return {name: np.array(interpreter.get_tensor(index, number)) for name, index in places.items()}
