"""Giving a padded copy on a small core one version for the interior, so that only the border tests each element.

unroll x in 3:                               if i >= 1 and i <= 6:
  unroll c in 16:                     ->       unroll x, c: row[x, c] = a[i + x - 1, c]
    row[x, c] = select(                      else for x in 3:
      1 <= i + x <= 8,                         if 1 <= i + x <= 8: unroll c: row[x, c] = a[i + x - 1, c]
      a[i + x - 1, c], 0)                      else:               unroll c: row[x, c] = 0
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.lowering.arithmetic import fold_conditions
from tilewright.lowering.editing import descended, guarded, mapped
from tilewright.lowering.ir import Block, For, Function, Holds, Statement, Store, every, with_blocks
from tilewright.lowering.rolling import rolled
from tilewright.schedule import Annotation, atom_axes
from tilewright.targets import Target
from tilewright.tensor import Const, DType, Expr, Op, Opcode, rewrite


def separate_borders(function: Function, target: Target) -> Function:
    return replace(function, body=_block(function.body, at_border=False)) if target.backend.scarce_code else function


def _block(block: Block, *, at_border: bool) -> Block:
    return descended(block, partial(_separated, at_border=at_border))


def _separated(statement: Statement, *, at_border: bool) -> Block | None:
    stores = list(every(Store, (statement,)))
    tests = _padding_tests(stores[0].values[0]) if len(stores) == 1 and stores[0].fold is None else []
    if not tests or not isinstance(statement, For | Store) or (isinstance(statement, Store) and not at_border):
        return None
    own, interior = {x.var for x in every(For, (statement,))}, _assuming((statement,), tests, holding=True)
    if isinstance(statement, Store) or all(test.affine.axes.isdisjoint(own) for test in tests):
        return guarded([test.affine for test in tests], interior, _assuming((statement,), tests, holding=False))
    atoms = [atom_axes(atom) for test in tests for atom in test.affine.terms]
    worst = [test.affine.relaxed(test.affine.axes - own)[0] for test in tests]
    can_be_inside = all(x <= own or x.isdisjoint(own) for x in atoms) and all(x.bounds[1] >= 0 for x in worst)
    if not can_be_inside and not at_border:
        return None
    border = with_blocks(rolled(statement), partial(_block, at_border=True))
    if can_be_inside and (not at_border or statement.annotation is Annotation.VECTORIZE):
        return guarded(worst, interior, border)
    return border


def _padding_tests(value: Expr) -> list[Holds]:
    """The conditions that must all hold for the value to be loaded. Where any fails, it is one and the same number."""
    match value:
        case Op(Opcode.CAST | Opcode.BITCAST, (source,)) | Op(Opcode.XOR, (source, Const())):
            return _padding_tests(source)
        case Op(Opcode.SELECT, (condition, chosen, Const())):
            return _padding_tests(chosen) or _conjuncts(condition)
    return []


def _conjuncts(condition: Expr) -> list[Holds]:
    if isinstance(condition, Op) and condition.code is Opcode.AND:
        return [test for part in condition.args for test in _conjuncts(part)]
    return [condition] if isinstance(condition, Holds) else []


def _assuming(block: Block, tests: Sequence[Holds], *, holding: bool) -> Block:
    def rule(node: Expr) -> Expr:
        return Const(holding, DType.BOOL) if node in tests else fold_conditions(node)

    return mapped(block, Store, lambda store: (replace(store, values=rewrite(store.values, rule)),))
