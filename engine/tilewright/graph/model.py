"""The model graph: named values, and nodes that compute them as tensor expressions.

Control flow is flat. A node with a guard runs only when that scalar is true, so a branch is its nodes under a guard,
and a bounded loop is its body repeated under one guard an iteration.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from tilewright.tensor import Array, Dag, DType, Shape


@dataclass(frozen=True)
class Quantization:
    """`real = scale * (stored - zero_point)`, as a model's inputs and outputs report it."""

    scale: float
    zero_point: int


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: Shape
    dtype: DType
    data: Array | None = None
    """The contents of a constant."""
    quantization: Quantization | None = None
    usual: float | None = None
    """What made-up data should hold in an input that picks a branch, where other values make the call fail."""
    digest: str | None = None
    """In an outline, this stands for the data."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True, eq=False)
class Node:
    """`inputs` and `outputs` name the values that stand for the DAG's, in order."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dag: Dag
    guard: str | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)
    """For display only."""
    origin: int | None = None
    """The number of the file's own node that this was made from, as the file's description counts them."""


@dataclass(frozen=True, eq=False)
class StateVariable:
    """Data that lives between calls: nodes read `current`, and `updated` replaces it when a call ends."""

    current: str
    updated: str
    initial: Array


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes come in an order in which they can run. An output may be an input, a constant or another output."""

    name: str
    values: Mapping[str, Value]
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    states: tuple[StateVariable, ...] = ()
