"""The symbols of a graph that is being built, the conditions on them, and the nodes that test both at run time."""

import bisect
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count

from tilewright.graph.model import FOUND_SIZES, GIVEN_SIZES, Graph, Node, Value, holder_of
from tilewright.graph.symbolic import size_tensor
from tilewright.tensor import (
    INDEX,
    Array,
    Dag,
    Expr,
    Shape,
    Size,
    Symbol,
    Tensor,
    as_expr,
    bounds_of,
    size_at,
    symbols_in,
    te,
)
from tilewright.tensor.conditions import Condition

_FEW = 32
"""A size that stays below this is likely a batch."""

NO_BOUND = (1 << 24) - 1
"""It stands in for a bound that is missing, while the rest of the model is read for what it may tell."""


@dataclass(frozen=True)
class SizeWishes:
    """What the user says of sizes that vary, beside the inputs' ranges."""

    typical: Mapping[str, Shape] = field(default_factory=dict)
    """The shapes of inputs to tune for."""
    most: Mapping[str, int] = field(default_factory=dict)
    """The bound of a size that depends on data, by its node's name. The empty name stands for every other."""
    joined: Mapping[tuple[str, int], str] = field(default_factory=dict)
    """From an earlier reading: the name that an input's dimension shares with those that it must equal."""
    zeros: frozenset[int] = frozenset()
    """From an earlier reading: sizes that the model's conditions make zero."""
    samples: Mapping[str, Array] | None = field(default=None, compare=False)
    """All the inputs of one call. A size that depends on data, and has no other bound, gets one that serves it."""
    is_tight: bool = False
    """Whether the samples bound the other such sizes too."""
    implied: Mapping[str, int] = field(default_factory=dict)
    """As `most`, from the conditions that an earlier reading of the model met."""
    context: int | None = None
    """The positions that a decoder's caches have room for."""
    often_least: str = ""
    """The name of a size that is at its least in many calls."""


NO_WISHES = SizeWishes()


@dataclass(frozen=True)
class Unbounded:
    """A node that finds a size for which nothing gives a bound."""

    name: str
    op_type: str
    origin: int | None


class SizeLedger:
    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        """In the order in which they become known."""
        self.stated: list[Condition] = []
        """By the operator that is being added."""
        self._certain: dict[Condition, Condition] = {}
        self.given: list[Symbol] = []
        self.unbounded: dict[Symbol, Unbounded] = {}
        self.boundable: dict[str, None] = {}
        """The nodes whose sizes the user may bound."""
        self.settled: dict[Hashable, int] = {}
        """The sizes that have been found, by the guard under which and the element in which they were."""
        self.places: dict[Hashable, Tensor] = {}
        """Likewise, the places of the true elements of tensors."""

    def add(self, name: str, least: int, most: int, typical: int | None, *, is_often_least: bool = False) -> Symbol:
        taken = {symbol.name for symbol in self.symbols}
        name = next(x for x in chain([name], (f"{name}_{n}" for n in count(2))) if x not in taken)
        typical = usual_size(max(least, min(most, 0)), most) if typical is None else min(max(typical, least), most)
        self.symbols.append(Symbol(name, least, most, typical, is_often_least))
        return self.symbols[-1]

    def implied_bounds(self) -> dict[str, int]:
        """For each node without a bound, the one beyond which some condition would fail in every call."""

        def fails_from(symbol: Symbol, least: int) -> bool:
            beyond = {symbol: Size.of(replace(symbol, least=least))}
            return any(bounds_of(size_at(x.margin, beyond))[1] < 0 for x in self._certain)

        ends: dict[str, int] = {}
        for symbol, node in self.unbounded.items():
            end = bisect.bisect_left(range(NO_BOUND), True, lo=1, key=partial(fails_from, symbol))
            ends[node.name] = max(ends.get(node.name, 0), end)
        return {name: end - 1 for name, end in ends.items() if end < NO_BOUND // 2}

    def newly_stated(self, node: str, *, is_certain: bool) -> list[Condition]:
        """Those that nothing tests yet. One that `is_certain` to be needed is tested when its last symbol is known."""
        new = [x for x in dict.fromkeys(self.stated) if x not in self._certain]
        if is_certain:
            self._certain |= {x: replace(x, text=f"node '{node}' needs {x.text}") for x in new}
        return new

    def completed(self, graph: Graph) -> Graph:
        """With the nodes that write the symbols, and the values through which the caller gives and finds sizes."""
        if not self.symbols:
            return graph
        nodes, values = {node.name: node for node in graph.nodes}, dict(graph.values)
        given = tuple(self.given)
        values[GIVEN_SIZES] = Value(GIVEN_SIZES, (len(given),), INDEX)
        for symbol in self.symbols:
            node = nodes[holder_of(symbol)]
            own = [x for x in self._certain if max(symbols_in([x.margin]), key=self.symbols.index) == symbol]
            place = [given.index(symbol)] if symbol in given else []
            nodes[node.name] = replace(node, dag=_test(symbol, values[node.inputs[0]], place, own), failure="size")
        shown = symbols_in(extent for name in graph.outputs for extent in values[name].shape)
        if found := tuple(x for x in self.symbols if x in shown and x not in given):
            values[FOUND_SIZES] = Value(FOUND_SIZES, (len(found),), INDEX)
            dag = Dag((), (size_tensor([Size.of(x) for x in found], INDEX),))
            nodes[FOUND_SIZES] = Node(FOUND_SIZES, "Size", (), (FOUND_SIZES,), dag)
        conditions = tuple(x for x in self._certain.values() if {*symbols_in([x.margin])} <= {*given})
        graph = replace(graph, values=values, nodes=(*nodes.values(),), conditions=conditions)
        return replace(graph, given=given, found=found, counted=tuple(x for x in self.symbols if x not in given))


def size_name(node: str) -> str:
    """What a size that a node finds is called: one word, which can stand in a formula."""
    word = re.sub(r"\W+", "_", node).strip("_")
    return word if word[:1].isalpha() else f"size_{word}".rstrip("_")


def usual_size(least: int, most: int) -> int:
    """What to tune for, if nobody says: a batch of one, and a quarter of the way up any longer range."""
    return min(max(least, 1), most) if most <= _FEW else least + (most - least) // 4


def met(conditions: Iterable[Condition], values: Mapping[Symbol, Expr] | None = None) -> Expr:
    """With `values` for the symbols that no value holds yet."""

    def value(symbol: Symbol) -> Expr:
        return values[symbol] if values and symbol in values else as_expr(Size.of(symbol))

    return as_expr(te.all_of(te.size_from(x.margin, value) >= 0 for x in conditions))


def passes(test: Expr) -> Expr:
    """True, but the kernel fails unless the test holds."""
    return te.checked(te.select(test, 0, 1), 1).equal(0)


def _test(symbol: Symbol, source: Value, place: list[int], conditions: list[Condition]) -> Dag:
    held = te.placeholder(source.shape, source.dtype, source.name)
    size = te.clip(held[place], symbol.least, symbol.most)
    fits = size.equal(held[place]) & met(conditions, {symbol: size})
    return Dag((held,), (te.compute((), lambda: te.select(passes(fits), size, 0), "size"),))
