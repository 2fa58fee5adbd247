"""What a whole graph computes, in plain NumPy: a reference for tests and comparisons, never a way to run a model."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.model import GIVEN_SIZES, Graph, holder_of
from tilewright.tensor import Array, Shape, Size, Symbol, at_sizes, size_at, symbols_in
from tilewright.tensor.evaluate import evaluate


def given_sizes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[Symbol, int]:
    """The sizes with which inputs of these shapes call the model. Refuses those that it cannot take."""
    sizes: dict[Symbol, int] = {}
    for name, shape in shapes.items():
        declared = graph.values[name].shape
        for extent, own in zip(declared, shape, strict=False):
            if isinstance(extent, Size):
                sizes.setdefault(extent.symbols[0], own)
        if tuple(size_at(extent, sizes) for extent in declared) != tuple(shape):
            known = "".join(f", and {x} is {sizes[x]}" for x in symbols_in(declared) if x in sizes)
            raise UserError(f"input '{name}' has shape {list(declared)}{known}, so it cannot be {list(shape)}")
    for symbol, size in sizes.items():
        if not symbol.least <= size <= symbol.most:
            raise UserError(f"{symbol} is {size}, which is outside its range {symbol.least}..{symbol.most}")
    for condition in graph.conditions:
        if size_at(condition.margin, sizes) < 0:
            named = ", ".join(f"{symbol} = {sizes[symbol]}" for symbol in symbols_in([condition.margin]))
            raise UserError(f"the model cannot run with {named}: {condition.text}")
    return sizes


def evaluate_values(graph: Graph, given: Mapping[str, Array], **options: bool) -> dict[str, Array]:
    """Every value, from the inputs and any states. Those of nodes whose guard is false are zeros."""
    arrays = {name: value.data for name, value in graph.values.items() if value.data is not None}
    arrays |= {x.current: np.broadcast_to(x.initial, graph.values[x.current].shape) for x in graph.states}
    arrays |= given
    if graph.given and GIVEN_SIZES not in arrays:
        sizes = given_sizes(graph, {name: np.shape(arrays[name]) for name in graph.inputs})
        arrays[GIVEN_SIZES] = np.array([sizes[symbol] for symbol in graph.given], np.int32)
    for node in graph.nodes:
        dag = at_sizes(node.dag, {symbol: arrays[holder_of(symbol)].item() for symbol in node.dag.symbols})
        if node.guard is None or arrays[node.guard].item():
            results = evaluate(dag, [arrays[name] for name in node.inputs], **options)
        elif node.overwrites:
            results = [arrays[node.overwrites]]
        else:
            results = [np.zeros([max(n, 0) for n in tensor.shape], tensor.dtype.numpy) for tensor in dag.outputs]
        arrays.update(zip(node.outputs, results, strict=True))
    return arrays


def evaluate_graph(graph: Graph, inputs: Sequence[Array], states: dict[str, Array] | None = None) -> list[Array]:
    """The outputs of one call. `states` starts empty, and carries the model's state from call to call."""
    arrays = evaluate_values(graph, {**(states or {}), **dict(zip(graph.inputs, inputs, strict=True))})
    if states is not None:
        states.update({state.current: arrays[state.updated] for state in graph.states})
    return [arrays[name] for name in graph.outputs]
