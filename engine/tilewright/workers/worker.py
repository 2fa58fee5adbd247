"""One worker process. It starts on first use, and again after a crash, a time-out or recycling.

`multiprocessing` is avoided because its children run the user's script again, unless that guards its top level.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil

from tilewright.programs import NO_WINDOW, ending, own_python
from tilewright.workers.serve import FOLDER_VARIABLE, pickled, read_frame, write_frame

Result = TypeVar("Result")

MOST_RESIDENT_BYTES = 750 << 20
"""llvmlite never gives all of its memory back, so a worker that has grown past this is replaced."""

_MOST_TIMEOUTS = 20
"""How many times its time-out a job may take on a busy machine."""

_STARTING_SECONDS = 300
"""For starting the process and loading a job's modules, which no job's time-out is charged for."""

_NICER = 7
"""It leaves a window five sixths of a shared core, and the worker a sixth of one that another program keeps busy."""

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


class WorkerLost(Exception):
    """A job ended its worker. `status` is "crashed" or "timeout", or "interrupted" if it was not the job's doing."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason

    def __str__(self) -> str:
        return self.reason


class DeviceLost(WorkerLost):
    """A slot's device is gone for good, through no fault of the job. The run goes on while any slot is left."""

    def __init__(self, reason: str) -> None:
        super().__init__("interrupted", reason)
        self.args = (reason,)


class Process:
    """What runs a slot's jobs: this very process, or a `Worker` here or elsewhere. Its caches last until it is lost."""

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        return function(*arguments)

    def pin(self, cores: Collection[int]) -> None: ...

    def recycle(self) -> None: ...

    def interrupt(self) -> None: ...


class Worker(Process):
    """Runs one call at a time. Functions must be importable, and arguments and results must pickle."""

    def __init__(self, folder: Path, cores: Collection[int] = (), *, yielding: bool = False) -> None:
        """A `yielding` worker has a lower priority, so that a window on its core is not kept waiting."""
        self._folder, self._cores, self._yielding = folder, tuple(cores), yielding
        self._turn = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._killed: WorkerLost | None = None
        self._closed = False

    @property
    def pid(self) -> int | None:
        process = self._process
        return None if process is None else process.pid

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        request = pickled((function, arguments))
        with self._turn:
            reply = self._exchange(self.start(), request, timeout)
        result: Result
        result, error, trace = pickle.loads(reply)
        if error is not None:
            raise error from RuntimeError(f"in a worker process:\n{trace}")
        return result

    def start(self, preloaded: Collection[str] = ()) -> "subprocess.Popen[bytes]":
        """Starts the process unless it runs. It goes on to load each `MODULE`, and call each `MODULE:FUNCTION`."""
        with self._turn:
            if self._closed:
                raise WorkerLost("interrupted", "the workers were closed")
            if self._process is None or self._killed or self._process.poll() is not None:
                self._reap()
                self._process = self._spawn(preloaded)
                if self._closed:  # by another thread, which found no process to end
                    self.interrupt()
                self._apply_pin()
            return self._process

    def pin(self, cores: Collection[int]) -> None:
        """Keeps the process on these cores. Linux pins each thread by itself, and macOS pins nothing."""
        if tuple(cores) != self._cores:
            self._cores = tuple(cores)
            self._apply_pin()

    def _apply_pin(self) -> None:
        cores = self._cores
        if cores and self._process and hasattr(psutil.Process, "cpu_affinity"):
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(self._process.pid)
                process.cpu_affinity(list(cores))
                for thread in process.threads() if sys.platform == "linux" else ():
                    os.sched_setaffinity(thread.id, cores)

    def recycle(self, most_bytes: int = MOST_RESIDENT_BYTES) -> None:
        """Ends the process if it has grown too large. Call it where losing the worker's caches costs little."""
        with self._turn, contextlib.suppress(psutil.Error):
            if self._process and psutil.Process(self._process.pid).memory_info().rss > most_bytes:
                self._reap()

    def interrupt(self) -> None:
        """Ends the process now, from any thread."""
        self._kill(self._process, WorkerLost("interrupted", "the job was stopped"))

    def close(self) -> None:
        self._closed = True
        self.interrupt()
        with self._turn:
            self._reap()

    def _spawn(self, preloaded: Collection[str]) -> "subprocess.Popen[bytes]":
        (python, variables), frozen = own_python(), getattr(sys, "frozen", False)
        command = [python, "--worker"] if frozen else [python, "-P", "-m", "tilewright.workers.serve"]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **variables, **_ONE_THREAD, FOLDER_VARIABLE: str(self._folder)},
            process_group=None if sys.platform == "win32" else 0,  # out of reach of the terminal's Ctrl-C
            creationflags=NO_WINDOW,
        )
        assert process.stdin is not None
        if self._yielding:
            with contextlib.suppress(psutil.Error):
                child = psutil.Process(process.pid)
                child.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS if sys.platform == "win32" else child.nice() + _NICER)
        with contextlib.suppress(OSError):  # Its first job will find it ended.
            write_frame(process.stdin, pickle.dumps((sys.path, preloaded)))
        return process

    def _exchange(self, process: "subprocess.Popen[bytes]", request: list[bytes | memoryview], timeout: float) -> bytes:
        assert process.stdin is not None and process.stdout is not None
        begun, answered = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, args=(process, timeout, begun, answered), daemon=True).start()
        try:
            write_frame(process.stdin, *request)
            read_frame(process.stdout)
            begun.set()
            return read_frame(process.stdout)
        except (EOFError, OSError):
            lost = self._killed or WorkerLost("crashed", self._last_words(process))
            self._reap()
            raise lost from None
        except BaseException:  # after Ctrl-C in the calling thread, the reply would answer the next call
            self._reap()
            raise
        finally:
            answered.set()
            begun.set()

    def _watch(
        self, process: "subprocess.Popen[bytes]", timeout: float, begun: threading.Event, answered: threading.Event
    ) -> None:
        """A job that is late only because other programs have its core gets more time: a time-out is on record."""
        if not begun.wait(_STARTING_SECONDS):
            self._kill(process, WorkerLost("interrupted", "the worker did not start"))
            return
        if answered.wait(timeout / 100):  # Most jobs have ended by then, and looking at a process takes time.
            return
        with contextlib.suppress(psutil.Error):
            watched = psutil.Process(process.pid)
            first = used = sum(watched.cpu_times()[:2])
            for _ in range(_MOST_TIMEOUTS):
                if answered.wait(timeout):
                    return
                before, used = used, sum(watched.cpu_times()[:2])
                # The status is only the main thread's, which may be waiting for a driver's.
                running = watched.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                if not (running or used - before > timeout / 50) or used - first > timeout / 2:
                    break
        if not answered.is_set():
            self._kill(process, WorkerLost("timeout", f"no result after {timeout:.3g} s"))

    def _kill(self, process: "subprocess.Popen[bytes] | None", why: WorkerLost) -> None:
        if process is not None and process is self._process:
            self._killed = why
            process.kill()

    def _last_words(self, process: "subprocess.Popen[bytes]") -> str:
        cause = ending(process.wait())
        assert self._log is not None
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"the worker ended ({cause})", *lines[-1:]])

    def _reap(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            for file in filter(None, (process.stdin, process.stdout, self._log)):
                with contextlib.suppress(OSError):
                    file.close()
        self._killed = None


class Parent(Worker):
    """A worker that takes the programs which it has started, such as a linker, with it when it is interrupted."""

    def interrupt(self) -> None:
        group = self.pid
        if sys.platform == "win32":
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(group).children(recursive=True) if group else ():
                    child.kill()
        super().interrupt()
        if group and sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)


def shared_folder() -> Path | None:
    """In a worker, the temporary folder that it shares with its siblings."""
    return Path(os.environ[FOLDER_VARIABLE]) if FOLDER_VARIABLE in os.environ else None
