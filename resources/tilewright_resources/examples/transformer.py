"""A transformer encoder over 64 tokens."""

import math

import numpy as np
import onnx

from tilewright_resources.examples.network import Network

TOKENS, WORDS, WIDTH, HEADS, LAYERS = 64, 1000, 128, 4, 3


def build() -> onnx.ModelProto:
    net = Network("transformer")
    words = net.node("Gather", net.weights((WORDS, WIDTH), 1), net.input("tokens", (1, TOKENS), onnx.TensorProto.INT64))
    x = net.node("Add", words, net.weights((TOKENS, WIDTH), 0.5))
    for number in range(LAYERS):
        net.scope = f"layer.{number}"
        x = _normalised(net, net.node("Add", x, _attention(net, x)))
        x = _normalised(net, net.node("Add", x, _feed_forward(net, x)))
    return net.finish("encoded", (1, TOKENS, WIDTH))


def _attention(net: Network, x: str) -> str:
    def heads(order: list[int]) -> str:
        split = net.node("Reshape", net.dense(x, WIDTH, WIDTH), net.constant([1, TOKENS, HEADS, -1], np.int64))
        return net.node("Transpose", split, perm=order)

    scores = net.node("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    weights = net.node("Softmax", net.node("Mul", scores, net.constant(math.sqrt(HEADS / WIDTH))), axis=-1)
    mixed = net.node("Transpose", net.node("MatMul", weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return net.dense(net.node("Reshape", mixed, net.constant([1, TOKENS, WIDTH], np.int64)), WIDTH, WIDTH)


def _feed_forward(net: Network, x: str) -> str:
    y = net.dense(x, WIDTH, 4 * WIDTH)
    gate = net.node("Add", net.node("Erf", net.node("Mul", y, net.constant(math.sqrt(0.5)))), net.constant(1))
    return net.dense(net.node("Mul", net.node("Mul", y, gate), net.constant(0.5)), 4 * WIDTH, WIDTH)


def _normalised(net: Network, x: str) -> str:
    return net.node("LayerNormalization", x, net.weights((WIDTH,), 0.1, mean=1), net.weights((WIDTH,), 0.1))
