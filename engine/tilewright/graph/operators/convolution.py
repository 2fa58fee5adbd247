"""Convolutions in any number of dimensions. Each is the bare sum: bias and scaling belong to a following stage.

Floats of 16 bits are summed in float32, and integers of 8 and 16 bits in int32.
"""

from collections.abc import Callable, Sequence
from math import prod

from tilewright.errors import UserError
from tilewright.graph.operators.elementwise import widened
from tilewright.graph.operators.indexing import affine, flatten, shifted, unflatten
from tilewright.graph.operators.windows import Sliding, Window
from tilewright.tensor import te
from tilewright.tensor.expr import Expr, Operand, Reduce, Tensor

Weight = Callable[[Expr, Operand, Sequence[Operand]], Expr]
"""The weight for an output channel, an input channel within its group, and a tap."""


def convolve(x: Tensor, weight: Weight, channels: int, sliding: Sliding, groups: int = 1, fill: Operand = 0) -> Tensor:
    inputs, outputs = _per_group(sliding.split(x.shape)[1], channels, groups)
    padded = sliding.padded(x, fill)

    def value(*i: Expr) -> Reduce:
        n, k, positions = sliding.split(i)
        taps = [te.axis(window.size, f"r{d}") for d, window in enumerate(sliding.windows)]
        group = 0 if groups == 1 else k if outputs == 1 else k // outputs
        own = [] if inputs == 1 and groups > 1 else [te.axis(inputs, "c")]
        c: Operand = own[0] if own else 0
        data = padded[sliding.join(n, affine([(group, inputs), (c, 1)]), sliding.at(positions, taps))]
        return te.sum(widened(data) * widened(weight(k, c, taps)), [*own, *taps])

    return te.compute(sliding.output_shape(x.shape, channels), value, "conv")


def convolve_transposed(
    x: Tensor, weight: Weight, channels: int, sliding: Sliding, extents: Sequence[int], groups: int = 1
) -> Tensor:
    """The transposed convolution with the given output extents, which start `before` into the full result.

    Outputs that lie a stride apart see the same taps, so each such phase is a plain convolution of the input, and
    none multiplies the zeros that spreading the input would insert.
    """
    windows, strides = sliding.windows, [window.stride for window in sliding.windows]
    _, input_channels, sizes = sliding.split(x.shape)
    inputs, outputs = _per_group(input_channels, channels, groups)
    inner = Sliding(tuple(map(_phase_window, windows, sizes, extents)), sliding.channels_last)
    packing = (groups, *strides, outputs)

    def phase_weight(k: Expr, c: Expr, *taps: Expr) -> Expr:
        group, *phases, own = unflatten(k, packing)
        places = [
            affine([(phase, 1), (tap, -w.stride * v.dilation)], (v.size - 1) * w.stride * v.dilation)
            for w, v, phase, tap in zip(windows, inner.windows, phases, taps, strict=True)
        ]
        exists = [p < w.span for p, w in zip(places, windows, strict=True) if w.span % w.stride]
        exists += [(p % w.dilation).equal(0) for p, w in zip(places, windows, strict=True) if w.dilation > 1]
        real = [p // w.dilation if w.dilation > 1 else p for p, w in zip(places, windows, strict=True)]
        return te.select(te.all_of(exists), weight(affine([(group, outputs), (own, 1)]), c, real), 0)

    phased = te.compute((prod(packing), inputs, *(window.size for window in inner.windows)), phase_weight, "phases")
    sums = convolve(x, lambda k, c, taps: phased[k, c, *taps], prod(packing), inner, groups)

    def value(*i: Expr) -> Expr:
        n, k, positions = sliding.split(i)
        group, own = unflatten(k, (groups, outputs))
        places = [shifted(p, w.before % w.stride) for p, w in zip(positions, windows, strict=True)]
        phases = [p % s if s > 1 else 0 for p, s in zip(places, strides, strict=True)]
        steps = [p // s if s > 1 else p for p, s in zip(places, strides, strict=True)]
        return sums[sliding.join(n, flatten([group, *phases, own], packing), steps)]

    return te.compute(sliding.join(x.shape[0], channels, extents), value, "interleave")


def _phase_window(window: Window, size: int, extent: int) -> Window:
    taps, dilation = (window.size, window.dilation) if window.stride == 1 else (-(-window.span // window.stride), 1)
    first, last = window.before // window.stride, (window.before + extent - 1) // window.stride
    return Window(taps, 1, dilation, (taps - 1) * dilation - first, last + 1 - size)


def _per_group(inputs: int, outputs: int, groups: int) -> tuple[int, int]:
    if groups < 1 or inputs % groups or outputs % groups:
        raise UserError(f"{groups} groups do not divide {inputs} input and {outputs} output channels")
    return inputs // groups, outputs // groups
