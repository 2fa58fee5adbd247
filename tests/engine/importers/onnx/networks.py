"""Random networks of the layers and exported idioms that real models hold, in orders that nobody planned for."""

import numpy as np
import onnx
from onnx import helper

from tests.engine.importers.onnx.models import Case, build

CHANNELS = (1, 2, 3, 8, 12, 16, 20, 32, 48)


class Network:
    """Nodes are added by calling it: `net("Add", x, 1.0)`. Operands that are not names become constants."""

    def __init__(self, draw, shape, opset=18):
        self.draw, self.opset = draw, opset
        self.inputs, self.nodes, self.constants = {"x": draw.array(shape)}, [], {}
        self.shapes = {"x": tuple(shape)}

    def __call__(self, op_type, *operands, **attributes):
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, [self._named(x) for x in operands], [name], **attributes))
        (result,) = onnx.shape_inference.infer_shapes(self._model([name]), strict_mode=True).graph.output
        self.shapes[name] = tuple(d.dim_value for d in result.type.tensor_type.shape.dim)
        return name

    def _named(self, operand):
        if isinstance(operand, str):
            return operand
        array, name = np.asarray(operand), f"constant{len(self.constants)}"
        self.constants[name] = array.astype("float32") if array.dtype.kind == "f" else array
        return name

    def _model(self, outputs):
        return build(self.nodes, self.inputs, outputs, self.constants, self.opset)

    def weights(self, *shape, depth=1):
        return self.draw.array(shape) / np.sqrt(depth)

    def case(self, *outputs):
        return Case(self._model(outputs), self.inputs, tolerance=1e-4)


def convolution(net, x, channels=None, keep=False):
    draw, (_, own, *extents) = net.draw, net.shapes[x]
    groups = draw.choice([1, 1, 1, own, 2 if own % 2 == 0 else 1]) if channels is None else 1
    channels = channels or (own * draw.choice([1, 1, 2]) if groups > 1 else draw.choice(CHANNELS))
    size, dilation = draw.choice([1, 1, 3, 3, 3, 5]), draw.choice([1, 1, 1, 2])
    pads = [size // 2 * dilation] * 2 * len(extents)
    if draw.random() < 0.3:
        first = [draw.randint(0, amount) for amount in pads]
        x = net("Pad", x, [0, 0, *first[: len(extents)], 0, 0, *first[len(extents) :]])
        pads = [amount - taken for amount, taken in zip(pads, first, strict=True)]
    weights = net.weights(channels, own // groups, *[size] * len(extents), depth=own // groups * size ** len(extents))
    strides, dilations = [1 if keep else draw.choice([1, 1, 2])] * len(extents), [dilation] * len(extents)
    bias = [net.weights(channels)] * draw.flag()
    return net("Conv", x, weights, *bias, pads=pads, strides=strides, dilations=dilations, group=groups)


def transposed_convolution(net, x):
    (_, own, *extents), size = net.shapes[x], net.draw.choice([2, 3, 4])
    weights = net.weights(own, net.draw.choice(CHANNELS), *[size] * len(extents), depth=own)
    return net("ConvTranspose", x, weights, strides=[2] * len(extents), pads=[int(size > 2)] * 2 * len(extents))


def batch_norm(net, x):
    channels = net.shapes[x][1]
    return net("BatchNormalization", x, *(net.weights(channels) for _ in range(3)), net.weights(channels) ** 2 + 0.5)


def affine(net, x):
    shape = net.shapes[x]
    own = net.draw.choice([(), (shape[1], *[1] * (len(shape) - 2)), shape[-1:], shape[1:]])
    return net(net.draw.choice(["Add", "Sub", "Mul", "Div"]), x, abs(net.weights(*own)) + 0.5)


def pool(net, x):
    rank, (size, stride) = len(net.shapes[x]) - 2, net.draw.choice([(2, 2), (3, 2), (3, 1)])
    options = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [1] * 2 * rank}
    return net(net.draw.choice(["MaxPool", "AveragePool"]), x, **options)


def resize(net, x):
    factor, rank = net.draw.choice([2.0, 2.0, 1.5]), len(net.shapes[x])
    mode = net.draw.choice(["nearest", "linear"]) if factor == 2 else "linear"
    return net("Resize", x, "", [1.0, 1.0, *[factor] * (rank - 2)], mode=mode)


def squeeze_excite(net, x):
    middle = net("Relu", convolution(net, net("GlobalAveragePool", x), 4, keep=True))
    return net("Mul", x, net("HardSigmoid", convolution(net, middle, net.shapes[x][1], keep=True)))


def residual(net, x):
    middle = activation(net, convolution(net, x, keep=True))
    return net("Add", batch_norm(net, convolution(net, middle, net.shapes[x][1], keep=True)), x)


def branches(net, x):
    return net("Concat", convolution(net, x, keep=True), net.draw.choice([x, activation(net, x)]), axis=1)


def shuffle(net, x):
    batch, channels, *extents = shape = net.shapes[x]
    groups = 2 if channels % 2 == 0 else 1
    grouped = net("Reshape", x, [batch, groups, -1, *extents])
    return net("Reshape", net("Transpose", grouped, perm=[0, 2, 1, *range(3, len(shape) + 1)]), list(shape))


def instance_norm(net, x):
    return net("InstanceNormalization", x, *(net.weights(net.shapes[x][1]) for _ in range(2)), epsilon=0.01)


def gelu(net, x):
    return net("Mul", net("Mul", x, net("Add", net("Erf", net("Div", x, 2**0.5)), 1.0)), 0.5)


def activation(net, x):
    return net.draw.choice(
        [
            lambda: net(net.draw.choice(["Relu", "Relu", "Tanh", "LeakyRelu", "HardSwish"]), x),
            lambda: net("Clip", x, 0.0, 6.0),
            lambda: net("Mul", x, net("Sigmoid", x)),
            lambda: net("Div", net("Mul", x, net("Clip", net("Add", x, 3.0), 0.0, 6.0)), 6.0),
            lambda: gelu(net, x),
        ]
    )()


def dense(net, x, width=None):
    depth, width = net.shapes[x][-1], width or net.draw.choice(CHANNELS)
    return net("Add", net("MatMul", x, net.weights(depth, width, depth=depth)), net.weights(width))


def layer_norm(net, x):
    centred = net("Sub", x, net("ReduceMean", x, [-1])) if net.draw.flag() else x
    deviation = net("Sqrt", net("Add", net("ReduceMean", net("Pow", centred, 2.0), [-1]), 0.01))
    gain, bias = (net.weights(net.shapes[x][-1]) for _ in range(2))
    return net("Add", net("Mul", net("Div", centred, deviation), gain), bias)


def attention(net, x):
    *outer, width = net.shapes[x]
    heads, size = net.draw.choice([(1, 16), (2, 8), (3, 20)])
    q, k, v = (net("Reshape", dense(net, x, heads * size), [outer[0], -1, heads, size]) for _ in range(3))
    q, k, v = (net("Transpose", t, perm=p) for t, p in ((q, [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3])))
    if net.draw.flag():
        scores = net("MatMul", net("Mul", q, size**-0.25), net("Mul", k, size**-0.25))
    else:
        scores = net("Div", net("MatMul", q, k), size**0.5)
    if net.draw.flag():
        scores = net("Where", np.tri(net.shapes[scores][-1], dtype=bool), scores, -np.inf)
    mixed = net("Transpose", net("MatMul", net("Softmax", scores), v), perm=[0, 2, 1, 3])
    return net("Add", x, dense(net, net("Reshape", mixed, [*outer, -1]), width))


def transpose(net, x):
    rank = len(net.shapes[x])
    return net("Transpose", x, perm=[0, *net.draw.sample(range(1, rank), rank - 1)])


def reshape(net, x):
    batch, channels, *extents = net.shapes[x]
    return net("Reshape", x, [batch, channels, -1] if len(extents) > 1 else [batch, channels, 1, -1])


def along_an_axis(net, x):
    axis = net.draw.randrange(1, len(net.shapes[x]))
    extent = net.shapes[x][axis]
    return net.draw.choice(
        [
            lambda: net("Softmax", x, axis=axis),
            lambda: net("Sub", x, net(net.draw.choice(["ReduceMax", "ReduceMean"]), x, [axis])),
            lambda: net("CumSum", net("Tanh", x), axis),
            lambda: net("Slice", x, [extent // 3], [extent], [axis], [net.draw.choice([1, 2])]),
            lambda: net("Gather", x, net.draw.array([5], "int64", -extent, extent - 1), axis=axis),
            lambda: net("Pad", x, [extent // 2, 0], "", [axis], mode=net.draw.choice(["reflect", "edge", "constant"])),
            lambda: net("Concat", x, net("Neg", x), axis=axis),
        ]
    )()


LAYERS = [
    *[convolution, activation] * 4,
    *[batch_norm, affine, transpose, along_an_axis] * 2,
    *[transposed_convolution, pool, resize, squeeze_excite, residual, branches, shuffle, instance_norm],
    *[dense, layer_norm, attention, reshape],
]


def random_network(draw):
    extents = draw.sizes(draw.choice([1, 2, 2]), 3, 18)
    net, stream = Network(draw, [draw.choice([1, 1, 2]), draw.choice(CHANNELS), *extents]), ["x"]
    for _ in range(draw.randint(2, 5)):
        if np.prod(net.shapes[stream[-1]]) < 30_000:
            stream.append(draw.choice(LAYERS)(net, stream[-1]))
    return net.case(*dict.fromkeys([stream[-1], *draw.sample(stream[1:], draw.random() < 0.3)]))
