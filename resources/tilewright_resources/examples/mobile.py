"""Inverted residual blocks with depthwise convolutions, for 128×128 images."""

import onnx

from tilewright_resources.examples.network import Network

BLOCKS = [(16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 64, 1)]


def build() -> onnx.ModelProto:
    net = Network("mobile")
    low, high = net.constant(0), net.constant(6)
    x = net.node("Clip", net.conv(net.input("image", (1, 3, 128, 128)), (3, 16), 3, 2), low, high)
    for number, (before, after, stride) in enumerate(BLOCKS):
        net.scope = f"block.{number}"
        wide = 6 * before
        y = net.node("Clip", net.conv(x, (before, wide), 1), low, high)
        y = net.node("Clip", net.conv(y, (wide, wide), 3, stride, groups=wide), low, high)
        y = net.conv(y, (wide, after), 1)
        x = net.node("Add", x, y) if before == after else y
    return net.classifier(x, 64, 100)
