"""Writing a file so that it appears whole or not at all."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import UserError
from tilewright.temporary import removed_afterwards, temporary_name

_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0) if sys.platform == "win32" else ()


def move(source: Path, destination: Path) -> Path:
    """In one step, over any file. Windows refuses while a program, such as a virus scanner, has either open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return source.replace(destination)
        time.sleep(pause)
    return source.replace(destination)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:  # A pipe or a device must not be replaced; a folder fails here.
                yield stream
            return
        final = path.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(temporary_name())
        with removed_afterwards(partial):
            with partial.open("wb") as stream:
                yield stream
            move(partial, final)
    except OSError as error:
        raise UserError(f"cannot write '{path}': {error.strerror}; mend that or choose another place") from error
