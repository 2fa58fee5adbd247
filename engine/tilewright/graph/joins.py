"""Layouts in which the parts of a concatenation are computed where they belong, so that it needs no kernel.

With channels last, the parts take turns at every position. In blocks of channels that divide every part, each part is
one run of the result's bytes, and the memory planner makes it a view:

    a: NHWC, 32 channels;  b: NCHW32c, 64 channels    ->    concat(a, b): NCHW32c, 96 channels, is a's bytes, then b's
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tilewright.tensor import Const, Dag, Expr, Load, Op, Opcode, Tensor
from tilewright.tensor.dag import fastest_dimension, is_zero, terms
from tilewright.tensor.layout import Layout

_LINE_BYTES = 64
_LEAST_BYTES = 16 << 10
"""A smaller copy takes no time to speak of."""


class Join(NamedTuple):
    values: tuple[str, ...]
    """The parts, and then the whole."""
    tensors: tuple[Tensor, ...]
    dimension: int


def join_of(dag: Dag, values: Sequence[str]) -> Join | None:
    """If the kernel lays whole tensors of floats end to end, along the dimension that they are stored along."""
    result, tensors = dag.outputs[0], (*dag.inputs, *dag.outputs)
    if len(dag.inputs) < 2 or len(dag.outputs) > 1 or dag.symbols or result.bytes < _LEAST_BYTES:
        return None
    if not all(is_shift(stage) for stage in dag.stages) or any(x.constant or not x.dtype.is_float for x in tensors):
        return None
    d = fastest_dimension(dag.inputs[0])
    if d is None or result.storage.blocked is not None or any(x.storage != result.storage for x in dag.inputs):
        return None
    is_whole = sum(x.shape[d] for x in dag.inputs) == result.shape[d] and sum(x.size for x in dag.inputs) == result.size
    return Join(tuple(values), tensors, d) if is_whole and len(set(values)) == len(values) else None


def is_shift(stage: Tensor) -> bool:
    """Whether each element is that of a source at the same index, but for a constant: a slice, or a concatenation."""

    def moves(value: object) -> bool:
        match value:
            case Load(indices=indices) if len(indices) == stage.rank:
                return all(map(_is_shifted, indices, stage.axes))
            case Op(Opcode.SELECT, (Op(Opcode.LT, (index, Const())), first, second)):
                return index in stage.axes and moves(first) and moves(second)
        return False

    return moves(stage.body)


def _is_shifted(index: Expr, axis: Expr) -> bool:
    moving = [(term, factor) for term, factor in terms(index) if not isinstance(term, Const) and not is_zero(term)]
    return moving == [(axis, 1)] or (not moving and is_zero(axis))


def joining_layouts(joins: Iterable[Join]) -> Mapping[str, Layout]:
    """Joins that share a value share a size of block."""
    families: list[list[Join]] = []
    for join in joins:
        kin = [own for own in families if any({*other.values} & {*join.values} for other in own)]
        families = [*(own for own in families if own not in kin), [*(other for own in kin for other in own), join]]
    layouts: dict[str, Layout] = {}
    for family in families:
        d, named = (
            family[0].dimension,
            {n: x for join in family for n, x in zip(join.values, join.tensors, strict=True)},
        )
        block = math.gcd(*(tensor.shape[d] for tensor in named.values()))
        if block * family[0].tensors[0].dtype.bytes % _LINE_BYTES == 0:
            layouts |= {name: _in_blocks(x, d, block) for name, x in named.items() if x.shape[d] > block}
    return layouts


def _in_blocks(tensor: Tensor, d: int, block: int) -> Layout:
    """The blocks are outermost, outside a batch too."""
    others = [own for own in tensor.storage.order if own != d]
    leading = next((place for place, own in enumerate(others) if own > d or tensor.shape[own] > 1), len(others))
    return Layout((*others[:leading], d, *others[leading:]), d, block)
