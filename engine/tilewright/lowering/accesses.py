"""Every load and store of a block of loop IR, with the loops and conditions around it, and its time."""

import functools
import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

import numpy as np

from tilewright.lowering.ir import Allocate, Block, Buffer, For, If, Read, Store, inside
from tilewright.schedule import Affine, Annotation, Product, Quotient
from tilewright.tensor import Array, Axis

NEVER = 1 << 62
Loops = tuple[tuple[For, int], ...]
Allocation = tuple[int, int]
"""When a buffer was allocated, and inside how many of the loops."""


@dataclass(frozen=True, eq=False)
class Access:
    """It happens at `time`, plus `period` for each finished iteration of each loop around it."""

    place: Read
    writes: bool
    store: Store
    loops: Loops
    conditions: tuple[Affine, ...]
    time: int
    allocation: Allocation | None

    @property
    def axes(self) -> frozenset[Axis]:
        return self.place.offset.axes.union(*(condition.axes for condition in self.conditions))

    @property
    def points(self) -> int:
        axes = self.axes
        return math.prod(loop.trips for loop, _ in self.loops if loop.var in axes)

    def moments(self, axes: Set[Axis], sign: int, *, extreme: bool, threaded: bool) -> tuple[dict[Axis, Array], Array]:
        """A grid over these axes, and at each point the greatest of `sign * time`. Its last dimension has size 1.

        In the `extreme` order, vector lanes and a GPU's threads run at once, and parallel iterations run backwards.
        """
        values: dict[Axis, Array] = {}
        time: Array = np.array([sign * self.time], np.int64)
        for loop, period in self.loops:
            last, kind = loop.trips - 1, loop.annotation
            steps = np.arange(last + 1) if loop.var in axes else np.array([0, last])
            at_once = extreme and (kind in (Annotation.VECTORIZE, Annotation.TENSORIZED) or kind.is_thread)
            backwards = extreme and threaded and kind is Annotation.PARALLEL
            times = (steps[::-1] if backwards else steps) * (0 if at_once else sign * period)
            if loop.var in axes:
                shape = (-1,) + (1,) * time.ndim
                values[loop.var], time = (steps + loop.start).reshape(shape), time + times.reshape(shape)
            else:
                time = time + times.max()
        return values, time


def accesses_in(body: Block) -> Iterator[Access]:
    def visit(
        block: Block, loops: Loops, conditions: tuple[Affine, ...], time: int, allocated: Mapping[Buffer, Allocation]
    ) -> Iterator[Access]:
        for statement in block:
            match statement:
                case Store():
                    for writes, places in ((False, statement.loads), (True, statement.targets)):
                        for x in places:
                            born = allocated.get(x.buffer)
                            yield Access(x, writes, statement, loops, conditions, time + writes, born)
                case For(body=inner):
                    yield from visit(inner, (*loops, (statement, _duration(inner))), conditions, time, allocated)
                case If(condition, then, otherwise):
                    yield from visit(then, loops, (*conditions, condition), time, allocated)
                    if otherwise:
                        later = time + _duration(then)
                        yield from visit(otherwise, loops, (*conditions, condition * -1 - 1), later, allocated)
                case Allocate(buffers, inner):
                    more = {**allocated, **dict.fromkeys(buffers, (time, len(loops)))}
                    yield from visit(inner, loops, conditions, time, more)
            time += _duration((statement,))

    return visit(body, (), (), 0, {})


@functools.lru_cache(maxsize=4096)
def _duration(block: Block) -> int:
    """A store takes two ticks: one for all its loads, and one to write."""
    return sum(
        2 if isinstance(x, Store) else _duration(inside(x)) * (x.trips if isinstance(x, For) else 1) for x in block
    )


def values_of(affine: Affine, axes: Mapping[Axis, Array]) -> Array:
    total: Array = np.array(affine.const, np.int64)
    for atom, factor in affine.terms.items():
        if isinstance(atom, Axis):
            total = total + factor * axes[atom]
        elif isinstance(atom, Product):
            total = total + factor * values_of(atom.inner, axes) * axes[atom.by]
        else:
            inner = values_of(atom.inner, axes)
            by = atom.divisor if isinstance(atom.divisor, int) else np.maximum(axes[atom.divisor], 1)
            total = total + factor * (inner // by if isinstance(atom, Quotient) else inner % by)
    return total
