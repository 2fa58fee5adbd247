"""TFLite's float operators in ONNX's terms. The importer has checked each one, and worked out its shapes."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
from onnx import TensorProto

from tilewright.errors import UnsupportedModel
from tilewright.graph.operators import Window
from tilewright.importers.tflite.encoding import round_away
from tilewright.quantizing.tflite.writer import FIRST, Source

Translation = Callable[[Source], None]
OPERATORS: dict[str, Translation] = {}
_SAME = 0


def translates(*names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translation))
        return translation

    return register


def _windows(op: Source, extents: Sequence[int], sizes: Sequence[int]) -> dict[str, Any]:
    windows = [
        Window(size, op.option(f"stride_{axis}"), op.option(f"dilation_{axis}_factor") or 1)
        for size, axis in zip(sizes, "hw", strict=True)
    ]
    if op.option("padding") == _SAME:
        windows = [window.same(extent) for window, extent in zip(windows, extents, strict=True)]
    pads = [window.before for window in windows] + [window.after for window in windows]
    dilations = {"dilations": own} if (own := [window.dilation for window in windows]) != [1, 1] else {}
    return {"kernel_shape": list(sizes), "strides": [window.stride for window in windows], "pads": pads, **dilations}


def _bias(op: Source, position: int) -> list[str]:
    return [op.writer.constant(op.data(position).ravel())] if op.has(position) else []


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(op: Source) -> None:
    weights = op.data(1).transpose(FIRST if op.operator.name == "CONV_2D" else (3, 0, 1, 2))
    options = _windows(op, op.shape(0)[1:3], weights.shape[2:]) | {"group": op.shape(0)[3] // weights.shape[1]}
    sums = op.writer.node("Conv", op.read(0, True), op.writer.constant(weights), *_bias(op, 2), **options)
    op.give(op.activated(sums), True)


@translates("TRANSPOSE_CONV")
def _transpose_conv(op: Source) -> None:
    weights, extents = op.data(1).transpose(3, 0, 1, 2), np.array(op.result_shape[1:3])
    options = _windows(op, extents.tolist(), weights.shape[2:])
    before = np.array(options["pads"][:2])
    after = (np.array(op.shape(2)[1:3]) - 1) * options["strides"] + weights.shape[2:] - extents - before
    if (-after >= options["strides"]).any():
        raise UnsupportedModel("its result is larger than its input can fill")
    options |= {"pads": [*before.tolist(), *np.maximum(after, 0).tolist()]}
    options |= {"output_padding": np.maximum(-after, 0).tolist()}
    sums = op.writer.node("ConvTranspose", op.read(2, True), op.writer.constant(weights), *_bias(op, 3), **options)
    op.give(op.activated(sums), True)


@translates("FULLY_CONNECTED")
def _fully_connected(op: Source) -> None:
    (columns, depth), x = op.shape(1), op.read(0)
    rows = math.prod(op.shape(0)) // depth
    x = x if op.shape(0) == (rows, depth) else op.writer.reshaped(x, (rows, depth))
    op.give_shaped(op.activated(op.writer.node("Gemm", x, op.read(1), *_bias(op, 2), transB=1)), (rows, columns))


@translates("BATCH_MATMUL")
def _batch_matmul(op: Source) -> None:
    def operand(position: int, flag: str) -> str:
        rank = len(op.shape(position))
        if not op.option(flag):
            return op.read(position)
        if (data := op.writer.data(op.operator.inputs[position])) is not None:
            return op.writer.constant(data.mT)
        return op.writer.node("Transpose", op.read(position), perm=[*range(rank - 2), rank - 1, rank - 2])

    op.give(op.writer.node("MatMul", operand(0, "adj_x"), operand(1, "adj_y")))


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(op: Source) -> None:
    options = _windows(op, op.shape(0)[1:3], (op.option("filter_height"), op.option("filter_width")))
    kind = "MaxPool" if op.operator.name == "MAX_POOL_2D" else "AveragePool"
    op.give(op.activated(op.writer.node(kind, op.read(0, True), **options)), True)


def _reduce(kind: str, op: Source) -> None:
    shape = op.shape(0)
    axes = sorted({int(axis) % len(shape) for axis in op.data(1).flat})
    if kind == "ReduceMean" and len(shape) == 4 and axes == [1, 2]:
        means = op.writer.node("GlobalAveragePool", op.read(0, True))
        return op.give(means, True) if op.option("keep_dims") else op.give_shaped(means, ())
    first = op.is_first
    listed = op.writer.integers([op.axis(axis, first, len(shape)) for axis in axes])
    options = {"keepdims": int(op.option("keep_dims")), "noop_with_empty_axes": 1}
    return op.give(op.writer.node(kind, op.read(0, first), listed, **options), first)


@translates("ARG_MAX", "ARG_MIN")
def _arg_extreme(op: Source) -> None:
    kind = "ArgMax" if op.operator.name == "ARG_MAX" else "ArgMin"
    best = op.writer.node(kind, op.read(0), axis=op.data(1).item(), keepdims=0)
    op.give(op.writer.node("Cast", best, to=op.writer.element_type(op.operator.outputs[0])))


@translates("SOFTMAX", "LOG_SOFTMAX")
def _softmax(op: Source) -> None:
    first, is_log = op.is_first, op.operator.name == "LOG_SOFTMAX"
    x = op.read(0, first)
    if not is_log and op.option("beta") != 1:
        x = op.writer.node("Mul", x, op.writer.constant(op.option("beta"), np.float32))
    op.give(op.writer.node("LogSoftmax" if is_log else "Softmax", x, axis=1 if first else -1), first)


def _map(function: Callable[..., str], op: Source) -> None:
    """`function` takes the operator and its inputs' names."""
    first = op.is_first
    op.give(op.activated(function(op, *(op.read(k, first) for k in range(len(op.operator.inputs))))), first)


def _plain(kind: str, op: Source, *inputs: str) -> str:
    return op.writer.node(kind, *inputs)


def _squared(op: Source, x: str) -> str:
    return op.writer.node("Mul", x, x)


@translates("L2_NORMALIZATION")
def _l2_normalization(op: Source) -> None:
    x, writer = op.read(0), op.writer
    length = writer.node("Max", writer.node("ReduceL2", x, writer.integers([-1])), writer.constant(1e-6, np.float32))
    op.give(writer.node("Div", x, length))


@translates("PRELU")
def _prelu(op: Source) -> None:
    if op.shape(0) != op.result_shape:
        raise UnsupportedModel("its slopes are larger than its input")
    _map(partial(_plain, "PRelu"), op)


@translates("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
def _reshape(op: Source) -> None:
    shape, index = op.shape(0), op.operator.inputs[0]
    lies_alike = len(shape) == 4 and 1 in (shape[3], shape[1] * shape[2]) and (index, False) not in op.writer.held
    op.give(op.writer.reshaped(op.read(0, lies_alike), op.result_shape))


@translates("TRANSPOSE")
def _transpose(op: Source) -> None:
    first = op.is_first
    order = [op.axis(axis, first, len(op.shape(0))) for axis in op.data(1)]
    op.give(op.read(0, first) if order == sorted(order) else op.writer.node("Transpose", op.read(0, first), perm=order))


@translates("CONCATENATION")
def _concatenate(op: Source) -> None:
    axis = op.axis(op.option("axis"), op.is_first, len(op.result_shape))
    _map(lambda _, *parts: op.writer.node("Concat", *parts, axis=axis), op)


@translates("PACK")
def _pack(op: Source) -> None:
    axis = op.option("axis") % len(op.result_shape)
    shape = [1 if d == axis else extent for d, extent in enumerate(op.result_shape)]
    parts = [op.writer.reshaped(op.read(k), shape) for k in range(len(op.operator.inputs))]
    op.give(op.writer.node("Concat", *parts, axis=axis))


@translates("PAD", "PADV2", "MIRROR_PAD")
def _pad(op: Source) -> None:
    first, mirrors = op.is_first or len(op.result_shape) == 4, op.operator.name == "MIRROR_PAD"
    if mirrors and op.option("mode"):
        raise UnsupportedModel("it repeats the edge in its mirror image")
    amounts = op.writer.integers(op.data(1)[list(FIRST) if first else slice(None)].T.ravel().tolist())
    fill = [op.writer.constant(op.data(2).reshape(()))] if op.has(2) else []
    op.give(op.writer.node("Pad", op.read(0, first), amounts, *fill, mode="reflect" if mirrors else "constant"), first)


def _taken(op: Source, position: int, picks: Sequence[range], output: int = 0) -> None:
    """Gives the elements at a range of indices in each dimension."""
    writer, shape = op.writer, op.writer.shape(op.operator.outputs[output])
    is_shaped = shape == tuple(map(len, picks))
    first = is_shaped and len(shape) == 4 and (op.operator.inputs[position], True) in writer.held
    axes = [op.axis(d, first, len(picks)) for d in range(len(picks))]
    stops = [x.stop if x.stop >= 0 else -(2**62) for x in picks]
    lists = [x.start for x in picks], stops, axes, [x.step for x in picks]
    part = writer.node("Slice", op.read(position, first), *map(writer.integers, lists))
    op.give(part if is_shaped else writer.reshaped(part, shape), first, output)


@translates("SLICE")
def _slice(op: Source) -> None:
    _taken(op, 0, [range(start, start + n) for start, n in zip(op.data(1).tolist(), op.result_shape, strict=True)])


@translates("STRIDED_SLICE")
def _strided_slice(op: Source) -> None:
    def masked(name: str, k: int) -> bool:
        return bool(op.option(f"{name}_mask") >> k & 1)

    shape, slices = op.shape(0), list[slice]()
    given = list(zip(*(op.data(position).tolist() for position in (1, 2, 3)), strict=True))
    skipped = len(shape) - sum(not masked("ellipsis", k) and not masked("new_axis", k) for k in range(len(given)))
    for k, (start, stop, step) in enumerate(given):
        if masked("ellipsis", k):
            slices, skipped = slices + [slice(None)] * skipped, 0
        elif masked("shrink_axis", k) and not masked("new_axis", k):
            at = 0 if masked("begin", k) else start % shape[len(slices)]
            slices.append(slice(at, at + 1))
        elif not masked("new_axis", k):
            stop += start * op.option("offset")
            slices.append(slice(None if masked("begin", k) else start, None if masked("end", k) else stop, step))
    _taken(op, 0, [range(n)[own] for n, own in zip(shape, slices + [slice(None)] * skipped, strict=True)])


@translates("SPLIT", "SPLIT_V", "UNPACK")
def _split(op: Source) -> None:
    name, shapes = op.operator.name, list(map(op.writer.shape, op.operator.outputs))
    position = int(name == "SPLIT")
    shape = op.shape(position)
    axis = (op.option("axis") if name == "UNPACK" else op.data(2 - 2 * position).item()) % len(shape)
    sizes = [1 if name == "UNPACK" else own[axis] for own in shapes]
    for output, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        _taken(op, position, [range(end - size, end) if d == axis else range(n) for d, n in enumerate(shape)], output)


@translates("GATHER")
def _gather(op: Source) -> None:
    if op.option("batch_dims"):
        raise UnsupportedModel("it has batch dimensions")
    indices = op.writer.node("Cast", op.read(1), to=TensorProto.INT64)
    op.give(op.writer.node("Gather", op.read(0), indices, axis=op.option("axis")))


def _resized(op: Source, mode: str, coordinates: str, **options: str) -> str:
    sizes, options["coordinate_transformation_mode"] = [op.result_shape[d] for d in FIRST], coordinates
    return op.writer.node("Resize", op.read(0, True), "", "", op.writer.integers(sizes), mode=mode, **options)


@translates("RESIZE_BILINEAR")
def _bilinear(op: Source) -> None:
    corners, halves = op.option("align_corners"), op.option("half_pixel_centers")
    if corners and halves:
        raise UnsupportedModel("it aligns both corners and centres")
    op.give(_resized(op, "linear", "align_corners" if corners else "half_pixel" if halves else "asymmetric"), True)


@translates("RESIZE_NEAREST_NEIGHBOR")
def _nearest(op: Source) -> None:
    """The formats round a coordinate differently, so only plain repeats are left to Resize."""
    corners, picks, repeats = op.option("align_corners"), [], True
    for old, new in zip(op.shape(0)[1:3], op.result_shape[1:3], strict=True):
        scale = np.float32(old - 1) / np.float32(new - 1) if corners and new > 1 else np.float32(old) / np.float32(new)
        centres = (np.arange(new, dtype=np.float32) + 0.5 * op.option("half_pixel_centers")) * scale
        picks.append(np.minimum(round_away(centres) if corners else centres, old - 1).astype(int).tolist())
        repeats &= picks[-1] == np.arange(old).repeat(new // old).tolist()
    if repeats:
        return op.give(_resized(op, "nearest", "asymmetric", nearest_mode="floor"), True)
    rows = op.writer.node("Gather", op.read(0, True), op.writer.integers(picks[0]), axis=2)
    return op.give(op.writer.node("Gather", rows, op.writer.integers(picks[1]), axis=3), True)


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(op: Source) -> None:
    kind = "DepthToSpace" if op.operator.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    op.give(op.writer.node(kind, op.read(0, True), blocksize=op.option("block_size")), True)


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(op: Source) -> None:
    """Step by step, as products and activations that each get their own scale. Its gates are i, f, c and o."""
    if not op.has(1) or any(map(op.has, (9, 10, 11, 16, 20, 21, 22, 23))):
        raise UnsupportedModel("it has coupled gates, peepholes, a projection or layer normalisation")
    writer, node, axis = op.writer, op.writer.node, 0 if op.option("time_major") else 1
    (*outer, depth), cells = op.shape(0), op.shape(1)[0]
    weights, recurrent, bias = (writer.constant(np.concatenate([*map(op.data, range(k, k + 4))])) for k in (1, 5, 12))
    rows = node("Gemm", writer.reshaped(op.read(0), (-1, depth)), weights, bias, transB=1)
    rows, hidden, cell, results = writer.reshaped(rows, (*outer, 4 * cells)), "", "", []

    def part(name: str, start: int, count: int, along: int) -> str:
        return node("Slice", name, *(writer.integers([x]) for x in (start, start + count, along)))

    for step in range(outer[axis]):
        gates = writer.reshaped(part(rows, step, 1, axis), (-1, 4 * cells))
        gates = node("Add", gates, node("Gemm", hidden, recurrent, transB=1)) if hidden else gates

        def gate(k: int, gates: str = gates) -> str:
            own = part(gates, k * cells, cells, 1)
            return op.activated(own) if k == 2 else node("Sigmoid", own)

        fresh = node("Mul", gate(0), gate(2))
        cell = node("Add", node("Mul", gate(1), cell), fresh) if cell else fresh
        cell = op.clipped(cell, -limit, limit) if (limit := op.option("cell_clip")) > 0 else cell
        hidden = node("Mul", gate(3), op.activated(cell))
        results.append(writer.reshaped(hidden, [1 if d == axis else n for d, n in enumerate(op.result_shape)]))
    op.give(node("Concat", *results, axis=axis))


_NAMED_ALIKE = "ABS ADD CEIL COS DIV ELU EXP FLOOR LOG MUL NEG POW RELU ROUND SIN SQRT SUB TANH"
_SAME_IN_ONNX = {"LOGISTIC": "Sigmoid", "HARD_SWISH": "HardSwish", "MAXIMUM": "Max", "MINIMUM": "Min"}
_SAME_IN_ONNX |= {name: name.title() for name in _NAMED_ALIKE.split()}
_MAPS: dict[str, Callable[..., str]] = {
    **{name: partial(_plain, kind) for name, kind in _SAME_IN_ONNX.items()},
    "ADD_N": lambda op, *terms: reduce(partial(op.writer.node, "Add"), terms),
    "CAST": lambda op, x: op.writer.node("Cast", x, to=op.writer.element_type(op.operator.outputs[0])),
    "GELU": lambda op, x: op.writer.node("Gelu", x, approximate="tanh" if op.option("approximate") else "none"),
    "LEAKY_RELU": lambda op, x: op.writer.node("LeakyRelu", x, alpha=float(op.option("alpha"))),
    "RELU6": lambda op, x: op.clipped(x, 0, 6),
    "RELU_0_TO_1": lambda op, x: op.clipped(x, 0, 1),
    "RELU_N1_TO_1": lambda op, x: op.clipped(x, -1, 1),
    "RSQRT": lambda op, x: op.writer.node("Reciprocal", op.writer.node("Sqrt", x)),
    "SQUARE": _squared,
    "SQUARED_DIFFERENCE": lambda op, a, b: _squared(op, op.writer.node("Sub", a, b)),
}
_FOLDS = {"MEAN": "Mean", "SUM": "Sum", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min"}
OPERATORS |= {name: partial(_map, function) for name, function in _MAPS.items()}
OPERATORS |= {name: partial(_reduce, f"Reduce{kind}") for name, kind in _FOLDS.items()}
OPERATORS["TILE"] = lambda op: op.give(op.writer.node("Tile", op.read(0), op.writer.integers(op.data(1).tolist())))
