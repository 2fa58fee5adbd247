"""Sliding windows in any number of dimensions, which convolutions share, and the pools over them."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tilewright.errors import UserError
from tilewright.graph.operators.elementwise import widened
from tilewright.graph.operators.indexing import affine
from tilewright.graph.operators.movement import pad
from tilewright.tensor import (
    INDEX,
    Axis,
    Expr,
    Operand,
    Reduce,
    Shape,
    Size,
    Tensor,
    as_expr,
    bounds_of,
    greatest_of,
    least_of,
    require_at_least,
    te,
)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Window:
    """A window along one dimension, with the padding before and after the data."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil: bool = False
    """Whether a last window may overhang the padding, as long as it does not start in it."""
    lenient: bool = False
    """Whether the count of windows is rounded towards zero, so that a lone one may overhang by less than a stride."""

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise UserError("a window's size, stride and dilation must be positive")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def same(self, extent: int, *, lower: bool = False) -> "Window":
        """Padded to give `ceil(extent / stride)` positions. An odd element goes after the data, unless `lower`."""
        total = greatest_of(0, (-(-extent // self.stride) - 1) * self.stride + self.span - extent)
        before = (total + lower) // 2
        return replace(self, before=before, after=total - before)

    def positions(self, extent: int) -> int:
        room = extent + self.before + self.after - self.span
        count = (-(-room // self.stride) if self.ceil else room // self.stride) + 1
        if self.lenient and not self.ceil:
            count = greatest_of(room, 0) // self.stride - greatest_of(-room, 0) // self.stride + 1
        if self.ceil:
            count -= least_of(greatest_of((count - 1) * self.stride - extent - self.before + 1, 0), 1)
        if not require_at_least(count, 0):
            raise UserError(f"a window of {self.span} does not fit in a dimension of {extent}; check the input shapes")
        return count

    def reach(self, extent: int) -> int:
        """Where the last window ends, counted from the start of the data."""
        return (self.positions(extent) - 1) * self.stride + self.span - self.before

    def trimmed(self, extent: int) -> "Window":
        """Without the taps that only ever overhang, as those of one window that is larger than the padded data do."""
        room = self.before + extent + self.after
        if isinstance(room, Size) or self.span <= room or self.positions(extent) != 1:
            return self
        return replace(self, size=-(-room // self.dilation), stride=room, ceil=False)

    def at(self, position: Operand, tap: Operand) -> Expr:
        """The index into the padded data."""
        return affine([(position, self.stride), (tap, self.dilation)])


@dataclass(frozen=True)
class Sliding:
    """Windows over the spatial dimensions of a (batch, channel, ...) or (batch, ..., channel) tensor."""

    windows: tuple[Window, ...]
    channels_last: bool = False

    def join(self, batch: Item, channel: Item, spatial: Sequence[Item]) -> tuple[Item, ...]:
        return (batch, *spatial, channel) if self.channels_last else (batch, channel, *spatial)

    def split(self, items: Sequence[Item]) -> tuple[Item, Item, Sequence[Item]]:
        """The batch's, the channel's and the spatial dimensions' items."""
        if len(items) != len(self.windows) + 2:
            raise UserError(f"a {len(self.windows)}-dimensional window needs a tensor of rank {len(self.windows) + 2}")
        return (items[0], items[-1], items[1:-1]) if self.channels_last else (items[0], items[1], items[2:])

    def output_shape(self, shape: Shape, channels: int | None = None) -> Shape:
        batch, own, extents = self.split(shape)
        positions = [window.positions(extent) for window, extent in zip(self.windows, extents, strict=True)]
        return self.join(batch, own if channels is None else channels, positions)

    def taps(self) -> list[Axis]:
        return [te.axis(window.size, f"r{d}") for d, window in enumerate(self.windows)]

    def at(self, positions: Sequence[Operand], taps: Sequence[Operand]) -> list[Operand]:
        return [window.at(p, tap) for window, p, tap in zip(self.windows, positions, taps, strict=True)]

    def padded(self, x: Tensor, fill: Operand) -> Tensor:
        """`x` with as much padding as the windows reach."""
        sides = zip(self.windows, self.split(x.shape)[2], strict=True)
        after = [greatest_of(0, window.reach(extent) - extent) for window, extent in sides]
        return pad(x, self.join(0, 0, [window.before for window in self.windows]), self.join(0, 0, after), fill)


def pool(x: Tensor, sliding: Sliding, fold: Callable[[Expr, Sequence[Axis]], Reduce], fill: Operand) -> Tensor:
    padded = sliding.padded(x, fill)

    def value(*i: Expr) -> Reduce:
        n, c, positions = sliding.split(i)
        taps = sliding.taps()
        return fold(padded[sliding.join(n, c, sliding.at(positions, taps))], taps)

    return te.compute(sliding.output_shape(x.shape), value, "pool")


def max_pool(x: Tensor, sliding: Sliding) -> Tensor:
    """Floats of 16 bits give float32."""
    return pool(x, sliding, te.max, x.dtype.lowest)


def sum_pool(x: Tensor, sliding: Sliding) -> Tensor:
    """The sums have at least 32 bits."""
    return pool(x, sliding, lambda value, taps: te.sum(widened(value), taps), 0)


def window_count(x: Tensor, sliding: Sliding, index: Sequence[Expr], *, padding: bool = False) -> Expr:
    """How many elements the window at an output index covers, with or without padding, and never its overhang."""
    parts = zip(sliding.windows, sliding.split(x.shape)[2], sliding.split(index)[2], strict=True)
    counts = [_count(window, extent, position, padding) for window, extent, position in parts]
    return as_expr(functools.reduce(operator.mul, counts), INDEX)


def average_pool(x: Tensor, sliding: Sliding, *, padding: bool = False) -> Tensor:
    sums = sum_pool(x, sliding)

    def value(*i: Expr) -> Expr:
        return (sums[i] / window_count(x, sliding, i, padding=padding).astype(sums.dtype)).astype(x.dtype)

    return te.compute(sums.shape, value, "average")


def _count(window: Window, extent: int, position: Expr, padding: bool) -> Operand:
    low, high = (0, window.before + extent + window.after) if padding else (window.before, window.before + extent)
    if bounds_of(low)[1] <= 0 and bounds_of(window.before + window.reach(extent) - high)[1] <= 0:
        return window.size

    def taps_below(limit: int) -> Expr:
        return te.clip((limit + window.dilation - 1 - position * window.stride) // window.dilation, 0, window.size)

    return taps_below(high) - taps_below(low)
