"""Reductions, running sums and selection of the largest elements."""

import math
import operator as python
from collections.abc import Callable, Sequence

from tilewright.errors import UserError
from tilewright.graph.operators.elementwise import cast, elementwise, log1p, widened
from tilewright.graph.operators.indexing import dimension, put, wrapped
from tilewright.graph.operators.movement import filled, reshape
from tilewright.graph.operators.reduction import arg_extreme, beats, cumulative, extreme, log_total, mean, reduce, total
from tilewright.importers.onnx.call import Call, Summed, operator
from tilewright.tensor import te
from tilewright.tensor.dtype import INDEX, DType
from tilewright.tensor.expr import Axis, Expr, Reduce, Tensor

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
    result = cast(_REDUCTIONS[call.node.op_type](x, over, call.flag("keepdims")), x.dtype)
    if call.node.op_type == "ReduceSum":
        call.origins[result] = Summed(x, over, call.flag("keepdims"))
    return result


@operator("Log")
def _log(call: Call) -> Tensor:
    match call.translator.origins.get(call[0]):
        case Summed(terms, axes, keep):
            return cast(log_total(terms, axes, keep=keep), terms.dtype)
    return elementwise(te.log, call[0], dtype=call[0].dtype, name="log")


@operator("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Tensor:
    largest, last, keep = call.node.op_type == "ArgMax", call.flag("select_last_index"), call.flag("keepdims")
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
        return cumulative(
            x, d, *_RUNNING[call.node.op_type], exclusive=call.flag("exclusive"), reverse=call.flag("reverse")
        )

    if call.optional(1) is None:
        return along(call.integer("axis"))
    if axis is not None:
        return along(axis.item())
    chosen = wrapped(call.scalar(1), x.rank)
    return elementwise(lambda *options: te.pick(chosen, options), *map(along, range(x.rank)), name="along_axis")


@operator("TopK")
def _top_k(call: Call) -> list[Tensor]:
    x, largest = call[0], bool(call.integer("largest", 1))
    axis, count = (
        dimension(call.integer("axis"), x.rank),
        call.integer("k") if call.version < 10 else call.known(1).item(),
    )
    if not 0 <= count <= x.shape[axis]:
        raise UserError(f"cannot take {count} of {x.shape[axis]} elements")
    places = _top_places(x, axis, count, largest)

    def place(i: Sequence[Expr]) -> Expr:
        return places[i[axis], *put(i, axis)]

    shape = put(x.shape, axis, count)
    values = te.compute(shape, lambda *i: x[put(i, axis, te.checked(place(i), x.shape[axis]))], "top")
    return [values, te.compute(shape, lambda *i: place(i).astype(DType.INT64), "position")]


def _top_places(x: Tensor, axis: int, count: int, largest: bool) -> Tensor:
    """Row t holds the position of the best element that the one in row t - 1 beats."""
    rest, extent = put(x.shape, axis), x.shape[axis]

    def advance(step: Axis, states: Sequence[Tensor]) -> list[Tensor]:
        bar = te.compute(rest, lambda *i: x[*i[:axis], te.checked(states[0][i], extent), *i[axis:]], "bar")

        def next_best(*i: Expr) -> Reduce:
            r = te.axis(extent)
            element = x[*i[:axis], r, *i[axis:]]
            remains = (step < 1) | beats(bar[i], element, states[0][i] < r, largest=largest)
            worst = x.dtype.lowest if largest else x.dtype.highest
            return extreme(
                te.select(remains, element, worst), te.select(remains, r, INDEX.highest), [r], largest=largest
            )

        best = te.compute(rest, next_best, "best")
        return [te.compute(rest, lambda *i: best.load(i, 1), "place")]

    return te.scan(count, [filled(rest, 0, INDEX)], advance)
