"""From an ONNX model to a graph: its inputs, its outputs, and the cut between them.

A library takes only tensors, so a sequence `x` among a model's inputs becomes the inputs `x.0`, `x.1` and so on.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import onnx
from onnx import ModelProto, TypeProto, ValueInfoProto, helper

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import NO_WISHES, Graph, SizeWishes, Value
from tilewright.graph.found import with_bounds
from tilewright.graph.lookups import with_lookups
from tilewright.importers.onnx.buffers import held_buffers, update_buffers
from tilewright.importers.onnx.decoder import Decoder
from tilewright.importers.onnx.ends import with_ends_described
from tilewright.importers.onnx.file import DamagedModel, ModelFile, dtype_of
from tilewright.importers.onnx.pasts import find_pasts
from tilewright.importers.onnx.structure import check_size, needed_nodes, reads
from tilewright.importers.onnx.translation import Scope, member_name, named_tensors
from tilewright.importers.onnx.translator import Translator
from tilewright.importers.refusals import AlreadyRefused, check_cut_names
from tilewright.importers.shapes import (
    UNNAMED,
    DeclaredInput,
    MissingShapes,
    NeedsContext,
    Shapes,
    fixed_shapes,
    input_shapes,
    sizes_by_name,
)
from tilewright.tensor import Array, DType, Size, Tensor, bounds_of

Declarations = dict[str, DeclaredInput | str]
"""For each input, what the file says of it, or why it cannot be one."""


_A_DECODER = "it is a decoder; give --context N, and the library keeps its keys and values. Or else fix every input:\n"


def onnx_inputs(file: ModelFile, given: Collection[str] = ()) -> list[DeclaredInput]:
    """The inputs that are tensors of a supported type. Sequences have the members whose names are `given`."""
    return [item for item in _own_inputs(with_members(file, given)).values() if isinstance(item, DeclaredInput)]


def true_inputs(file: ModelFile) -> list[ValueInfoProto]:
    """The inputs that have no stored value. Older files list their weights as inputs too."""
    graph = file.model.graph
    stored = {*(t.name for t in graph.initializer), *(t.values.name for t in graph.sparse_initializer)}
    return [item for item in graph.input if item.name not in stored]


def read_onnx(
    file: ModelFile,
    shapes: Shapes,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    wishes: SizeWishes = NO_WISHES,
) -> Graph:
    file = with_members(file, shapes)
    return with_bounds(lambda own: translate(Translator(file, file.name, wishes=own), shapes, inputs, outputs), wishes)


def check_supported(file: ModelFile) -> None:
    """Refuses a model that has no chance, whatever its inputs are."""
    file = with_lengths(file, dict.fromkeys(sequence_inputs(file), 1))
    _survey(Translator(file, "model"), _own_inputs(file), [item.name for item in file.model.graph.output])


def onnx_tensor_names(file: ModelFile) -> list[str]:
    computed = (name for node in file.model.graph.node for name in node.output if name)
    return list(map(str, [*(item.name for item in true_inputs(file)), *computed]))


def translate(translator: Translator, shapes: Shapes, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Graph:
    file, builder, graph = translator.file, translator.builder, translator.file.model.graph
    _check_names(file, [*inputs, *outputs])
    terms = file.terms
    names = list(outputs or [item.name for item in graph.output if item.name not in terms.states.values()])
    states = {} if inputs or outputs else terms.states
    declared = own = _own_inputs(file)
    if inputs or outputs:
        used = {*names, *inputs, *(n for node in needed_nodes(graph.node, names, set(inputs)) for n in reads(node))}
        declared = {name: item for name, item in own.items() if name in used}
        cuts, ranges = _cut_inputs(file, shapes, [name for name in inputs if name not in own], builder.wishes)
        declared, shapes = declared | cuts, {**ranges, **shapes}
        shapes = {name: shape for name, shape in shapes.items() if name in declared or name not in own}
    tensors = [item for item in declared.values() if isinstance(item, DeclaredInput)]
    if decoder := None if (positions := builder.wishes.context) is None else Decoder(translator, positions, tensors):
        tensors, shapes = decoder.given, decoder.shapes(shapes)
        names = [name for name in names if name not in decoder.pasts.presents]
    try:
        fixed = input_shapes(builder, tensors, fixed_shapes(tensors, shapes))
    except MissingShapes as missing:
        _survey(translator, declared, names)  # shapes are not worth asking for if none would do
        if not decoder and find_pasts(graph).growing.keys() & {item.name for item in missing.inputs}:
            raise NeedsContext(_A_DECODER + "\n".join(str(missing).splitlines()[:4]), missing.inputs) from None
        raise
    scope = _start(translator, declared)
    for item in tensors:
        scope.bindings[item.name] = builder.read(builder.input(item.name, fixed[item.name], item.dtype))
    with builder.operator("inputs"):
        terms.require(sizes_by_name(tensors, fixed))
    buffers = held_buffers(translator, scope, states)
    if decoder:
        decoder.bind(scope, fixed)
    translator.run(graph.node, scope, [*names, *states.values()])
    groups = {name: _output(translator, scope, name) for name in names}
    results = {label: value for group in groups.values() for label, value in group.items()}
    translator.refusals.cut_at(n for n in names if any(v.data is None for v in groups[n].values()))
    translator.refusals.add_unbounded(builder)
    translator.refusals.check()
    update_buffers(translator, scope, buffers)
    if not results or len(results) < sum(map(len, groups.values())):
        raise UnsupportedModel("its outputs hold no tensor, or two of one name; cut the model at other tensors")
    finished = translator.branches.avoided_in(with_lookups(builder.finish(results)))
    finished = with_ends_described(finished, graph.node, partial(_constant, translator, scope))
    places = dict(zip(results, finished.outputs, strict=True))
    finished = replace(finished, outputs=tuple(places[label] for name in names for label in groups[name]))
    return decoder.finished(finished) if decoder else finished


def _constant(translator: Translator, scope: Scope, name: str) -> Array | None:
    """The data of a constant that has been read."""
    return translator.builder.data(held) if isinstance(held := scope.bindings.get(name), Tensor) else None


def _own_inputs(file: ModelFile) -> Declarations:
    ranges, found = file.terms.ranges, {item.name: _declared(item) for item in true_inputs(file)}
    return {name: item.within(ranges) if isinstance(item, DeclaredInput) else item for name, item in found.items()}


def _start(translator: Translator, inputs: Declarations) -> Scope:
    """The outermost scope, in which no input has a value yet."""
    check_size(translator.file.model.graph.node, translator.functions)
    scope = translator.top_scope()
    for name, item in inputs.items():
        scope.bindings[name] = AlreadyRefused()
        if isinstance(item, str):
            translator.refusals.add("input", name, item)
    return scope


def _survey(translator: Translator, inputs: Declarations, outputs: Sequence[str]) -> None:
    """Refuses what can be refused without shapes. What constants might yet remove is listed only beside the rest."""
    scope, refusals = _start(translator, inputs), translator.refusals
    nodes = needed_nodes(translator.file.model.graph.node, outputs, inputs)
    for node in nodes:
        translator.survey(node, scope, set(), doubtful=False)
    if not refusals.places:
        return
    lost, computed = {name for name, item in inputs.items() if isinstance(item, str)}, set[str]()
    for node in nodes:
        sources = list(reads(node))
        if translator.survey(node, scope, set()) or not lost.isdisjoint(sources):
            lost.update(node.output)
            refusals.cut_at(name for name in sources if name in computed)
        elif node.op_type not in ("Shape", "Size") and any(name in computed or name in inputs for name in sources):
            computed.update(node.output)
    refusals.cut_at(name for name in outputs if name in computed)
    refusals.check()


def _output(translator: Translator, scope: Scope, name: str) -> dict[str, Value]:
    """A sequence gives an output for each of its members."""
    try:
        if (held := translator.read(scope, name)) is None:
            raise UserError("it has no value")
        translator.outputs[name], tensors = held, named_tensors(name, held)
        for tensor in translator.narrow.keys() & tensors.values():
            dtype_of(translator.narrow[tensor])
        return {label: translator.builder.source(tensor) for label, tensor in tensors.items()}
    except DamagedModel:
        raise
    except UserError as error:
        translator.refusals.add("output", name, str(error))
    except AlreadyRefused:
        pass
    return {}


def _declared(info: ValueInfoProto) -> DeclaredInput | str:
    kind = element_type(info.type)
    if kind.HasField("sequence_type"):
        first = member_name(info.name, 0)
        return f"a sequence needs a fixed length; give each member's shape, from --shape {first}=… on"
    if not kind.HasField("tensor_type"):
        return "maps are not supported"
    tensor = kind.tensor_type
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
    check_cut_names(wanted, names)


def _cut_inputs(
    file: ModelFile, shapes: Shapes, names: Sequence[str], wishes: SizeWishes
) -> tuple[Declarations, Shapes]:
    """Tensors as the part before the cut computes them or, if that part cannot be read, as the file declares them.

    Also the shapes of those that vary: each such extent becomes a size of its own, over all that it can reach.
    """
    if not names:
        return {}, {}
    try:
        earlier = {name: shape for name, shape in shapes.items() if name not in names}
        before = read_onnx(file, earlier, (), names, replace(wishes, typical={}, joined={}))
        if len(before.outputs) != len(names) or any(member_name(name, 0) in before.outputs for name in names):
            raise UserError("a model cannot start at a sequence; cut it at the tensors that go into it")
        values = {name: before.values[output] for name, output in zip(names, before.outputs, strict=True)}
        labels: dict[int, str] = {Size.of(symbol): symbol.name for symbol in before.given}
        declared: Declarations = {}
        for name, value in values.items():
            extents = enumerate(value.shape)
            dimensions = tuple(labels.setdefault(n, f"{name}_{k}") if isinstance(n, Size) else n for k, n in extents)
            declared[name] = DeclaredInput(name, value.dtype, None if name in shapes else dimensions)
        return declared, {name: list(map(_reach, value.shape)) for name, value in values.items() if value.varies}
    except (UnsupportedModel, MissingShapes):
        graph = onnx.shape_inference.infer_shapes(file.model).graph
        infos = {item.name: item for item in (*graph.value_info, *graph.output) if item.type.WhichOneof("value")}
        return {n: _declared(infos[n]) if n in infos else DeclaredInput(n, DType.FLOAT32, None) for n in names}, {}


def _reach(extent: int) -> int | range:
    least, most = bounds_of(extent)
    return range(max(least, 0), most + 1) if isinstance(extent, Size) else extent


def element_type(declared: TypeProto) -> TypeProto:
    """An optional input is an ordinary one, which must be given."""
    return declared.optional_type.elem_type if declared.HasField("optional_type") else declared


def sequence_inputs(file: ModelFile) -> list[str]:
    return [item.name for item in file.model.graph.input if element_type(item.type).HasField("sequence_type")]


def with_members(file: ModelFile, given: Collection[str]) -> ModelFile:
    """Each sequence has as many members as there are names for among the given ones."""
    lengths = {name: next(k for k in count() if member_name(name, k) not in given) for name in sequence_inputs(file)}
    return with_lengths(file, {name: length for name, length in lengths.items() if length})


def with_lengths(file: ModelFile, lengths: Mapping[str, int | None]) -> ModelFile:
    """The model with nodes that make these inputs from their members. None makes an optional input empty."""
    if not lengths:
        return file
    model = ModelProto()
    model.CopyFrom(file.model)
    del model.graph.input[:]
    for item in file.model.graph.input:
        if item.name not in lengths:
            model.graph.input.append(item)
            continue
        members = [member_name(item.name, k) for k in range(lengths[item.name] or 0)]
        member_type = element_type(item.type).sequence_type.elem_type
        model.graph.input.extend(ValueInfoProto(name=name, type=member_type) for name in members)
        op_type = "SequenceConstruct" if members else "Optional" if lengths[item.name] is None else "SequenceEmpty"
        model.graph.node.append(helper.make_node(op_type, members, [item.name]))
    return replace(file, model=model)
