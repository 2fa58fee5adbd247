"""Regions that overlap from one trip of a loop to the next, as the rows under a window do, and are kept in a ring.

for i in 80:                                  for i in 80:
  for k in 3: a[k] = f(i + k)         ->        for k in 3: if k >= 2 or i == 0: a[(i + k) % 3] = f(i + k)
  b[i] = a[0] + a[1] + a[2]                     b[i] = a[i % 3] + a[(i + 1) % 3] + a[(i + 2) % 3]

After each trip the ring holds the whole region, so no other stage needs to know.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.schedule.affine import Affine
from tilewright.schedule.regions import Span
from tilewright.tensor import Axis


class Slide(NamedTuple):
    """Each trip of `var` moves the span on by `step`."""

    var: Axis
    span: Span
    step: int
    place: Affine
    """Of the stage's statement, in the span."""

    @property
    def kept(self) -> int:
        return self.span.extent - self.step

    @property
    def share(self) -> float:
        """Of all the trips' regions, what is computed."""
        return (self.step + self.kept / self.var.extent) / self.span.extent

    @property
    def guard(self) -> Affine:
        has_begun = (Affine.of(self.var) + self.var.extent - 1) // self.var.extent
        return self.place - has_begun * self.kept


def slide_of(spans: Sequence[Span], index: Sequence[Affine], var: Axis) -> Slide | None:
    """If the loop moves the region forwards along one dimension, by less than its length."""
    moving = [span for span in spans if var in span.start.axes]
    if len(moving) != 1 or len(moving[0].dimensions) > 1:
        return None
    span, step = moving[0], step_along(moving[0].start, var) or 0
    return Slide(var, span, step, index[span.dimensions[0]] - span.start) if 0 < step < span.extent else None


def step_along(form: Affine, var: Axis) -> int | None:
    """What each trip adds, if all add the same."""
    step = form.terms.get(var, 0)
    return None if var in (form - Affine({var: step})).axes else step
