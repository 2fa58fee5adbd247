"""The symbols of a graph that is being built, the conditions on them, and the nodes that test both at run time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.graph.model import FOUND_SIZES, GIVEN_SIZES, Graph, Node, Value, holder_of
from tilewright.graph.symbolic import size_tensor
from tilewright.tensor import INDEX, Dag, Expr, Shape, Size, Symbol, as_expr, symbols_in, te
from tilewright.tensor.conditions import Condition

_FEW = 32
"""A size that stays below this is likely a batch."""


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


NO_WISHES = SizeWishes()


class SizeLedger:
    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        """In the order in which they become known."""
        self.stated: list[Condition] = []
        """By the operator that is being added."""
        self._certain: dict[Condition, Condition] = {}

    def add(self, name: str, least: int, most: int, typical: int | None) -> Symbol:
        while any(symbol.name == name for symbol in self.symbols):
            name += "'"
        self.symbols.append(Symbol(name, least, most, usual_size(least, most) if typical is None else typical))
        return self.symbols[-1]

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
        given = tuple(x for x in self.symbols if nodes[holder_of(x)].inputs == (GIVEN_SIZES,))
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
        return replace(graph, values=values, nodes=(*nodes.values(),), given=given, found=found, conditions=conditions)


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
