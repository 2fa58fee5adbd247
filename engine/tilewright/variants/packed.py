"""Products with packed weights, which a CPU unpacks as it runs. They are the only variants that it is offered.

`packed` multiplies floats. Where the rows are rounded to int8, the others sum each block exactly, and then scale it:

    dots[m, n, g] += steps[m, g, s, r] * code[n, g, s, r]
    out[m, n] += (dots[m, n, g] - zero[n, g] * sums[m, g]) * (scale[m, g] * scale[n, g])

Step `s` takes a word of weights, shifted and masked so that each of its bytes or halves holds one code. The rows' steps
are stored in the order in which that meets them.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import gcd

from tilewright.graph.operators.packed import PANEL, WORD_BITS, PackedWeights, RoundedRows, weights_of
from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.intrinsics.x86_halves import both_halves, sum_in_halves
from tilewright.targets import Target, rounded_up
from tilewright.tensor import Axis, Contraction, Dag, DType, Expr, Reduce, Tensor, depth_of, substitute, te
from tilewright.tensor.contraction import products, with_products_rewritten

PACKED = "packed"

_BITS_IN_HALVES, _RUN_IN_HALVES = 4, 32
"""Each half then sums 16 products, and 16 * 15 * 128 < 2**15."""


@dataclass(frozen=True)
class _Form:
    """The types in which codes and steps are multiplied."""

    code: DType
    step: DType
    in_halves: bool = False
    """Whether a word holds two sums of 16 bits, which only small codes allow."""

    @property
    def group(self) -> int:
        """The products of one word."""
        return WORD_BITS // self.code.bits

    def dot(self, word: Expr, step: Callable[[int], Expr], s: Axis) -> Reduce:
        """The products of each part of the word with the step of that number, summed over the parts and over `s`."""
        bits, r = self.code.bits, te.axis(1 if self.in_halves else self.group)
        unsigned = (step(n).bitcast(DType(f"uint{bits}")).astype(DType.INT32) for n in range(self.group))
        steps = reduce(operator.or_, (part << n * bits for n, part in enumerate(unsigned)))  # one load, as a word
        if self.in_halves:
            return sum_in_halves(word, steps, [s, r])
        code, own = (word >> r * bits).astype(self.code), (steps >> r * bits).astype(self.step)
        return te.sum(code.astype(DType.INT32) * own.astype(DType.INT32), [s, r])

    def is_computed_by(self, intrinsic: Intrinsic) -> bool:
        word, steps = te.placeholder([], DType.INT32), te.placeholder([self.group], self.step)
        dot = te.compute((), lambda: self.dot(word[()], steps.__getitem__, te.axis(1)))
        return intrinsic.pattern.rank == 1 and intrinsic.depth == depth_of(dot) and intrinsic.matches(dot)


_FORMS = {
    f"{PACKED} s8": _Form(DType.INT8, DType.INT8),
    f"{PACKED} u8s8": _Form(DType.UINT8, DType.INT8),
    f"{PACKED} u4s8": _Form(DType.UINT8, DType.INT8, in_halves=True),
    f"{PACKED} s16": _Form(DType.INT16, DType.INT16),
}
"""The fastest first."""


def packed_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    found = [(weights, RoundedRows.of(x.data.tensor)) for x in products(dag) if (weights := weights_of(x))]
    if not found or (target is not None and not target.backend.wide_vectors):
        return {}
    rounded = [weights for weights, rows in found if rows and _blocks_agree(weights, rows)]
    forms = {
        name: partial(with_products_rewritten, dag, partial(_by_blocks, form))
        for name, form in _FORMS.items()
        if rounded and not (form.in_halves and any(weights.bits > _BITS_IN_HALVES for weights in rounded))
        if any(map(form.is_computed_by, intrinsics_of(target)))
    }
    in_floats = {PACKED: partial(replace, dag)}
    return in_floats | forms if target is None else dict([*forms.items()][:1]) or in_floats


def rounds_rows(target: Target) -> bool:
    """Whether it has integer dot products for rounded rows."""
    forms = (form.is_computed_by(x) for form in _FORMS.values() for x in intrinsics_of(target))
    return target.backend.wide_vectors and any(forms)


def _blocks_agree(weights: PackedWeights, rows: RoundedRows) -> bool:
    return weights.block % rows.block == 0 and rows.block % weights.per_word == 0


def _by_blocks(form: _Form, product: Contraction) -> Tensor | None:
    weights, rows = weights_of(product), RoundedRows.of(product.data.tensor)
    if weights is None or rows is None or not _blocks_agree(weights, rows):
        return None
    run = gcd(rows.block, _RUN_IN_HALVES) if form.in_halves else rows.block  # what is summed as integers
    shifts, in_rows, in_weights = weights.per_word // form.group, rows.block // run, weights.block // run
    shape = (*rows.scales.shape[:-1], rows.scales.shape[-1] * in_rows)
    flip = 0x80 if form.code is DType.INT8 and weights.bits == 8 else 0

    def in_order(*i: Expr) -> Expr:
        *row, g, place = i
        s, r = place // form.group, place % form.group
        place = g % in_rows * run + s // shifts * weights.per_word + r * shifts + s % shifts
        index = dict(zip(rows.steps.axes, (*row, g // in_rows, place), strict=True))
        return substitute(rows.steps.expressions(), index)[0].astype(form.step)

    def dot(*i: Expr) -> Reduce:
        (*row, n, g), s = i, te.axis(run // form.group)
        word = weights.word(g // in_weights, g % in_weights * (run // weights.per_word) + s // shifts, n)
        if shifts > 1:
            word = (word >> s % shifts * weights.bits) & _in_each_part(2**weights.bits - 1, form.code)
        word = word ^ _in_each_part(flip, form.code) if flip else word
        return form.dot(word, lambda r: steps[*row, g, s * form.group + r], s)

    steps, k = te.compute((*shape, run), in_order, "steps"), te.axis(run)
    sums = te.compute(shape, lambda *i: te.sum(steps[*i, k].astype(DType.INT32), k), "sums")
    dots = te.compute((*shape[:-1], rounded_up(weights.columns, PANEL), shape[-1]), dot, "dots")
    (*row, n), g = product.stage.axes, te.axis(shape[-1])
    total = both_halves(dots[*row, n, g]) if form.in_halves else dots[*row, n, g]
    if isinstance(weights.zeros, Tensor) or weights.zeros not in range(2**weights.bits):
        zero, real = weights.zero(g // in_weights, n), te.compute(shape, lambda *i: sums[i].astype(DType.FLOAT32))
        total = total.astype(DType.FLOAT32) - (zero - flip if flip else zero) * real[*row, g]
    elif whole := int(weights.zeros) - flip:
        total -= te.compute(shape, lambda *i: sums[i] * whole, "offsets")[*row, g]
    scale = rows.scales[*row, g // in_rows] * weights.scale(g // in_weights, n)
    return replace(product.stage, body=te.sum(total.astype(DType.FLOAT32) * scale, g))


def _in_each_part(value: int, part: DType) -> int:
    """The word whose every part of this type has the value."""
    return int.from_bytes(value.to_bytes(part.bytes, "little") * (4 // part.bytes), "little", signed=True)
