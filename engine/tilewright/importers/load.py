"""From a model file of any format to a graph."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path

from tilewright.errors import UserError
from tilewright.graph import NO_WISHES, Graph, SizeWishes
from tilewright.graph.feedback import with_outputs_fed_back
from tilewright.importers import tflite
from tilewright.importers.agreement import read_in_agreement
from tilewright.importers.description import Description
from tilewright.importers.onnx.decoder import inputs_kept_by
from tilewright.importers.onnx.description import describe_onnx, onnx_weights
from tilewright.importers.onnx.file import onnx_path, open_model
from tilewright.importers.onnx.pasts import find_pasts
from tilewright.importers.onnx.reader import onnx_inputs, onnx_tensor_names, read_onnx
from tilewright.importers.other_files import other_kind
from tilewright.importers.pytorch.archive import is_program
from tilewright.importers.shapes import DeclaredInput, Shapes
from tilewright.importers.statistics import Statistics, statistics_of


class Format(Enum):
    ONNX = "onnx"
    """Also a PyTorch program, which is read as the ONNX model that it converts to."""
    TFLITE = "tflite"


def load_graph(
    path: Path | str,
    shapes: Shapes | None = None,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    signature: str | None = None,
    wishes: SizeWishes = NO_WISHES,
    states: Mapping[str, str] | None = None,
) -> Graph:
    """The model at `shapes`. Tensors named in `inputs` and `outputs` cut it: only what lies between is read.

    `states` names the input that each of some outputs becomes in the next call.
    """
    with _naming(path := Path(path)):
        if model_format(path) is Format.TFLITE:
            if wishes.context is not None:
                raise UserError("--context takes an ONNX decoder; pair a TFLite model's states with --state")
            read = partial(tflite.reader.read_tflite, path, shapes or {}, inputs, outputs, signature)
        elif signature is not None:
            raise UserError(f"there is no signature '{signature}'; only TFLite files have signatures")
        else:
            read = partial(read_onnx, open_model(path), shapes or {}, inputs, outputs)
        graph = read_in_agreement(read, wishes)
        return with_outputs_fed_back(graph, states) if states else graph


def decoder_inputs(path: Path | str) -> set[str]:
    """The names of the inputs that `--context` would take over. A model that is no decoder has none."""
    with _naming(path := Path(path)):
        pasts = None if model_format(path) is Format.TFLITE else find_pasts(open_model(path).model.graph)
        return inputs_kept_by(pasts) if pasts and pasts.growing else set()


def needs_converting(path: Path) -> bool:
    """Whether reading it may first take PyTorch many seconds."""
    try:
        return is_program(path)
    except OSError:
        return False


def convert(path: Path) -> None:
    """Does that ahead of the reading."""
    with _naming(path):
        onnx_path(path)


def signatures_of(path: Path | str) -> list[str]:
    """The keys of a TFLite file's signatures, the default one first. Its key is empty if the file gives it none."""
    with _naming(path := Path(path)):
        if model_format(path) is Format.TFLITE:
            return list(tflite.reader.entry_points(tflite.schema.parse(path.read_bytes())))
        return [""]


def declared_inputs(path: Path | str, signature: str | None = None, given: Collection[str] = ()) -> list[DeclaredInput]:
    """A sequence has the members whose names are `given`."""
    with _naming(path := Path(path)):
        if model_format(path) is Format.TFLITE:
            return tflite.reader.tflite_inputs(path, signature)
        return onnx_inputs(open_model(path), given)


def tensor_names(path: Path | str, signature: str | None = None) -> list[str]:
    """The names at which the model can be cut."""
    with _naming(path := Path(path)):
        if model_format(path) is Format.TFLITE:
            return [tensor.name for tensor in tflite.reader.main_subgraph(path, signature).tensors]
        return onnx_tensor_names(open_model(path))


def describe_file(path: Path, signature: str | None = None) -> Description:
    with _naming(path):
        if model_format(path) is Format.TFLITE:
            return tflite.description.describe_tflite(path.read_bytes(), signature)
        if signature is not None:
            raise UserError(f"there is no signature '{signature}'; only TFLite files have signatures")
        description = describe_onnx(open_model(path))
        return replace(description, format="PyTorch") if is_program(path) else description


def weight_statistics(path: Path, tensor: int) -> Statistics:
    """Of the constant that has this number in the file's description."""
    with _naming(path):
        try:
            if model_format(path) is Format.TFLITE:
                return statistics_of(*tflite.description.tflite_weights(path.read_bytes(), tensor))
            return statistics_of(*onnx_weights(open_model(path), tensor))
        except LookupError as error:
            raise UserError("the file has changed; read it again") from error


def files_beside(path: Path) -> list[Path]:
    """Those that hold an ONNX model's external data. Any other file has none."""
    try:
        file = open_model(path) if model_format(path) is Format.ONNX and not is_program(path) else None
    except UserError:
        return []
    with _naming(path):
        return file.external_files() if file else []


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args = (f"{path}: {error}",)
        raise
    except OSError as error:
        raise UserError(f"{path}: cannot read {error.filename or 'the file'}: {error.strerror}") from error


def model_format(path: Path) -> Format:
    """Tells what a file is from its first bytes, whatever its name, and explains one that is not a model."""
    if path.is_dir():
        saved_model = (path / "saved_model.pb").exists()
        way_out = "convert this SavedModel with tf.lite.TFLiteConverter" if saved_model else "name the model in it"
        raise UserError(f"this is a folder, not a model; {way_out}")
    if not path.is_file():
        raise UserError("there is no such file; check the path")
    with path.open("rb") as file:
        head = file.read(1024)
    if head[4:8] == b"TFL3":
        return Format.TFLITE
    if is_program(path):
        return Format.ONNX
    if cause := other_kind(head, path):
        raise UserError(cause)
    return Format.TFLITE if path.suffix.lower() == ".tflite" and not head.startswith(b"\x08") else Format.ONNX
