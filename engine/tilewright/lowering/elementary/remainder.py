"""C's fmod, exactly. With x = a · 2**d units and y = b units, the result is a · 2**d mod b units."""

import math

from tilewright.lowering.elementary.floats import FORMATS, decomposed, times_sign
from tilewright.tensor import te
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Expr

# After these many squarings, what is left of any d fits in one shift.
_SQUARINGS = {DType.FLOAT32: 4, DType.FLOAT64: 6}


def fmod(x: Expr, y: Expr) -> Expr:
    form = FORMATS[x.dtype]
    (dividend, x_exponent), (modulus, y_exponent) = decomposed(x), decomposed(y)
    modulus = te.maximum(modulus, 1)  # a remainder by zero would trap

    def residue(a: Expr) -> Expr:
        rest = te.remainder(a, modulus)
        return te.select(rest < 0, rest + modulus, rest)

    def product(a: Expr, b: Expr) -> Expr:
        # The quotient is off by a few at most, so the wrapped difference is the true one.
        quotient = a.astype(x.dtype) * b.astype(x.dtype) / modulus.astype(x.dtype)
        return residue(a * b - quotient.astype(form.integer) * modulus)

    distance = te.maximum(x_exponent - y_exponent, 0)
    scale = residue(1 << (distance >> _SQUARINGS[x.dtype]))
    for bit in reversed(range(_SQUARINGS[x.dtype])):
        scale = product(scale, scale << ((distance >> bit) & 1))
    units = product(scale, dividend).astype(x.dtype)
    result = times_sign(units * 2.0**-form.fraction_bits * form.power_of_two(y_exponent), x)
    defined = (abs(x) < math.inf) & (abs(y) > 0.0)
    return te.select(defined, te.select(abs(x) < abs(y), x, result), math.nan)
