"""Random ONNX networks that split their channels and join them again, as detectors do."""

import numpy as np

from tests.engine.importers.onnx.models import Case, build
from tests.engine.importers.onnx.ranged import Ranged
from tests.engine.random_graphs import MOST_ELEMENTS, OPSET, Drawing, grown, require


def conv(g, x):
    taps = g.draw.choice([1, 1, 3])
    weights = g.weights(g.draw.choice([16, 16, 32, 32, 24]), x.shape[1], taps, taps)
    return g.add("Relu", g.add("Conv", x, weights, pads=[taps // 2] * 4, exact=False))


def pool(g, x):
    return g.add("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, exact=False)


def part(g, x):
    require(x.shape[1] > 16)
    if g.draw.flag():
        return g.add("Slice", x, [g.draw.choice([0, 5, 16])], [x.shape[1] - g.draw.choice([0, 0, 3])], [1])
    x = g.add("Split", x, [16, x.shape[1] - 16], axis=1, results=2)
    other = next(name for name in g.nodes[-1].output if name != x.name)
    g.values.append(x._replace(name=other, shape=g.shape_of(other)))
    return x


def residual(g, x):
    return g.add("Add", x, g.draw.choice([value for value in g.values if value.shape == x.shape]))


def head(g, maps):
    """Each map's positions in a row, all joined, and then taken apart by channels."""
    rows = [g.add("Reshape", g.add("Conv", x, g.weights(12, x.shape[1], 1, 1)), [0, 12, -1]) for x in maps]
    joined = g.add("Concat", *rows, axis=2, exact=False)
    bins, scores = (g.add("Slice", joined, [start], [stop], [1]) for start, stop in ((0, 8), (8, 12)))
    bins = g.add("Transpose", g.add("Reshape", bins, [0, 2, 4, -1]), perm=[0, 2, 1, 3])
    return [g.add("Softmax", bins, axis=1), g.add("Sigmoid", scores)]


def random_branching_case(seed):
    g = Drawing(seed)
    batch = g.draw.choice([1, 1, 2])
    x = grown(g, g.input([batch, 16, 10 // batch, g.draw.randint(9, 11)]), [conv])
    for _ in range(g.draw.randint(1, 2)):
        start = len(g.values) - 1
        for _ in range(g.draw.randint(1, 3)):
            x = grown(g, g.draw.choice([x, x, g.values[start]]), [conv, conv, conv, pool, part, part, residual])
        others = g.values[start:] if g.draw.randrange(3) else g.draw.choices(g.values, k=2)
        while sum(np.prod(value.shape) for value in others) > MOST_ELEMENTS:
            others = others[1:]
        g.values.append(g.add("Concat", *others, axis=1))
        x = grown(g, g.values[-1], [conv])
    outputs = head(g, [x, g.draw.choice(g.values)]) if g.draw.randrange(3) == 0 else [x]
    outputs += [g.draw.choice(g.values[1:])] * (g.draw.randrange(4) == 0)
    return Case(build(g.nodes, g.inputs, dict.fromkeys(x.name for x in outputs), g.constants, OPSET), g.inputs)


def random_ranged_branching_case(seed):
    model = random_branching_case(seed).model
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    dimensions[0].dim_param, dimensions[3].dim_param = "batch", "width"
    return Ranged(model, {"batch": range(1, 3), "width": range(1, 14)}, [(1, 1), (2, 13), (1, 7)])
