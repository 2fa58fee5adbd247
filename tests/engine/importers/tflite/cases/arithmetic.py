"""Element-wise arithmetic, comparisons and logic."""

from itertools import product

from tests.engine.importers.tflite.cases.drawing import RELU6, add, data, drawn, like
from tests.engine.importers.tflite.files import Slot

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
add("float32", "ATAN2", [Slot((9, 7)), Slot((9, 7))], Slot((9, 7)), micro=False)
