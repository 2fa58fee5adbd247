"""Random ONNX networks in which many filters are zeros, and many channels are read by no weight."""

import numpy as np

from tests.engine.importers.onnx.models import Case, build
from tests.engine.random_graphs import OPSET, Drawing, concat, grown, normalise, require, sliced

CHANNELS = (9, 12, 16, 24, 40)


def _some(g, count):
    return np.array([g.draw.random() for _ in range(count)]) < g.draw.choice([0, 0.3, 0.6, 0.6, 0.9])


def _layer(g, x, filters, taps, groups=1):
    weights, bias = g.weights(filters, x.shape[1] // groups, taps, taps), g.draw.array([filters])
    dead = _some(g, filters)
    weights[dead] = 0
    bias[dead & _some(g, filters)] = 0
    if groups == 1:
        weights[:, _some(g, x.shape[1])] = 0
    pads = [g.draw.choice([0, taps // 2]) if min(x.shape[2:]) > taps else taps // 2] * 4
    return g.add("Conv", x, weights, *[bias] * (g.draw.randrange(3) > 0), group=groups, pads=pads, exact=False)


def conv(g, x):
    return _layer(g, x, g.draw.choice(CHANNELS), g.draw.choice([1, 1, 3]))


def depthwise(g, x):
    return _layer(g, x, x.shape[1], 3, x.shape[1])


def activation(g, x):
    match g.draw.choice(["Relu", "Relu", "Relu", "Clip", "Swish", "LeakyRelu", "HardSwish", "Scale"]):
        case "Clip":
            return g.add("Clip", x, np.float32(0), np.float32(6))
        case "Swish":
            return g.add("Mul", x, g.add("Sigmoid", x))
        case "Scale":
            return g.add("Mul", x, g.draw.array([x.shape[1], 1, 1]))
        case op_type:
            return g.add(op_type, x)


def pool(g, x):
    require(min(x.shape[2:]) > 2)
    window = {"kernel_shape": [3, 3], "pads": [g.draw.flag()] * 4, "strides": [g.draw.randint(1, 2)] * 2}
    return g.add(g.draw.choice(["MaxPool", "AveragePool"]), x, **window)


def residual(g, x):
    inner = activation(g, conv(g, x))
    branch = _layer(g, inner, x.shape[1], g.draw.choice([1, 3]))
    require(branch.shape == x.shape)
    return g.add("Add", x, branch)


def mixing(g, x):
    """What tells one channel from another, so that none may go."""
    return g.draw.choice([concat, sliced, normalise])(g, x)


def classifier(g, x):
    x = g.add("Flatten", g.add("GlobalAveragePool", x))
    weights = g.weights(5, x.shape[1]) * ~_some(g, x.shape[1])
    return g.add("Gemm", x, weights, g.draw.array([5]), transB=1)


def random_pruned_case(seed):
    g = Drawing(seed)
    x, made = g.input([g.draw.randint(1, 2), 3, g.draw.randint(4, 7), g.draw.randint(4, 7)]), []
    between = (activation,) * 6 + (depthwise, depthwise, pool, pool, residual, residual, mixing)
    for _ in range(g.draw.randint(1, 3)):
        for family in ([conv], *[between] * g.draw.randint(0, 3)):
            made.append(x := grown(g, x, family))
    outputs = [grown(g, x, [conv, classifier]).name, *[g.draw.choice(made).name] * (g.draw.randrange(6) == 0)]
    return Case(build(g.nodes, g.inputs, outputs, g.constants, OPSET), g.inputs)
