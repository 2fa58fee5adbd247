"""A model's inputs and outputs as NumPy files."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from tilewright.api.options import Source
from tilewright.api.sources import given_inputs
from tilewright.errors import UserError
from tilewright.graph import Graph, Value, given_sizes
from tilewright.importers.array_files import by_name, dense, read_arrays
from tilewright.importers.onnx.decoder import tokens_input, with_any_tokens
from tilewright.importers.shapes import Extents, stated_sizes
from tilewright.tensor import Array, Shape, Symbol
from tilewright.whole_file import whole_file


class InputFile:
    """A file of arrays for a model. Whatever is wrong with them is blamed on the file."""

    def __init__(self, path: Path) -> None:
        self._path, self._arrays = path, read_arrays(path)

    def shaping(self, source: Source) -> Source:
        """The source with its dynamic shapes fixed by the arrays. For a graph that is cut, only names can do that."""
        declared = {item.name: item for item in given_inputs(source, self._arrays)}
        names, stated = list(declared), stated_sizes(list(declared.values()), source.shapes)
        if source.cut_inputs or source.cut_outputs:
            named = {name: self._arrays[name] for name in (*names, *source.cut_inputs) if name in self._arrays}
        else:
            with self._blamed():
                named = by_name(self._arrays, names)

        def extents(name: str, shape: Shape) -> Extents:
            """A range holds wherever its dimension's name appears."""
            labels = name in declared and declared[name].dimensions
            ranges = [stated.get(label) for label in labels or ()]
            if len(ranges) != len(shape):
                return shape
            return tuple(x if isinstance(x, range) else n for x, n in zip(ranges, shape, strict=True))

        shapes = {name: extents(name, x.shape) for name, x in named.items()}
        if source.positions and declared and (tokens := tokens_input(list(declared.values()))).name in shapes:
            shapes[tokens.name] = with_any_tokens(tokens, shapes[tokens.name], source.positions)
            stated |= stated_sizes([tokens], {tokens.name: source.shapes.get(tokens.name, shapes[tokens.name])})
            shapes |= {name: extents(name, x.shape) for name, x in named.items() if name != tokens.name}
        return replace(source, shapes=shapes | dict(source.shapes))

    def samples(self, source: Source) -> dict[str, Array] | None:
        """By input, if it holds them all. A wrong type is put right here, and refused when the model runs."""
        declared = {item.name: item.dtype for item in given_inputs(source, self._arrays)}
        try:
            given = by_name(self._arrays, [*declared, *(x for x in source.cut_inputs if x not in declared)])
            return {
                n: dense(x, declared[n]).astype(declared[n].numpy, copy=False) if n in declared else x
                for n, x in given.items()
            }
        except (UserError, ValueError, TypeError):
            return None

    def inputs_for(self, graph: Graph) -> list[Array]:
        with self._blamed():
            return inputs_for(graph, self._arrays)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self._path}: {error}") from error


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez` does, which cannot store an array named "file"."""
    with whole_file(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def inputs_for(graph: Graph, given: Mapping[str, Array]) -> list[Array]:
    """The graph's inputs in order, dense and in this machine's byte order. No value is converted."""
    arrays = [dense(array, graph.values[name].dtype) for name, array in by_name(given, graph.inputs).items()]
    causes = [_mismatch(array, graph.values[name]) for name, array in zip(graph.inputs, arrays, strict=True)]
    if any(causes):
        raise UserError("; ".join(filter(None, causes)))
    sizes_of(graph, arrays)
    return arrays


def sizes_of(graph: Graph, inputs: Sequence[Array]) -> dict[Symbol, int]:
    """Those with which the inputs call the model. Refuses any that it cannot take."""
    return given_sizes(graph, {n: x.shape for n, x in zip(graph.inputs, inputs, strict=True)}) if graph.given else {}


def _mismatch(array: Array, value: Value) -> str:
    if array.dtype != value.dtype.numpy:
        return (
            f"input '{value.name}' must be {value.dtype}, not {array.dtype}; convert it with .astype('{value.dtype}')"
        )
    if array.shape != value.shape and not value.varies:
        return f"input '{value.name}' must have shape {value.shape}, not {array.shape}"
    return ""
