"""Results kept on disk under a digest of all that they depend on.

Any number of processes may share the folder, and anyone may delete it at any time. An entry appears whole, and one
that is damaged, or cannot be written, only has to be worked out again.
"""

import contextlib
import hashlib
import os
import pickle
import re
import shutil
import struct
import sys
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import platformdirs
from numpy.typing import NDArray

from tilewright.compiler_digest import compiler_digest
from tilewright.limits import most_open_files
from tilewright.programs import take_turn
from tilewright.temporary import lasting_folder, removed_afterwards, temporary_name
from tilewright.whole_file import move

FOLDER_VARIABLE = "TILEWRIGHT_CACHE"
MOST_BYTES = 2 << 30

_BLOCK_BYTES = 4096
_SWEEPS = 16
"""How often the folder is measured while `MOST_BYTES` are written to it."""
_LARGEST_SHARE = 4
"""An entry may take one part in so many of the folder."""
_LARGE_BYTES = 4 << 20
"""A larger entry is mapped and not read. That keeps a file open, so only a quarter of `ulimit -n` are at once."""
_mapped: weakref.WeakSet[object] = weakref.WeakSet()
_SEAL_BYTES = 44
_IN_USE_SECONDS = 3600
"""A folder that was used so lately stays, however large it is."""
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Cached(Generic[Arguments, Result]):
    """A function of its arguments alone. One process can look for a result before it has another work it out."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._function, self.__name__, self.__module__ = function, function.__name__, function.__module__

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        result: Result | None = recall(key := self._key(*arguments, *named.items()))
        if result is None:
            remember(key, result := self._function(*arguments, **named))
        return result

    def __reduce__(self) -> str:
        return self.__name__

    def known(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result | None:
        result: Result | None = recall(self._key(*arguments, *named.items()))
        return result

    def keep(self, result: Result, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        remember(self._key(*arguments, *named.items()), result)

    def _key(self, *arguments: object) -> str:
        return cache_key(f"{self.__module__}.{self.__name__}", *arguments)


cached = Cached


def cache_key(kind: str, *parts: object) -> str:
    """Parts are arrays, bytes, or values whose `to_json` or else `repr` says all. Each compiler has keys of its own."""
    digest = hashlib.sha256()
    # Another NumPy may draw other inputs from one seed, and another Python may not read these pickles.
    for part in (compiler_digest(), np.__version__, sys.version_info[:2], kind, *parts):
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        elif isinstance(part, bytes):
            data = memoryview(part)
        else:
            data = memoryview(ascii(part.to_json() if hasattr(part, "to_json") else part).encode())
        digest.update(b"%d:" % data.nbytes)
        digest.update(data)
    return digest.hexdigest()


def recall(key: str) -> Any:
    """None if there is no sound entry."""
    data = recall_bytes(key)
    return None if data is None else pickle.loads(data.data)


def remember(key: str, value: object) -> None:
    remember_bytes(key, memoryview(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)))


def recall_bytes(key: str) -> NDArray[np.uint8] | None:
    path = _folder() / key
    try:
        if path.stat().st_size > _LARGE_BYTES and len(_mapped) < most_open_files() // 4:
            entry = np.asarray(pages := np.memmap(path, np.uint8, "r"))
            _mapped.add(pages.base)
        else:
            entry = np.fromfile(path, np.uint8)
    except OSError:
        return None
    data = entry[:-_SEAL_BYTES]
    if entry[-_SEAL_BYTES:].tobytes() != _seal(key, data.data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def remember_bytes(key: str, data: memoryview) -> None:
    if data.nbytes > MOST_BYTES // _LARGEST_SHARE:
        return
    folder = _folder()
    partial = folder / f"{key}.{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                stream.writelines([data, _seal(key, data)])
            partial.replace(folder / key)
        finally:
            partial.unlink(missing_ok=True)
    # Keys are as good as random, so this sweeps at a steady rate with no count for the processes to share.
    if int(key, 16) % (MOST_BYTES // _SWEEPS) < data.nbytes + _BLOCK_BYTES:
        _sweep(folder)


def kept_folder(key: str, fill: Callable[[Path], None]) -> Path:
    """An entry of files, which other programs can open. If the cache cannot be written, it lasts for this process."""
    home = _folder().with_name("models")
    if _is_sound(folder := home / key):
        return folder
    with contextlib.suppress(OSError):
        home.mkdir(0o700, parents=True, exist_ok=True)
        with _one_at_a_time(home), removed_afterwards(partial := home / temporary_name()):
            if not _is_sound(folder):
                partial.mkdir()
                fill(partial)
                (partial / "seal").write_bytes(_folder_seal(partial))
                shutil.rmtree(folder, ignore_errors=True)
                move(partial, folder)
                _sweep_folders(home)
        return folder
    fill(folder := lasting_folder())
    return folder


def _is_sound(folder: Path) -> bool:
    try:
        is_sound = (folder / "seal").read_bytes() == _folder_seal(folder)
    except (OSError, ValueError):
        return False
    with contextlib.suppress(OSError):
        os.utime(folder)
    return is_sound


def _folder_seal(folder: Path) -> bytes:
    files = sorted(path for path in folder.iterdir() if path.name != "seal")
    return b"".join(_seal(path.name.encode().hex(), np.memmap(path, np.uint8, "r").data) for path in files)


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    turn = take_turn(folder.with_suffix(".lock"))
    try:
        yield
    finally:
        os.close(turn)


def _sweep_folders(home: Path) -> None:
    with contextlib.suppress(OSError):
        room, folders = MOST_BYTES, [(x.stat().st_mtime, x) for x in home.iterdir() if _OWN_FILE.fullmatch(x.name)]
        for used, folder in sorted(folders, reverse=True):
            room -= sum(path.stat().st_size for path in folder.iterdir())
            if room < 0 and time.time() - used > _IN_USE_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


def _folder() -> Path:
    home = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("tilewright", appauthor=False)
    return Path(home) / "results"


def _seal(key: str, data: memoryview) -> bytes:
    """Against damage, not forgery: only its owner can write to the folder."""
    return bytes.fromhex(key) + struct.pack("<QI", data.nbytes, zlib.crc32(data))


def _sweep(folder: Path) -> None:
    """Deletes what was used longest ago, and leaves room for what will be written before the next sweep."""
    files, room = [], MOST_BYTES * 3 // 4
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):
                if _OWN_FILE.fullmatch(path.name):
                    facts = path.stat()
                    files.append((facts.st_mtime, facts.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        room -= size + _BLOCK_BYTES
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
