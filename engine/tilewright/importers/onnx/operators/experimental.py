"""The operators that were experimental before opset 10. Files converted from Core ML and Caffe2 still hold them."""

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.operators import moments, take
from tilewright.graph.operators.elementwise import elementwise, softplus
from tilewright.graph.operators.movement import Run
from tilewright.importers.onnx.call import OPERATORS, Call, operator
from tilewright.importers.onnx.operators.activations import Activation
from tilewright.tensor import Tensor, require_at_least, te

operator("DynamicSlice")(lambda call: OPERATORS["", "Slice"](call))
operator("Affine")(Activation(lambda x, alpha, beta: x * alpha + beta, {"alpha": 1, "beta": 0}))
operator("Scale")(Activation(lambda x, scale: x * scale, {"scale": 1}))
operator("ScaledTanh")(Activation(lambda x, alpha, beta: alpha * te.tanh(beta * x), {"alpha": None, "beta": None}))
operator("ParametricSoftplus")(Activation(lambda x, a, b: a * softplus(b * x), {"alpha": None, "beta": None}))


@operator("ImageScaler")
def _image_scaler(call: Call) -> Tensor:
    x, scale, biases = call[0], call.real("scale", 1), call.reals("bias", ())
    if x.rank != 4 or len(biases) not in (0, x.shape[1]):
        raise UserError(f"its {len(biases)} biases do not fit an image of shape {list(x.shape)}")
    bias = call.table(np.array(biases or [0], x.dtype.numpy).reshape(-1, 1, 1))
    return elementwise(lambda value, offset: value * scale + offset, x, bias, dtype=x.dtype, name="scale")


@operator("Crop")
def _crop(call: Call) -> Tensor:
    """`scale`, if it is given, is the result's height and width."""
    (batch, channels, height, width), (left, top, right, bottom) = call[0].shape, call.integers("border")
    rows, columns = call.integers("scale", ()) or (height - top - bottom, width - left - right)
    if not (require_at_least(rows, 0) and require_at_least(columns, 0)):
        raise UserError(f"its borders do not fit an image of shape {list(call[0].shape)}")
    return take(call[0], [Run(batch), Run(channels), Run(rows, top), Run(columns, left)])


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(call: Call) -> Tensor:
    """Two flags came before opset 9's `axes`."""
    x, axes = call[0], () if call.flag("across_channels") else call.integers("axes")
    _, centred, variance = moments(x, axes or range(x.rank))
    if not call.integer("normalize_variance", 1):
        return elementwise(lambda v: v, centred, dtype=x.dtype)
    epsilon = call.real("epsilon", 1e-9)
    return elementwise(lambda v, s: v / (te.sqrt(s) + epsilon), centred, variance, dtype=x.dtype, name="normalize")
