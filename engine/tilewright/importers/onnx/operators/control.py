"""If, Loop and Scan, flattened: a branch is its nodes under a guard, and a loop is its body repeated."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import MAX_ITERATIONS, MAX_NODES
from tilewright.graph.builder import Irregular
from tilewright.graph.compound.compaction import within
from tilewright.graph.compound.computed import either, element, operands
from tilewright.graph.compound.loops import Body, Iterations, guard_within, too_many_iterations
from tilewright.graph.operators import dimension, filled, put, reshape, stack, take_along, transpose
from tilewright.graph.operators.movement import Run, sliced
from tilewright.importers.branches import settled
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.importers.onnx.structure import too_many_nodes
from tilewright.importers.onnx.translation import Held, alike, as_tensor, refilled, tensors_in
from tilewright.importers.refusals import AlreadyRefused, Refusals
from tilewright.tensor import DType, Expr, Size, Tensor, as_expr, bounds_of, greatest_of, require_equal, te


def _chosen(call: Call, condition: Tensor, chosen: Sequence[Held], otherwise: Sequence[Held]) -> list[Tensor]:
    pairs = zip(tensors_in(chosen), tensors_in(otherwise), strict=True)
    return [either(call, condition, a, b) for a, b in pairs]


@operator("If")
def _if(call: Call) -> list[Held]:
    def branch(truth: bool) -> list[Held]:
        side = "then" if truth else "else"
        return call.subgraph(call.graph(f"{side}_branch"), side, [])

    if (fixed := call.constant(0)) is not None:
        return branch(fixed.item())
    outer, branches = call.builder.guard, call.translation.branches
    results, failure = branches.read(lambda truth: guard_within(call, outer, call[0], negated=not truth), branch)
    if failure:
        return refilled(results[0], branches.failing(call.name, "If", failure, tensors_in(results[0])))
    then, otherwise = results
    if not alike(then, otherwise):
        if (truth := branches.by_size(call[0])) is not None:
            return then if settled(call.builder, truth, "its rank") else otherwise
        return then if call.known(0).item() else otherwise
    return refilled(then, _chosen(call, call[0], then, otherwise))


def _check_length(call: Call, count: int) -> None:
    if count > MAX_ITERATIONS:
        raise too_many_iterations(call.name)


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


def _regular(call: Call, initial: Sequence[Held], iteration: Callable[..., Sequence[Held]]) -> Body | None:
    """The body, if one scan can run it. What it lacks for that is no fault of the model's."""
    translation, outer = call.translation, call.translation.refusals

    def tensors(items: Sequence[Held]) -> list[Tensor]:
        if not all(isinstance(item, Tensor) for item in items):
            raise Irregular
        return tensors_in(items)

    translation.refusals = Refusals()
    try:
        return Body.read(call, tensors(initial), lambda step, carried: tensors(iteration(step, carried)))
    except (AlreadyRefused, Irregular):
        return None
    finally:
        translation.refusals = outer


@operator("Loop")
def _loop(call: Call) -> Sequence[Held]:
    carried, trips = [call.held(k) for k in range(2, len(call.inputs))], _trip_count(call)
    condition = call.optional(1) or call.emit(filled((), True, DType.BOOL), "always")

    def is_true(held: Held) -> bool:
        return (data := call.builder.data(as_tensor(held))) is not None and bool(data.item())

    def iteration(step: Tensor, states: Sequence[Tensor]) -> Sequence[Held]:
        goes_on, *results = _iteration(call, "each", [step, condition, *states], 0)
        if call.optional(1) and not is_true(goes_on):
            raise Irregular
        return results

    if isinstance(trips, Size | Expr) and is_true(condition) and (body := _regular(call, carried, iteration)):
        trips = call.found_size(te.maximum(trips, 0)) if isinstance(trips, Expr) else greatest_of(trips, 0)
        if (results := body.scanned(trips)) is not None:
            return results
    return _repeated(call, trips, condition, carried)


def _trip_count(call: Call) -> int | Expr | None:
    if call.optional(0) is None:
        return None
    return operands(call, call[0])[0] if call.settled(0) is None else call.number(0)


def _repeated(call: Call, trips: int | Expr | None, condition: Tensor, carried: Sequence[Held]) -> list[Held]:
    body, final, varies = call.graph("body"), carried, isinstance(trips, Size | Expr)
    collected: list[list[Tensor]] = [[] for _ in body.output[1 + len(carried) :]]
    most = math.inf if trips is None else call.span(trips)[1] if isinstance(trips, Expr) else bounds_of(trips)[1]
    if isinstance(trips, int) and call.optional(1) is None:
        _check_length(call, trips)
    iterations = Iterations(call, most)

    def before_the_end() -> Tensor:
        assert trips is not None
        with call.builder.guarded(iterations.guard):
            holds = element(condition, 0) & (as_expr(trips, DType.INT64) > iterations.count)
            return call.emit(te.compute((), lambda: holds, "goes_on"))

    while iterations.goes_on(before_the_end() if varies else condition):
        step, guard = iterations.count - 1, iterations.guard
        with call.builder.guarded(guard):
            arguments = [call.table(np.array(step, np.int64)), condition, *carried]
            made = _iteration(call, step, arguments, int(most) - step - 1 if most <= MAX_ITERATIONS else 0)
        condition, carried = as_tensor(made[0]) if call.optional(1) else condition, made[1 : 1 + len(carried)]
        for rows, row in zip(collected, made[1 + len(carried) :], strict=True):
            rows.append(as_tensor(row))
        final = carried if guard is iterations.outer or guard is None else _merged(call, guard, carried, final)
    stacks = [_collected(body, k, rows) for k, rows in enumerate(collected, 1 + len(carried))]
    run = Run(iterations.length() if stacks else 0)
    results = [*final, *(take_along(stacked, 0, run) for stacked in stacks)]
    return refilled(results, iterations.checked(tensors_in(results)))


def _merged(call: Call, guard: Tensor, new: Sequence[Held], old: Sequence[Held]) -> list[Held]:
    if not alike(new, old):
        return list(new if call.translation.known(guard).item() else old)
    return refilled(new, [call.emit(tensor, "carried") for tensor in _chosen(call, guard, new, old)])


def _slice(call: Call, x: Tensor, axis: int, index: int) -> Tensor:
    return call.emit(reshape(take_along(x, axis, range(index, index + 1)), put(x.shape, axis)), "slice")


def _scan_once(call: Call, label: str, inputs: Sequence[Tensor], length: int | None = None) -> list[Tensor]:
    body, count = call.graph("body"), call.integer("num_scan_inputs")
    states, sources = list(inputs[:-count]), inputs[-count:]
    outputs = len(body.output) - len(states)
    axes = [dimension(a, x.rank) for a, x in zip(call.integers("scan_input_axes", [0] * count), sources, strict=True)]
    backward = call.integers("scan_input_directions", call.integers("directions", [0] * count))
    extent, *others = (x.shape[axis] for x, axis in zip(sources, axes, strict=True))
    if not all(require_equal(extent, other) for other in others):
        raise UserError(f"it cannot scan the lengths {[extent, *others]} together")
    steps = extent if length is None else length
    if isinstance(steps, Size) and length is None:
        return _scanned(call, states, list(zip(sources, axes, backward, strict=True)), steps)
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


def _scanned(
    call: Call, states: Sequence[Tensor], sources: Sequence[tuple[Tensor, int, int]], steps: int
) -> list[Tensor]:
    """Over a length that varies. Each source has its axis, and whether it is read backwards."""

    def iteration(step: Tensor, carried: Sequence[Tensor]) -> Sequence[Held]:
        def row(x: Tensor, axis: int, reverse: int) -> Tensor:
            place = within(steps - 1 - step[()] if reverse else step[()], x.shape[axis])
            return call.emit(te.compute(put(x.shape, axis), lambda *i: x[*i[:axis], place, *i[axis:]], "slice"))

        return _iteration(call, "each", [*carried, *(row(*source) for source in sources)], 0)

    body = _regular(call, states, iteration)
    if (results := body.scanned(steps) if body else None) is None:
        raise UnsupportedModel(f"its body is not one that can run over the varying length {steps}; give one size")
    collected = results[len(states) :]
    axes, backward = (call.integers(f"scan_output_{name}", [0] * len(collected)) for name in ("axes", "directions"))

    def laid_out(rows: Tensor, axis: int, reverse: int) -> Tensor:
        order = list(range(1, rows.rank))
        order.insert(dimension(axis, rows.rank), 0)
        return transpose(sliced(rows, {0: Run(steps, steps - 1, -1)} if reverse else {}), order)

    return [*results[: len(states)], *map(laid_out, collected, axes, backward)]


@operator("Scan")
def _scan(call: Call) -> list[Tensor]:
    if call.version > 8:
        return _scan_once(call, "", call.tensors)
    inputs = [call[k] for k in range(1, len(call.inputs))]  # version 8 has a batch dimension, and a length for each
    lengths: Sequence[int | None] = call.listed("sequence_lens", 0) or [None] * inputs[0].shape[0]
    runs = [_scan_once(call, f"{b}.", [_slice(call, x, 0, b) for x in inputs], n) for b, n in enumerate(lengths)]
    return [stack(rows, 0) for rows in zip(*runs, strict=True)]
