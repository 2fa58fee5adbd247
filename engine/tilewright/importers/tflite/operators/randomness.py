"""Operators whose results are random."""

import struct

from tilewright.graph.compound.randomness import Draws
from tilewright.importers.tflite.call import Call, define
from tilewright.tensor import DType


def _draws(call: Call, *, is_real: bool = True) -> Draws:
    call.require_kernel(call.output.dtype.is_float == is_real)
    seeds = call.option("seed"), call.option("seed2")
    return Draws.of(call, struct.pack("<2q", *seeds) if any(seeds) else None)


define(
    RANDOM_UNIFORM=lambda call: _draws(call).uniform(call.sizes(0), call.output.dtype),
    RANDOM_STANDARD_NORMAL=lambda call: _draws(call).normal(call.sizes(0), call.output.dtype),
    MULTINOMIAL=lambda call: _draws(call, is_real=False).categories(
        call.typed(0, DType.FLOAT32), call.size(1), call.output.dtype
    ),
)
