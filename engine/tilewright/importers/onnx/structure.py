"""The shape of an ONNX graph before any operator is read: what is needed, in which order, and how large it is."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from onnx import FunctionProto, GraphProto, NodeProto

from tilewright.graph import MAX_NESTING, MAX_NODES, LimitExceeded
from tilewright.importers.onnx.file import DamagedModel

FunctionKey = tuple[str, str, str]


def function_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def node_name(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def every_node(graph: GraphProto) -> Iterator[NodeProto]:
    """In the file's order, each before those of its subgraphs. A node's place here is its number."""
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from every_node(inner)


def reads(node: NodeProto) -> Iterator[str]:
    """The names that a node reads, those that its subgraphs take from outside included."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(item.name for item in graph.output)]
        yield from (name for name in used if name not in own)


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
    """The nodes that the outputs need, given some tensors: in the file's order, unless that cannot run."""
    producers = {name: k for k, node in enumerate(nodes) for name in node.output if name and name not in given}
    sources: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (k := pending.pop()) not in sources:
            sources[k] = [producers[name] for name in reads(nodes[k]) if name in producers]
            pending += sources[k]
    order: dict[int, None] = {}
    entered: set[int] = set()
    pending = sorted(sources, reverse=True)
    while pending:
        k = pending[-1]
        waiting = [source for source in sources[k] if source not in order]
        if not waiting:
            order[pending.pop()] = None
        elif k in entered:
            raise DamagedModel(f"the graph has a cycle through node '{node_name(nodes[k])}'; export the model again")
        else:
            entered.add(k)
            pending += waiting
    return [nodes[k] for k in order]


def check_size(nodes: Sequence[NodeProto], functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Refuses nodes that would expand past the limits, without expanding them."""
    sizes: dict[FunctionKey, int] = {}

    def size(body: Sequence[NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise LimitExceeded(f"functions and subgraphs recurse, or nest deeper than the limit of {MAX_NESTING}")
        count = len(body)
        for node in body if count <= MAX_NODES else ():
            if (key := function_key(node)) in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
            count += sizes.get(key, 0) + sum(size(graph.node, depth + 1) for graph in subgraphs(node))
        return count

    if size(nodes, 0) > MAX_NODES:
        raise too_many_nodes()


def too_many_nodes() -> LimitExceeded:
    return LimitExceeded(
        f"with functions expanded and loops unrolled, the model passes the limit of {MAX_NODES:,} nodes"
    )
