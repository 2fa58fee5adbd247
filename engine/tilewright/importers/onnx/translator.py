"""Walks ONNX graphs, subgraphs and functions, and adds each node's tensor expressions to one flat graph."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
)

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import MAX_NESTING, MAX_NODES, LimitExceeded
from tilewright.importers.onnx import (
    operators,  # noqa: F401 (importing it fills OPERATORS)
    structure,
)
from tilewright.importers.onnx.call import OPERATORS, Attributes, Call, Inputs
from tilewright.importers.onnx.file import DamagedModel, dtype_of
from tilewright.importers.onnx.schemas import Signature, signature
from tilewright.importers.onnx.translation import (
    Binding,
    Held,
    Members,
    Scope,
    Translation,
    as_tensor,
    named_tensors,
    refilled,
    tensors_in,
)
from tilewright.importers.refusals import MISFIT, AlreadyRefused, cause_of
from tilewright.tensor import Tensor

_NARROW_READERS = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Shape", "Size", "GatherBlockQuantized")


class Translator(Translation):
    def top_scope(self) -> Scope:
        model = self.file.model
        return Scope(ChainMap(_stored(model.graph)), _opsets(model.opset_import) or {"": 1})

    def read(self, scope: Scope, name: str) -> Held | None:
        if not name:
            return None
        owner = next((bindings for bindings in scope.bindings.maps if name in bindings), None)
        if owner is None:
            raise UserError(f"nothing in the model defines '{name}'")
        bound = owner[name]
        if isinstance(bound, AlreadyRefused):
            raise AlreadyRefused
        if isinstance(bound, TensorProto | SparseTensorProto):
            prefix = "" if owner is scope.bindings.maps[-1] else scope.prefix
            bound = owner[name] = self.constant(prefix + name, bound)
        return bound

    def run(self, nodes: Sequence[NodeProto], scope: Scope, outputs: Sequence[str]) -> None:
        """Binds the outputs, translating only the nodes that they need."""
        if scope.depth > MAX_NESTING:
            raise LimitExceeded(f"functions and subgraphs nest deeper than the limit of {MAX_NESTING}")
        caller = self.builder.origin
        for node in structure.needed_nodes(nodes, outputs, set(scope.bindings.maps[0])):
            self.builder.origin = self.numbers.get(id(node), caller)
            self.translated += 1
            if self.translated > MAX_NODES:
                raise structure.too_many_nodes()
            for name, result in zip(node.output, self._attempt(node, scope), strict=False):
                scope.bindings.maps[0].setdefault(name, result)
        self.builder.origin = caller

    def inner_scope(self, graph: GraphProto, outer: Scope, label: str, arguments: Sequence[Held] = ()) -> Scope:
        given = {item.name: tensor for item, tensor in zip(graph.input, arguments, strict=False)}
        bindings = outer.bindings.new_child({**_stored(graph), **given})
        return replace(outer, bindings=bindings, prefix=f"{label}/", results={}, depth=outer.depth + 1)

    def _subgraph(self, graph: GraphProto, outer: Scope, label: str, arguments: Sequence[Held]) -> list[Held]:
        scope = self.inner_scope(graph, outer, label, arguments)
        self.run(graph.node, scope, [item.name for item in graph.output])
        return [held for item in graph.output if (held := self.read(scope, item.name)) is not None]

    def _attempt(self, node: NodeProto, scope: Scope) -> Sequence[Binding]:
        try:
            return self._translate(node, scope)
        except (LimitExceeded, DamagedModel):
            raise
        except AlreadyRefused:
            self.survey(node, scope, set())
        except UserError as error:
            self._refuse(node, scope, str(error), misfit=not isinstance(error, UnsupportedModel))
            self.survey(node, scope, set())
        except (ValueError, IndexError, ZeroDivisionError, OverflowError) as error:
            self._refuse(node, scope, f"{MISFIT} ({error})", misfit=True)
        if scope.depth == 0:
            self.refusals.cut_at(name for name in structure.reads(node) if self._is_computed(scope.bindings.get(name)))
        return [AlreadyRefused()] * len(node.output)

    def _is_computed(self, bound: Binding) -> bool:
        tensors = tensors_in([bound]) if isinstance(bound, Tensor | Members) else []
        return any(not tensor.constant and tensor.name not in self.builder.inputs for tensor in tensors)

    def _refuse(self, node: NodeProto, scope: Scope, cause: str, *, misfit: bool = False) -> None:
        kind = f"{node.domain}.{node.op_type}".removeprefix(".")
        origin = self.numbers.get(id(node), self.builder.origin)
        self.refusals.add(kind, structure.node_name(node), cause, scope.prefix, misfit=misfit, origin=origin)

    def survey(self, node: NodeProto, scope: Scope, seen: set[structure.FunctionKey], *, doubtful: bool = True) -> bool:
        """Lists what can be told of a node without its inputs, and says whether there was any such thing.

        Branches are `doubtful`: with shapes known, they may be folded away.
        """
        self.builder.origin = self.numbers.get(id(node), self.builder.origin)
        inner, cause = [item for graph in structure.subgraphs(node) for item in graph.node if doubtful], None
        if (key := structure.function_key(node)) in self.functions:
            inner += [] if key in seen else self.functions[key].node
            seen.add(key)
            scope = replace(scope, opsets={**scope.opsets, **_opsets(self.functions[key].opset_import)})
        else:
            try:
                self._signature(node, scope)
            except UserError as error:
                cause = str(error)
        if cause:
            self._refuse(node, scope, cause)
        scope = replace(scope, prefix=f"{scope.prefix}{structure.node_name(node)}/")
        return any([cause, *(self.survey(item, scope, seen, doubtful=doubtful) for item in inner)])

    def _signature(self, node: NodeProto, scope: Scope) -> Signature:
        domain = _domain(node.domain)
        found = signature(domain, str(node.op_type), scope.opsets.get(domain, 1))
        if (domain, node.op_type) not in OPERATORS and not found.is_function:
            raise UnsupportedModel(cause_of(domain, str(node.op_type)))
        return found

    def _translate(self, node: NodeProto, scope: Scope) -> Sequence[Binding]:
        attributes = _attributes(node, scope)
        if function := self.functions.get(structure.function_key(node)):
            return self._call(function, node, scope, [self.read(scope, name) for name in node.input], attributes)
        found, domain = self._signature(node, scope), _domain(node.domain)
        inputs = [self.read(scope, name) for name in node.input]
        found.check(inputs)
        for tensor in inputs:
            true_type = self.narrow.get(tensor) if isinstance(tensor, Tensor) else None
            if true_type and (true_type == TensorProto.STRING or node.op_type not in _NARROW_READERS):
                dtype_of(true_type)
        given = {**found.defaults, **attributes}
        if (domain, node.op_type) not in OPERATORS:
            present = [name if tensor else "" for name, tensor in zip(node.input, inputs, strict=True)]
            resolved = NodeProto(op_type=node.op_type, input=present, output=node.output, attribute=attributes.values())
            tensors = [as_tensor(held) if held else None for held in inputs]
            function = found.function(resolved, tensors, scope.opsets.get(domain, 1))
            return self._call(function, node, scope, inputs, given)
        name = scope.prefix + structure.node_name(node)
        call = Call(self.builder, name, node.op_type, self, self._subgraph, scope, node, found.version, inputs, given)
        with self.builder.operator(name):
            return self._add(call, OPERATORS[domain, node.op_type](call), attributes)

    def _add(self, call: Call, made: Held | Sequence[Held], attributes: Attributes) -> Sequence[Binding]:
        node, scope, results = call.node, call.scope, made if isinstance(made, Sequence) else [made]
        if any(node.output[len(results) :]):
            raise UserError(f"it cannot have {len(node.output)} outputs")
        named = {name: held for name, held in zip(node.output, results, strict=False) if name}
        items = list(named.values())
        if not any(isinstance(held, Tensor) for held in items) and all(x.body is None for x in tensors_in(items)):
            # A sequence that grows in a loop would otherwise name all its members again at every step.
            return [named.get(name) for name in node.output]
        groups = [named_tensors(scope.value_name(name), held) for name, held in named.items()]
        wanted = {label: tensor for group in groups for label, tensor in group.items()}
        shown = {name: text for name, item in attributes.items() if (text := _shown(item))}
        values = dict(zip(wanted, self.builder.add(call.name, node.op_type, wanted, shown), strict=True))
        for name, tensor in wanted.items():
            if tensor in call.origins:
                self.origins[self.builder.read(values[name])] = call.origins[tensor]
            if tensor in self.narrow:
                self.narrow[self.builder.read(values[name])] = self.narrow[tensor]
        placeholders = [self.builder.read(values[label]) for group in groups for label in group]
        bound = dict(zip(named, refilled(items, placeholders), strict=True))
        return [bound.get(name) for name in node.output]

    def _call(
        self, function: FunctionProto, node: NodeProto, outer: Scope, inputs: Inputs, attributes: Attributes
    ) -> Sequence[Binding]:
        given: dict[str, Binding] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        results = {own: outer.value_name(name) for own, name in zip(function.output, node.output, strict=False) if name}
        scope = Scope(
            ChainMap(given),
            {**outer.opsets, **_opsets(function.opset_import)},
            f"{outer.prefix}{structure.node_name(node)}/",
            {**{item.name: item for item in function.attribute_proto}, **attributes},
            results,
            outer.depth + 1,
        )
        self.run(function.node, scope, list(results))
        return [self.read(scope, own) if own in results else None for own in function.output]


def _attributes(node: NodeProto, scope: Scope) -> dict[str, AttributeProto]:
    """A node's attributes, with references to those of the enclosing function call resolved."""
    found = {}
    for item in node.attribute:
        if not item.ref_attr_name:
            found[item.name] = item
        elif item.ref_attr_name in scope.arguments:
            found[item.name] = AttributeProto()
            found[item.name].CopyFrom(scope.arguments[item.ref_attr_name])
            found[item.name].name = item.name
    return found


def _shown(attribute: AttributeProto) -> str:
    numbers = [f"{number:g}" for number in (*attribute.ints[:17], *attribute.floats[:17])]
    texts = {
        AttributeProto.INT: str(attribute.i),
        AttributeProto.FLOAT: f"{attribute.f:g}",
        AttributeProto.STRING: attribute.s.decode(errors="replace"),
    }
    return texts.get(attribute.type, ", ".join(numbers[:16] + ["…"] * (len(numbers) > 16)))


def _stored(graph: GraphProto) -> dict[str, Binding]:
    return {**{t.name: t for t in graph.initializer}, **{t.values.name: t for t in graph.sparse_initializer}}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


def _opsets(imports: Sequence[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(item.domain): min(max(item.version, 0), 2**31 - 1) for item in imports}
