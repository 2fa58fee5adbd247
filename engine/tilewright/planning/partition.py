"""From a graph of nodes to a graph of kernels: fusion, then layouts, then views."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from tilewright.errors import UserError
from tilewright.graph import LAYOUTS, Graph, Kernel, KernelGraph, Node, holder_of, is_reshape, output_layout
from tilewright.graph.caches import cache_layouts, without_base
from tilewright.graph.fusion import fuse, passing_copies
from tilewright.graph.joins import join_of, joining_layouts
from tilewright.graph.operators.packed import INT8, has_packed_product, with_rows_rounded
from tilewright.graph.reciprocals import with_reciprocals
from tilewright.memory.copies import can_be_runs, copied_runs
from tilewright.schedule import Affine, AffineForms, joined
from tilewright.targets import Target
from tilewright.tensor import INDEX, Dag, Load, Tensor, Workload, is_heavy, symbols_in
from tilewright.tensor.layout import Layout
from tilewright.variants.dots import with_ranges_stated
from tilewright.variants.sensitivity import with_sensitive_sums_marked

__all__ = ["LAYOUTS", "partition", "partition_for"]


@dataclass(frozen=True)
class _Group:
    """The nodes of one kernel, as one DAG, and the values that its inputs stand for."""

    nodes: Sequence[Node]
    dag: Dag
    inputs: tuple[str, ...]
    name: str = ""

    @property
    def values(self) -> tuple[str, ...]:
        return (*self.inputs, *self.nodes[-1].outputs)

    def stored(self, layouts: Mapping[str, Layout | None]) -> "_Group":
        own = {x: layouts.get(n) for x, n in zip((*self.dag.inputs, *self.dag.outputs), self.values, strict=True)}
        dag = self.dag.rebuilt(lambda old, new: replace(new, layout=own[old]) if own.get(old) else new)
        return replace(self, dag=dag)


def partition(
    graph: Graph, layout: str = LAYOUTS[0], *, chains: bool = True, joins: bool = True, rounded: bool = False
) -> KernelGraph:
    """With `joins`, channels lie in blocks where that spares a concatenation its kernel.

    If `rounded`, products with packed weights round their rows to int8.
    """
    if layout not in LAYOUTS:
        raise UserError(f"'{layout}' is not a layout policy; choose one of {', '.join(LAYOUTS)}")
    row_major = {*graph.results, *(state.updated for state in graph.states)}
    caches = cache_layouts(graph)
    layouts: dict[str, Layout | None] = dict(caches)
    fused = fuse(with_sensitive_sums_marked(graph), chains=chains)
    passing, passed = passing_copies(graph, fused) if chains else (), dict[str, Sequence[Node]]()
    groups, views = list[_Group](), dict[str, str]()
    for own in fused:
        alone = _composed(graph, own)
        taken = dict.fromkeys(copy for name in alone.inputs for copy in passed.get(name, ()))
        group = _composed(graph, [*taken, *own]) if taken else alone
        dag, inputs, last = group.dag, group.inputs, own[-1]
        # What is copied to the caller has a length that is fixed, so an output that varies needs its kernel.
        may_be_view = len(inputs) == 1 and not (dag.symbols and last.outputs[0] in row_major)
        may_be_view = may_be_view and inputs[0] not in caches and not last.overwrites
        if may_be_view and layouts.get(inputs[0]) is None and not dag.inputs[0].constant and _is_view(dag):
            views[last.outputs[0]] = views.get(inputs[0], inputs[0])
            continue
        if all(tensor.size == 1 for tensor in dag.outputs[1:]) and last.outputs[0] not in row_major:
            given = [None if name in caches else layouts.get(name) for name in alone.inputs]
            layouts.setdefault(last.outputs[0], output_layout(alone.dag, given, layout))
        if last in passing and (dag.symbols or not copied_runs(Workload.of(group.stored(layouts).dag))):
            passed[last.outputs[0]] = group.nodes
        else:
            main = max(own, key=lambda node: (any(map(is_heavy, node.dag.stages)), node.dag.flops))
            groups.append(replace(group, name=main.name))
    if joins:
        layouts |= _joining_layouts(groups, layouts, {*row_major, *views.values()})
    workloads: dict[Workload, Workload] = {}
    kernels = (_kernel(graph, group, layouts, rounded=rounded) for group in groups)
    shared = (replace(x, workload=workloads.setdefault(x.workload, x.workload)) for x in kernels)
    return KernelGraph(graph, tuple(shared), views, layout)


def partition_for(target: Target, graph: Graph, layout: str) -> KernelGraph:
    traits = target.backend
    return partition(
        graph, layout, chains=traits.has_caches, joins=traits.wide_vectors, rounded=target.precision == INT8
    )


def _joining_layouts(
    groups: Sequence[_Group], layouts: Mapping[str, Layout | None], row_major: Set[str]
) -> Mapping[str, Layout]:
    free = {name for group in groups for name in group.nodes[-1].outputs if name in layouts} - row_major
    free -= {name for x in groups if x.nodes[-1].overwrites or has_packed_product(x.dag) for name in x.values}
    copies = (x for x in groups if len(x.inputs) > 1 and free.issuperset(x.values) and can_be_runs(x.dag))
    return joining_layouts(filter(None, (join_of(x.stored(layouts).dag, x.values) for x in copies)))


def _kernel(graph: Graph, group: _Group, layouts: Mapping[str, Layout | None], *, rounded: bool) -> Kernel:
    nodes, last, held = group.nodes, group.nodes[-1], _size_inputs(group.nodes)
    dag = with_rows_rounded(group.dag) if rounded else group.dag
    dag = with_reciprocals(with_ranges_stated(dag, [graph.values[name].data for name in group.inputs]))
    dag = replace(group, dag=dag).stored(layouts).dag
    inputs = (*group.inputs, *(holder_of(x.symbol) for x in held if x.symbol))
    workload = Workload.of(Dag((*dag.inputs, *held), dag.outputs) if held else dag)
    names = tuple(node.name for node in nodes)
    return Kernel(group.name, names, workload, inputs, last.outputs, last.guard, last.failure, last.overwrites)


def _composed(graph: Graph, nodes: Sequence[Node]) -> _Group:
    tensors: dict[str, Tensor] = {}
    inputs: list[str] = []
    for node in nodes:
        for name in node.inputs:
            if name not in tensors:
                value = graph.values[name]
                tensors[name] = Tensor(name, value.shape, (value.dtype,), constant=value.data is not None)
                inputs.append(name)
        tensors.update(zip(node.outputs, node.dag.called_on([tensors[name] for name in node.inputs]), strict=True))
    dag = Dag(*(tuple(tensors[name] for name in names) for names in (inputs, nodes[-1].outputs)))
    if overwritten := nodes[-1].overwrites:
        return _Group(nodes, without_base(dag), tuple(name for name in inputs if name != overwritten))
    return _Group(nodes, dag, tuple(inputs))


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
