"""Interval arithmetic: bounds on an expression's value, for many ranges of its axes at once."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Const, Expr, Load, Op, Opcode, SizeOf, Tensor, walk
from tilewright.tensor.numpy_operations import OPERATIONS
from tilewright.tensor.sizes import bounds_of

Span = tuple[Any, Any]
"""The least and the greatest value, as float64, for each of some boxes."""


def spans_of(
    roots: Sequence[Expr], box: Mapping[Any, Span], tables: Mapping[Tensor, Span], *, loosely: bool = False
) -> dict[Expr, Span]:
    """`box` bounds the axes or other leaves, and `tables` the tensors. Any other data may be anything.

    Taken `loosely`, in one box, no float is NaN and no wide integer overflows.
    """
    spans: dict[Expr, Span] = {}
    for node in walk(roots):
        least, most = anything = float(node.dtype.lowest), float(node.dtype.highest)
        match node:
            case Const(value):
                spans[node] = float(value), float(value)
            case SizeOf(size):
                spans[node] = float(bounds_of(size)[0]), float(bounds_of(size)[1])
            case Load(tensor):
                spans[node] = tables.get(tensor, anything)
            case Op(Opcode.CHECKED, (_, extent)):
                spans[node] = 0.0, spans[extent][1] - 1.0
            case Op(Opcode.NOT, (truth,), DType.BOOL):
                spans[node] = 1 - spans[truth][1], 1 - spans[truth][0]
            case Op(_, args) if loosely:
                spans[node] = _loose(node, [spans[arg] for arg in args]) or anything
            case Op(code, args):
                given = [spans[arg] for arg in args]
                # A float from data may be NaN, which no interval holds.
                known = None if any(arg.dtype.is_float for arg in (node, *args)) else _interval(code, given)
                low, high = known or anything
                wraps = ~(np.greater_equal(low, least) & np.less_equal(high, most))
                low, high = np.where(wraps, least, low), np.where(wraps, most, high)
                if code in OPERATIONS or code is Opcode.SELECT:
                    exact = functools.reduce(np.logical_and, [np.equal(*span) for span in given])
                    points = [np.asarray(s[0]).astype(arg.dtype.numpy) for s, arg in zip(given, args, strict=True)]
                    result = np.asarray(OPERATIONS.get(code, np.where)(*points)).astype(node.dtype.numpy)
                    low, high = (np.where(exact, result.astype(np.float64), end) for end in (low, high))
                spans[node] = low, high
            case _:
                spans[node] = box.get(node, anything)
    return spans


_RISING = (Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.TRUNC, Opcode.EXP, Opcode.TANH, Opcode.ERF, Opcode.ATAN)


def _loose(node: Op, spans: Sequence[Span]) -> Span | None:
    (a, b), (c, d), dtype = spans[0], spans[-1], node.dtype
    match node.code:
        case code if code in _RISING:
            span: Span | None = OPERATIONS[code](np.float64(a)), OPERATIONS[code](np.float64(b))
        case Opcode.SQRT | Opcode.LOG as code:
            span = OPERATIONS[code](max(a, 0.0)), OPERATIONS[code](max(b, 0.0))
        case Opcode.SIN | Opcode.COS:
            span = -1.0, 1.0
        case Opcode.MUL:
            span = _hull([x * y if x and y else 0.0 for x in (a, b) for y in (c, d)])
        case Opcode.DIV if dtype.is_float:
            span = _if(c > 0 or d < 0, _hull([np.divide(x, y) for x in (a, b) for y in (c, d)]))
        case Opcode.DIV | Opcode.FLOORDIV as code if d < 0:
            span = _interval(code, [(-b, -a), (-d, -c)])
        case Opcode.REM if dtype.is_float:
            span = min(max(a, -max(d, -c)), 0.0), max(min(b, max(d, -c)), 0.0)
        case Opcode.CAST if not dtype.is_float:
            span = (np.trunc(a), np.trunc(b)) if dtype.is_integer else None
        case code:
            span = _interval(code, spans)
    if span is None:
        return None
    low, high = (sign * np.inf if np.isnan(end) else float(end) for sign, end in zip((-1, 1), span, strict=True))
    if dtype.is_signed and dtype.bytes >= 4:
        return max(low, float(dtype.lowest)), min(high, float(dtype.highest))
    return (low, high) if dtype.lowest <= low and high <= dtype.highest else None


def _interval(code: Opcode, spans: Sequence[Span]) -> Span | None:
    """Bounds on an operation of integers or truth values, before any wrapping."""
    (a, b), (c, d) = spans[0], spans[-1]
    match code:
        case Opcode.ADD:
            return a + c, b + d
        case Opcode.SUB:
            return a - d, b - c
        case Opcode.NEG:
            return -b, -a
        case Opcode.ABS:
            return np.maximum(0, np.maximum(a, -b)), np.maximum(b, -a)
        case Opcode.MIN | Opcode.MAX:
            return OPERATIONS[code](a, c), OPERATIONS[code](b, d)
        case Opcode.CAST:
            return a, b
        case Opcode.MUL:
            return _hull([x * y for x in (a, b) for y in (c, d)])
        case Opcode.FLOORDIV | Opcode.DIV:
            rounded = np.floor if code is Opcode.FLOORDIV else np.trunc
            return _if(c > 0, _hull([rounded(np.divide(x, y)) for x in (a, b) for y in (c, d)]))
        case Opcode.SHR:
            return _if(c >= 0, _hull([np.floor(x / np.exp2(y)) for x in (a, b) for y in (c, d)]))
        case Opcode.FLOORMOD | Opcode.REM:
            within = (c == d) & (np.floor_divide(a, c) == np.floor_divide(b, c))
            span = np.where(within, np.mod(a, c), 0), np.where(within, np.mod(b, c), d - 1)
            return _if((c > 0) & ((a >= 0) | (code is Opcode.FLOORMOD)), span)
        case Opcode.LT | Opcode.LE:
            return 1.0 * OPERATIONS[code](b, c), 1.0 * OPERATIONS[code](a, d)
        case Opcode.EQ:
            return 0.0, 1.0 * ((a <= d) & (c <= b))
        case Opcode.NE:
            return 1.0 * ((a > d) | (c > b)), 1.0
        case Opcode.AND:
            highest = np.minimum(np.where(a >= 0, b, np.inf), np.where(c >= 0, d, np.inf))
            return 1.0 * ((a == 1) & (b == 1) & (c == 1) & (d == 1)), highest
        case Opcode.OR:
            return _if(
                (a >= 0) & (c >= 0), (np.maximum(a, c), np.where(np.maximum(b, d) <= 1, np.maximum(b, d), b + d))
            )
        case Opcode.SELECT:
            (e, f), either = spans[1], _hull([*spans[1], c, d])
            return np.select([a > 0, b == 0], [e, c], either[0]), np.select([a > 0, b == 0], [f, d], either[1])
        case Opcode.PICK:
            return _hull([end for span in spans[1:] for end in span])
    return None


def _hull(values: Sequence[Any]) -> Span:
    return functools.reduce(np.minimum, values), functools.reduce(np.maximum, values)


def _if(holds: Any, span: Span) -> Span:
    return np.where(holds, span[0], -np.inf), np.where(holds, span[1], np.inf)
