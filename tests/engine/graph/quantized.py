"""Float ONNX models as ONNX Runtime's quantiser writes them, and with integers for inputs and outputs."""

import logging

import onnx
import onnxruntime
from onnx import helper
from onnxruntime import quantization

FORMS = {
    "int8": {"per_channel": True},
    "uint8": {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8},
    "int16": {"per_channel": True, "activation_type": quantization.QuantType.QInt16},
    "QLinear": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
        "reduce_range": True,
    },
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, calls):
        self.calls = iter(calls)

    def get_next(self):
        return next(self.calls, None)


def quantized(model, calls, path, form="int8", **options):
    """Saves it too."""
    logging.disable(logging.WARNING)
    try:
        model = onnx.shape_inference.infer_shapes(model)
        quantization.quantize_static(model, path, Calibration(calls), **FORMS[form], **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(path)


def with_integer_ends(model):
    """Without the nodes that quantise its inputs and dequantise its outputs."""
    graph, stored = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for ends, kind in ((graph.input, "QuantizeLinear"), (graph.output, "DequantizeLinear")):
        for end in ends:
            for node in [node for node in graph.node if node.op_type == kind]:
                outer, inner = (node.input[0], node.output[0])[:: 1 if kind == "QuantizeLinear" else -1]
                if outer == end.name:
                    end.name, end.type.tensor_type.elem_type = inner, stored[node.input[2]].data_type
                    if not any(outer in other.input for other in graph.node if other is not node):
                        graph.node.remove(node)
    del graph.value_info[:]
    return model


def every_tensor(model, inputs, names):
    """In ONNX Runtime, node by node as the file has them."""
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name in names]
    del whole.graph.output[:]
    whole.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        1,
    )
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(whole.SerializeToString(), options)
    return dict(zip(names, session.run(names, inputs), strict=True))
