"""Normalisations."""

from collections.abc import Sequence

from tilewright.errors import UserError
from tilewright.graph.operators import dimension, mean, moments, pad, put, reshape, total
from tilewright.graph.operators.elementwise import arithmetic_type, cast, elementwise, widened
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.importers.onnx.operators.windows import norm
from tilewright.tensor import DType, Expr, Tensor, require_same, te


def _inverse_root(variance: Tensor, epsilon: float) -> Tensor:
    return elementwise(lambda v: 1 / te.sqrt(v + epsilon), variance, name="inverse_deviation")


def _scaled(centred: Tensor, inverse: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    def value(x: Expr, factor: Expr, gain: Expr, *offset: Expr) -> Expr:
        result = (x * factor).astype(arithmetic_type(dtype)) * gain
        return result + offset[0] if offset else result

    return elementwise(value, centred, inverse, scale, *filter(None, [bias]), dtype=dtype, name="normalize")


def _check_channels(x: Tensor, parameters: Sequence[Tensor]) -> None:
    if not all(require_same(p.shape, (x.shape[1:] or (1,))[: max(p.rank, 1)]) for p in parameters):
        raise UserError(f"its parameters do not fit the channels of an input of shape {list(x.shape)}")


@operator("BatchNormalization")
def _batch_normalization(call: Call) -> list[Tensor]:
    x, wide = call[0], arithmetic_type(call[0].dtype)
    _check_channels(x, call.tensors[1:])
    gain, bias, average, variance = (cast(tensor, wide) for tensor in call.tensors[1:])
    running = []
    if call.flag("training_mode") or call.wants(1):
        now, _, spread = moments(x, put(range(x.rank), 1))
        momentum, old = call.real("momentum"), (average, variance)
        average, variance = reshape(now, gain.shape), reshape(spread, gain.shape)
        running = [
            elementwise(lambda a, b: a * momentum + b * (1 - momentum), *pair, dtype=call[3].dtype, name="running")
            for pair in zip(old, (average, variance), strict=True)
        ]
    scale = elementwise(lambda g, v: g / te.sqrt(v + call.real("epsilon")), gain, variance, name="scale")
    shift = elementwise(lambda b, m, s: b - m * s, bias, average, scale, name="shift")
    if not running and all(tensor.constant for tensor in call.tensors[1:]):
        scale, shift = call.emit(scale, "scale"), call.emit(shift, "shift")

    def value(*i: Expr) -> Expr:
        channel = i[1 : 1 + scale.rank] or [0]
        return (x[i] * scale[channel] + shift[channel]).astype(x.dtype)

    return [te.compute(x.shape, value, "batch_norm"), *running]


def _stashed(call: Call, x: Tensor) -> Tensor:
    """The input in the precision of the statistics, which is never less than the input's own."""
    return cast(x, DType.FLOAT64) if dtype_of(call.integer("stash_type", 1)) is DType.FLOAT64 else x


def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float, dtype: DType
) -> list[Tensor]:
    """The result, the mean and the inverse deviation."""
    average, centred, variance = moments(x, range(dimension(axis, x.rank), x.rank))
    inverse = _inverse_root(variance, epsilon)
    return [_scaled(centred, inverse, scale, bias, dtype), average, inverse]


def rms_normalization(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> Tensor:
    squares = mean(elementwise(lambda v: v * v, x, name="square"), range(dimension(axis, x.rank), x.rank))
    return _scaled(x, _inverse_root(squares, epsilon), scale, None, scale.dtype)


@operator("LayerNormalization")
def _layer_normalization(call: Call) -> list[Tensor]:
    axis, epsilon = call.integer("axis", -1), call.real("epsilon", 1e-5)
    x = _stashed(call, call[0])
    result, *statistics = layer_normalization(x, call[1], call.optional(2), axis, epsilon, call[0].dtype)
    return [result, *(cast(tensor, dtype_of(call.integer("stash_type", 1))) for tensor in statistics)]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(call: Call) -> Tensor:
    return rms_normalization(_stashed(call, call[0]), call[1], call.integer("axis", -1), call.real("epsilon", 1e-5))


@operator("InstanceNormalization")
def _instance_normalization(call: Call) -> Tensor:
    x = call[0]
    _check_channels(x, call.tensors[1:])
    _, centred, variance = moments(x, range(2, x.rank))
    scale, bias = (reshape(call[k], (-1, *[1] * (x.rank - 2))) for k in (1, 2))
    return _scaled(centred, _inverse_root(variance, call.real("epsilon")), scale, bias, x.dtype)


@operator("GroupNormalization")
def _group_normalization(call: Call) -> Tensor:
    x, groups = call[0], call.integer("num_groups")
    grouped = reshape(_stashed(call, x), (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    _, centred, variance = moments(grouped, range(2, grouped.rank))
    # Version 18 has a scale and a bias for each group, and version 21 for each channel.
    scale, bias = (reshape(call[k], (groups, -1, *[1] * (x.rank - 2))) for k in (1, 2))
    return reshape(_scaled(centred, _inverse_root(variance, call.real("epsilon")), scale, bias, x.dtype), x.shape)


@operator("LpNormalization")
def _lp_normalization(call: Call) -> Tensor:
    lengths = norm(call[0], call.integer("p"), lambda x: total(x, [call.integer("axis")]))
    return elementwise(lambda x, n: te.select(n.equal(0), 0, x / n), call[0], lengths, dtype=call[0].dtype, name="unit")


@operator("LRN")
def _local_response_normalization(call: Call) -> Tensor:
    x, size, none = call[0], call.integer("size"), [0] * call[0].rank
    squares = elementwise(lambda v: v * v, x, name="square")
    padded, r = pad(squares, put(none, 1, (size - 1) // 2), put(none, 1, size // 2)), te.axis(size)
    sums = te.compute(x.shape, lambda *i: te.sum(padded[put(i, 1, i[1] + r)], r), "sum")
    bias, alpha, beta = call.real("bias"), call.real("alpha") / size, call.real("beta")
    return elementwise(lambda v, s: widened(v) / te.power(bias + alpha * s, beta), x, sums, dtype=x.dtype, name="lrn")
