"""How a tensor's elements lie in memory. Expressions always index the logical shape."""

from dataclasses import dataclass

import numpy as np

from tilewright.tensor.dtype import Array, Shape


@dataclass(frozen=True, slots=True)
class Layout:
    """Dimensions from outermost to innermost, with at most one of them also cut into innermost blocks.

    For an NCHW tensor, `Layout((0, 2, 3, 1))` is NHWC and `Layout((0, 1, 2, 3), blocked=1, block=16)` is NCHW16c.
    A block divides its dimension, so every layout of a tensor has the same size.
    """

    order: tuple[int, ...]
    blocked: int | None = None
    block: int = 1

    @staticmethod
    def plain(rank: int) -> "Layout":
        return Layout(tuple(range(rank)))

    @property
    def is_plain(self) -> bool:
        return self == Layout.plain(len(self.order))

    def __str__(self) -> str:
        letters = "NCDHW"[:2] + "DHW"[5 - len(self.order) :] if 3 <= len(self.order) <= 5 else "ABCDEFGHIJKLMNOP"
        inner = "" if self.blocked is None else f"{self.block}{letters[self.blocked].lower()}"
        return "".join(letters[d % len(letters)] for d in self.order) + inner

    def stored_shape(self, shape: Shape) -> Shape:
        outer = tuple(shape[d] // self.block if d == self.blocked else shape[d] for d in self.order)
        return outer if self.blocked is None else (*outer, self.block)

    def store(self, array: Array) -> Array:
        """The logical array as it lies in memory."""
        if self.blocked is not None:
            d = self.blocked
            array = array.reshape(*array.shape[:d], array.shape[d] // self.block, self.block, *array.shape[d + 1 :])
            array = np.moveaxis(array, d + 1, -1)
        return np.asarray(array.transpose(*self.order, *range(len(self.order), array.ndim)), order="C")

    def restore(self, stored: Array, shape: Shape) -> Array:
        """The logical array, from its memory."""
        array = stored.reshape(self.stored_shape(shape))
        array = array.transpose(*(self.order.index(d) for d in range(len(shape))), *range(len(shape), array.ndim))
        if self.blocked is not None:
            array = np.moveaxis(array, -1, self.blocked + 1)
        return array.reshape(shape)
