"""The least and the greatest value of an integer expression, which decide how many bits lie below the point."""

from dataclasses import replace

import numpy as np

from tilewright.graph.integers.known import Table, joined, known, summed
from tilewright.graph.integers.linear import Whole
from tilewright.tensor import Axis, Contraction, DType, Expr, Load, Opcode, Reduce, Tensor, depth_of, is_constant, walk
from tilewright.tensor.intervals import Span, spans_of


class Ranges:
    """What integer tensors may hold."""

    def __init__(self) -> None:
        self.stated: dict[Tensor, Whole] = {}
        """Of those that stand for real numbers."""
        self.stages: dict[Tensor, Tensor] = {}
        """What computes each placeholder."""
        self._spans: dict[Tensor, Span] = {}

    def of(self, value: Expr) -> Whole:
        if isinstance(value, Load) and (stated := self.stated.get(value.tensor)):
            return Whole(value, stated.low, stated.high, stated.slack)
        nodes = list(walk([value]))
        tables = {x.tensor: self._span(x.tensor) for x in nodes if isinstance(x, Load) and len(x.tensor.dtypes) == 1}
        with np.errstate(all="ignore"):
            low, high = spans_of([value], {x: (0.0, x.extent - 1.0) for x in nodes if isinstance(x, Axis)}, tables)[
                value
            ]
        return Whole(value, int(low), int(high))

    def tightened(self, whole: Whole) -> Whole:
        """A sum of products, within what its own weights allow."""
        source = whole.value.tensor if isinstance(whole.value, Load) else None
        found = source and Contraction.of(self.stages.get(source, source))
        if not (found and found.multiplies and found.has_constant_weights and found.stage.dtype is DType.INT32):
            return whole
        sizes = summed(joined(np.abs, known(found.weights)), found.stage.axes, found.stage.reduce_axes)
        reach = int(sizes.peak) * self.of(found.data).reach
        return replace(whole, low=max(whole.low, -reach), high=min(whole.high, reach))

    def _span(self, tensor: Tensor) -> Span:
        """Narrow types count whole, so that layers of one shape get one code."""
        if tensor not in self._spans:
            stage, span = self.stages.get(tensor, tensor), (tensor.dtype.lowest, tensor.dtype.highest)
            if tensor.dtype.is_integer and tensor.dtype.bytes > 1:
                match stage.body:
                    case None if isinstance(stage, Table) and stage.size:
                        span = stage.data.min(), stage.data.max()
                    case Expr() as value if tensor.dtype.bytes > 2 or is_constant(stage):
                        span = (whole := self.of(value)).low, whole.high
                    case Reduce(values=(value,), code=Opcode.ADD):
                        whole, count = self.of(value), depth_of(stage)
                        span = max(min(whole.low, 0) * count, span[0]), min(max(whole.high, 0) * count, span[1])
            self._spans[tensor] = float(span[0]), float(span[1])
        return self._spans[tensor]
