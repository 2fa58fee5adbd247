"""Builds a graph from tensor expressions, folding what is constant and dropping what is unused.

builder = GraphBuilder("model")
x = builder.input("x", (1, 8), DType.FLOAT32)
(y,) = builder.add("negate", "Neg", {"y": elementwise(operator.neg, builder.read(x))})
graph = builder.finish({"y": y})
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from tilewright.graph.evaluate import evaluate_values
from tilewright.graph.folding import Folding, with_scalars_inlined
from tilewright.graph.formulas import as_size, extremes, form_of
from tilewright.graph.halves import with_halves_widened
from tilewright.graph.limits import MAX_ELEMENTS, MAX_NODES, BoundTooWide, LimitExceeded, check_shape
from tilewright.graph.model import (
    FOUND_SIZES,
    GIVEN_SIZES,
    Failure,
    Graph,
    Node,
    Quantization,
    StateVariable,
    Value,
    holder_of,
)
from tilewright.graph.pruning import dag_of, pruned, tensors_under
from tilewright.graph.recipes import worth_keeping
from tilewright.graph.size_ledger import NO_WISHES, SizeLedger, SizeWishes, met, passes, size_name
from tilewright.graph.spans import Spans
from tilewright.graph.symbolic import size_tensor, worked_out
from tilewright.tensor import (
    INDEX,
    Array,
    Dag,
    DType,
    Expr,
    Size,
    Symbol,
    Tensor,
    as_expr,
    greatest_of,
    symbols_in,
    te,
    whole,
)
from tilewright.tensor.conditions import collecting


class Irregular(Exception):
    """A loop's body needs more of an iteration than its data, so stand-ins will not do."""


class GraphBuilder:
    """Names are kept where they are free, and get a suffix where they are taken."""

    def __init__(self, name: str, wishes: SizeWishes = NO_WISHES) -> None:
        self.name, self.wishes = name, wishes
        self.guard: Tensor | None = None
        """The boolean scalar under which nodes are being added."""
        self.origin: int | None = None
        """The file's node that is being read."""
        self.values: dict[str, Value] = {}
        self.nodes: dict[str, Node] = {}
        self.inputs: list[str] = []
        self._states: list[StateVariable] = []
        self._placeholders: dict[Value, Tensor] = {}
        self._sources: dict[Tensor, Value] = {}
        self._suffixes: Counter[str] = Counter()
        self.folding = Folding()
        self.sizes = SizeLedger()
        self._forms: dict[Value, Array] = {}
        """The elements of values that are made from sizes and constants alone."""
        self._computed: dict[object, int] = {}
        """The sizes that kernels compute, by their formulas."""
        self.makers: dict[str, Node] = {}
        self.spans = Spans(self.values, self.makers)
        self._samples: dict[str, Array] = {}
        self._is_standing_in = False
        self.random_uses: Counter[int | None] = Counter()
        """How often each of the file's nodes that has a seed has drawn, and under None all the others."""

    def size(self, name: str, least: int, most: int, typical: int | None = None) -> int:
        """A size that the caller gives with each call. Only an input's dimension may be one."""
        if least == most:
            return least
        symbol = self.sizes.add(name, least, most, typical, is_often_least=name == self.wishes.often_least)
        self.sizes.given.append(symbol)
        self._reserve(symbol, None)
        return Size.of(symbol)

    def size_from_data(
        self, name: str, count: Tensor, most: int, typical: int | None = None, least: int = 0, over: Failure = "bound"
    ) -> int:
        """The one integer that a tensor holds, as a size. In a branch that is not taken, it is `least`.

        A call in which it is not in `least..most` ends with a status.
        """
        dag = dag_of([count])
        if all(self.formulas(tensor) is not None for tensor in dag.inputs):
            count = self.emit(f"{name}:count", "Size", count)
            if (known := self.elements(count)) is not None:
                return whole(known.item())
        if self._is_standing_in:
            raise Irregular
        number = count[[0] * count.rank].astype(INDEX if INDEX.holds(count.dtype) else DType.INT64)
        if (most := max(most, least + 1)) - min(least, 0) + 2 > MAX_ELEMENTS:
            raise BoundTooWide(f"node '{name}' may find a size of {most:,}, beyond 32 bits; give a smaller --max-size")
        # Above the range, it is a result that has outgrown its bound; below, it is no size, which the next node tells.
        held = te.checked(te.maximum(number, least - 1) - (least - 1), most - least + 2) + (least - 1)
        held = te.select(self.guard[[0] * self.guard.rank], held, least) if self.guard else held
        with self.guarded(None), self.operator(name):
            tested = self.tested(f"{name}:count", held, over)
        symbol = self.sizes.add(size_name(name), least, most, typical)
        self._reserve(symbol, self.source(tested))
        return Size.of(symbol)

    def size_from_formula(self, name: str, formula: Expr) -> int:
        """An integer expression of other sizes, as a size. If it has no such form, a kernel computes it."""
        if (form := form_of(formula)) in self._computed:
            return self._computed[form]
        if (size := as_size(formula)) is None:
            least, most, typical = extremes(formula)
            base = min(least, 0)
            with self.guarded(None), self.operator(name):
                held = self.emit(f"{name}:count", "Size", te.compute((), lambda: formula.astype(INDEX) - base, "count"))
            symbol = self.sizes.add(size_name(name), least - base, max(most, least + 1) - base, typical - base)
            self._reserve(symbol, self.source(held))
            size = Size.of(symbol) + base
        return self._computed.setdefault(form, size)

    def steps_between(self, name: str, start: Any, limit: Any, delta: Any, dtype: DType) -> int:
        """The length of a range of this type, whose ends and step are numbers, sizes or formulas."""
        ends = start, limit, delta
        if not any(isinstance(x, Expr) or (isinstance(x, float) and not x.is_integer()) for x in ends):
            count = -((whole(start) - whole(limit)) // whole(delta))
        elif any(isinstance(x, Size | Expr) for x in ends):
            start, limit, delta = (as_expr(x, dtype).astype(DType.FLOAT64) for x in ends)
            count = self.size_from_formula(name, te.ceil((limit - start) / delta).astype(INDEX))
        else:
            count = ceil((limit - start) / delta)
        return greatest_of(count, 0)

    def is_given(self, size: int) -> bool:
        """Whether the inputs' ranges decide it, with no kernel's help."""
        return all(symbol in self.sizes.given for symbol in symbols_in([size]))

    def tested(self, name: str, scalar: Expr, failure: Failure) -> Tensor:
        """A node of its own, for a scalar with a check that means this."""
        tensor = self.emit(name, "Size", te.compute((), lambda: scalar, "test"))
        if node := self.makers.get(tensor.name):
            self.nodes[node.name] = replace(node, failure=failure)
        return tensor

    def sample(self, value: Value) -> Array:
        """Its data in the call that the wishes have the inputs of."""
        if self._is_standing_in:
            raise Irregular
        arrays = self._samples = self._samples or dict(self.wishes.samples or {})
        graph = self.so_far([value.name])
        new = tuple(node for node in graph.nodes if not all(name in arrays for name in node.outputs))
        arrays |= evaluate_values(replace(graph, nodes=new), arrays)
        arrays.pop(FOUND_SIZES, None)
        return arrays[value.name]

    def _reserve(self, symbol: Symbol, source: Value | None) -> None:
        """The place of the node that tests it, which `finish` fills once every condition is known."""
        name = holder_of(symbol)
        self.values[name] = Value(name, (), INDEX)
        self.nodes[name] = Node(name, "Size", (source.name if source else GIVEN_SIZES,), (name,), Dag((), ()))

    @contextmanager
    def operator(self, name: str) -> Iterator[None]:
        """The conditions on sizes that are stated inside belong to the nodes that are added there."""
        outer, self.sizes.stated = self.sizes.stated, []
        try:
            with collecting(self.sizes.stated, self.wishes.zeros):
                yield
            self._take_conditions(name)
        finally:
            self.sizes.stated = outer

    def _take_conditions(self, name: str) -> None:
        """Those in a branch hold only if it is taken, so a node tests them there, and guards what follows."""
        if self._is_standing_in:
            return
        new = self.sizes.newly_stated(name, is_certain=self.guard is None)
        if new and self.guard is not None:
            taken = self.guard[[0] * self.guard.rank]
            dag = dag_of([te.compute((), lambda: taken & passes(~taken | met(new)), "fits")])
            value, label = self._value(f"{name}:fits", (), DType.BOOL), self._free(f"{name}:fits", self.nodes)
            self.nodes[label] = Node(label, "Size", (self.guard.name,), (value.name,), dag, failure="size")
            self.guard = self.read(value)

    def input(self, name: str, shape: Sequence[int], dtype: DType, quantization: Quantization | None = None) -> Value:
        value = replace(self._value(name, shape, dtype), quantization=quantization)
        self.values[value.name] = value
        self.inputs.append(value.name)
        return value

    def constant(self, name: str, data: Array) -> Value:
        """A constant that the file stores."""
        self.folding.allow_for(data)
        return self._value(name, data.shape, DType.of(data), data)

    def state(self, name: str, initial: Array) -> Value:
        """A value that lives between calls. Pass its last contents to `update`."""
        return self._value(name, initial.shape, DType.of(initial))

    def stand_in(self, name: str, shape: Sequence[int], dtype: DType) -> Tensor:
        """The placeholder of a value that nothing computes."""
        return self.read(self._value(name, shape, dtype))

    def update(self, current: Value, updated: Value, initial: Array, axis: int | None = None) -> None:
        """Makes `updated` the contents of the state `current` in the next call. A cache has an `axis`."""
        self._states.append(StateVariable(current.name, updated.name, initial, axis))

    def read(self, value: Value) -> Tensor:
        """The placeholder through which expressions read a value."""
        if value not in self._placeholders:
            tensor = te.placeholder(value.shape, value.dtype, value.name, constant=value.data is not None)
            self._placeholders[value], self._sources[tensor] = tensor, value
        return self._placeholders[value]

    def table(self, data: Array, name: str = "table") -> Tensor:
        """The placeholder of a constant that an operator has worked out."""
        self.folding.take_room(name, data.nbytes)
        return self.read(self._value(name, data.shape, DType.of(data), data))

    def source(self, placeholder: Tensor) -> Value:
        return self._sources[placeholder]

    def data(self, tensor: Tensor | None) -> Array | None:
        """The contents, if the tensor is the placeholder of a constant."""
        return self._sources[tensor].data if tensor in self._sources else None

    def elements(self, tensor: Tensor | None) -> Array | None:
        """As `data`, or an array of objects for a tensor that is made from sizes: those are numbers and sizes."""
        found = self.formulas(tensor)
        if tensor is None or found is None or found.dtype != object or not any(isinstance(x, Expr) for x in found.flat):
            return found
        if tensor.dtype.is_float:
            return None
        sizes = [self.size_from_formula(tensor.name, x) if isinstance(x, Expr) else x for x in found.flat]
        return np.array(sizes, object).reshape(found.shape)

    def formulas(self, tensor: Tensor | None) -> Array | None:
        """As `elements`, with an expression of sizes for each that is no size itself."""
        value = self._sources.get(tensor) if tensor else None
        return self._forms.get(value, value.data) if value else None

    @contextmanager
    def guarded(self, condition: Tensor | None) -> Iterator[None]:
        """Nodes added inside run only if `condition`, which must imply any enclosing guard, is true."""
        outer, self.guard = self.guard, condition
        try:
            yield
        finally:
            self.guard = outer

    @contextmanager
    def standing_in(self, name: str, forms: Iterable[tuple[Sequence[int], DType]]) -> Iterator[list[Tensor]]:
        """Placeholders of these shapes and types that nothing computes.

        The nodes that are added meanwhile are the caller's to use, and so is the testing of their conditions.
        """
        outer, self._is_standing_in = self._is_standing_in, True
        try:
            yield [self.stand_in(name, *form) for form in forms]
        finally:
            self._is_standing_in = outer

    def emit(self, name: str, op_type: str, tensor: Tensor, **attributes: str) -> Tensor:
        """Makes a tensor a value of its own, folded if it is constant, and gives that value's placeholder."""
        return self.read(self.add(name, op_type, {name: tensor}, attributes)[0])

    def add(
        self, name: str, op_type: str, outputs: Mapping[str, Tensor], attributes: Mapping[str, str] | None = None
    ) -> list[Value]:
        """A value for each output. Outputs that share stages make one node, and a placeholder gives its own value."""
        computed = {label: tensor for label, tensor in outputs.items() if tensor not in self._sources}
        made: dict[str, Value] = {}
        for group in _groups(computed):
            made.update(zip(group, self._add_node(name, op_type, group, attributes or {}), strict=True))
        return [made.get(label) or self._sources[tensor] for label, tensor in outputs.items()]

    def finish(self, outputs: Mapping[str, Value], quantization: Mapping[str, Quantization] | None = None) -> Graph:
        """The graph of what the outputs and states need. Both mappings are keyed on the outputs' names."""
        names = [self._named(name, value).name for name, value in outputs.items()]
        for label, name in zip(outputs, names, strict=True):
            if quantization and label in quantization:
                self.values[name] = replace(self.values[name], quantization=quantization[label])
        graph = pruned(with_halves_widened(self.so_far(names)))
        return replace(graph, recipes=worth_keeping(self.folding.recipes.values(), graph))

    def so_far(self, outputs: Sequence[str]) -> Graph:
        """The graph of these values and the states."""
        nodes = tuple(self.nodes.values())
        graph = Graph(self.name, self.values, nodes, tuple(self.inputs), tuple(outputs), tuple(self._states))
        return pruned(self.sizes.completed(graph))

    def _named(self, name: str, value: Value) -> Value:
        if value.name == name and not (value.varies and name in self.inputs):
            return value
        return self.add(name, "Identity", {name: _copy(self.read(value))})[0]

    def _add_node(
        self, name: str, op_type: str, outputs: Mapping[str, Tensor], attributes: Mapping[str, str]
    ) -> list[Value]:
        results: list[Tensor] = []
        for tensor in outputs.values():
            results.append(_copy(tensor) if tensor in results or len(tensor.dtypes) > 1 else tensor)
        dag = dag_of(results)
        for stage in dag.stages:
            check_shape(f"a tensor of node '{name}'", stage.shape)
        self._take_conditions(name)
        forms, sources = self._worked_out(dag), list(map(self.source, dag.inputs))
        if forms is not None and any(isinstance(x, Size | Expr) for form in forms for x in form.flat):
            results = [size_tensor(form, tensor.dtype) for form, tensor in zip(forms, results, strict=True)]
            dag = dag_of(results)
        elif forms is not None:
            arrays = (form.astype(tensor.dtype.numpy) for form, tensor in zip(forms, results, strict=True))
            return list(map(self._folded_value, outputs, results, arrays))
        elif (folded := self.folding.folded(name, dag, sources, is_guarded=self.guard is not None)) is not None:
            values = list(map(self._folded_value, outputs, results, folded))
            self.folding.note_recipe(values[0], dag, sources)
            return values
        if len(self.nodes) >= MAX_NODES:
            raise LimitExceeded(f"the model has more than {MAX_NODES:,} nodes, which is the limit; cut it into parts")
        dag = with_scalars_inlined(dag, list(map(self.data, dag.inputs)))
        values = [self._value(label, tensor.shape, tensor.dtype) for label, tensor in outputs.items()]
        name = self._free(name, self.nodes)
        inputs = tuple(self._sources[tensor].name for tensor in dag.inputs)
        guard = self.guard.name if self.guard else None
        made = tuple(value.name for value in values)
        margins = tuple(dict.fromkeys(condition.margin for condition in self.sizes.stated))
        self.nodes[name] = Node(name, op_type, inputs, made, dag, guard, attributes, self.origin, margins)
        self.makers.update(dict.fromkeys(made, self.nodes[name]))
        self._forms.update(zip(values, forms or (), strict=False))
        return values

    def _worked_out(self, dag: Dag) -> list[Array] | None:
        """The outputs' elements, if they follow from sizes that vary and from constants."""
        if not dag.symbols and self._forms.keys().isdisjoint(map(self.source, dag.inputs)):
            return None
        inputs = [x for x in map(self.formulas, dag.inputs) if x is not None]
        is_possible = len(inputs) == len(dag.inputs) and all(tensor.size for tensor in dag.outputs)
        return worked_out(dag, inputs) if is_possible else None

    def _folded_value(self, name: str, tensor: Tensor, data: Array) -> Value:
        with np.errstate(over="ignore"):
            value = self._value(name, data.shape, tensor.dtype, data.astype(tensor.dtype.numpy, copy=False))
        if data is not value.data:
            self.folding.unrounded[value] = data
        return value

    def _value(self, name: str, shape: Sequence[int], dtype: DType, data: Array | None = None) -> Value:
        check_shape(f"tensor '{name}'", shape)
        name = self._free(name, self.values)
        self.values[name] = Value(name, tuple(map(whole, shape)), dtype, data)
        return self.values[name]

    def _free(self, wanted: str, taken: Collection[str]) -> str:
        name = wanted
        while not name or name in taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}#{self._suffixes[wanted]}"
        return name


def _groups(outputs: Mapping[str, Tensor]) -> list[Mapping[str, Tensor]]:
    """One group for each output if no two share a stage, and otherwise one for all."""
    if len(outputs) == 1:
        return [outputs]
    stages = [stage for tensor in outputs.values() for stage in tensors_under([tensor]) if stage.body is not None]
    return [outputs] if len(set(stages)) < len(stages) else [{label: tensor} for label, tensor in outputs.items()]


def _copy(tensor: Tensor) -> Tensor:
    return te.compute(tensor.shape, lambda *i: tensor[i], "copy")
