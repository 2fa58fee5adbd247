"""Models that tune in a moment, each with its result in NumPy."""

import numpy as np
import onnx
import onnx.parser

from tilewright_resources.examples.network import Network

WEIGHTS = np.random.default_rng(1).normal(size=(48, 40)).astype(np.float32)


def write_dense(path, rows=24):
    """relu(x @ WEIGHTS). `rows` may be the name of a dynamic dimension."""
    net = Network("dense")
    net.node("Relu", net.node("MatMul", net.input("x", (rows, 48)), net.constant(WEIGHTS)))
    onnx.save(net.finish("y", (rows, 40)), path)
    return path


def write_long_running(path, rows=24):
    """Most of its time goes to work that the roofline does not count, so tuning it never ends early."""
    net = Network("waves")
    y = net.node("MatMul", net.input("x", (rows, 48)), net.constant(WEIGHTS))
    for operator in ("Tanh", "Exp", "Erf"):
        y = net.node(operator, y)
    onnx.save(net.finish("y", (rows, 40)), path)
    return path


def dense_input(rows=24):
    return np.random.default_rng(2).normal(size=(rows, 48)).astype(np.float32)


def assert_is_dense_of(y, x):
    np.testing.assert_allclose(y, np.maximum(x.astype(np.float64) @ WEIGHTS, 0), atol=1e-4)


COUNTING = "(int64 n) => (int64[m] y) <int64 zero = {0}, int64 one = {1}> { y = Range(zero, n, one) }"
"""Nothing bounds its output."""


def write_text(path, graph):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}'), path)
    return path
