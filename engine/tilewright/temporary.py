"""Temporary files and folders that go away however the process ends.

A shell waits beside each for the process to end, and removes it. If that is killed too, or there is no shell, the name
tells which process made it, and the next one to work in the same place clears up.
"""

import atexit
import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import psutil

from tilewright.errors import UserError

_MACHINE = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_NAME = re.compile(r"\.tilewright-([0-9a-f]{8})-(\d{1,9})-\w+")
_ABANDONED_SECONDS = 24 * 3600
"""After which another computer's, or another container's, is taken for a leftover."""

_JANITOR = ["/bin/sh", "-c", 'read _; PATH=/usr/bin:/bin:$PATH; exec rm -rf -- "$@"', "tilewright-janitor"]
_in_use: dict[str, tuple[int, ...]] = {}
"""By name, the end of the pipe that its janitor waits on."""


def temporary_name() -> str:
    return f".tilewright-{_MACHINE}-{os.getpid()}-{secrets.token_hex(4)}"


@contextmanager
def temporary_folder(*, runnable: bool = False) -> Iterator[Path]:
    """A library can be loaded from a `runnable` one."""
    folder = (_runnable_place() if runnable else Path(tempfile.gettempdir())) / temporary_name()
    with removed_afterwards(folder):
        folder.mkdir(0o700)
        yield folder


def lasting_folder() -> Path:
    """A new one for the rest of this process."""
    lifetime = contextlib.ExitStack()
    atexit.register(lifetime.close)
    return lifetime.enter_context(temporary_folder())


@contextmanager
def removed_afterwards(*paths: Path) -> Iterator[None]:
    """The paths are the places that one thing with a `temporary_name` may come to be in."""
    for path in paths:
        _clear_leftovers(path.parent)
    owner, janitor = os.getpid(), _janitor(paths)
    _in_use[paths[0].name] = (janitor.stdin.fileno(),) if janitor and janitor.stdin else ()
    try:
        yield
    finally:
        del _in_use[paths[0].name]
        if os.getpid() == owner:  # and not a forked child that is ending
            for path in paths:
                _remove(path)
            if janitor:
                janitor.kill()
                janitor.communicate()


def keeping(folder: Path) -> list[int]:
    """The descriptors to give to a program that works in a temporary folder, so that it is removed only after that."""
    return [descriptor for part in folder.parts for descriptor in _in_use.get(part, ())]


def _janitor(paths: tuple[Path, ...]) -> "subprocess.Popen[bytes] | None":
    if os.name != "posix":  # Any user of Windows may make a C:\bin\sh.
        return None
    command, nowhere = [*_JANITOR, *(str(path.absolute()) for path in paths)], subprocess.DEVNULL
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True)
    except OSError:
        return None


def _clear_leftovers(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for path in folder.glob(".tilewright-*"):
            if (found := _NAME.fullmatch(path.name)) and _is_left_over(path, found[1], int(found[2])):
                _remove(path)


def _is_left_over(path: Path, machine: str, process: int) -> bool:
    try:
        if machine != _MACHINE:
            return time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS
        if process == os.getpid():  # as it is at every start of a container
            return path.name not in _in_use
        return bool(psutil.Process(process).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, OSError):
        return False


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def _runnable_place() -> Path:
    places = [Path(tempfile.gettempdir()), platformdirs.user_cache_path("tilewright", appauthor=False)]
    for place in places:
        with contextlib.suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
            forbidden = hasattr(os, "ST_NOEXEC") and os.statvfs(place).f_flag & os.ST_NOEXEC
            if not forbidden and os.access(place, os.W_OK):
                return place
    raise UserError(
        f"compiled code cannot be loaded, as '{places[0]}' is mounted noexec and '{places[1]}' is either that or "
        "read-only; set TMPDIR to a folder that allows programs"
    )
