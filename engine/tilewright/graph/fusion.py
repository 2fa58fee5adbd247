"""Grouping nodes into kernels, by how their expressions read memory and never by their operators' names.

Element-wise work joins the reduction that feeds it, and copies join whatever reads them. Then neighbouring groups
that do little work for each byte passed between them are chained, so that a schedule can keep those bytes in cache.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from tilewright.graph.joins import is_shift
from tilewright.graph.model import Graph, Node
from tilewright.graph.operators.packed import has_packed_product
from tilewright.tensor import Dag, Expr, Load, Op, Opcode, Reduce, Tensor, is_heavy, operations, tap_along, walk
from tilewright.tensor.dag import windows_overlap

_MOST_NODES = 40
_MOST_HEAVY = 3
_SLIDING_BYTES, _MOST_SLIDING = 512 << 10, 4
"""Windows that slide through so large a tensor repeat no rows, so their chain may be longer."""
_CHAIN_BYTES, _CHAIN_FLOPS_PER_BYTE = 32 << 10, 20
"""A smaller tensor stays in cache between two kernels anyway."""
_FAR_BYTES, _FAR_FLOPS_PER_BYTE = 2 << 20, 64
"""A tensor that no core's own caches hold is worth keeping near even between kernels that do more work."""


class _Kind(Enum):
    COPY = auto()  # moves elements, and no more
    MAP = auto()
    LIGHT = auto()  # a reduction that reads each element once
    HEAVY = auto()  # a sum of products, or a sliding window
    OPAQUE = auto()  # a scan, a scatter, several outputs, or a whole attention


@dataclass(eq=False)
class _Group:
    nodes: list[Node] = field(default_factory=list)
    """The last to run comes first."""
    heavy: list[Node] = field(default_factory=list)
    sealed: bool = False


def fuse(graph: Graph, *, chains: bool) -> list[list[Node]]:
    """Groups in an order in which they can run. Only a group's last node is read from outside it.

    With `chains`, products that pass much data share a group. That pays only where there is a cache to keep it in.
    """
    readers: dict[str, list[Node]] = {}
    for node in graph.nodes:
        for name in node.inputs:
            readers.setdefault(name, []).append(node)
    kept, caches = _kept(graph), {state.updated for state in graph.caches}
    kinds = {node: _kind(node, caches) for node in graph.nodes}
    makers = {name: node for node in graph.nodes for name in node.outputs}
    groups: dict[Node, _Group] = {}
    before_heavy: set[Node] = set()
    in_step: set[Node] = set()  # nodes whose elements reach their group's result one for one

    def only_group(node: Node) -> _Group | None:
        """The one group that reads the node, if the node may join it."""
        found = {groups[reader] for name in node.outputs for reader in readers.get(name, ())}
        if len(found) != 1 or kinds[node] is _Kind.OPAQUE or not kept.isdisjoint(node.outputs):
            return None
        group = found.pop()
        return None if group.sealed or group.nodes[0].guard != node.guard or len(group.nodes) >= _MOST_NODES else group

    def awaits_heavy(node: Node) -> bool:
        """Whether it alone reads a product's floats, which would be stored if another product took their place."""
        sources = (makers[name] for name in node.inputs if name in makers and readers[name] == [node])
        return node in in_step and not _narrows(node) and any(kinds[x] is _Kind.HEAVY for x in sources)

    def is_taken(group: _Group, node: Node) -> bool:
        return bool(group.heavy) or (node.dag.outputs[0].dtype.is_integer and any(map(awaits_heavy, group.nodes)))

    for node in reversed(graph.nodes):
        group, kind = only_group(node), kinds[node]
        own = readers.get(node.outputs[0], [])
        feeds_heavy = any(kinds[reader] is _Kind.HEAVY or reader in before_heavy for reader in own)
        stepped = any(r in in_step and (kinds[r] is _Kind.LIGHT or _reads_once(r, node.outputs[0])) for r in own)
        if group is None:
            joins = False
        elif feeds_heavy:
            joins = kind is _Kind.COPY and len(node.inputs) == 1
        elif kind is _Kind.HEAVY:
            joins = stepped and not group.heavy
        elif _narrows(node) and kinds[makers.get(node.inputs[0], node)] is _Kind.HEAVY and is_taken(group, node):
            joins = False  # a group has room for one product, and the other should store the smaller tensor
        else:
            joins = stepped or kind is _Kind.COPY or all(kinds[r] in (_Kind.MAP, _Kind.LIGHT) for r in own)
        group = groups[node] = group if group is not None and joins else _Group(sealed=kind is _Kind.OPAQUE)
        group.nodes.append(node)
        if kind is _Kind.HEAVY:
            group.heavy.append(node)
        if joins and feeds_heavy:
            before_heavy.add(node)
        if stepped or not joins:
            in_step.add(node)

    ends = [node for node in graph.nodes if chains and groups[node].nodes[0] is node and groups[node].heavy]

    def urgency(node: Node) -> tuple[int, bool]:
        """Of large tensors of one size, one that overlapping windows read gains least, since its blocks overlap too."""
        size = node.dag.outputs[0].usual_bytes
        return -size, size >= _FAR_BYTES and any(_overlaps(x.dag) for x in readers.get(node.outputs[0], ()))

    for node in sorted(ends, key=urgency):
        producer, consumer = groups[node], only_group(node)
        if consumer is not None and (
            _worth_chaining(producer, consumer, node.dag.outputs[0]) or _attends(producer, consumer, caches)
        ):
            consumer.nodes += producer.nodes
            consumer.heavy += producer.heavy
            groups.update(dict.fromkeys(producer.nodes, consumer))
    members: dict[_Group, list[Node]] = {groups[n]: [] for n in graph.nodes if groups[n].nodes[0] is n}
    for node in graph.nodes:
        members[groups[node]].append(node)
    return list(members.values())


def passing_copies(graph: Graph, groups: Sequence[Sequence[Node]]) -> set[Node]:
    """The last nodes of those groups of copies that each of their readers could take in, and so save a pass.

    Such a group is a slice, or else its readers only slice it, and read no element twice.
    """
    kept, caches = _kept(graph), {state.updated for state in graph.caches}
    readers: dict[str, list[tuple[Node, Sequence[Node]]]] = {}
    for group in groups:
        for node in group:
            for name in node.inputs:
                readers.setdefault(name, []).append((node, group))

    def kinds(group: Sequence[Node]) -> set[_Kind]:
        return {_kind(node, caches) for node in group}

    def is_slice(node: Node) -> bool:
        return len(node.inputs) == 1 and node.inputs[0] not in caches and all(map(is_shift, node.dag.stages))

    def passes(group: Sequence[Node], name: str) -> bool:
        own = readers.get(name, [])
        if name in kept or not own or not all(_is_copy(stage) for node in group for stage in node.dag.stages):
            return False
        if any(group[-1].guard not in (None, reader.guard) for reader, _ in own):
            return False
        around = {kind for nodes in (group, *(theirs for _, theirs in own)) for kind in kinds(nodes)}
        is_shared_out = sum(x.dag.outputs[0].size for x, _ in own) <= graph.values[name].size
        is_shared_out = is_shared_out and all(is_slice(x) for x, _ in own) and _Kind.HEAVY not in around
        return _Kind.OPAQUE not in around and (is_shared_out or all(map(is_slice, group)))

    return {group[-1] for group in groups if passes(group, group[-1].outputs[0])}


def _kept(graph: Graph) -> set[str]:
    """The values that must be stored."""
    return {*graph.results, *(state.updated for state in graph.states), *(x for n in graph.nodes for x in n.controls)}


def _attends(producer: _Group, consumer: _Group, caches: Set[str]) -> bool:
    """Whether both are products with a cache, between which pass scores: one for each token and each position."""
    return all(len(x.heavy) == 1 and not caches.isdisjoint(x.heavy[0].inputs) for x in (producer, consumer))


def _worth_chaining(producer: _Group, consumer: _Group, passed: Tensor) -> bool:
    heavy = [node.dag for node in (*producer.heavy, *consumer.heavy)]
    is_long = passed.bytes >= _SLIDING_BYTES and not passed.varies and any(map(_overlaps, heavy))
    if not consumer.heavy or len(heavy) > (_MOST_SLIDING if is_long else _MOST_HEAVY) or not passed.dtype.is_float:
        return False
    if any(map(has_packed_product, heavy)):
        return False  # Threads share its columns, so it runs whole.
    reader = consumer.heavy[-1].dag
    # The blocks of a sliding window overlap, so their producer redoes work.
    slides = any(tap_along(stage, axis) is not None for stage in reader.stages for axis in stage.axes)
    if passed.usual_bytes < _CHAIN_BYTES or (slides and reader.flops > _FAR_FLOPS_PER_BYTE * passed.usual_bytes):
        return False
    # Products of values alone, as attention's are, have no weights that each block would fetch again.
    weightless = not any(x.constant for node in (*producer.heavy, *consumer.heavy) for x in node.dag.inputs)
    is_cheap = weightless or passed.usual_bytes >= _FAR_BYTES
    most = _FAR_FLOPS_PER_BYTE if is_cheap and not slides else _CHAIN_FLOPS_PER_BYTE
    return min(producer.heavy[0].dag.flops, reader.flops) <= most * passed.usual_bytes


def _overlaps(dag: Dag) -> bool:
    return any(map(windows_overlap, dag.stages))


def _kind(node: Node, caches: Set[str]) -> _Kind:
    stages = node.dag.stages
    if (
        len(node.outputs) > 1
        or sum(name in caches for name in node.inputs) > 1
        or node.failure != "index"
        or not all(isinstance(stage.body, Expr | Reduce) for stage in stages)
    ):
        return _Kind.OPAQUE
    if any(map(is_heavy, stages)):
        return _Kind.HEAVY
    if any(isinstance(stage.body, Reduce) for stage in stages):
        return _Kind.LIGHT
    return _Kind.COPY if all(_is_copy(stage) for stage in stages) else _Kind.MAP


def _narrows(node: Node) -> bool:
    """Whether the node gives an element of fewer bytes for each of its first input's, as quantising does."""
    result = node.dag.outputs[0]
    return any(source.size == result.size and source.bytes > result.bytes for source in node.dag.inputs[:1])


def _is_copy(stage: Tensor) -> bool:
    plain = all(not isinstance(x, Op) or x.code not in (Opcode.CHECKED, Opcode.CAST) for x in walk(stage.expressions()))
    return plain and operations(stage) == 0


def _reads_once(node: Node, value: str) -> bool:
    """Whether the node's elements and the value's correspond one to one."""
    source = node.dag.inputs[node.inputs.index(value)]
    indices = [i for stage in node.dag.stages for load in stage.loads() if load.tensor is source for i in load.indices]
    return source.size == node.dag.outputs[0].size and not any(isinstance(x, Load) for x in walk(indices))
