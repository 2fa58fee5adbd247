"""Tensor expressions: what a computation means, with nothing said of how it runs."""

# isort: skip_file
# fmt: off
from tilewright.tensor.conditions import Sizes, require, require_at_least, require_equal, require_same
from tilewright.tensor.contraction import Contraction, Window
from tilewright.tensor.dag import (
    Dag, axes_in, course, depth_of, fastest_dimension, is_constant, is_contiguous, is_heavy, on_data, operations,
    points, producers, redirected, sliding_axes, tap_along,
)
from tilewright.tensor.dtype import INDEX, Array, DType, Shape, bytes_of
from tilewright.tensor.evaluate import Evaluation, Parts, Points, stage_runs
from tilewright.tensor.expr import (
    COMPARISONS, TRANSCENDENTALS, Axis, Const, Earlier, Expr, Load, Op, Opcode, Operand, Partial, Reduce, Scan, Scatter,
    SizeOf, Tensor, apply, as_expr, combined, rewrite, substitute, walk,
)
from tilewright.tensor.fixing import as_usual, at_sizes, valid_sizes
from tilewright.tensor.printing import expression_text, stage_text
from tilewright.tensor.sizes import (
    Size, Symbol, Undecided, bounds_of, greatest_of, least_of, room_for, size_at, symbols_in, usual, whole,
)
from tilewright.tensor.workload import Workload, axis_names, role_of
