"""Reading a model again once it is known which of its sizes must agree, so that each such size has one form.

x[a, b] + mask[c, d], then a product that needs max(b, d) == b    ->    the sum has b columns
Concat(x[a, 3], y[c, 4])                                          ->    Concat(x[a, 3], y[a, 4])
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from tilewright.graph import Graph, SizeWishes
from tilewright.tensor import Size, symbols_in
from tilewright.tensor.conditions import forces_zero

_MOST_READINGS = 4


def read_in_agreement(read: Callable[[SizeWishes], Graph], wishes: SizeWishes) -> Graph:
    graph = read(wishes)
    for _ in range(_MOST_READINGS - 1):
        if joined := _joined(graph):
            wishes = replace(wishes, joined={**wishes.joined, **joined}, zeros=frozenset())
        elif zeros := _zeros(graph) - wishes.zeros:
            wishes = replace(wishes, zeros=wishes.zeros | zeros)
        else:
            break
        graph = read(wishes)
    return graph


def _zeros(graph: Graph) -> set[int]:
    rivals = {size for condition in graph.conditions for size in condition.rivals}
    return {size for size in rivals if forces_zero(graph.conditions, size)}


def _joined(graph: Graph) -> dict[tuple[str, int], str]:
    """The dimensions whose sizes must be equal take the first one's name."""
    groups = {symbol: {symbol} for symbol in graph.given}
    for a, b in {pair for x in graph.conditions for pair in itertools.combinations(symbols_in([x.margin]), 2)}:
        if forces_zero(graph.conditions, Size.of(a) - Size.of(b)):
            groups |= dict.fromkeys(both := groups[a] | groups[b], both)
    joined = {}
    for name in graph.inputs:
        for k, extent in enumerate(graph.values[name].shape):
            if isinstance(extent, Size) and len(group := groups[extent.symbols[0]]) > 1:
                joined[name, k] = min(group, key=graph.given.index).name
    return joined
