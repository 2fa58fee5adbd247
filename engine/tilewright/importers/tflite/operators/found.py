"""Operators that choose among their input's elements. The detectors pad what they keep with zeros."""

from collections.abc import Callable, Sequence

from tilewright.errors import UserError
from tilewright.graph.compound.compaction import nonzero_indices, taken, within
from tilewright.graph.compound.sorting import distinct, keys_of, sorted_order
from tilewright.graph.compound.suppression import Box, Suppression, softly_kept
from tilewright.graph.operators import cast, reshape
from tilewright.graph.operators.selection import top_k
from tilewright.importers.tflite.call import Call, converts, define
from tilewright.importers.tflite.operators.arithmetic import dequantized
from tilewright.tensor import INDEX, DType, Expr, Operand, Tensor, as_expr, least_of, require_at_least, te

_REAL = DType.FLOAT32
_COUNTS = range(1, 1 << 24)
_PER_CLASS = 100
"""What the regular suppression keeps of a class, where the file does not say."""


@converts("UNIQUE")
def _unique(call: Call) -> list[Tensor]:
    x = call.input(0, [None]).tensor
    found = distinct(call, x, 0, ascending=False)
    return [taken(x, found.firsts), cast(found.inverse, call.results[-1].encoding.dtype)]


def _padded(shape: Sequence[int], dtype: DType, holds: Callable[..., Expr], value: Callable[..., Expr]) -> Tensor:
    return te.compute(shape, lambda *i: te.select(holds(*i), value(*i).astype(dtype), 0), "padded")


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(call: Call) -> list[Tensor]:
    boxes = call.typed(0, _REAL, [None, 4])
    scores, room = call.typed(1, _REAL, boxes.shape[:1]), call.size(2)
    most, least, has_scores = call.scalar(3), call.scalar(4), call.op_type.endswith("V5")
    rule = Suppression(
        reshape(scores, (1, *scores.shape)),
        lambda _, number: Box(*(boxes[number, k] for k in range(4))).upright(),
        lambda score: score > least,
        lambda overlap: overlap >= most,
        as_expr(room),
    )
    if has_scores and ((sigma := call.builder.data(call[5])) is None or sigma.any()):
        kept, finals = softly_kept(call, rule, room, call.scalar(5))
    else:
        kept = call.emit(rule.kept(call, "kept"), "kept")
        finals = taken(scores, kept)

    def padded(x: Tensor) -> Tensor:
        return _padded([room], x.dtype, lambda k: k < x.count, lambda k: x[k] if x.size else te.const(0, x.dtype))

    return [padded(kept), *[padded(finals)] * has_scores, te.compute((), lambda: as_expr(kept.count, INDEX), "count")]


def _real_option(call: Call, name: str) -> float:
    return call.custom_option(name, lambda field: float(field.AsFloat))


def _decoded(call: Call) -> Callable[[Expr], Box]:
    """A box by its anchor's number."""
    codes = dequantized(call, call.input(0, [1, None, None]))
    anchors = dequantized(call, call.input(2, [codes.shape[1], 4]))
    scales = [_real_option(call, f"{name}_scale") for name in "yxhw"]
    if not require_at_least(codes.shape[2], 4):
        raise UserError(f"its boxes have the shape {list(codes.shape)}, but each needs 4 numbers")

    def box(number: Expr) -> Box:
        own, anchor = [codes[0, number, k] / scales[k] for k in range(4)], [anchors[number, k] for k in range(4)]
        y, x = (own[k] * anchor[k + 2] + anchor[k] for k in range(2))
        height, width = (0.5 * te.exp(own[k]) * anchor[k] for k in (2, 3))
        return Box(y - height, x - width, y + height, x + width)

    return box


@converts("TFLite_Detection_PostProcess")
def _detections(call: Call) -> list[Tensor]:
    """The fast suppression goes by each anchor's best score, and the regular one takes each class apart."""
    box, count = _decoded(call), call[0].shape[1]
    given = dequantized(call, call.input(1, [1, count, None]))
    room, each, classes = (
        call.custom_integer(name, _COUNTS) for name in ("max_detections", "max_classes_per_detection", "num_classes")
    )
    if (background := given.shape[2] - classes) not in (0, 1):
        raise UserError(f"its scores have the shape {list(given.shape)}, but it has {classes} classes")
    least, most = _real_option(call, "nms_score_threshold"), _real_option(call, "nms_iou_threshold")

    def score(number: Operand, label: Expr) -> Expr:
        return given[0, number, label + background]

    def kept_of(scores: Tensor, limit: int) -> Tensor:
        rule = Suppression(scores, lambda _, n: box(n), lambda s: s >= least, lambda x: x > most, as_expr(limit))
        return call.emit(rule.kept(call, "kept"), "kept")

    if call.custom_option("use_regular_nms", lambda field: bool(field.AsBool), False):
        per_class = call.custom_option("detections_per_class", lambda field: int(field.AsInt), _PER_CLASS)
        kept = kept_of(te.compute((classes, count), lambda c, n: score(n, c), "scores"), max(per_class, 1))

        def parts(place: Expr) -> tuple[Expr, Expr]:
            return within(place % count, count), within(place // count, classes)

        order = sorted_order(call, kept.count, lambda k: keys_of(score(*parts(kept[k])), descending=True))
        best, number = call.emit(taken(kept, order), "best"), least_of(kept.count, room)

        def holds(k: Expr) -> Expr:
            return k < number

        def entry(k: Expr) -> tuple[Expr, Expr]:
            return parts(best[k])
    else:
        r, shown = te.axis(classes), min(each, classes)
        kept = kept_of(call.emit(te.compute((1, count), lambda _, n: te.max(score(n, r), r), "best")), room)
        rows = te.compute((kept.count, classes), lambda k, c: score(within(kept[k], count), c), "rows")
        labels, number = call.emit(top_k(call.emit(rows), 1, shown, INDEX)[1], "labels"), kept.count

        def holds(k: Expr) -> Expr:
            return (k // each < number) & (k % each < shown)

        def entry(k: Expr) -> tuple[Expr, Expr]:
            return within(kept[k // each], count), within(labels[k // each, k % each], classes)

    shape = (1, room * each)
    return [
        _padded((*shape, 4), _REAL, lambda _, k, d: holds(k), lambda _, k, d: te.pick(d, box(entry(k)[0]))),
        _padded(shape, _REAL, lambda _, k: holds(k), lambda _, k: entry(k)[1]),
        _padded(shape, _REAL, lambda _, k: holds(k), lambda _, k: score(*entry(k))),
        te.compute([1], lambda _: as_expr(number, _REAL), "count"),
    ]


define(WHERE=lambda call: nonzero_indices(call, call[0], by_rows=True))
