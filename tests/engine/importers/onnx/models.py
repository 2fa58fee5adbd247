"""Small ONNX models for tests, and the ways to run them: evaluated, compiled, and in ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.engine.sampled import sampled_library
from tilewright import onnx_backend
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import read_onnx

IR_VERSION = 10


@dataclass
class Case:
    """A model with inputs. Without `expected`, ONNX Runtime is the oracle."""

    model: onnx.ModelProto
    inputs: dict
    expected: list | None = None
    tolerance: float | None = None
    """As a share of the largest expected value; by default, what suits the type."""

    def graph(self):
        return read_onnx(ModelFile(self.model), {name: array.shape for name, array in self.inputs.items()})

    def evaluated(self):
        return evaluate_graph(self.graph(), list(self.inputs.values()))

    def compiled(self):
        return onnx_backend.run_model(self.model, self.inputs)

    def scheduled_at_random(self, rng):
        with sampled_library(self.graph(), rng) as library:
            return library.model().run_list(list(self.inputs.values()))

    def check(self, results):
        for actual, expected in zip(results, self.expected or in_onnxruntime(self.model, self.inputs), strict=True):
            assert_close(actual, np.asarray(expected), self.tolerance)


class Constant:
    """Marks an operand as stored in the model."""

    def __init__(self, data, dtype=None):
        self.data = np.asarray(data, dtype)


def build(nodes, inputs, outputs, constants=None, opset=22):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    graph = helper.make_graph(
        nodes, "test", declared, [helper.make_empty_tensor_value_info(n) for n in outputs], stored
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def one_node(op_type, *operands, opset=22, outputs=1, expected=None, tolerance=None, **attributes):
    """Operands are arrays (inputs), `Constant`s or None. Attributes that are None are left out."""
    names = ["" if operand is None else f"x{k}" for k, operand in enumerate(operands)]
    named = dict(zip(names, operands, strict=True))
    inputs = {name: np.asarray(item) for name, item in named.items() if name and not isinstance(item, Constant)}
    constants = {name: item.data for name, item in named.items() if isinstance(item, Constant)}
    results = [f"y{k}" for k in range(outputs)]
    node = helper.make_node(op_type, names, results, **attributes)
    return Case(build([node], inputs, results, constants, opset), inputs, expected, tolerance)


def parsed(text, opset=22, functions=""):
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} test {text} {functions}")


def in_onnxruntime(model, inputs):
    return session_for(model).run(None, inputs)


def session_for(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_close(actual, expected, tolerance=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if tolerance is None:
        tolerance = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-9}.get(expected.dtype.name, 0)
    if tolerance == 0:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
