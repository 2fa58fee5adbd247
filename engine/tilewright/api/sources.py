"""Reading a model's file: its graph, what it declares, and the further signatures that go into a library with it."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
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
    load_graph,
    needs_converting,
    signatures_of,
    tensor_names,
)
from tilewright.importers.shapes import Shapes
from tilewright.temporary import temporary_folder
from tilewright.tensor import Array

__all__ = [
    "convert",
    "declared_inputs",
    "file_of",
    "further_graphs",
    "further_sources",
    "needs_converting",
    "read_graph",
    "signatures_of",
    "tensor_names",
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
