"""A residual network for 32×32 images."""

import onnx

from tilewright_resources.examples.network import Network


def build() -> onnx.ModelProto:
    net = Network("cnn")
    x = net.node("Relu", net.conv(net.input("image", (1, 3, 32, 32)), (3, 32), 3))
    for number, (before, after, stride) in enumerate([(32, 32, 1), (32, 64, 2), (64, 64, 1)]):
        net.scope = f"block.{number}"
        y = net.conv(net.node("Relu", net.conv(x, (before, after), 3, stride)), (after, after), 3)
        shortcut = x if before == after else net.conv(x, (before, after), 1, stride)
        x = net.node("Relu", net.node("Add", y, shortcut))
    return net.classifier(x, 64, 10)
