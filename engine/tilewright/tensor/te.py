"""The language in which operators are written.

a, b = te.placeholder((64, 32)), te.placeholder((32, 48))
r = te.axis(32)
c = te.compute((64, 48), lambda i, j: te.sum(a[i, r] * b[r, j], r))
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from tilewright.errors import UserError
from tilewright.tensor.dtype import INDEX, DType
from tilewright.tensor.expr import (
    Axis,
    Const,
    Earlier,
    Expr,
    Op,
    Opcode,
    Operand,
    Partial,
    Reduce,
    Scan,
    Scatter,
    Tensor,
    apply,
    as_expr,
    unify,
)
from tilewright.tensor.sizes import Symbol, folded, whole

Axes = Axis | Sequence[Axis]


def placeholder(
    shape: Sequence[int], dtype: DType | str = DType.FLOAT32, name: str = "input", *, constant: bool = False
) -> Tensor:
    """An input. A constant one is known at build time, so it may be repacked."""
    return Tensor(name, tuple(map(whole, shape)), (DType(dtype),), constant=constant)


def axis(extent: int, name: str = "r") -> Axis:
    """A variable to reduce or scatter over."""
    return Axis.over(name, extent)


def compute(
    shape: Sequence[int],
    value: Callable[..., "Operand | Reduce"],
    name: str = "compute",
    *,
    schedule_rule: str | None = None,
) -> Tensor:
    """The tensor whose element at each index is `value(*index)`. A reduction must be the whole value."""
    axes = _axes_of(shape)
    result = value(*axes)
    body = result if isinstance(result, Reduce) else as_expr(result)
    dtypes = tuple(v.dtype for v in body.values) if isinstance(body, Reduce) else (body.dtype,)
    return Tensor(name, tuple(a.length for a in axes), dtypes, axes, body, rule=schedule_rule)


def scatter(
    base: Tensor,
    over: Sequence[int],
    update: Callable[..., tuple[Sequence[Operand], Expr]],
    combine: Callable[[Expr, Expr], Expr] = lambda _old, new: new,
    name: str = "scatter",
) -> Tensor:
    """A copy of `base`, then one store for each index of the shape `over`: `update` gives its place and value."""
    axes, points = _axes_of(base.shape), _axes_of(over)
    place, value = update(*points)
    indices = tuple(as_expr(i, INDEX).astype(INDEX) for i in place)
    merge = combine(Partial(0, 0, base.dtype), Partial(1, 0, base.dtype)).astype(base.dtype)
    return Tensor(name, base.shape, base.dtypes, axes, Scatter(base[axes], points, indices, value, merge))


def scan(
    steps: int,
    initial: Sequence[Tensor],
    advance: Callable[[Axis, Sequence[Tensor]], Sequence[Tensor]],
    name: str = "scan",
) -> Tensor:
    """A recurrence over states of one shape: `advance(step, states)` gives the next states.

    The result has shape `(steps, *shape)` and a field for each state: `result.load((t, ...), k)` is state k after
    step t. Tensors made inside `advance` may use `step`, and must not be read outside it.
    """
    shape, dtypes = initial[0].shape, tuple(state.dtype for state in initial)

    def row(step: Axis, earlier: Tensor) -> Sequence[Tensor]:
        def previous(k: int) -> Tensor:
            return compute(shape, lambda *i: select(step < 1, initial[k][i], earlier.load((step - 1, *i), k)), "state")

        return advance(step, [previous(k) for k in range(len(initial))])

    return recurrence((steps, *shape), dtypes, row, name)


def recurrence(
    shape: Sequence[int], dtypes: Sequence[DType], row: Callable[[Axis, Tensor], Sequence[Tensor]], name: str = "scan"
) -> Tensor:
    """A scan whose steps may look further back: `row(step, result)` may read any of the result's rows before `step`."""
    step, *rest = axes = _axes_of(shape)
    earlier = Tensor("earlier", tuple(shape), tuple(dtypes), body=Earlier())
    states = row(step, earlier)
    if [(s.shape, s.dtype) for s in states] != [(earlier.shape[1:], dtype) for dtype in dtypes]:
        raise UserError(f"the states of scan '{name}' must keep one shape and their types, but became {list(states)}")
    return Tensor(name, earlier.shape, earlier.dtypes, axes, Scan(tuple(state[rest] for state in states), earlier))


def reduce(
    values: Sequence[Expr],
    axes: Axes,
    identity: Sequence[float],
    combine: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]],
) -> Reduce:
    """A reduction of several values together, such as a maximum with its position."""
    wide = tuple(unify([value])[0] for value in values)
    left, right = ([Partial(side, k, v.dtype) for k, v in enumerate(wide)] for side in (0, 1))
    start = tuple(const(x, v.dtype) for x, v in zip(identity, wide, strict=True))
    return Reduce((axes,) if isinstance(axes, Axis) else tuple(axes), wide, start, tuple(combine(left, right)))


def _fold(code: Opcode, value: Expr, axes: Axes, identity: float) -> Reduce:
    return reduce([value], axes, [identity], lambda a, b: [apply(code, a[0], b[0])])


def sum(value: Expr, axes: Axes) -> Reduce:
    return _fold(Opcode.ADD, value, axes, 0)


def prod(value: Expr, axes: Axes) -> Reduce:
    return _fold(Opcode.MUL, value, axes, 1)


def max(value: Expr, axes: Axes) -> Reduce:
    return _fold(Opcode.OR if value.dtype is DType.BOOL else Opcode.MAX, value, axes, value.dtype.lowest)


def min(value: Expr, axes: Axes) -> Reduce:
    return _fold(Opcode.AND if value.dtype is DType.BOOL else Opcode.MIN, value, axes, value.dtype.highest)


def const(value: float, dtype: DType | str) -> Const:
    result = as_expr(value, DType(dtype))
    assert isinstance(result, Const)
    return result


def select(condition: Expr | bool, chosen: Operand, otherwise: Operand) -> Expr:
    sides = unify([chosen, otherwise], widen=False)
    if not isinstance(condition, Expr):
        return sides[0 if condition else 1]
    return Op(Opcode.SELECT, (condition.astype(DType.BOOL), *sides), sides[0].dtype)


def all_of(conditions: Iterable[Expr]) -> Expr | bool:
    """The conjunction of the conditions: True if there are none."""
    listed = list(conditions)
    return functools.reduce(operator.and_, listed) if listed else True


def pick(index: Expr, options: Sequence[Operand]) -> Expr:
    """`options[index]`. It costs nothing once the index's loop is unrolled."""
    values = unify(options, widen=False)
    return Op(Opcode.PICK, (index, *values), values[0].dtype)


def checked(index: Expr, extent: int) -> Expr:
    """An index that comes from data, of any integer type. Outside `range(extent)`, the kernel returns an error."""
    return Op(Opcode.CHECKED, (index, as_expr(extent, INDEX)), INDEX)


def _function(code: Opcode) -> Callable[..., Expr]:
    return functools.partial(apply, code)


minimum, maximum, remainder, power = map(_function, (Opcode.MIN, Opcode.MAX, Opcode.REM, Opcode.POW))
floor, ceil, round, trunc = map(_function, (Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.TRUNC))
sqrt, exp, log, tanh, erf = map(_function, (Opcode.SQRT, Opcode.EXP, Opcode.LOG, Opcode.TANH, Opcode.ERF))
sin, cos, atan, leading_zeros = map(_function, (Opcode.SIN, Opcode.COS, Opcode.ATAN, Opcode.CLZ))


def clip(value: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(value, low), high)


def size_from(size: int, value: Callable[[Symbol], Operand]) -> Expr:
    """The arithmetic of a size, on a value for each of its symbols."""
    return as_expr(folded(size, value, lambda top, bottom: as_expr(top) // bottom, maximum), INDEX)


def _axes_of(shape: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(Axis.over(f"i{d}", extent) for d, extent in enumerate(shape))
