"""NumPy's files, read whole or a row at a time. Nothing in them is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.lib import format as npy

from tilewright.errors import UserError
from tilewright.tensor import Array, DType, Shape

T = TypeVar("T")

_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)
_PIECE = 1 << 20
_BLOCK = 16 << 20


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read '{path}': {error.strerror or error}") from error
    except _DAMAGE as error:
        raise UserError(f"'{path}' is not a file of numeric arrays, or is damaged; save it with numpy.savez") from error


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file, or the one array of an .npy file."""
    with _reading(path), path.open("rb") as stream:
        loaded = np.load(stream, allow_pickle=False)
        found = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    return {name: array for name, array in found.items() if isinstance(array, np.ndarray)}


def by_name(given: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    """An array for each input, in order. Each is given under the input's name, or as `arr_N` by its position."""
    keys = {name: name if name in given else f"arr_{position}" for position, name in enumerate(names)}
    causes = [f"input '{name}' is missing" for name, key in keys.items() if key not in given]
    causes += [f"'{key}' is not an input, or is given twice" for key in given if key not in keys.values()]
    if causes:
        wanted = ", ".join(f"'{name}'" for name in names) or "none"
        raise UserError(f"{'; '.join(causes)}. The model's inputs are {wanted}: give them by name or in this order")
    return {name: given[key] for name, key in keys.items()}


def dense(array: Array, wanted: DType) -> Array:
    if wanted is DType.BFLOAT16 and array.dtype == np.dtype("V2"):  # NumPy's files have no name for bfloat16.
        array = array.view(wanted.numpy)
    return np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


@dataclass(frozen=True)
class StoredArray:
    """Where an array's data is, as its header says."""

    path: Path
    member: str | None
    shape: Shape
    dtype: np.dtype[Any]
    is_fortran: bool
    offset: int


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """As `read_arrays`, from the headers alone."""
    with _reading(path), path.open("rb") as stream:
        if stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            return {"arr_0": _header(stream, path, None, path.stat().st_size)}
        found = {}
        with zipfile.ZipFile(stream) as archive:
            for entry in (entry for entry in archive.infolist() if entry.filename.endswith(".npy")):
                with archive.open(entry) as member:
                    found[entry.filename.removesuffix(".npy")] = _header(member, path, entry.filename, entry.file_size)
        return found


def _header(stream: IO[bytes], path: Path, member: str | None, length: int) -> StoredArray:
    stream.seek(0)
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if min(shape, default=0) < 0 or (not dtype.hasobject and stream.tell() + prod(shape) * dtype.itemsize > length):
        raise EOFError
    return StoredArray(path, member, shape, dtype, is_fortran, stream.tell())


class RowReader:
    """Holds an array's file open, so that rows in rising order take one pass over it, even if it is compressed."""

    def __init__(self, array: StoredArray, rows: int) -> None:
        """With one row, that is the whole array."""
        self._array, self._rows, self._size = array, rows, prod(array.shape) // rows
        self._block: tuple[range, Array] = range(0), np.empty(0)
        with _reading(array.path), ExitStack() as stack:
            self._stream: IO[bytes] = stack.enter_context(array.path.open("rb"))
            if array.member is not None:
                archive = stack.enter_context(zipfile.ZipFile(self._stream))
                if array.member not in archive.namelist():
                    raise EOFError
                self._stream = stack.enter_context(archive.open(array.member))
            self.close = stack.pop_all().close

    def row(self, index: int) -> Array:
        shape = self._array.shape[self._rows > 1 :]
        with _reading(self._array.path):
            if not self._array.is_fortran:
                return self._elements(index * self._size, self._size).reshape(shape)
            if index not in self._block[0]:
                self._block = self._columns(index)
            return self._block[1][:, index - self._block[0].start].reshape(shape, order="F").copy()

    def _columns(self, first: int) -> tuple[range, Array]:
        """In Fortran's order a row is spread over the whole file, so one pass gathers several."""
        width = self._array.dtype.itemsize
        taken = range(first, min(self._rows, first + max(1, _BLOCK // max(1, self._size * width))))
        block, step = np.empty((self._size, len(taken)), self._array.dtype), max(1, _PIECE // (self._rows * width))
        for start in range(0, self._size, step):
            piece = self._elements(start * self._rows, min(step, self._size - start) * self._rows)
            block[start : start + step] = piece.reshape(-1, self._rows)[:, taken.start : taken.stop]
        return taken, block

    def _elements(self, start: int, count: int) -> Array:
        dtype = self._array.dtype
        place = self._array.offset + start * dtype.itemsize
        if self._array.member is None:
            self._stream.seek(place)
        elif place < self._stream.tell():
            self._stream.seek(0)
        while (gap := place - self._stream.tell()) > 0:  # A zip's own seek takes far more memory, and skips the CRC.
            if not self._stream.read(min(gap, _PIECE)):
                raise EOFError
        return np.frombuffer(bytearray(self._stream.read(count * dtype.itemsize)), dtype, count)
