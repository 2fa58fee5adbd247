"""Linear algebra: convolutions, matrix products, Einsum and determinants.

Where both operands of a convolution or a matrix product were dequantised from 8 bits, it runs on the integers.
So it does with data of 16 bits, if its weights cannot take a sum out of int32.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from tilewright.errors import UserError
from tilewright.graph.operators import (
    Sliding,
    agreeing,
    broadcast_load,
    broadcast_shape,
    convolve,
    extreme,
    matmul,
    put,
    reshape,
    tile,
    transpose,
)
from tilewright.graph.operators.elementwise import cast, elementwise, widened
from tilewright.graph.operators.packed import packed_product
from tilewright.graph.operators.quantized import (
    MAX_DEPTH,
    Quantized,
    holds_wide_sums,
    integer_convolution,
    integer_matmul,
)
from tilewright.graph.operators.transposed import convolve_transposed
from tilewright.importers.onnx.blocked import dequantized_weights
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.importers.onnx.operators.windows import auto_pad, sliding, stated_windows
from tilewright.tensor import (
    Axis,
    DType,
    Expr,
    Operand,
    Reduce,
    Tensor,
    greatest_of,
    require_equal,
    require_same,
    room_for,
    te,
)


def convolution_windows(call: Call, x: Tensor, weights: Tensor) -> Sliding:
    if weights.rank != x.rank or not require_equal(x.shape[1], weights.shape[1] * call.integer("group", 1)):
        raise UserError(f"weights of shape {list(weights.shape)} do not fit an input of shape {list(x.shape)}")
    return sliding(call, x.shape, weights.shape[2:])


def per_channel(vector: Tensor, rank: int) -> Tensor:
    """A tensor with one element, or one for each channel, shaped to broadcast over (batch, channel, ...)."""
    return reshape(vector, (-1, *[1] * (rank - 2)) if vector.size > 1 else ())


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is None:
        return sums if sums.dtype is dtype else elementwise(lambda x: x, sums, dtype=dtype, name="narrow")
    if not require_same(bias.shape, sums.shape[1:2]):
        raise UserError(f"a bias of shape {list(bias.shape)} does not fit {sums.shape[1]} channels")
    return te.compute(sums.shape, lambda *i: (sums[i] + bias[i[1]]).astype(dtype), "bias")


def rescaled(sums: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    scale = elementwise(lambda a, b: a * b, a_scale, b_scale, name="scale")
    return elementwise(lambda total, factor: total.astype(factor.dtype) * factor, sums, scale, name="rescale")


def _operands(call: Call, depth: int, summed: Sequence[int] = ()) -> tuple[Quantized, Quantized] | None:
    """If int32 holds their sums. Data may have 16 bits if `summed` gives the weights' dimensions to sum over."""
    a, b = call.quantized(0), call.quantized(1)
    if not (a and b and b.stored.dtype.bytes == 1):
        return None
    if a.stored.dtype.bytes == 1:
        return (a, b) if room_for(depth) <= MAX_DEPTH else None
    weights = call.builder.data(b.stored)
    is_possible = summed and a.stored.dtype.bytes == 2 and b.zero is None
    return (a.as_int16(), b) if is_possible and weights is not None and holds_wide_sums(weights, summed) else None


@operator("Conv")
def _conv(call: Call) -> Tensor:
    x, weights, groups = call[0], call[1], call.integer("group", 1)
    windows = convolution_windows(call, x, weights)
    match _operands(call, prod(weights.shape[1:]), range(1, weights.rank)):
        case (a, b) if a.varies_only_along() and b.varies_only_along(-weights.rank):
            sums = integer_convolution(a.stored, a.zero, b.stored, b.zero, windows, groups)
            sums = rescaled(sums, reshape(a.scale, ()), per_channel(b.scale, x.rank))
        case _:
            x = agreeing(x, put(x.shape, 1, weights.shape[1] * groups)) or x
            sums = convolve(x, lambda k, c, taps: weights[k, c, *taps], weights.shape[0], windows, groups)
    return with_bias(sums, call.optional(2), x.dtype)


def _transposed_windows(call: Call) -> tuple[Sliding, list[int]]:
    """The windows, whose `before` is how much of the full result is cut off, and the output's extents."""
    sizes, windows, mode = call[0].shape[2:], stated_windows(call, call[1].shape[2:]), auto_pad(call)
    extra = call.integers("output_padding", ()) or [0] * len(windows)
    full = [(n - 1) * w.stride + w.span + more for n, w, more in zip(sizes, windows, extra, strict=True)]
    extents = call.integers("output_shape", ())[-len(windows) :]
    if not extents and mode.startswith("SAME"):
        extents = [n * w.stride for n, w in zip(sizes, windows, strict=True)]
    if not extents:
        return Sliding(tuple(windows)), [whole - w.before - w.after for whole, w in zip(full, windows, strict=True)]
    cuts = [
        greatest_of(whole - wanted, 0) + (mode != "SAME_UPPER") for whole, wanted in zip(full, extents, strict=True)
    ]
    return Sliding(tuple(replace(w, before=cut // 2) for w, cut in zip(windows, cuts, strict=True))), extents


@operator("ConvTranspose")
def _conv_transpose(call: Call) -> Tensor:
    x, weights, groups = call[0], call[1], call.integer("group")
    if weights.rank != x.rank or not require_equal(weights.shape[0], x.shape[1]):
        raise UserError(f"weights of shape {list(weights.shape)} do not fit an input of shape {list(x.shape)}")
    inputs, outputs = weights.shape[0] // groups, weights.shape[1]

    def convolved(data: Tensor, filters: Tensor) -> Tensor:
        def weight(k: Expr, c: Operand, taps: Sequence[Operand]) -> Expr:
            return filters[k // outputs * inputs + c, k % outputs, *taps] if groups > 1 else filters[c, k, *taps]

        data = agreeing(data, put(data.shape, 1, weights.shape[0])) or data
        return convolve_transposed(data, weight, outputs * groups, *_transposed_windows(call), groups)

    match _operands(call, inputs * prod(weights.shape[2:])):
        case (a, b) if a.varies_only_along() and b.varies_only_along(1 - x.rank):
            scales = per_channel(tile(reshape(b.scale, [-1]), [groups if b.scale.size > 1 else 1]), x.rank)
            sums = rescaled(convolved(a.centred(), b.centred()), reshape(a.scale, ()), scales)
        case _:
            sums = convolved(x, weights)
    return with_bias(sums, call.optional(2), x.dtype)


def quantized_product(a: Quantized, b: Quantized, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The real product of matrices whose scales and zero points do not vary along the sum."""

    def turned(parameter: Tensor, swap: bool) -> Tensor:
        if not swap or parameter.size == 1:
            return parameter
        rank = max(parameter.rank, 2)
        return transpose(reshape(parameter, (1, *parameter.shape)[-rank:]), [*range(rank - 2), -1, -2])

    a_zero, b_zero = a.zero and turned(a.zero, transpose_a), b.zero and turned(b.zero, transpose_b)
    sums = integer_matmul(a.stored, a_zero, b.stored, b_zero, transpose_a=transpose_a, transpose_b=transpose_b)
    return rescaled(sums, turned(a.scale, transpose_a), turned(b.scale, transpose_b))


def _product(call: Call, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The product of the first two inputs, in at least 32 bits."""
    rows, columns = -1 if transpose_a else -2, -2 if transpose_b else -1
    if min(call[0].rank, call[1].rank) >= 2:
        match _operands(call, call[0].shape[-2 if transpose_a else -1], [-1 if transpose_b else -2]):
            case (a, b) if a.varies_only_along(rows) and b.varies_only_along(columns):
                return quantized_product(a, b, transpose_a, transpose_b)
    sums = matmul(call[0], call[1], transpose_a=transpose_a, transpose_b=transpose_b)
    if not transpose_a and call.constant(0) is None and (weights := dequantized_weights(call, 1, int(transpose_b))):
        return packed_product(call[0], weights)
    return sums


@operator("Gemm")
def _gemm(call: Call) -> Tensor:
    sums, dtype = _product(call, call.flag("transA"), call.flag("transB")), call[0].dtype
    alpha, beta = call.real("alpha", 1), call.real("beta", 1)
    terms = [sums, *([call[2]] if call.optional(2) and beta != 0 else [])]
    if not require_same(broadcast_shape(*(term.shape for term in terms)), sums.shape):
        raise UserError(f"a bias of shape {list(call[2].shape)} does not fit a result of shape {list(sums.shape)}")
    whole = dtype.is_float or (alpha.is_integer() and beta.is_integer() and min(alpha, beta) >= 0)

    def times(x: Expr, factor: float) -> Expr:
        x = x if whole else x.astype(DType.FLOAT64)
        return x if factor == 1 else x * factor

    def value(total: Expr, *bias: Expr) -> Expr:
        return times(total, alpha) + times(bias[0], beta) if bias else times(total, alpha)

    return elementwise(value, *terms, dtype=dtype, name="bias")


Labels = Sequence[str]
Term = tuple[Tensor, Labels]


def _labels(term: str, hidden: int) -> list[str]:
    """A term's letters, with its ellipsis as dimensions numbered from the right."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(f".{k}" for k in range(hidden, 0, -1) if ellipsis), *after]


@operator("Einsum")
def _einsum(call: Call) -> Tensor:
    """A chain of two-operand products."""
    equation = call.text("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    written = list(zip(call.tensors, left.split(","), strict=True))
    terms: list[Term] = [(x, _labels(term, x.rank - len(term) + 3)) for x, term in written]
    extents: dict[str, int] = {}
    for x, labels in terms:
        if len(labels) != x.rank:
            raise UserError(f"'{equation}' does not fit an operand of shape {list(x.shape)}")
        for label, extent in zip(labels, x.shape, strict=True):
            (extents[label],) = broadcast_shape([extents.get(label, 1)], [extent])
    once = sorted(letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())
    output = _labels(right if arrow else "..." + "".join(once), sum(label[0] == "." for label in extents))
    if len(set(output)) < len(output) or not set(output) <= set(extents):
        raise UserError(f"'{equation}' is not a valid equation")
    while len(terms) > 2:
        later = {*output, *(label for _, labels in terms[2:] for label in labels)}
        kept = [label for label in dict.fromkeys([*terms[0][1], *terms[1][1]]) if label in later]
        terms[:2] = [(_contract(terms[:2], kept, extents), kept)]
    return cast(_contract(terms, output, extents), call[0].dtype)


def _contract(terms: Sequence[Term], output: Labels, extents: Mapping[str, int]) -> Tensor:
    summed = {label: te.axis(extents[label], label) for _, labels in terms for label in labels if label not in output}

    def value(*i: Expr) -> Expr | Reduce:
        index = {**summed, **dict(zip(output, i, strict=True))}
        first, *second = (
            widened(broadcast_load(x, [index[label] for label in labels], [extents[label] for label in labels]))
            for x, labels in terms
        )
        product = first * second[0] if second else first
        return te.sum(product, list(summed.values())) if summed else product

    return te.compute([extents[label] for label in output], value, "einsum")


@operator("Det")
def _determinant(call: Call) -> Tensor:
    """Gaussian elimination with row pivoting. Each exchange negates a row, so the diagonal's product is the answer."""
    x, size = call[0], call[0].shape[-1]
    if not require_equal(x.shape[-2], size):
        raise UserError(f"matrices of shape {list(x.shape[-2:])} are not square")

    def eliminate(step: Axis, states: Sequence[Tensor]) -> list[Tensor]:
        a, r = states[0], te.axis(size)
        best = te.compute(
            x.shape[:-2], lambda *b: extreme(te.select(r < step, -1, abs(a[*b, r, step])), r, [r]), "pivot"
        )

        def exchanged(*i: Expr) -> Expr:
            *b, row, column = i
            pivot = te.checked(best.load(b, 1), size)
            other = te.select(row.equal(pivot), -a[*b, step, column], a[i])
            return te.select(row.equal(step), a[*b, pivot, column], other)

        m = te.compute(x.shape, exchanged, "exchange")

        def reduced(*i: Expr) -> Expr:
            *b, row, column = i
            pivot = m[*b, step, step]
            eliminated = m[i] - m[*b, row, step] / pivot * m[*b, step, column]
            return te.select((row > step) & pivot.not_equal(0), eliminated, m[i])

        return [te.compute(x.shape, reduced, "eliminate")]

    rows, d = te.scan(size, [te.compute(x.shape, lambda *i: widened(x[i]), "start")], eliminate), te.axis(size)
    return cast(te.compute(x.shape[:-2], lambda *b: te.prod(rows[size - 1, *b, d, d], d), "determinant"), x.dtype)


define(MatMul=lambda call: with_bias(_product(call), None, call[0].dtype))
