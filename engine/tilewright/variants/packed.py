"""Products with packed weights, which a CPU unpacks as it runs. They are the only variants that it is offered.

`packed` multiplies floats. Where the rows are rounded to int8, the others sum each block exactly, and then scale it:

    dots[m, n, g] += steps[m, g, s, r] * code[n, g, s, r]
    out[m, n] += (dots[m, n, g] - zero[n, g] * sums[m, g]) * (scale[m, g] * scale[n, g])

Step `s` takes a word of weights, shifted and masked so that each of its bytes or halves holds one code. The rows' steps
are stored in the order in which that meets them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tilewright.graph.operators.packed import PANEL, WORD_BITS, PackedWeights, RoundedRows, weights_of
from tilewright.intrinsics import Intrinsic, intrinsics_of
from tilewright.intrinsics.x86 import NIBBLE
from tilewright.targets import Target, rounded_up
from tilewright.tensor import Contraction, Dag, DType, Expr, Reduce, Tensor, substitute, te
from tilewright.tensor.contraction import products, with_products_rewritten

PACKED = "packed"


@dataclass(frozen=True)
class _Form:
    """The types in which codes and steps are multiplied."""

    code: DType
    step: DType
    nibbles: bool = False
    """Whether the term shows that a code has four bits, so that 16 bits can hold several sums."""

    @property
    def group(self) -> int:
        """The products of one word."""
        return WORD_BITS // self.code.bits

    def term(self, code: Expr, step: Expr) -> Expr:
        return (code & NIBBLE if self.nibbles else code).astype(DType.INT32) * step.astype(DType.INT32)

    def is_computed_by(self, intrinsic: Intrinsic) -> bool:
        codes, steps, r = te.placeholder([1], self.code), te.placeholder([1], self.step), te.axis(1)
        takes_words = intrinsic.pattern.rank == 1 and intrinsic.axes[-1].extent == self.group
        return takes_words and intrinsic.matches(te.compute((), lambda: te.sum(self.term(codes[r], steps[r]), r)))


_FORMS = {
    f"{PACKED} s8": _Form(DType.INT8, DType.INT8),
    f"{PACKED} u8s8": _Form(DType.UINT8, DType.INT8),
    f"{PACKED} u4s8": _Form(DType.UINT8, DType.INT8, nibbles=True),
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
        if rounded and not (form.nibbles and any(weights.bits > NIBBLE.bit_length() for weights in rounded))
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
    *outer, blocks = rows.scales.shape
    shifts, words = weights.per_word // form.group, rows.block // weights.per_word
    within = weights.block // rows.block
    flip = 0x80 if form.code is DType.INT8 and weights.bits == 8 else 0

    def in_order(*i: Expr) -> Expr:
        s, r = i[-1] // form.group, i[-1] % form.group
        place = (*i[:-1], s // shifts * weights.per_word + r * shifts + s % shifts)
        return substitute(rows.steps.expressions(), dict(zip(rows.steps.axes, place, strict=True)))[0].astype(form.step)

    def block_sum(*i: Expr) -> Reduce:
        return te.sum(steps[*i, (r := te.axis(rows.block))].astype(DType.INT32), r)

    def dot(*i: Expr) -> Reduce:
        (*row, n, g), s, r = i, te.axis(words * shifts), te.axis(form.group)
        word = weights.word(g // within, g % within * words + s // shifts, n) >> s % shifts * weights.bits
        if shifts > 1 and not (form.nibbles and weights.bits == NIBBLE.bit_length()):
            word &= _in_each_part(2**weights.bits - 1, form.code)
        word = word ^ _in_each_part(flip, form.code) if flip else word
        return te.sum(
            form.term((word >> r * form.code.bits).astype(form.code), steps[*row, g, s * form.group + r]), [s, r]
        )

    steps = te.compute(rows.steps.shape, in_order, "steps")
    sums = te.compute(rows.scales.shape, block_sum, "sums")
    dots = te.compute((*outer, rounded_up(weights.columns, PANEL), blocks), dot, "dots")
    zeros = weights.zeros
    whole_zero = int(zeros) - flip if not isinstance(zeros, Tensor) and zeros in range(2**weights.bits) else None
    offsets = te.compute(
        sums.shape, lambda *i: sums[i].astype(DType.FLOAT32) if whole_zero is None else sums[i] * whole_zero, "offsets"
    )
    (*row, n), g = product.stage.axes, te.axis(blocks)
    if whole_zero is None:
        zero = weights.zero(g // within, n)
        centred = dots[*row, n, g].astype(DType.FLOAT32) - (zero - flip if flip else zero) * offsets[*row, g]
    else:
        centred = (dots[*row, n, g] - offsets[*row, g] if whole_zero else dots[*row, n, g]).astype(DType.FLOAT32)
    return replace(product.stage, body=te.sum(centred * (rows.scales[*row, g] * weights.scale(g // within, n)), g))


def _in_each_part(value: int, part: DType) -> int:
    """The word whose every part of this type has the value."""
    return int.from_bytes(value.to_bytes(part.bytes, "little") * (4 // part.bytes), "little", signed=True)
