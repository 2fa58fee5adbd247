"""Finding and changing the stores, reads, indices and operands of a block."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.intrinsics import Intrinsic
from tilewright.lowering import ir
from tilewright.lowering.arithmetic import expand_arithmetic, fold_conditions, holds
from tilewright.schedule import Affine
from tilewright.tensor import Axis, Expr, Partial, Reduce, rewrite, walk


def written(block: Sequence[ir.Statement]) -> set[ir.Buffer]:
    return {target.buffer for store in ir.every(ir.Store, block) for target in store.targets}


def guarded(
    conditions: Sequence[Affine], then: ir.Block, otherwise: ir.Block = (), usually: bool | None = None
) -> ir.Block:
    """The first condition is outermost. Every branch has the very same `otherwise`, which is written out once."""
    for condition in reversed(conditions):
        then = (ir.If(condition, then, otherwise, usually),) if then or otherwise else ()
    return then


def mapped(block: ir.Block, kind: type[ir.Kind], change: Callable[[ir.Kind], ir.Block]) -> ir.Block:
    """Each statement of this kind replaced by `change(statement)`, after those inside it."""
    inner = (new for statement in block for new in ir.with_blocks(statement, lambda body: mapped(body, kind, change)))
    return tuple(new for old in inner for new in (change(old) if isinstance(old, kind) else (old,)))


def descended(block: ir.Block, change: Callable[[ir.Statement], ir.Block | None]) -> ir.Block:
    """Each statement replaced by `change(statement)`, outermost first. Where that is None, those inside it are."""
    result: list[ir.Statement] = []
    for statement in block:
        new = change(statement)
        result += ir.with_blocks(statement, lambda body: descended(body, change)) if new is None else new
    return tuple(result)


def rewritten(block: ir.Block, rule: Callable[[Expr], Expr]) -> ir.Block:
    """`rule` applied to the expressions of every store. It must turn a read into a read."""

    def change(store: ir.Store) -> ir.Block:
        nodes, count = rewrite((*store.targets, *store.values), rule), len(store.targets)
        return (
            replace(store, targets=tuple(x for x in nodes[:count] if isinstance(x, ir.Read)), values=nodes[count:]),
        )

    return mapped(block, ir.Store, change)


def reallocated(block: ir.Block, buffers: Mapping[ir.Buffer, ir.Buffer]) -> ir.Block:
    return mapped(block, ir.Allocate, lambda x: (replace(x, buffers=tuple(buffers.get(b, b) for b in x.buffers)),))


def substitution(values: Mapping[Axis, Affine]) -> Callable[[Expr], Expr]:
    """A rule for `rewrite`."""

    def rule(node: Expr) -> Expr:
        match node:
            case ir.Read(offset=offset):
                return replace(node, offset=offset.substituted(values))
            case ir.Index(affine):
                return ir.Index(affine.substituted(values))
            case ir.Holds(affine):
                return holds(affine.substituted(values))
        return fold_conditions(node)

    return rule


def substituted(block: ir.Block, values: Mapping[Axis, Affine]) -> ir.Block:
    """With these values in every offset, index and condition."""
    block = mapped(block, ir.If, lambda branch: (replace(branch, condition=branch.condition.substituted(values)),))
    block = mapped(block, ir.For, lambda loop: (_with_limits(loop, values),))
    return rewritten(block, substitution(values))


def _with_limits(loop: ir.For, values: Mapping[Axis, Affine]) -> ir.For:
    return replace(loop, limits=tuple(limit.substituted(values) for limit in loop.limits)) if loop.limits else loop


def axes_used(nodes: Sequence[Expr]) -> frozenset[Axis]:
    forms = (
        x.offset if isinstance(x, ir.Read) else x.affine
        for x in walk(nodes)
        if isinstance(x, ir.Read | ir.Index | ir.Holds)
    )
    return frozenset[Axis]().union(*(form.axes for form in forms))


def operands_of(store: ir.Store, intrinsic: Intrinsic, loops: Sequence[Axis]) -> dict[str, Expr]:
    """What stands for each of the intrinsic's inputs, under these tensorized loops."""

    def moving(node: Expr) -> list[int]:
        used = axes_used([node])
        return [place for place, var in enumerate(loops) if var in used]

    assert isinstance(intrinsic.pattern.body, Reduce)
    term = next(_terms_in(store.values[0], intrinsic.pattern.body.combine[0]))
    found = intrinsic.operands(_lowered(intrinsic), term, moving)
    assert found is not None, f"lowering has changed the arithmetic of {store.stage}"
    return found


def _terms_in(value: Expr, combine: Expr) -> Iterator[Expr]:
    """What the value has where the combiner has its right side."""
    if isinstance(combine, Partial) and combine.side:
        yield value
    for part, own in zip(value.children(), combine.children(), strict=False):
        yield from _terms_in(part, own)


@functools.cache
def _lowered(intrinsic: Intrinsic) -> Expr:
    """The pattern's term, as lowering leaves it."""
    return rewrite(intrinsic.pattern.expressions(), expand_arithmetic)[0]
