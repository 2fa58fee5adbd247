"""Multiplying in place of dividing, where the last bit cannot matter: attention's scale, and GELU's.

A division takes as long as twenty multiplications. The product with a reciprocal may differ from it by one unit in the
last place, so it is used only if the quotient goes smoothly into a function that is no more exact than that.
"""

import numpy as np

from tilewright.tensor.dag import Dag
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Const, Expr, Op, Opcode, Tensor, rewrite, walk

_INEXACT = frozenset({Opcode.EXP, Opcode.TANH, Opcode.ERF, Opcode.ERFC})
_SMOOTH = frozenset({Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.NEG, Opcode.MIN, Opcode.MAX})


def with_reciprocals(dag: Dag) -> Dag:
    blurring: set[Tensor] = set()  # stages that pass nothing on exactly
    loose: set[Tensor] = set()  # stages that only those read
    for stage in reversed(dag.stages):
        codes = {x.code for x in walk(stage.expressions()) if isinstance(x, Op) and _takes_floats(x)}
        if stage not in dag.outputs and blurring.issuperset(dag.consumers[stage]) and codes <= _SMOOTH:
            loose.add(stage)
        if stage in loose or (
            isinstance(stage.body, Op) and stage.body.code in _INEXACT and codes <= _SMOOTH | _INEXACT
        ):
            blurring.add(stage)
    if not loose:
        return dag
    return dag.rebuilt(
        lambda old, new: new.with_expressions(rewrite(new.expressions(), _multiplied)) if old in loose else new
    )


def _takes_floats(node: Op) -> bool:
    return node.code is not Opcode.SELECT and any(arg.dtype.is_float for arg in node.args)


def _multiplied(node: Expr) -> Expr:
    match node:
        case Op(Opcode.DIV, (dividend, Const(divisor)), DType.FLOAT32) if 1e-30 < abs(divisor) < 1e30:
            return dividend * float(1 / np.float32(divisor))
    return node
