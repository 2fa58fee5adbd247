"""Float16 and bfloat16 are storage: what nodes compute stays float32 until it leaves the model.

Inputs, weights, outputs and states keep their types, and so do plain copies of them. ONNX's `Cast` to a half-width type
rounds for outputs, copies, comparisons and further casts. Arithmetic reads its value unrounded, as in ONNX Runtime.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tilewright.graph.model import Graph, Node
from tilewright.graph.operators.elementwise import arithmetic_type, cast, elementwise
from tilewright.tensor import Dag, DType, te
from tilewright.tensor.expr import Const, Earlier, Expr, Load, Op, Opcode, Partial, Scan, Scatter, Tensor, rewrite, walk

_CASTS = ("Cast", "CastLike")


def with_halves_widened(graph: Graph) -> Graph:
    """May leave nodes that nothing reads."""
    values, nodes, renamed = dict(graph.values), list[Node](), dict[str, str]()
    leaving = {*graph.outputs, *(state.updated for state in graph.states)}
    unrounded: dict[str, str] = {}
    for node in graph.nodes:
        inputs = tuple(renamed.get(name, name) for name in node.inputs)
        dag, conversions = widened_dag(node.dag, [values[name].dtype for name in inputs]), []
        if node.op_type in _CASTS and dag.outputs[0].dtype.is_half:
            (name,), single = node.outputs, elementwise(lambda x: x, *dag.inputs, dtype=DType.FLOAT32, name="cast")
            own = unrounded[name] = _unused(f"{name}#wide", values)
            values[own] = replace(values[name], name=own, dtype=DType.FLOAT32)
            nodes.append(replace(node, name=own, inputs=inputs, outputs=(own,), dag=Dag(dag.inputs, (single,))))
        elif not unrounded.keys().isdisjoint(inputs) and dag.outputs[0].dtype is not node.dag.outputs[0].dtype:
            inputs = tuple(unrounded.get(name, name) for name in inputs)
            dag = widened_dag(node.dag, [values[name].dtype for name in inputs])
        for name, result in zip(node.outputs, dag.outputs, strict=True):
            if result.dtype is not (stored := values[name].dtype):
                own = renamed[name] = _unused(f"{name}#wide", values) if name in leaving else name
                values[own] = replace(values[name], name=own, dtype=result.dtype)
                if name in leaving:
                    source = te.placeholder(result.shape, result.dtype, own)
                    narrowing = Dag((source,), (cast(source, stored),))
                    conversions.append(Node(own, "Cast", (own,), (name,), narrowing, node.guard, origin=node.origin))
        outputs = tuple(renamed.get(name, name) for name in node.outputs)
        nodes += [replace(node, inputs=inputs, outputs=outputs, dag=dag), *conversions]
    return replace(graph, values=values, nodes=tuple(nodes))


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}'", taken) if name in taken else name


def widened_dag(dag: Dag, dtypes: Sequence[DType]) -> Dag:
    """One node's DAG without its roundings to half width, on inputs of these types."""
    if not any(dtype.is_half for tensor in dag.tensors for dtype in tensor.dtypes):
        return dag
    given = dict(zip(dag.inputs, dtypes, strict=True))
    operations = (node for stage in dag.stages for node in walk(stage.expressions()) if isinstance(node, Op))
    needs_bits = any(node.code is Opcode.BITCAST and node.args[0].dtype.is_half for node in operations)
    if needs_bits or dag.outputs[0].is_in_place:
        inputs = tuple(replace(tensor, dtypes=(dtype,)) for tensor, dtype in given.items())
        return Dag(inputs, dag.called_on([cast(new, old.dtype) for new, old in zip(inputs, given, strict=True)]))
    rule = partial(_widened, [tensor for tensor in dag.inputs if not tensor.dtype.is_half])

    def change(original: Tensor, stage: Tensor) -> Tensor:
        if original in given:
            return stage if given[original] is stage.dtype else replace(stage, dtypes=(given[original],))
        expressions = rewrite(stage.expressions(), rule)
        match stage.body:
            case Expr():
                return replace(stage, body=expressions[0], dtypes=(expressions[0].dtype,))
            case Scatter(combine=combine):
                stage = replace(stage, body=replace(stage.body, combine=_single(rewrite([combine], rule)[0])))
        if isinstance(stage.body, Scan | Scatter | Earlier):
            expressions = tuple(map(_single, expressions))
        return replace(stage.with_expressions(expressions), dtypes=tuple(map(arithmetic_type, stage.dtypes)))

    return dag.rebuilt(change)


def _widened(never_half: Collection[Tensor], node: Expr) -> Expr:
    match node:
        case Load(tensor, indices, field) if tensor.dtypes[field] is not node.dtype:
            return tensor.load(indices, field)
        case Partial():
            return replace(node, dtype=arithmetic_type(node.dtype))
        case Op(Opcode.CAST, (Load(tensor),)) if tensor in never_half:
            return node
        case Op(Opcode.CAST, (source,), goal) if source.dtype is DType.FLOAT32:
            return source.astype(arithmetic_type(goal))
        case Op(Opcode.SELECT | Opcode.PICK as code, (choice, *options)) if any(
            x.dtype is not node.dtype for x in options
        ):
            return Op(code, (choice, *map(_single, options)), DType.FLOAT32)
    return node


def _single(value: Expr) -> Expr:
    dtype = arithmetic_type(value.dtype)
    return Const(value.value, dtype) if isinstance(value, Const) else value.astype(dtype)
