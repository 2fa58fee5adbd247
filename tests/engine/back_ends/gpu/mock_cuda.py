"""NVIDIA's driver API as its documentation describes it, with kernels run by `ptx_machine`.

It refuses what the real driver refuses: a call with no current context, a stale handle, a copy beyond an allocation,
an unsafe call during a capture, and every call after a kernel has faulted. Work on a stream is put off until something
waits for it, so a missing wait gives stale results. Its clock counts pieces of work, a graph's upload among them.
"""

import ctypes
import gc
import inspect
import itertools
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

from tests.engine.back_ends.gpu import ptx_machine

NAME = "Mock H100"
FAILING = "MOCK_CUDA_FAILING"
"""The variable that names a function which should fail."""
EXCLUSIVE = "MOCK_CUDA_EXCLUSIVE"
"""The variable that puts the GPU in exclusive-process mode. The process with a context locks the file it names."""

ERRORS = {1: b"CUDA_ERROR_INVALID_VALUE", 2: b"CUDA_ERROR_OUT_OF_MEMORY", 3: b"CUDA_ERROR_NOT_INITIALIZED"}
ERRORS |= {201: b"CUDA_ERROR_INVALID_CONTEXT", 400: b"CUDA_ERROR_INVALID_HANDLE", 500: b"CUDA_ERROR_NOT_FOUND"}
ERRORS |= {700: b"CUDA_ERROR_ILLEGAL_ADDRESS", 900: b"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"}
ERRORS |= {46: b"CUDA_ERROR_DEVICE_UNAVAILABLE"}
_ATTRIBUTES = {1: 1024, 8: 49152, 13: 1_980_000, 16: 132, 20: 3 * (EXCLUSIVE in os.environ), 75: 9, 76: 0}
_CONTEXT, _SPACING, _INT = 0xC0, 1 << 48, 0xFFFFFFFF  # the host cannot follow a device's address
_NEEDING_NO_CONTEXT = ("cuInit", "cuGetErrorName", "cuDevice", "cuCtxPush", "cuCtxPop")
_UNSAFE_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuModule", "cuStreamSynchronize", "cuEventSynchronize")
_UNSAFE_IN_CAPTURE += ("cuCtxSynchronize",)


class Refused(Exception):
    pass


def require(condition, error):
    if not condition:
        raise Refused(error)


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class _Thread(threading.local):
    depth, capture = 0, None


class Driver:
    def __init__(self):
        self.started, self.retained, self.ruined, self.clock = False, 0, False, 0
        self.things, self.numbers, self.thread = {}, itertools.count(1), _Thread()
        self.default_stream, self.calls, self.uploaded = [], [], set()

    def call(self, name, words):
        function = getattr(self, name)
        self.calls.append(name)
        try:
            require(os.environ.get(FAILING) != name, 2)
            require(self.started or name in ("cuInit", "cuGetErrorName"), 3)
            if not name.startswith(_NEEDING_NO_CONTEXT):
                require(self.thread.depth and self.retained, 201)
                require(not self.ruined, 700)
                require(self.thread.capture is None or not name.startswith(_UNSAFE_IN_CAPTURE), 900)
            function(*words[: len(inspect.signature(function).parameters)])
        except Refused as refusal:
            return refusal.args[0]
        return 0

    def new(self, address, kind, thing):
        put(address, handle := next(self.numbers) * _SPACING)
        self.things[kind, handle] = thing

    def get(self, kind, handle, *, ending=False):
        require((kind, handle) in self.things, 400)
        return self.things.pop((kind, handle)) if ending else self.things[kind, handle]

    def device_bytes(self, address, size):
        require(("memory", address - address % _SPACING) in self.things, 1)
        part = self.things["memory", address - address % _SPACING][address % _SPACING :][:size]
        require(part.size == size, 1)
        return part

    def queue(self, stream):
        return self.get("stream", stream) if stream else self.default_stream

    def issue(self, stream, work):
        captured, graph = self.thread.capture or (None, None)
        (graph if stream == captured else self.queue(stream)).append(work)

    def cuInit(self, flags):
        require(not flags & _INT, 1)
        self.started = True

    def cuGetErrorName(self, error, name):
        put(name, ERRORS[error & _INT], ctypes.c_char_p)

    def cuDeviceGet(self, device, ordinal):
        put(device, ordinal & _INT, ctypes.c_int)

    def cuDeviceGetName(self, name, length):
        ctypes.memmove(name, NAME.encode() + b"\0", min(len(NAME) + 1, length & _INT))

    def cuDeviceGetAttribute(self, value, attribute):
        put(value, _ATTRIBUTES[attribute & _INT], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, context):
        if EXCLUSIVE in os.environ and not self.retained:
            self.lock = Path(os.environ[EXCLUSIVE]).open("w")  # noqa: SIM115
            try:
                import fcntl  # Tests on Windows import this module too.

                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refused(46) from None
        self.retained += 1
        put(context, _CONTEXT)

    def cuDevicePrimaryCtxRelease_v2(self):
        require(self.retained, 201)
        self.retained -= 1
        if EXCLUSIVE in os.environ and not self.retained:
            self.lock.close()

    def cuCtxPushCurrent_v2(self, context):
        require(context == _CONTEXT, 201)
        self.thread.depth += 1

    def cuCtxPopCurrent_v2(self, context):
        require(self.thread.depth, 201)
        self.thread.depth -= 1
        put(context, _CONTEXT)

    def cuCtxSynchronize(self):
        for stream in [0, *(handle for kind, handle in self.things if kind == "stream")]:
            self.cuStreamSynchronize(stream)

    def cuStreamCreate(self, stream):
        self.new(stream, "stream", [])

    def cuStreamDestroy_v2(self, stream):
        self.cuStreamSynchronize(stream)
        self.get("stream", stream, ending=True)

    def cuStreamSynchronize(self, stream):
        queue = self.queue(stream)
        try:
            while queue:
                queue.pop(0)()
                self.clock += 1
        except ptx_machine.Fault as fault:
            print(fault, file=sys.stderr)
            self.ruined = True
        require(not self.ruined, 700)

    def cuStreamBeginCapture_v2(self, stream):
        self.get("stream", stream)
        self.thread.capture = stream, []

    def cuStreamEndCapture(self, stream, graph):
        (captured, nodes), self.thread.capture = self.thread.capture, None
        require(captured == stream, 1)
        self.new(graph, "graph", nodes)

    def cuGraphInstantiateWithFlags(self, executable, graph):
        self.new(executable, "executable", self.get("graph", graph))

    def cuGraphUpload(self, executable, stream):
        self.get("executable", executable)
        if executable not in self.uploaded:
            self.uploaded.add(executable)
            self.queue(stream).append(lambda: None)

    def cuGraphLaunch(self, executable, stream):
        self.cuGraphUpload(executable, stream)
        self.queue(stream).extend(self.get("executable", executable))

    def cuGraphDestroy(self, graph):
        self.get("graph", graph, ending=True)

    def cuGraphExecDestroy(self, executable):
        self.get("executable", executable, ending=True)

    def cuEventCreate(self, event):
        self.new(event, "event", {})

    def cuEventRecord(self, event, stream):
        state = self.get("event", event)
        state["stream"] = stream
        self.issue(stream, lambda: state.update(time=self.clock))

    def cuEventSynchronize(self, event):
        self.cuStreamSynchronize(self.get("event", event)["stream"])

    def cuEventElapsedTime(self, milliseconds, start, end):
        put(milliseconds, self.get("event", end)["time"] - self.get("event", start)["time"], ctypes.c_float)

    def cuEventDestroy_v2(self, event):
        self.get("event", event, ending=True)

    def cuMemAlloc_v2(self, address, size):
        require(size, 1)
        self.new(address, "memory", np.full(-(-size // 8) * 8, 0xFF, np.uint8))

    def cuMemFree_v2(self, address):
        self.get("memory", address, ending=True)

    def cuMemcpyHtoDAsync_v2(self, destination, source, size, stream):
        self._copy(self.device_bytes(destination, size), host_bytes(source, size), stream)

    def cuMemcpyDtoHAsync_v2(self, destination, source, size, stream):
        self._copy(host_bytes(destination, size), self.device_bytes(source, size), stream)

    def cuMemcpyDtoDAsync_v2(self, destination, source, size, stream):
        self._copy(self.device_bytes(destination, size), self.device_bytes(source, size), stream)

    def _copy(self, destination, source, stream):
        self.issue(stream, lambda: np.copyto(destination, source))

    def cuModuleLoadDataEx(self, module, image):
        self.new(module, "module", list(ptx_machine.parse(ctypes.string_at(image).decode()).items()))

    def cuModuleGetFunction(self, function, module, name):
        names = [own.encode() for own, _ in self.get("module", module)]
        require(ctypes.string_at(name) in names, 500)
        put(function, module + names.index(ctypes.string_at(name)))

    def cuModuleUnload(self, module):
        self.get("module", module, ending=True)

    def cuLaunchKernel(self, function, x, y, z, width, height, depth, shared, stream, parameters, extra):
        _, entry = self.get("module", function - function % _SPACING)[function % _SPACING]
        blocks, threads = (tuple(n & _INT for n in sizes) for sizes in ((x, y, z), (width, height, depth)))
        require(all(blocks) and threads == entry.threads and not shared & _INT and not extra, 1)
        places = (ctypes.c_uint64 * len(entry.parameters)).from_address(parameters)
        values = [ctypes.c_uint64.from_address(place).value for place in places]
        base = values[0] - values[0] % _SPACING
        self.issue(stream, lambda: ptx_machine.launch(entry, blocks, values, self.get("memory", base), base))


DRIVER = Driver()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def _handle(name, words):
    gc.disable()  # a finalizer would call the driver from inside itself
    try:
        return DRIVER.call(name.decode(), words[:11])
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        gc.enable()


def attach():
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "mock_handler").value = ctypes.cast(
        _handle, ctypes.c_void_p
    ).value


def environment(folder):
    """Builds the library, and returns the environment of a process that finds it in place of NVIDIA's."""
    functions = " ".join(f"F({name})" for name in vars(Driver) if name.startswith("cu"))
    source, library = Path(__file__).with_suffix(".c"), folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-DFUNCTIONS={functions}", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    roots = os.pathsep.join(filter(None, [str(Path(__file__).parents[4]), os.environ.get("PYTHONPATH")]))
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": roots}
