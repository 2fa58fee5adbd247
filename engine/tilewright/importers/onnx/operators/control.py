"""If, Loop and Scan, flattened: a branch is its nodes under a guard, and a loop is its body repeated."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import MAX_ITERATIONS, MAX_NODES, LimitExceeded
from tilewright.graph.operators import dimension, filled, put, reshape, stack, take_along
from tilewright.graph.operators.elementwise import elementwise
from tilewright.importers.branches import either, settled
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.importers.onnx.structure import too_many_nodes
from tilewright.importers.onnx.translation import Held, alike, as_tensor, refilled, tensors_in
from tilewright.tensor import DType, Expr, Tensor, te


def _guard(call: Call, outer: Tensor | None, condition: Tensor, *, negated: bool = False) -> Tensor:
    """True where `outer` is and the condition holds. It is always computed, so that it can always be read."""
    own = reshape(condition, ())

    def value() -> Expr:
        holds = ~own[()] if negated else own[()]
        return te.select(outer[()], holds, False) if outer else holds

    with call.builder.guarded(None):
        return call.emit(te.compute((), value, "guard"))


def _chosen(condition: Tensor, chosen: Sequence[Held], otherwise: Sequence[Held]) -> list[Tensor]:
    pairs = zip(tensors_in(chosen), tensors_in(otherwise), strict=True)
    return [a if a is b else elementwise(te.select, reshape(condition, ()), a, b, name="merge") for a, b in pairs]


@operator("If")
def _if(call: Call) -> list[Held]:
    def branch(truth: bool) -> list[Held]:
        side = "then" if truth else "else"
        return call.subgraph(call.graph(f"{side}_branch"), side, [])

    if (fixed := call.constant(0)) is not None:
        return branch(fixed.item())
    outer, branches = call.builder.guard, call.translation.branches
    results, failure = branches.read(lambda truth: _guard(call, outer, call[0], negated=not truth), branch)
    if failure:
        return refilled(results[0], branches.failing(call.name, "If", failure, tensors_in(results[0])))
    then, otherwise = results
    if not alike(then, otherwise):
        if (truth := branches.by_size(call[0])) is not None:
            return _by_size(call, truth, then, otherwise)
        return then if call.known(0).item() else otherwise
    return refilled(then, _chosen(call[0], then, otherwise))


def _by_size(call: Call, truth: int, then: list[Held], otherwise: list[Held]) -> list[Held]:
    """The results of branches that differ in shape."""
    first, second = tensors_in(then), tensors_in(otherwise)
    if [(x.rank, x.dtype) for x in first] == [(x.rank, x.dtype) for x in second]:
        return refilled(then, [either(truth, a, b) for a, b in zip(first, second, strict=True)])
    return then if settled(call.builder, truth, "its rank", "narrow that range to one branch") else otherwise


def _check_length(call: Call, count: int) -> None:
    if count > MAX_ITERATIONS:
        raise LimitExceeded(f"loop '{call.name}' runs for more than the limit of {MAX_ITERATIONS:,} iterations")


def _iteration(call: Call, label: object, arguments: Sequence[Held], remaining: int) -> list[Held]:
    """The body's outputs. If `remaining` more like this one would pass the limit on nodes, the refusal comes now."""
    body, translation, before = call.graph("body"), call.translation, call.translation.translated
    if len(arguments) != len(body.input):
        raise UserError(f"its body takes {len(body.input)} inputs, but is given {len(arguments)}")
    results = call.subgraph(body, str(label), arguments)
    if translation.translated + remaining * (translation.translated - before) > MAX_NODES:
        raise too_many_nodes()
    return results


def _collected(body: GraphProto, position: int, rows: Sequence[Tensor], axis: int = 0) -> Tensor:
    """One of the body's outputs over all iterations. Without any, only its declaration tells its shape."""
    if rows:
        return stack(rows, axis)
    declared = body.output[position].type.tensor_type
    shape = [d.dim_value for d in declared.shape.dim]
    axis = dimension(axis, len(shape) + 1)
    return filled((*shape[:axis], 0, *shape[axis:]), 0, dtype_of(declared.elem_type))


@operator("Loop")
def _loop(call: Call) -> list[Held]:
    body, translation = call.graph("body"), call.translation
    carried = final = [call.held(k) for k in range(2, len(call.inputs))]
    collected: list[list[Tensor]] = [[] for _ in body.output[1 + len(carried) :]]
    count = _trip_count(call)
    condition = call.optional(1) or call.emit(filled((), True, DType.BOOL), "always")
    outer = guard = call.builder.guard
    for step in range(count):
        decided = call.builder.data(condition)
        if decided is None and collected:
            decided = translation.known(condition)  # the number of rows depends on it
        if decided is not None and not decided.item():
            break
        if step == MAX_ITERATIONS:
            _check_length(call, count)
        if decided is None:
            if count > MAX_ITERATIONS:
                raise UnsupportedModel(f"the data ends it, and it has no constant bound of {MAX_ITERATIONS:,} or less")
            guard = _guard(call, guard, condition)
        with call.builder.guarded(guard):
            arguments = [call.table(np.array(step, np.int64)), condition, *carried]
            made = _iteration(call, step, arguments, count - step - 1 if count <= MAX_ITERATIONS else 0)
        condition, carried = as_tensor(made[0]) if call.optional(1) else condition, made[1 : 1 + len(carried)]
        for rows, row in zip(collected, made[1 + len(carried) :], strict=True):
            rows.append(as_tensor(row))
        final = carried if guard is outer or guard is None else _merged(call, guard, carried, final)
    return [*final, *(_collected(body, k, rows) for k, rows in enumerate(collected, 1 + len(carried)))]


def _trip_count(call: Call) -> int:
    if call.optional(0) is None:
        return MAX_ITERATIONS + 1
    try:
        count = call.number(0)
    except UnsupportedModel:
        raise UnsupportedModel("its trip count depends on the data, so it has no bound") from None
    if call.optional(1) is None:
        _check_length(call, count)
    return count


def _merged(call: Call, guard: Tensor, new: Sequence[Held], old: Sequence[Held]) -> list[Held]:
    if not alike(new, old):
        return list(new if call.translation.known(guard).item() else old)
    return refilled(new, [call.emit(tensor, "carried") for tensor in _chosen(guard, new, old)])


def _slice(call: Call, x: Tensor, axis: int, index: int) -> Tensor:
    return call.emit(reshape(take_along(x, axis, range(index, index + 1)), put(x.shape, axis)), "slice")


def _scan_once(call: Call, label: str, inputs: Sequence[Tensor], length: int | None = None) -> list[Tensor]:
    body, count = call.graph("body"), call.integer("num_scan_inputs")
    states, sources = list(inputs[:-count]), inputs[-count:]
    outputs = len(body.output) - len(states)
    axes = [dimension(a, x.rank) for a, x in zip(call.integers("scan_input_axes", [0] * count), sources, strict=True)]
    backward = call.integers("scan_input_directions", call.integers("directions", [0] * count))
    (extent,) = {x.shape[axis] for x, axis in zip(sources, axes, strict=True)}
    steps = extent if length is None else length
    _check_length(call, steps)
    collected: list[list[Tensor]] = [[] for _ in range(outputs)]
    for step in range(steps):
        places = zip(sources, axes, backward, strict=True)
        slices = [_slice(call, x, axis, steps - 1 - step if reverse else step) for x, axis, reverse in places]
        made = list(map(as_tensor, _iteration(call, f"{label}{step}", [*states, *slices], steps - step - 1)))
        for rows, row in zip(collected, made[len(states) :], strict=True):
            rows.append(row)
        states = made[: len(states)]
    axes = call.integers("scan_output_axes", [0] * outputs)
    backward = call.integers("scan_output_directions", [0] * outputs)
    for k, (rows, axis, reverse) in enumerate(zip(collected, axes, backward, strict=True), len(states)):
        rows += [filled(row.shape, 0, row.dtype) for row in rows[:1]] * (extent - steps)
        states.append(_collected(body, k, rows[::-1] if reverse else rows, axis))
    return states


@operator("Scan")
def _scan(call: Call) -> list[Tensor]:
    if call.version > 8:
        return _scan_once(call, "", call.tensors)
    inputs = [call[k] for k in range(1, len(call.inputs))]  # version 8 has a batch dimension, and a length for each
    lengths: Sequence[int | None] = call.listed("sequence_lens", 0) or [None] * inputs[0].shape[0]
    runs = [_scan_once(call, f"{b}.", [_slice(call, x, 0, b) for x in inputs], n) for b, n in enumerate(lengths)]
    return [stack(rows, 0) for rows in zip(*runs, strict=True)]
