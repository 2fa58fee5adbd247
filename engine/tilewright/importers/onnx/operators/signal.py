"""Fourier transforms, and the mel filter bank."""

from collections.abc import Sequence

from tilewright.errors import UserError
from tilewright.graph.fourier import fourier
from tilewright.graph.operators import cast, dimension, widened
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.file import dtype_of
from tilewright.tensor import DType, Expr, Tensor, require_at_least, require_same, te


def _transform(call: Call, x: Tensor, axis: int, length: int, *, inverse: bool) -> Tensor:
    result = fourier(call.builder, call.name, x, axis, length, inverse=inverse, onesided=call.flag("onesided"))
    return cast(result, call[0].dtype)


@operator("DFT")
def _dft(call: Call) -> Tensor:
    x, inverse, onesided = call[0], call.flag("inverse"), call.flag("onesided")
    axis = dimension(call.number(2, call.integer("axis", -2)), x.rank)
    length = call.number(1, 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    return _transform(call, x, axis, length, inverse=inverse)


@operator("STFT")
def _stft(call: Call) -> Tensor:
    signal, step, window = call[0], call.number(1, 1), call.optional(2)
    batch, samples, *parts = signal.shape
    length = call.number(3, window.count if window else samples)
    fits = require_at_least(step, 1) and require_at_least(samples, length)
    if not fits or (window and not require_same(window.shape, [length])):
        raise UserError(f"its window and step do not fit frames of {length} in a signal of {samples}")

    def frame(n: Expr, t: Expr, j: Expr, part: Expr) -> Expr:
        sample = widened(signal[(n, t * step + j, part)[: signal.rank]])
        return sample * window[j] if window else sample

    frames = te.compute((batch, (samples - length) // step + 1, length, *(parts or [1])), frame, "frames")
    return _transform(call, frames, 2, length, inverse=False)


@operator("MelWeightMatrix")
def _mel_weight_matrix(call: Call) -> Tensor:
    bands, length = call.number(0, 0), call.number(1, 0)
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
