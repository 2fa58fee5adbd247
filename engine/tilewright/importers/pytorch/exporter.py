"""From an ExportedProgram to an ONNX file, by PyTorch's own exporter."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import optimizer
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedModel
from tilewright.importers.pytorch.dimensions import Dimensions, mend_sizes
from tilewright.importers.pytorch.naming import Names, free_name
from tilewright.importers.terms import Terms

OPSET = 20
MOST_INLINE_BYTES = 1 << 30
"""An ONNX file ends at 2 GiB, so more weights than this go into a file beside it."""

_KEPT = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_EVALUATE = "for inference, call model.eval() before torch.export.export"


def write_onnx(program: Any, names: Names, path: Path) -> None:
    """What the user should know of the result is raised as warnings."""
    _check_mode(program)
    mend_sizes(program)
    with explained("PyTorch cannot turn it into ONNX"):
        model, updated = _exported(program)
    dimensions = Dimensions(program, names)
    _name_dimensions(model.graph, dimensions)
    # An input with a default is not folded. A buffer that is written and never read is no state.
    weights = dict(model.graph.initializers)
    model.graph.inputs.extend(weights[name] for name in updated if name in weights)
    with explained("its ONNX graph cannot be simplified"):
        _simplify(model)
    states = _remaining_states(model.graph, names, updated)
    terms = Terms(dimensions.ranges(), dimensions.conditions(), _name_parts(model.graph, names, states))
    model.metadata_props.update(terms.metadata())
    is_large = sum(x.const_value.nbytes for x in model.graph.initializers.values()) > MOST_INLINE_BYTES
    ir.save(model, path, external_data=f"{path.name}.data" if is_large else None)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Keeps PyTorch's remarks to itself, and gives the root of what it raises."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:  # Its errors share no other base class.
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        cause = re.sub(r"\x1b\[\d+m", "", str(root)).strip().split("\n\n")[0][:1000]
        raise UnsupportedModel(f"{failure}: {cause or type(root).__name__}") from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _check_mode(program: Any) -> None:
    nodes = (node for module in program.graph_module.modules() for node in module.graph.nodes)
    is_random = False
    for node in (node for node in nodes if hasattr(node.target, "_schema")):
        schema = node.target._schema
        given = dict(zip((x.name for x in schema.arguments), node.args, strict=False)) | node.kwargs
        # The exporter would take the running statistics, where the program takes the batch's.
        if (given.get("training") or given.get("use_input_stats")) and given.get("running_mean") is not None:
            raise UnsupportedModel(f"it was exported in training mode, in which it updates its norms; {_EVALUATE}")
        is_random |= bool("dropout" in schema.name and given.get("train") and given.get("p"))
    if is_random:
        warnings.warn(f"it was exported in training mode, so its dropout is random; {_EVALUATE}", stacklevel=1)


def _exported(program: Any) -> tuple[Any, list[str]]:
    """The model, and the buffers that a call changes. Their new contents are its last outputs."""
    export = partial(torch.onnx.export, opset_version=OPSET, optimize=False, verbose=False)
    try:
        made = export(program)
    except torch.onnx.OnnxExporterError:  # It knows some operators only in part, such as attention only with heads.
        made = export(program.run_decompositions())
    functional = made.exported_program
    specs = functional.graph_signature.output_specs
    if not any(spec.kind in _KEPT for spec in specs):
        return made.model, []
    # The exporter leaves such changes out, and would give the first call's results for ever.
    model, _ = _exported(_returning_all(functional))
    tensors = [spec for spec in specs if not isinstance(spec.arg, ConstantArgument)]
    pairs = list(zip(tensors, model.graph.outputs, strict=True))
    model.graph.outputs.clear()
    for kinds in ([OutputKind.USER_OUTPUT], _KEPT):
        model.graph.outputs.extend(value for spec, value in pairs if spec.kind in kinds)
    return model, [spec.target for spec in specs if spec.kind in _KEPT]


def _returning_all(program: Any) -> Any:
    specs = [replace(spec, kind=OutputKind.USER_OUTPUT, target=None) for spec in program.graph_signature.output_specs]
    call = program.module_call_graph[0]
    return torch.export.ExportedProgram(
        program.graph_module,
        program.graph,
        replace(program.graph_signature, output_specs=specs),
        program.state_dict,
        program.range_constraints,
        [replace(call, signature=replace(call.signature, out_spec=pytree.tree_structure((0,) * len(specs))))],
        constants=program.constants,
    )


def _remaining_states(graph: Any, names: Names, updated: Sequence[str]) -> list[Any]:
    successors = [graph.outputs.pop() for _ in updated][::-1]
    kept = {name: value for name, value in zip(updated, successors, strict=True) if name in graph.initializers}
    while len(graph.inputs) > len(names.inputs):
        graph.inputs.pop()
    graph.inputs.extend(states := [graph.initializers[name] for name in kept])
    graph.outputs.extend(kept.values())
    return states


def _name_parts(graph: Any, names: Names, states: Sequence[Any]) -> dict[str, str]:
    """Returns the name of each state's next value."""
    weights, count = dict(graph.initializers), len(names.outputs)
    results = [*names.outputs, *(f"{names.weights.get(state.name, state.name)}.next" for state in states)]
    inner = [value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs]
    graph.initializers.clear()
    wishes: dict[Any, str] = {}
    for value, wish in (
        *zip(graph.inputs, names.inputs, strict=False),
        *zip(graph.outputs, results, strict=True),
        *((value, names.weights.get(name, name)) for name, value in weights.items()),
        *((value, value.name) for value in inner if value.name),
    ):
        wishes.setdefault(value, wish)
    taken: set[str] = set()
    for value, wish in wishes.items():
        value.name = free_name(wish, taken)
        taken.add(value.name)
    for value in weights.values():
        value.metadata_props.clear()
        graph.register_initializer(value)
    return {state.name: value.name for state, value in zip(states, graph.outputs[count:], strict=True)}


def _name_dimensions(graph: Any, dimensions: Dimensions) -> None:
    labels = {str(formula): label for formula, label in dimensions.labels.items()}

    def renamed(text: str) -> str:
        return labels.get(text) or re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), text)

    for node in (nodes := list(ir.traversal.RecursiveGraphIterator(graph))):
        node.metadata_props.pop("pkg.torch.onnx.fx_node", None)
    for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else n.value and renamed(n.value) for n in value.shape])
    graph.metadata_props.clear()


def _simplify(model: Any) -> None:
    """Without the optimiser's rewrites, which take x + 1e-9 and x * 1.000005 for x."""
    common.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.IdentityEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)
