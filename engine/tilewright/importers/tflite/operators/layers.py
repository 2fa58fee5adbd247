"""Convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Sliding, Window, convolve, matmul, reshape, total, transpose, window_sums
from tilewright.graph.operators.transposed import convolve_transposed
from tilewright.importers.tflite.call import Argument, Call, converts
from tilewright.importers.tflite.linear import Layer, linear
from tilewright.tensor import Tensor, require_at_least, require_same

SAME = 0
_IMAGE = (None,) * 4


def sliding(call: Call, extents: Sequence[int], sizes: Sequence[int]) -> Sliding:
    """The windows that an operator's options describe."""
    windows = [
        Window(size, call.option(f"stride_{axis}"), call.option(f"dilation_{axis}_factor", 1))
        for size, axis in zip(sizes, "dhw"[-len(sizes) :], strict=True)
    ]
    if call.option("padding") == SAME:
        windows = [window.same(extent) for window, extent in zip(windows, extents, strict=True)]
    return Sliding(tuple(windows), channels_last=True)


def dense(call: Call) -> Layer:
    """Rows of the input against rows of the weights."""
    layer = Layer(lambda x, w, _: matmul(x, w, transpose_b=True), totals=lambda x, _: total(x, [-1]))
    return replace(layer, asymmetric=call.flag("asymmetric_quantize_inputs"))


@converts("CONV_2D")
def _conv(call: Call) -> Tensor:
    x, weights = call.input(0, _IMAGE), call.input(1, _IMAGE)
    channels, *sizes, depth = weights.shape
    if x.shape[3] % depth:
        raise UserError(f"its weights take {depth} channels, which do not divide the input's {x.shape[3]}")
    windows, groups = sliding(call, x.shape[1:3], sizes), x.shape[3] // depth
    layer = Layer(
        lambda data, w, fill: convolve(data, lambda k, c, taps: w[k, *taps, c], channels, windows, groups, fill),
        totals=(lambda data, fill: window_sums(data, windows, 1, fill)) if groups == 1 else None,
        asymmetric=groups > 1 or np.unique(weights.encoding.scales).size > 1,
    )
    return linear(call, layer, x, weights, call.optional(2), limits=call.activation)


@converts("DEPTHWISE_CONV_2D")
def _depthwise(call: Call) -> Tensor:
    x, weights = call.input(0, _IMAGE), call.input(1, (1, None, None, None))
    windows, channels = sliding(call, x.shape[1:3], weights.shape[1:3]), weights.shape[3]
    layer = Layer(
        lambda data, w, fill: convolve(data, lambda k, _, taps: w[0, *taps, k], channels, windows, x.shape[3], fill),
        channel_axis=3,
        asymmetric=True,
    )
    return linear(call, layer, x, weights, call.optional(2), limits=call.activation)


@converts("CONV_3D")
def _conv_3d(call: Call) -> Tensor:
    x = call.input(0, (None,) * 5)
    weights = call.input(1, (None, None, None, x.shape[4], None))
    windows, channels = sliding(call, x.shape[1:4], weights.shape[:3]), weights.shape[4]
    layer = Layer(
        lambda data, w, fill: convolve(data, lambda k, c, taps: w[*taps, c, k], channels, windows, 1, fill),
        channel_axis=4,
    )
    return linear(call, layer, x, weights, call.optional(2), limits=call.activation)


def transposed(call: Call, x: Argument, weights: Argument, bias: Argument | None, extents: Sequence[int]) -> Tensor:
    if not all(require_at_least(extent, 1) for extent in extents):
        raise UserError(f"its output would have the size {list(extents)}")
    windows = sliding(call, extents, weights.shape[1:3])
    layer = Layer(
        lambda data, w, _: convolve_transposed(data, lambda k, c, taps: w[k, *taps, c], w.shape[0], windows, extents),
        sees_all_weights=False,
        asymmetric=True,
    )
    return linear(call, layer, x, weights, bias, limits=call.activation)


@converts("TRANSPOSE_CONV")
def _transpose_conv(call: Call) -> Tensor:
    x = call.input(2, _IMAGE)
    weights = call.input(1, (None, None, None, x.shape[3]))
    return transposed(call, x, weights, call.optional(3), call.integers(0, 4)[1:3])


@converts("CONV_3D_TRANSPOSE")
def _transpose_conv_3d(call: Call) -> Tensor:
    x, extents = call.input(2, (None,) * 5), call.integers(0, 5)[1:4]
    weights = call.input(1, (None, None, None, None, x.shape[4]))
    windows, channels = sliding(call, extents, weights.shape[:3]), weights.shape[3]
    exists = all(require_at_least(extent, 1) for extent in extents)
    if not exists or not require_same(windows.output_shape((1, *extents, 1))[1:4], x.shape[1:4]):
        raise UserError(f"an output of size {extents} does not fit an input of shape {list(x.shape)}")
    layer = Layer(
        lambda data, w, _: convolve_transposed(data, lambda k, c, taps: w[*taps, k, c], channels, windows, extents),
        channel_axis=3,
        sees_all_weights=False,
    )
    return linear(call, layer, x, weights, call.optional(3), limits=call.activation)


@converts("FULLY_CONNECTED")
def _fully_connected(call: Call) -> Tensor:
    x, weights = call.input(0), call.input(1, (None, None))
    if call.option("weights_format"):
        raise UnsupportedModel("its weights are shuffled for one CPU; convert the model again without that")
    rows = x.holding(reshape(x.tensor, (-1, weights.shape[1])))
    result = linear(call, dense(call), rows, weights, call.optional(2), limits=call.activation)
    return reshape(result, (*x.shape[:-1], weights.shape[0])) if call.option("keep_num_dims") else result


@converts("BATCH_MATMUL")
def _batch_matmul(call: Call) -> Tensor:
    a, b = call.input(0), call.input(1)
    if min(len(a.shape), len(b.shape)) < 2 or b.tensor.size == 0:
        raise UserError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    rank, swapped = len(a.shape), call.flag("adj_y")
    if call.option("adj_x"):
        a = a.holding(transpose(a.tensor, [*range(rank - 2), rank - 1, rank - 2]))
    layer = replace(
        dense(call),
        contract=lambda x, w, _: matmul(x, w, transpose_b=swapped),
        channel_axis=-2 if swapped else -1,
        sees_all_weights=b.tensor.count == b.shape[-2] * b.shape[-1],
        row_dimensions=rank - 1,
    )
    return linear(call, layer, a, b)
