"""The bytes of a library's constants, made from the model's own behind the cache, and their checksum."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool

from tilewright.build.c_text import rendered
from tilewright.cache import cache_key, recall_bytes, remember_bytes
from tilewright.codegen.kernel import LoweredKernel
from tilewright.graph import KernelGraph, data_by_digest, digest_of
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.plan import PoolUsage
from tilewright.memory.program import Constant, constants_of
from tilewright.tensor import Array, Workload, bytes_of
from tilewright.tensor.evaluate import evaluate

_PACKING_THREADS = 4
_LEAST_CACHED_BYTES = 1 << 15
"""A smaller constant with no larger source is made sooner than it is found."""


class Weights:
    """Those of a layout of these graphs. Other threads start to pack them at once."""

    def __init__(self, layout: MemoryLayout, graphs: Sequence[KernelGraph]) -> None:
        self._origin, self._places, self.pools = (layout, graphs), layout.places, layout.constant_pools
        sources = {digest: data for each in graphs for digest, data in data_by_digest(each.graph).items()}
        threads = ThreadPool(_PACKING_THREADS)  # Unlike an executor's, they do not hold up the program's end.
        stored = {datum: datum.constant for datum, (pool, _) in layout.places.items() if pool.kind == "constant"}
        self._packed = {datum: threads.apply_async(packed, (own, sources)) for datum, own in stored.items()}
        threads.close()
        self._threads = threads

    def __reduce__(self) -> tuple[object, ...]:
        """Another process makes them for itself."""
        return Weights, self._origin

    def wait(self) -> None:
        self._threads.join()

    def pieces(self, usage: PoolUsage) -> Iterator[bytes | memoryview]:
        """Of one pool, from its first byte to its last."""
        end, held = 0, [datum for datum in self._packed if self._places[datum][0] == usage.pool]
        for datum in sorted(held, key=lambda datum: self._places[datum][1]):
            yield bytes(self._places[datum][1] - end)
            yield self._packed[datum].get().data
            end = self._places[datum][1] + datum.bytes
        yield bytes(usage.bytes - end)

    @cached_property
    def crc(self) -> int:
        """By this a library's self-test sees any damage to them."""
        crc = 0
        for piece in (piece for usage in self.pools.values() for piece in self.pieces(usage)):
            crc = zlib.crc32(piece, crc)
        return crc

    @property
    def identity(self) -> bytes:
        """Equal only for equal weights."""
        return repr([(datum.constant, self._places[datum][1]) for datum in self._packed]).encode()


def packed(constant: Constant, sources: Mapping[str, Array]) -> Array:
    """Its bytes. `sources` has the model's own constants by their digests."""
    work = max([constant.bytes, *(sources[digest].nbytes for digest in constant.sources)])
    if not (constant.recipe or constant.packing) or work < _LEAST_CACHED_BYTES:
        return _made(constant, sources)
    data = recall_bytes(key := cache_key("weights", constant))
    if data is None:
        data = _made(constant, sources)
        remember_bytes(key, data.data)
    return data


def packed_for(kernel: LoweredKernel, given: Sequence[Array]) -> list[Array]:
    """The bytes of a kernel's constant arguments, from its workload's constant inputs."""
    digests = list(map(digest_of, given))
    return [packed(constant, dict(zip(digests, given, strict=True))) for constant in constants_of(kernel, digests)]


def _made(constant: Constant, sources: Mapping[str, Array]) -> Array:
    given = [bytes_of(sources[digest]) for digest in constant.sources]
    if constant.recipe:
        dag = Workload(constant.recipe).dag
        typed = [data.view(x.dtype.numpy).reshape(x.shape) for data, x in zip(given, dag.inputs, strict=True)]
        given = list(map(bytes_of, evaluate(dag, typed)))
    if packing := constant.packing:
        return bytes_of(packing.apply(given[0].view(f"u{constant.bytes // packing.size}")))
    return given[0]


def crc_source(layout: MemoryLayout, name: str, address: str, exported: str = "") -> str:
    """The function that works `Weights.crc` out in C. With a pool's number after it, `address` is where that starts."""
    rows = (f"    crc = tw_crc(crc, {address}{n}, {usage.bytes});\n" for n, usage in layout.constant_pools.items())
    return rendered("checksum.c", name=name, exported=exported, pools="".join(rows))
