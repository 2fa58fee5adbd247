"""Matrix products. Floats of 16 bits are summed in float32, and integers of 8 and 16 bits in int32."""

from tilewright.errors import UserError
from tilewright.graph.operators.elementwise import widened
from tilewright.graph.operators.indexing import broadcast_index, broadcast_shape
from tilewright.tensor import te
from tilewright.tensor.expr import Expr, Operand, Reduce, Tensor


def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """NumPy's `matmul`, with either operand's last two dimensions swapped."""
    if min(a.rank, b.rank) == 0:
        raise UserError("a scalar has no matrix product")
    *rows, depth = a.shape[-2:][:: -1 if transpose_a else 1]
    other_depth, *columns = b.shape[-2:][:: -1 if transpose_b else 1]
    if depth != other_depth:
        raise UserError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])

    def value(*i: Expr) -> Reduce:
        r, outer, inner = te.axis(depth), i[: len(batch)], i[len(batch) :]

        def factor(x: Tensor, own: list[Operand], swapped: bool) -> Expr:
            return widened(x[*broadcast_index(x.shape[:-2], outer, batch), *own[:: -1 if swapped else 1]])

        left = factor(a, [*inner[: len(rows)], r], transpose_a)
        return te.sum(left * factor(b, [r, *inner[len(rows) :]], transpose_b), r)

    return te.compute((*batch, *rows, *columns), value, "matmul")
