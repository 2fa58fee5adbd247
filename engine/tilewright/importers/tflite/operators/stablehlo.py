"""The StableHLO operators that converters leave in a file: arithmetic, movement and products."""

import operator
from collections.abc import Callable, Sequence
from math import prod

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Sliding, Window, convolve, dimension, matmul, movement, reshape, transpose
from tilewright.graph.operators.elementwise import cast, elementwise, odd, sigmoid, widened
from tilewright.importers.tflite.call import Call, converts, define
from tilewright.tensor import DType, Expr, Operand, Tensor, require_at_least, require_same, te

_TOTAL_ORDER = 2


def operands(call: Call) -> list[Tensor]:
    """The inputs of an operator that computes with them, which it cannot if they are quantised."""
    call.require_kernel(not any(x.encoding.is_quantized for x in call.inputs()))
    return [x.tensor for x in call.inputs()]


def listed(call: Call, name: str, count: int, default: int | None = None) -> list[int]:
    """An option with this many numbers. One that has a default may be left out."""
    numbers = list(call.option(name, ())) or ([] if default is None else [default] * count)
    if len(numbers) != count:
        raise UserError(f"its option '{name}' should have {count} numbers, but has {len(numbers)}")
    return numbers


def dimensions(call: Call, name: str, rank: int) -> list[int]:
    numbers = list(call.option(name, ()))
    if len(set(numbers)) < len(numbers) or not all(0 <= number < rank for number in numbers):
        raise UserError(f"its option '{name}', {numbers}, does not list dimensions of a tensor of rank {rank}")
    return numbers


def _or_logical(numeric: Callable[[Expr, Expr], Expr], logical: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda a, b: (logical if a.dtype is DType.BOOL else numeric)(a, b)


def _power(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_float:
        return te.power(a, b)
    return te.trunc(te.power(a.astype(DType.FLOAT64), b.astype(DType.FLOAT64)))


def _shifted_left(x: Expr, amount: Expr) -> Expr:
    return te.select((amount >= 0) & (amount < x.dtype.bits), x << (amount & (x.dtype.bits - 1)), 0)


_FLOAT, _NUMBER, _BITS, _ANY = ("float",), ("float", "int"), ("int", "bool"), ("float", "int", "bool")
_MAPS: dict[str, tuple[Callable[..., Expr], int, Sequence[str]]] = {
    "ABS": (abs, 1, _NUMBER),
    "ADD": (_or_logical(operator.add, operator.or_), 2, _ANY),
    "AND": (operator.and_, 2, _BITS),
    "CBRT": (odd(lambda x: te.power(x, 1 / 3)), 1, _FLOAT),
    "CLAMP": (lambda low, x, high: te.clip(x, low, high), 3, _NUMBER),
    "CONVERT": (lambda x: x, 1, _ANY),
    "COSINE": (te.cos, 1, _FLOAT),
    "DIVIDE": (operator.truediv, 2, _NUMBER),
    "EXPONENTIAL": (te.exp, 1, _FLOAT),
    "FLOOR": (te.floor, 1, _FLOAT),
    "LOG": (te.log, 1, _FLOAT),
    "LOGISTIC": (sigmoid, 1, _FLOAT),
    "MAXIMUM": (_or_logical(te.maximum, operator.or_), 2, _ANY),
    "MINIMUM": (_or_logical(te.minimum, operator.and_), 2, _ANY),
    "MULTIPLY": (_or_logical(operator.mul, operator.and_), 2, _ANY),
    "NEGATE": (operator.neg, 1, _NUMBER),
    "OR": (operator.or_, 2, _BITS),
    "POWER": (_power, 2, _NUMBER),
    "REMAINDER": (te.remainder, 2, _NUMBER),
    "RSQRT": (lambda x: 1 / te.sqrt(x), 1, _FLOAT),
    "SELECT": (te.select, 3, _ANY),
    "SHIFT_LEFT": (_shifted_left, 2, ("int",)),
    "SUBTRACT": (operator.sub, 2, _NUMBER),
    "TANH": (te.tanh, 1, _FLOAT),
}
"""Each function, its number of inputs, and the kinds of type that it takes."""
_DIRECTIONS = (Expr.equal, Expr.not_equal, operator.ge, operator.gt, operator.le, operator.lt)


@converts(*(f"STABLEHLO_{name}" for name in _MAPS))
def _map(call: Call) -> Tensor:
    (function, count, kinds), tensors = _MAPS[call.op_type.removeprefix("STABLEHLO_")], operands(call)
    call.require_kernel(len(tensors) == count and not call.output.is_quantized)
    call.require_kernel(any(kind in tensors[0].dtype for kind in kinds))
    return elementwise(function, *tensors, dtype=call.output.dtype)


def _in_total_order(x: Expr) -> Expr:
    """An integer that sorts as the float does, with -0 before 0 and the NaNs at the ends."""
    bits = widened(x).bitcast(DType.INT64 if x.dtype is DType.FLOAT64 else DType.INT32)
    return te.select(bits < 0, bits ^ bits.dtype.highest, bits)


@converts("STABLEHLO_COMPARE")
def _compare(call: Call) -> Tensor:
    tensors, direction = operands(call), call.option("comparison_direction")
    if len(tensors) != 2 or direction >= len(_DIRECTIONS):
        raise UserError("it needs two inputs and a direction")

    def key(x: Expr) -> Expr:
        if x.dtype.is_float and call.option("compare_type") == _TOTAL_ORDER:
            return _in_total_order(x)
        return x.astype(DType.UINT8) if x.dtype is DType.BOOL else x

    return elementwise(lambda a, b: _DIRECTIONS[direction](key(a), key(b)), *tensors)


@converts("STABLEHLO_CONCATENATE")
def _concatenate(call: Call) -> Tensor:
    return movement.concatenate([x.tensor for x in call.inputs()], call.option("dimension"))


@converts("STABLEHLO_BROADCAST_IN_DIM")
def _broadcast(call: Call) -> Tensor:
    x, shape = call[0], call.results[0].shape
    places = dimensions(call, "broadcast_dimensions", len(shape))
    if len(places) != x.rank or any(n not in (1, shape[d]) for n, d in zip(x.shape, places, strict=True)):
        raise UserError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
    return te.compute(
        shape, lambda *i: x[[0 if n == 1 else i[d] for n, d in zip(x.shape, places, strict=True)]], "expand"
    )


@converts("STABLEHLO_SLICE")
def _slice(call: Call) -> Tensor:
    x = call[0]
    starts, limits, strides = (listed(call, name, x.rank) for name in ("start_indices", "limit_indices", "strides"))
    if min(strides, default=1) < 1:
        raise UserError(f"its strides {strides} are not positive")
    return movement.take(x, list(map(range, starts, limits, strides)))


@converts("STABLEHLO_IOTA")
def _iota(call: Call) -> Tensor:
    shape = call.results[0].shape
    axis = dimension(call.option("iota_dimension"), len(shape))
    return te.compute(shape, lambda *i: i[axis].astype(call.output.dtype), "iota")


def padded(x: Tensor, steps: Sequence[int], before: Sequence[int], after: Sequence[int], fill: Operand) -> Tensor:
    """Spread, then padded or cropped."""
    result = movement.pad(movement.spread(x, steps, fill), before, after, fill)
    if not all(require_at_least(extent, 0) for extent in result.shape):
        raise UserError(f"it crops more than the shape {list(x.shape)} holds")
    return result


@converts("STABLEHLO_PAD")
def _pad(call: Call) -> Tensor:
    x, names = call[0], ("interior_padding", "edge_padding_low", "edge_padding_high")
    gaps, before, after = (listed(call, name, x.rank) for name in names)
    return padded(x, [gap + 1 for gap in gaps], before, after, call.scalar(1))


def _factors(call: Call) -> list[Tensor]:
    tensors = operands(call)
    call.require_kernel(len(tensors) == 2 and not call.output.is_quantized)
    call.require_kernel(all(x.dtype is not DType.BOOL for x in tensors))
    return [x if x.dtype.bytes >= call.output.dtype.bytes else cast(x, call.output.dtype) for x in tensors]


@converts("STABLEHLO_DOT_GENERAL")
def _dot(call: Call) -> Tensor:
    matrices, shapes = [], []
    for x, side in zip(_factors(call), ("lhs", "rhs"), strict=True):
        batch, summed = (dimensions(call, f"{side}_{role}_dimensions", x.rank) for role in ("batching", "contracting"))
        groups = [batch, [d for d in range(x.rank) if d not in batch + summed], summed]
        shapes.append([[x.shape[d] for d in group] for group in groups])
        matrices.append(reshape(transpose(x, [d for group in groups for d in group]), list(map(prod, shapes[-1]))))
    if not all(map(require_same, shapes[0][::2], shapes[1][::2])):
        raise UserError(f"cannot multiply tensors of shapes {list(call[0].shape)} and {list(call[1].shape)}")
    sums = matmul(call.emit(matrices[0]), call.emit(matrices[1]), transpose_b=True)
    return reshape(call.emit(cast(sums, call.output.dtype)), (*shapes[0][0], *shapes[0][1], *shapes[1][1]))


@converts("STABLEHLO_CONVOLUTION")
def _convolution(call: Call) -> Tensor:
    (x, weights), groups = _factors(call), call.option("feature_group_count") or 1
    count = x.rank - 2
    if count < 1 or call.option("batch_group_count") > 1:
        raise UnsupportedModel("only convolutions with spatial dimensions and no groups of the batch are supported")

    def order(first: str, spatial: str, last: str) -> list[int]:
        middle = listed(call, f"{spatial}_spatial_dimensions", count)
        return [call.option(f"{first}_dimension"), *middle, call.option(f"{last}_dimension")]

    x = transpose(x, order("input_batch", "input", "input_feature"))
    weights = transpose(weights, order("kernel_output_feature", "kernel", "kernel_input_feature"))
    if x.shape[-1] != weights.shape[-1] * groups:
        raise UserError(f"its weights take {weights.shape[-1] * groups} channels, but the input has {x.shape[-1]}")
    flips = [0, *listed(call, "window_reversal", count, 0), 0]
    ranges = [range(n)[:: -1 if flip else 1] for n, flip in zip(weights.shape, flips, strict=True)]
    weights = movement.take(weights, ranges)
    pads, steps = listed(call, "padding", 2 * count, 0), listed(call, "lhs_dilation", count, 1)
    x, weights = call.emit(movement.spread(x, [1, *steps, 1])), call.emit(weights)
    strides, dilations = (listed(call, name, count, 1) for name in ("window_strides", "rhs_dilation"))
    windows = Sliding(tuple(map(Window, weights.shape[1:-1], strides, dilations, pads[::2], pads[1::2])), True)
    sums = convolve(x, lambda k, c, taps: weights[k, *taps, c], weights.shape[0], windows, groups)
    places = order("output_batch", "output", "output_feature")
    return transpose(call.emit(cast(sums, call.output.dtype)), sorted(range(x.rank), key=places.__getitem__))


define(
    STABLEHLO_RESHAPE=lambda call: reshape(call[0], call.results[0].shape),
    STABLEHLO_TRANSPOSE=lambda call: transpose(call[0], call.option("permutation", ())),
    DILATE=lambda call: movement.spread(call[0], call.integers(1), call.scalar(2)),
)
