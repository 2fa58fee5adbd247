"""Working out, while a model is read, the nodes that depend on constants alone."""

from collections.abc import Sequence

import numpy as np

from tilewright.errors import IndexOutOfRange
from tilewright.graph.halves import widened_dag
from tilewright.graph.limits import FOLDED_GROWTH, MAX_FOLDED_BYTES, MAX_FOLDED_POINTS, LimitExceeded
from tilewright.graph.model import Recipe, Value
from tilewright.graph.pruning import dag_of
from tilewright.graph.recipes import recipe_for
from tilewright.tensor import Array, Dag, DType, Expr, Load, Op, Opcode, Tensor, points, rewrite, te, walk
from tilewright.tensor.evaluate import evaluate


class Folding:
    """Of one model. `sources` are always the values that a DAG's inputs stand for."""

    def __init__(self) -> None:
        self.unrounded: dict[Value, Array] = {}
        """The float32 data of folded half-width values, for the nodes that are folded after them."""
        self.recipes: dict[Value, Recipe] = {}
        self._room = MAX_FOLDED_BYTES

    def allow_for(self, stored: Array) -> None:
        self._room += FOLDED_GROWTH * stored.nbytes

    def check_room(self, name: str, size: int, operations: int = 0) -> None:
        """Refuses to work out constants of `size` bytes, if that would pass the limits."""
        if size > self._room or operations > MAX_FOLDED_POINTS:
            raise LimitExceeded(
                f"at node '{name}', the constants that the model computes pass the limit of {MAX_FOLDED_BYTES >> 20} "
                f"MiB, or of {MAX_FOLDED_POINTS:,} operations a node; store them in the file, or make them inputs"
            )

    def take_room(self, name: str, size: int, operations: int = 0) -> None:
        self.check_room(name, size, operations)
        self._room -= size

    def folded(self, name: str, dag: Dag, sources: Sequence[Value], *, is_guarded: bool) -> list[Array] | None:
        """None if the node has to run."""
        if all(tensor.size == 0 and not tensor.varies for tensor in dag.outputs):
            return [np.zeros(tensor.shape, tensor.dtype.numpy) for tensor in dag.outputs]
        arrays = [self.unrounded.get(value, value.data) for value in sources if value.data is not None]
        if len(arrays) < len(dag.inputs) or dag.symbols:
            return None
        size = max(sum(tensor.bytes for tensor in dag.outputs), *(stage.bytes for stage in dag.stages))
        self.take_room(name, size, sum(dag.runs(stage) * points(stage) for stage in dag.stages))
        try:
            return evaluate(widened_dag(dag, list(map(DType.of, arrays))), arrays)
        except IndexOutOfRange:
            if not is_guarded:
                raise
            return None  # an error only if the branch is taken

    def note_recipe(self, value: Value, dag: Dag, sources: Sequence[Value]) -> None:
        if (
            len(dag.outputs) > 1
            or not value.size
            or any(x in self.unrounded and x not in self.recipes for x in sources)
        ):
            return
        dtypes = [DType.of(self.unrounded[x]) if x in self.unrounded else x.dtype for x in sources]
        if recipe := recipe_for(value, widened_dag(dag, dtypes), [self.recipes.get(x, x) for x in sources]):
            self.recipes[value] = recipe


def with_scalars_inlined(dag: Dag, given: Sequence[Array | None]) -> Dag:
    """`given` has the data of those inputs that are constants."""
    scalars = {
        tensor: te.const(data.item(), tensor.dtype)
        for tensor, data in zip(dag.inputs, given, strict=True)
        if tensor.size == 1 and data is not None
    }
    if not scalars:
        return dag

    def inline(node: Expr) -> Expr:
        return scalars[node.tensor] if isinstance(node, Load) and node.tensor in scalars and _safe(node) else node

    def change(_original: Tensor, tensor: Tensor) -> Tensor:
        return tensor.with_expressions(rewrite(tensor.expressions(), inline))

    return dag_of(dag.rebuilt(change).outputs)


def _safe(load: Load) -> bool:
    """Whether dropping the load drops no check of an index."""
    return not any(isinstance(node, Op) and node.code is Opcode.CHECKED for node in walk(load.indices))
