"""Fourier transforms, as products with their basis, and the mel filter bank."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.builder import check_shape
from tilewright.graph.operators.elementwise import arithmetic_type, cast, widened
from tilewright.graph.operators.indexing import dimension, put
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.tensor import te
from tilewright.tensor.dtype import INDEX, DType
from tilewright.tensor.expr import Expr, Reduce, Tensor

_MAX_STORED_BASIS = 1 << 22
"""Past this many pairs of sample and frequency, the basis is looked up in one period instead."""


def _transform(call: Call, x: Tensor, axis: int, length: int, *, inverse: bool, onesided: bool) -> Tensor:
    """Along an axis of a tensor whose last dimension holds a real part, and perhaps an imaginary one."""
    if x.shape[-1] not in (1, 2) or axis == x.rank - 1 or length < 1:
        raise UserError(f"cannot transform axis {axis} of {list(x.shape)} with length {length}")
    check_shape(f"the transform of node '{call.name}'", (length, 2, 2))
    half = length // 2 + 1
    used, count = (half, length) if onesided and inverse else (length, half if onesided else length)
    used, parts = min(used, x.shape[axis]), 1 if onesided and inverse else 2
    turns = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length) / (length if inverse else 1)
    matrices = np.array([[turns.real, turns.imag], [-turns.imag, turns.real]]).transpose(2, 0, 1)
    period = call.table(np.where(np.abs(matrices) < 1e-15 / length, 0, matrices).astype(arithmetic_type(x.dtype).numpy))

    def looked_up(n: Expr, source: Expr, k: Expr, part: Expr) -> Expr:
        wide = DType.INT64 if length**2 > INDEX.highest else INDEX
        entry = period[n.astype(wide) * k.astype(wide) % length, source, part]
        # A one-sided spectrum stands for its mirror image too, except at the two frequencies that are their own.
        return te.select((n > 0) & (2 * n < length), 2 * entry, entry) if parts == 1 else entry

    basis: Callable[..., Expr] = looked_up
    if used * count <= _MAX_STORED_BASIS:
        stored = call.emit("basis", te.compute((used, x.shape[-1], count, parts), looked_up))
        basis = lambda *i: stored[i]  # noqa: E731

    def value(*i: Expr) -> Reduce:
        n, source = te.axis(used, "n"), te.axis(x.shape[-1], "part")
        return te.sum(widened(x[*put(i[:-1], axis, n), source]) * basis(n, source, i[axis], i[-1]), [n, source])

    return te.compute((*put(x.shape[:-1], axis, count), parts), value, "dft")


def _number(call: Call, position: int, default: int) -> int:
    return int(call.known(position).item()) if call.optional(position) else default


@operator("DFT")
def _dft(call: Call) -> Tensor:
    x, inverse, onesided = call[0], call.flag("inverse"), call.flag("onesided")
    axis = dimension(_number(call, 2, call.integer("axis", -2)), x.rank)
    length = _number(call, 1, 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    return cast(_transform(call, x, axis, length, inverse=inverse, onesided=onesided), x.dtype)


@operator("STFT")
def _stft(call: Call) -> Tensor:
    signal, step, window = call[0], _number(call, 1, 1), call.optional(2)
    batch, samples, *parts = signal.shape
    length = _number(call, 3, window.size if window else samples)
    if step < 1 or length > samples or (window and window.shape != (length,)):
        raise UserError(f"its window and step do not fit frames of {length} in a signal of {samples}")

    def frame(n: Expr, t: Expr, j: Expr, part: Expr) -> Expr:
        sample = widened(signal[(n, t * step + j, part)[: signal.rank]])
        return sample * window[j] if window else sample

    frames = te.compute((batch, (samples - length) // step + 1, length, *(parts or [1])), frame, "frames")
    return cast(_transform(call, frames, 2, length, inverse=False, onesided=call.flag("onesided")), signal.dtype)


@operator("MelWeightMatrix")
def _mel_weight_matrix(call: Call) -> Tensor:
    bands, length = _number(call, 0, 0), _number(call, 1, 0)
    rate, lower, upper = (call.scalar(k).astype(DType.FLOAT64) for k in (2, 3, 4))
    low, high = te.log(1 + lower / 700), te.log(1 + upper / 700)

    def edge(band: Expr) -> Expr:
        hertz = 700 * (te.exp(low + band.astype(DType.FLOAT64) * (high - low) / (bands + 2)) - 1)
        return te.floor((length + 1) * hertz / rate)

    edges = te.compute([bands + 2], edge, "edges")

    def weight(frequency: Expr, band: Expr) -> Expr:
        j, corners = frequency.astype(DType.FLOAT64), [edges[band + k] for k in range(3)]
        return _triangle(j, corners).astype(dtype_of(call.integer("output_datatype")))

    return te.compute((length // 2 + 1, bands), weight, "mel")


def _triangle(x: Expr, corners: Sequence[Expr]) -> Expr:
    left, centre, right = corners
    side = te.select(x < centre, (x - left) / (centre - left), (right - x) / (right - centre))
    return te.select(x.equal(centre), 1, te.select((x > left) & (x < right), side, 0))
