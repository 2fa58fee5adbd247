"""Computing an output for the last token only, from as far back as the nodes treat each token on its own.

Attention, Add, Norm, MatMul: logits[1, n, v]   ->   Attention, last, Add, Norm, MatMul: logits[1, 1, v]
"""

from dataclasses import replace

import numpy as np

from tilewright.graph.model import Graph, Node, Value
from tilewright.graph.operators import put
from tilewright.graph.pruning import dag_of, pruned
from tilewright.tensor import (
    Axis,
    Dag,
    Expr,
    Load,
    Reduce,
    Size,
    SizeOf,
    Symbol,
    Tensor,
    as_expr,
    at_sizes,
    axes_in,
    greatest_of,
    rewrite,
    symbols_in,
    te,
    walk,
)
from tilewright.tensor.evaluate import evaluate

_TRIED = (2, 5)
"""Numbers of tokens at which an index is tried."""


def with_last_position(graph: Graph, output: str, tokens: int) -> Graph:
    """The second dimension of `output` counts the tokens, though its size may have a form that hides this."""
    if (count := graph.values[output].shape[1]) != tokens:
        graph = _sliced_at_the_end(graph, output, count)
        shown = symbols_in(extent for name in graph.outputs for extent in graph.values[name].shape)
        return graph if {*shown} & {*graph.found} else pruned(replace(graph, found=()))
    if not isinstance(tokens, Size):
        return graph if tokens == 1 else _sliced_at_the_end(graph, output, tokens)
    (symbol,) = tokens.symbols
    whole = {*graph.results, *(state.updated for state in graph.states)} - {output}
    narrow: list[Node] = []
    for node in reversed(graph.nodes):
        if whole.isdisjoint(node.outputs) and _is_by_token(node, symbol):
            narrow.append(node)
        else:
            whole.update(node.inputs, node.outputs)
    if output in whole or not any(output in node.outputs for node in narrow):
        return _sliced_at_the_end(graph, output, tokens)
    values, nodes, lasts = dict(graph.values), [], dict[str, str]()
    for node in graph.nodes:
        if node not in narrow:
            nodes.append(node)
            continue
        for name in (x for x in node.inputs if x not in lasts and values[x].varies):
            lasts[name] = f"{name}:last"
            nodes.append(_last(values, name, lasts[name], tokens))
        values |= {name: replace(values[name], shape=values[name].shape_at({symbol: 1})) for name in node.outputs}
        inputs = tuple(lasts.get(name, name) for name in node.inputs)
        nodes.append(replace(node, inputs=inputs, dag=at_sizes(node.dag, {symbol: 1}), margins=()))
    return pruned(replace(graph, values=values, nodes=tuple(nodes)))


def _sliced_at_the_end(graph: Graph, output: str, tokens: int) -> Graph:
    every, values = f"{output}:all", dict(graph.values)
    values[every] = replace(values[output], name=every)

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(every if name == output else name for name in names)

    nodes = [replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs)) for node in graph.nodes]
    return replace(graph, nodes=(*nodes, _last(values, every, output, tokens)), values=values)


def _last(values: dict[str, Value], source: str, name: str, tokens: int) -> Node:
    """Adds the node's value too."""
    x = te.placeholder(values[source].shape, values[source].dtype, source)
    axis = 1 if x.shape[1:2] == (tokens,) else x.shape.index(tokens)
    last = te.compute(put(x.shape, axis, 1), lambda *i: x[put(i, axis, i[axis] + greatest_of(tokens - 1, 0))], "last")
    values[name] = Value(name, last.shape, last.dtype)
    return Node(name, "Slice", (source,), (name,), dag_of([last]))


def _is_by_token(node: Node, symbol: Symbol) -> bool:
    """Whether each token's results follow from that token's inputs alone, whatever its place and their number."""
    dag, tokens = node.dag, Size.of(symbol)
    forms = ([n for n in tensor.lengths if isinstance(n, Size)] for tensor in dag.tensors)
    if node.guard or dag.symbols != (symbol,) or any(form not in ([], [tokens]) for form in forms):
        return False
    return all(tensor.varies for tensor in dag.outputs) and all(_stays_in_row(x, symbol) for x in dag.stages)


def _stays_in_row(stage: Tensor, symbol: Symbol) -> bool:
    if not isinstance(stage.body, Expr | Reduce) or any(axis.size is not None for axis in stage.reduce_axes):
        return False
    row, tokens = next((axis for axis in stage.axes if axis.size is not None), None), Size.of(symbol)
    picks = [x.indices[x.tensor.shape.index(tokens)] for x in stage.loads() if x.tensor.varies]

    def in_first_row(x: Expr) -> Expr:
        if isinstance(x, Load) and x.tensor.varies:
            return x.tensor.load(put(x.indices, x.tensor.shape.index(tokens), as_expr(0)), x.field)
        return x

    if any(x is row or isinstance(x, SizeOf) for x in walk(rewrite(stage.expressions(), in_first_row))):
        return False
    return all(index is row or (row is not None and _equals(index, row, symbol)) for index in picks)


def _equals(index: Expr, row: Axis, symbol: Symbol) -> bool:
    """A reshape writes the row with factors and quotients that do nothing."""
    if any(isinstance(x, Load) for x in walk([index])) or any(x.extent > 1 for x in axes_in(index) - {row}):
        return False
    axes = (row, *(axes_in(index) - {row}))
    dag = Dag((), (Tensor("index", tuple(x.length for x in axes), (index.dtype,), axes, index),))
    return all(np.array_equal(evaluate(at_sizes(dag, {symbol: n}), [])[0].ravel(), range(n)) for n in _TRIED)
