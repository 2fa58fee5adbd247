"""A decoder's caches: states with room for a whole context, to which each call adds its tokens in place.

Concat(past[h, filled - tokens, d], new[h, tokens, d])   ->   cache[h, filled - tokens + t, d] = new[h, t, d]

What was the joined tensor is then the first `filled` positions of the cache.
"""

import math
from dataclasses import replace

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.builder import GraphBuilder
from tilewright.graph.model import CONTEXT_LENGTH, Graph, Node
from tilewright.graph.operators import dimension, put
from tilewright.graph.size_ledger import passes
from tilewright.tensor import (
    INDEX,
    Dag,
    DType,
    Expr,
    Scatter,
    Size,
    Symbol,
    Tensor,
    as_expr,
    axes_in,
    bounds_of,
    is_heavy,
    require_at_least,
    require_equal,
    size_at,
    symbols_in,
    te,
)
from tilewright.tensor.layout import Layout

BLOCK = 16
"""Keys lie in blocks of so many positions, so that one vector holds a feature of several."""
_ZERO = np.zeros((), np.int32)


class Caches:
    """Of a graph that is being built, whose calls each bring `tokens` new positions."""

    def __init__(self, builder: GraphBuilder, tokens: int, positions: int, typical: int) -> None:
        self._builder, self.tokens, self.positions = builder, tokens, positions
        length = builder.state(CONTEXT_LENGTH, _ZERO)
        count = te.compute((), lambda: builder.read(length)[()] + tokens, "count")
        self.filled = builder.size_from_data("context", count, positions, typical, least=1, over="context")
        self.past = self.filled - tokens
        with builder.operator(CONTEXT_LENGTH):
            self.require_order()
            updated = builder.emit(f"{CONTEXT_LENGTH}/next", "Size", te.compute((), lambda: self.filled, "next"))
        builder.update(length, builder.source(updated), _ZERO)
        self.grown: list[str] = []
        self._pasts: dict[str, str] = {}
        """For each value that stands in for a cache's past, the name that the cache is to have."""
        self._first: Tensor | None = None
        self._steady: set[int] = set()

    def require_order(self) -> None:
        """Lets the nodes of the present operator rely on the new tokens being among the filled positions."""
        require_at_least(self.filled, self.tokens)

    def simplified(self, size: int) -> int:
        """Given that order, which no range states: `min(tokens, filled)` is `tokens`."""
        (filled,), past = symbols_in([self.filled]), Symbol("past", 0, self.positions, 0)
        if filled not in symbols_in([size]):
            return size
        known = size_at(size_at(size, {filled: self.tokens + Size.of(past)}), {past: self.past})
        if len(str(known)) >= len(str(size)):
            return size
        self.require_order()
        return known

    def stand_in(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """The past of a cache. Nodes may ask for its shape, convert it, and append to it."""
        past = self._builder.stand_in(f"{name}:past", shape, dtype)
        self._pasts[past.name] = name
        return past

    def name_of(self, tensor: Tensor | None) -> str | None:
        """That of the cache whose past this is, in any type."""
        name = tensor.name if tensor else ""
        while (maker := self._builder.makers.get(name)) and maker.op_type == "Cast":
            name = maker.inputs[0]
        return self._pasts.get(name)

    def appended(self, past: Tensor, new: Tensor, axis: int) -> Tensor:
        """The filled positions of the cache, once the new ones are in."""
        name, axis = self.name_of(past), dimension(axis, new.rank)
        if name is None or name in self.grown or self._builder.guard is not None:
            raise UnsupportedModel("a cache must be appended to once in each call; leave out --context")
        if any(isinstance(n, Size) for n in put(new.shape, axis)) or not require_equal(new.shape[axis], self.tokens):
            raise UserError(f"it adds {list(new.shape)} to '{name}', where only the tokens may vary; fix the others")
        self.require_order()
        self.grown.append(name)
        cache = self._stored(name, new, axis, self.past, self.positions)
        return te.compute(put(new.shape, axis, self.filled), lambda *i: cache[i], "filled")

    @property
    def is_first(self) -> Tensor:
        """Whether the call starts on an empty context."""
        if self._first is None:
            self._first = self._builder.emit("context:first", "Size", te.compute((), lambda: as_expr(self.past) < 1))
        return self._first

    def kept(self, name: str, tensor: Tensor, axis: int) -> Tensor:
        """What the first call has computed under the guard `is_first`, as each call sees it."""
        with self._builder.guarded(self.is_first):
            cache = self._stored(name, tensor, axis, 0, bounds_of(tensor.shape[axis])[1])
        for size in (n for n in tensor.shape if isinstance(n, Size) and n not in self._steady):
            self._hold_steady(size)
        return self._builder.emit(f"{name}:kept", "Identity", te.compute(tensor.shape, lambda *i: cache[i], "kept"))

    def _hold_steady(self, size: int) -> None:
        """A later call with another size would read what the first never stored."""
        builder, name = self._builder, f"context:size{len(self._steady)}"
        self._steady.add(size)
        first = builder.state(name, _ZERO)
        is_same = self.is_first[()] | builder.read(first)[()].equal(as_expr(size))
        tested = builder.tested(f"{name}/next", te.select(passes(is_same), as_expr(size, INDEX), 0), "size")
        builder.update(first, builder.source(tested), _ZERO)

    def _stored(self, name: str, new: Tensor, axis: int, start: int, room: int) -> Tensor:
        if not new.dtype.is_float:
            raise UnsupportedModel(f"the cache '{name}' holds {new.dtype}, and only floats are supported")
        builder = self._builder
        cache = builder.stand_in(name, put(new.bounds, axis, -(-room // BLOCK) * BLOCK), new.dtype)

        def store(*i: Expr) -> tuple[tuple[Expr, ...], Expr]:
            return put(i, axis, i[axis] + start), new[i]

        stage = te.scatter(cache, new.shape, store, name="append")
        assert isinstance(stage.body, Scatter)
        updated = builder.emit(f"{name}/append", "Append", replace(stage, body=replace(stage.body, in_place=True)))
        builder.update(builder.source(cache), builder.source(updated), np.zeros((), new.dtype.numpy), axis)
        return updated

    def with_later_keys_hidden(self, graph: Graph) -> Graph:
        """Each product of new tokens and a cache's positions is minus infinity where the position comes later."""
        grown = {state.updated for state in graph.caches if state.current in self.grown}

        def hiding(node: Node) -> Node:
            caches = {tensor for tensor, name in zip(node.dag.inputs, node.inputs, strict=True) if name in grown}

            def change(_: Tensor, stage: Tensor) -> Tensor:
                is_product = is_heavy(stage) and any(load.tensor in caches for load in stage.loads())
                if not is_product or stage.shape[-2:] != (self.tokens, self.filled):
                    return stage
                return te.compute(stage.shape, lambda *i: te.select(i[-1] <= i[-2] + self.past, stage[i], -math.inf))

            return replace(node, dag=node.dag.rebuilt(change)) if caches else node

        return replace(graph, nodes=tuple(map(hiding, graph.nodes)))

    def check_unread(self, graph: Graph) -> None:
        for node in graph.nodes:
            for name in filter(self._pasts.__contains__, node.inputs):
                raise UnsupportedModel(
                    f"node '{node.name}' reads '{self._pasts[name]}' without the new tokens, so it cannot be kept as "
                    "a cache; leave out --context"
                )


def without_base(dag: Dag) -> Dag:
    """An update in place as a kernel, which never sees the cache. NaN stands for all that it leaves alone."""
    (result,), cache = dag.outputs, dag.outputs[0].loads()[0].tensor
    stage = result.with_expressions([te.const(math.nan, result.dtype), *result.expressions()[1:]])
    return Dag(tuple(tensor for tensor in dag.inputs if tensor is not cache), (stage,))


def cache_layouts(graph: Graph) -> dict[str, Layout]:
    """For each updated cache of which a product takes one position a column, as it does the keys'."""
    axes, layouts = {x.updated: x.axis for x in graph.caches if x.axis is not None}, {}
    for node in (node for node in graph.nodes if not axes.keys().isdisjoint(node.inputs)):
        names = dict(zip(node.dag.inputs, node.inputs, strict=True))
        for stage in filter(is_heavy, node.dag.stages):
            for name, load in ((names.get(x.tensor, ""), x) for x in stage.loads()):
                if name in axes and axes_in(load.indices[axes[name]]).isdisjoint(stage.reduce_axes):
                    layouts[name] = Layout(tuple(range(load.tensor.rank)), axes[name], BLOCK)
    return layouts


def bytes_per_position(graph: Graph) -> int:
    """By which a decoder's caches grow with each token."""
    grown = (x for x in graph.caches if graph.context and x.current in graph.context.caches)
    return sum(graph.values[x.current].bytes // graph.values[x.current].shape[x.axis or 0] for x in grown)
