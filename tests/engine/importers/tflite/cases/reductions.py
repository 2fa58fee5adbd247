"""Reductions and running sums."""

from itertools import product

from tests.engine.importers.tflite.cases.drawing import KINDS, add, data, like
from tests.engine.importers.tflite.files import Slot, constant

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
for dtype in ("float32", "int8"):
    x = data((3, 200), dtype)
    add(dtype, "TOPK_V2", [x, constant(9)], [like(x, (3, 9)), Slot((3, 9), "int32")], micro=False)
