"""A layered, top-down layout that takes time in proportion to the graph.

The cost of layered layouts is in long edges, which need a bend in every layer that they cross. So only edges that
cross a few layers are routed, and the rest are drawn as a stub at each end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

Point = tuple[float, float]
Size = tuple[float, float]
Edge = tuple[int, int]

LONGEST_ROUTED_EDGE = 16
BENDS_FOR_EACH_BOX = 4
GAP_ACROSS = 20
GAP_DOWN = 26


@dataclass(frozen=True)
class Placement:
    corners: list[Point]
    """The top left of each box."""
    routes: dict[Edge, list[Point]]
    """From the bottom of one box to the top of another. An edge that is not here is too long to route."""


def place(sizes: Sequence[Size], edges: Sequence[Edge]) -> Placement:
    """Every edge must lead from a box to a later one."""
    ranks = _ranks(len(sizes), edges)
    widths = [width for width, _ in sizes]
    chains = _chains(edges, ranks)
    widths += [0] * (len(ranks) - len(sizes))
    above: list[list[int]] = [[] for _ in ranks]
    below: list[list[int]] = [[] for _ in ranks]
    for chain in chains.values():
        for upper, lower in pairwise(chain):
            above[lower].append(upper)
            below[upper].append(lower)
    layers: list[list[int]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for box, rank in enumerate(ranks):
        layers[rank].append(box)
    centres = [0.0] * len(ranks)
    for sweep, (order, neighbours) in enumerate([(layers, above), (layers[::-1], below), (layers, above)] * 2):
        for layer in order:
            _settle(layer, neighbours, widths, centres, reorder=sweep < 3)
    heights = [max((sizes[box][1] for box in layer if box < len(sizes)), default=0) for layer in layers]
    tops = [0, *accumulate(height + GAP_DOWN for height in heights)]

    def route(chain: list[int]) -> list[Point]:
        first, last = chain[0], chain[-1]
        points = [(centres[first], tops[ranks[first]] + sizes[first][1])]
        points.append((centres[first], tops[ranks[first] + 1] - GAP_DOWN))
        for bend in chain[1:-1]:
            points += [(centres[bend], tops[ranks[bend]]), (centres[bend], tops[ranks[bend] + 1] - GAP_DOWN)]
        entry = max(-widths[last] / 4, min(widths[last] / 4, (points[-1][0] - centres[last]) / 3))
        return [*points, (centres[last] + entry, tops[ranks[last]])]

    corners = [(centres[box] - widths[box] / 2, tops[ranks[box]]) for box in range(len(sizes))]
    return Placement(corners, {edge: route(chain) for edge, chain in chains.items()})


def _ranks(count: int, edges: Sequence[Edge]) -> list[int]:
    """Each box as high as its sources allow; then side branches sink to just above what reads them."""
    ranks, sources = [0] * count, [0] * count
    readers: list[list[int]] = [[] for _ in range(count)]
    for source, reader in sorted(edges):
        ranks[reader] = max(ranks[reader], ranks[source] + 1)
        readers[source].append(reader)
        sources[reader] += 1
    for box in reversed(range(count)):
        if len(readers[box]) >= max(1, sources[box]):
            ranks[box] = min(ranks[reader] for reader in readers[box]) - 1
    return ranks


def _chains(edges: Sequence[Edge], ranks: list[int]) -> dict[Edge, list[int]]:
    """The boxes and bends along each routed edge, shortest edges first. Bends are appended to `ranks`."""
    chains: dict[Edge, list[int]] = {}
    limit = 1000 + len(ranks) * (1 + BENDS_FOR_EACH_BOX)
    for source, reader in sorted(edges, key=lambda edge: ranks[edge[1]] - ranks[edge[0]]):
        crossed = range(ranks[source] + 1, ranks[reader])
        if len(crossed) >= LONGEST_ROUTED_EDGE or len(ranks) + len(crossed) > limit:
            break
        chains[source, reader] = [source, *range(len(ranks), len(ranks) + len(crossed)), reader]
        ranks.extend(crossed)
    return chains


def _settle(
    layer: list[int], neighbours: list[list[int]], widths: list[float], centres: list[float], *, reorder: bool
) -> None:
    """Moves a layer's boxes as near to their neighbours as they can be without touching."""
    wishes = {}
    for box in layer:
        near = [other for other in neighbours[box] if widths[other]] or neighbours[box]
        wishes[box] = sum(centres[other] for other in near) / len(near) if near else centres[box]
    if reorder:
        layer.sort(key=wishes.__getitem__)
    offsets = [0, *accumulate((widths[a] + widths[b]) / 2 + GAP_ACROSS for a, b in pairwise(layer))]
    # Pooling adjacent violators: neighbours that would overlap move as one block, to their weighted mean wish.
    blocks: list[tuple[float, float, int]] = []
    for box, offset in zip(layer, offsets, strict=False):
        weight = 1 if widths[box] else 1e-4
        total, count = (wishes[box] - offset) * weight, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / weight:
            previous = blocks.pop()
            total, weight, count = total + previous[0], weight + previous[1], count + previous[2]
        blocks.append((total, weight, count))
    starts = [total / weight for total, weight, count in blocks for _ in range(count)]
    for box, start, offset in zip(layer, starts, offsets, strict=False):
        centres[box] = start + offset
