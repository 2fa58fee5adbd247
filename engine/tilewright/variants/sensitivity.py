"""Finding the convolutions whose last bits a later node magnifies, so that they are summed as the model says.

A direct sum of whole numbers is exact in any order, and `Conv(mask, ones) == 9` relies on that. So a filter
of such numbers is always summed directly. For the others, a search goes back from each magnifying operation, until
something that is inexact anyway hides what lies before it: a transcendental function, or a sum with trained weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

import numpy as np

from tilewright.graph import Graph, Node
from tilewright.tensor import TRANSCENDENTALS, Array, Const, DType, Expr, Load, Op, Opcode, Tensor, is_heavy, walk
from tilewright.variants.winograd import winograd_rewrites

_STEPS = {Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.TRUNC, Opcode.REM, Opcode.FLOORDIV, Opcode.FLOORMOD}
_HUGE_FACTOR = 1e3
_LEAST_MARGIN = 9e-6
"""A value that is kept this far from zero no longer feels the rounding errors of ordinary ones."""
_MOST_CHOSEN_WEIGHTS = 16
"""A filter with more distinct values than this was trained."""
_FINEST_STEP = 2.0**-10
"""Multiples of this add up exactly on masks and whole-numbered pixels."""
_SAMPLED_WEIGHTS = 1 << 14


class _Need(IntEnum):
    """Where a value's last bits matter."""

    NOWHERE = 0
    NEAR_ZERO = 1
    EVERYWHERE = 2


def with_sensitive_sums_marked(graph: Graph) -> Graph:
    """Only a sum that has an inexact variant is marked, since the mark makes it another workload."""
    tiled = {
        node for node in graph.nodes if any(map(_is_float_sum, node.dag.stages)) and winograd_rewrites(node.dag, None)
    }
    if not tiled:
        return graph
    needs: dict[str, _Need] = {}
    nodes, deciding = [], _deciding_a_size(graph)
    for node in reversed(graph.nodes):
        own = _stage_needs(graph, node, [needs.get(name, _Need.NOWHERE) for name in node.outputs])
        for name, tensor in zip(node.inputs, node.dag.inputs, strict=True):
            needs[name] = max(needs.get(name, _Need.NOWHERE), own[tensor])
        if node in tiled:
            node = _marked(node, own, exact=node in deciding or _sum_exactly(_some_weights(graph, node)))
        nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes)))


def _deciding_a_size(graph: Graph) -> set[Node]:
    """All nodes before a float that is rounded into a size, as a voice's durations are. A count of truths is none."""
    counted, rounded, found = set[str](), set[str](), set[Node]()
    for node in reversed(graph.nodes if any(node.failure == "bound" for node in graph.nodes) else ()):
        is_count = node.failure == "bound" or not counted.isdisjoint(node.outputs)
        operations = [x for stage in node.dag.stages * is_count for x in walk(stage.expressions()) if isinstance(x, Op)]
        if not rounded.isdisjoint(node.outputs) or any(x.code in _STEPS and x.dtype.is_float for x in operations):
            found.add(node)
            rounded.update(node.inputs)
        elif is_count and not any(x.code is Opcode.CAST and x.args[0].dtype is DType.BOOL for x in operations):
            counted.update(node.inputs)
    return found


def _is_float_sum(stage: Tensor) -> bool:
    return stage.dtype.is_float and is_heavy(stage)


def _marked(node: Node, needs: dict[Tensor, _Need], *, exact: bool) -> Node:
    sums = {stage for stage in node.dag.stages if _is_float_sum(stage) and (needs[stage] or exact)}
    dag = node.dag.rebuilt(lambda old, new: replace(new, sensitive=True) if old in sums else new)
    return replace(node, dag=dag)


def _stage_needs(graph: Graph, node: Node, wanted: list[_Need]) -> dict[Tensor, _Need]:
    needs = dict.fromkeys(node.dag.tensors, _Need.NOWHERE) | dict(zip(node.dag.outputs, wanted, strict=True))
    for stage in reversed(node.dag.stages):
        discrete = not all(dtype.is_float for dtype in stage.dtypes)
        if not discrete and is_heavy(stage) and _are_trained(_some_weights(graph, node)):
            continue
        found = dict.fromkeys(stage.expressions(), _Need.EVERYWHERE if discrete else needs[stage])
        for value in reversed(list(walk(stage.expressions()))):
            if isinstance(value, Load):
                needs[value.tensor] = max(needs[value.tensor], found[value])
            for operand, need in zip(value.children(), _operand_needs(value, found[value]), strict=False):
                found[operand] = max(found.get(operand, _Need.NOWHERE), need)
    return needs


def _some_weights(graph: Graph, node: Node) -> Array:
    constants = (data for name in node.inputs if (data := graph.values[name].data) is not None)
    weights = max(constants, key=np.size, default=np.zeros(0))
    return weights.flat[:: weights.size // _SAMPLED_WEIGHTS | 1]


def _sum_exactly(weights: Array) -> bool:
    """Integers are not the weights themselves, but await a scale."""
    return DType.of(weights).is_float and not np.modf(weights.astype(np.float64) / _FINEST_STEP)[0].any()


def _are_trained(weights: Array) -> bool:
    return np.unique(weights).size > _MOST_CHOSEN_WEIGHTS and not _sum_exactly(weights)


def _operand_needs(value: Expr, need: _Need) -> Iterator[_Need]:
    """One for each operand, given the value's own."""
    for place, operand in enumerate(value.children()):
        match value:
            case Op(Opcode.SELECT, (_, *sides), dtype) if place == 0 and dtype.is_float:
                # A choice between two formulas, as in a leaky ReLU, is taken to be made where they meet.
                yield _Need.EVERYWHERE if any(isinstance(side, Const) for side in sides) else _Need.NOWHERE
            case Op(dtype=dtype) if operand.dtype.is_float and dtype.is_float:
                yield _float_need(value, place, need)
            case Op(code, dtype=dtype) if not dtype.is_float and code is not Opcode.CAST:
                yield need
            case _:
                yield _Need.EVERYWHERE


def _float_need(operation: Op, place: int, need: _Need) -> _Need:
    match operation.code, operation.args, place:
        case (Opcode.LOG | Opcode.POW, _, 0):
            return _Need.NEAR_ZERO
        case (Opcode.SQRT, _, _) | (Opcode.DIV, _, 1):
            return max(need, _Need.NEAR_ZERO)
        case (code, _, _) if code in TRANSCENDENTALS:
            return _Need.NOWHERE
        case (code, _, _) if code in _STEPS:
            return _Need.EVERYWHERE
        case (Opcode.MUL, (Const(factor), _) | (_, Const(factor)), _) if abs(factor) >= _HUGE_FACTOR:
            return _Need.EVERYWHERE
        case (Opcode.DIV, (_, Const(divisor)), _) if abs(divisor) <= 1 / _HUGE_FACTOR:
            return _Need.EVERYWHERE
    return _near_zero_need(operation) if need is _Need.NEAR_ZERO else need


def _near_zero_need(operation: Op) -> _Need:
    match operation:
        case Op(Opcode.ADD | Opcode.MAX, (Const(margin), _) | (_, Const(margin))) if margin >= _LEAST_MARGIN:
            return _Need.NOWHERE
        case Op(Opcode.MUL, (Load(a), Load(b))) if a is b:  # a norm
            return _Need.NOWHERE
        case Op(Opcode.SUB):
            return _Need.EVERYWHERE
    return _Need.NEAR_ZERO
