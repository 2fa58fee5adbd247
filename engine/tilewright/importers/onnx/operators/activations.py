"""Activation functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod

from tilewright.graph.operators import arg_extreme, dimension, put, reshape, softmax
from tilewright.graph.operators import elementwise as scalars
from tilewright.graph.operators.elementwise import elementwise, widened
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.tensor import INDEX, DType, Expr, Tensor, te


def _shrink(x: Expr, limit: float, bias: float) -> Expr:
    x = x if x.dtype.is_float else x.astype(DType.FLOAT64)
    return te.select(x < -limit, x + bias, te.select(x > limit, x - bias, 0))


@dataclass(frozen=True)
class Activation:
    function: Callable[..., Expr]
    attributes: Mapping[str, float | None] = field(default_factory=dict)
    """Those that the function takes after its argument, each with its value where no schema gives one."""

    def __call__(self, call: Call) -> Tensor:
        x, parameters = call[0], [call.real(name, default) for name, default in self.attributes.items()]
        return elementwise(lambda v: self.function(v, *parameters), x, dtype=x.dtype, name=call.op_type.lower())


ACTIVATIONS = {
    "Relu": Activation(lambda x: te.maximum(x, 0)),
    "Sigmoid": Activation(scalars.sigmoid),
    "Softplus": Activation(scalars.softplus),
    "Softsign": Activation(lambda x: x / (1 + abs(x))),
    "Tanh": Activation(te.tanh),
    "HardSwish": Activation(scalars.hard_swish),
    "Mish": Activation(lambda x: x * te.tanh(scalars.softplus(x))),
    "Swish": Activation(lambda x, alpha: x * scalars.sigmoid(x if alpha == 1 else alpha * x), {"alpha": 1}),
    "LeakyRelu": Activation(scalars.leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": Activation(lambda x, alpha: te.select(x > alpha, x, 0), {"alpha": 1}),
    "HardSigmoid": Activation(scalars.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Elu": Activation(scalars.elu, {"alpha": 1}),
    "Celu": Activation(lambda x, alpha: te.select(x < 0, alpha * scalars.expm1(x / alpha), widened(x)), {"alpha": 1}),
    "Selu": Activation(lambda x, alpha, gamma: gamma * scalars.elu(x, alpha), {"alpha": None, "gamma": None}),
    "Shrink": Activation(_shrink, {"lambd": 0.5, "bias": 0}),
}
define(**ACTIVATIONS)


@operator("Gelu")
def _gelu(call: Call) -> Tensor:
    approximate = call.choice("approximate", ("none", "tanh")) == "tanh"
    return elementwise(lambda x: scalars.gelu(x, approximate=approximate), call[0], dtype=call[0].dtype, name="gelu")


@operator("Clip")
def _clip(call: Call) -> Tensor:
    def value(x: Expr) -> Expr:
        for position, name, limit in ((1, "min", te.maximum), (2, "max", te.minimum)):
            if call.optional(position):
                x = limit(x, call.scalar(position))
            elif name in call.attributes:
                x = limit(x, call.real(name))
        return x

    return elementwise(value, call[0], dtype=call[0].dtype, name="clip")


def softmax_axes(x: Tensor, axis: int, version: int) -> range:
    """Before version 13, everything from the axis on is one row."""
    axis = dimension(axis, x.rank)
    return range(axis, x.rank if version < 13 else axis + 1)


@operator("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Tensor:
    return softmax(call[0], softmax_axes(call[0], call.integer("axis"), call.version), log=call.op_type == "LogSoftmax")


@operator("Hardmax")
def _hardmax(call: Call) -> Tensor:
    x, axes = call[0], softmax_axes(call[0], call.integer("axis"), call.version)
    rows = reshape(x, (*x.shape[: axes.start], prod(x.shape[d] for d in axes), *x.shape[axes.stop :]))
    best = arg_extreme(rows, axes.start, INDEX, keep=False)
    hot = te.compute(rows.shape, lambda *i: best[put(i, axes.start)].equal(i[axes.start]).astype(x.dtype), "hardmax")
    return reshape(hot, x.shape)
