"""From a graph of nodes to a graph of kernels: fusion, then layouts, then views."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import UserError
from tilewright.graph import LAYOUTS, Graph, Kernel, KernelGraph, Node, holder_of, is_reshape, output_layout
from tilewright.graph.caches import cache_layouts, without_base
from tilewright.graph.fusion import fuse
from tilewright.graph.operators.packed import INT8, with_rows_rounded
from tilewright.graph.reciprocals import with_reciprocals
from tilewright.schedule import Affine, AffineForms, joined
from tilewright.targets import Target
from tilewright.tensor import INDEX, Dag, Load, Tensor, Workload, is_heavy, symbols_in
from tilewright.tensor.layout import Layout
from tilewright.variants.dots import with_ranges_stated
from tilewright.variants.sensitivity import with_sensitive_sums_marked

__all__ = ["LAYOUTS", "partition", "partition_for"]


def partition(graph: Graph, layout: str = LAYOUTS[0], *, chains: bool = True, rounded: bool = False) -> KernelGraph:
    """If `rounded`, products with packed weights round their rows to int8."""
    if layout not in LAYOUTS:
        raise UserError(f"'{layout}' is not a layout policy; choose one of {', '.join(LAYOUTS)}")
    row_major = {*graph.results, *(state.updated for state in graph.states)}
    layouts: dict[str, Layout | None] = {}
    caches = cache_layouts(graph)
    kernels, views = [], dict[str, str]()
    workloads: dict[Workload, Workload] = {}
    for nodes in fuse(with_sensitive_sums_marked(graph), chains=chains):
        last = nodes[-1]
        dag, inputs = _composed(graph, nodes)
        if last.overwrites:
            dag, inputs = without_base(dag), tuple(name for name in inputs if name != last.overwrites)
        # What is copied to the caller has a length that is fixed, so an output that varies needs its kernel.
        may_be_view = len(inputs) == 1 and not (dag.symbols and last.outputs[0] in row_major)
        may_be_view = may_be_view and inputs[0] not in caches and not last.overwrites
        if may_be_view and layouts.get(inputs[0]) is None and not dag.inputs[0].constant and _is_view(dag):
            views[last.outputs[0]] = views.get(inputs[0], inputs[0])
            continue
        if all(tensor.size == 1 for tensor in dag.outputs[1:]) and last.outputs[0] not in row_major:
            layouts[last.outputs[0]] = output_layout(dag, [layouts.get(name) for name in inputs], layout)
        dag = with_rows_rounded(dag) if rounded else dag
        dag = with_reciprocals(with_ranges_stated(dag, [graph.values[name].data for name in inputs]))
        named = zip((*dag.inputs, *dag.outputs), (*inputs, *last.outputs), strict=True)
        stored = {tensor: caches.get(name) or layouts.get(name) for tensor, name in named}
        held = _size_inputs(nodes)
        dag, inputs = _with_layouts(dag, stored), (*inputs, *(holder_of(x.symbol) for x in held if x.symbol))
        workload = Workload.of(Dag((*dag.inputs, *held), dag.outputs) if held else dag)
        main = max(nodes, key=lambda node: (any(map(is_heavy, node.dag.stages)), node.dag.flops))
        names = tuple(node.name for node in nodes)
        workload = workloads.setdefault(workload, workload)
        kernels.append(
            Kernel(main.name, names, workload, inputs, last.outputs, last.guard, last.failure, last.overwrites)
        )
    return KernelGraph(graph, tuple(kernels), views, layout)


def partition_for(target: Target, graph: Graph, layout: str) -> KernelGraph:
    return partition(graph, layout, chains=target.backend.has_caches, rounded=target.precision == INT8)


def _composed(graph: Graph, nodes: Sequence[Node]) -> tuple[Dag, tuple[str, ...]]:
    """One DAG for the nodes, and the values that its inputs stand for."""
    tensors: dict[str, Tensor] = {}
    inputs: list[str] = []
    for node in nodes:
        for name in node.inputs:
            if name not in tensors:
                value = graph.values[name]
                tensors[name] = Tensor(name, value.shape, (value.dtype,), constant=value.data is not None)
                inputs.append(name)
        tensors.update(zip(node.outputs, node.dag.called_on([tensors[name] for name in node.inputs]), strict=True))
    return Dag(*(tuple(tensors[name] for name in names) for names in (inputs, nodes[-1].outputs))), tuple(inputs)


def _is_view(dag: Dag) -> bool:
    """Where sizes vary, the one place that each element is read from must cancel to the place that it is written to."""
    if not dag.symbols:
        return is_reshape(dag)
    (source,), result = dag.inputs, dag.outputs[0]
    if len(dag.outputs) > 1 or (source.count, source.size) != (result.count, result.size):
        return False
    index = [Affine.of(axis) for axis in result.axes]
    place, stage = joined(index, result.shape), result
    while isinstance(stage.body, Load):
        forms = AffineForms(dict(zip(stage.axes, index, strict=True)))
        index, stage = [x for x in map(forms, stage.body.indices) if x is not None], stage.body.tensor
        if len(index) < stage.rank:
            return False
    return stage is source and joined(index, source.shape) == place


def _size_inputs(nodes: Sequence[Node]) -> list[Tensor]:
    """An input for each symbol, with the margins in which it is the last."""
    symbols = list(dict.fromkeys(symbol for node in nodes for symbol in node.symbols))
    last = {x: max(symbols_in([x]), key=symbols.index) for node in nodes for x in node.margins}
    return [
        Tensor(symbol.name, (), (INDEX,), symbol=symbol, margins=tuple(x for x in last if last[x] == symbol))
        for symbol in symbols
    ]


def _with_layouts(dag: Dag, layouts: dict[Tensor, Layout | None]) -> Dag:
    return dag.rebuilt(lambda old, new: replace(new, layout=layouts[old]) if layouts.get(old) else new)
