"""Removing the channels that cannot change a result: those whose filters are all zeros, and those that nobody reads.

    y[k] = relu(sum(x[c] * v[k, c]) + a[k]), where v[3] is zeros          y has no channel 3
    z[n] = sum(y[k] * w[n, k]) + b[n]                                 ->  b[n] grows by relu(a[3]) * w[n, 3]

Each channel that stays holds what it held before, so integers are equal bit for bit.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tilewright.graph.channels.constants import Constants
from tilewright.graph.channels.fixed import fixed_channels, layer_of, zero_filters
from tilewright.graph.channels.narrowing import narrowed
from tilewright.graph.channels.sums import Edits, sum_at, unread_channels
from tilewright.graph.channels.ties import Place, Stages
from tilewright.graph.model import Graph, Node
from tilewright.graph.operators.packed import has_packed_product
from tilewright.tensor import Dag
from tilewright.tensor.contraction import products
from tilewright.tensor.dag import plain_axis

_LEAST_SHARE = 1 / 8
"""A smaller saving may be lost to tiles that fit less well."""
_LEAST_SHARE_OF_GROUPED = 0.4


def without_idle_channels(graph: Graph, multiple: int, is_grouped: Callable[[Node], bool] = lambda _: False) -> Graph:
    """The graph itself if it has none. Those that stay are made up to a `multiple`.

    A node `is_grouped` if its speed rests on which of the channels that it sums are neighbours.
    """
    if not any(_has_zeros(graph, node, multiple) for node in graph.nodes):
        return graph
    stages, edits, seen = Stages(graph), Edits(), set[Place]()
    # From the end, since a channel that only removed filters read is unread too.
    for dag in reversed(stages.dags.values()):
        for start in _places_with_zeros(dag, stages.constants, multiple, edits):
            if start not in seen and (places := stages.tied_to(start)):
                seen.update(places)
                _choose(stages, places, edits, multiple, is_grouped)
    return narrowed(graph, stages, edits) if edits.kept else graph


def _has_zeros(graph: Graph, node: Node, multiple: int) -> bool:
    data = zip(node.dag.inputs, (graph.values[name].data for name in node.inputs), strict=True)
    constants = Constants({tensor: array for tensor, array in data if array is not None})
    return any(_places_with_zeros(node.dag, constants, multiple, Edits()))


def _places_with_zeros(dag: Dag, constants: Constants, multiple: int, edits: Edits) -> Iterator[Place]:
    for product in () if has_packed_product(dag) else products(dag):
        if not product.is_ordinary or not layer_of(stage := product.stage, constants):
            continue
        for axis in (*product.columns, *product.batch):
            if axis.extent > multiple and zero_filters(product, axis, dag, constants).any():
                yield Place(stage, axis)
        for axis in stage.reduce_axes if stage.dtype.is_integer else ():
            is_whole = axis.extent > multiple and axis in map(plain_axis, product.data.indices)
            if is_whole and unread_channels(constants, Place(stage, axis), edits).any():
                yield Place(stage, axis)


def _choose(
    stages: Stages, places: list[Place], edits: Edits, multiple: int, is_grouped: Callable[[Node], bool]
) -> None:
    summed, fixed = [place for place in places if place.is_summed], fixed_channels(stages, places)
    sums = [found for place in summed if (found := sum_at(stages, place, fixed, edits))]
    if not sums or len(sums) < len(summed) or len({place.stage for place in summed}) < len(summed):
        return
    spare, count = np.logical_and.reduce([found.spare for found in sums]), places[0].axis.extent
    needed = max(count - int(spare.sum()), 2)  # An axis of one element is taken for no axis.
    staying = -(-needed // multiple) * multiple
    is_wary = any(is_grouped(stages.nodes[place.stage]) for place in summed)
    if staying > count * (1 - (_LEAST_SHARE_OF_GROUPED if is_wary else _LEAST_SHARE)):
        return
    dropped = spare & (np.cumsum(spare) <= count - staying)
    for found in sums:
        found.make_up_for(dropped, edits)
    edits.kept.update(dict.fromkeys(places, np.flatnonzero(~dropped)))
