"""The discrete Fourier transform, as a product with its basis. A long one is two short ones (Cooley and Tukey)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.builder import GraphBuilder
from tilewright.graph.operators import arithmetic_type, pad, put, widened
from tilewright.tensor import INDEX, DType, Expr, Reduce, Shape, Size, Tensor, least_of, require_at_least, room_for, te

_LONG = 512
_LEAST_FACTOR = 4
_MAX_STORED_BASIS = 1 << 24
"""Past this many elements, a basis is looked up in one period instead."""


@dataclass(frozen=True)
class _Basis:
    builder: GraphBuilder
    name: str
    period: Tensor
    """For each power of the root of unity, the 2 by 2 matrix that multiplies a complex number by it."""

    def entry(self, n: Expr, k: Expr, source: Expr, part: Expr) -> Expr:
        length = self.period.shape[0]
        wide = DType.INT64 if 2 * room_for(length) ** 2 > INDEX.highest else INDEX
        return self.period[n.astype(wide) * k.astype(wide) % length, source, part]

    def stored(self, shape: Shape, entry: Callable[..., Expr]) -> Callable[..., Expr]:
        if self.period.varies or math.prod(shape) > _MAX_STORED_BASIS:
            return entry
        tensor = self.builder.emit(f"{self.name}/basis", "DFT", te.compute(shape, entry))
        return lambda *i: tensor[i]


def fourier(
    builder: GraphBuilder, name: str, x: Tensor, axis: int, length: int, *, inverse: bool, onesided: bool
) -> Tensor:
    """Along an axis of a tensor whose last dimension holds a real part, and perhaps an imaginary one."""
    if x.shape[-1] not in (1, 2) or axis == x.rank - 1 or not require_at_least(length, 1):
        raise UserError(f"cannot transform axis {axis} of {list(x.shape)} with length {length}")
    period = _period(builder, f"{name}/period", length, 1 if inverse else -1, arithmetic_type(x.dtype))
    basis, half = _Basis(builder, name, period), length // 2 + 1
    mirrored = onesided and inverse
    used, count = (half, length) if mirrored else (length, half if onesided else length)

    if isinstance(x.shape[axis], Size):  # so that one basis serves every size
        x = pad(x, [0] * x.rank, put([0] * x.rank, axis, used - x.shape[axis]))

    def sample(*i: Expr) -> Expr:
        value = widened(x[i]) / length if inverse else widened(x[i])
        # A one-sided spectrum stands for its mirror image too, except at the two frequencies that are their own.
        return te.select((i[axis] > 0) & (2 * i[axis] < length), 2 * value, value) if mirrored else value

    samples = te.compute(put(x.shape, axis, least_of(used, x.shape[axis])), sample, "samples")
    shape = (*put(x.shape[:-1], axis, count), 1 if mirrored else 2)
    if not isinstance(length, Size) and length >= _LONG:
        factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if factor >= _LEAST_FACTOR:
            return _factored(basis, samples, axis, shape, length // factor, factor)
    return _direct(basis, samples, axis, shape)


def _period(builder: GraphBuilder, name: str, length: int, sign: int, dtype: DType) -> Tensor:
    def entry(n: Expr, source: Expr, part: Expr) -> Expr:
        angle = n.astype(DType.FLOAT64) * (2 * sign * math.pi) / length
        return te.select(source.equal(part), te.cos(angle), te.sin(angle) * (part - source).astype(angle.dtype)).astype(
            dtype
        )

    if isinstance(length, Size):
        return builder.emit(name, "DFT", te.compute((length, 2, 2), entry, "period"))
    builder.folding.check_room(name, 4 * length * DType.FLOAT64.bytes)
    turns = np.exp(2j * sign * np.pi * np.arange(length) / length)
    matrices = np.array([[turns.real, turns.imag], [-turns.imag, turns.real]]).transpose(2, 0, 1)
    return builder.table(np.where(np.abs(matrices) < 1e-15, 0, matrices).astype(dtype.numpy), name)


def _direct(basis: _Basis, x: Tensor, axis: int, shape: Shape) -> Tensor:
    used, sources = x.shape[axis], x.shape[-1]
    entry = basis.stored((used, sources, shape[axis], shape[-1]), lambda n, s, k, part: basis.entry(n, k, s, part))

    def value(*i: Expr) -> Reduce:
        n, s = te.axis(used, "n"), te.axis(sources, "part")
        return te.sum(x[*put(i[:-1], axis, n), s] * entry(n, s, i[axis], i[-1]), [n, s])

    return te.compute(shape, value, "dft")


def _factored(basis: _Basis, x: Tensor, axis: int, shape: Shape, rows: int, columns: int) -> Tensor:
    """Sample `a * columns + b` gives frequency `q * rows + p`: first a sum over a, and then one over b."""
    none, sources, outer = [0] * x.rank, x.shape[-1], put(shape[:-1], axis)
    x, groups = pad(x, none, put(none, axis, rows * columns - x.shape[axis])), -(-shape[axis] // rows)
    first = basis.stored((rows, sources, 2, rows), lambda a, s, part, p: basis.entry(a * columns, p, s, part))
    second = basis.stored(
        (columns, 2, groups, shape[-1], rows), lambda b, s, q, part, p: basis.entry(b, q * rows + p, s, part)
    )

    def down(*i: Expr) -> Reduce:
        (*rest, b, part, p), a, s = i, te.axis(rows, "a"), te.axis(sources, "part")
        return te.sum(x[*rest[:axis], a * columns + b, *rest[axis:], s] * first(a, s, part, p), [a, s])

    halfway = te.compute((*outer, columns, 2, rows), down, "dft")

    def across(*i: Expr) -> Reduce:
        (*rest, q, part, p), b, s = i, te.axis(columns, "b"), te.axis(2, "part")
        return te.sum(halfway[*rest, b, s, p] * second(b, s, q, part, p), [b, s])

    whole = te.compute((*outer, groups, shape[-1], rows), across, "dft")
    return te.compute(shape, lambda *i: whole[*put(i[:-1], axis), i[axis] // rows, i[-1], i[axis] % rows], "spectrum")
