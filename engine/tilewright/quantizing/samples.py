"""Samples of a model's inputs, as people have them. Each is read when it is asked for, and none is kept."""

import bisect
import copy
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from tilewright.errors import UserError
from tilewright.importers.array_files import RowReader, StoredArray, by_name, dense, stored_arrays
from tilewright.importers.shapes import UNNAMED, DeclaredInput, Shapes, extents_text, stated_sizes
from tilewright.quantizing.images import IMAGE_SUFFIXES, NOT_STATED, Dimension, ImageReader, ImageSettings
from tilewright.tensor import Array, DType, Shape

Sample = dict[str, Array]
GivenSamples = str | os.PathLike[str] | Array | Mapping[str, Any] | Sequence[Any]
"""A file or a folder; arrays with one more leading axis; or a sequence of samples, each a file, an array for the only
input, a tuple of arrays, or a dict of them."""

ARRAY_SUFFIXES = (".npz", ".npy")


@dataclass(frozen=True)
class _Part:
    """A file, or its like in memory, with one or more samples."""

    name: str
    count: int = 1
    arrays: Mapping[str, StoredArray | Array] | None = None
    shapes: Mapping[str, Shape] | None = None
    """Of each of its samples."""
    images: Sequence[Path] = ()


class Samples(Sequence[Sample]):
    """Each holds an array for every input, in order, finite and of that input's type and rank.

    A folder's are in the order of their paths, so often class by class. Reading in rising order is the fastest.
    """

    def __init__(
        self,
        given: GivenSamples,
        inputs: Sequence[DeclaredInput],
        images: ImageSettings = NOT_STATED,
        shapes: Shapes | None = None,
    ) -> None:
        """`shapes` narrow the inputs' dynamic dimensions."""
        self.inputs, self._rows = tuple(inputs), _Rows()
        self._dimensions = _dimensions(inputs, shapes or {})
        self._reader: ImageReader | None = None
        self.name = os.fspath(given) if isinstance(given, str | os.PathLike) else "the samples"
        if not inputs:
            raise UserError(f"{self.name}: the model has no inputs, so it takes no samples")
        self._parts = [part for part in self._parts_of(given, images) if part.count]
        self._starts = [0, *itertools.accumulate(part.count for part in self._parts)]
        self._taken: Sequence[int] = range(self._starts[-1])
        if images.stated and not self._reader:
            raise UserError(f"{self.name}: arrays are taken as they are, so leave out {' and '.join(images.stated)}")
        self.require(1)

    def __len__(self) -> int:
        return len(self._taken)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Sample | Self:
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        part, row = self._place(index)
        found = {self.inputs[0].name: self._reader.sample(part.images)} if self._reader else self._rows.read(part, row)
        with _blamed(self.name_of(index)):
            if self._reader and (cause := self._misfit({name: array.shape for name, array in found.items()})):
                raise UserError(cause)
            return {item.name: _converted(found[item.name], item) for item in self.inputs}

    def subset(self, indices: Sequence[int]) -> Self:
        chosen = copy.copy(self)
        chosen._taken, chosen._rows = [self._taken[index] for index in indices], _Rows()
        return chosen

    def name_of(self, index: int) -> str:
        part, row = self._place(index)
        return f"{part.name}, sample {row}" if part.count > 1 else part.name

    def shapes_of(self, index: int) -> Mapping[str, Shape]:
        """Without reading it, unless it is an image whose size is open."""
        if self._reader and self._reader.shape:
            return {self.inputs[0].name: self._reader.shape}
        return self._place(index)[0].shapes or {name: array.shape for name, array in self[index].items()}

    def require(self, least: int, purpose: str = "") -> None:
        if len(self) < least:
            held = "no samples" if not self else f"only {len(self)} sample{'s' * (len(self) > 1)}"
            raise UserError(f"{self.name}: it holds {held}; give at least {least}{f' {purpose}' * bool(purpose)}")

    @property
    def summary(self) -> str:
        counted = f"{len(self):,} sample{'s' * (len(self) != 1)}"
        return f"{counted} from images ({self._reader.summary})" if self._reader else counted

    def _place(self, index: int) -> tuple[_Part, int]:
        number = bisect.bisect_right(self._starts, taken := self._taken[index]) - 1
        return self._parts[number], taken - self._starts[number]

    def _parts_of(self, given: GivenSamples, images: ImageSettings) -> list[_Part]:
        if isinstance(given, str | os.PathLike):
            files = sample_files(Path(given), prefer_images=bool(images.stated))
            return self._file_parts(files, images, is_stack=not Path(given).is_dir())
        if isinstance(given, Mapping) or hasattr(given, "__array__") or not hasattr(given, "__iter__"):
            return [self._part(self.name, _in_memory(given, self.name), is_stack=True)]
        items = list(given)
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            return self._file_parts(list(map(Path, items)), images, is_stack=False)
        named = ((f"sample {index}", item) for index, item in enumerate(items))
        return [self._part(name, _in_memory(item, name), is_stack=False) for name, item in named]

    def _file_parts(self, files: Sequence[Path], images: ImageSettings, *, is_stack: bool) -> list[_Part]:
        if not is_image(files[0]):
            return [self._part(str(path), stored_arrays(path), is_stack=is_stack) for path in files]
        with _blamed(self.name):
            if len(self.inputs) > 1:
                names = ", ".join(f"'{item.name}'" for item in self.inputs)
                raise UserError(f"an image gives one input, and the model has {names}; give .npz files with them all")
            self._reader = ImageReader(self.inputs[0], self._dimensions[self.inputs[0].name], images)
            if len(files) < (batch := self._reader.batch):
                raise UserError(f"the model takes {batch} images at once, and there are only {len(files)}; give more")
        starts = range(0, len(files) - batch + 1, batch)
        return [_Part(str(files[start]), images=files[start : start + batch]) for start in starts]

    def _part(self, name: str, given: Mapping[str, StoredArray | Array], *, is_stack: bool) -> _Part:
        """Where its shapes can be read either way, `is_stack` says whether the first axis counts samples."""
        names = [item.name for item in self.inputs]
        with _blamed(name):
            if all(key in given for key in names):
                given = {key: given[key] for key in names}  # Labels may lie beside them.
            elif len(given) == len(names) == 1:
                given = dict(zip(names, given.values(), strict=True))
            arrays = by_name(given, names)
            for item in self.inputs:
                _require_numbers(arrays[item.name].dtype, item)
            alone = {key: tuple(array.shape) for key, array in arrays.items()}
            counts = {key: shape[0] if shape else None for key, shape in alone.items()}
            readings = [(1, alone)]
            if len(set(counts.values())) == 1 and (count := counts[names[0]]) is not None:
                readings.insert(0 if is_stack else 1, (count, {key: shape[1:] for key, shape in alone.items()}))
            causes = []
            for count, shapes in readings:
                batched = {key: self._batched(key, shape) for key, shape in shapes.items()}
                if not (cause := self._misfit(batched, alone)):
                    return _Part(name, count, arrays, batched)
                causes.append(cause)
            if len(readings) == 1 and len(names) > 1 and is_stack:
                held = ", ".join(f"'{key}' {shape}" for key, shape in alone.items())
                raise UserError(f"the first axis of every array counts the samples, but the shapes are {held}")
            raise UserError(causes[0] + ", with one more axis in front that counts the samples" * is_stack)

    def _batched(self, name: str, shape: Shape) -> Shape:
        """With a batch axis of 1 that was left out."""
        return (1, *shape) if len(shape) + 1 == len(self._dimensions[name] or ()) else shape

    def _misfit(self, shapes: Mapping[str, Shape], stated: Mapping[str, Shape] | None = None) -> str:
        sizes: dict[str, tuple[str, int]] = {}
        for item in self.inputs:
            shape, wanted = shapes[item.name], self._dimensions[item.name]
            if wanted is None:
                continue
            if len(shape) != len(wanted) or not all(map(_allows, wanted, shape)):
                text = ", ".join(x if isinstance(x, str) else extents_text([x]) for x in wanted)
                return f"the data for input '{item.name}' has shape {(stated or shapes)[item.name]}; give ({text})"
            for label, size in zip(item.dimensions or (), shape, strict=False):
                if isinstance(label, str) and label not in (UNNAMED, "None"):
                    other, known = sizes.setdefault(label, (item.name, size))
                    if known != size and other != item.name:
                        return f"'{label}' is {known} in input '{other}' and {size} in '{item.name}'; make them agree"
        return ""


class _Rows:
    """The files of the part that was last read stay open, until it has been read to its end."""

    def __init__(self) -> None:
        self._lock, self._part = threading.Lock(), _Part("")
        self._readers: dict[str, RowReader] = {}
        weakref.finalize(self, _close, self._readers)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Rows, ()

    def read(self, part: _Part, row: int) -> Sample:
        assert part.arrays is not None and part.shapes is not None
        with self._lock:
            if part is not self._part:
                _close(self._readers)
            self._part, found = part, {}
            for name, array in part.arrays.items():
                if isinstance(array, StoredArray) and name not in self._readers:
                    self._readers[name] = RowReader(array, part.count)
                if isinstance(array, StoredArray):
                    found[name] = self._readers[name].row(row).reshape(part.shapes[name])
                else:
                    found[name] = np.array(array[row] if part.count > 1 else array).reshape(part.shapes[name])
            if row == part.count - 1:
                _close(self._readers)
            return found


def _close(readers: dict[str, RowReader]) -> None:
    while readers:
        readers.popitem()[1].close()


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def sample_files(path: Path, *, prefer_images: bool = False) -> list[Path]:
    """The file itself, or a folder's at any depth: either its images or its arrays."""
    if not os.path.isdir(path):  # noqa: PTH112
        if not os.path.exists(path):  # noqa: PTH110
            raise UserError(f"{path}: there is no such file or folder; check the path")
        return [path]
    files = sorted(_files_in(path, set()))
    images, arrays = list(filter(is_image, files)), [x for x in files if x.suffix.lower() in ARRAY_SUFFIXES]
    if images and arrays and not prefer_images:
        raise UserError(
            f"{path}: it holds both images ('{images[0].name}') and arrays ('{arrays[0].name}'); "
            "give --normalize to take the images, or move them away to take the arrays"
        )
    if not images and not arrays:
        raise UserError(f"{path}: it holds no samples; give a folder of .npz, .npy or image files")
    return images or arrays


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, each folder once. What file managers and archivers leave behind is passed over."""
    seen.add(folder.resolve())
    try:
        paths = sorted(
            x for x in folder.iterdir() if not x.name.startswith(".") and x.name not in ("__MACOSX", "@eaDir")
        )
    except OSError as error:
        raise UserError(f"cannot read '{folder}': {error.strerror}") from error
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112
            yield path
        elif path.resolve() not in seen:
            yield from _files_in(path, seen)


def _dimensions(inputs: Sequence[DeclaredInput], shapes: Shapes) -> dict[str, Sequence[Dimension] | None]:
    sizes = stated_sizes(inputs, shapes)
    own = {
        x.name: x.dimensions and [sizes.get(d, d) if isinstance(d, str) else d for d in x.dimensions] for x in inputs
    }
    return {name: shapes.get(name, dimensions) for name, dimensions in own.items()}


def _allows(dimension: Dimension, size: int) -> bool:
    return isinstance(dimension, str) or (size in dimension if isinstance(dimension, range) else size == dimension)


def _in_memory(given: Any, name: str) -> dict[str, Array]:
    if not isinstance(given, Mapping):
        is_several = isinstance(given, tuple | list) and all(getattr(x, "ndim", 0) for x in given[:1])
        given = {f"arr_{position}": x for position, x in enumerate(given if is_several else [given])}
    try:
        return {key: np.asarray(array) for key, array in given.items()}
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{name}: this is no array ({error}); give samples that differ in size as a list") from error


def _require_numbers(dtype: np.dtype[Any], item: DeclaredInput) -> None:
    if (
        dtype.kind not in "biuf"
        and dtype.name != "bfloat16"
        and (item.dtype, dtype) != (DType.BFLOAT16, np.dtype("V2"))
    ):
        held = "Python objects, which are never unpickled" if dtype.hasobject else str(dtype)
        raise UserError(f"the data for input '{item.name}' is {held}; save numeric arrays, a file a sample if need be")
    if dtype.kind in "iu" and item.dtype.is_float:
        raise UserError(
            f"input '{item.name}' takes {item.dtype}, and the data is {dtype}; "
            f"normalise it as in training, and convert it with .astype('{item.dtype}')"
        )


def _converted(given: Array, item: DeclaredInput) -> Array:
    given = dense(given, item.dtype)
    if not np.isfinite(given).all():
        found = "a NaN" if np.isnan(given).any() else "an infinity"
        raise UserError(f"the data for input '{item.name}' holds {found}; mend or remove this sample")
    with np.errstate(all="ignore"):
        array = given.astype(item.dtype.numpy, copy=False)
    if array is not given and not (np.isfinite(array) if item.dtype.is_float else array == given).all():
        raise UserError(f"input '{item.name}' takes {item.dtype}, which cannot hold this data; mend or remove it")
    return array


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
