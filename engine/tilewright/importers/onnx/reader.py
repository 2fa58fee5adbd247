"""From an ONNX model to a graph: its inputs, its outputs, and the cut between them."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import ValueInfoProto

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.model import Graph
from tilewright.importers.onnx.file import DamagedModel, ModelFile, dtype_of
from tilewright.importers.onnx.refusals import AlreadyRefused
from tilewright.importers.onnx.structure import check_size, needed_nodes, reads
from tilewright.importers.onnx.translator import Translator
from tilewright.importers.shapes import UNNAMED, DeclaredInput, MissingShapes, fixed_shapes
from tilewright.tensor.dtype import DType

Shapes = Mapping[str, Sequence[int]]


def onnx_inputs(file: ModelFile) -> list[DeclaredInput]:
    """The inputs that are tensors of a supported type."""
    return [item for item in map(_declared, true_inputs(file)) if isinstance(item, DeclaredInput)]


def true_inputs(file: ModelFile) -> list[ValueInfoProto]:
    """The inputs that have no stored value. Older files list their weights as inputs too."""
    graph = file.model.graph
    stored = {*(t.name for t in graph.initializer), *(t.values.name for t in graph.sparse_initializer)}
    return [item for item in graph.input if item.name not in stored]


def read_onnx(file: ModelFile, shapes: Shapes, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Graph:
    return translate(Translator(file, file.path.stem if file.path else "model"), shapes, inputs, outputs)


def translate(translator: Translator, shapes: Shapes, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Graph:
    file, builder, refusals = translator.file, translator.builder, translator.refusals
    graph, scope = file.model.graph, translator.top_scope()
    check_size(graph.node, translator.functions)
    _check_names(file, [*inputs, *outputs])
    names = list(outputs or [item.name for item in graph.output])
    declared = {item.name: _declared(item) for item in true_inputs(file)}
    if inputs or outputs:
        used = {*names, *inputs, *(n for node in needed_nodes(graph.node, names, set(inputs)) for n in reads(node))}
        kept = {name: item for name, item in declared.items() if name in used}
        kept |= _cut_inputs(file, shapes, [name for name in inputs if name not in declared])
        declared, shapes = kept, {name: shape for name, shape in shapes.items() if name in kept or name not in declared}
    for name, item in declared.items():
        if isinstance(item, str):
            refusals.add("input", name, item)
            scope.bindings[name] = AlreadyRefused()
    tensors = [item for item in declared.values() if isinstance(item, DeclaredInput)]
    try:
        fixed = fixed_shapes(tensors, shapes)
    except MissingShapes:
        scope.bindings.update(dict.fromkeys(declared, AlreadyRefused()))
        translator.run(graph.node, scope, names)
        refusals.check()  # shapes are not worth asking for if the model is refused whatever they are
        raise
    for item in tensors:
        scope.bindings[item.name] = builder.read(builder.input(item.name, fixed[item.name], item.dtype))
    translator.run(graph.node, scope, names)
    results = {}
    for name in names:
        try:
            if (tensor := translator.read(scope, name)) is None:
                raise UserError("it has no value")
            if tensor in translator.narrow:
                dtype_of(translator.narrow[tensor])
            results[name] = translator.value(tensor)
        except AlreadyRefused:
            pass
        except DamagedModel:
            raise
        except UserError as error:
            refusals.add("output", name, str(error))
    refusals.check()
    finished = builder.finish(results)
    places = dict(zip(results, finished.outputs, strict=True))
    return replace(finished, outputs=tuple(places[name] for name in names))


def _declared(info: ValueInfoProto) -> DeclaredInput | str:
    """What the file says of a tensor, or why it cannot be an input."""
    if not info.type.HasField("tensor_type"):
        return "sequences, maps and optionals are not supported"
    tensor = info.type.tensor_type
    try:
        dtype = dtype_of(tensor.elem_type)
    except UnsupportedModel as error:
        return str(error)
    dimensions = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or UNNAMED
        for d in tensor.shape.dim
    )
    return DeclaredInput(info.name, dtype, dimensions if tensor.HasField("shape") else None)


def _check_names(file: ModelFile, wanted: Sequence[str]) -> None:
    graph = file.model.graph
    names = {item.name for item in (*graph.input, *graph.initializer)} | {n for node in graph.node for n in node.output}
    if any(isinstance(name, bytes) for name in (*names, *(item.name for item in graph.output))):
        raise DamagedModel("a tensor's name is not text, so the file is damaged; download or export it again")
    for name in wanted:
        if not name or name not in names:
            near = ", ".join(map(repr, difflib.get_close_matches(name, names)))
            raise UserError(f"there is no tensor '{name}' to cut at" + (f"; similar names are {near}" if near else ""))


def _cut_inputs(file: ModelFile, shapes: Shapes, names: Sequence[str]) -> dict[str, DeclaredInput | str]:
    """Tensors as the part before the cut computes them or, if that part cannot be read, as the file declares them."""
    if not names:
        return {}
    try:
        before = read_onnx(file, {name: shape for name, shape in shapes.items() if name not in names}, (), names)
        values = [before.values[name] for name in before.outputs]
        return {
            name: DeclaredInput(name, value.dtype, None if name in shapes else value.shape)
            for name, value in zip(names, values, strict=True)
        }
    except (UnsupportedModel, MissingShapes):
        graph = onnx.shape_inference.infer_shapes(file.model).graph
        infos = {item.name: item for item in (*graph.value_info, *graph.output) if item.type.WhichOneof("value")}
        return {n: _declared(infos[n]) if n in infos else DeclaredInput(n, DType.FLOAT32, None) for n in names}
