"""ONNX Runtime, which folds constants for the quantiser and runs its networks.

It computes quantised layers in floats, since its integer kernels saturate on CPUs without VNNI.
"""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, helper

from tilewright.errors import UserError
from tilewright.extras import how_to_install
from tilewright.quantizing.network import Network
from tilewright.temporary import temporary_folder
from tilewright.tensor import Array

_RESHAPING = ["MatMulAddFusion", "GemmTransposeFusion", "TransposeOptimizer", "ConstantSharing"]
"""These would rename layers or move them about."""


def require_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise UserError(f"quantising needs ONNX Runtime; {how_to_install('quantize')}") from error


class Runner:
    def __init__(self, network: Network) -> None:
        self._outputs = list(network.outputs)
        self._types = {
            name: helper.tensor_dtype_to_np_dtype(item.type.tensor_type.elem_type)
            for name, item in network.inputs.items()
        }
        # Changing layouts takes longer than the few runs of most sessions would gain by it.
        self._session = _session(network.proto(), _options("ORT_ENABLE_EXTENDED"), [])

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        feeds = {name: np.asarray(inputs[name], dtype) for name, dtype in self._types.items()}
        with _explained():
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))


def folded(model: ModelProto) -> ModelProto:
    """With constants computed, and with batch normalisations, biases and padding inside their convolutions."""
    with temporary_folder() as folder:
        options = _options("ORT_ENABLE_BASIC")
        options.optimized_model_filepath = str(folder / "folded.onnx")
        options.add_session_config_entry("session.disable_prepacking", "1")
        _session(model, options, _RESHAPING)
        return onnx.load(options.optimized_model_filepath)


def _options(level: str) -> Any:
    runtime = require_runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    options.log_severity_level = 4
    options.intra_op_num_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _session(model: ModelProto, options: Any, disabled: list[str]) -> Any:
    runtime, data = require_runtime(), model.SerializeToString()
    with _explained():
        return runtime.InferenceSession(data, options, ["CPUExecutionProvider"], disabled_optimizers=disabled)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no other base class
        raise UserError(f"ONNX Runtime, which calibrates the model, cannot run it: {error}") from error
