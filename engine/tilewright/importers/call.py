"""What the definition of an operator may ask of its node, in a file of any format."""

from dataclasses import dataclass

from tilewright.errors import UserError
from tilewright.graph import GraphBuilder
from tilewright.tensor import Array, Expr, Tensor, require_equal


@dataclass(frozen=True, eq=False)
class NodeCall:
    builder: GraphBuilder
    name: str
    op_type: str

    def __getitem__(self, position: int) -> Tensor:
        """An input that the node must have."""
        raise NotImplementedError

    def scalar(self, position: int) -> Expr:
        """The one element of an input."""
        if not require_equal(self[position].count, 1):
            raise UserError(f"its input {position} must have one element, but has shape {list(self[position].shape)}")
        return self[position][[0] * self[position].rank]

    def table(self, data: Array) -> Tensor:
        return self.builder.table(data, f"{self.name}/table")

    def emit(self, tensor: Tensor, label: str = "") -> Tensor:
        """The tensor as a constant if it reads only constants, and otherwise as the result of a node of its own."""
        return self.builder.emit(f"{self.name}/{label or tensor.name}", self.op_type, tensor)
