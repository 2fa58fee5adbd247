"""LSTM, RNN and SVDF: layers that keep their state between calls."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Multiplier, concatenate, pad, reduction, rescale, reshape, take_along
from tilewright.graph.operators.elementwise import elementwise, saturated, sigmoid
from tilewright.importers.tflite import tables
from tilewright.importers.tflite.call import Argument, Call, converts
from tilewright.importers.tflite.encoding import Encoding
from tilewright.importers.tflite.linear import Layer, clamped, linear
from tilewright.importers.tflite.operators.arithmetic import dequantized
from tilewright.importers.tflite.operators.layers import dense
from tilewright.tensor import Axis, DType, Expr, Operand, Reduce, Tensor, require_at_least, te

_TANH = 4
# Where an LSTM's inputs lie. Each group of gates is ordered input, forget, cell, output; the cell has no peephole.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _NORMS = 1, 5, 12, 20
_PEEPHOLES = {0: 9, 1: 10, 3: 11}
_PROJECTION, _HIDDEN, _CELL = 16, 18, 19
_GATE_STEPS = Encoding.symmetric(DType.INT16, 2.0**-12)

Step = Callable[[Callable[[Tensor], Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""The next states, from a function that picks this step's rows out of all steps' rows, and the states."""


class _Sequence:
    """An input of one step, (batch, features), or of many, flattened into rows."""

    def __init__(self, call: Call) -> None:
        x = call.input(0, (None,) * (3 if "SEQUENCE" in call.op_type else 2))
        self.call, self.outer = call, x.shape[:-1]
        self.time_major = call.flag("time_major") or len(self.outer) == 1
        self.steps, self.batch = (1, *self.outer)[-2:][:: 1 if self.time_major else -1]
        require_at_least(self.steps, 1)
        self.rows = x.holding(reshape(x.tensor, (-1, x.shape[-1])))

    def run(self, positions: Sequence[int], widths: Sequence[int], advance: Step) -> Tensor:
        """The first state after each step. The states are the variable inputs at `positions`."""
        widest, variables = max(widths), [self.call[position] for position in positions]

        def widened(states: Sequence[Tensor]) -> list[Tensor]:
            return [pad(state, (0, 0), (0, widest - state.shape[1])) for state in states]

        def body(step: Axis, states: Sequence[Tensor]) -> list[Tensor]:
            def now(rows: Tensor) -> Tensor:
                def value(b: Expr, k: Expr) -> Expr:
                    return rows[step * self.batch + b if self.time_major else b * self.steps + step, k]

                return te.compute((self.batch, rows.shape[1]), value, "row")

            return widened(advance(now, [take_along(s, 1, range(w)) for s, w in zip(states, widths, strict=True)]))

        initial = [reshape(state, (self.batch, width)) for state, width in zip(variables, widths, strict=True)]
        history = te.scan(self.steps, widened(initial), body)
        for field, position in enumerate(positions):
            self.call.assigned[position] = reshape(_last(history, field, widths[field]), variables[field].shape)

        def output(*i: Expr) -> Expr:
            outer: list[Operand] = [0, *i[:-1]]
            return history[*outer[-2:][:: 1 if self.time_major else -1], i[-1]]

        return te.compute((*self.outer, widths[0]), output, "sequence")


def _last(history: Tensor, field: int, width: int) -> Tensor:
    return te.compute((history.shape[1], width), lambda b, k: history.load((history.shape[0] - 1, b, k), field), "last")


def _activation(call: Call) -> tables.Function:
    return te.tanh if call.option("fused_activation_function") == _TANH else lambda x: clamped(x, call.activation)


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def _lstm(call: Call) -> Tensor:
    if call.option("kernel_type") or call.option("diagonal_recurrent_tensors"):
        raise UnsupportedModel("its basic or diagonal form is not supported; convert it to a full LSTM")
    sequence, hidden = _Sequence(call), call.input(_HIDDEN)
    cells, width = call.input(_RECURRENT_WEIGHTS + 3, (None, None)).shape
    gates = range(0 if call.optional(_INPUT_WEIGHTS) else 1, 4)
    quantized = sequence.rows.encoding.is_quantized
    encoding = _GATE_STEPS if quantized else hidden.encoding

    def from_input(gate: int) -> Tensor:
        weights = call.input(_INPUT_WEIGHTS + gate, (cells, None))
        bias = None if call.optional(_NORMS + gate) else call.input(_BIASES + gate)
        return call.emit(linear(call, dense(call), sequence.rows, weights, bias, encoding))

    inputs = {gate: from_input(gate) for gate in gates}

    def advance(now: Callable[[Tensor], Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
        def terms(gate: int) -> tuple[Tensor, Tensor]:
            weights = call.input(_RECURRENT_WEIGHTS + gate, (cells, width))
            return now(inputs[gate]), linear(call, dense(call), hidden.holding(states[0]), weights, None, encoding)

        return (_integer_cell if quantized else _float_cell)(call, {gate: terms(gate) for gate in gates}, states[1])

    return sequence.run((_HIDDEN, _CELL), (width, cells), advance)


def _float_cell(call: Call, terms: dict[int, tuple[Tensor, Tensor]], cell: Tensor) -> Sequence[Tensor]:
    activation, cells = _activation(call), cell.shape[1]

    def vector(position: int) -> Tensor:
        return call.emit(dequantized(call, call.input(position, [cells])))

    def gate(k: int, seen: Tensor) -> Tensor:
        total = elementwise(lambda a, b: a + b, *terms[k], name="gate")
        if k in _PEEPHOLES and call.optional(_PEEPHOLES[k]):
            total = elementwise(lambda v, c, w: v + c * w, total, seen, vector(_PEEPHOLES[k]), name="peephole")
        if call.optional(_NORMS + k):
            parts = (*reduction.moments(total, [1])[1:], vector(_NORMS + k), vector(_BIASES + k))
            total = elementwise(lambda v, variance, w, b: v / te.sqrt(variance + 1e-8) * w + b, *parts, name="norm")
        return elementwise(activation if k == 2 else sigmoid, total, name="gate")

    def next_cell(forget: Expr, old: Expr, admit: Expr, candidate: Expr) -> Expr:
        total, limit = forget * old + admit * candidate, call.option("cell_clip")
        return te.clip(total, -limit, limit) if limit > 0 else total

    forget = gate(1, cell)
    admit = gate(0, cell) if 0 in terms else elementwise(lambda f: 1 - f, forget, name="gate")
    cell = elementwise(next_cell, forget, cell, admit, gate(2, cell), name="cell")
    hidden = elementwise(lambda o, c: o * activation(c), gate(3, cell), cell, name="hidden")
    if projection := call.optional(_PROJECTION, (call.input(_RECURRENT_WEIGHTS + 3).shape[1], cells)):
        limit = call.option("proj_clip") if call.option("proj_clip") > 0 else np.inf
        rows = call.input(_HIDDEN).holding(hidden)
        hidden = linear(call, dense(call), rows, projection, call.optional(_PROJECTION + 1), limits=(-limit, limit))
    return hidden, cell


def _integer_cell(call: Call, terms: dict[int, tuple[Tensor, Tensor]], cell: Tensor) -> Sequence[Tensor]:
    """Gates go in as Q3.12 and come out as Q0.15, and the cell's scale is a power of two."""
    extras = (*_PEEPHOLES.values(), _PROJECTION, *range(_NORMS, _NORMS + 4))
    if 0 not in terms or any(call.optional(position) for position in extras) or cell.dtype is not DType.INT16:
        raise UnsupportedModel(
            "an integer LSTM needs four gates, an int16 cell, and no peepholes, projection or layer normalisation; "
            "keep this layer in float32"
        )
    table = call.table(tables.sigmoid_table())
    hidden, scale = call.input(_HIDDEN).encoding, call.input(_CELL).encoding.scale
    shift = min(max(round(math.log2(scale)) + 12, -30), 14)
    limit = int(min(call.option("cell_clip") / scale, 32767)) if call.option("cell_clip") > 0 else None

    def short(x: Expr) -> Expr:
        return te.clip(x, -32768, 32767)

    def gate(k: int) -> Tensor:
        function = tables.tanh16 if k == 2 else tables.sigmoid16
        sums = elementwise(lambda a, b: short(a.astype(DType.INT32) + b.astype(DType.INT32)), *terms[k], name="gate")
        return elementwise(lambda total: function(table, total * 3), sums, name="gate")

    def next_cell(forget: Expr, old: Expr, admit: Expr, candidate: Expr) -> Expr:
        kept = short(rescale(forget * old.astype(DType.INT32), Multiplier.of(2.0**-15)))
        total = kept + short(rescale(admit * candidate, Multiplier.of(2.0**-30 / scale)))
        return saturated(total if limit is None else te.clip(total, -limit, limit), DType.INT16)

    def next_hidden(emit: Expr, new: Expr) -> Expr:
        thrice = new.astype(DType.INT32) * 3
        steps = thrice << shift if shift >= 0 else thrice + (1 << -shift - 1) >> -shift
        return hidden.requantized(emit * tables.tanh16(table, steps), 2.0**-30 / hidden.scale)

    cell = elementwise(next_cell, gate(1), cell, gate(0), gate(2), name="cell")
    return elementwise(next_hidden, gate(3), cell, name="hidden"), cell


@converts("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN")
def _rnn(call: Call) -> Tensor:
    sequence, weights = _Sequence(call), call.input(1, (None, None))
    units, activation = weights.shape[0], _activation(call)
    call.require_kernel(sequence.rows.dtype.is_float)
    inputs = call.emit(linear(call, dense(call), sequence.rows, weights, call.optional(3)))

    def advance(now: Callable[[Tensor], Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
        fed_back = linear(call, dense(call), call.input(4).holding(states[0]), call.input(2, (units, units)))
        return [elementwise(lambda a, b: activation(a + b), now(inputs), fed_back, name="hidden")]

    return sequence.run((4,), (units,), advance)


@converts("SVDF")
def _svdf(call: Call) -> Tensor:
    """A dense layer feeds each filter's memory. A unit sums its filters' memories, weighted over time."""
    x, over_time, state = call.input(0, (None, None)), call.input(2, (None, None)), call.input(4)
    (filters, memory), batch, rank = over_time.shape, x.shape[0], call.option("rank")
    if rank < 1 or filters % rank:
        raise UserError(f"its rank {rank} does not divide its {filters} filters")
    newest = linear(call, dense(call), x, call.input(1, (filters, None)), None, state.encoding)
    kept = take_along(reshape(state.tensor, (batch, filters, memory)), 2, range(1, memory))
    shifted = concatenate([kept, reshape(newest, (batch, filters, 1))], 2)
    call.assigned[4] = updated = call.emit(reshape(shifted, state.shape))
    shape = (filters // rank, rank * memory)
    if x.dtype.is_float:
        over_time = Argument(call.emit(dequantized(call, over_time)), state.encoding)

    def contract(memories: Tensor, weights: Tensor, _: int) -> Tensor:
        def value(b: Expr, unit: Expr) -> Reduce:
            r, wide = te.axis(shape[1]), DType.FLOAT32 if x.dtype.is_float else DType.INT32
            return te.sum(memories[b, unit, r].astype(wide) * weights[unit, r].astype(wide), r)

        return te.compute((batch, shape[0]), value, "filter")

    weights = over_time.holding(call.emit(reshape(over_time.tensor, shape)))
    bias = call.optional(3) or state.holding(call.table(np.zeros(shape[0], "f" if x.dtype.is_float else "i")))
    result = linear(call, Layer(contract), state.holding(reshape(updated, (batch, *shape))), weights, bias)
    return elementwise(_activation(call), result) if x.dtype.is_float else result
