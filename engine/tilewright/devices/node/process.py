"""A Node process that does as it is asked: `web/server.mjs` has the verbs."""

import contextlib
import functools
import json
import shutil
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from tilewright.build.web import SCRIPTS
from tilewright.errors import UserError
from tilewright.programs import NO_WINDOW, ending
from tilewright.tensor import Array, bytes_of

_LEAST_VERSION = 18
_LENGTHS = struct.Struct("<II")
_ADVICE = f"install Node {_LEAST_VERSION} or later, from nodejs.org or your system's packages"


class Thrown(Exception):
    """An error of JavaScript's, by its class's `name`. A library's `RunError` has a status."""

    def __init__(self, name: str, message: str, status: int = 0, detail: str = "") -> None:
        super().__init__(message)
        self.name, self.status, self.detail = name, status, detail


def node_program() -> str:
    """Raises UserError if there is none that will do."""
    if not (program := shutil.which("node")):
        raise UserError(f"program 'node' is not on the PATH; {_ADVICE}")
    if (version := _version(program)) < _LEAST_VERSION:
        raise UserError(f"program '{program}' {f'is Node {version}' if version else 'does not start'}; {_ADVICE}")
    return program


@functools.cache
def _version(program: str) -> int:
    try:
        said = subprocess.check_output([program, "--version"], stdin=subprocess.DEVNULL, creationflags=NO_WINDOW)
        return int(said.removeprefix(b"v").partition(b".")[0])
    except (OSError, subprocess.CalledProcessError, ValueError):
        return 0


class NodeProcess:
    """It ends when it is closed or forgotten."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # With no quick first compiler, a function's first run is already of the code that V8 would settle on.
        command = [node_program(), "--no-liftoff", str(SCRIPTS / "server.mjs")]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, creationflags=NO_WINDOW
        )
        self.close = weakref.finalize(self, _end, self._process, self._errors)

    def ask(self, verb: str, arrays: Sequence[Array] = (), **fields: object) -> tuple[Any, Array]:
        """The reply's value and its bytes. Raises Thrown."""
        request, stream = json.dumps({"verb": verb, **fields}).encode(), self._process.stdin
        assert stream is not None
        with contextlib.suppress(OSError):  # Reading will tell why it has gone.
            stream.write(_LENGTHS.pack(len(request), sum(array.nbytes for array in arrays)) + request)
            stream.writelines(bytes_of(array).data for array in arrays)
            stream.flush()
        text, block = map(self._read, _LENGTHS.unpack(self._read(_LENGTHS.size).data))
        if "error" in (reply := json.loads(text.tobytes())):
            raise Thrown(**reply["error"])
        return reply["value"], block

    def _read(self, count: int) -> Array:
        block = np.empty(count, np.uint8)
        if self._process.stdout.readinto(block.data) < count:  # type: ignore[union-attr]
            status = self._process.wait()
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip()[-500:]
            raise UserError(f"Node ended ({ending(status)})" + f": {said}" * bool(said))
        return block


def _end(process: "subprocess.Popen[bytes]", errors: IO[bytes]) -> None:
    with contextlib.suppress(OSError), errors, process:
        process.kill()
