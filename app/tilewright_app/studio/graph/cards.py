"""What a drawn graph is made of, and the size and place of each part."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from tilewright_app.studio.graph.layout import Edge, Point, place

Box = tuple[float, float, float, float]
"""Left, top, width and height."""

WIDTH = 184
MARGIN = 8
TEXT_ROW = 17
CHIP_ROW = 22
MOST_CHIPS = 12


@dataclass(frozen=True)
class Chip:
    text: str
    key: str = ""
    """What a click on the chip selects, if that is not the card."""


@dataclass(frozen=True)
class Card:
    """A `port` is an input or an output. A `stack` stands for the folded cards in `members`."""

    kind: Literal["box", "port", "stack"]
    key: str
    title: str
    caption: str
    chips: tuple[Chip, ...] = ()
    members: tuple["Card", ...] = ()
    work: Hashable = None
    """Equal for cards that compute the same thing, and so may be folded."""
    is_refused: bool = False

    @property
    def unfolded(self) -> tuple["Card", ...]:
        return self.members or (self,)


@dataclass(frozen=True)
class Diagram:
    """Edges lead from earlier cards to later ones."""

    cards: Sequence[Card] = ()
    edges: Sequence[Edge] = ()


class Scene:
    """A diagram, laid out. `measure` gives the width of a chip's text."""

    def __init__(self, diagram: Diagram, measure: Callable[[str], float]) -> None:
        self.cards = diagram.cards
        self.chips = [_flow(card.chips, measure) for card in self.cards]
        bottoms = [chips[-1][1][1] + CHIP_ROW if chips else TEXT_ROW + 4 for chips in self.chips]
        sizes = [(WIDTH, bottom + TEXT_ROW + 2) for bottom in bottoms]
        placement = place(sizes, diagram.edges)
        self.boxes: list[Box] = [(*corner, *size) for corner, size in zip(placement.corners, sizes, strict=True)]
        self.routes: list[tuple[Edge, list[Point]]] = list(placement.routes.items())
        self.sources: dict[int, list[int]] = defaultdict(list)
        self.readers: dict[int, list[int]] = defaultdict(list)
        for source, reader in diagram.edges:
            self.sources[reader].append(source)
            self.readers[source].append(reader)
        self.long_edges = set(diagram.edges) - placement.routes.keys()
        self.stubs_in = {reader for _, reader in self.long_edges}
        self.stubs_out = {source for source, _ in self.long_edges}
        self.card_bounds = np.array([(x, y, x + w, y + h) for x, y, w, h in self.boxes], float).reshape(-1, 4)
        self._route_bounds = np.array([_bounds(points) for _, points in self.routes], float).reshape(-1, 4)
        both = np.concatenate([self.card_bounds, self._route_bounds]) if self.cards else np.zeros((1, 4))
        (left, top), (right, bottom) = both[:, :2].min(0) - 2 * MARGIN, both[:, 2:].max(0) + 2 * MARGIN
        self.extent: Box = (float(left), float(top), float(right - left), float(bottom - top))
        self.numbers = {
            part.key: number for number, card in enumerate(self.cards) for part in card.unfolded if card.kind != "port"
        }
        self.ports = {card.key: number for number, card in enumerate(self.cards) if card.kind == "port"}
        self.refused = [number for number, card in enumerate(self.cards) if card.is_refused]

    def cards_in(self, area: Box) -> list[int]:
        return _numbers(_touching(self.card_bounds, area))

    def count_in(self, area: Box) -> int:
        return int(np.count_nonzero(_touching(self.card_bounds, area)))

    def routes_in(self, area: Box) -> list[int]:
        return _numbers(_touching(self._route_bounds, area))

    def hit(self, x: float, y: float) -> tuple[int, Chip | None] | None:
        """The card at a point, and the chip on it."""
        for number in self.cards_in((x, y, 0, 0)):
            across, down = x - self.boxes[number][0], y - self.boxes[number][1]
            under = (c for c, (cx, cy, w, h) in self.chips[number] if 0 <= across - cx <= w and 0 <= down - cy <= h)
            return number, next(under, None)
        return None

    def neighbour(self, number: int, across: int, down: int) -> int:
        """The card that an arrow key leads to: along an edge for up and down, or the nearest to one side."""
        x, y, _, _ = self.boxes[number]
        if down:
            options = (self.readers if down > 0 else self.sources)[number]
        else:
            options = [n for n in self.cards_in((-1e9, y - 200, 2e9, 400)) if (self.boxes[n][0] - x) * across > 1]
        return min(options, key=lambda n: abs(self.boxes[n][0] - x) + 4 * abs(self.boxes[n][1] - y), default=number)


def _flow(chips: tuple[Chip, ...], measure: Callable[[str], float]) -> list[tuple[Chip, Box]]:
    if len(chips) > MOST_CHIPS:
        chips = (*chips[: MOST_CHIPS - 1], Chip(f"+{len(chips) - MOST_CHIPS + 1} more"))
    placed: list[tuple[Chip, Box]] = []
    x, y = float(MARGIN), TEXT_ROW + 5.0
    for chip in chips:
        width = min(measure(chip.text) + 10, WIDTH - 2 * MARGIN)
        if x + width > WIDTH - MARGIN:
            x, y = MARGIN, y + CHIP_ROW
        placed.append((chip, (x, y, width, CHIP_ROW - 3)))
        x += width + 3
    return placed


def _bounds(points: list[Point]) -> tuple[float, float, float, float]:
    across = [x for x, _ in points]
    return min(across), points[0][1], max(across), points[-1][1]


def _touching(bounds: npt.NDArray[np.float64], area: Box) -> npt.NDArray[np.bool_]:
    left, top, width, height = area
    lefts, tops, rights, bottoms = bounds.T
    inside: npt.NDArray[np.bool_] = (lefts <= left + width) & (rights >= left)
    inside &= (tops <= top + height) & (bottoms >= top)
    return inside


def _numbers(chosen: npt.NDArray[np.bool_]) -> list[int]:
    numbers: list[int] = np.flatnonzero(chosen).tolist()
    return numbers
