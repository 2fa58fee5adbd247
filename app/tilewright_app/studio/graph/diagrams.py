"""A model as a diagram: of its nodes, of the kernels that they fused into, or of its file."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.api.sizes import brief_shape
from tilewright.graph.kernels import KernelGraph
from tilewright.graph.model import Graph
from tilewright.importers.description import Description
from tilewright_app.facts import Facts
from tilewright_app.studio.graph.cards import Card, Chip, Diagram
from tilewright_app.studio.graph.repeats import find_repeats
from tilewright_app.studio.names import brief_name, place_name
from tilewright_app.units import counted

Step = tuple[Card, Sequence[Hashable], Sequence[Hashable]]
"""A card, the values that it reads, and those that it writes."""


def node_diagram(graph: Graph) -> Diagram:
    steps: list[Step] = []
    for node in graph.nodes:
        chips, shapes = (Chip(node.op_type, node.name),), _shapes(graph, node.outputs)
        work = node.op_type, shapes, _shapes(graph, node.inputs)
        card = Card("box", node.name, place_name(node.name), shapes, chips, work=work)
        steps.append((card, (*node.inputs, node.guard or ""), node.outputs))
    return _connected(graph, steps, {})


def kernel_diagram(kernels: KernelGraph, graph: Graph) -> Diagram:
    """`graph` is the model as it was read, whose nodes the kernels name."""
    op_types = {node.name: node.op_type for node in graph.nodes}
    steps: list[Step] = []
    for kernel in kernels.kernels:
        chips = tuple(Chip(op_types[name], name) for name in kernel.nodes if name in op_types) or (
            Chip("Layout change"),
        )
        shapes = _shapes(kernels.graph, kernel.outputs)
        card = Card("box", kernel.name, place_name(kernel.name), shapes, chips, work=kernel.workload.hash)
        # Nearly every kernel reads the sizes, and those edges would hide the model's own.
        data = [name for name, x in zip(kernel.inputs, kernel.workload.dag.inputs, strict=True) if not x.symbol]
        steps.append((card, (*data, kernel.guard or ""), kernel.outputs))
    return _connected(kernels.graph, steps, kernels.views)


def file_diagram(facts: Facts) -> Diagram:
    """The main graph as the file has it, but for nodes that only hold a constant. A card's key is its node's number."""
    description = facts.description

    def port(tensor: int) -> Card:
        name = description.tensors[tensor].name
        return Card("port", name, brief_name(name), facts.type_of(tensor), is_refused=name in facts.causes)

    def card(number: int) -> Card:
        node, causes = description.nodes[number], facts.causes_in(number)
        types = ", ".join(filter(None, map(facts.type_of, node.writes)))
        work = None if causes else (node.op_type, types, len(node.inputs))
        chips, caption = (Chip(node.op_type, str(number)),), causes[0] if causes else types
        return Card("box", str(number), place_name(node.name), caption, chips, work=work, is_refused=bool(causes))

    held = {number for number, tensor in enumerate(description.tensors) if tensor.storage}
    drawn = [n for n in description.main if not (writes := description.nodes[n].writes) or not held.issuperset(writes)]
    steps: list[Step] = [(port(tensor), (), (tensor,)) for tensor in description.inputs]
    steps += [(card(n), description.sources(n), description.nodes[n].writes) for n in _in_order(description, drawn)]
    return _joined([*steps, *((port(tensor), (tensor,), ()) for tensor in description.outputs)], {})


def _in_order(description: Description, nodes: Sequence[int]) -> list[int]:
    """The file's order, with each node after those that it reads. A cycle is broken where it is found."""
    order: dict[int, None] = {}
    waiting, pending = set(nodes), list(reversed(nodes))
    while pending:
        waiting.discard(number := pending[-1])
        makers = (description.producers.get(tensor, -1) for tensor in description.sources(number))
        if (maker := next((n for n in makers if n in waiting), None)) is None:
            order[pending.pop()] = None
        else:
            pending.append(maker)
    return list(order)


def folded(diagram: Diagram, opened: Collection[str]) -> Diagram:
    """Each run of equal blocks as its first block and one stack, but for the stacks named in `opened`."""
    signatures = [card.work or number for number, card in enumerate(diagram.cards)]
    cards, leaders = list(diagram.cards), list(range(len(diagram.cards)))
    for repeat in find_repeats(signatures):
        members = tuple(diagram.cards[number] for number in repeat.copies)
        if members[0].key not in opened:
            above = "the one above" if repeat.period == 1 else f"the {repeat.period} above"
            chips = (Chip(counted(repeat.count - 1, "more time")),)
            cards[repeat.copies.start] = Card("stack", members[0].key, f"Repeats {above}", "Unfold…", chips, members)
            leaders[repeat.copies.start : repeat.copies.stop] = [repeat.copies.start] * len(members)
    kept = {leader: number for number, leader in enumerate(dict.fromkeys(leaders))}
    edges = {(kept[leaders[a]], kept[leaders[b]]) for a, b in diagram.edges if leaders[a] != leaders[b]}
    return Diagram([cards[leader] for leader in kept], sorted(edges))


def _shapes(graph: Graph, values: Sequence[str]) -> str:
    """A card has little room, so sizes that vary go by short names."""
    return ", ".join(brief_shape(graph, graph.values[name].shape) for name in values)


def _connected(graph: Graph, steps: Iterable[Step], views: Mapping[str, str]) -> Diagram:
    def port(name: str) -> Card:
        return Card("port", name, brief_name(name), f"{graph.values[name].dtype} {_shapes(graph, [name])}")

    sources = (*graph.inputs, *(state.current for state in graph.states))
    sinks = (*graph.outputs, *(state.updated for state in graph.states))
    everything: list[Step] = [(port(name), (), (name,)) for name in sources]
    everything += [*steps, *((port(name), (name,), ()) for name in sinks)]
    return _joined(everything, views)


def _joined(steps: Sequence[Step], views: Mapping[Any, str]) -> Diagram:
    writers: dict[Hashable, int] = {}
    edges = set()
    for number, (_, reads, writes) in enumerate(steps):
        for name in reads:
            while name in views:
                name = views[name]
            if name in writers:
                edges.add((writers[name], number))
        writers.update(dict.fromkeys(writes, number))
    return Diagram([card for card, _, _ in steps], sorted(edges))
