"""Having nodes read a cache where it lies, so that no call copies it.

k = Mul(Transpose(Expand(cache[:filled])), s); MatMul(q, k)   ->   s * sum(q[h, t, d] * cache[h // 3, p, d])
"""

from dataclasses import replace
from typing import NamedTuple

from tilewright.graph.model import Graph, Node
from tilewright.graph.pruning import dag_of, pruned
from tilewright.tensor import Const, Contraction, Expr, Load, Op, Opcode, Tensor, rewrite, substitute, te, walk


class _View(NamedTuple):
    """Each element is `factor` times what `tensor` loads from a cache, and perhaps converts."""

    tensor: Tensor
    factor: float = 1.0
    margins: tuple[int, ...] = ()

    def at(self, load: Load) -> Expr:
        if not isinstance(self.tensor.body, Expr):
            return self.tensor[load.indices]
        return substitute([self.tensor.body], dict(zip(self.tensor.axes, load.indices, strict=True)))[0]


def with_caches_read_in_place(graph: Graph) -> Graph:
    values = (graph.values[state.updated] for state in graph.caches)
    views = {x.name: _View(te.placeholder(x.shape, x.dtype, x.name)) for x in values}
    nodes = []
    for node in graph.nodes:
        if views.keys().isdisjoint(node.inputs):
            nodes.append(node)
            continue
        if view := _as_view(node, views):
            views[node.outputs[0]] = view
        nodes.append(_reading(node, views))
    return pruned(replace(graph, nodes=tuple(nodes)))


def _as_view(node: Node, views: dict[str, _View]) -> _View | None:
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        return None
    source = views[node.inputs[0]]
    known = {node.dag.inputs[0]: source._replace(margins=(*source.margins, *node.margins))}
    for stage in node.dag.stages:
        match stage.body:
            case Op(Opcode.MUL, (body, Const(factor))) | Op(Opcode.MUL, (Const(factor), body)):
                pass
            case Op(Opcode.DIV, (body, Const(divisor))) if divisor:
                factor = 1 / divisor
            case Expr() as body:
                factor = 1
            case _:
                return None
        load = body.args[0] if isinstance(body, Op) and body.code is Opcode.CAST else body
        if not isinstance(load, Load) or not stage.dtype.is_float or len(stage.loads()) > 1:
            return None
        under = known[load.tensor]
        moved = replace(stage, body=under.at(load).astype(stage.dtype))
        known[stage] = _View(moved, under.factor * factor, under.margins)
    return known[node.dag.outputs[0]]


def _reading(node: Node, views: dict[str, _View]) -> Node:
    """The node, with loads of caches in place of those of their views."""
    names = dict(zip(node.dag.inputs, node.inputs, strict=True))
    own = {tensor: views[name] for tensor, name in names.items() if name in views}

    def change(original: Tensor, stage: Tensor) -> Tensor:
        if isinstance(stage.body, Load) and stage.body.tensor in own and original not in node.dag.outputs:
            under = own[stage.body.tensor]
            own[stage] = under._replace(tensor=replace(stage, body=under.at(stage.body)))
            return stage
        factors = [own[x.tensor].factor for x in walk(stage.expressions()) if isinstance(x, Load) and x.tensor in own]
        product = Contraction.of(stage)
        outside = factors[0] if len(factors) == 1 and product and product.multiplies else None

        def direct(x: Expr) -> Expr:
            if not isinstance(x, Load) or (view := own.get(x.tensor)) is None:
                return x
            return view.at(x) if outside or view.factor == 1 else (view.at(x) * view.factor).astype(x.dtype)

        new = stage.with_expressions(rewrite(stage.expressions(), direct)) if factors else stage
        return te.compute(new.shape, lambda *i: new[i] * outside, "scale") if outside and outside != 1 else new

    dag = dag_of(node.dag.rebuilt(change).outputs)
    margins = dict.fromkeys([*node.margins, *(margin for view in own.values() for margin in view.margins)])
    return replace(node, dag=dag, inputs=tuple(names.get(x, x.name) for x in dag.inputs), margins=tuple(margins))
