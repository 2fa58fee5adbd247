"""Small models with something for each view to show."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tilewright_resources.examples.network import Network

HOSTILE = "=cmd|<b>&x</b><img src='a'>"
"""Markup to Qt, and a formula to a spreadsheet."""


def write_convolutions(path):
    """A convolution, five equal ones that fold, and a wider one."""
    net = Network("convolutions")
    x = net.node("Relu", net.conv(net.input("image", (1, 4, 8, 8)), (4, 16), 1))
    for number in range(5):
        net.scope = f"block.{number}"
        x = net.node("Relu", net.conv(x, (16, 16), 1))
    net.scope = "head"
    net.conv(x, (16, 48), 1)
    onnx.save(net.finish("y", (1, 48, 8, 8)), path)
    return path


def write_padded(path):
    """The fastest way to run it takes scratch memory that slower ways do without."""
    net = Network("padded")
    net.conv(net.input("image", (1, 16, 24, 24)), (16, 32), 3)
    onnx.save(net.finish("y", (1, 32, 24, 24)), path)
    return path


def write_hostile(path):
    node = helper.make_node("Relu", [f"{HOSTILE}in"], [f"{HOSTILE}out"], HOSTILE)
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (4, 8)) for name in (*node.input, *node.output)
    )
    onnx.save(helper.make_model(helper.make_graph([node], "hostile", [first], [last])), path)
    return path


def write_detector(path):
    """Its last node is an operator of its maker's own."""
    net = Network("detector")
    net.node("FindBoxes", net.node("Relu", net.input("x", (4, 8))), domain="com.example")
    model = net.finish("found", (2, "count"))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64
    onnx.save(model, path)
    return path


def write_inputs(path, **shapes):
    """Adds up the means of inputs that have these shapes."""
    net = Network("inputs")
    net.node("Sum", *(net.node("ReduceMean", net.input(name, shape), keepdims=0) for name, shape in shapes.items()))
    onnx.save(net.finish("y", ()), path)
    return path


def write_quantised(path):
    """A product of int8 values, between float32 ends."""
    net = Network("quantised")
    scale = net.constant(0.1), net.constant(0, np.int8)
    x = net.node("DequantizeLinear", net.node("QuantizeLinear", net.input("x", (4, 32)), *scale), *scale)
    weights = net.node("DequantizeLinear", net.constant(np.arange(512).reshape(32, 16) % 7, np.int8), *scale)
    net.node("DequantizeLinear", net.node("QuantizeLinear", net.node("MatMul", x, weights), *scale), *scale)
    onnx.save(net.finish("y", (4, 16)), path)
    return path
