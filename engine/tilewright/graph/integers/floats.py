"""Which of a graph's nodes compute in floats, and why."""

from collections.abc import Sequence

from tilewright.graph.model import Graph, Node
from tilewright.tensor import Expr, Op, Opcode, Tensor, is_constant, walk

FLOAT_CAUSE = "in floats since"
"""The attribute of a node for which integers were tried."""
_NAMED = 5
_COPIES = (Opcode.SELECT, Opcode.PICK, Opcode.BITCAST)


def uses_floats(node: Node) -> bool:
    """Whether it does more with them than copy them."""
    stages = [stage for stage in node.dag.stages if not is_constant(stage)]
    roots = [x for stage in stages for x in (*stage.expressions(), *_combiners(stage))]
    operations = (x for x in walk(roots) if isinstance(x, Op) and x.code not in _COPIES)
    return any(y.dtype.is_float for x in operations for y in (x, *x.args))


def _combiners(stage: Tensor) -> tuple[Expr, ...]:
    """A scatter has one, and a reduction one for each value."""
    found = getattr(stage.body, "combine", ())
    return found if isinstance(found, tuple) else (found,)


def float_causes(graph: Graph) -> dict[str, list[str]]:
    """Each cause, with the names of the nodes that it keeps in floats: all that pass floats to one another."""
    floats = {name for name, value in graph.values.items() if value.dtype.is_float and value.data is None}
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.get(name, name)) != name:
            leaders[name] = name = leaders.get(above, above)
        return name

    for node in graph.nodes:
        for name in floats.intersection((*node.inputs, *node.outputs)):
            leaders[leader(name)] = leader(node.outputs[0])
    reasons: dict[str, str] = {}
    for kind, names in (
        ("input", graph.inputs),
        ("output", graph.outputs),
        ("state", [x.current for x in graph.states]),
    ):
        for name in filter(floats.__contains__, names):
            reasons.setdefault(leader(name), f"{kind} '{name}' is {graph.values[name].dtype}")
    for node in graph.nodes:
        if cause := node.attributes.get(FLOAT_CAUSE):
            reasons.setdefault(
                leader(node.outputs[0]), f"node '{node.name}' ({node.op_type}) needs floats, since {cause}"
            )
    found: dict[str, list[str]] = {}
    for node in filter(uses_floats, graph.nodes):
        reason = reasons.setdefault(leader(node.outputs[0]), f"node '{node.name}' ({node.op_type}) is not quantised")
        found.setdefault(reason, []).append(node.name)
    return found


def floats_text(cause: str, nodes: Sequence[str]) -> str:
    names = ", ".join(f"'{name}'" for name in nodes[:_NAMED])
    more = f" and {len(nodes) - _NAMED} more" * (len(nodes) > _NAMED)
    return f"{cause[0].upper()}{cause[1:]}. That leaves floats to software in {names}{more}."
