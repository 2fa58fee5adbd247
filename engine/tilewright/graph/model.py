"""The model graph: named values, and nodes that compute them as tensor expressions.

Control flow is flat. A node with a guard runs only when that scalar is true, so a branch is its nodes under a guard,
and a bounded loop is its body repeated under one guard an iteration.

A size that varies is a symbol, and a scalar value holds it. The node that writes that value tests it first, so nothing
runs with a size that is out of range, or with which the model's tensors do not fit together.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Literal

from tilewright.tensor import Array, Dag, DType, Shape, Size, Symbol, Workload, bounds_of, room_for, size_at, symbols_in
from tilewright.tensor.conditions import Condition, nearest_sizes

GIVEN_SIZES, FOUND_SIZES = "sizes:given", "sizes:found"
RANDOM_STATE = "random:state"
"""The state of a model that draws random numbers: a 64-bit seed and a 64-bit count of calls, little-endian."""

CONTEXT_LENGTH = "context:length"
"""The state of a decoder that counts the filled positions of its caches: one int32."""

Failure = Literal["index", "size", "bound", "context"]
"""What is wrong when a node's check fails: an index from data, a size, a result that has outgrown its bound, or
tokens for which the context has no room."""


def free_name(wanted: str, taken: Container[str]) -> str:
    """For a value that a pass adds."""
    while wanted in taken:
        wanted += "'"
    return wanted


def holder_of(symbol: Symbol) -> str:
    """The name of the value that holds it."""
    return f"size:{symbol.name}"


@dataclass(frozen=True)
class Quantization:
    """`real = scale * (stored - zero_point)`, as a model's inputs and outputs report it."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class KeptChannels:
    """Of the `count` that the file has along a dimension, those that are computed. No other can change a result."""

    dimension: int
    indices: tuple[int, ...]
    count: int

    def __str__(self) -> str:
        return f"{len(self.indices):,} of {self.count:,} channels"


@dataclass(frozen=True)
class ChannelQuantization:
    """The same, with a scale and a zero point for each index along an axis."""

    axis: int
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]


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
    channel_quantization: ChannelQuantization | None = None
    kept: tuple[KeptChannels, ...] = ()

    @property
    def file_shape(self) -> Shape:
        """With the channels that were removed."""
        counts = {own.dimension: own.count for own in self.kept}
        return tuple(counts.get(d, extent) for d, extent in enumerate(self.shape))

    def kept_of(self, array: Array) -> Array:
        """What it holds of the file's tensor."""
        for own in self.kept:
            array = array.take(own.indices, own.dimension)
        return array

    @property
    def varies(self) -> bool:
        return any(isinstance(extent, Size) for extent in self.shape)

    @property
    def size(self) -> int:
        """The elements that there is room for."""
        return prod(map(room_for, self.shape))

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @property
    def largest_shape(self) -> Shape:
        return tuple(int(bounds_of(extent)[1]) for extent in self.shape)

    def shape_at(self, sizes: Mapping[Symbol, int]) -> Shape:
        return tuple(size_at(extent, sizes) for extent in self.shape)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How a folded constant follows from smaller ones. A half-width result is the workload's, rounded."""

    result: Value
    workload: Workload
    sources: tuple[Value, ...]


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
    margins: tuple[int, ...] = ()
    """Sizes that its DAG takes never to be negative."""
    failure: Failure = "index"

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys((*self.dag.symbols, *symbols_in(self.margins))))

    @property
    def overwrites(self) -> str | None:
        """The input in whose memory its one output is made."""
        result = self.dag.outputs[0]
        return self.inputs[self.dag.inputs.index(result.loads()[0].tensor)] if result.is_in_place else None

    @property
    def controls(self) -> tuple[str, ...]:
        """The values that it needs beside its inputs: its guard, and those that hold its sizes."""
        return (*filter(None, [self.guard]), *map(holder_of, self.symbols))


@dataclass(frozen=True, eq=False)
class StateVariable:
    """Data that lives between calls: nodes read `current`, and `updated` replaces it when a call ends."""

    current: str
    updated: str
    initial: Array
    axis: int | None = None
    """Of a cache, along which its positions lie. A cache is updated in place, and only what has been stored in it is
    read, so it needs no first contents."""


@dataclass(frozen=True)
class Context:
    """What makes a model a decoder: each call appends tokens to its caches."""

    filled: Symbol
    """The positions that are filled once a call's tokens are in. Its bound is the size of the context."""
    tokens: str
    """The input whose second dimension counts the new tokens."""
    logits: str | None
    """The output that is given for the last position only."""
    caches: tuple[str, ...]
    """The states that grow by a position with each token. Any other cache is filled by the first call."""
    rewinds: bool = True
    """Whether it keeps nothing else of its tokens, so that it can forget the last of them."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes come in an order in which they can run. An output may be an input, a constant or another output."""

    name: str
    values: Mapping[str, Value]
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    states: tuple[StateVariable, ...] = ()
    given: tuple[Symbol, ...] = ()
    """The sizes that the caller gives, in the order in which the value `GIVEN_SIZES` holds them."""
    found: tuple[Symbol, ...] = ()
    """The sizes of outputs that depend on data, in the order in which the value `FOUND_SIZES` holds them."""
    conditions: tuple[Condition, ...] = ()
    """What the given sizes must meet, beyond their ranges."""
    counted: tuple[Symbol, ...] = ()
    """The sizes that its kernels may find. One may be in no shape, as the length of a loop is not."""
    context: Context | None = None
    identity: str = ""
    """What the records know it by, if channels were removed: which are depends on weights, and the records do not."""
    recipes: tuple[Recipe, ...] = ()
    """Each holds for any constant with the bytes of its result, so no pass has to keep them up to date."""

    @property
    def arguments(self) -> tuple[str, ...]:
        """What a call reads from its caller."""
        return (*self.inputs, *[GIVEN_SIZES] * bool(self.given))

    @property
    def results(self) -> tuple[str, ...]:
        """What a call writes for its caller."""
        return (*self.outputs, *[FOUND_SIZES] * bool(self.found))

    @property
    def narrowed(self) -> list[Value]:
        """The results of nodes from which channels were removed."""
        return [self.values[name] for node in self.nodes for name in node.outputs if self.values[name].kept]

    @property
    def caches(self) -> tuple[StateVariable, ...]:
        return tuple(state for state in self.states if state.axis is not None)

    def typical_sizes(self) -> dict[Symbol, int]:
        """Of every symbol, those that depend on data too: the nearest at which all nodes are defined."""
        symbols = dict.fromkeys((*self.given, *(symbol for node in self.nodes for symbol in node.symbols)))
        margins = {margin for node in self.nodes if node.guard is None for margin in node.margins}
        return nearest_sizes({x: x.typical for x in symbols}, margins.union(x.margin for x in self.conditions))

    @property
    def bounded(self) -> tuple[Symbol, ...]:
        """Every size that depends on data, whether or not an output shows it."""
        every = symbols_in(extent for value in self.values.values() for extent in value.shape)
        every += tuple(symbol for symbol in self.counted if holder_of(symbol) in self.values)
        return tuple(symbol for symbol in dict.fromkeys(every) if symbol not in self.given)

    def valid_sizes(self, wanted: Mapping[Symbol, int] | None = None) -> dict[Symbol, int]:
        """The given sizes nearest those wanted, by default the typical ones, at which the model runs."""
        wishes = {symbol: (wanted or {}).get(symbol, symbol.typical) for symbol in self.given}
        return nearest_sizes(wishes, (condition.margin for condition in self.conditions))
