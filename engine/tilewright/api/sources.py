"""Reading a model's file: its graph, what it declares, and the further signatures that go into a library with it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tilewright.api.options import Source
from tilewright.errors import UserError
from tilewright.graph import Graph, SizeWishes
from tilewright.importers.load import declared_inputs, load_graph, signatures_of, tensor_names
from tilewright.tensor import Array

__all__ = ["declared_inputs", "further_graphs", "further_sources", "read_graph", "signatures_of", "tensor_names"]


def read_graph(source: Source, samples: Mapping[str, Array] | None = None) -> Graph:
    """`samples` are the inputs of one call, which bound any size that depends on data and has no other bound."""
    return load_graph(
        source.path,
        source.shapes,
        inputs=source.cut_inputs,
        outputs=source.cut_outputs,
        signature=source.signature,
        wishes=SizeWishes(source.typical, source.max_sizes, samples=samples),
    )


def further_sources(source: Source) -> list[Source]:
    """None if one signature was asked for, or if the graph is cut. A file's faults are told when it is read."""
    if source.signature is not None or source.cut_inputs or source.cut_outputs:
        return []
    try:
        return [replace(source, signature=key) for key in signatures_of(source.path)[1:]]
    except UserError:
        return []


def further_graphs(source: Source, warn: Callable[[str], object]) -> Iterator[tuple[Source, Graph]]:
    """Those that compile. One that does not, such as a training step, must not cost the user the others."""
    for further in further_sources(source):
        try:
            yield further, read_graph(further)
        except UserError as error:
            warn(f"the signature '{further.signature}' is left out: {error}")
