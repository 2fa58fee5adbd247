"""Runs and times kernels on this process's CPU.

A kernel is timed as it runs inside its model. Its weights have left every cache that the model is too large for, the
rest of the model has passed through the nearer caches, and its inputs have just been written.
"""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.build.timing import ThreadPool
from tilewright.build.weights import packed_for
from tilewright.codegen.kernel import BuiltKernel
from tilewright.devices import device
from tilewright.devices.native import Code, NativeCall, NativeScene, NativeSpan, Placed, aligned, allocate, stopwatch
from tilewright.targets import Target, host_target
from tilewright.tensor import Array, bytes_of

_GUARD, _GUARD_BYTES = 0xFE, 1024
_KEPT_SHARE = 0.75
"""A model that is larger than this share of the last cache pushes its own weights out before they are next used."""

_SHORTEST = 1e-9
_PROBE_BYTES = 4 << 20
_code_of = functools.lru_cache(maxsize=2)(Code)  # A kernel is loaded once for all its cases.


class CpuBench(device.Bench):
    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self._pool = ThreadPool(threads)
        self._stopwatch = stopwatch()
        self._caches = [cache.bytes for cache in host_target().caches]
        self._rest_of_model = _touched(2 * threads * self._caches[:2][-1])
        self._quick_flush = host_target().has("clflushopt")
        self._probing = (max(16, target.vector_bits // 8), self._pool.address, threads)
        self._memory = allocate(0)
        self._rig: Rig | None = None

    def load(self, kernel: BuiltKernel, weights: Placed, tensors: device.Tensors) -> device.Loaded:
        return _LoadedKernel(self, kernel, weights, tensors)

    def load_program(self, program: device.Program) -> "_LoadedProgram":
        return _LoadedProgram(self, program)

    def peaks(self) -> device.Peaks:
        """Each is among the best of many tries, since other programs can only lower it."""
        flops = max(self._stopwatch.tw_peak_flops(500_000, *self._probing) for _ in range(20))
        *private, shared = self._caches
        sizes = [*(self.threads * size // 2 for size in private), shared // 4, min(4 * shared, 256 << 20)]
        memory = _touched(max(sizes))
        return device.Peaks(flops, tuple(self._bandwidth(memory[:size]) for size in sizes))

    def _bandwidth(self, memory: Array) -> float:
        """Read in pieces that are too short for another program to interrupt many of them."""
        size = min(memory.size, self.threads * _PROBE_BYTES)
        starts = range(memory.ctypes.data, memory.ctypes.data + memory.size - size + 1, size)
        arguments = (size, self.threads * _PROBE_BYTES // size, *self._probing)
        passes = max(2, 32 // len(starts))
        rates = [self._stopwatch.tw_peak_bandwidth(start, *arguments) for _ in range(passes) for start in starts]
        return float(np.quantile(rates[len(starts) :], 0.8))

    def run(self, calls: Sequence[NativeCall], scene: NativeScene | None = None) -> tuple[int, list[float]]:
        """The calls' status, and the seconds that each took."""
        table, seconds = (NativeCall * len(calls))(*calls), (ctypes.c_double * len(calls))()
        try:
            status = self._stopwatch.tw_time_calls(
                table, len(calls), scene and ctypes.byref(scene), self._pool.address, self.threads, seconds
            )
        except OSError as fault:  # On Windows ctypes catches a crash, which must count as one: the pool is left busy.
            print(fault, file=sys.stderr, flush=True)
            os.abort()
        return status, [max(value, _SHORTEST) for value in seconds]

    def scene(self, weights: Array, rig: "Rig", footprint: int) -> NativeScene:
        cold = footprint > _KEPT_SHARE * self._caches[-1]
        others = max(0, footprint - rig.tensors.bytes)
        written = (NativeSpan * len(rig.inputs))(*map(NativeSpan.of, rig.inputs))
        flushed = NativeSpan.of(weights) if cold else NativeSpan()
        swept = NativeSpan.of(self._rest_of_model[:others])
        return NativeScene(flushed, swept, written, len(written), self.threads, self._quick_flush)

    def rig(self, tensors: device.Tensors, kernel: BuiltKernel, *, fresh: bool) -> "Rig":
        """Every kernel has the same memory, so rivals share their tensors and their scratch."""
        last, rig = self._rig, Rig(tensors, kernel, self.threads, self._room)
        if fresh or last is None or last.tensors is not tensors or last.block.ctypes.data != rig.block.ctypes.data:
            rig.reset(poisoning=fresh or not kernel.function.sizes)
        self._rig = rig
        return rig

    def _room(self, size: int) -> Array:
        if size > self._memory.size:
            self._memory = _touched(aligned(size + size // 4))
        return self._memory[:size]


def build_tools() -> None:
    """What a bench needs of C code, which takes a second the first time that a user tunes."""
    ThreadPool(1).close()
    stopwatch()


def _touched(size: int) -> Array:
    """Memory with pages of its own: those that were never written all share one."""
    memory = allocate(size)
    memory[::1024] = 1
    return memory


class Rig:
    """A kernel's inputs, outputs and scratch in one block, with guard bytes around each."""

    def __init__(
        self, tensors: device.Tensors, kernel: BuiltKernel, threads: int, room: Callable[[int], Array] = allocate
    ) -> None:
        sizes = [array.nbytes for array in (*tensors.inputs, *tensors.expected)]
        sizes.append(kernel.function.scratch_for(threads))
        *starts, end = itertools.accumulate((aligned(size) + _GUARD_BYTES for size in sizes), initial=_GUARD_BYTES)
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        self.tensors, self.block, self._starts = tensors, room(end), starts
        *parts, self._scratch = (self.block[start:stop] for start, stop in zip(starts, ends, strict=True))
        self.inputs, self.outputs = parts[: len(tensors.inputs)], parts[len(tensors.inputs) :]
        self._guards = [self.block[start:stop] for start, stop in zip([0, *ends], [*starts, end], strict=True)]

    def reset(self, *, poisoning: bool = True) -> None:
        """Scratch memory for the greatest sizes is not worth poisoning between the timings of smaller ones."""
        for guard in self._guards:
            guard[:] = _GUARD
        given = (*self.tensors.inputs, *self.tensors.blanks())
        for part, array in zip((*self.inputs, *self.outputs), given, strict=True):
            part[:] = bytes_of(array)
        self._scratch[: None if poisoning else 0] = device.POISON

    def arguments(self, blobs: Sequence[int]) -> list[int]:
        """The kernel's, as addresses."""
        addresses, count = [self.block.ctypes.data + start for start in self._starts], len(self.inputs)
        return [*addresses[:count], *blobs, *addresses[count:]]

    def ran(self, status: int, cost: float) -> device.Ran:
        # The guard between the last output and the scratch is half each one's.
        *guards, between, last = self._guards
        kept = all(np.array_equal(part, bytes_of(x)) for part, x in zip(self.inputs, self.tensors.inputs, strict=True))
        mishaps = {
            device.BAD_INDEX: status,
            device.BEYOND_SCRATCH: (np.concatenate([between[-_GUARD_BYTES // 2 :], last]) != _GUARD).any(),
            device.BEYOND_OUTPUTS: not kept or (np.concatenate([*guards, between]) != _GUARD).any(),
        }
        return device.Ran(self.outputs, cost, next(filter(mishaps.get, mishaps), ""))


class _LoadedKernel:
    def __init__(self, bench: CpuBench, kernel: BuiltKernel, weights: Placed, tensors: device.Tensors) -> None:
        self._bench, self._kernel, self._weights, self._tensors = bench, kernel, weights, tensors
        self._code, self._blobs = _code_of(kernel, bench.target), [blob.ctypes.data for blob in weights.blobs]

    def run(self) -> device.Ran:
        rig = self._bench.rig(self._tensors, self._kernel, fresh=True)
        status, (seconds,) = self._bench.run([self._code.call(rig.arguments(self._blobs))])
        return rig.ran(status, seconds)

    def time(self, footprint: int) -> float:
        rig = self._bench.rig(self._tensors, self._kernel, fresh=False)
        scene = self._bench.scene(self._weights.block, rig, footprint)
        return self._bench.run([self._code.call(rig.arguments(self._blobs))], scene)[1][0]


def weights_of(call: device.Call) -> list[Placed]:
    """Those of each option. They come through the cache, where an export then finds them."""
    given = [data for data in call.constants if data is not None]
    kinds = {(kernel.variant, kernel.blobs): kernel for kernel in call.options}
    packed = {kind: Placed(packed_for(kernel, given)) for kind, kernel in kinds.items()}
    return [packed[kernel.variant, kernel.blobs] for kernel in call.options]


class _LoadedProgram:
    def __init__(self, bench: CpuBench, program: device.Program) -> None:
        self._bench, self._contents = bench, program.contents
        self._memory = _touched(program.bytes)
        kernels = {kernel.symbol: kernel for call in program.calls for kernel in call.options}
        self._code = {symbol: Code(kernel, bench.target) for symbol, kernel in kernels.items()}
        sizes = (k.function.scratch_for(bench.threads) for k in kernels.values())
        self._scratch = _touched(max(sizes, default=0))
        self._weights = list(map(weights_of, program.calls))
        self._options = [
            [self._native(call, *option) for option in zip(call.options, weights, strict=True)]
            for call, weights in zip(program.calls, self._weights, strict=True)
        ]

    def _native(self, call: device.Call, kernel: BuiltKernel, weights: Placed) -> NativeCall:
        base = self._memory.ctypes.data
        inputs, outputs = ([base + offset for offset in part] for part in (call.inputs, call.outputs))
        arguments = [*inputs, *(blob.ctypes.data for blob in weights.blobs), *outputs, self._scratch.ctypes.data]
        return self._code[kernel.symbol].call(arguments, None if call.guard is None else base + call.guard)

    def time(self, picks: Sequence[int]) -> list[float]:
        for offset, array in self._contents:
            self._memory[offset : offset + array.nbytes] = bytes_of(array)
        return self._bench.run([options[pick] for options, pick in zip(self._options, picks, strict=True)])[1]
