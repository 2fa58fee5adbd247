"""Every operation on awkward values of each type, as workloads with one output for each."""

import itertools

import numpy as np

from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.dtype import DType
from tilewright.tensor.evaluate import evaluate
from tilewright.tensor.workload import Workload

TYPES = ("int8", "uint16", "int32", "uint32", "int64", "float32", "float64")
_FLOATS = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 3e-6, 65519.0, 65520.0, -1e20, np.inf, -np.inf, np.nan]


def _results(a, b):
    dtype = a.dtype
    common = [a + b, a - b, a * b, -a, abs(a), te.minimum(a, b), te.maximum(a, b), a < b, a <= b, a.not_equal(b)]
    common += [a.astype("bool") & ~b.astype("bool"), te.select(a.equal(b), dtype.lowest, a), a.astype("float32")]
    if dtype.is_float:
        halves = [a.astype(half) for half in ("float16", "bfloat16")]
        whole = te.select(abs(a) < 100, a, 0).astype("int8")
        roundings = [te.floor(a), te.ceil(a), te.round(a), te.trunc(a)]
        return [*common, *roundings, *halves, halves[0].astype(dtype), whole, a / 4, te.sqrt(te.minimum(a, 0))]
    shifts = [a << (b & 7), a >> (b & 7), te.leading_zeros(a)]
    return [*common, *shifts, a / b, a // b, a % b, te.remainder(a, b), a ^ b, a | b, ~a, a.astype("uint8")]


def operations_case(name):
    """A workload, its inputs, and the outputs that the evaluator gives."""
    dtype = DType(name)
    values = (
        _FLOATS if dtype.is_float else [0, 1, 2, 7, 100, dtype.lowest, dtype.highest, *[-1, -7][: 2 * dtype.is_signed]]
    )
    inputs = [np.array(side, dtype.numpy) for side in zip(*itertools.product(values, repeat=2), strict=True)]
    a, b = (te.placeholder(inputs[0].shape, dtype) for _ in inputs)
    results = _results(a[0], b[0])
    outputs = []
    for kind in dict.fromkeys(result.dtype for result in results):

        def row(n, i, kind=kind):
            return te.pick(n, [result for result in _results(a[i], b[i]) if result.dtype is kind])

        outputs.append(te.compute((sum(result.dtype is kind for result in results), a.size), row))
    workload = Workload.of(Dag((a, b), tuple(outputs)))
    return workload, inputs, evaluate(workload.dag, inputs)


def assert_same(found, expected, note=""):
    for ours, theirs in zip(found, expected, strict=True):
        wide = np.float32 if DType.of(theirs).is_half else theirs.dtype
        np.testing.assert_array_equal(ours.astype(wide), theirs.astype(wide), err_msg=note)
