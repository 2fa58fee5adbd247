"""What the definition of an operator may ask of its node, in a file of any format."""

from dataclasses import dataclass

from tilewright.errors import UserError
from tilewright.graph.found import NodeWriter
from tilewright.tensor import Expr, Tensor, require_equal


@dataclass(frozen=True, eq=False)
class NodeCall(NodeWriter):
    def __getitem__(self, position: int) -> Tensor:
        """An input that the node must have."""
        raise NotImplementedError

    def scalar(self, position: int) -> Expr:
        """The one element of an input."""
        if not require_equal(self[position].count, 1):
            raise UserError(f"its input {position} must have one element, but has shape {list(self[position].shape)}")
        return self[position][[0] * self[position].rank]
