"""Operators in which the data decides a size, or how much of a padded result is used."""

from flatbuffers import flexbuffers

from tests.engine.importers.tflite.cases.drawing import CASES, Case, drawn
from tests.engine.importers.tflite.files import Net, Op, Slot, constant


def add(label, *ops, more=(), **options):
    CASES[f"{ops[-1].name}-{label}"] = Case([Net(list(ops)), *more], micro=False, is_found=True, **options)


def whole(shape, span=None):
    return Slot(shape, "int32", span=span)


def clipped(shape, low, high):
    """Integers from data whose bounds the graph shows, and the operators that make them."""
    given, raised, held = whole(shape, (low - 2, high + 2)), whole(shape), whole(shape)
    return held, Op("MAXIMUM", [given, constant(low)], [raised]), Op("MINIMUM", [raised, constant(high)], [held])


add("flags", Op("WHERE", [Slot((3, 5, 7), "bool")], [Slot((1, 3), "int64")]))
add("numbers", Op("WHERE", [whole((40,), (0, 1))], [Slot((1, 1), "int64")]))
add("int32", Op("UNIQUE", [whole((50,), (-9, 9))], [whole((1,)), whole((50,))], ("Unique", {"idxOutType": 2})))

for label, sigma in (("V4", None), ("V5", 0.0), ("V5", 0.3)):
    settings = [
        constant(12),
        *(constant(x, "float32") for x in (0.5, -1.0 if sigma == 0 else 0.4, sigma) if x is not None),
    ]
    results = [whole((12,)), *[Slot((12,))] * (sigma is not None), whole(())]
    add(f"sigma {sigma}", Op(f"NON_MAX_SUPPRESSION_{label}", [Slot((24, 4)), Slot((24,)), *settings], results))

for label, dtype, options in (
    ("fast", "float32", {}),
    ("uint8", "uint8", {}),
    ("two classes each", "float32", {"max_classes_per_detection": 2}),
    ("regular", "float32", {"use_regular_nms": True, "detections_per_class": 3}),
    ("regular and few", "float32", {"use_regular_nms": True, "nms_score_threshold": 0.97}),
):
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, **options}
    options = {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.3, **options}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    scales = (0.03, 1 / 256, 1 / 256) if dtype == "uint8" else (None,) * 3
    codes = Slot((1, 40, 4), dtype, scales[0], 128 * (dtype == "uint8"))
    scores = Slot((1, 40, 4), dtype, scales[1], span=(0, 1) if dtype == "float32" else None)
    anchors = drawn(Slot((40, 4), dtype, scales[2], span=(0.2, 0.8) if dtype == "float32" else (50, 200)))
    room = 6 * options["max_classes_per_detection"]
    results = [Slot((1, room, 4)), Slot((1, room)), Slot((1, room)), Slot((1,))]
    add(label, Op("TFLite_Detection_PostProcess", [codes, scores, anchors], results, bytes(flexbuffers.Dumps(options))))

add("found", Op("TOPK_V2", [Slot((2, 30)), whole((), (1, 30))], [Slot((2, 1)), whole((2, 1))]))
open_ended = Slot((1, 1), fields={"shapeSignature": [-1, -1]})
add("found", Op("SLICE", [Slot((9, 8)), whole((2,), (0, 3)), whole((2,), (1, 5))], [open_ended]))
ends = [whole((2,), (-4, 2)), whole((2,), (6, 12)), constant([1, 2])]
add("found", Op("STRIDED_SLICE", [Slot((9, 8)), *ends], [Slot((1,))], ("StridedSlice", {"shrinkAxisMask": 1})))
count, *making = clipped((), 1, 9)
add("found", *making, Op("RANGE", [constant(-2), count, constant(2)], [whole((1,))]))
shape, *making = clipped((2,), 1, 4)
add("found", *making, Op("FILL", [shape, Slot(())], [Slot((1, 1))]))
add("found", *making, Op("TILE", [Slot((2, 3)), shape], [Slot((1, 1))]))
