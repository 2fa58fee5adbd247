"""Operators whose shapes come from data: what can be told while reading stays so, and only the rest is found."""

import functools
import math
import operator
from collections.abc import Sequence

from tilewright.errors import UserError
from tilewright.graph.found import NodeWriter
from tilewright.graph.limits import MAX_ELEMENTS
from tilewright.graph.operators.elementwise import elementwise
from tilewright.graph.operators.indexing import unflatten
from tilewright.graph.operators.movement import Run, reshape
from tilewright.tensor import INDEX, DType, Expr, Operand, Tensor, as_expr, bounds_of, greatest_of, te, usual

_WIDE = DType.INT64


def element(tensor: Tensor, place: int) -> Expr:
    """At a row-major place."""
    return tensor[unflatten(te.const(place, INDEX), tensor.shape) if tensor.rank != 1 else [place]]


def operands(writer: NodeWriter, tensor: Tensor) -> list[int | Expr]:
    """Its integers: as numbers or sizes where they are known, and otherwise as the loads of them."""
    return [element(tensor, k).astype(_WIDE) if x is None else x for k, x in enumerate(writer.traced(tensor))]


def new_shape(writer: NodeWriter, x: Tensor, shape: Tensor, *, copies: bool) -> list[int]:
    """What `reshape` takes, for a shape in which a -1 is worked out and, if it `copies`, a 0 keeps a dimension."""

    def kept(d: int, n: int | Expr) -> int | Expr:
        if not copies or d >= x.rank:
            return n
        return te.select(n.equal(0), x.shape[d], n) if isinstance(n, Expr) else x.shape[d] if n == 0 else n

    wanted = [kept(d, n) for d, n in enumerate(operands(writer, shape))]
    known = [n for n in wanted if not isinstance(n, Expr)]
    open_ones = [d for d, n in enumerate(wanted) if isinstance(n, Expr)]
    most = bounds_of(x.count)[1] // max(bounds_of(math.prod(n for n in known if n != -1))[0], 1)
    given = [as_expr(n, _WIDE) for n in wanted]
    rest = functools.reduce(operator.mul, (te.select(n.equal(-1), 1, n) for n in given), as_expr(1, _WIDE))

    def extent(d: int) -> int:
        if not isinstance(n := wanted[d], Expr):
            return n
        if d == open_ones[-1] and -1 not in known:  # The others leave it no choice.
            return -1
        if writer.span(element(shape, d))[0] >= copies:
            return writer.element_size(shape, d, most)
        return writer.found_size(te.select(n.equal(-1), x.count // rest, n), most)

    return list(map(extent, range(len(wanted))))


def run_between(
    writer: NodeWriter, extent: int, start: int | Expr, end: int | Expr, step: int, *, lenient: bool = True
) -> Run:
    """As `Run.sliced`, with ends that may come from data."""
    if not isinstance(start, Expr) and not isinstance(end, Expr):
        return Run.sliced(extent, start, end, step, lenient=lenient)
    if step == 0:
        raise UserError("a slice cannot have a step of 0")

    def clamped(place: Operand, least: int) -> Expr:
        wide = as_expr(place, _WIDE)
        return te.clip(te.select(wide < 0, wide + extent, wide), least, extent - (step < 0)).astype(INDEX)

    first, stop = clamped(start, -(step < 0 and not lenient)), clamped(end, -(step < 0))
    step = max(min(step, MAX_ELEMENTS // 2), -MAX_ELEMENTS // 2)
    length = writer.found_size(te.maximum(-((first - stop) // step), 0), -(-extent // abs(step)))
    if isinstance(start, Expr):
        return Run(length, writer.inner_size("start", te.maximum(first, 0), extent, 0), step)
    return Run(length, Run.sliced(extent, start, 0, step, lenient=lenient).first, step)


def range_length(writer: NodeWriter, ends: Sequence[Tensor]) -> int:
    """From a start, a limit and a step, of which some come from data."""
    start, end, step = (writer.traced(tensor)[0] for tensor in ends)
    first, limit, delta = (element(tensor, 0) for tensor in ends)
    if limit.dtype.is_integer and (start, step) == (0, 1) and (end is not None or writer.span(limit)[0] >= 0):
        return greatest_of(writer.element_size(ends[1], 0), 0)
    if limit.dtype.is_integer:
        first, limit, delta = (x.astype(_WIDE) for x in (first, limit, delta))
        return writer.found_size(te.maximum(-((first - limit) // delta), 0))
    real = DType.FLOAT32 if step in (1, -1) else DType.FLOAT64
    count = te.ceil((limit - first).astype(real) / delta.astype(real))
    return writer.found_size(te.select(count > 0, te.minimum(count, 2.0**62), 0).astype(_WIDE))


def either(writer: NodeWriter, truth: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """One of two tensors of one rank and type. Where their extents differ, the result's is found."""
    if chosen is otherwise:
        return chosen
    if chosen.shape == otherwise.shape:
        return elementwise(te.select, reshape(truth, ()), chosen, otherwise, name="merge")
    condition, (decided,) = element(truth, 0), writer.traced(truth)
    if decided is not None and writer.builder.is_given(decided):
        shape = [b + decided * (a - b) for a, b in zip(chosen.shape, otherwise.shape, strict=True)]
        return te.compute(shape, lambda *i: te.select(as_expr(decided) > 0, chosen[i], otherwise[i]), "merge")

    def extent(a: int, b: int) -> int:
        (least, most), (fewest, greatest) = bounds_of(a), bounds_of(b)
        count = te.select(condition, as_expr(a, INDEX), as_expr(b, INDEX))
        typical, bottom = max(usual(a), usual(b)), max(min(least, fewest), 0)
        return a if a == b else writer.inner_size("", count, max(most, greatest), typical, bottom)

    shape = list(map(extent, chosen.shape, otherwise.shape))

    def load(x: Tensor, index: Sequence[Expr]) -> Expr:
        if x.size == 0:
            return te.const(0, x.dtype)
        return te.select(
            te.all_of(i < n for i, n, own in zip(index, x.shape, shape, strict=True) if n != own), x[index], 0
        )

    return te.compute(shape, lambda *i: te.select(condition, load(chosen, i), load(otherwise, i)), "merge")
