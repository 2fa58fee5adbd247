"""Operators that choose among their input's elements, so that the data decides how many they give."""

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.compound.compaction import nonzero_indices, taken, true_places, within
from tilewright.graph.compound.sorting import distinct
from tilewright.graph.compound.suppression import Box, Suppression
from tilewright.graph.operators import cast, dimension, gather, reshape, unflatten, widened
from tilewright.importers.onnx.call import Call, operator
from tilewright.tensor import DType, Expr, Tensor, least_of, require_same, te


@operator("NonZero")
def _non_zero(call: Call) -> Tensor:
    if (data := call.constant(0)) is None:
        return nonzero_indices(call, call[0], by_rows=False)
    call.check_room(int(np.count_nonzero(data)) * data.ndim)
    indices = np.ascontiguousarray(np.argwhere(data).T, np.int64)
    return call.builder.table(indices, call.scope.value_name(call.node.output[0]))


@operator("Compress")
def _compress(call: Call) -> Tensor:
    x = call[0] if "axis" in call.attributes else reshape(call[0], [-1])
    axis = dimension(call.integer("axis", 0), x.rank)
    if (condition := call.constant(1)) is not None:
        call.check_room(int(np.count_nonzero(condition)))
        return gather.gather(x, call.table(np.flatnonzero(condition)), axis)
    flags = reshape(call[1], [-1])
    used = te.compute([least_of(flags.count, x.shape[axis])], lambda k: flags[k], "flags")
    return taken(x, true_places(call, used), axis)


@operator("Unique")
def _unique(call: Call) -> list[Tensor]:
    x = call[0] if "axis" in call.attributes else reshape(call[0], [-1])
    axis = dimension(call.integer("axis", 0), x.rank)
    found = distinct(call, x, axis, ascending=call.flag("sorted"))
    return [taken(x, found.firsts, axis), *(cast(part, DType.INT64) for part in found)]


@operator("NonMaxSuppression")
def _non_max_suppression(call: Call) -> Tensor:
    boxes, scores, centred = call[0], call[1], call.flag("center_point_box")
    if scores.rank != 3 or not require_same(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
        raise UserError(f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    if (fixed := call.constant(3)) is not None and not ((fixed >= 0) & (fixed <= 1)).all():
        raise UserError(f"its iou_threshold is {fixed.item()}, which is not from 0 to 1")
    images, classes, count = scores.shape
    limit, most, least = (call.scalar(k) if call.optional(k) else None for k in (2, 3, 4))

    def box(group: Expr, number: Expr) -> Box:
        a, b, c, d = (widened(boxes[within(group // classes, images), number, k]) for k in range(4))
        return Box(b - d / 2, a - c / 2, b + d / 2, a + c / 2) if centred else Box(a, b, c, d).upright()

    kept = Suppression(
        reshape(scores, (images * classes, count)),
        box,
        lambda score: te.const(True, DType.BOOL) if least is None else score > least,
        lambda overlap: overlap > (0 if most is None else most),
        te.const(0, DType.INT64) if limit is None else limit,
    ).kept(call)
    return te.compute((*kept.shape, 3), lambda k, d: te.pick(d, unflatten(kept[k], scores.shape)).astype(DType.INT64))
