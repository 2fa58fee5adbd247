"""A DAG whose sizes vary, at one choice of them: an ordinary DAG, which is what it means there."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from tilewright.tensor.conditions import Sizes, nearest_sizes
from tilewright.tensor.dag import Dag
from tilewright.tensor.expr import Axis, Expr, Reduce, Scatter, SizeOf, Tensor, as_expr, rewrite
from tilewright.tensor.sizes import Size, Symbol, bounds_of, size_at


def at_sizes(dag: Dag, values: Sizes) -> Dag:
    """A symbol's value may be another size. Inputs that hold symbols stay inputs, and hold none once it is a number."""
    if not dag.symbols:
        return dag
    axes: dict[Axis, Axis] = {}

    def axis(old: Axis) -> Axis:
        return axes.setdefault(old, Axis.over(old.name, size_at(old.length, values)))

    def rule(node: Expr) -> Expr:
        if isinstance(node, SizeOf):
            return as_expr(size_at(node.size, values), node.dtype)
        return axis(node) if isinstance(node, Axis) else node

    def change(_original: Tensor, tensor: Tensor) -> Tensor:
        tensor = tensor.with_expressions(rewrite(tensor.expressions(), rule))
        if isinstance(body := tensor.body, Reduce | Scatter):
            tensor = replace(tensor, body=replace(body, axes=tuple(map(axis, body.axes))))
        if tensor.symbol and tensor.symbol in values:
            new = size_at(Size.of(tensor.symbol), values)
            margins = (size_at(margin, values) for margin in tensor.margins)
            symbol = new.symbols[0] if isinstance(new, Size) else None
            tensor = replace(tensor, symbol=symbol, margins=tuple(x for x in margins if isinstance(x, Size)))
        shape = tuple(size_at(extent, values) for extent in tensor.shape)
        return replace(tensor, shape=shape, axes=tuple(map(axis, tensor.axes)))

    return dag.rebuilt(change)


@lru_cache(maxsize=256)
def as_usual(dag: Dag) -> Dag:
    """With the typical sizes for bounds, which are what to tile for. The same steps then serve the whole range."""
    narrowed = {x: replace(x, least=0, most=max(x.typical, 1)) for x in dag.symbols}
    return at_sizes(dag, {symbol: Size.of(own) for symbol, own in narrowed.items()})


def valid_sizes(dag: Dag, wanted: Mapping[Symbol, int] | None = None) -> dict[Symbol, int]:
    """The sizes nearest those wanted, by default the typical ones, at which a kernel's DAG is defined."""
    wishes = {symbol: (wanted or {}).get(symbol, symbol.typical) for symbol in dag.symbols}
    return nearest_sizes(wishes, margins_of(dag))


def margins_of(dag: Dag) -> tuple[int, ...]:
    """The sizes that are negative in no call of a kernel, though their ranges would allow it."""
    extents = (extent for tensor in dag.tensors for extent in tensor.lengths if bounds_of(extent)[0] < 0)
    return tuple(dict.fromkeys([*(margin for tensor in dag.inputs for margin in tensor.margins), *extents]))
