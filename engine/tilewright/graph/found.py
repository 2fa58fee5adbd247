"""Sizes that depend on data: a node counts, a symbol holds the count, and the nodes after it run to that size.

Each needs a bound, for which memory is planned. It is the tightest of what the operator knows, what the span of the
count allows, and what the user has said. Without any, sample inputs tell it, or what later nodes ask of the size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.builder import GraphBuilder
from tilewright.graph.limits import BoundTooWide
from tilewright.graph.model import Value
from tilewright.graph.pruning import dag_of
from tilewright.graph.size_ledger import NO_BOUND, SizeWishes, Unbounded, size_name
from tilewright.graph.spans import output_spans
from tilewright.graph.symbolic import Opaque, worked_out
from tilewright.tensor import Array, Expr, Size, Tensor, bounds_of, te, usual, whole

Result = TypeVar("Result")

NEEDS_BOUND = "its size depends on the data, and nothing bounds it; give --max-size N, or --max-size NODE=N"

_MOST_TRACED, _MOST_NODES_BACK = 64, 32


class BoundsImplied(Exception):
    """Later nodes bound a size that had no bound where it was found, so the model must be read again."""

    def __init__(self, bounds: dict[str, int]) -> None:
        super().__init__(bounds)
        self.bounds = bounds


def with_bounds(read: Callable[[SizeWishes], Result], wishes: SizeWishes) -> Result:
    """Reads a model, and again for as long as that tells more about its bounds."""
    while True:
        try:
            return read(wishes)
        except BoundsImplied as implied:
            wishes = replace(wishes, implied={**wishes.implied, **implied.bounds})
        except BoundTooWide:
            if wishes.samples is None or wishes.is_tight:
                raise
            wishes = replace(wishes, is_tight=True)


def unbounded_sizes(builder: GraphBuilder) -> list[Unbounded]:
    """Once the whole model is read: those for which only the user can give a bound."""
    if implied := builder.sizes.implied_bounds():
        raise BoundsImplied(implied)
    return list(builder.sizes.unbounded.values())


def check_bounded_nodes(builder: GraphBuilder) -> None:
    """Refuses a bound for a node that has no size to bound."""
    names = builder.sizes.boundable
    for wanted in filter(None, builder.wishes.most):
        if not any(_is_called(name, wanted) for name in names):
            known = f"those that have are {', '.join(map(repr, list(names)[:8]))}" if names else "none has"
            raise UserError(f"--max-size names '{wanted}', but no such node has a size that depends on data; {known}")


def _is_called(name: str, wanted: str) -> bool:
    """A node in a branch, a loop or a function also goes by its own name, and any by that of its size."""
    return wanted in (name, size_name(name)) or name.endswith(f"/{wanted}")


@dataclass(frozen=True, eq=False)
class NodeWriter:
    """Adds the nodes that one operator of a model is made of."""

    builder: GraphBuilder
    name: str
    op_type: str

    def table(self, data: Array) -> Tensor:
        return self.builder.table(data, f"{self.name}/table")

    def emit(self, tensor: Tensor, label: str = "") -> Tensor:
        """The tensor as a constant if it reads only constants, and otherwise as the result of a node of its own."""
        return self.builder.emit(f"{self.name}/{label or tensor.name}", self.op_type, tensor)

    def inner_size(self, label: str, count: Expr, most: int, typical: int | None = None, least: int = 0) -> int:
        """A size that can never pass `most`, and that is not the user's to bound."""
        name, most = f"{self.name}/{label}" if label else self.name, bounds_of(most)[1]
        return self.builder.size_from_data(name, te.compute((), lambda: count), most, typical, least=least)

    def found_size(self, count: Expr, most: int | None = None, typical: int | None = None, least: int = 0) -> int:
        """The size of the operator's result. It is at most `most`, which may itself vary, in any valid call."""
        builder, tensor = self.builder, te.compute((), lambda: count, "count")
        low, high = self.span(count)
        least = max(least, math.ceil(min(max(low, -NO_BOUND), NO_BOUND)))
        limits = [] if most is None else [bounds_of(most)[1]]
        limits += [math.floor(max(high, -NO_BOUND))] if high < NO_BOUND else []
        # A count among the elements of another found size has that size's bound, in its own units.
        is_nested = most is not None and not builder.is_given(most)
        limits += [] if (wished := self.wished_bound(is_nested=is_nested)) is None else [wished]
        if builder.wishes.samples is not None and (not limits or builder.wishes.is_tight):
            typical = self.sample(count)
            limits.append(min(roomy(typical), max(typical, NO_BOUND - 1)))
        if typical is None and most is not None:
            typical = max(usual(most) // 2, 1)
        bound = min(limits, default=NO_BOUND)
        size = builder.size_from_data(self.name, tensor, bound, typical, least=min(least, bound))
        if not limits and isinstance(size, Size):
            builder.sizes.unbounded[size.symbols[0]] = Unbounded(self.name, self.op_type, builder.origin)
        return size

    def wished_bound(self, *, is_nested: bool = False) -> int | None:
        """What the user has given for this node, or else for all, or else what later nodes imply."""
        wishes = self.builder.wishes
        self.builder.sizes.boundable[self.name] = None
        own = [most for wanted, most in wishes.most.items() if wanted and _is_called(self.name, wanted)]
        general = [wishes.most[""]] if "" in wishes.most and not is_nested else []
        return next(iter(own or general), wishes.implied.get(self.name))

    def span(self, number: Expr) -> tuple[float, float]:
        dag = dag_of([te.compute((), lambda: number)])
        ((low, high),) = output_spans(dag, [self.builder.spans.of(tensor.name) for tensor in dag.inputs])
        return float(low), float(high)

    def sample(self, number: Expr) -> int:
        """What it is for the sample inputs."""
        value = self.builder.source(self.emit(te.compute((), lambda: number, "sample")))
        return int(self.builder.sample(value).item())

    def traced(self, tensor: Tensor) -> list[int | None]:
        """Its elements in order: numbers and sizes, and None for each that only a kernel can tell."""
        elements = _Tracing(self.builder).elements(self._small(tensor))
        return [None if isinstance(x, Opaque) else self._steady(x) for x in elements.flat]

    def element_size(self, tensor: Tensor, place: int, most: int | None = None, least: int = 0) -> int:
        """The element at a row-major place, as a size. The same element of the same data is always the same size."""
        builder, tracing = self.builder, _Tracing(self.builder)
        element = tracing.elements(self._small(tensor)).flat[place]
        if not isinstance(element, Opaque):
            return whole(self._steady(element))
        value, index = tracing.places[element]
        size = self.found_size(builder.read(value)[index], most, least=least)
        builder.sizes.settled[builder.guard, value.name, index] = size
        return size

    def sizes_in(self, tensor: Tensor, most: int | None = None, least: int = 0) -> list[int]:
        """Every element, as a size."""
        if (elements := self.builder.elements(tensor)) is not None:
            return list(map(whole, elements.flat))
        return [self.element_size(tensor, place, most, least) for place in range(tensor.size)]

    def _small(self, tensor: Tensor) -> Value:
        if tensor.varies or tensor.size > _MOST_TRACED:
            raise UnsupportedModel(f"it cannot take its sizes from data of shape {list(tensor.shape)}")
        return self.builder.source(tensor)

    def _steady(self, element: Any) -> Any:
        if isinstance(element, Expr):
            return None if element.dtype.is_float else self.builder.size_from_formula(self.name, element)
        return element.item() if isinstance(element, np.generic) else element


def roomy(size: int) -> int:
    """A bound that serves a call like the one that had this size, though its random numbers differ."""
    return 2 * max(size, 0) + 16


class _Tracing:
    """Shape arithmetic on values of which only some elements are known. `places` says where each other one is made."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._known: dict[Value, Array] = {}
        self.places: dict[Opaque, tuple[Value, tuple[int, ...]]] = {}

    def elements(self, value: Value, depth: int = 0) -> Array:
        builder = self._builder
        if (known := builder.formulas(builder.read(value))) is not None:
            return known
        if value not in self._known:
            self._known[value] = result = self._computed(value, depth)
            for index in np.ndindex(value.shape):
                if isinstance(result[index], Opaque) and result[index] not in self.places:
                    result[index] = self._leaf(value, index)
        return self._known[value]

    def _computed(self, value: Value, depth: int) -> Array:
        builder, node = self._builder, self._builder.makers.get(value.name)
        sources = [builder.values[name] for name in node.inputs] if node else []
        if node and depth < _MOST_NODES_BACK and all(not x.varies and x.size <= _MOST_TRACED for x in sources):
            forms = worked_out(node.dag, [self.elements(x, depth + 1) for x in sources], partly=True)
            if forms is not None:
                return forms[node.outputs.index(value.name)]
        return np.full(value.shape, Opaque(), object)

    def _leaf(self, value: Value, index: tuple[int, ...]) -> int | Opaque:
        builder = self._builder
        for guard in (None, builder.guard):
            if (size := builder.sizes.settled.get((guard, value.name, index))) is not None:
                return size
        leaf = Opaque()
        self.places[leaf] = value, index
        return leaf
