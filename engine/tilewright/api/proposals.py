"""Ranges with which a dynamic model opens: the usual ones, narrowed to what the model takes and memory allows."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.api.options import Machine, Source
from tilewright.api.session import target_of
from tilewright.api.sources import read_graph
from tilewright.errors import UserError
from tilewright.graph import GIVEN_SIZES, Graph, evaluate_values
from tilewright.graph.trial_sizes import Choice
from tilewright.importers.shapes import DeclaredInput, Extents, proposed_ranges, proposed_shapes
from tilewright.tensor import Shape, Size, Symbol, bounds_of, size_at

USUAL_BOUND = 4096
"""For a size that depends on data, and that nothing else bounds."""
_MOST_BYTES = 256 << 20
"""Of one tensor at the greatest sizes."""


def needs_bound(error: BaseException) -> bool:
    return isinstance(error, UserError) and "--max-size N" in str(error)


def first_proposal(source: Source, machine: Machine, inputs: Sequence[DeclaredInput]) -> Source:
    """From the inputs' names alone. A microcontroller has no memory to spare for a range."""
    try:
        is_small = target_of(machine).system == "none"
    except UserError:
        is_small = False
    stated = {item.name: source.shapes[item.name] for item in inputs if item.name in source.shapes}
    usual = proposed_shapes(inputs, stated)
    return _with(source, {**usual, **stated} if is_small else proposed_ranges(inputs, stated), usual)


def tried_proposal(source: Source, first: Source) -> Source:
    """Reads the model, and falls back on fewer ranges where it is refused. What `source` states stays."""
    for shapes in _fewer(first, source.shapes):
        attempt = _with(source, shapes, first.typical)
        try:
            try:
                graph = read_graph(replace(attempt, typical={}))
            except UserError as error:
                if not needs_bound(error) or "" in attempt.max_sizes:
                    raise
                attempt = replace(attempt, max_sizes={**attempt.max_sizes, "": USUAL_BOUND})
                graph = read_graph(replace(attempt, typical={}))
            return _narrowed(attempt, graph, source.shapes) if graph.given else attempt
        except UserError:
            continue
    return first


def nearest_shape(extents: Extents, shape: Sequence[int]) -> Shape:
    return tuple(min(max(n, x[0]), x[-1]) if isinstance(x, range) else x for x, n in zip(extents, shape, strict=True))


def _with(source: Source, shapes: Mapping[str, Extents], usual: Mapping[str, Shape]) -> Source:
    ranged = [name for name, shape in shapes.items() if name in usual and any(isinstance(x, range) for x in shape)]
    typical = {name: nearest_shape(shapes[name], usual[name]) for name in ranged}
    return replace(source, shapes={**source.shapes, **shapes}, typical={**typical, **source.typical})


def _fewer(first: Source, stated: Mapping[str, Extents]) -> Iterator[dict[str, Extents]]:
    """All ranges; all but the first dimension's; that alone; a few times the typical size; none. Each comes once."""
    seen: list[dict[str, Extents]] = []

    def kept(name: str, leading: bool, other: bool, reach: float) -> Extents:
        if name in stated or name not in first.typical:
            return first.shapes[name]
        pairs = enumerate(zip(first.shapes[name], first.typical[name], strict=True))
        return tuple(
            range(x.start, int(min(x.stop, reach * n + 1))) if isinstance(x, range) and (other if k else leading) else n
            for k, (x, n) in pairs
        )

    ways = [(True, True, math.inf), (False, True, math.inf), (False, True, 2), (True, False, math.inf)]
    for way in [*ways, (False, False, 1)]:
        if (shapes := {name: kept(name, *way) for name in first.shapes}) not in seen:
            seen.append(shapes)
            yield shapes


def _narrowed(source: Source, graph: Graph, stated: Mapping[str, Extents]) -> Source:
    if any(isinstance(x, range) for shape in stated.values() for x in shape):
        return source
    declared = (zip(graph.values[name].shape, shape, strict=True) for name, shape in source.typical.items())
    wished = {x.symbols[0]: n for pairs in declared for x, n in pairs if isinstance(x, Size)}
    least = graph.valid_sizes({x: x.least for x in graph.given})
    most = _within_tables(graph, least, graph.valid_sizes({x: x.most for x in graph.given}))
    typical = graph.valid_sizes({x: min(wished.get(x, x.typical), most[x]) for x in graph.given})
    while _largest_tensor(graph, most) > _MOST_BYTES and most != typical:
        widest = max(most, key=lambda x: most[x] / max(typical[x], 1))
        smaller = graph.valid_sizes({**most, widest: max(most[widest] // 2, typical[widest])})
        most = typical if smaller == most else smaller

    def extent(size: int) -> int | range:
        ends = [size_at(size, sizes) for sizes in (least, typical, most)]
        return range(min(ends), max(ends) + 1) if min(ends) < max(ends) else ends[0]

    shapes = {name: tuple(map(extent, graph.values[name].shape)) for name in graph.inputs if name in source.shapes}
    return _with(replace(source, typical={}), shapes, {name: graph.values[name].shape_at(typical) for name in shapes})


def _within_tables(graph: Graph, least: Choice, most: Choice) -> Choice:
    """A model that looks its positions up in a table takes only as many as that holds."""
    known, nodes = {GIVEN_SIZES, *(name for name, value in graph.values.items() if value.data is not None)}, []
    for node in graph.nodes:
        if known.issuperset((*node.inputs, *node.controls)):
            nodes.append(node)
            known.update(node.outputs)
    part = replace(graph, nodes=tuple(nodes))

    def fails(sizes: Choice) -> bool:
        try:
            valid = graph.valid_sizes(sizes)
            evaluate_values(part, {GIVEN_SIZES: np.array([valid[x] for x in graph.given], np.int32)})
        except UserError:
            return True
        return False

    def greatest(symbol: Symbol) -> int:
        sizes = range(least[symbol], most[symbol] + 1)
        if not fails({**least, symbol: sizes[-1]}):
            return sizes[-1]
        return sizes[max(bisect.bisect_left(sizes, True, key=lambda n: fails({**least, symbol: n})) - 1, 0)]

    return most if fails(least) else graph.valid_sizes({symbol: greatest(symbol) for symbol in graph.given})


def _largest_tensor(graph: Graph, sizes: Choice) -> int:
    varying = (value for value in graph.values.values() if value.varies)
    return max((math.prod(bounds_of(n)[1] for n in x.shape_at(sizes)) * x.dtype.bytes for x in varying), default=0)
