"""Sequences of a fixed length, and optionals that are known to be full or empty. Only their tensors reach the graph."""

from tilewright.errors import UserError
from tilewright.graph import MAX_NODES, LimitExceeded
from tilewright.graph.operators import concatenate, dimension, filled, put, reshape, split, stack
from tilewright.graph.operators.gather import gather
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.importers.onnx.translation import Held, Members, Nothing, alike, as_tensor
from tilewright.tensor import DType, Tensor


def _position(call: Call, given: int, length: int, highest: int) -> int:
    """An input that may count from the end. Without it, the highest position."""
    position = call.number(given, highest)
    if not -length <= position <= highest or highest < 0:
        raise UserError(f"position {position} is outside a sequence of {length}")
    return position + length * (position < 0)


@operator("SequenceAt")
def _at(call: Call) -> Tensor:
    members = call.members(0)
    if call.constant(1) is None and members and alike(members[1:], members[:-1]):
        return gather(stack(members, 0), reshape(call[1], ()), 0)
    return members[_position(call, 1, len(members), len(members) - 1)]


@operator("SequenceInsert")
def _insert(call: Call) -> Members:
    members = call.members(0)
    position = _position(call, 2, len(members), len(members))
    return Members((*members[:position], call[1], *members[position:]))


@operator("SequenceErase")
def _erase(call: Call) -> Members:
    members = call.members(0)
    return Members(put(members, _position(call, 1, len(members), len(members) - 1)))


@operator("SplitToSequence")
def _split(call: Call) -> Members:
    x, axis = call[0], dimension(call.integer("axis"), call[0].rank)
    extent, given = x.shape[axis], call.optional(1)
    if given and given.rank:
        sizes = call.sizes(1, extent)
    elif (size := call.number(1, 1)) < 1:
        raise UserError(f"it cannot make parts of size {size}")
    elif extent > size * MAX_NODES:
        raise LimitExceeded(f"node '{call.name}' makes more parts than the limit of {MAX_NODES:,} nodes")
    else:
        sizes = [min(size, extent - start) for start in range(0, extent, size)]
    parts = split(x, axis, sizes) if sizes else []
    # The specification ignores keepdims beside a size. PyTorch writes unbind with a size of 1, and relies on it.
    squeezed = not call.flag("keepdims") and not (given and given.rank) and set(sizes) == {1}
    return Members(tuple(reshape(part, put(x.shape, axis)) if squeezed else part for part in parts))


@operator("ConcatFromSequence")
def _concatenate(call: Call) -> Tensor:
    if not call.members(0):
        raise UserError("an empty sequence cannot be joined")
    return (stack if call.flag("new_axis") else concatenate)(call.members(0), call.integer("axis"))


@operator("SequenceMap")
def _map(call: Call) -> list[Members]:
    body, length = call.graph("body"), len(call.members(0))
    held = [call.held(k) for k in range(len(call.inputs))]
    columns = [item.tensors if isinstance(item, Members) else [as_tensor(item)] * length for item in held]
    rows = [call.subgraph(body, str(k), arguments) for k, arguments in enumerate(zip(*columns, strict=True))]
    return [Members(tuple(as_tensor(row[k]) for row in rows)) for k in range(len(body.output))]


@operator("OptionalGetElement")
def _element(call: Call) -> Held:
    if isinstance(call.held(0), Nothing):
        raise UserError("its optional is empty")
    return call.held(0)


define(
    SequenceEmpty=lambda call: Members(tuple(call.tensors)),
    SequenceConstruct=lambda call: Members(tuple(call.tensors)),
    SequenceLength=lambda call: filled((), len(call.members(0)), DType.INT64),
    Identity=lambda call: call.held(0),
    Optional=lambda call: call.held(0),
    OptionalHasElement=lambda call: filled((), not isinstance(call.held(0), Nothing), DType.BOOL),
)
