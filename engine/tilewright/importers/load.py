"""From a model file of any format to a graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tilewright.errors import UserError
from tilewright.graph.model import Graph
from tilewright.importers.formats import Format, model_format
from tilewright.importers.onnx.file import open_model
from tilewright.importers.onnx.reader import onnx_inputs, onnx_tensor_names, read_onnx
from tilewright.importers.shapes import DeclaredInput
from tilewright.importers.tflite.reader import read_tflite, tflite_inputs
from tilewright.importers.tflite.schema import parse


def load_graph(
    path: Path | str,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Graph:
    """The model at fixed `shapes`. Tensors named in `inputs` and `outputs` cut it: only what lies between is read."""
    path = Path(path)
    with _naming(path):
        if model_format(path) is Format.TFLITE:
            return read_tflite(path, shapes or {}, inputs, outputs)
        return read_onnx(open_model(path), shapes or {}, inputs, outputs)


def declared_inputs(path: Path | str) -> list[DeclaredInput]:
    path = Path(path)
    with _naming(path):
        return tflite_inputs(path) if model_format(path) is Format.TFLITE else onnx_inputs(open_model(path))


def tensor_names(path: Path | str) -> list[str]:
    """The names at which the model can be cut."""
    path = Path(path)
    with _naming(path):
        if model_format(path) is Format.TFLITE:
            return [tensor.name for tensor in parse(path.read_bytes())[0].tensors]
        return onnx_tensor_names(open_model(path))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args = (f"{path}: {error}",)
        raise
    except OSError as error:
        raise UserError(f"{path}: cannot read {error.filename or 'the file'}: {error.strerror}") from error
