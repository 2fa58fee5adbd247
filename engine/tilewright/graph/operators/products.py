"""Sums of products: matrix products, and convolutions in any number of dimensions.

Each is the bare sum: bias and scaling belong to a following stage. Floats of 16 bits are summed in float32, and
integers of 8 and 16 bits in int32.
"""

from collections.abc import Callable, Sequence

from tilewright.errors import UserError
from tilewright.graph.operators.elementwise import widened
from tilewright.graph.operators.indexing import affine, broadcast_index, broadcast_shape
from tilewright.graph.operators.windows import Sliding
from tilewright.tensor import Expr, Operand, Reduce, Size, Tensor, require_equal, require_same, te

Weight = Callable[[Expr, Operand, Sequence[Operand]], Expr]
"""The weight for an output channel, an input channel within its group, and a tap."""


def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """NumPy's `matmul`, with either operand's last two dimensions swapped."""
    if min(a.rank, b.rank) == 0:
        raise UserError("a scalar has no matrix product")
    *rows, depth = a.shape[-2:][:: -1 if transpose_a else 1]
    other_depth, *columns = b.shape[-2:][:: -1 if transpose_b else 1]
    if not require_equal(depth, other_depth):
        raise UserError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])

    def value(*i: Expr) -> Reduce:
        r, outer, inner = te.axis(other_depth if isinstance(depth, Size) else depth), i[: len(batch)], i[len(batch) :]

        def factor(x: Tensor, own: list[Operand], swapped: bool) -> Expr:
            return widened(x[*broadcast_index(x.shape[:-2], outer, batch), *own[:: -1 if swapped else 1]])

        left = factor(a, [*inner[: len(rows)], r], transpose_a)
        return te.sum(left * factor(b, [r, *inner[len(rows) :]], transpose_b), r)

    return te.compute((*batch, *rows, *columns), value, "matmul")


def convolve(x: Tensor, weight: Weight, channels: int, sliding: Sliding, groups: int = 1, fill: Operand = 0) -> Tensor:
    inputs, outputs = per_group(sliding.split(x.shape)[1], channels, groups)
    padded = sliding.padded(x, fill)

    def value(*i: Expr) -> Reduce:
        n, k, positions = sliding.split(i)
        taps = sliding.taps()
        group = 0 if groups == 1 else k if outputs == 1 else k // outputs
        own = [] if inputs == 1 and groups > 1 else [te.axis(inputs, "c")]
        c: Operand = own[0] if own else 0
        data = padded[sliding.join(n, affine([(group, inputs), (c, 1)]), sliding.at(positions, taps))]
        return te.sum(widened(data) * widened(weight(k, c, taps)), [*own, *taps])

    return te.compute(sliding.output_shape(x.shape, channels), value, "conv")


def per_group(inputs: int, outputs: int, groups: int) -> tuple[int, int]:
    if groups < 1 or not require_same([inputs % groups, outputs % groups], [0, 0]):
        raise UserError(f"{groups} groups do not divide {inputs} input and {outputs} output channels")
    return inputs // groups, outputs // groups
