"""The GPU's driver in this process, by way of the same C code that an exported library has."""

import ctypes
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from tilewright.codegen.launches import Command
from tilewright.codegen.link import RUNTIME, native_library
from tilewright.devices.device import TooLarge
from tilewright.errors import UserError
from tilewright.programs import take_turn
from tilewright.tensor import Array
from tilewright.workers.after_job import AFTER_JOB
from tilewright.workers.worker import shared_folder

NAMES = {"cuda": "CUDA", "opencl": "OpenCL"}
_UPLOAD, _DOWNLOAD = 0, 1
_BEYOND_GPU = -1


class NoGpu(UserError):
    """There is no driver, or it finds no device."""


class GpuFailed(RuntimeError):
    """A call of the driver failed."""


class Facts(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 256),
        *((name, c_int32) for name in ("is_gpu", "capability", "multiprocessors", "max_threads", "shared_bytes")),
        ("kilohertz", c_int32),
        ("is_exclusive", c_int32),
        ("context", c_void_p),
        ("stream", c_void_p),
    )


class _Command(ctypes.Structure):
    _fields_ = (
        ("entry", c_char_p),
        ("offsets", POINTER(c_uint64)),
        ("module", c_uint32),
        ("count", c_uint32),
        ("blocks", c_uint32 * 3),
        ("threads", c_uint32 * 3),
    )


class _Functions(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.CFUNCTYPE(*types))
        for name, *types in (
            ("describe", c_int32, c_void_p),
            ("open", c_int32, c_void_p),
            ("close", None),
            ("error", c_char_p),
            ("allocate", c_int32, c_uint64, c_void_p),
            ("release", None, c_void_p),
            ("load", c_int32, c_char_p, c_void_p),
            ("unload", None, c_void_p),
            ("record", c_int32, c_void_p, c_void_p, c_void_p, c_uint32, c_void_p),
            ("discard", None, c_void_p),
            ("time", c_int32, c_void_p, c_void_p),
            ("play", c_int32, c_void_p, c_void_p),
            ("transfer", c_int32, c_void_p, c_uint64, c_void_p, c_uint64, c_int32, c_void_p),
            ("wait", c_int32, c_void_p),
        )
    )


class Handle:
    """Something on the device, which lasts as long as this object. So do the things that it `needs`."""

    def __init__(self, address: c_void_p, dispose: Any, *needs: object) -> None:
        self.address = address
        weakref.finalize(self, lambda _kept: dispose(address), needs).atexit = False


class Driver:
    """The device is open for as long as this object, or any of its handles, lasts."""

    def __init__(self, api: str) -> None:
        self._native, self.facts = _functions(api), Facts()
        turn = _turn_among_workers() if facts_of(api).is_exclusive else None
        if self._native.open(byref(self.facts)):
            raise NoGpu(f"the {NAMES[api]} device cannot be opened: {_error(self._native)}")
        self._opened = Handle(c_void_p(), lambda _, close=self._native.close: close(), turn)

    def allocate(self, size: int) -> Handle:
        return Handle(self._made(self._native.allocate, size), self._native.release, self._opened)

    def load(self, source: bytes) -> Handle:
        return Handle(self._made(self._native.load, source), self._native.unload, self._opened)

    def record(self, memory: Handle, modules: Mapping[str, Handle], commands: Sequence[Command]) -> Handle:
        """`modules` are by the symbols of their kernels."""
        rows = [
            _Command(c.entry.encode() or None, (c_uint64 * len(c.offsets))(*c.offsets), list(modules).index(c.symbol))
            for c in commands
        ]
        for row, command in zip(rows, commands, strict=True):
            row.count, row.blocks, row.threads = len(command.offsets), command.blocks, command.threads
        table, loaded = (_Command * len(rows))(*rows), (c_void_p * len(modules))(*(m.address for m in modules.values()))
        sequence = self._made(self._native.record, memory.address, loaded, table, len(rows))
        return Handle(sequence, self._native.discard, memory, modules, rows, table)

    def time(self, sequence: Handle) -> float:
        """Plays the sequence, and gives the seconds between two events around it."""
        seconds = c_double()
        self._check(self._native.time(sequence.address, byref(seconds)))
        return seconds.value

    def write(self, memory: Handle, offset: int, data: Array) -> None:
        self._transfer(memory, offset, np.ascontiguousarray(data), _UPLOAD)

    def read(self, memory: Handle, offset: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        self._transfer(memory, offset, data, _DOWNLOAD)
        return data

    def is_usable(self) -> bool:
        """After some faults, every later call in the process fails."""
        try:
            self.write(self.allocate(4), 0, np.zeros(4, np.uint8))
        except GpuFailed:
            return False
        return True

    def _transfer(self, memory: Handle, offset: int, data: Array, direction: int) -> None:
        if data.size:
            stream = self.facts.stream
            self._check(self._native.transfer(memory.address, offset, data.ctypes.data, data.nbytes, direction, stream))
            self._check(self._native.wait(stream))

    def _made(self, function: Any, *arguments: object) -> c_void_p:
        address = c_void_p()
        self._check(function(*arguments, byref(address)))
        return address

    def _check(self, status: int) -> None:
        if status:
            raise (TooLarge if status == _BEYOND_GPU else GpuFailed)(_error(self._native))


@functools.cache
def facts_of(api: str) -> Facts:
    """Found without opening the device, which may keep other processes from it. Raises NoGpu."""
    if _functions(api).describe(byref(facts := Facts())):
        raise NoGpu(f"there is no {NAMES[api]} device: {_error(_functions(api))}")
    return facts


@functools.cache
def driver(api: str) -> Driver:
    """Raises NoGpu. A worker keeps a GPU that only one process can have until the end of its job."""
    if facts_of(api).is_exclusive:
        AFTER_JOB.append(driver.cache_clear)
    return Driver(api)


@functools.cache
def _functions(api: str) -> Any:
    table = native_library(RUNTIME / f"{api}.c")[f"tw_{api}"]
    table.restype = POINTER(_Functions)
    return table().contents


def _error(functions: Any) -> str:
    return str(functions.error().decode(errors="replace"))


def _turn_among_workers() -> Handle | None:
    """Waits until no other worker of this program has one."""
    if (folder := shared_folder()) is None:
        return None
    descriptor = take_turn(folder / "gpu.lock")
    return Handle(c_void_p(), lambda _: os.close(descriptor))
