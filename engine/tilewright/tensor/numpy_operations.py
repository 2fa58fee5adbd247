"""The meaning of each plain operation, on NumPy arrays of its operands' type."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.tensor.dtype import Array
from tilewright.tensor.expr import Opcode

_ERFS = np.array([math.erf(n / 1024) for n in range(6 * 1024 + 1)])


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _leading_zeros(a: Array) -> Any:
    bits, smeared = 8 * a.itemsize, a.astype(f"u{a.itemsize}")
    for shift in (1, 2, 4, 8, 16, 32):
        if shift < bits:
            smeared = smeared | (smeared >> shift)
    return bits - np.bitwise_count(smeared)


def _pick(index: Array, *options: Array) -> Any:
    return np.select([index == k for k in range(len(options))], options, options[-1])


def _erf(a: Array) -> Any:
    """Within 1e-13, by its series around the nearest point of a table: NumPy has none, and Python's is slow."""
    x = np.minimum(np.abs(a, dtype=np.float64), 6)
    near = np.rint(np.fmin(x, 6) * 1024) / 1024
    step, slope = x - near, 2 / math.sqrt(math.pi) * np.exp(-near * near)
    rise = slope * step * (1 - step * (near - (2 * near * near - 1) * step / 3))
    return np.copysign(_ERFS[(near * 1024).astype(np.intp)] + rise, a, dtype=np.float64)


def _cast(a: Array) -> Array:
    # NumPy has no direct conversions between bfloat16 and some types.
    return a.astype(np.float32) if a.dtype.name == "bfloat16" else a


OPERATIONS: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: np.add,
    Opcode.SUB: np.subtract,
    Opcode.MUL: np.multiply,
    Opcode.ROUNDED_MUL: np.multiply,
    Opcode.DIV: _divide,
    Opcode.REM: np.fmod,
    Opcode.FLOORDIV: np.floor_divide,
    Opcode.FLOORMOD: np.mod,
    Opcode.MIN: np.minimum,
    Opcode.MAX: np.maximum,
    Opcode.NEG: np.negative,
    Opcode.ABS: np.abs,
    Opcode.AND: np.bitwise_and,
    Opcode.OR: np.bitwise_or,
    Opcode.XOR: np.bitwise_xor,
    Opcode.NOT: np.invert,
    Opcode.SHL: np.left_shift,
    Opcode.SHR: np.right_shift,
    Opcode.CLZ: _leading_zeros,
    Opcode.LT: np.less,
    Opcode.LE: np.less_equal,
    Opcode.EQ: np.equal,
    Opcode.NE: np.not_equal,
    Opcode.PICK: _pick,
    Opcode.CAST: _cast,
    Opcode.SQRT: np.sqrt,
    Opcode.FLOOR: np.floor,
    Opcode.CEIL: np.ceil,
    Opcode.ROUND: np.rint,
    Opcode.TRUNC: np.trunc,
    Opcode.EXP: np.exp,
    Opcode.LOG: np.log,
    Opcode.TANH: np.tanh,
    Opcode.ERF: _erf,
    Opcode.ERFC: np.vectorize(math.erfc, otypes=[np.float64]),
    Opcode.SIN: np.sin,
    Opcode.COS: np.cos,
    Opcode.ATAN: np.arctan,
    Opcode.POW: np.power,
}
