"""Adding up what is the same for a whole column of results, so that the rows of a tile share that work.

sum[i, j] - zero[0] * const1[j] + const2[j]   ->   sum[i, j] + (const2[j] - zero[0] * const1[j])
"""

from tilewright.lowering.ir import Read
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Const, Expr, Op, Opcode


def collect_offsets(node: Expr) -> Expr:
    """A rule for `rewrite`. Integer sums wrap around, so their order is free."""
    match node:
        case Op(Opcode.ADD | Opcode.SUB as outer, (Op(Opcode.ADD | Opcode.SUB as inner, (value, a)), b), DType.INT32):
            if _is_offset(a) and _is_offset(b) and not _is_offset(value):
                return Op(inner, (value, a + b if inner is outer else a - b), node.dtype)
    return node


def _is_offset(node: Expr) -> bool:
    match node:
        case Read(buffer, _, None):
            return buffer.role == "constant" or buffer.size == 1
        case Op(Opcode.ADD | Opcode.SUB | Opcode.MUL | Opcode.CAST, args):
            return all(map(_is_offset, args))
    return isinstance(node, Const)
