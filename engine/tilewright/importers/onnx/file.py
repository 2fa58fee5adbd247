"""An ONNX file and the tensors stored in it or beside it."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import MAX_FOLDED_BYTES
from tilewright.importers.pytorch.archive import is_program
from tilewright.importers.terms import Terms
from tilewright.tensor import Array, DType

DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}
"""By ONNX's number for the type."""

_MAX_FILE_BYTES = 2**31 - 1


def dtype_of(number: int) -> DType:
    if number not in DTYPES:
        raise UnsupportedModel(f"tensors of type {type_name(number)} are not supported")
    return DTYPES[number]


def type_name(number: int) -> str:
    return TensorProto.DataType.Name(number).lower() if number in TensorProto.DataType.values() else f"number {number}"


@dataclass(frozen=True)
class ModelFile:
    model: ModelProto
    path: Path | None = None
    """None for a model that exists only in memory."""
    name: str = "model"

    @property
    def terms(self) -> Terms:
        return Terms.of({entry.key: entry.value for entry in self.model.metadata_props})

    def array(self, tensor: TensorProto | SparseTensorProto) -> Array:
        """A stored tensor. Types narrower than a byte, and 8-bit floats, come as `ml_dtypes` has them."""
        if isinstance(tensor, SparseTensorProto):
            return self._dense(tensor)
        if tensor.data_type in (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128):
            dtype_of(tensor.data_type)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor)
            tensor = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a dimension is negative")
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise DamagedModel(f"tensor '{tensor.name}' is damaged ({error}); export the model again") from error

    def external_files(self) -> list[Path]:
        entries = (entry for tensor in tensors_within(self.model) for entry in tensor.external_data)
        return [self._beside(name) for name in dict.fromkeys(x.value for x in entries if x.key == "location")]

    def _external(self, tensor: TensorProto) -> bytes:
        source, offset, length = self.place(tensor)
        with source.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def place(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of external data."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        source = self._beside(entries.get("location", ""))
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", _stored_bytes(tensor)))
        except ValueError as error:
            raise DamagedModel(f"tensor '{tensor.name}' has a damaged place in '{source.name}'") from error
        with source.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise DamagedModel(f"its external data '{source.name}' is a Git LFS pointer; run 'git lfs pull'")
            if min(offset, length) < 0 or offset + length > source.stat().st_size:
                raise DamagedModel(f"its external data '{source.name}' is truncated; download it again")
        return source, offset, length

    def _beside(self, location: str) -> Path:
        if self.path is None:
            raise DamagedModel(f"the external data '{location}' has not been loaded; load the model with onnx.load")
        outside = DamagedModel(f"its external data '{location}' lies outside the model's folder; move it inside")
        relative = Path(location.replace("\\", "/"))
        if "\0" in location or relative.anchor or ".." in relative.parts:
            raise outside
        source = self.path.parent / relative
        if not source.is_file():
            raise DamagedModel(f"its external data '{location}' is missing; put that file beside the model")
        # Download caches link both the model and its data into one store, so the model's real folder counts too.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(source.resolve().is_relative_to(folder) for folder in folders):
            raise outside
        return source

    def _dense(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        if prod(tensor.dims) * values.itemsize > MAX_FOLDED_BYTES:
            raise UnsupportedModel(f"a sparse tensor of shape {list(tensor.dims)} is past the limit on constants")
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        try:
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        except (ValueError, IndexError, TypeError) as error:
            raise DamagedModel(f"sparse tensor '{tensor.values.name}' is damaged ({error})") from error
        return dense


class DamagedModel(UserError):
    """A fault of the file as a whole, after which nothing more of it is worth reading."""


def onnx_path(path: Path) -> Path:
    """The file itself or, for a PyTorch program, what that converts to."""
    if not is_program(path):
        return path
    from tilewright.importers.pytorch.conversion import converted  # Only its own files should pay for loading it.

    return converted(path)


def open_model(path: Path) -> ModelFile:
    """An ONNX file, or a PyTorch program as one."""
    name, path = path.stem, onnx_path(path)
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError("an ONNX file cannot be larger than 2 GiB; save the model with external data")
    try:
        model = ModelProto.FromString(np.memmap(path, mode="r").data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise UnsupportedModel("its subgraphs nest deeper than the file format's limit of about 30") from error
        model = ModelProto()
    if not model.graph.output or not (model.opset_import or 0 < model.ir_version < 3):
        raise DamagedModel(
            "this is not an ONNX or TFLite model, or it is truncated or damaged; download or export it again"
        )
    return ModelFile(model, path, name)


def tensors_within(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from tensors_within(inner)


def _stored_bytes(tensor: TensorProto) -> int:
    name = type_name(tensor.data_type)
    narrow = 2 if name.endswith("int2") else 4 if name.endswith("int4") or name.startswith("float4") else 8
    return -(-prod(tensor.dims) * (DTYPES[tensor.data_type].bits if tensor.data_type in DTYPES else narrow) // 8)
