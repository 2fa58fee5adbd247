"""Turns subgraphs into nodes, operator by operator. Control flow is flattened, and every refusal is collected."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import MAX_NESTING, MAX_NODES, NO_WISHES, GraphBuilder, LimitExceeded, SizeWishes
from tilewright.graph.compound.computed import either
from tilewright.graph.compound.loops import Iterations
from tilewright.graph.found import NodeWriter
from tilewright.graph.operators import reshape
from tilewright.graph.operators.elementwise import elementwise
from tilewright.importers.branches import Branches, Failure, named_sizes
from tilewright.importers.refusals import AlreadyRefused, Refusals
from tilewright.importers.tflite import operators  # noqa: F401
from tilewright.importers.tflite.call import CONVERTERS, Argument, Call, ScalarFunction
from tilewright.importers.tflite.scalars import inlined
from tilewright.importers.tflite.schema import ABSENT, FileTensor, Operator, Subgraph
from tilewright.importers.tflite.variables import Variables
from tilewright.tensor import Array, DType, Tensor, te

_TAKE_COMPLEX = (
    *("RFFT2D", "REAL", "IMAG", "COMPLEX_ABS", "SHAPE"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "CONCATENATION", "PACK"),
)


@dataclass(frozen=True)
class Handle:
    """Names a resource variable."""

    container: str
    name: str


Binding = Tensor | Handle


@dataclass
class Scope:
    """One run of a subgraph. None stands for a tensor whose operator was refused."""

    subgraph: Subgraph
    depth: int = 0
    initializing: bool = False
    bindings: dict[int, Binding | None] = field(default_factory=dict)


class Translator:
    def __init__(
        self, subgraphs: Sequence[Subgraph], name: str, refusals: Refusals | None = None, wishes: SizeWishes = NO_WISHES
    ) -> None:
        self.subgraphs, self.builder, self.refusals = subgraphs, GraphBuilder(name, wishes), refusals or Refusals()
        self.variables, self.branches = Variables(self.builder), Branches(self.builder, self.refusals)
        self._constants: dict[FileTensor, Tensor] = {}
        self._initializers: set[int] = set()
        self._steps = 0
        self._control: dict[str, Callable[[Scope, Operator], Sequence[Binding]]] = {
            "ASSIGN_VARIABLE": self._assign_variable,
            "CALL_ONCE": self._call_once,
            "IF": self._if,
            "READ_VARIABLE": self._read_variable,
            "STABLEHLO_COMPOSITE": self._composite,
            "STABLEHLO_WHILE": self._while,
            "VAR_HANDLE": lambda _, op: [Handle(op.options.get("container", ""), op.options.get("shared_name", ""))],
            "WHILE": self._while,
        }

    def run(self, scope: Scope, needed: Sequence[Operator]) -> None:
        caller = self.builder.origin
        for operator in needed:
            self.builder.origin = operator.number
            self._steps += 1
            if self._steps > 2 * MAX_NODES:
                raise LimitExceeded(f"the model runs more than {2 * MAX_NODES:,} operators, which is the limit")
            results: Sequence[Binding | None] = [None] * len(operator.outputs)
            try:
                with self.builder.operator(_name(scope, operator)):
                    results = self._control.get(operator.name, self._convert)(scope, operator)
                if len(results) != len(operator.outputs):
                    raise UserError(f"it has {len(results)} outputs, but the file lists {len(operator.outputs)}")
            except AlreadyRefused:
                self._cut_before(scope, operator)
            except LimitExceeded:
                raise
            except UserError as error:
                results = [None] * len(operator.outputs)
                misfit = not isinstance(error, UnsupportedModel)
                kind = f"{operator.name} node"
                self.refusals.add(kind, _name(scope, operator), str(error), misfit=misfit, origin=operator.number)
                self._cut_before(scope, operator)
            for index, result in zip(operator.outputs, results, strict=True):
                scope.bindings.setdefault(index, result)  # a tensor that the model is cut at stays an input
        self.builder.origin = caller

    def binding(self, scope: Scope, index: int) -> Binding:
        if index == ABSENT:
            raise UserError("one of its inputs is missing")
        declared = scope.subgraph.tensors[index]
        if index in scope.bindings:
            if (bound := scope.bindings[index]) is None:
                raise AlreadyRefused
            return bound
        if declared.is_variable:
            return self.variables.read(declared, declared.name, partial(_at_rest, declared))
        if declared.buffer.size == 0 and 0 not in declared.shape and not declared.sparsity:
            raise UserError(
                f"it reads '{declared.name}' before anything computes it; the file has a cycle or is damaged"
            )
        if declared not in self._constants:
            self._constants[declared] = self.builder.read(self.builder.constant(declared.name, declared.contents()))
        return self._constants[declared]

    def tensor(self, scope: Scope, index: int) -> Tensor:
        bound, declared = self.binding(scope, index), scope.subgraph.tensors[index]
        if isinstance(bound, Handle) or bound.dtype is not declared.encoding.dtype:
            raise UserError(f"tensor '{declared.name}' does not hold the {declared.type_name} that it declares")
        return bound

    def _cut_before(self, scope: Scope, operator: Operator) -> None:
        for index in (k for k in operator.inputs if k != ABSENT and scope.depth == 0):
            bound, declared = scope.bindings.get(index), scope.subgraph.tensors[index]
            computed = isinstance(bound, Tensor) and not bound.constant and index not in scope.subgraph.inputs
            if computed and not declared.is_complex:
                self.refusals.cut[declared.name] = None

    def _convert(self, scope: Scope, operator: Operator) -> Sequence[Binding]:
        if operator.name not in CONVERTERS:
            raise UnsupportedModel(_cause_of(operator.name))
        if not operator.outputs:
            raise UserError("it has no outputs")
        tensors, name = scope.subgraph.tensors, _name(scope, operator)
        has_complex = any(tensors[k].is_complex for k in (*operator.inputs, *operator.outputs) if k != ABSENT)
        if has_complex and operator.name not in _TAKE_COMPLEX:
            raise UnsupportedModel("it has no kernel for complex numbers; take REAL and IMAG first")
        arguments = [
            None if k == ABSENT else Argument(self.tensor(scope, k), tensors[k].encoding) for k in operator.inputs
        ]
        declared = [tensors[k] for k in operator.outputs]

        def own_state(initial: Array) -> Tensor:
            return self.variables.read(operator, f"{name}/state", lambda: initial)

        scalar_function = partial(self._scalar_function, scope)
        call = Call(self.builder, name, operator.name, operator, arguments, declared, own_state, scalar_function)
        with np.errstate(all="ignore"):
            converted = CONVERTERS[operator.name](call)
        results = [converted] if isinstance(converted, Tensor) else list(converted)
        call.require_kernel([result.dtype for result in results] == [tensor.encoding.dtype for tensor in declared])
        keys: list[Hashable] = [operator if k is None else tensors[operator.inputs[k]] for k in call.assigned]
        labels = [*(tensor.name for tensor in declared), *(f"{name}/next{k}" for k in range(len(keys)))]
        if len(set(labels)) < len(labels):
            labels = [f"{name}:{k}" for k in range(len(labels))]
        outputs = dict(zip(labels, [*results, *call.assigned.values()], strict=True))
        shown = {key: str(value) for key, value in operator.options.items()}
        made = [self.builder.read(value) for value in self.builder.add(name, operator.name, outputs, shown)]
        self.variables.assigned.update(zip(keys, made[len(results) :], strict=True))
        return made[: len(results)]

    def _handle(self, scope: Scope, operator: Operator, inputs: int, outputs: int) -> Handle:
        fits = (len(operator.inputs), len(operator.outputs)) == (inputs, outputs)
        handle = self.binding(scope, operator.inputs[0]) if fits else None
        if not isinstance(handle, Handle):
            raise UserError("its inputs and outputs are not those of a variable")
        return handle

    def _read_variable(self, scope: Scope, operator: Operator) -> Sequence[Binding]:
        handle = self._handle(scope, operator, 1, 1)
        declared = scope.subgraph.tensors[operator.outputs[0]]
        return [self.variables.read(handle, handle.name or "variable", declared.zeros)]

    def _assign_variable(self, scope: Scope, operator: Operator) -> Sequence[Binding]:
        handle, contents = self._handle(scope, operator, 2, 0), self.tensor(scope, operator.inputs[1])
        if scope.initializing:
            self.variables.initialize(handle, contents)
        else:
            self.variables.assigned[handle] = contents
        return []

    def _call(self, scope: Scope, index: int, arguments: Sequence[Binding], *, once: bool = False) -> list[Binding]:
        if not 0 < index < len(self.subgraphs) or len(arguments) != len(self.subgraphs[index].inputs):
            raise UserError(f"there is no subgraph {index} that takes {len(arguments)} inputs")
        if scope.depth >= MAX_NESTING:
            raise LimitExceeded(f"subgraphs call one another more than {MAX_NESTING} deep, which is the limit")
        subgraph = self.subgraphs[index]
        inner = Scope(subgraph, scope.depth + 1, scope.initializing or once)
        inner.bindings.update(zip(subgraph.inputs, arguments, strict=True))
        self.run(inner, subgraph.operators)
        return [self.binding(inner, output) for output in subgraph.outputs]

    def _scalar_function(self, scope: Scope, index: int) -> ScalarFunction:
        """The subgraph is read into a graph of its own, whose nodes then become one expression."""
        if not 0 < index < len(self.subgraphs):
            raise UserError(f"there is no subgraph {index}")
        subgraph, inner = self.subgraphs[index], Translator(self.subgraphs, "", self.refusals)
        inner._steps, builder = self._steps, inner.builder
        declared = [subgraph.tensors[k] for k in subgraph.inputs]
        arguments = [builder.read(builder.input(tensor.name, (), tensor.encoding.dtype)) for tensor in declared]
        results = [builder.source(x) if isinstance(x, Tensor) else None for x in inner._call(scope, index, arguments)]
        self._steps = inner._steps
        return partial(inlined, builder.finish({f"result {k}": value for k, value in enumerate(results) if value}))

    def _composite(self, scope: Scope, operator: Operator) -> Sequence[Binding]:
        """An operator that the file itself spells out."""
        arguments = [self.binding(scope, index) for index in operator.inputs]
        return self._call(scope, operator.options.get("decomposition_subgraph_index", 0), arguments)

    def _call_once(self, scope: Scope, operator: Operator) -> Sequence[Binding]:
        """It runs here, at import: what it assigns is what a reset restores."""
        index = operator.options.get("init_subgraph_index", 0)
        if index not in self._initializers:
            self._initializers.add(index)
            self._call(scope, index, [], once=True)
        return []

    def _truth(self, conditions: Sequence[Binding]) -> Tensor | bool:
        match conditions:
            case [Tensor(size=1, dtype=DType.BOOL) as condition]:
                data = self.builder.data(condition)
                return condition if data is None else bool(data.item())
        raise UserError("its condition is not one boolean")

    def _while(self, scope: Scope, operator: Operator) -> Sequence[Binding]:
        test, body = (operator.options.get(f"{part}_subgraph_index", 0) for part in ("cond", "body"))
        carried = [self.binding(scope, index) for index in operator.inputs]
        name, final = _name(scope, operator), carried
        iterations = Iterations(NodeWriter(self.builder, name, operator.name), math.inf)
        while True:
            with self.builder.guarded(iterations.guard):
                self._truth(conditions := self._call(scope, test, carried))
            if not iterations.goes_on(*(x for x in conditions if isinstance(x, Tensor))):
                break
            guard, before = iterations.guard, dict(self.variables.assigned)
            with self.builder.guarded(guard):
                carried = self._call(scope, body, carried)
            if guard is None or guard is iterations.outer:
                final = carried
                continue
            if len(carried) != len(final):
                raise UserError("its body gives another number of values than it takes")
            final = [
                x if x is old else self._merged(name, guard, x, old) for x, old in zip(carried, final, strict=True)
            ]
            assigned, self.variables.assigned = self.variables.assigned, before
            before |= self._merged_variables(name, guard, assigned, before)
        checked = iter(iterations.checked([x for x in final if isinstance(x, Tensor)]))
        return [next(checked) if isinstance(x, Tensor) else x for x in final]

    def _merged_variables(
        self, name: str, condition: Tensor, *sides: Mapping[Hashable, Tensor]
    ) -> dict[Hashable, Tensor]:
        """What is assigned where the condition holds, and where it does not."""
        merged = {}
        for key, some in {**sides[0], **sides[1]}.items():
            zeros = partial(np.zeros, some.shape, some.dtype.numpy)
            contents = [side.get(key) or self.variables.read(key, f"{name}/state", zeros) for side in sides]
            merged[key] = self._merged(name, condition, *contents)
        return merged

    def _if(self, scope: Scope, operator: Operator) -> Sequence[Binding]:
        inputs = [self.binding(scope, index) for index in operator.inputs]
        condition, name = self._truth(inputs[:1]), _name(scope, operator)
        branches = [operator.options.get(f"{side}_subgraph_index", 0) for side in ("then", "else")]
        if isinstance(condition, bool):
            return self._call(scope, branches[not condition], inputs[1:])
        outer, before = self.builder.guard, self.variables.assigned

        def guard_of(truth: bool) -> Tensor:
            guard = elementwise(lambda c: c.equal(truth), reshape(condition, ()))
            guard = elementwise(lambda a, b: te.select(a, b, False), outer, guard) if outer else guard
            with self.builder.guarded(None):
                return self.builder.read(self.builder.add(name, "IF", {f"{name}/guard": guard})[0])

        def branch(truth: bool) -> tuple[list[Binding], dict[Hashable, Tensor]]:
            self.variables.assigned = dict(before)
            return self._call(scope, branches[not truth], inputs[1:]), self.variables.assigned

        try:
            outcomes, failure = self.branches.read(guard_of, branch)
        finally:
            self.variables.assigned = before
        results, assigned = zip(*outcomes, strict=True)
        if failure:
            before.update(assigned[0])
            return self._only(name, results[0], failure)
        then, otherwise = results
        before |= self._merged_variables(name, condition, *assigned)
        if len(then) != len(otherwise):
            raise UserError("its branches differ in their number of outputs")
        return [self._merged(name, condition, *pair) for pair in zip(then, otherwise, strict=True)]

    def _only(self, name: str, results: list[Binding], failure: Failure) -> list[Binding]:
        """One branch's results, where the other cannot run."""
        tensors = [result for result in results if isinstance(result, Tensor)]
        if len(tensors) < len(results):
            raise UnsupportedModel("which variable it gives depends on the data")
        merged = self.branches.failing(name, "IF", failure, tensors)
        values = self.builder.add(name, "IF", {f"{name}:{k}": tensor for k, tensor in enumerate(merged)})
        return [self.builder.read(value) for value in values]

    def _merged(self, name: str, condition: Tensor, chosen: Binding, otherwise: Binding) -> Tensor:
        if isinstance(chosen, Handle) or isinstance(otherwise, Handle):
            raise UnsupportedModel("which variable it gives depends on the data")
        if chosen.rank != otherwise.rank:
            truth = self.branches.by_size(condition)
            raise UnsupportedModel(f"its rank depends on {'the data' if truth is None else named_sizes(truth)}")
        merged = either(NodeWriter(self.builder, name, "IF"), condition, chosen, otherwise)
        return self.builder.emit(name, "IF", merged)


def _cause_of(name: str) -> str:
    """Why an operator that has no converter has none."""
    if name.startswith("Flex"):
        return "it needs TensorFlow itself; convert the model with TFLITE_BUILTINS alone, or export it to ONNX"
    if name == "edgetpu-custom-op":
        return "it holds code for an Edge TPU; use the file from before edgetpu_compiler"
    if name == "ethos-u":
        return "it holds code for an Ethos-U; use the file from before Vela"
    return "the operator is not supported"


def _name(scope: Scope, operator: Operator) -> str:
    """Operators have no names of their own, so each takes its first output's."""
    return scope.subgraph.tensors[operator.outputs[0]].name if operator.outputs else operator.name.lower()


def _at_rest(variable: FileTensor) -> Array:
    """A variable tensor starts at real zero."""
    return np.full_like(variable.zeros(), variable.encoding.zero_point)
