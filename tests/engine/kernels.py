"""Running one compiled kernel in this process, with poison around every buffer."""

import ctypes
import functools
import mmap
import sys
from dataclasses import replace

import numpy as np

from tilewright.build.timing import ThreadPool
from tilewright.codegen.kernel import build_kernel
from tilewright.devices.native import Code, NativeCall, lay_out, stopwatch
from tilewright.targets.host import host_target
from tilewright.tensor import at_sizes, bytes_of
from tilewright.variants.variant import variant

THREADS = 2
GAP, POISON = 256, 0xFF  # NaN in every floating-point type


def vector_widths():
    """The host, and the same CPU as a machine with other vectors: LLVM splits those that are too wide for it."""
    host = host_target()
    return [
        host,
        replace(host, vector_bits=512 if host.vector_bits < 512 else 256, vector_registers=16, masked_vectors=False),
        replace(host, vector_bits=128, vector_registers=32, masked_vectors=False),
    ]


@functools.cache
def _pool():
    return ThreadPool(THREADS)


_loaded = functools.lru_cache(maxsize=1)(functools.partial(Code, target=host_target()))


def status_of(kernel, parts):
    calls, seconds = (NativeCall * 1)(_loaded(kernel).call([part.ctypes.data for part in parts])), np.zeros(1)
    return stopwatch().tw_time_calls(calls, 1, None, _pool().address, THREADS, seconds.ctypes.data)


def _call_here(kernel, _block, parts):
    assert status_of(kernel, parts) == 0


def fenced(array, *, at_end=True):
    """A copy of its bytes, which end or start at a page that nothing may touch."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + room):
        page = ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(mmap.PAGESIZE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))
        else:
            assert not ctypes.CDLL(None).mprotect(*page, 0)
    copy = memory[mmap.PAGESIZE + (room - array.nbytes) * at_end :][: array.nbytes]
    copy[:] = bytes_of(array)
    return copy


def call_fenced(kernel, block, parts):
    """A read outside any buffer ends the process."""
    for at_end in (False, True):
        assert status_of(kernel, [fenced(part, at_end=at_end) for part in parts]) == 0
    _call_here(kernel, block, parts)


def dag_for(workload, inputs):
    """At the sizes that the inputs hold."""
    dag = workload.dag
    return at_sizes(dag, {t.symbol: int(x) for t, x in zip(dag.inputs, inputs, strict=True) if t.symbol})


def constants_for(kernel, inputs):
    """The kernel's constant arguments, from one entry for each input of its workload."""
    given = [np.asarray(x) for x, tensor in zip(inputs, kernel.workload.dag.inputs, strict=True) if tensor.constant]
    return kernel.packed(variant(kernel.workload, kernel.variant).constants(given))


def run_kernel(workload, schedule, inputs, target=None, call=_call_here):
    return run_built(build_kernel(workload, schedule, target or host_target(), "kernel"), inputs, call)


def run_built(kernel, inputs, call=_call_here):
    """The outputs in their logical shapes. Fails if the kernel reports an error, or writes where it should not."""
    dag = dag_for(kernel.workload, inputs)
    given = [t.storage.store(x) for t, x in zip(dag.inputs, inputs, strict=True) if not t.constant]
    given += constants_for(kernel, inputs)
    sizes = [*(t.bytes for t in dag.outputs), kernel.function.scratch_for(THREADS)]
    arrays, gap = [*given, *(np.zeros(size, np.uint8) for size in sizes)], np.zeros(GAP, np.uint8)
    block, parts = lay_out([gap, *(x for array in arrays for x in (array, gap))])
    parts = parts[1::2]
    block[:] = POISON
    for part, array in zip(parts, given, strict=False):
        part[:] = bytes_of(array)
    before = block.copy()
    call(kernel, block, parts)
    written = parts[len(given) :]
    outputs = [
        t.storage.restore(part.copy().view(t.dtype.numpy), t.shape)
        for t, part in zip(dag.outputs, written, strict=False)
    ]
    for part in written:
        part[:] = POISON
    assert np.array_equal(block, before), "the kernel wrote outside its outputs and scratch"
    return outputs
