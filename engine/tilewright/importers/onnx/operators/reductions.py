"""Reductions, running sums and selection of the largest elements."""

import math
import operator as python
from collections.abc import Callable, Sequence

from tilewright.graph.compound.sorting import best_of
from tilewright.graph.operators import (
    arg_extreme,
    cumulative,
    dimension,
    log_total,
    mean,
    reduce,
    reshape,
    total,
    wrapped,
)
from tilewright.graph.operators.elementwise import cast, elementwise, log1p, widened
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.translation import Summed
from tilewright.tensor import DType, Expr, Tensor, te

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def _real(x: Expr) -> Expr:
    return x if x.dtype.is_float else x.astype(DType.FLOAT64)


def _sum_of(before: Callable[[Expr], Expr], after: Callable[[Expr], Expr] | None = None) -> Reduction:
    def reduction(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
        sums = reduce(x, axes, lambda v, over: te.sum(before(widened(v)), over), keep=keep, name="sum")
        return elementwise(lambda v: after(_real(v)), sums) if after else sums

    return reduction


def _log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    x = elementwise(_real, x) if x.dtype.is_integer else x
    top = elementwise(lambda v: te.select(abs(v) < math.inf, v, 0), reduce(x, axes, te.max, name="max"), name="shift")
    logs = log_total(elementwise(lambda v, shift: te.exp(v - shift), x, top, name="exp"), axes, keep=keep)
    return elementwise(python.add, logs, reshape(top, logs.shape), name="unshift")


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda x, axes, keep: total(x, axes, keep=keep),
    "ReduceMean": lambda x, axes, keep: mean(x, axes, keep=keep),
    "ReduceMax": lambda x, axes, keep: reduce(x, axes, te.max, keep=keep, name="max"),
    "ReduceMin": lambda x, axes, keep: reduce(x, axes, te.min, keep=keep, name="min"),
    "ReduceProd": lambda x, axes, keep: reduce(x, axes, te.prod, keep=keep, name="product"),
    "ReduceL1": _sum_of(abs),
    "ReduceL2": _sum_of(lambda v: v * v, te.sqrt),
    "ReduceSumSquare": _sum_of(lambda v: v * v),
    "ReduceLogSum": _sum_of(lambda v: v, te.log),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
def _reduce(call: Call) -> Tensor:
    x, given = call[0], call.optional(1)
    axes = None if given and given.size == 0 else call.listed("axes", 1)
    over = axes or ([] if call.flag("noop_with_empty_axes") else range(x.rank))
    result = cast(_REDUCTIONS[call.op_type](x, over, call.flag("keepdims")), x.dtype)
    if call.op_type == "ReduceSum":
        call.origins[result] = Summed(x, over, call.flag("keepdims"))
    return result


@operator("Log")
def _log(call: Call) -> Tensor:
    match call.translation.origins.get(call[0]):
        case Summed(terms, axes, keep):
            return cast(log_total(terms, axes, keep=keep), terms.dtype)
    return elementwise(te.log, call[0], dtype=call[0].dtype, name="log")


@operator("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Tensor:
    largest, last, keep = call.op_type == "ArgMax", call.flag("select_last_index"), call.flag("keepdims")
    return arg_extreme(call[0], call.integer("axis"), DType.INT64, largest=largest, last=last, keep=keep)


def _log_add(a: Expr, b: Expr) -> Expr:
    top = te.maximum(a, b)
    return te.select(abs(top) < math.inf, top + log1p(te.exp(-abs(a - b))), top)


_RUNNING: dict[str, tuple[Callable[[Expr, Expr], Expr], float]] = {
    "CumSum": (python.add, 0),
    "CumProd": (python.mul, 1),
    "LogCumSumExp": (_log_add, -math.inf),
}


@operator(*_RUNNING)
def _cumulative(call: Call) -> Tensor:
    x, axis = call[0], call.constant(1)

    def along(d: int) -> Tensor:
        return cumulative(x, d, *_RUNNING[call.op_type], exclusive=call.flag("exclusive"), reverse=call.flag("reverse"))

    if call.optional(1) is None:
        return along(call.integer("axis"))
    if axis is not None:
        return along(axis.item())
    chosen = wrapped(call.scalar(1), x.rank)
    return elementwise(lambda *options: te.pick(chosen, options), *map(along, range(x.rank)), name="along_axis")


@operator("TopK")
def _top_k(call: Call) -> list[Tensor]:
    axis = dimension(call.integer("axis"), call[0].rank)
    count = call.integer("k") if call.version < 10 else call.size(1, call[0].shape[axis])
    return best_of(call, call[0], axis, count, DType.INT64, largest=bool(call.integer("largest", 1)))
