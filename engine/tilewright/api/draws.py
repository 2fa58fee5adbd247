"""Another runtime draws other random numbers, so it is given the library's, as if they were inputs."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.api.options import Source
from tilewright.api.streams import file_inputs
from tilewright.errors import UserError
from tilewright.graph import RANDOM_STATE, Graph, Value, evaluate_values, pruned
from tilewright.importers.load import Format, model_format, tensor_names
from tilewright.importers.references import Reference, reference_for
from tilewright.tensor import Array


def reference_with_draws(
    source: Source, graph: Graph, inputs: Mapping[str, Array], wanted: Mapping[str, Value]
) -> Reference:
    """For a first call. It lacks what follows from draws that cannot be cut out, in a subgraph or in a TFLite file."""
    inputs = file_inputs(source, graph, inputs)
    origins = {node.origin for node in graph.nodes if RANDOM_STATE in node.inputs}
    if not origins:
        return reference_for(source.path, inputs, wanted, source.signature)
    named = set(tensor_names(source.path) if model_format(source.path) is Format.ONNX else ())
    drawn, unknown = list[str](), {RANDOM_STATE}
    for node in graph.nodes:
        if not unknown.isdisjoint((*node.inputs, *node.controls)):
            given = [name for name in node.outputs if name in named and node.origin in origins]
            drawn += given
            unknown.update(name for name in node.outputs if name not in given)
    if unknown.issuperset(graph.outputs):
        raise UserError("all its outputs follow from random numbers that the other runtime cannot be given")
    values = evaluate_values(pruned(replace(graph, outputs=tuple(drawn), found=())), inputs)
    known = {name: value for name, value in wanted.items() if name not in unknown}
    return reference_for(source.path, {**inputs, **{name: values[name] for name in drawn}}, known, source.signature)
