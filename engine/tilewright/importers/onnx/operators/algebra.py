"""Einsum, as a chain of two-operand products, and determinants."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tilewright.errors import UserError
from tilewright.graph.operators.elementwise import cast, widened
from tilewright.graph.operators.indexing import broadcast_shape
from tilewright.graph.operators.reduction import extreme
from tilewright.importers.onnx.call import Call, operator
from tilewright.tensor import te
from tilewright.tensor.expr import Axis, Expr, Reduce, Tensor

Labels = Sequence[str]
Term = tuple[Tensor, Labels]


def _labels(term: str, hidden: int) -> list[str]:
    """A term's letters, with its ellipsis as dimensions numbered from the right."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(f".{k}" for k in range(hidden, 0, -1) if ellipsis), *after]


@operator("Einsum")
def _einsum(call: Call) -> Tensor:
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
            widened(x[[index[label] if n == extents[label] else 0 for label, n in zip(labels, x.shape, strict=True)]])
            for x, labels in terms
        )
        product = first * second[0] if second else first
        return te.sum(product, list(summed.values())) if summed else product

    return te.compute([extents[label] for label in output], value, "einsum")


@operator("Det")
def _determinant(call: Call) -> Tensor:
    """Gaussian elimination with row pivoting. Each exchange negates a row, so the diagonal's product is the answer."""
    x, size = call[0], call[0].shape[-1]
    if x.shape[-2] != size:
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
            return te.select(
                (row > step) & pivot.not_equal(0), m[i] - m[*b, row, step] / pivot * m[*b, step, column], m[i]
            )

        return [te.compute(x.shape, reduced, "eliminate")]

    rows, d = te.scan(size, [te.compute(x.shape, lambda *i: widened(x[i]), "start")], eliminate), te.axis(size)
    return cast(te.compute(x.shape[:-2], lambda *b: te.prod(rows[size - 1, *b, d, d], d), "determinant"), x.dtype)
