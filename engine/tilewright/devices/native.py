"""Kernels, memory and a stopwatch inside this process."""

import contextlib
import ctypes
import functools
import itertools
import mmap
from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np

from tilewright.build.pages import HUGE_PAGE, files_get_huge_pages
from tilewright.codegen.kernel import BuiltKernel
from tilewright.codegen.link import RUNTIME, Toolset, native_library
from tilewright.codegen.llvm.machine import new_machine, triple_of
from tilewright.targets import Target, host_target, load_target
from tilewright.tensor import Array, bytes_of

ALIGNMENT = 64

_DEVICES = RUNTIME.with_name("devices")


class NativeSpan(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("bytes", ctypes.c_size_t))

    @staticmethod
    def of(memory: Array) -> "NativeSpan":
        return NativeSpan(memory.ctypes.data, memory.nbytes)


class NativeScene(ctypes.Structure):
    _fields_ = (
        ("flushed", NativeSpan),
        ("swept", NativeSpan),
        ("written", ctypes.POINTER(NativeSpan)),
        ("written_count", ctypes.c_int32),
        ("parts", ctypes.c_int32),
        ("quick_flush", ctypes.c_int32),
    )


class NativeCall(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_void_p), ("args", ctypes.POINTER(ctypes.c_void_p)), ("guard", ctypes.c_void_p))


@functools.cache
def stopwatch() -> ctypes.CDLL:
    library = native_library(_DEVICES / "stopwatch.c")
    pointer, count = ctypes.c_void_p, ctypes.c_int32
    library.tw_time_calls.argtypes = (pointer, count, pointer, pointer, count, pointer)
    library.tw_peak_flops.argtypes = (count, count, pointer, count)
    library.tw_peak_bandwidth.argtypes = (pointer, ctypes.c_size_t, count, count, pointer, count)
    library.tw_peak_flops.restype = library.tw_peak_bandwidth.restype = ctypes.c_double
    return library


class Code:
    """A kernel's object files, loaded with no link step. Its address is valid for as long as this object lives.

    An x86-64 kernel may be for any system.
    """

    def __init__(self, kernel: BuiltKernel, target: Target) -> None:
        is_windows = target.system == "windows"
        self._adapter = [_adapter()] if is_windows != (host_target().system == "windows") else []
        module = llvm.parse_assembly("")
        module.triple = triple_of(target)
        # Code reaches its constants by short offsets, and only llvmlite's memory manager promises to keep them near.
        # It has no room for the table through which x86's ELF objects call one another, so they go without it.
        keeps_near = True if target.system != "linux" else None
        self._engine = llvm.create_mcjit_compiler(module, new_machine(target), use_lmm=keeps_near)
        for code in [*kernel.objects.values(), *([_probe()] if is_windows else [])]:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(kernel.symbol)

    def call(self, arguments: Sequence[int], guard: int | None = None) -> NativeCall:
        words = [*self._adapter, self.address, *arguments]
        return NativeCall(words[0], (ctypes.c_void_p * len(words[1:]))(*words[1:]), guard)


@functools.cache
def _adapter() -> int | None:
    return ctypes.cast(native_library(_DEVICES / "guest.c").tw_call_other, ctypes.c_void_p).value


@functools.cache
def _probe() -> bytes:
    return Toolset(load_target("windows-x86-64")).stack_probe().read_bytes()


class Placed:
    """A kernel's packed constants. Rivals that are packed alike share them, so that luck with pages favours neither."""

    def __init__(self, blobs: Sequence[Array]) -> None:
        self.block, self.blobs = lay_out(blobs, weights=True)


def allocate(size: int, *, weights: bool = False) -> Array:
    """Zeroed bytes. Large blocks lie in huge pages where a library's pools would, or its `weights`."""
    huge = size >= HUGE_PAGE // 4 and hasattr(mmap, "MADV_HUGEPAGE") and (not weights or files_get_huge_pages())
    if weights and not huge and hasattr(mmap, "MAP_POPULATE"):  # One fault for all is far quicker than one a page.
        return np.frombuffer(mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), np.uint8)[:size]
    pages = mmap.mmap(-1, size + (2 * HUGE_PAGE if huge else mmap.PAGESIZE), access=mmap.ACCESS_COPY)
    memory = np.frombuffer(pages, np.uint8)
    if huge:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = memory[-memory.ctypes.data % HUGE_PAGE :]
    return memory[:size]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lay_out(arrays: Sequence[Array], *, weights: bool = False) -> tuple[Array, list[Array]]:
    """One block with an aligned copy of each array, and the bytes of each copy."""
    *starts, size = itertools.accumulate((aligned(array.nbytes) for array in arrays), initial=0)
    block = allocate(size, weights=weights)
    copies = [block[start : start + array.nbytes] for start, array in zip(starts, arrays, strict=True)]
    for copy, array in zip(copies, arrays, strict=True):
        copy[:] = bytes_of(array)
    return block, copies
