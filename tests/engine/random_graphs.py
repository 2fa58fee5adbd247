"""Random ONNX graphs of several operators, rich in reshapes, slices, pads and transposes ahead of reductions."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from tests.engine.importers.onnx.generated import Draw
from tests.engine.importers.onnx.models import Case, build

OPSET = 19
MOST_ELEMENTS = 12_000
EXTENTS = (1, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 31, 32)


class Value(NamedTuple):
    name: str
    shape: tuple
    exact: bool
    """Whether IEEE 754 fixes every bit of it. Only such a value may go into Floor or a comparison."""

    @property
    def rank(self):
        return len(self.shape)


class Unfit(Exception):
    """The operator cannot take this value."""


class Drawing:
    def __init__(self, seed):
        self.draw = Draw(f"graph{seed}")
        self.nodes, self.inputs, self.constants, self.values = [], {}, {}, []

    def input(self, shape):
        """Noise, or tenths, which put sums and products on the edges of Floor, or noise with a flat half."""
        data = self.draw.array(shape)
        match self.draw.choice(["noise", "tenths", "flat"]):
            case "tenths":
                data = np.round(data * 20) / np.float32(10)
            case "flat":
                data.reshape(-1)[data.size // 2 :] = self.draw.choice([0, 0.3])
        self.inputs[name := f"x{len(self.inputs)}"] = np.asarray(data)
        self.values.append(Value(name, tuple(shape), exact=True))
        return self.values[-1]

    def weights(self, *shape):
        return self.draw.array(shape) / np.float32(math.sqrt(math.prod(shape[1:])))

    def add(self, op_type, *operands, exact=True, results=1, **attributes):
        """Operands are values, arrays, lists of whole numbers, or None."""
        inputs = list(map(self.name_of, operands))
        names = [f"v{len(self.nodes)}_{k}" for k in range(results)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        shape = self.shape_of(name := self.draw.choice(names))
        require(len(shape) <= 6)
        return Value(name, shape, exact and all(x.exact for x in operands if isinstance(x, Value)))

    def shape_of(self, name):
        graph = onnx.shape_inference.infer_shapes(build(self.nodes, self.inputs, [], self.constants, OPSET)).graph
        shape = tuple(d.dim_value for x in graph.value_info if x.name == name for d in x.type.tensor_type.shape.dim)
        require(min(shape, default=1) > 0 and math.prod(shape) <= MOST_ELEMENTS)
        return shape

    def factors(self, shape):
        """What a reshape may share out."""
        left, factor = math.prod(shape), 2
        while left > 1:
            while left % factor == 0:
                yield factor
                left //= factor
            factor += 1

    def name_of(self, operand):
        if operand is None or isinstance(operand, Value):
            return operand.name if operand else ""
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(operand)
        return name

    def axis(self, x):
        require(x.rank)
        return self.draw.randrange(x.rank)

    def axes(self, x):
        require(x.rank)
        return self.draw.sample(range(x.rank), self.draw.randint(1, min(x.rank, 2)))

    def partner(self, x):
        """An operand for `x`: an earlier value of its shape, a new input, or a constant that broadcasts."""
        shape = [self.draw.choice([1, n]) for n in x.shape][self.draw.randint(0, x.rank) :]
        match self.draw.randrange(4):
            case 0:
                return self.draw.choice([value for value in (x, *self.values) if value.shape == x.shape])
            case 1:
                return self.input(shape)
            case 2:
                return np.float32(self.draw.choice([0.1, 0.3, -0.7, 3, 10]))
        return self.draw.array(shape)


def require(condition):
    if not condition:
        raise Unfit


def reshape(g, x, rank=None):
    shape = [1] * (rank or g.draw.randint(1, 5))
    for factor in g.factors(x.shape):
        shape[g.draw.randrange(len(shape))] *= factor
    return g.add("Reshape", x, shape)


def reshuffled(g, x):
    """The same extents in another order, so that no index is a plain quotient of another."""
    require(x.rank > 1)
    return g.add("Reshape", x, g.draw.sample(x.shape, x.rank))


def transpose(g, x):
    require(x.rank > 1)
    return g.add("Transpose", x, perm=g.draw.sample(range(x.rank), x.rank))


def sliced(g, x):
    axes = g.axes(x)
    steps = [g.draw.choice([1, 1, 1, 2, 3, -1, -2]) for _ in axes]
    ends = [(g.draw.randint(0, 2), x.shape[d] - g.draw.randint(0, 1)) for d in axes]
    spans = [(a, b) if step > 0 else (b - 1, a - 1 if a else -999) for (a, b), step in zip(ends, steps, strict=True)]
    return g.add("Slice", x, *map(list, zip(*spans, strict=True)), axes, steps)


def pad(g, x):
    mode, axes = g.draw.choice(["constant", "constant", "reflect", "edge", "wrap"]), g.axes(x)
    pads = [g.draw.randint(0, 2 if mode == "constant" else min(2, max(x.shape[d] - 1, 0))) for d in axes * 2]
    return g.add("Pad", x, pads, g.draw.maybe(np.float32(0.5)), axes, mode=mode)


def concat(g, x):
    axis = g.axis(x)
    other = g.input([g.draw.randint(1, 5) if d == axis else n for d, n in enumerate(x.shape)])
    return g.add("Concat", *g.draw.sample([x, other, x], 3)[: g.draw.randint(2, 3)], axis=axis)


def split(g, x):
    axis = g.axis(x)
    require(x.shape[axis] > 1)
    first = g.draw.randint(1, x.shape[axis] - 1)
    return g.add("Split", x, [first, x.shape[axis] - first], axis=axis, results=2)


def repeat(g, x):
    require(x.rank)
    if g.draw.flag():
        return g.add("Tile", x, [g.draw.choice([1, 1, 2, 3]) for _ in x.shape])
    return g.add("Expand", x, [g.draw.randint(1, 3) if n == 1 else n for n in (1, *x.shape)])


def gather(g, x):
    require(n := x.shape[axis := g.axis(x)])
    return g.add("Gather", x, g.draw.array(g.draw.sizes(g.draw.randint(0, 2)), "int64", -n, n - 1), axis=axis)


def shuffle_pixels(g, x):
    require(x.rank == 4)
    if x.shape[1] % 4 == 0:
        return g.add("DepthToSpace", x, blocksize=2, mode=g.draw.choice(["DCR", "CRD"]))
    require(x.shape[2] % 2 == x.shape[3] % 2 == 0)
    return g.add("SpaceToDepth", x, blocksize=2)


def resize(g, x):
    require(x.rank == 4)
    mode, scales = g.draw.choice(["nearest", "linear"]), [1, 1, *g.draw.choices([0.5, 1, 2, 3], k=2)]
    return g.add("Resize", x, None, np.float32(scales), mode=mode, exact=mode == "nearest")


def unary(g, x):
    op_type = g.draw.choice(["Relu", "Neg", "Abs", "Sigmoid", "Tanh", "Erf", "LeakyRelu", "HardSwish", "Softplus"])
    return g.add(op_type, x, exact=op_type in ("Relu", "Neg", "Abs"))


def binary(g, x):
    op_type = g.draw.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div"])
    if op_type == "Div":
        return g.add(op_type, x, np.float32(g.draw.choice([0.1, 3, 7, 10, 255])))
    return g.add(op_type, *g.draw.sample([x, g.partner(x)], 2))


def step(g, x):
    """What makes a whole step of a last bit."""
    require(x.exact)
    x = g.add("Add", g.add("Mul", x, np.float32(g.draw.choice([10, 30, -10]))), g.partner(x))
    require(x.exact)
    match g.draw.choice(["Floor", "Ceil", "Round", "Cast", "Greater", "Equal"]):
        case "Cast":
            return g.add("Cast", g.add("Cast", x, to=onnx.TensorProto.INT32), to=onnx.TensorProto.FLOAT)
        case "Greater" | "Equal" as test:
            return g.add("Where", g.add(test, x, np.float32(g.draw.randint(-3, 3))), x, np.float32(-5))
        case op_type:
            return g.add(op_type, x)


def reduce(g, x):
    op_type = g.draw.choice(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp"])
    return g.add(op_type, x, g.axes(x), keepdims=g.draw.flag(), exact=op_type in ("ReduceMax", "ReduceMin"))


def normalise(g, x):
    axis = g.axis(x)
    match g.draw.choice(["Softmax", "LogSoftmax", "LayerNormalization", "InstanceNormalization", "CumSum"]):
        case "LayerNormalization" as op_type:
            return g.add(op_type, x, g.draw.array(x.shape[axis:]), axis=axis, epsilon=0.01, exact=False)
        case "InstanceNormalization" as op_type:
            require(x.rank > 2)
            return g.add(op_type, x, *(g.draw.array(x.shape[1:2]) for _ in "sb"), epsilon=0.01, exact=False)
        case "CumSum":
            return g.add("CumSum", x, np.int64(axis), reverse=g.draw.flag(), exclusive=g.draw.flag(), exact=False)
        case op_type:
            return g.add(op_type, x, axis=axis, exact=False)


def matmul(g, x):
    require(x.rank > 1)
    n = g.draw.choice(EXTENTS)
    match g.draw.randrange(3):
        case 0:
            return g.add("MatMul", x, g.input([*x.shape[:-2], x.shape[-1], n]), exact=False)
        case 1:
            return g.add("MatMul", g.weights(n, x.shape[-2]), x, exact=False)
    return g.add("MatMul", x, np.ascontiguousarray(g.weights(n, x.shape[-1]).T), exact=False)


def _window(g, x):
    """An image, and the attributes of a window that fits it."""
    x = x if x.rank in (3, 4) else reshape(g, x, g.draw.choice([3, 4]))
    require(min(x.shape[1:]))
    taps = [min(g.draw.choice([1, 2, 3, 3, 3, 5]), n) for n in x.shape[2:]]
    pads = [g.draw.randint(0, k // 2) for k in taps * 2]
    return x, {"kernel_shape": taps, "pads": pads, "strides": [g.draw.choice([1, 1, 1, 2]) for _ in taps]}


def conv(g, x):
    x, window = _window(g, x)
    channels, taps = x.shape[1], window["kernel_shape"]
    groups = g.draw.choice([1, 1, 1, channels, math.gcd(channels, 2)])
    filters = groups * g.draw.choice([1, 2] if groups > 2 else [1, 3, 8, 9, 16])
    require(channels * filters <= 4096)
    bias = g.draw.maybe(g.draw.array([filters]))
    if g.draw.randrange(5) == 0:
        weights = g.weights(channels, filters // groups, *taps)
        return g.add("ConvTranspose", x, weights, bias, group=groups, exact=False, **window)
    gaps = [g.draw.choice([1, 1, 2]) if 2 * k <= n else 1 for k, n in zip(taps, x.shape[2:], strict=True)]
    weights = g.weights(filters, channels // groups, *taps)
    return g.add("Conv", x, weights, bias, group=groups, dilations=gaps, exact=False, **window)


def pool(g, x):
    x, window = _window(g, x)
    if g.draw.flag():
        return g.add("MaxPool", x, **window)
    return g.add("AveragePool", x, count_include_pad=g.draw.flag(), exact=False, **window)


MOVES = (reshape, reshuffled, transpose, sliced) * 3 + (pad, pad, concat, split, repeat, gather, shuffle_pixels, resize)
MAPS = (unary, binary, binary, step)
REDUCTIONS = (reduce, reduce, normalise, matmul, conv, conv, pool)


def random_case(seed):
    g = Drawing(seed)
    while math.prod(shape := g.draw.choices(EXTENTS, k=g.draw.randint(2, 4))) > MOST_ELEMENTS // 2:
        pass
    outputs = grown_from(g, g.input(shape))
    return Case(build(g.nodes, g.inputs, outputs, g.constants, OPSET), g.inputs)


def grown_from(g, x, moves=MOVES):
    """The names of the outputs."""
    made = []
    for _ in range(g.draw.choice([1, 1, 2])):
        families = [g.draw.choice([moves, moves, moves, MAPS]) for _ in range(g.draw.randint(1, 4))]
        families += [g.draw.choice([REDUCTIONS, REDUCTIONS, REDUCTIONS, moves]), *[MAPS] * g.draw.flag()]
        for family in families:
            x = grown(g, x, family)
            made.append(x)
    return dict.fromkeys([x.name, *([g.draw.choice(made).name] if g.draw.randrange(4) == 0 else [])])


def grown(g, x, family):
    """The result of one of the family's operators, or of a reshape if none that is tried fits."""
    for operator in (*g.draw.choices(family, k=8), reshape):
        before = list(g.nodes), dict(g.inputs), dict(g.constants), list(g.values)
        try:
            g.values.append(operator(g, x))
            break
        except Unfit:
            g.nodes, g.inputs, g.constants, g.values = before
    return g.values[-1]
