"""The tests start many hundreds of workers. Each is forked from one process that has loaded the compiler already.

That spares a worker most of a second. Nor is it pinned, or two test processes would queue for the first core while the
second idles. The workers of `tests/engine/workers`, and of every program that a test starts, are as a user's are.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tilewright.workers import serve, worker

_PRELOADED = (
    "tilewright.api.library_process",
    "tilewright.api.overview",
    "tilewright.devices.cpu_bench",
    "tilewright.measure.jobs",
    "tilewright.tuning.run",
    "xgboost",
)
_MOST_BYTES = 1 << 17


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(("LD_", "PYTHON"))}


def apply_pin(self, apply=worker.Worker._apply_pin):
    if not isinstance(self._process, Forked):
        apply(self)


class Origin:
    """The process that workers are forked from. To `tilewright.workers.worker`, it stands in for `subprocess`."""

    def __init__(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._environment = _read_at_start(os.environ)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=os.environ | worker._ONE_THREAD,
                cwd=Path(__file__).parents[1],
                process_group=0,
            )

    def __getattr__(self, name):
        return getattr(subprocess, name)

    def Popen(self, command, **options):
        if serve.__name__ in command and _read_at_start(options["env"]) == self._environment:
            return Forked(self, options["env"], options["stderr"])
        return subprocess.Popen(command, **options)

    def ask(self, request, descriptors=()):
        """Each request brings a socket for its answer. A lock would not do: a finalizer may ask in the middle."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                socket.send_fds(self._channel, [pickle.dumps(request)], [theirs.fileno(), *descriptors])
            return pickle.loads(ours.recv(_MOST_BYTES))


class Forked:
    """As much of a `Popen` as a `Worker` uses."""

    def __init__(self, origin, environment, log):
        (requests, writing), (reading, replies) = os.pipe(), os.pipe()
        self.pid = origin.ask((environment, Path.cwd()), [requests, replies, log.fileno()])
        os.close(requests)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(writing, "wb"), os.fdopen(reading, "rb")
        self._origin, self._turn, self.returncode = origin, threading.Lock(), None

    def poll(self):
        with self._turn:
            if self.returncode is None:
                self.returncode = self._origin.ask(self.pid)
            return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.002)
        return self.returncode

    def kill(self):
        with self._turn:
            if self.returncode is None:
                os.kill(self.pid, signal.SIGKILL)


def _fork_on_request():
    """Returns only in a new worker."""
    with socket.socket(fileno=os.dup(0)) as channel:
        while True:
            request, descriptors, *_ = socket.recv_fds(channel, _MOST_BYTES, 4)
            if not request:
                sys.exit()
            with socket.socket(fileno=descriptors.pop(0)) as asker:
                if not descriptors:
                    ended, status = os.waitpid(pickle.loads(request), os.WNOHANG)
                    answer = os.waitstatus_to_exitcode(status) if ended else None
                elif answer := _fork():
                    os.setpgid(answer, answer)
                    for descriptor in descriptors:
                        os.close(descriptor)
                else:
                    return _take_over(descriptors, *pickle.loads(request))
                asker.send(pickle.dumps(answer))


def _fork():
    """Nothing is loaded for tests that need no worker."""
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    return os.fork()


def _take_over(descriptors, environment, folder):
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)


if __name__ == "__main__":
    _fork_on_request()
    serve.main()
