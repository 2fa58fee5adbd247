"""Folding conditions whose outcome is known."""

from tilewright.lowering.ir import Holds
from tilewright.schedule.affine import Affine
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Const, Expr, Op, Opcode


def holds(affine: Affine) -> Expr:
    """Whether `affine >= 0`."""
    low, high = affine.bounds
    return Const(low >= 0, DType.BOOL) if low >= 0 or high < 0 else Holds(affine)


def fold_conditions(node: Expr) -> Expr:
    """A rule for `rewrite`."""
    match node:
        case Op(Opcode.SELECT, (Const(known), chosen, otherwise)):
            return chosen if known else otherwise
        case Op(Opcode.PICK, (Const(known), *options)) if 0 <= known < len(options):
            return options[int(known)]
        case Op(Opcode.NOT, (Const(known),), DType.BOOL):
            return Const(not known, DType.BOOL)
        case Op(Opcode.NOT, (Holds(affine),)):
            return Holds(affine * -1 - 1)
        case Op(Opcode.AND | Opcode.OR as code, (Const(known), other) | (other, Const(known)), DType.BOOL):
            return other if bool(known) == (code is Opcode.AND) else Const(known, DType.BOOL)
    return node
