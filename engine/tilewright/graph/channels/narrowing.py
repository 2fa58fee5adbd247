"""Rebuilding a graph with only the channels that stay. Every node and every value between nodes keeps its name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.graph.channels.constants import broadcast
from tilewright.graph.channels.sums import Edits
from tilewright.graph.channels.ties import Place, Stages, dimensions_along
from tilewright.graph.model import Graph, KeptChannels, Node, Recipe, Value, free_name
from tilewright.graph.pruning import dag_of, pruned
from tilewright.graph.recipes import recipe_of_kept, worth_keeping
from tilewright.tensor import Array, Axis, Expr, Load, Op, Opcode, Reduce, Tensor, axes_in, rewrite, te, walk


def narrowed(graph: Graph, stages: Stages, edits: Edits) -> Graph:
    changed = {stages.nodes[place.stage] for place in edits.kept}
    unchanged = {name for node in graph.nodes if node not in changed for name in node.inputs}
    staying = (x for x in graph.values.values() if x.data is None or x.name in unchanged or x.name in graph.outputs)
    narrowing = _Narrowing(stages, edits, {value.name: value for value in staying}, graph.recipes)
    nodes = tuple(narrowing.node(node) if node in changed else node for node in graph.nodes)
    graph = pruned(replace(graph, values={**graph.values, **narrowing.values}, nodes=nodes))
    return replace(graph, recipes=worth_keeping(narrowing.recipes, graph))


class _Narrowing:
    def __init__(self, stages: Stages, edits: Edits, values: dict[str, Value], recipes: Sequence[Recipe]) -> None:
        self._stages, self._constants, self._edits, self.values = stages, stages.constants, edits, values
        self._new: dict[Tensor, Tensor] = {}
        self.recipes, self._folded = list(recipes), {stages.holders.get(x.result.name): x for x in recipes}

    def node(self, node: Node) -> Node:
        dag = self._stages.dags[node]
        for stage in (stage for stage in dag.stages if not self._constants.has(stage)):
            self._new[stage] = self._narrowed(stage, self._with_offsets(stage))
            if stage in self._edits.offsets and self._bias_addition(stage) is None:
                offset = broadcast(self._constants.table(self._edits.offsets[stage], f"{node.name}/offset"), stage.axes)
                self._new[stage] = self._narrowed(stage, replace(stage, name="offset", body=stage[stage.axes] + offset))
        for name, stage in zip(node.outputs, dag.outputs, strict=True):
            holder, kept = self._stages.holders[name], self._kept(stage)
            self._new[holder] = replace(holder, shape=self._new.get(stage, stage).shape)
            own = _described(stage, {d: kept[axis] for d, axis in enumerate(stage.axes) if axis in kept})
            self.values[name] = replace(self.values[name], shape=self._new[holder].shape, kept=own)
        dag = dag_of([self._new.get(stage, stage) for stage in dag.outputs])
        return replace(node, inputs=tuple(tensor.name for tensor in dag.inputs), dag=dag)

    def _kept(self, stage: Tensor) -> dict[Axis, Array]:
        places = (Place(stage, axis) for axis in (*stage.axes, *stage.reduce_axes))
        return {place.axis: self._edits.kept[place] for place in places if place in self._edits.kept}

    def _bias_addition(self, stage: Tensor) -> Op | None:
        """The addition of a bias that alone reads the sum. It takes the offset in at no cost."""
        match [] if stage in self._stages.leaving else self._stages.reads[stage]:
            case [(reader, load)] if load.tensor is stage and load.indices == reader.axes:
                match [node for node in walk(reader.expressions()) if load in node.children()]:
                    case [Op(Opcode.ADD | Opcode.SUB, (first, bias)) as node] if first is load:
                        return node if self._constants.decide(bias) else None
        return None

    def _with_offsets(self, stage: Tensor) -> Tensor:
        sums = (load.tensor for load in stage.loads() if load.tensor in self._edits.offsets)
        biases = {node.args[0]: node for node in map(self._bias_addition, sums) if node is not None}

        def rule(node: Expr) -> Expr:
            if not (isinstance(node, Op) and isinstance(load := node.args[0], Load) and load in biases):
                return node
            offset = broadcast(self._constants.table(self._edits.offsets[load.tensor], "offset"), load.indices)
            bias = node.args[1] + offset if node.code is Opcode.ADD else offset - node.args[1]
            axes, own = [axis for axis in stage.axes if axis in axes_in(bias)], node.args[1]
            name = own.tensor.name if isinstance(own, Load) else f"{self._stages.nodes[stage].name}/offset"
            return load + self._constants.table(self._constants.over(axes, bias), name)[axes]

        return stage.with_expressions(rewrite(stage.expressions(), rule)) if biases else stage

    def _narrowed(self, original: Tensor, stage: Tensor) -> Tensor:
        kept = self._kept(original)
        axes = {axis: Axis(axis.name, len(indices)) for axis, indices in kept.items()}
        kept, done = {axes[axis]: indices for axis, indices in kept.items()}, dict[object, Tensor]()

        def rule(node: Expr) -> Expr:
            if isinstance(node, Axis):
                return axes.get(node, node)
            if not isinstance(node, Load):
                return node
            if not self._constants.has(node.tensor):
                return self._new.get(node.tensor, node.tensor).load(node.indices)
            taken = {d: indices for axis, indices in kept.items() for d in dimensions_along(node, axis)}
            if (key := (node.tensor, *((d, indices.tobytes()) for d, indices in taken.items()))) not in done:
                done[key] = self._stored(node.tensor, taken, original)
            return done[key].load(node.indices)

        stage = stage.with_expressions(rewrite(stage.expressions(), rule))
        if isinstance(stage.body, Reduce):
            stage = replace(stage, body=replace(stage.body, axes=tuple(axes.get(x, x) for x in stage.body.axes)))
        own = tuple(axes.get(axis, axis) for axis in stage.axes)
        return replace(stage, axes=own, shape=tuple(axis.length for axis in own))

    def _stored(self, tensor: Tensor, taken: Mapping[int, Array], reader: Tensor) -> Tensor:
        """A new value, with these indices of a constant."""
        name = f"{self._stages.nodes[reader].name}/{tensor.name}" if tensor.is_computed else tensor.name
        name = free_name(name, self.values)
        edited = self._edits.weights.get((reader, tensor))
        value = Value(name, tensor.shape, tensor.dtype, kept=_described(tensor, taken))
        data = value.kept_of(self._constants.of(tensor) if edited is None else edited)
        self.values[name] = replace(value, shape=data.shape, data=data)
        if edited is None and (whole := self._folded.get(tensor)):
            self.recipes += filter(None, [recipe_of_kept(self.values[name], whole)])
        return te.placeholder(data.shape, tensor.dtype, name, constant=True)


def _described(tensor: Tensor, taken: Mapping[int, Array]) -> tuple[KeptChannels, ...]:
    return tuple(KeptChannels(d, tuple(indices.tolist()), tensor.shape[d]) for d, indices in sorted(taken.items()))
