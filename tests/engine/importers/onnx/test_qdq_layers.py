"""QDQ layers with 16-bit activations, and costly functions between two 8-bit tensors."""

import numpy as np
import pytest
from onnx import helper

from tests.engine.importers.onnx.models import Case, build
from tilewright.planning.partition import partition
from tilewright.tensor import TRANSCENDENTALS, Op, is_heavy, walk

node = helper.make_node


def layer(op_type, x, zero, weights, **attributes):
    """Its scales are 1, so the result is the exact sum, rounded to float32."""
    nodes = [
        node("DequantizeLinear", ["x", "one", "zero"], ["real"]),
        node("DequantizeLinear", ["w", "one"], ["weights"]),
        node(op_type, ["real", "weights"], ["y"], **attributes),
    ]
    constants = {"one": np.float32(1), "zero": np.asarray(zero, x.dtype), "w": weights}
    return Case(build(nodes, {"x": x}, ["y"], constants, 21), {"x": x})


def sums_in(case):
    return {stage.dtype for each in case.graph().nodes for stage in each.dag.stages if is_heavy(stage)}


@pytest.mark.parametrize(("dtype", "zero"), [("int16", 0), ("int16", 32767), ("uint16", 0), ("uint16", 40000)])
@pytest.mark.parametrize(("last", "summed_in"), [(2, "int32"), (3, "float32")])
def test_sums_of_16_bit_activations_are_integers_only_while_none_can_overflow(dtype, zero, last, summed_in):
    """The first two columns of the weights sum to ±32,768, or to one more."""
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    weights = rng.integers(-127, 128, (260, 9)).astype("int8")
    weights[:, 0] = [*[127] * 258, last, 0]
    weights[:, 1] = -weights[:, 0]
    x = rng.integers(limits.min, limits.max + 1, (5, 260)).astype(dtype)
    x[0], x[1] = limits.min, limits.max
    case = layer("MatMul", x, zero, weights)
    case.expected = [((x.astype("int64") - zero) @ weights).astype("float32")]
    case.tolerance = 0 if summed_in == "int32" else None
    assert sums_in(case) == {summed_in}
    case.check(case.compiled() if (last, zero) == (2, 32767) else case.evaluated())


@pytest.mark.parametrize(("dtype", "group"), [("int16", 1), ("uint16", 1), ("uint16", 8)])
def test_a_convolution_of_16_bit_activations_pads_with_their_zero_point(dtype, group):
    rng, limits = np.random.default_rng(1), np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max + 1, (1, 8, 6, 7)).astype(dtype)
    weights = rng.integers(-128, 128, (16, 8 // group, 3, 3)).astype("int8")
    case = layer("Conv", x, 1234, weights, pads=[1, 1, 1, 1], group=group)
    assert sums_in(case) == {"int32"}
    case.check(case.compiled())


def gated(dtype, other="x", scale=0.05):
    """SiLU as ONNX Runtime's quantiser writes it, of every byte."""
    nodes = [
        node("DequantizeLinear", ["x", "scale", "zeros"], ["real"]),
        node("DequantizeLinear", [other, "scale", "zeros"], ["gated"]),
        node("Sigmoid", ["real"], ["gate"]),
        node("QuantizeLinear", ["gate", "fine"], ["stored"]),
        node("DequantizeLinear", ["stored", "fine"], ["rounded"]),
        node("Mul", ["gated", "rounded"], ["product"]),
        node("QuantizeLinear", ["product", "step", "zero"], ["y"]),
    ]
    x = np.arange(256, dtype="uint8").view(dtype).reshape(1, 2, 128)
    inputs, zero = {"x": x, "other": x[:, ::-1].copy()}, np.asarray(101, dtype)
    constants = {"scale": np.float32(scale), "fine": np.float32(1 / 255), "step": np.float32(0.031), "zero": zero}
    return Case(build(nodes, inputs, ["y"], constants | {"zeros": np.full(np.shape(scale), zero)}, 21), inputs)


@pytest.mark.parametrize(
    ("case", "is_looked_up"),
    [
        (gated("uint8"), True),
        (gated("int8"), True),
        (gated("int8", "other"), True),
        (gated("uint8", scale=[0.05, 0.02]), False),
    ],
)
def test_a_costly_function_of_one_byte_is_looked_up(case, is_looked_up):
    stages = [stage for each in case.graph().nodes for stage in each.dag.stages]
    codes = {x.code for stage in stages for x in walk(stage.expressions()) if isinstance(x, Op)}
    assert codes.isdisjoint(TRANSCENDENTALS) is is_looked_up
    case.check(case.compiled())


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_products_that_are_added_the_quantised_one_is_stored(order):
    rng = np.random.default_rng(2)
    shortcut = [
        node("MatMul", ["real", "left"], ["first"]),
        node("QuantizeLinear", ["first", "step"], ["stored"]),
        node("DequantizeLinear", ["stored", "step"], ["rounded"]),
    ]
    branches = [shortcut, [node("MatMul", ["real", "right"], ["second"])]][::order]
    pairs = {"x": "real", "v": "left", "w": "right"}
    nodes = [*(node("DequantizeLinear", [x, "one"], [y]) for x, y in pairs.items()), *branches[0], *branches[1]]
    constants = {name: rng.integers(-128, 128, (8, 8)).astype("int8") for name in "vw"}
    inputs, scales = {"x": rng.integers(0, 256, (4, 8)).astype("uint8")}, {"one": np.float32(1), "step": np.float32(99)}
    case = Case(build([*nodes, node("Add", ["rounded", "second"], ["y"])], inputs, ["y"], constants | scales), inputs)
    assert [kernel.outputs for kernel in partition(case.graph()).kernels] == [("stored",), ("y",)]
