"""Half-width operands as float32 copies, for products that read each so often that converting costs more than reading.

A host library still stores half-width weights, and widens them at its first call.
"""

from collections.abc import Callable, Mapping
from functools import partial

from tilewright.targets import Target
from tilewright.tensor import Dag, DType, Expr, Load, Tensor, is_constant, points, rewrite
from tilewright.tensor.contraction import Contraction, products, with_products_rewritten
from tilewright.variants.dots.retyping import mapped

_FEWEST_READS = 16


def widened_rewrites(dag: Dag, target: Target | None) -> Mapping[str, Callable[[], Dag]]:
    """Of all such operands, or of those alone that arrive at run time."""
    halves = [(product, load) for product in products(dag) for load in _halves(product)]
    if target is not None:
        often = [(product, x) for product, x in halves if points(product.stage) >= _FEWEST_READS * x.tensor.size]
        halves = often if target.backend.wide_vectors else []
    constant = {is_constant(load.tensor) for _, load in halves}
    names = {True: "widened", False: "widened data"}
    return {names[x]: partial(with_products_rewritten, dag, partial(_widened, weights=x)) for x in sorted(constant)}


def _halves(product: Contraction) -> list[Load]:
    """A decoder has one row in most calls, whatever is typical."""
    if product.stage.dtype is not DType.FLOAT32 or any(symbol.is_often_least for symbol in product.stage.symbols):
        return []
    return [load for load in (product.data, product.weights) if load.dtype.is_half]


def _widened(product: Contraction, *, weights: bool) -> Tensor | None:
    wide: dict[tuple[Expr, ...], Expr] = {
        (load,): mapped(load, DType.FLOAT32) for load in _halves(product) if weights or not is_constant(load.tensor)
    }
    values = rewrite(product.stage.expressions(), lambda cast: wide.get(cast.children(), cast))
    return product.stage.with_expressions(values) if wide else None
