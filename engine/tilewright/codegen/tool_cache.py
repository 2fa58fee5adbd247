"""What is built once for each user: the C runtime, the boards' monitors, and the libraries that Zig links in.

A file lies beside its digest. One that does not match is built again, and one that cannot be stored is temporary.
"""

import contextlib
import functools
import hashlib
import io
import os
import threading
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from tilewright.errors import UserError
from tilewright.programs import take_turn
from tilewright.temporary import lasting_folder
from tilewright.whole_file import whole_file

_MOST_FILES_FOR_EACH_RUN = 500
"""musl has thousands, and every trial over SSH links it, so a process unpacks it once."""

_unpacking = threading.Lock()
_own_folder = functools.cache(lasting_folder)


def is_cached(name: str) -> bool:
    return _sound(name) is not None


def cached_file(name: str, build: Callable[[], bytes]) -> Path:
    with _found_or_claimed(name) as path:
        return path or _store(name, build())


@contextlib.contextmanager
def zig_libraries(name: str, folder: Path) -> Iterator[Path]:
    """A global cache for one run of Zig, which trusts all that it finds in one. What the run adds is kept."""
    with _found_or_claimed(name) as archive:
        folder = _unpacked(archive, folder) if archive else folder
        known = set(folder.glob("o/*"))
        yield folder
        if not archive or set(folder.glob("o/*")) - known:
            with contextlib.suppress(UserError):
                _store(name, _packed(folder))


@contextlib.contextmanager
def _found_or_claimed(name: str) -> Iterator[Path | None]:
    """With None, others who want the file wait until the caller has built it. Workers all start at one moment."""
    with contextlib.ExitStack() as claim:
        if not (path := _sound(name)):
            with contextlib.suppress(OSError):
                (locks := _user_folder().with_name("locks")).mkdir(parents=True, exist_ok=True)
                claim.callback(os.close, take_turn(locks / name))
            if path := _sound(name):
                claim.close()
        yield path


def _unpacked(archive: Path, folder: Path) -> Path:
    with zipfile.ZipFile(archive) as stored:
        if len(stored.namelist()) > _MOST_FILES_FOR_EACH_RUN:
            folder = _own_folder() / f"{archive.name}-{archive.stat().st_size}"
        with _unpacking:
            if stored.namelist() and not (folder / "unpacked").exists():
                stored.extractall(folder)
                (folder / "unpacked").touch()
    return folder


def _packed(folder: Path) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", strict_timestamps=False) as stored:
        # `h` holds what each result was made from, and `o` the results. The rest only speeds up building them.
        for path in (path for part in "bho" for path in (folder / part).rglob("*") if path.is_file()):
            stored.write(path, path.relative_to(folder))
    return data.getvalue()


def _sound(name: str) -> Path | None:
    own = [_own_folder() / name] if _own_folder.cache_info().currsize else []
    for path in (_user_folder() / name, *own):
        with contextlib.suppress(OSError):
            if _digest_file(path).read_bytes() == _digest(path.read_bytes()):
                return path
    return None


def _store(name: str, data: bytes) -> Path:
    try:
        return _write(_user_folder() / name, data)
    except UserError:
        return _write(_own_folder() / name, data)


def _write(path: Path, data: bytes) -> Path:
    for file, contents in ((path, data), (_digest_file(path), _digest(data))):
        with whole_file(file) as stream:
            stream.write(contents)
    return path


def _user_folder() -> Path:
    return platformdirs.user_cache_path("tilewright", appauthor=False) / "tools"


def _digest_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
