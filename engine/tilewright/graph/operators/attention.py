"""Attention as one computation, so that a schedule can take a block of queries from scores to sums at a time."""

from collections.abc import Callable

from tilewright.graph.operators.elementwise import widened
from tilewright.graph.operators.reduction import reduce, total
from tilewright.tensor import Expr, Reduce, Tensor, te

Scoring = Callable[[Expr, Expr, Expr, Expr, Expr], Expr]
"""What enters the softmax, from a product and its batch, token, head and key."""


def grouped_attention(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, sinks: Tensor | None) -> Tensor:
    """Queries are (batch, group, token, head in the group, feature), and the result has its tokens before its groups.

    The others are (batch, group, key, feature). `sinks` has one more score for each head, whose share goes to no value.
    """
    (batch, groups, tokens, each, depth), length = queries.shape, values.shape[2]
    shape = (batch, groups, tokens, each, length)

    def product(b: Expr, g: Expr, t: Expr, h: Expr, key: Expr) -> Reduce:
        d = te.axis(depth)
        return te.sum(widened(queries[b, g, t, h, d]) * widened(keys[b, g, key, d]), d)

    products = te.compute(shape, product, "products")
    scores = te.compute(shape, lambda b, g, t, h, k: scoring(products[b, g, t, h, k], b, t, g * each + h, k), "scores")
    largest = reduce(scores, [4], te.max, keep=False, name="max")

    def top(b: Expr, g: Expr, t: Expr, h: Expr) -> Expr:
        return te.maximum(largest[b, g, t, h], widened(sinks[g * each + h])) if sinks else largest[b, g, t, h]

    powers = te.compute(shape, lambda *i: te.exp(scores[i] - top(*i[:4])), "exp")
    totals = total(powers, [4], keep=False)

    def inverse(b: Expr, g: Expr, t: Expr, h: Expr) -> Expr:
        own = totals[b, g, t, h]
        return 1 / (own + te.exp(widened(sinks[g * each + h]) - top(b, g, t, h)) if sinks else own)

    def weighted(b: Expr, t: Expr, g: Expr, h: Expr, d: Expr) -> Reduce:
        key = te.axis(length)
        return te.sum(powers[b, g, t, h, key] * widened(values[b, g, key, d]), key)

    inverses = te.compute(shape[:4], inverse, "inverse")
    sums = te.compute((batch, tokens, groups, each, values.shape[3]), weighted, "sums")
    return te.compute(
        sums.shape, lambda b, t, g, h, d: (sums[b, t, g, h, d] * inverses[b, g, t, h]).astype(values.dtype), "attention"
    )
