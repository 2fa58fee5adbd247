"""Faults that users have reported against other compilers: each one's whole kind, with generated cases."""

import itertools
import math

import numpy as np
from onnx import helper

from tests.engine.importers.onnx.generated import FLOATS, INTEGERS, generated
from tests.engine.importers.onnx.models import Case, Constant, build, one_node


def windows(draw, *, modes=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")):
    """Spatial extents, and attributes of windows that fit in them."""
    rank, mode = draw.choice([1, 2, 2, 3]), draw.choice(modes)
    sizes, dilations = draw.sizes(rank), draw.sizes(rank, 1, draw.choice([1, 2]))
    extents = [(size - 1) * dilation + draw.randint(1, 6) for size, dilation in zip(sizes, dilations, strict=True)]
    attributes = {"kernel_shape": sizes, "strides": draw.sizes(rank, 1, 3), "dilations": dilations, "auto_pad": mode}
    if mode == "NOTSET":
        attributes["pads"] = [draw.randint(0, size - 1) for size in sizes * 2]
    return extents, attributes


def coverage(extents, attributes):
    """By the specification's formulas: for each dimension and position, the indices of the taps before the overhang."""
    result, rank = [], len(extents)
    for d, extent in enumerate(extents):
        size, stride, dilation = (attributes[name][d] for name in ("kernel_shape", "strides", "dilations"))
        span, pads = (size - 1) * dilation + 1, attributes.get("pads", [0] * 2 * rank)
        before, after = pads[d], pads[rank + d]
        if attributes["auto_pad"].startswith("SAME"):
            total = max((math.ceil(extent / stride) - 1) * stride + span - extent, 0)
            before = total // 2 if attributes["auto_pad"] == "SAME_UPPER" else total - total // 2
            after = total - before
        rounding = math.ceil if attributes.get("ceil_mode") else math.floor
        starts = [k * stride - before for k in range(rounding((extent + before + after - span) / stride + 1))]
        result.append([[i for i in range(s, s + span, dilation) if i < extent + after] for s in starts if s < extent])
    return result


def slide(x, attributes, channels, fold):
    """`fold(elements, their taps, taps with padding)` at each position, where elements are (batch, channel, tap)."""
    covered = coverage(x.shape[2:], attributes)
    y = np.zeros((len(x), channels, *map(len, covered)))
    for position in np.ndindex(y.shape[2:]):
        taps = list(itertools.product(*(enumerate(covered[d][p]) for d, p in enumerate(position))))
        real = [tap for tap in taps if all(0 <= i < n for (_, i), n in zip(tap, x.shape[2:], strict=True))]
        offsets, places = (tuple(np.array(real, int).reshape(-1, len(covered), 2)[..., k].T) for k in (0, 1))
        y[:, :, *position] = fold(x[:, :, *places].astype(float), offsets, len(taps))
    return y.astype(x.dtype)


@generated
def test_average_pool_counts_padding_but_never_overhang(draw):
    extents, attributes = windows(draw, modes=("NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER"))
    attributes |= {"ceil_mode": draw.flag() if "pads" in attributes else 0, "count_include_pad": draw.flag()}
    x = draw.array([*draw.sizes(2, 1, 3), *extents], draw.choice(FLOATS))

    def mean(elements, _, taps):
        with np.errstate(invalid="ignore"):
            return elements.sum(-1) / (taps if attributes["count_include_pad"] else elements.shape[-1])

    return one_node("AveragePool", x, **attributes, expected=[slide(x, attributes, x.shape[1], mean)])


@generated
def test_max_pool_never_picks_padding(draw):
    extents, attributes = windows(draw)
    attributes["ceil_mode"] = draw.flag() if "pads" in attributes else 0
    dtype = draw.choice([*FLOATS, "int8", "uint8"])
    x = draw.array([*draw.sizes(2, 1, 3), *extents], dtype, *((0, 100) if dtype == "uint8" else (-100, -1)))
    lowest = -np.inf if dtype in FLOATS else np.iinfo(dtype).min
    expected = slide(x, attributes, x.shape[1], lambda elements, *_: elements.max(-1, initial=lowest))
    return one_node("MaxPool", x, **attributes, expected=[expected])


@generated
def test_convolution_puts_odd_padding_on_the_stated_side(draw):
    (extents, attributes), (groups, inputs, outputs), dtype = windows(draw), draw.sizes(3, 1, 3), draw.choice(FLOATS)
    x = draw.array([draw.randint(1, 2), groups * inputs, *extents], dtype)
    w, bias = (
        draw.array([groups * outputs, inputs, *attributes["kernel_shape"]], dtype),
        draw.array([groups * outputs], dtype),
    )

    def dot(elements, offsets, _):
        grouped = elements.reshape(len(x), groups, inputs, -1), w[:, :, *offsets].reshape(groups, outputs, inputs, -1)
        return np.einsum("ngct,gkct->ngk", *grouped).reshape(len(x), -1) + bias

    expected = [slide(x, attributes, len(w), dot)]
    return one_node(
        "Conv", x, Constant(w) if draw.flag() else w, Constant(bias), group=groups, **attributes, expected=expected
    )


@generated
def test_transposed_convolution_honours_output_padding(draw):
    (extents, attributes), (groups, inputs, outputs) = windows(draw), draw.sizes(3, 1, 3)
    extents = [extent + 3 for extent in extents]
    attributes["output_padding"] = [draw.randrange(stride) for stride in attributes["strides"]]
    if attributes["auto_pad"].startswith("SAME"):
        attributes["kernel_shape"] = list(map(max, attributes["kernel_shape"], attributes["strides"]))
    x = draw.array([draw.randint(1, 2), groups * inputs, *extents])
    w = draw.array([groups * inputs, outputs, *attributes["kernel_shape"]])
    return one_node(
        "ConvTranspose", x, Constant(w), draw.maybe(draw.array([groups * outputs])), group=groups, **attributes
    )


@generated
def test_gather_counts_negative_indices_from_the_end(draw):
    x = draw.array(draw.sizes(draw.randint(1, 4), 1, 5), draw.choice([*FLOATS, *INTEGERS, "bool"]))
    axis, kind = draw.randrange(-x.ndim, x.ndim), draw.choice(["Gather", "GatherElements"])
    shape = draw.sizes(draw.randint(0, 2), 0, 3) if kind == "Gather" else list(x.shape)
    indices = draw.array(shape, draw.choice(["int32", "int64"]), -x.shape[axis], x.shape[axis] - 1)
    expected = (np.take if kind == "Gather" else np.take_along_axis)(x, indices, axis)
    return one_node(kind, x, Constant(indices) if draw.random() < 0.3 else indices, axis=axis, expected=[expected])


@generated
def test_integer_division_truncates_and_remainders_take_the_stated_sign(draw):
    dtype, shape = draw.choice(INTEGERS), draw.sizes(2, 1, 9)
    a, b = draw.array(shape, dtype), draw.array(shape[draw.randint(0, 2) :], dtype, -9 * dtype.startswith("int"), 9)
    b = np.where((b == 0) | (b + 1 == 0), 7, b).astype(dtype)
    op_type, attributes, function = draw.choice(
        [
            ("Div", {}, lambda p, q: abs(p) // abs(q) * (1 if (p < 0) == (q < 0) else -1)),
            ("Mod", {}, lambda p, q: p % q),
            ("Mod", {"fmod": 1}, lambda p, q: abs(p) % abs(q) * (1 if p >= 0 else -1)),
        ]
    )
    expected = np.vectorize(function, [object])(a.astype(object), b.astype(object)).astype(dtype)
    return one_node(op_type, a, Constant(b) if draw.flag() else b, **attributes, expected=[expected])


@generated
def test_nan_passes_through_relu_max_min_and_clip(draw):
    dtype, shape = draw.choice(FLOATS), draw.sizes(2, 1, 19)
    a, b = (
        np.where(draw.array(shape) > 0.5, draw.choice([np.nan, np.nan, -np.inf]), draw.array(shape, dtype))
        for _ in "ab"
    )
    low, high = np.array(-0.5, dtype), np.array(0.25, dtype)
    nodes = [
        helper.make_node("Relu", ["a"], ["relu"]),
        helper.make_node("Max", ["a", "b"], ["max"]),
        helper.make_node("Min", ["low", "b", "a"], ["min"]),
        helper.make_node("Clip", ["a", "low", "high"], ["clip"]),
    ]
    inputs = {"a": a, "b": b}
    expected = [np.maximum(a, 0), np.maximum(a, b), np.minimum(np.minimum(a, b), low), np.clip(a, low, high)]
    return Case(build(nodes, inputs, ["relu", "max", "min", "clip"], {"low": low, "high": high}), inputs, expected)


@generated
def test_quantisation_takes_ties_to_even_before_the_zero_point_and_saturates(draw):
    dtype, shape = draw.choice(["int8", "uint8", "int16", "uint16"]), draw.sizes(3, 2, 7)
    axis, limits = draw.randrange(-3, 3), np.iinfo(dtype)
    each = [shape[axis]] if draw.flag() else []
    scale, zero = (2.0 ** draw.array(each, "int32", -3, 3)).astype("float32"), draw.array(each, dtype)
    spread = [-1 if d == axis % 3 else 1 for d in range(3)]
    halves = draw.array(shape, "int32", -2 * limits.max, 2 * limits.max)
    x = (halves / 2 * scale.reshape(spread)).astype("float32")
    rounded = np.vectorize(round)(halves / 2) + zero.reshape(spread).astype(int)
    expected = [np.clip(rounded, limits.min, limits.max).astype(dtype)]
    return one_node("QuantizeLinear", x, Constant(scale), Constant(zero), axis=axis, expected=expected)


@generated
def test_inputs_constants_and_other_outputs_may_be_outputs(draw):
    dtype, shape = draw.choice([*FLOATS, "int8", "int64"]), draw.sizes(draw.randint(0, 3), 0, 4)
    x, stored = draw.array(shape, dtype, -9, 9), draw.array(draw.sizes(draw.randint(0, 2)), dtype, -9, 9)
    nodes = [
        helper.make_node("Neg", ["x"], ["minus"]),
        helper.make_node("Neg", ["stored"], ["folded"]),
        *(helper.make_node("Identity", [name], [f"{name} again"]) for name in ("x", "stored", "minus")),
    ]
    values = {"x": x, "stored": stored, "minus": -x, "folded": -stored}
    values |= {f"{name} again": values[name] for name in ("x", "stored", "minus")}
    outputs = draw.choices(list(values), k=draw.randint(1, 6))
    return Case(build(nodes, {"x": x}, outputs, {"stored": stored}), {"x": x}, [values[name] for name in outputs])


AWKWARD_NAMES = [
    "a.b",
    "a/b",
    "a_b",
    "a:b",
    "0",
    "int",
    "struct",
    "größe",
    "入力",
    "*/ x",
    'q"\\',
    "%s\n",
    "x#1",
    "x",
    "NULL",
]


@generated
def test_any_text_may_be_a_name(draw):
    a, b, total, product, middle = draw.sample(AWKWARD_NAMES, 5)
    inputs = {a: draw.array([5]), b: draw.array([5])}
    nodes = [
        helper.make_node("Sub", [a, b], [middle], name=draw.choice(AWKWARD_NAMES)),
        helper.make_node("Add", [middle, a], [total], name=draw.choice(AWKWARD_NAMES)),
        helper.make_node("Mul", [middle, b], [product], name=draw.choice(AWKWARD_NAMES)),
    ]
    difference = inputs[a] - inputs[b]
    return Case(build(nodes, inputs, [total, product]), inputs, [difference + inputs[a], difference * inputs[b]])


@generated
def test_gemm_broadcasts_its_bias(draw):
    (m, n, k), dtype, turn_a, turn_b = draw.sizes(3, 1, 9), draw.choice(FLOATS), draw.flag(), draw.flag()
    a, b = draw.array([m, k], dtype), draw.array([k, n], dtype)
    c = draw.array(draw.choice([[], [1], [n], [1, n], [m, 1], [m, n], [1, 1]]), dtype)
    alpha, beta = draw.choice([1.0, 0.5, -2.0]), draw.choice([1.0, 0.0, 0.25])
    expected = [(alpha * a.astype(float) @ b.astype(float) + beta * c.astype(float)).astype(dtype)]
    operands = [a.T.copy() if turn_a else a, Constant(b.T if turn_b else b), Constant(c) if draw.flag() else c]
    options = {"alpha": alpha, "beta": beta, "transA": turn_a, "transB": turn_b}
    return one_node("Gemm", *operands, opset=draw.choice([7, 9, 11, 13, 29]), **options, expected=expected)


REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceL1": lambda x, **over: np.sum(abs(x), **over),
    "ReduceL2": lambda x, **over: np.sqrt(np.sum(x * x, **over)),
    "ReduceSumSquare": lambda x, **over: np.sum(x * x, **over),
    "ReduceLogSumExp": lambda x, **over: np.log(np.sum(np.exp(x), **over)),
}


@generated
def test_reductions_take_their_axes_as_each_opset_gives_them(draw):
    op_type, opset, keep = draw.choice(list(REDUCTIONS)), draw.choice([7, 11, 13, 17, 18, 22]), draw.flag()
    x = draw.array(draw.sizes(draw.randint(0, 4)), draw.choice(FLOATS))
    axes = [axis - x.ndim * draw.flag() for axis in draw.sample(range(x.ndim), draw.randint(0, x.ndim))]
    as_input = opset >= (13 if op_type == "ReduceSum" else 18)
    nothing = draw.flag() if as_input else None
    expected = REDUCTIONS[op_type](x.astype(float), axis=tuple(axes) if axes or nothing else None, keepdims=bool(keep))
    options = {"opset": opset, "keepdims": keep, "expected": [np.asarray(expected).astype(x.dtype)]}
    if as_input:
        given = [Constant(axes, "int64")] if axes or draw.flag() else []
        return one_node(op_type, x, *given, noop_with_empty_axes=nothing, **options)
    return one_node(op_type, x, axes=axes or None, **options)


@generated
def test_quantised_layers_use_each_channels_own_scale(draw):
    op_type, (rows, depth, channels) = draw.choice(["MatMul", "Gemm", "Conv", "ConvTranspose"]), draw.sizes(3, 2, 9)
    x_type, w_type = draw.choice(["int8", "uint8"]), draw.choice(["int8", "uint8"])
    x_shape, w_shape, axis, attributes = {
        "MatMul": ([2, rows, depth], [depth, channels], 1, {}),
        "Gemm": ([rows, depth], [channels, depth], 0, {"transB": 1}),
        "Conv": ([1, depth, rows, 5], [channels, depth, 2, 3], 0, {"pads": draw.sizes(4, 0, 1)}),
        "ConvTranspose": ([1, 2 * depth, rows, 3], [2 * depth, channels, 2, 3], 1, {"strides": [2, 2], "group": 2}),
    }[op_type]
    constants = {
        "x_scale": np.float32(0.02),
        "x_zero": draw.array([], x_type),
        "w": draw.array(w_shape, w_type),
        "w_scale": draw.array([channels], "float32", 0.001, 0.1),
        "w_zero": draw.array([channels], w_type) * np.dtype(w_type).type(draw.flag()),
    }
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "x_scale", "x_zero"], ["real_x"]),
        helper.make_node("DequantizeLinear", ["w", "w_scale", "w_zero"], ["real_w"], axis=axis),
        helper.make_node(op_type, ["real_x", "real_w"], ["y"], **attributes),
    ]
    inputs = {"x": draw.array(x_shape, x_type)}
    case = Case(build(nodes, inputs, ["y"], constants), inputs)
    assert all(stage.dtype.is_integer for node in case.graph().nodes for stage in node.dag.stages if stage.reduce_axes)
    return case


@generated
def test_softmax_flattens_from_its_axis_before_opset_13(draw):
    op_type, opset = draw.choice(["Softmax", "LogSoftmax", "Hardmax"]), draw.choice([7, 11, 12, 13, 22])
    x = draw.array(draw.sizes(draw.randint(2, 4)), draw.choice(FLOATS))
    axis = draw.maybe(draw.randrange(-x.ndim, x.ndim))
    first = (axis if axis is not None else 1 if opset < 13 else -1) % x.ndim
    over = {"axis": tuple(range(first, x.ndim)) if opset < 13 else first, "keepdims": True}
    shares = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(**over)
    expected = {"Softmax": shares, "LogSoftmax": np.log(shares), "Hardmax": x == x.max(**over)}[op_type]
    return one_node(op_type, x, opset=opset, axis=axis, expected=[expected.astype(x.dtype)])
