"""A model as its file has it, whether or not it compiles: plain values, with no weights in them.

Nodes and tensors refer to each other by number, since names may repeat from one subgraph to the next.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from tilewright.tensor import Array

MOST_SCALES = 1 << 16
"""A description holds so many of a tensor's scales. Where there are more, it names the tensor that has them."""

Chunks = Callable[[], Iterator[Array]]
"""A stored tensor's elements in row-major order, a piece at a time."""
CHUNK = 1 << 20


@dataclass(frozen=True, eq=False)
class Scaling:
    """`real = scale * (stored - zero_point)`: with one scale, or one for each index or block along `axis`."""

    scales: Array | None
    """None if the model computes them, or if they are too many."""
    zero_points: Array | None
    axis: int | None = None
    block_size: int = 0
    scale_tensor: int | None = None
    zero_point_tensor: int | None = None


@dataclass(frozen=True, eq=False)
class DescribedTensor:
    name: str
    dtype: str | None = None
    shape: tuple[int | str, ...] | None = None
    """A dynamic dimension is its name. None if not even the rank is known."""
    storage: str | None = None
    """Where and how a constant's data is kept. None for any other tensor."""
    is_variable: bool = False
    scaling: Scaling | None = None

    @property
    def size(self) -> int:
        """A constant's elements."""
        return prod(n for n in self.shape or () if isinstance(n, int))


class Port(NamedTuple):
    role: str
    """What the operator's specification calls it."""
    tensor: int | None
    """None for an optional one that is left out."""


@dataclass(frozen=True, eq=False)
class DescribedNode:
    name: str
    op_type: str
    domain: str
    attributes: Mapping[str, Any]
    """Numbers, text, and lists of them."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    bodies: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The nodes of each of its subgraphs."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Its documentation and metadata."""

    @property
    def reads(self) -> list[int]:
        return [port.tensor for port in self.inputs if port.tensor is not None]

    @property
    def writes(self) -> list[int]:
        return [port.tensor for port in self.outputs if port.tensor is not None]


@dataclass(frozen=True, eq=False)
class Description:
    format: str
    properties: Mapping[str, str]
    """What the format itself records, such as the producer."""
    opsets: Mapping[str, int]
    """The version of each ONNX domain, or of each TFLite operator."""
    metadata: Mapping[str, str]
    nodes: Sequence[DescribedNode]
    """Those of subgraphs too."""
    tensors: Sequence[DescribedTensor]
    main: tuple[int, ...]
    """The nodes of the main graph."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @cached_property
    def producers(self) -> Mapping[int, int]:
        return {tensor: number for number, node in enumerate(self.nodes) for tensor in node.writes}

    @cached_property
    def consumers(self) -> Mapping[int, Sequence[int]]:
        found = defaultdict(list)
        for number, node in enumerate(self.nodes):
            for tensor in dict.fromkeys(node.reads):
                found[tensor].append(number)
        return dict(found)

    @cached_property
    def callers(self) -> Mapping[int, int]:
        """For each node of a subgraph, the node that runs that subgraph."""
        found: dict[int, int] = {}
        reached = list(self.main)
        known = set(reached)
        for number in reached:
            for inner in (n for body in self.nodes[number].bodies.values() for n in body if n not in known):
                found[inner] = number
                known.add(inner)
                reached.append(inner)
        return found

    @cached_property
    def named(self) -> Mapping[str, int]:
        """The main graph's tensors, by name."""
        ports = (tensor for n in self.main for tensor in (*self.nodes[n].reads, *self.nodes[n].writes))
        return {self.tensors[tensor].name: tensor for tensor in (*ports, *self.inputs, *self.outputs)}

    def outermost(self, node: int) -> int:
        while node in self.callers:
            node = self.callers[node]
        return node

    def within(self, node: int) -> list[int]:
        """The node, and those of its subgraphs at any depth."""
        found, known = [node], {node}
        for number in found:
            inner = [n for body in self.nodes[number].bodies.values() for n in body if n not in known]
            found += dict.fromkeys(inner)
            known.update(inner)
        return found

    def sources(self, node: int) -> list[int]:
        """The tensors that it reads, those that its subgraphs read included."""
        if not self.nodes[node].bodies:
            return self.nodes[node].reads
        return [tensor for number in self.within(node) for tensor in self.nodes[number].reads]


def in_chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + CHUNK] for start in range(0, flat.size, CHUNK))
