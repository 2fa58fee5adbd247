"""The main loop of a worker process: it reads pickled calls from its standard input, and answers each.

Each message is led by its length. An empty one comes before the answer, once the call's modules are loaded and its own
time begins.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import pkgutil
import queue
import shutil
import signal
import sys
import threading
import traceback
from types import SimpleNamespace
from typing import IO

from tilewright.workers.after_job import AFTER_JOB

FOLDER_VARIABLE = "TILEWRIGHT_WORKER_FOLDER"
"""Names a temporary folder that the workers of one program share."""

_LENGTH_BYTES = 8
_NO_DIALOG_FOR_A_CRASH = 0x0002


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_DIALOG_FOR_A_CRASH)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a job prints must not end up among the replies
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    sys.path[:], preloaded = pickle.loads(inbox.get())
    gc.set_threshold(50_000)  # The compiler makes millions of short-lived objects, and few cycles.
    for name in preloaded:
        with contextlib.suppress(Exception):  # the job that needs it will meet the same fault, and report it
            if callable(found := pkgutil.resolve_name(name)):
                found()
    gc.freeze()
    with contextlib.suppress(OSError):
        while True:
            answer = _answer(inbox.get(), replies)
            while AFTER_JOB:
                AFTER_JOB.pop()()
            write_frame(replies, answer)
    _leave()


def _listen(requests: IO[bytes], inbox: "queue.SimpleQueue[bytes]") -> None:
    """The pipe closes however the parent ends, and this thread sees that even while a kernel hangs."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(read_frame(requests))
    _leave()


def _leave() -> None:
    shutil.rmtree(os.environ[FOLDER_VARIABLE], ignore_errors=True)
    os._exit(0)


def _answer(request: bytes, replies: IO[bytes]) -> bytes:
    try:
        try:
            function, arguments = pickle.loads(request)
        finally:
            write_frame(replies)
        return pickle.dumps((function(*arguments), None, ""), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle.dumps((None, _portable(error), traceback.format_exc()))


def _portable(error: Exception) -> Exception:
    """The error, or a plain one with its text if it would not survive pickling."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def pickled(value: object) -> list[bytes | memoryview]:
    """In parts, with arrays left where they lie: copying a model's weights would hold up the window's thread."""
    parts: list[bytes | pickle.PickleBuffer] = []
    # Other threads can take the interpreter only while Python code runs, as this function does after each frame.
    pickle.dump(value, SimpleNamespace(write=lambda part: parts.append(part)), pickle.HIGHEST_PROTOCOL)
    return [part.raw() if isinstance(part, pickle.PickleBuffer) else part for part in parts]


def write_frame(pipe: IO[bytes], *parts: bytes | memoryview) -> None:
    pipe.write(sum(map(len, parts)).to_bytes(_LENGTH_BYTES, "little"))
    pipe.writelines(parts)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    """The next message. Raises EOFError when the other end has gone."""
    return _exactly(pipe, int.from_bytes(_exactly(pipe, _LENGTH_BYTES), "little"))


def _exactly(pipe: IO[bytes], count: int) -> bytes:
    data = pipe.read(count)
    if len(data) < count:
        raise EOFError
    return data


if __name__ == "__main__":
    main()
