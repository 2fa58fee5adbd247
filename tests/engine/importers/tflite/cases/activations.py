"""Activations, normalisations and conversions between types."""

from itertools import product

import numpy as np

from tests.engine.importers.tflite.cases.drawing import CASES, KINDS, Case, add, data, like
from tests.engine.importers.tflite.files import Net, Op, Slot, constant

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
