"""Ending a loop where a size that varies leaves it nothing to do, so that time follows the size.

for i.0 in 86:                              for i.0 in 86, while i.0 < (n + 5) // 6:
  if n - 1 - i.0*6 >= 0: ...      ->          ...
"""

from dataclasses import replace
from functools import cache

from tilewright.lowering.ir import Allocate, Block, For, Function, If, every, with_blocks
from tilewright.schedule import Affine, Annotation, parameters_in
from tilewright.targets import Target


def limit_loops(function: Function, _target: Target) -> Function:
    return replace(function, body=with_limits(function.body)) if function.sizes else function


def with_limits(block: Block) -> Block:
    static = {loop.var for loop in every(For, block) if loop.annotation.is_static}

    def limited(loop: For) -> For:
        while loop.annotation in (Annotation.NONE, Annotation.PARALLEL) and (
            found := _only_guard(loop.body) or (None if loop.limits else _last_remainder(loop.body))
        ):
            condition, inside = found
            step = -condition.terms.get(loop.var, 0)
            rest = condition + Affine({loop.var: step})
            if step <= 0 or not parameters_in(rest.axes) or rest.axes & {loop.var, *static}:
                break
            loop = replace(loop, body=inside, limits=tuple(dict.fromkeys([*loop.limits, rest // step + 1])))
        return loop

    @cache  # Several branches may have the very same block, which is then written out once.
    def each(statements: Block) -> Block:
        inner = (new for statement in statements for new in with_blocks(statement, each))
        return tuple(limited(x) if isinstance(x, For) else x for x in inner)

    return each(block)


def _only_guard(block: Block) -> tuple[Affine, Block] | None:
    """The condition under which the block does anything, and what it does then."""
    match block:
        case (If(condition, then, ()),):
            return condition, then
        case (If(condition, (), otherwise),):
            return condition * -1 - 1, otherwise
        case (Allocate(buffers, body),) if found := _only_guard(body):
            return found[0], (Allocate(buffers, found[1]),)
    return None


def _last_remainder(block: Block) -> tuple[Affine, Block] | None:
    """As `_only_guard`, for a chain of versions whose every condition implies the next."""
    match block:
        case (If(condition, _, otherwise) as branch,):
            found = _only_guard(otherwise) or _last_remainder(otherwise)
            if found and (found[0] - condition).bounds[0] >= 0:
                return found[0], (replace(branch, otherwise=found[1]),)
    return None
