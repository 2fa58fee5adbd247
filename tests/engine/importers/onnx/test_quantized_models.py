"""Models as ONNX Runtime's quantiser writes them, in each of its three forms."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

from tests.engine.importers.onnx.generated import Draw, generated
from tests.engine.importers.onnx.models import Case, Constant, build, one_node
from tilewright import UnsupportedModel


def network(draw):
    node = helper.make_node
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["conv"], pads=[1, 1, 1, 1]),
        node("LeakyRelu", ["conv"], ["leaky"], alpha=0.2),
        node("Conv", ["leaky", "w2"], ["depthwise"], pads=[1, 1, 1, 1], group=8),
        node("Sigmoid", ["depthwise"], ["gate"]),
        node("Mul", ["gate", "leaky"], ["gated"]),
        node("Add", ["gated", "conv"], ["sum"]),
        node("MaxPool", ["sum"], ["max"], kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", ["sum"], ["mean"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Concat", ["max", "mean"], ["both"], axis=1),
        node("GlobalAveragePool", ["both"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "w3", "b3"], ["dense"], transB=1),
        node("MatMul", ["dense", "w4"], ["logits"]),
        node("Softmax", ["logits"], ["shares"]),
    ]
    shapes = {"w1": [8, 3, 3, 3], "b1": [8], "w2": [8, 1, 3, 3], "w3": [12, 16], "b3": [12], "w4": [12, 5]}
    inputs = {"x": draw.array([1, 3, 8, 8])}
    model = build(
        nodes, inputs, ["logits", "shares"], {name: draw.array(shape) / 4 for name, shape in shapes.items()}, 19
    )
    for output in model.graph.output:
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, [1, 5]))
    return model, inputs


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.batches = iter([inputs])

    def get_next(self):
        return next(self.batches, None)


def check_on_integers(path, inputs, compiled):
    case = Case(onnx.load(path), inputs, tolerance=0.02)
    products = [
        node for node in case.graph().nodes if any(kind in node.op_type for kind in ("Conv", "MatMul", "Gemm", "LSTM"))
    ]
    sums = [stage for node in products for stage in node.dag.stages if stage.name in ("conv", "matmul")]
    assert sums and all(stage.dtype == "int32" for stage in sums)
    case.check(case.compiled() if compiled else case.evaluated())


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("per_channel", "activations"), [(False, "QUInt8"), (True, "QInt8")])
def test_static_quantisation_runs_on_integers(tmp_path, form, per_channel, activations):
    model, inputs = network(Draw(0))
    options = {"per_channel": per_channel, "activation_type": quantization.QuantType[activations], "reduce_range": True}
    quantization.quantize_static(
        model, tmp_path / "q.onnx", Calibration(inputs), quantization.QuantFormat[form], **options
    )
    check_on_integers(tmp_path / "q.onnx", inputs, compiled=per_channel and form == "QDQ")


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation_runs_on_integers(tmp_path, per_channel):
    model, inputs = network(Draw(1))
    options = {"weight_type": quantization.QuantType.QUInt8, "per_channel": per_channel}
    quantization.quantize_dynamic(model, tmp_path / "q.onnx", **options)
    check_on_integers(tmp_path / "q.onnx", inputs, compiled=False)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm_runs_on_integers(tmp_path, per_channel):
    draw = Draw(2)
    weights = [Constant(draw.array([2, 24, n]) / 3) for n in (5, 6)]
    case = one_node(
        "LSTM", draw.array([4, 1, 5]), *weights, hidden_size=6, direction="bidirectional", outputs=3, opset=14
    )
    quantization.quantize_dynamic(case.model, tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    check_on_integers(tmp_path / "q.onnx", case.inputs, compiled=per_channel)


def four_bit_model(nodes, inputs):
    model = build(nodes, inputs, ["y"], {"scales": np.array([[0.5, 0.25], [2, 1]], "float32"), "step": np.float32(0.5)})
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, [4, 2], [-8, 7, 1, -1, 0, 3, -4, 5]))
    model.graph.initializer.append(helper.make_tensor("zero", TensorProto.INT4, [], [1]))
    return Case(model, inputs)


def test_four_bit_weights_and_activations_work_inside_a_model():
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["small"]),
        helper.make_node("DequantizeLinear", ["small", "step", "zero"], ["rounded"]),
        helper.make_node("DequantizeLinear", ["w", "scales"], ["weights"], axis=0, block_size=2),
        helper.make_node("MatMul", ["rounded", "weights"], ["y"]),
    ]
    case = four_bit_model(nodes, {"x": 4 * Draw(3).array([5, 4])})
    case.check(case.evaluated())


def test_a_four_bit_output_is_refused_and_not_widened():
    nodes = [helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["y"])]
    with pytest.raises(UnsupportedModel, match="output 'y': tensors of type int4"):
        four_bit_model(nodes, {"x": np.zeros(3, "float32")}).graph()


@pytest.mark.parametrize("op_type", ["Gelu", "BiasGelu", "FastGelu", "QuickGelu", "SkipLayerNormalization"])
def test_fused_operators_of_onnx_runtime(op_type):
    draw = Draw(4)
    x, row = draw.array([1, 3, 8]), draw.array([8])
    others = {"BiasGelu": [row], "FastGelu": [row], "SkipLayerNormalization": [x * x, row, -row, row / 2]}
    case = one_node(op_type, x, *others.get(op_type, []), domain="com.microsoft")
    case.check(case.evaluated())


def test_fused_integer_products_of_onnx_runtime():
    draw = Draw(5)
    weights, scales, zeros = (
        draw.array([8, 4], "uint8"),
        draw.array([4], "float32", 0.01, 0.1),
        draw.array([4], "uint8"),
    )
    bias, stored, options = draw.array([4]), draw.array([3, 8], "uint8"), {"domain": "com.microsoft"}
    for case in (
        one_node("DynamicQuantizeMatMul", draw.array([3, 8]), weights, scales, zeros, bias, **options),
        one_node("MatMulIntegerToFloat", stored, weights, np.float32(0.1), scales, np.uint8(9), zeros, bias, **options),
    ):
        case.check(case.evaluated())


@generated
def test_weights_packed_in_few_bits(draw):
    bits, columns, blocks = draw.choice([4, 8]), draw.randint(1, 5), draw.randint(1, 3)
    packed, scales = draw.array([columns, blocks, 2 * bits], "uint8"), draw.array([columns * blocks])
    zeros = draw.maybe(Constant(draw.array([columns, -(-blocks * bits // 8)], "uint8")))
    options = {"K": 16 * blocks, "N": columns, "bits": bits, "block_size": 16, "domain": "com.microsoft"}
    return one_node("MatMulNBits", draw.array([2, 16 * blocks]), Constant(packed), Constant(scales), zeros, **options)


@generated
def test_qlinear_operators_match_exactly(draw):
    op_type, channels = draw.choice(["QLinearMatMul", "QLinearConv"]), draw.randint(1, 9)
    shapes = ([2, 7, 5], [5, channels]) if op_type == "QLinearMatMul" else ([1, 3, 6, 6], [channels, 3, 2, 2])
    x, w = (draw.array(shape, "uint8") for shape in shapes)
    each = draw.choice([[], [channels]])
    scales = [
        Constant(draw.array(shape, "float32", 0.01, 0.02) * size) for shape, size in (([], 1), (each, 1), ([], 4))
    ]
    zeros = [
        Constant(draw.array(shape, "uint8", 100, 150)) for shape in ([], each if op_type == "QLinearMatMul" else [], [])
    ]
    bias = [Constant(draw.array([channels], "int32", -999, 999))] * (op_type == "QLinearConv")
    return one_node(op_type, x, scales[0], zeros[0], Constant(w), scales[1], zeros[1], scales[2], zeros[2], *bias)
