"""Reading a model's file: its graph, what it declares, and the further signatures that go into a library with it."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.api.examples import model_path
from tilewright.api.options import Source
from tilewright.errors import UserError
from tilewright.graph import Graph, SizeWishes
from tilewright.importers.load import (
    convert,
    declared_inputs,
    decoder_inputs,
    load_graph,
    needs_converting,
    signatures_of,
    tensor_names,
)
from tilewright.importers.onnx.decoder import tokens_input
from tilewright.importers.shapes import DeclaredInput, Shapes, proposed_shapes, stated_sizes
from tilewright.temporary import temporary_folder
from tilewright.tensor import Array

__all__ = [
    "convert",
    "declared_inputs",
    "decoder_inputs",
    "file_of",
    "further_graphs",
    "further_sources",
    "given_inputs",
    "needs_converting",
    "read_graph",
    "signatures_of",
    "tensor_names",
    "with_state",
]


@contextmanager
def file_of(model: Any, example_inputs: Any, dynamic_shapes: Any, shapes: Shapes) -> Iterator[Path]:
    """A path as it is, or a temporary ONNX file of a model that PyTorch holds."""
    if isinstance(model, str | os.PathLike):
        if example_inputs is not None or dynamic_shapes is not None:
            raise UserError("example inputs and dynamic_shapes are for an nn.Module; for a file, give shapes=")
        yield model_path(os.fspath(model))
        return
    if "torch" not in sys.modules:
        raise UserError(f"a {type(model).__name__} is no model; give a file's path, an nn.Module or an ExportedProgram")
    from tilewright.importers.pytorch.conversion import require_extra

    require_extra()
    from tilewright.importers.pytorch.modules import written

    with temporary_folder() as folder:
        try:
            yield written(model, example_inputs, dynamic_shapes, shapes, folder)
        except UserError as error:  # The file's place would mean nothing to the user.
            error.args = (re.sub(re.escape(str(folder)) + r".(\w+)\.onnx", r"\1", str(error)),)
            raise


def read_graph(source: Source, samples: Mapping[str, Array] | None = None) -> Graph:
    """`samples` are the inputs of one call, which bound any size that depends on data and has no other bound."""
    if source.positions and source.states:
        for name in sorted(decoder_inputs(source.path) & {*source.states.values()}):
            raise UserError(f"{source.path}: with --context, the library keeps '{name}' already; leave out its --state")
    return load_graph(
        source.path,
        _with_state_shapes(source),
        inputs=source.cut_inputs,
        outputs=source.cut_outputs,
        signature=source.signature,
        wishes=SizeWishes(source.typical, source.max_sizes, samples=samples, context=source.positions),
        states=source.states,
    )


def given_inputs(source: Source, named: Collection[str] = ()) -> list[DeclaredInput]:
    """Those of the file that the library's caller gives. A sequence has the members that are `named`."""
    kept = {*source.states.values(), *(decoder_inputs(source.path) if source.positions else ())}
    return [item for item in declared_inputs(source.path, source.signature, named) if item.name not in kept]


def with_state(source: Source, context: int | None, states: Mapping[str, str]) -> Source:
    """The source keeping these. Shapes that were chosen for another context are left to the new one."""
    if context != source.positions:
        declared = declared_inputs(source.path, source.signature, source.shapes)
        stale = decoder_inputs(source.path)
        stale |= {tokens_input([item for item in declared if item.name not in stale]).name} if stale else set()
        shapes = {name: shape for name, shape in source.shapes.items() if name not in stale}
        source = replace(source, shapes=shapes, typical={n: x for n, x in source.typical.items() if n not in stale})
    return replace(source, positions=context, states=states)


def _with_state_shapes(source: Source) -> Shapes:
    """A state's dimension that nothing else decides gets its usual size, such as a batch of one."""
    if source.shapes.keys() >= {*source.states.values()}:
        return source.shapes
    declared = declared_inputs(source.path, source.signature, source.shapes)
    stated, usual = stated_sizes(declared, source.shapes), proposed_shapes(declared, source.shapes)
    states = (item for item in declared if item.name in source.states.values() and item.dimensions)
    sizes = {x.name: [stated.get(d, n) for d, n in zip(x.dimensions or (), usual[x.name], strict=True)] for x in states}
    return {**sizes, **source.shapes}


def further_sources(source: Source) -> list[Source]:
    """None if one signature was asked for, or if the graph is cut. A file's faults are told when it is read."""
    if source.signature is not None or source.cut_inputs or source.cut_outputs or source.states:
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
