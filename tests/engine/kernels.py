"""Running one compiled kernel in this process, with poison around every buffer."""

import functools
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


def _call_here(kernel, _block, parts):
    code = Code(kernel)
    calls, seconds = (NativeCall * 1)(code.call([part.ctypes.data for part in parts])), np.zeros(1)
    assert stopwatch().tw_time_calls(calls, 1, None, _pool().address, THREADS, seconds.ctypes.data) == 0


def constants_for(kernel, inputs):
    """The kernel's constant arguments, from one entry for each input of its workload."""
    given = [np.asarray(x) for x, tensor in zip(inputs, kernel.workload.dag.inputs, strict=True) if tensor.constant]
    return kernel.packed(variant(kernel.workload, kernel.variant).constants(given))


def run_kernel(workload, schedule, inputs, target=None, call=_call_here):
    """The outputs in their logical shapes. Fails if the kernel reports an error, or writes where it should not."""
    kernel, dag = build_kernel(workload, schedule, target or host_target(), "kernel"), workload.dag
    dag = at_sizes(dag, {t.symbol: int(x) for t, x in zip(dag.inputs, inputs, strict=True) if t.symbol})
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
