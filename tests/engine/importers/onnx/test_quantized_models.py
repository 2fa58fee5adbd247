"""Models as ONNX Runtime's quantiser writes them, in each of its three forms."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

from tests.engine.cpus import CPUS
from tests.engine.importers.onnx.generated import Draw, generated
from tests.engine.importers.onnx.models import Case, Constant, build, one_node
from tilewright import UnsupportedModel
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.schedule.steps import Tensorize
from tilewright.tensor.dag import is_heavy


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


@generated
def test_convolutions_with_zero_points_match_exactly(draw):
    groups, depth, filters = draw.choice([(1, 1, 9), (1, 5, 3), (1, 16, 8), (2, 4, 8), (3, 2, 2), (6, 1, 1), (2, 1, 9)])
    size, stored = draw.sizes(2, 1, 3), draw.choice([Constant, np.asarray])
    x, w = draw.array([2, groups * depth, 7, 6], "uint8"), draw.array([groups * filters, depth, *size], "uint8")
    zeros = draw.choice([Constant, np.asarray])(draw.array([], "uint8")), stored(draw.array([], "uint8"))
    options = {"strides": draw.sizes(2, 1, 2), "dilations": draw.sizes(2, 1, 2), "pads": draw.sizes(4, 0, 1)}
    return one_node("ConvInteger", x, stored(w), *zeros, group=groups, **options)


@pytest.mark.parametrize("zero", [-128, -3, 0, 127])
def test_ties_round_to_even_before_the_zero_point_is_added(zero):
    x = np.array([*np.arange(-300, 300) / 4, -np.inf, np.inf, 3e38, -3e38], "float32")
    expected = np.clip(np.rint(x.astype("float64") * 2) + zero, -128, 127).astype("int8")
    case = one_node("QuantizeLinear", x, Constant(0.5, "float32"), np.int8(zero), expected=[expected])
    case.check(case.compiled())


def test_a_nan_reaches_the_scale_of_dynamic_quantisation():
    x = Draw(6).array([3, 100])
    x[1, 37] = np.nan
    assert np.isnan(one_node("DynamicQuantizeLinear", x, outputs=3).compiled()[1])


def mobile_block(path, form, weights):
    draw, node = Draw(7), helper.make_node
    nodes = [
        node("Conv", ["x", "w1"], ["first"], pads=[1, 1, 1, 1]),
        node("Conv", ["first", "w2"], ["depthwise"], pads=[1, 1, 1, 1], group=32),
        node("Conv", ["depthwise", "w3"], ["y"]),
    ]
    shapes = {"w1": [32, 3, 3, 3], "w2": [32, 1, 3, 3], "w3": [48, 32, 1, 1]}
    inputs = {"x": draw.array([1, 3, 24, 24])}
    model = build(nodes, inputs, ["y"], {name: draw.array(shape) for name, shape in shapes.items()}, 19)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 48, 24, 24]))
    kind = quantization.QuantType[weights]
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=kind)
    else:
        options = {"weight_type": kind, "activation_type": kind}
        quantization.quantize_static(model, path, Calibration(inputs), quantization.QuantFormat[form], **options)
    return partition(Case(onnx.load(path), inputs).graph())


@pytest.mark.parametrize(("cpu", "instruction"), [("vnni", "vpdpbusd"), ("avx2", "pmaddwd"), ("dotprod", "sdot")])
@pytest.mark.parametrize(("form", "weights"), [("QDQ", "QInt8"), ("QOperator", "QUInt8"), ("dynamic", "QUInt8")])
def test_untuned_convolutions_use_the_dot_product(tmp_path, form, weights, cpu, instruction):
    kernels = mobile_block(tmp_path / "q.onnx", form, weights).kernels
    first, _, last = (k.workload for k in kernels if any(map(is_heavy, k.workload.dag.stages)))
    for workload in (first, last):
        steps = Space(workload, CPUS[cpu], 1).first().schedule.steps
        assert any(isinstance(step, Tensorize) and step.intrinsic.endswith(instruction) for step in steps)


def test_dynamic_quantisation_keeps_the_layout_of_its_input(tmp_path):
    kernel = [k for k in mobile_block(tmp_path / "q.onnx", "dynamic", "QUInt8").kernels if len(k.outputs) == 3][-1]
    dag = kernel.workload.dag
    assert dag.inputs[0].layout is not None
    assert dag.outputs[0].layout == dag.inputs[0].layout
