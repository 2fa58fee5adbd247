"""The table of cases, and tensors with drawn weights and scales."""

import os
from dataclasses import dataclass, replace

import numpy as np

from tests.engine.importers.tflite.files import Net, Op, Slot, constant

rng = np.random.default_rng(int(os.environ.get("TILEWRIGHT_SEED", "0")))
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass
class Case:
    nets: list
    micro: bool = True
    """Whether TFLite Micro has the kernel. If so, integers equal its results."""
    litert: int | None = 0
    """How many steps LiteRT's reference kernel may be away; None if it has none."""
    optimized: bool = False
    """Whether to take LiteRT's optimised kernel, because its reference one is wrong."""
    formula: object = None
    """The only output from the inputs, for an operator that neither runtime has."""
    is_found: bool = False
    """Whether the data may decide a shape, so that those in the file are only examples."""


CASES = {}


def add(label, name, inputs, outputs, table=None, *, micro=True, litert=0, optimized=False, **options):
    op = Op(name, inputs, outputs if isinstance(outputs, list) else [outputs], (table, options) if table else ())
    assert f"{name}-{label}" not in CASES
    CASES[f"{name}-{label}"] = Case([Net([op])], micro, litert, optimized)


def data(shape, dtype, reach=4.0, zero=None, **rest):
    """A tensor whose quantised values span about ±reach."""
    if dtype not in ("int8", "uint8", "int16"):
        return Slot(tuple(shape), dtype, **rest)
    scale = reach * rng.uniform(0.8, 1.25) / (32768 if dtype == "int16" else 128)
    if zero is None:
        zero = 0 if dtype == "int16" else int(rng.integers(-40, 40)) + 128 * (dtype == "uint8")
    return Slot(tuple(shape), dtype, scale, zero, **rest)


def like(slot, shape=None):
    return replace(slot, shape=slot.shape if shape is None else tuple(shape), data=None, span=None)


def drawn(slot):
    return replace(slot, data=slot.random(rng))


def weights(shape, kind, axis=None, reach=0.5):
    """`kind` is the activations' type, or "hybrid". With an axis, there is a scale for each channel."""
    if kind == "float32":
        return drawn(Slot(shape, span=(-reach, reach)))
    if kind == "uint8":
        return drawn(data(shape, kind, reach))
    scale = reach / 127 * rng.uniform(0.3, 1, () if axis is None else shape[axis])
    return drawn(Slot(shape, "int8", scale, axis=axis or 0, span=(-127, 127)))


def bias(count, x, w, dtype=None):
    if x.dtype == "float32":
        return drawn(Slot((count,), span=(-1, 1)))
    scale = np.float32(x.scale) * np.float32(w.scale)
    steps = rng.uniform(-1, 1, count) / scale
    return constant(steps, dtype or ("int64" if x.dtype == "int16" else "int32"), scale=scale)


def activations(kind):
    return "float32" if kind == "hybrid" else kind


def extent(size, span, stride, padding):
    return -(-(size - (span - 1) * padding) // stride)


KINDS = ("float32", "int8", "int16", "uint8", "hybrid")
IN_MICRO = KINDS[:3]
