"""What carries bytes to a monitor and back, and the kind of it that is a program's standard input and output."""

import contextlib
import io
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO, Protocol

from tilewright.programs import NO_WINDOW


class Line(Protocol):
    """An open line. Every method but `close` raises OSError, with the reason, when the line has gone."""

    @property
    def seconds_per_byte(self) -> float: ...

    def send(self, data: bytes) -> None: ...

    def receive(self, seconds: float) -> bytes:
        """Whatever arrives first, or nothing, after this long at most."""

    def close(self) -> None: ...


Dialler = Callable[[], Line]
"""Opens a line, again whenever it is called. Raises OSError if it cannot."""


class ProgramLine:
    """The program must end when its input does, so that it never outlives a worker that was killed."""

    seconds_per_byte = 1e-5

    def __init__(self, command: Sequence[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            creationflags=NO_WINDOW,
        )
        self._name = command[0]
        self._incoming: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True),
            threading.Thread(target=self._talk, args=(self._process.stdin,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, data: bytes) -> None:
        """It never blocks, as a write to a program that has stopped reading would."""
        self._outgoing.put(data)

    def receive(self, seconds: float) -> bytes:
        try:
            data = self._incoming.get(timeout=max(0, seconds))
        except queue.Empty:
            return b""
        if not data:
            self._incoming.put(data)
            raise OSError(self._last_words())
        return data

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outgoing.put(b"")
        for thread in self._threads:
            thread.join(1)  # a child of the program may keep the pipes open
        self._errors.close()

    def _listen(self, pipe: io.BufferedReader) -> None:
        with pipe:
            while data := pipe.read1(1 << 16):
                self._incoming.put(data)
        self._incoming.put(b"")

    def _talk(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while data := self._outgoing.get():
                pipe.write(data)
                pipe.flush()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._errors.seek(max(0, self._errors.seek(0, io.SEEK_END) - 1000))
        said = " ".join(self._errors.read().decode(errors="replace").split())
        return said or f"{self._name} ended with status {self._process.returncode}"
