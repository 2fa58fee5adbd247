"""Recognising a contraction: a sum whose term pairs the elements of two tensors, as a matrix product's does.

    out[g, m, n] += int32(data[g, m + r, c]) * int32(weights[g, n, r, c])

has the batch g, the rows m, the columns n, and a window of r along m. The operators take zero points out of such a
sum, and leave unpacking and scaling to the stage that an operand reads, so a factor is a load under at most a cast.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.tensor.dag import Dag, axes_in, is_constant, is_heavy, is_zero, terms
from tilewright.tensor.expr import Axis, Expr, Load, Op, Opcode, Reduce, Tensor


@dataclass(frozen=True)
class Window:
    """The data's dimension `place` is read at `axis * stride + tap * dilation`."""

    axis: Axis
    tap: Axis
    place: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        """How far the last tap lies from the first."""
        return (self.tap.extent - 1) * self.dilation


@dataclass(frozen=True)
class Contraction:
    """The stage sums over its `reduce_axes`. Axes with one value are none of the batch, the rows and the columns."""

    stage: Tensor
    data: Load
    weights: Load
    """The constant operand, if just one is; otherwise the second."""
    multiplies: bool
    """Whether the term is the product of the two, each converted to the stage's type, and not some other formula."""

    @staticmethod
    def of(stage: Tensor) -> "Contraction | None":
        if not isinstance(stage.body, Reduce) or stage.body.code is not Opcode.ADD:
            return None
        (term,) = stage.body.values
        factors = map(_unconverted, term.args) if isinstance(term, Op) and term.code is Opcode.MUL else ()
        loads = [factor for factor in factors if isinstance(factor, Load)]
        operands = sorted(loads if len(loads) == 2 else stage.loads(), key=lambda load: is_constant(load.tensor))
        return Contraction(stage, operands[0], operands[1], len(loads) == 2) if len(operands) == 2 else None

    @property
    def has_constant_weights(self) -> bool:
        return is_constant(self.weights.tensor) and not is_constant(self.data.tensor)

    @property
    def rows(self) -> list[Axis]:
        """The axes along which the weights stay the same."""
        in_weights = axes_in(self.weights)
        return [axis for axis in self.stage.axes if axis.extent > 1 and axis not in in_weights]

    @property
    def columns(self) -> list[Axis]:
        """The axes that move only the weights."""
        return self._among(axes_in(self.weights) - axes_in(self.data))

    @property
    def batch(self) -> list[Axis]:
        """The axes that move both operands."""
        return self._among(axes_in(self.weights) & axes_in(self.data))

    def _among(self, axes: set[Axis]) -> list[Axis]:
        return [axis for axis in self.stage.axes if axis.extent > 1 and axis in axes]

    @property
    def windows(self) -> list[Window]:
        found = []
        for place, index in enumerate(self.data.indices):
            parts = [(term, factor) for term, factor in terms(index) if not is_zero(term)]
            match sorted(parts, key=lambda part: part[0] in self.stage.reduce_axes):
                case [(Axis() as axis, stride), (Axis() as tap, dilation)] if min(stride, dilation) > 0:
                    if axis in self.stage.axes and tap in self.stage.reduce_axes:
                        found.append(Window(axis, tap, place, stride, dilation))
        return found

    @property
    def is_ordinary(self) -> bool:
        """Whether both operands hold something and move along the sum, data arrives, and no custom rule is named."""
        filled = self.data.tensor.size > 0 < self.weights.tensor.size
        return filled and is_heavy(self.stage) and not is_constant(self.data.tensor) and self.stage.rule is None


def products(dag: Dag) -> list[Contraction]:
    """The sums of products that a variant may rewrite: those outside scans."""
    found = (Contraction.of(stage) for stage in dag.stages if stage not in dag.within_scan)
    return [product for product in found if product and product.multiplies]


def with_products_rewritten(dag: Dag, rewrite: Callable[[Contraction], Tensor | None]) -> Dag:
    """`rewrite` gives the stage that takes the place of each of `products`, or None to leave it."""
    stages = {product.stage for product in products(dag)}

    def change(original: Tensor, stage: Tensor) -> Tensor:
        product = Contraction.of(stage) if original in stages else None
        result = product and rewrite(product)
        return replace(result, name=stage.name, label=stage.label, layout=stage.layout) if result else stage

    return dag.rebuilt(change)


def _unconverted(node: Expr) -> Expr:
    return node.args[0] if isinstance(node, Op) and node.code is Opcode.CAST else node
