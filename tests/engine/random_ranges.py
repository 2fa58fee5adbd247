"""Random ONNX graphs whose sizes vary, with the shape arithmetic that an exporter would write for them.

A graph is drawn for a few trials at once: the least sizes, the greatest, and awkward ones. ONNX Runtime must run each.
"""

import math
import operator

import numpy as np
import onnx
from onnx import helper

from tests.engine import random_graphs
from tests.engine.importers.onnx.models import build
from tests.engine.importers.onnx.ranged import RUNTIME_ERRORS, Ranged, session_for
from tests.engine.random_graphs import EXTENTS, MOST_ELEMENTS, OPSET, Drawing, Unfit, Value, require

TRIALS = 4
_AWKWARD = (1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 25, 33)


def _arithmetic(op_type, operation, *, swap=False):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        pair = (other, self) if swap else (self, other)
        return varying(map(operation, *map(in_trials, pair)), (op_type, *pair))

    return method


class Varying(int):
    """An extent in each trial, and the operator and operands that give it. As a number, it is the least of them."""

    __add__ = __radd__ = _arithmetic("Add", operator.add)
    __mul__ = __rmul__ = _arithmetic("Mul", operator.mul)
    __sub__, __rsub__ = _arithmetic("Sub", operator.sub), _arithmetic("Sub", operator.sub, swap=True)


def varying(trials, origin):
    if len(set(trials := tuple(trials))) == 1:
        return trials[0]
    extent = Varying(min(trials))
    extent.trials, extent.origin = trials, origin
    return extent


def in_trials(extent):
    return extent.trials if isinstance(extent, Varying) else (extent,) * TRIALS


class RangedDrawing(Drawing):
    def __init__(self, seed):
        super().__init__(f" in ranges {seed}")
        self.labels, self.dimensions = {}, {}

    def input(self, shape):
        """A dimension that must agree with another mostly has its name."""
        name, labels = f"x{len(self.inputs)}", []
        for d, extent in enumerate(shape):
            known = [label for label, trials in self.labels.items() if trials == in_trials(extent)]
            labels.append(known[0] if known and self.draw.randrange(3) else f"n{len(self.labels)}")
            if isinstance(extent, Varying):
                self.labels[labels[d]] = extent.trials
        self.inputs[name] = np.zeros((), np.float32)
        self.dimensions[name] = [x if isinstance(n, Varying) else n for x, n in zip(labels, shape, strict=True)]
        self.values.append(Value(name, self.shape_of(name), exact=True))
        return self.values[-1]

    def case(self, outputs):
        model = build(self.nodes, {}, outputs, self.constants, OPSET)
        declared = (helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, self.dimensions[x]) for x in self.inputs)
        model.graph.input.extend(declared)
        used = {x: self.labels[x] for name in self.inputs for x in self.dimensions[name] if x in self.labels}
        ranges = {label: range(min(trials), max(trials) + 1) for label, trials in used.items()}
        return Ranged(model, ranges, list(zip(*used.values(), strict=True)))

    def shape_of(self, name):
        case = self.case([name])
        require(all(math.prod(x) <= MOST_ELEMENTS for sizes in case.sizes() for x in case.shapes(sizes).values()))
        try:
            session = session_for(case.model)
            feeds = (dict(zip(self.inputs, case.inputs(sizes), strict=True)) for sizes in case.sizes())
            results = [session.run(None, feed)[0] for feed in feeds]
        except RUNTIME_ERRORS:
            raise Unfit from None
        shapes = [result.shape for result in results]
        require(all(np.isfinite(result).all() for result in results))  # as the largest of no elements is not
        require(0 < max(map(math.prod, shapes)) <= MOST_ELEMENTS)
        return tuple(varying(trials, ("Shape", name, d)) for d, trials in enumerate(zip(*shapes, strict=True)))

    def factors(self, shape):
        yield from super().factors([n for n in shape if not isinstance(n, Varying)])
        yield from (n for n in shape if isinstance(n, Varying))

    def name_of(self, operand):
        if isinstance(operand, list) and any(isinstance(n, Varying) for n in operand):
            return self.node("Concat", *map(self.size, operand), axis=0)
        return super().name_of(operand)

    def size(self, extent):
        """The name of a vector that holds it."""
        match getattr(extent, "origin", None):
            case None:
                return self.name_of([extent])
            case ("Shape", name, d):
                return self.node("Gather", self.node("Shape", name), self.name_of([d]))
            case (op_type, *operands):
                return self.node(op_type, *map(self.size, operands))

    def node(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [name := f"s{len(self.nodes)}"], **attributes))
        return name

    def scaled(self, extent):
        """A vector that holds some share of it, worked out in floats."""
        share = self.name_of(np.float32(self.draw.choice([0.3, 0.5, 0.7, 1.5])))
        real = self.node("Mul", self.node("Cast", self.size(extent), to=onnx.TensorProto.FLOAT), share)
        whole = self.node(self.draw.choice(["Ceil", "Ceil", "Floor", "Round"]), real)
        return Value(self.node("Cast", whole, to=onnx.TensorProto.INT64), (1,), exact=True)


def merge(g, x):
    first = g.axis(x)
    return g.add("Reshape", x, [*[0] * first, -1, *x.shape[first + g.draw.randint(1, 3) :]])


def share(g, x):
    axis = g.axis(x)
    return g.add("Slice", x, [0], g.scaled(x.shape[axis]), [axis])


def pad_to_multiple(g, x):
    axis, multiple = g.axis(x), g.draw.choice([2, 3, 4, 8])
    missing = g.node("Mod", g.size(0 - x.shape[axis]), g.name_of([multiple]))
    amounts = Value(g.node("Concat", g.name_of([0]), missing, axis=0), (2,), exact=True)
    x = g.add("Pad", x, amounts, None, [axis], mode=g.draw.choice(["constant", "edge"]))
    return g.add("Reshape", x, [*x.shape[:axis], -1, multiple, *x.shape[axis + 1 :]]) if g.draw.flag() else x


def resize_to(g, x):
    require(x.rank == 4)
    mode, way = (
        g.draw.choice(["nearest", "linear", "cubic"]),
        g.draw.choice(["half_pixel", "align_corners", "asymmetric"]),
    )
    sizes = [*x.shape[:2], *(g.draw.choice([n + 3, 2 * n, 2 * n - 1, 7]) for n in x.shape[2:])]
    target = [None, sizes] if g.draw.flag() else [np.float32([1, 1, *g.draw.choices([0.6, 1.5, 2.5], k=2)])]
    return g.add("Resize", x, None, *target, mode=mode, coordinate_transformation_mode=way, exact=mode == "nearest")


def add_positions(g, x):
    require(x.rank)
    count = g.node("Squeeze", g.size(x.shape[-1]))
    positions = g.node("Range", g.name_of(np.int64(0)), count, g.name_of(np.int64(1)))
    return g.add("Add", x, g.add("Gather", g.draw.array([64]), Value(positions, x.shape[-1:], exact=True)))


MOVES = (*random_graphs.MOVES, merge, merge, share, pad_to_multiple, resize_to, add_positions)


def random_ranged_case(seed):
    g = RangedDrawing(seed)
    while True:
        shape = g.draw.choices(EXTENTS, k=g.draw.randint(2, 4))
        for d in g.draw.sample(range(len(shape)), g.draw.randint(1, 2)):
            least, most = g.draw.choice([0, 1, 1, 1, 2, 5]), g.draw.choice([6, 19, 37, 64])
            awkward = g.draw.choices([n for n in _AWKWARD if least <= n <= most], k=TRIALS - 2)
            shape[d] = varying([least, most, *awkward], None)
        if max(in_trials(math.prod(shape))) <= MOST_ELEMENTS // 2:
            return g.case(random_graphs.grown_from(g, g.input(shape), MOVES))
