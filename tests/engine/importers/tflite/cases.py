"""Small models for every operator, in every arithmetic that it has, with drawn weights and scales."""

import os
import struct
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from flatbuffers import flexbuffers

from tests.engine.importers.tflite.files import Net, Op, Slot, constant

rng = np.random.default_rng(int(os.environ.get("TILEWRIGHT_SEED", "0")))
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass
class Case:
    nets: list
    micro: bool = True
    """Whether TFLite Micro has the kernel. If so, integers equal its results."""
    litert: int | None = 0
    """How many steps LiteRT's reference kernel may be away; None if it has none."""
    optimized: bool = False
    """Whether to take LiteRT's optimised kernel, because its reference one is wrong."""


CASES = {}


def add(label, name, inputs, outputs, table=None, *, micro=True, litert=0, optimized=False, **options):
    op = Op(name, inputs, outputs if isinstance(outputs, list) else [outputs], (table, options) if table else ())
    assert f"{name}-{label}" not in CASES
    CASES[f"{name}-{label}"] = Case([Net([op])], micro, litert, optimized)


def data(shape, dtype, reach=4.0, zero=None, **rest):
    """A tensor whose quantised values span about ±reach."""
    if dtype not in ("int8", "uint8", "int16"):
        return Slot(tuple(shape), dtype, **rest)
    scale = reach * rng.uniform(0.8, 1.25) / (32768 if dtype == "int16" else 128)
    if zero is None:
        zero = 0 if dtype == "int16" else int(rng.integers(-40, 40)) + 128 * (dtype == "uint8")
    return Slot(tuple(shape), dtype, scale, zero, **rest)


def like(slot, shape=None):
    return replace(slot, shape=slot.shape if shape is None else tuple(shape), data=None, span=None)


def drawn(slot):
    return replace(slot, data=slot.random(rng))


def weights(shape, kind, axis=None, reach=0.5):
    """`kind` is the activations' type, or "hybrid". With an axis, there is a scale for each channel."""
    if kind == "float32":
        return drawn(Slot(shape, span=(-reach, reach)))
    if kind == "uint8":
        return drawn(data(shape, kind, reach))
    scale = reach / 127 * rng.uniform(0.3, 1, () if axis is None else shape[axis])
    return drawn(Slot(shape, "int8", scale, axis=axis or 0, span=(-127, 127)))


def bias(count, x, w, dtype=None):
    if x.dtype == "float32":
        return drawn(Slot((count,), span=(-1, 1)))
    scale = np.float32(x.scale) * np.float32(w.scale)
    steps = rng.uniform(-1, 1, count) / scale
    return constant(steps, dtype or ("int64" if x.dtype == "int16" else "int32"), scale=scale)


def activations(kind):
    return "float32" if kind == "hybrid" else kind


def extent(size, span, stride, padding):
    return -(-(size - (span - 1) * padding) // stride)


KINDS = ("float32", "int8", "int16", "uint8", "hybrid")
IN_MICRO = KINDS[:3]
GEOMETRIES = [  # size, stride, dilation, padding, activation
    ((3, 3), (1, 1), (1, 1), SAME, RELU),
    ((4, 2), (2, 3), (1, 1), SAME, 0),
    ((2, 3), (1, 1), (3, 2), SAME, RELU6),
    ((3, 1), (2, 1), (1, 1), VALID, RELU_N1_TO_1),
]

for kind, (n, (size, stride, dilation, padding, activation)) in product(KINDS, enumerate(GEOMETRIES)):
    dtype, spans = activations(kind), [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    out = [extent(*values, padding) for values in zip((9, 8), spans, stride, strict=True)]
    common = {"micro": kind in IN_MICRO, "padding": padding, "strideH": stride[0], "strideW": stride[1]}
    common["fusedActivationFunction"] = activation
    spread = {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    x = data((2, 9, 8, 6), dtype)
    w = weights((10, *size, 3 if n == 1 and kind != "uint8" else 6), kind, None if n == 3 else 0)
    add(f"{kind}-{n}", "CONV_2D", [x, w, bias(10, x, w)], data((2, *out, 10), dtype, 8), "Conv2D", **common, **spread)
    w = weights((1, *size, 6 * (1 + n % 2)), kind, 3)
    y, spread["depthMultiplier"] = data((2, *out, w.shape[3]), dtype), 1 + n % 2
    add(f"{kind}-{n}", "DEPTHWISE_CONV_2D", [x, w, bias(w.shape[3], x, w)], y, "DepthwiseConv2D", **common, **spread)
    if n != 2:
        x, w = data((2, *out, 5), dtype), weights((4, *size, 5), kind, 0)
        inputs = [constant([2, 9, 8, 4]), w, x, bias(4, x, w)][: 3 if n == 3 else 4]
        add(f"{kind}-{n}", "TRANSPOSE_CONV", inputs, data((2, 9, 8, 4), dtype), "TransposeConv", **common)
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")[: 3 if kind == "float32" else 2 * (kind == dtype)]:
        x = data((2, 9, 8, 6), dtype)
        y = like(x, (2, *(extent(*values, padding) for values in zip((9, 8), size, stride, strict=True)), 6))
        add(f"{kind}-{n}", name, [x], y, "Pool2D", filterHeight=size[0], filterWidth=size[1], **common)

x, w = data((1, 4, 5, 6, 3), "float32"), weights((2, 3, 2, 3, 4), "float32")
options = {"padding": SAME, "strideD": 1, "strideH": 2, "strideW": 1}
add("float32", "CONV_3D", [x, w, bias(4, x, w)], data((1, 4, 3, 6, 4), "float32"), "Conv3D", micro=False, **options)

# Multipliers from far below 2**-31 to above one, side by side, and biases near the ends of int32.
x, scales = data((1, 6, 6, 4), "int8", 128), 2.0 ** np.linspace(-36, 2, 96)
for label, count in (("tiny", 80), ("mixed", 96)):
    w = drawn(Slot((count, 1, 1, 4), "int8", scales[:count], span=(-2, 2)))
    offsets = np.clip(rng.uniform(-60, 60, count) / scales[:count], -2.1e9, 2.1e9)
    inputs = [x, w, constant(offsets, scale=np.float32(x.scale) * np.float32(w.scale))]
    add(label, "CONV_2D", inputs, data((1, 6, 6, count), "int8", 128), "Conv2D", strideH=1, strideW=1)

# Sums on the edge between two results, which tell a multiplier worked out in float32 from one in float64.
for name, (dtype, axis) in product(("CONV_2D", "FULLY_CONNECTED"), (("int8", None), ("int8", 0), ("uint8", None))):
    ones = (1, 1) if name == "CONV_2D" else ()
    x, w = data((1, *ones, 1), dtype), weights((600, *ones, 1), dtype, axis, 4)
    x.span, y = (x.zero, x.zero), data((1, *ones, 600), dtype, 2.0**18)
    scale = np.float32(x.scale) * np.float32(w.scale)
    edges = (rng.integers(-80, 80, 600) + 0.5) * np.float32(y.scale).item() / np.float64(scale) + rng.integers(
        -9, 9, 600
    )
    options = {"table": "Conv2D", "strideH": 1, "strideW": 1} if ones else {"table": "FullyConnected", "litert": 1}
    add(f"edges-{dtype}-{axis}", name, [x, w, constant(edges, scale=scale)], y, micro=dtype == "int8", **options)

for kind, n in product(KINDS, range(3)):
    dtype = activations(kind)
    x, w = data((3, 2, 40), dtype), weights((33, 40), kind, 0 if n == 1 else None)
    inputs = [x, w, bias(33, x, w) if n < 2 else None]
    y = data((3, 2, 33) if n == 2 else (6, 33), dtype, 12)
    options = {"keepNumDims": n == 2, "fusedActivationFunction": n % 2, "asymmetricQuantizeInputs": n > 0}
    add(f"{kind}-{n}", "FULLY_CONNECTED", inputs, y, "FullyConnected", micro=kind in IN_MICRO, litert=1, **options)

x, w = data((4, 2000), "int16"), weights((8, 2000), "int16")
w.data, x.span = np.abs(w.data), (0, 32767)
add("past-int32", "FULLY_CONNECTED", [x, w, bias(8, x, w)], data((4, 8), "int16", 2000), "FullyConnected", litert=1)
x, w = data((4, 40), "int16"), weights((80, 40), "int16")
add(
    "bias-int32",
    "FULLY_CONNECTED",
    [x, w, bias(80, x, w, "int32")],
    data((4, 80), "int16", 12),
    "FullyConnected",
    litert=1,
)
x, w = data((4, 15), "int8"), drawn(Slot((7, 15), "int8", 0.05, span=(-8, 7)))
nibbles = np.append(w.data.ravel(), 0).astype(np.uint8) & 15
w = replace(w, dtype="int4", data=nibbles[::2] | nibbles[1::2] << 4)
add("int4", "FULLY_CONNECTED", [x, w, bias(7, x, w)], data((4, 7), "int8"), "FullyConnected", litert=1)

for kind, (adj_x, adj_y) in product(("float32", "int8", "int16", "hybrid"), product((False, True), repeat=2)):
    dtype, batch = activations(kind), (3,) if kind == "hybrid" else (2, 3)
    a, shape = data((*batch, *(5, 12)[:: -1 if adj_x else 1]), dtype), (12, 7)[:: -1 if adj_y else 1]
    b = weights(shape, kind) if kind == "hybrid" else data((3, *shape) if adj_x else shape, dtype, 1)
    options = {"adjX": adj_x, "adjY": adj_y, "asymmetricQuantizeInputs": adj_y, "micro": kind in IN_MICRO, "litert": 1}
    add(f"{kind}-{adj_x}-{adj_y}", "BATCH_MATMUL", [a, b], data((*batch, 5, 7), dtype, 12), "BatchMatMul", **options)

WIDE = (2, 16, 9, 40)
for dtype, (n, other) in product(("float32", "int8", "int16", "uint8", "int32"), enumerate((WIDE, (16, 1, 40)))):
    for name in ("ADD", "SUB", "MUL", "DIV"):
        a, b = data(WIDE, dtype), data(other, dtype, 3)
        if name == "DIV":
            b.span = (b.zero + 1, 127) if n and dtype != "uint8" else (0 if dtype == "uint8" else -128, b.zero - 1)
            a.span = (a.zero + 32, a.zero + 87) if a.scale else None  # smaller ones overflow the references' shifts
        micro = dtype != "uint8" and (name, dtype) not in (("DIV", "int16"), ("ADD", "int32"))
        options = {"micro": micro, "fusedActivationFunction": n * RELU6}
        options["litert"] = int((name, dtype) == ("DIV", "int16"))
        add(f"{dtype}-{n}", name, [a, b], data(WIDE, dtype, 8), name.title(), **options)
    if dtype != "uint8":
        inputs, litert = [data(WIDE, dtype), data(other, dtype, 3)], None if dtype == "int16" else 0
        inputs[0].span = inputs[1].span = (-100, 100) if dtype == "int32" else None
        add(f"{dtype}-{n}", "SQUARED_DIFFERENCE", inputs, data(WIDE, dtype, 30), litert=litert)
    for name in ("MAXIMUM", "MINIMUM"):
        a = data(WIDE, dtype)
        add(f"{dtype}-{n}", name, [a, like(a, other)], like(a), micro=dtype != "uint8")
for dtype, name in product(
    ("float32", "int8", "int32"), ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
):
    inputs = [data(shape, dtype, span=(-9, 9), zero=3) for shape in (WIDE, (9, 1))]
    add(dtype, name, inputs, Slot(WIDE, "bool"))
for dtype in ("float32", "int8", "uint8"):
    inputs = [data(WIDE, dtype), drawn(data((1, 1, 40), dtype, 1))]
    add(dtype, "PRELU", inputs, data(WIDE, dtype), micro=dtype != "uint8")
for dtype, name, span in product(("float32", "int32"), ("FLOOR_DIV", "FLOOR_MOD"), ((1, 9), (-9, -1))):
    add(
        f"{dtype}{span[0]}",
        name,
        [data((7, 9), dtype), data((9,), dtype, span=span)],
        data((7, 9), dtype),
        micro=dtype == "float32",
    )
for dtype in ("float32", "int32"):
    add(
        dtype,
        "POW",
        [Slot((7, 9), dtype, span=(1, 9)), Slot((9,), dtype, span=(0, 8))],
        Slot((7, 9), dtype),
        micro=False,
    )
x = data((7, 90), "int8", zero=0)
add("int8", "ADD_N", [like(x) for _ in range(3)], data((7, 90), "int8", 9), litert=None)
add("float32", "ADD_N", [Slot((7, 9)) for _ in range(5)], Slot((7, 9)))
for name in ("LOGICAL_AND", "LOGICAL_OR"):
    add("bool", name, [Slot((7, 9), "bool"), Slot((9,), "bool")], Slot((7, 9), "bool"))
add("bool", "LOGICAL_NOT", [Slot((7, 9), "bool")], Slot((7, 9), "bool"))
for name in ("BITWISE_XOR", "RIGHT_SHIFT"):
    add("int32", name, [Slot((7, 9), "int32"), Slot((9,), "int32", span=(0, 20))], Slot((7, 9), "int32"), micro=False)
add("rows", "SELECT", [Slot((7,), "bool"), Slot((7, 9)), Slot((7, 9))], Slot((7, 9)), micro=False)
add("broadcast", "SELECT_V2", [Slot((7, 1), "bool"), Slot((9,)), Slot((7, 9))], Slot((7, 9)))

MANY = (4, 2048)
for name in (
    "ABS",
    "NEG",
    "SQUARE",
    "SIGN",
    "CEIL",
    "FLOOR",
    "ROUND",
    "SIN",
    "COS",
    "ELU",
    "EXP",
    "GELU",
    "HARD_SWISH",
    "LOGISTIC",
    "TANH",
):
    add("float32", name, [Slot((5, 33), span=(-8, 8))], Slot((5, 33)), micro=name not in ("SIGN", "GELU"))
add("tanh", "GELU", [Slot((5, 33))], Slot((5, 33)), "Gelu", approximate=True, micro=False)
for name in ("LOG", "SQRT", "RSQRT"):
    add("float32", name, [Slot((5, 33), span=(0.01, 9))], Slot((5, 33)))
    for dtype in ("int8", "int16"):
        x = data(MANY, dtype, zero=-128 * (dtype == "int8"), span=(-127, 127) if dtype == "int8" else (1, 32767))
        litert = None if (name, dtype) == ("RSQRT", "int16") else 0
        add(dtype, name, [x], data(MANY, dtype), micro=name == "RSQRT", litert=litert)
for dtype, name in product(KINDS[:4], ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU")):
    x, micro = data(MANY, dtype, 8), dtype != "uint8" and "TO" not in name
    options = {"table": "LeakyRelu", "alpha": 0.17} if name == "LEAKY_RELU" else {}
    if dtype != "int16" or "TO" not in name:
        add(dtype, name, [x], like(x) if name == "RELU6" else data(MANY, dtype, 5), micro=micro, **options)
add("rescaled", "RELU6", [data(MANY, "int8", 8)], data(MANY, "int8", 3, zero=-128), micro=False)
for dtype, reach in product(("int8", "uint8", "int16"), (0.3, 8, 40)):
    label, micro, wide, top = f"{dtype}-{reach}", dtype != "uint8", dtype == "int16", 128 * (dtype == "uint8")
    x, steps = data(MANY, dtype, reach), int(dtype == "int8")
    if reach == 8 and wide:
        x.scale = 8 / 32767
    unit = Slot(MANY, dtype, 1 / 32768) if wide else Slot(MANY, dtype, 1 / 256, top - 128)
    add(label, "LOGISTIC", [x], unit, micro=micro, litert=steps)
    add(label, "TANH", [x], like(unit) if wide else Slot(MANY, dtype, 1 / 128, top), micro=micro, litert=steps)
    for depth in (2, 12, 300):
        shape = (3000 // depth, depth)
        add(
            f"{label}-{depth}",
            "SOFTMAX",
            [like(x, shape)],
            like(unit, shape),
            "Softmax",
            beta=0.9,
            micro=micro,
            litert=1,
        )
    if not wide:
        add(label, "HARD_SWISH", [x], data(MANY, dtype, reach), micro=micro, litert=1)
        add(label, "LOG_SOFTMAX", [like(x, (200, 9))], Slot((200, 9), dtype, 1 / 16, top + 127), micro=micro, litert=1)
        add(label, "L2_NORMALIZATION", [like(x, (300, 7))], Slot((300, 7), dtype, 1 / 128, top), "L2Norm", micro=micro)
    if dtype != "uint8":
        add(label, "ABS", [x], data(MANY, dtype, reach))
        add(label, "EXP", [x], data(MANY, dtype, 9), micro=False)
        add(label, "GELU", [x], data(MANY, dtype, reach), "Gelu", micro=False)
add("int8", "ELU", [data(MANY, "int8")], data(MANY, "int8"))
x, y = data((200, 12), "int8"), Slot((200, 12), "int16", 1 / 65536, -32768)
add("int8-int16", "SOFTMAX", [x], y, "Softmax", beta=1.0, litert=1)
add("float32", "SOFTMAX", [Slot((2, 3, 11))], Slot((2, 3, 11)), "Softmax", beta=0.5)
add("float32", "LOG_SOFTMAX", [Slot((2, 3, 11))], Slot((2, 3, 11)))
add("float32", "L2_NORMALIZATION", [Slot((2, 3, 11))], Slot((2, 3, 11)), "L2Norm")
options = {"radius": 2, "bias": 1.5, "alpha": 0.1, "beta": 0.75, "micro": False, "optimized": True}
add(
    "float32",
    "LOCAL_RESPONSE_NORMALIZATION",
    [Slot((1, 2, 3, 9))],
    Slot((1, 2, 3, 9)),
    "LocalResponseNormalization",
    **options,
)

for source, result in [
    *(("float32", d) for d in ("int8", "int16", "uint8")),
    *product(("int8", "int16"), ("int8", "int16")),
    *(("int8", "uint8"), ("uint8", "int8"), ("uint8", "uint8")),
]:
    micro = "uint8" not in (source, result) or "int8" in (source, result)
    add(f"{source}-{result}", "QUANTIZE", [data(MANY, source)], data(MANY, result, 2), micro=micro)
add("int16-int32", "QUANTIZE", [data(MANY, "int16")], Slot(MANY, "int32", 1e-5))
ties = constant(np.append(np.arange(-9, 9) / 4, [0.24999999, -0.24999999]), "float32")
CASES["QUANTIZE-ties"] = Case([Net([
    Op("MAXIMUM", [Slot((20,), span=(-9, -8)), ties], [x := Slot((20,))]),
    Op("QUANTIZE", [x], [Slot((20,), "int8", 0.5, 3)]),
])])  # fmt: skip
channels = Slot((2, 3, 40), "int8", [0.1, 0.02, 0.03], [1, -2, 3], 1)
add("channels", "QUANTIZE", [Slot((2, 3, 40))], channels, micro=False)
add("channels", "DEQUANTIZE", [channels], Slot((2, 3, 40)), micro=False)
for dtype in ("int8", "uint8", "int16", "float16"):
    add(dtype, "DEQUANTIZE", [data((7, 9), dtype)], Slot((7, 9)), micro=dtype != "float16")
for source, result in (
    ("float32", "int32"),
    ("int8", "float32"),
    ("int32", "bool"),
    ("bool", "float32"),
    ("int64", "int32"),
):
    add(f"{source}-{result}", "CAST", [Slot((7, 9), source, span=(-2, 2))], Slot((7, 9), result), micro=False)

for dtype, (n, (axes, keep, out)) in product(
    KINDS[:4], enumerate([([1, 2], True, (9, 1, 1, 40)), ([-1, 0, 0], False, (7, 5))])
):
    x, micro = data((9, 7, 5, 40), dtype), dtype != "uint8"
    add(f"{dtype}-{n}", "MEAN", [x, constant(axes)], data(out, dtype, 2), "Reducer", keepDims=keep, micro=micro)
    add(f"{dtype}-{n}", "SUM", [x, constant(axes)], data(out, dtype, 300), "Reducer", keepDims=keep, micro=micro)
    for name in ("REDUCE_MAX", "REDUCE_MIN"):
        add(f"{dtype}-{n}", name, [x, constant(axes)], like(x, out), "Reducer", keepDims=keep, micro=dtype in KINDS[:2])
for name, dtype in (("REDUCE_PROD", "float32"), ("REDUCE_ANY", "bool"), ("REDUCE_ALL", "bool"), ("MEAN", "int32")):
    add(dtype, name, [Slot((20, 3), dtype), constant([1])], Slot((20,), dtype), "Reducer", micro=False)
for dtype, name in product(("float32", "int8"), ("ARG_MAX", "ARG_MIN")):
    inputs = [data((6, 20, 3), dtype, span=(-3, 3)), constant([1])]
    add(dtype, name, inputs, Slot((6, 3), "int32"), name.title().replace("_", ""), outputType=2)
for dtype, exclusive in product(("float32", "int8"), (False, True)):
    options = {"exclusive": exclusive, "reverse": exclusive, "litert": 0 if dtype == "float32" else None}
    add(
        f"{dtype}-{exclusive}",
        "CUMSUM",
        [data((3, 9, 4), dtype, zero=0), constant(1)],
        data((3, 9, 4), dtype, 20),
        "Cumsum",
        **options,
    )

for dtype, (n, (align, half)), size in product(KINDS[:4], enumerate([(0, 0), (1, 0), (0, 1)]), ((10, 12), (3, 17))):
    x, options = data((2, 5, 6, 3), dtype), {"alignCorners": align, "halfPixelCenters": half}
    inputs, y, label = [x, constant(size)], like(x, (2, *size, 3)), f"{dtype}-{n}-{size[0]}"
    add(
        label,
        "RESIZE_BILINEAR",
        inputs,
        y,
        "ResizeBilinear",
        micro=dtype in KINDS[:2],
        litert=int(dtype == "uint8"),
        **options,
    )
    if dtype == "int8":
        add(label, "RESIZE_NEAREST_NEIGHBOR", inputs, y, "ResizeNearestNeighbor", micro=not half, **options)

for dtype in ("float32", "int8"):
    x = data((2, 6, 4, 8), dtype)

    def moved(name, rest, shape, table=None, label="", x=x, **options):
        add(x.dtype + label, name, [x, *rest], like(x, shape), table, **options)

    moved("RESHAPE", [constant([4, -1])], (4, 96))
    moved("RESHAPE", [], (12, 32), "Reshape", "-option", newShape=[-1, 32])
    moved("EXPAND_DIMS", [constant([-2])], (2, 6, 4, 1, 8))
    moved("SQUEEZE", [], (1, 6), "Squeeze", x=like(x, (1, 6, 1)), squeezeDims=[-1])
    moved("SQUEEZE", [], (6,), "Squeeze", "-all", x=like(x, (1, 6, 1)))
    moved("TRANSPOSE", [constant([2, 0, 3, 1])], (4, 2, 8, 6))
    moved("CONCATENATION", [like(x, (2, 6, 1, 8)), like(x)], (2, 6, 9, 8), "Concatenation", axis=-2)
    moved("PACK", [like(x)], (2, 2, 6, 4, 8), "Pack", valuesCount=2, axis=1)
    moved("SLICE", [constant([1, 2, 0, 3]), constant([1, -1, 2, 4])], (1, 4, 2, 4))
    moved("REVERSE_V2", [constant([1])], x.shape)
    moved("PAD", [constant([[0, 0], [1, 2], [0, 1], [3, 0]])], (2, 9, 5, 11))
    moved("PADV2", [constant([[0, 0], [1, 2], [0, 1], [3, 0]]), drawn(like(x, (1,)))], (2, 9, 5, 11))
    for mode in (0, 1):
        moved(
            "MIRROR_PAD",
            [constant([[0, 0], [1, 2], [0, 3], [3, 0]])],
            (2, 9, 7, 11),
            "MirrorPad",
            f"-{mode}",
            mode=mode,
        )
    moved("TILE", [constant([1, 2, 1, 3])], (2, 12, 4, 24), micro=False)
    moved("BROADCAST_TO", [constant([3, 2, 6])], (3, 2, 6), x=like(x, (2, 1)))
    moved("DEPTH_TO_SPACE", [], (2, 12, 8, 2), "DepthToSpace", blockSize=2)
    moved("SPACE_TO_DEPTH", [], (2, 3, 2, 32), "SpaceToDepth", blockSize=2)
    moved("SPACE_TO_BATCH_ND", [constant([2, 3]), constant([[1, 1], [0, 2]])], (12, 4, 2, 8), micro=False)
    moved("BATCH_TO_SPACE_ND", [constant([2, 3]), constant([[1, 1], [0, 2]])], (2, 6, 4, 8), x=like(x, (12, 4, 2, 8)))
    moved(
        "SPACE_TO_BATCH_ND",
        [constant([3]), constant([[1, 1]])],
        (6, 3, 4),
        label="-1d",
        micro=False,
        x=like(x, (2, 7, 4)),
    )
    moved("BATCH_TO_SPACE_ND", [constant([3]), constant([[1, 1]])], (2, 7, 4), label="-1d", x=like(x, (6, 3, 4)))
    moved("ZEROS_LIKE", [], x.shape, litert=0 if dtype == "float32" else None)
    for label, bounds, shape, options in [
        ("-back", ([0, -1, 9, 1], [2, 0, -9, 99], [1, -2, -1, 3]), (2, 3, 4, 3), {}),
        (
            "-masks",
            ([1, -2, 2, 1], [2, 0, 3, 1], [1, 1, 1, 1]),
            (2, 2, 7),
            {"beginMask": 1, "endMask": 12, "shrinkAxisMask": 2},
        ),
        (
            "-ellipsis",
            ([0, 0, 1], [0, 0, 3], [1, 1, 1]),
            (1, 2, 6, 4, 2),
            {"newAxisMask": 1, "ellipsisMask": 2, "micro": False},
        ),
        ("-offset", ([0, 2, 1, 3], [2, 3, 1, 2], [1, 1, 1, 1]), (2, 3, 1, 2), {"offset": True, "micro": False}),
    ]:
        moved("STRIDED_SLICE", map(constant, bounds), shape, "StridedSlice", label, **options)
    moved("GATHER", [Slot((3, 2), "int32", span=(0, 3))], (2, 6, 3, 2, 8), "Gather", axis=2)
    moved("GATHER", [Slot((2, 5), "int32", span=(0, 3))], (2, 6, 5, 8), "Gather", "-batch", axis=2, batchDims=1)
    moved("GATHER_ND", [Slot((5, 2), "int32", span=(0, 1))], (5, 4, 8))
    moved("DYNAMIC_UPDATE_SLICE", [like(x, (1, 3, 4, 2)), Slot((4,), "int32", span=(-1, 7))], x.shape)
    add(dtype, "UNPACK", [x], [like(x, (2, 6, 8)) for _ in range(4)], "Unpack", num=4, axis=2)
    add(dtype, "SPLIT", [constant(1), x], [like(x, (2, 2, 4, 8)) for _ in range(3)], "Split", numSplits=3)
    parts = [like(x, (2, 6, 4, n)) for n in (1, 5, 2)]
    add(dtype, "SPLIT_V", [x, constant([1, 5, 2]), constant(3)], parts, "SplitV", numSplits=3)
    add(dtype, "FILL", [constant([2, 3]), like(x, ())], like(x, (2, 3)), micro=False)
    add(dtype, "EMBEDDING_LOOKUP", [Slot((5,), "int32", span=(0, 8)), weights((9, 4), dtype)], Slot((5, 4)))
parts = [Slot((2, n)) for n in (1, 5, 2)]
add("rest", "SPLIT_V", [Slot((2, 8)), constant([1, -1, 2]), constant(1)], parts, "SplitV", numSplits=3, micro=False)
add(
    "uint8",
    "CONCATENATION",
    [data((90,), "uint8") for _ in range(2)],
    data((180,), "uint8"),
    "Concatenation",
    micro=False,
)
add("int32", "SHAPE", [Slot((2, 5))], Slot((2,), "int32"), "Shape", outType=2)
add("int32", "RANK", [Slot((2, 5))], Slot((), "int32"), micro=False)
add("int32", "BROADCAST_ARGS", [constant([3, 1]), constant([2, 1, 4])], Slot((3,), "int32"), micro=False)
add("int32", "RANGE", [constant(9), constant(-2), constant(-3)], Slot((4,), "int32"), micro=False)
inputs = [Slot((6, 1), "int32", span=(0, 3)), Slot((6, 2)), constant([4, 2])]
add("float32", "SCATTER_ND", inputs, Slot((4, 2)), micro=False)
inputs = [Slot((6, 2), "int32", span=(-1, 4)), constant(4), constant(2, "float32"), constant(-1, "float32")]
add("float32", "ONE_HOT", inputs, Slot((6, 4, 2)), "OneHot", axis=1, micro=False)


def lstm(label, kind, *, steps=(2, 5), coupled=False, peephole=False, width=None, norm=False, cell_bits=12, **options):
    dtype, cells = activations(kind), 11
    x, hidden = data((*steps, 7), dtype), data((2, width or cells), dtype, 1, variable=True)
    cell = (
        replace(hidden, shape=(2, cells))
        if dtype == "float32"
        else Slot((2, cells), "int16", 2.0**-cell_bits, variable=True)
    )

    def gates(make, wanted=True, count=4):
        return [make(k) if wanted and (k or not coupled) else None for k in range(count)]

    forward = gates(lambda _: weights((cells, 7), kind))
    inputs = [x, *forward, *gates(lambda _: weights((cells, width or cells), kind))]
    inputs += gates(lambda _: weights((cells,), kind), peephole, 3) + gates(lambda k: bias(cells, x, forward[k]))
    inputs += [weights((width, cells), kind), bias(width, x, None)] if width else [None, None]
    inputs += [hidden, cell, *gates(lambda _: weights((cells,), "float32"), norm)]
    y = replace(hidden, shape=(*steps, width or cells), variable=False)
    name, table = (
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM") if len(steps) == 2 else ("LSTM", "LSTM")
    )
    add(label, name, inputs, y, table, fusedActivationFunction=TANH, **options)


lstm("float32", "float32", cellClip=0.8)
lstm("time-major", "float32", steps=(5, 2), timeMajor=True)
lstm("coupled", "float32", coupled=True, peephole=True, micro=False)
lstm("projected", "float32", width=4, peephole=True, norm=True, projClip=0.4, micro=False)
lstm("float32", "float32", steps=(2,), width=14, micro=False)
lstm("hybrid", "hybrid", micro=False)
lstm("hybrid-asymmetric", "hybrid", width=4, peephole=True, asymmetricQuantizeInputs=True, micro=False)
for kind, bits in product(("int8", "int16"), (10, 12, 15)):
    lstm(f"{kind}-{bits}", kind, cell_bits=bits, cellClip=float(bits == 12), litert=None)

for kind in ("float32", "hybrid"):
    for name, table, steps in (("RNN", "RNN", (2,)), ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", (2, 5))):
        x = Slot((*steps, 7))
        inputs = [x, weights((6, 7), kind), weights((6, 6), kind), bias(6, x, None), Slot((2, 6), variable=True)]
        add(kind, name, inputs, Slot((*steps, 6)), table, fusedActivationFunction=TANH, micro=False)

for label, kind, memory in (
    ("float32",) * 3,
    ("hybrid", "hybrid", "float32"),
    ("int16", "int8", "int16"),
    ("int8",) * 3,
):
    x, state = data((2, 20), activations(kind)), data((2, 24 * 3), memory, 20, variable=True)
    over_time = drawn(data((24, 3), "int16", 0.5, span=(-3000, 3000))) if memory == "int16" else weights((24, 3), kind)
    inputs = [x, weights((24, 20), kind), over_time, bias(12, state, over_time, "int32"), state]
    options = {
        "rank": 2,
        "fusedActivationFunction": RELU,
        "micro": kind != "hybrid",
        "litert": None if memory == "int8" else 0,
    }
    add(label, "SVDF", inputs, data((2, 12), activations(kind), 2), "SVDF", **options)


def handle(name):
    return Op("VAR_HANDLE", [], [Slot((), "resource")], ("VarHandle", {"container": "", "sharedName": name}))


def streaming(dtype):
    """A window over the last inputs, kept in a resource variable that CALL_ONCE fills."""
    x, first, own = data((1, 4), dtype), handle("ring"), handle("ring")
    old, joined, new = (like(x, (rows, 4)) for rows in (3, 4, 3))
    main = [
        Op("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 1})),
        own,
        Op("READ_VARIABLE", own.outputs, [old]),
        Op("CONCATENATION", [old, x], [joined], ("Concatenation", {})),
        Op("SLICE", [joined, constant([1, 0]), constant([3, 4])], [new]),
        Op("ASSIGN_VARIABLE", [*own.outputs, new], []),
    ]
    return [Net(main, outputs=[joined, old]), Net([first, Op("ASSIGN_VARIABLE", [*first.outputs, drawn(old)], [])])]


def branching():
    """Each side gives a result, and one of them also adds to a variable."""
    x, test, y, total = Slot((3,)), Slot((1,), "bool"), Slot((3,)), Slot((3,))
    first, own, inner = handle("sum"), handle("sum"), handle("sum")
    main = [
        Op("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 3})),
        Op("IF", [test, x], [y], ("If", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2})),
        own,
        Op("READ_VARIABLE", own.outputs, [total]),
    ]
    given, old, new = Slot((3,)), Slot((3,)), Slot((3,))
    adds = [inner, Op("READ_VARIABLE", inner.outputs, [old]), Op("ADD", [old, given], [new], ("Add", {}))]
    adds += [Op("ASSIGN_VARIABLE", [*inner.outputs, new], []), Op("EXP", [given], [Slot((3,))])]
    start = Net([first, Op("ASSIGN_VARIABLE", [*first.outputs, drawn(total)], [])])
    return [Net(main, outputs=[y, total]), Net(adds), Net([Op("NEG", [Slot((3,))], [Slot((3,))])]), start]


def loop(count):
    def carried():
        return [Slot((1,), "int32"), Slot((3,))]

    before, after, seen, ends = carried(), carried(), carried(), carried()
    main = Net([Op("WHILE", [count, Slot((3,))], ends, ("While", {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}))])
    test = Net([Op("LESS", [seen[0], constant([4])], [Slot((1,), "bool")])], inputs=seen)
    body = [Op("ADD", [before[0], constant([1])], after[:1], ("Add", {})), Op("COS", before[1:], after[1:])]
    return [main, test, Net(body, before, after)]


CASES |= {f"variables-{dtype}": Case(streaming(dtype)) for dtype in ("float32", "int8")}
CASES |= {"IF": Case(branching(), micro=False), "WHILE": Case(loop(constant([1])), micro=False)}

for label, size, padding, extents in (("same", 2, 1, (10, 8)), ("valid", 3, 2, (11, 9))):
    x, w = Slot((1, 5, 4, 6)), weights((3, size, size, 6), "float32")
    op = Op(
        "Convolution2DTransposeBias", [x, w, bias(3, x, w)], [Slot((1, *extents, 3))], struct.pack("<3i", padding, 2, 2)
    )
    CASES[f"{op.name}-{label}"] = Case([Net([op])], micro=False, optimized=True)
pooled, window = [Slot((1, 3, 4, 5)), Slot((1, 3, 4, 5))], struct.pack("<10i", 2, 2, 2, 2, 2, 0, 0, 0, 0, 0)
ops = [
    Op("MaxPoolingWithArgmax2D", [Slot((1, 6, 8, 5))], pooled, window),
    Op("MaxUnpooling2D", pooled, [Slot((1, 6, 8, 5))], window),
]
CASES["MaxUnpooling2D"] = Case([Net(ops, outputs=[pooled[0], *ops[1].outputs])], micro=False, optimized=True)


def signal(label, name, inputs, outputs, **options):
    op = Op(f"Signal{name}", inputs, outputs, bytes(flexbuffers.Dumps(options)) if options else ())
    CASES[f"{op.name}-{label}"] = Case([Net([op])], litert=None)


signal(
    "int16",
    "Window",
    [Slot((2, 48), "int16"), drawn(Slot((48,), "int16", span=(0, 5000)))],
    [Slot((2, 48), "int16")],
    shift=12,
)
for reach in (0, 9, 3000, 32767):
    signal(
        reach, "FftAutoScale", [Slot((48,), "int16", span=(-reach, reach))], [Slot((48,), "int16"), Slot((), "int32")]
    )
for given, length in ((480, 512), (256, 256), (5, 8)):
    signal(length, "Rfft", [Slot((2, given), "int16")], [Slot((2, length + 2), "int16")], T=7, fft_length=length)
signal("int16", "Energy", [Slot((66,), "int16")], [Slot((33,), "uint32")], start_index=0, end_index=33)
bands = [drawn(Slot((20,), "int16", span=(0, 4096))) for _ in range(2)]
bands += [constant(numbers, "int16") for numbers in ([2, 4, 8, 12, 20], [0, 2, 6, 6, 12], [2, 4, 0, 6, 8])]
signal(
    "uint32", "FilterBank", [Slot((33,), "uint32", span=(0, 2**32 - 1)), *bands], [Slot((4,), "uint64")], num_channels=4
)
for bits in (4, 18, 32):
    x = Slot((400,), "uint32", span=(0, 2**bits - 1))
    inputs = [Slot((400,), "uint64", span=(0, 2 ** (2 * bits - 2))), Slot((), "int32", span=(0, 2))]
    signal(bits, "FilterBankSquareRoot", inputs, [like(x)])
    signal(bits, "FilterBankLog", [x], [Slot((400,), "int16")], input_correction_bits=bits % 3, output_scale=64)
    signal(bits, "PCAN", [x, replace(x), drawn(Slot((125,), "int16", span=(0, 900)))], [like(x)], snr_shift=6)
    options = {"smoothing": 409, "alternate_smoothing": 983, "min_signal_remaining": 819, "clamping": bits == 18}
    options |= {"one_minus_smoothing": 15975, "alternate_one_minus_smoothing": 15401, "num_channels": 400}
    signal(
        bits,
        "FilterBankSpectralSubtraction",
        [x],
        [like(x), like(x)],
        smoothing_bits=10,
        spectral_subtraction_bits=14,
        **options,
    )
