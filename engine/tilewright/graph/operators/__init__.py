"""Operators as tensor expressions, free of any file format. They say what is computed, never how."""

# isort: skip_file
# fmt: off
from tilewright.graph.operators.elementwise import arithmetic_type, cast, widened
from tilewright.graph.operators.fixed_point import (
    Lookup, Multiplier, multiply, requantize, rescale, rounded_away, rounding_shift,
)
from tilewright.graph.operators.gather import reverse_sequences
from tilewright.graph.operators.indexing import (
    affine, broadcast_load, broadcast_shape, dimension, flatten, inside, put, shifted, unflatten, wrapped,
)
from tilewright.graph.operators.movement import (
    Run, agreeing, concatenate, filled, pad, reshape, split, stack, take, take_along, tile, transpose,
)
from tilewright.graph.operators.products import convolve, matmul
from tilewright.graph.operators.quantized import Quantized, signed, window_sums
from tilewright.graph.operators.reduction import (
    arg_extreme, cumulative, extreme, log_total, mean, moments, reduce, softmax, total,
)
from tilewright.graph.operators.windows import Sliding, Window, average_pool, max_pool, pool
