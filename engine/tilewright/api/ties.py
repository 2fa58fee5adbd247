"""How the index expressions of stages tie one tensor's dimensions to another's.

out[n, m] = x[n, m + r]           n and m are the same as x's dimensions, and r is a tap along m
out[n, m] = x[n, m // 7, m % 7]   m is a whole, whose parts are x's last two dimensions
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.tensor import Axis, Const, Expr, Load, Op, Opcode, Tensor, axes_in, walk
from tilewright.tensor.dag import terms

_FARTHEST = 400
"""Dimensions that one search visits, so that its time does not grow with the model."""


class Dimension(NamedTuple):
    tensor: Hashable
    position: int
    """A stage's reducing axes follow its own dimensions."""


class Whole(NamedTuple):
    dimension: Dimension
    parts: tuple[Dimension, ...]
    """The slowest first."""


@dataclass(eq=False)
class Ties:
    """Those of some stages that belong together, looked up from either end."""

    owner: str = ""
    same: dict[Dimension, list[Dimension]] = field(default_factory=lambda: defaultdict(list))
    wholes: dict[Dimension, list[Whole]] = field(default_factory=lambda: defaultdict(list))
    taps: dict[Dimension, Dimension] = field(default_factory=dict)
    """The axis along which each tap of a window slides."""
    mixed: dict[Dimension, list[Dimension]] = field(default_factory=lambda: defaultdict(list))
    """Dimensions of which each index is a combination of all the other's, as in a transform."""

    def add(self, stage: Tensor, key: Callable[[Tensor], Hashable]) -> None:
        own = {axis: Dimension(key(stage), k) for k, axis in enumerate((*stage.axes, *stage.reduce_axes))}
        sliding = windows(stage)
        self.taps.update((own[tap], own[axis]) for axis, tap in sliding.items())
        for load in stage.loads():
            dimensions = [Dimension(key(load.tensor), k) for k in range(load.tensor.rank)]
            moving = [_moving(index, sliding) for index in load.indices]
            for dimension, axes in zip(dimensions, moving, strict=True):
                spread = [(d, others) for d, others in zip(dimensions, moving, strict=True) if set(others) & set(axes)]
                if not axes or not all(axis in own for axis in axes):
                    continue
                if len(spread) == len(axes) == 1:
                    _link(self.same, dimension, own[axes[0]])
                elif len(spread) == 1:
                    self._add_whole(Whole(dimension, tuple(own[axis] for axis in axes)))
                elif dimension == spread[0][0] and all(others == axes[:1] for _, others in spread):
                    parts = sorted((d for d, _ in spread), key=lambda d: _is_remainder(load.indices[d.position]))
                    self._add_whole(Whole(own[axes[0]], tuple(parts)))
        match stage.body:
            case Op(Opcode.PICK, (Axis() as axis, *_)) if axis in stage.axes:
                place = own[axis].position
                for load in stage.loads():
                    if load.tensor.rank == stage.rank and isinstance(load.indices[place], Const):
                        _link(self.mixed, own[axis], Dimension(key(load.tensor), place))

    def _add_whole(self, whole: Whole) -> None:
        for dimension in (whole.dimension, *whole.parts):
            self.wholes[dimension].append(whole)


def alike(start: Dimension, ties_at: Callable[[Hashable], Iterable[Ties]]) -> Iterator[tuple[Dimension, Ties]]:
    """The dimensions that are the same as one, nearest first, with each set of ties that they are in."""
    reached, known = [start], {start}
    for dimension in reached:
        for ties in ties_at(dimension.tensor):
            yield dimension, ties
            for other in ties.same.get(dimension, ()):
                if other not in known and len(known) < _FARTHEST:
                    known.add(other)
                    reached.append(other)


def windows(stage: Tensor) -> dict[Axis, Axis]:
    """The tap of each axis along which a window slides, also of a window of one.

    A grouped convolution's channels are indexed alike, but there both axes pick the weights too.
    """
    found = {}
    for load in stage.loads() if stage.reduce_axes else ():
        for index in load.indices:
            axes = [term for term, _ in terms(index) if isinstance(term, Axis)]
            spatial, taps = [x for x in axes if x in stage.axes], [x for x in axes if x in stage.reduce_axes]
            others = (other for other in stage.loads() if other.tensor is not load.tensor)
            if len(spatial) == len(taps) == 1 and not any(set(axes) <= axes_in(other) for other in others):
                found[spatial[0]] = taps[0]
    return found


def _moving(index: Expr, sliding: dict[Axis, Axis]) -> list[Axis]:
    """The axes that move an index, the slowest first. None do if data does, and a window's tap does not count."""
    if any(isinstance(node, Load) for node in walk([index])):
        return []
    by_stride = sorted(terms(index), key=lambda term: -term[1])
    axes = list(dict.fromkeys(x for term, _ in by_stride for x in walk([term]) if isinstance(x, Axis)))
    axes = [axis for axis in axes if not any(sliding.get(other) is axis for other in axes)]
    return [axis for axis in axes if axis.extent != 1] or axes[:1] * (len(axes) == 1)


def _is_remainder(index: Expr) -> bool:
    return isinstance(index, Op) and index.code is Opcode.FLOORMOD


def _link(links: dict[Dimension, list[Dimension]], a: Dimension, b: Dimension) -> None:
    if b not in links[a]:
        links[a].append(b)
        links[b].append(a)
