"""Keeping only what some results need, of a graph and of tensor expressions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewright.graph.model import Graph, Node, holder_of
from tilewright.tensor import Dag, Tensor, producers


def dag_of(outputs: Sequence[Tensor]) -> Dag:
    """The DAG of some tensors, with the placeholders under them as its inputs."""
    return Dag(tuple(tensor for tensor in tensors_under(outputs) if tensor.body is None), tuple(outputs))


def pruned(graph: Graph) -> Graph:
    """The graph without the nodes, node outputs and constants that nothing needs."""
    needed = {*graph.results, *map(holder_of, graph.given)}
    needed.update(name for state in graph.states for name in (state.current, state.updated))
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        live = {name: tensor for name, tensor in zip(node.outputs, node.dag.outputs, strict=True) if name in needed}
        if not live:
            continue
        if len(live) < len(node.outputs):
            dag, names = dag_of(list(live.values())), dict(zip(node.dag.inputs, node.inputs, strict=True))
            node = replace(node, dag=dag, inputs=tuple(names[t] for t in dag.inputs), outputs=tuple(live))
        needed.update(node.inputs, node.controls)
        kept.append(node)
    needed.update(graph.inputs)
    values = {name: value for name, value in graph.values.items() if name in needed}
    return replace(graph, values=values, nodes=tuple(reversed(kept)))


def tensors_under(outputs: Iterable[Tensor]) -> list[Tensor]:
    seen: dict[Tensor, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen[tensor] = None
            pending.extend(reversed(producers(tensor)))
    return list(seen)
