"""Runs the models of a library that Tilewright exported. It needs only NumPy.

with Library() as library:  # the folder that this file is in
    outputs = library.model().run({"input": image})
"""

from __future__ import annotations

import _ctypes
import ctypes
import json
import math
import operator
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["Call", "Library", "Model", "RunError"]

_FORMAT = 1
_HUGE_PAGE = 2 << 20
_CAUSES = {
    1: "an index in its data lies outside the tensor that it addresses, or it took a branch made for other shapes",
    2: "this CPU lacks instructions that the library uses; export it for another target",
    3: "a tensor or a pool is missing or misaligned",
    4: "another call is using the library's own workspace",
    12: "it needs a GPU",
    13: "the GPU's driver reported an error",
    14: "its tensors do not fit together at these sizes",
    15: "a size that depends on its data has passed its bound",
    16: "its context has no room for these tokens; rewind or reset it, or compile it with a larger --context",
}
_OVER_BOUND = 15
_REMEMBERED_SHAPES = 4096
_GPU_STATUSES = (12, 13)
_OPEN: list[int] = []
"""The system's handle for each open Library. Those of one file have the same, and share its threads or its GPU."""


class RunError(RuntimeError):
    """The library returned `status`, one of the codes in its header."""

    def __init__(self, model: str, status: int, detail: str = "") -> None:
        super().__init__(model, status, detail)
        self.model, self.status, self.detail = model, status, detail

    def __str__(self) -> str:
        cause = _CAUSES.get(self.status, f"status {self.status}")
        return f"model '{self.model}' failed: {cause}" + (f": {self.detail}" if self.detail else "")


class _Loaded:
    """The library stays in memory for as long as its Library, or a call that is running, holds this."""

    def __init__(self, native: ctypes.CDLL, name: str) -> None:
        _OPEN.append(native._handle)
        weakref.finalize(self, _unload, native._handle, native[f"{name}_stop_threads"]).atexit = False


class Library:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.manifest: dict[str, Any] = json.loads((Path(folder) / "manifest.json").read_bytes())
        if self.manifest["format"] != _FORMAT:
            raise ValueError(f"the package in '{folder}' has another format; use the loader that came with it")
        self._native = _open(Path(folder).resolve() / self.manifest["library"])
        self._loaded: _Loaded | None = _Loaded(self._native, self.manifest["name"])
        if self._call(self._function(f"{self.manifest['name']}_fingerprint")) != self.manifest["fingerprint"]:
            self.close()
            raise ValueError(f"the library in '{folder}' is not its manifest's, or an older one is still open")

    def __enter__(self) -> Library:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Unload the library, once the calls that are running have ended."""
        self._loaded = None

    def set_threads(self, count: int) -> None:
        if self._call(self._function(f"{self.manifest['name']}_set_threads"), count):
            raise ValueError(f"the library runs on 1 to {self.manifest['max_threads']} threads, not {count}")

    @property
    def cpu_version(self) -> str | None:
        """Which of the manifest's "cpu_versions" calls run, if it lists any and this CPU can run one."""
        if "cpu_versions" not in self.manifest:
            return None
        ask = self._function(f"{self.manifest['name']}_cpu_version")
        ask.restype = ctypes.c_char_p
        return (self._call(ask) or b"").decode() or None

    def set_cpu_version(self, name: str | None) -> None:
        """Has later calls run that version, or with None the best that this CPU can."""
        known = [version["name"] for version in self.manifest.get("cpu_versions", ())]
        if not known or name not in (None, *known):
            raise ValueError(f"the library has no version {name!r}; it has {', '.join(known) or 'code for one CPU'}")
        if self._call(self._function(f"{self.manifest['name']}_set_cpu_version"), name and name.encode()):
            raise ValueError(f"this CPU lacks instructions that the version '{name or known[0]}' uses")

    def prepare(self) -> None:
        """Does now what the first call would, such as making the weights that the file does not hold."""
        if status := self._call(self._function(f"{self.manifest['name']}_prepare")):
            raise RunError(self.manifest["name"], status)

    def model(self, name: str | None = None) -> Model:
        """A model, by default the first, with new pools. Make one for each thread that is to call it."""
        for entry in self.manifest["models"]:
            if name in (None, entry["name"]):
                return Model(self, entry)
        names = ", ".join(entry["name"] for entry in self.manifest["models"])
        raise ValueError(f"the library has no model '{name}'; it has {names}")

    def _function(self, symbol: str) -> Any:
        return self._call(self._native.__getitem__, symbol)

    def _call(self, function: Any, *arguments: Any) -> Any:
        if (held := self._loaded) is None:
            raise ValueError("the library has been closed")
        try:
            return function(*arguments)
        finally:
            del held  # or a traceback would keep it


class Model:
    """`inputs` and `outputs` are the manifest's entries. Arrays are given by name, or in the order of `inputs`.

    Where sizes vary, `sizes` is the manifest's entry for them, and arrays may have any that are in range.
    A decoder's `context` is the manifest's entry too.
    """

    def __init__(self, library: Library, entry: dict[str, Any]) -> None:
        self.name: str = entry["name"]
        self.inputs: list[dict[str, Any]] = entry["inputs"]
        self.outputs: list[dict[str, Any]] = entry["outputs"]
        self.sizes: dict[str, Any] = entry.get("sizes", {})
        self.context: dict[str, Any] = entry.get("context", {})
        self._is_random = "random" in entry
        self._sizings: dict[tuple[Any, ...], _Sizing] = {}
        self._rooms: dict[int, Any] = {}
        self._library, self._entry = library, entry
        self._pools = [_aligned(pool["bytes"], pool["alignment"]) for pool in library.manifest["pools"]]
        self._pool_pointers = _pointers(self._pools)
        self._run = library._function(f"{self.name}_run")
        self.reset()

    def reset(self) -> None:
        """Return a stateful model to its first state."""
        self._call(self._library._function(f"{self.name}_reset"), self._pool_pointers)

    @property
    def length(self) -> int:
        """The number of positions that a decoder has filled."""
        if not self.context:
            raise ValueError(f"model '{self.name}' has no context; compile it with --context")
        return int(self._library._call(self._library._function(f"{self.name}_length"), self._pool_pointers))

    def rewind(self, length: int) -> None:
        """Have a decoder keep only its first `length` positions."""
        filled, length = self.length, operator.index(length)
        if not self.context["rewinds"]:
            raise ValueError(f"model '{self.name}' has a state beside its caches, so it can only be reset")
        if not 0 <= length <= filled:
            raise ValueError(f"model '{self.name}' has filled {filled} positions, so it cannot keep {length}")
        self._call(self._library._function(f"{self.name}_rewind"), self._pool_pointers, length)

    def seed(self, seed: int) -> None:
        """Start its random numbers again from this seed, if it draws any. A reset sets the seed to 0."""
        if self._is_random:
            self._call(self._library._function(f"{self.name}_seed"), self._pool_pointers, ctypes.c_uint64(seed))

    def run(self, arrays: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
        return {entry["name"]: array for entry, array in zip(self.outputs, self.run_list(arrays), strict=True)}

    def run_list(self, arrays: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
        call = Call(self, self._accepted(arrays), self._rooms)
        call()
        return [array.copy() if n in self._rooms else array for n, array in enumerate(call.outputs)]

    def bind(self, arrays: Mapping[str, Any] | Sequence[Any]) -> Call:
        """A call on copies of the arrays, to be made many times with nothing checked or allocated again."""
        accepted = self._accepted(arrays)
        copies = [_tensor(entry, array.shape) for entry, array in zip(self.inputs, accepted, strict=True)]
        for copy, array in zip(copies, accepted, strict=True):
            copy[...] = array
        return Call(self, copies, {})

    def profile(self, arrays: Mapping[str, Any] | Sequence[Any]) -> list[tuple[str, float]]:
        """Run once, and give the name and the seconds of each step."""
        versions = self._entry.get("cpu_versions", {})
        most = max(len(own["steps"]) for own in (self._entry, *versions.values()))
        call, seconds = self.bind(arrays), (ctypes.c_double * most)()
        self._call(self._library._function(f"{self.name}_profile"), *call._arguments, seconds)
        return list(zip(versions.get(self._library.cpu_version, self._entry)["steps"], seconds, strict=False))

    def _call(self, function: Any, *arguments: Any) -> None:
        status = self._library._call(function, *arguments)
        if status in _GPU_STATUSES:
            explain = self._library._function(f"{self._library.manifest['name']}_gpu_error")
            explain.restype = ctypes.c_char_p
            raise RunError(self.name, status, self._library._call(explain).decode(errors="replace"))
        if status == _OVER_BOUND:
            bounds = (f"{size['name']} may be {size['most']}" for size in (*self.sizes["found"], *self.sizes["inner"]))
            raise RunError(self.name, status, f"at most, {', '.join(bounds)}; compile it with a larger --max-size")
        if status:
            raise RunError(self.name, status)

    def _sizing(self, inputs: Sequence[Any]) -> _Sizing:
        shapes = tuple(array.shape for array in inputs)
        if (known := self._sizings.get(shapes)) is None:
            if len(self._sizings) >= _REMEMBERED_SHAPES:
                self._sizings.clear()
            known = self._sizings[shapes] = _Sizing(self, shapes)
        return known

    def _accepted(self, arrays: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
        names = [entry["name"] for entry in self.inputs]
        if isinstance(arrays, np.ndarray):
            arrays = [arrays]
        if isinstance(arrays, Mapping):
            if set(arrays) != set(names):
                raise ValueError(f"model '{self.name}' takes the inputs {names}, but was given {list(arrays)}")
            arrays = [arrays[name] for name in names]
        if len(arrays) != len(names):
            raise ValueError(f"model '{self.name}' takes the inputs {names}, but was given {len(arrays)} arrays")
        accepted = [np.require(array, requirements=["C", "A"]) for array in arrays]
        for entry, array in zip(self.inputs, accepted, strict=True):
            if array.dtype != _dtype(entry) or (list(array.shape) != entry["shape"] and "dimensions" not in entry):
                raise _mismatch(entry, f"{array.dtype}{list(array.shape)}")
        return accepted


class _Sizing:
    """What inputs of some shapes call for: the sizes by name and as the library takes them, and the outputs' shapes."""

    def __init__(self, model: Model, shapes: Sequence[Sequence[int]]) -> None:
        given = model.sizes.get("given", [])
        owners: dict[str, str] = {}
        self.values: dict[str, int] = {}
        for entry, shape in zip(model.inputs, shapes, strict=True):
            forms = _dimensions(entry)
            if len(forms) != len(shape) or any(
                isinstance(x, int) and x != n for x, n in zip(forms, shape, strict=True)
            ):
                raise _mismatch(entry, f"{entry['dtype']}{list(shape)}")
            for name, n in zip(forms, shape, strict=True):
                if isinstance(name, str):
                    owner = owners.setdefault(name, entry["name"])
                    if (first := self.values.setdefault(name, n)) != n:
                        raise ValueError(f"{name} is {first} in input '{owner}', but {n} in input '{entry['name']}'")
        for size in given:
            name, least, most = size["name"], size["least"], size["most"]
            if not least <= (n := self.values[name]) <= most:
                raise ValueError(f"{name} is {n} in input '{owners[name]}', but its range is {least}..{most}")
        for condition in model.sizes.get("conditions", ()):
            if _size(condition["margin"], self.values) < 0:
                raise ValueError(f"model '{model.name}' cannot run with {self}: {condition['text']}")
        self.given = [np.array([self.values[size["name"]] for size in given], np.int32)] if given else []
        self.shapes = [_foreseen(entry, self.values) for entry in model.outputs]

    def __str__(self) -> str:
        return ", ".join(f"{name} = {n}" for name, n in self.values.items())


class Call:
    """Calling it runs the model from `inputs` into `outputs`, which stay the same arrays.

    Only an output whose size depends on data is, after each call, a new view of the same memory.
    """

    def __init__(self, model: Model, inputs: list[Any], rooms: dict[int, Any]) -> None:
        """`rooms` keeps the memory of those outputs, by position."""
        self._model, self.inputs, self._sizing, self._rooms = model, inputs, model._sizing(inputs), rooms
        self.outputs: list[Any] = []
        for n, (entry, shape) in enumerate(zip(model.outputs, self._sizing.shapes, strict=True)):
            if shape is None and n not in rooms:
                rooms[n] = _tensor(entry, entry["shape"])
            self.outputs.append(rooms[n] if shape is None else _tensor(entry, shape))
        self._found = [np.zeros(len(model.sizes["found"]), np.int32)] if rooms else []
        self._kept = ([*self.inputs, *self._sizing.given], [*self.outputs, *self._found])
        self._arguments = (_pointers(self._kept[0]), _pointers(self._kept[1]), model._pool_pointers)

    def __call__(self) -> None:
        self._model._call(self._model._run, *self._arguments)
        if self._found:
            names = (size["name"] for size in self._model.sizes["found"])
            sizes = {**self._sizing.values, **dict(zip(names, self._found[0].tolist(), strict=True))}
            for n, room in self._rooms.items():
                shape = [_size(form, sizes) for form in self._model.outputs[n]["dimensions"]]
                self.outputs[n] = room.reshape(-1)[: math.prod(shape)].reshape(shape)


def _dimensions(entry: dict[str, Any]) -> Any:
    return entry.get("dimensions", entry["shape"])


def _mismatch(entry: dict[str, Any], actual: str) -> ValueError:
    wanted = f"{entry['dtype']}[{', '.join(map(str, _dimensions(entry)))}]"
    return ValueError(f"input '{entry['name']}' must be {wanted}, but is {actual}")


def _foreseen(entry: dict[str, Any], sizes: Mapping[str, int]) -> list[int] | None:
    """An output's shape, unless it depends on data."""
    try:
        return [max(0, _size(form, sizes)) for form in _dimensions(entry)]
    except KeyError:
        return None


def _size(form: Any, sizes: Mapping[str, int]) -> int:
    """Of a number, a name, or an operator and its operands."""
    if not isinstance(form, list):
        return sizes[form] if isinstance(form, str) else int(form)
    operands = [_size(part, sizes) for part in form[1:]]
    if form[0] == "//":
        return operands[0] // operands[1] if operands[1] else 0
    return sum(operands) if form[0] == "+" else math.prod(operands) if form[0] == "*" else max(operands)


def _dtype(entry: dict[str, Any]) -> Any:
    """NumPy knows bfloat16 only once ml_dtypes is imported. Without that, its bits are given as uint16."""
    return np.dtype("uint16" if entry["dtype"] == "bfloat16" and "ml_dtypes" not in sys.modules else entry["dtype"])


def _tensor(entry: dict[str, Any], shape: Sequence[int]) -> Any:
    dtype = _dtype(entry)
    return _aligned(math.prod(shape) * dtype.itemsize, 64).view(dtype).reshape(shape)


def _aligned(size: int, alignment: int) -> Any:
    # NumPy asks Linux for huge pages from 4 MiB up, and the buffer should start on one.
    if size >= _HUGE_PAGE // 2:
        alignment = max(alignment, _HUGE_PAGE)
    raw = np.empty(size + 2 * alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]


def _pointers(arrays: Sequence[Any]) -> Any:
    return (ctypes.c_void_p * max(1, len(arrays)))(*(array.ctypes.data for array in arrays))


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        if hasattr(os, "ST_NOEXEC") and os.statvfs(path.parent).f_flag & os.ST_NOEXEC:
            raise OSError(f"'{path}' cannot be loaded from a folder that is mounted noexec; move it") from error
        raise


def _unload(handle: int, stop_threads: Any) -> None:
    _OPEN.remove(handle)
    if handle not in _OPEN:
        stop_threads()
    if sys.platform == "win32":
        _ctypes.FreeLibrary(handle)
    else:
        _ctypes.dlclose(handle)
