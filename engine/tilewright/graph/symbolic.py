"""Shape arithmetic on sizes that vary: a small node whose inputs are constants and sizes is worked out while reading.

Concat(Gather(Shape(x), 0), [-1, 32])   ->   [batch, -1, 32]

An element is a number, a size, or a formula: an expression of sizes that is no size itself, as `0.5 * n` is not.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.graph.formulas import as_size, simplest
from tilewright.tensor import (
    Array,
    Axis,
    Const,
    Dag,
    DType,
    Expr,
    Load,
    Op,
    Opcode,
    Partial,
    Reduce,
    Size,
    SizeOf,
    Tensor,
    as_expr,
    bounds_of,
    greatest_of,
    least_of,
    points,
    te,
)
from tilewright.tensor.numpy_operations import OPERATIONS

_MOST_POINTS = 256
"""Of one stage. A shape has a few elements, and so has all that is made from one."""


class _Unknown(Exception):
    """Only a kernel can compute the element."""


class Opaque:
    """An element that depends on data. It stays itself where it is only moved."""


_VARYING = Size, Expr, Opaque


def worked_out(dag: Dag, inputs: Sequence[Array], *, partly: bool = False) -> list[Array] | None:
    """Each output as an array of objects, which are numbers, sizes and formulas. None if the DAG has no such result.

    Worked out `partly`, the inputs and the outputs may hold opaque elements too.
    """
    if any(tensor.varies for tensor in dag.tensors) or any(points(stage) > _MOST_POINTS for stage in dag.stages):
        return None
    values: dict[Tensor, Array] = dict(zip(dag.inputs, inputs, strict=True))
    for stage in dag.stages:
        values[stage] = result = np.empty(stage.shape, object)
        for index in np.ndindex(stage.shape):
            try:
                result[index] = _element(stage, dict(zip(stage.axes, index, strict=True)), values)
            except _Unknown:
                if not partly:
                    return None
                result[index] = Opaque()
    return [values[tensor] for tensor in dag.outputs]


def size_tensor(sizes: Array | Sequence[int] | int, dtype: DType) -> Tensor:
    """The tensor of some numbers, sizes and formulas."""
    elements = np.array(sizes, object)
    flat = [as_expr(x, dtype) for x in elements.flat]
    strides = [int(np.prod(elements.shape[d + 1 :])) for d in range(elements.ndim)]

    def value(*i: Expr) -> Expr:
        return te.pick(sum(map(operator.mul, i, strides), as_expr(0)), flat) if len(flat) > 1 else flat[0]

    return te.compute(elements.shape, value, "sizes")


def _element(stage: Tensor, at: Mapping[Axis, int], values: Mapping[Tensor, Array]) -> Any:
    match stage.body:
        case Expr() as body:
            return _value(body, at, values)
        case Reduce(axes, (term,), (identity,), (combine,)) if not stage.symbols:
            total = _value(identity, {}, {})
            for index in np.ndindex(*(axis.extent for axis in axes)):
                own = _value(term, {**at, **dict(zip(axes, index, strict=True))}, values)
                total = _value(combine, {}, {}, (total, own))
            return total
    raise _Unknown


def _value(root: Expr, at: Mapping[Axis, int], values: Mapping[Tensor, Array], sides: Sequence[Any] = ()) -> Any:
    def value(node: Expr) -> Any:
        match node:
            case Const(number):
                return number
            case Axis() if node in at:
                return at[node]
            case SizeOf(size):
                return size
            case Partial(side):
                return sides[side]
            case Load(tensor, indices) if tensor in values:
                element = values[tensor][tuple(map(steady, indices))]
                return element.item() if isinstance(element, np.generic) else element
            case Op(Opcode.SELECT, (condition, chosen, otherwise)):
                if not isinstance(truth := value(condition), _VARYING):
                    return value(chosen if truth else otherwise)
                return _varying(node, [truth, value(chosen), value(otherwise)])
            case Op(Opcode.PICK, (index, *options)):
                return value(options[steady(index)])
            case Op(Opcode.CHECKED, (index, extent)) if 0 <= steady(index) < steady(extent):
                return value(index)
            case Op(code, args) if code is not Opcode.CHECKED:
                operands = list(map(value, args))
                return (_varying if any(isinstance(x, _VARYING) for x in operands) else _on_numbers)(node, operands)
        raise _Unknown

    def steady(node: Expr) -> int:
        if isinstance(number := value(node), _VARYING):
            raise _Unknown
        return int(number)

    return value(root)


def _on_numbers(node: Op, operands: Sequence[Any]) -> Any:
    if node.code is Opcode.BITCAST:
        raise _Unknown
    arrays = [np.asarray(x, arg.dtype.numpy) for x, arg in zip(operands, node.args, strict=True)]
    with np.errstate(all="ignore"):
        result = arrays[0] if node.code is Opcode.CAST else OPERATIONS[node.code](*arrays)
        return np.asarray(result).astype(node.dtype.numpy).item()


def _varying(node: Op, operands: Sequence[Any]) -> Any:
    if any(isinstance(x, Opaque) for x in operands):
        if node.code is Opcode.CAST and node.dtype.holds(node.args[0].dtype):
            return operands[0]
        raise _Unknown
    with contextlib.suppress(_Unknown):
        return simplest(_on_sizes(node, operands))
    if node.code is Opcode.BITCAST or any(x.dtype.is_half for x in (node, *node.args)):
        raise _Unknown
    code = Opcode.ROUNDED_MUL if node.code is Opcode.MUL and node.dtype.is_float else node.code
    formula = Op(code, tuple(as_expr(x, arg.dtype) for x, arg in zip(operands, node.args, strict=True)), node.dtype)
    size = as_size(formula) if not node.dtype.is_float or node.code in _ROUNDINGS else None
    return formula if size is None else size


def _positive(n: int) -> int:
    """1 if it is, and otherwise 0."""
    return least_of(greatest_of(n, 0), 1)


def _truncated(a: int, b: int) -> int:
    if bounds_of(b)[0] < 0:
        raise _Unknown
    return greatest_of(a, 0) // b - greatest_of(-a, 0) // b


_ROUNDINGS = (Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.TRUNC)
_ON_SIZES: dict[Opcode, Callable[..., int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.NEG: operator.neg,
    Opcode.ABS: abs,
    Opcode.MIN: least_of,
    Opcode.MAX: greatest_of,
    Opcode.LT: lambda a, b: _positive(b - a),
    Opcode.LE: lambda a, b: 1 - _positive(a - b),
    Opcode.EQ: lambda a, b: 1 - _positive(abs(a - b)),
    Opcode.NE: lambda a, b: _positive(abs(a - b)),
    Opcode.SELECT: lambda truth, a, b: b + truth * (a - b),
    **dict.fromkeys((Opcode.CAST, *_ROUNDINGS), lambda a: a),
}
_ON_INTEGERS: dict[Opcode, Callable[..., int]] = {
    Opcode.DIV: _truncated,
    Opcode.REM: lambda a, b: a - _truncated(a, b) * b,
    Opcode.FLOORDIV: operator.floordiv,
    Opcode.FLOORMOD: operator.mod,
}
_ON_TRUTHS: dict[Opcode, Callable[..., int]] = {
    Opcode.CAST: lambda a: _positive(abs(a)),
    Opcode.NOT: lambda a: 1 - a,
    Opcode.AND: operator.mul,
    Opcode.OR: greatest_of,
    Opcode.XOR: lambda a, b: abs(a - b),
}


def _on_sizes(node: Op, operands: Sequence[Any]) -> int:
    """A truth is a size of 0 or 1, and a float is one as long as it is whole."""
    special = _ON_TRUTHS if node.dtype is DType.BOOL else _ON_INTEGERS if node.dtype.is_integer else {}
    operation = special.get(node.code) or _ON_SIZES.get(node.code)
    if any(isinstance(x, Expr) for x in operands):
        raise _Unknown
    is_by_zero = node.code in _ON_INTEGERS and operands[1] == 0
    if operation is None or is_by_zero or any(isinstance(x, float) and not x.is_integer() for x in operands):
        raise _Unknown
    result = operation(*(x if isinstance(x, Size) else int(x) for x in operands))
    exact = 1 << np.finfo(node.dtype.numpy).nmant + 1 if node.dtype.is_float and not node.dtype.is_half else 256
    low, high = (-exact, exact) if node.dtype.is_float else (node.dtype.lowest, node.dtype.highest)
    least, most = bounds_of(result)
    if least < low or most > high or (isinstance(result, Size) and max(-least, most) >> 31):
        raise _Unknown
    return result
