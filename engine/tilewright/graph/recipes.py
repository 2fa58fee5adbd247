"""How folding made a constant that is larger than what the file stores for it, so that a library can do the same.

Such are widened or dequantised weights, expanded masks, tables of positions, and a second copy of tied weights.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tilewright.graph.model import Graph, Recipe, Value
from tilewright.tensor import COMPARISONS, INDEX, TRANSCENDENTALS, Dag, Expr, Op, Opcode, Tensor, Workload, te, walk

LEAST_BYTES = 8192
"""A smaller constant takes hardly more room than the code that would make it."""
_LEAST_GROWTH = 1.25
_MOST_STAGES = 24
_INEXACT = frozenset({*TRANSCENDENTALS, Opcode.MUL, Opcode.DIV})
_STEPS = frozenset({*COMPARISONS, Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.TRUNC, Opcode.REM})


def recipe_for(result: Value, folded: Dag, inputs: Sequence[Value | Recipe]) -> Recipe | None:
    """`folded` gave `result`. Its inputs that have recipes of their own are given as those."""
    sources = tuple(dict.fromkeys(x for own in inputs for x in (own.sources if isinstance(own, Recipe) else [own])))
    if result.bytes < max(LEAST_BYTES, sum(source.bytes for source in sources) / _LEAST_GROWTH):
        return None
    given = {source: te.placeholder(source.shape, source.dtype) for source in sources}

    def tensor_of(own: Value | Recipe) -> Tensor:
        return given[own] if isinstance(own, Value) else own.workload.dag.called_on([given[x] for x in own.sources])[0]

    dag = Dag(tuple(given.values()), folded.called_on(list(map(tensor_of, inputs))))
    is_plain = len(dag.stages) <= _MOST_STAGES and all(isinstance(stage.body, Expr) for stage in dag.stages)
    return Recipe(result, Workload.of(dag), sources) if is_plain and not _turns_on_rounding(dag) else None


def recipe_of_kept(result: Value, whole: Recipe) -> Recipe | None:
    """For what is left of a constant without some of its channels."""
    indices = {own.dimension: np.array(own.indices, INDEX.numpy) for own in result.kept}
    values = [Value(f"{result.name}:kept{d}", own.shape, INDEX, own) for d, own in indices.items()]
    tables = {d: te.placeholder(own.shape, INDEX) for d, own in indices.items()}
    source = te.placeholder(whole.result.shape, whole.workload.dag.outputs[0].dtype)

    def element(*index: Expr) -> Expr:
        return source[[te.checked(tables[d][i], source.shape[d]) if d in tables else i for d, i in enumerate(index)]]

    return recipe_for(result, Dag((source, *tables.values()), (te.compute(result.shape, element),)), [whole, *values])


def worth_keeping(recipes: Iterable[Recipe], graph: Graph) -> tuple[Recipe, ...]:
    """Those of its constants that have grown, or whose sources serve for something else too."""
    held = {id(value.data) for value in graph.values.values()}
    used = [recipe for recipe in recipes if id(recipe.result.data) in held]
    uses = Counter([*graph.values, *(source.name for recipe in used for source in recipe.sources)])
    return tuple(
        recipe
        for recipe in used
        if recipe.result.bytes >= _LEAST_GROWTH * sum(x.bytes for x in recipe.sources if uses[x.name] == 1)
    )


def _turns_on_rounding(dag: Dag) -> bool:
    """Whether compiled code, which may differ from folding in a last bit, could get another whole number."""
    nodes = (node for stage in dag.stages for node in walk(stage.expressions()))
    on_floats = [node for node in nodes if isinstance(node, Op) and node.args[0].dtype.is_float]
    return any(x.code in _INEXACT for x in on_floats) and any(
        x.code in _STEPS or not x.dtype.is_float for x in on_floats
    )
