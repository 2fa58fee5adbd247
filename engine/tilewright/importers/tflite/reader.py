"""From a TFLite file to a graph: its entry point, its inputs, its outputs, and the cut between them.

Each entry point is a model of its own, and the first subgraph is the default.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import NO_WISHES, Graph, Quantization, SizeWishes, Value
from tilewright.graph.found import with_bounds
from tilewright.graph.model import ChannelQuantization
from tilewright.importers.refusals import AlreadyRefused, check_cut_names
from tilewright.importers.shapes import UNNAMED, DeclaredInput, Shapes, fixed_shapes, input_shapes
from tilewright.importers.tflite.schema import FileTensor, Operator, Subgraph, parse
from tilewright.importers.tflite.translator import Scope, Translator


def tflite_inputs(path: Path, signature: str | None = None) -> list[DeclaredInput]:
    main = main_subgraph(path, signature)
    return [_declared(main.tensors[index]) for index in main.inputs]


def main_subgraph(path: Path, signature: str | None) -> Subgraph:
    subgraphs = parse(path.read_bytes())
    return subgraphs[subgraph_of(subgraphs, signature)]


def read_tflite(
    path: Path,
    shapes: Shapes,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    signature: str | None = None,
    wishes: SizeWishes = NO_WISHES,
) -> Graph:
    """An input that may be resized keeps the file's shape unless `shapes` gives another."""
    return with_bounds(partial(_read, path, shapes, inputs, outputs, signature), wishes)


def _read(
    path: Path, shapes: Shapes, inputs: Sequence[str], outputs: Sequence[str], signature: str | None, wishes: SizeWishes
) -> Graph:
    subgraphs = parse(path.read_bytes())
    main = subgraphs[chosen := subgraph_of(subgraphs, signature)]
    check_separable(subgraphs, chosen)
    if not main.outputs:
        raise UnsupportedModel(f"signature '{signature}' has no outputs")
    translator = Translator(subgraphs, f"{path.stem}_{signature}" if chosen else path.stem, wishes=wishes)
    cuts, ends = _indices(main, inputs), _indices(main, outputs) or main.outputs
    needed, read = _needed(main, ends, cuts)
    starts = [k for k in dict.fromkeys([*main.inputs, *cuts]) if k in read or k in cuts or not (inputs or outputs)]
    scope, builder = Scope(main), translator.builder
    starts = [index for index in starts if _is_accepted(translator, scope, index)]
    given: dict[str, Sequence[int | range]] = {main.tensors[k].name: main.tensors[k].shape for k in starts}
    entries = (subgraphs[k] for k in entry_points(subgraphs).values())
    unused = {entry.tensors[k].name for entry in entries for k in entry.inputs} - given.keys()
    given |= {name: tuple(shape) for name, shape in shapes.items() if name not in unused}
    declared = [_declared(main.tensors[k]) for k in starts]
    fixed = input_shapes(builder, declared, fixed_shapes(declared, given))
    for index in starts:
        tensor = main.tensors[index]
        value = builder.input(tensor.name, fixed[tensor.name], tensor.encoding.dtype, _quantization(tensor))
        scope.bindings[index] = builder.read(value)
    translator.run(scope, needed)
    results = {main.tensors[index].name: made for index in ends if (made := _output(translator, scope, index))}
    translator.refusals.cut_at(name for name, value in results.items() if value.data is None)
    translator.refusals.add_unbounded(builder, "{} node")
    translator.refusals.check()
    translator.variables.finish()
    graph = builder.finish(results, {main.tensors[k].name: q for k in ends if (q := _quantization(main.tensors[k]))})
    graph = translator.branches.avoided_in(graph)
    places = dict(zip(results, graph.outputs, strict=True))
    outputs, values = tuple(places[main.tensors[index].name] for index in ends), dict(graph.values)
    for name, index in zip((*graph.inputs, *outputs), (*starts, *ends), strict=True):
        values[name] = replace(values[name], channel_quantization=_by_channel(main.tensors[index]))
    return replace(graph, outputs=outputs, values=values)


def _is_accepted(translator: Translator, scope: Scope, index: int) -> bool:
    """An input of another type is listed with whatever else is refused."""
    try:
        _declared(tensor := scope.subgraph.tensors[index])
    except UnsupportedModel as error:
        translator.refusals.add("input", tensor.name, str(error))
        scope.bindings[index] = None
    return index not in scope.bindings


def _output(translator: Translator, scope: Scope, index: int) -> Value | None:
    try:
        _check_real(scope.subgraph.tensors[index])
        return translator.builder.source(translator.tensor(scope, index))
    except AlreadyRefused:
        return None
    except UserError as error:
        translator.refusals.add("output", scope.subgraph.tensors[index].name, str(error))
        return None


def _check_real(tensor: FileTensor) -> None:
    if tensor.is_complex:
        raise UnsupportedModel(f"the complex tensor '{tensor.name}' cannot be an input or output; cut the model")


def _declared(tensor: FileTensor) -> DeclaredInput:
    _check_real(tensor)
    dimensions = tuple(UNNAMED if free < 0 else n for n, free in zip(tensor.shape, tensor.signature, strict=True))
    return DeclaredInput(tensor.name, tensor.encoding.dtype, dimensions)


def _quantization(tensor: FileTensor) -> Quantization | None:
    encoding = tensor.encoding
    described = encoding.dtype.is_integer and encoding.scales.size == 1 and 0 < encoding.scales[0] < np.inf
    return Quantization(encoding.scale, encoding.zero_point) if described else None


def _by_channel(tensor: FileTensor) -> ChannelQuantization | None:
    encoding, count = tensor.encoding, tensor.encoding.scales.size
    is_whole = tensor.shape[encoding.axis :][:1] == (count,) and encoding.zero_points.size in (0, 1, count)
    if not (encoding.is_quantized and count > 1 and is_whole and np.isfinite(encoding.scales).all()):
        return None
    zero_points = np.resize(encoding.zero_points, count).tolist()
    return ChannelQuantization(encoding.axis, tuple(encoding.scales.tolist()), tuple(zero_points))


def _indices(main: Subgraph, names: Sequence[str]) -> tuple[int, ...]:
    known = {tensor.name: index for index, tensor in enumerate(main.tensors)}
    check_cut_names(names, known)
    return tuple(known[name] for name in names)


def _needed(main: Subgraph, ends: Sequence[int], cuts: Collection[int]) -> tuple[list[Operator], set[int]]:
    """The operators that the ends depend on, in this call or through a variable in a later one, and what they read."""
    makers: dict[int, list[Operator]] = {}
    for operator in main.operators:
        assigns = operator.inputs[:1] if operator.name == "ASSIGN_VARIABLE" else ()
        variables = [k for k in operator.inputs if k >= 0 and main.tensors[k].is_variable]
        for index in (*operator.outputs, *assigns, *variables):
            makers.setdefault(index, []).append(operator)
    whole = tuple(ends) == main.outputs and not cuts
    kept = {operator for operator in main.operators if whole or operator.name == "CALL_ONCE"}
    read: set[int] = set()
    pending = list(ends)
    while pending:
        index = pending.pop()
        if index not in read:
            read.add(index)
            for operator in makers.get(index, ()) if index not in cuts else ():
                kept.add(operator)
                pending += operator.inputs
    return [operator for operator in main.operators if operator in kept], read


def entry_points(subgraphs: Sequence[Subgraph]) -> dict[str, int]:
    """Each signature's subgraph, by its key. The default comes first, and its key may be empty."""
    return {subgraph.signature: k for k, subgraph in enumerate(subgraphs) if subgraph.signature or k == 0}


def subgraph_of(subgraphs: Sequence[Subgraph], signature: str | None) -> int:
    known = entry_points(subgraphs)
    if signature is not None and signature not in known:
        listed = ", ".join(map(repr, filter(None, known))) or "none"
        raise UserError(f"there is no signature '{signature}'; the signatures are {listed}")
    return 0 if signature is None else known[signature]


def check_separable(subgraphs: Sequence[Subgraph], index: int) -> None:
    """Models share no state, so a further signature must not pass values to or from another through a variable."""
    own = _operators(subgraphs, index)
    for key, other in entry_points(subgraphs).items() if index else ():
        theirs = _operators(subgraphs, other) if other != index else []
        shared = _variables(own) & _variables(theirs)
        if shared and any(operator.name == "ASSIGN_VARIABLE" for operator in (*own, *theirs)):
            raise UnsupportedModel(
                f"signature '{subgraphs[index].signature}' shares the variable '{min(shared)[1]}' with '{key}', and "
                "models share no state; convert the model with that variable as an input and an output"
            )


def _variables(operators: Sequence[Operator]) -> set[tuple[str, str]]:
    handles = (operator.options for operator in operators if operator.name == "VAR_HANDLE")
    return {(options.get("container", ""), options.get("shared_name", "")) for options in handles}


def _operators(subgraphs: Sequence[Subgraph], index: int) -> list[Operator]:
    """All that a call may run, but for what only gives variables their first values."""
    reached, found = [index], list[Operator]()
    for current in reached:
        for operator in (op for op in subgraphs[current].operators if op.name != "CALL_ONCE"):
            found.append(operator)
            called = {k for name, k in operator.options.items() if name.endswith("subgraph_index")}
            reached += [k for k in called if 0 <= k < len(subgraphs) and k not in reached]
    return found
