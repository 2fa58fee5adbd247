"""RNN, GRU and LSTM. The inputs' share of the gates is one product over all steps; only the rest is a scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.errors import UserError
from tilewright.graph.operators import Quantized, arithmetic_type, cast, matmul, widened
from tilewright.graph.operators.movement import filled, reshape, stack, take_along, transpose
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.operators.activations import ACTIVATIONS, Activation
from tilewright.importers.onnx.operators.quantization import MICROSOFT, dynamically_quantized, real_product, zero_point
from tilewright.tensor import INDEX, Expr, Operand, Tensor, as_expr, bounds_of, require_same, te

Function = Callable[[Expr], Expr]

_STANDARD = ("Tanh", "Relu", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu")
_ACTIVATIONS = {
    **{name.lower(): ACTIVATIONS[name] for name in _STANDARD},
    "affine": Activation(lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "scaledtanh": Activation(lambda x, alpha, beta: alpha * te.tanh(beta * x), {"alpha": 1, "beta": 1}),
}


@dataclass(frozen=True)
class _Layer:
    """One direction of a node."""

    call: Call
    direction: int
    hidden: int
    functions: Sequence[Function]

    def own(self, tensor: Tensor, axis: int = 0) -> Tensor:
        part = take_along(tensor, axis, range(self.direction, self.direction + 1))
        return reshape(part, part.shape[:axis] + part.shape[axis + 1 :])

    def product(self, x: Tensor, position: int, gates: range) -> Tensor:
        """`x` times some gates' input weights (position 1) or recurrent weights (position 2)."""
        call, weights = self.call, self.own(self.call[position])
        if weights.dtype.is_integer:
            scale, zero = self.own(call[6 + 2 * position]), zero_point(call, 7 + 2 * position)
            quantized = Quantized(call.emit(weights, "weights"), scale, zero and self.own(zero))
            return real_product(dynamically_quantized(x), quantized)
        rows = take_along(weights, 0, range(gates.start * self.hidden, gates.stop * self.hidden))
        return matmul(x, call.emit(rows, "weights"), transpose_b=True)

    def plus_bias(self, total: Expr, place: Operand) -> Expr:
        bias = self.call.optional(3)
        return total + bias[self.direction, place] if bias else total

    def activated(self, which: int, x: Expr) -> Expr:
        limit = self.call.real("clip") if "clip" in self.call.attributes else None
        return self.functions[which](x if limit is None else te.clip(x, -limit, limit))

    def recurrent_part(self, state: Tensor, gates: range, count: int) -> Callable[[int, Expr, Expr], Expr]:
        """A gate's share of the state's product, with its bias, in a cell of `count` gates."""
        sums = self.product(state, 2, gates)
        return lambda gate, b, j: self.plus_bias(
            sums[b, (gate - gates.start) * self.hidden + j], (count + gate) * self.hidden + j
        )


Fed = Callable[[int, Expr, Expr], Expr]
"""The input's share of a gate at this step, for an index into the batch and one into the state."""
Cell = Callable[[_Layer, Fed, Sequence[Tensor]], Sequence[Tensor]]


def _plain_cell(layer: _Layer, fed: Fed, states: Sequence[Tensor]) -> list[Tensor]:
    kept = layer.recurrent_part(states[0], range(1), 1)
    return [te.compute(states[0].shape, lambda *i: layer.activated(0, fed(0, *i) + kept(0, *i)), "hidden")]


def _gru_cell(layer: _Layer, fed: Fed, states: Sequence[Tensor]) -> list[Tensor]:
    state, linear_first = states[0], layer.call.flag("linear_before_reset")
    kept = candidate = layer.recurrent_part(state, range(3 if linear_first else 2), 3)

    def gate(k: int, b: Expr, j: Expr) -> Expr:
        return layer.activated(0, fed(k, b, j) + kept(k, b, j))

    if not linear_first:
        reset = te.compute(state.shape, lambda *i: gate(1, *i) * state[i], "reset")
        candidate = layer.recurrent_part(reset, range(2, 3), 3)

    def value(*i: Expr) -> Expr:
        update, carried = gate(0, *i), gate(1, *i) * candidate(2, *i) if linear_first else candidate(2, *i)
        return (1 - update) * layer.activated(1, fed(2, *i) + carried) + update * state[i]

    return [te.compute(state.shape, value, "hidden")]


def _lstm_cell(layer: _Layer, fed: Fed, states: Sequence[Tensor]) -> list[Tensor]:
    kept, peepholes = layer.recurrent_part(states[0], range(4), 4), layer.call.optional(7)

    def gate(k: int, memory: Tensor, b: Expr, j: Expr) -> Expr:
        total = fed(k, b, j) + kept(k, b, j)
        if peepholes:
            total += peepholes[layer.direction, k * layer.hidden + j] * memory[b, j]
        return layer.activated(0, total)

    def remembered(*i: Expr) -> Expr:
        admit = gate(0, states[1], *i)
        keep = 1 - admit if layer.call.flag("input_forget") else gate(2, states[1], *i)
        return keep * states[1][i] + admit * layer.activated(1, fed(3, *i) + kept(3, *i))

    memory = te.compute(states[1].shape, remembered, "cell")
    return [te.compute(memory.shape, lambda *i: gate(1, memory, *i) * layer.functions[2](memory[i]), "hidden"), memory]


def _activations(call: Call, defaults: Sequence[str]) -> list[Function]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    given = {name: iter(call.reals(f"activation_{name}", ())) for name in ("alpha", "beta")}

    def bound(name: str) -> Function:
        if (activation := _ACTIVATIONS.get(name.lower())) is None:
            raise UserError(f"'{name}' is not an activation of recurrent layers")
        parameters = [next(given[attribute], default) for attribute, default in activation.attributes.items()]
        return lambda x: activation.function(x, *parameters)

    return list(map(bound, call.texts("activations") or defaults))


def _run(layer: _Layer, x: Tensor, initial: Sequence[Tensor], cell: Cell, gates: int, backward: bool) -> list[Tensor]:
    """Every step's output, then the last states."""
    call, steps, lengths, shape = layer.call, x.shape[0], layer.call.optional(4), initial[0].shape
    if (data := call.builder.formulas(lengths)) is not None and all(
        length == steps for length in data.ravel().tolist()
    ):
        lengths = None
    sums = layer.product(x, 1, range(gates))
    inputs = call.emit(te.compute(sums.shape, lambda *i: layer.plus_bias(sums[i], i[-1]), "bias"), "gates")

    def turned(step: Expr) -> Expr:
        return steps - 1 - step if backward else step

    def running(time: Expr, b: Expr, value: Expr, otherwise: Operand) -> Expr:
        return te.select(time < lengths[b], value, otherwise) if lengths else value

    def advance(step: Expr, states: Sequence[Tensor]) -> Sequence[Tensor]:
        def held(new: Tensor, old: Tensor) -> Tensor:
            return te.compute(shape, lambda b, j: running(turned(step), b, new[b, j], old[b, j]), "held")

        made = cell(layer, lambda gate, b, j: inputs[turned(step), b, gate * layer.hidden + j], states)
        return list(map(held, made, states)) if lengths else made

    single = advance(te.const(0, INDEX), initial) if steps == 1 else None
    rows = None if single else te.scan(steps, initial, advance)

    def state(k: int, step: Operand, b: Expr, j: Expr) -> Expr:
        return rows.load((step, b, j), k) if rows else (single or initial)[k][b, j]

    def last(k: int) -> Tensor:
        def value(b: Expr, j: Expr) -> Expr:
            final = running(te.const(0, INDEX), b, state(k, steps - 1, b, j), 0)
            return final if bounds_of(steps)[0] > 0 else te.select(as_expr(steps) > 0, final, initial[k][b, j])

        return te.compute(shape, value, "last")

    outputs = te.compute((steps, *shape), lambda t, b, j: running(t, b, state(0, turned(t), b, j), 0), "outputs")
    return [outputs, *map(last, range(len(initial)))] if steps != 0 else [outputs, *initial]


_CELLS: dict[str, tuple[Cell, int, list[str]]] = {
    "RNN": (_plain_cell, 1, ["Tanh"]),
    "GRU": (_gru_cell, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm_cell, 4, ["Sigmoid", "Tanh", "Tanh"]),
}
"""Each cell, its number of gates, and its usual activations."""


@operator(*_CELLS)
@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def _recurrent(call: Call) -> list[Tensor]:
    cell, gates, defaults = _CELLS[call.op_type.removeprefix("DynamicQuantize")]
    batch_first = call.flag("layout")
    x = transpose(call[0], (1, 0, 2) if batch_first else (0, 1, 2))
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backward = ways[call.choice("direction", list(ways))]
    hidden = min(call[2].shape[1:])
    functions, each = _activations(call, defaults * len(backward)), len(defaults)
    _check_shapes(call, len(backward), x.shape[1], gates, hidden)
    results = []
    for direction, reverse in enumerate(backward):
        layer = _Layer(call, direction, hidden, functions[direction * each : (direction + 1) * each])
        initial = [_initial(layer, call.optional(k), x) for k in range(5, 7 if gates == 4 else 6)]
        results.append(_run(layer, x, initial, cell, gates, reverse))
    outputs, *states = zip(*results, strict=True)
    sequence = transpose(stack(outputs, 1), (2, 0, 1, 3) if batch_first else (0, 1, 2, 3))
    return [cast(tensor, x.dtype) for tensor in (sequence, *(stack(state, int(batch_first)) for state in states))]


def _initial(layer: _Layer, given: Tensor | None, x: Tensor) -> Tensor:
    if given is None:
        return filled((x.shape[1], layer.hidden), 0, arithmetic_type(x.dtype))
    own = layer.own(given, layer.call.integer("layout", 0))
    return te.compute((x.shape[1], layer.hidden), lambda *i: widened(own[i]), "initial")


def _check_shapes(call: Call, directions: int, batch: int, gates: int, hidden: int) -> None:
    state = (batch, directions, hidden) if call.flag("layout") else (directions, batch, hidden)
    wanted = [(directions, 2 * gates * hidden), (batch,), state, state, (directions, 3 * hidden)]
    for position, shape in enumerate(wanted, 3):
        if (given := call.optional(position)) and not require_same(given.shape, shape):
            raise UserError(f"its input {position} has shape {list(given.shape)}, but must have {list(shape)}")
