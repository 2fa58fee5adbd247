"""Other programs on any system: starting them, taking turns with them, how they ended, and their commands as text."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

NO_WINDOW: int = getattr(subprocess, "CREATE_NO_WINDOW", 0)
"""The `creationflags` without which Windows opens a console for each program that the studio starts."""

_WINDOWS_FAULTS = {
    0xC0000005: "Access violation",
    0xC000001D: "Illegal instruction",
    0xC0000094: "Integer division by zero",
    0xC00000FD: "Stack overflow",
    0xC0000135: "A DLL was not found",
    0xC0000409: "Aborted",
}


def own_python() -> tuple[str, dict[str, str]]:
    """This program, and the variables to start it with. A venv's on Windows would only launch another process."""
    itself = getattr(sys, "_base_executable", sys.executable)
    if sys.platform == "win32" and itself != sys.executable and not getattr(sys, "frozen", False):
        return itself, {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, {}


def take_turn(path: Path) -> int:
    """Waits for this file's lock, and returns a descriptor that holds it until closed. Some file systems have none."""
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            while True:  # Its own waiting gives up after ten seconds.
                with contextlib.suppress(PermissionError):
                    msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                    break
                time.sleep(0.02)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def crash(status: int) -> str:
    """What ended a program with this `returncode`. Empty if it exited."""
    return (signal.strsignal(-status) or f"signal {-status}") if status < 0 else _WINDOWS_FAULTS.get(status, "")


def ending(status: int) -> str:
    return crash(status) or f"exit status {status}"


def words_of(command: str) -> list[str]:
    """A file's name is one word, whatever it holds. On Windows a backslash belongs to a path, and escapes nothing."""
    if os.path.isfile(command):  # noqa: PTH113
        return [command]
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if sys.platform == "win32" else "\\"
    return list(words)


def command_text(words: Sequence[str]) -> str:
    """For a user to paste into this system's shell, which on Windows is PowerShell."""
    return powershell_text(words) if sys.platform == "win32" else shlex.join(words)


def powershell_text(words: Sequence[str]) -> str:
    def quoted(word: str) -> str:
        # PowerShell would read 1kb as a number, and split -a.b in two.
        if re.fullmatch(r"--?[\w-]+|\d+|[A-Za-z_/\\][\w./\\:=+-]*", word, re.ASCII):
            return word
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"

    text = " ".join(map(quoted, words))
    return f"& {text}" if text.startswith("'") else text
